//! Which other nodes flanneld has told the kernel about, and which of them this node probes.
//!
//! Each back end has a route for each peer. Under VXLAN that route's gateway also needs a neighbour
//! entry, and the neighbour's hardware address an FDB entry, which names the node.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::path::PathBuf;

use ipnet::IpNet;

use super::peer::{MissingEntry, Peer};
use crate::cni::{self, DEFAULT_SUBNET_FILE, SubnetFile, interfaces};
use crate::node::{self, Analysis};
use crate::sys::{Error, Family, Hop, Link, NetworkState, Result, RouteTables};

/// For each address family, so that the cost does not grow with the cluster.
const MAX_PROBED: usize = 10;

#[derive(Clone, Debug, Default)]
pub struct PeerList {
    /// In address order.
    pub peers: Vec<Peer>,
    /// Nodes that have an FDB entry and nothing else.
    pub only_in_fdb: Vec<IpAddr>,
    /// Routes that drop the packets for a part of a peer's range, as Calico leaves them behind.
    pub dead_ends: Vec<IpNet>,
    /// This node's pod ranges.
    pub own: Vec<IpNet>,
    pub network: NetworkState,
}

/// Why there is no listing.
#[derive(Clone, Debug, PartialEq, strum::Display)]
pub enum NoPeerList {
    #[strum(to_string = "the live network is not flannel's")]
    NoFlannel,
    #[strum(to_string = "flanneld has written no subnet file that is in sight")]
    NoSubnetFile,
    #[strum(to_string = "the routes do not show WireGuard's peers")]
    WireGuard,
    #[strum(to_string = "{0}")]
    Unreadable(String),
}

impl From<Error> for NoPeerList {
    fn from(error: Error) -> Self {
        Self::Unreadable(error.message)
    }
}

/// The subnet file of the flanneld that carries this node's pods, unless none does.
pub fn subnet_path(analysis: &Analysis) -> Result<Option<PathBuf>> {
    let live = analysis.live_chains()?;
    if let Some(path) = live.iter().find_map(|it| cni::subnet_file_path(&it.config)) {
        return Ok(Some(path));
    }
    if live.is_empty() {
        let declared = analysis.generation.iter().flat_map(|it| it.configs());
        let named = declared
            .filter_map(|(_, it)| cni::subnet_file_path(&it.network))
            .next();
        return Ok(Some(named.unwrap_or(DEFAULT_SUBNET_FILE.into())));
    }

    // A config may hand out flanneld's subnet without the flannel plugin.
    let path = PathBuf::from(DEFAULT_SUBNET_FILE);
    let subnets = analysis
        .snapshot
        .subnet_file_at(&path)?
        .map_or(Vec::new(), |it| it.subnets);
    let entries = live.iter().flat_map(|it| interfaces(&it.config, None));
    let mut ranges = entries.flat_map(|it| it.range_sets().concat());
    let is_flannels = ranges.any(|range| subnets.iter().any(|it| it.contains(&range.subnet)));
    Ok(is_flannels.then_some(path))
}

pub fn list_peers(analysis: &Analysis) -> std::result::Result<PeerList, NoPeerList> {
    let snapshot = &analysis.snapshot;
    let path = subnet_path(analysis)?.ok_or(NoPeerList::NoFlannel)?;
    let network = snapshot
        .network()?
        .map_err(|reason| NoPeerList::Unreadable(reason.clone()))?;
    let file = snapshot
        .subnet_file_at(&path)?
        .ok_or(NoPeerList::NoSubnetFile)?;

    let vxlans = network
        .links
        .iter()
        .filter(|it| it.is_flannel_tunnel() && it.vxlan.is_some());
    let question = (file.networks.clone(), vxlans.map(|it| it.index).collect());
    let tables = snapshot.reads.peer_tables.get(&question)?;
    let tunnels = node::tunnels_in_use(network, &file);
    if tables.routes.is_empty() && tunnels.iter().any(|it| it.kind == "wireguard") {
        return Err(NoPeerList::WireGuard);
    }
    Ok(PeerList::of(tables, network, &file, &tunnels))
}

