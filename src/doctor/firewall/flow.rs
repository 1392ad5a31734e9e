//! The traffic that pods need, as flows with the addresses and links that a firewall would see.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use ipnet::IpNet;

use super::packets::call;
use super::ruleset::{SCTP, TCP, UDP};
use super::walk::{Packet, PacketEnd};
use crate::sys::Family;

/// One exchange: a first packet, and the answer to it.
#[derive(Clone, Debug)]
pub struct TrafficFlow {
    /// The address of a pod on this node, or any address that a pod could get.
    pub pod: IpAddr,
    /// This node's pod range, in the address family of `pod`.
    pub subnet: IpNet,
    /// The whole cluster's pod range, or `subnet` again where that is unknown.
    pub cluster: IpNet,
    /// The link by which the node reaches the pod: its bridge, or else its veth. For
    /// `FlowDirection::Tunnel`, the tunnel.
    pub pod_link: String,
    pub direction: FlowDirection,
}

/// Where the flow's other end is. `address` is that end's, and `link` is the link by which the node
/// reaches it.
#[derive(Clone, Debug)]
pub enum FlowDirection {
    /// The pod calls a pod on another node.
    ToPeer { address: IpAddr, link: String },
    /// A pod on another node calls the pod.
    FromPeer { address: IpAddr, link: String },
    /// The pod calls another pod on its bridge. The rules see that only under `bridge-nf-call-*`.
    OnBridge { address: IpAddr },
    /// The pod calls its gateway, or another address of the node.
    ToNode { address: IpAddr },
    /// The pod calls a host outside the cluster, which knows no route back to it.
    ToOutside { address: IpAddr, link: String },
    /// The pod calls a Service, and the node sends that on to `endpoint`. `link` is `None` if the
    /// endpoint is the node itself.
    ToEndpoint {
        endpoint: SocketAddr,
        protocol: Protocol,
        link: Option<String>,
    },
    /// The nodes in the range `nodes` call a Service, whose `endpoint` is this node.
    FromNodes {
        nodes: IpNet,
        endpoint: SocketAddr,
        link: String,
    },
    /// A host outside the cluster calls a host port, and the node sends that on to the pod's
    /// `port`.
    FromOutside {
        protocol: Protocol,
        port: u16,
        link: String,
    },
    /// The tunnel's outer packets, both ways, between this node's own address and a peer's.
    Tunnel {
        tunnel: Tunnel,
        local: IpAddr,
        peer: IpAddr,
        link: String,
    },
}

/// A protocol that has ports.
#[derive(Clone, Copy, Debug, PartialEq, strum::Display, strum::EnumString)]
#[strum(serialize_all = "lowercase", ascii_case_insensitive)]
pub enum Protocol {
    Tcp,
    Udp,
    Sctp,
}

impl Protocol {
    pub(super) fn numbers(self) -> &'static [u8] {
        match self {
            Self::Tcp => &[TCP],
            Self::Udp => &[UDP],
            Self::Sctp => &[SCTP],
        }
    }
}

/// Returns an address that stands for any host outside the cluster. Nothing is sent to it.
pub fn outside_address(family: Family) -> IpAddr {
    match family {
        Family::Ipv4 => Ipv4Addr::new(203, 0, 113, 1).into(),
        Family::Ipv6 => Ipv6Addr::new(0x2001, 0xdb8, 0xffff, 0, 0, 0, 0, 1).into(),
    }
}

/// How flannel wraps pods' packets between nodes.
#[derive(Clone, Copy, Debug, PartialEq, strum::Display)]
pub enum Tunnel {
    #[strum(to_string = "UDP port {port}")]
    Vxlan { port: u16 },
    #[strum(to_string = "IP protocol 4")]
    Ipip,
}

impl TrafficFlow {
    /// Returns the address of the other end. For a tunnel, its family need not be that of the pods.
    pub(super) fn remote_address(&self) -> IpAddr {
        match self.direction {
            FlowDirection::ToPeer { address, .. }
            | FlowDirection::FromPeer { address, .. }
            | FlowDirection::OnBridge { address }
            | FlowDirection::ToNode { address }
            | FlowDirection::ToOutside { address, .. } => address,
            FlowDirection::ToEndpoint { endpoint, .. } => endpoint.ip(),
            FlowDirection::FromNodes { nodes, .. } => nodes.addr(),
            FlowDirection::FromOutside { .. } => outside_address(Family::of(self.pod)),
            FlowDirection::Tunnel { peer, .. } => peer,
        }
    }

    /// Returns the address family of the packets that the firewall sees.
    pub(super) fn family(&self) -> Family {
        Family::of(self.remote_address())
    }

    /// Returns the end of a packet that is any host outside the cluster, behind `link`.
    pub(super) fn outside_end(&self, link: &str) -> PacketEnd {
        let any = IpNet::new(self.pod, 0).unwrap_or(self.subnet).trunc();
        PacketEnd {
            except: Some(self.cluster),
            ..PacketEnd::behind_link(link, any)
        }
    }

    /// Returns the first packet that the pod sends to `to`, as the NAT rules see it.
    pub(super) fn call_from_pod(&self, to: SocketAddr, protocol: Protocol) -> Packet {
        let pod = PacketEnd::behind_link(&self.pod_link, self.pod);
        call(
            pod,
            PacketEnd::behind_link("", to.ip()),
            to.port(),
            protocol,
        )
    }

    /// Returns the first packet that comes in by `link` for the node's own address `to`.
    pub(super) fn call_to_node(&self, link: &str, to: SocketAddr, protocol: Protocol) -> Packet {
        call(
            self.outside_end(link),
            PacketEnd::on_node(to.ip()),
            to.port(),
            protocol,
        )
    }

    /// Returns the bridge that all the pods share, or `None` if the pod is reached by its own veth.
    pub(super) fn bridge(&self) -> Option<&str> {
        Some(&*self.pod_link).filter(|link| !link.starts_with("veth"))
    }
}

impl Tunnel {
    /// Returns the tunnel's UDP port, or `None` if it has an IP protocol of its own.
    pub(super) fn port(self) -> Option<u16> {
        match self {
            Self::Vxlan { port } => Some(port),
            Self::Ipip => None,
        }
    }
}
