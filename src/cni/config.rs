//! Parses a network config, and checks it by libcni's rules.

use std::fmt;

use serde_json::{Map, Value, json};

use super::release_tag::Version;
use super::{FLANNEL, LOOPBACK, abridge, json};
use crate::sys::{is_file_name, text};

/// Why a file is no valid config. As text, it completes the sentence "it ...".
///
/// The variants before `Other` are the faults that some runtime treats in a way of its own.
#[derive(Clone, Debug, PartialEq)]
pub enum ConfigError {
    NoName,
    BadName(String),
    NoPlugins,
    /// It would be valid if its name ended in `.conflist`.
    ListUnderConfName,
    Other(String),
}

impl fmt::Display for ConfigError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::NoName => f.write_str("needs a \"name\", as a string"),
            Self::BadName(name) => write!(
                f,
                "has the name {name:?}; a name is letters, digits, _, . and -, \
                 and starts with a letter or digit"
            ),
            Self::NoPlugins => f.write_str("needs \"plugins\", as a list with at least one entry"),
            Self::ListUnderConfName => f.write_str(
                "holds a list of plugins, which is read only from a name that ends in .conflist",
            ),
            Self::Other(reason) => f.write_str(reason),
        }
    }
}

impl From<String> for ConfigError {
    fn from(reason: String) -> Self {
        Self::Other(reason)
    }
}

impl From<ConfigError> for String {
    fn from(error: ConfigError) -> Self {
        error.to_string()
    }
}

/// A valid network config. It is always in list form: a single plugin's config becomes a list of
/// one. Two configs are equal when they mean the same, whatever their formatting.
#[derive(Clone, Debug, PartialEq)]
pub struct NetworkConfig {
    /// Every top-level field but `plugins`.
    pub(super) header: Map<String, Value>,
    /// The entries of the chain, in the order in which they run.
    pub plugins: Vec<Value>,
}

impl NetworkConfig {
    /// Parses a file as a runtime does: strictly, and as a list only if `as_list` is true, as it
    /// should be for a name that ends in `.conflist`.
    pub fn load(bytes: &[u8], as_list: bool) -> Result<Self, ConfigError> {
        Self::from_value(json::parse_json(bytes)?, as_list)
    }

    /// Parses a file that anyone may have written, as `load` does, but in bounded memory. A file
    /// with far more values than `ours`, the text that belongs at its path, is abridged.
    pub fn load_foreign(bytes: &[u8], as_list: bool, ours: &str) -> Result<Self, ConfigError> {
        let max_values = json::MAX_FOREIGN_VALUES + abridge::count_values(ours.as_bytes());
        Self::from_value(json::parse_json_within(bytes, max_values)?, as_list)
    }

    /// Parses a list whose `plugins` is missing or empty, which drop-in files may fill. Returns
    /// `None` if the list has plugins of its own, or is invalid in any other way.
    pub fn load_without_plugins(bytes: &[u8]) -> Option<Self> {
        let mut value = json::parse_json_within(bytes, json::MAX_FOREIGN_VALUES).ok()?;
        if value
            .get("plugins")
            .is_some_and(|plugins| *plugins != json!([]))
        {
            return None;
        }
        value["plugins"] = json!([{"type": LOOPBACK}]);
        Some(Self::from_list(value).ok()?.with_plugins(Vec::new()))
    }

    /// Estimates how many bytes of memory the result of `load_foreign` takes for this file.
    pub fn estimated_memory(bytes: &[u8]) -> usize {
        const PER_VALUE: usize = 160;
        bytes.len() + abridge::count_values(bytes).min(json::MAX_FOREIGN_VALUES) * PER_VALUE
    }

    /// Checks parsed JSON as a list if `as_list` is true, and otherwise as a single plugin's
    /// config. A list in the place of a single plugin gets an error that points to the file's name.
    fn from_value(value: Value, as_list: bool) -> Result<Self, ConfigError> {
        if as_list {
            return Self::from_list(value);
        }
        if is_list(&value) && field(&value, "type").is_none() {
            return Err(match Self::from_list(value) {
                Ok(_) => ConfigError::ListUnderConfName,
                Err(error) => ConfigError::Other(format!(
                    "{}, and it {error}",
                    ConfigError::ListUnderConfName
                )),
            });
        }
        Self::from_list(wrap_in_list(value))
    }

    /// Parses a config that the operator supplies, in either form and in any usual encoding.
    /// Returns it with the text to publish, which is the decoded input, or a list of one if the
    /// input was a single plugin's config.
    pub fn from_input(bytes: &[u8]) -> Result<(Self, String), String> {
        let text = text::decode(bytes)?;
        let value = json::parse_json(text.as_bytes())?;
        let is_single_plugin = is_single_plugin(&value);
        let config = Self::from_list_or_single(value).map_err(|error| match error {
            // libcni 1.3 would take it, but a rollback could not bring its chain back.
            ConfigError::NoPlugins => format!(
                "{error}; drop-ins may add to a config that cni-installer writes, but not be all of it"
            ),
            error => error.into(),
        })?;
        config.check_flannel()?;
        let text = if is_single_plugin {
            config.render()
        } else {
            text
        };
        Ok((config, text))
    }

