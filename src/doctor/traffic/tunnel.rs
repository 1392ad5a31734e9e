//! Looks on this node for the reason why peers do not answer its own probes. A cause that is found
//! here replaces the general advice of `peer-unreachable`.

use ipnet::IpNet;

use super::discards::{MIN_DISCARDS, rp_filter_cause};
use crate::doctor::context::{Diagnosis, Effort};
use crate::doctor::finding::FindingCode;
use crate::doctor::firewall::{self, FlowDirection, TrafficFlow, Tunnel};
use crate::doctor::peers::NodeProbes;
use crate::doctor::remedy::{Remedy, measure_again};
use crate::node::VXLAN_OVERHEAD;
use crate::peers::{self, Peer, PeerList, PeerResult, PeerState};
use crate::sys::{Family, Link};

/// Looks for a local cause of the peers' silence: a missing tunnel, a firewall rule against the
/// tunnel's packets, or answers that the kernel discards. It amends the `peer-unreachable` findings
/// with what it finds.
pub fn explain_silent_peers(diagnosis: &mut Diagnosis<'_>, node_probes: &NodeProbes<'_>) {
    let Some(peer_list) = &node_probes.peer_list else {
        return;
    };
    check_tunnel_exists(diagnosis, peer_list);

    // A silent peer that is not counted as lost may be switched off. So only a rule that is sure to
    // cut it off is reported.
    let is_silent =
        |result: &&PeerResult| result.state() == PeerState::Silent && result.is_within_ttl();
    let all_lost = node_probes.lost_peers();
    for peer_result in node_probes.results.iter().filter(is_silent) {
        if let Some(flow) = tunnel_flow(peer_list, peer_result)
            && !all_lost.contains(&peer_result)
        {
            firewall::predict_loss(diagnosis, &flow);
        }
    }

    if diagnosis.effort != Effort::Full || !diagnosis.has_finding(FindingCode::PeerUnreachable) {
        return;
    }

    for family in [Family::Ipv4, Family::Ipv6] {
        let mut lost = all_lost.clone();
        lost.retain(|result| result.peer.family() == family);
        if lost.is_empty() {
            continue;
        }

        let mut is_explained = true;
        for peer_result in &lost {
            let flow = tunnel_flow(peer_list, peer_result);
            is_explained &= flow.is_some_and(|flow| firewall::explain_loss(diagnosis, &flow));
        }
        is_explained |= diagnosis.has_finding(FindingCode::TunnelDown)
            || diagnosis.has_finding(FindingCode::TunnelRange);

        let (cause, remedy) = if is_explained {
            (String::new(), measure_again())
        } else if let Some((cause, remedy)) = kernel_discard_cause(diagnosis, peer_list, &lost) {
            (format!("; {cause}"), remedy)
        } else {
            continue;
        };
        for finding in &mut diagnosis.report.findings {
            if finding.peer_family == Some(family) {
                finding.evidence += &cause;
                finding.remedy = remedy.clone();
            }
        }
    }
}

/// Reports that flanneld's IPv4 tunnel has disappeared.
///
/// A VXLAN is deleted with the link that it sends through, and takes the routes to all peers along.
/// The node then looks like a lone host-gw node, except that the pods' MTU leaves room for a
/// tunnel.
fn check_tunnel_exists(diagnosis: &mut Diagnosis<'_>, peer_list: &PeerList) {
    let links = &peer_list.network.links;
    let is_tunnel = |link: &Link| link.is_flannel_tunnel() && !link.name.contains("v6");
    if !peer_list.families_without_peers().contains(&Family::Ipv4) || links.iter().any(is_tunnel) {
        return;
    }
    let path = peers::flanneld_subnet_file(diagnosis.analysis)
        .ok()
        .flatten();
    let Some(file) = path.and_then(|path| diagnosis.snapshot.subnet_file_at(&path).ok()?) else {
        return;
    };
    let is_uplink_with = |mtu: u32| {
        let fits =
            |link: &Link| link.mtu == mtu && !link.addresses.is_empty() && link.master.is_none();
        let is_own = |address: &IpNet| {
            peer_list
                .own_ranges
                .iter()
                .any(|range| range.contains(&address.addr()))
        };
        let is_for_pods = |link: &Link| link.addresses.iter().any(is_own);
        links.iter().any(|link| fits(link) && !is_for_pods(link))
    };
    let leaves_room_for_tunnel =
        !is_uplink_with(file.mtu) && is_uplink_with(file.mtu.saturating_add(VXLAN_OVERHEAD));
    if !leaves_room_for_tunnel {
        return;
    }

    if firewall::has_flanneld_rules(diagnosis, Family::Ipv4) {
        let evidence = "flanneld's IPv4 tunnel is gone, so no traffic passes between nodes".into();
        let remedy = diagnosis
            .flanneld()
            .restart()
            .comment("flanneld makes it anew");
        diagnosis.add_finding(FindingCode::TunnelDown, evidence, remedy);
    }
}

/// Describes, for the firewall check, the outer packets of the tunnel to one peer. Returns `None`
/// if there is no tunnel, or its endpoints are unknown.
fn tunnel_flow(peer_list: &PeerList, peer_result: &PeerResult) -> Option<TrafficFlow> {
    let (network, peer) = (&peer_list.network, &peer_result.peer);
    let link = network.link_at(Some(peer.hop.link))?;
    let tunnel = match link.vxlan {
        Some(vxlan) => Tunnel::Vxlan { port: vxlan.port },
        None => peer.is_by_ipip.then_some(Tunnel::Ipip)?,
    };

    let node = peer.node?;
    let carrier = network.link_at(peer_result.route_to_node.map(|hop| hop.link))?;
    let is_of_family = |address: &&IpNet| address.addr().is_ipv4() == node.is_ipv4();
    let local = carrier.addresses.iter().find(is_of_family)?;
    let own = peer_list.own_ranges.iter();
    let subnet = own
        .copied()
        .find(|range| Family::of(range.addr()) == peer.family())?;

    Some(TrafficFlow {
        pod: subnet.addr(),
        subnet: subnet.trunc(),
        cluster: subnet.trunc(),
        pod_link: link.name.clone(),
        direction: FlowDirection::Tunnel {
            tunnel,
            local: local.addr(),
            peer: node,
            link: carrier.name.clone(),
        },
    })
}

/// Returns a cause and its remedy if the answers of the `lost` peers do arrive, and this node's
/// kernel discards them: for an outdated hardware address, or by `rp_filter`.
fn kernel_discard_cause(
    diagnosis: &Diagnosis<'_>,
    peer_list: &PeerList,
    lost: &[&PeerResult],
) -> Option<(String, Remedy)> {
    let peers: Vec<Peer> = lost.iter().map(|result| result.peer.clone()).collect();
    let link = peer_list.network.link_at(Some(peers.first()?.hop.link))?;
    let discards = diagnosis.probes.discards.get(&peers).ok()?;

    if link.vxlan.is_some() && discards.for_other_host >= MIN_DISCARDS {
        let cause = format!(
            "their answers come for a hardware address that {} no longer has",
            link.name
        );
        let remedy = diagnosis.flanneld().restart().comment(
            "flanneld tells the peers the new one; if udev changes it, give flannel* MACAddressPolicy=none in a .link file",
        );
        return Some((cause, remedy));
    }

    rp_filter_cause(diagnosis, &peer_list.network, discards.by_reverse_path)
}
