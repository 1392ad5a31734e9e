//! The intent and its steps: a change that is written down before it starts, so that the next run
//! can finish or undo it.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use strum::{Display, VariantNames};

use super::claim::{Backup, BackupKind};
use super::entry::Entry;
use super::generation::Role;
use super::record::Record;

/// A change that has begun: its steps, and the record that they lead to.
#[derive(Clone, Debug)]
pub struct Intent {
    /// Identifies this change. The record that it commits carries the same value. Only the intents
    /// of release 0.1.0 have none.
    pub id: Option<String>,
    pub operation: Operation,
    /// True if the change was made with `--force`.
    pub is_forced: bool,
    /// True if the change may be committed only if the runtime is ready with it.
    pub needs_ready_runtime: bool,
    /// Who asked for what. The run that finishes the change puts this in the history.
    pub description: Option<String>,
    pub steps: Vec<Step>,
    /// The record to commit at the end.
    pub record: Record,
    /// The paths that get their first original back. Each saved copy is dropped once the file has
    /// been seen in its place.
    pub released: BTreeSet<PathBuf>,
}

/// The command that a change carries out. `Restore` is `uninstall --restore`.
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
    /// Returns true if `record` was committed by this intent.
    ///
    /// It compares ids, because equal generations prove nothing: `uninstall --restore` after
    /// `uninstall` commits the same generation.
    pub fn is_committed_in(&self, record: Option<&Record>) -> bool {
        self.id.is_some() && record.is_some_and(|record| record.intent_id == self.id)
    }
}

/// One rename on the node, with all that is needed to reverse it.
#[derive(Clone, Debug, PartialEq)]
pub struct Step {
    pub action: Action,
    pub role: Role,
    pub path: PathBuf,
    /// What is at the path before the step, or `None` if nothing is.
    pub before: Option<Entry>,
    /// What is at the path after the step, or `None` if nothing is.
    pub after: Option<Entry>,
    /// The text of our config before and after the step. The bytes of any other file come from the
    /// store or the originals.
    pub text_before: Option<Arc<str>>,
    pub text_after: Option<Arc<str>>,
    /// The kind of backup in which `before` is saved first. It is `None` if there is nothing to
    /// save, as when the file is ours.
    pub backup: Option<BackupKind>,
    pub cause: StepCause,
}

/// Why a step is taken. The intent stores it as its text.
#[derive(Clone, Debug, Deserialize, Display, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum StepCause {
    /// The step puts a new file of the generation in place.
    #[strum(to_string = "declared")]
    Declared,
    /// Any other reason in words, such as the kind of drift or why a config is stale.
    #[serde(untagged)]
    #[strum(to_string = "{0}")]
    Other(String),
}

/// What a step does to its path. The variants' names are public, as `actions[].kind`.
#[derive(Clone, Copy, Debug, Deserialize, Display, PartialEq, Serialize, VariantNames)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Action {
    Create,
    Replace,
    /// Takes a config out of the conf dir, so that the runtime does not load it.
    Retire,
    Remove,
    /// Puts back what was at the path earlier.
    Restore,
    /// Only the record changed.
    Record,
}

impl Step {
    /// Returns a step that changes `path` from `before` to `after`. The step saves nothing until
    /// the caller sets `backup`.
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

    /// Returns what must be saved before this step, if anything must and can be.
    pub fn to_backup(&self) -> Option<Backup> {
        let kind = self.backup?;
        if !self.before.as_ref().is_none_or(Entry::can_be_saved) {
            return None;
        }
        Some(Backup {
            path: self.path.clone(),
            found: self.before.clone(),
            kind,
            reason: self.backup_reason(),
        })
    }

    /// Returns true if the step leaves a plugin's path empty.
    pub fn removes_a_plugin(&self) -> bool {
        self.role == Role::Plugin && self.after.is_none()
    }

    /// Returns true if the step puts a new file of the generation in place, and false if it has
    /// another cause, such as drift.
    pub fn is_declared(&self) -> bool {
        self.cause == StepCause::Declared
    }

    /// Says what the step does to the file that was at the path, as the reason for saving that
    /// file. The text completes the sentence "it ...".
    pub fn backup_reason(&self) -> String {
        match self.action {
            Action::Retire => format!("was retired ({})", self.cause),
            Action::Remove | Action::Restore => format!("was taken out ({})", self.cause),
            _ if self.is_declared() => "was replaced by our own file".into(),
            _ => format!("was drift, and was repaired ({})", self.cause),
        }
    }

    /// Logs that the step has been taken.
    pub fn log(&self) {
        tracing::info!(action = %self.action, path = &*self.path.to_string_lossy(), cause = self.cause.to_string(), "changed");
    }

    /// Returns the step that undoes this one. If the earlier file could not be saved, that step
    /// leaves the path empty.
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
