//! Reports each lost packet: where it stopped, from which pods, and what causes are known.

use std::collections::BTreeSet;

use super::outcome::{Delivery, Destination, TrafficResult};
use super::pod_network::PodNetwork;
use super::{defects, reverse_path};
use crate::doctor::context::Diagnosis;
use crate::doctor::finding::FindingCode;
use crate::doctor::firewall;
use crate::doctor::remedy::{Remedy, measure_again, sh};
use crate::sys::Family;
use crate::sys::text::first_few;

/// The findings by which nothing crosses the bridge, and by which nothing gets further.
const AT_THE_BRIDGE: [FindingCode; 3] = [
    FindingCode::BridgeDown,
    FindingCode::BridgeClash,
    FindingCode::RangeOverlap,
];
const BEYOND_IT: [FindingCode; 2] = [FindingCode::ForwardingOff, FindingCode::RangeOverlap];

pub fn check(exam: &mut Diagnosis<'_>, scene: &PodNetwork<'_>, outcomes: &[TrafficResult]) {
    let lost = outcomes.iter().filter(|it| is_news(scene, it));
    let (strays, lost): (Vec<&TrafficResult>, Vec<&TrafficResult>) =
        lost.partition(|it| it.is_stray);
    if let Some(stray) = strays.first() {
        let evidence = format!(
            "{}; {} is no longer this node's pod range",
            evidence(scene, &[stray]),
            stray.from.trunc()
        );
        exam.find(
            FindingCode::PodUnreachable,
            evidence,
            defects::recreate_pods(),
        );
    }

    for family in [Family::Ipv4, Family::Ipv6] {
        let of_family = || lost.iter().copied().filter(|it| it.family() == family);
        let to = |goal: Destination| Vec::from_iter(of_family().filter(|it| it.goal == goal));

        // Where nothing crosses the bridge, the further losses are the same one.
        let to_gateway = to(Destination::Gateway);
        report(exam, scene, &to_gateway);
        if to_gateway.iter().any(|it| !it.crosses_bridge) {
            continue;
        }

        let to_peers = of_family().filter(|it| it.goal.is_peer());
        let (narrow_back, to_peers): (Vec<_>, Vec<_>) =
            to_peers.partition(|it| it.fate == Delivery::OnlySmallBack);
        report_narrow_link(exam, scene, &narrow_back);
        let (narrow, closed): (Vec<_>, Vec<_>) = to_peers
            .into_iter()
            .partition(|it| it.fate == Delivery::OnlySmall);
        for losses in [
            to(Destination::Neighbour),
            closed,
            narrow,
            to(Destination::Out),
        ] {
            report(exam, scene, &losses);
        }
    }
    check_way_out(exam, scene, outcomes);
}

/// What the node's own probe lost too is in the finding about that peer.
pub fn is_news(scene: &PodNetwork<'_>, outcome: &TrafficResult) -> bool {
    let Destination::Peer(peer) = &outcome.goal else {
        return outcome.fate != Delivery::Passed;
    };
    let mut sightings = scene.round.sightings.iter();
    let reach = sightings.find(|it| it.peer == *peer).map(|it| it.reach);
    match outcome.fate {
        Delivery::Passed => false,
        Delivery::OnlySmallBack => true,
        Delivery::OnlySmall => reach.is_some_and(|it| it.full),
        Delivery::Refused(_) | Delivery::Vanished => reach.is_some_and(|it| it.small),
    }
}

/// Losses of one kind make one finding.
fn report(exam: &mut Diagnosis<'_>, scene: &PodNetwork<'_>, losses: &[&TrafficResult]) {
    let Some(first) = losses.first() else {
        return;
    };
    let mut evidence = evidence(scene, losses);

    // Each may have a cause of its own, so all are asked about.
    let mut is_explained = true;
    for loss in losses {
        is_explained &= has_known_cause(exam, scene, loss);
    }
    let by_filter = || reverse_path::cause(exam, scene.live, first.reverse_path_drops);
    let remedy = match detour(scene, first).or_else(by_filter) {
        Some((cause, remedy)) if !is_explained => {
            evidence += &format!("; {cause}");
            remedy
        }
        _ if is_explained => measure_again(),
        _ => search(first),
    };

    let code = match first.goal {
        Destination::Out => FindingCode::NoEgress,
        Destination::Gateway | Destination::Neighbour | Destination::Peer(_) => {
            FindingCode::PodUnreachable
        }
    };
    exam.find(code, evidence, remedy);
}

fn evidence(scene: &PodNetwork<'_>, losses: &[&TrafficResult]) -> String {
    let first = losses[0];
    let (to, link) = (first.to, &first.node_link);
    let peers = losses.iter().filter_map(|it| match &it.goal {
        Destination::Peer(peer) => Some(peer),
        _ => None,
    });
    let goal = match first.goal {
        Destination::Gateway => format!("their gateway {to}"),
        Destination::Neighbour => format!("another pod on {link}"),
        Destination::Peer(_) => first_few(peers),
        Destination::Out => format!("the node's default gateway {to}"),
    };

    let place = match (first.fate, &first.goal) {
        (Delivery::OnlySmallBack, _) => format!("get no answer if it has {} bytes", first.mtu),
        (Delivery::OnlySmall, _) => format!("vanish if they have {} bytes", first.mtu),
        (Delivery::Refused(by), _) if scene.live.has_address(by) => {
            "are refused by this node".into()
        }
        (Delivery::Refused(by), _) if by != first.from.addr() => format!("end at {by}"),
        _ if !first.crosses_bridge => format!("get no answer across {link}"),
        (_, Destination::Gateway) => format!("cross {link}, and the node does not answer them"),
        (_, Destination::Neighbour) => "vanish on that bridge".into(),
        _ => format!("cross {link}, and then they or their answers vanish"),
    };
    let control = match first.goal {
        Destination::Gateway => "",
        _ if first.fate == Delivery::OnlySmallBack => "",
        _ => ", while the node's own are answered",
    };

    let pods = BTreeSet::from_iter(losses.iter().flat_map(|it| &it.pods));
    format!(
        "packets from {} to {goal} {place}{control}",
        first_few(pods)
    )
}

