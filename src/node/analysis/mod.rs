//! What the node's runtime makes of a snapshot. Every command asks here, so they cannot disagree.
//!
//! Nothing here reads or writes, and each question is decided in one file:
//!
//! | question | file |
//! | --- | --- |
//! | Which runtime runs the pods? | `runtime.rs` |
//! | Which libcni does it have, and what can that run? | `libcni.rs` |
//! | Which configs does it load? | `selection.rs` |
//! | Which chain does it run for one, with which copy of each plugin? | `chain.rs` |
//! | Where are a network's leases, and which pods are on it? | `pods.rs` |
//! | Which namespaces are those pods', and which of them are probed? | `attached.rs` |
//! | Which other nodes are there, and which of them are probed? | `peers.rs` |
//! | What does a config meet on the node? | `surroundings.rs` |
//! | Can a sandbox be fair to it? | `fairness.rs`, `host_port.rs` |
//! | What would go wrong for pods that have an address? | `flaws.rs` |
//! | Are our files as declared? | `survey.rs` |
//! | Where does each other config stand beside ours? | `standing.rs` |
//! | Why is a config of ours not published yet? | `wait.rs` |
//!
//! A change is judged by analysing `Snapshot::after`. Start with `Analysis`, which joins the parts.

mod chain;
mod foreign_configs;
mod host;
mod libcni;
mod network_conflicts;
mod pods;
mod runtime;
mod selection;

pub use chain::{
    Chain, chain_behind_multus, fullest_chain, hiding_copy, places_on_node, runtime_chain,
};
pub use foreign_configs::{ClassifiedConfigs, Classifier, ConfigClass, ShadowKind, StaleReason};
pub use libcni::{
    LibcniSupport, NEEDS_LIBCNI_1_2, libcni_range, libcni_support, with_version_in_use,
};
pub use network_conflicts::{NetworkConflict, VXLAN_OVERHEAD, network_conflicts, tunnels_in_use};
pub use pods::{
    any_pod_runs_on, count_pods_on, lease_dir, leases, may_serve_other_containers, running_pods,
    share_leases,
};
pub use runtime::{DetectedRuntime, directory_mismatch, lost_conf_dir_watch};
pub use selection::{LoadedConfigs, is_chosen_by_order, select_configs};

use std::cell::OnceCell;
use std::fmt;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::Arc;

use super::program::Program;
use super::snapshot::{ConfigFile, Runtime, Snapshot};
use crate::cni::{BridgeClash, Multus, MultusTarget, NetworkConfig};
use crate::state::{DeclaredConfig, Generation, Record};
use crate::sys::{Result, parent};
use runtime::OurFiles;

/// The analysis of one snapshot. Each part is worked out when it is first asked for, so a repair
/// that needs only the survey reads nothing of the runtime or the pods.
pub struct Analysis {
    pub snapshot: Snapshot,
    /// What the node is held against, unless that is nothing.
    pub generation: Option<Generation>,
    /// Where we install, or would.
    pub bin_dir: PathBuf,
    pub conf_dir: PathBuf,
    detected_runtime: OnceCell<Result<DetectedRuntime>>,
    loaded_configs: OnceCell<Result<LoadedConfigs>>,
    classified_configs: OnceCell<ClassifiedConfigs>,
}

impl Analysis {
    /// The node against its own record.
    pub fn of(snapshot: &Snapshot) -> Self {
        match snapshot.stored.record.as_ref().and_then(Record::installed) {
            Some(installed) => Self::against(snapshot, installed),
            None => Self::new(snapshot, None, snapshot.declared_dirs.clone()),
        }
    }

    /// The node against a generation that it may not have yet.
    pub fn against(snapshot: &Snapshot, generation: &Generation) -> Self {
        let dirs = [generation.bin_dir.clone(), generation.conf_dir.clone()];
        Self::new(snapshot, Some(generation).filter(|it| !it.is_empty()), dirs)
    }

    pub fn new(
        snapshot: &Snapshot,
        generation: Option<&Generation>,
        [bin_dir, conf_dir]: [PathBuf; 2],
    ) -> Self {
        Self {
            snapshot: snapshot.clone(),
            generation: generation.cloned(),
            bin_dir,
            conf_dir,
            detected_runtime: OnceCell::new(),
            loaded_configs: OnceCell::new(),
            classified_configs: OnceCell::new(),
        }
    }

