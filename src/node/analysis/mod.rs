//! What the node's runtime makes of a snapshot. Every command asks here, so they cannot disagree.
//!
//! Nothing in this folder does I/O: all that it knows comes from the `Snapshot`. Each question is
//! decided in one file:
//!
//! | question | file |
//! | --- | --- |
//! | Which runtime runs the pods? | `runtime.rs` |
//! | Does the running runtime say that it is ready, and with which config? | `readiness.rs` |
//! | Is anything odd about its directories? | `directories.rs` |
//! | Which libcni does the runtime have, and what can that libcni run? | `libcni.rs` |
//! | Which configs does the runtime load? | `selection.rs` |
//! | Which chain does it run for a config, with which copy of each plugin? | `chain.rs` |
//! | Which pods are on the node, and what do they need to be torn down? | `pods.rs` |
//! | Which addresses of a network are taken? | `leases.rs` |
//! | What is wrong with a chain on this node? | `problems.rs`, with the answers in `chain_problem.rs` |
//! | Which links, sysctls and subnet file does a config meet on the node? | `host.rs` |
//! | What would go wrong for pods that have an address? | `network_conflicts.rs` |
//! | Which other configs are stale, or in the way of ours? | `foreign_configs.rs` |
//! | Why is a config of ours not published yet? | this file |
//!
//! A planned change is judged by analysing `Snapshot::after`. Start with `Analysis`, below, which
//! joins the parts.

mod chain;
mod chain_problem;
mod directories;
mod foreign_configs;
mod host;
mod leases;
mod libcni;
mod network_conflicts;
mod pods;
mod problems;
mod readiness;
mod runtime;
mod selection;

pub use chain::{
    Chain, chain_behind_multus, chain_with_all_drop_ins, find_plugin, hiding_copy, runtime_chain,
};
pub use chain_problem::{ChainProblem, PluginFault};
pub use directories::{dangling_link, unusual_owner};
pub use foreign_configs::{ClassifiedConfigs, Classifier, ConfigClass, ShadowKind, StaleReason};
pub use leases::{RangeUsage, leases, share_leases};
pub use libcni::{
    LibcniSupport, NEEDS_LIBCNI_1_2, libcni_range, libcni_support, with_version_in_use,
};
pub use network_conflicts::{NetworkConflict, TakenAddress, VXLAN_OVERHEAD, tunnels_in_use};
pub use pods::{PodGroup, Teardown, any_pod_runs_on, may_serve_other_containers, running_pods};
pub use problems::{ChainCheck, ChainProblems, PluginDepth};
pub use readiness::{Readiness, RuntimeSource, RuntimeSummary};
pub use runtime::{DetectedRuntime, directory_mismatch, lost_conf_dir_watch, runtime_release};
pub use selection::{LoadedConfigs, is_chosen_by_order, select_configs};

use std::cell::OnceCell;
use std::fmt;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::Arc;

use super::program::Program;
use super::snapshot::{ConfigFile, Runtime, Snapshot};
use crate::cni::{
    BridgeClash, Interface, LOOPBACK, Multus, MultusTarget, NetworkConfig, RequiredPlugin, Version,
};
use crate::state::{DeclaredConfig, Generation, Record};
use crate::sys::{Result, base_name, parent};
use runtime::OurFiles;

/// A snapshot, the generation to compare it with, and what the runtime makes of both.
///
/// Each part is worked out when it is first asked for, so a repair that needs only to find drift
/// reads nothing about the runtime or the pods.
pub struct Analysis {
    pub snapshot: Snapshot,
    /// The generation that the node is compared with. `None` if there is none, or it is empty.
    pub generation: Option<Generation>,
    /// The directories that we install into, or would.
    pub bin_dir: PathBuf,
    pub conf_dir: PathBuf,
    detected_runtime: OnceCell<Result<DetectedRuntime>>,
    loaded_configs: OnceCell<Result<LoadedConfigs>>,
    classified_configs: OnceCell<ClassifiedConfigs>,
}

impl Analysis {
    /// Analyses the node against the generation that its record says is installed. If there is
    /// none, the directories come from this run's settings.
    pub fn of(snapshot: &Snapshot) -> Self {
        match snapshot.stored.record.as_ref().and_then(Record::installed) {
            Some(installed) => Self::against(snapshot, installed),
            None => Self::new(snapshot, None, snapshot.declared_dirs.clone()),
        }
    }

