//! A node in memory, which stands in for the disk, the state dir and the commit protocol.
//!
//! It applies a plan to its maps with code of its own, so it is a second opinion on the product's
//! prediction of the stored state.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::samples::{all_plugins, path_of};
use crate::cni::MeshEntry;
use crate::install::{self, Goal, Plan, PlanInput};
use crate::node::{Attachment, Runtime, RuntimeKind};
use crate::settings::TrialMode;
use crate::state::{
    Action, Backup, BackupKind, Claims, Entry, FirstOriginals, Operation, Original, PLUGIN_MODE,
    Record, Verdict,
};
use crate::sys::{Digest, Error, ErrorKind, Link, NetworkState, Result, RouteTables};
use crate::trial::Trials;

/// Regular files only. A directory is there if something is in it.
pub type Disk = BTreeMap<PathBuf, Entry>;

#[derive(Clone, Default)]
pub struct Memory {
    pub disk: Disk,
    /// The paths that fail to be read or listed.
    pub errors: BTreeMap<PathBuf, Error>,
    pub runtime: Option<Runtime>,
    pub attachments: Vec<Attachment>,
    pub network: NetworkState,
    pub peer_tables: RouteTables,
    /// The verdict that every trial gets. Without one, every trial passes.
    pub verdict: Option<Verdict>,

    pub record: Option<Record>,
    pub held: BTreeSet<PathBuf>,
    pub force: bool,
    /// The disk after each step of the last run.
    pub moments: Vec<Disk>,

    pub(super) firsts: FirstOriginals,
    pub(super) chained: Vec<MeshEntry>,
    later: BTreeSet<(PathBuf, Entry)>,
    texts: BTreeMap<Digest, Arc<str>>,
}

/// What happens to the node besides our runs. Files are named as `path_of` takes them.
impl Memory {
    pub fn new() -> Self {
        let texts = all_plugins().map(|text| (Digest::of(text.as_bytes()), text.into()));
        Self {
            texts: texts.collect(),
            ..Self::default()
        }
    }

    pub fn write(&mut self, name: &str, text: &str) -> Digest {
        let digest = Digest::of(text.as_bytes());
        self.texts.insert(digest, text.into());
        self.disk
            .insert(path_of(name), Entry::file(digest, PLUGIN_MODE, 0));
        digest
    }

    pub fn delete(&mut self, name: &str) {
        self.disk.remove(&path_of(name));
    }

    /// From now on, reading it fails with trouble of the machine.
    pub fn fail_to_read(&mut self, name: &str) {
        let (path, cause) = (
            path_of(name),
            std::io::Error::from(nix::errno::Errno::EMFILE),
        );
        self.errors
            .insert(path.clone(), Error::io("read", &path, &cause));
    }

    pub fn use_runtime(&mut self, kind: RuntimeKind) -> &mut Runtime {
        let (file, socket) = match kind {
            RuntimeKind::Containerd => (
                "/etc/containerd/config.toml",
                "/run/containerd/containerd.sock",
            ),
            RuntimeKind::CriO => ("/etc/crio/crio.conf", "/run/crio/crio.sock"),
            _ => ("", ""),
        };
        self.runtime.insert(Runtime::with_defaults(
            kind,
            Path::new(file),
            Path::new(socket),
        ))
    }

    /// Leaves both traces of a pod: its lease, and its result in the runtime's cache.
    pub fn start_pod(&mut self, network: &str, address: &str) {
        let container = format!("pod-{}", self.attachments.len());
        self.write(
            &format!("/var/lib/cni/networks/{network}/{address}"),
            &container,
        );
        self.attachments.push(Attachment {
            network: network.into(),
            interface: "eth0".into(),
            pod: Some(("default".into(), container.clone())),
            container,
            ..Attachment::default()
        });
    }

