//! What became of the pods' probes, as plain values.

use std::net::IpAddr;

use ipnet::IpNet;

use crate::peers::Peer;
use crate::sys::{Family, Hop};

/// What a probe from a pod tries to reach.
#[derive(Clone, Debug, PartialEq)]
pub enum Destination {
    /// The pod's gateway, which is this node.
    Gateway,
    /// Another pod on the same bridge.
    Neighbour,
    /// Another node's pod range.
    Peer(Peer),
    /// The node's default gateway, which stands for the world outside the cluster.
    Outside,
}

/// What became of a probe. The variants sort from the best to the worst.
#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub enum Delivery {
    Passed,
    /// A large packet gets there, but a large answer does not come back in.
    OnlySmallBack,
    /// A small packet is answered, but a full-size one is not.
    OnlySmall,
    /// This address sent an error instead of the expected answer.
    Refused(IpAddr),
    /// Nothing came back.
    Vanished,
}

/// What became of the pods' packets to one destination, in one address family. If the pods fared
/// differently, the best delivery counts.
#[derive(Clone, Debug)]
pub struct TrafficResult {
    pub destination: Destination,
    pub delivery: Delivery,
    /// The names of the pods that had this delivery. The fields below describe the first of them.
    pub pods: Vec<String>,
    pub from: IpNet,
    pub to: IpAddr,
    pub mtu: u32,
    /// The name of the link by which the pod's packets enter the node.
    pub node_link: String,
    /// Whether the pod's address is from a range that the node no longer has.
    pub has_outdated_address: bool,
    /// Whether any packet of the pod is known to reach the node, and to be answered.
    pub crosses_bridge: bool,
    /// Whether a peer that ignores the probe answers a full-size ping at its bridge's address.
    pub reaches_peer_bridge: bool,
    /// Where the node forwards the packet.
    pub route: Option<Hop>,
    /// Whether the node's route to the pod leads through `node_link`.
    pub is_routed_back: bool,
    /// How many packets the node's `rp_filter` dropped during the probes.
    pub reverse_path_drops: u64,
}

impl Destination {
    pub fn is_peer(&self) -> bool {
        matches!(self, Self::Peer(_))
    }
}

impl TrafficResult {
    pub fn family(&self) -> Family {
        Family::of(self.to)
    }
}

/// Returns true if there is at least one result, and every one passed.
pub fn all_pass<'a>(results: impl Iterator<Item = &'a TrafficResult>) -> bool {
    let mut results = results.peekable();
    results.peek().is_some() && results.all(|result| result.delivery == Delivery::Passed)
}
