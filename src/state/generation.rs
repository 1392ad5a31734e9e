//! A generation, which is one declared state of the node: its files, where they came from, and the
//! rules that apply to them.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::declaration::{DeclaredSettings, Filling};
use super::entry::Entry;
use super::kept_beside::name_before_keeping;
use super::notes::Verdict;
use super::pending_templates::PendingTemplates;
use crate::cni::{Masks, NetworkConfig, Origin, Variables};
use crate::sys::{Digest, Globs, TEMP_PREFIX, base_name, is_config_name, parent};

pub const PLUGIN_MODE: u32 = 0o755;

/// The JSON fields that a later release has added. We carry them along unchanged, so that the later
/// release can take over again.
pub type UnknownFields = Map<String, Value>;

/// One declared state of the node. Its paths are the node's own, without `--root`.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Generation {
    /// Counts up from 1. It is 0 until `Record::advance` numbers the generation.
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
    /// The settings that led to it. It is `None` if an earlier release wrote the generation, so
    /// read it through `settings`.
    pub declaration: Option<DeclaredSettings>,
    /// The file that must exist before the configs are first published, which means written to the
    /// conf dir. It is `None` if they do not wait.
    pub waits_for: Option<PathBuf>,
    /// Configs that cannot be filled in until their vars file is there.
    pub pending_templates: Option<PendingTemplates>,
    /// Files that we wrote and no longer declare. They stay on the node, and are not repaired.
    pub leftovers: BTreeMap<PathBuf, WrittenFile>,
    /// What each file of ours last displaced, which `uninstall` and `--prune` give back. `None` is
    /// an empty path. A file that is not listed displaced the first original of its path.
    pub displaced: BTreeMap<PathBuf, Option<Entry>>,
    /// The trial's verdict on the configs, or `None` if there was no trial.
    pub trial: Option<Verdict>,
    pub unknown: UnknownFields,
}

/// A plugin or config that belongs at some path of a generation.
#[derive(Clone, Debug, PartialEq)]
pub struct DeclaredFile {
    pub sha256: Digest,
    pub mode: u32,
    pub content: Content,
    pub unknown: UnknownFields,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Content {
    /// A plugin, whose bytes are in the store.
    Plugin(DeclaredPlugin),
    Config(DeclaredConfig),
}

/// Where a declared plugin came from.
#[derive(Clone, Debug, PartialEq)]
pub struct DeclaredPlugin {
    pub origin: Origin,
    /// The file that `--plugin` named, or `None` for a plugin from an archive.
    pub local_file: Option<PathBuf>,
}

/// A network config that we publish.
#[derive(Clone, Debug, PartialEq)]
pub struct DeclaredConfig {
    /// Where the text came from, in words for messages.
    pub origin: String,
    /// The config's text, without any entries that a service mesh has chained to it.
    pub text: Arc<str>,
    /// The parsed form of `text`.
    pub network: Arc<NetworkConfig>,
    /// True for the config that pods get by default, and false for a further network.
    pub is_conflist: bool,
    /// If the config needed the vars file, the `TemplateValues::fingerprint` of its template.
    pub template: Option<Digest>,
    /// What the text was filled in from, if it had placeholders.
    pub filling: Option<Filling>,
}

/// An archive that plugins came from.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub struct RecordedArchive {
    pub version: Option<String>,
    pub arch: String,
    /// Where the archive came from, without credentials or query string.
    #[serde(rename = "source")]
    pub location: String,
    /// Tells two locations apart, query string included, without revealing the query string.
    #[serde(rename = "source_fingerprint")]
    pub fingerprint: Digest,
    pub sha256: Digest,
    pub trust: Trust,
    /// The digest of each plugin in the archive, by name.
    pub members: BTreeMap<String, Digest>,
    /// The members that a `[source.NAME]` asks for. If it is empty, all are wanted.
    #[serde(default, skip_serializing_if = "Globs::is_empty")]
    pub only: Globs,
    #[serde(flatten)]
    pub unknown: UnknownFields,
}

/// What vouched for an archive's digest.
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
    /// A `.sha256` from the server. It proves that the transfer was complete, but not who made the
    /// archive.
    NetworkChecksum,
    /// A kind that a later release recorded. It is carried along unchanged.
    #[serde(untagged)]
    #[strum(to_string = "{0}")]
    Unknown(String),
}

impl Trust {
    /// Says what the archive was checked against, for the operator.
    pub fn in_words(&self) -> &str {
        match self {
            Self::Pin => "your digest",
            Self::Catalog => "the built-in digest",
            Self::LocalChecksum => "the .sha256 beside it",
            Self::NetworkChecksum => "the server's .sha256",
            Self::Unknown(kind) => kind,
        }
    }
}

