//! The saved files: every version of a file that we replaced or removed, and had not written.
//!
//! A version is saved under its path and digest, and saving never overwrites another. Where it lies
//! does not decide when it comes back. Three kinds of pointer do:
//!
//! - The first original of each path, for `uninstall --restore`. The description in `first/` is
//!   that pointer, so a restore needs no record. All other versions lie in `later/`.
//! - What each file of ours last displaced, for `uninstall` and `--prune`: `Generation::displaced`.
//! - What the last change took away, for `rollback`: `Record::undo`.
//!
//! A version goes only when it is back in its place, when an operator discards it, or when it has
//! no pointer and the budget is used up.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use super::claim::{Backup, BackupKind, FirstOriginals, Original};
use super::entry::Entry;
use super::intent::{Action, Intent, Operation};
use super::ledger::Ledger;
use super::record::Record;
use super::save_order::SaveOrder;
use super::saved_file::{self, SavedFile};
use super::{json, older};
use crate::sys::any_path::AnyPath;
use crate::sys::{
    Context, Digest, ErrorKind, Result, base_name, checkpoint, durable, if_present, is_config_name,
    names_in, text,
};

const DIR: &str = "originals";
/// The room for the versions that no pointer leads to.
pub const SAVED_BYTES_BUDGET: u64 = 256 << 20;
/// What a version costs besides its bytes. It also bounds their number, at 8,192.
const BYTES_PER_VERSION: u64 = 32 << 10;

/// Whether a version of a file can be put back.
#[derive(Clone, Debug)]
pub enum Availability {
    Intact,
    /// It is not among the saved files, as after `originals --discard`.
    Gone,
    /// This file of the state dir should hold its bytes, and does not.
    Damaged(PathBuf),
}

/// The folder `originals/` of the state dir.
pub struct Originals {
    state_dir: PathBuf,
    pub(super) first: PathBuf,
    later: PathBuf,
    /// Only old releases save files here. They count as later versions.
    pub(super) retaken: PathBuf,
    save_order: SaveOrder,
}

impl Originals {
    pub(super) fn new(state_dir: &Path, save_order: SaveOrder) -> Self {
        Self {
            state_dir: state_dir.into(),
            first: state_dir.join(Self::place(BackupKind::First)),
            later: state_dir.join(Self::place(BackupKind::Later)),
            retaken: state_dir.join(DIR).join(older::RETAKEN),
            save_order,
        }
    }

    /// Returns the folder for this kind of saved file, relative to the state dir.
    pub fn place(kind: BackupKind) -> PathBuf {
        Path::new(DIR).join(kind.to_string())
    }

    fn folders(&self) -> [&Path; 3] {
        [&self.first, &self.later, &self.retaken]
    }

    /// Returns `None` if there is no ledger, and fails with `StateDamaged` if it is damaged.
    pub fn check_ledger(&self) -> Result<Option<()>> {
        Ok(Ledger::read(&self.state_dir)?.map(drop))
    }

    /// Reads the first originals, leaving out a damaged ledger. Those that an unfinished change has
    /// noted count only if `change_stands`.
    pub fn firsts(&self, record: Option<&Record>, change_stands: bool) -> Result<FirstOriginals> {
        let ledger = json::unless_damaged(Ledger::read(&self.state_dir))?;
        let has_ledger = ledger.is_some();
        let ledger = ledger.unwrap_or_default();
        let vacant = ledger.vacant.into_iter();
        let discarded = ledger.discarded.into_iter();
        let mut firsts = FirstOriginals {
            by_path: vacant.map(|path| (path, Original::Vacant)).collect(),
            config_names: ledger.listings,
            discarded: discarded.map(|AnyPath(path)| path).collect(),
            ..FirstOriginals::default()
        };

        for description in descriptions_in(&self.first)? {
            match SavedFile::read(&description) {
                Ok(Some(saved)) if saved.kind == BackupKind::First => {
                    firsts
                        .by_path
                        .insert(saved.path, Original::Saved(saved.entry));
                }
                Ok(_) => {}
                Err(error) if error.kind == ErrorKind::StateDamaged => {
                    if let Some(path) = self.guess_path(&description, record, &firsts) {
                        firsts.by_path.insert(path, Original::Damaged(description));
                    } else {
                        firsts.nameless.push(description);
                    }
                }
                Err(error) => return Err(error),
            }
        }

        if !change_stands {
            for AnyPath(path) in ledger.provisional {
                firsts.by_path.remove(&path);
                firsts.config_names.remove(&path);
            }
        }
        if let Some(record) = record {
            firsts.still_in_place = older::originals_still_in_place(record, has_ledger, &firsts);
        }
        Ok(firsts)
    }

