//! Says how a node remembers a setting, and turns values into the texts that it remembers.
//!
//! A remembered text means the same wherever it is read: paths are absolute, and URLs have no
//! credentials. The setting's own parser reads it back.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use globset::Glob;

use super::location::Location;
use super::source::SourceChoice;
use super::table::{Setting, SettingShape};
use super::values::NodePath;
use crate::cni::{Variables, Version};
use crate::sys::checksum::Checksum;
use crate::sys::{Error, Globs, Root, base_name};

/// How a run's value meets the one that the node remembers.
#[derive(Clone, Copy, PartialEq)]
pub enum Memory {
    /// A new value replaces the old one.
    Replaced,
    /// A flag adds to the old list. A variable or a key replaces it.
    Grows,
    /// A new value replaces the old one, and `reuse-settings=false` does not reset it. This suits
    /// the directories, the releases and the conflist, whose defaults could break a working node.
    Stays,
}

/// How the settings of a run relate to those that the node remembered. Without a record it is
/// empty, and every input file is read.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Provenance {
    /// The settings that the run names or unsets.
    pub touched: BTreeSet<&'static str>,
    /// The texts that only the record supplies, by setting.
    pub remembered: BTreeMap<&'static str, BTreeSet<String>>,
    /// True if a remembered mirror was given with credentials, which are never recorded.
    pub has_lost_credentials: bool,
}

impl Provenance {
    /// Returns true if the run names or unsets any of these settings.
    pub fn touches(&self, names: &[&str]) -> bool {
        names.iter().any(|name| self.touched.contains(name))
    }

    /// Returns true if only the record names this item of a setting. A file that it names is then
    /// not read again.
    pub fn is_remembered(&self, name: &str, text: &str) -> bool {
        self.remembered
            .get(name)
            .is_some_and(|texts| texts.contains(text))
    }

    /// Returns a copy with only those remembered items that name the plugin `name`, or match it as
    /// a glob.
    pub fn about_plugin(&self, name: &str) -> Self {
        let names_it = |text: &String| {
            let pattern = text.split('=').next().unwrap_or_default();
            pattern == name
                || Glob::new(pattern).is_ok_and(|glob| glob.compile_matcher().is_match(name))
        };
        let mut narrowed = self.clone();
        narrowed.remembered.retain(|_, texts| {
            texts.retain(names_it);
            !texts.is_empty()
        });
        narrowed
    }

    /// Adds a line to `error` for each of these settings that comes from the record, because the
    /// operator cannot see such a setting in the command that failed.
    pub fn explain(&self, mut error: Error, names: &[&str]) -> Error {
        for setting in names.iter().filter_map(|name| Setting::named(name)) {
            let name = setting.name;
            let Some(texts) = self.remembered.get(name) else {
                continue;
            };
            let value = Vec::from_iter(texts.iter().map(String::as_str)).join(",");
            let way_out = match (setting.memory, setting.shape) {
                (Some(Memory::Stays), _) => format!("name another with --{name}"),
                (_, SettingShape::Switch) => format!("clear it with --{name}=false"),
                _ => format!("clear it with --{name}="),
            };
            error = error.detail(format!(
                "--{name}={value} is remembered from an earlier run; {way_out}"
            ));
            if name == "mirror" && self.has_lost_credentials {
                error = error.detail(
                    "its credentials were not recorded; give --mirror again, or use --auth-file",
                );
            }
        }
        error
    }
}

impl Setting {
    /// Returns what identifies an item of this list. An item replaces an earlier one with the same
    /// key.
    pub fn key_of(&self, text: &str) -> String {
        match self.name {
            "plugin" | "var" => text.split('=').next().unwrap_or_default().into(),
            "network" => base_name(Path::new(text)),
            _ => text.into(),
        }
    }
}

/// Turns a setting's value into the texts that a node remembers.
pub trait ToTexts {
    /// Returns one text for each item. A value that means "not set" has none.
    fn to_texts(&self, root: &Root) -> Vec<String>;
}

impl<T: ToTexts> ToTexts for Vec<T> {
    fn to_texts(&self, root: &Root) -> Vec<String> {
        self.iter().flat_map(|item| item.to_texts(root)).collect()
    }
}

/// Implements `ToTexts` for each type, from an expression that gives its texts.
macro_rules! to_texts {
    ($($type:ty: |$value:ident, $root:pat_param| $texts:expr;)*) => {$(
        impl ToTexts for $type {
            fn to_texts(&self, $root: &Root) -> Vec<String> {
                let $value = self;
                Vec::from_iter($texts)
            }
        }
    )*};
}

to_texts! {
    bool: |is_on, _| is_on.then(|| "true".to_owned());
    u32: |mode, _| [format!("{mode:04o}")];
    String: |text, _| [text.clone()];
    Version: |version, _| [version.to_string()];
    Location: |location, _| [location.to_string()];
    Globs: |globs, _| globs.patterns().to_vec();
    PathBuf: |path, _| [path.display().to_string()];
    NodePath: |path, root| [path.within(root).display().to_string()];
    Checksum: |pin, _| [format!("{}  {}", pin.digest, pin.name.as_deref().unwrap_or_default()).trim_end().to_owned()];
    Variables: |values, _| values.iter().map(|(name, value)| format!("{name}={value}"));
    BTreeMap<String, PathBuf>: |files, _| files.iter().map(|(name, path)| format!("{name}={}", path.display()));
    // The record holds the rest of a source, with the digests of its plugins.
    BTreeMap<String, SourceChoice>: |sources, _| sources.keys().cloned();
}
