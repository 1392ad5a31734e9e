//! Hides the values of variables in text that may reach a log, since any of them may be a secret.

use std::collections::BTreeMap;

use serde_json::Value;

use super::variables::{Variables, substitute, variables_in};

/// A shorter value is hidden only where it stands as a word of its own. Otherwise the value `1`
/// would garble every address.
const MIN_LENGTH_WITHIN_WORDS: usize = 4;

/// The texts to hide, each with what stands for it, such as `${TOKEN}`.
#[derive(Clone, Debug, Default, Eq, Ord, PartialEq, PartialOrd)]
pub struct Masks(BTreeMap<String, String>);

impl Masks {
    /// Hides each value that `template` uses inside a JSON string, and each such string as a whole.
    /// Numbers and booleans outside strings are no secrets.
    pub fn add_template(&mut self, template: &str, values: &Variables) {
        let without_escapes = template
            .replace("\\\\", "\\u005c")
            .replace("\\\"", "\\u0022");
        let strings = without_escapes.split('"').skip(1).step_by(2);
        for string in strings.filter(|string| variables_in(string).next().is_some()) {
            let quoted = format!("\"{string}\"");
            let filled = substitute(&quoted, |name| values.get(name).cloned()).unwrap_or_default();
            if let (Ok(filled), Ok(mask)) = (
                serde_json::from_str::<String>(&filled),
                serde_json::from_str(&quoted),
            ) {
                self.add(&filled, mask);
            }
            self.add_values(variables_in(string).filter_map(|name| values.get_key_value(name)));
        }
    }

    /// Hides each of these values behind its name.
    pub fn add_values<'a>(&mut self, values: impl IntoIterator<Item = (&'a String, &'a String)>) {
        for (name, value) in values {
            self.add(value, format!("${{{name}}}"));
        }
    }

    /// Hides `text`, both as it is and as JSON would escape it.
    fn add(&mut self, text: &str, mask: String) {
        if !text.is_empty() {
            let quoted = Value::from(text).to_string();
            self.0
                .insert(quoted[1..quoted.len() - 1].into(), mask.clone());
            self.0.insert(text.into(), mask);
        }
    }

    /// Returns `text` with every hidden text replaced. Where several match, the longest wins.
    pub fn apply(&self, text: &str) -> String {
        let present = Vec::from_iter(self.0.iter().filter(|(hidden, _)| text.contains(*hidden)));
        let is_in_word = |character: char| character.is_alphanumeric() || character == '.';
        let (mut masked, mut rest) = (String::new(), text);
        while let Some(first) = rest.chars().next() {
            let starts_here = |hidden: &str| {
                rest.strip_prefix(hidden).is_some_and(|after| {
                    let is_word = !masked.ends_with(is_in_word) && !after.starts_with(is_in_word);
                    is_word || hidden.len() >= MIN_LENGTH_WITHIN_WORDS
                })
            };
            // The map is sorted, so the last text that starts here is the longest.
            if let Some((hidden, mask)) = present.iter().rfind(|(hidden, _)| starts_here(hidden)) {
                masked += mask;
                rest = &rest[hidden.len()..];
            } else {
                masked.push(first);
                rest = &rest[first.len_utf8()..];
            }
        }
        masked
    }
}
