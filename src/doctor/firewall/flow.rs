//! The traffic that pods need, as flows with the addresses and links that a firewall would see.
//! Each flow is split into its packets, and each packet names what a firewall must allow for it.

use std::net::IpAddr;

use ipnet::IpNet;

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
    /// The tunnel's outer packets, both ways, between this node's own address and a peer's.
    Tunnel {
        tunnel: Tunnel,
        local: IpAddr,
        peer: IpAddr,
        link: String,
    },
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
            FlowDirection::Tunnel { peer, .. } => peer,
        }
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