    /// Checks parsed JSON that may be a list or a single plugin's config.
    pub fn from_list_or_single(value: Value) -> Result<Self, ConfigError> {
        Self::from_list(if is_single_plugin(&value) {
            wrap_in_list(value)
        } else {
            value
        })
    }

    /// Checks a config in list form by libcni's rules, and returns the first error.
    fn from_list(value: Value) -> Result<Self, ConfigError> {
        let Value::Object(mut header) = value else {
            return Err(ConfigError::Other("must be a JSON object".into()));
        };
        let name = header
            .get("name")
            .and_then(Value::as_str)
            .ok_or(ConfigError::NoName)?;
        if !is_network_name(name) {
            return Err(ConfigError::BadName(name.into()));
        }
        check_value(
            header.get("cniVersion"),
            Value::is_string,
            "\"cniVersion\" to be a string, such as \"1.0.0\"",
        )?;
        let is_version = |item: &Value| {
            item.as_str()
                .is_some_and(|text| text.parse::<Version>().is_ok())
        };
        check_value(
            header.get("cniVersions"),
            |list| {
                list.as_array()
                    .is_some_and(|list| list.iter().all(is_version))
            },
            "\"cniVersions\" to be a list of versions",
        )?;
        let is_true_or_false = |value: &Value| {
            value.is_boolean()
                || value
                    .as_str()
                    .is_some_and(|text| ["true", "false"].contains(&text.to_lowercase().as_str()))
        };
        for key in ["disableCheck", "disableGC", "loadOnlyInlinedPlugins"] {
            check_value(
                header.get(key),
                is_true_or_false,
                &format!("{key:?} to be true or false"),
            )?;
        }
        let plugins = match header.shift_remove("plugins") {
            Some(Value::Array(plugins)) if !plugins.is_empty() => plugins,
            _ => return Err(ConfigError::NoPlugins),
        };
        for (index, plugin) in plugins.iter().enumerate() {
            check_plugin_entry(plugin)
                .map_err(|reason| format!("{reason}, in plugin {}", index + 1))?;
        }
        Ok(Self { header, plugins })
    }

    /// Fails if a flannel entry has a `delegate` that libcni lets through, but for which flannel
    /// would fail every pod.
    fn check_flannel(&self) -> Result<(), String> {
        for plugin in self
            .plugins
            .iter()
            .filter(|plugin| plugin_type(plugin) == FLANNEL)
        {
            let delegate = field(plugin, "delegate").filter(|delegate| !delegate.is_null());
            check_value(
                delegate,
                Value::is_object,
                "flannel's \"delegate\" to be an object",
            )?;
            check_value(
                delegate.and_then(|delegate| delegate.get("type")),
                is_plugin_name,
                "flannel's \"delegate.type\" to be a plugin's name",
            )?;
            if let Some(key) = ["name", "ipam"]
                .into_iter()
                .find(|key| delegate.is_some_and(|delegate| delegate.get(key).is_some()))
            {
                return Err(format!(
                    "has {key:?} inside flannel's \"delegate\", which flannel refuses; it belongs outside"
                ));
            }
        }
        Ok(())
    }

    /// Returns the network's name.
    pub fn name(&self) -> &str {
        self.header
            .get("name")
            .and_then(Value::as_str)
            .unwrap_or_default()
    }

    /// Returns the plugin type of each entry, in the chain's order.
    pub fn types(&self) -> impl Iterator<Item = &str> {
        self.plugins.iter().map(plugin_type)
    }

    /// Returns the first entry of the type `flannel`.
    pub fn flannel(&self) -> Option<&Value> {
        self.plugins
            .iter()
            .find(|plugin| plugin_type(plugin) == FLANNEL)
    }

    /// Returns true if libcni 1.3 appends the files of `<conf dir>/<network name>/` to the chain.
    /// It does so unless the config sets `loadOnlyInlinedPlugins`.
    pub fn loads_subdirectory(&self) -> bool {
        let only_inlined = self.header.get("loadOnlyInlinedPlugins");
        !only_inlined.is_some_and(|value| {
            *value == true
                || value
                    .as_str()
                    .is_some_and(|text| text.eq_ignore_ascii_case("true"))
        })
    }

    /// Returns true if `disableCheck` is a string, such as `"true"`, and not a boolean.
    pub fn has_quoted_disable_check(&self) -> bool {
        self.header
            .get("disableCheck")
            .is_some_and(Value::is_string)
    }

