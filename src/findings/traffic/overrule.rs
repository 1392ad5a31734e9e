//! A packet that passes turns each finding that predicted its loss into a note.

use super::outcome::{Fate, Goal, Outcome, all_pass};
use super::scene::Scene;
use crate::analysis::attached::Pod;
use crate::findings::exam::Exam;
use crate::findings::finding::Code;
use crate::findings::peers::Round;
use crate::model::network::{Link, Network};
use crate::model::peer::{Peer, PeerState};

/// The node's own probes only stand in for the pods'.
pub fn between_nodes(
    exam: &mut Exam<'_>,
    scene: &Scene<'_>,
    pods: &[Pod<'_>],
    outcomes: &[Outcome],
) {
    let lost = scene.round.lost();
    if !lost.is_empty() && lost.iter().all(|it| reaches(outcomes, &it.peer)) {
        overrule(exam, Code::PeerUnreachable, "pods' packets to those peers");
    } else if !lost.is_empty() && lost.iter().all(|it| reaches_bridge(outcomes, &it.peer)) {
        // Such a peer sends no "time exceeded", or forwards nothing. Its own `doctor` knows which.
        let packets = "run `cni-installer doctor` on those peers: pods' pings to their bridges";
        overrule(exam, Code::PeerUnreachable, packets);
    }

    // Only a pod with the config's MTU speaks for the pods to come.
    let is_uniform = pods.iter().all(|it| Some(it.mtu()) == scene.segment.mtu);
    if is_uniform && all_pass(outcomes.iter().filter(|it| it.goal.is_peer())) {
        overrule(exam, Code::MtuTooLarge, "a pod's largest packets");

        let sightings = scene.round.sightings.iter();
        let mut narrow = sightings.filter(|it| it.state() == PeerState::PathMtu);
        if narrow.all(|it| reaches(outcomes, &it.peer)) {
            overrule(exam, Code::PathMtu, "a pod's largest packets");
        }
    }
}

/// Where the path is narrower than the node's own link, an MTU that fits that link is no cure.
/// Pods that work would be recreated with it.
pub fn mtu_remedy(exam: &mut Exam<'_>) {
    let findings = &mut exam.report.findings;
    let of_path = findings.iter().find(|it| it.code == Code::PathMtu);
    let Some(remedy) = of_path.map(|it| it.remedy.clone()) else {
        return;
    };
    for finding in findings
        .iter_mut()
        .filter(|it| it.code == Code::MtuTooLarge)
    {
        finding.remedy = remedy.clone();
    }
}

pub fn on_this_node(exam: &mut Exam<'_>, live: &Network, outcomes: &[Outcome]) {
    let to_gateway = || outcomes.iter().filter(|it| it.goal == Goal::Gateway);
    if all_pass(to_gateway()) {
        overrule(exam, Code::BridgeDown, "pods' packets to their gateway");
    }

    // Forwarding has a switch for each link and family, so every way must have been tried.
    let has_tunnel = live.links.iter().any(Link::is_flannel_tunnel);
    let is_each_way_tried = to_gateway().all(|first| {
        let of_family = || outcomes.iter().filter(|it| it.family() == first.family());
        of_family().any(|it| it.goal == Goal::Out)
            && (!has_tunnel || of_family().any(|it| it.goal.is_peer()))
    });
    if all_pass(outcomes.iter()) && all_pass(to_gateway()) && is_each_way_tried {
        overrule(exam, Code::ForwardingOff, "pods' packets");
    }
}

/// While the peers of each family answer, a tunnel that looks bad is one that a former back end has
/// left.
pub fn idle_tunnels(exam: &mut Exam<'_>, round: &Round<'_>, outcomes: &[Outcome]) {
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
        && !exam.has_found(Code::PeerRouteMissing)
    {
        overrule(exam, Code::TunnelDown, "packets to other nodes");
        overrule(exam, Code::TunnelRange, "packets to other nodes");
    }
}

fn reaches(outcomes: &[Outcome], peer: &Peer) -> bool {
    let goal = Goal::Peer(peer.clone());
    outcomes
        .iter()
        .any(|it| it.goal == goal && it.fate == Fate::Passed)
}

fn reaches_bridge(outcomes: &[Outcome], peer: &Peer) -> bool {
    let goal = Goal::Peer(peer.clone());
    let is_answered = |it: &Outcome| it.goal == goal && it.reaches_far_bridge;
    reaches(outcomes, peer) || outcomes.iter().any(is_answered)
}

fn overrule(exam: &mut Exam<'_>, code: Code, packets: &str) {
    let findings = &mut exam.report.findings;
    let overruled: Vec<_> = findings.extract_if(.., |it| it.code == code).collect();
    for finding in overruled {
        let text = format!("{packets} pass, against this sign: {}", finding.evidence);
        exam.note(code, text);
    }
}