    /// Finds the path that a damaged description in `first/` is about. Its name is made from that
    /// path, so it can be recognised among the paths that we know.
    fn guess_path(
        &self,
        description: &Path,
        record: Option<&Record>,
        known: &FirstOriginals,
    ) -> Option<PathBuf> {
        let generations = record.into_iter().flat_map(Record::generations);
        let ours = generations
            .flat_map(|generation| generation.files.keys().chain(generation.leftovers.keys()));
        let listed = known
            .config_names
            .iter()
            .flat_map(|(dir, names)| names.iter().map(|name| dir.join(name)));
        ours.cloned()
            .chain(listed)
            .find(|path| saved_file::sole_description(&self.first, path) == description)
    }

    /// Returns every saved file, and the descriptions that are damaged. The files are sorted by
    /// path, and each path's versions from its first original to the newest.
    pub fn list(&self) -> Result<(Vec<SavedFile>, Vec<PathBuf>)> {
        let (mut all, mut damaged) = (Vec::new(), Vec::new());
        for folder in self.folders() {
            for description in descriptions_in(folder)? {
                match json::unless_damaged(SavedFile::read(&description))? {
                    Some(saved) => all.push(saved),
                    None => damaged.push(description),
                }
            }
        }
        all.sort_by_key(|saved| (saved.path.clone(), saved.kind, saved.order));
        Ok((all, damaged))
    }

    /// Returns the saved files that are this version of `path`, whatever their mode and owner.
    fn versions_like(&self, path: &Path, entry: &Entry) -> Result<Vec<SavedFile>> {
        let mut descriptions = vec![
            saved_file::sole_description(&self.first, path),
            saved_file::later_description(&self.later, path, &entry.form),
        ];
        descriptions.extend(older::descriptions_of(path, &self.later, &self.retaken));

        let mut found = Vec::new();
        for description in descriptions {
            let saved = json::unless_damaged(SavedFile::read(&description))?;
            found.extend(saved.filter(|saved| saved.entry.form == entry.form));
        }
        Ok(found)
    }

    /// Returns the files that may hold these bytes of `path`.
    pub fn copies(&self, path: &Path, digest: Digest) -> [PathBuf; 3] {
        self.folders()
            .map(|folder| saved_file::bytes_path(folder, path, digest))
    }

    /// Tells whether `entry` can be put back at `path`. Intact bytes are enough for that, even if
    /// their description is damaged.
    pub fn availability(&self, path: &Path, entry: &Entry) -> Result<Availability> {
        if let Some(digest) = entry.digest() {
            for copy in self.copies(path, digest) {
                if saved_file::has_digest(&copy, digest)? {
                    return Ok(Availability::Intact);
                }
            }
        }
        let described = self.versions_like(path, entry)?.into_iter().next();
        Ok(match described.map(|saved| saved.bytes) {
            None => Availability::Gone,
            Some(None) => Availability::Intact,
            Some(Some(bytes)) => Availability::Damaged(bytes),
        })
    }

    /// Notes in the ledger the paths that get a first original, and the configs that a conf dir
    /// held before us. For a change, these notes are provisional until `confirm`.
    pub fn note_firsts(
        &self,
        backups: &[Backup],
        config_names: Option<(&Path, &BTreeSet<String>)>,
        is_change: bool,
    ) -> Result<()> {
        let firsts: Vec<&Backup> = backups
            .iter()
            .filter(|backup| backup.kind == BackupKind::First)
            .collect();
        if firsts.is_empty() && config_names.is_none() {
            return Ok(());
        }
        Ledger::update(&self.state_dir, |ledger| {
            let mut new = Vec::new();
            for Backup { path, found, .. } in firsts {
                // The plan has seen no first original here, so whatever `first/` holds is none.
                self.move_out_of_first(path)?;
                ledger.discarded.retain(|AnyPath(other)| other != path);
                if found.is_none() {
                    ledger.vacant.insert(path.clone());
                }
                new.push(AnyPath(path.clone()));
            }
            if let Some((conf_dir, names)) = config_names {
                ledger.listings.insert(conf_dir.into(), names.clone());
                new.push(AnyPath(conf_dir.into()));
            }
            if is_change {
                ledger.provisional.extend(new);
            }
            Ok(())
        })
    }

