//! The node's files, as this process reaches them.

use std::fs::Metadata;
use std::io;
use std::path::{Path, PathBuf};

use super::read::EntryCache;
use super::snapshot::StoredState;
use crate::cni::Layout;
use crate::state::{Entry, StateDir};
use crate::sys::{Context, ErrorKind, Result, Root};

pub struct Node {
    pub root: Root,
    pub state: StateDir,
    pub entries: EntryCache,
    /// As this run's settings have them, whatever the record says.
    pub declared_dirs: [PathBuf; 2],
}

impl Node {
    pub fn new(layout: &Layout) -> Self {
        Self {
            root: layout.root.clone(),
            state: StateDir::new(&layout.root, &layout.state_dir),
            entries: EntryCache::default(),
            declared_dirs: layout.directories(None).into(),
        }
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

    /// What the state dir says, for a run that writes nothing and so puts nothing right.
    pub fn stored_state(&self) -> StoredState {
        self.read_stored_state()
            .unwrap_or_else(StoredState::unreadable)
    }

    fn read_stored_state(&self) -> Result<StoredState> {
        let mut problems = Vec::new();
        let intent = note_damage(self.state.intent(), &mut problems)?;
        if let Some(intent) = &intent {
            problems.push(format!("an interrupted {} is unfinished", intent.operation));
        }
        let record = note_damage(self.state.record(), &mut problems)?;
        let originals = self.state.originals();
        note_damage(originals.check_ledger(), &mut problems)?;
        let backups = originals.backups(record.as_ref(), intent.is_some())?;

        let mut books = StoredState::new(record, backups);
        books.problems = problems;
        Ok(books)
    }
}

/// Whether following a path ended at no file. `Root` turns a loop of links into an invalid name.
pub fn leads_nowhere(cause: &io::Error) -> bool {
    matches!(
        cause.kind(),
        io::ErrorKind::NotFound | io::ErrorKind::NotADirectory | io::ErrorKind::InvalidInput
    )
}

fn note_damage<T>(read: Result<Option<T>>, problems: &mut Vec<String>) -> Result<Option<T>> {
    match read {
        Err(error) if error.kind == ErrorKind::StateDamaged => {
            problems.push(error.message);
            Ok(None)
        }
        other => other,
    }
}
