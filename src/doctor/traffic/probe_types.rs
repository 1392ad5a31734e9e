//! The probes that are sent from a running pod, and what came of them, as plain values.

use std::net::IpAddr;
use std::path::PathBuf;

use crate::sys::{Hop, NetworkState, PingResult, ProbeReplies, ProbeTarget};

/// A lost probe is sent several times, so fewer discards than this are of somebody else's packets.
pub const MIN_DISCARDS: u64 = 2;

/// The network namespaces that may be pods'.
#[derive(Clone, Debug, Default)]
pub struct PodNamespaces {
    /// Each with its path on the node.
    pub all: Vec<(PathBuf, NetworkState)>,
    /// The node's own, read after them. So it has the port of each pod that still runs.
    pub node: NetworkState,
}

/// What to send from one address of one pod.
#[derive(Clone, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub struct PodProbeTargets {
    pub namespace: PathBuf,
    pub address: IpAddr,
    /// The indexes of its own link, and of the node's link that its packets come in by.
    pub link: u32,
    pub node_link: u32,
    pub mtu: u32,
    pub gateway: IpAddr,
    pub peers: Vec<ProbeTarget>,
    /// The bridge addresses of the peers that do not answer the node.
    pub peer_bridges: Vec<IpAddr>,
    /// The bridge addresses of the peers whose large packets may not fit this node's link, each
    /// with the size that does.
    pub mtu_tests: Vec<(IpAddr, u32)>,
    /// The node's default gateway.
    pub node_gateway: Option<IpAddr>,
    /// Another pod on its bridge.
    pub neighbour: Option<IpAddr>,
}

/// A `None` stands for a probe that was not sent, or that would prove nothing.
#[derive(Clone, Debug, Default)]
pub struct PodReplies {
    pub gateway: Option<PingResult>,
    /// Whether the node said "time exceeded". It is asked only if the gateway does not answer.
    pub crosses_bridge: bool,
    /// In the order of the aims.
    pub peers: Vec<Option<Routed<ProbeReplies>>>,
    /// Those of the aims that answered.
    pub answering_bridges: Vec<IpAddr>,
    /// Those of the aims' senders from which only the answer that fits arrived.
    pub failed_mtu_tests: Vec<IpAddr>,
    pub node_gateway: Option<Routed<PingResult>>,
    pub neighbour: Option<PingResult>,
    /// The node's route to the pod.
    pub route_back: Option<Hop>,
    /// How many packets the node's `rp_filter` dropped meanwhile.
    pub reverse_path_drops: u64,
}

/// A reply, and where the node forwards the packet that asked for it.
#[derive(Clone, Copy, Debug)]
pub struct Routed<T> {
    pub reply: T,
    pub route: Option<Hop>,
}

/// How many packets the node's kernel threw away while silent peers were probed again.
#[derive(Clone, Copy, Debug, Default)]
pub struct Discards {
    /// By `rp_filter`.
    pub by_reverse_path: u64,
    /// Out of the peers' link, with another hardware address than its own.
    pub for_other_host: u64,
}