    pub fn our_files(&self) -> OurFiles<'_> {
        OurFiles {
            generation: self.generation.as_ref(),
            bin_dir: &self.bin_dir,
            conf_dir: &self.conf_dir,
        }
    }

    pub fn detected_runtime(&self) -> Result<&DetectedRuntime> {
        let choice = self
            .detected_runtime
            .get_or_init(|| runtime::choose(&self.snapshot, self.our_files()));
        choice.as_ref().map_err(Clone::clone)
    }

    pub fn runtime(&self) -> Result<&Runtime> {
        Ok(&self.detected_runtime()?.runtime)
    }

    pub fn loaded_configs(&self) -> Result<&LoadedConfigs> {
        let selection = self
            .loaded_configs
            .get_or_init(|| selection::select_configs(&self.snapshot, self.runtime()?));
        selection.as_ref().map_err(Clone::clone)
    }

    /// The chains that give a new pod its network. Multus's own is replaced by what it leads to.
    pub fn live_chains(&self) -> Result<Vec<Chain>> {
        let (runtime, selection) = (self.runtime()?, self.loaded_configs()?);
        let mut chains = Vec::new();
        for file in selection.in_effect() {
            match chain::runtime_chain(&self.snapshot, runtime, file)? {
                Some(front) if Multus::of(&front.config).is_some() => {
                    chains.extend(chain::chain_behind_multus(
                        &self.snapshot,
                        runtime,
                        &front,
                        &selection.files,
                    )?);
                }
                chain => chains.extend(chain),
            }
        }
        Ok(chains)
    }

    /// The live networks, and those that we have published, which pods may be on all the same.
    pub fn networks_in_use(&self) -> Result<Vec<Arc<NetworkConfig>>> {
        let published = self.snapshot.stored.current().filter(|it| it.publishes());
        let recorded = published.into_iter().flat_map(Generation::configs);
        let live = self.live_chains()?.into_iter().map(|chain| chain.config);
        Ok(recorded
            .map(|(_, config)| config.network.clone())
            .chain(live)
            .collect())
    }

    /// The copy of a plugin that the runtime calls.
    pub fn plugin(&self, name: &str) -> Result<Option<Program>> {
        chain::plugin(&self.snapshot, &self.runtime()?.bin_dirs, name)
    }

    /// The copy that a config of ours is judged with. A runtime that does not look in our bin dir
    /// gets a warning of its own, and may be about to be told of it.
    pub fn plugin_for_ours(&self, name: &str) -> Result<Option<Program>> {
        if self.runtime()?.bin_dirs.contains(&self.bin_dir) {
            self.plugin(name)
        } else {
            self.snapshot.program(&self.bin_dir.join(name))
        }
    }

    /// In doubt it is, which never retires a config or forgets an entry.
    pub fn is_installed(&self, name: &str) -> bool {
        let is_declared = self
            .generation
            .as_ref()
            .is_some_and(|it| it.plugin_named(name).is_some());
        is_declared
            || !matches!(self.snapshot.program(&self.bin_dir.join(name)), Ok(None))
            || !matches!(self.plugin(name), Ok(None))
    }

    /// Where each config of our conf dir stands beside our conflist.
    pub fn classified_configs(&self) -> &ClassifiedConfigs {
        self.classified_configs
            .get_or_init(|| match &self.generation {
                Some(ours) if ours.conflist().is_some() => {
                    // The survey reports a conf dir that cannot be listed.
                    let files = self.load_order().unwrap_or_default();
                    foreign_configs::classify_configs(&self.snapshot, ours, &files, &|name| {
                        self.is_installed(name)
                    })
                }
                _ => Vec::new(),
            })
    }

    /// The configs of our conf dir. The runtime is looked into only if it decides about one.
    pub fn load_order(&self) -> Result<Vec<Rc<ConfigFile>>> {
        let files = self.snapshot.load_order(&self.conf_dir)?;
        if files.iter().any(|file| file.is_filled_by_drop_ins()) {
            chain::load_order(&self.snapshot, self.runtime()?, &self.conf_dir)
        } else {
            Ok(files)
        }
    }

    /// One config, as `load_order` has it.
    pub fn config(&self, path: &Path) -> Rc<ConfigFile> {
        let file = self.snapshot.config(path);
        if file.is_filled_by_drop_ins()
            && let Ok(runtime) = self.runtime()
        {
            return chain::as_loaded(&self.snapshot, runtime, file);
        }
        file
    }

    /// Whether the runtime's own libcni runs a config of ours. Multus has another, and only the
    /// thin kind passes the config's version on to the runtime.
    pub fn is_run_by_runtime(&self, config: &DeclaredConfig) -> Result<bool> {
        let runtime = self.runtime()?;
        if runtime.conf_dir != self.conf_dir || !(config.is_conflist || runtime.picks_by_name) {
            return Ok(false);
        }
        let loaded = self
            .loaded_configs()?
            .loaded
            .iter()
            .filter_map(|file| file.valid());
        let mut multuses = loaded.filter_map(|config| Multus::of(config));
        Ok(multuses.all(|multus| matches!(multus.target(), MultusTarget::Copy(_))))
    }

    /// Whether the runtime would stop at `file`, and so not get to `later`.
    pub fn stops_at(&self, file: &ConfigFile, later: &NetworkConfig) -> bool {
        self.runtime().is_ok_and(|runtime| {
            runtime.conf_dir == parent(&file.path)
                && selection::is_chosen_by_order(runtime, later)
                && !selection::passes_over(&self.snapshot, runtime, file)
        })
    }

    /// The config that wins over ours once the stale ones are gone.
    pub fn shadow(&self) -> Option<(&Rc<ConfigFile>, ShadowKind)> {
        let (_, ours) = self.generation.as_ref()?.conflist()?;
        let standings = self.classified_configs();
        // On most nodes there is none, whatever the runtime.
        if !standings
            .iter()
            .any(|(_, it)| matches!(it, ConfigClass::Shadowing(_)))
        {
            return None;
        }
        for (file, standing) in standings {
            match standing {
                ConfigClass::Stale(_) => {}
                ConfigClass::Front | ConfigClass::Shadowing(_)
                    if !self.stops_at(file, &ours.network) => {}
                ConfigClass::Shadowing(shadow) => return Some((file, *shadow)),
                _ => return None,
            }
        }
        None
    }

    /// What the first of our unpublished configs still waits for.
    pub fn wait(&self) -> Result<Option<WaitReason>> {
        match self.wait_of_templates() {
            None => self.wait_of_configs(),
            wait => Ok(wait),
        }
    }

    pub fn wait_of_templates(&self) -> Option<WaitReason> {
        let file = &self.generation.as_ref()?.unfilled.as_ref()?.vars_file;
        (!self.snapshot.has_content(file)).then(|| WaitReason::Values(file.clone()))
    }

    /// Only the first publication waits. A clash puts it off, since refusing would keep flanneld
    /// from starting, and the node may yet be put right.
    pub fn wait_of_configs(&self) -> Result<Option<WaitReason>> {
        let Some(
            generation @ Generation {
                waits_for: Some(file),
                ..
            },
        ) = &self.generation
        else {
            return Ok(None);
        };
        if !self.snapshot.has_content(file) {
            return Ok(Some(WaitReason::After(file.clone())));
        }
        for (_, config) in generation.configs() {
            if let Some(clash) = self.snapshot.clash(&config.network)?
                && !self.has_clash_already(&clash)?
            {
                return Ok(Some(WaitReason::Clash(clash)));
            }
        }
        Ok(None)
    }

    pub fn has_clash_already(&self, clash: &BridgeClash) -> Result<bool> {
        for network in self.networks_in_use()? {
            if self.snapshot.clash(&network)?.as_ref() == Some(clash) {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Whether a file is one of the generation's.
    pub fn is_declared(&self, path: &Path) -> bool {
        self.generation
            .as_ref()
            .is_some_and(|it| it.files.contains_key(path))
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum WaitReason {
    /// For the file that `--conflist-after` names.
    After(PathBuf),
    /// For the vars file that its template is filled in from.
    Values(PathBuf),
    /// For a link of the node to be out of its way.
    Clash(BridgeClash),
}

/// It completes the sentence "it is not published ...".
impl fmt::Display for WaitReason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::After(file) | Self::Values(file) => {
                write!(f, "until {} is there and not empty", file.display())
            }
            Self::Clash(clash) => write!(f, "while {clash}; {}", clash.remedy()),
        }
    }
}
