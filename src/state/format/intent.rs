//! Converts an `Intent` to and from the JSON of `intent.json`.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::record::StoredRecord;
use crate::state::claim::BackupKind;
use crate::state::entry::Entry;
use crate::state::generation::Role;
use crate::state::intent::{Action, Intent, Operation, Step, StepCause};
use crate::state::json::FORMAT;
use crate::sys::any_path::{self, AnyPath};

/// An `Intent` as JSON.
#[derive(Deserialize, Serialize)]
pub struct StoredIntent {
    format: u64,
    #[serde(default)]
    id: Option<String>,
    operation: Operation,
    #[serde(default)]
    forced: bool,
    description: Option<String>,
    steps: Vec<StoredStep>,
    record: StoredRecord,
    /// The paths in `Intent::released` whose backup is of the kind `First`.
    released: Vec<AnyPath>,
    /// The paths in `Intent::released` whose backup is of the kind `Retaken`.
    #[serde(default)]
    released_retaken: Vec<AnyPath>,
}

/// A `Step` as JSON.
#[derive(Deserialize, Serialize)]
struct StoredStep {
    action: Action,
    role: Role,
    #[serde(with = "any_path")]
    path: PathBuf,
    before: Option<Entry>,
    after: Option<Entry>,
    text_before: Option<String>,
    text_after: Option<String>,
    /// True if `before` is another program's file. It has been saved by the time that the intent is
    /// written.
    displaces: bool,
    cause: StepCause,
}

impl StoredIntent {
    pub fn from_intent(intent: &Intent) -> Self {
        let released_from = |wanted: BackupKind| {
            let paths = intent
                .released
                .iter()
                .filter(|(_, backup)| **backup == wanted);
            paths.map(|(path, _)| AnyPath(path.clone())).collect()
        };
        Self {
            format: FORMAT,
            id: intent.id.clone(),
            operation: intent.operation,
            forced: intent.is_forced,
            description: intent.description.clone(),
            steps: intent.steps.iter().map(StoredStep::from_step).collect(),
            record: StoredRecord::from_record(&intent.record),
            released: released_from(BackupKind::First),
            released_retaken: released_from(BackupKind::Retaken),
        }
    }

    /// Converts the JSON to an `Intent`. The error says how the record inside it is damaged.
    pub fn into_intent(self) -> Result<Intent, String> {
        let first = self
            .released
            .into_iter()
            .map(|AnyPath(path)| (path, BackupKind::First));
        let retaken = self
            .released_retaken
            .into_iter()
            .map(|AnyPath(path)| (path, BackupKind::Retaken));
        Ok(Intent {
            id: self.id,
            operation: self.operation,
            is_forced: self.forced,
            description: self.description,
            steps: self.steps.into_iter().map(StoredStep::into_step).collect(),
            record: self.record.into_record()?,
            released: first.chain(retaken).collect(),
        })
    }
}

impl StoredStep {
    /// Converts a step for storing. An earlier file that cannot be saved is stored as absent,
    /// because no undo could bring it back.
    fn from_step(step: &Step) -> Self {
        let before = step.before.clone().filter(Entry::can_be_saved);
        Self {
            action: step.action,
            role: step.role,
            path: step.path.clone(),
            displaces: before.is_some() && step.backup.is_some(),
            before,
            after: step.after.clone(),
            text_before: step.text_before.as_deref().map(String::from),
            text_after: step.text_after.as_deref().map(String::from),
            cause: step.cause.clone(),
        }
    }

    fn into_step(self) -> Step {
        Step {
            text_before: self.text_before.map(Into::into),
            text_after: self.text_after.map(Into::into),
            cause: self.cause,
            // This lets a recovery save a second copy, if the first has been damaged since.
            backup: self.displaces.then_some(BackupKind::Later),
            ..Step::new(self.action, self.role, self.path, self.before, self.after)
        }
    }
}
