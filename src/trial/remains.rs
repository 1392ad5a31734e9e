//! Finds what stays behind in the sandbox after the trial pod has been deleted.

use std::collections::BTreeSet;
use std::fs;
use std::net::IpAddr;

use super::adapt::{self, ChainEntry};
use super::pod::CONTAINER_ID;
use super::protocol::TrialSpec;
use crate::cni::NetworkConfig;
use crate::node::Netlink;
use crate::state::PodRemains;

/// Returns what is left of the pod that `entries` of `config` gave these `addresses`. Nothing else
/// has run in the sandbox, so every lease is the pod's.
pub fn find(
    spec: &TrialSpec,
    config: &NetworkConfig,
    entries: &[ChainEntry],
    addresses: &[IpAddr],
) -> BTreeSet<PodRemains> {
    let mut remains = BTreeSet::new();
    let as_called = config.with_plugins(entries.iter().map(|entry| entry.value.clone()).collect());
    let mut files = fs::read_dir(as_called.lease_dir())
        .into_iter()
        .flatten()
        .flatten();
    if files.any(|file| file.file_name().to_string_lossy().parse::<IpAddr>().is_ok()) {
        remains.insert(PodRemains::Leases);
    }

    if rules(spec).iter().any(|rules| names_pod(rules, addresses)) {
        remains.insert(PodRemains::Rules);
    }

    // bandwidth makes such a link for each pod, and it does not go with the pod's namespace.
    let network = Netlink::open().and_then(|netlink| netlink.network());
    if network.is_ok_and(|network| network.links.iter().any(|link| link.kind == "ifb")) {
        remains.insert(PodRemains::Links);
    }
    remains
}

/// Returns the rules as each firewall tool of the chain lists them. A plugin takes nft by itself if
/// there is no iptables.
fn rules(spec: &TrialSpec) -> Vec<String> {
    let for_host_port = spec.host_port.iter().flat_map(|port| &port.tools);
    let tools = BTreeSet::from_iter(spec.firewall_tools.iter().chain(for_host_port));
    let list = |tool: &String| match tool.as_str() {
        "nft" => adapt::output_of(tool, ["list", "ruleset"]),
        _ => adapt::output_of(&format!("{tool}-save"), []),
    };
    tools.into_iter().filter_map(list).collect()
}

/// Returns true if a rule has the pod's ID in its comment, or is about one of its `addresses`.
fn names_pod(rules: &str, addresses: &[IpAddr]) -> bool {
    let words = rules.split(|character: char| character.is_whitespace() || character == '/');
    let mut named = words.filter_map(|word| word.parse().ok());
    rules.contains(CONTAINER_ID) || named.any(|address| addresses.contains(&address))
}
