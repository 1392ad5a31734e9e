//! Compares the node with a generation. Each difference is drift.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde::Serialize;
use strum::{Display, VariantNames};

use crate::cni;
use crate::node::{Analysis, ClassifiedConfigs, ConfigClass, ConfigFile, Snapshot, StaleReason};
use crate::state::{Content, DeclaredConfig, DeclaredFile, Entry, EntryKind, Generation};
use crate::sys::Result;
use crate::sys::{base_name, text};

/// How a file on the node compares with a generation. The variants' names are public, as
/// `files[].state`.
#[derive(Clone, Copy, Debug, Display, PartialEq, Serialize, VariantNames)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum FileState {
    Ok,
    /// The file is another installer's working copy of a plugin, which `--if-missing` accepts.
    Kept,
    /// The file is a config whose first publication is put off.
    Waiting,
    Missing,
    Modified,
    WrongMode,
    WrongOwner,
    /// Something other than a regular file is at the path, such as a symlink.
    WrongType,
    Unreadable,
    /// The file is another program's config, and is due to be retired.
    Stale,
    /// The file is a plugin that `--remove` names.
    Unwanted,
    /// Another program keeps undoing the watcher's repairs of the file.
    Contested,
}

impl FileState {
    /// Returns true if a file in this state is not as it should be.
    pub fn is_drift(self) -> bool {
        !matches!(self, Self::Ok | Self::Kept | Self::Waiting)
    }
}

/// What is at the path of one declared file, and how that compares with the declaration.
#[derive(Clone, Debug)]
pub struct ComparedFile {
    /// What is at the path, or `None` if nothing is. An error means that we could not compare it.
    pub found: Result<Option<Entry>>,
    pub state: FileState,
}

/// The result of comparing the node with a generation.
#[derive(Clone, Debug, Default)]
pub struct Drift {
    /// Every declared file, including those that are as they should be.
    pub files: BTreeMap<PathBuf, ComparedFile>,
    /// The plugins on the node that `--remove` names. If the bin dir cannot be listed, this holds
    /// the bin dir itself with the error.
    pub unwanted: BTreeMap<PathBuf, Result<Entry>>,
    /// The configs in the conf dir, each with its class, such as stale.
    pub configs: ClassifiedConfigs,
}

impl Drift {
    /// Compares the node with the generation of `analysis`. Without a generation there is no drift.
    pub fn of(analysis: &Analysis) -> Self {
        let Some(target) = &analysis.generation else {
            return Self::default();
        };
        let snapshot = &analysis.snapshot;
        let configs = analysis.classified_configs().clone();
        let mut files = BTreeMap::new();
        for (path, file) in &target.files {
            let mut found = snapshot.entry(path);
            let state = match &file.content {
                Content::Plugin(_) => plugin_state(snapshot, target, path, &mut found),
                Content::Config(_) if target.waits_for.is_some() => FileState::Waiting,
                Content::Config(config) => {
                    // If the conf dir cannot be listed, the config counts as unreadable, because we
                    // cannot tell whether the runtime would load another one.
                    if let Err(error) = snapshot.reads.config_paths.get(&target.conf_dir) {
                        found = Err(error);
                    }
                    config_state(
                        target,
                        file,
                        &found,
                        is_our_config(config, target, &analysis.config(path)),
                    )
                }
            };
            files.insert(path.clone(), ComparedFile { found, state });
        }

        Self {
            files,
            unwanted: unwanted_plugins(snapshot, target),
            configs,
        }
    }

    /// Returns the state of each path that has drifted, including stale configs and unwanted
    /// plugins.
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

    /// Returns the configs that are due to be retired, each with the reason.
    pub fn stale(&self) -> impl Iterator<Item = (&PathBuf, StaleReason)> {
        self.configs.iter().filter_map(|(file, class)| match class {
            ConfigClass::Stale(reason) => Some((&file.path, *reason)),
            _ => None,
        })
    }
}

