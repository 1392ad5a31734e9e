//! The traffic that pods need, as flows with the addresses and links that a firewall would see.
//! Each flow is split into its packets, and each packet names what a firewall must allow for it.

use std::net::IpAddr;

use ipnet::IpNet;

use super::ruleset::{
    ConntrackState, ICMPV6, IPIP, NEIGHBOUR_ADVERTISEMENT, NEIGHBOUR_SOLICITATION, TCP, UDP,
};
use super::walk::{Packet, PacketEnd};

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

/// Whether a flow was measured as lost, or is judged by the rules alone.
#[derive(Clone, Copy, PartialEq)]
pub enum FlowEvidence {
    /// This pod's probe was lost.
    Measured,
    /// Nothing was sent, so a rule counts only if it stops every pod, and both TCP and UDP.
    RulesOnly,
}

/// One packet of a flow.
pub struct FlowPacket {
    pub packet: Packet,
    /// How the evidence of a finding names the packet.
    pub description: String,
    /// What a remedy must allow if the packet is dropped.
    pub opening: Opening,
}

/// The traffic that a remedy allows in the firewall.
#[derive(Clone, Debug, PartialEq)]
pub enum Opening {
    /// All that the node forwards from and to the cluster's pods, as flanneld's own rules allow.
    Forward { cluster: IpNet },
    /// From this node's pods to the node. A veth is one pod's, so only a bridge is named.
    FromPods {
        subnet: IpNet,
        cluster: IpNet,
        bridge: Option<String>,
    },
    /// From the node to its own pods.
    ToPods { subnet: IpNet },
    /// The tunnel's outer packets that come in by `link`.
    TunnelIn { tunnel: Tunnel, link: String },
    /// The tunnel's outer packets that go out by `link`.
    TunnelOut { tunnel: Tunnel, link: String },
    /// What other nodes' pods answer to the node itself.
    Answers { cluster: IpNet },
    /// IPv6 neighbour discovery. It uses ICMP, which a firewall sees, unlike ARP.
    Neighbours,
}

/// Returns the packets that must all pass for `flow` to work: its first packet, then the one in the
/// other direction, and for a measured IPv6 flow those of neighbour discovery.
pub fn packets_of(flow: &TrafficFlow, basis: FlowEvidence) -> Vec<FlowPacket> {
    let (subnet, cluster) = (flow.subnet, flow.cluster);
    let (pod, protocols): (IpNet, &[u8]) = match basis {
        FlowEvidence::Measured => (flow.pod.into(), &[UDP]),
        FlowEvidence::RulesOnly => (subnet, &[TCP, UDP]),
    };
    let pod = PacketEnd::behind_link(&flow.pod_link, pod);
    let new_packet = |source, destination| first_packet(source, destination, protocols);
    let forwarded = |packet: Packet, description: String| {
        let opening = Opening::Forward { cluster };
        packet_and_answer(packet, description, [opening.clone(), opening])
    };

    let mut packets = match &flow.direction {
        FlowDirection::ToPeer { address, link } => forwarded(
            new_packet(pod, PacketEnd::behind_link(link, *address)),
            format!("the traffic from the pods in {subnet} to other nodes' pods"),
        ),
        FlowDirection::FromPeer { address, link } => forwarded(
            new_packet(PacketEnd::behind_link(link, *address), pod),
            format!("the traffic from other nodes' pods to those in {subnet}"),
        ),
        FlowDirection::OnBridge { address } => forwarded(
            new_packet(pod, PacketEnd::behind_link(&flow.pod_link, *address)),
            format!("the traffic between the pods in {subnet}"),
        ),
        FlowDirection::ToOutside { address, link } => forwarded(
            new_packet(pod, PacketEnd::behind_link(link, *address)),
            format!("the traffic from the pods in {subnet} to the outside"),
        ),
        FlowDirection::ToNode { address } => {
            let bridge = flow.bridge().map(String::from);
            packet_and_answer(
                new_packet(pod, PacketEnd::on_node(*address)),
                format!("the traffic from the pods in {subnet} to the node"),
                [
                    Opening::FromPods {
                        subnet,
                        cluster,
                        bridge,
                    },
                    Opening::ToPods { subnet },
                ],
            )
        }
        FlowDirection::Tunnel {
            tunnel,
            local,
            peer,
            link,
        } => outer_packets(*tunnel, [*local, *peer], link, basis),
    };
    if flow.remote_address().is_ipv6() && basis == FlowEvidence::Measured {
        packets.extend(neighbour_discovery(flow));
    }
    packets
}

