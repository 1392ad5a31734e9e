//! What a runtime's settings come to, and the reading of their files.

use std::path::{Path, PathBuf};

use globset::Glob;
use toml::{Table, Value};

use crate::error::if_present;
use crate::model::names::{base_name, default_directories, parent};
use crate::sys::file;
use crate::sys::root::Root;
use crate::text;

pub const CONTAINERD: &str = "containerd";
pub const CRI_O: &str = "CRI-O";

#[derive(Clone, Debug, PartialEq)]
pub struct Runtime {
    pub name: &'static str,
    /// The settings file that has the last word on the directories.
    pub file: PathBuf,
    pub socket: &'static str,
    /// Part of a distribution such as k3s, which brings its own iptables.
    pub is_embedded: bool,
    pub bin_dirs: Vec<PathBuf>,
    pub conf_dir: PathBuf,
    /// How many configs each pod joins.
    pub max_configs: usize,
    pub calls_loopback: bool,
    /// The only network that it uses, whatever the order.
    pub default_network: Option<String>,
}

impl Runtime {
    pub fn with_defaults(name: &'static str, file: &Path, socket: &'static str) -> Self {
        let (bin_dir, conf_dir) = default_directories();
        Self {
            name,
            file: file.into(),
            socket,
            is_embedded: false,
            bin_dirs: vec![bin_dir.into()],
            conf_dir: conf_dir.into(),
            max_configs: 1,
            calls_loopback: name == CONTAINERD,
            default_network: None,
        }
    }

    /// For a node on which no runtime's settings can be found.
    pub fn assumed(bin_dir: &Path, conf_dir: &Path) -> Self {
        Self {
            bin_dirs: vec![bin_dir.into()],
            conf_dir: conf_dir.into(),
            ..Self::with_defaults(CONTAINERD, Path::new(""), "")
        }
    }

    /// Takes the directories that one table of `file` sets. Of `bin_keys`, the last that is set
    /// counts.
    pub fn take_directories(
        &mut self,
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
            self.bin_dirs = bin_dirs;
            self.file = file.into();
        }
        if let Some(conf_dir) = paths(table.get(conf_key)).pop() {
            self.conf_dir = conf_dir;
            self.file = file.into();
        }
    }

    /// Says how this runtime misses what is in our directories, if it does.
    pub fn mismatch(&self, root: &Root, bin_dir: &Path, conf_dir: Option<&Path>) -> Option<String> {
        let is_same = |a: &Path, b: &Path| root.follow(a) == root.follow(b);
        let mut misses = Vec::new();
        if !self.bin_dirs.iter().any(|dir| is_same(dir, bin_dir)) {
            let theirs = text::list(self.bin_dirs.iter().map(|dir| dir.display()));
            misses.push(format!("plugins in {theirs}, not in {}", bin_dir.display()));
        }
        if let Some(conf_dir) = conf_dir.filter(|dir| !is_same(dir, &self.conf_dir)) {
            misses.push(format!(
                "configs in {}, not in {}",
                self.conf_dir.display(),
                conf_dir.display()
            ));
        }
        let (file, name) = (self.file.display(), self.name);
        (!misses.is_empty())
            .then(|| format!("by {file}, {name} looks for {}", misses.join(", and for ")))
    }
}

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
