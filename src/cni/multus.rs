//! Reads from a Multus config which networks and files it sends pods to.

use std::path::{Path, PathBuf};

use serde_json::Value;

use super::config::{NetworkConfig, field, plugin_type};
use crate::sys::base_name;

/// The Multus entry of a config.
pub struct Multus<'a>(&'a Value);

/// How a Multus entry refers to its default network, which is the one that a pod gets first.
pub enum MultusTarget<'a> {
    /// Thin Multus embeds a copy, which it refreshes only when it restarts.
    Copy(NetworkConfig),
    /// Thick Multus opens this file, or the first in this directory, for each pod.
    Path(&'a Path),
    /// Multus looks the network up by this name.
    Name(&'a str),
    /// The config does not say, because the Multus daemon has the answer in settings of its own.
    Unknown,
}

impl<'a> Multus<'a> {
    /// Finds the first Multus entry in `config`, if it has one.
    pub fn of(config: &'a NetworkConfig) -> Option<Self> {
        config
            .plugins
            .iter()
            .find(|plugin| matches!(plugin_type(plugin), "multus" | "multus-shim"))
            .map(Self)
    }

    /// Returns the entry's type: `multus` or `multus-shim`.
    pub fn plugin(&self) -> &'a str {
        plugin_type(self.0)
    }

    /// Returns the socket over which thick Multus hands each pod to its daemon. Thin Multus has
    /// none.
    pub fn daemon_socket(&self) -> Option<PathBuf> {
        let dir = field(self.0, "daemonSocketDir").and_then(Value::as_str);
        let dir = dir.filter(|dir| !dir.is_empty()).unwrap_or("/run/multus");
        (self.plugin() == "multus-shim").then(|| Path::new(dir).join("multus.sock"))
    }

    /// Returns the default network: `clusterNetwork` if that is set, else the first of `delegates`.
    pub fn target(&self) -> MultusTarget<'a> {
        match field(self.0, "clusterNetwork").and_then(Value::as_str) {
            Some(path) if path.contains('/') => return MultusTarget::Path(Path::new(path)),
            Some(name) if !name.is_empty() => return MultusTarget::Name(name),
            _ => {}
        }
        let Some(copy) = field(self.0, "delegates").and_then(|delegates| delegates.get(0)) else {
            return MultusTarget::Unknown;
        };
        // A copy that is no valid config gets the empty name, which matches no network.
        NetworkConfig::from_list_or_single(copy.clone())
            .map_or(MultusTarget::Name(""), MultusTarget::Copy)
    }

    /// Returns the paths and network names in `clusterNetwork`, `readinessindicatorfile` and
    /// `defaultNetworks`.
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

    /// Returns the paths that the entry refers to, as the Multus container sees them.
    pub fn paths(&self) -> impl Iterator<Item = &'a Path> {
        self.references()
            .filter(|text| text.contains('/'))
            .map(Path::new)
    }

    /// Returns true if the entry refers to a network by the name `network`.
    pub fn refers_to_network(&self, network: &str) -> bool {
        self.references().any(|name| name == network)
    }

    /// Returns true if the entry refers to a file called `name`, in any directory. Directories are
    /// not compared, because Multus mounts the conf dir where it likes, often below `/host`.
    pub fn refers_to_file(&self, name: &str) -> bool {
        self.paths().any(|path| base_name(path) == name)
    }
}
