//! Lists how two configs differ in meaning, field by field. Formatting and the order of keys do not
//! count as differences.

use std::collections::BTreeMap;

use serde::Serialize;
use serde_json::{Map, Value};

use super::config::{NetworkConfig, plugin_type};

/// Each change repeats the path to its field. An object with a longer path is therefore shown
/// whole, which keeps a diff in proportion to the configs.
const MAX_PATH_BYTES: usize = 120;

/// One field that differs between two configs. `before` is `None` if the field was added, and
/// `after` is `None` if it was removed.
#[derive(Debug, Serialize)]
pub struct FieldChange {
    /// The path to the field, such as `plugins[flannel].delegate.mtu`.
    pub field: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub before: Option<Value>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub after: Option<Value>,
}

/// Returns the fields that differ between `old` and `new`. `None` stands for no config at all, so
/// that every field of the other counts as added or removed.
pub fn diff_configs(old: Option<&NetworkConfig>, new: Option<&NetworkConfig>) -> Vec<FieldChange> {
    let (old, new) = (comparable_fields(old), comparable_fields(new));
    let mut changes = Vec::new();
    diff_objects("", &old, &new, &mut changes);

    // Entries run in their order, so a new order is a change too.
    let is_reordered = !shared_entries(&old, &new).eq(shared_entries(&new, &old));
    if is_reordered {
        let order = |fields| Some(shared_entries(fields, fields).collect());
        changes.push(FieldChange {
            field: "the order of plugins".into(),
            before: order(&old),
            after: order(&new),
        });
    }
    changes
}

/// Returns the top-level fields, with each entry of the chain as a field `plugins[TYPE]`. Entries
/// are keyed by type and not by index, so that adding one does not shift the others.
fn comparable_fields(config: Option<&NetworkConfig>) -> Map<String, Value> {
    let Some(config) = config else {
        return Map::new();
    };
    let mut fields = config.to_value().as_object().cloned().unwrap_or_default();
    fields.shift_remove("plugins");

    let mut counts = BTreeMap::new();
    for entry in &config.plugins {
        let name = plugin_type(entry);
        let count = counts.entry(name).or_insert(0);
        *count += 1;
        let key = match count {
            1 => format!("plugins[{name}]"),
            _ => format!("plugins[{name} #{count}]"),
        };
        fields.insert(key, entry.clone());
    }
    fields
}

/// Returns the names of the entries that both results of `comparable_fields` have, in the order of
/// `one`.
fn shared_entries<'a>(
    one: &'a Map<String, Value>,
    other: &'a Map<String, Value>,
) -> impl Iterator<Item = &'a str> {
    one.keys()
        .filter(|key| other.contains_key(*key))
        .filter_map(|key| key.strip_prefix("plugins[")?.strip_suffix(']'))
}

/// Adds to `changes` each key whose value differs between two objects, and descends into nested
/// objects. `prefix` is the path to the two objects.
fn diff_objects(
    prefix: &str,
    old: &Map<String, Value>,
    new: &Map<String, Value>,
    changes: &mut Vec<FieldChange>,
) {
    for key in old
        .keys()
        .chain(new.keys().filter(|key| !old.contains_key(*key)))
    {
        let field = format!("{prefix}{key}");
        match (old.get(key), new.get(key)) {
            (before, after) if before == after => {}
            (Some(Value::Object(old)), Some(Value::Object(new)))
                if field.len() <= MAX_PATH_BYTES =>
            {
                diff_objects(&format!("{field}."), old, new, changes)
            }
            (before, after) => changes.push(FieldChange {
                field,
                before: before.cloned(),
                after: after.cloned(),
            }),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn changed(old: &str, new: &str) -> Vec<String> {
        let config = |entries| format!(r#"{{"name": "n", "plugins": [{entries}]}}"#);
        let [old, new] = [old, new]
            .map(|entries| NetworkConfig::load(config(entries).as_bytes(), true).unwrap());
        diff_configs(Some(&old), Some(&new))
            .into_iter()
            .map(|change| change.field)
            .collect()
    }

    #[test]
    fn a_long_path_is_not_repeated_for_each_field_under_it() {
        let key = "k".repeat(20_000);
        let entry = |value| format!(r#"{{"type": "a", "{key}": {{"y": {value}, "z": {value}}}}}"#);
        assert_eq!(changed(&entry(1), &entry(2)), [format!("plugins[a].{key}")]);
    }

    #[test]
    fn entries_are_matched_by_type_and_their_order_counts() {
        let (a, b) = (
            r#"{"type": "a", "x": {"y": 1, "z": 2}}"#,
            r#"{"type": "b"}"#,
        );
        assert!(changed(a, r#"{"x": {"z": 2, "y": 1}, "type": "a"}"#).is_empty());
        assert_eq!(changed(a, &a.replace('2', "3")), ["plugins[a].x.z"]);
        assert_eq!(changed(a, &format!("{b}, {a}")), ["plugins[b]"]);
        assert_eq!(changed(b, &format!("{b}, {b}")), ["plugins[b #2]"]);
        assert_eq!(
            changed(&format!("{a}, {b}"), &format!("{b}, {a}")),
            ["the order of plugins"]
        );
    }
}
