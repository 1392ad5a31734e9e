//! Reads a runtime's settings files.

use std::path::{Path, PathBuf};

use globset::Glob;
use toml::{Table, Value};

use crate::error::if_present;
use crate::model::names::{base_name, parent};
use crate::snapshot::runtime::Runtime;
use crate::sys::file;
use crate::sys::root::Root;

/// Reads settings files, and notes those that it cannot.
pub struct Files<'a> {
    pub root: &'a Root,
    pub unreadable: Vec<String>,
    /// Each is a file and what is wrong in it. The runtime will not start with one of these.
    pub invalid: Vec<(PathBuf, String)>,
}

impl Files<'_> {
    pub fn table(&mut self, file: &Path) -> Option<Table> {
        let bytes = match if_present(file::read(&self.root.follow(file))) {
            Ok(bytes) => bytes?,
            Err(cause) => {
                self.unreadable.push(format!("{}: {cause}", file.display()));
                return None;
            }
        };
        let parsed = toml::from_slice(&bytes).map_err(|error| {
            (
                file.into(),
                format!("is not valid TOML: {}", error.message()),
            )
        });
        parsed.map_err(|fault| self.invalid.push(fault)).ok()
    }

    /// The files that match a glob in the last component.
    pub fn expand(&mut self, pattern: &Path) -> Vec<PathBuf> {
        let Ok(glob) = Glob::new(&base_name(pattern)).map(|glob| glob.compile_matcher()) else {
            return Vec::new();
        };
        let names = self
            .root
            .names(parent(pattern))
            .map_err(|error| self.unreadable.push(error.message));
        names
            .into_iter()
            .flatten()
            .filter(|name| glob.is_match(name))
            .map(|name| parent(pattern).join(name))
            .collect()
    }
}

/// One path or a list of them.
pub fn paths(value: Option<&Value>) -> Vec<PathBuf> {
    let items = value.map_or(&[][..], |value| {
        value
            .as_array()
            .map_or(std::slice::from_ref(value), Vec::as_slice)
    });
    items
        .iter()
        .filter_map(Value::as_str)
        .filter(|path| !path.is_empty())
        .map(PathBuf::from)
        .collect()
}

/// Takes the directories that one table of `file` sets. Of `bin_keys`, the last that is set
/// counts.
pub fn take_directories(
    runtime: &mut Runtime,
    file: &Path,
    table: &Value,
    bin_keys: &[&str],
    conf_key: &str,
) {
    for bin_dirs in bin_keys
        .iter()
        .map(|key| paths(table.get(key)))
        .filter(|dirs| !dirs.is_empty())
    {
        runtime.bin_dirs = bin_dirs;
        runtime.file = file.into();
    }
    if let Some(conf_dir) = paths(table.get(conf_key)).pop() {
        runtime.conf_dir = conf_dir;
        runtime.file = file.into();
    }
}
