//! Judges whether pods' packets reach the other nodes, by the kernel's tables and the node's own
//! probes. `doctor` and the watcher share `peer_findings`.

use std::collections::BTreeSet;
use std::net::IpAddr;

use ipnet::IpNet;

use super::context::{Diagnosis, Effort};
use super::finding::{Finding, FindingCode};
use super::flannel::stray_route_remedy;
use super::flanneld::Flanneld;
use super::remedy::{Remedy, ShellCommand, measure_again, sh};
use crate::peers::{self, DEFAULT_VXLAN_PORT, MissingEntry, Peer, PeerList, PeerResult, PeerState};
use crate::sys::text::first_few;
use crate::sys::{Family, Link};

/// The name of this check in the lists of what was and was not checked.
const SUBJECT: &str = "traffic to other nodes";

/// The node's own probes to its peers, with which the probes from pods are compared.
#[derive(Default)]
pub(super) struct NodeProbes<'a> {
    /// `None` if the peers could not be listed.
    pub peer_list: Option<PeerList>,
    /// One result for each peer that was probed.
    pub results: &'a [PeerResult],
}

impl<'a> NodeProbes<'a> {
    /// Returns the results of the peers whose silence is a fault, in both address families.
    pub fn lost_peers(&self) -> Vec<&'a PeerResult> {
        let of_family = |family| {
            let all = self.results.iter();
            lost_in_family(&Vec::from_iter(
                all.filter(|result| result.peer.family() == family),
            ))
        };
        [Family::Ipv4, Family::Ipv6].map(of_family).concat()
    }

    /// Returns true if `address` is in this node's pod ranges, which the peers route to this node.
    pub fn is_in_own_pod_range(&self, address: IpAddr) -> bool {
        let mut own = self.peer_list.iter().flat_map(|list| &list.own_ranges);
        own.any(|range| range.contains(&address))
    }
}

/// Lists and probes the other nodes, and reports what is wrong on the way to them. Returns the
/// results, for the check of pods' traffic.
pub(super) fn check_peers<'a>(diagnosis: &mut Diagnosis<'a>) -> NodeProbes<'a> {
    let peer_list = match peers::list_peers(diagnosis.analysis) {
        Ok(peer_list) => peer_list,
        Err(reason) => {
            diagnosis.mark_not_checked(format!("{SUBJECT}: {reason}"));
            return NodeProbes::default();
        }
    };
    let peer_results = match probe_results(diagnosis, &peer_list) {
        Ok(peer_results) => peer_results,
        Err(reason) => {
            diagnosis.mark_not_checked(format!("{SUBJECT}: {reason}"));
            &[]
        }
    };
    if let Some(reason) = why_probes_prove_nothing(peer_results) {
        diagnosis.mark_not_checked(format!("{SUBJECT}: {reason}"));
    } else if !peer_results.is_empty() {
        diagnosis.mark_checked(SUBJECT);
    }
    note_peers_without_icmp(diagnosis, peer_results);

    let findings = peer_findings(&peer_list, peer_results, &diagnosis.flanneld());
    let is_silent = |result: &&PeerResult| result.state() == PeerState::Silent;
    let silent: Vec<&Peer> = peer_results
        .iter()
        .filter(is_silent)
        .map(|result| &result.peer)
        .collect();
    if !silent.is_empty()
        && findings
            .iter()
            .all(|finding| finding.code != FindingCode::PeerUnreachable)
    {
        let text = format!(
            "no answer from {}, which may be switched off, or behind a firewall",
            first_few(silent)
        );
        diagnosis.add_note(FindingCode::PeerUnreachable, text);
    }
    diagnosis.report.findings.extend(findings);
    NodeProbes {
        peer_list: Some(peer_list),
        results: peer_results,
    }
}

/// Returns true if there are peers in each address family, nothing is wrong on the way to them, and
/// one has answered at full size. That disproves the findings marked `is_disproved_by_peers`.
pub fn do_all_peers_answer(peer_list: &PeerList, peer_results: &[PeerResult]) -> bool {
    peer_results.iter().any(|result| result.reach.full)
        && peer_list.families_without_peers().is_empty()
        && peer_findings(peer_list, peer_results, &Flanneld::Unknown).is_empty()
}

/// Returns a reason if peers were probed, and the results say nothing about any path.
pub fn why_probes_prove_nothing(peer_results: &[PeerResult]) -> Option<&'static str> {
    let is_unclear =
        |result: &PeerResult| result.state() == PeerState::Silent && !result.silence_counts;
    (!peer_results.is_empty() && peer_results.iter().all(is_unclear))
        .then_some("no probe is answered, but a firewall may be dropping only the answers")
}

