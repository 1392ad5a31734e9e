//! The originals: what we displaced, as three kinds of backup, readable without the record.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use super::backup_dir::{Folder, Item};
use super::claim::{BackupKind, Backups, Claims, Original, Taking};
use super::entry::Entry;
use super::ledger::Ledger;
use super::record::Record;
use super::save_order::SaveOrder;
use super::{json, older};
use crate::sys::any_path::AnyPath;
use crate::sys::{
    Context, Digest, ErrorKind, Result, checkpoint, durable, file, if_present, names_in,
};

const DIR: &str = "originals";
pub const MAX_LATER_BYTES: u64 = 256 << 20;
const MAX_LATER_ITEMS: usize = 128;
const ALL_KINDS: [BackupKind; 3] = [BackupKind::First, BackupKind::Retaken, BackupKind::Later];

/// One file that we hold.
pub struct Held {
    pub path: PathBuf,
    pub entry: Entry,
    pub backup: BackupKind,
    /// When it was saved, in Unix seconds.
    pub time: u64,
    /// Higher for a file that was saved later, even if the clock was set back in between.
    order: u64,
    pub reason: String,
    /// Where the bytes of a regular file are.
    pub bytes: Option<PathBuf>,
    description: PathBuf,
}

pub struct Originals {
    state_dir: PathBuf,
    dir: PathBuf,
    save_order: SaveOrder,
}

impl Originals {
    pub(super) fn new(state_dir: &Path, save_order: SaveOrder) -> Self {
        Self {
            state_dir: state_dir.into(),
            dir: state_dir.join(DIR),
            save_order,
        }
    }

    fn folder(&self, backup: BackupKind) -> Folder {
        Folder::new(&self.dir, backup)
    }

    /// Where one kind of backup is, below the state dir.
    pub fn place(backup: BackupKind) -> PathBuf {
        Path::new(DIR).join(backup.to_string())
    }

    /// Fails with `StateDamaged` if the ledger is.
    pub fn check_ledger(&self) -> Result<Option<()>> {
        Ok(Ledger::read(&self.state_dir)?.map(drop))
    }

    /// Reads what is known, leaving out a damaged ledger. What a change has taken provisionally
    /// counts only if that change `stands`.
    pub fn backups(&self, record: Option<&Record>, stands: bool) -> Result<Backups> {
        let ledger = json::unless_damaged(Ledger::read(&self.state_dir))?;
        let has_ledger = ledger.is_some();
        let ledger = ledger.unwrap_or_default();
        let mut backups = Backups {
            listings: ledger.listings,
            discarded: ledger
                .discarded
                .into_iter()
                .map(|AnyPath(path)| path)
                .collect(),
            ..Backups::default()
        };
        for path in ledger.vacant {
            backups.backs.entry(path).or_default().first = Some(Original::Vacant);
        }

        for backup in [BackupKind::First, BackupKind::Retaken] {
            for description in self.folder(backup).descriptions()? {
                let (path, original) = match Item::read(&description) {
                    Ok(Some(item)) if !item.belongs_in_later => {
                        (Some(item.path), Original::Saved(item.entry))
                    }
                    Ok(_) => continue,
                    Err(error) if error.kind == ErrorKind::StateDamaged => (
                        self.guess_path(backup, &description, record, &backups),
                        Original::Damaged(description.clone()),
                    ),
                    Err(error) => return Err(error),
                };
                match (path, backup) {
                    (Some(path), BackupKind::First) => {
                        backups.backs.entry(path).or_default().first = Some(original)
                    }
                    (Some(path), _) => {
                        backups.backs.entry(path).or_default().retaken = Some(original)
                    }
                    (None, _) => backups.nameless.push(description),
                }
            }
        }

        if !stands {
            for AnyPath(path) in ledger.provisional {
                backups.backs.remove(&path);
                backups.listings.remove(&path);
            }
        }
        if let Some(record) = record {
            older::note_mismatches(record, has_ledger, &mut backups);
        }
        Ok(backups)
    }

