//! The survey: how the node compares with a generation.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde::Serialize;
use strum::{Display, VariantNames};

use crate::cni;
use crate::node::{Analysis, ClassifiedConfigs, ConfigClass, ConfigFile, Snapshot, StaleReason};
use crate::state::{Content, DeclaredConfig, DeclaredFile, Entry, EntryKind, Generation};
use crate::sys::Result;

/// How a file compares with the record. Its name is public, as `files[].state`.
#[derive(Clone, Copy, Debug, Display, PartialEq, Serialize, VariantNames)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum FileState {
    Ok,
    /// Another installer's working copy, under `--if-missing`.
    Kept,
    /// A config, while its first publication is put off.
    Waiting,
    Missing,
    Modified,
    WrongMode,
    WrongOwner,
    WrongType,
    Unreadable,
    /// Someone else's config, due to be retired.
    Stale,
    /// A plugin that `--remove` names.
    Unwanted,
    Contested,
}

impl FileState {
    pub fn is_drift(self) -> bool {
        !matches!(self, Self::Ok | Self::Kept | Self::Waiting)
    }
}

/// What stands in the place of one declared file.
#[derive(Clone, Debug)]
pub struct ComparedFile {
    pub found: Result<Option<Entry>>,
    pub state: FileState,
}

#[derive(Clone, Debug, Default)]
pub struct Drift {
    pub files: BTreeMap<PathBuf, ComparedFile>,
    /// The plugins that `--remove` names. A bin dir that cannot be listed is here with its error.
    pub unwanted: BTreeMap<PathBuf, Result<Entry>>,
    pub configs: ClassifiedConfigs,
}

impl Drift {
    /// Compares the node with the analysis's generation. Without one, nothing has drifted.
    pub fn of(analysis: &Analysis) -> Self {
        let Some(target) = &analysis.generation else {
            return Self::default();
        };
        let snapshot = &analysis.snapshot;
        let standings = analysis.classified_configs().clone();
        let mut files = BTreeMap::new();
        for (path, file) in &target.files {
            let mut found = snapshot.entry(path);
            let state = match &file.content {
                Content::Plugin(_) => plugin_state(snapshot, target, path, &mut found),
                Content::Config(_) if target.waits_for.is_some() => FileState::Waiting,
                Content::Config(config) => {
                    // Without the listing, nobody knows what the runtime would load instead.
                    if let Err(error) = snapshot.reads.listings.get(&target.conf_dir) {
                        found = Err(error);
                    }
                    config_state(
                        target,
                        file,
                        &found,
                        means(config, target, &analysis.config(path)),
                    )
                }
            };
            files.insert(path.clone(), ComparedFile { found, state });
        }

        Self {
            files,
            unwanted: unwanted(snapshot, target),
            configs: standings,
        }
    }

    /// Each file that is not as declared, stale configs and unwanted plugins included.
    pub fn by_path(&self) -> BTreeMap<PathBuf, FileState> {
        let ours = self
            .files
            .iter()
            .map(|(path, file)| (path, file.state))
            .filter(|(_, state)| state.is_drift());
        let stale = self.stale().map(|(path, _)| (path, FileState::Stale));
        let unwanted = self.unwanted.iter().map(|(path, found)| match found {
            Ok(_) => (path, FileState::Unwanted),
            Err(_) => (path, FileState::Unreadable),
        });
        ours.chain(stale)
            .chain(unwanted)
            .map(|(path, state)| (path.clone(), state))
            .collect()
    }

    pub fn stale(&self) -> impl Iterator<Item = (&PathBuf, StaleReason)> {
        self.configs
            .iter()
            .filter_map(|(file, standing)| match standing {
                ConfigClass::Stale(reason) => Some((&file.path, *reason)),
                _ => None,
            })
    }
}

fn unwanted(snapshot: &Snapshot, target: &Generation) -> BTreeMap<PathBuf, Result<Entry>> {
    if target.rules.remove.is_empty() {
        return BTreeMap::new();
    }
    let paths = match snapshot.paths_in(&target.bin_dir) {
        Ok(paths) => paths,
        Err(error) => return [(target.bin_dir.clone(), Err(error))].into(),
    };

    let mut unwanted = BTreeMap::new();
    for path in paths.into_iter().filter(|path| target.removes(path)) {
        match snapshot.entry(&path).transpose() {
            // No runtime can call these, and a glob may match such a thing as `lost+found`.
            None
            | Some(Ok(Entry {
                form: EntryKind::Directory | EntryKind::Fifo | EntryKind::Special,
                ..
            })) => {}
            Some(found) => {
                unwanted.insert(path, found);
            }
        }
    }
    unwanted
}

fn plugin_state(
    snapshot: &Snapshot,
    target: &Generation,
    path: &Path,
    found: &mut Result<Option<Entry>>,
) -> FileState {
    let state = compare(target, &target.files[path], found);
    let claim = snapshot.stored.claims.of(path);
    let is_theirs = matches!(found, Ok(Some(entry)) if !claim.holds_ours(Some(entry)));
    if !state.is_drift() || !is_theirs || !target.shares(path) {
        return state;
    }
    match is_working(snapshot, path) {
        Ok(true) => FileState::Kept,
        Ok(false) => state,
        Err(error) => {
            *found = Err(error);
            FileState::Unreadable
        }
    }
}

/// Whether another installer's copy is a whole program for this machine.
fn is_working(snapshot: &Snapshot, path: &Path) -> Result<bool> {
    let Some(program) = snapshot.program(path)? else {
        return Ok(false);
    };
    Ok(snapshot.is_executable(&program)? && snapshot.reads.headers.get(&program)?.is_ok())
}

fn compare(target: &Generation, file: &DeclaredFile, found: &Result<Option<Entry>>) -> FileState {
    let found = match found {
        Err(_) => return FileState::Unreadable,
        Ok(None) => return FileState::Missing,
        Ok(Some(found)) => found,
    };
    match found.form {
        EntryKind::Unreadable => FileState::Unreadable,
        EntryKind::Oversized => FileState::Modified,
        EntryKind::File(digest) if digest != file.sha256 => FileState::Modified,
        EntryKind::File(_) if found.mode != file.mode => FileState::WrongMode,
        EntryKind::File(_) if found.uid != target.uid => FileState::WrongOwner,
        EntryKind::File(_) => FileState::Ok,
        _ => FileState::WrongType,
    }
}

/// Whether `file` is our config, whatever its formatting and its chained entries.
fn means(config: &DeclaredConfig, target: &Generation, file: &ConfigFile) -> bool {
    let own_part =
        |live| cni::split_mesh_entries(live, Some(&config.network), &target.rules.keep_chained).0;
    file.valid()
        .is_some_and(|live| own_part(live) == *config.network)
}

fn config_state(
    target: &Generation,
    file: &DeclaredFile,
    found: &Result<Option<Entry>>,
    means_ours: bool,
) -> FileState {
    let Ok(Some(Entry {
        form: EntryKind::File(_),
        mode,
        ..
    })) = found
    else {
        return compare(target, file, found);
    };

    // A mesh rewrites the file with a mode of its own, so only a mode that lets others choose what
    // root runs counts as drift.
    let is_newly_writable = mode & !file.mode & 0o022 != 0;
    match (means_ours, is_newly_writable) {
        (false, _) => FileState::Modified,
        (true, true) => FileState::WrongMode,
        (true, false) => FileState::Ok,
    }
}
