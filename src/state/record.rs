//! The record: what is installed now, and what was before. docs/state.md describes the format.
//!
//! Every object keeps the fields that it does not know, so that an older release can take over.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::entry::Entry;
use crate::model::digest::Digest;
use crate::model::globs::Globs;
use crate::model::names::is_file_name;
use crate::sys::root::Root;

pub const FORMAT: u64 = 1;
pub const PLUGIN_MODE: u32 = 0o755;

/// The `origin` of a plugin that came from `--plugin`. Other origins are keys of `archives`.
pub const LOCAL_ORIGIN: &str = "file";

pub type Unknown = Map<String, Value>;

#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub struct Record {
    pub format: u64,
    pub current: Generation,
    pub previous: Option<Generation>,
    #[serde(flatten)]
    pub unknown: Unknown,
}

/// One declared state of the node. Its paths carry no `--root`.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
pub struct Generation {
    pub number: u64,
    pub bin_dir: PathBuf,
    pub conf_dir: PathBuf,
    /// The owner of its files.
    pub uid: u32,
    pub plugins: BTreeMap<String, Plugin>,
    pub config: Option<Config>,
    /// By project: `plugins` or `flannel`.
    pub archives: BTreeMap<String, Archive>,
    pub rules: Rules,
    /// Files that we wrote and no longer declare. They stay, unguarded.
    pub leftovers: BTreeMap<PathBuf, Owned>,
    #[serde(flatten)]
    pub unknown: Unknown,
}

#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub struct Plugin {
    pub sha256: Digest,
    pub mode: u32,
    pub origin: String,
    /// The file that `--plugin` named.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub source: Option<PathBuf>,
    /// In a previous generation: another installer's copy stood in for ours.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub was_kept: bool,
    #[serde(flatten)]
    pub unknown: Unknown,
}

#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub struct Config {
    pub name: String,
    pub sha256: Digest,
    pub mode: u32,
    /// Where the text came from, for people.
    pub source: String,
    /// The conflist itself, without chained entries.
    pub text: String,
    /// Set until the first publication, which waits for this file.
    pub after: Option<PathBuf>,
    #[serde(flatten)]
    pub unknown: Unknown,
}

#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub struct Archive {
    pub version: Option<String>,
    pub arch: String,
    /// Without credentials or query string.
    pub source: String,
    pub source_fingerprint: Digest,
    pub sha256: Digest,
    pub trust: String,
    pub members: BTreeMap<String, Digest>,
    #[serde(flatten)]
    pub unknown: Unknown,
}

#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(default)]
pub struct Rules {
    pub only: Globs,
    pub skip: Globs,
    pub if_missing: Globs,
    pub exclusive: bool,
    pub keep_config: Globs,
    pub keep_chained: Globs,
    #[serde(flatten)]
    pub unknown: Unknown,
}

#[derive(Clone, Copy, Debug, Deserialize, Eq, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Role {
    Plugin,
    Config,
}

/// A file that we put on the node.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub struct Owned {
    pub role: Role,
    pub sha256: Digest,
    #[serde(flatten)]
    pub unknown: Unknown,
}

impl Rules {
    /// Whether `--only` and `--skip` let an archive's plugin through.
    pub fn selects(&self, name: &str) -> bool {
        (self.only.patterns().is_empty() || self.only.matches(name)) && !self.skip.matches(name)
    }
}

impl Owned {
    /// Whether what was found still holds our bytes.
    pub fn is(&self, found: Option<&Entry>) -> bool {
        found.and_then(Entry::digest) == Some(self.sha256)
    }
}

impl Config {
    /// Whether the first publication is put off, but the file that it waits for has come.
    pub fn is_due(&self, root: &Root) -> bool {
        self.after
            .as_ref()
            .is_some_and(|file| root.follow(file).metadata().is_ok_and(|file| file.is_file() && file.len() > 0))
    }
}

