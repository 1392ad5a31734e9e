//! Sends probes from running pods. No process is started in a pod: a thread of ours enters its
//! network namespace.
//!
//! All pods and all probes run at once, so many silent targets take no longer than one.

use std::net::IpAddr;
use std::path::PathBuf;
use std::time::{Duration, Instant};
use std::{io, thread};

use super::discards::reverse_path_drops;
use super::pods::open_namespace;
use crate::node::Netlink;
use crate::sys::{
    Error, ErrorKind, Hop, Pace, PingResult, ProbeReplies, ProbeTarget, Result, Root, answers_ping,
    packets, parallel, ping_host,
};

/// What to send from one address of one pod.
#[derive(Clone, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub struct PodProbeTargets {
    pub namespace: PathBuf,
    pub address: IpAddr,
    /// The index of the pod's own link.
    pub link: u32,
    /// The index of the link by which the pod's packets enter the node.
    pub node_link: u32,
    /// The size of a full-size probe, in bytes.
    pub mtu: u32,
    pub gateway: IpAddr,
    /// One address in the pod range of each peer to probe.
    pub peers: Vec<ProbeTarget>,
    /// The bridge addresses of the peers that do not answer the node.
    pub peer_bridges: Vec<IpAddr>,
    /// The bridge address of each peer whose large packets may not fit this node's link, with the
    /// largest size that does fit.
    pub mtu_tests: Vec<(IpAddr, u32)>,
    /// The node's default gateway, which stands for the world outside the cluster.
    pub node_gateway: Option<IpAddr>,
    /// Another pod on the same bridge.
    pub neighbour: Option<IpAddr>,
}

/// The replies to the probes of one `PodProbeTargets`. A `None` stands for a probe that was not
/// sent, or that would prove nothing.
#[derive(Clone, Debug, Default)]
pub struct PodReplies {
    pub gateway: Option<PingResult>,
    /// Whether the pod's packets reach the node: the gateway answers, or else the node answers a
    /// packet with a TTL of 1 with "time exceeded".
    pub crosses_bridge: bool,
    /// The replies in the order of `PodProbeTargets::peers`.
    pub peers: Vec<Option<Routed<ProbeReplies>>>,
    /// Those of `PodProbeTargets::peer_bridges` that answered a full-size ping.
    pub answering_bridges: Vec<IpAddr>,
    /// Those of `PodProbeTargets::mtu_tests` that answered at the fitting size, but not at the
    /// pod's MTU.
    pub failed_mtu_tests: Vec<IpAddr>,
    pub node_gateway: Option<Routed<PingResult>>,
    pub neighbour: Option<PingResult>,
    /// The node's route to the pod.
    pub route_back: Option<Hop>,
    /// How many packets the node's `rp_filter` dropped during the probes.
    pub reverse_path_drops: u64,
}

/// A reply, and where the node forwards the packet that asked for it.
#[derive(Clone, Copy, Debug)]
pub struct Routed<T> {
    pub reply: T,
    pub route: Option<Hop>,
}

/// Sends the probes of all `pods` at once, and returns the replies in the same order. A pod that
/// has ended meanwhile gives `None`.
pub fn probe_from_pods(root: &Root, pods: &[PodProbeTargets]) -> Result<Vec<Option<PodReplies>>> {
    let replies = thread::scope(|scope| {
        let mut threads = Vec::new();
        for targets in pods {
            threads.push(spawn(scope, move || probe_pod(root, targets))?);
        }
        threads.into_iter().map(parallel::join).collect()
    });
    io::Result::map_err(replies, |cause| {
        Error::new(ErrorKind::Io, format!("no probe can be sent: {cause}"))
    })
}

/// Starts a scoped thread. Unlike `Scope::spawn`, it returns an error rather than panic.
pub fn spawn<'scope, T: Send + 'scope>(
    scope: &'scope thread::Scope<'scope, '_>,
    work: impl FnOnce() -> T + Send + 'scope,
) -> io::Result<thread::ScopedJoinHandle<'scope, T>> {
    thread::Builder::new().spawn_scoped(scope, work)
}

/// Enters one pod's network namespace and sends its probes. Returns `None` if the pod has ended.
///
/// The neighbour and the node's gateway are probed only if they answer the node itself, since their
/// silence would otherwise prove nothing.
fn probe_pod(root: &Root, targets: &PodProbeTargets) -> io::Result<Option<PodReplies>> {
    let Some(namespace) = open_namespace(root, &targets.namespace)? else {
        return Ok(None);
    };
    // This socket stays with the node's network, wherever it is used.
    let node_netlink = Netlink::open()?;
    if targets.address.is_ipv6() {
        let pod_netlink = namespace.run(Netlink::open)?;
        await_usable_addresses([
            (&pod_netlink, targets.link),
            (&node_netlink, targets.node_link),
        ])?;
    }
    let targets = PodProbeTargets {
        node_gateway: targets.node_gateway.filter(|host| answers_the_node(*host)),
        neighbour: targets.neighbour.filter(|host| answers_the_node(*host)),
        ..targets.clone()
    };

    let drops_before = reverse_path_drops().unwrap_or(0);
    let (mut replies, has_address) = namespace.run(|| {
        let replies = send_probes(&targets, &node_netlink)?;
        let network = Netlink::open()?.network()?;
        Ok((replies, network.has_address(targets.address)))
    })?;
    let drops = reverse_path_drops().unwrap_or(0);
    replies.reverse_path_drops = drops.saturating_sub(drops_before);

    // A neighbour that no longer answers the node either may have ended meanwhile.
    if replies.neighbour != Some(PingResult::Answered)
        && !targets.neighbour.is_some_and(answers_the_node)
    {
        replies.neighbour = None;
    }

    let still_runs = has_address && open_namespace(root, &targets.namespace)?.is_some();
    Ok(still_runs.then_some(replies))
}

