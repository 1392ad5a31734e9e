//! A generation: one declared state of the node, as a list of files and where they came from.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::entry::Entry;
use super::notes::Verdict;
use super::pending_templates::PendingTemplates;
use crate::cni::{NetworkConfig, Origin, Variables};
use crate::sys::{Digest, Globs, TEMP_PREFIX, base_name, is_config_name, parent};

pub const PLUGIN_MODE: u32 = 0o755;

/// The fields that a later release has added. They are carried along, so that it can take over
/// again.
pub type UnknownFields = Map<String, Value>;

/// Its paths carry no `--root`.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Generation {
    pub number: u64,
    pub bin_dir: PathBuf,
    pub conf_dir: PathBuf,
    /// The owner of its files.
    pub uid: u32,
    /// What belongs at each path.
    pub files: BTreeMap<PathBuf, DeclaredFile>,
    /// The archives that its plugins came from.
    pub sources: BTreeMap<Origin, RecordedArchive>,
    pub rules: Rules,
    /// Set until the first publication of its configs, which waits for this file.
    pub waits_for: Option<PathBuf>,
    /// Configs that cannot be filled in until their vars file is there.
    pub unfilled: Option<PendingTemplates>,
    /// Files that we wrote and no longer declare. They stay, unguarded.
    pub leftovers: BTreeMap<PathBuf, WrittenFile>,
    /// In a previous generation: the plugins for which another installer's copy stood in.
    pub yielded: BTreeSet<PathBuf>,
    /// The configs that made way for our first publication, or our first conflist. A rollback of it
    /// brings them back.
    pub displaced: BTreeSet<PathBuf>,
    /// The configs that were saved already at that time.
    pub retired_earlier: BTreeSet<PathBuf>,
    /// The plugins of others that `remove` took out when this generation came. A rollback of it
    /// brings them back.
    pub removed: BTreeMap<PathBuf, Entry>,
    /// The paths whose saved original `remove` keeps away, whichever generation took it out, and
    /// even if the setting has been dropped since.
    pub kept_away: BTreeSet<PathBuf>,
    /// It is what `uninstall --restore` left, so a rollback to it restores again.
    pub is_restored: bool,
    /// What the trial made of its configs, unless there was none.
    pub trial: Option<Verdict>,
    pub unknown: UnknownFields,
}

#[derive(Clone, Debug, PartialEq)]
pub struct DeclaredFile {
    pub sha256: Digest,
    pub mode: u32,
    pub content: Content,
    pub unknown: UnknownFields,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Content {
    /// Its bytes are in the store.
    Plugin(DeclaredPlugin),
    Config(DeclaredConfig),
}

#[derive(Clone, Debug, PartialEq)]
pub struct DeclaredPlugin {
    pub origin: Origin,
    /// The file that `--plugin` named.
    pub local_file: Option<PathBuf>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct DeclaredConfig {
    /// Where the text came from, for people.
    pub origin: String,
    /// Without chained entries.
    pub text: Arc<str>,
    /// What the text means.
    pub network: Arc<NetworkConfig>,
    /// The one that pods get by default, as opposed to a further network.
    pub is_conflist: bool,
    /// If it needed the vars file: the `fingerprint` of what it was filled in from.
    pub template: Option<Digest>,
}

#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub struct RecordedArchive {
    pub version: Option<String>,
    pub arch: String,
    /// Without credentials or query string.
    #[serde(rename = "source")]
    pub location: String,
    #[serde(rename = "source_fingerprint")]
    pub fingerprint: Digest,
    pub sha256: Digest,
    pub trust: Trust,
    pub members: BTreeMap<String, Digest>,
    /// Of a `[source.NAME]`: the members that are wanted, if not all.
    #[serde(default, skip_serializing_if = "Globs::is_empty")]
    pub only: Globs,
    #[serde(flatten)]
    pub unknown: UnknownFields,
}

#[derive(Clone, Debug, Deserialize, PartialEq, Serialize, strum::Display)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum Trust {
    /// A digest in the settings.
    Pin,
    /// The digests built into this binary.
    Catalog,
    /// A `.sha256` beside a local archive.
    LocalChecksum,
    /// A `.sha256` from the server. It proves that the transfer was whole, not who made the archive.
    NetworkChecksum,
    /// What a later release recorded. It is carried along as it is.
    #[serde(untagged)]
    #[strum(to_string = "{0}")]
    Unknown(String),
}

