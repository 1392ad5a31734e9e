//! The traffic that pods need, as flows with the addresses and links that a firewall would see.
//! Each flow is split into its packets, and each packet names what a firewall must allow for it.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use ipnet::IpNet;

use super::ruleset::{
    ConntrackState, ICMP, ICMPV6, IPIP, IcmpKind, NEIGHBOUR_ADVERTISEMENT, NEIGHBOUR_SOLICITATION,
    SCTP, TCP, UDP,
};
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
    fn numbers(self) -> &'static [u8] {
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
    fn outside_end(&self, link: &str) -> PacketEnd {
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
fn call(source: PacketEnd, destination: PacketEnd, port: u16, protocol: Protocol) -> Packet {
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
