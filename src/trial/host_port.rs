//! Works out how portmap would give a pod a host port on this node.

use serde_json::Value;

use super::protocol::{HostPort, TrialSpec};
use super::spec::TrialCandidate;
use crate::cni::{self, NetworkConfig, SubnetFile, field, plugin_type, takes_host_ports};
use crate::node::{Runtime, Snapshot};

/// Adds to `spec` the back end and the firewall tools that the portmap `entry` would use.
///
/// Host ports are noted as unexamined instead if the runtime would pass portmap none, or if its
/// conditions name an address set, which the sandbox does not have.
pub fn add_to_spec(candidate: &TrialCandidate<'_>, entry: &Value, spec: &mut TrialSpec) {
    let TrialCandidate {
        snapshot,
        runtime,
        config,
        ..
    } = *candidate;
    let named = field(entry, "backend").and_then(Value::as_str);
    let backend = named.unwrap_or_else(|| default_backend(snapshot, entry));
    spec.portmap_backend = named.is_none().then(|| backend.into());

    let names_a_set = |word: &str| word.contains("--match-set") || word.contains('@');
    let can_try_host_port = candidate.asks_for_host_port
        && takes_host_ports(entry)
        && runtime.passes_host_ports()
        && !conditions(entry).any(names_a_set);
    if !can_try_host_port {
        spec.unexamined.push("host ports".into());
        return;
    }

    let mut tools = Vec::new();
    if backend == "nftables" {
        tools.push("nft".into());
    }
    // Before v1.6.0 portmap uses iptables, whichever back end it is told to use.
    if backend != "nftables" || snapshot.has_tool("iptables") {
        tools.push("iptables".into());
        let subnet_file = cni::subnet_file_path(config)
            .and_then(|path| SubnetFile::parse(spec.files.get(&path)?).ok());
        let ranges = config.ranges(subnet_file.as_ref());
        if ranges.iter().any(|range| range.gateway.is_ipv6()) {
            tools.push("ip6tables".into());
        }
    }
    let mark_chain = mark_chain(entry).map(String::from);
    spec.host_port = Some(HostPort { tools, mark_chain });
}

/// Returns the iptables chain of another program that portmap's rules will jump to. Returns `None`
/// if `config` names no such chain, or if portmap would not use it on this node.
pub fn portmap_mark_chain<'a>(
    snapshot: &Snapshot,
    runtime: &Runtime,
    config: &'a NetworkConfig,
) -> Option<&'a str> {
    let entry = config
        .plugins
        .iter()
        .find(|entry| plugin_type(entry) == "portmap")?;
    let chain = mark_chain(entry)?;
    let named = field(entry, "backend").and_then(Value::as_str);
    let is_used = takes_host_ports(entry)
        && runtime.passes_host_ports()
        && field(entry, "snat") != Some(&Value::Bool(false))
        && named.unwrap_or_else(|| default_backend(snapshot, entry)) == "iptables";
    is_used.then_some(chain)
}

/// Returns the chain that the portmap `entry` names as its `externalSetMarkChain`.
fn mark_chain(entry: &Value) -> Option<&str> {
    field(entry, "externalSetMarkChain")?.as_str()
}

/// Returns the back end that portmap picks if `entry` names none.
///
/// portmap takes nftables only on a node that has `nft` and no `iptables`. If we cannot see the
/// node's tools, the syntax of the entry's conditions shows which back end it was written for.
fn default_backend(snapshot: &Snapshot, entry: &Value) -> &'static str {
    let is_nftables = if snapshot.sees_whole_node() {
        !snapshot.has_tool("iptables") && snapshot.has_tool("nft")
    } else {
        conditions(entry)
            .next()
            .is_some_and(|word| !word.starts_with(['-', '!']))
    };
    if is_nftables { "nftables" } else { "iptables" }
}

/// Returns the words of the portmap entry's `conditionsV4` and `conditionsV6`.
fn conditions(entry: &Value) -> impl Iterator<Item = &str> {
    let lists = ["conditionsV4", "conditionsV6"].map(|key| field(entry, key)?.as_array());
    lists
        .into_iter()
        .flatten()
        .flatten()
        .filter_map(Value::as_str)
}
