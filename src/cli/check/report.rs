//! What `check` has found.

use serde_json::{Value, json};

use super::settings::EffectiveSetting;
use crate::cli::output;
use crate::settings::OutputFormat;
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

pub fn as_json(settings: &[EffectiveSetting], report: &CheckReport) -> Value {
    let errors: Vec<Value> = report.mistakes.iter().map(output::error_as_json).collect();
    let mut json = json!({
        "settings": settings,
        "errors": errors,
        "warnings": report.warnings,
        "checked": report.checked,
        "not_checked": report.not_checked,
    });
    // As from any command that fails.
    if let Some(first) = errors.first() {
        json["error"] = first.clone();
    }
    output::add_verdict(&mut json, report.verdict.as_ref());
    json
}

pub fn print(settings: Vec<EffectiveSetting>, report: &CheckReport, log_format: OutputFormat) {
    let heading = ["SETTING", "FROM", "VALUE"].map(String::from);
    let rows = settings
        .into_iter()
        .map(|setting| [setting.name.into(), setting.origin, setting.value]);
    output::table("", [heading].into_iter().chain(rows));
    output::line("");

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
