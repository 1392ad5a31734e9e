//! Whose each path is, and what goes back there when we leave it.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::entry::Entry;
use super::generation::{UnknownFields, WrittenFile};
use super::record::Record;
use crate::sys::Digest;

#[derive(Clone, Debug, PartialEq)]
pub enum Claim {
    /// We have never taken this path, or have given it back.
    Foreign,
    /// We wrote it, and anything else that appears there is drift.
    Guarded(WrittenFile, Back),
    /// We wrote it, but another program may take it over: a leftover, or a plugin under
    /// `--if-missing`.
    Unguarded(WrittenFile, Back),
    /// Nothing of ours is there any more, but we hold or know what once was.
    Vacated(Back),
}

/// What goes back to a path.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Back {
    /// What stood there before we first took it. `uninstall --restore` puts this back.
    pub first: Option<Original>,
    /// What stood there when we took it again. Any other withdrawal prefers this.
    pub retaken: Option<Original>,
    /// The digest of a further network of ours that may still stand there, although the current
    /// generation no longer lists it.
    pub left_behind: Option<Digest>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Original {
    Vacant,
    Saved(Entry),
    /// Names the file of the state dir that is damaged.
    Damaged(PathBuf),
}

/// Where among the originals a displaced file is kept.
#[derive(
    Clone, Copy, Debug, Deserialize, Eq, Ord, PartialEq, PartialOrd, Serialize, strum::Display,
)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum BackupKind {
    First,
    Retaken,
    /// Only for people: nothing here is ever put back, and the oldest items make room.
    Later,
}

/// What stands at a path that we are about to take, and where that is noted.
#[derive(Clone, Debug, PartialEq)]
pub struct Taking {
    pub path: PathBuf,
    pub found: Option<Entry>,
    pub backup: BackupKind,
    /// Completes the sentence "it ...", for `originals`.
    pub reason: String,
}

/// What the state dir knows about the paths that we have taken.
#[derive(Clone, Debug, Default)]
pub struct Backups {
    pub backs: BTreeMap<PathBuf, Back>,
    /// The names of the configs in each conf dir before our first publication there.
    pub listings: BTreeMap<PathBuf, BTreeSet<String>>,
    /// Descriptions that are too damaged to say which path they are about.
    pub nameless: Vec<PathBuf>,
    /// The paths that the record lists as ours, although we never took them.
    pub never_written: BTreeSet<PathBuf>,
    /// The paths whose original is back in place, although the record says that `remove` keeps it
    /// away.
    pub given_back: BTreeSet<PathBuf>,
    /// The paths whose first original an operator has deleted.
    pub discarded: BTreeSet<PathBuf>,
}

#[derive(Clone, Debug, Default)]
pub struct Claims {
    by_path: BTreeMap<PathBuf, Claim>,
    discarded: BTreeSet<PathBuf>,
    given_back: BTreeSet<PathBuf>,
    pub listings: BTreeMap<PathBuf, BTreeSet<String>>,
    pub nameless: Vec<PathBuf>,
}

impl BackupKind {
    /// Whether what is kept there goes back to the node some day.
    pub fn is_owed(self) -> bool {
        self != Self::Later
    }
}

impl Claim {
    pub fn ours(&self) -> Option<&WrittenFile> {
        match self {
            Self::Guarded(ours, _) | Self::Unguarded(ours, _) => Some(ours),
            Self::Foreign | Self::Vacated(_) => None,
        }
    }

    pub fn back(&self) -> Option<&Back> {
        match self {
            Self::Guarded(_, back) | Self::Unguarded(_, back) | Self::Vacated(back) => Some(back),
            Self::Foreign => None,
        }
    }

    pub fn first(&self) -> Option<&Original> {
        self.back()?.first.as_ref()
    }

    /// What a withdrawal other than `--restore` gives back, and the kind of backup that it comes
    /// from.
    pub fn latest(&self) -> Option<(BackupKind, &Original)> {
        match self.back()? {
            Back {
                retaken: Some(retaken),
                ..
            } => Some((BackupKind::Retaken, retaken)),
            Back { first, .. } => Some((BackupKind::First, first.as_ref()?)),
        }
    }

    pub fn holds_ours(&self, found: Option<&Entry>) -> bool {
        match self {
            Self::Guarded(ours, _) | Self::Unguarded(ours, _) => ours.matches(found),
            Self::Vacated(back) => {
                back.left_behind.is_some() && back.left_behind == found.and_then(Entry::digest)
            }
            Self::Foreign => false,
        }
    }
}

