//! Converts a `Record` to and from the JSON of `record.json`, whose fields `mod.rs` lists.
//!
//! Every object keeps the fields that it does not know.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::cni::{NetworkConfig, Origin};
use crate::state::declaration::{DeclaredSettings, Filling};
use crate::state::entry::Entry;
use crate::state::generation::{
    Content, DeclaredConfig, DeclaredFile, DeclaredPlugin, Generation, RecordedArchive, Rules,
    UnknownFields, WrittenFile,
};
use crate::state::json::FORMAT;
use crate::state::notes::Verdict;
use crate::state::older::{self, OlderFields, OlderGeneration};
use crate::state::pending_templates::PendingTemplates;
use crate::state::record::{Arrival, EarlierFault, PathBeforeChange, Record};
use crate::sys::any_path::AnyPath;
use crate::sys::{Digest, base_name, is_file_name, is_list_name};

/// The result of checking valid JSON for sense. The error says what is damaged.
type Checked<T> = Result<T, String>;

/// A `Record` as JSON.
#[derive(Deserialize, Serialize)]
pub struct StoredRecord {
    format: u64,
    current: StoredGeneration,
    previous: Option<StoredGeneration>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    undo: Option<StoredUndo>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    intent_id: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    arrival: Option<Arrival>,
    #[serde(flatten)]
    unknown: UnknownFields,
}

/// `Record::undo` as JSON. It names its two generations, because a release that does not know the
/// field carries it along unchanged when it makes a change of its own.
#[derive(Deserialize, Serialize)]
struct StoredUndo {
    /// The numbers of the previous generation and of the current one.
    between: [u64; 2],
    paths: Vec<(AnyPath, PathBeforeChange)>,
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    earlier_faults: BTreeSet<(String, EarlierFault)>,
}

/// A `Generation` as JSON. Its files are listed by name, and not by path.
#[derive(Deserialize, Serialize)]
struct StoredGeneration {
    number: u64,
    bin_dir: PathBuf,
    conf_dir: PathBuf,
    uid: u32,
    plugins: BTreeMap<String, StoredPlugin>,
    config: Option<StoredConfig>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    networks: Vec<StoredConfig>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    unfilled: Option<PendingTemplates>,
    archives: BTreeMap<Origin, RecordedArchive>,
    rules: Rules,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    declaration: Option<DeclaredSettings>,
    /// Tells whether an earlier release has changed the generation since `declaration` was written.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    rules_digest: Option<Digest>,
    leftovers: BTreeMap<PathBuf, WrittenFile>,
    /// `Generation::displaced`. We always write it, so a generation without it is an old release's.
    last_displaced: Option<Vec<(AnyPath, Option<Entry>)>>,
    #[serde(flatten, skip_serializing)]
    older: OlderGeneration,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    trial: Option<Verdict>,
    #[serde(flatten)]
    unknown: UnknownFields,
}

/// A declared plugin as JSON.
#[derive(Deserialize, Serialize)]
struct StoredPlugin {
    sha256: Digest,
    mode: u32,
    origin: Origin,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    source: Option<PathBuf>,
    /// An old release sets this where another installer's copy stood in. We only read it.
    #[serde(default, skip_serializing)]
    was_kept: bool,
    #[serde(flatten)]
    unknown: UnknownFields,
}

/// A declared config as JSON.
#[derive(Deserialize, Serialize)]
struct StoredConfig {
    name: String,
    sha256: Digest,
    mode: u32,
    source: String,
    text: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    template: Option<Digest>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    filling: Option<Filling>,
    /// `Generation::waits_for`, which is repeated in each config.
    after: Option<PathBuf>,
    #[serde(flatten)]
    unknown: UnknownFields,
}

/// The field of a `StoredGeneration` that a config comes from: `config` or `networks`.
#[derive(PartialEq)]
enum ConfigRole {
    Conflist,
    FurtherNetwork,
}

impl StoredRecord {
    pub fn from_record(record: &Record) -> Self {
        Self {
            format: FORMAT,
            current: StoredGeneration::from_generation(&record.current),
            previous: record
                .previous
                .as_ref()
                .map(StoredGeneration::from_generation),
            undo: record.previous.as_ref().map(|previous| StoredUndo {
                between: [previous.number, record.current.number],
                paths: with_any_paths(&record.undo),
                earlier_faults: record.earlier_faults.clone(),
            }),
            intent_id: record.intent_id.clone(),
            arrival: record.arrival,
            unknown: record.unknown.clone(),
        }
    }

    /// Converts the JSON to a `Record`, which lacks the pointers that `OlderFields` says are
    /// missing. The error says how one of its generations is damaged.
    pub fn into_record(self) -> Checked<(Record, OlderFields)> {
        let (current, older_current) = self.current.into_generation()?;
        let previous = self.previous.map(StoredGeneration::into_generation);
        let (previous, older_previous) = previous.transpose()?.unzip();

        let numbers = previous
            .as_ref()
            .map(|previous| [previous.number, current.number]);
        let undo = self.undo.filter(|undo| Some(undo.between) == numbers);
        let older_fields = OlderFields {
            current: older_current,
            previous: older_previous.unwrap_or_default(),
            lacks_undo: undo.is_none(),
        };
        let record = Record {
            arrival: older::current_arrival(self.arrival, current.number),
            current,
            previous,
            earlier_faults: undo
                .iter()
                .flat_map(|undo| undo.earlier_faults.clone())
                .collect(),
            undo: undo.map_or_else(BTreeMap::new, |undo| with_plain_paths(undo.paths)),
            intent_id: self.intent_id,
            unknown: self.unknown,
        };
        Ok((record, older_fields))
    }
}

