//! A packet that passes turns each finding that predicted its loss into a note.

use super::outcome::{Delivery, Destination, TrafficResult, all_pass};
use super::pod_network::PodNetwork;
use super::pods::RunningPod;
use crate::doctor::context::Diagnosis;
use crate::doctor::finding::FindingCode;
use crate::doctor::peers::NodeProbes;
use crate::peers::{Peer, PeerState};
use crate::sys::{Link, NetworkState};

/// The node's own probes only stand in for the pods'.
pub fn between_nodes(
    exam: &mut Diagnosis<'_>,
    scene: &PodNetwork<'_>,
    pods: &[RunningPod<'_>],
    outcomes: &[TrafficResult],
) {
    let lost = scene.round.lost();
    if !lost.is_empty() && lost.iter().all(|it| reaches(outcomes, &it.peer)) {
        overrule(
            exam,
            FindingCode::PeerUnreachable,
            "pods' packets to those peers",
        );
    } else if !lost.is_empty() && lost.iter().all(|it| reaches_bridge(outcomes, &it.peer)) {
        // Such a peer sends no "time exceeded", or forwards nothing. Its own `doctor` knows which.
        let packets = "run `cni-installer doctor` on those peers: pods' pings to their bridges";
        overrule(exam, FindingCode::PeerUnreachable, packets);
    }

    // Only a pod with the config's MTU speaks for the pods to come.
    let is_uniform = pods.iter().all(|it| Some(it.mtu()) == scene.segment.mtu);
    if is_uniform && all_pass(outcomes.iter().filter(|it| it.goal.is_peer())) {
        overrule(exam, FindingCode::MtuTooLarge, "a pod's largest packets");

        let sightings = scene.round.sightings.iter();
        let mut narrow = sightings.filter(|it| it.state() == PeerState::PathMtu);
        if narrow.all(|it| reaches(outcomes, &it.peer)) {
            overrule(exam, FindingCode::PathMtu, "a pod's largest packets");
        }
    }
}

/// Where the path is narrower than the node's own link, an MTU that fits that link is no cure.
/// Pods that work would be recreated with it.
pub fn mtu_remedy(exam: &mut Diagnosis<'_>) {
    let findings = &mut exam.report.findings;
    let of_path = findings.iter().find(|it| it.code == FindingCode::PathMtu);
    let Some(remedy) = of_path.map(|it| it.remedy.clone()) else {
        return;
    };
    for finding in findings
        .iter_mut()
        .filter(|it| it.code == FindingCode::MtuTooLarge)
    {
        finding.remedy = remedy.clone();
    }
}

pub fn on_this_node(exam: &mut Diagnosis<'_>, live: &NetworkState, outcomes: &[TrafficResult]) {
    let to_gateway = || outcomes.iter().filter(|it| it.goal == Destination::Gateway);
    if all_pass(to_gateway()) {
        overrule(
            exam,
            FindingCode::BridgeDown,
            "pods' packets to their gateway",
        );
    }

    // Forwarding has a switch for each link and family, so every way must have been tried.
    let has_tunnel = live.links.iter().any(Link::is_flannel_tunnel);
    let is_each_way_tried = to_gateway().all(|first| {
        let of_family = || outcomes.iter().filter(|it| it.family() == first.family());
        of_family().any(|it| it.goal == Destination::Out)
            && (!has_tunnel || of_family().any(|it| it.goal.is_peer()))
    });
    if all_pass(outcomes.iter()) && all_pass(to_gateway()) && is_each_way_tried {
        overrule(exam, FindingCode::ForwardingOff, "pods' packets");
    }
}

/// While the peers of each family answer, a tunnel that looks bad is one that a former back end has
/// left.
pub fn idle_tunnels(exam: &mut Diagnosis<'_>, round: &NodeProbes<'_>, outcomes: &[TrafficResult]) {
    let Some(listing) = &round.listing else {
        return;
    };
    let is_by_tunnel = |peer: &Peer| {
        let link = listing.network.link_at(Some(peer.hop.link));
        link.is_some_and(Link::is_flannel_tunnel)
    };
    // A tunnel with a wrong address may carry the pods' packets, and lose the node's.
    let is_excused = |peer: &Peer| reaches_bridge(outcomes, peer) && !is_by_tunnel(peer);

    if !round.sightings.is_empty()
        && listing.families_without_peers().is_empty()
        && round.lost().iter().all(|it| is_excused(&it.peer))
        && !exam.has_found(FindingCode::PeerRouteMissing)
    {
        overrule(exam, FindingCode::TunnelDown, "packets to other nodes");
        overrule(exam, FindingCode::TunnelRange, "packets to other nodes");
    }
}

fn reaches(outcomes: &[TrafficResult], peer: &Peer) -> bool {
    let goal = Destination::Peer(peer.clone());
    outcomes
        .iter()
        .any(|it| it.goal == goal && it.fate == Delivery::Passed)
}

fn reaches_bridge(outcomes: &[TrafficResult], peer: &Peer) -> bool {
    let goal = Destination::Peer(peer.clone());
    let is_answered = |it: &TrafficResult| it.goal == goal && it.reaches_far_bridge;
    reaches(outcomes, peer) || outcomes.iter().any(is_answered)
}

fn overrule(exam: &mut Diagnosis<'_>, code: FindingCode, packets: &str) {
    let findings = &mut exam.report.findings;
    let overruled: Vec<_> = findings.extract_if(.., |it| it.code == code).collect();
    for finding in overruled {
        let text = format!("{packets} pass, against this sign: {}", finding.evidence);
        exam.note(code, text);
    }
}
