//! Reports each lost packet: where it stopped, from which pods, and what causes are known.

use std::collections::BTreeSet;

use super::measure::{Delivery, Destination, TrafficResult};
use super::pod_network::PodNetwork;
use super::{defects, discards};
use crate::doctor::context::Diagnosis;
use crate::doctor::finding::FindingCode;
use crate::doctor::firewall;
use crate::doctor::remedy::{Remedy, measure_again, set_sysctl, sh};
use crate::sys::Family;
use crate::sys::text::first_few;

/// The findings that explain why nothing crosses the bridge.
const BRIDGE_FAULTS: [FindingCode; 3] = [
    FindingCode::BridgeDown,
    FindingCode::BridgeClash,
    FindingCode::RangeOverlap,
];
/// The findings that explain why nothing gets beyond the node.
const FORWARDING_FAULTS: [FindingCode; 2] = [FindingCode::ForwardingOff, FindingCode::RangeOverlap];

/// Reports the lost probes among `results`, with one finding for each kind of loss and address
/// family. Pods with outdated addresses get a finding of their own.
pub fn report_losses(
    diagnosis: &mut Diagnosis<'_>,
    pod_network: &PodNetwork<'_>,
    results: &[TrafficResult],
) {
    let lost = results
        .iter()
        .filter(|result| is_unreported_loss(pod_network, result));
    let (strays, lost): (Vec<&TrafficResult>, Vec<&TrafficResult>) =
        lost.partition(|loss| loss.has_outdated_address);
    if let Some(stray) = strays.first() {
        let evidence = format!(
            "{}; {} is no longer this node's pod range",
            describe_losses(pod_network, &[stray]),
            stray.from.trunc()
        );
        diagnosis.add_finding(
            FindingCode::PodUnreachable,
            evidence,
            defects::recreate_pods(),
        );
    }

    for family in [Family::Ipv4, Family::Ipv6] {
        let of_family = || lost.iter().copied().filter(|loss| loss.family() == family);
        let to = |destination: Destination| {
            Vec::from_iter(of_family().filter(|loss| loss.destination == destination))
        };

        // If nothing crosses the bridge, all further losses have that same cause.
        let to_gateway = to(Destination::Gateway);
        report_loss_group(diagnosis, pod_network, &to_gateway);
        if to_gateway.iter().any(|loss| !loss.crosses_bridge) {
            continue;
        }

        let to_peers = of_family().filter(|loss| loss.destination.is_peer());
        let (narrow_back, to_peers): (Vec<_>, Vec<_>) =
            to_peers.partition(|loss| loss.delivery == Delivery::OnlySmallBack);
        report_narrow_link(diagnosis, pod_network, &narrow_back);
        let (narrow, closed): (Vec<_>, Vec<_>) = to_peers
            .into_iter()
            .partition(|loss| loss.delivery == Delivery::OnlySmall);
        for losses in [
            to(Destination::Neighbour),
            closed,
            narrow,
            to(Destination::Outside),
        ] {
            report_loss_group(diagnosis, pod_network, &losses);
        }
    }
    note_unmeasured_egress(diagnosis, pod_network, results);
}

/// Returns true if `result` is a loss that needs a finding of its own. What the node's own probe
/// lost too is already in the finding about that peer.
pub fn is_unreported_loss(pod_network: &PodNetwork<'_>, result: &TrafficResult) -> bool {
    let Destination::Peer(peer) = &result.destination else {
        return result.delivery != Delivery::Passed;
    };
    let mut peer_results = pod_network.node_probes.results.iter();
    let reach = peer_results
        .find(|probed| probed.peer == *peer)
        .map(|probed| probed.reach);
    match result.delivery {
        Delivery::Passed => false,
        Delivery::OnlySmallBack => true,
        Delivery::OnlySmall => reach.is_some_and(|reach| !reach.is_narrow),
        Delivery::Refused(_) => reach.is_some_and(|reach| reach.answers()),
        // A peer that answers the node only by TCP may ignore this probe too.
        Delivery::Vanished => reach.is_some_and(|reach| reach.small),
    }
}

