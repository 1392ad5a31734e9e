//! Results on stdout, and errors on stderr. A closed pipe is no reason to fail a finished run.

use std::io::Write;
use std::path::PathBuf;

use serde_json::{Value, json};

use super::Call;
use crate::error::Error;
use crate::model::warning::Warning;
use crate::reconcile::Outcome;
use crate::settings::Format;
use crate::state::RECORD;
use crate::state::intent::Action;
use crate::state::record::Generation;
use crate::sys::log;
use crate::text::printable;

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
    json(&json!({"error": {"kind": error.kind.to_string(), "message": error.to_string()}}));
}

/// The JSON that every command which changes things prints.
pub fn changes(actions: &[(Action, PathBuf)], warnings: &[Warning]) -> Value {
    let listed: Vec<Value> =
        actions.iter().map(|(kind, path)| json!({"kind": kind, "path": path.to_string_lossy()})).collect();
    json!({"changed": !actions.is_empty(), "actions": listed, "warnings": warnings})
}

/// Reports an `install`, `rollback` or `uninstall`.
pub fn outcome(call: &Call<'_>, state_dir: &std::path::Path, outcome: &Outcome) {
    outcome.warnings.iter().for_each(Warning::log);
    let mut actions: Vec<(Action, PathBuf)> =
        outcome.steps.iter().map(|step| (step.action, step.path.clone())).collect();
    if actions.is_empty() && outcome.changed() {
        actions.push((Action::Record, state_dir.join(RECORD)));
    }
    let current = outcome.record.as_ref().map(|record| &record.current);
    if call.output == Format::Json {
        let mut report = changes(&actions, &outcome.warnings);
        report["dry_run"] = call.is_dry_run().into();
        report["generation"] = current.map(|generation| generation.number).into();
        return json(&report);
    }
    let cause = |index: usize| {
        outcome
            .steps
            .get(index)
            .filter(|step| outcome.is_repair || step.action == Action::Retire)
            .map(|step| format!("({})", step.cause))
    };
    table(
        "",
        actions.iter().enumerate().map(|(index, (kind, path))| {
            [kind.to_string(), path.display().to_string(), cause(index).unwrap_or_default()]
        }),
    );
    let verb = match (outcome.changed(), call.is_dry_run()) {
        (false, _) => "nothing to do",
        (true, true) => "dry run, nothing was changed; the result would be",
        (true, false) => "done",
    };
    line(format!("{verb}: {}", summary(current)));
}

/// A generation in a few words.
pub fn summary(generation: Option<&Generation>) -> String {
    let Some(generation) = generation.filter(|generation| !generation.is_empty()) else {
        return "nothing is installed".into();
    };
    let version = generation.plugins_version().map(|version| format!(" ({version})")).unwrap_or_default();
    let config = generation.config.as_ref().map_or("no conflist", |config| &config.name);
    format!("generation {}, {} plugins{version}, {config}", generation.number, generation.plugins.len())
}
