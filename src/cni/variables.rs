//! Fills in `${NAME}` in our configs, and parses the file that gives such variables their values.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;

use crate::sys::text;

/// The values of variables, by name.
pub type Variables = BTreeMap<String, String>;

pub const MAX_VARIABLES: usize = 10_000;

/// Returns true if `name` is ASCII letters, digits and `_`, and does not start with a digit.
pub fn is_variable_name(name: &str) -> bool {
    name.starts_with(|character: char| character.is_ascii_alphabetic() || character == '_')
        && name
            .chars()
            .all(|character| character.is_ascii_alphanumeric() || character == '_')
}

/// Parses a file of `NAME=VALUE` lines, with comments and quotes as in a shell. Of a repeated name
/// the last value counts. The error completes the sentence "it ...", and never repeats a value.
pub fn parse_vars_file(bytes: &[u8]) -> Result<Variables, String> {
    let mut variables = Variables::new();
    for (index, line) in text::decode(bytes)?.lines().enumerate() {
        let line = line.trim();
        if line.is_empty() || line.starts_with('#') {
            continue;
        }
        let (name, value) =
            parse_line(line).map_err(|reason| format!("{reason}, in line {}", index + 1))?;
        variables.insert(name.into(), value);
        if variables.len() > MAX_VARIABLES {
            return Err(format!(
                "has more than the limit of {MAX_VARIABLES} variables"
            ));
        }
    }
    Ok(variables)
}

/// Splits one `NAME=VALUE` line, which may start with `export`, into its name and unquoted value.
fn parse_line(line: &str) -> Result<(&str, String), &'static str> {
    let line = line
        .strip_prefix("export")
        .filter(|rest| rest.starts_with([' ', '\t']))
        .unwrap_or(line);
    let Some((name, rest)) = line.split_once('=') else {
        return Err("has something other than NAME=VALUE");
    };
    if !is_variable_name(name.trim()) {
        return Err("has a name that is not made of letters, digits and _");
    }

    let value = match rest.trim_start().chars().next() {
        Some(quote @ ('"' | '\'')) => unquote(&rest.trim_start()[1..], quote)?,
        Some('\u{201c}' | '\u{2018}') => {
            return Err("has curly quotes, which must be straight ones");
        }
        // As in a shell, a comment starts only after a space.
        _ => rest
            .split(" #")
            .next()
            .and_then(|rest| rest.split("\t#").next())
            .unwrap_or_default()
            .trim()
            .into(),
    };
    Ok((name.trim(), value))
}

/// Returns the value up to the closing `quote`, after which only a comment may follow. `text`
/// starts after the opening quote. A backslash escapes only inside double quotes.
fn unquote(text: &str, quote: char) -> Result<String, &'static str> {
    let mut value = String::new();
    let mut rest = text.chars();
    loop {
        match rest.next() {
            None => return Err("has a quote that is not closed"),
            Some(character) if character == quote => break,
            Some('\\') if quote == '"' && rest.as_str().starts_with(['"', '\\', '$', '`']) => {
                value.extend(rest.next())
            }
            Some(character) => value.push(character),
        }
    }
    let after = rest.as_str().trim();
    if after.is_empty() || after.starts_with('#') {
        Ok(value)
    } else {
        Err("has text after a closing quote")
    }
}

/// Why a template cannot be filled in. Each text completes the sentence "it ...".
#[derive(Debug, PartialEq)]
pub enum SubstitutionError {
    /// The template uses a variable that has no value.
    Unknown(String),
    /// A `${` is malformed, a value does not suit its place, or the result is too large.
    Invalid(String),
}

/// Returns the names of the variables that a template uses, each once, in order of first use.
pub fn variables_in(template: &str) -> impl Iterator<Item = &str> {
    let uses = template
        .split("$${")
        .flat_map(|part| part.split("${").skip(1));
    let mut seen = BTreeSet::new();
    uses.filter_map(|rest| Some(rest.split_once('}')?.0))
        .filter(move |name| is_variable_name(name) && seen.insert(*name))
}

