//! Prints results on stdout and errors on stderr. A failed write is ignored, because a closed pipe
//! is no reason to fail a run that has finished.

use std::io::{IsTerminal, Write};
use std::path::PathBuf;

use serde_json::{Value, json};

use crate::install::SettingRow;
use crate::settings::OutputFormat;
use crate::state::{Action, Generation, Verdict};
use crate::sys::text::{self, printable};
use crate::sys::{Error, Warning, base_name, log};

/// Prints one line on stdout. Unprintable characters are escaped, since the text may come from a
/// file.
pub fn line(text: impl AsRef<str>) {
    let _ = writeln!(std::io::stdout(), "{}", printable(text.as_ref()));
}

/// A colour for text on a terminal. The numbers are the ANSI codes.
#[derive(Clone, Copy)]
pub enum Colour {
    Red = 31,
    Green = 32,
}

/// Prints one line as `line` does, in colour if stdout is a terminal that is not dumb and
/// `NO_COLOR` is unset or empty.
pub fn coloured(colour: Colour, text: &str) {
    let is_wanted = std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty())
        && std::env::var_os("TERM").is_none_or(|terminal| terminal != "dumb");
    if is_wanted && std::io::stdout().is_terminal() {
        let _ = writeln!(
            std::io::stdout(),
            "\x1b[{}m{}\x1b[0m",
            colour as u8,
            printable(text)
        );
    } else {
        line(text);
    }
}

/// Prints indented JSON on stdout.
pub fn json(value: &Value) {
    let _ = writeln!(std::io::stdout(), "{value:#}");
}

/// Prints text on stderr, with unprintable characters escaped.
pub fn to_stderr(text: &str) {
    for line in text.lines() {
        let _ = log::Stderr.write_all(format!("{}\n", printable(line)).as_bytes());
    }
}

/// Prints rows in aligned columns, with `indent` before each row. No cell is padded to more than
/// 100 characters.
pub fn table<const N: usize>(indent: &str, rows: impl IntoIterator<Item = [String; N]>) {
    let rows: Vec<[String; N]> = rows
        .into_iter()
        .map(|row| row.map(|cell| printable(&cell)))
        .collect();
    let widths: [usize; N] = std::array::from_fn(|column| {
        rows.iter()
            .map(|row| row[column].chars().count())
            .max()
            .unwrap_or(0)
    });
    for row in &rows {
        let cells: Vec<String> = row
            .iter()
            .zip(widths)
            .map(|(cell, width)| format!("{cell:width$}", width = width.min(100)))
            .collect();
        line(format!("{indent}{}", cells.join("  ").trim_end()));
    }
}

/// Prints an error on stderr in the log's format. If the output is JSON, it is printed on stdout
/// too.
pub fn failure(error: &Error, output: OutputFormat, log_format: OutputFormat) {
    match log_format {
        OutputFormat::Text => to_stderr(&format!("error: {error}")),
        OutputFormat::Json => tracing::error!(kind = %error.kind, "{}", error.one_line()),
    }
    if output == OutputFormat::Json {
        json_failure(error);
    }
}

pub fn error_as_json(error: &Error) -> Value {
    json!({"kind": error.kind.to_string(), "message": error.to_string()})
}

/// Prints an error as JSON on stdout, with the trial's verdict if a trial is what refused the run.
pub fn json_failure(error: &Error) {
    let mut report = json!({"error": error_as_json(error)});
    if let Some(verdict) = Verdict::from_error(error) {
        add_verdict(&mut report, Some(&verdict));
    }
    json(&report);
}

/// Adds the fields `trial` and `trial_remarks` to a JSON report. Without a verdict, they are null
/// and empty.
pub fn add_verdict(report: &mut Value, verdict: Option<&Verdict>) {
    report["trial"] = json!(verdict.map(|verdict| verdict.kind));
    report["trial_remarks"] = json!(verdict.map_or(&[][..], |verdict| &verdict.remarks));
}

/// Builds the JSON fields that the commands which write files have in common: `changed`, `actions`
/// and `warnings`.
pub fn changes_as_json(actions: &[(Action, PathBuf)], warnings: &[Warning]) -> Value {
    let listed: Vec<Value> = actions
        .iter()
        .map(|(kind, path)| json!({"kind": kind, "path": path.to_string_lossy()}))
        .collect();
    json!({"changed": !actions.is_empty(), "actions": listed, "warnings": warnings})
}

/// Describes a generation in a few words: its number, its plugins and the names of its configs.
pub fn describe_generation(generation: Option<&Generation>) -> String {
    let Some(generation) = generation.filter(|generation| !generation.is_empty()) else {
        return "nothing is installed".into();
    };
    let version = generation
        .plugins_version()
        .map(|version| format!(" ({version})"))
        .unwrap_or_default();
    let configs = text::list(generation.configs().map(|(path, _)| base_name(path)));
    let configs = if configs.is_empty() {
        "no conflist"
    } else {
        &configs
    };
    format!(
        "generation {}, {} plugins{version}, {configs}",
        generation.number,
        generation.plugins().count()
    )
}

/// Prints each setting with who set it and its value, and then an empty line. It prints nothing if
/// there are no settings.
pub fn settings_table(settings: &[SettingRow]) {
    if settings.is_empty() {
        return;
    }
    let heading = ["SETTING", "FROM", "VALUE"].map(String::from);
    let rows = settings
        .iter()
        .map(|row| [&row.name, &row.origin, &row.value].map(String::clone));
    table("", [heading].into_iter().chain(rows));
    line("");
}