impl PeerList {
    fn of(
        tables: &RouteTables,
        network: &NetworkState,
        file: &SubnetFile,
        tunnels: &[&Link],
    ) -> Self {
        let macs: BTreeMap<_, _> = tables
            .neighbours
            .iter()
            .map(|it| ((it.link, it.address), it.mac))
            .collect();
        let nodes: BTreeMap<_, _> = tables
            .fdb
            .iter()
            .map(|it| ((it.link, it.mac), it.address))
            .collect();
        let peer = |range: IpNet, link: &Link, gateway: IpAddr| {
            let mac = macs.get(&(link.index, gateway));
            let (node, lacks) = match mac.and_then(|mac| nodes.get(&(link.index, *mac))) {
                _ if link.vxlan.is_none() => (Some(gateway), None),
                Some(node) => (Some(*node), None),
                None if mac.is_some() => (None, Some(MissingEntry::Fdb)),
                None => (None, Some(MissingEntry::Neighbour)),
            };
            Peer {
                range,
                node,
                hop: Hop {
                    link: link.index,
                    gateway: Some(gateway),
                },
                is_by_ipip: link.kind == "ipip",
                mtu: if file.mtu > 0 { file.mtu } else { link.mtu },
                lacks,
            }
        };

        // Of two routes to one range, the kernel lists the one that it prefers first.
        let mut peers = BTreeMap::new();
        for route in tables
            .routes
            .iter()
            .filter(|it| is_a_peers(it.destination, file))
        {
            if let Some(link) = network.link_at(Some(route.link)) {
                peers
                    .entry(route.destination)
                    .or_insert_with(|| peer(route.destination, link, route.gateway));
            }
        }

        let carrying = carrying_tunnels(&peers, tunnels);
        for entry in &tables.neighbours {
            if let Some(link) = carrying.iter().find(|it| it.index == entry.link)
                && let Some(range) = range_starting_at(entry.address, file)
            {
                peers.entry(range).or_insert_with(|| Peer {
                    lacks: Some(MissingEntry::Route),
                    ..peer(range, link, entry.address)
                });
            }
        }

        let known: BTreeSet<IpAddr> = peers.values().filter_map(|it| it.node).collect();
        let in_use = tables
            .fdb
            .iter()
            .filter(|it| carrying.iter().any(|link| link.index == it.link));
        let in_fdb: BTreeSet<IpAddr> = in_use.map(|it| it.address).collect();
        // A route to one host is somebody's ban.
        let is_in_the_way = |it: &IpNet| {
            let is_part = |range: &IpNet| range != it && range.contains(it);
            it.prefix_len() < it.max_prefix_len() && peers.keys().any(is_part)
        };
        Self {
            dead_ends: tables
                .dead_ends
                .iter()
                .copied()
                .filter(is_in_the_way)
                .collect(),
            peers: peers.into_values().collect(),
            only_in_fdb: in_fdb.difference(&known).copied().collect(),
            own: file.subnets.clone(),
            network: network.clone(),
        }
    }

    pub fn count_of(&self, family: Family) -> usize {
        self.peers.iter().filter(|it| it.family() == family).count()
    }

    pub fn families_without_peers(&self) -> Vec<Family> {
        let own = self.own.iter().map(|it| Family::of(it.addr()));
        own.filter(|it| self.count_of(*it) == 0).collect()
    }

    /// The next ones after this node in address order, so that every node is probed by some.
    pub fn to_probe(&self) -> Vec<Peer> {
        let mut chosen = Vec::new();
        for own in &self.own {
            let of_family = self
                .peers
                .iter()
                .filter(|it| it.family() == Family::of(own.addr()));
            let (before, after): (Vec<_>, Vec<_>) = of_family.partition(|it| it.range < *own);
            chosen.extend(after.into_iter().chain(before).take(MAX_PROBED).cloned());
        }
        chosen
    }
}

