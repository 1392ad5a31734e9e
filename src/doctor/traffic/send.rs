//! Sends probes from running pods. It starts nothing in them: a thread of ours enters each network.
//!
//! All pods and all probes go at once, so silence costs the time of one.

use std::io;
use std::net::IpAddr;
use std::thread;

use super::discards::reverse_path_drops;
use super::namespaces;
use super::probe_types::{PodProbeTargets, PodReplies, Routed};
use crate::node::Netlink;
use crate::sys::{
    Error, ErrorKind, Pace, PingResult, ProbeReplies, ProbeTarget, Result, Root, answers_ping,
    packets, parallel, ping_host,
};

/// A pod that has ended meanwhile has no replies.
pub fn probe_from_pods(root: &Root, pods: &[PodProbeTargets]) -> Result<Vec<Option<PodReplies>>> {
    let replies = thread::scope(|scope| {
        let mut threads = Vec::new();
        for aims in pods {
            threads.push(start(scope, move || probe_pod(root, aims))?);
        }
        threads.into_iter().map(parallel::join).collect()
    });
    io::Result::map_err(replies, |cause| {
        Error::new(ErrorKind::Io, format!("no probe can be sent: {cause}"))
    })
}

fn start<'scope, T: Send + 'scope>(
    scope: &'scope thread::Scope<'scope, '_>,
    work: impl FnOnce() -> T + Send + 'scope,
) -> io::Result<thread::ScopedJoinHandle<'scope, T>> {
    thread::Builder::new().spawn_scoped(scope, work)
}

fn probe_pod(root: &Root, aims: &PodProbeTargets) -> io::Result<Option<PodReplies>> {
    let Some(namespace) = namespaces::open(root, &aims.namespace)? else {
        return Ok(None);
    };
    // This socket stays with the node's network, wherever it is used.
    let node = Netlink::open()?;
    let aims = PodProbeTargets {
        way_out: aims.way_out.filter(|it| answers_the_node(*it)),
        neighbour: aims.neighbour.filter(|it| answers_the_node(*it)),
        ..aims.clone()
    };

    let drops_before = reverse_path_drops().unwrap_or(0);
    let (mut replies, has_address) = namespace.run(|| {
        let replies = send(&aims, &node)?;
        let network = Netlink::open()?.network()?;
        Ok((replies, network.has_address(aims.address)))
    })?;
    let drops = reverse_path_drops().unwrap_or(0);
    replies.reverse_path_drops = drops.saturating_sub(drops_before);

    // The other pod may have ended meanwhile.
    if replies.neighbour != Some(PingResult::Answered)
        && !aims.neighbour.is_some_and(answers_the_node)
    {
        replies.neighbour = None;
    }

    let still_runs = has_address && namespaces::open(root, &aims.namespace)?.is_some();
    Ok(still_runs.then_some(replies))
}

/// The wait is short, since a cloud's gateway never answers, and that is no fault.
fn answers_the_node(host: IpAddr) -> bool {
    let outcome = ping_host(host, Pace::Quick).ok();
    outcome == Some(PingResult::Answered) || outcome == Some(PingResult::Refused(host))
}

/// From inside the pod's network. What the pod's own firewall forbids is not measured.
fn send(aims: &PodProbeTargets, node: &Netlink) -> io::Result<PodReplies> {
    // A pod may have a second network, or a VPN, which is none of our business.
    let pod = Netlink::open()?;
    let is_by_our_link = |target: &IpAddr| {
        let route = pod.route_to(*target);
        route.is_ok_and(|hop| hop.is_none_or(|hop| hop.link == aims.link))
    };
    let mut to_peers = aims.peers.clone();
    to_peers.retain(|it| is_by_our_link(&it.target));
    let way_out = aims.way_out.filter(is_by_our_link);

    let call = |host: Option<IpAddr>| ping_host(host?, Pace::Thorough).ok();
    let mut far_bridges = Vec::new();
    let mut narrow_senders = Vec::new();
    let (gateway, out, neighbour, heard) = thread::scope(|scope| {
        let gateway = start(scope, || call(Some(aims.gateway)))?;
        let out = start(scope, || call(way_out))?;
        let neighbour = start(scope, || call(aims.neighbour))?;
        let mut far_calls = Vec::new();
        for bridge in aims.far_bridges.iter().copied().filter(is_by_our_link) {
            let answers = move || answers_ping(bridge, aims.mtu).ok()?.then_some(bridge);
            far_calls.push(start(scope, answers)?);
        }
        let mut sender_calls = Vec::new();
        for &(bridge, fitting) in aims.senders.iter().filter(|it| is_by_our_link(&it.0)) {
            let is_narrow = move || answers_only_up_to(bridge, fitting, aims.mtu).then_some(bridge);
            sender_calls.push(start(scope, is_narrow)?);
        }

        let heard = packets::send(&to_peers, Pace::Thorough).unwrap_or_default();
        narrow_senders.extend(sender_calls.into_iter().filter_map(parallel::join));
        far_bridges.extend(far_calls.into_iter().filter_map(parallel::join));
        let [gateway, out, neighbour] = [gateway, out, neighbour].map(parallel::join);
        io::Result::Ok((gateway, out, neighbour, heard))
    })?;

    let forwarded = |target| node.route_of_forwarded(aims.address, aims.node_link, target);
    let mut peers = Vec::new();
    for aim in &aims.peers {
        let sent = to_peers.iter().zip(&heard).find(|(it, _)| *it == aim);
        let route = forwarded(aim.target)?;
        peers.push(sent.map(|(_, &reply)| Routed { reply, route }));
    }
    let way_out = match way_out.zip(out) {
        Some((target, reply)) => Some(Routed {
            reply,
            route: forwarded(target)?,
        }),
        None => None,
    };

    Ok(PodReplies {
        gateway,
        crosses_bridge: gateway == Some(PingResult::Answered) || crosses_bridge(aims),
        peers,
        far_bridges,
        narrow_senders,
        way_out,
        neighbour,
        route_back: node.route_to(aims.address)?,
        reverse_path_drops: 0,
    })
}

/// The answer to a ping is as large as the ping, so it tries the way in too. A host that ignores the
/// `fitting` size as well refuses large pings, which says nothing about our link.
fn answers_only_up_to(host: IpAddr, fitting: u32, mtu: u32) -> bool {
    let answers = |size| answers_ping(host, size).ok();
    answers(mtu) == Some(false) && answers(fitting) == Some(true)
}

/// A packet with a TTL of 1 ends on the node, before any rule of INPUT or FORWARD.
fn crosses_bridge(aims: &PodProbeTargets) -> bool {
    let beyond = aims.peers.first().map(|it| it.target).or(aims.way_out);
    let aim = beyond.map(|target| ProbeTarget {
        target,
        ttl: 1,
        mtu: 0,
        host: None,
    });
    let heard = packets::send(aim.as_slice(), Pace::Thorough).unwrap_or_default();
    let is_expiry = |it: &ProbeReplies| it.any.is_some_and(|reply| reply.is_expiry);
    heard.iter().any(is_expiry)
}
