//! The originals: what we displaced, on three shelves, readable without the record.

use std::collections::{BTreeMap, BTreeSet};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use super::json;
use super::ledger::Ledger;
use super::shelf::{Folder, Item};
use crate::error::{Context, Kind, Result, if_present};
use crate::model::any_path::AnyPath;
use crate::model::claim::{Claims, Original, Shelf, Shelves};
use crate::model::digest::Digest;
use crate::model::entry::Entry;
use crate::model::record::Record;
use crate::sys::{durable, file};

const DIR: &str = "originals";
pub const LATER_MOST_BYTES: u64 = 256 << 20;
const LATER_MOST_ITEMS: usize = 128;

/// What stands at a path that we are about to take, and where that is noted.
#[derive(Clone, Debug, PartialEq)]
pub struct Taking {
    pub path: PathBuf,
    pub found: Option<Entry>,
    pub shelf: Shelf,
    /// Completes the sentence "it ...", for `originals`.
    pub reason: String,
}

/// One file that we hold.
pub struct Held {
    pub path: PathBuf,
    pub entry: Entry,
    pub shelf: Shelf,
    /// When it was saved, in Unix seconds.
    pub time: u64,
    pub reason: String,
    /// Where the bytes of a regular file are.
    pub bytes: Option<PathBuf>,
}

pub struct Originals {
    state_dir: PathBuf,
    dir: PathBuf,
}

impl Originals {
    pub(super) fn new(state_dir: &Path) -> Self {
        Self {
            state_dir: state_dir.into(),
            dir: state_dir.join(DIR),
        }
    }

    fn folder(&self, shelf: Shelf) -> Folder {
        Folder(self.dir.join(shelf.to_string()))
    }

    /// Where a shelf is, below the state dir.
    pub fn place(shelf: Shelf) -> PathBuf {
        Path::new(DIR).join(shelf.to_string())
    }

    /// Fails with `StateDamaged` if the ledger is.
    pub fn check_ledger(&self) -> Result<Option<()>> {
        Ok(Ledger::read(&self.state_dir)?.map(drop))
    }

    /// Reads what is known, leaving out a damaged ledger. What a change has taken provisionally
    /// counts only if that change `stands`.
    pub fn shelves(&self, record: Option<&Record>, stands: bool) -> Result<Shelves> {
        let ledger = json::unless_damaged(Ledger::read(&self.state_dir))?.unwrap_or_default();
        let mut shelves = Shelves {
            listings: ledger.listings,
            ..Shelves::default()
        };
        for path in ledger.vacant {
            shelves.backs.entry(path).or_default().first = Some(Original::Vacant);
        }

        for shelf in [Shelf::First, Shelf::Retaken] {
            for description in self.folder(shelf).descriptions()? {
                let (path, original) = match json::read::<Item>(&description) {
                    Ok(Some(item)) if !item.newcomer => {
                        (Some(item.path), Original::Saved(item.entry))
                    }
                    Ok(_) => continue,
                    Err(error) if error.kind == Kind::StateDamaged => (
                        self.guess_path(shelf, &description, record, &shelves),
                        Original::Damaged(description.clone()),
                    ),
                    Err(error) => return Err(error),
                };
                match (path, shelf) {
                    (Some(path), Shelf::First) => {
                        shelves.backs.entry(path).or_default().first = Some(original)
                    }
                    (Some(path), _) => {
                        shelves.backs.entry(path).or_default().retaken = Some(original)
                    }
                    (None, _) => shelves.nameless.push(description),
                }
            }
        }

        if !stands {
            for AnyPath(path) in ledger.provisional {
                shelves.backs.remove(&path);
                shelves.listings.remove(&path);
            }
        }
        Ok(shelves)
    }