    /// Returns a copy with `plugins` as its chain. The new entries are not checked.
    pub fn with_plugins(&self, plugins: Vec<Value>) -> Self {
        Self {
            header: self.header.clone(),
            plugins,
        }
    }

    /// Returns the config as JSON in list form.
    pub fn to_value(&self) -> Value {
        let mut fields = self.header.clone();
        fields.insert("plugins".into(), self.plugins.clone().into());
        Value::Object(fields)
    }

    /// Returns the config as the text of a `.conflist`: indented JSON with a final newline.
    pub fn render(&self) -> String {
        format!("{:#}\n", self.to_value())
    }
}

/// Looks up a key inside an entry. As in Go, case does not matter and the last match wins.
pub fn field<'a>(plugin: &'a Value, key: &str) -> Option<&'a Value> {
    plugin
        .as_object()?
        .iter()
        .rev()
        .find(|(name, _)| name.eq_ignore_ascii_case(key))
        .map(|(_, value)| value)
}

/// Returns the `type` of an entry, or an empty string if it has none.
pub fn plugin_type(plugin: &Value) -> &str {
    field(plugin, "type")
        .and_then(Value::as_str)
        .unwrap_or_default()
}

/// Checks that an entry names a plugin, and that the fields which libcni reads have the right JSON
/// types. The error completes the sentence "it ...".
pub fn check_plugin_entry(plugin: &Value) -> Result<(), String> {
    let non_null = |key| field(plugin, key).filter(|value| !value.is_null());
    check_value(
        Some(non_null("type").unwrap_or(&Value::Null)),
        is_plugin_name,
        "a \"type\" that is a plugin's name, with no slash",
    )?;
    let are_all_booleans = |value: &Value| {
        value
            .as_object()
            .is_some_and(|map| map.values().all(Value::is_boolean))
    };
    check_value(
        non_null("capabilities"),
        are_all_booleans,
        "each of \"capabilities\" to be true or false",
    )?;
    for key in ["ipam", "dns"] {
        check_value(
            non_null(key),
            Value::is_object,
            &format!("{key:?} to be an object"),
        )?;
    }
    for key in ["name", "cniVersion"] {
        check_value(
            non_null(key),
            Value::is_string,
            &format!("{key:?} to be a string"),
        )?;
    }
    let is_strings = |value: &Value| {
        value.is_null()
            || value
                .as_array()
                .is_some_and(|list| list.iter().all(Value::is_string))
    };
    for key in ["nameservers", "search", "options"] {
        check_value(
            non_null("dns").and_then(|dns| field(dns, key)),
            is_strings,
            &format!("\"dns.{key}\" to be a list of strings"),
        )?;
    }
    let ipam_type = non_null("ipam").and_then(|ipam| field(ipam, "type"));
    check_value(
        ipam_type,
        |name| name == "" || is_plugin_name(name),
        "\"ipam.type\" to be a plugin's name, with no slash",
    )
}

/// Fails with "needs WANTED" if `value` is present and `is_right` rejects it. A missing value
/// passes.
fn check_value(
    value: Option<&Value>,
    is_right: impl Fn(&Value) -> bool,
    wanted: &str,
) -> Result<(), String> {
    if value.is_none_or(is_right) {
        Ok(())
    } else {
        Err(format!("needs {wanted}"))
    }
}

fn is_network_name(name: &str) -> bool {
    name.starts_with(|first: char| first.is_ascii_alphanumeric())
        && name
            .chars()
            .all(|character| character.is_ascii_alphanumeric() || "_.-".contains(character))
}

fn is_plugin_name(value: &Value) -> bool {
    value.as_str().is_some_and(is_file_name)
}

fn is_list(value: &Value) -> bool {
    value.get("plugins").is_some()
}

/// Returns true if `value` is a single plugin's config: it has a `type` and no `plugins`.
fn is_single_plugin(value: &Value) -> bool {
    !is_list(value) && field(value, "type").is_some()
}

/// Makes a list of one from a single plugin's config. The name and the CNI versions move from the
/// entry to the top level.
fn wrap_in_list(mut plugin: Value) -> Value {
    let Some(fields) = plugin.as_object_mut() else {
        return plugin;
    };
    let mut list = Map::new();
    for key in ["name", "cniVersion", "cniVersions"] {
        let spelled = fields
            .keys()
            .rfind(|name| name.eq_ignore_ascii_case(key))
            .cloned();
        list.extend(
            spelled
                .and_then(|spelled| fields.shift_remove(&spelled))
                .map(|value| (key.to_owned(), value)),
        );
    }
    list.insert("plugins".into(), json!([plugin]));
    Value::Object(list)
}

#[cfg(test)]
mod tests;
