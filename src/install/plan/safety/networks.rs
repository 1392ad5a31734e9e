//! Finds the networks in use that a change touches, whoever wrote their configs, each as new pods
//! get it before and after the change.

use std::path::Path;

use super::Comparison;
use crate::cni::Multus;
use crate::node::{self, Analysis, Chain, ConfigContent, ConfigFile, RESULTS_DIR, Teardown};
use crate::state::DeclaredConfig;
use crate::sys::{Result, base_name};

/// One network, on both sides of a change.
pub struct NetworkChange<'a> {
    /// The chain that these pods get now, or `None` if they get none.
    pub before: Option<Chain>,
    /// The chain that they will get, or `None` if they will get none.
    pub after: Option<Chain>,
    /// Set if `after` is a config of ours.
    pub declared: Option<&'a DeclaredConfig>,
    /// True if every pod joins this network, and false if a pod has to ask for it.
    pub is_for_every_pod: bool,
    /// True if nothing but its running pods shows that the network is in use.
    pub is_known_by_pods: bool,
}

impl NetworkChange<'_> {
    /// Returns what messages call the chain that pods will get: its file's name, if it has a file.
    pub fn label(&self) -> String {
        match self.after.as_ref().or(self.before.as_ref()) {
            Some(chain) if chain.path == Path::new(RESULTS_DIR) => {
                format!("the network {:?}", chain.config.name())
            }
            chain => chain
                .map(|chain| base_name(&chain.path))
                .unwrap_or_default(),
        }
    }

    /// Returns true if pods get the same config on both sides.
    pub fn keeps_config(&self) -> bool {
        let configs =
            [&self.before, &self.after].map(|side| side.as_ref().map(|chain| &chain.config));
        configs[0] == configs[1]
    }

    /// Returns true if pods get their config from the same file on both sides.
    pub fn keeps_file(&self) -> bool {
        let paths = [&self.before, &self.after].map(|side| side.as_ref().map(|chain| &chain.path));
        paths[0] == paths[1]
    }

    fn leads_to(&self, path: &Path) -> bool {
        self.after.as_ref().is_some_and(|chain| chain.path == path)
    }
}

/// Returns the networks in use whose config or plugins the plan changes.
///
/// 1. The networks that every pod joins are paired by their place in the runtime's list.
/// 2. Each config of ours is paired with the config that it takes over from.
/// 3. Any other network in use is paired with itself, since only its plugins can change.
pub fn touched_by<'a>(comparison: &Comparison<'a>) -> Result<Vec<NetworkChange<'a>>> {
    let Comparison {
        plan,
        before,
        after,
        ..
    } = comparison;
    let mut networks = Vec::new();
    let mut old = default_chains(before)?.into_iter();
    let mut new = default_chains(after)?.into_iter();
    loop {
        let (before, after) = (old.next(), new.next());
        if before.is_none() && after.is_none() {
            break;
        }
        networks.push(NetworkChange {
            before,
            after,
            declared: None,
            is_for_every_pod: true,
            is_known_by_pods: false,
        });
    }

    for (path, config) in plan.target.configs() {
        match networks.iter_mut().find(|network| network.leads_to(path)) {
            Some(network) => network.declared = Some(config),
            None => networks.push(declared_network(comparison, path, config)?),
        }
    }

    // Thin Multus has two chains in one file: its own, and its copy of the default network.
    for other in other_networks_in_use(comparison)? {
        let is_covered = other.after.as_ref().is_some_and(|chain| {
            let has_own_file =
                chain.path != Path::new(RESULTS_DIR) && Multus::of(&chain.config).is_none();
            has_own_file && networks.iter().any(|network| network.leads_to(&chain.path))
        });
        if !is_covered {
            networks.push(other);
        }
    }

    let mut touched = Vec::new();
    for network in networks {
        if is_touched(comparison, &network)? {
            touched.push(network);
        }
    }
    Ok(touched)
}

/// Returns the chains that the runtime gives every pod, with Multus replaced by what it leads to.
/// Fails if trouble of the machine hides a config that may be one of them.
fn default_chains(side: &Analysis) -> Result<Vec<Chain>> {
    let live = side.live_chains()?;
    let is_live = |path: &Path| live.iter().any(|chain| chain.path == path);
    let files = side.loaded_configs()?.files.iter();
    for file in files.take_while(|file| !is_live(&file.path)) {
        if let ConfigContent::Unreadable(error) = &file.content
            && error.is_resource_error()
        {
            return Err(error.clone());
        }
    }
    let is_loaded = !side.loaded_chains()?.is_empty();
    Ok(if is_loaded && !side.runtime()?.picks_by_name {
        live
    } else {
        Vec::new()
    })
}

