//! `check`: judges the settings with no node, for a pipeline.

use std::process::ExitCode;

use serde_json::{Value, json};

use super::check_all;
use super::report::CheckReport;
use super::settings::{self, EffectiveSetting};
use crate::cli::invocation::{BAD_USAGE, FAILED, Invocation};
use crate::cli::output;
use crate::settings::OutputFormat;
use crate::sys::{ErrorKind, Result};

pub fn run(call: &Invocation<'_>) -> Result<ExitCode> {
    let report = check_all(&call.layers, call.is_on("offline"), &call.hooks())?;
    let settings = settings::effective(&call.layers);
    for warning in &report.warnings {
        warning.log();
    }
    match call.output {
        OutputFormat::Json => output::json(&as_json(&settings, &report)),
        OutputFormat::Text if call.is_quiet() => {
            for mistake in &report.mistakes {
                output::failure(mistake, OutputFormat::Text, call.log_format);
            }
        }
        OutputFormat::Text => print(settings, &report, call.log_format),
    }

    Ok(match &report.mistakes[..] {
        [] => ExitCode::SUCCESS,
        mistakes
            if mistakes
                .iter()
                .any(|mistake| mistake.kind == ErrorKind::Settings) =>
        {
            BAD_USAGE.into()
        }
        _ => FAILED.into(),
    })
}

fn as_json(settings: &[EffectiveSetting], report: &CheckReport) -> Value {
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

fn print(settings: Vec<EffectiveSetting>, report: &CheckReport, log_format: OutputFormat) {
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
