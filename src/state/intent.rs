//! The intent: a change written down before it starts, so that the next run can finish or undo it.

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use strum::Display;

use super::claim::BackupKind;
use super::record::Record;
use super::step::Step;

#[derive(Clone, Debug)]
pub struct Intent {
    /// The record that it commits carries the same identity. Every intent that we write has one.
    pub id: Option<String>,
    pub operation: Operation,
    pub is_forced: bool,
    /// For the history of the run that finishes it: who asked for what.
    pub description: Option<String>,
    pub steps: Vec<Step>,
    /// The record to commit at the end.
    pub record: Record,
    /// The originals that are let go once they have been seen back in place.
    pub released: BTreeMap<PathBuf, BackupKind>,
}

#[derive(Clone, Copy, Debug, Deserialize, Display, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Operation {
    Install,
    Rollback,
    Uninstall,
    Restore,
}

impl Intent {
    /// Equal generations prove nothing: `uninstall --restore` after `uninstall` commits the same
    /// one.
    pub fn is_committed_in(&self, record: Option<&Record>) -> bool {
        self.id.is_some() && record.is_some_and(|record| record.intent_id == self.id)
    }

    /// Whether it leaves the node as it was before the first install.
    pub fn restores(&self) -> bool {
        self.operation == Operation::Restore || self.record.current.is_restored
    }
}
