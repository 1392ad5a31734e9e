//! Converts an `Intent` to and from the JSON of `intent.json`.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::record::StoredRecord;
use crate::state::claim::BackupKind;
use crate::state::entry::Entry;
use crate::state::generation::Role;
use crate::state::intent::{Action, Intent, Operation, Step, StepCause};
use crate::state::json::FORMAT;
use crate::state::older::OlderFields;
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
    #[serde(default)]
    needs_ready_runtime: bool,
    description: Option<String>,
    steps: Vec<StoredStep>,
    record: StoredRecord,
    released: Vec<AnyPath>,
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
        Self {
            format: FORMAT,
            id: intent.id.clone(),
            operation: intent.operation,
            forced: intent.is_forced,
            needs_ready_runtime: intent.needs_ready_runtime,
            description: intent.description.clone(),
            steps: intent.steps.iter().map(StoredStep::from_step).collect(),
            record: StoredRecord::from_record(&intent.record),
            released: intent.released.iter().cloned().map(AnyPath).collect(),
        }
    }

    /// Converts the JSON to an `Intent`. The error says how the record inside it is damaged.
    pub fn into_intent(self) -> Result<(Intent, OlderFields), String> {
        let (record, older_fields) = self.record.into_record()?;
        let intent = Intent {
            id: self.id,
            operation: self.operation,
            is_forced: self.forced,
            needs_ready_runtime: self.needs_ready_runtime,
            description: self.description,
            steps: self.steps.into_iter().map(StoredStep::into_step).collect(),
            record,
            released: self
                .released
                .into_iter()
                .map(|AnyPath(path)| path)
                .collect(),
        };
        Ok((intent, older_fields))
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
