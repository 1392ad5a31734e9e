//! The node's declaration: each setting that it remembers, and who set it.
//!
//! The settings are plain texts here. `install/resolve/merge.rs` gives them their meaning.

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::cni::Variables;

/// The remembered settings that say how archives are fetched, and not what is installed.
pub const DOWNLOAD_SETTINGS: [&str; 4] = ["mirror", "require-pin", "ca-file", "auth-file"];

/// The items of each setting that is set, by the setting's name. A single value is one item.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
pub struct DeclaredSettings(pub BTreeMap<String, Vec<SettingItem>>);

/// One value of a setting, or one item of a list.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub struct SettingItem {
    pub text: String,
    pub set_by: Setter,
    /// True if this is a URL that was given with credentials, which `text` lacks.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub had_credentials: bool,
}

/// Who set an item. A settings file may unset only its own items.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Setter {
    Flag,
    Variable,
    /// The settings file at this path of the node.
    File(PathBuf),
    /// A settings file that is not on the node, such as a pod's. The node may have another file at
    /// the same path.
    OutsideFile(PathBuf),
    /// A first install, which chose the value to suit what was on the node.
    Node,
    /// An earlier release, which did not note who set it.
    Unknown,
    /// A kind that a later release recorded. It is carried along unchanged.
    #[serde(untagged)]
    FromLaterRelease(serde_json::Value),
}

/// What a config's text was made from, so that it can be filled in again without its file.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub struct Filling {
    /// The text with its `${NAME}` placeholders. It is `None` if an earlier release filled it in.
    pub template: Option<String>,
    /// The values that the template uses.
    pub values: Variables,
}

impl DeclaredSettings {
    /// Returns the items of a setting, which has none if it is not set.
    pub fn items(&self, name: &str) -> &[SettingItem] {
        self.0.get(name).map_or(&[], Vec::as_slice)
    }

    pub fn texts(&self, name: &str) -> Vec<String> {
        self.items(name)
            .iter()
            .map(|item| item.text.clone())
            .collect()
    }

    /// Sets the items of a setting. With no items, it unsets the setting.
    pub fn set(&mut self, name: &str, items: Vec<SettingItem>) {
        if items.is_empty() {
            self.0.remove(name);
        } else {
            self.0.insert(name.into(), items);
        }
    }

    /// Returns the names of the settings whose values differ in `other`, whoever set them. The
    /// directories are left out, because the paths of a generation's files tell if they have moved.
    pub fn differences<'a>(&'a self, other: &'a Self) -> Vec<&'a str> {
        let only_in_other = other.0.keys().filter(|name| !self.0.contains_key(*name));
        let names = self.0.keys().chain(only_in_other).map(String::as_str);
        names
            .filter(|name| {
                !matches!(*name, "bin-dir" | "conf-dir") && self.texts(name) != other.texts(name)
            })
            .collect()
    }
}
