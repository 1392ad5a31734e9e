//! Parses JSON as strictly as libcni does, and explains the usual mistakes.

use serde::de::IgnoredAny;
use serde_json::Value;

use super::abridge;
use crate::sys::text;

/// How deeply lists and objects may nest.
const MAX_LEVELS: usize = 64;

/// How many values of another program's file are kept. A usual config has some dozens.
pub const MAX_FOREIGN_VALUES: usize = 2000;

/// Parses a whole JSON document. The error completes the sentence "it ...".
pub fn parse_json(bytes: &[u8]) -> Result<Value, String> {
    parse_json_within(bytes, usize::MAX)
}

/// Parses JSON as `parse_json` does, but leaves parts out if the document has more than about
/// `max_values` values. `abridge.rs` says which parts are kept.
pub fn parse_json_within(bytes: &[u8], max_values: usize) -> Result<Value, String> {
    if bytes.trim_ascii().is_empty() {
        return Err("is empty".into());
    }
    let value =
        abridge::parse(bytes, max_values).map_err(|error| explain_syntax_error(bytes, &error))?;
    if nesting_depth(&value) > MAX_LEVELS {
        Err(too_deep_message())
    } else {
        Ok(value)
    }
}

fn too_deep_message() -> String {
    format!("is nested deeper than the limit of {MAX_LEVELS} levels")
}

/// Returns how many levels of lists and objects `value` has. A scalar has none.
fn nesting_depth(value: &Value) -> usize {
    match value {
        Value::Array(items) => 1 + items.iter().map(nesting_depth).max().unwrap_or(0),
        Value::Object(fields) => 1 + fields.values().map(nesting_depth).max().unwrap_or(0),
        _ => 0,
    }
}

/// Returns true if `bytes` nest too deeply before their first mistake of syntax, if they have one.
fn is_too_deep(bytes: &[u8]) -> bool {
    // serde_json skips a value at any depth, so this finds only mistakes of syntax.
    let valid_part = match serde_json::from_slice::<IgnoredAny>(bytes) {
        Ok(_) => bytes,
        Err(error) => split_at_error(bytes, &error).0,
    };
    let (mut depth, mut in_string) = (0_usize, false);
    let mut valid_part = valid_part.iter();
    while let Some(byte) = valid_part.next() {
        match byte {
            b'"' => in_string = !in_string,
            b'\\' => drop(valid_part.next()),
            b'[' | b'{' if !in_string => depth += 1,
            b']' | b'}' if !in_string => depth = depth.saturating_sub(1),
            _ => {}
        }
        if depth > MAX_LEVELS {
            return true;
        }
    }
    false
}

/// Returns what comes before the byte that `error` points at, and the rest of that byte's line.
fn split_at_error<'a>(bytes: &'a [u8], error: &serde_json::Error) -> (&'a [u8], &'a [u8]) {
    let is_line_end = |byte: &u8| *byte == b'\n';
    let earlier_lines = bytes
        .split_inclusive(is_line_end)
        .take(error.line().saturating_sub(1));
    let offset = earlier_lines.map(<[u8]>::len).sum::<usize>() + error.column().saturating_sub(1);
    let (before, after) = bytes.split_at(offset.min(bytes.len()));
    (before, after.split(is_line_end).next().unwrap_or_default())
}

/// Describes a parse error with its position and likely cause, such as a comment or a trailing
/// comma. serde_json keeps its error codes private, so the cause is read from the bytes around the
/// error.
fn explain_syntax_error(bytes: &[u8], error: &serde_json::Error) -> String {
    if is_too_deep(bytes) {
        return too_deep_message();
    }
    let (before, rest) = split_at_error(bytes, error);
    let rest = String::from_utf8_lossy(rest);
    let closes_after_comma =
        before.trim_ascii_end().ends_with(b",") && rest.starts_with([']', '}']);
    let full = error.to_string();
    let position = format!(" at line {} column {}", error.line(), error.column());
    let reason = full.strip_suffix(&position).unwrap_or(&full);
    let cause = if bytes.starts_with("\u{feff}".as_bytes()) {
        "it starts with a byte order mark, which runtimes reject"
    } else if text::is_html(bytes) {
        "this is an HTML page"
    } else if is_yaml(&String::from_utf8_lossy(bytes)) {
        "this looks like YAML; from a ConfigMap, take only the JSON under its key"
    } else if ["//", "/*", "#"].iter().any(|mark| rest.starts_with(mark)) {
        "JSON allows no comments"
    } else if error.is_syntax() && closes_after_comma {
        "JSON allows no trailing comma"
    } else if rest.starts_with(['\'', '\u{201c}', '\u{201d}']) {
        "JSON needs straight double quotes"
    } else if let Some(advice) = text::paste_advice(&rest) {
        advice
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

/// Returns true if the first line that is neither blank nor a comment starts with `---` or `key:`.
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
                .all(|character| character.is_ascii_alphanumeric() || "-_.".contains(character))
    };
    first.starts_with("---") || first.split_once(':').is_some_and(|(key, _)| is_key(key))
}
