//! What became of the pods' probes, as plain values.

use std::net::IpAddr;

use ipnet::IpNet;

use crate::peers::Peer;
use crate::sys::{Family, Hop};

#[derive(Clone, Debug, PartialEq)]
pub enum Destination {
    Gateway,
    Neighbour,
    Peer(Peer),
    Outside,
}

/// From the best to the worst.
#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub enum Delivery {
    Passed,
    /// A large packet gets there, and a large answer does not come in.
    OnlySmallBack,
    OnlySmall,
    Refused(IpAddr),
    Vanished,
}

/// What became of the packets to one goal, in one family. The best of the pods' fates counts.
#[derive(Clone, Debug)]
pub struct TrafficResult {
    pub destination: Destination,
    pub delivery: Delivery,
    /// The pods that had this fate. The other fields are those of the first.
    pub pods: Vec<String>,
    pub from: IpNet,
    pub to: IpAddr,
    pub mtu: u32,
    pub node_link: String,
    /// Its address is from a range that the node no longer has.
    pub has_outdated_address: bool,
    /// Whether anything of the pod's is known to reach the node, and to be answered.
    pub crosses_bridge: bool,
    /// Whether a peer that ignores the probe answers a full-size ping at its bridge's address.
    pub reaches_peer_bridge: bool,
    /// Where the node forwards the packet, and its route to the pod.
    pub route: Option<Hop>,
    pub is_routed_back: bool,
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

/// There is at least one, and none was lost.
pub fn all_pass<'a>(results: impl Iterator<Item = &'a TrafficResult>) -> bool {
    let mut results = results.peekable();
    results.peek().is_some() && results.all(|result| result.delivery == Delivery::Passed)
}
