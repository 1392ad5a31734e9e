//! What a chain leaves on the node for each pod, and which of it a chain removes at DEL.
//!
//! This goes by the configs alone, so it also works where no trial can run or see firewall rules.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use serde_json::Value;
use strum::Display;

use super::config::{NetworkConfig, field, plugin_type};
use super::interface::{Interface, interfaces};
use super::subnet_file::SubnetFile;
use super::{FLANNEL, REFERENCE_PLUGINS};

/// Something that outlasts a pod unless DEL removes it. The text completes "their ... would stay".
#[derive(Clone, Debug, Display, Eq, Ord, PartialEq, PartialOrd)]
pub enum PodTrace {
    /// A lease of host-local, in this directory.
    #[strum(to_string = "leases")]
    Lease { dir: PathBuf },
    /// Whatever another vendor's plugin or IPAM plugin keeps for the pod.
    #[strum(to_string = "entries in {plugin}")]
    VendorState { plugin: String },
    /// These rules and the next are found by the network's name.
    #[strum(to_string = "host ports' forwarding rules")]
    HostPortRules { network: String },
    #[strum(to_string = "masquerading rules")]
    MasqueradeRules { network: String },
    #[strum(to_string = "firewall rules")]
    FirewallRules,
}

impl PodTrace {
    /// Returns true if the trace holds the pod's address, which then cannot be handed out again.
    pub fn holds_address(&self) -> bool {
        matches!(self, Self::Lease { .. } | Self::VendorState { .. })
    }
}

/// A pod, as far as it decides what its chain leaves behind.
pub struct AttachedPod<'a> {
    /// The config that the pod was set up with.
    pub config: &'a NetworkConfig,
    pub subnet_file: Option<&'a SubnetFile>,
    pub has_host_port: bool,
    /// Follows the symlinks to a directory, so that two names for it compare as equal.
    pub real_dir: &'a dyn Fn(&Path) -> PathBuf,
}

impl AttachedPod<'_> {
    /// Returns what stays on the node after DEL with `config`.
    pub fn traces_after_del(&self, config: &NetworkConfig) -> BTreeSet<PodTrace> {
        // flannel does not go by its config at DEL, but by what it saved at ADD.
        let saved_in = |config: &NetworkConfig| Some(field(config.flannel()?, "dataDir").cloned());
        let finds_saved = saved_in(config).is_some() && saved_in(config) == saved_in(self.config);
        let left_to_other_entries =
            self.traces_of(self.config, |entry| !(entry.is_flannel && finds_saved));
        let removed = self.traces_of(config, |entry| !entry.is_flannel);
        &left_to_other_entries - &removed
    }

    /// Returns what those entries of `config` that `counts` accepts make for this pod, which is
    /// also what they remove.
    fn traces_of(
        &self,
        config: &NetworkConfig,
        counts: impl Fn(&Interface<'_>) -> bool,
    ) -> BTreeSet<PodTrace> {
        let network = || config.name().to_owned();
        let mut traces = BTreeSet::new();
        let entries = config.plugins.iter();
        let entries = entries.zip(interfaces(config, self.subnet_file));
        for (index, (entry, interface)) in entries.enumerate() {
            if !counts(&interface) {
                continue;
            }
            traces.extend(self.address_trace(config, &interface));
            if interface.masquerades() {
                traces.insert(PodTrace::MasqueradeRules { network: network() });
            }
            match interface.plugin {
                "portmap" if self.has_host_port && takes_host_ports(entry) => {
                    traces.insert(PodTrace::HostPortRules { network: network() });
                }
                "firewall" => {
                    traces.insert(PodTrace::FirewallRules);
                }
                // Many chained plugins, such as a mesh's, keep nothing outside the pod.
                plugin if index == 0 && is_vendor_plugin(plugin) => {
                    let plugin = plugin.into();
                    traces.insert(PodTrace::VendorState { plugin });
                }
                _ => {}
            }
        }
        traces
    }

    /// Returns the trace that the IPAM plugin of `interface` leaves, if it leaves any.
    fn address_trace(&self, config: &NetworkConfig, interface: &Interface<'_>) -> Option<PodTrace> {
        match interface.ipam_plugin() {
            "" | "static" => None,
            "host-local" => Some(PodTrace::Lease {
                dir: (self.real_dir)(&config.lease_dir()),
            }),
            plugin => Some(PodTrace::VendorState {
                plugin: plugin.into(),
            }),
        }
    }
}

/// Returns true if `entry` declares the capability `portMappings`, without which the runtime passes
/// it no host ports.
pub fn takes_host_ports(entry: &Value) -> bool {
    plugin_type(entry) == "portmap"
        && field(entry, "capabilities").is_some_and(|given| given["portMappings"] == true)
}

/// Returns true if the plugin is a third party's: neither a reference plugin nor flannel.
pub fn is_vendor_plugin(name: &str) -> bool {
    name != FLANNEL && !REFERENCE_PLUGINS.contains(&name)
}
