//! What the state dir says about the node, and a planned change to both.

use std::collections::BTreeSet;
use std::path::PathBuf;

use crate::cni::MeshEntry;
use crate::state::{
    Backup, BackupKind, Claims, FirstOriginals, Generation, Operation, Original, Record, Step,
};
use crate::sys::Error;

/// What the state dir holds: the record, the first originals, and the claims that follow from them.
#[derive(Clone, Default)]
pub struct StoredState {
    /// `None` if there is no record, or it is damaged or was not read.
    pub record: Option<Record>,
    /// For each path, whether we manage it.
    pub claims: Claims,
    firsts: FirstOriginals,
    /// What is damaged or unfinished in the state dir. A run that writes has dealt with these
    /// problems before it takes a snapshot.
    pub problems: Vec<String>,
    /// Why the state dir cannot be read. Only a run that writes nothing goes on without it.
    pub unreadable: Option<Error>,
}

/// Everything that a run does, to the node and to the state dir.
#[derive(Clone, Debug, Default)]
pub struct NodeChange {
    /// The files to write or remove.
    pub steps: Vec<Step>,
    /// The record afterwards.
    pub record: Option<Record>,
    /// Files that are right already, and that we start to manage without writing them.
    pub adopted: Vec<Backup>,
    /// The paths that get their first original back, and so are no longer our concern.
    pub released: BTreeSet<PathBuf>,
    /// A conf dir and the names of its configs before our first publication there, if those are yet
    /// to be stored.
    pub first_config_names: Option<(PathBuf, BTreeSet<String>)>,
    /// The command that makes the change, or `None` for a repair.
    pub operation: Option<Operation>,
    /// The entries that a service mesh has added to our conflist, to be stored. `None` if they are
    /// not known.
    pub mesh_entries: Option<Vec<MeshEntry>>,
}

impl StoredState {
    pub fn new(record: Option<Record>, firsts: FirstOriginals) -> Self {
        Self {
            claims: Claims::new(record.as_ref(), firsts.clone()),
            record,
            firsts,
            ..Self::default()
        }
    }

    /// Returns an empty state that holds only the reason why the state dir cannot be read.
    pub fn unreadable(error: Error) -> Self {
        Self {
            unreadable: Some(error),
            ..Self::default()
        }
    }

    /// Returns the record's current generation, if there is a record.
    pub fn current(&self) -> Option<&Generation> {
        self.record.as_ref().map(|record| &record.current)
    }

    /// Returns what the state dir will hold once `change` is done.
    pub fn after(&self, change: &NodeChange) -> Self {
        let mut firsts = self.firsts.clone();
        let replaced = change.steps.iter().filter_map(Step::to_backup);
        for backup in replaced.chain(change.adopted.iter().cloned()) {
            if backup.kind == BackupKind::First {
                firsts
                    .by_path
                    .insert(backup.path, Original::of(backup.found));
            }
        }
        firsts
            .by_path
            .retain(|path, _| !change.released.contains(path));
        firsts
            .config_names
            .extend(change.first_config_names.clone());
        let owes_nothing = change.operation.is_some() && firsts.is_empty();
        if owes_nothing || change.operation == Some(Operation::Restore) {
            firsts.config_names.clear();
        }
        Self::new(change.record.clone(), firsts)
    }
}
