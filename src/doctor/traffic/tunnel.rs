//! Looks on this node for why peers do not answer it. A cause here replaces the general advice.

use ipnet::IpNet;

use super::probe_types::MIN_DISCARDS;
use super::reverse_path;
use crate::doctor::context::{Diagnosis, Effort};
use crate::doctor::finding::FindingCode;
use crate::doctor::firewall::{self, FlowDirection, TrafficFlow, Tunnel};
use crate::doctor::peers::NodeProbes;
use crate::doctor::remedy::{Remedy, measure_again, restart_flanneld};
use crate::node::VXLAN_OVERHEAD;
use crate::peers::{self, Peer, PeerList, PeerResult, PeerState};
use crate::sys::{Family, Link};

pub fn explain(exam: &mut Diagnosis<'_>, round: &NodeProbes<'_>) {
    let Some(listing) = &round.listing else {
        return;
    };
    check_is_there(exam, listing);

    // Such a peer may be switched off, so only a rule that is sure to cut it off counts.
    let is_silent = |it: &&PeerResult| it.state() == PeerState::Silent && it.silence_counts();
    let all_lost = round.lost();
    for sighting in round.sightings.iter().filter(is_silent) {
        if let Some(flow) = outer_flow(listing, sighting)
            && !all_lost.contains(&sighting)
        {
            firewall::predict(exam, &flow);
        }
    }

    if exam.effort != Effort::Full || !exam.has_found(FindingCode::PeerUnreachable) {
        return;
    }

    for family in [Family::Ipv4, Family::Ipv6] {
        let mut lost = all_lost.clone();
        lost.retain(|it| it.peer.family() == family);
        let Some(first) = lost.first() else {
            continue;
        };

        let mut is_explained = true;
        for sighting in &lost {
            let flow = outer_flow(listing, sighting);
            is_explained &= flow.is_some_and(|flow| firewall::explain(exam, &flow));
        }
        is_explained |=
            exam.has_found(FindingCode::TunnelDown) || exam.has_found(FindingCode::TunnelRange);

        let (cause, remedy) = if is_explained {
            (String::new(), measure_again())
        } else if let Some((cause, remedy)) = discarded(exam, listing, &lost) {
            (format!("; {cause}"), remedy)
        } else {
            continue;
        };
        let peer = first.peer.to_string();
        for finding in &mut exam.report.findings {
            if finding.code == FindingCode::PeerUnreachable && finding.evidence.contains(&peer) {
                finding.evidence += &cause;
                finding.remedy = remedy.clone();
            }
        }
    }
}

/// A VXLAN goes with the link that it sends through, and takes all peers along. What is left looks
/// like a lone host-gw node, but for the room that the pods' MTU leaves for a tunnel.
fn check_is_there(exam: &mut Diagnosis<'_>, listing: &PeerList) {
    let links = &listing.network.links;
    let is_tunnel = |it: &Link| it.is_flannel_tunnel() && !it.name.contains("v6");
    if !listing.families_without_peers().contains(&Family::Ipv4) || links.iter().any(is_tunnel) {
        return;
    }
    let path = peers::subnet_path(exam.analysis).ok().flatten();
    let Some(file) = path.and_then(|it| exam.node.subnet_file_at(&it).ok()?) else {
        return;
    };
    let is_uplink_with = |mtu: u32| {
        let fits = |it: &Link| it.mtu == mtu && !it.addresses.is_empty() && it.master.is_none();
        let is_own = |address: &IpNet| listing.own.iter().any(|it| it.contains(&address.addr()));
        let is_for_pods = |it: &Link| it.addresses.iter().any(is_own);
        links.iter().any(|it| fits(it) && !is_for_pods(it))
    };
    if is_uplink_with(file.mtu) || !is_uplink_with(file.mtu.saturating_add(VXLAN_OVERHEAD)) {
        return;
    }

    if firewall::has_flanneld_chain(exam, Family::Ipv4) {
        let evidence = "flanneld's IPv4 tunnel is gone, so no traffic passes between nodes".into();
        let remedy = restart_flanneld().comment("flanneld makes it anew");
        exam.find(FindingCode::TunnelDown, evidence, remedy);
    }
}

/// The packets that carry the tunnel, if there is one.
fn outer_flow(listing: &PeerList, sighting: &PeerResult) -> Option<TrafficFlow> {
    let (network, peer) = (&listing.network, &sighting.peer);
    let link = network.link_at(Some(peer.hop.link))?;
    let tunnel = match link.vxlan {
        Some(vxlan) => Tunnel::Vxlan { port: vxlan.port },
        None => peer.is_by_ipip.then_some(Tunnel::Ipip)?,
    };

    let node = peer.node?;
    let carrier = network.link_at(sighting.route_to_node.map(|it| it.link))?;
    let is_of_family = |it: &&IpNet| it.addr().is_ipv4() == node.is_ipv4();
    let local = carrier.addresses.iter().find(is_of_family)?;
    let own = listing.own.iter();
    let subnet = own
        .copied()
        .find(|it| Family::of(it.addr()) == peer.family())?;

    Some(TrafficFlow {
        pod: subnet.addr(),
        subnet: subnet.trunc(),
        cluster: subnet.trunc(),
        pod_link: link.name.clone(),
        way: FlowDirection::Tunnel {
            tunnel,
            local: local.addr(),
            peer: node,
            link: carrier.name.clone(),
        },
    })
}

/// The answers do arrive, and the kernel counts them as it throws them away.
fn discarded(
    exam: &Diagnosis<'_>,
    listing: &PeerList,
    lost: &[&PeerResult],
) -> Option<(String, Remedy)> {
    let peers: Vec<Peer> = lost.iter().map(|it| it.peer.clone()).collect();
    let link = listing.network.link_at(Some(peers.first()?.hop.link))?;
    let discards = exam.probes.discards.get(&peers).ok()?;

    if link.vxlan.is_some() && discards.for_other_host >= MIN_DISCARDS {
        let cause = format!(
            "their answers come for a hardware address that {} no longer has",
            link.name
        );
        let remedy = restart_flanneld().comment(
            "flanneld tells the peers the new one; if udev changes it, give flannel* MACAddressPolicy=none in a .link file",
        );
        return Some((cause, remedy));
    }

    reverse_path::cause(exam, &listing.network, discards.by_reverse_path)
}
