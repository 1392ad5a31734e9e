//! A stand-in for the disk, the state dir and the commit protocol: maps that a plan is applied to.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde_json::json;

use crate::cni::chain::Chained;
use crate::cni::config::NetworkConfig;
use crate::error::{Error, Kind, Result};
use crate::model::claim::{BackupKind, Backups, Claims, Original};
use crate::model::digest::Digest;
use crate::model::entry::Entry;
use crate::model::generation::{Config, File, Generation, PLUGIN_MODE};
use crate::model::intent::Operation;
use crate::model::names::{base_name, is_config_name};
use crate::model::record::Record;
use crate::model::verdict::TrialMode;
use crate::observe::configs::reading_of;
use crate::observe::probe::Answer;
use crate::observe::surroundings::Surroundings;
use crate::plan::goal::{Declaration, Goal};
use crate::plan::questions::Answers;
use crate::plan::{self, Plan, Situation};
use crate::snapshot::config_file::{Build, ConfigFile, Observation, Program, Reading, SavedConfig};
use crate::state::originals::Taking;

pub const PLUGINS: [&str; 4] = ["bridge", "loopback", "portmap", "tap"];
pub type Disk = BTreeMap<PathBuf, Entry>;

pub struct Memory {
    pub disk: Disk,
    pub record: Option<Record>,
    pub backups: Backups,
    pub later: BTreeSet<Digest>,
    pub held: BTreeSet<PathBuf>,
    /// Puts errors into an observation.
    pub distort: fn(&mut Observation),
    /// The disk after each step of the last run.
    pub moments: Vec<Disk>,
    texts: BTreeMap<Digest, Arc<str>>,
    chained: Vec<Chained>,
}

pub fn conflist(network: &str, version: &str, types: &[&str]) -> String {
    let plugins: Vec<_> = types.iter().map(|name| json!({"type": name})).collect();
    json!({"name": network, "cniVersion": version, "plugins": plugins}).to_string()
}

fn build(name: &str, release: &str) -> Digest {
    Digest::of(format!("{name} {release}").as_bytes())
}

/// Only the release named `old` lacks CNI 1.1.0.
pub fn supports(name: &str, digest: Digest, version: &str) -> bool {
    version != "1.1.0" || digest != build(name, "old")
}

pub fn declare(
    release: &str,
    plugins: &[&str],
    config: Option<(&str, String)>,
    edit: impl FnOnce(&mut Declaration),
) -> Goal {
    let mut generation = Generation {
        bin_dir: "/bin".into(),
        conf_dir: "/conf".into(),
        ..Generation::default()
    };
    for name in plugins {
        generation.add(
            name,
            File::of_plugin(
                build(name, release),
                crate::model::origin::Origin::PLUGINS,
                None,
            ),
        );
    }
    if let Some((name, text)) = config {
        let network = Arc::new(NetworkConfig::load(text.as_bytes(), true).unwrap());
        let config = Config {
            origin: "a test".into(),
            text: text.into(),
            network,
            is_conflist: true,
        };
        generation.add(name, File::of_config(config, 0o600));
    }
    let mut declaration = Declaration {
        generation,
        ..Declaration::default()
    };
    edit(&mut declaration);
    Goal::Declare(declaration)
}

impl Default for Memory {
    fn default() -> Self {
        Self {
            disk: Disk::new(),
            record: None,
            backups: Backups::default(),
            later: BTreeSet::new(),
            held: BTreeSet::new(),
            distort: |_| {},
            moments: Vec::new(),
            texts: BTreeMap::new(),
            chained: Vec::new(),
        }
    }
}

impl Memory {
    pub fn write(&mut self, path: &str, text: &str) -> Digest {
        let digest = Digest::of(text.as_bytes());
        self.texts.insert(digest, text.into());
        self.disk
            .insert(path.into(), Entry::file(digest, PLUGIN_MODE, 0));
        digest
    }

    pub fn delete(&mut self, path: &str) {
        self.disk.remove(Path::new(path));
    }

    pub fn claims(&self) -> Claims {
        Claims::new(
            self.record.as_ref().map(|record| &record.current),
            self.backups.clone(),
        )
    }

    pub fn reading(&self, path: &Path, entry: &Entry) -> Reading {
        reading_of(path, self.texts[&entry.digest().unwrap()].as_bytes(), "")
    }

    pub fn plan(&self, goal: &Goal) -> Result<Plan> {
        let (record, claims) = (self.record.as_ref(), self.claims());
        let target = goal
            .target(record, &claims)?
            .ok_or(Error::new(Kind::Settings, "there is nothing to do"))?;
        let seen = self.observe(&target, &claims);
        let surroundings = Surroundings {
            network: Err("there is none".into()),
            subnet_files: BTreeMap::new(),
        };
        let mut answers = Answers {
            surroundings: Some(surroundings),
            ..Answers::default()
        };
        loop {
            let given = Situation {
                record,
                claims: &claims,
                seen: &seen,
                answers: &answers,
                held: &self.held,
                force: false,
                trial: TrialMode::Off,
            };
            let plan = plan::make(goal, target.clone(), given)?;
            if plan.questions.is_empty() {
                return Ok(plan);
            }
            for program in plan.questions.versions {
                let (Build::InPlace(digest) | Build::Coming(digest)) = program.build;
                let name = base_name(&program.path);
                let versions = ["1.0.0", "1.1.0"]
                    .into_iter()
                    .filter(|version| supports(&name, digest, version));
                answers.versions.insert(
                    program,
                    Answer::Supports(versions.map(String::from).collect()),
                );
            }
        }
    }

