//! The kernel's entries for other nodes, and whether those nodes answer.

use std::path::PathBuf;
use std::{io, thread};

use ipnet::IpNet;

use super::list::{self, NoPeerList, PeerList};
use super::peer::{Peer, PeerResult, Reachability};
use crate::node::{self, Analysis, Netlink, Node, Observer, ProgramResults, StoredState};
use crate::state::{Backups, Record};
use crate::sys::{
    Digest, Error, ErrorKind, Hop, Pace, PingResult, ProbeReplies, ProbeReply, ProbeTarget, Result,
    packets, ping_host,
};

const USUAL_TTL: u8 = 64;

pub struct PeerRound {
    pub subnet_path: Option<PathBuf>,
    /// From before the tables were read.
    pub subnet_stamp: Option<Digest>,
    pub seen: std::result::Result<(PeerList, Vec<PeerResult>), NoPeerList>,
}

/// Probes the peers with these ranges, or else the next ones after this node.
pub fn run_round(
    node: &Node,
    record: Option<Record>,
    ranges: Option<&[IpNet]>,
    pace: Pace,
) -> PeerRound {
    let mut observer = Observer::new(
        node,
        StoredState::new(record, Backups::default()),
        ProgramResults::default(),
    );
    let subnet_path = observer
        .run_until_read(|it| list::subnet_path(&Analysis::of(it)))
        .ok()
        .flatten();
    let subnet_stamp = subnet_file_stamp(node, subnet_path.as_ref());

    let seen = observer
        .run_until_read(|it| list::list_peers(&Analysis::of(it)))
        .and_then(|listing| {
            let chosen = match ranges {
                Some(ranges) => listing
                    .peers
                    .iter()
                    .filter(|it| ranges.contains(&it.range))
                    .cloned()
                    .collect(),
                None => listing.to_probe(),
            };
            Ok((listing, probe_peers(&chosen, pace)?))
        });
    PeerRound {
        subnet_path,
        subnet_stamp,
        seen,
    }
}

pub fn subnet_file_stamp(node: &Node, subnet_path: Option<&PathBuf>) -> Option<Digest> {
    Some(node::stat(&node.root, subnet_path?).ok()??.stamp)
}

pub fn probe_peers(peers: &[Peer], pace: Pace) -> Result<Vec<PeerResult>> {
    sight(peers, pace)
        .map_err(|cause| Error::new(ErrorKind::Io, format!("no probe can be sent: {cause}")))
}

/// For `doctor`, which has the time for a second look.
pub fn probe_and_ping_peers(peers: &[Peer]) -> Result<Vec<PeerResult>> {
    let mut sightings = probe_peers(peers, Pace::Thorough)?;
    ping_the_silent(&mut sightings)
        .map_err(|cause| Error::new(ErrorKind::Io, format!("no probe can be sent: {cause}")))?;
    Ok(sightings)
}

fn sight(peers: &[Peer], pace: Pace) -> io::Result<Vec<PeerResult>> {
    let netlink = Netlink::open()?;
    let mut sightings = Vec::new();
    for peer in peers {
        sightings.push(PeerResult {
            peer: peer.clone(),
            reach: Reachability::default(),
            route: netlink.route_to(peer.pod_address())?,
            route_to_node: match peer.node {
                Some(node) => netlink.route_to(node)?,
                None => None,
            },
        });
    }

    let aims: Vec<ProbeTarget> = sightings
        .iter()
        .map(|it| aim(&it.peer, it.route_to_node))
        .collect();
    for (sighting, heard) in sightings.iter_mut().zip(packets::send(&aims, pace)?) {
        sighting.reach = reach(sighting, heard);
    }
    Ok(sightings)
}

/// A firewall that rejects the tunnel uses up the ICMP errors that its kernel may send, so the
/// call by TCP gets none. Such a node often answers a ping, and so is not switched off.
fn ping_the_silent(sightings: &mut [PeerResult]) -> io::Result<()> {
    thread::scope(|scope| {
        for PeerResult { peer, reach, .. } in sightings {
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

fn aim(peer: &Peer, route_to_node: Option<Hop>) -> ProbeTarget {
    let (target, ttl) = if peer.is_beyond_ttl(route_to_node) {
        (peer.range.network(), USUAL_TTL)
    } else {
        (peer.pod_address(), 1)
    };
    ProbeTarget {
        target,
        ttl,
        mtu: peer.mtu,
        host: peer.node,
    }
}

/// Only the peer's answer counts, not that of a local REJECT or of a router that got the packet.
fn reach(sighting: &PeerResult, heard: ProbeReplies) -> Reachability {
    let peer = &sighting.peer;
    // A host with several addresses answers from any, but the first hop of its route is itself.
    let is_first_hop = sighting.route == Some(peer.hop) && sighting.silence_counts();
    let is_peers = |reply: ProbeReply| peer.owns(reply.from) || (reply.is_expiry && is_first_hop);
    let full = heard.full.is_some_and(is_peers);
    Reachability {
        small: full || heard.any.is_some_and(is_peers),
        full,
        node: heard.host_answers,
    }
}

/// The suite sends real probes, but its kernel need not have IPIP.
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
                lacks: None,
            },
            reach: Reachability::default(),
            route: Some(hop),
            route_to_node: Some(Hop {
                link: 2,
                gateway: router.map(address),
            }),
        }
    }

    fn counts(sighting: &PeerResult, from: &str, is_expiry: bool) -> bool {
        let from = address(from);
        let reply = Some(ProbeReply { from, is_expiry });
        let heard = ProbeReplies {
            any: reply,
            full: reply,
            host_answers: true,
        };
        reach(sighting, heard).full
    }

    #[test]
    fn an_ipip_peer_on_our_link_is_asked_as_any_other() {
        let near = ipip_peer(None);
        let aim = aim(&near.peer, near.route_to_node);
        assert_eq!((aim.target, aim.ttl), (address("10.244.2.254"), 1));
        assert!(counts(&near, "10.244.2.0", true));
        assert!(!counts(&near, "10.244.1.0", false), "our own refusal");
    }

    #[test]
    fn an_ipip_peer_behind_a_router_is_asked_at_its_tunnel_address() {
        let far = ipip_peer(Some("198.51.100.1"));
        let aim = aim(&far.peer, far.route_to_node);
        assert_eq!((aim.target, aim.ttl), (address("10.244.2.0"), USUAL_TTL));
        assert!(counts(&far, "10.244.2.0", false));
        assert!(!counts(&far, "198.51.100.1", true), "the router's answer");
    }
}
