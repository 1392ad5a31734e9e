//! Probes other nodes, and decides which replies count as their answers.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::{io, thread};

use super::list::{self, NoPeerList, PeerList};
use super::peer::{Peer, PeerResult, Reachability};
use crate::node::{self, Analysis, Netlink, Node, Observer, ProgramResults, StoredState};
use crate::state::{FirstOriginals, Record};
use crate::sys::{
    Digest, Error, ErrorKind, Hop, Pace, PingResult, ProbeReplies, ProbeReply, ProbeTarget, Result,
    packets::{self, USUAL_TTL},
    ping_host,
};

/// What one look at the node showed of its peers, for `install` and the watcher.
pub struct PeerSurvey {
    /// Where flanneld's subnet file is. It is `None` if pods do not use flannel, or if that could
    /// not be found out.
    pub subnet_path: Option<PathBuf>,
    /// The subnet file's stamp, taken before the kernel's tables were read.
    pub subnet_stamp: Option<Digest>,
    pub list: std::result::Result<PeerList, NoPeerList>,
}

impl PeerSurvey {
    /// Reads the node and lists its peers. It sends no packet.
    pub fn take(node: &Node, record: Option<Record>) -> Self {
        let mut observer = Observer::new(
            node,
            StoredState::new(record, FirstOriginals::default()),
            ProgramResults::default(),
        );
        let subnet_path = observer
            .run_until_read(|snapshot| list::flanneld_subnet_file(&Analysis::of(snapshot)))
            .ok()
            .flatten();
        Self {
            subnet_stamp: subnet_file_stamp(node, subnet_path.as_ref()),
            list: observer.run_until_read(|snapshot| list::list_peers(&Analysis::of(snapshot))),
            subnet_path,
        }
    }

    /// Probes the peers that `choose` picks from the list. Returns the list and their results, or
    /// why the peers cannot be checked.
    pub fn probe(
        &self,
        choose: impl FnOnce(&PeerList) -> Vec<Peer>,
        pace: Pace,
    ) -> std::result::Result<(&PeerList, Vec<PeerResult>), NoPeerList> {
        let list = self.list.as_ref().map_err(Clone::clone)?;
        Ok((list, probe_peers(&choose(list), pace)?))
    }
}

/// Returns a stamp that changes whenever flanneld writes its subnet file. Returns `None` if there
/// is no such file, or it cannot be inspected.
pub fn subnet_file_stamp(node: &Node, subnet_path: Option<&PathBuf>) -> Option<Digest> {
    Some(node::stat(&node.root, subnet_path?).ok()??.stamp)
}

/// Probes each of `peers`, and returns their results in the same order. A silent peer is a result,
/// so an error means that no probe could be sent.
pub fn probe_peers(peers: &[Peer], pace: Pace) -> Result<Vec<PeerResult>> {
    send_probes(peers, pace)
        .map_err(|cause| Error::new(ErrorKind::Io, format!("no probe can be sent: {cause}")))
}

/// Probes `peers` thoroughly, and then pings the nodes that gave no answer at all. It is for
/// `doctor` and the watcher's regular rounds, which have the time for that second look.
pub fn probe_and_ping_peers(peers: &[Peer]) -> Result<Vec<PeerResult>> {
    let mut results = probe_peers(peers, Pace::Thorough)?;
    ping_silent_nodes(&mut results)
        .map_err(|cause| Error::new(ErrorKind::Io, format!("no probe can be sent: {cause}")))?;
    Ok(results)
}

/// Asks the kernel for its routes to each peer, sends the probes, and evaluates the replies.
fn send_probes(peers: &[Peer], pace: Pace) -> io::Result<Vec<PeerResult>> {
    let netlink = Netlink::open()?;
    let mut results = Vec::new();
    for peer in peers {
        results.push(PeerResult {
            peer: peer.clone(),
            reach: Reachability::default(),
            route: netlink.route_to(peer.pod_address())?,
            route_to_node: match peer.node {
                Some(node) => netlink.route_to(node)?,
                None => None,
            },
            silence_counts: false,
        });
    }

    let targets: Vec<ProbeTarget> = results
        .iter()
        .map(|result| probe_target(&result.peer, result.route_to_node))
        .collect();
    let received_before = received_by_tunnels(&netlink, peers)?;
    let replies = packets::send(&targets, pace)?;
    let received = received_by_tunnels(&netlink, peers)?;
    for (result, replies) in results.iter_mut().zip(&replies) {
        result.reach = reachability(result, *replies);
    }

    let icmp_gets_in = replies.iter().any(ProbeReplies::shows_that_icmp_gets_in);
    for index in 0..results.len() {
        let link = results[index].peer.hop.link;
        let is_tunnel_busy = received.get(&link) > received_before.get(&link);
        results[index].silence_counts =
            silence_counts(&results[index], &results, icmp_gets_in, is_tunnel_busy);
    }
    if icmp_gets_in {
        check_sizes_at_own_addresses(&mut results, pace)?;
    }
    Ok(results)
}

