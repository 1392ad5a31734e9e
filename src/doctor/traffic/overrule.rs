//! Lets measurements overrule predictions: when a packet passes, each finding that predicted its
//! loss becomes a note.

use super::measure::{Delivery, Destination, TrafficResult, all_pass};
use super::pod_network::PodNetwork;
use super::pods::RunningPod;
use crate::doctor::context::Diagnosis;
use crate::doctor::finding::FindingCode;
use crate::doctor::peers::NodeProbes;
use crate::peers::{Peer, PeerState};
use crate::sys::{Link, NetworkState};

/// Turns findings about unreachable peers and the MTU into notes, if the pods' own packets reach
/// those peers. The node's probes, on which such findings rest, only stand in for the pods'.
pub fn overrule_peer_findings(
    diagnosis: &mut Diagnosis<'_>,
    pod_network: &PodNetwork<'_>,
    pods: &[RunningPod<'_>],
    results: &[TrafficResult],
) {
    let lost = pod_network.node_probes.lost_peers();
    let pods_reach_lost_peers = !lost.is_empty()
        && lost
            .iter()
            .all(|probed| reaches_peer(results, &probed.peer));
    let pods_reach_their_bridges = !lost.is_empty()
        && lost
            .iter()
            .all(|probed| reaches_bridge(results, &probed.peer));
    if pods_reach_lost_peers {
        demote_to_notes(
            diagnosis,
            FindingCode::PeerUnreachable,
            "pods' packets to those peers",
        );
    } else if pods_reach_their_bridges {
        // Such a peer sends no "time exceeded", or forwards nothing. Its own `doctor` knows which.
        let packets = "run `cni-installer doctor` on those peers: pods' pings to their bridges";
        demote_to_notes(diagnosis, FindingCode::PeerUnreachable, packets);
    }

    // The probes say something about future pods only if the running ones have the config's MTU.
    let is_uniform = pods
        .iter()
        .all(|pod| Some(pod.mtu()) == pod_network.subnet.mtu);
    if is_uniform && all_pass(results.iter().filter(|result| result.destination.is_peer())) {
        demote_to_notes(
            diagnosis,
            FindingCode::MtuTooLarge,
            "a pod's largest packets",
        );

        let peer_results = pod_network.node_probes.results.iter();
        let mut narrow = peer_results.filter(|result| result.state() == PeerState::PathMtu);
        if narrow.all(|result| reaches_peer(results, &result.peer)) {
            demote_to_notes(diagnosis, FindingCode::PathMtu, "a pod's largest packets");
        }
    }
}

/// Gives each `mtu-too-large` finding the remedy of `path-mtu`, if that was found too.
///
/// The path is then narrower than the node's own link. An MTU that only fits that link is no cure,
/// and pods that work would be recreated with it.
pub fn prefer_path_mtu_remedy(diagnosis: &mut Diagnosis<'_>) {
    let findings = &mut diagnosis.report.findings;
    let of_path = findings
        .iter()
        .find(|finding| finding.code == FindingCode::PathMtu);
    let Some(remedy) = of_path.map(|finding| finding.remedy.clone()) else {
        return;
    };
    for finding in findings
        .iter_mut()
        .filter(|finding| finding.code == FindingCode::MtuTooLarge)
    {
        finding.remedy = remedy.clone();
    }
}

/// Turns `bridge-down` into notes if the pods reach their gateway, and `forwarding-off` if every
/// probe passed and every direction was tried.
pub fn overrule_local_findings(
    diagnosis: &mut Diagnosis<'_>,
    live: &NetworkState,
    results: &[TrafficResult],
) {
    let to_gateway = || {
        results
            .iter()
            .filter(|result| result.destination == Destination::Gateway)
    };
    if all_pass(to_gateway()) {
        demote_to_notes(
            diagnosis,
            FindingCode::BridgeDown,
            "pods' packets to their gateway",
        );
    }

    // Forwarding has a switch for each link and family, so every way must have been tried.
    let has_tunnel = live.links.iter().any(Link::is_flannel_tunnel);
    let is_each_way_tried = to_gateway().all(|first| {
        let of_family = || {
            results
                .iter()
                .filter(|result| result.family() == first.family())
        };
        of_family().any(|result| result.destination == Destination::Outside)
            && (!has_tunnel || of_family().any(|result| result.destination.is_peer()))
    });
    let is_nothing_lost = all_pass(results.iter()) && all_pass(to_gateway());
    if is_nothing_lost && is_each_way_tried {
        demote_to_notes(diagnosis, FindingCode::ForwardingOff, "pods' packets");
    }
}

/// Turns `tunnel-down` and `tunnel-range` into notes if the peers of each address family answer. A
/// tunnel that looks bad is then one that a former back end has left behind.
pub fn overrule_tunnel_findings(
    diagnosis: &mut Diagnosis<'_>,
    node_probes: &NodeProbes<'_>,
    results: &[TrafficResult],
) {
    let Some(peer_list) = &node_probes.peer_list else {
        return;
    };
    let is_by_tunnel = |peer: &Peer| {
        let link = peer_list.network.link_at(Some(peer.hop.link));
        link.is_some_and(Link::is_flannel_tunnel)
    };
    // A peer that the node's probes lost still counts as answering if pods reach it, unless it is
    // behind a tunnel. A tunnel with a wrong address may carry the pods' packets and lose the
    // node's, so there the loss confirms the finding.
    let is_excused = |peer: &Peer| reaches_bridge(results, peer) && !is_by_tunnel(peer);

    let do_peers_answer = !node_probes.results.is_empty()
        && peer_list.families_without_peers().is_empty()
        && node_probes
            .lost_peers()
            .iter()
            .all(|probed| is_excused(&probed.peer));
    if do_peers_answer && !diagnosis.has_finding(FindingCode::PeerRouteMissing) {
        demote_to_notes(diagnosis, FindingCode::TunnelDown, "packets to other nodes");
        demote_to_notes(
            diagnosis,
            FindingCode::TunnelRange,
            "packets to other nodes",
        );
    }
}

/// Returns true if a pod's full-size probe to the pod range of `peer` passed.
fn reaches_peer(results: &[TrafficResult], peer: &Peer) -> bool {
    let destination = Destination::Peer(peer.clone());
    results
        .iter()
        .any(|result| result.destination == destination && result.delivery == Delivery::Passed)
}

/// Returns true if a pod reached `peer`, either in its pod range or at its bridge's address.
fn reaches_bridge(results: &[TrafficResult], peer: &Peer) -> bool {
    let destination = Destination::Peer(peer.clone());
    let is_answered =
        |result: &TrafficResult| result.destination == destination && result.reaches_peer_bridge;
    reaches_peer(results, peer) || results.iter().any(is_answered)
}

/// Replaces each finding with `code` by a note, which says that `packets` pass in spite of it.
fn demote_to_notes(diagnosis: &mut Diagnosis<'_>, code: FindingCode, packets: &str) {
    let findings = &mut diagnosis.report.findings;
    let overruled: Vec<_> = findings
        .extract_if(.., |finding| finding.code == code)
        .collect();
    for finding in overruled {
        let text = format!(
            "{packets} get through, although it looks as if {}",
            finding.evidence
        );
        diagnosis.add_note(code, text);
    }
}
