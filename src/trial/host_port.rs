//! How portmap would give a pod a host port on this node.

use serde_json::Value;

use super::protocol::{HostPort, TrialSpec};
use crate::cni::{NetworkConfig, SubnetFile, field, interfaces, plugin_type};
use crate::node::{Runtime, Snapshot};

/// Tells the trial about `entry`, which is the config's portmap.
pub fn add(
    snapshot: &Snapshot,
    runtime: &Runtime,
    config: &NetworkConfig,
    entry: &Value,
    subnet_file: Option<&SubnetFile>,
    job: &mut TrialSpec,
) {
    let named = field(entry, "backend").and_then(Value::as_str);
    let backend = named.unwrap_or_else(|| default_backend(snapshot, entry));
    job.portmap_backend = named.is_none().then(|| backend.into());

    let names_a_set = |word: &str| word.contains("--match-set") || word.contains('@');
    if !is_capable(entry) || !runtime.passes_host_ports() || conditions(entry).any(names_a_set) {
        return job.unexamined.push("host ports".into());
    }

    let mut tools = Vec::new();
    if backend == "nftables" {
        tools.push("nft".into());
    }
    // Before v1.6.0 it uses iptables, whatever it is told.
    if backend != "nftables" || snapshot.has_tool("iptables") {
        tools.push("iptables".into());
        let all = interfaces(config, subnet_file);
        let mut ranges = all.iter().flat_map(|it| it.range_sets().concat());
        tools.extend(
            ranges
                .any(|it| it.gateway.is_ipv6())
                .then(|| "ip6tables".into()),
        );
    }
    let mark_chain = mark_chain(entry).map(String::from);
    job.host_port = Some(HostPort { tools, mark_chain });
}

/// The chain of another program that portmap's rules jump to, if pods can have host ports.
pub fn portmap_mark_chain<'a>(
    snapshot: &Snapshot,
    runtime: &Runtime,
    config: &'a NetworkConfig,
) -> Option<&'a str> {
    let entry = config
        .plugins
        .iter()
        .find(|it| plugin_type(it) == "portmap")?;
    let chain = mark_chain(entry)?;
    let named = field(entry, "backend").and_then(Value::as_str);
    let is_used = is_capable(entry)
        && runtime.passes_host_ports()
        && field(entry, "snat") != Some(&Value::Bool(false))
        && named.unwrap_or_else(|| default_backend(snapshot, entry)) == "iptables";
    is_used.then_some(chain)
}

fn is_capable(entry: &Value) -> bool {
    field(entry, "capabilities").is_some_and(|all| all["portMappings"] == true)
}

fn mark_chain(entry: &Value) -> Option<&str> {
    field(entry, "externalSetMarkChain")?.as_str()
}

/// portmap takes nftables only on a node that has `nft` and no `iptables`. Where the node's tools
/// are out of sight, the config's own conditions show which it was written for.
fn default_backend(snapshot: &Snapshot, entry: &Value) -> &'static str {
    let is_nftables = if snapshot.is_whole_node() {
        !snapshot.has_tool("iptables") && snapshot.has_tool("nft")
    } else {
        conditions(entry)
            .next()
            .is_some_and(|word| !word.starts_with(['-', '!']))
    };
    if is_nftables { "nftables" } else { "iptables" }
}

fn conditions(entry: &Value) -> impl Iterator<Item = &str> {
    let lists = ["conditionsV4", "conditionsV6"].map(|key| field(entry, key)?.as_array());
    lists
        .into_iter()
        .flatten()
        .flatten()
        .filter_map(Value::as_str)
}
