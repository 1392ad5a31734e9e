//! JSON as libcni reads it, with the usual mistakes named.

use serde_json::Value;

use super::abridge;
use crate::text;

const MAX_LEVELS: usize = 64;

/// How many values of another program's file are kept. A usual config has some dozens.
pub const FOREIGN_ROOM: usize = 2000;

/// The error completes the sentence "it ...".
pub fn parse(bytes: &[u8]) -> Result<Value, String> {
    parse_within(bytes, usize::MAX)
}

/// Abridges a text of more than `room` values.
pub fn parse_within(bytes: &[u8], room: usize) -> Result<Value, String> {
    if bytes.trim_ascii().is_empty() {
        return Err("is empty".into());
    }
    let value = abridge::parse(bytes, room).map_err(|error| explain(bytes, &error))?;
    if levels(&value) > MAX_LEVELS {
        Err(too_deep())
    } else {
        Ok(value)
    }
}

fn too_deep() -> String {
    format!("is nested deeper than the limit of {MAX_LEVELS} levels")
}

fn levels(value: &Value) -> usize {
    match value {
        Value::Array(items) => 1 + items.iter().map(levels).max().unwrap_or(0),
        Value::Object(fields) => 1 + fields.values().map(levels).max().unwrap_or(0),
        _ => 0,
    }
}

fn explain(bytes: &[u8], error: &serde_json::Error) -> String {
    let full = error.to_string();
    let reason = full.split(" at line ").next().unwrap_or(&full);
    if reason.starts_with("recursion limit") {
        return too_deep();
    }
    let line = bytes
        .split(|byte| *byte == b'\n')
        .nth(error.line().saturating_sub(1))
        .unwrap_or_default();
    let rest = String::from_utf8_lossy(
        line.get(error.column().saturating_sub(1)..)
            .unwrap_or_default(),
    );
    let cause = if bytes.starts_with("\u{feff}".as_bytes()) {
        "it starts with a byte order mark, which runtimes reject"
    } else if text::is_html(bytes) {
        "this is an HTML page"
    } else if is_yaml(&String::from_utf8_lossy(bytes)) {
        "this looks like YAML; from a ConfigMap, take only the JSON under its key"
    } else if ["//", "/*", "#"].iter().any(|mark| rest.starts_with(mark)) {
        "JSON allows no comments"
    } else if reason == "trailing comma" {
        "JSON allows no trailing comma"
    } else if rest.starts_with(['\'', '\u{201c}', '\u{201d}']) {
        "JSON needs straight double quotes"
    } else if let Some(slip) = text::paste_slip(&rest) {
        slip
    } else if error.is_eof() {
        "the file ends early"
    } else {
        reason
    };
    format!(
        "is not valid JSON: line {}, column {}: {cause}",
        error.line(),
        error.column().max(1)
    )
}

fn is_yaml(source: &str) -> bool {
    let first = source
        .lines()
        .map(str::trim)
        .find(|line| !line.is_empty() && !line.starts_with('#'))
        .unwrap_or_default();
    let is_key = |key: &str| {
        !key.is_empty()
            && key
                .chars()
                .all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
    };
    first.starts_with("---") || first.split_once(':').is_some_and(|(key, _)| is_key(key))
}