/// Returns the packet by which another node's pod answers this node, as a webhook answers the API
/// server. Opening the tunnel's port alone does not let such answers in.
pub fn answers_to_node(flow: &TrafficFlow, cluster: IpNet) -> FlowPacket {
    let peers = PacketEnd::behind_link(&flow.pod_link, cluster);
    FlowPacket {
        packet: first_packet(PacketEnd::on_node(flow.subnet.network()), peers, &[UDP]).answer(),
        description: "what other nodes' pods answer to this node".into(),
        opening: Opening::Answers { cluster },
    }
}

/// Returns a packet that opens a new connection.
fn first_packet(source: PacketEnd, destination: PacketEnd, protocols: &'static [u8]) -> Packet {
    Packet {
        source,
        destination,
        protocols,
        icmp_type: None,
        states: &[ConntrackState::New],
    }
}

/// Returns `packet` and its answer, which need the openings `there` and `back`.
fn packet_and_answer(
    packet: Packet,
    description: String,
    [there, back]: [Opening; 2],
) -> Vec<FlowPacket> {
    let answer = FlowPacket {
        packet: packet.answer(),
        description: format!("the answers to {description}"),
        opening: back,
    };
    let opening = there;
    vec![
        FlowPacket {
            packet,
            description,
            opening,
        },
        answer,
    ]
}

/// Returns the tunnel's outer packets between two nodes' addresses: first the one that comes in,
/// then the one that goes out.
fn outer_packets(
    tunnel: Tunnel,
    [local, peer]: [IpAddr; 2],
    link: &str,
    basis: FlowEvidence,
) -> Vec<FlowPacket> {
    let send = |source, destination| {
        let mut packet = first_packet(source, destination, &[UDP]);
        match tunnel {
            // Each direction has a source port of its own, so neither is an answer.
            Tunnel::Vxlan { port } => packet.destination.port = port,
            Tunnel::Ipip => packet.protocols = &[IPIP],
        }
        if basis == FlowEvidence::RulesOnly && tunnel == Tunnel::Ipip {
            packet.states = &[ConntrackState::New, ConntrackState::Established];
        }
        packet
    };

    let (node, peer) = (
        PacketEnd::on_node(local),
        PacketEnd::behind_link(link, peer),
    );
    let link = String::from(link);
    vec![
        FlowPacket {
            packet: send(peer.clone(), node.clone()),
            description: format!("the tunnel's packets from other nodes ({tunnel})"),
            opening: Opening::TunnelIn {
                tunnel,
                link: link.clone(),
            },
        },
        FlowPacket {
            packet: send(node, peer),
            description: format!("the tunnel's packets to other nodes ({tunnel})"),
            opening: Opening::TunnelOut { tunnel, link },
        },
    ]
}

/// Returns the solicitations and advertisements, in both directions, that IPv6 needs on the flow's
/// link.
fn neighbour_discovery(flow: &TrafficFlow) -> Vec<FlowPacket> {
    let link = match &flow.direction {
        FlowDirection::Tunnel { link, .. } => link,
        _ => &flow.pod_link,
    };
    let any = IpNet::V6(ipnet::Ipv6Net::default());
    let (node, neighbour) = (PacketEnd::on_node(any), PacketEnd::behind_link(link, any));

    let mut packets = Vec::new();
    for (source, destination) in [(&neighbour, &node), (&node, &neighbour)] {
        for kind in [NEIGHBOUR_SOLICITATION, NEIGHBOUR_ADVERTISEMENT] {
            packets.push(FlowPacket {
                packet: Packet {
                    icmp_type: Some(kind),
                    states: &[ConntrackState::Untracked],
                    ..first_packet(source.clone(), destination.clone(), &[ICMPV6])
                },
                description: "IPv6 neighbour discovery".into(),
                opening: Opening::Neighbours,
            });
        }
    }
    packets
}