/// The settings that the planner and the watcher apply. Most fields hold the setting of the same
/// name.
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
    /// The variables that the configs were filled in from.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub var: Option<Variables>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub vars_file: Option<PathBuf>,
    /// True if some config was filled in by an earlier run, whose `var` and `vars_file` no longer
    /// apply.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub inherits_values: bool,
    #[serde(flatten)]
    pub unknown: UnknownFields,
}

/// Whether a file is a plugin in the bin dir or a config in the conf dir.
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
    /// Declares a plugin with this digest and the usual `PLUGIN_MODE`.
    pub fn of_plugin(sha256: Digest, origin: Origin, local_file: Option<PathBuf>) -> Self {
        let content = Content::Plugin(DeclaredPlugin { origin, local_file });
        Self {
            sha256,
            mode: PLUGIN_MODE,
            content,
            unknown: UnknownFields::new(),
        }
    }

    /// Declares a config with this mode and the digest of its text.
    pub fn of_config(config: DeclaredConfig, mode: u32) -> Self {
        let sha256 = Digest::of(config.text.as_bytes());
        Self {
            sha256,
            mode,
            content: Content::Config(config),
            unknown: UnknownFields::new(),
        }
    }

    /// Returns true if this is a config other than the one that pods get by default.
    pub fn is_further_network(&self) -> bool {
        self.config().is_some_and(|config| !config.is_conflist)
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
    /// Returns true if `var` or `vars_file` is set.
    pub fn has_variables(&self) -> bool {
        self.var.is_some() || self.vars_file.is_some()
    }

    /// Returns true if `--only`, `--skip` and `--remove` allow an archive's plugin of this name.
    pub fn selects(&self, name: &str) -> bool {
        (self.only.is_empty() || self.only.matches(name)) && !self.leaves_out(name)
    }

    /// Returns true if `--skip` or `--remove` matches this plugin, so that we install it from no
    /// source.
    pub fn leaves_out(&self, name: &str) -> bool {
        self.skip.matches(name) || self.remove.matches(name)
    }
}

impl WrittenFile {
    /// Returns true if the entry `found` at the file's path still has the bytes that we wrote.
    pub fn matches(&self, found: Option<&Entry>) -> bool {
        found.and_then(Entry::digest) == Some(self.sha256)
    }
}

impl Generation {
    /// Returns true if the generation declares no file and removes none, as after `uninstall`.
    pub fn is_empty(&self) -> bool {
        self.files.is_empty() && self.rules.remove.is_empty()
    }

    /// Returns the bin dir and the conf dir.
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

    /// Returns the declared configs in the order in which a runtime loads them, whether or not they
    /// are published yet.
    pub fn configs(&self) -> impl Iterator<Item = (&PathBuf, &DeclaredConfig)> {
        self.files
            .iter()
            .filter_map(|(path, file)| Some((path, file.config()?)))
    }

    pub fn has_configs(&self) -> bool {
        self.configs().next().is_some()
    }

    /// Returns the config that pods get by default, whether or not it is published yet.
    pub fn conflist(&self) -> Option<(&PathBuf, &DeclaredConfig)> {
        self.configs().find(|(_, config)| config.is_conflist)
    }

    /// Returns the config of this generation that `config`, at `path` in another generation, takes
    /// over from. Further networks are matched by path. The conflist is matched by its role,
    /// because it may change its name.
    pub fn predecessor_of(
        &self,
        path: &Path,
        config: &DeclaredConfig,
    ) -> Option<(&Path, &DeclaredConfig)> {
        let (path, old) = if config.is_conflist {
            self.conflist()?
        } else {
            self.configs().find(|(old_path, _)| *old_path == path)?
        };
        Some((path, old))
    }

    /// Returns true if the text of some config may have come from a variable.
    pub fn may_hold_values(&self) -> bool {
        let rules = &self.rules;
        rules.has_variables() || rules.inherits_values || self.pending_templates.is_some()
    }

    /// Adds to `masks` the values of variables that stand in this generation's configs.
    pub fn add_masks(&self, masks: &mut Masks) {
        for filling in self
            .configs()
            .filter_map(|(_, config)| self.filling_of(config))
        {
            match &filling.template {
                Some(template) => masks.add_template(template, &filling.values),
                None => masks.add_values(&filling.values),
            }
        }
    }

