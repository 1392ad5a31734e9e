//! Where a network keeps its leases, and which pods are on it.

use std::net::IpAddr;
use std::path::{Path, PathBuf};

use crate::cni::{NetworkConfig, field};
use crate::node::snapshot::{Attachment, Snapshot};
use crate::sys::{Result, parent};

const DEFAULT_DATA_DIR: &str = "/var/lib/cni/networks";

/// Where host-local notes the addresses that it hands out for this network.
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

/// Whether each knows of the addresses that the other has handed out.
pub fn share_leases(snapshot: &Snapshot, a: &NetworkConfig, b: &NetworkConfig) -> bool {
    snapshot.is_same_dir(&lease_dir(a), &lease_dir(b))
}

pub fn leases(snapshot: &Snapshot, config: &NetworkConfig) -> Result<Vec<IpAddr>> {
    let names = snapshot.reads.names.get(&lease_dir(config))?;
    Ok(names
        .iter()
        .filter_map(|name| name.to_str()?.parse().ok())
        .collect())
}

/// How many pods the runtime may yet tear down on a network, by whichever trace shows more.
pub fn count_pods_on(snapshot: &Snapshot, config: &NetworkConfig) -> Result<usize> {
    let attachments = snapshot.reads.attachments.get(&())?;
    let attached = attachments.iter().filter(|it| it.network == config.name());
    Ok(attached.count().max(leases(snapshot, config)?.len()))
}

/// Without those whose network namespace is gone, as after a crash. One that is out of sight is not
/// gone.
pub fn running_pods(snapshot: &Snapshot) -> Result<Vec<&Attachment>> {
    let is_in_sight =
        |namespace: &Path| snapshot.is_whole_node() || snapshot.exists(parent(namespace));
    let is_gone = |it: &Attachment| {
        it.is_namespace_missing && it.namespace.as_deref().is_some_and(is_in_sight)
    };
    let attachments = snapshot.reads.attachments.get(&())?;
    Ok(attachments.iter().filter(|it| !is_gone(it)).collect())
}

/// What cannot be read is no sign of a pod.
pub fn any_pod_runs_on(snapshot: &Snapshot, network: &str) -> bool {
    running_pods(snapshot).is_ok_and(|all| all.iter().any(|it| it.network == network))
}

/// Whether containers that are no pods of Kubernetes are on it, as podman's are. If the cache
/// cannot be read, they may be.
pub fn may_serve_other_containers(snapshot: &Snapshot, network: &str) -> bool {
    let is_others = |it: &&Attachment| it.pod.is_none() && it.network == network;
    running_pods(snapshot).map_or(true, |all| all.iter().any(is_others))
}
