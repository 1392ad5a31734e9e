//! The intent: a change written down before it starts, so that the next run can finish or undo it.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use strum::{Display, VariantNames};

use super::entry::{AnyPath, Entry, any_path};
use super::record::{Record, Role};

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Intent {
    pub format: u64,
    pub operation: Operation,
    pub steps: Vec<Step>,
    /// The record to commit at the end.
    pub record: Record,
    /// Paths that are no longer ours afterwards.
    pub released: Vec<AnyPath>,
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

/// One rename, and all that it takes to reverse it.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Step {
    pub action: Action,
    pub role: Role,
    #[serde(with = "any_path")]
    pub path: PathBuf,
    pub before: Option<Entry>,
    pub after: Option<Entry>,
    /// The bytes of our conflist on each side. Other files come from the store or the originals.
    pub text_before: Option<String>,
    pub text_after: Option<String>,
    /// `before` is not ours, and must be saved among the originals.
    pub displaces: bool,
    /// Why, for the log.
    pub cause: String,
}

impl Step {
    pub fn new(
        action: Action,
        role: Role,
        path: PathBuf,
        before: Option<Entry>,
        after: Option<Entry>,
        cause: impl Into<String>,
    ) -> Self {
        let displaces = before.is_some();
        Self { action, role, path, before, after, text_before: None, text_after: None, displaces, cause: cause.into() }
    }

    pub fn log(&self) {
        tracing::info!(action = %self.action, path = &*self.path.to_string_lossy(), cause = self.cause, "changed");
    }

    pub fn reversed(&self) -> Self {
        Self {
            before: self.after.clone(),
            after: self.before.clone(),
            text_before: self.text_after.clone(),
            text_after: self.text_before.clone(),
            displaces: false,
            ..self.clone()
        }
    }
}
