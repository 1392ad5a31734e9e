//! Where a network keeps its leases, and which pods are on it.

use std::net::IpAddr;
use std::path::{Path, PathBuf};

use crate::cni::{NetworkConfig, field};
use crate::node::snapshot::{Attachment, Snapshot};
use crate::sys::{Result, parent};

const DEFAULT_DATA_DIR: &str = "/var/lib/cni/networks";

/// Returns the directory in which host-local records the addresses that it hands out for this
/// network.
pub fn lease_dir(config: &NetworkConfig) -> PathBuf {
    let mut named = config
        .plugins
        .iter()
        .filter_map(|plugin| field(field(plugin, "ipam")?, "dataDir")?.as_str());
    let data_dir = named
        .find(|dir| !dir.is_empty())
        .unwrap_or(DEFAULT_DATA_DIR);
    Path::new(data_dir).join(config.name())
}

/// Returns true if two networks keep their leases in one directory, so that neither hands out an
/// address that the other has.
pub fn share_leases(snapshot: &Snapshot, first: &NetworkConfig, second: &NetworkConfig) -> bool {
    snapshot.is_same_dir(&lease_dir(first), &lease_dir(second))
}

/// Returns the addresses that host-local has handed out on this network.
pub fn leases(snapshot: &Snapshot, config: &NetworkConfig) -> Result<Vec<IpAddr>> {
    let names = snapshot.reads.names.get(&lease_dir(config))?;
    Ok(names
        .iter()
        .filter_map(|name| name.to_str()?.parse().ok())
        .collect())
}

/// Returns how many pods the runtime may yet tear down on a network: the number of its entries in
/// libcni's cache, or of its leases, whichever is greater.
pub fn count_pods_on(snapshot: &Snapshot, config: &NetworkConfig) -> Result<usize> {
    let attachments = snapshot.reads.attachments.get(&())?;
    let attached = attachments
        .iter()
        .filter(|attachment| attachment.network == config.name());
    Ok(attached.count().max(leases(snapshot, config)?.len()))
}

/// Returns the entries of libcni's cache, except those whose network namespace is gone, as after a
/// crash. A namespace in a directory that this process cannot see does not count as gone.
pub fn running_pods(snapshot: &Snapshot) -> Result<Vec<&Attachment>> {
    let is_visible =
        |namespace: &Path| snapshot.sees_whole_node() || snapshot.exists(parent(namespace));
    let is_gone = |attachment: &Attachment| {
        attachment.is_namespace_missing && attachment.namespace.as_deref().is_some_and(is_visible)
    };
    let attachments = snapshot.reads.attachments.get(&())?;
    Ok(attachments
        .iter()
        .filter(|attachment| !is_gone(attachment))
        .collect())
}

/// Returns true if a running pod is attached to the network of this name. An unreadable cache gives
/// false.
pub fn any_pod_runs_on(snapshot: &Snapshot, network: &str) -> bool {
    running_pods(snapshot).is_ok_and(|pods| pods.iter().any(|pod| pod.network == network))
}

/// Returns true if containers outside Kubernetes, such as podman's, may be on the network of this
/// name. An unreadable cache gives true.
pub fn may_serve_other_containers(snapshot: &Snapshot, network: &str) -> bool {
    let is_outside_kubernetes = |pod: &&Attachment| pod.pod.is_none() && pod.network == network;
    running_pods(snapshot).map_or(true, |pods| pods.iter().any(is_outside_kubernetes))
}
