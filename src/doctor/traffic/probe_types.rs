//! The probes that are sent from a running pod, and what came of them, as plain values.

use std::net::IpAddr;
use std::path::PathBuf;

use crate::sys::{Hop, NetworkState, PingResult, ProbeReplies, ProbeTarget};

/// The fewest discarded packets that can explain a lost probe. A lost probe is sent several times,
/// so a smaller count comes from somebody else's packets.
pub const MIN_DISCARDS: u64 = 2;

/// The network namespaces that may be pods'.
#[derive(Clone, Debug, Default)]
pub struct PodNamespaces {
    /// The path of each namespace on the node, and the links, addresses and routes in it.
    pub all: Vec<(PathBuf, NetworkState)>,
    /// The node's own network. It is read last, so it has the port of each pod that still runs.
    pub node: NetworkState,
}

/// What to send from one address of one pod.
#[derive(Clone, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub struct PodProbeTargets {
    pub namespace: PathBuf,
    pub address: IpAddr,
    /// The index of the pod's own link.
    pub link: u32,
    /// The index of the link by which the pod's packets enter the node.
    pub node_link: u32,
    /// The size of a full-size probe, in bytes.
    pub mtu: u32,
    pub gateway: IpAddr,
    /// One address in the pod range of each peer to probe.
    pub peers: Vec<ProbeTarget>,
    /// The bridge addresses of the peers that do not answer the node.
    pub peer_bridges: Vec<IpAddr>,
    /// The bridge address of each peer whose large packets may not fit this node's link, with the
    /// largest size that does fit.
    pub mtu_tests: Vec<(IpAddr, u32)>,
    /// The node's default gateway, which stands for the world outside the cluster.
    pub node_gateway: Option<IpAddr>,
    /// Another pod on the same bridge.
    pub neighbour: Option<IpAddr>,
}

/// The replies to the probes of one `PodProbeTargets`. A `None` stands for a probe that was not
/// sent, or that would prove nothing.
#[derive(Clone, Debug, Default)]
pub struct PodReplies {
    pub gateway: Option<PingResult>,
    /// Whether the pod's packets reach the node: the gateway answers, or else the node answers a
    /// packet with a TTL of 1 with "time exceeded".
    pub crosses_bridge: bool,
    /// The replies in the order of `PodProbeTargets::peers`.
    pub peers: Vec<Option<Routed<ProbeReplies>>>,
    /// Those of `PodProbeTargets::peer_bridges` that answered a full-size ping.
    pub answering_bridges: Vec<IpAddr>,
    /// Those of `PodProbeTargets::mtu_tests` that answered at the fitting size, but not at the
    /// pod's MTU.
    pub failed_mtu_tests: Vec<IpAddr>,
    pub node_gateway: Option<Routed<PingResult>>,
    pub neighbour: Option<PingResult>,
    /// The node's route to the pod.
    pub route_back: Option<Hop>,
    /// How many packets the node's `rp_filter` dropped during the probes.
    pub reverse_path_drops: u64,
}

/// A reply, and where the node forwards the packet that asked for it.
#[derive(Clone, Copy, Debug)]
pub struct Routed<T> {
    pub reply: T,
    pub route: Option<Hop>,
}

/// How many packets the node's kernel discarded while silent peers were probed again.
#[derive(Clone, Copy, Debug, Default)]
pub struct Discards {
    /// The packets that `rp_filter` dropped.
    pub by_reverse_path: u64,
    /// The packets that came in by the peers' link, addressed to another hardware address than the
    /// link's own.
    pub for_other_host: u64,
}