/// Replaces each `${NAME}` in a JSON template with its value, and each `$${` with a plain `${`.
/// Values are not searched for further variables.
///
/// No value can change the config's structure: inside a JSON string it is escaped and stays text,
/// and outside one it must be a number or a boolean.
pub fn substitute(
    template: &str,
    value_of: impl Fn(&str) -> Option<String>,
) -> Result<String, SubstitutionError> {
    let (mut filled, mut rest, mut in_string) = (String::new(), template, false);
    while let Some(first) = rest.chars().next() {
        if let Some(after) = rest.strip_prefix("$${") {
            filled += "${";
            rest = after;
        } else if let Some(after) = rest.strip_prefix("${") {
            let line = || text::position(template.as_bytes(), template.len() - rest.len()).0;
            let Some((name, after)) = after
                .split_once('}')
                .filter(|(name, _)| is_variable_name(name))
            else {
                return Err(SubstitutionError::Invalid(format!(
                    "has a ${{ in line {} that starts no ${{NAME}}; write $${{ for that text",
                    line()
                )));
            };
            let Some(value) = value_of(name) else {
                return Err(SubstitutionError::Unknown(format!(
                    "uses ${{{name}}} in line {}, which has no value",
                    line()
                )));
            };
            let Some(value) = as_json(&value, in_string) else {
                let reason = format!(
                    "uses ${{{name}}} outside quotes in line {}, and its value is no number or boolean",
                    line()
                );
                return Err(SubstitutionError::Invalid(reason));
            };
            filled += &value;
            rest = after;
        } else {
            let is_escape = in_string && (rest.starts_with("\\\"") || rest.starts_with("\\\\"));
            let (piece, after) = rest.split_at(if is_escape { 2 } else { first.len_utf8() });
            in_string ^= piece == "\"";
            filled += piece;
            rest = after;
        }
        if filled.len() as u64 > text::MAX_FILE_BYTES {
            return Err(SubstitutionError::Invalid(
                "grows past the limit of 1 MiB".into(),
            ));
        }
    }
    Ok(filled)
}

/// Returns `value` as it must be written into JSON text. Inside a string it is escaped. Outside one
/// it must be a number or a boolean, and anything else gives `None`.
fn as_json(value: &str, in_string: bool) -> Option<String> {
    if in_string {
        let quoted = Value::from(value).to_string();
        return Some(quoted[1..quoted.len() - 1].into());
    }
    matches!(
        serde_json::from_str(value),
        Ok(Value::Number(_) | Value::Bool(_))
    )
    .then(|| value.trim().into())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;

    fn fill(template: &str, value: &str) -> Result<String, SubstitutionError> {
        substitute(template, |name| (name == "A").then(|| value.into()))
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_value_in_a_string_stays_that_text(value in "(\\PC|[\"\\\\\n]|\\$\\{A\\})*", around in "[a-z\"\\\\ ]*") {
            let template = json!({"before": around, "it": format!("{around}${{A}}"), "after": 1}).to_string();
            let filled: Value = serde_json::from_str(&fill(&template, &value).unwrap()).unwrap();
            prop_assert_eq!(filled, json!({"before": around, "it": format!("{around}{value}"), "after": 1}));
        }

        #[test]
        fn a_value_outside_a_string_cannot_change_the_structure(value in "[0-9a-z\",:{} .-]{0,8}|true|-?[0-9]{1,5}") {
            if let Ok(filled) = fill(r#"{"a\"": ${A}}"#, &value) {
                let filled: Value = serde_json::from_str(&filled).unwrap();
                prop_assert!(filled.as_object().unwrap().len() == 1 && (filled["a\""].is_number() || filled["a\""].is_boolean()));
            }
        }

        #[test]
        fn a_quoted_value_in_a_file_comes_back_as_it_was(value in "[ -~]*", form in 0..3usize) {
            let escaped = value.replace('\\', "\\\\").replace('"', "\\\"");
            let line = [format!("A=\"{escaped}\""), format!("export A = \"{escaped}\" # why\r"), format!("\u{feff}# A=1\n\n A=\"{escaped}\"")];
            prop_assert_eq!(parse_vars_file(line[form].as_bytes()), Ok(Variables::from([("A".into(), value)])));
        }
    }

    #[test]
    fn what_is_no_variable_is_said_or_kept() {
        assert_eq!(
            fill(r#""$${A} $A $ ${A}""#, "x").unwrap(),
            r#""${A} $A $ x""#
        );
        assert!(
            matches!(fill("\n\"${B}\"", ""), Err(SubstitutionError::Unknown(reason)) if reason.contains("line 2"))
        );
        for template in ["\"${\"", "\"${A:-1}\"", "${A}"] {
            assert!(
                matches!(fill(template, "text"), Err(SubstitutionError::Invalid(_))),
                "{template}"
            );
        }
    }

    #[test]
    fn a_file_is_read_as_a_shell_would() {
        let read = parse_vars_file(b"A=1 # one\nB=a#b\nC='it \"is\"'\nD=\nexport=2\nA=3").unwrap();
        assert_eq!(
            json!(read),
            json!({"A": "3", "B": "a#b", "C": "it \"is\"", "D": "", "export": "2"})
        );
        for wrong in ["A", "A: 1", "1A=1", "A=\"open", "A='x' y"] {
            assert!(
                parse_vars_file(wrong.as_bytes())
                    .unwrap_err()
                    .contains("line 1"),
                "{wrong}"
            );
        }
    }
}