/// Names the setting with which we give way to another program that keeps changing `path`.
pub fn way_to_end_contest(generation: &Generation, path: &Path) -> String {
    let name = text::shell_quote(Path::new(&base_name(path)));
    let declared = generation.files.get(path);
    match declared.map(DeclaredFile::config) {
        None if generation.removes(path) => format!("to let it stay, take {name} out of --remove"),
        None => format!("to let it stay, set --keep-config {name}"),
        Some(Some(config)) if config.is_conflist => {
            "to leave the config to that program, set --no-conflist".into()
        }
        Some(Some(_)) => format!("to leave it to that program, take {name} out of --network"),
        Some(None) if generation.accepts_other_copy(path) => {
            format!("to leave it to that program, set --skip {name}")
        }
        Some(None) => format!(
            "to accept that program's working copy, set --if-missing {name}, or --skip {name} to never touch it"
        ),
    }
}

/// Finds the files in the bin dir that the target's `remove` names. If the bin dir cannot be
/// listed, returns the bin dir with the error.
fn unwanted_plugins(snapshot: &Snapshot, target: &Generation) -> BTreeMap<PathBuf, Result<Entry>> {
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
            // Skip whatever a runtime cannot call, since a glob may match a directory such as
            // `lost+found`.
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

/// Compares the plugin at `path` with its declaration. Under `--if-missing`, another installer's
/// copy is `Kept` if it works. If that copy cannot be inspected, the error replaces `found`.
fn plugin_state(
    snapshot: &Snapshot,
    target: &Generation,
    path: &Path,
    found: &mut Result<Option<Entry>>,
) -> FileState {
    let state = compare_entry(target, &target.files[path], found);
    let claim = snapshot.stored.claims.of(path);
    let is_theirs = matches!(found, Ok(Some(entry)) if !claim.holds_ours(Some(entry)));
    let may_be_kept = state.is_drift() && is_theirs && target.accepts_other_copy(path);
    if !may_be_kept {
        return state;
    }
    match is_working_program(snapshot, path) {
        Ok(true) => FileState::Kept,
        Ok(false) => state,
        Err(error) => {
            *found = Err(error);
            FileState::Unreadable
        }
    }
}

/// Returns true if `path` leads to an executable whose header shows no defect, such as being built
/// for another architecture. The program is not run.
fn is_working_program(snapshot: &Snapshot, path: &Path) -> Result<bool> {
    let Some(program) = snapshot.program(path)? else {
        return Ok(false);
    };
    Ok(snapshot.is_executable(&program)? && snapshot.reads.headers.get(&program)?.is_ok())
}

/// Compares what was `found` with the declared `file`: its type, digest, mode and owner.
fn compare_entry(
    target: &Generation,
    file: &DeclaredFile,
    found: &Result<Option<Entry>>,
) -> FileState {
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

/// Returns true if `file` says the same as the declared `config`, apart from formatting and from
/// the entries that a service mesh has chained into it.
fn is_our_config(config: &DeclaredConfig, target: &Generation, file: &ConfigFile) -> bool {
    let own_part =
        |live| cni::split_mesh_entries(live, Some(&config.network), &target.rules.keep_chained).0;
    file.valid()
        .is_some_and(|live| own_part(live) == *config.network)
}

/// Compares a config on the node with its declaration. A regular file is judged by its meaning
/// (`is_our_config`) rather than by its bytes.
fn config_state(
    target: &Generation,
    file: &DeclaredFile,
    found: &Result<Option<Entry>>,
    is_our_config: bool,
) -> FileState {
    let Ok(Some(Entry {
        form: EntryKind::File(_),
        mode,
        ..
    })) = found
    else {
        return compare_entry(target, file, found);
    };

    // A mesh rewrites the file with a mode of its own, so another mode is normally no drift. It is
    // drift if it newly lets the group or others write, since they could choose what root runs.
    let is_newly_writable = mode & !file.mode & 0o022 != 0;
    if !is_our_config {
        FileState::Modified
    } else if is_newly_writable {
        FileState::WrongMode
    } else {
        FileState::Ok
    }
}