/// Makes one finding of `losses`, which are all of one kind.
///
/// If other findings explain them all, the remedy is to measure again. Otherwise the cause is
/// sought in the routes and in `rp_filter`, and the last resort is tcpdump.
fn report_loss_group(
    diagnosis: &mut Diagnosis<'_>,
    pod_network: &PodNetwork<'_>,
    losses: &[&TrafficResult],
) {
    let Some(first) = losses.first() else {
        return;
    };
    let mut evidence = describe_losses(pod_network, losses);

    // Each loss may have a cause of its own, so the loop does not stop early.
    let mut is_explained = true;
    for loss in losses {
        is_explained &= report_known_causes(diagnosis, pod_network, loss);
    }
    let by_filter =
        || discards::rp_filter_cause(diagnosis, pod_network.live, first.reverse_path_drops);
    let remedy = match wrong_route_cause(pod_network, first).or_else(by_filter) {
        Some((cause, remedy)) if !is_explained => {
            evidence += &format!("; {cause}");
            remedy
        }
        _ if is_explained => measure_again(),
        _ => tcpdump_remedy(first),
    };

    let code = match first.destination {
        Destination::Outside => FindingCode::NoEgress,
        Destination::Gateway | Destination::Neighbour | Destination::Peer(_) => {
            FindingCode::PodUnreachable
        }
    };
    diagnosis.add_finding(code, evidence, remedy);
}

/// Returns the evidence for `losses`, which must not be empty: from which pods the packets came,
/// where they went, and where they stopped.
fn describe_losses(pod_network: &PodNetwork<'_>, losses: &[&TrafficResult]) -> String {
    let first = losses[0];
    let (to, link) = (first.to, &first.node_link);
    let peers = losses.iter().filter_map(|loss| match &loss.destination {
        Destination::Peer(peer) => Some(peer),
        _ => None,
    });
    let destination = match first.destination {
        Destination::Gateway => format!("their gateway {to}"),
        Destination::Neighbour => format!("another pod on {link}"),
        Destination::Peer(_) => first_few(peers),
        Destination::Outside => format!("the node's default gateway {to}"),
    };

    let place = match (first.delivery, &first.destination) {
        (Delivery::OnlySmallBack, _) => format!("get no answer if it has {} bytes", first.mtu),
        (Delivery::OnlySmall, _) => format!("vanish if they have {} bytes", first.mtu),
        (Delivery::Refused(by), _) if pod_network.live.has_address(by) => {
            "are refused by this node".into()
        }
        (Delivery::Refused(by), _) if by != first.from.addr() => format!("end at {by}"),
        _ if !first.crosses_bridge => format!("get no answer across {link}"),
        (_, Destination::Gateway) => format!("cross {link}, and the node does not answer them"),
        (_, Destination::Neighbour) => "vanish on that bridge".into(),
        _ => format!("cross {link}, and then they or their answers vanish"),
    };
    let control = match first.destination {
        Destination::Gateway => "",
        _ if first.delivery == Delivery::OnlySmallBack => "",
        _ => ", while the node's own are answered",
    };

    let pods = BTreeSet::from_iter(losses.iter().flat_map(|loss| &loss.pods));
    format!(
        "packets from {} to {destination} {place}{control}",
        first_few(pods)
    )
}

/// Reports the firewall rules that stop the lost packet. Returns true if such a rule, or an earlier
/// finding, explains the loss.
fn report_known_causes(
    diagnosis: &mut Diagnosis<'_>,
    pod_network: &PodNetwork<'_>,
    loss: &TrafficResult,
) -> bool {
    if diagnosis.has_error(FindingCode::DuplicateAddress) {
        return true;
    }
    if loss.delivery == Delivery::OnlySmall {
        return diagnosis.has_finding(FindingCode::MtuTooLarge);
    }
    let has_any = |codes: &[FindingCode]| codes.iter().any(|code| diagnosis.has_finding(*code));
    let is_known = match loss.destination {
        Destination::Gateway => !loss.crosses_bridge && has_any(&BRIDGE_FAULTS),
        Destination::Neighbour => false,
        Destination::Peer(_) | Destination::Outside => has_any(&FORWARDING_FAULTS),
    };

    let flow = pod_network.flow_of(loss);
    if is_known {
        // The packet never got as far as the firewall, so its loss is no evidence against the
        // rules.
        firewall::predict_loss(diagnosis, &flow);
        return true;
    }
    firewall::explain_loss(diagnosis, &flow)
}

/// Reports that the peers send larger packets than this node's link takes in.
///
/// Lowering the MTU of this node's pods would not change that, so the remedy also replaces that of
/// `mtu-too-large`.
fn report_narrow_link(
    diagnosis: &mut Diagnosis<'_>,
    pod_network: &PodNetwork<'_>,
    losses: &[&TrafficResult],
) {
    let Some(first) = losses.first() else {
        return;
    };
    let way_in = match &first.destination {
        Destination::Peer(peer) => pod_network.inbound_link(peer),
        _ => None,
    };
    let Some((link, _)) = way_in else {
        return report_loss_group(diagnosis, pod_network, losses);
    };

    let remedy: Remedy = sh!("ip link show {name}", name = link.name).comment(
        "only a person can choose: give it the other nodes' MTU, or lower theirs and all pods'",
    );
    for finding in &mut diagnosis.report.findings {
        if finding.code == FindingCode::MtuTooLarge {
            finding.remedy = remedy.clone();
        }
    }
    let (lost, name, mtu) = (describe_losses(pod_network, losses), &link.name, link.mtu);
    let evidence = format!("{lost}; {name} takes in only {mtu} bytes");
    diagnosis.add_finding(FindingCode::PodUnreachable, evidence, remedy);
}