    /// A description's name is made from its path, so it can be recognised among the paths we know.
    fn guess_path(
        &self,
        backup: BackupKind,
        description: &Path,
        record: Option<&Record>,
        known: &Backups,
    ) -> Option<PathBuf> {
        let generations = record.into_iter().flat_map(Record::generations);
        let ours = generations
            .flat_map(|generation| generation.files.keys().chain(generation.leftovers.keys()));
        let listed = known
            .listings
            .iter()
            .flat_map(|(dir, names)| names.iter().map(|name| dir.join(name)));
        let folder = self.folder(backup);
        ours.cloned()
            .chain(listed)
            .find(|path| folder.description(path) == description)
    }

    /// The file that should hold a saved entry's bytes, if it does not.
    pub fn damage(
        &self,
        backup: BackupKind,
        path: &Path,
        digest: Digest,
    ) -> Result<Option<PathBuf>> {
        let bytes = self.folder(backup).bytes(path, digest);
        let is_whole = !bytes.is_dir()
            && if_present(file::digest(&bytes)).doing("read", &bytes)? == Some(digest);
        Ok(if is_whole { None } else { Some(bytes) })
    }

    /// All that we hold, by path and then oldest first, and the descriptions that are damaged.
    pub fn list(&self) -> Result<(Vec<Held>, Vec<PathBuf>)> {
        let (mut held, mut damaged) = (Vec::new(), Vec::new());
        for backup in ALL_KINDS {
            let folder = self.folder(backup);
            for description in folder.descriptions()? {
                let Some(item) = json::unless_damaged(Item::read(&description))? else {
                    damaged.push(description);
                    continue;
                };
                held.push(Held {
                    order: item.order,
                    backup: if item.belongs_in_later {
                        BackupKind::Later
                    } else {
                        backup
                    },
                    time: item.time,
                    reason: item.reason,
                    bytes: item
                        .entry
                        .digest()
                        .map(|digest| folder.bytes(&item.path, digest)),
                    path: item.path,
                    entry: item.entry,
                    description,
                });
            }
        }
        held.sort_by_key(|held| {
            (
                held.path.clone(),
                held.backup != BackupKind::First,
                held.order,
            )
        });
        Ok((held, damaged))
    }

    /// The files that may hold these bytes of `path`.
    pub fn copies(&self, path: &Path, digest: Digest) -> [PathBuf; 3] {
        ALL_KINDS.map(|backup| self.folder(backup).bytes(path, digest))
    }

    /// Notes the paths that are taken for the first time, and the configs that a conf dir held
    /// before us. For a change, these notes are provisional until `confirm`.
    pub fn note(
        &self,
        takings: &[Taking],
        listing: Option<(&Path, &BTreeSet<String>)>,
        is_change: bool,
    ) -> Result<()> {
        let firsts: Vec<&Taking> = takings
            .iter()
            .filter(|taking| taking.backup == BackupKind::First)
            .collect();
        if firsts.is_empty() && listing.is_none() {
            return Ok(());
        }
        Ledger::update(&self.state_dir, |ledger| {
            let mut new = Vec::new();
            for Taking { path, found, .. } in firsts {
                // The plan has seen no first original here, so whatever is there belongs in
                // `later/`.
                self.demote(path, &[BackupKind::First, BackupKind::Retaken])?;
                ledger.discarded.retain(|AnyPath(other)| other != path);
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
            backup,
            reason,
        } = taking;
        let is_on = |backup| match self.folder(backup).get(path)? {
            Some(item) if Some(&item.entry) == found.as_ref() => match item.entry.digest() {
                Some(digest) => Ok(self.damage(backup, path, digest)?.is_none()),
                None => Ok(true),
            },
            _ => Ok(false),
        };
        if is_on(*backup)? {
            return Ok(());
        }
        if *backup == BackupKind::Retaken {
            self.demote(path, &[BackupKind::Retaken])?;
        }
        match found {
            Some(found) if !is_on(BackupKind::First)? => {
                self.folder(*backup)
                    .put(path, real, found, reason, self.next_order())
            }
            _ => Ok(()),
        }
    }

    fn next_order(&self) -> u64 {
        self.save_order.next(|| {
            let highest = ALL_KINDS.map(|backup| self.folder(backup).highest_order());
            highest.into_iter().max().unwrap_or(0)
        })
    }

    fn demote(&self, path: &Path, backups: &[BackupKind]) -> Result<()> {
        for backup in backups {
            self.folder(*backup)
                .demote(path, &self.folder(BackupKind::Later))?;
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
                self.demote(&path, &[BackupKind::First])?;
            }
            Ok(())
        })
    }

