//! The kernel's entries for other nodes, and whether those nodes answer.

use std::io;

use ipnet::IpNet;

use crate::error::{Error, Kind, Result};
use crate::model::network::{Hop, PeerTables};
use crate::model::peer::{Peer, Reach, Sighting};
use crate::model::probe::{Aim, Heard, Pace, Reply};
use crate::sys::netlink::Netlink;
use crate::sys::packets;

const USUAL_TTL: u8 = 64;

pub fn tables(networks: &[IpNet], vxlans: &[u32]) -> Result<PeerTables> {
    Netlink::open()
        .and_then(|netlink| netlink.peer_tables(networks, vxlans))
        .map_err(|cause| Error::new(Kind::Io, format!("the routes cannot be listed: {cause}")))
}

pub fn probe(peers: &[Peer], pace: Pace) -> Result<Vec<Sighting>> {
    sight(peers, pace)
        .map_err(|cause| Error::new(Kind::Io, format!("no probe can be sent: {cause}")))
}

fn sight(peers: &[Peer], pace: Pace) -> io::Result<Vec<Sighting>> {
    let netlink = Netlink::open()?;
    let mut sightings = Vec::new();
    for peer in peers {
        sightings.push(Sighting {
            peer: peer.clone(),
            reach: Reach::default(),
            route: netlink.route_to(peer.pod_address())?,
            route_to_node: match peer.node {
                Some(node) => netlink.route_to(node)?,
                None => None,
            },
        });
    }

    let aims: Vec<Aim> = sightings
        .iter()
        .map(|it| aim(&it.peer, it.route_to_node))
        .collect();
    for (sighting, heard) in sightings.iter_mut().zip(packets::send(&aims, pace)?) {
        sighting.reach = reach(sighting, heard);
    }
    Ok(sightings)
}

fn aim(peer: &Peer, route_to_node: Option<Hop>) -> Aim {
    let (target, ttl) = if peer.is_beyond_ttl(route_to_node) {
        (peer.range.network(), USUAL_TTL)
    } else {
        (peer.pod_address(), 1)
    };
    Aim {
        target,
        ttl,
        mtu: peer.mtu,
        host: peer.node,
    }
}

/// Only the peer's answer counts, not that of a local REJECT or of a router that got the packet.
fn reach(sighting: &Sighting, heard: Heard) -> Reach {
    let peer = &sighting.peer;
    // A host with several addresses answers from any, but the first hop of its route is itself.
    let is_first_hop = sighting.route == Some(peer.hop) && sighting.silence_counts();
    let is_peers = |reply: Reply| peer.owns(reply.from) || (reply.is_expiry && is_first_hop);
    let full = heard.full.is_some_and(is_peers);
    Reach {
        small: full || heard.any.is_some_and(is_peers),
        full,
        node: heard.host_answers,
    }
}
