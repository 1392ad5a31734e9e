//! Chooses the targets of the pods' probes, and sums the replies up in one `TrafficResult` for each
//! destination.

use std::collections::BTreeSet;
use std::net::IpAddr;

use ipnet::IpNet;

use super::pod_network::PodNetwork;
use super::pods::{self, RunningPod};
use super::send::{PodProbeTargets, PodReplies, Routed};
use crate::doctor::context::Diagnosis;
use crate::doctor::peers::NodeProbes;
use crate::peers::{Peer, PeerResult};
use crate::sys::text::list;
use crate::sys::{Family, Hop, PingResult, ProbeReplies, ProbeReply, ProbeTarget};

/// What a probe from a pod tries to reach.
#[derive(Clone, Debug, PartialEq)]
pub enum Destination {
    /// The pod's gateway, which is this node.
    Gateway,
    /// Another pod on the same bridge.
    Neighbour,
    /// Another node's pod range.
    Peer(Peer),
    /// The node's default gateway, which stands for the world outside the cluster.
    Outside,
}

/// What became of a probe. The variants sort from the best to the worst.
#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub enum Delivery {
    Passed,
    /// A large packet gets there, but a large answer does not come back in.
    OnlySmallBack,
    /// A small packet is answered, but a full-size one is not.
    OnlySmall,
    /// This address sent an error instead of the expected answer.
    Refused(IpAddr),
    /// Nothing came back.
    Vanished,
}

/// What became of the pods' packets to one destination, in one address family. If the pods fared
/// differently, the best delivery counts.
#[derive(Clone, Debug)]
pub struct TrafficResult {
    pub destination: Destination,
    pub delivery: Delivery,
    /// The names of the pods that had this delivery. The fields below describe the first of them.
    pub pods: Vec<String>,
    pub from: IpNet,
    pub to: IpAddr,
    pub mtu: u32,
    /// The name of the link by which the pod's packets enter the node.
    pub node_link: String,
    /// Whether the pod's address is from a range that the node no longer has.
    pub has_outdated_address: bool,
    /// Whether any packet of the pod is known to reach the node, and to be answered.
    pub crosses_bridge: bool,
    /// Whether a peer that ignores the probe answers a full-size ping at its bridge's address.
    pub reaches_peer_bridge: bool,
    /// Where the node forwards the packet.
    pub route: Option<Hop>,
    /// Whether the node's route to the pod leads through `node_link`.
    pub is_routed_back: bool,
    /// How many packets the node's `rp_filter` dropped during the probes.
    pub reverse_path_drops: u64,
}

impl Destination {
    pub fn is_peer(&self) -> bool {
        matches!(self, Self::Peer(_))
    }
}

impl TrafficResult {
    pub fn family(&self) -> Family {
        Family::of(self.to)
    }
}

/// Returns true if there is at least one result, and every one passed.
pub fn all_pass<'a>(results: impl Iterator<Item = &'a TrafficResult>) -> bool {
    let mut results = results.peekable();
    results.peek().is_some() && results.all(|result| result.delivery == Delivery::Passed)
}

/// One address of one pod, and the peers to probe from it.
struct ProbeSource<'a> {
    pod: &'a RunningPod<'a>,
    address: IpNet,
    peers: Vec<&'a PeerResult>,
}

