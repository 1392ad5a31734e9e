//! What `check` has found.

use crate::state::Verdict;
use crate::sys::{Error, Result, Warning, WarningKind};

#[derive(Default)]
pub struct CheckReport {
    pub mistakes: Vec<Error>,
    pub warnings: Vec<Warning>,
    pub verdict: Option<Verdict>,
    pub checked: Vec<String>,
    pub not_checked: Vec<String>,
}

impl CheckReport {
    /// Several parts may meet one mistake, which is listed once.
    pub fn add(&mut self, mistake: Error) {
        // `check` has no --force.
        let mistake = mistake.without_bypass();
        if !self.mistakes.contains(&mistake) {
            self.mistakes.push(mistake);
        }
    }

    pub fn note<T>(&mut self, result: Result<T>) -> Option<T> {
        result.map_err(|mistake| self.add(mistake)).ok()
    }

    pub fn warn(&mut self, warnings: Vec<Warning>) {
        for warning in warnings {
            // No node file is ever there in the temporary folder.
            if warning.kind != WarningKind::ConfigWaiting && !self.warnings.contains(&warning) {
                self.warnings.push(warning);
            }
        }
    }

    pub fn add_verdict(&mut self, verdict: Option<Verdict>) {
        self.verdict = self
            .verdict
            .take()
            .into_iter()
            .chain(verdict)
            .reduce(Verdict::and);
    }
}
