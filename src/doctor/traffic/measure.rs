//! Aims the pods' probes, and sums their replies up for each goal.

use std::collections::BTreeSet;
use std::net::IpAddr;

use ipnet::IpNet;

use super::outcome::{Delivery, Destination, TrafficResult, all_pass};
use super::pod_network::PodNetwork;
use super::pods::{self, RunningPod};
use super::probe_types::{PodProbeTargets, PodReplies, Routed};
use crate::doctor::context::Diagnosis;
use crate::doctor::peers::NodeProbes;
use crate::peers::{Peer, PeerResult};
use crate::sys::text::list;
use crate::sys::{Family, PingResult, ProbeReplies, ProbeReply, ProbeTarget};

/// One address of one pod.
struct ProbeSource<'a> {
    pod: &'a RunningPod<'a>,
    address: IpNet,
    peers: Vec<&'a PeerResult>,
}

pub fn outcomes(
    exam: &Diagnosis<'_>,
    scene: &PodNetwork<'_>,
    pods: &[&RunningPod<'_>],
) -> Result<Vec<TrafficResult>, String> {
    let mut sources = Vec::new();
    for pod in pods::to_probe(pods, &scene.segment) {
        sources.extend(pod.addresses.iter().map(|&address| ProbeSource {
            pod,
            address,
            peers: peers_for(scene, address.addr()),
        }));
    }
    if sources.is_empty() {
        return Err("no pod can send a probe".into());
    }

    let aims: Vec<PodProbeTargets> = sources.iter().map(|it| aim(scene, it, &sources)).collect();
    let replies = exam.probes.pod_replies.get(&aims);
    let replies = replies.map_err(|error| error.message)?;

    let mut outcomes = Vec::new();
    for ((source, aims), replies) in sources.iter().zip(&aims).zip(replies) {
        let own = replies.iter().flat_map(|it| read(scene, source, aims, it));
        for outcome in own {
            merge(&mut outcomes, outcome);
        }
    }
    if outcomes.is_empty() {
        return Err("the pods have ended, or may not ping, which takes NET_RAW".into());
    }
    Ok(outcomes)
}

/// Those that answer the node, and those whose silence is a finding, which a pod may overrule.
fn peers_for<'a>(scene: &PodNetwork<'a>, address: IpAddr) -> Vec<&'a PeerResult> {
    let lost = scene.round.lost();
    let clusters = &scene.segment.clusters;
    let is_flannels = !clusters.is_empty() || scene.round.is_own(address);
    let is_fit = |it: &&PeerResult| {
        is_flannels
            && it.peer.family() == Family::of(address)
            && it.silence_counts()
            && (it.reach.small || lost.contains(it))
    };
    scene.round.sightings.iter().filter(is_fit).collect()
}