    /// One that is up, and has the route that comes with its address.
    pub fn add_link(&mut self, name: &str, kind: &str, address: &str) -> &mut Link {
        let address: ipnet::IpNet = address.parse().unwrap();
        let links = &mut self.network.links;
        links.push(Link {
            index: u32::try_from(links.len()).unwrap() + 1,
            name: name.into(),
            kind: kind.into(),
            mtu: 1500,
            is_up: true,
            addresses: vec![address],
            routes: vec![address.trunc()],
            ..Link::default()
        });
        links.last_mut().unwrap()
    }
}

/// Our runs, and what they keep.
impl Memory {
    pub fn claims(&self) -> Claims {
        Claims::new(self.record.as_ref(), self.firsts.clone())
    }

    pub fn text(&self, digest: Digest) -> &str {
        &self.texts[&digest]
    }

    /// Whether these bytes are on the disk or among the originals.
    pub fn has(&self, digest: Digest) -> bool {
        let mut entries = self
            .disk
            .values()
            .chain(self.saved().map(|(_, entry)| entry));
        entries.any(|entry| entry.digest() == Some(digest))
    }

    /// Returns every saved file, with its path.
    pub fn saved(&self) -> impl Iterator<Item = (&PathBuf, &Entry)> {
        let firsts = self.firsts.by_path.iter();
        let firsts = firsts.filter_map(|(path, first)| Some((path, first.entry()?)));
        firsts.chain(self.later.iter().map(|(path, entry)| (path, entry)))
    }

    pub fn plan(&self, goal: impl Into<Goal>) -> Result<Plan> {
        let goal = goal.into();
        let target = goal
            .target(self.record.as_ref(), &self.claims())?
            .ok_or(Error::new(ErrorKind::Settings, "there is nothing to do"))?;
        let mut trials = Trials::default();
        loop {
            let plan = self.study(|snapshot| {
                trials.verdicts.take_asked();
                let given = PlanInput {
                    snapshot,
                    trials: &trials,
                    held_paths: &self.held,
                    force: self.force,
                    trial: TrialMode::Auto,
                    refuses_regressions: true,
                };
                install::make_plan(&goal, target.clone(), given)
            });
            if !trials.verdicts.is_asked() {
                return plan;
            }
            self.try_configs(&mut trials);
        }
    }

    pub fn run(&mut self, goal: impl Into<Goal>) -> Result<Plan> {
        let plan = self.plan(goal)?;
        let change = &plan.change;

        for step in plan.steps() {
            assert_eq!(step.before.as_ref(), self.disk.get(&step.path));
            if let Some(backup) = step.to_backup() {
                self.save(backup);
            }
            if let Some(text) = &step.text_after {
                self.texts.insert(Digest::of(text.as_bytes()), text.clone());
            }
        }
        for backup in &change.adopted {
            self.save(backup.clone());
        }
        self.firsts
            .config_names
            .extend(change.first_config_names.clone());
        if let Some(chained) = &change.mesh_entries {
            self.chained.clone_from(chained);
        }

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

    fn save(&mut self, backup: Backup) {
        if backup.kind == BackupKind::Later {
            return self
                .later
                .extend(backup.found.map(|found| (backup.path, found)));
        }
        let replaced = self
            .firsts
            .by_path
            .insert(backup.path, Original::of(backup.found));
        assert_eq!(replaced, None, "a first original is never replaced");
    }

    fn conclude(&mut self, plan: &Plan) {
        for step in plan.steps().filter(|step| step.action == Action::Restore) {
            let is_back = |(path, saved): &(PathBuf, Entry)| {
                *path == step.path
                    && Some(&saved.form) == step.after.as_ref().map(|after| &after.form)
            };
            self.later.retain(|version| !is_back(version));
        }
        for path in &plan.change.released {
            if let Some(Original::Saved(original)) = self.firsts.by_path.remove(path) {
                let found = self.disk.get(path);
                assert_eq!(
                    found,
                    Some(&original),
                    "an original is released only when it is back"
                );
            }
        }
        if !plan.is_repair && (plan.operation == Operation::Restore || self.firsts.is_empty()) {
            self.firsts.config_names.clear();
        }
        self.record = Some(plan.record.clone());
    }
}
