//! A network namespace's links, addresses and routes, as plain values.

use std::net::IpAddr;
use std::time::Duration;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

/// An IP address family.
#[derive(
    Clone, Copy, Debug, Deserialize, Eq, Ord, PartialEq, PartialOrd, Serialize, strum::Display,
)]
pub enum Family {
    #[strum(to_string = "IPv4")]
    Ipv4,
    #[strum(to_string = "IPv6")]
    Ipv6,
}

/// The first hop of a route: the link by which a packet leaves, and the gateway that it goes to.
#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub struct Hop {
    /// The link's index.
    pub link: u32,
    /// `None` if the destination is directly on the link.
    pub gateway: Option<IpAddr>,
}

/// The links of one network namespace, with their addresses and routes.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct NetworkState {
    pub links: Vec<Link>,
    /// The index of the link that the best default route leaves by.
    pub uplink: Option<u32>,
    /// The first hops of the main table's default routes, the best first.
    pub default_gateways: Vec<Hop>,
}

/// A network interface, as `ip link` shows it.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Link {
    pub index: u32,
    pub name: String,
    /// The link's alternative names.
    pub other_names: Vec<String>,
    /// The link's type, such as `bridge` or `vxlan`. It is empty for a physical link.
    pub kind: String,
    pub mtu: u32,
    pub is_up: bool,
    /// The index of the link that a VXLAN sends through, if it names one.
    pub carrier: Option<u32>,
    pub vxlan: Option<Vxlan>,
    /// The index of the bridge that this link is a port of.
    pub master: Option<u32>,
    /// Whether this is an isolated bridge port, which passes nothing to another isolated port.
    pub is_isolated: bool,
    /// Whether this is a bridge port in hairpin mode, which lets a packet go back the way it came.
    pub has_hairpin: bool,
    /// Whether the link takes in packets for any hardware address.
    pub is_promiscuous: bool,
    /// The index of a veth's peer, as numbered in the peer's own namespace.
    pub other_end: Option<u32>,
    pub addresses: Vec<IpNet>,
    /// The destinations of this link's default routes and of its routes without a gateway, in any
    /// routing table.
    pub routes: Vec<IpNet>,
}

/// What both ends of a VXLAN must agree on.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Vxlan {
    pub vni: u32,
    pub port: u16,
}

/// The kernel's routes, neighbours and forwarding entries that lead to other nodes' pods.
#[derive(Clone, Debug, Default)]
pub struct RouteTables {
    pub routes: Vec<GatewayRoute>,
    /// The destinations of the main table's routes that drop their packets.
    pub blackholes: Vec<IpNet>,
    /// The neighbour entries of VXLAN links, which give the hardware address of each gateway.
    pub neighbours: Vec<Neighbour>,
    /// The forwarding entries of VXLAN links, which give the node that has each hardware address.
    pub fdb: Vec<Neighbour>,
    /// For each address of a VXLAN link, the link's index and how long after `booted` it was added.
    pub address_births: Vec<(u32, Duration)>,
    /// When the node booted, as the time since 1970.
    pub booted: Option<Duration>,
}

/// A route that reaches `destination` through `gateway`, on the link with the index `link`.
#[derive(Clone, Copy, Debug)]
pub struct GatewayRoute {
    pub destination: IpNet,
    pub gateway: IpAddr,
    pub link: u32,
}

/// An entry that pairs an IP address with a hardware address, on the link with the index `link`.
#[derive(Clone, Copy, Debug)]
pub struct Neighbour {
    pub link: u32,
    pub address: IpAddr,
    pub mac: [u8; 6],
}

impl Family {
    /// Returns the size of the UDP payload that makes a packet of `mtu` bytes, headers included.
    pub fn udp_payload_size(self, mtu: u32) -> usize {
        let headers = match self {
            Self::Ipv4 => 28,
            Self::Ipv6 => 48,
        };
        (mtu.min(65535) as usize).saturating_sub(headers)
    }

    /// Returns true if `destination` is that of this family's default route.
    pub fn is_default(self, destination: IpNet) -> bool {
        destination.prefix_len() == 0 && Self::of(destination.addr()) == self
    }

    /// Returns the name of the iptables program for this family.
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
    /// Returns true if any link has this address.
    pub fn has_address(&self, address: IpAddr) -> bool {
        self.link_with_address(address).is_some()
    }

    pub fn link_with_address(&self, address: IpAddr) -> Option<&Link> {
        let has_it = |link: &&Link| link.addresses.iter().any(|own| own.addr() == address);
        self.links.iter().find(has_it)
    }

    /// Returns true if any routing table has a default route for `family`.
    pub fn has_default_route(&self, family: Family) -> bool {
        let mut routes = self.links.iter().flat_map(|link| &link.routes);
        routes.any(|route| family.is_default(*route))
    }

    /// Returns the first hop of the best default route that has a gateway of this family.
    pub fn default_gateway(&self, family: Family) -> Option<Hop> {
        let mut hops = self.default_gateways.iter().copied();
        hops.find(|hop| hop.gateway.map(Family::of) == Some(family))
    }

    /// Finds a link by its name, or by one of its alternative names.
    pub fn link(&self, name: &str) -> Option<&Link> {
        self.links
            .iter()
            .find(|link| link.name == name || link.other_names.iter().any(|other| other == name))
    }

    /// Finds a link by its index. No index gives no link.
    pub fn link_at(&self, index: Option<u32>) -> Option<&Link> {
        self.links.iter().find(|link| Some(link.index) == index)
    }

    /// Returns the links that are ports of `bridge`.
    pub fn ports(&self, bridge: &Link) -> impl Iterator<Item = &Link> {
        self.links
            .iter()
            .filter(|link| link.master == Some(bridge.index))
    }

    /// Returns true if more than containers depend on `bridge`, such as the node's own traffic or a
    /// virtual machine's. Such a bridge must not be deleted.
    pub fn is_vital(&self, bridge: &Link) -> bool {
        let has_default_route = bridge.routes.iter().any(|route| route.prefix_len() == 0);
        let carries_tunnel = self
            .links
            .iter()
            .any(|link| link.carrier == Some(bridge.index));
        let has_other_ports = self.ports(bridge).any(|port| port.kind != "veth");
        has_default_route || carries_tunnel || has_other_ports
    }
}

impl Link {
    /// Returns true if the link's name and type are those of a tunnel that flanneld makes.
    pub fn is_flannel_tunnel(&self) -> bool {
        self.name.starts_with("flannel") && matches!(&*self.kind, "vxlan" | "wireguard" | "ipip")
    }

    pub fn is_bridge(&self) -> bool {
        self.kind == "bridge"
    }
}