/// Adds a note on the peers that answer only by TCP. That proves the path to them, but not that
/// they forward pods' packets.
fn note_peers_without_icmp(diagnosis: &mut Diagnosis<'_>, peer_results: &[PeerResult]) {
    let only_by_tcp = |result: &&PeerResult| result.reach.tcp && !result.reach.small;
    let quiet = Vec::from_iter(peer_results.iter().filter(only_by_tcp));
    if !quiet.is_empty() {
        let text = format!(
            "the path to {} works, but a probe for its pods gets no answer; a firewall or a blackhole route may hide that, or the node may not forward, which `cni-installer doctor` there would show",
            list_peers_briefly(&quiet)
        );
        diagnosis.add_note(FindingCode::PeerUnreachable, text);
    }
}

/// Returns the results of probing a choice of the peers, or the reason why none was probed.
fn probe_results<'a>(
    diagnosis: &Diagnosis<'a>,
    peer_list: &PeerList,
) -> Result<&'a [PeerResult], String> {
    if diagnosis.effort == Effort::NoPackets {
        return Err("peer-check is off".into());
    }
    let mut chosen = peer_list.to_probe();
    // Where pods send probes of their own, the node's are compared with those. That tells whether
    // only pods' addresses are dropped, so the node must send from its own address.
    if !diagnosis.attachments.is_empty() {
        for peer in &mut chosen {
            peer.source = None;
        }
    }
    if chosen.is_empty() {
        return Err("this node has a route to no other".into());
    }
    let peer_results = diagnosis.probes.peer_results.get(&chosen);
    Ok(peer_results.map_err(|error| error.message)?)
}

/// Returns a finding for each fault between this node and its peers: a missing or overridden route,
/// a pod range that does not answer, or a path that loses large packets.
pub fn peer_findings(
    peer_list: &PeerList,
    peer_results: &[PeerResult],
    flanneld: &Flanneld,
) -> Vec<Finding> {
    let mut findings = Vec::from_iter(missing_entries_finding(peer_list, peer_results, flanneld));
    findings.extend(dead_end_finding(peer_list));
    findings.extend(stray_route_finding(peer_list, peer_results));
    findings.extend(overridden_route_finding(peer_list, peer_results));
    for family in [Family::Ipv4, Family::Ipv6] {
        let of_family: Vec<&PeerResult> = peer_results
            .iter()
            .filter(|result| result.peer.family() == family)
            .collect();
        findings.extend(unreachable_finding(peer_list, &of_family, flanneld));
        findings.extend(path_mtu_finding(peer_list, &of_family));
    }
    findings
}

/// Returns a finding if the kernel lacks an entry that flanneld makes for a peer, such as its
/// route, unless that peer answers anyway. It covers all peers, since reading the tables costs no
/// probe.
fn missing_entries_finding(
    peer_list: &PeerList,
    peer_results: &[PeerResult],
    flanneld: &Flanneld,
) -> Option<Finding> {
    let answers = |peer: &Peer| {
        peer_results
            .iter()
            .any(|result| result.peer == *peer && result.reach.answers())
    };
    let incomplete = peer_list.peers.iter().filter(|peer| !answers(peer));
    let mut lacking: Vec<String> = incomplete
        .filter_map(|peer| Some(format!("the {} for {peer}", peer.missing_entry?)))
        .collect();

    // A node with only an FDB entry is normal: flanneld leaves one behind when a node changes its
    // hardware address. But if most nodes have nothing else, the tunnel was set down and up, and
    // their routes are lost.
    for family in [Family::Ipv4, Family::Ipv6] {
        let mut nodes = peer_list.only_in_fdb.clone();
        nodes.retain(|node| Family::of(*node) == family);
        if nodes.len() > peer_list.count_of(family) {
            let describe = |node| format!("the {} for the pods on {node}", MissingEntry::Route);
            lacking.extend(nodes.iter().map(describe));
        }
    }
    let describe =
        |name| format!("every route to other nodes, since {name} was deleted and made anew");
    lacking.extend(peer_list.emptied_tunnels.iter().map(describe));
    if lacking.is_empty() {
        return None;
    }

    let evidence = format!(
        "this node lacks {}, so its pods do not reach the pods there",
        first_few(lacking)
    );
    let remedy = flanneld.restart().comment(
        "flanneld adds them when it starts; if they vanish again, have the network manager leave its links alone",
    );
    Some(Finding::new(
        FindingCode::PeerRouteMissing,
        evidence,
        remedy,
    ))
}

