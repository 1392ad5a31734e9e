//! Reads JSON within a bound on memory, by leaving parts of a large document out.
//!
//! A tree of values takes up to a hundred times the room of its text. Of another program's config
//! we need only its name and the start of its chain, so those are what is always kept.
//!
//! A limit on size cannot replace this. A stale config of 800 kB must still be retired, since it
//! takes pods from ours, and parsing it whole may take 50 MiB.

use std::fmt;

use serde::de::{Deserializer, IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde_json::value::RawValue;
use serde_json::{Map, Value};

/// The keys that say which network a config is, and which plugins it calls.
const ESSENTIAL: &[&str] = &[
    "name",
    "cniVersion",
    "type",
    "plugins",
    "ipam",
    "delegate",
    "delegates",
    "clusterNetwork",
    "defaultNetworks",
    "readinessindicatorfile",
];
/// How deep essential keys are looked for. None lies deeper than in a Multus delegate's IPAM.
const ESSENTIAL_LEVELS: usize = 8;
/// How many items of an abridged list or object are looked at, besides its essential keys.
const MAX_ITEMS: usize = 32;
/// How many list items and essential fields are kept even when the rest of the allowance is used
/// up.
const MAX_ESSENTIAL_VALUES: usize = 512;

/// Parses JSON, whole if it has no more than about `max_values` values, and otherwise abridged. A
/// syntax error is found even in a part that is left out.
pub fn parse(bytes: &[u8], max_values: usize) -> serde_json::Result<Value> {
    if count_values(bytes) <= max_values {
        return serde_json::from_slice(bytes);
    }
    let mut allowance = ValueAllowance {
        optional: max_values / 2,
        essential: MAX_ESSENTIAL_VALUES,
    };
    allowance.abridge(serde_json::from_slice(bytes)?, 0)
}

/// Returns an upper bound on the number of values in a JSON text, without parsing it. Every value
/// but the first follows a comma or an opening bracket, so those are counted.
pub fn count_values(text: &[u8]) -> usize {
    1 + text
        .iter()
        .filter(|byte| matches!(byte, b',' | b'[' | b'{'))
        .count()
}

/// How many more values may be kept.
struct ValueAllowance {
    /// For values that are kept whole.
    optional: usize,
    /// For list items and essential fields, which are kept even if they must be cut.
    essential: usize,
}

impl ValueAllowance {
    /// Parses `raw` whole and deducts its values from the allowance, or returns `None` if it has
    /// too many.
    fn parse_if_it_fits(&mut self, raw: &RawValue) -> serde_json::Result<Option<Value>> {
        let Some(left) = self
            .optional
            .checked_sub(count_values(raw.get().as_bytes()))
        else {
            return Ok(None);
        };
        self.optional = left;
        serde_json::from_str(raw.get()).map(Some)
    }

    /// Parses as much of `raw` as the allowance permits. `level` is its depth in the document.
    ///
    /// A value that fits is kept whole, and so is a scalar. In a larger list or object, list items
    /// and essential fields are abridged in turn, and any other field is kept only if it fits
    /// whole.
    fn abridge(&mut self, raw: &RawValue, level: usize) -> serde_json::Result<Value> {
        if let Some(value) = self.parse_if_it_fits(raw)? {
            return Ok(value);
        }
        let is_list = raw.get().starts_with('[');
        if !is_list && !raw.get().starts_with('{') {
            return serde_json::from_str(raw.get());
        }

        let mut fields = Map::new();
        let mut items = Vec::new();
        for (key, raw) in raw.deserialize_any(FirstItems)? {
            let may_be_cut =
                (is_list || is_essential(&key)) && level < ESSENTIAL_LEVELS && self.essential > 0;
            let value = if may_be_cut {
                self.essential -= 1;
                Some(self.abridge(raw, level + 1)?)
            } else {
                self.parse_if_it_fits(raw)?
            };
            match value {
                Some(value) if is_list => items.push(value),
                Some(value) => {
                    fields.insert(key, value);
                }
                None => {}
            }
        }
        Ok(if is_list { items.into() } else { fields.into() })
    }
}

fn is_essential(key: &str) -> bool {
    ESSENTIAL
        .iter()
        .any(|essential| essential.eq_ignore_ascii_case(key))
}

/// A serde visitor that collects the first items of a list or object, unparsed, and the essential
/// keys wherever they stand. The items of a list get an empty key.
struct FirstItems;

impl<'de> Visitor<'de> for FirstItems {
    type Value = Vec<(String, &'de RawValue)>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a list or an object")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<Self::Value, A::Error> {
        let mut items = Vec::new();
        while items.len() < MAX_ITEMS {
            let Some(item) = list.next_element()? else {
                return Ok(items);
            };
            items.push((String::new(), item));
        }
        while list.next_element::<IgnoredAny>()?.is_some() {}
        Ok(items)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut object: A) -> Result<Self::Value, A::Error> {
        let mut items: Self::Value = Vec::new();
        while let Some((key, raw)) = object.next_entry::<String, _>()? {
            if is_essential(&key) {
                // Of a repeated key the last counts.
                items.retain(|(earlier, _)| !earlier.eq_ignore_ascii_case(&key));
                items.push((key, raw));
            } else if items.len() < MAX_ITEMS {
                items.push((key, raw));
            }
        }
        // Lists and objects go last, so that they cannot take the room that a name needs.
        items.sort_by_key(|(_, raw)| raw.get().starts_with(['[', '{']));
        Ok(items)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn the_name_and_the_first_plugin_survive_wherever_the_bulk_is() {
        let bulk = json!(vec![json!({"type": "a"}); 20_000]);
        let keys: Map<String, Value> = (0..20_000)
            .map(|number| (number.to_string(), json!({})))
            .collect();
        for document in [
            json!({"plugins": bulk, "name": "n"}),
            json!({"x": bulk, "plugins": [{"x": bulk, "type": "a"}], "name": "n"}),
            json!({"plugins": [{"ipam": keys, "type": "a"}], "name": "n"}),
        ] {
            let value = parse(document.to_string().as_bytes(), 1000).unwrap();
            assert_eq!([&value["name"], &value["plugins"][0]["type"]], ["n", "a"]);
            assert!(count_values(value.to_string().as_bytes()) < 1000);
        }
    }

    #[test]
    fn a_mistake_in_what_is_left_out_is_still_found() {
        let text = format!("{{\"x\": [{}oops]}}", "{},".repeat(5000));
        assert!(parse(text.as_bytes(), 100).is_err());
    }
}