    /// A description's name is made from its path, so it can be recognised among the paths we know.
    fn guess_path(
        &self,
        shelf: Shelf,
        description: &Path,
        record: Option<&Record>,
        known: &Shelves,
    ) -> Option<PathBuf> {
        let generations = record.into_iter().flat_map(Record::generations);
        let ours = generations
            .flat_map(|generation| generation.files.keys().chain(generation.leftovers.keys()));
        let listed = known
            .listings
            .iter()
            .flat_map(|(dir, names)| names.iter().map(|name| dir.join(name)));
        let folder = self.folder(shelf);
        ours.cloned()
            .chain(listed)
            .find(|path| folder.description(path) == description)
    }

    /// Hashes the saved bytes, and marks the originals that have lost them.
    pub fn verify(&self, shelves: &mut Shelves) -> Result<()> {
        for (path, back) in &mut shelves.backs {
            for (shelf, original) in [
                (Shelf::First, &mut back.first),
                (Shelf::Retaken, &mut back.retaken),
            ] {
                let Some(Original::Saved(entry)) = original else {
                    continue;
                };
                if let Some(bytes) = self.damage(shelf, path, entry)? {
                    *original = Some(Original::Damaged(bytes));
                }
            }
        }
        Ok(())
    }

    /// The file that should hold a saved entry's bytes, if it does not.
    fn damage(&self, shelf: Shelf, path: &Path, entry: &Entry) -> Result<Option<PathBuf>> {
        let Some(digest) = entry.digest() else {
            return Ok(None);
        };
        let bytes = self.folder(shelf).bytes(path, digest);
        let is_whole = !bytes.is_dir()
            && if_present(file::digest(&bytes)).doing("read", &bytes)? == Some(digest);
        Ok(if is_whole { None } else { Some(bytes) })
    }

    /// All that we hold, by path and then oldest first, and the descriptions that are damaged.
    pub fn list(&self) -> Result<(Vec<Held>, Vec<PathBuf>)> {
        let (mut held, mut damaged) = (Vec::new(), Vec::new());
        for shelf in [Shelf::First, Shelf::Retaken, Shelf::Later] {
            let folder = self.folder(shelf);
            for description in folder.descriptions()? {
                let Some(item) = json::unless_damaged(json::read::<Item>(&description))? else {
                    damaged.push(description);
                    continue;
                };
                let written = description
                    .metadata()
                    .doing("inspect", &description)?
                    .mtime();
                held.push(Held {
                    shelf: if item.newcomer { Shelf::Later } else { shelf },
                    time: item.time.unwrap_or(written.max(0).unsigned_abs()),
                    reason: item.reason.unwrap_or("was displaced".into()),
                    bytes: item
                        .entry
                        .digest()
                        .map(|digest| folder.bytes(&item.path, digest)),
                    path: item.path,
                    entry: item.entry,
                });
            }
        }
        held.sort_by_key(|held| (held.path.clone(), held.shelf != Shelf::First, held.time));
        Ok((held, damaged))
    }

    /// The files that may hold these bytes of `path`.
    pub fn copies(&self, path: &Path, digest: Digest) -> [PathBuf; 3] {
        [Shelf::First, Shelf::Retaken, Shelf::Later]
            .map(|shelf| self.folder(shelf).bytes(path, digest))
    }

    /// Notes the paths that are taken for the first time, and the configs that a conf dir held before
    /// us. For a change, these notes are provisional until `confirm`.
    pub fn note(
        &self,
        takings: &[Taking],
        listing: Option<(&Path, &BTreeSet<String>)>,
        is_change: bool,
    ) -> Result<()> {
        let firsts: Vec<&Taking> = takings
            .iter()
            .filter(|taking| taking.shelf == Shelf::First)
            .collect();
        if firsts.is_empty() && listing.is_none() {
            return Ok(());
        }
        Ledger::update(&self.state_dir, |ledger| {
            let mut new = Vec::new();
            for Taking { path, found, .. } in firsts {
                // The plan has seen no first original here, so whatever is there belongs in `later/`.
                self.demote(path, &[Shelf::First, Shelf::Retaken])?;
                if found.is_none() {
                    ledger.vacant.insert(path.clone());
                }
                new.push(AnyPath(path.clone()));
            }
            if let Some((conf_dir, names)) = listing {
                ledger.listings.insert(conf_dir.into(), names.clone());
                new.push(AnyPath(conf_dir.into()));
            }
            if is_change {
                ledger.provisional.extend(new);
            }
            Ok(())
        })
    }

