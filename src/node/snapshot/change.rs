//! What the state dir says about the node, and a change to both.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use crate::cni::MeshEntry;
use crate::state::{BackupKind, Backups, Claims, Generation, Record, Step, Taking};
use crate::sys::Error;

/// The record and the backups, and the claims that follow from them.
#[derive(Clone, Default)]
pub struct StoredState {
    pub record: Option<Record>,
    pub claims: Claims,
    backups: Backups,
    /// What is damaged or unfinished in the state dir. A run that writes has dealt with it.
    pub problems: Vec<String>,
    /// Why the state dir cannot be read. Only a run that writes nothing goes on without it.
    pub unreadable: Option<Error>,
}

/// All that a run does, to the node and to the state dir.
#[derive(Clone, Debug, Default)]
pub struct NodeChange {
    pub steps: Vec<Step>,
    /// The record afterwards.
    pub record: Option<Record>,
    /// Files that are right already, and are taken as they stand.
    pub adopted: Vec<Taking>,
    /// The originals that the steps put back.
    pub released: BTreeMap<PathBuf, BackupKind>,
    /// A conf dir and its configs, if we have yet to note them.
    pub listing: Option<(PathBuf, BTreeSet<String>)>,
    /// After a restore, the next publication is a first one again.
    pub forgets_listings: bool,
    /// The mesh entries to remember, if they are known.
    pub chained: Option<Vec<MeshEntry>>,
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

    pub fn unreadable(error: Error) -> Self {
        Self {
            unreadable: Some(error),
            ..Self::default()
        }
    }

    pub fn current(&self) -> Option<&Generation> {
        self.record.as_ref().map(|record| &record.current)
    }

    pub fn after(&self, change: &NodeChange) -> Self {
        let mut backups = self.backups.clone();
        for step in &change.steps {
            if let Some(backup) = step.backup {
                backups.take(&step.path, step.before.as_ref(), backup);
            }
        }
        for taking in &change.adopted {
            backups.take(&taking.path, taking.found.as_ref(), taking.backup);
        }
        for (path, backup) in &change.released {
            backups.release(path, *backup);
        }
        backups.listings.extend(change.listing.clone());
        if change.forgets_listings {
            backups.listings.clear();
        }
        Self::new(change.record.clone(), backups)
    }
}
