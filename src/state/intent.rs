//! The intent: a change written down before it starts, so that the next run can finish or undo it.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use strum::{Display, VariantNames};

use super::claim::BackupKind;
use super::entry::Entry;
use super::generation::Role;
use super::record::Record;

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

#[derive(Clone, Debug, PartialEq)]
pub struct Step {
    pub action: Action,
    pub role: Role,
    pub path: PathBuf,
    pub before: Option<Entry>,
    pub after: Option<Entry>,
    /// The bytes of our config on each side. Other files come from the store or the originals.
    pub text_before: Option<Arc<str>>,
    pub text_after: Option<Arc<str>>,
    /// Where `before` is saved first, unless it is ours.
    pub backup: Option<BackupKind>,
    pub cause: StepCause,
}

/// Why a step is taken. The intent stores it as its text.
#[derive(Clone, Debug, Deserialize, Display, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum StepCause {
    /// It puts a new file of the generation in place.
    #[strum(to_string = "declared")]
    Declared,
    /// Such as the kind of drift, or why a config is stale.
    #[serde(untagged)]
    #[strum(to_string = "{0}")]
    Other(String),
}

/// What is done to a path. Its name is public, as `actions[].kind`.
#[derive(Clone, Copy, Debug, Deserialize, Display, PartialEq, Serialize, VariantNames)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Action {
    Create,
    Replace,
    Retire,
    Remove,
    Restore,
    /// Only the record changed.
    Record,
}

impl Step {
    /// The step that makes `path` hold `after`. It saves nothing until it is given a kind of
    /// backup.
    pub fn new(
        action: Action,
        role: Role,
        path: PathBuf,
        before: Option<Entry>,
        after: Option<Entry>,
    ) -> Self {
        Self {
            action,
            role,
            path,
            before,
            after,
            text_before: None,
            text_after: None,
            backup: None,
            cause: StepCause::Declared,
        }
    }

    pub fn removes_a_plugin(&self) -> bool {
        self.role == Role::Plugin && self.after.is_none()
    }

    /// Whether it puts a new file of the generation in place, rather than dealing with drift.
    pub fn is_declared(&self) -> bool {
        self.cause == StepCause::Declared
    }

    /// What becomes of the file that was there. It completes the sentence "it ...".
    pub fn fate(&self) -> String {
        match self.action {
            Action::Retire => format!("was retired ({})", self.cause),
            Action::Remove | Action::Restore => format!("was taken out ({})", self.cause),
            _ if self.is_declared() => "was replaced by the declared file".into(),
            _ => format!("was drift, and was repaired ({})", self.cause),
        }
    }

    pub fn log(&self) {
        tracing::info!(action = %self.action, path = &*self.path.to_string_lossy(), cause = self.cause.to_string(), "changed");
    }

    pub fn reversed(&self) -> Self {
        Self {
            action: if self.before.is_some() {
                Action::Restore
            } else {
                Action::Remove
            },
            before: self.after.clone(),
            after: self.before.clone().filter(Entry::can_be_saved),
            text_before: self.text_after.clone(),
            text_after: self.text_before.clone(),
            backup: None,
            cause: StepCause::Other("undone".into()),
            ..self.clone()
        }
    }
}
