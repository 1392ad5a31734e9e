//! Where a Multus config sends pods.

use std::path::Path;

use serde_json::Value;

use super::config::{NetworkConfig, field, plugin_type};
use crate::sys::base_name;

/// The Multus entry of a config.
pub struct Multus<'a>(&'a Value);

/// The network that a pod gets first.
pub enum MultusTarget<'a> {
    /// Thin Multus embeds a copy, which it refreshes only when it restarts.
    Copy(NetworkConfig),
    /// Thick Multus opens this file, or the first in this directory, for each pod.
    Path(&'a Path),
    Name(&'a str),
    /// Its daemon has the answer in settings of its own.
    Unknown,
}

impl<'a> Multus<'a> {
    pub fn of(config: &'a NetworkConfig) -> Option<Self> {
        config
            .plugins
            .iter()
            .find(|plugin| matches!(plugin_type(plugin), "multus" | "multus-shim"))
            .map(Self)
    }

    pub fn plugin(&self) -> &'a str {
        plugin_type(self.0)
    }

    pub fn target(&self) -> MultusTarget<'a> {
        match field(self.0, "clusterNetwork").and_then(Value::as_str) {
            Some(path) if path.contains('/') => return MultusTarget::Path(Path::new(path)),
            Some(name) if !name.is_empty() => return MultusTarget::Name(name),
            _ => {}
        }
        let Some(copy) = field(self.0, "delegates").and_then(|delegates| delegates.get(0)) else {
            return MultusTarget::Unknown;
        };
        // A copy that is no valid config is nobody's network.
        NetworkConfig::of_either_form(copy.clone())
            .map_or(MultusTarget::Name(""), MultusTarget::Copy)
    }

    /// What it refers to: files, as its own container sees them, and networks by name.
    fn references(&self) -> impl Iterator<Item = &'a str> {
        let further = field(self.0, "defaultNetworks")
            .and_then(Value::as_array)
            .into_iter()
            .flatten();
        let single = ["clusterNetwork", "readinessindicatorfile"]
            .into_iter()
            .filter_map(|key| field(self.0, key));
        single.chain(further).filter_map(Value::as_str)
    }

    pub fn paths(&self) -> impl Iterator<Item = &'a Path> {
        self.references()
            .filter(|text| text.contains('/'))
            .map(Path::new)
    }

    /// Whether it looks for a config by this network's name.
    pub fn joins(&self, network: &str) -> bool {
        self.references().any(|name| name == network)
    }

    /// Whether it opens a config of this name. It mounts the conf dir where it likes, often below
    /// `/host`.
    pub fn opens(&self, name: &str) -> bool {
        self.paths().any(|path| base_name(path) == name)
    }
}
