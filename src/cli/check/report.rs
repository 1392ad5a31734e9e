//! Collects what `check` has found, and prints it as text or as JSON.

use serde_json::{Value, json};

use crate::cli::output;
use crate::install::SettingRow;
use crate::settings::OutputFormat;
use crate::state::Verdict;
use crate::sys::{Error, Result, Warning, WarningKind};

/// Everything that `check` has found so far.
#[derive(Default)]
pub struct CheckReport {
    pub mistakes: Vec<Error>,
    pub warnings: Vec<Warning>,
    /// The combined verdict of all trials, or `None` if there has been none.
    pub verdict: Option<Verdict>,
    /// A line for each thing that was checked.
    pub checked: Vec<String>,
    /// A line for each thing that could not be checked, with the reason.
    pub not_checked: Vec<String>,
}

impl CheckReport {
    /// Adds a mistake. Several checks may meet the same mistake, which is listed once.
    pub fn add_mistake(&mut self, mistake: Error) {
        // `check` has no --force.
        let mistake = mistake.without_bypass();
        if !self.mistakes.contains(&mistake) {
            self.mistakes.push(mistake);
        }
    }

    /// Returns the value of `result`, or adds its error as a mistake and returns `None`.
    pub fn ok_or_add_mistake<T>(&mut self, result: Result<T>) -> Option<T> {
        result.map_err(|mistake| self.add_mistake(mistake)).ok()
    }

    /// Adds the warnings that are not yet listed, except that a config waits for a file of the
    /// node.
    pub fn add_warnings(&mut self, warnings: Vec<Warning>) {
        for warning in warnings {
            // The temporary folder never has the node's files, so that wait says nothing.
            if warning.kind != WarningKind::ConfigWaiting && !self.warnings.contains(&warning) {
                self.warnings.push(warning);
            }
        }
    }

    /// Combines the verdict of one more trial with those so far.
    pub fn add_verdict(&mut self, verdict: Option<Verdict>) {
        self.verdict = self
            .verdict
            .take()
            .into_iter()
            .chain(verdict)
            .reduce(Verdict::combine);
    }
}

/// Returns the settings in force and the report as JSON.
pub fn as_json(settings: &[SettingRow], report: &CheckReport) -> Value {
    let errors: Vec<Value> = report.mistakes.iter().map(output::error_as_json).collect();
    let mut json = json!({
        "settings": settings,
        "errors": errors,
        "warnings": report.warnings,
        "checked": report.checked,
        "not_checked": report.not_checked,
    });
    // Every command that fails has an `error` field, so `check` has one too.
    if let Some(first) = errors.first() {
        json["error"] = first.clone();
    }
    output::add_verdict(&mut json, report.verdict.as_ref());
    json
}

/// Prints a table of the settings in force, then what was and was not checked, and then the
/// mistakes.
pub fn print(settings: Vec<SettingRow>, report: &CheckReport, log_format: OutputFormat) {
    output::settings_table(&settings);

    for checked in &report.checked {
        output::line(format!("checked: {checked}"));
    }
    for not_checked in &report.not_checked {
        output::line(format!("not checked: {not_checked}"));
    }
    if let Some(verdict) = &report.verdict {
        output::line(format!("trial: {verdict}"));
    }
    for mistake in &report.mistakes {
        output::failure(mistake, OutputFormat::Text, log_format);
    }
    output::line(match report.mistakes.len() {
        0 => "no mistake found in what was checked".into(),
        count => format!("{count} mistake(s) found"),
    });
}