    /// Analyses the node against `generation`, which need not be installed yet.
    pub fn against(snapshot: &Snapshot, generation: &Generation) -> Self {
        let dirs = [generation.bin_dir.clone(), generation.conf_dir.clone()];
        Self::new(
            snapshot,
            Some(generation).filter(|generation| !generation.is_empty()),
            dirs,
        )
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

    /// Returns our generation and our directories, which help to detect the runtime.
    pub fn our_files(&self) -> OurFiles<'_> {
        OurFiles {
            generation: self.generation.as_ref(),
            bin_dir: &self.bin_dir,
            conf_dir: &self.conf_dir,
        }
    }

    /// Returns the runtime that runs the pods, and whether it is known or only assumed.
    pub fn detected_runtime(&self) -> Result<&DetectedRuntime> {
        let detected = self
            .detected_runtime
            .get_or_init(|| runtime::detect(&self.snapshot, self.our_files()));
        detected.as_ref().map_err(Clone::clone)
    }

    /// Returns the runtime that runs the pods, or that is assumed to.
    pub fn runtime(&self) -> Result<&Runtime> {
        Ok(&self.detected_runtime()?.runtime)
    }

    /// Returns the configs that the runtime loads from its own conf dir, which may not be ours.
    pub fn loaded_configs(&self) -> Result<&LoadedConfigs> {
        let selection = self
            .loaded_configs
            .get_or_init(|| selection::select_configs(&self.snapshot, self.runtime()?));
        selection.as_ref().map_err(Clone::clone)
    }

    /// Returns the chains that give a new pod its network. A chain of Multus is replaced by the
    /// chain that Multus hands the pod on to.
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

    /// Returns the chains that the runtime itself loads, in its order. Multus is one of them.
    pub fn loaded_chains(&self) -> Result<Vec<Chain>> {
        let files = self.loaded_configs()?.loaded.iter();
        let chains = files.map(|file| chain::runtime_chain(&self.snapshot, self.runtime()?, file));
        chains.filter_map(Result::transpose).collect()
    }

    /// Returns true if the runtime's own libcni runs `chain`.
    pub fn is_loaded_by_runtime(&self, chain: &Chain) -> Result<bool> {
        Ok(self.loaded_chains()?.contains(chain))
    }

    /// Returns the plugins that may run for a pod on `chain`, including those of drop-ins that the
    /// runtime may or may not read.
    pub fn plugins_of(&self, chain: &Chain) -> Vec<RequiredPlugin> {
        if chain.is_in_doubt
            && let Ok(Some(longest)) =
                chain::chain_with_all_drop_ins(&self.snapshot, &self.snapshot.config(&chain.path))
        {
            return self.plugins_called_for(&longest.config);
        }
        self.plugins_called_for(&chain.config)
    }

    /// Returns the networks that we have published, whether or not the runtime loads them.
    pub fn published_networks(&self) -> Vec<Arc<NetworkConfig>> {
        let current = self.snapshot.stored.current();
        let published = current.filter(|current| current.has_published_configs());
        let configs = published.into_iter().flat_map(Generation::configs);
        configs.map(|(_, config)| config.network.clone()).collect()
    }

    /// Returns the networks that pods may be on: those that we have published, and those of the
    /// live chains.
    pub fn networks_in_use(&self) -> Result<Vec<Arc<NetworkConfig>>> {
        let mut networks = self.published_networks();
        networks.extend(self.live_chains()?.into_iter().map(|chain| chain.config));
        Ok(networks)
    }

    /// Returns the plugins that run for a pod on `config`. `loopback` is among them only if the
    /// config names it, or this runtime calls it by itself.
    pub fn plugins_called_for(&self, config: &NetworkConfig) -> Vec<RequiredPlugin> {
        let mut needs = config.required_plugins();
        if self.runtime().is_ok_and(|runtime| !runtime.calls_loopback) {
            needs.retain(|need| need.name != LOOPBACK || !need.versions.is_empty());
        }
        needs
    }

    /// Returns the release of `program`, as it names it or else as our generation says. Many builds
    /// print "version unknown".
    pub fn release_of(&self, program: &Program) -> Option<Version> {
        if let Some(Ok(Some(release))) = self.snapshot.programs.releases.get_if_known(program) {
            return Some(release.clone());
        }
        let ours = self.generation.as_ref()?;
        let plugin = ours.files.get(&program.path)?.plugin()?;
        if ours.accepts_other_copy(&program.path) {
            return None;
        }
        let source = ours.sources.get(&plugin.origin)?;
        source.version.as_ref()?.parse().ok()
    }

    /// Returns true if we can tell which firewall programs the plugins will find. A distribution
    /// such as k3s brings its own.
    pub fn sees_firewall_tools(&self) -> bool {
        self.snapshot.sees_whole_node() && self.runtime().is_ok_and(|runtime| !runtime.is_embedded)
    }

