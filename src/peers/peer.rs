//! Another node, as this node's routes show it, and what a probe learnt of it.

use std::fmt;
use std::net::IpAddr;

use ipnet::IpNet;
use strum::{Display, EnumIter};

use crate::sys::{Family, Hop};

/// A dual-stack node is two of these.
#[derive(Clone, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub struct Peer {
    /// The addresses of its pods.
    pub range: IpNet,
    /// Its own address, unless the entry that names it is missing.
    pub node: Option<IpAddr>,
    /// Where its route leads, or should.
    pub hop: Hop,
    pub is_by_ipip: bool,
    /// The largest packet that a pod would send it.
    pub mtu: u32,
    pub lacks: Option<MissingEntry>,
}

#[derive(Clone, Copy, Debug, Display, Eq, Ord, PartialEq, PartialOrd)]
pub enum MissingEntry {
    #[strum(to_string = "route")]
    Route,
    #[strum(to_string = "neighbour entry")]
    Neighbour,
    #[strum(to_string = "FDB entry")]
    Fdb,
}

/// Which sizes a peer answered, and whether its node address did.
#[derive(Clone, Copy, Debug, Default, PartialEq, serde::Deserialize, serde::Serialize)]
pub struct Reachability {
    pub small: bool,
    pub full: bool,
    pub node: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub struct PeerResult {
    pub peer: Peer,
    pub reach: Reachability,
    /// The route that the kernel really picks for its pods, and the one for its node address.
    pub route: Option<Hop>,
    pub route_to_node: Option<Hop>,
}

/// Its name is public, as the label `state` of `cni_installer_peers`.
#[derive(Clone, Copy, Debug, Display, EnumIter, Eq, Ord, PartialEq, PartialOrd)]
#[strum(serialize_all = "kebab-case")]
pub enum PeerState {
    Reachable,
    /// Only small packets pass.
    PathMtu,
    /// Its node answers, and its pod range does not.
    Unreachable,
    RouteMissing,
    /// Nothing of it answers, as when it is switched off.
    Silent,
}

impl Peer {
    pub fn family(&self) -> Family {
        Family::of(self.range.addr())
    }

    /// An address that is neither the peer's tunnel, nor its bridge, nor a broadcast. The peer
    /// would have to forward a packet for it, so no INPUT rule of its firewall applies.
    pub fn pod_address(&self) -> IpAddr {
        match self.range.broadcast() {
            IpAddr::V4(last) => IpAddr::V4(last.to_bits().saturating_sub(1).into()),
            IpAddr::V6(last) => IpAddr::V6(last.to_bits().saturating_sub(1).into()),
        }
    }

    /// Its pods' gateway, if it has any pods.
    pub fn bridge_address(&self) -> IpAddr {
        match self.range.network() {
            IpAddr::V4(first) => IpAddr::V4(first.to_bits().saturating_add(1).into()),
            IpAddr::V6(first) => IpAddr::V6(first.to_bits().saturating_add(1).into()),
        }
    }

    /// An IPIP packet takes on the TTL of the one inside it, so a router would end the probe.
    pub fn is_beyond_ttl(&self, route_to_node: Option<Hop>) -> bool {
        self.is_by_ipip && route_to_node.is_some_and(|hop| hop.gateway.is_some())
    }

    pub fn owns(&self, address: IpAddr) -> bool {
        self.range.contains(&address) || self.node == Some(address)
    }
}

impl PeerResult {
    pub fn state(&self) -> PeerState {
        let Reachability { small, full, node } = self.reach;
        if full {
            PeerState::Reachable
        } else if small {
            PeerState::PathMtu
        } else if self.peer.lacks.is_some() || self.route != Some(self.peer.hop) {
            PeerState::RouteMissing
        } else if node && self.silence_counts() {
            PeerState::Unreachable
        } else {
            PeerState::Silent
        }
    }

    /// A peer beyond the TTL is asked at its tunnel address, which its firewall may silence.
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