/// Finds out whether large packets reach the peers that have answered only by TCP, as one does that
/// hides from traceroute or has a blackhole route. It probes the address that has answered.
fn check_sizes_at_own_addresses(results: &mut [PeerResult], pace: Pace) -> io::Result<()> {
    let only_by_tcp = |result: &&mut PeerResult| result.reach.tcp && !result.reach.small;
    let quiet = Vec::from_iter(results.iter_mut().filter(only_by_tcp));
    let targets = Vec::from_iter(quiet.iter().map(|result| ProbeTarget {
        address: result.peer.address_in_range(),
        host: None,
        tcp_address: None,
        ..probe_target(&result.peer, result.route_to_node)
    }));
    for (result, replies) in quiet.into_iter().zip(packets::send(&targets, pace)?) {
        let at_own_address = reachability(result, replies);
        result.reach.full = at_own_address.full;
        result.reach.is_narrow = at_own_address.is_narrow;
    }
    Ok(())
}

/// Returns how many packets each tunnel to `peers` has taken in so far, by the link's index.
fn received_by_tunnels(netlink: &Netlink, peers: &[Peer]) -> io::Result<BTreeMap<u32, u64>> {
    let tunnelled = peers.iter().filter(|peer| peer.is_by_tunnel);
    let mut received = BTreeMap::new();
    for link in BTreeSet::from_iter(tunnelled.map(|peer| peer.hop.link)) {
        let counters = netlink.link_counters(link)?;
        received.insert(
            link,
            counters.received.saturating_sub(counters.for_other_host),
        );
    }
    Ok(received)
}

/// Decides whether silence from the peer of `result` is evidence against the path to it, given
/// `all` the round's results. A firewall may drop or ration the answers while pods' packets pass,
/// so one of these must show that an answer would have got in:
///
/// 1. The controls kept getting their answers, which `icmp_gets_in` says.
/// 2. Another peer answers by TCP at its tunnel address, which this one must have too.
/// 3. No peer of the family answers, and nothing at all came in by the tunnel, as
///    `is_tunnel_busy` tells. A tunnel counts its packets before any firewall sees them.
fn silence_counts(
    result: &PeerResult,
    all: &[PeerResult],
    icmp_gets_in: bool,
    is_tunnel_busy: bool,
) -> bool {
    let peer = &result.peer;
    let of_family = || {
        all.iter()
            .filter(|other| other.peer.family() == peer.family())
    };
    let tcp_gets_in = of_family().any(|other| other.reach.tcp);
    let is_cut_off = !is_tunnel_busy && !of_family().any(|other| other.reach.answers());
    result.is_within_ttl() && (icmp_gets_in || (peer.is_by_tunnel && (tcp_gets_in || is_cut_off)))
}

/// Pings, in parallel, each node that has answered nothing, and notes in `results` which reply.
///
/// A firewall that rejects the tunnel uses up the ICMP errors that its kernel may send, so our TCP
/// probe of the node's address gets none. Such a node often answers a ping, which shows that it is
/// not switched off.
fn ping_silent_nodes(results: &mut [PeerResult]) -> io::Result<()> {
    let is_all_silent = !results.iter().any(|result| result.reach.answers());
    thread::scope(|scope| {
        for result in results {
            let has_answered = result.reach.answers() || result.reach.node;
            if !has_answered && let Some(node) = result.peer.node {
                let ping = move || {
                    if ping_host(node, Pace::Quick).ok() == Some(PingResult::Answered) {
                        result.reach.node = true;
                        // ICMP gets in, and no other answer has used up a ration of it.
                        result.silence_counts |= is_all_silent && result.is_within_ttl();
                    }
                };
                thread::Builder::new().spawn_scoped(scope, ping)?;
            }
        }
        Ok(())
    })
}

