//! The node's files, as this process reaches them.

use std::fs::Metadata;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use super::entries::Entries;
use crate::error::{Context, Result};
use crate::model::entry::Entry;
use crate::model::generation::Generation;
use crate::settings::Layout;
use crate::state::State;
use crate::sys::root::Root;

pub struct Node {
    pub root: Root,
    pub state: State,
    pub entries: Entries,
    /// As this run's settings have them, whatever the record says.
    pub declared_dirs: [PathBuf; 2],
}

impl Node {
    pub fn new(layout: &Layout) -> Self {
        Self {
            root: layout.root.clone(),
            state: State::new(&layout.root, &layout.state_dir),
            entries: Entries::default(),
            declared_dirs: layout.directories(None).into(),
        }
    }

    /// The bin and conf dirs: as installed, else as declared.
    pub fn directories<'a>(&'a self, installed: Option<&'a Generation>) -> (&'a Path, &'a Path) {
        installed.map_or(
            (&self.declared_dirs[0], &self.declared_dirs[1]),
            Generation::directories,
        )
    }

    pub fn entry(&self, path: &Path) -> Result<Option<Entry>> {
        self.entries.read(&self.root.entry(path))
    }

    /// What a runtime finds at `path`: a regular file, with symlinks followed.
    pub fn regular_file(&self, path: &Path) -> Result<Option<Metadata>> {
        let real = self.root.follow(path);
        match real.metadata() {
            Ok(found) => Ok(Some(found).filter(Metadata::is_file)),
            Err(cause) if leads_nowhere(&cause) => Ok(None),
            Err(cause) => Err(cause).doing("inspect", &real),
        }
    }

    /// Whether a file that a first publication waits for has come. If that cannot be told, it waits
    /// on.
    pub fn has_content(&self, path: &Path) -> bool {
        matches!(self.regular_file(path), Ok(Some(found)) if found.len() > 0)
    }
}

/// Whether following a path ended at no file. `Root` turns a loop of links into an invalid name.
pub fn leads_nowhere(cause: &std::io::Error) -> bool {
    matches!(
        cause.kind(),
        ErrorKind::NotFound | ErrorKind::NotADirectory | ErrorKind::InvalidInput
    )
}