/// Waits a few seconds at most until none of these links has an IPv6 address that the kernel is
/// still checking for duplicates. A new pod or bridge loses packets until then.
fn await_usable_addresses(links: [(&Netlink, u32); 2]) -> io::Result<()> {
    let deadline = Instant::now() + Duration::from_secs(3);
    for (netlink, link) in links {
        while netlink.has_tentative_address(link)? && Instant::now() < deadline {
            thread::sleep(Duration::from_millis(50));
        }
    }
    Ok(())
}

/// Returns true if `host` answers or refuses a ping from the node. The wait is short, since a
/// cloud's gateway never answers, and that is no fault.
fn answers_the_node(host: IpAddr) -> bool {
    let result = ping_host(host, Pace::Quick).ok();
    result == Some(PingResult::Answered) || result == Some(PingResult::Refused(host))
}

/// Sends all of one pod's probes, and must run inside that pod's network namespace. `node_netlink`
/// looks up the node's routes. What the pod's own firewall forbids is not measured.
fn send_probes(targets: &PodProbeTargets, node_netlink: &Netlink) -> io::Result<PodReplies> {
    // Leave out the targets that the pod routes by another link, such as a second network or a VPN.
    let pod_netlink = Netlink::open()?;
    let is_by_our_link = |target: &IpAddr| {
        let route = pod_netlink.route_to(*target);
        route.is_ok_and(|hop| hop.is_none_or(|hop| hop.link == targets.link))
    };
    let mut to_peers = targets.peers.clone();
    to_peers.retain(|probe| is_by_our_link(&probe.address));
    let node_gateway = targets.node_gateway.filter(is_by_our_link);

    let ping = |host: Option<IpAddr>| ping_host(host?, Pace::Thorough).ok();
    let mut answering_bridges = Vec::new();
    let mut failed_mtu_tests = Vec::new();
    let (gateway, node_gateway_ping, neighbour, peer_replies) = thread::scope(|scope| {
        let gateway = spawn(scope, || ping(Some(targets.gateway)))?;
        let node_gateway_ping = spawn(scope, || ping(node_gateway))?;
        let neighbour = spawn(scope, || ping(targets.neighbour))?;
        let mut bridge_pings = Vec::new();
        for bridge in targets.peer_bridges.iter().copied().filter(is_by_our_link) {
            let answers = move || answers_ping(bridge, targets.mtu).ok()?.then_some(bridge);
            bridge_pings.push(spawn(scope, answers)?);
        }
        let mut mtu_tests = Vec::new();
        for &(bridge, fitting) in targets
            .mtu_tests
            .iter()
            .filter(|test| is_by_our_link(&test.0))
        {
            let is_narrow =
                move || answers_only_up_to(bridge, fitting, targets.mtu).then_some(bridge);
            mtu_tests.push(spawn(scope, is_narrow)?);
        }

        let peer_replies = packets::send(&to_peers, Pace::Thorough).unwrap_or_default();
        failed_mtu_tests.extend(mtu_tests.into_iter().filter_map(parallel::join));
        answering_bridges.extend(bridge_pings.into_iter().filter_map(parallel::join));
        let [gateway, node_gateway_ping, neighbour] =
            [gateway, node_gateway_ping, neighbour].map(parallel::join);
        io::Result::Ok((gateway, node_gateway_ping, neighbour, peer_replies))
    })?;

    let forwarded =
        |target| node_netlink.route_of_forwarded(targets.address, targets.node_link, target);
    let mut peers = Vec::new();
    for probe in &targets.peers {
        let sent = to_peers
            .iter()
            .zip(&peer_replies)
            .find(|(sent, _)| *sent == probe);
        let route = forwarded(probe.address)?;
        peers.push(sent.map(|(_, &reply)| Routed { reply, route }));
    }
    let node_gateway = match node_gateway.zip(node_gateway_ping) {
        Some((target, reply)) => Some(Routed {
            reply,
            route: forwarded(target)?,
        }),
        None => None,
    };

    Ok(PodReplies {
        gateway,
        crosses_bridge: gateway == Some(PingResult::Answered) || crosses_bridge(targets),
        peers,
        answering_bridges,
        failed_mtu_tests,
        node_gateway,
        neighbour,
        route_back: node_netlink.route_to(targets.address)?,
        reverse_path_drops: 0,
    })
}

/// Returns true if `host` answers a ping of `fitting` bytes, but not one of `mtu` bytes.
///
/// The answer is as large as the ping, so this tests the way in too. A host that ignores both sizes
/// refuses large pings, which says nothing about our link.
fn answers_only_up_to(host: IpAddr, fitting: u32, mtu: u32) -> bool {
    let answers = |size| answers_ping(host, size).ok();
    answers(mtu) == Some(false) && answers(fitting) == Some(true)
}

/// Returns true if the node answers a packet with a TTL of 1 with "time exceeded". Such a packet
/// ends on the node before any rule of INPUT or FORWARD, so it tests the bridge alone.
fn crosses_bridge(targets: &PodProbeTargets) -> bool {
    let beyond = targets
        .peers
        .first()
        .map(|replies| replies.address)
        .or(targets.node_gateway);
    let probe = beyond.map(|target| ProbeTarget {
        address: target,
        ttl: 1,
        mtu: 0,
        source: None,
        host: None,
        tcp_address: None,
    });
    let peer_replies = packets::send(probe.as_slice(), Pace::Thorough).unwrap_or_default();
    let is_expiry = |replies: &ProbeReplies| replies.any.is_some_and(|reply| reply.is_expiry);
    peer_replies.iter().any(is_expiry)
}