/// Returns a cause and its remedy if the kernel picks another route than the pods need, either for
/// the answer or for the packet itself.
fn wrong_route_cause(
    pod_network: &PodNetwork<'_>,
    loss: &TrafficResult,
) -> Option<(String, Remedy)> {
    let right = match &loss.destination {
        Destination::Peer(peer) => Some(peer.hop.link),
        Destination::Outside => pod_network.uplink(loss.family()),
        Destination::Gateway | Destination::Neighbour => None,
    };
    let taken = pod_network.live.link_at(loss.route.map(|hop| hop.link));

    let (cause, address) = if !loss.is_routed_back {
        let link = &loss.node_link;
        let cause = format!("the kernel passes over the route to the pods by {link}");
        (cause, loss.from.addr())
    } else if right.is_some() && taken.map(|link| link.index) != right {
        let effect = taken.map_or("drops them".into(), |link| {
            format!("sends them out of {}", link.name)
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

/// Returns the remedy for a loss with no known cause: watch the pod's packets, with a list of
/// likely suspects.
fn tcpdump_remedy(loss: &TrafficResult) -> Remedy {
    let suspects = match loss.destination {
        _ if loss.delivery == Delivery::OnlySmall => "a link that is narrower than the pods' own",
        Destination::Gateway | Destination::Neighbour => {
            "a network policy, ebtables or a tc filter"
        }
        Destination::Peer(_) => {
            "a network policy, or a firewall on the way that knows no pod address"
        }
        Destination::Outside => "a network policy, or a gateway with no route back to the pods",
    };
    sh!(
        "timeout 10 tcpdump -ni any host {pod} || true",
        pod = loss.from.addr()
    )
    .comment(format!(
        "only a person can find what drops them, such as {suspects}; run doctor meanwhile"
    ))
}

/// Says why traffic to the outside was not measured: by a note if the node has no default route,
/// and otherwise by listing each untried address family as not checked.
fn note_unmeasured_egress(
    diagnosis: &mut Diagnosis<'_>,
    pod_network: &PodNetwork<'_>,
    results: &[TrafficResult],
) {
    let families = BTreeSet::from_iter(results.iter().map(TrafficResult::family));
    let mut promised = families.clone();
    promised.retain(|family| pod_network.subnet.default_routes.contains(family));

    // Many dual-stack nodes have a way out in one family only.
    if !promised.is_empty()
        && !promised
            .iter()
            .any(|family| pod_network.live.has_default_route(*family))
    {
        let text = "the node has no default route, so pods reach only the networks that it has a \
            route to; unless that is meant, as in an air gap: ip route add default via GATEWAY";
        return diagnosis.add_note(FindingCode::NoEgress, text.into());
    }

    for family in families {
        let is_tried = |result: &TrafficResult| {
            result.destination == Destination::Outside && result.family() == family
        };
        if !results.iter().any(is_tried) {
            diagnosis.mark_not_checked(format!(
                "the pods' way out by {family}: they reach no default gateway that answers the node"
            ));
        }
    }
    if promised.contains(&Family::Ipv6) && !pod_network.live.has_default_route(Family::Ipv6) {
        note_ignored_routers(diagnosis, pod_network);
    }
}

/// Notes an uplink that would learn its IPv6 default route from a router, if the node did not
/// forward. Only an `accept_ra` of 2 lets it do both.
fn note_ignored_routers(diagnosis: &mut Diagnosis<'_>, pod_network: &PodNetwork<'_>) {
    let Some((link, _)) = pod_network.main_address(Family::Ipv6) else {
        return;
    };
    let sysctl = format!("net/ipv6/conf/{}/accept_ra", link.name);
    if diagnosis.snapshot.sysctl(&sysctl).as_deref() == Some("1") {
        let text = format!(
            "the node has no IPv6 default route, and ignores routers' advertisements since it forwards; if it should learn one, run `{}`",
            set_sysctl(&sysctl, 2)
        );
        diagnosis.add_note(FindingCode::NoEgress, text);
    }
}
