//! Reads a runtime's settings files.

use std::path::{Path, PathBuf};

use globset::Glob;
use toml::{Table, Value};

use crate::sys::{Root, base_name, file, if_present, parent};

/// Reads settings files, and notes those that it cannot.
pub struct SettingsReader<'a> {
    pub root: &'a Root,
    pub unreadable: Vec<String>,
    /// Each is a file and what is wrong in it. The runtime will not start with one of these.
    pub invalid: Vec<(PathBuf, String)>,
}

impl<'a> SettingsReader<'a> {
    pub fn new(root: &'a Root) -> Self {
        Self {
            root,
            unreadable: Vec::new(),
            invalid: Vec::new(),
        }
    }

    fn bytes(&mut self, file: &Path) -> Option<Vec<u8>> {
        if_present(file::read(&self.root.follow(file)))
            .map_err(|cause| self.unreadable.push(format!("{}: {cause}", file.display())))
            .ok()?
    }

    pub fn text(&mut self, file: &Path) -> Option<String> {
        Some(String::from_utf8_lossy(&self.bytes(file)?).into())
    }

    pub fn exists(&self, path: impl AsRef<Path>) -> bool {
        self.root.follow(path.as_ref()).exists()
    }

    pub fn table(&mut self, file: &Path) -> Option<Table> {
        let bytes = self.bytes(file)?;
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