/// Not a route to one host, to this node's own pods, or to the whole cluster.
fn is_a_peers(range: IpNet, file: &SubnetFile) -> bool {
    range.prefix_len() + 2 <= range.max_prefix_len()
        && !file.subnets.iter().any(|own| range.contains(&own.addr()))
}

/// A peer's tunnel has the first address of its range, whose size is taken to be that of ours.
fn range_starting_at(address: IpAddr, file: &SubnetFile) -> Option<IpNet> {
    let own = file
        .subnets
        .iter()
        .find(|it| it.addr().is_ipv4() == address.is_ipv4())?;
    let range = IpNet::new(address, own.prefix_len()).ok()?;
    let is_in_cluster = file.networks.iter().any(|it| it.contains(&range));
    (range.network() == address && is_in_cluster && is_a_peers(range, file)).then_some(range)
}

/// A tunnel that a former back end or VNI has left keeps its entries, which mean nothing. It shows
/// by having no route where other links have.
fn carrying_tunnels<'a>(peers: &BTreeMap<IpNet, Peer>, tunnels: &[&'a Link]) -> Vec<&'a Link> {
    let carries = |tunnel: &&Link| {
        let is_ipv6 = tunnel.name.contains("v6");
        let mut of_family = peers
            .values()
            .filter(|it| it.range.addr().is_ipv6() == is_ipv6)
            .peekable();
        of_family.peek().is_none() || of_family.any(|it| it.hop.link == tunnel.index)
    };
    tunnels.iter().copied().filter(carries).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sys::GatewayRoute;

    /// Node `own` of an IPIP cluster in which node N has 10.244.N.0/24.
    fn listing(own: u8, size: u8, further_routes: &[&str]) -> PeerList {
        let file = SubnetFile::parse(&format!(
            "FLANNEL_NETWORK=10.244.0.0/16\nFLANNEL_SUBNET=10.244.{own}.1/24\n\
             FLANNEL_MTU=1480\nFLANNEL_IPMASQ=true"
        ));
        let tunnel = Link {
            index: 5,
            name: "flannel.ipip".into(),
            kind: "ipip".into(),
            ..Link::default()
        };
        let route = |destination: &str, node: u8| GatewayRoute {
            destination: destination.parse().unwrap(),
            gateway: [192, 0, 2, node].into(),
            link: tunnel.index,
        };

        let mut tables = RouteTables::default();
        let of_nodes = (0..size).map(|it| route(&format!("10.244.{it}.0/24"), it));
        tables.routes.extend(of_nodes);
        tables
            .routes
            .extend(further_routes.iter().map(|it| route(it, 254)));
        let network = NetworkState {
            links: vec![tunnel.clone()],
            ..NetworkState::default()
        };
        PeerList::of(&tables, &network, &file.unwrap(), &[&tunnel])
    }

    #[test]
    fn an_ipip_peer_is_its_route_and_other_routes_are_no_peers() {
        let peers = listing(0, 2, &["10.244.0.0/16", "10.244.7.7/32"]).peers;
        let [peer] = &peers[..] else {
            panic!("{peers:?}");
        };
        assert_eq!(peer.to_string(), "10.244.1.0/24 on 192.0.2.1");
        assert_eq!((peer.is_by_ipip, peer.mtu, peer.lacks), (true, 1480, None));
    }

    #[test]
    fn each_node_is_probed_by_ten_others() {
        let mut times_probed = BTreeMap::new();
        for peer in (0..30).flat_map(|own| listing(own, 30, &[]).to_probe()) {
            *times_probed.entry(peer.range).or_insert(0) += 1;
        }
        assert_eq!(Vec::from_iter(times_probed.into_values()), [10; 30]);
    }
}