impl Backups {
    /// Notes what stood at a path that we take, as the state dir does.
    pub fn take(&mut self, path: &Path, found: Option<&Entry>, backup: BackupKind) {
        let original = found.cloned().map(Original::Saved);
        match backup {
            BackupKind::First => {
                let first = original.or(Some(Original::Vacant));
                self.backs.insert(
                    path.into(),
                    Back {
                        first,
                        ..Back::default()
                    },
                );
            }
            BackupKind::Retaken => {
                let back = self.backs.entry(path.into()).or_default();
                back.retaken = original.filter(|original| back.first.as_ref() != Some(original));
            }
            BackupKind::Later => {}
        }
    }
    /// Forgets an original that is back in place. With the first one, the path is given up whole.
    pub fn release(&mut self, path: &Path, backup: BackupKind) {
        match (self.backs.get_mut(path), backup) {
            (Some(back), BackupKind::Retaken) if back.first.is_some() => back.retaken = None,
            _ => {
                self.backs.remove(path);
            }
        }
    }
}

impl Claims {
    pub fn new(record: Option<&Record>, backups: Backups) -> Self {
        let Backups {
            mut backs,
            listings,
            nameless,
            never_written,
            given_back,
            discarded,
        } = backups;
        let mut by_path = BTreeMap::new();

        // Whatever our files displaced was saved before they were written. So where nothing is
        // saved there was nothing, even if the ledger has lost its note of that.
        let known = |back: Option<Back>| {
            let back = back.unwrap_or_default();
            Back {
                first: back.first.or(Some(Original::Vacant)),
                ..back
            }
        };
        if let Some(Record { current, .. }) = record {
            for (path, file) in current.due_files() {
                let ours = WrittenFile {
                    role: file.role(),
                    sha256: file.sha256,
                    unknown: UnknownFields::new(),
                };

                let claim = match backs.remove(path) {
                    None if never_written.contains(path) => continue,
                    back if !current.accepts_other_copy(path) => Claim::Guarded(ours, known(back)),
                    Some(back) => Claim::Unguarded(ours, known(Some(back))),
                    // It is the other installer's until we take it, even if its bytes equal ours.
                    None => continue,
                };
                by_path.insert(path.clone(), claim);
            }
            for (path, ours) in &current.leftovers {
                let back = known(backs.remove(path));
                by_path
                    .entry(path.clone())
                    .or_insert(Claim::Unguarded(ours.clone(), back));
            }
        }

        // A further network that only the previous generation lists is ours while its file is
        // unchanged. Otherwise we would save our own file over another program's saved version.
        let previous = record.and_then(|record| record.previous.as_ref());
        for (path, file) in previous
            .iter()
            .flat_map(|generation| generation.due_files())
        {
            if file.is_further_network()
                && let Some(back) = backs.get_mut(path)
            {
                back.left_behind = Some(file.sha256);
            }
        }
        by_path.extend(
            backs
                .into_iter()
                .map(|(path, back)| (path, Claim::Vacated(back))),
        );
        Self {
            by_path,
            discarded,
            given_back,
            listings,
            nameless,
        }
    }

    pub fn of(&self, path: &Path) -> &Claim {
        self.by_path.get(path).unwrap_or(&Claim::Foreign)
    }

    /// Whether nothing goes back to this path only because its original was discarded.
    pub fn has_discarded(&self, path: &Path) -> bool {
        self.discarded.contains(path) && self.of(path).first() == Some(&Original::Vacant)
    }

    /// Returns true if the original that `remove` kept away from this path is back, and we have not
    /// taken it again.
    pub fn has_given_back(&self, path: &Path) -> bool {
        self.given_back.contains(path) && *self.of(path) == Claim::Foreign
    }

    /// Every path that is not foreign.
    pub fn iter(&self) -> impl Iterator<Item = (&PathBuf, &Claim)> {
        self.by_path.iter()
    }

    /// The files that are on the node because of us.
    pub fn owned(&self) -> impl Iterator<Item = (&PathBuf, &WrittenFile)> {
        self.iter()
            .filter_map(|(path, claim)| Some((path, claim.ours()?)))
    }

    pub fn is_empty(&self) -> bool {
        self.by_path.is_empty() && self.nameless.is_empty()
    }
}
