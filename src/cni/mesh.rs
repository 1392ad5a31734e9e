//! Handles the entries that a service mesh adds to the chain of our conflist. They are taken out
//! before the file is compared with ours, and put back when we publish a new one.

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::config::{NetworkConfig, plugin_type};
use crate::sys::Globs;

/// The plugin types that are known to add themselves to another network's chain.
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
    /// The entry of ours that follows this one: its type, and its index among the entries of that
    /// type. `None` means that no entry of ours follows.
    pub before: Option<(String, usize)>,
}

/// Returns true if the plugin type `name` is a known mesh, or matches `also_chained`, which is the
/// setting `--keep-chained`.
pub fn is_mesh(name: &str, also_chained: &Globs) -> bool {
    MESHES.contains(&name) || also_chained.matches(name)
}

/// Splits `found` into the config without mesh entries, and those entries. A type that `ours`
/// declares itself does not count as a mesh entry.
///
/// If `found` starts with a mesh's plugin, it is that mesh's own network and is returned whole,
/// unless the rest of its chain is exactly that of `ours`.
pub fn split_mesh_entries(
    found: &NetworkConfig,
    ours: Option<&NetworkConfig>,
    also_chained: &Globs,
) -> (NetworkConfig, Vec<MeshEntry>) {
    let is_declared = |name: &str| ours.is_some_and(|ours| ours.types().any(|own| own == name));
    let is_chained = |name: &str| is_mesh(name, also_chained) && !is_declared(name);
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
    let starts_with_mesh = found.types().next().is_some_and(is_chained);
    if starts_with_mesh && ours.is_none_or(|ours| ours.plugins != own) {
        return (found.clone(), Vec::new());
    }
    (found.with_plugins(own), chained)
}

/// Returns the mesh entries in `found`, if `found` is some version of `ours`.
///
/// An empty list means that `found` is exactly `ours`, so the mesh has removed any entries that it
/// had. `None` means that `found` says nothing about them: it is another network, or a different
/// version of ours with no mesh entries.
pub fn mesh_entries_on(
    found: &NetworkConfig,
    ours: &NetworkConfig,
    also_chained: &Globs,
) -> Option<Vec<MeshEntry>> {
    let (own, chained) = split_mesh_entries(found, Some(ours), also_chained);
    let is_our_network = own.name() == ours.name() || own.types().next() == ours.types().next();
    (own == *ours || (is_our_network && !chained.is_empty())).then_some(chained)
}

/// Returns `ours` with the mesh entries put back. Each goes in front of the entry that followed it,
/// or at the end if that entry is gone.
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
