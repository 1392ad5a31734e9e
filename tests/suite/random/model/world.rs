//! Holds a node and what has happened to it, and performs the operations of other programs.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::os::unix::fs::symlink;

use serde_json::{Value, json};

use super::checks;
use super::declaration::Declaration;
use super::disk::{Disk, File, MESH};
use super::foreign::Foreign;
use super::operation::*;
use super::pods::Pod;
use super::rollback::Moment;
use crate::support::*;

pub struct World {
    pub node: Node,
    pub foreign: Foreign,
    /// The latest answer of `status`.
    pub status: Value,
    /// Others have acted since that answer.
    pub is_status_outdated: bool,
    /// The paths that others have written since the last run, which cannot have adopted them.
    pub just_written: BTreeSet<String>,
    /// What the node remembers, as last checked.
    pub declaration: Declaration,
    /// What it may remember once an unfinished change has been finished or undone.
    pub possible_declarations: BTreeSet<Declaration>,
    /// All that it may ever have remembered.
    pub past_declarations: BTreeSet<Declaration>,
    /// The record or the intent was damaged, and may have taken settings with it.
    pub has_lost_track: bool,
    /// The last moment of each generation, by its number.
    pub moments: BTreeMap<String, Moment>,
    /// The number of the generation that a rollback must bring back, if that is known.
    pub undoable: Option<String>,
    /// A mesh's entry must be in each config that we publish.
    pub has_mesh: bool,
    /// A rollback may lead to a restored node.
    pub has_restored: bool,
    /// The foreign plugins that a plain uninstall must give back.
    pub owed: BTreeMap<String, File>,
    pub pods: Vec<Pod>,
    /// The file name of a further network that must go on waiting for the subnet file.
    pub awaited: Option<&'static str>,
    /// The damaged state files that a restore depends on.
    pub damaged: BTreeSet<&'static str>,
    /// The invariants that were broken, each with its first evidence.
    pub broken: BTreeMap<&'static str, String>,
    /// What the sequence has exercised.
    pub seen: BTreeSet<&'static str>,
    serial: usize,
}

impl World {
    pub fn after(sequence: &[Operation]) -> Self {
        let mut world = Self {
            node: Node::in_memory(),
            foreign: Foreign::default(),
            status: Value::Null,
            is_status_outdated: false,
            just_written: BTreeSet::new(),
            declaration: Declaration::default(),
            possible_declarations: BTreeSet::from([Declaration::default()]),
            past_declarations: BTreeSet::from([Declaration::default()]),
            has_lost_track: false,
            moments: BTreeMap::new(),
            undoable: None,
            has_mesh: false,
            has_restored: false,
            owed: BTreeMap::new(),
            pods: Vec::new(),
            awaited: None,
            damaged: BTreeSet::new(),
            broken: BTreeMap::new(),
            seen: BTreeSet::new(),
            serial: 0,
        };
        for dir in [BIN, CONF] {
            fs::create_dir_all(world.node.root.join(dir)).unwrap();
        }
        symlink(&world.node.mirror, world.node.outside(SECOND_MIRROR)).unwrap();
        for operation in sequence {
            world.perform(operation);
        }
        world
    }

    /// Notes that an invariant was checked, and that it is broken if there is any evidence.
    pub fn check(&mut self, invariant: &'static str, evidence: impl IntoIterator<Item = String>) {
        self.seen.insert(invariant);
        if let Some(evidence) = evidence.into_iter().next() {
            self.broken.entry(invariant).or_insert(evidence);
        }
    }

    pub fn perform(&mut self, operation: &Operation) {
        match operation {
            Operation::Run(command, manner) => return self.run(command, *manner),
            Operation::PodStarts(joins, trace) => return self.start_pod(*joins, *trace),
            Operation::Drain => return self.drain(),
            Operation::Watch(flags, operations) => return self.watch(flags, operations),
            Operation::Write(place, content) => self.write(*place, *content, false),
            Operation::Symlink(place, content) => self.write(*place, *content, true),
            Operation::Delete(place) => {
                self.change(&place.path(), |real| fs::remove_file(real).unwrap())
            }
            Operation::Chmod(place, mode) => self.change(&place.path(), |real| {
                // The mode behind a link is not the installer's to restore.
                if !real.is_symlink() {
                    chmod(real, *mode);
                }
            }),
            Operation::MeshJoins => self.join_mesh(),
            Operation::FlanneldStarts => {
                put(self.node.root.join(SUBNET_FILE), "FLANNEL_MTU=1450\n")
            }
            Operation::FlanneldStops => {
                if self.has_subnet_file() {
                    fs::remove_file(self.node.root.join(SUBNET_FILE)).unwrap();
                }
            }
            Operation::Damage(file) => self.damage(*file),
        }
        self.is_status_outdated = true;
    }