impl Record {
    /// The record once `next` is current. A generation that declares the same files replaces the
    /// current one in place, so it does not use up the previous one.
    pub fn advance(record: Option<&Self>, mut next: Generation) -> Self {
        let Some(record) = record else {
            next.number = 1;
            return Self { format: FORMAT, current: next, previous: None, unknown: Unknown::new() };
        };
        let mut previous = record.previous.clone();
        if next.declared() == record.current.declared() {
            next.number = record.current.number;
            next.inherit_unknown(&record.current);
        } else {
            // A generation that returns by rollback keeps its number.
            if next.number == 0 {
                next.number =
                    record.generations().map(|generation| generation.number).max().unwrap_or(0).saturating_add(1);
            }
            previous = Some(record.current.clone());
        }
        Self { format: FORMAT, current: next, previous, unknown: record.unknown.clone() }
    }

    pub fn generations(&self) -> impl Iterator<Item = &Generation> {
        std::iter::once(&self.current).chain(&self.previous)
    }

    /// The current generation, unless it is the empty one that `uninstall` leaves.
    pub fn installed(&self) -> Option<&Generation> {
        Some(&self.current).filter(|generation| !generation.is_empty())
    }

    /// What the store must hold.
    pub fn blobs(&self) -> BTreeSet<Digest> {
        self.generations().flat_map(|generation| generation.plugins.values()).map(|plugin| plugin.sha256).collect()
    }

    /// Catches damage that is still valid JSON.
    pub fn is_sound(&self) -> bool {
        self.generations().all(|generation| {
            let config_is_sound =
                |config: &Config| is_file_name(&config.name) && Digest::of(config.text.as_bytes()) == config.sha256;
            generation.bin_dir.is_absolute()
                && generation.conf_dir.is_absolute()
                && generation.plugins.keys().all(|name| is_file_name(name))
                && generation.config.as_ref().is_none_or(config_is_sound)
        })
    }
}

impl Generation {
    pub fn is_empty(&self) -> bool {
        self.plugins.is_empty() && self.config.is_none()
    }

    pub fn directories(&self) -> (&Path, &Path) {
        (&self.bin_dir, &self.conf_dir)
    }

    pub fn config_path(&self) -> Option<PathBuf> {
        self.config.as_ref().map(|config| self.conf_dir.join(&config.name))
    }

    /// The config, unless its first publication is still put off.
    pub fn published(&self) -> Option<&Config> {
        self.config.as_ref().filter(|config| config.after.is_none())
    }

    /// The release of containernetworking/plugins, if it is known.
    pub fn plugins_version(&self) -> Option<&str> {
        self.archives.get("plugins")?.version.as_deref()
    }

    /// The paths, digests and modes that make this generation what it is.
    pub fn declared(&self) -> BTreeMap<PathBuf, (Digest, u32)> {
        let plugins = self.plugins.iter().map(|(name, plugin)| (self.bin_dir.join(name), (plugin.sha256, plugin.mode)));
        let config = self.config.iter().map(|config| (self.conf_dir.join(&config.name), (config.sha256, config.mode)));
        plugins.chain(config).collect()
    }

    /// Every file that this generation writes, or that is left over from an earlier one.
    pub fn written(&self) -> BTreeMap<PathBuf, Owned> {
        let owned = |role, sha256| Owned { role, sha256, unknown: Unknown::new() };
        let mut files = self.leftovers.clone();
        files.extend(
            self.plugins.iter().map(|(name, plugin)| (self.bin_dir.join(name), owned(Role::Plugin, plugin.sha256))),
        );
        files.extend(
            self.published().map(|config| (self.conf_dir.join(&config.name), owned(Role::Config, config.sha256))),
        );
        files
    }

    /// Takes the plugins of another generation, with their archives and rules.
    pub fn take_plugins_of(&mut self, other: &Self) {
        let Rules { only, skip, if_missing, .. } = other.rules.clone();
        (self.rules.only, self.rules.skip, self.rules.if_missing) = (only, skip, if_missing);
        (self.plugins, self.archives) = (other.plugins.clone(), other.archives.clone());
    }

    fn inherit_unknown(&mut self, from: &Self) {
        self.unknown.clone_from(&from.unknown);
        self.rules.unknown.clone_from(&from.rules.unknown);
        for (plugin, old) in self.plugins.values_mut().zip(from.plugins.values()) {
            plugin.unknown.clone_from(&old.unknown);
        }
        if let Some((config, old)) = self.config.as_mut().zip(from.config.as_ref()) {
            config.unknown.clone_from(&old.unknown);
        }
    }
}