/// Chooses the address and TTL with which to probe `peer`.
///
/// The probe goes to a pod address with a TTL of 1, so that the peer answers "time exceeded". If
/// that TTL cannot reach the peer, the probe goes to its tunnel address with the usual TTL.
fn probe_target(peer: &Peer, route_to_node: Option<Hop>) -> ProbeTarget {
    let (target, ttl) = if peer.is_beyond_ttl(route_to_node) {
        (peer.range.network(), USUAL_TTL)
    } else {
        (peer.pod_address(), 1)
    };
    ProbeTarget {
        address: target,
        ttl,
        mtu: peer.mtu,
        source: peer.source,
        host: peer.node,
        tcp_address: Some(peer.address_in_range()),
    }
}

/// Works out from `replies` which probes the peer answered. Only a reply from the peer itself
/// counts, and not one from a local REJECT rule or from a router that got the packet.
fn reachability(result: &PeerResult, replies: ProbeReplies) -> Reachability {
    let peer = &result.peer;
    // A host with several addresses may answer from any of them. But if the peer is the first hop
    // of the route, only the peer can have sent "time exceeded".
    let is_routed_to_peer = result.route == Some(peer.hop);
    let is_first_hop = is_routed_to_peer && result.is_within_ttl();
    let is_from_peer =
        |reply: ProbeReply| peer.owns(reply.from) || (reply.is_expiry && is_first_hop);
    let full = replies.full.is_some_and(is_from_peer);
    let small = full || replies.any.is_some_and(is_from_peer);
    Reachability {
        small,
        full,
        node: replies.host_answers,
        // A reset does not show who sent it, so it counts only if the packet went the right way.
        tcp: replies.tcp_answers && is_routed_to_peer,
        is_narrow: small && replies.loses_large_packets(),
    }
}

/// Other tests send real probes, but their kernel need not have IPIP.
#[cfg(test)]
mod tests {
    use std::net::IpAddr;

    use super::*;

    fn address(text: &str) -> IpAddr {
        text.parse().unwrap()
    }

    fn ipip_peer(router: Option<&str>) -> PeerResult {
        let node = Some(address("192.0.2.3"));
        let hop = Hop {
            link: 5,
            gateway: node,
        };
        PeerResult {
            peer: Peer {
                range: "10.244.2.0/24".parse().unwrap(),
                node,
                hop,
                source: None,
                is_by_tunnel: true,
                is_by_ipip: true,
                mtu: 1480,
                missing_entry: None,
            },
            reach: Reachability::default(),
            route: Some(hop),
            route_to_node: Some(Hop {
                link: 2,
                gateway: router.map(address),
            }),
            silence_counts: false,
        }
    }

    /// Returns true if a reply from the address `from` counts as the peer's answer.
    fn counts(result: &PeerResult, from: &str, is_expiry: bool) -> bool {
        let from = address(from);
        let reply = Some(ProbeReply { from, is_expiry });
        let mut replies = ProbeReplies::default();
        (replies.any, replies.full) = (reply, reply);
        reachability(result, replies).full
    }

    #[test]
    fn an_ipip_peer_on_our_link_is_asked_as_any_other() {
        let near = ipip_peer(None);
        let probe = probe_target(&near.peer, near.route_to_node);
        assert_eq!((probe.address, probe.ttl), (address("10.244.2.254"), 1));
        assert!(counts(&near, "10.244.2.0", true));
        assert!(!counts(&near, "10.244.1.0", false), "our own refusal");
    }

    #[test]
    fn an_ipip_peer_behind_a_router_is_asked_at_its_tunnel_address() {
        let far = ipip_peer(Some("198.51.100.1"));
        let probe = probe_target(&far.peer, far.route_to_node);
        assert_eq!(
            (probe.address, probe.ttl),
            (address("10.244.2.0"), USUAL_TTL)
        );
        assert!(counts(&far, "10.244.2.0", false));
        assert!(!counts(&far, "198.51.100.1", true), "the router's answer");
    }
}