/// Has probes sent from a few of `pods`, and returns what became of them for each destination and
/// address family. The error says why nothing was measured.
pub fn measure_traffic(
    diagnosis: &Diagnosis<'_>,
    pod_network: &PodNetwork<'_>,
    pods: &[&RunningPod<'_>],
) -> Result<Vec<TrafficResult>, String> {
    let mut sources = Vec::new();
    for pod in pods::choose_pods_to_probe(pods, &pod_network.subnet) {
        sources.extend(pod.addresses.iter().map(|&address| ProbeSource {
            pod,
            address,
            peers: peers_to_probe(pod_network, address.addr()),
        }));
    }
    if sources.is_empty() {
        return Err("no pod can send a probe".into());
    }

    let targets: Vec<PodProbeTargets> = sources
        .iter()
        .map(|source| choose_targets(pod_network, source, &sources))
        .collect();
    let replies = diagnosis.probes.pod_replies.get(&targets);
    let replies = replies.map_err(|error| error.message)?;

    let mut results = Vec::new();
    for ((source, targets), replies) in sources.iter().zip(&targets).zip(replies) {
        let own = replies
            .iter()
            .flat_map(|replies| interpret_replies(pod_network, source, targets, replies));
        for result in own {
            merge_result(&mut results, result);
        }
    }
    if results.is_empty() {
        return Err("the pods have ended, or may not ping, which takes NET_RAW".into());
    }
    Ok(results)
}

/// Returns the peers to probe from a pod with this address: those that answer the node, those whose
/// answers its firewall may drop, and those whose silence is a finding, which the pod may disprove.
/// Only flannel's pods probe peers.
fn peers_to_probe<'a>(pod_network: &PodNetwork<'a>, address: IpAddr) -> Vec<&'a PeerResult> {
    let lost = pod_network.node_probes.lost_peers();
    let clusters = &pod_network.subnet.cluster_ranges;
    let is_flannels = !clusters.is_empty() || pod_network.node_probes.is_in_own_pod_range(address);
    let is_worth_probing = |result: &&PeerResult| {
        is_flannels
            && result.peer.family() == Family::of(address)
            && result.is_within_ttl()
            && (result.reach.answers() || !result.silence_counts || lost.contains(result))
    };
    pod_network
        .node_probes
        .results
        .iter()
        .filter(is_worth_probing)
        .collect()
}

