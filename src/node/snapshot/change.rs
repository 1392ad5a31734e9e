//! What the state dir says about the node, and a planned change to both.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use crate::cni::MeshEntry;
use crate::state::{BackupKind, Backups, Claims, Generation, Record, Step, Taking};
use crate::sys::Error;

/// What the state dir holds: the record, the backups, and the claims that follow from them.
#[derive(Clone, Default)]
pub struct StoredState {
    /// `None` if there is no record, or it is damaged or was not read.
    pub record: Option<Record>,
    /// For each path, whether we manage it.
    pub claims: Claims,
    backups: Backups,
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
    pub adopted: Vec<Taking>,
    /// The paths whose backups the steps restore.
    pub released: BTreeMap<PathBuf, BackupKind>,
    /// A conf dir and the names of its configs before our first publication there, if those are yet
    /// to be stored.
    pub first_config_names: Option<(PathBuf, BTreeSet<String>)>,
    /// Drops the stored names, so that after a restore the next publication is a first one again.
    pub forgets_config_names: bool,
    /// The entries that a service mesh has added to our conflist, to be stored. `None` if they are
    /// not known.
    pub mesh_entries: Option<Vec<MeshEntry>>,
}

impl StoredState {
    pub fn new(record: Option<Record>, backups: Backups) -> Self {
        Self {
            claims: Claims::new(record.as_ref(), backups.clone()),
            record,
            backups,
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
        let mut backups = self.backups.clone();
        for step in &change.steps {
            if let Some(backup) = step.backup {
                backups.take(&step.path, step.before.as_ref(), backup);
            }
        }
        for adopted in &change.adopted {
            backups.take(&adopted.path, adopted.found.as_ref(), adopted.backup);
        }
        for (path, backup) in &change.released {
            backups.release(path, *backup);
        }
        backups.listings.extend(change.first_config_names.clone());
        if change.forgets_config_names {
            backups.listings.clear();
        }
        Self::new(change.record.clone(), backups)
    }
}
