//! Who will yet call which plugin: the configs that new pods get, and the pods that are attached.

use std::path::{Path, PathBuf};

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::Value;

use crate::cni::{self, Multus, NetworkConfig, RequiredPlugin};
use crate::node::{self, Analysis, Chain, ConfigFile, RESULTS_DIR, Snapshot};
use crate::sys::Result;

/// Where Multus has libcni keep the results of its delegates. Most of those networks are defined in
/// the cluster, and this is their only trace on the node.
const MULTUS_RESULTS_DIR: &str = "/var/lib/cni/multus/results";

pub struct PluginUse {
    pub need: RequiredPlugin,
    pub user: PluginUser,
}

#[derive(Clone)]
pub enum PluginUser {
    Config(PathBuf),
    /// Those on the network of this name, when they are torn down.
    Pods(String),
}

/// The configs come first. `live` are the node's live chains.
pub fn of_plugins(analysis: &Analysis, live: &[Chain]) -> Result<Vec<PluginUse>> {
    let (snapshot, selection) = (&analysis.snapshot, analysis.loaded_configs()?);
    let mut uses = Vec::new();
    let mut add = |config: &NetworkConfig, user: PluginUser| {
        let needs = config.required_plugins().into_iter();
        uses.extend(needs.map(|need| PluginUse {
            need,
            user: user.clone(),
        }));
    };
    for chain in live {
        add(&chain.config, PluginUser::Config(chain.path.clone()));
    }

    // A live chain lacks Multus itself, its further networks, and the drop-ins that are in doubt.
    let in_effect = selection.in_effect();
    let is_used = |file: &ConfigFile, config: &NetworkConfig| {
        let mut multuses = in_effect
            .iter()
            .filter_map(|front| Multus::of(front.valid()?));
        in_effect.iter().any(|front| front.path == file.path)
            || multuses.any(|multus| {
                multus.refers_to_file(&file.name()) || multus.refers_to_network(config.name())
            })
    };
    let mut idle = Vec::new();
    for file in &selection.files {
        let Some(chain) = node::runtime_chain(snapshot, analysis.runtime()?, file)? else {
            continue;
        };
        let most = node::chain_with_all_drop_ins(snapshot, file)?
            .filter(|most| chain.is_in_doubt && *most != chain);
        let Chain { path, config, .. } = most.unwrap_or(chain);
        if is_used(file, &config) {
            add(&config, PluginUser::Config(path));
        } else {
            idle.push(config);
        }
    }

    for config in idle {
        if node::count_pods_on(snapshot, &config)? > 0 {
            add(&config, PluginUser::Pods(config.name().into()));
        }
    }
    for config in cached_configs(snapshot)? {
        add(&config, PluginUser::Pods(config.name().into()));
    }
    Ok(uses)
}

/// The configs that pods were set up with. CRI-O and Multus tear a pod down by that one, whatever
/// the conf dir holds by then.
fn cached_configs(snapshot: &Snapshot) -> Result<Vec<NetworkConfig>> {
    let mut paths = Vec::new();
    for dir in [RESULTS_DIR, MULTUS_RESULTS_DIR] {
        paths.extend(snapshot.paths_in(Path::new(dir))?);
    }
    // All are asked for before the first error, so that they are read in one go.
    let results: Vec<_> = paths.iter().map(|path| snapshot.content(path)).collect();

    let mut configs = Vec::new();
    for result in results {
        if let Some(config) = result?.as_deref().and_then(config_in)
            && !configs.contains(&config)
        {
            configs.push(config);
        }
    }
    Ok(configs)
}

/// `None` for a file that a crash has left empty or cut short.
fn config_in(result: &[u8]) -> Option<NetworkConfig> {
    let result: Value = serde_json::from_slice(result).ok()?;
    let text = BASE64_STANDARD.decode(result["config"].as_str()?).ok()?;
    let value = cni::parse_json_within(&text, cni::MAX_FOREIGN_VALUES).ok()?;
    NetworkConfig::from_list_or_single(value).ok()
}
