//! A network namespace's links, addresses and routes, as plain values.

use std::net::IpAddr;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

#[derive(
    Clone, Copy, Debug, Deserialize, Eq, Ord, PartialEq, PartialOrd, Serialize, strum::Display,
)]
pub enum Family {
    #[strum(to_string = "IPv4")]
    Ipv4,
    #[strum(to_string = "IPv6")]
    Ipv6,
}

/// Where the kernel sends a packet first.
#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub struct Hop {
    pub link: u32,
    pub gateway: Option<IpAddr>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct NetworkState {
    pub links: Vec<Link>,
    /// The index of the link that the best default route leaves by.
    pub uplink: Option<u32>,
    /// Those of the main table's default routes, the best first.
    pub default_gateways: Vec<Hop>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Link {
    pub index: u32,
    pub name: String,
    pub other_names: Vec<String>,
    /// Such as `bridge` or `vxlan`. A physical link has none.
    pub kind: String,
    pub mtu: u32,
    pub is_up: bool,
    /// The index of the link that a VXLAN sends through, if it names one.
    pub carrier: Option<u32>,
    pub vxlan: Option<Vxlan>,
    /// The index of the bridge that it is a port of.
    pub master: Option<u32>,
    /// As a port, it passes nothing to another isolated one.
    pub is_isolated: bool,
    /// The index that a veth's other end has, in its own namespace.
    pub other_end: Option<u32>,
    pub addresses: Vec<IpNet>,
    /// The destinations of its default routes, and of those that need no gateway, in any table.
    pub routes: Vec<IpNet>,
}

/// What both ends of a VXLAN must agree on.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Vxlan {
    pub vni: u32,
    pub port: u16,
}

/// The kernel's entries that lead to other nodes' pods.
#[derive(Clone, Debug, Default)]
pub struct RouteTables {
    pub routes: Vec<GatewayRoute>,
    /// The destinations of the main table's routes that drop their packets.
    pub dead_ends: Vec<IpNet>,
    /// Of VXLAN links: which hardware address each gateway has.
    pub neighbours: Vec<Neighbour>,
    /// Of VXLAN links: on which node each hardware address is.
    pub fdb: Vec<Neighbour>,
}

#[derive(Clone, Copy, Debug)]
pub struct GatewayRoute {
    pub destination: IpNet,
    pub gateway: IpAddr,
    pub link: u32,
}

#[derive(Clone, Copy, Debug)]
pub struct Neighbour {
    pub link: u32,
    pub address: IpAddr,
    pub mac: [u8; 6],
}

impl Family {
    /// The size of a UDP datagram that makes a packet of `mtu` bytes.
    pub fn payload_of(self, mtu: u32) -> usize {
        let headers = match self {
            Self::Ipv4 => 28,
            Self::Ipv6 => 48,
        };
        (mtu.min(65535) as usize).saturating_sub(headers)
    }

    pub fn is_default(self, destination: IpNet) -> bool {
        destination.prefix_len() == 0 && Self::of(destination.addr()) == self
    }

    /// The program that writes this family's rules.
    pub fn iptables(self) -> &'static str {
        match self {
            Self::Ipv4 => "iptables",
            Self::Ipv6 => "ip6tables",
        }
    }

    pub fn of(address: IpAddr) -> Self {
        if address.is_ipv4() {
            Self::Ipv4
        } else {
            Self::Ipv6
        }
    }
}

impl NetworkState {
    pub fn has_address(&self, address: IpAddr) -> bool {
        let mut all = self.links.iter().flat_map(|link| &link.addresses);
        all.any(|it| it.addr() == address)
    }

    /// In any table.
    pub fn has_default_route(&self, family: Family) -> bool {
        let mut all = self.links.iter().flat_map(|link| &link.routes);
        all.any(|it| family.is_default(*it))
    }

    pub fn default_gateway(&self, family: Family) -> Option<Hop> {
        let mut all = self.default_gateways.iter().copied();
        all.find(|it| it.gateway.map(Family::of) == Some(family))
    }

    pub fn link(&self, name: &str) -> Option<&Link> {
        self.links
            .iter()
            .find(|link| link.name == name || link.other_names.iter().any(|other| other == name))
    }

    pub fn link_at(&self, index: Option<u32>) -> Option<&Link> {
        self.links.iter().find(|link| Some(link.index) == index)
    }

    pub fn ports(&self, bridge: &Link) -> impl Iterator<Item = &Link> {
        self.links
            .iter()
            .filter(|link| link.master == Some(bridge.index))
    }

    /// Whether more than containers depend on a bridge: the node's own traffic, or a virtual
    /// machine's.
    pub fn is_vital(&self, bridge: &Link) -> bool {
        bridge.routes.iter().any(|route| route.prefix_len() == 0)
            || self
                .links
                .iter()
                .any(|link| link.carrier == Some(bridge.index))
            || self.ports(bridge).any(|port| port.kind != "veth")
    }
}

impl Link {
    pub fn is_flannel_tunnel(&self) -> bool {
        self.name.starts_with("flannel") && matches!(&*self.kind, "vxlan" | "wireguard" | "ipip")
    }

    pub fn is_bridge(&self) -> bool {
        self.kind == "bridge"
    }
}