    /// Makes the file that `first/` has for `path`, if any, a later version.
    fn move_out_of_first(&self, path: &Path) -> Result<()> {
        let description = saved_file::sole_description(&self.first, path);
        let saved = json::unless_damaged(SavedFile::read(&description))?;
        saved.map_or(Ok(()), |saved| saved.move_to(&self.later))
    }

    /// Saves what `backup` has found, which can be read at `real`. It writes nothing if that
    /// version is saved already, and mends that copy if it is damaged.
    pub fn save(&self, backup: &Backup, real: &Path) -> Result<()> {
        let Some(found) = &backup.found else {
            return Ok(());
        };
        for saved in self.versions_like(&backup.path, found)? {
            let is_sufficient = backup.kind == BackupKind::Later || saved.kind == BackupKind::First;
            if is_sufficient
                && (saved.is_intact()? || saved.mend(real).is_ok_and(|is_mended| is_mended))
            {
                return Ok(());
            }
        }
        let folder = self.state_dir.join(Self::place(backup.kind));
        saved_file::write(&folder, backup, found, real, self.next_order())
    }

    /// Returns a number above that of every saved file. A description that cannot be read is passed
    /// over, since it must not keep another file from being saved.
    fn next_order(&self) -> u64 {
        self.save_order.next(|| {
            let folders = self.folders().into_iter();
            let descriptions =
                folders.flat_map(|folder| descriptions_in(folder).unwrap_or_default());
            let order = |description: PathBuf| Some(SavedFile::read(&description).ok()??.order);
            descriptions.filter_map(order).max().unwrap_or(0)
        })
    }

    /// Makes the first originals that a change has noted final.
    pub fn confirm(&self) -> Result<()> {
        Ledger::update(&self.state_dir, |ledger| {
            ledger.provisional.clear();
            Ok(())
        })
    }

    /// Drops the first originals of a change that did not happen. Their copies stay, as later
    /// versions.
    pub fn disclaim(&self) -> Result<()> {
        Ledger::update(&self.state_dir, |ledger| {
            for AnyPath(path) in std::mem::take(&mut ledger.provisional) {
                ledger.vacant.remove(&path);
                ledger.listings.remove(&path);
                self.move_out_of_first(&path)?;
            }
            Ok(())
        })
    }

    /// Deletes the saved files that the committed `intent` has put back, each only if `find` shows
    /// it to be in its place.
    pub fn release(
        &self,
        intent: &Intent,
        find: impl Fn(&Path) -> Result<Option<Entry>>,
    ) -> Result<()> {
        let mut back_in_place = Vec::new();
        for step in &intent.steps {
            if let (Action::Restore, Some(entry)) = (step.action, &step.after)
                && Entry::satisfies(find(&step.path)?.as_ref(), Some(entry))
            {
                let versions = self.versions_like(&step.path, entry)?.into_iter();
                back_in_place.extend(versions.filter(|saved| saved.kind == BackupKind::Later));
            }
        }
        let mut settled = BTreeSet::new();
        for path in &intent.released {
            let description = saved_file::sole_description(&self.first, path);
            match json::unless_damaged(SavedFile::read(&description))? {
                Some(saved) if Entry::satisfies(find(path)?.as_ref(), Some(&saved.entry)) => {
                    back_in_place.push(saved);
                }
                Some(_) => continue,
                None => {}
            }
            settled.insert(path);
        }
        for saved in back_in_place {
            durable::remove(&saved.description)?;
            saved.bytes.as_deref().map_or(Ok(()), durable::remove)?;
        }

        Ledger::update(&self.state_dir, |ledger| {
            ledger.vacant.retain(|path| !settled.contains(path));
            ledger
                .discarded
                .retain(|AnyPath(path)| !settled.contains(path));
            // With nothing left to give back, the next publication is a first one again.
            let owes_nothing = ledger.vacant.is_empty() && descriptions_in(&self.first)?.is_empty();
            if owes_nothing || intent.operation == Operation::Restore {
                ledger.listings.clear();
            }
            Ok(())
        })
    }

