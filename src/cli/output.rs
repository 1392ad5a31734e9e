//! Results on stdout, and errors on stderr. A closed pipe is no reason to fail a finished run.

use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;

use serde_json::{Value, json};

use super::call::Call;
use crate::commit::Outcome;
use crate::error::{Error, Result};
use crate::model::generation::Generation;
use crate::model::names::base_name;
use crate::model::step::Action;
use crate::model::verdict::Verdict;
use crate::model::warning::Warning;
use crate::settings::{Format, Layout};
use crate::state::RECORD;
use crate::sys::log;
use crate::text::{self, printable};

/// Prints one line, with whatever came from a file escaped.
pub fn line(text: impl AsRef<str>) {
    let _ = writeln!(std::io::stdout(), "{}", printable(text.as_ref()));
}

pub fn json(value: &Value) {
    let _ = writeln!(std::io::stdout(), "{value:#}");
}

pub fn to_stderr(text: &str) {
    for line in text.lines() {
        let _ = log::Stderr.write_all(format!("{}\n", printable(line)).as_bytes());
    }
}

/// Prints rows in aligned columns.
pub fn table<const N: usize>(indent: &str, rows: impl IntoIterator<Item = [String; N]>) {
    let rows: Vec<[String; N]> = rows.into_iter().map(|row| row.map(|cell| printable(&cell))).collect();
    let widths: [usize; N] =
        std::array::from_fn(|column| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0));
    for row in &rows {
        let cells: Vec<String> =
            row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}", width = width.min(100))).collect();
        line(format!("{indent}{}", cells.join("  ").trim_end()));
    }
}

pub fn failure(error: &Error, output: Format, log_format: Format) {
    match log_format {
        Format::Text => to_stderr(&format!("error: {error}")),
        Format::Json => tracing::error!(kind = %error.kind, "{}", error.line()),
    }
    if output == Format::Json {
        json_failure(error);
    }
}

pub fn json_failure(error: &Error) {
    let mut report = json!({"error": {"kind": error.kind.to_string(), "message": error.to_string()}});
    if let Some(verdict) = Verdict::of_refusal(error) {
        add_verdict(&mut report, Some(&verdict));
    }
    json(&report);
}

pub fn add_verdict(report: &mut Value, verdict: Option<&Verdict>) {
    report["trial"] = json!(verdict.map(|verdict| verdict.kind));
    report["trial_remarks"] = json!(verdict.map_or(&[][..], |verdict| &verdict.remarks));
}

/// The JSON that every command which changes things prints.
pub fn changes(actions: &[(Action, PathBuf)], warnings: &[Warning]) -> Value {
    let listed: Vec<Value> =
        actions.iter().map(|(kind, path)| json!({"kind": kind, "path": path.to_string_lossy()})).collect();
    json!({"changed": !actions.is_empty(), "actions": listed, "warnings": warnings})
}

/// Reports an `install`, `rollback` or `uninstall`. One that failed still says what it did.
pub fn conclude(call: &Call<'_>, layout: &Layout, outcome: &Outcome, result: Result<()>) -> Result<ExitCode> {
    if let Err(error) = result {
        if call.is_dry_run() {
            return Err(error);
        }
        for step in &outcome.steps {
            step.log();
        }
        return Err(outcome.explain(error));
    }

    for warning in &outcome.warnings {
        warning.log();
    }
    let mut actions: Vec<(Action, PathBuf)> =
        outcome.steps.iter().map(|step| (step.action, step.path.clone())).collect();
    if actions.is_empty() && outcome.changed() {
        actions.push((Action::Record, layout.state_dir.join(RECORD)));
    }

    if call.output == Format::Json {
        let mut report = changes(&actions, &outcome.warnings);
        report["dry_run"] = call.is_dry_run().into();
        report["generation"] = outcome.current().map(|generation| generation.number).into();
        add_verdict(&mut report, outcome.verdict.as_ref());
        json(&report);
    } else {
        print_actions(call, &actions, outcome);
    }
    Ok(ExitCode::SUCCESS)
}

fn print_actions(call: &Call<'_>, actions: &[(Action, PathBuf)], outcome: &Outcome) {
    let mut rows = Vec::new();
    for (index, (kind, path)) in actions.iter().enumerate() {
        let cause = match outcome.steps.get(index) {
            Some(step) if outcome.is_repair || step.action == Action::Retire => format!("({})", step.cause),
            _ => String::new(),
        };
        rows.push([kind.to_string(), path.display().to_string(), cause]);
    }
    table("", rows);
    if let Some(verdict) = &outcome.verdict {
        line(format!("trial: {verdict}"));
    }

    let verb = match (outcome.changed(), call.is_dry_run()) {
        (false, _) => "nothing to do",
        (true, true) => "dry run, nothing was changed; the result would be",
        (true, false) => "done",
    };
    line(format!("{verb}: {}", summary(outcome.current())));
}

/// A generation in a few words.
pub fn summary(generation: Option<&Generation>) -> String {
    let Some(generation) = generation.filter(|generation| !generation.is_empty()) else {
        return "nothing is installed".into();
    };
    let version = generation.plugins_version().map(|version| format!(" ({version})")).unwrap_or_default();
    let configs = text::list(generation.configs().map(|(path, _)| base_name(path)));
    let configs = if configs.is_empty() { "no conflist" } else { &configs };
    format!("generation {}, {} plugins{version}, {configs}", generation.number, generation.plugins().count())
}