fn aim(
    scene: &PodNetwork<'_>,
    source: &ProbeSource<'_>,
    all: &[ProbeSource<'_>],
) -> PodProbeTargets {
    let ProbeSource { pod, address, .. } = *source;
    let family = Family::of(address.addr());
    let to_peer = |it: &&PeerResult| ProbeTarget {
        target: it.peer.pod_address(),
        ttl: 2,
        mtu: pod.link.mtu,
        host: None,
    };
    let silent = source.peers.iter().filter(|it| !it.reach.small);
    // Going out, a packet that is too large is split or sent again smaller. Coming in, it is lost.
    let as_sender = |it: &&PeerResult| {
        let (_, fitting) = scene.way_in(&it.peer)?;
        (fitting < pod.link.mtu).then(|| (it.peer.bridge_address(), fitting))
    };
    let has_default_route = pod.link.routes.iter().any(|it| family.is_default(*it));

    // Each pod calls the next, in a ring.
    let is_neighbour = |it: &&ProbeSource| {
        it.pod.port.master.is_some()
            && it.pod.port.master == pod.port.master
            && it.address != address
            && address.contains(&it.address.addr())
            && !scene.segment.isolates
            && !(it.pod.port.is_isolated && pod.port.is_isolated)
    };
    let later = all.iter().skip_while(|it| it.address != address);
    let neighbour = later.chain(all).find(is_neighbour);

    PodProbeTargets {
        namespace: pod.namespace.into(),
        address: address.addr(),
        link: pod.link.index,
        node_link: pod.node_link.index,
        mtu: pod.link.mtu,
        gateway: scene.segment.gateway_of(address),
        peers: source.peers.iter().map(to_peer).collect(),
        far_bridges: silent.map(|it| it.peer.bridge_address()).collect(),
        senders: source.peers.iter().filter_map(as_sender).collect(),
        way_out: way_out(scene, family).filter(|it| has_default_route && !address.contains(it)),
        neighbour: neighbour.map(|it| it.address.addr()),
    }
}

/// A pod cannot send to a link-local address of the node's network.
fn way_out(scene: &PodNetwork<'_>, family: Family) -> Option<IpAddr> {
    let is_link_local = |it: &IpAddr| matches!(it, IpAddr::V6(it) if it.is_unicast_link_local());
    let gateway = scene.live.default_gateway(family)?.gateway;
    gateway.filter(|it| !is_link_local(it))
}

fn read(
    scene: &PodNetwork<'_>,
    source: &ProbeSource<'_>,
    aims: &PodProbeTargets,
    replies: &PodReplies,
) -> Vec<TrafficResult> {
    let mut fates = Vec::new();
    if let Some(knock) = replies.gateway {
        fates.push((Destination::Gateway, aims.gateway, fate_of(knock), None));
    }
    if let Some((to, knock)) = aims.neighbour.zip(replies.neighbour) {
        fates.push((Destination::Neighbour, to, fate_at(to, knock), None));
    }
    for (sighting, heard) in source.peers.iter().zip(&replies.peers) {
        if let Some(heard) = heard {
            let peer = &sighting.peer;
            let mut fate = fate_at_peer(scene, peer, heard);
            if replies.narrow_senders.contains(&peer.bridge_address()) {
                fate = fate.max(Delivery::OnlySmallBack);
            }
            let goal = Destination::Peer(peer.clone());
            fates.push((goal, peer.pod_address(), fate, heard.route));
        }
    }
    if let Some((to, knock)) = aims.way_out.zip(replies.way_out) {
        fates.push((Destination::Out, to, fate_at(to, knock.reply), knock.route));
    }

    let is_forwarded = fates
        .iter()
        .any(|(goal, _, fate, _)| *goal != Destination::Neighbour && *fate <= Delivery::OnlySmall);
    let outcome = |(goal, to, fate, route)| TrafficResult {
        reaches_far_bridge: matches!(&goal, Destination::Peer(it) if replies.far_bridges.contains(&it.bridge_address())),
        goal,
        fate,
        pods: vec![source.pod.name.clone()],
        from: source.address,
        to,
        mtu: source.pod.link.mtu,
        node_link: source.pod.node_link.name.clone(),
        is_stray: source.pod.is_stray(&scene.segment),
        crosses_bridge: replies.crosses_bridge
            || is_forwarded
            || replies.gateway == Some(PingResult::Refused(aims.gateway)),
        route,
        is_routed_back: replies.route_back.map(|it| it.link) == Some(aims.node_link),
        reverse_path_drops: replies.reverse_path_drops,
    };
    fates.into_iter().map(outcome).collect()
}

fn fate_of(knock: PingResult) -> Delivery {
    match knock {
        PingResult::Answered => Delivery::Passed,
        PingResult::Refused(by) => Delivery::Refused(by),
        PingResult::Silent => Delivery::Vanished,
    }
}

/// Another host's own refusal proves the way to it.
fn fate_at(host: IpAddr, knock: PingResult) -> Delivery {
    if knock == PingResult::Refused(host) {
        Delivery::Passed
    } else {
        fate_of(knock)
    }
}

/// Only the peer's answer counts. It may come from any of its addresses, if it is the next hop.
fn fate_at_peer(scene: &PodNetwork<'_>, peer: &Peer, heard: &Routed<ProbeReplies>) -> Delivery {
    let is_next_hop = heard.route == Some(peer.hop);
    let is_peers = |reply: ProbeReply| {
        peer.owns(reply.from)
            || (reply.is_expiry && is_next_hop && !scene.live.has_address(reply.from))
    };
    match heard.reply.any {
        _ if heard.reply.full.is_some_and(is_peers) => Delivery::Passed,
        Some(reply) if is_peers(reply) => Delivery::OnlySmall,
        Some(reply) => Delivery::Refused(reply.from),
        None => Delivery::Vanished,
    }
}

/// A stray pod's loss has a reason of its own, so it neither hides another's nor is hidden.
fn merge(outcomes: &mut Vec<TrafficResult>, new: TrafficResult) {
    let is_alike = |it: &&mut TrafficResult| {
        it.goal == new.goal && it.family() == new.family() && it.is_stray == new.is_stray
    };
    let Some(known) = outcomes.iter_mut().find(is_alike) else {
        return outcomes.push(new);
    };

    // A kernel withholds some of its refusals, so those and silence are one loss.
    let are_both_lost = known.fate.min(new.fate) > Delivery::OnlySmall;
    if known.fate == new.fate || are_both_lost {
        known.fate = known.fate.min(new.fate);
        known.reaches_far_bridge |= new.reaches_far_bridge;
        known.pods.extend(new.pods);
    } else if new.fate < known.fate {
        *known = new;
    }
}

/// What passed, for the first line of the report.
pub fn summary(outcomes: &[TrafficResult], round: &NodeProbes<'_>) -> Vec<String> {
    let passes = |goal: Destination| {
        let to_goal = || outcomes.iter().filter(|it| it.goal == goal);
        all_pass(to_goal()).then(|| to_goal().next()).flatten()
    };

    let mut phrases = Vec::new();
    if let Some(outcome) = passes(Destination::Gateway) {
        phrases.push(match &outcome.pods[..] {
            [pod] => format!("pod {pod} reaches its gateway"),
            pods => format!("pods {} reach their gateway", list(pods)),
        });
    }
    if passes(Destination::Neighbour).is_some() {
        phrases.push("each other".into());
    }
    phrases.extend(summary_of_peers(outcomes, round));
    if passes(Destination::Out).is_some() {
        phrases.push("the node's default gateway".into());
    }
    phrases
}

/// By the pods' probes, or without any by the node's.
fn summary_of_peers(outcomes: &[TrafficResult], round: &NodeProbes<'_>) -> Option<String> {
    let to_peers: Vec<&TrafficResult> = outcomes.iter().filter(|it| it.goal.is_peer()).collect();
    let reached: BTreeSet<(IpAddr, u32)> = if outcomes.is_empty() {
        let reached = round.sightings.iter().filter(|it| it.reach.full);
        reached
            .map(|it| (it.peer.pod_address(), it.peer.mtu))
            .collect()
    } else {
        let reached = to_peers.iter().filter(|it| it.fate == Delivery::Passed);
        let plain = reached.filter(|it| !it.is_stray);
        plain.map(|it| (it.to, it.mtu)).collect()
    };

    let size = reached.iter().map(|(_, size)| size).min()?;
    let (count, tried) = (reached.len(), round.sightings.len());
    Some(format!("{count} of {tried} peers at {size} bytes"))
}