    /// Returns the programs that the plugin of `interface` runs on this node to write firewall
    /// rules. With no back end named, the firewall plugin takes firewalld if that runs.
    pub fn firewall_tools(&self, interface: &Interface<'_>) -> Vec<&'static str> {
        let finds_firewalld = interface.plugin == "firewall"
            && interface.text("backend").is_none()
            && !interface.isolates_bridges()
            && ["/run/firewalld", "/run/firewalld.pid"]
                .iter()
                .any(|path| self.snapshot.exists(path));
        if finds_firewalld {
            Vec::new()
        } else {
            interface.firewall_tools()
        }
    }

    /// Returns the copy of the plugin `name` that the runtime calls, or `None` if it finds none.
    pub fn plugin(&self, name: &str) -> Result<Option<Program>> {
        chain::find_plugin(&self.snapshot, &self.runtime()?.bin_dirs, name)
    }

    /// Returns the directories in which the plugins of our own configs are looked for.
    ///
    /// Those are the runtime's, provided that it looks in our bin dir. Otherwise it is our bin dir,
    /// because such a runtime gets a warning of its own, and may be about to be pointed there.
    pub fn bin_dirs_for_our_configs(&self) -> Result<&[PathBuf]> {
        let bin_dirs = &self.runtime()?.bin_dirs;
        Ok(if bin_dirs.contains(&self.bin_dir) {
            bin_dirs
        } else {
            std::slice::from_ref(&self.bin_dir)
        })
    }

    /// Returns true if the plugin is declared, or is in our bin dir or one of the runtime's. A read
    /// error also gives true, because false would let us retire a config or forget an entry that
    /// uses it.
    pub fn is_installed(&self, name: &str) -> bool {
        let is_declared = self
            .generation
            .as_ref()
            .is_some_and(|generation| generation.plugin_named(name).is_some());
        is_declared
            || !matches!(self.snapshot.program(&self.bin_dir.join(name)), Ok(None))
            || !matches!(self.plugin(name), Ok(None))
    }

    /// Returns true if the plugin is in our bin dir, or has gone from there only a moment ago.
    fn was_lately_installed(&self, name: &str) -> bool {
        let recent = self
            .snapshot
            .reads
            .recent_plugins
            .get(&self.bin_dir.join(name));
        recent.is_ok_and(|is_recent| *is_recent)
    }

    /// Returns each config of our conf dir with its relation to our conflist. The result is empty
    /// if we have no conflist.
    pub fn classified_configs(&self) -> &ClassifiedConfigs {
        self.classified_configs
            .get_or_init(|| match &self.generation {
                Some(ours) if ours.conflist().is_some() => {
                    // The check for drift reports a conf dir that cannot be listed.
                    let files = self.load_order().unwrap_or_default();
                    foreign_configs::classify_configs(&self.snapshot, ours, &files, &|name| {
                        self.was_lately_installed(name) || self.is_installed(name)
                    })
                }
                _ => Vec::new(),
            })
    }

    /// Returns the configs of our conf dir in load order. The runtime is detected only if a config
    /// gets all its plugins from drop-ins, since only then does validity depend on the runtime.
    pub fn load_order(&self) -> Result<Vec<Rc<ConfigFile>>> {
        let files = self.snapshot.load_order(&self.conf_dir)?;
        if files.iter().any(|file| file.is_filled_by_drop_ins()) {
            chain::load_order(&self.snapshot, self.runtime()?, &self.conf_dir)
        } else {
            Ok(files)
        }
    }

    /// Returns the config at `path`, valid or invalid just as `load_order` would return it.
    pub fn config(&self, path: &Path) -> Rc<ConfigFile> {
        let file = self.snapshot.config(path);
        if file.is_filled_by_drop_ins()
            && let Ok(runtime) = self.runtime()
        {
            return chain::as_loaded(&self.snapshot, runtime, file);
        }
        file
    }

    /// Returns true if the runtime's own libcni handles this config of ours.
    ///
    /// The runtime must read our conf dir. A loaded Multus has a libcni of its own, so it gives
    /// false. The exception is thin Multus, which passes our conflist's version on to the runtime.
    pub fn is_run_by_runtime(&self, config: &DeclaredConfig) -> Result<bool> {
        if self.runtime()?.conf_dir != self.conf_dir {
            return Ok(false);
        }
        let loaded = self.loaded_configs()?.loaded.iter();
        let mut multuses = loaded.filter_map(|file| Multus::of(file.valid()?));
        Ok(multuses
            .all(|multus| config.is_conflist && matches!(multus.target(), MultusTarget::Copy(_))))
    }

    /// Returns a sentence if CRI-O's `cni_default_network` names another network than that of our
    /// conflist. Pods then never get ours, whatever the order of the files.
    pub fn other_default_network(&self) -> Option<String> {
        let (path, ours) = self.generation.as_ref()?.conflist()?;
        // Most nodes have no such setting, and then the runtime need not be detected.
        let installed = &self.snapshot.reads.runtimes.get(&()).ok()?.installations;
        installed
            .iter()
            .find(|runtime| runtime.default_network.is_some())?;
        let runtime = self.runtime().ok()?;
        let wanted = runtime.default_network.as_ref()?;
        (wanted != ours.network.name()).then(|| {
            format!(
                "cni_default_network in {} is {wanted:?}, so pods do not get {}; set it to {:?} or remove it, and restart CRI-O",
                runtime.default_network_file.display(),
                base_name(path),
                ours.network.name()
            )
        })
    }

    /// Returns true if the runtime would stop at `file`, and so never reach the config `later`,
    /// which sorts after it. Returns false if the runtime cannot be detected.
    pub fn stops_at(&self, file: &ConfigFile, later: &NetworkConfig) -> bool {
        self.runtime().is_ok_and(|runtime| {
            runtime.conf_dir == parent(&file.path)
                && selection::is_chosen_by_order(runtime, later)
                && !selection::skips_config(&self.snapshot, runtime, file)
        })
    }

    /// Returns the config that the runtime would use instead of our conflist once the stale configs
    /// are retired, and what kind of obstacle it is. Returns `None` if ours would be reached.
    pub fn shadowing_config(&self) -> Option<(&Rc<ConfigFile>, ShadowKind)> {
        let (_, ours) = self.generation.as_ref()?.conflist()?;
        let classified = self.classified_configs();
        // Most nodes have no shadowing config, and then the runtime need not be detected.
        if !classified
            .iter()
            .any(|(_, class)| matches!(class, ConfigClass::Shadowing(_)))
        {
            return None;
        }
        for (file, class) in classified {
            match class {
                ConfigClass::Stale(_) => {}
                ConfigClass::Front | ConfigClass::Shadowing(_)
                    if !self.stops_at(file, &ours.network) => {}
                ConfigClass::Shadowing(shadow) => return Some((file, *shadow)),
                _ => return None,
            }
        }
        None
    }

    /// Returns what keeps our configs from being published, or `None` if nothing does.
    pub fn wait_reason(&self) -> Result<Option<WaitReason>> {
        match self.template_wait_reason() {
            None => self.config_wait_reason(),
            wait => Ok(wait),
        }
    }

    /// Returns the vars file that our templates wait for, if it is still missing or empty.
    pub fn template_wait_reason(&self) -> Option<WaitReason> {
        let file = &self
            .generation
            .as_ref()?
            .pending_templates
            .as_ref()?
            .vars_file;
        (!self.snapshot.has_content(file)).then(|| WaitReason::Values(file.clone()))
    }

    /// Returns what the first publication of our configs waits for: the file that
    /// `--conflist-after` names, and then the end of any new bridge clash. Later publications never
    /// wait.
    ///
    /// A clash delays the publication instead of failing it, because a failure would keep flanneld
    /// from starting, and the node may yet be put right.
    pub fn config_wait_reason(&self) -> Result<Option<WaitReason>> {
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
            if let Some(clash) = self.snapshot.bridge_clash(&config.network)?
                && !self.has_clash_already(&clash)?
            {
                return Ok(Some(WaitReason::Clash(clash)));
            }
        }
        Ok(None)
    }

    /// Returns true if a network that is in use has this same clash, so that a new config with it
    /// makes nothing worse.
    pub fn has_clash_already(&self, clash: &BridgeClash) -> Result<bool> {
        for network in self.networks_in_use()? {
            if self.snapshot.bridge_clash(&network)?.as_ref() == Some(clash) {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Returns true if `path` is one of the generation's files.
    pub fn is_declared(&self, path: &Path) -> bool {
        self.generation
            .as_ref()
            .is_some_and(|generation| generation.files.contains_key(path))
    }
}

/// Why a config of ours is not published yet.
#[derive(Clone, Debug, PartialEq)]
pub enum WaitReason {
    /// It waits for the file that `--conflist-after` names.
    After(PathBuf),
    /// It waits for the vars file from which its template is filled in.
    Values(PathBuf),
    /// It waits for a link of the node to be out of its way.
    Clash(BridgeClash),
}

/// The text completes the sentence "it is not published ...".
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