#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(default)]
pub struct Rules {
    pub only: Globs,
    pub skip: Globs,
    pub if_missing: Globs,
    #[serde(skip_serializing_if = "Globs::is_empty")]
    pub remove: Globs,
    pub exclusive: bool,
    pub keep_config: Globs,
    pub keep_chained: Globs,
    /// What the configs were filled in from. Only `--reuse-settings` needs these.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub var: Option<Variables>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub vars_file: Option<PathBuf>,
    /// Some config was filled in by an earlier run, whose `var` and `vars_file` no longer apply.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub inherits_values: bool,
    #[serde(flatten)]
    pub unknown: UnknownFields,
}

#[derive(Clone, Copy, Debug, Deserialize, Eq, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Role {
    Plugin,
    Config,
}

/// A file that we put on the node.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub struct WrittenFile {
    pub role: Role,
    pub sha256: Digest,
    #[serde(flatten)]
    pub unknown: UnknownFields,
}

impl DeclaredFile {
    pub fn of_plugin(sha256: Digest, origin: Origin, local_file: Option<PathBuf>) -> Self {
        let content = Content::Plugin(DeclaredPlugin { origin, local_file });
        Self {
            sha256,
            mode: PLUGIN_MODE,
            content,
            unknown: UnknownFields::new(),
        }
    }

    pub fn of_config(config: DeclaredConfig, mode: u32) -> Self {
        let sha256 = Digest::of(config.text.as_bytes());
        Self {
            sha256,
            mode,
            content: Content::Config(config),
            unknown: UnknownFields::new(),
        }
    }

    pub fn is_further_network(&self) -> bool {
        self.config().is_some_and(|it| !it.is_conflist)
    }

    pub fn role(&self) -> Role {
        match self.content {
            Content::Plugin(_) => Role::Plugin,
            Content::Config(_) => Role::Config,
        }
    }

    pub fn plugin(&self) -> Option<&DeclaredPlugin> {
        match &self.content {
            Content::Plugin(plugin) => Some(plugin),
            Content::Config(_) => None,
        }
    }

    pub fn config(&self) -> Option<&DeclaredConfig> {
        match &self.content {
            Content::Config(config) => Some(config),
            Content::Plugin(_) => None,
        }
    }
}

impl Rules {
    pub fn has_values(&self) -> bool {
        self.var.is_some() || self.vars_file.is_some()
    }

    /// Whether `--only`, `--skip` and `--remove` let an archive's plugin through.
    pub fn selects(&self, name: &str) -> bool {
        (self.only.is_empty() || self.only.matches(name)) && !self.leaves_out(name)
    }

    /// Whether this plugin is never ours to install, whichever source has it.
    pub fn leaves_out(&self, name: &str) -> bool {
        self.skip.matches(name) || self.remove.matches(name)
    }
}

impl WrittenFile {
    /// Whether what was found still holds our bytes.
    pub fn is(&self, found: Option<&Entry>) -> bool {
        found.and_then(Entry::digest) == Some(self.sha256)
    }
}

impl Generation {
    pub fn is_empty(&self) -> bool {
        self.files.is_empty() && self.rules.remove.is_empty()
    }

    pub fn directories(&self) -> (&Path, &Path) {
        (&self.bin_dir, &self.conf_dir)
    }

    pub fn plugins(&self) -> impl Iterator<Item = (&PathBuf, &DeclaredFile)> {
        self.files
            .iter()
            .filter(|(_, file)| file.role() == Role::Plugin)
    }

    pub fn plugin_named(&self, name: &str) -> Option<&DeclaredFile> {
        self.files
            .get(&self.bin_dir.join(name))
            .filter(|file| file.role() == Role::Plugin)
    }

    /// In load order, whether they are published yet or not.
    pub fn configs(&self) -> impl Iterator<Item = (&PathBuf, &DeclaredConfig)> {
        self.files
            .iter()
            .filter_map(|(path, file)| Some((path, file.config()?)))
    }

    pub fn has_configs(&self) -> bool {
        self.configs().next().is_some()
    }

    pub fn conflist(&self) -> Option<(&PathBuf, &DeclaredConfig)> {
        self.configs().find(|(_, config)| config.is_conflist)
    }

