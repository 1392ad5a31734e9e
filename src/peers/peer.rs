//! Another node, as this node's routes show it, and what a probe learnt of it.

use std::fmt;
use std::net::IpAddr;

use ipnet::IpNet;
use strum::{Display, EnumIter};

use crate::sys::{Family, Hop};

/// Another node's pod range in one address family. A dual-stack node is two peers.
#[derive(Clone, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub struct Peer {
    /// The addresses of its pods.
    pub range: IpNet,
    /// The node's own address, or `None` if the kernel entry that names it is missing.
    pub node: Option<IpAddr>,
    /// The link and gateway to which the route for `range` leads, or should lead.
    pub hop: Hop,
    /// True if the route leads through an IPIP tunnel.
    pub is_by_ipip: bool,
    /// The size of the largest packet that a pod would send to the peer.
    pub mtu: u32,
    /// The kernel entry that flanneld should have made for the peer, if one is missing.
    pub missing_entry: Option<MissingEntry>,
}

/// A kernel entry that is needed to reach a peer, and is not there.
#[derive(Clone, Copy, Debug, Display, Eq, Ord, PartialEq, PartialOrd)]
pub enum MissingEntry {
    #[strum(to_string = "route")]
    Route,
    #[strum(to_string = "neighbour entry")]
    Neighbour,
    #[strum(to_string = "FDB entry")]
    Fdb,
}

/// Which probes a peer answered.
#[derive(Clone, Copy, Debug, Default, PartialEq, serde::Deserialize, serde::Serialize)]
pub struct Reachability {
    /// True if its pod range answered a packet of any size.
    pub small: bool,
    /// True if its pod range answered a packet of the full MTU.
    pub full: bool,
    /// True if the node's own address answered.
    pub node: bool,
}

/// What one round learnt about one peer.
#[derive(Clone, Debug, PartialEq)]
pub struct PeerResult {
    pub peer: Peer,
    pub reach: Reachability,
    /// The route that the kernel really picks for the peer's pods, if it has one.
    pub route: Option<Hop>,
    /// The route that the kernel picks for the node's own address, if both are known.
    pub route_to_node: Option<Hop>,
}

/// The summary of a peer's answers. The variants' names are public, as the label `state` of
/// `cni_installer_peers`.
#[derive(Clone, Copy, Debug, Display, EnumIter, Eq, Ord, PartialEq, PartialOrd)]
#[strum(serialize_all = "kebab-case")]
pub enum PeerState {
    Reachable,
    /// Only small packets pass.
    PathMtu,
    /// Its node answers, and its pod range does not.
    Unreachable,
    /// Its pod range does not answer, and a kernel entry is missing or the route leads elsewhere.
    RouteMissing,
    /// Its pod range does not answer, and nothing shows a fault, as when the node is switched off.
    Silent,
}

impl Peer {
    pub fn family(&self) -> Family {
        Family::of(self.range.addr())
    }

    /// Returns the last but one address of the peer's range, to which probes are sent.
    ///
    /// That address is neither the peer's tunnel, nor its bridge, nor a broadcast. The peer would
    /// have to forward a packet for it, so no INPUT rule of its firewall applies.
    pub fn pod_address(&self) -> IpAddr {
        match self.range.broadcast() {
            IpAddr::V4(last) => IpAddr::V4(last.to_bits().saturating_sub(1).into()),
            IpAddr::V6(last) => IpAddr::V6(last.to_bits().saturating_sub(1).into()),
        }
    }

    /// Returns the address after the first of the peer's range. It is the gateway of the peer's
    /// pods, if it has any.
    pub fn bridge_address(&self) -> IpAddr {
        match self.range.network() {
            IpAddr::V4(first) => IpAddr::V4(first.to_bits().saturating_add(1).into()),
            IpAddr::V6(first) => IpAddr::V6(first.to_bits().saturating_add(1).into()),
        }
    }

    /// Returns true if a probe with a TTL of 1 cannot reach the peer, because it is reached by IPIP
    /// through a router. An IPIP packet takes on the TTL of the packet inside it, so the router
    /// would drop the probe.
    pub fn is_beyond_ttl(&self, route_to_node: Option<Hop>) -> bool {
        self.is_by_ipip && route_to_node.is_some_and(|hop| hop.gateway.is_some())
    }

    /// Returns true if `address` is in the peer's pod range, or is its node's address.
    pub fn owns(&self, address: IpAddr) -> bool {
        self.range.contains(&address) || self.node == Some(address)
    }
}

impl PeerResult {
    /// Sums up the peer's answers and routes as one state.
    pub fn state(&self) -> PeerState {
        let Reachability { small, full, node } = self.reach;
        if full {
            PeerState::Reachable
        } else if small {
            PeerState::PathMtu
        } else if self.peer.missing_entry.is_some() || self.route != Some(self.peer.hop) {
            PeerState::RouteMissing
        } else if node && self.silence_counts() {
            PeerState::Unreachable
        } else {
            PeerState::Silent
        }
    }

    /// Returns true if a lack of answers shows that the path to the peer's pods is broken. It does
    /// not for a peer beyond the TTL, which is probed at its tunnel address, where its firewall may
    /// drop the probe.
    pub fn silence_counts(&self) -> bool {
        !self.peer.is_beyond_ttl(self.route_to_node)
    }
}

impl fmt::Display for Peer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.node {
            Some(node) => write!(f, "{} on {node}", self.range),
            None => self.range.fmt(f),
        }
    }
}