/// Returns a finding if a route drops the packets for part of a peer's range. A probe goes to only
/// one address of the range, so it may miss such a route.
fn dead_end_finding(peer_list: &PeerList) -> Option<Finding> {
    if peer_list.dead_ends.is_empty() {
        return None;
    }
    let evidence = format!(
        "a route on this node drops the packets for other nodes' pods in {}",
        first_few(&peer_list.dead_ends)
    );
    let remove = |range| sh!("ip route del {range}", range);
    let remedy = ShellCommand::join(peer_list.dead_ends.iter().map(remove), " && ")
        .comment("a former network, such as Calico, leaves such routes behind");
    Some(Finding::new(
        FindingCode::PeerRouteMissing,
        evidence,
        remedy,
    ))
}

/// Returns a finding if a peer does not answer, and the route to its node leads into the pods' own
/// network.
fn stray_route_finding(peer_list: &PeerList, peer_results: &[PeerResult]) -> Option<Finding> {
    let mut silent = peer_results.iter().filter(|result| !result.reach.answers());
    let (node, link) = silent.find_map(|result| {
        let link = peer_list
            .network
            .link_at(Some(result.route_to_node?.link))?;
        is_for_pods(peer_list, link).then_some((result.peer.node?, link))
    })?;
    let routes = link.routes.iter().filter(|route| route.contains(&node));
    let route = routes.max_by_key(|route| route.prefix_len());
    let route = route.copied().unwrap_or(node.into());
    let evidence = format!(
        "a stray route to {route} sends the packets for the node {node} into {}",
        link.name
    );
    let remedy = stray_route_remedy(sh!("{route}", route), link);
    Some(Finding::new(
        FindingCode::PeerRouteMissing,
        evidence,
        remedy,
    ))
}