    /// Saves what was found, which can be read at `real`.
    pub fn save(&self, taking: &Taking, real: &Path) -> Result<()> {
        let Taking {
            path,
            found,
            shelf,
            reason,
        } = taking;
        let is_on = |shelf| match self.folder(shelf).get(path)? {
            Some(item) if Some(&item.entry) == found.as_ref() => {
                Ok(self.damage(shelf, path, &item.entry)?.is_none())
            }
            _ => Ok(false),
        };
        if is_on(*shelf)? {
            return Ok(());
        }
        if *shelf == Shelf::Retaken {
            self.demote(path, &[Shelf::Retaken])?;
        }
        match found {
            Some(found) if !is_on(Shelf::First)? => {
                self.folder(*shelf).put(path, real, found, reason)
            }
            _ => Ok(()),
        }
    }

    fn demote(&self, path: &Path, shelves: &[Shelf]) -> Result<()> {
        for shelf in shelves {
            self.folder(*shelf)
                .demote(path, &self.folder(Shelf::Later))?;
        }
        Ok(())
    }

    /// What a change has taken stands.
    pub fn confirm(&self) -> Result<()> {
        Ledger::update(&self.state_dir, |ledger| {
            ledger.provisional.clear();
            Ok(())
        })
    }

    /// Gives up what a change that did not happen had taken. Its copies count as later versions.
    pub fn disclaim(&self) -> Result<()> {
        Ledger::update(&self.state_dir, |ledger| {
            for AnyPath(path) in std::mem::take(&mut ledger.provisional) {
                ledger.vacant.remove(&path);
                ledger.listings.remove(&path);
                self.demote(&path, &[Shelf::First])?;
            }
            Ok(())
        })
    }

    /// Lets go of each of these originals that `find` shows to be back in place. After a restore,
    /// nothing else is owed to the node.
    pub fn release(
        &self,
        released: &BTreeMap<PathBuf, Shelf>,
        is_restore: bool,
        find: impl Fn(&Path) -> Result<Option<Entry>>,
    ) -> Result<()> {
        Ledger::update(&self.state_dir, |ledger| {
            for (path, shelf) in released {
                let folder = self.folder(*shelf);
                match folder.get(path)? {
                    Some(item) if Entry::satisfies(find(path)?.as_ref(), Some(&item.entry)) => {
                        folder.remove(&item)?
                    }
                    Some(_) => continue,
                    None => {}
                }
                if *shelf == Shelf::First {
                    ledger.vacant.remove(path);
                    self.demote(path, &[Shelf::Retaken])?;
                }
            }
            if is_restore {
                ledger.listings.clear();
            }
            Ok(())
        })
    }

    /// Writes a lost ledger anew, as far as the claims tell.
    pub fn rebuild_ledger(&self, claims: &Claims) -> Result<()> {
        Ledger::update(&self.state_dir, |ledger| {
            let vacant = claims
                .iter()
                .filter(|(_, claim)| claim.first() == Some(&Original::Vacant));
            ledger.vacant.extend(vacant.map(|(path, _)| path.clone()));
            Ok(())
        })
    }

    /// Brings `later/` within its cap, and returns the paths whose copies had to go.
    pub fn collect(&self) -> Result<Vec<PathBuf>> {
        for description in self.folder(Shelf::First).descriptions()? {
            if let Some(Item {
                path,
                newcomer: true,
                ..
            }) = json::unless_damaged(json::read(&description))?
            {
                self.demote(&path, &[Shelf::First])?;
            }
        }
        self.folder(Shelf::Later)
            .trim(LATER_MOST_ITEMS, LATER_MOST_BYTES)
    }

    pub fn sweep(&self) {
        durable::sweep(&self.dir);
        for shelf in [Shelf::First, Shelf::Retaken, Shelf::Later] {
            durable::sweep(&self.folder(shelf).0);
        }
    }
}