    /// Lets go of each of these originals that `find` shows to be back in place. After a restore,
    /// nothing else is owed to the node.
    pub fn release(
        &self,
        released: &BTreeMap<PathBuf, BackupKind>,
        is_restore: bool,
        find: impl Fn(&Path) -> Result<Option<Entry>>,
    ) -> Result<()> {
        Ledger::update(&self.state_dir, |ledger| {
            for (path, backup) in released {
                let folder = self.folder(*backup);
                match folder.get(path)? {
                    Some(item) if Entry::satisfies(find(path)?.as_ref(), Some(&item.entry)) => {
                        folder.remove(&item)?
                    }
                    Some(_) => continue,
                    None => {}
                }
                if *backup == BackupKind::First {
                    ledger.vacant.remove(path);
                    ledger.discarded.retain(|AnyPath(other)| other != path);
                    self.demote(path, &[BackupKind::Retaken])?;
                }
            }
            if is_restore {
                ledger.listings.clear();
            }
            Ok(())
        })
    }

    /// Forgets these items for good. `finish_discarding` then deletes their bytes.
    ///
    /// The ledger comes first: it notes the bytes, and that nothing goes back to the path of a
    /// first original. Neither note counts while the item's description is there.
    pub fn discard(&self, items: &[Held]) -> Result<()> {
        Ledger::update(&self.state_dir, |ledger| {
            for held in items {
                let bytes = held
                    .bytes
                    .iter()
                    .filter_map(|bytes| bytes.strip_prefix(&self.state_dir).ok());
                ledger.discarding.extend(bytes.map(PathBuf::from));

                // The ledger's JSON has no room for a vacant path that is not UTF-8.
                let is_owed = held.backup == BackupKind::First && held.path.to_str().is_some();
                if is_owed && ledger.vacant.insert(held.path.clone()) {
                    ledger.discarded.push(AnyPath(held.path.clone()));
                }
            }
            Ok(())
        })?;

        for held in items {
            checkpoint::reach("discard")?;
            durable::remove(&held.description)?;
        }
        Ok(())
    }

    /// Deletes the bytes that a discard has noted, unless an item still has them.
    pub fn finish_discarding(&self) -> Result<()> {
        Ledger::update(&self.state_dir, |ledger| {
            if ledger.discarding.is_empty() {
                return Ok(());
            }
            let (held, _) = self.list()?;
            let noted = std::mem::take(&mut ledger.discarding);
            for backup in ALL_KINDS {
                for name in names_in(&self.folder(backup).dir)? {
                    let file = Self::place(backup).join(name);
                    let real = self.state_dir.join(&file);
                    if noted.contains(&file)
                        && held.iter().all(|item| item.bytes.as_ref() != Some(&real))
                    {
                        checkpoint::reach("discard-bytes")?;
                        durable::remove(&real)?;
                    }
                }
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
        for description in self.folder(BackupKind::First).descriptions()? {
            if let Some(Item {
                path,
                belongs_in_later: true,
                ..
            }) = json::unless_damaged(Item::read(&description))?
            {
                self.demote(&path, &[BackupKind::First])?;
            }
        }
        self.folder(BackupKind::Later)
            .trim(MAX_LATER_ITEMS, MAX_LATER_BYTES)
    }

    pub fn sweep(&self) {
        durable::sweep(&self.dir);
        for backup in ALL_KINDS {
            durable::sweep(&self.folder(backup).dir);
        }
    }
}