/// Turns a map into pairs, since a path that is not UTF-8 cannot be a key in JSON.
fn with_any_paths<T: Clone>(map: &BTreeMap<PathBuf, T>) -> Vec<(AnyPath, T)> {
    let pairs = map.clone().into_iter();
    pairs.map(|(path, value)| (AnyPath(path), value)).collect()
}

fn with_plain_paths<T>(pairs: Vec<(AnyPath, T)>) -> BTreeMap<PathBuf, T> {
    let pairs = pairs.into_iter();
    pairs.map(|(AnyPath(path), value)| (path, value)).collect()
}

impl StoredGeneration {
    fn from_generation(generation: &Generation) -> Self {
        let mut stored = Self {
            number: generation.number,
            bin_dir: generation.bin_dir.clone(),
            conf_dir: generation.conf_dir.clone(),
            uid: generation.uid,
            plugins: BTreeMap::new(),
            config: None,
            networks: Vec::new(),
            unfilled: generation.pending_templates.clone(),
            archives: generation.sources.clone(),
            rules: generation.rules.clone(),
            declaration: generation.declaration.clone(),
            rules_digest: generation
                .declaration
                .is_some()
                .then(|| older::rules_digest(generation)),
            leftovers: generation.leftovers.clone(),
            last_displaced: Some(with_any_paths(&generation.displaced)),
            older: OlderGeneration::default(),
            trial: generation.trial.clone(),
            unknown: generation.unknown.clone(),
        };

        for (path, file) in &generation.files {
            let DeclaredFile {
                sha256,
                mode,
                content,
                unknown,
            } = file.clone();
            let name = base_name(path);
            match content {
                Content::Plugin(DeclaredPlugin { origin, local_file }) => {
                    let plugin = StoredPlugin {
                        sha256,
                        mode,
                        origin,
                        source: local_file,
                        was_kept: false,
                        unknown,
                    };
                    stored.plugins.insert(name, plugin);
                }
                Content::Config(DeclaredConfig {
                    origin,
                    text,
                    is_conflist,
                    template,
                    filling,
                    ..
                }) => {
                    let after = generation.waits_for.clone();
                    let config = StoredConfig {
                        name,
                        sha256,
                        mode,
                        source: origin,
                        text: text.to_string(),
                        template,
                        filling,
                        after,
                        unknown,
                    };
                    if is_conflist {
                        stored.config = Some(config);
                    } else {
                        stored.networks.push(config);
                    }
                }
            }
        }
        stored
    }

    /// Converts the JSON to a `Generation`. Fails if a directory is not absolute, a name is no file
    /// name, or a config is damaged.
    fn into_generation(self) -> Checked<(Generation, OlderGeneration)> {
        if !self.bin_dir.is_absolute() || !self.conf_dir.is_absolute() {
            return Err("a directory is not absolute".into());
        }
        let mut older = OlderGeneration {
            lacks_displaced: self.last_displaced.is_none(),
            ..self.older
        };
        let mut generation = Generation {
            number: self.number,
            bin_dir: self.bin_dir,
            conf_dir: self.conf_dir,
            uid: self.uid,
            pending_templates: self.unfilled,
            sources: self.archives,
            rules: self.rules,
            waits_for: self
                .config
                .as_ref()
                .or(self.networks.first())
                .and_then(|config| config.after.clone()),
            leftovers: self.leftovers,
            displaced: with_plain_paths(self.last_displaced.unwrap_or_default()),
            trial: self.trial,
            unknown: self.unknown,
            ..Generation::default()
        };

        for (name, plugin) in self.plugins {
            let StoredPlugin {
                sha256,
                mode,
                origin,
                source,
                was_kept,
                unknown,
            } = plugin;
            let content = Content::Plugin(DeclaredPlugin {
                origin,
                local_file: source,
            });
            generation.add(
                checked_name(&name)?,
                DeclaredFile {
                    sha256,
                    mode,
                    content,
                    unknown,
                },
            );
            if was_kept {
                older.yielded.push(generation.bin_dir.join(name));
            }
        }
        if let Some(conflist) = self.config {
            conflist.add_to(&mut generation, ConfigRole::Conflist)?;
        }
        for network in self.networks {
            network.add_to(&mut generation, ConfigRole::FurtherNetwork)?;
        }
        if let Some(mut declaration) = self.declaration {
            if self.rules_digest != Some(older::rules_digest(&generation)) {
                older::apply_rules(&mut declaration, &generation);
            }
            generation.declaration = Some(declaration);
        }
        Ok((generation, older))
    }
}

impl StoredConfig {
    /// Parses this config and declares it in `generation`. Fails if its text does not have its
    /// digest or does not load, or if its name is no file name.
    fn add_to(self, generation: &mut Generation, role: ConfigRole) -> Checked<()> {
        let Self {
            name,
            sha256,
            mode,
            source,
            text,
            template,
            filling,
            unknown,
            ..
        } = self;
        if Digest::of(text.as_bytes()) != sha256 {
            return Err(format!("the text of {name} does not have its digest"));
        }
        let network = NetworkConfig::load(text.as_bytes(), is_list_name(&name))
            .map_err(|reason| format!("{name} {reason}"))?;

        let config = DeclaredConfig {
            origin: source,
            text: text.into(),
            network: Arc::new(network),
            template,
            filling,
            is_conflist: role == ConfigRole::Conflist,
        };
        generation.add(
            checked_name(&name)?,
            DeclaredFile {
                sha256,
                mode,
                content: Content::Config(config),
                unknown,
            },
        );
        Ok(())
    }
}

/// Returns `name` if it is a plain file name, so that a damaged record cannot point outside the bin
/// or conf dir.
fn checked_name(name: &str) -> Checked<&str> {
    if is_file_name(name) {
        Ok(name)
    } else {
        Err(format!("{name:?} is no file name"))
    }
}
