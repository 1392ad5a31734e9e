//! Entries that a service mesh chains into our conflist: taken out to compare, put back to publish.

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::config::{NetworkConfig, plugin_type};
use crate::sys::Globs;

const MESHES: &[&str] = &[
    "istio-cni",
    "linkerd-cni",
    "kuma-cni",
    "consul-cni",
    "kmesh-cni",
    "cilium-cni",
];

/// An entry that someone else added to our conflist, and its place.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub struct MeshEntry {
    pub entry: Value,
    /// The type of the entry of ours that follows it, and which one of that type, from 0.
    pub before: Option<(String, usize)>,
}

pub fn is_mesh(name: &str, also: &Globs) -> bool {
    MESHES.contains(&name) || also.matches(name)
}

/// Splits `found` into its own part and the chained entries. A type that `ours` declares is not
/// chained.
pub fn split_mesh_entries(
    found: &NetworkConfig,
    ours: Option<&NetworkConfig>,
    also: &Globs,
) -> (NetworkConfig, Vec<MeshEntry>) {
    let is_declared = |name: &str| ours.is_some_and(|ours| ours.types().any(|own| own == name));
    let is_chained = |name: &str| is_mesh(name, also) && !is_declared(name);
    let mut own: Vec<Value> = Vec::new();
    let mut chained: Vec<MeshEntry> = Vec::new();
    for plugin in &found.plugins {
        let name = plugin_type(plugin);
        if is_chained(name) {
            chained.push(MeshEntry {
                entry: plugin.clone(),
                before: None,
            });
            continue;
        }
        let occurrence = own
            .iter()
            .filter(|earlier| plugin_type(earlier) == name)
            .count();
        for unplaced in chained.iter_mut().filter(|entry| entry.before.is_none()) {
            unplaced.before = Some((name.into(), occurrence));
        }
        own.push(plugin.clone());
    }

    // With nothing before it to be chained to, such a plugin is the network itself.
    let leads = found.types().next().is_some_and(is_chained);
    if leads && ours.is_none_or(|ours| ours.plugins != own) {
        return (found.clone(), Vec::new());
    }
    (found.with_plugins(own), chained)
}

/// The entries that `found` chains to some version of `ours`. Another network says nothing about
/// them, while ours without any means that their owner has removed them.
pub fn mesh_entries_on(
    found: &NetworkConfig,
    ours: &NetworkConfig,
    also: &Globs,
) -> Option<Vec<MeshEntry>> {
    let (own, chained) = split_mesh_entries(found, Some(ours), also);
    let is_our_network = own.name() == ours.name() || own.types().next() == ours.types().next();
    (own == *ours || (is_our_network && !chained.is_empty())).then_some(chained)
}

/// Puts each entry back in front of the one that followed it, else at the end.
pub fn merge_mesh_entries(ours: &NetworkConfig, chained: &[MeshEntry]) -> NetworkConfig {
    let mut plugins = ours.plugins.clone();
    for MeshEntry { entry, before } in chained {
        let place = before.as_ref().and_then(|(name, occurrence)| {
            plugins
                .iter()
                .enumerate()
                .filter(|(_, plugin)| plugin_type(plugin) == name)
                .nth(*occurrence)
                .map(|(index, _)| index)
        });
        plugins.insert(place.unwrap_or(plugins.len()), entry.clone());
    }
    ours.with_plugins(plugins)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn config(types: &[&str]) -> NetworkConfig {
        let plugins: Vec<Value> = types
            .iter()
            .map(|name| serde_json::json!({"type": name}))
            .collect();
        NetworkConfig::load(
            serde_json::json!({"name": "n", "plugins": plugins})
                .to_string()
                .as_bytes(),
            true,
        )
        .unwrap()
    }

    #[test]
    fn entries_keep_their_place_when_our_config_changes() {
        let found = config(&["flannel", "tuning", "kuma-cni", "tuning", "istio-cni"]);
        let (own, chained) = split_mesh_entries(&found, None, &Globs::default());
        assert_eq!(merge_mesh_entries(&own, &chained), found);
        let grown = config(&["flannel", "tuning", "tuning", "portmap"]);
        assert_eq!(
            merge_mesh_entries(&grown, &chained),
            config(&[
                "flannel",
                "tuning",
                "kuma-cni",
                "tuning",
                "portmap",
                "istio-cni"
            ])
        );
    }

    #[test]
    fn a_mesh_plugin_that_leads_another_chain_is_that_network() {
        let (ours, cilium) = (
            config(&["flannel", "portmap"]),
            config(&["cilium-cni", "portmap"]),
        );
        assert_eq!(mesh_entries_on(&cilium, &ours, &Globs::default()), None);
        assert_eq!(
            split_mesh_entries(&cilium, None, &Globs::default()),
            (cilium, Vec::new())
        );
    }

    #[test]
    fn a_mesh_that_we_declare_is_our_own() {
        let ours = config(&["flannel", "istio-cni"]);
        assert_eq!(
            split_mesh_entries(&ours, Some(&ours), &Globs::default()),
            (ours, Vec::new())
        );
    }
}
