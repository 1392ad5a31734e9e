//! Says which paths are ours, and what stood at each path before us.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use super::entry::Entry;
use super::generation::{UnknownFields, WrittenFile};
use super::record::Record;

/// Whose a path is. Claims are not stored, but worked out from the record and the first originals.
#[derive(Clone, Debug, PartialEq)]
pub enum Claim {
    /// No file of ours is there.
    Foreign,
    /// We wrote this file, and anything else that appears at its path is drift.
    Guarded(WrittenFile),
    /// We wrote this file, but another program may take it over. It is a leftover, or a plugin
    /// under `--if-missing`.
    Unguarded(WrittenFile),
}

/// What stood at a path before we first changed it.
#[derive(Clone, Debug, PartialEq)]
pub enum Original {
    /// The path was empty.
    Vacant,
    Saved(Entry),
    /// Something was saved, but this file of the state dir is damaged.
    Damaged(PathBuf),
}

/// Whether a saved file is the first original of its path. The text is the name of its folder.
#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd, strum::Display)]
#[strum(serialize_all = "lowercase")]
pub enum BackupKind {
    /// It stood at the path before us, so `uninstall --restore` puts it back.
    First,
    /// Any other version.
    Later,
}

/// A request to save what stands at a path.
#[derive(Clone, Debug, PartialEq)]
pub struct Backup {
    pub path: PathBuf,
    /// `None` if the path is empty, which is worth noting only as a first original.
    pub found: Option<Entry>,
    pub kind: BackupKind,
    /// Why it is saved, for `originals`. It completes the sentence "it ...".
    pub reason: String,
}

/// What the node held before us, which `uninstall --restore` brings back.
#[derive(Clone, Debug, Default)]
pub struct FirstOriginals {
    /// The original of each path that we have changed and not given back.
    pub by_path: BTreeMap<PathBuf, Original>,
    /// The names of the configs in each conf dir before our first publication there.
    pub config_names: BTreeMap<PathBuf, BTreeSet<String>>,
    /// Descriptions of originals that are too damaged to say which path they are about.
    pub nameless: Vec<PathBuf>,
    /// The paths whose original an operator has deleted. They count as vacant.
    pub discarded: BTreeSet<PathBuf>,
    /// The paths where the original is still in place and unsaved, although the record says that we
    /// have replaced or removed it. Only an old release leaves a node like that.
    pub still_in_place: BTreeSet<PathBuf>,
}

/// The claim on every path, with the first originals.
#[derive(Clone, Debug, Default)]
pub struct Claims {
    ours: BTreeMap<PathBuf, Claim>,
    pub firsts: FirstOriginals,
}

impl Claim {
    /// Returns the file that we wrote at the path, unless the path is foreign.
    pub fn ours(&self) -> Option<&WrittenFile> {
        match self {
            Self::Guarded(ours) | Self::Unguarded(ours) => Some(ours),
            Self::Foreign => None,
        }
    }

    pub fn is_guarded(&self) -> bool {
        matches!(self, Self::Guarded(_))
    }

    /// Returns true if `found` has the bytes that we wrote at the path.
    pub fn holds_ours(&self, found: Option<&Entry>) -> bool {
        self.ours().is_some_and(|ours| ours.matches(found))
    }
}

impl Original {
    /// Returns the original that stands for `found`, where `None` is an empty path.
    pub fn of(found: Option<Entry>) -> Self {
        found.map_or(Self::Vacant, Self::Saved)
    }

    /// Returns the saved file, if there is one.
    pub fn entry(&self) -> Option<&Entry> {
        match self {
            Self::Saved(entry) => Some(entry),
            Self::Vacant | Self::Damaged(_) => None,
        }
    }

    /// Returns true if a path that holds `found` has this original back.
    pub fn is_back(&self, found: Option<&Entry>) -> bool {
        !matches!(self, Self::Damaged(_)) && Entry::satisfies(found, self.entry())
    }
}

impl FirstOriginals {
    /// Returns true if no path has an original to get back.
    pub fn is_empty(&self) -> bool {
        self.by_path.is_empty() && self.nameless.is_empty()
    }
}

impl Claims {
    pub fn new(record: Option<&Record>, mut firsts: FirstOriginals) -> Self {
        let mut ours = BTreeMap::new();
        if let Some(Record { current, .. }) = record {
            for (path, file) in current.due_files() {
                let written = WrittenFile {
                    role: file.role(),
                    sha256: file.sha256,
                    unknown: UnknownFields::new(),
                };
                // A plugin under `--if-missing` is the other installer's until we write it, even if
                // its bytes equal ours. Writing it notes a first original.
                let is_shared = current.accepts_other_copy(path);
                let was_never_written = !firsts.by_path.contains_key(path)
                    && (is_shared || firsts.still_in_place.contains(path));
                if was_never_written {
                    continue;
                }
                let claim = if is_shared {
                    Claim::Unguarded(written)
                } else {
                    Claim::Guarded(written)
                };
                ours.insert(path.clone(), claim);
            }
            for (path, written) in &current.leftovers {
                ours.entry(path.clone())
                    .or_insert(Claim::Unguarded(written.clone()));
            }
        }

        // Whatever our files displaced was saved before they were written. So where nothing is
        // saved there was nothing, even if the ledger has lost its note of that.
        for path in ours.keys() {
            firsts
                .by_path
                .entry(path.clone())
                .or_insert(Original::Vacant);
        }
        Self { ours, firsts }
    }

    pub fn of(&self, path: &Path) -> &Claim {
        self.ours.get(path).unwrap_or(&Claim::Foreign)
    }

    /// Returns what stood at `path` before us, or `None` if we have not changed that path.
    pub fn first(&self, path: &Path) -> Option<&Original> {
        self.firsts.by_path.get(path)
    }

    /// Returns the files that are on the node because of us.
    pub fn owned(&self) -> impl Iterator<Item = (&PathBuf, &WrittenFile)> {
        self.ours
            .iter()
            .filter_map(|(path, claim)| Some((path, claim.ours()?)))
    }
}
