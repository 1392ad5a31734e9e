//! Splits a flow into its packets. Each packet names what a firewall must allow for it.

use std::net::IpAddr;

use ipnet::IpNet;

use super::flow::{FlowDirection, Protocol, TrafficFlow, Tunnel};
use super::ruleset::{
    ConntrackState, ICMP, ICMPV6, IPIP, IcmpKind, NEIGHBOUR_ADVERTISEMENT, NEIGHBOUR_SOLICITATION,
    TCP, UDP,
};
use super::walk::{Packet, PacketEnd};
use crate::sys::Family;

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
    /// The least that would do, for when `opening` would get around a rule that singles out the
    /// pods. `None` if only a person can say what the pods may reach.
    pub narrow_opening: Option<Opening>,
}

impl FlowPacket {
    /// Makes a packet whose `opening` is as narrow as it can be.
    fn new(packet: Packet, description: String, opening: Opening) -> Self {
        Self {
            packet,
            description,
            narrow_opening: Some(opening.clone()),
            opening,
        }
    }
}

/// The traffic that a remedy allows in the firewall.
#[derive(Clone, Debug, PartialEq)]
pub enum Opening {
    /// All that the node forwards from and to the cluster's pods, as flanneld's own rules allow.
    Forward { cluster: IpNet },
    /// What the node forwards between the cluster's pods.
    AmongPods { cluster: IpNet },
    /// New connections to one port.
    Port(PortOpening),
    /// What anybody answers to this node's pods.
    AnswersToPods { subnet: IpNet },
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

impl Opening {
    /// Returns true if this lets through connections that pods start or that others start to pods,
    /// which a network policy may forbid. The node itself may always call its pods.
    pub fn admits_pods_connections(&self) -> bool {
        matches!(
            self,
            Self::Forward { .. } | Self::AmongPods { .. } | Self::Port(_) | Self::FromPods { .. }
        )
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct PortOpening {
    pub from: IpNet,
    pub to: IpNet,
    pub protocol: Protocol,
    pub port: u16,
}

impl PortOpening {
    /// Returns true for a host port's opening, which should let in only what NAT has redirected.
    pub fn is_for_anybody(&self) -> bool {
        self.from.prefix_len() == 0
    }

    fn for_packet(packet: &Packet, from: IpNet, protocol: Protocol) -> Opening {
        Opening::Port(Self {
            from,
            to: packet.destination.addresses,
            protocol,
            port: packet.destination.port,
        })
    }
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
        let mut packets = packet_and_answer(packet, description, [opening.clone(), opening]);
        let is_among_pods = cluster.contains(&flow.remote_address());
        for each in &mut packets {
            each.narrow_opening = is_among_pods.then_some(Opening::AmongPods { cluster });
        }
        packets
    };
    let to_node = |packet: Packet, description: String| {
        let bridge = flow.bridge().map(String::from);
        let there = Opening::FromPods {
            subnet,
            cluster,
            bridge,
        };
        packet_and_answer(packet, description, [there, Opening::ToPods { subnet }])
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
        FlowDirection::ToNode { address } => to_node(
            new_packet(pod, PacketEnd::on_node(*address)),
            format!("the traffic from the pods in {subnet} to the node"),
        ),
        FlowDirection::ToEndpoint {
            endpoint,
            protocol,
            link,
        } => {
            let end = PacketEnd {
                link: link.clone(),
                ..PacketEnd::on_node(endpoint.ip())
            };
            let packet = Packet {
                is_redirected: true,
                ..call(pod, end, endpoint.port(), *protocol)
            };
            let only_the_port = PortOpening::for_packet(&packet, subnet, *protocol);
            let description = format!("the traffic from the pods in {subnet} to {endpoint}");
            let mut packets = match link {
                Some(_) => forwarded(packet, description),
                None => to_node(packet, description),
            };
            if !cluster.contains(&endpoint.ip()) {
                packets[0].narrow_opening = Some(only_the_port);
                packets[1].narrow_opening = Some(Opening::AnswersToPods { subnet });
            }
            packets
        }
        FlowDirection::FromNodes {
            nodes,
            endpoint,
            link,
        } => {
            let ends = (
                PacketEnd::behind_link(link, *nodes),
                PacketEnd::on_node(endpoint.ip()),
            );
            let packet = call(ends.0, ends.1, endpoint.port(), Protocol::Tcp);
            let opening = PortOpening::for_packet(&packet, *nodes, Protocol::Tcp);
            let description =
                format!("what other nodes and their pods send to the API at {endpoint}");
            vec![FlowPacket::new(packet, description, opening)]
        }
        FlowDirection::FromOutside {
            protocol,
            port,
            link,
        } => {
            let pods = PacketEnd::behind_link(&flow.pod_link, subnet);
            let packet = Packet {
                is_redirected: true,
                ..call(flow.outside_end(link), pods, *port, *protocol)
            };
            let opening = PortOpening::for_packet(&packet, packet.source.addresses, *protocol);
            let description =
                format!("the traffic from outside to the pods' port {port}/{protocol}");
            vec![FlowPacket {
                narrow_opening: None,
                ..FlowPacket::new(packet, description, opening)
            }]
        }
        FlowDirection::Tunnel {
            tunnel,
            local,
            peer,
            link,
        } => outer_packets(*tunnel, [*local, *peer], link, basis),
    };
    if flow.family() == Family::Ipv6 && basis == FlowEvidence::Measured {
        packets.extend(neighbour_discovery(flow));
    }
    packets
}

/// Returns the packet by which another node's pod answers this node, as a webhook answers the API
/// server. Opening the tunnel's port alone does not let such answers in.
pub fn answers_to_node(flow: &TrafficFlow, cluster: IpNet) -> FlowPacket {
    let peers = PacketEnd::behind_link(&flow.pod_link, cluster);
    FlowPacket::new(
        first_packet(PacketEnd::on_node(flow.subnet.network()), peers, &[UDP]).answer(),
        "what other nodes' pods answer to this node".into(),
        Opening::Answers { cluster },
    )
}

/// Returns the ICMP packets that `doctor`'s own probe of `flow` needs: "time exceeded" from a peer,
/// and else a ping and its answer.
pub fn icmp_packets(flow: &TrafficFlow) -> Vec<Packet> {
    let first = packets_of(flow, FlowEvidence::Measured)
        .swap_remove(0)
        .packet;
    let as_icmp = |packet: Packet, kind: IcmpKind| Packet {
        protocols: if flow.pod.is_ipv4() {
            &[ICMP]
        } else {
            &[ICMPV6]
        },
        icmp_type: Some(kind.number(flow.family())),
        ..packet
    };
    match flow.direction {
        FlowDirection::ToPeer { .. } => vec![Packet {
            states: &[ConntrackState::Related],
            ..as_icmp(first.answer(), IcmpKind::TimeExceeded)
        }],
        _ => vec![
            as_icmp(first.answer(), IcmpKind::EchoReply),
            as_icmp(first, IcmpKind::EchoRequest),
        ],
    }
}

/// Returns a packet that opens a new connection to this `port` of `destination`.
pub(super) fn call(
    source: PacketEnd,
    destination: PacketEnd,
    port: u16,
    protocol: Protocol,
) -> Packet {
    first_packet(
        source,
        PacketEnd {
            port,
            ..destination
        },
        protocol.numbers(),
    )
}

/// Returns a packet that opens a new connection.
fn first_packet(source: PacketEnd, destination: PacketEnd, protocols: &'static [u8]) -> Packet {
    Packet {
        source,
        destination,
        protocols,
        icmp_type: None,
        states: &[ConntrackState::New],
        is_redirected: false,
    }
}

/// Returns `packet` and its answer, which need the openings `there` and `back`.
fn packet_and_answer(
    packet: Packet,
    description: String,
    [there, back]: [Opening; 2],
) -> Vec<FlowPacket> {
    let answer = FlowPacket::new(
        packet.answer(),
        format!("the answers to {description}"),
        back,
    );
    vec![FlowPacket::new(packet, description, there), answer]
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
        FlowPacket::new(
            send(peer.clone(), node.clone()),
            format!("the tunnel's packets from other nodes ({tunnel})"),
            Opening::TunnelIn {
                tunnel,
                link: link.clone(),
            },
        ),
        FlowPacket::new(
            send(node, peer),
            format!("the tunnel's packets to other nodes ({tunnel})"),
            Opening::TunnelOut { tunnel, link },
        ),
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
            let packet = Packet {
                icmp_type: Some(kind),
                states: &[ConntrackState::Untracked],
                ..first_packet(source.clone(), destination.clone(), &[ICMPV6])
            };
            let description = "IPv6 neighbour discovery".into();
            packets.push(FlowPacket::new(packet, description, Opening::Neighbours));
        }
    }
    packets
}
