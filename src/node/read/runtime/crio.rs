//! Reads CRI-O's settings.

use std::path::{Path, PathBuf};

use toml::Value;

use super::settings::{SettingsReader, paths};
use crate::node::snapshot::{Runtime, RuntimeKind};

const SOCKET: &str = "/run/crio/crio.sock";
const MAIN_FILE: &str = "/etc/crio/crio.conf";
const DROP_IN_DIR: &str = "/etc/crio/crio.conf.d";

/// Reads CRI-O's CNI settings from its main file and then its drop-ins, where a later file wins.
/// Returns `None` if the node has neither a readable settings file nor CRI-O's socket.
pub fn read(files: &mut SettingsReader<'_>) -> Option<Runtime> {
    let mut names = vec![PathBuf::from(MAIN_FILE)];
    add_files_below(files, Path::new(DROP_IN_DIR), &mut names);
    let tables: Vec<_> = names
        .iter()
        .filter_map(|file| Some((file, files.table(file)?)))
        .collect();
    let is_invalid = |name: &&PathBuf| files.invalid.iter().any(|(file, _)| file == *name);
    let first_valid = tables.first().map(|(file, _)| *file);
    let first_file = match first_valid.or(names.iter().find(is_invalid)) {
        Some(file) => file.as_path(),
        None if files.exists(SOCKET) => Path::new(MAIN_FILE),
        None => return None,
    };

    let mut runtime = Runtime::with_defaults(RuntimeKind::CriO, first_file, Path::new(SOCKET));
    let mut last_bin_dir = None;
    for (file, table) in &tables {
        let setting = |key| table.get("crio")?.get("network")?.get(key);
        let bin_dirs = paths(setting("plugin_dirs"));
        if !bin_dirs.is_empty() {
            runtime.bin_dirs = bin_dirs;
            runtime.file = file.into();
        }
        if let Some(dir) = setting("plugin_dir") {
            last_bin_dir = paths(Some(dir)).pop();
            runtime.file = file.into();
        }
        if let Some(dir) = paths(setting("network_dir")).pop() {
            runtime.conf_dir = dir;
            runtime.file = file.into();
        }
        if let Some(name) = setting("cni_default_network").and_then(Value::as_str) {
            runtime.default_network = Some(name.to_owned()).filter(|name| !name.is_empty());
            runtime.default_network_file = file.into();
        }
        let listen = || table.get("crio")?.get("api")?.get("listen");
        if let Some(socket) = paths(listen()).pop() {
            runtime.socket = socket;
        }
    }

    // The older `plugin_dir` adds to the list, whichever file came last.
    let last_bin_dir = last_bin_dir.filter(|dir| !runtime.bin_dirs.contains(dir));
    runtime.bin_dirs.extend(last_bin_dir);
    Some(runtime)
}

/// Appends every file below `dir` to `found`, sorted by name, with a subfolder's files in the
/// subfolder's place. A symlink to a folder is not entered.
fn add_files_below(files: &mut SettingsReader<'_>, dir: &Path, found: &mut Vec<PathBuf>) {
    for path in files.expand(&dir.join("*")) {
        let entry = files.root.entry_path(&path).symlink_metadata();
        if entry.is_ok_and(|entry| entry.is_dir()) {
            add_files_below(files, &path, found);
        } else {
            found.push(path);
        }
    }
}