/// Pairs a config of ours that is not among the default chains, as when it is a further network or
/// still waits, with what its pods would get now.
fn declared_network<'a>(
    comparison: &Comparison<'a>,
    path: &Path,
    config: &'a DeclaredConfig,
) -> Result<NetworkChange<'a>> {
    let Comparison {
        plan,
        before,
        after,
        ..
    } = comparison;
    let runtime = after.runtime()?;
    let is_for_every_pod = config.is_conflist
        && !runtime.picks_by_name
        && runtime.conf_dir == plan.target.conf_dir
        && after.shadowing_config().is_none();
    let predecessor = if is_for_every_pod {
        default_chains(before)?.into_iter().next()
    } else {
        let has_its_name = |file: &ConfigFile| {
            file.valid()
                .is_some_and(|other| other.name() == config.network.name())
        };
        let files = before.load_order()?;
        let namesake = files.iter().find(|file| has_its_name(file));
        namesake.map_or(Ok(None), |file| chain_of(before, file))?
    };

    let published = plan.published.get(path).unwrap_or(&config.network);
    let file = ConfigFile::new(path, ConfigContent::Valid(published.clone()));
    Ok(NetworkChange {
        before: predecessor,
        after: chain_of(after, &file)?,
        declared: Some(config),
        is_for_every_pod,
        is_known_by_pods: false,
    })
}

/// Returns the networks that the runtime or Multus loads now, and those that pods are on. A config
/// that is built into its runtime, or defined in the cluster, is known only from the pods' cache.
fn other_networks_in_use<'a>(comparison: &Comparison<'a>) -> Result<Vec<NetworkChange<'a>>> {
    let Comparison { before, after, .. } = comparison;
    let selection = before.loaded_configs()?;
    let in_effect = selection.in_effect();
    let multuses = in_effect
        .iter()
        .filter_map(|file| Multus::of(file.valid()?));
    let multuses = Vec::from_iter(multuses.filter(|multus| before.is_installed(multus.plugin())));

    let mut networks = Vec::new();
    for file in &selection.files {
        let Some(chain) = chain_of(before, file)? else {
            continue;
        };
        let name = chain.config.name();
        let is_for_every_pod = multuses
            .iter()
            .any(|multus| multus.refers_to_file(&file.name()) || multus.refers_to_network(name));
        let is_loaded = is_for_every_pod || in_effect.iter().any(|loaded| loaded.path == file.path);
        let successor = chain_of(after, &after.config(&file.path))?;
        let is_in_use = is_loaded || comparison.has_pods_on(name);
        if is_in_use && (successor.is_some() || is_for_every_pod) {
            networks.push(NetworkChange {
                before: Some(chain),
                after: successor,
                declared: None,
                is_for_every_pod,
                is_known_by_pods: !is_loaded,
            });
        }
    }

    for pods in &comparison.pods {
        let may_be_built_in = pods.is_running && pods.teardown != Teardown::LoadedConfig;
        if may_be_built_in
            && !pods.is_loopback()
            && before.config_named(pods.config.name())?.is_none()
        {
            let chain = Chain::without_drop_ins(Path::new(RESULTS_DIR), pods.config.clone());
            networks.push(NetworkChange {
                before: Some(chain.clone()),
                after: Some(chain),
                declared: None,
                is_for_every_pod: false,
                is_known_by_pods: true,
            });
        }
    }
    Ok(networks)
}

fn chain_of(side: &Analysis, file: &ConfigFile) -> Result<Option<Chain>> {
    node::runtime_chain(&side.snapshot, side.runtime()?, file)
}

/// Returns true if the plan does more to this network than repair it.
fn is_touched(comparison: &Comparison<'_>, network: &NetworkChange<'_>) -> Result<bool> {
    let is_declared_anew = network.declared.is_some()
        && network
            .after
            .iter()
            .any(|chain| comparison.plan.declares_anew(&chain.path));
    let changes_config = !network.keeps_config() && comparison.changes_configs();
    if is_declared_anew || changes_config {
        return Ok(true);
    }
    let bin_dirs = [
        &comparison.after.runtime()?.bin_dirs[..],
        std::slice::from_ref(&comparison.after.bin_dir),
    ]
    .concat();
    let chains = network.before.iter().chain(&network.after);
    let mut needs = chains.flat_map(|chain| comparison.after.plugins_of(chain));
    Ok(needs.any(|need| comparison.step_for_plugin(&need.name, &bin_dirs).is_some()))
}
