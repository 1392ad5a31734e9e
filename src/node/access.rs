//! `Node`, the handle through which this process reaches the node's files and its state dir.

use std::fs::Metadata;
use std::io;
use std::path::{Path, PathBuf};

use super::cri::RuntimeSockets;
use super::read::EntryCache;
use super::read::PluginAbsences;
use super::snapshot::StoredState;
use crate::cni::Layout;
use crate::state::{Entry, StateDir};
use crate::sys::{Context, ErrorKind, Result, Root};

/// The real node. Unlike a `Snapshot`, it goes to the disk whenever it is asked.
pub struct Node {
    /// Turns a path on the node into the path that this process opens, which differs under
    /// `--root`.
    pub root: Root,
    pub state: StateDir,
    /// The digests of the files that this process has hashed already.
    pub entries: EntryCache,
    pub absences: PluginAbsences,
    pub sockets: RuntimeSockets,
    /// The bin dir and the conf dir by this run's settings, whatever the record says.
    pub declared_dirs: [PathBuf; 2],
}

impl Node {
    pub fn new(layout: &Layout) -> Self {
        Self {
            root: layout.root.clone(),
            state: StateDir::new(&layout.root, &layout.state_dir),
            entries: EntryCache::default(),
            absences: PluginAbsences::default(),
            sockets: RuntimeSockets::default(),
            declared_dirs: layout.directories(None).into(),
        }
    }

    /// Reads the directory entry at `path`, or returns `None` if nothing is there. A symlink at
    /// `path` is not followed.
    pub fn entry(&self, path: &Path) -> Result<Option<Entry>> {
        self.entries.read(&self.root.entry_path(path))
    }

    /// Returns the metadata of the regular file at `path`, with symlinks followed as a runtime
    /// follows them. Returns `None` if the path leads to nothing, or to another kind of file.
    pub fn regular_file(&self, path: &Path) -> Result<Option<Metadata>> {
        let real = self.root.follow(path);
        match real.metadata() {
            Ok(found) => Ok(Some(found).filter(Metadata::is_file)),
            Err(cause) if leads_nowhere(&cause) => Ok(None),
            Err(cause) => Err(cause).doing("inspect", &real),
        }
    }

    /// Reads the state dir for a run that writes nothing. Such a run can repair nothing, so damage
    /// and read errors are reported inside the result, and do not fail the run.
    pub fn stored_state(&self) -> StoredState {
        self.read_stored_state()
            .unwrap_or_else(StoredState::unreadable)
    }

    /// Reads the record and the backups, and lists what is damaged or unfinished as problems.
    fn read_stored_state(&self) -> Result<StoredState> {
        let mut problems = Vec::new();
        let intent = tolerate_damage(self.state.intent(), &mut problems)?;
        if let Some(intent) = &intent {
            problems.push(format!("an interrupted {} is unfinished", intent.operation));
        }
        let record = tolerate_damage(self.state.record(), &mut problems)?;
        let originals = self.state.originals();
        tolerate_damage(originals.check_ledger(), &mut problems)?;
        let firsts = originals.firsts(record.as_ref(), intent.is_some())?;

        let mut stored = StoredState::new(record, firsts);
        stored.problems = problems;
        Ok(stored)
    }
}

/// Returns true if the error means that there is no file at the end of a path. `InvalidInput`
/// counts because `Root` turns a loop of symlinks into an invalid name.
pub fn leads_nowhere(cause: &io::Error) -> bool {
    matches!(
        cause.kind(),
        io::ErrorKind::NotFound | io::ErrorKind::NotADirectory | io::ErrorKind::InvalidInput
    )
}

/// Moves an error about a damaged state file into `problems`, and treats that file as absent. Any
/// other result is passed on.
fn tolerate_damage<T>(read: Result<Option<T>>, problems: &mut Vec<String>) -> Result<Option<T>> {
    match read {
        Err(error) if error.kind == ErrorKind::StateDamaged => {
            problems.push(error.message);
            Ok(None)
        }
        other => other,
    }
}
