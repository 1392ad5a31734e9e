//! The JSON fields that docs/interface.md lists.

use serde_json::Value;

const INTERFACE: &str = include_str!("../../../docs/interface.md");

/// Returns the names of a JSON result's fields, as docs/interface.md writes them.
pub fn fields(value: &Value, prefix: &str) -> Vec<String> {
    match value {
        // These hold parts of a config.
        _ if prefix.contains(".changes[].") => vec![prefix[1..].into()],
        Value::Object(object) => object
            .iter()
            .flat_map(|(key, value)| fields(value, &format!("{prefix}.{key}")))
            .collect(),
        Value::Array(items) if items.iter().all(Value::is_object) => items
            .iter()
            .flat_map(|item| fields(item, &format!("{prefix}[]")))
            .collect(),
        _ => prefix
            .strip_prefix('.')
            .map(str::to_owned)
            .into_iter()
            .collect(),
    }
}

pub fn listed_fields() -> Vec<&'static str> {
    let section = INTERFACE
        .split("\n## ")
        .find(|section| section.starts_with("JSON fields"))
        .unwrap();
    section
        .lines()
        .filter(|line| line.starts_with("| `"))
        .flat_map(|row| row.split('|').nth(1).unwrap().split('`').skip(1).step_by(2))
        .collect()
}

/// Asserts that docs/interface.md lists each field of a result. Every run in the suite is checked
/// so.
pub fn assert_listed(result: &Value) {
    let listed = listed_fields();
    for field in fields(result, "") {
        assert!(
            listed.contains(&field.as_str()),
            "{field} is not in docs/interface.md"
        );
    }
}