/// Decides what to probe from `source`: its gateway, its peers, the node's default gateway, and a
/// neighbour from among `all` sources.
fn choose_targets(
    pod_network: &PodNetwork<'_>,
    source: &ProbeSource<'_>,
    all: &[ProbeSource<'_>],
) -> PodProbeTargets {
    let ProbeSource { pod, address, .. } = *source;
    let family = Family::of(address.addr());
    let to_peer = |result: &&PeerResult| ProbeTarget {
        address: result.peer.pod_address(),
        ttl: 2,
        mtu: pod.link.mtu,
        source: None,
        host: None,
        tcp_address: None,
    };
    let silent = source.peers.iter().filter(|result| !result.reach.small);
    // On the way out, a packet that is too large is split, or sent again smaller. On the way in it
    // is lost, so that direction gets a test of its own.
    let as_mtu_test = |result: &&PeerResult| {
        let (_, fitting) = pod_network.inbound_link(&result.peer)?;
        (fitting < pod.link.mtu).then(|| (result.peer.bridge_address(), fitting))
    };
    let has_default_route = pod
        .link
        .routes
        .iter()
        .any(|destination| family.is_default(*destination));

    // Each pod pings the next one, in a ring.
    let is_neighbour = |other: &&ProbeSource| {
        other.pod.port.master.is_some()
            && other.pod.port.master == pod.port.master
            && other.address != address
            && address.contains(&other.address.addr())
            && !pod_network.subnet.isolates_pods
            && !(other.pod.port.is_isolated && pod.port.is_isolated)
    };
    let later = all.iter().skip_while(|other| other.address != address);
    let neighbour = later.chain(all).find(is_neighbour);

    PodProbeTargets {
        namespace: pod.namespace.into(),
        address: address.addr(),
        link: pod.link.index,
        node_link: pod.node_link.index,
        mtu: pod.link.mtu,
        gateway: pod_network.subnet.gateway_of(address),
        peers: source.peers.iter().map(to_peer).collect(),
        peer_bridges: silent.map(|result| result.peer.bridge_address()).collect(),
        mtu_tests: source.peers.iter().filter_map(as_mtu_test).collect(),
        node_gateway: node_gateway(pod_network, family)
            .filter(|gateway| has_default_route && !address.contains(gateway)),
        neighbour: neighbour.map(|other| other.address.addr()),
    }
}

/// Returns the node's default gateway in `family`, unless its address is link-local. A pod cannot
/// send to a link-local address of the node's network.
fn node_gateway(pod_network: &PodNetwork<'_>, family: Family) -> Option<IpAddr> {
    let is_link_local = |address: &IpAddr| matches!(address, IpAddr::V6(address) if address.is_unicast_link_local());
    let gateway = pod_network.live.default_gateway(family)?.gateway;
    gateway.filter(|address| !is_link_local(address))
}

/// Turns the replies that one pod address got into a result for each destination that it probed.
fn interpret_replies(
    pod_network: &PodNetwork<'_>,
    source: &ProbeSource<'_>,
    targets: &PodProbeTargets,
    replies: &PodReplies,
) -> Vec<TrafficResult> {
    let mut deliveries = Vec::new();
    if let Some(ping) = replies.gateway {
        deliveries.push((
            Destination::Gateway,
            targets.gateway,
            delivery_of_ping(ping),
            None,
        ));
    }
    if let Some((to, ping)) = targets.neighbour.zip(replies.neighbour) {
        deliveries.push((Destination::Neighbour, to, delivery_to_host(to, ping), None));
    }
    for (peer_result, peer_replies) in source.peers.iter().zip(&replies.peers) {
        if let Some(peer_replies) = peer_replies {
            let peer = &peer_result.peer;
            let mut delivery = delivery_to_peer(pod_network, peer, peer_replies);
            if replies.failed_mtu_tests.contains(&peer.bridge_address()) {
                delivery = delivery.max(Delivery::OnlySmallBack);
            }
            let destination = Destination::Peer(peer.clone());
            deliveries.push((
                destination,
                peer.pod_address(),
                delivery,
                peer_replies.route,
            ));
        }
    }
    if let Some((to, ping)) = targets.node_gateway.zip(replies.node_gateway) {
        deliveries.push((
            Destination::Outside,
            to,
            delivery_to_host(to, ping.reply),
            ping.route,
        ));
    }

    let is_forwarded = deliveries.iter().any(|(destination, _, delivery, _)| {
        *destination != Destination::Neighbour && *delivery <= Delivery::OnlySmall
    });
    let result = |(destination, to, delivery, route)| TrafficResult {
        reaches_peer_bridge: matches!(&destination, Destination::Peer(peer) if replies.answering_bridges.contains(&peer.bridge_address())),
        destination,
        delivery,
        pods: vec![source.pod.name.clone()],
        from: source.address,
        to,
        mtu: source.pod.link.mtu,
        node_link: source.pod.node_link.name.clone(),
        has_outdated_address: source.pod.has_outdated_address(&pod_network.subnet),
        crosses_bridge: replies.crosses_bridge
            || is_forwarded
            || replies.gateway == Some(PingResult::Refused(targets.gateway)),
        route,
        is_routed_back: replies.route_back.map(|hop| hop.link) == Some(targets.node_link),
        reverse_path_drops: replies.reverse_path_drops,
    };
    deliveries.into_iter().map(result).collect()
}

fn delivery_of_ping(ping: PingResult) -> Delivery {
    match ping {
        PingResult::Answered => Delivery::Passed,
        PingResult::Refused(by) => Delivery::Refused(by),
        PingResult::Silent => Delivery::Vanished,
    }
}

/// Judges a ping to another host. A refusal by that host itself counts as passed, since it proves
/// that packets get there and back.
fn delivery_to_host(host: IpAddr, ping: PingResult) -> Delivery {
    if ping == PingResult::Refused(host) {
        Delivery::Passed
    } else {
        delivery_of_ping(ping)
    }
}

/// Judges the probes to a peer's pod range. Only an answer from the peer counts as delivery. If the
/// peer is the next hop, its "time exceeded" may come from any of its addresses.
fn delivery_to_peer(
    pod_network: &PodNetwork<'_>,
    peer: &Peer,
    peer_replies: &Routed<ProbeReplies>,
) -> Delivery {
    let is_next_hop = peer_replies.route == Some(peer.hop);
    let is_peers = |reply: ProbeReply| {
        peer.owns(reply.from)
            || (reply.is_expiry && is_next_hop && !pod_network.live.has_address(reply.from))
    };
    match peer_replies.reply.any {
        _ if peer_replies.reply.full.is_some_and(is_peers) => Delivery::Passed,
        Some(reply) if is_peers(reply) => Delivery::OnlySmall,
        Some(reply) => Delivery::Refused(reply.from),
        None => Delivery::Vanished,
    }
}

/// Adds one pod's result to `results`, where the best delivery for each destination and family
/// wins.
///
/// Pods with outdated addresses are merged only with each other. Their loss has a cause of its own,
/// so it must neither hide another pod's loss nor be hidden.
fn merge_result(results: &mut Vec<TrafficResult>, new: TrafficResult) {
    let is_alike = |known: &&mut TrafficResult| {
        known.destination == new.destination
            && known.family() == new.family()
            && known.has_outdated_address == new.has_outdated_address
    };
    let Some(known) = results.iter_mut().find(is_alike) else {
        return results.push(new);
    };

    // A kernel withholds some of its refusals, so a refusal and silence count as the same loss.
    let are_both_lost = known.delivery.min(new.delivery) > Delivery::OnlySmall;
    if known.delivery == new.delivery || are_both_lost {
        known.delivery = known.delivery.min(new.delivery);
        known.reaches_peer_bridge |= new.reaches_peer_bridge;
        known.pods.extend(new.pods);
    } else if new.delivery < known.delivery {
        *known = new;
    }
}

/// Returns a phrase for each kind of destination that the probes reached, for the first line of the
/// report.
pub fn summarise_passed(results: &[TrafficResult], node_probes: &NodeProbes<'_>) -> Vec<String> {
    let passes = |destination: Destination| {
        let to_destination = || {
            results
                .iter()
                .filter(|result| result.destination == destination)
        };
        all_pass(to_destination())
            .then(|| to_destination().next())
            .flatten()
    };

    let mut phrases = Vec::new();
    if let Some(result) = passes(Destination::Gateway) {
        phrases.push(match &result.pods[..] {
            [pod] => format!("pod {pod} reaches its gateway"),
            pods => format!("pods {} reach their gateway", list(pods)),
        });
    }
    if passes(Destination::Neighbour).is_some() {
        phrases.push("each other".into());
    }
    phrases.extend(summarise_peers(results, node_probes));
    if passes(Destination::Outside).is_some() {
        phrases.push("the node's default gateway".into());
    }
    phrases
}

/// Returns a phrase such as "2 of 2 peers at 1450 bytes", or `None` if no peer was reached at full
/// size. It goes by the pods' probes, or by the node's own if no pod was measured.
fn summarise_peers(results: &[TrafficResult], node_probes: &NodeProbes<'_>) -> Option<String> {
    let to_peers: Vec<&TrafficResult> = results
        .iter()
        .filter(|result| result.destination.is_peer())
        .collect();
    let reached: BTreeSet<(IpAddr, u32)> = if results.is_empty() {
        let reached = node_probes
            .results
            .iter()
            .filter(|result| result.reach.full);
        reached
            .map(|result| (result.peer.pod_address(), result.peer.mtu))
            .collect()
    } else {
        let reached = to_peers
            .iter()
            .filter(|result| result.delivery == Delivery::Passed);
        let plain = reached.filter(|result| !result.has_outdated_address);
        let size = |result: &TrafficResult| match &result.destination {
            Destination::Peer(peer) => result.mtu.min(peer.mtu),
            _ => result.mtu,
        };
        plain.map(|result| (result.to, size(result))).collect()
    };

    let size = reached.iter().map(|(_, size)| size).min()?;
    let (count, tried) = (reached.len(), node_probes.results.len());
    Some(format!("{count} of {tried} peers at {size} bytes"))
}
