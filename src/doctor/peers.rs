//! Whether pods' packets reach the other nodes. `doctor` and the watcher judge a round alike.

use std::collections::BTreeSet;
use std::net::IpAddr;

use super::context::{Diagnosis, Effort};
use super::finding::{Finding, FindingCode};
use super::remedy::{Remedy, ShellCommand, restart_flanneld, sh};
use crate::peers::{self, MissingEntry, Peer, PeerList, PeerResult, PeerState};
use crate::sys::text::first_few;
use crate::sys::{Family, Link};

const WHAT: &str = "traffic to other nodes";

/// The node's own probes, against which the pods' are held.
#[derive(Default)]
pub(super) struct NodeProbes<'a> {
    pub listing: Option<PeerList>,
    pub sightings: &'a [PeerResult],
}

impl<'a> NodeProbes<'a> {
    pub fn lost(&self) -> Vec<&'a PeerResult> {
        let of_family = |family| {
            let all = self.sightings.iter();
            lost(&Vec::from_iter(all.filter(|it| it.peer.family() == family)))
        };
        [Family::Ipv4, Family::Ipv6].map(of_family).concat()
    }

    /// Whether the peers know `address` as one of this node's pods.
    pub fn is_own(&self, address: IpAddr) -> bool {
        let mut own = self.listing.iter().flat_map(|it| &it.own);
        own.any(|it| it.contains(&address))
    }
}

pub(super) fn check<'a>(exam: &mut Diagnosis<'a>) -> NodeProbes<'a> {
    let listing = match peers::list_peers(exam.analysis) {
        Ok(listing) => listing,
        Err(reason) => {
            exam.skipped(format!("{WHAT}: {reason}"));
            return NodeProbes::default();
        }
    };
    let sightings = match sightings(exam, &listing) {
        Ok(sightings) => sightings,
        Err(reason) => {
            exam.skipped(format!("{WHAT}: {reason}"));
            &[]
        }
    };
    if !sightings.is_empty() {
        exam.examined(WHAT);
    }

    let findings = peer_findings(&listing, sightings);
    let is_silent = |it: &&PeerResult| it.state() == PeerState::Silent;
    let silent: Vec<&Peer> = sightings
        .iter()
        .filter(is_silent)
        .map(|it| &it.peer)
        .collect();
    if !silent.is_empty()
        && findings
            .iter()
            .all(|it| it.code != FindingCode::PeerUnreachable)
    {
        let text = format!(
            "no answer from {}, which may be switched off, or behind a firewall",
            first_few(silent)
        );
        exam.note(FindingCode::PeerUnreachable, text);
    }
    exam.report.findings.extend(findings);
    NodeProbes {
        listing: Some(listing),
        sightings,
    }
}

fn sightings<'a>(exam: &Diagnosis<'a>, listing: &PeerList) -> Result<&'a [PeerResult], String> {
    if exam.effort == Effort::Quiet {
        return Err("peer-check is off".into());
    }
    let chosen = listing.to_probe();
    if chosen.is_empty() {
        return Err("this node has a route to no other".into());
    }
    let sightings = exam.probes.sightings.get(&chosen);
    Ok(sightings.map_err(|error| error.message)?)
}

/// All that is wrong between this node and its peers.
pub fn peer_findings(listing: &PeerList, sightings: &[PeerResult]) -> Vec<Finding> {
    let mut findings = Vec::from_iter(missing_entries(listing, sightings));
    findings.extend(dead_ends(listing));
    findings.extend(detour(listing, sightings));
    for family in [Family::Ipv4, Family::Ipv6] {
        let of_family: Vec<&PeerResult> = sightings
            .iter()
            .filter(|it| it.peer.family() == family)
            .collect();
        findings.extend(unreachable(listing, &of_family));
        findings.extend(narrow_path(listing, &of_family));
    }
    findings
}

/// Of all the peers, since reading the tables costs no probe.
fn missing_entries(listing: &PeerList, sightings: &[PeerResult]) -> Option<Finding> {
    let answers = |peer: &Peer| {
        sightings
            .iter()
            .any(|it| it.peer == *peer && it.reach.small)
    };
    let incomplete = listing.peers.iter().filter(|it| !answers(it));
    let mut lacking: Vec<String> = incomplete
        .filter_map(|peer| Some(format!("the {} for {peer}", peer.lacks?)))
        .collect();

    // flanneld leaves an FDB entry behind when a node changes its hardware address. But where most
    // nodes have nothing else, the tunnel was set down and up.
    for family in [Family::Ipv4, Family::Ipv6] {
        let mut nodes = listing.only_in_fdb.clone();
        nodes.retain(|it| Family::of(*it) == family);
        if nodes.len() > listing.count_of(family) {
            let describe = |node| format!("the {} for the pods on {node}", MissingEntry::Route);
            lacking.extend(nodes.iter().map(describe));
        }
    }
    if lacking.is_empty() {
        return None;
    }

    let evidence = format!(
        "this node lacks {}, so its pods do not reach those",
        first_few(lacking)
    );
    let remedy = restart_flanneld().comment(
        "flanneld adds them when it starts; if they vanish again, have the network manager leave its links alone",
    );
    Some(Finding::new(
        FindingCode::PeerRouteMissing,
        evidence,
        remedy,
    ))
}