    /// Returns true if the generation has configs, and they do not wait for a file to appear.
    pub fn has_published_configs(&self) -> bool {
        self.has_configs() && self.waits_for.is_none()
    }

    /// Returns the config that pods get by default, unless it still waits for a file to appear.
    pub fn published_conflist(&self) -> Option<(&PathBuf, &DeclaredConfig)> {
        if self.has_published_configs() {
            self.conflist()
        } else {
            None
        }
    }

    /// Returns the digest of the conflist, if there is one and it is published.
    pub fn conflist_digest(&self) -> Option<Digest> {
        let (path, _) = self.published_conflist()?;
        Some(self.files[path].sha256)
    }

    /// Returns the release of containernetworking/plugins, if it is known.
    pub fn plugins_version(&self) -> Option<&str> {
        self.sources.get(&Origin::PLUGINS)?.version.as_deref()
    }

    /// Returns true if `path` is a declared plugin that `--if-missing` matches. Another installer's
    /// working copy of such a plugin is as good as ours.
    pub fn accepts_other_copy(&self, path: &Path) -> bool {
        self.files
            .get(path)
            .is_some_and(|file| file.role() == Role::Plugin)
            && self.rules.if_missing.matches(&base_name(path))
    }

    /// Returns true if the `remove` setting forbids a plugin at `path`. A declared file is exempt,
    /// because an earlier release carries the rule along without knowing it.
    pub fn removes(&self, path: &Path) -> bool {
        let name = base_name(path);
        let is_our_own =
            name.starts_with(TEMP_PREFIX) || name_before_keeping(name.as_ref()).is_some();
        let may_be_plugin = !is_our_own && !is_config_name(&name);
        let is_undeclared_plugin =
            may_be_plugin && parent(path) == self.bin_dir && !self.files.contains_key(path);
        self.rules.remove.matches(&name) && is_undeclared_plugin
    }

    /// Returns the files that belong on the node now, which are all but the configs that still
    /// wait.
    pub fn due_files(&self) -> impl Iterator<Item = (&PathBuf, &DeclaredFile)> {
        self.files
            .iter()
            .filter(|(_, file)| file.role() == Role::Plugin || self.waits_for.is_none())
    }

    /// Returns true if both generations have the same files and settings. Only a difference in
    /// those makes a new generation. The exception is the end of a wait for values, which completes
    /// the generation that waited and keeps its number.
    pub fn declares_the_same(&self, other: &Self) -> bool {
        let ends_a_wait = self.number == other.number
            && self.pending_templates.is_some() != other.pending_templates.is_some();
        ends_a_wait || (self.has_same_files(other) && self.has_same_settings(other))
    }

    /// Returns true if both generations have the same settings, whoever set them, and the same
    /// configs waiting. Where one has no declaration, only the rules can be compared.
    pub fn has_same_settings(&self, other: &Self) -> bool {
        let comparable = |rules: &Rules| Rules {
            inherits_values: false,
            unknown: UnknownFields::new(),
            ..rules.clone()
        };
        match (&self.declaration, &other.declaration) {
            (Some(one), Some(another)) => {
                one.differences(another).is_empty()
                    && self.pending_templates == other.pending_templates
            }
            (None, None) => self.rules.remove == other.rules.remove,
            _ => comparable(&self.rules) == comparable(&other.rules),
        }
    }

    /// Returns true if both generations have the same paths, digests and modes.
    pub fn has_same_files(&self, other: &Self) -> bool {
        let path_digest_and_mode =
            |(path, file): (&PathBuf, &DeclaredFile)| (path.clone(), file.sha256, file.mode);
        self.files
            .iter()
            .map(path_digest_and_mode)
            .eq(other.files.iter().map(path_digest_and_mode))
    }

    /// Returns true if both generations have configs that mean the same, under the same names.
    pub fn has_same_networks(&self, other: &Self) -> bool {
        let path_and_network =
            |(path, config): (&PathBuf, &DeclaredConfig)| (path.clone(), config.network.clone());
        self.configs()
            .map(path_and_network)
            .eq(other.configs().map(path_and_network))
    }

    /// Declares `file` under `name`: a plugin in the bin dir, and a config in the conf dir.
    pub fn add(&mut self, name: &str, file: DeclaredFile) {
        let dir = if file.role() == Role::Plugin {
            &self.bin_dir
        } else {
            &self.conf_dir
        };
        self.files.insert(dir.join(name), file);
    }

    /// Replaces this generation's plugins and their sources with those of `other`.
    pub fn take_plugins_of(&mut self, other: &Self) {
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
    fn trust_is_stored_as_it_is_shown_even_if_unknown() {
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