    /// Forgets these saved files for good. `finish_discarding` then deletes their bytes.
    ///
    /// The ledger comes first: it notes the bytes, and that nothing goes back to the path of a
    /// first original. Neither note counts while the file's description is there.
    pub fn discard(&self, files: &[SavedFile]) -> Result<()> {
        Ledger::update(&self.state_dir, |ledger| {
            for saved in files {
                let bytes = saved.bytes.iter();
                let relative = bytes.filter_map(|bytes| bytes.strip_prefix(&self.state_dir).ok());
                ledger.discarding.extend(relative.map(PathBuf::from));

                // The ledger's JSON has no room for a vacant path that is not UTF-8.
                let is_first = saved.kind == BackupKind::First && saved.path.to_str().is_some();
                if is_first && ledger.vacant.insert(saved.path.clone()) {
                    ledger.discarded.push(AnyPath(saved.path.clone()));
                }
            }
            Ok(())
        })?;

        for saved in files {
            checkpoint::reach("discard")?;
            durable::remove(&saved.description)?;
        }
        Ok(())
    }

    /// Deletes the bytes that a discard has noted, unless a description still leads to them.
    pub fn finish_discarding(&self) -> Result<()> {
        Ledger::update(&self.state_dir, |ledger| {
            if ledger.discarding.is_empty() {
                return Ok(());
            }
            let (all, _) = self.list()?;
            let in_use: BTreeSet<PathBuf> =
                all.into_iter().filter_map(|saved| saved.bytes).collect();
            let noted = std::mem::take(&mut ledger.discarding);
            // The folders are listed, so that a damaged ledger cannot name a file outside them.
            for folder in self.folders() {
                for real in names_in(folder)?.into_iter().map(|name| folder.join(name)) {
                    let relative = real.strip_prefix(&self.state_dir).unwrap_or(&real);
                    if noted.contains(relative) && !in_use.contains(&real) {
                        checkpoint::reach("discard-bytes")?;
                        durable::remove(&real)?;
                    }
                }
            }
            Ok(())
        })
    }

    /// Writes a lost ledger anew, as far as `firsts` tells.
    pub fn rebuild_ledger(&self, firsts: &FirstOriginals) -> Result<()> {
        Ledger::update(&self.state_dir, |ledger| {
            let all = firsts.by_path.iter();
            let vacant = all.filter(|(_, original)| **original == Original::Vacant);
            ledger.vacant.extend(vacant.map(|(path, _)| path.clone()));
            Ok(())
        })
    }

    /// Returns the saved files that must go, so that those with no pointer fit into the budget.
    ///
    /// The oldest go first. Configs go only after all plugins, so that a flood of plugins cannot
    /// push out the only copy of a config.
    pub fn over_budget(&self, record: &Record) -> Result<Vec<SavedFile>> {
        // Most nodes are far below the budget, and the sizes alone show that.
        let mut upper_bound = 0;
        for folder in [&self.later, &self.retaken] {
            for name in names_in(folder)? {
                upper_bound += BYTES_PER_VERSION + size_of(&folder.join(name))?;
            }
        }
        if upper_bound <= SAVED_BYTES_BUDGET {
            return Ok(Vec::new());
        }

        let mut candidates = Vec::new();
        for saved in self.list()?.0 {
            if saved.kind == BackupKind::Later && !record.points_to(&saved.path, &saved.entry) {
                let size = saved.bytes.as_deref().map_or(Ok(0), size_of)?;
                candidates.push((saved, size));
            }
        }
        candidates.sort_by_key(|(saved, size)| {
            let is_config =
                is_config_name(&base_name(&saved.path)) && *size <= text::MAX_FILE_BYTES;
            (is_config, saved.order)
        });

        let costs = candidates.iter().map(|(_, size)| BYTES_PER_VERSION + size);
        let mut used: u64 = costs.sum();
        let mut evicted = Vec::new();
        for (saved, size) in candidates {
            if used <= SAVED_BYTES_BUDGET {
                break;
            }
            used -= BYTES_PER_VERSION + size;
            evicted.push(saved);
        }
        Ok(evicted)
    }

    /// Removes the temporary files of dead runs.
    pub fn sweep(&self) {
        durable::sweep(&self.state_dir.join(DIR));
        for folder in self.folders() {
            durable::sweep(folder);
        }
    }
}

/// Returns the real paths of the descriptions in `folder`.
pub(super) fn descriptions_in(folder: &Path) -> Result<Vec<PathBuf>> {
    let files = names_in(folder)?.into_iter().map(|name| folder.join(name));
    let is_description = |file: &PathBuf| file.extension().is_some_and(|ending| ending == "json");
    Ok(files.filter(is_description).collect())
}

fn size_of(file: &Path) -> Result<u64> {
    let metadata = if_present(fs::metadata(file)).doing("inspect", file)?;
    Ok(metadata.map_or(0, |metadata| metadata.len()))
}