    fn observe(&self, target: &Generation, claims: &Claims) -> Observation {
        let mut seen = Observation {
            chained: self.chained.clone(),
            ..Observation::default()
        };
        for path in self
            .disk
            .keys()
            .chain(target.files.keys())
            .chain(claims.iter().map(|(path, _)| path))
        {
            seen.entries
                .insert(path.clone(), Ok(self.disk.get(path).cloned()));
            seen.working.insert(path.clone(), Ok(true));
            if is_config_name(&base_name(path)) && !seen.configs.contains_key(path) {
                let reading = self
                    .disk
                    .get(path)
                    .map_or(Reading::Absent, |entry| self.reading(path, entry));
                seen.configs
                    .insert(path.clone(), ConfigFile::new(path, reading));
            }
        }
        for path in PLUGINS.map(|name| target.bin_dir.join(name)) {
            let build = self
                .disk
                .get(&path)
                .and_then(Entry::digest)
                .map(Build::InPlace);
            seen.programs
                .insert(path.clone(), Ok(build.map(|build| Program { path, build })));
        }
        for (path, back) in self
            .backups
            .backs
            .iter()
            .filter(|(path, _)| is_config_name(&base_name(path)))
        {
            for original in back.first.iter().chain(&back.retaken) {
                if let Original::Saved(entry) = original
                    && let Reading::Valid(network) = self.reading(path, entry)
                {
                    seen.saved_configs.push(SavedConfig {
                        path: path.clone(),
                        entry: entry.clone(),
                        network,
                    });
                }
            }
        }
        for network in ["net", "old", "theirs"] {
            seen.pods
                .leases
                .insert(Path::new("/var/lib/cni/networks").join(network), Ok(0));
        }
        (self.distort)(&mut seen);
        seen
    }

    pub fn run(&mut self, goal: &Goal) -> Result<Plan> {
        let plan = self.plan(goal)?;
        for step in plan.steps() {
            assert_eq!(step.before.as_ref(), self.disk.get(&step.path));
            if let Some(backup) = step.backup {
                self.save(&Taking {
                    path: step.path.clone(),
                    found: step.before.clone(),
                    backup,
                    reason: step.fate(),
                });
            }
            self.texts.extend(
                step.text_after
                    .clone()
                    .map(|text| (Digest::of(text.as_bytes()), text)),
            );
        }
        for taking in &plan.adopted {
            self.save(taking);
        }
        self.backups.listings.extend(
            plan.listing
                .clone()
                .map(|names| (plan.target().conf_dir.clone(), names)),
        );
        self.chained = plan.chained.clone().unwrap_or(self.chained.clone());

        self.moments.clear();
        for step in plan.steps() {
            match &step.after {
                Some(after) => self.disk.insert(step.path.clone(), after.clone()),
                None => self.disk.remove(&step.path),
            };
            self.moments.push(self.disk.clone());
        }
        self.conclude(&plan);
        Ok(plan)
    }

    fn save(
        &mut self,
        Taking {
            path,
            found,
            backup,
            ..
        }: &Taking,
    ) {
        if *backup == BackupKind::Later {
            return self.later.extend(found.as_ref().and_then(Entry::digest));
        }
        let back = self.backups.backs.entry(path.clone()).or_default();
        if let Some(Original::Saved(demoted)) = back.retaken.take() {
            self.later.extend(demoted.digest());
        }
        let original = found.clone().map(Original::Saved);
        if *backup == BackupKind::First {
            assert_eq!(back.first, None, "a first original is never replaced");
            back.first = original.or(Some(Original::Vacant));
        } else if original != back.first {
            back.retaken = original;
        }
    }

    fn conclude(&mut self, plan: &Plan) {
        for (path, backup) in &plan.released {
            let back = self.backups.backs.get(path).cloned().unwrap_or_default();
            if let (BackupKind::First, Some(Original::Saved(demoted))) = (backup, &back.retaken) {
                self.later.extend(demoted.digest());
            }
            if let Some(Original::Saved(original)) = if *backup == BackupKind::First {
                back.first
            } else {
                back.retaken
            } {
                assert_eq!(
                    self.disk.get(path),
                    Some(&original),
                    "an original is released only when it is back"
                );
            }
            self.backups.release(path, *backup);
        }
        if !plan.is_repair && (plan.operation == Operation::Restore || plan.target().is_restored) {
            self.backups.listings.clear();
        }
        self.record = Some(plan.record.clone());
    }

    /// Whether these bytes are on the disk or among the originals.
    pub fn has(&self, digest: Digest) -> bool {
        let originals = self
            .backups
            .backs
            .values()
            .flat_map(|back| back.first.iter().chain(&back.retaken));
        let saved = originals.filter_map(|original| {
            if let Original::Saved(entry) = original {
                Some(entry)
            } else {
                None
            }
        });
        self.later.contains(&digest)
            || self
                .disk
                .values()
                .chain(saved)
                .any(|entry| entry.digest() == Some(digest))
    }
}