fn has_known_cause(exam: &mut Diagnosis<'_>, scene: &PodNetwork<'_>, loss: &TrafficResult) -> bool {
    if loss.fate == Delivery::OnlySmall {
        return exam.has_found(FindingCode::MtuTooLarge);
    }
    let has_any = |codes: &[FindingCode]| codes.iter().any(|it| exam.has_found(*it));
    let is_known = match loss.goal {
        Destination::Gateway => !loss.crosses_bridge && has_any(&AT_THE_BRIDGE),
        Destination::Neighbour => false,
        Destination::Peer(_) | Destination::Out => has_any(&BEYOND_IT),
    };

    let flow = scene.flow_of(loss);
    if is_known {
        // The packet never got as far as the firewall, so it is no evidence against that.
        firewall::predict(exam, &flow);
        return true;
    }
    firewall::explain(exam, &flow)
}

/// The peers send more than this node's link takes in. Lowering the MTU of this node's pods does
/// not change that, so it is no cure.
fn report_narrow_link(exam: &mut Diagnosis<'_>, scene: &PodNetwork<'_>, losses: &[&TrafficResult]) {
    let Some(first) = losses.first() else {
        return;
    };
    let way_in = match &first.goal {
        Destination::Peer(peer) => scene.way_in(peer),
        _ => None,
    };
    let Some((link, _)) = way_in else {
        return report(exam, scene, losses);
    };

    let remedy: Remedy = sh!("ip link show {name}", name = link.name).comment(
        "only a person can choose: give it the other nodes' MTU, or lower theirs and all pods'",
    );
    for finding in &mut exam.report.findings {
        if finding.code == FindingCode::MtuTooLarge {
            finding.remedy = remedy.clone();
        }
    }
    let (lost, name, mtu) = (evidence(scene, losses), &link.name, link.mtu);
    let evidence = format!("{lost}; {name} takes in only {mtu} bytes");
    exam.find(FindingCode::PodUnreachable, evidence, remedy);
}

/// The kernel picks another route than the pods need: for the answer, or for the packet itself.
fn detour(scene: &PodNetwork<'_>, loss: &TrafficResult) -> Option<(String, Remedy)> {
    let right = match &loss.goal {
        Destination::Peer(peer) => Some(peer.hop.link),
        Destination::Out => scene.uplink(loss.family()),
        Destination::Gateway | Destination::Neighbour => None,
    };
    let taken = scene.live.link_at(loss.route.map(|it| it.link));

    let (cause, address) = if !loss.is_routed_back {
        let link = &loss.node_link;
        let cause = format!("the kernel passes over the route to the pods by {link}");
        (cause, loss.from.addr())
    } else if right.is_some() && taken.map(|it| it.index) != right {
        let effect = taken.map_or("drops them".into(), |it| {
            format!("sends them out of {}", it.name)
        });
        let cause = format!("a routing rule for the pods' packets {effect}");
        (cause, loss.to)
    } else {
        return None;
    };

    let version: u32 = if address.is_ipv4() { 4 } else { 6 };
    let remedy = sh!(
        "ip -{version} rule; ip -{version} route show table all match {address}",
        version,
        address
    )
    .comment(
        "only a person can take the pod range out of the route or rule that wins, such as a VPN's",
    );
    Some((cause, remedy))
}

fn search(loss: &TrafficResult) -> Remedy {
    let suspects = match loss.goal {
        _ if loss.fate == Delivery::OnlySmall => "a link that is narrower than the pods' own",
        Destination::Gateway | Destination::Neighbour => {
            "a network policy, ebtables or a tc filter"
        }
        Destination::Peer(_) => {
            "a network policy, or a firewall on the way that knows no pod address"
        }
        Destination::Out => "a network policy, or a gateway with no route back to the pods",
    };
    sh!(
        "timeout 10 tcpdump -ni any host {pod} || true",
        pod = loss.from.addr()
    )
    .comment(format!(
        "only a person can find what drops them, such as {suspects}; run doctor meanwhile"
    ))
}

fn check_way_out(exam: &mut Diagnosis<'_>, scene: &PodNetwork<'_>, outcomes: &[TrafficResult]) {
    let families = BTreeSet::from_iter(outcomes.iter().map(TrafficResult::family));
    let mut promised = families.clone();
    promised.retain(|it| scene.segment.default_routes.contains(it));

    // Many dual-stack nodes have a way out in one family only.
    if !promised.is_empty() && !promised.iter().any(|it| scene.live.has_default_route(*it)) {
        let text = "the node has no default route, so pods reach only the networks that it has a \
            route to; unless that is meant, as in an air gap: ip route add default via GATEWAY";
        return exam.note(FindingCode::NoEgress, text.into());
    }

    for family in families {
        let is_tried = |it: &TrafficResult| it.goal == Destination::Out && it.family() == family;
        if !outcomes.iter().any(is_tried) {
            exam.skipped(format!(
                "the pods' way out by {family}: they are routed to no default gateway that answers the node"
            ));
        }
    }
}
