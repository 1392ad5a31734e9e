//! Probes other nodes, and decides which replies count as their answers.

use std::path::PathBuf;
use std::{io, thread};

use ipnet::IpNet;

use super::list::{self, NoPeerList, PeerList};
use super::peer::{Peer, PeerResult, Reachability};
use crate::node::{self, Analysis, Netlink, Node, Observer, ProgramResults, StoredState};
use crate::state::{FirstOriginals, Record};
use crate::sys::{
    Digest, Error, ErrorKind, Hop, Pace, PingResult, ProbeReplies, ProbeReply, ProbeTarget, Result,
    packets, ping_host,
};

/// The TTL of an ordinary packet, for a peer that a TTL of 1 cannot reach.
const USUAL_TTL: u8 = 64;

/// The result of one round of probes, for `install` and the watcher.
pub struct PeerRound {
    /// Where flanneld's subnet file is. It is `None` if pods do not use flannel, or if that could
    /// not be found out.
    pub subnet_path: Option<PathBuf>,
    /// The subnet file's stamp, taken before the kernel's tables were read.
    pub subnet_stamp: Option<Digest>,
    /// All peers and the results of those that were probed, or why the round failed.
    pub outcome: std::result::Result<(PeerList, Vec<PeerResult>), NoPeerList>,
}

/// Reads the node, lists its peers, and probes those with the given `ranges`. Without `ranges`, it
/// probes the next peers after this node in address order.
pub fn run_round(
    node: &Node,
    record: Option<Record>,
    ranges: Option<&[IpNet]>,
    pace: Pace,
) -> PeerRound {
    let mut observer = Observer::new(
        node,
        StoredState::new(record, FirstOriginals::default()),
        ProgramResults::default(),
    );
    let subnet_path = observer
        .run_until_read(|snapshot| list::flanneld_subnet_file(&Analysis::of(snapshot)))
        .ok()
        .flatten();
    let subnet_stamp = subnet_file_stamp(node, subnet_path.as_ref());

    let seen = observer
        .run_until_read(|snapshot| list::list_peers(&Analysis::of(snapshot)))
        .and_then(|peer_list| {
            let chosen = match ranges {
                Some(ranges) => peer_list
                    .peers
                    .iter()
                    .filter(|peer| ranges.contains(&peer.range))
                    .cloned()
                    .collect(),
                None => peer_list.to_probe(),
            };
            Ok((peer_list, probe_peers(&chosen, pace)?))
        });
    PeerRound {
        subnet_path,
        subnet_stamp,
        outcome: seen,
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
/// `doctor`, which has the time for that second look.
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
        });
    }

    let targets: Vec<ProbeTarget> = results
        .iter()
        .map(|result| probe_target(&result.peer, result.route_to_node))
        .collect();
    for (result, replies) in results.iter_mut().zip(packets::send(&targets, pace)?) {
        result.reach = reachability(result, replies);
    }
    Ok(results)
}

/// Pings, in parallel, each node that has answered nothing, and notes in `results` which reply.
///
/// A firewall that rejects the tunnel uses up the ICMP errors that its kernel may send, so our TCP
/// probe of the node's address gets none. Such a node often answers a ping, which shows that it is
/// not switched off.
fn ping_silent_nodes(results: &mut [PeerResult]) -> io::Result<()> {
    thread::scope(|scope| {
        for PeerResult { peer, reach, .. } in results {
            let has_answered = reach.small || reach.node;
            if !has_answered && let Some(node) = peer.node {
                let ping = move || {
                    reach.node = ping_host(node, Pace::Quick).ok() == Some(PingResult::Answered)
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
        host: peer.node,
    }
}

/// Works out from `replies` which probes the peer answered. Only a reply from the peer itself
/// counts, and not one from a local REJECT rule or from a router that got the packet.
fn reachability(result: &PeerResult, replies: ProbeReplies) -> Reachability {
    let peer = &result.peer;
    // A host with several addresses may answer from any of them. But if the peer is the first hop
    // of the route, only the peer can have sent "time exceeded".
    let is_first_hop = result.route == Some(peer.hop) && result.silence_counts();
    let is_from_peer =
        |reply: ProbeReply| peer.owns(reply.from) || (reply.is_expiry && is_first_hop);
    let full = replies.full.is_some_and(is_from_peer);
    Reachability {
        small: full || replies.any.is_some_and(is_from_peer),
        full,
        node: replies.host_answers,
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
        }
    }

    /// Returns true if a reply from the address `from` counts as the peer's answer.
    fn counts(result: &PeerResult, from: &str, is_expiry: bool) -> bool {
        let from = address(from);
        let reply = Some(ProbeReply { from, is_expiry });
        let replies = ProbeReplies {
            any: reply,
            full: reply,
            host_answers: true,
        };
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