/// Returns a finding if flannel's route to a peer exists, but a policy rule or a narrower route
/// wins over it.
fn overridden_route_finding(peer_list: &PeerList, peer_results: &[PeerResult]) -> Option<Finding> {
    let is_misled = |result: &&PeerResult| {
        result.state() == PeerState::RouteMissing && result.peer.missing_entry.is_none()
    };
    let misled: Vec<&PeerResult> = peer_results.iter().filter(is_misled).collect();
    let first = misled.first()?;

    let taken = peer_list.network.link_at(first.route.map(|hop| hop.link));
    let evidence = format!(
        "the kernel passes over flannel's route to {}, and {}",
        list_peers_briefly(&misled),
        taken.map_or("drops the packets".into(), |link| format!(
            "sends the packets out of {}",
            link.name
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

/// Returns those peers of one address family whose silence is a fault: either their node answers,
/// or no peer answers at all. Any other silent peer may just be switched off.
pub fn lost_in_family<'a>(of_family: &[&'a PeerResult]) -> Vec<&'a PeerResult> {
    let is_cut_off = of_family.iter().all(|result| !result.reach.answers());
    let is_lost = |result: &&PeerResult| match result.state() {
        PeerState::Unreachable => true,
        PeerState::Silent => is_cut_off && result.silence_counts,
        PeerState::Reachable | PeerState::PathMtu | PeerState::RouteMissing => false,
    };
    of_family.iter().copied().filter(is_lost).collect()
}

/// Returns one finding for all peers of one address family whose pod range wrongly stays silent. It
/// names the cause if the tunnel sends through another link than the one that leads to the peers.
fn unreachable_finding(
    peer_list: &PeerList,
    of_family: &[&PeerResult],
    flanneld: &Flanneld,
) -> Option<Finding> {
    let lost = lost_in_family(of_family);
    let first = lost.first()?;
    let link = peer_list.network.link_at(Some(first.peer.hop.link))?;

    let nodes = if lost.iter().any(|result| result.reach.node) {
        "although the node's own address answers"
    } else {
        "and neither does the node's own address"
    };
    let mut evidence = format!(
        "the pod range of {} of {} peers does not answer {}, {nodes}: {}",
        lost.len(),
        of_family.len(),
        describe_link(link),
        list_peers_briefly(&lost)
    );

    let to_node = peer_list
        .network
        .link_at(first.route_to_node.map(|hop| hop.link));
    let remedy = match (peer_list.network.link_at(link.carrier), to_node) {
        (_, Some(wrong)) if is_for_pods(peer_list, wrong) => measure_again(),
        (Some(carrier), Some(right)) if carrier.index != right.index => {
            evidence += &format!(
                "; the tunnel sends through {}, and the peers are behind {}",
                carrier.name, right.name
            );
            flanneld.show_log().comment(format!(
                "only a person can give flanneld --iface={}, or undo the rollout",
                right.name
            ))
        }
        _ => blocked_path_remedy(link, lost.len() == of_family.len()),
    };
    Some(Finding {
        peer_family: Some(first.peer.family()),
        ..Finding::new(FindingCode::PeerUnreachable, evidence, remedy)
    })
}

/// Returns true for flannel's tunnel, the pods' bridge and its ports, none of which leads to a
/// node.
fn is_for_pods(peer_list: &PeerList, link: &Link) -> bool {
    let link = peer_list.network.link_at(link.master).unwrap_or(link);
    let is_own = |address: &IpNet| {
        peer_list
            .own_ranges
            .iter()
            .any(|range| range.contains(&address.addr()))
    };
    link.is_flannel_tunnel()
        || (link.addresses.iter().any(is_own) && !peer_list.network.is_vital(link))
}

/// Returns advice on what the network between the nodes must let through for `link`, and on which
/// node to begin. `is_every_peer` says that all probed peers are lost.
fn blocked_path_remedy(link: &Link, is_every_peer: bool) -> Remedy {
    let needs = match link.vxlan {
        Some(vxlan) => format!(
            "every firewall between the nodes must pass UDP {}, and each node needs that port and VNI {}",
            vxlan.port, vxlan.vni
        ),
        None if link.kind == "ipip" => {
            "every firewall between the nodes must pass IP protocol 4".into()
        }
        None => {
            "the network between the nodes must pass packets with the pods' addresses, so turn off any source or destination check"
                .into()
        }
    };
    let place = if is_every_peer {
        "every peer is lost, so begin with this node: its latest rollout, and any tc filter that a former network has left"
    } else {
        "others answer, so run `cni-installer doctor` on those nodes"
    };
    let remedy = sh!("ip -d link show {name}", name = link.name)
        .comment(format!("only a person can mend this: {needs}; {place}"));
    if link
        .vxlan
        .is_some_and(|vxlan| vxlan.port != DEFAULT_VXLAN_PORT)
    {
        return remedy.and_comment(
            "flanneld keeps this port until net-conf.json names another, so set Backend.Port there to the other nodes' port",
        );
    }
    remedy
}

/// Returns a finding if small packets reach a peer of one address family, and full-size ones do
/// not.
fn path_mtu_finding(peer_list: &PeerList, of_family: &[&PeerResult]) -> Option<Finding> {
    let is_narrow = |result: &&PeerResult| result.state() == PeerState::PathMtu;
    let narrow: Vec<&PeerResult> = of_family.iter().copied().filter(is_narrow).collect();
    let peer = &narrow.first()?.peer;
    let link = peer_list.network.link_at(Some(peer.hop.link))?;

    let evidence = format!(
        "small packets reach {} {}, and those of {} bytes vanish",
        list_peers_briefly(&narrow),
        describe_link(link),
        peer.mtu
    );
    // Without VXLAN, flanneld ignores its own setting, and goes by the MTU of the node's link.
    let setting = match link.vxlan {
        Some(_) => "\"MTU\" under \"Backend\" in flannel's net-conf.json",
        None => "the MTU of each node's own link, restart flanneld,",
    };
    let remedy = sh!("tracepath -n {node}", node = peer.node.unwrap_or(peer.range.network())).comment(format!(
        "only a person can widen the link that is too narrow, or lower {setting} and recreate the pods"
    ));
    Some(Finding::new(FindingCode::PathMtu, evidence, remedy))
}

/// Returns "through LINK" for the evidence, with the port and VNI of a VXLAN.
fn describe_link(link: &Link) -> String {
    match link.vxlan {
        Some(vxlan) => format!(
            "through {} (UDP port {}, VNI {})",
            link.name, vxlan.port, vxlan.vni
        ),
        None => format!("through {}", link.name),
    }
}

/// Names the first few of these peers, in sorted order.
fn list_peers_briefly(peer_results: &[&PeerResult]) -> String {
    first_few(BTreeSet::from_iter(
        peer_results.iter().map(|result| &result.peer),
    ))
}