    pub fn has_unfinished_change(&self) -> bool {
        self.node.state("intent.json").exists()
    }

    pub fn has_subnet_file(&self) -> bool {
        self.node.root.join(SUBNET_FILE).exists()
    }

    fn write(&mut self, place: Place, content: Content, as_link: bool) {
        self.serial += 1;
        let (path, text) = (place.path(), content.text(place.name(), self.serial));
        let real = self.node.root.join(&path[1..]);
        if as_link {
            let (target, temp) = (
                format!("srv/file-{}", self.serial),
                self.node.root.join("link"),
            );
            put(self.node.root.join(&target), text);
            symlink(format!("../../../{target}"), &temp).unwrap();
            fs::rename(temp, real).unwrap();
        } else {
            put(real, text);
        }
        self.note_change(
            &path,
            as_link || !matches!(content, Content::ReleasedPlugin),
        );
        self.just_written.insert(path);
    }

    /// Changes the file at `path`, if there is one.
    fn change(&mut self, path: &str, change: impl FnOnce(&std::path::Path)) {
        let real = self.node.root.join(&path[1..]);
        if real.exists() {
            change(&real);
            self.note_change(path, false);
        }
    }

    fn note_change(&mut self, path: &str, is_unique: bool) {
        self.foreign
            .note_change(path, Disk::of(&self.node).get(path), is_unique);
        for moment in self.moments.values_mut() {
            moment.touched.insert(path.into());
        }
        self.owed.remove(path);
        self.has_mesh = false;
    }

    /// A mesh installs its plugin and adds itself to our config, if that was published and is still
    /// as we wrote it.
    fn join_mesh(&mut self) {
        let Some(path) = checks::published(&self.status).map(String::from) else {
            return;
        };
        let Some(file) = Disk::of(&self.node).0.remove(&path) else {
            return;
        };
        if self.foreign.wrote(&path, &file) || file.text.contains(MESH) {
            return;
        }
        let mut config: Value = serde_json::from_str(&file.text).unwrap();
        config["plugins"]
            .as_array_mut()
            .unwrap()
            .insert(1, json!({"type": MESH}));
        self.write(Place::Bin(MESH), Content::Plugin, false);
        self.change(&path, |real| fs::write(real, config.to_string()).unwrap());
        self.foreign.note_edit(&path, &Disk::of(&self.node));
        self.has_mesh = self.status["problem"].is_null() && self.damaged.is_empty();
    }

    fn damage(&mut self, file: StateFile) {
        let one_of = |dir: &str, index: usize| {
            let mut files: Vec<_> = walk(&self.node.state(dir))
                .into_iter()
                .map(|(path, _)| path)
                .collect();
            files.retain(|path| !path.to_string_lossy().contains("/.cni-installer-"));
            files.sort();
            files.get(index % files.len().max(1)).cloned()
        };
        let (real, name) = match file {
            StateFile::Record => (Some(self.node.state("record.json")), Some("record")),
            StateFile::Ledger => (
                Some(self.node.state("originals/ledger.json")),
                Some("ledger"),
            ),
            StateFile::Intent => (Some(self.node.state("intent.json")), Some("intent")),
            StateFile::Chained => (Some(self.node.state("chained.json")), None),
            StateFile::Contests => (Some(self.node.state("contests.json")), None),
            StateFile::Stored(index) => (one_of("store", index), None),
            StateFile::Original(index) => (one_of("originals/first", index), Some("original")),
        };
        // Only a long fight makes the installer write contests.json.
        let is_planted = matches!(file, StateFile::Contests) && self.node.state("").exists();
        let Some(real) = real.filter(|real| real.exists() || is_planted) else {
            return;
        };

        if let StateFile::Original(_) = file {
            let description = read_if_there(real.with_extension("json")).unwrap_or_default();
            // A description that does not parse was damaged, and written off, before.
            if let Ok(description) = serde_json::from_str::<Value>(&description) {
                self.foreign.write_off(&description);
            }
        }
        put(real, "{");
        self.seen.insert("damage");
        self.damaged.extend(name);
        self.has_lost_track |= matches!(file, StateFile::Record | StateFile::Intent);
        self.owed.clear();
        self.awaited = None;
        self.has_mesh = false;
    }
}