/// A probe goes to one address of a range, so it may pass them by.
fn dead_ends(listing: &PeerList) -> Option<Finding> {
    if listing.dead_ends.is_empty() {
        return None;
    }
    let evidence = format!(
        "a route on this node drops the packets for other nodes' pods in {}",
        first_few(&listing.dead_ends)
    );
    let remove = |range| sh!("ip route del {range}", range);
    let remedy = ShellCommand::join(listing.dead_ends.iter().map(remove), " && ")
        .comment("a former network, such as Calico, leaves such routes behind");
    Some(Finding::new(
        FindingCode::PeerRouteMissing,
        evidence,
        remedy,
    ))
}

/// The route is there, and a policy rule or a narrower route wins over it.
fn detour(listing: &PeerList, sightings: &[PeerResult]) -> Option<Finding> {
    let is_misled =
        |it: &&PeerResult| it.state() == PeerState::RouteMissing && it.peer.lacks.is_none();
    let misled: Vec<&PeerResult> = sightings.iter().filter(is_misled).collect();
    let first = misled.first()?;

    let taken = listing.network.link_at(first.route.map(|hop| hop.link));
    let evidence = format!(
        "the kernel passes over flannel's route to {}, and {}",
        names(&misled),
        taken.map_or("drops the packets".into(), |it| format!(
            "sends the packets out of {}",
            it.name
        ))
    );
    let remedy = sh!(
        "ip -{version} rule; ip -{version} route show table all match {address}",
        version = if first.peer.family() == Family::Ipv4 {
            4_u32
        } else {
            6
        },
        address = first.peer.pod_address()
    )
    .comment(
        "only a person can take the pod range out of the route or rule that wins, such as a VPN's",
    );
    Some(Finding::new(
        FindingCode::PeerRouteMissing,
        evidence,
        remedy,
    ))
}

/// The peers whose silence is a fault: their node answers, or no peer does at all.
pub fn lost<'a>(of_family: &[&'a PeerResult]) -> Vec<&'a PeerResult> {
    let is_cut_off = of_family.iter().all(|it| !it.reach.small);
    let is_lost = |it: &&PeerResult| match it.state() {
        PeerState::Unreachable => true,
        PeerState::Silent => is_cut_off && it.silence_counts(),
        PeerState::Reachable | PeerState::PathMtu | PeerState::RouteMissing => false,
    };
    of_family.iter().copied().filter(is_lost).collect()
}

fn unreachable(listing: &PeerList, of_family: &[&PeerResult]) -> Option<Finding> {
    let lost = lost(of_family);
    let first = lost.first()?;
    let link = listing.network.link_at(Some(first.peer.hop.link))?;

    let nodes = if lost.iter().any(|it| it.reach.node) {
        "although the node's own address answers"
    } else {
        "and neither does the node's own address"
    };
    let mut evidence = format!(
        "the pod range of {} of {} peers does not answer {}, {nodes}: {}",
        lost.len(),
        of_family.len(),
        way(link),
        names(&lost)
    );

    let to_node = listing
        .network
        .link_at(first.route_to_node.map(|hop| hop.link));
    let remedy = match (listing.network.link_at(link.carrier), to_node) {
        (Some(carrier), Some(right)) if carrier.index != right.index => {
            evidence += &format!(
                "; the tunnel sends through {}, and the peers are behind {}",
                carrier.name, right.name
            );
            sh!("kubectl -n kube-flannel get daemonset kube-flannel-ds -o yaml | grep -e --iface")
                .comment(format!(
                    "only a person can give flanneld --iface={}, or undo the rollout",
                    right.name
                ))
        }
        _ => open_the_path(link, lost.len() == of_family.len()),
    };
    Some(Finding::new(FindingCode::PeerUnreachable, evidence, remedy))
}

fn open_the_path(link: &Link, is_every_peer: bool) -> Remedy {
    let needs = match link.vxlan {
        Some(vxlan) => format!(
            "every firewall between the nodes must pass UDP {}, and each node needs that port and VNI {}",
            vxlan.port, vxlan.vni
        ),
        None if link.kind == "ipip" => {
            "every firewall between the nodes must pass IP protocol 4".into()
        }
        None => {
            "the network between the nodes must pass the pods' addresses, as by no source check"
                .into()
        }
    };
    let place = if is_every_peer {
        "every peer is lost, so begin with this node and its latest rollout"
    } else {
        "others answer, so run `cni-installer doctor` on those nodes"
    };
    sh!("ip -d link show {name}", name = link.name)
        .comment(format!("only a person can mend this: {needs}; {place}"))
}

fn narrow_path(listing: &PeerList, of_family: &[&PeerResult]) -> Option<Finding> {
    let is_narrow = |it: &&PeerResult| it.state() == PeerState::PathMtu;
    let narrow: Vec<&PeerResult> = of_family.iter().copied().filter(is_narrow).collect();
    let peer = &narrow.first()?.peer;
    let link = listing.network.link_at(Some(peer.hop.link))?;

    let evidence = format!(
        "small packets reach {} {}, and those of {} bytes vanish",
        names(&narrow),
        way(link),
        peer.mtu
    );
    let remedy = sh!("tracepath -n {node}", node = peer.node.unwrap_or(peer.range.network())).comment(
        "only a person can widen the link that is too narrow, or lower \"MTU\" in flannel's net-conf.json and recreate the pods",
    );
    Some(Finding::new(FindingCode::PathMtu, evidence, remedy))
}

fn way(link: &Link) -> String {
    match link.vxlan {
        Some(vxlan) => format!(
            "through {} (UDP port {}, VNI {})",
            link.name, vxlan.port, vxlan.vni
        ),
        None => format!("through {}", link.name),
    }
}

fn names(sightings: &[&PeerResult]) -> String {
    first_few(BTreeSet::from_iter(sightings.iter().map(|it| &it.peer)))
}