    /// The config that another generation's takes over from. The conflist may change its name.
    pub fn predecessor_of(
        &self,
        path: &Path,
        config: &DeclaredConfig,
    ) -> Option<(&Path, &DeclaredConfig)> {
        let (path, old) = match config.is_conflist {
            true => self.conflist()?,
            false => self.configs().find(|(old, _)| *old == path)?,
        };
        Some((path, old))
    }

    /// Whether the text of some config may have come from a variable.
    pub fn may_hold_values(&self) -> bool {
        let rules = &self.rules;
        rules.has_values() || rules.inherits_values || self.unfilled.is_some()
    }

    /// Whether it has configs, and they no longer wait.
    pub fn publishes(&self) -> bool {
        self.has_configs() && self.waits_for.is_none()
    }

    pub fn published_conflist(&self) -> Option<(&PathBuf, &DeclaredConfig)> {
        if self.publishes() {
            self.conflist()
        } else {
            None
        }
    }

    pub fn conflist_digest(&self) -> Option<Digest> {
        let (path, _) = self.published_conflist()?;
        Some(self.files[path].sha256)
    }

    /// The release of containernetworking/plugins, if it is known.
    pub fn plugins_version(&self) -> Option<&str> {
        self.sources.get(&Origin::PLUGINS)?.version.as_deref()
    }

    /// Whether another installer's working copy of this plugin is as good as ours.
    pub fn shares(&self, path: &Path) -> bool {
        self.files
            .get(path)
            .is_some_and(|file| file.role() == Role::Plugin)
            && self.rules.if_missing.matches(&base_name(path))
    }

    /// Whether `remove` wants no plugin at this path. A declared file wins, since an earlier
    /// release carries the rule along without knowing it.
    pub fn removes(&self, path: &Path) -> bool {
        let name = base_name(path);
        let may_be_plugin = !name.starts_with(TEMP_PREFIX) && !is_config_name(&name);
        self.rules.remove.matches(&name)
            && may_be_plugin
            && parent(path) == self.bin_dir
            && !self.files.contains_key(path)
    }

    /// The files that belong on the node now: all but the configs that still wait.
    pub fn due_files(&self) -> impl Iterator<Item = (&PathBuf, &DeclaredFile)> {
        self.files
            .iter()
            .filter(|(_, file)| file.role() == Role::Plugin || self.waits_for.is_none())
    }

    /// Whether both have the same paths, digests, modes and `remove`, which make a generation what
    /// it is.
    pub fn declares_the_same(&self, other: &Self) -> bool {
        let essence =
            |(path, file): (&PathBuf, &DeclaredFile)| (path.clone(), file.sha256, file.mode);
        self.files
            .iter()
            .map(essence)
            .eq(other.files.iter().map(essence))
            && self.rules.remove == other.rules.remove
    }

    /// Adds a file under `name`, in the directory of its kind.
    pub fn add(&mut self, name: &str, file: DeclaredFile) {
        let dir = if file.role() == Role::Plugin {
            &self.bin_dir
        } else {
            &self.conf_dir
        };
        self.files.insert(dir.join(name), file);
    }

    /// The same generation in other directories.
    pub fn moved_to(&self, bin_dir: PathBuf, conf_dir: PathBuf) -> Self {
        let mut moved = Self {
            bin_dir,
            conf_dir,
            files: BTreeMap::new(),
            ..self.clone()
        };
        for (path, file) in &self.files {
            moved.add(&base_name(path), file.clone());
        }
        moved
    }

    /// Takes the plugins of another generation, with their sources and rules.
    pub fn take_plugins_of(&mut self, other: &Self) {
        self.rules.only = other.rules.only.clone();
        self.rules.skip = other.rules.skip.clone();
        self.rules.if_missing = other.rules.if_missing.clone();
        self.rules.remove = other.rules.remove.clone();
        self.sources = other.sources.clone();

        self.files.retain(|_, file| file.role() != Role::Plugin);
        for (path, file) in other.plugins() {
            self.add(&base_name(path), file.clone());
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn it_is_stored_as_it_is_shown_even_if_unknown() {
        for (text, trust) in [
            ("network-checksum", Trust::NetworkChecksum),
            ("signature", Trust::Unknown("signature".into())),
        ] {
            assert_eq!(Trust::deserialize(json!(text)).unwrap(), trust);
            assert_eq!(json!(trust), text);
            assert_eq!(trust.to_string(), text);
        }
    }
}
