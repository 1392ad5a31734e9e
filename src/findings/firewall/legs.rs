//! The packets that a flow consists of, and what a firewall must allow for each.

use std::net::IpAddr;

use ipnet::IpNet;

use super::flow::{Flow, Tunnel, Way};
use super::packet::{Endpoint, Packet};
use crate::model::firewall::{
    ICMPV6, IPIP, NEIGHBOUR_ADVERTISEMENT, NEIGHBOUR_SOLICITATION, State, TCP, UDP,
};

/// What is known of a flow.
#[derive(Clone, Copy, PartialEq)]
pub enum Basis {
    /// This pod's probe was lost.
    Measured,
    /// Nothing was sent, so a rule counts only if it stops every pod, and both TCP and UDP.
    RulesOnly,
}

pub struct Leg {
    pub packet: Packet,
    /// For the evidence.
    pub what: String,
    pub need: Need,
}

/// What a remedy opens.
#[derive(Clone, Debug, PartialEq)]
pub enum Need {
    /// All that the node forwards from and to the cluster's pods, as flanneld's own rules allow.
    Forward {
        cluster: IpNet,
    },
    /// From this node's pods to the node. A veth is one pod's, so only a bridge is named.
    FromPods {
        subnet: IpNet,
        cluster: IpNet,
        bridge: Option<String>,
    },
    ToPods {
        subnet: IpNet,
    },
    TunnelIn {
        tunnel: Tunnel,
        link: String,
    },
    TunnelOut {
        tunnel: Tunnel,
        link: String,
    },
    /// What other nodes' pods answer to the node itself.
    Answers {
        cluster: IpNet,
    },
    /// IPv6 finds its neighbours by ICMP, which a firewall sees, unlike ARP.
    Neighbours,
}

pub fn of(flow: &Flow, basis: Basis) -> Vec<Leg> {
    let (subnet, cluster) = (flow.subnet, flow.cluster);
    let (pod, protocols): (IpNet, &[u8]) = match basis {
        Basis::Measured => (flow.pod.into(), &[UDP]),
        Basis::RulesOnly => (subnet, &[TCP, UDP]),
    };
    let pod = Endpoint::behind(&flow.pod_link, pod);
    let call = |source, destination| first_packet(source, destination, protocols);
    let forwarded = |packet: Packet, what: String| {
        let need = Need::Forward { cluster };
        exchange(packet, what, [need.clone(), need])
    };

    let mut legs = match &flow.way {
        Way::ToPeer { address, link } => forwarded(
            call(pod, Endpoint::behind(link, *address)),
            format!("the traffic from the pods in {subnet} to other nodes' pods"),
        ),
        Way::FromPeer { address, link } => forwarded(
            call(Endpoint::behind(link, *address), pod),
            format!("the traffic from other nodes' pods to those in {subnet}"),
        ),
        Way::OnBridge { address } => forwarded(
            call(pod, Endpoint::behind(&flow.pod_link, *address)),
            format!("the traffic between the pods in {subnet}"),
        ),
        Way::Out { address, link } => forwarded(
            call(pod, Endpoint::behind(link, *address)),
            format!("the traffic from the pods in {subnet} to the outside"),
        ),
        Way::ToNode { address } => {
            let bridge = flow.bridge().map(String::from);
            exchange(
                call(pod, Endpoint::node(*address)),
                format!("the traffic from the pods in {subnet} to the node"),
                [
                    Need::FromPods {
                        subnet,
                        cluster,
                        bridge,
                    },
                    Need::ToPods { subnet },
                ],
            )
        }
        Way::Tunnel {
            tunnel,
            local,
            peer,
            link,
        } => outer_packets(*tunnel, [*local, *peer], link, basis),
    };
    if flow.address().is_ipv6() && basis == Basis::Measured {
        legs.extend(neighbour_discovery(flow));
    }
    legs
}

/// The node calls other nodes' pods too, as the API server calls a webhook. The tunnel's port
/// alone does not let their answers in.
pub fn answers_to_node(flow: &Flow, cluster: IpNet) -> Leg {
    let peers = Endpoint::behind(&flow.pod_link, cluster);
    Leg {
        packet: first_packet(Endpoint::node(flow.subnet.network()), peers, &[UDP]).answer(),
        what: "what other nodes' pods answer to this node".into(),
        need: Need::Answers { cluster },
    }
}

fn first_packet(source: Endpoint, destination: Endpoint, protocols: &'static [u8]) -> Packet {
    Packet {
        source,
        destination,
        protocols,
        icmp_type: None,
        states: &[State::New],
    }
}

fn exchange(packet: Packet, what: String, [there, back]: [Need; 2]) -> Vec<Leg> {
    let answer = Leg {
        packet: packet.answer(),
        what: format!("the answers to {what}"),
        need: back,
    };
    let need = there;
    vec![Leg { packet, what, need }, answer]
}

fn outer_packets(tunnel: Tunnel, [local, peer]: [IpAddr; 2], link: &str, basis: Basis) -> Vec<Leg> {
    let send = |source, destination| {
        let mut packet = first_packet(source, destination, &[UDP]);
        match tunnel {
            // Each direction has a source port of its own, so neither is an answer.
            Tunnel::Vxlan { port } => packet.destination.port = port,
            Tunnel::Ipip => packet.protocols = &[IPIP],
        }
        if basis == Basis::RulesOnly && tunnel == Tunnel::Ipip {
            packet.states = &[State::New, State::Established];
        }
        packet
    };

    let (node, peer) = (Endpoint::node(local), Endpoint::behind(link, peer));
    let link = String::from(link);
    vec![
        Leg {
            packet: send(peer.clone(), node.clone()),
            what: format!("the tunnel's packets from other nodes ({tunnel})"),
            need: Need::TunnelIn {
                tunnel,
                link: link.clone(),
            },
        },
        Leg {
            packet: send(node, peer),
            what: format!("the tunnel's packets to other nodes ({tunnel})"),
            need: Need::TunnelOut { tunnel, link },
        },
    ]
}

fn neighbour_discovery(flow: &Flow) -> Vec<Leg> {
    let link = match &flow.way {
        Way::Tunnel { link, .. } => link,
        _ => &flow.pod_link,
    };
    let any = IpNet::V6(ipnet::Ipv6Net::default());
    let (node, neighbour) = (Endpoint::node(any), Endpoint::behind(link, any));

    let mut legs = Vec::new();
    for (source, destination) in [(&neighbour, &node), (&node, &neighbour)] {
        for kind in [NEIGHBOUR_SOLICITATION, NEIGHBOUR_ADVERTISEMENT] {
            legs.push(Leg {
                packet: Packet {
                    icmp_type: Some(kind),
                    states: &[State::Untracked],
                    ..first_packet(source.clone(), destination.clone(), &[ICMPV6])
                },
                what: "IPv6 neighbour discovery".into(),
                need: Need::Neighbours,
            });
        }
    }
    legs
}
