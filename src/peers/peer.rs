//! Another node, as this node's routes show it, and what a probe learnt of it.

use std::fmt;
use std::net::IpAddr;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};
use strum::{Display, EnumIter};

use crate::sys::{Family, Hop};

/// Another node's pod range in one address family. A dual-stack node is two peers.
#[derive(Clone, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub struct Peer {
    /// The addresses of its pods.
    pub range: IpNet,
    /// The node's own address, or `None` if the kernel entry that names it is missing.
    pub node: Option<IpAddr>,
    /// The address in this node's pod range from which to probe a peer that is behind no tunnel.
    /// The kernel would choose the node's own, which passes a network that checks source addresses.
    pub source: Option<IpAddr>,
    /// The link and gateway to which the route for `range` leads, or should lead.
    pub hop: Hop,
    /// True if the route leads through a tunnel, which has the first address of the peer's range.
    pub is_by_tunnel: bool,
    /// True if the route leads through an IPIP tunnel.
    pub is_by_ipip: bool,
    /// The size of the largest packet that a pod can send to the peer.
    pub mtu: u32,
    /// The kernel entry that flanneld should have made for the peer, if one is missing.
    pub missing_entry: Option<MissingEntry>,
}

/// How packets to a peer leave this node. flanneld uses another link for another back end or VNI,
/// and makes its link anew for another port or `--iface`. So each such change gives another path.
#[derive(Clone, Copy, Debug, Deserialize, Eq, Ord, PartialEq, PartialOrd, Serialize)]
pub struct PeerPath {
    /// The link's index.
    pub link: u32,
    /// The link's UDP port, if it is a VXLAN.
    pub port: Option<u16>,
    /// False if the kernel lacks an entry for the peer.
    pub is_complete: bool,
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
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, Serialize)]
pub struct Reachability {
    /// True if its pod range answered a UDP packet of any size, by ICMP.
    pub small: bool,
    /// True if its pod range answered a packet of the full MTU.
    pub full: bool,
    /// True if the node's own address answered.
    pub node: bool,
    /// True if the node's address in its pod range answered by TCP.
    #[serde(default)]
    pub tcp: bool,
    /// True if its pod range kept answering small packets, and answered no packet of the full MTU.
    #[serde(default)]
    pub is_narrow: bool,
}

impl Reachability {
    /// Returns true if anything came back from the pod range, which proves the path to it.
    pub fn answers(self) -> bool {
        self.small || self.tcp
    }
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
    /// True if a lack of answers is evidence against the path. It is false if a firewall may have
    /// dropped the answers while pods' packets pass.
    pub silence_counts: bool,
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

    /// Returns the address that the peer's node has in its own pod range: that of its tunnel, or
    /// else that of its bridge. A node that has never had a pod has no bridge.
    pub fn address_in_range(&self) -> IpAddr {
        if self.is_by_tunnel {
            self.range.network()
        } else {
            self.bridge_address()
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
        if self.reach.is_narrow {
            PeerState::PathMtu
        } else if self.reach.answers() {
            PeerState::Reachable
        } else if self.peer.missing_entry.is_some() || self.route != Some(self.peer.hop) {
            PeerState::RouteMissing
        } else if self.reach.node && self.silence_counts {
            PeerState::Unreachable
        } else {
            PeerState::Silent
        }
    }

    /// Returns true if a probe with a TTL of 1 can reach the peer. If not, the peer is probed only
    /// at its tunnel address, where its firewall may drop the probe.
    pub fn is_within_ttl(&self) -> bool {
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
