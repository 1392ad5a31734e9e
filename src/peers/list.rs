//! Lists the other nodes that flanneld has told the kernel about, and chooses which to probe.
//!
//! Each flannel back end has a route for each peer. Under VXLAN that route's gateway also needs a
//! neighbour entry, which gives a hardware address. That address needs an entry in the forwarding
//! database (FDB), which gives the node's own address.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::path::PathBuf;
use std::time::Duration;

use ipnet::IpNet;

use super::peer::{MissingEntry, Peer, PeerPath};
use crate::cni::{self, DEFAULT_SUBNET_FILE, SubnetFile, interfaces};
use crate::node::{self, Analysis};
use crate::sys::{Error, Family, Hop, Link, NetworkState, Result, RouteTables};

/// The most peers that a round probes in each address family, so that its cost does not grow with
/// the cluster.
const MAX_PROBED: usize = 10;
/// The most paths of one family that the gate samples at once. A node usually has one or two.
const MAX_PATHS: usize = 4;

/// The peers that the kernel's tables show, and the oddities found in those tables.
#[derive(Clone, Debug, Default)]
pub struct PeerList {
    /// The peers, in address order.
    pub peers: Vec<Peer>,
    /// Nodes that have an FDB entry and nothing else.
    pub only_in_fdb: Vec<IpAddr>,
    /// Routes that drop the packets for a part of a peer's range, as Calico leaves them behind.
    pub dead_ends: Vec<IpNet>,
    /// The names of the tunnels that flanneld has made anew while it ran, and given no peers.
    pub emptied_tunnels: Vec<String>,
    /// The pods' MTU, as flanneld's subnet file gives it.
    pub mtu: u32,
    /// This node's pod ranges.
    pub own_ranges: Vec<IpNet>,
    /// This node's network, as it was when the list was made.
    pub network: NetworkState,
}

/// Why the peers cannot be listed.
#[derive(Clone, Debug, PartialEq, strum::Display)]
pub enum NoPeerList {
    #[strum(to_string = "the live network is not flannel's")]
    NoFlannel,
    #[strum(to_string = "no subnet file of flanneld was found")]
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

/// Returns the path of flanneld's subnet file, or `None` if this node's pods do not use flannel.
///
/// 1. If a live config uses the flannel plugin, the path is the one that it reads.
/// 2. If no config is live, the path is that of a declared config, or else the default.
/// 3. Otherwise the default path counts if a live config hands out addresses from that file's
///    subnet.
pub fn flanneld_subnet_file(analysis: &Analysis) -> Result<Option<PathBuf>> {
    let live = analysis.live_chains()?;
    if let Some(path) = live
        .iter()
        .find_map(|chain| cni::subnet_file_path(&chain.config))
    {
        return Ok(Some(analysis.snapshot.place_in_sight(path)));
    }
    if live.is_empty() {
        let declared = analysis
            .generation
            .iter()
            .flat_map(|generation| generation.configs());
        let named = declared
            .filter_map(|(_, config)| cni::subnet_file_path(&config.network))
            .next();
        let path = named.unwrap_or(DEFAULT_SUBNET_FILE.into());
        return Ok(Some(analysis.snapshot.place_in_sight(path)));
    }

    // A config may hand out flanneld's subnet without the flannel plugin.
    let path = PathBuf::from(DEFAULT_SUBNET_FILE);
    let subnets = analysis
        .snapshot
        .subnet_file_at(&path)?
        .map_or(Vec::new(), |file| file.subnets);
    let entries = live
        .iter()
        .flat_map(|chain| interfaces(&chain.config, None));
    let mut ranges = entries.flat_map(|interface| interface.range_sets().concat());
    let is_flannels =
        ranges.any(|range| subnets.iter().any(|subnet| subnet.contains(&range.subnet)));
    Ok(is_flannels.then_some(path))
}

/// Lists this node's peers from flanneld's subnet file and the kernel's tables. Sends no packet.
pub fn list_peers(analysis: &Analysis) -> std::result::Result<PeerList, NoPeerList> {
    let snapshot = &analysis.snapshot;
    let path = flanneld_subnet_file(analysis)?.ok_or(NoPeerList::NoFlannel)?;
    let network = snapshot
        .network()?
        .map_err(|reason| NoPeerList::Unreadable(reason.clone()))?;
    let file = snapshot
        .subnet_file_at(&path)?
        .ok_or(NoPeerList::NoSubnetFile)?;

    let vxlans = network
        .links
        .iter()
        .filter(|link| link.is_flannel_tunnel() && link.vxlan.is_some());
    let tables_key = (
        file.networks.clone(),
        vxlans.map(|link| link.index).collect(),
    );
    let tables = snapshot.reads.peer_tables.get(&tables_key)?;
    let tunnels = node::tunnels_in_use(network, &file);
    if tables.routes.is_empty() && tunnels.iter().any(|tunnel| tunnel.kind == "wireguard") {
        return Err(NoPeerList::WireGuard);
    }
    let mut list = PeerList::from_tables(tables, network, &file, &tunnels);
    if let Some(stat) = snapshot.reads.stats.get(&path)? {
        let emptied = tunnels
            .iter()
            .filter(|tunnel| list.is_emptied(tunnel, tables, &file, stat.modified));
        list.emptied_tunnels = emptied.map(|tunnel| tunnel.name.clone()).collect();
    }
    Ok(list)
}

impl PeerList {
    /// Builds the list from the kernel's `tables`, given flanneld's subnet `file` and the `tunnels`
    /// that it uses.
    ///
    /// 1. Each route to another node's pod range gives a peer. Under VXLAN, its neighbour and FDB
    ///    entries are looked up, and the first that is missing is noted.
    /// 2. A neighbour entry on a tunnel that has no such route gives a peer whose route is missing.
    /// 3. An FDB entry that belongs to no peer goes into `only_in_fdb`.
    fn from_tables(
        tables: &RouteTables,
        network: &NetworkState,
        file: &SubnetFile,
        tunnels: &[&Link],
    ) -> Self {
        let macs: BTreeMap<_, _> = tables
            .neighbours
            .iter()
            .map(|neighbour| ((neighbour.link, neighbour.address), neighbour.mac))
            .collect();
        let nodes: BTreeMap<_, _> = tables
            .fdb
            .iter()
            .map(|entry| ((entry.link, entry.mac), entry.address))
            .collect();
        let own_addresses = addresses_in_own_ranges(network, file);
        let make_peer = |range: IpNet, link: &Link, gateway: IpAddr| {
            let mac = macs.get(&(link.index, gateway));
            let (node, lacks) = match mac.and_then(|mac| nodes.get(&(link.index, *mac))) {
                _ if link.vxlan.is_none() => (Some(gateway), None),
                Some(node) => (Some(*node), None),
                None if mac.is_some() => (None, Some(MissingEntry::Fdb)),
                None => (None, Some(MissingEntry::Neighbour)),
            };
            let is_by_tunnel = link.vxlan.is_some() || link.kind == "ipip";
            let mut sources = own_addresses.iter().copied();
            let is_of_family = |own: &IpAddr| own.is_ipv4() == range.addr().is_ipv4();
            Peer {
                range,
                node,
                source: sources.find(|own| !is_by_tunnel && is_of_family(own)),
                hop: Hop {
                    link: link.index,
                    gateway: Some(gateway),
                },
                is_by_tunnel,
                is_by_ipip: link.kind == "ipip",
                mtu: probe_size(file, link),
                missing_entry: lacks,
            }
        };

        // Of two routes to one range, the kernel lists the one that it prefers first.
        let mut peers = BTreeMap::new();
        for route in tables
            .routes
            .iter()
            .filter(|route| is_peer_range(route.destination, file))
        {
            if let Some(link) = network.link_at(Some(route.link)) {
                peers
                    .entry(route.destination)
                    .or_insert_with(|| make_peer(route.destination, link, route.gateway));
            }
        }

        let carrying = carrying_tunnels(&peers, tunnels);
        for entry in &tables.neighbours {
            if let Some(link) = carrying.iter().find(|tunnel| tunnel.index == entry.link)
                && let Some(range) = range_starting_at(entry.address, file)
            {
                peers.entry(range).or_insert_with(|| Peer {
                    missing_entry: Some(MissingEntry::Route),
                    ..make_peer(range, link, entry.address)
                });
            }
        }

        let known: BTreeSet<IpAddr> = peers.values().filter_map(|peer| peer.node).collect();
        let in_use = tables
            .fdb
            .iter()
            .filter(|entry| carrying.iter().any(|link| link.index == entry.link));
        let in_fdb: BTreeSet<IpAddr> = in_use.map(|entry| entry.address).collect();
        // A route that drops the packets for a single host is a deliberate ban, and does not count.
        let blocks_part_of_peer = |part: &IpNet| {
            let is_part = |range: &IpNet| range != part && range.contains(part);
            part.prefix_len() < part.max_prefix_len() && peers.keys().any(is_part)
        };
        Self {
            dead_ends: tables
                .blackholes
                .iter()
                .copied()
                .filter(blocks_part_of_peer)
                .collect(),
            peers: peers.into_values().collect(),
            only_in_fdb: in_fdb.difference(&known).copied().collect(),
            emptied_tunnels: Vec::new(),
            mtu: file.mtu,
            own_ranges: file.subnets.clone(),
            network: network.clone(),
        }
    }

    /// Returns true if flanneld has made `tunnel` anew after it was deleted. It then adds no peers,
    /// so the node looks like the only one in its cluster.
    ///
    /// At its start, flanneld sets up the tunnel before it writes the subnet file, and before any
    /// pod. So we look for a tunnel without peers that is younger than the file, which was written
    /// at `file_written`. The clock may have been set since, so the tunnel must also be younger
    /// than the pods' bridge.
    fn is_emptied(
        &self,
        tunnel: &Link,
        tables: &RouteTables,
        file: &SubnetFile,
        file_written: Duration,
    ) -> bool {
        let is_own = |address: &IpNet| {
            let mut own = self.own_ranges.iter();
            own.any(|range| range.contains(&address.addr()))
        };
        let Some(address) = tunnel.addresses.iter().find(|address| is_own(address)) else {
            return false;
        };
        let leads_to_pods = |route: &IpNet| {
            !is_own(route) && file.networks.iter().any(|network| network.contains(route))
        };
        let has_peers = self.count_of(Family::of(address.addr())) > 0
            || tunnel.routes.iter().any(leads_to_pods)
            || tables.fdb.iter().any(|entry| entry.link == tunnel.index);

        let births = tables.address_births.iter();
        let of_tunnel = births.filter(|(link, _)| *link == tunnel.index);
        let made = of_tunnel.map(|(_, birth)| *birth).min();
        let written = tables
            .booted
            .and_then(|booted| file_written.checked_sub(booted));
        let is_younger_than_file = made
            .zip(written)
            .is_some_and(|(made, written)| made > written);

        // The kernel numbers the links in the order in which they are made.
        let is_later_bridge = |link: &Link| {
            link.is_bridge() && link.index > tunnel.index && link.addresses.iter().any(is_own)
        };
        let is_remade = is_younger_than_file && !self.network.links.iter().any(is_later_bridge);
        is_remade && tunnel.is_up && !has_peers
    }

    /// Returns the peer that has this pod range, if it is listed.
    pub fn find(&self, range: IpNet) -> Option<&Peer> {
        let index = self.peers.binary_search_by_key(&range, |peer| peer.range);
        Some(&self.peers[index.ok()?])
    }

    /// Returns how packets to `peer` leave this node.
    pub fn path_to(&self, peer: &Peer) -> PeerPath {
        let link = self.network.link_at(Some(peer.hop.link));
        PeerPath {
            link: peer.hop.link,
            port: link.and_then(|link| Some(link.vxlan?.port)),
            is_complete: peer.missing_entry.is_none(),
        }
    }

    /// Returns the number of peers in this address family.
    pub fn count_of(&self, family: Family) -> usize {
        self.peers
            .iter()
            .filter(|peer| peer.family() == family)
            .count()
    }

    /// Returns the address families in which this node has a pod range but no peer.
    pub fn families_without_peers(&self) -> Vec<Family> {
        let own = self.own_ranges.iter().map(|own| Family::of(own.addr()));
        own.filter(|family| self.count_of(*family) == 0).collect()
    }

    /// Chooses up to `MAX_PROBED` peers of each family: those that follow this node in address
    /// order, wrapping around at the end. That way every node is probed by some others.
    pub fn to_probe(&self) -> Vec<Peer> {
        let next_ones = |own: &IpNet| self.in_ring_after(*own).take(MAX_PROBED);
        self.own_ranges
            .iter()
            .flat_map(next_ones)
            .cloned()
            .collect()
    }

    /// Chooses up to `MAX_PROBED` peers for each family and path on which none of the peers `known`
    /// is, for the gate. They are spread evenly over the cluster, since nodes that have joined
    /// together are neighbours in address order, and often share a config.
    pub fn sample_of_other_paths(&self, known: &[IpNet]) -> Vec<Peer> {
        let mut chosen = Vec::new();
        for own in &self.own_ranges {
            let mut by_path = BTreeMap::<PeerPath, Vec<&Peer>>::new();
            for peer in self.in_ring_after(*own) {
                by_path.entry(self.path_to(peer)).or_default().push(peer);
            }
            by_path.retain(|_, peers| !peers.iter().any(|peer| known.contains(&peer.range)));
            for peers in by_path.values().take(MAX_PATHS) {
                let count = peers.len().min(MAX_PROBED);
                chosen.extend((0..count).map(|nth| peers[nth * peers.len() / count].clone()));
            }
        }
        chosen
    }

    /// Returns the peers of the family of `own` in address order, starting after `own` and wrapping
    /// around at the end.
    fn in_ring_after(&self, own: IpNet) -> impl Iterator<Item = &Peer> {
        let start = self.peers.partition_point(|peer| peer.range < own);
        let (before, after) = self.peers.split_at(start);
        let ring = after.iter().chain(before);
        ring.filter(move |peer| peer.family() == Family::of(own.addr()))
    }
}

/// Returns the size of a full packet to a peer behind `link`, which is usually the pods' MTU.
///
/// flanneld never changes the MTU of a link that it keeps, so a raised one may not fit. An IPv6
/// tunnel is always 20 bytes narrower than the pods, and there the probe must test that the kernel
/// tells the sender.
fn probe_size(file: &SubnetFile, link: &Link) -> u32 {
    if (1..=link.mtu + 20).contains(&file.mtu) {
        file.mtu
    } else {
        link.mtu
    }
}

/// Returns the addresses that this node has in its own pod ranges, on links that are up.
fn addresses_in_own_ranges(network: &NetworkState, file: &SubnetFile) -> Vec<IpAddr> {
    let links = network.links.iter().filter(|link| link.is_up);
    let addresses = links.flat_map(|link| &link.addresses).map(IpNet::addr);
    let is_own = |address: &IpAddr| file.subnets.iter().any(|own| own.contains(address));
    Vec::from_iter(BTreeSet::from_iter(addresses.filter(is_own)))
}

/// Returns true if a route to `range` can be a route to another node's pods. That rules out a route
/// to one or two hosts, to this node's own pods, and to the whole cluster.
fn is_peer_range(range: IpNet, file: &SubnetFile) -> bool {
    range.prefix_len() + 2 <= range.max_prefix_len()
        && !file.subnets.iter().any(|own| range.contains(&own.addr()))
}

/// Returns the pod range of the peer whose tunnel has `address`, if there can be such a peer. A
/// tunnel has the first address of its node's range, and we assume that range to be as large as
/// ours.
fn range_starting_at(address: IpAddr, file: &SubnetFile) -> Option<IpNet> {
    let own = file
        .subnets
        .iter()
        .find(|subnet| subnet.addr().is_ipv4() == address.is_ipv4())?;
    let range = IpNet::new(address, own.prefix_len()).ok()?;
    let is_in_cluster = file.networks.iter().any(|network| network.contains(&range));
    let starts_peer_range =
        range.network() == address && is_in_cluster && is_peer_range(range, file);
    starts_peer_range.then_some(range)
}

/// Returns the `tunnels` that carry pods' traffic.
///
/// A tunnel that is left over from a former back end or VNI keeps its entries, which mean nothing.
/// It is recognised by having no route to a peer, although other links have such routes in its
/// address family.
fn carrying_tunnels<'a>(peers: &BTreeMap<IpNet, Peer>, tunnels: &[&'a Link]) -> Vec<&'a Link> {
    let carries = |tunnel: &&Link| {
        let is_ipv6 = tunnel.name.contains("v6");
        let mut of_family = peers
            .values()
            .filter(|peer| peer.range.addr().is_ipv6() == is_ipv6)
            .peekable();
        of_family.peek().is_none() || of_family.any(|peer| peer.hop.link == tunnel.index)
    };
    tunnels.iter().copied().filter(carries).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sys::GatewayRoute;

    /// Returns the list of node `own` in an IPIP cluster in which node N has 10.244.N.0/24.
    fn peer_list(own: u8, size: u8, further_routes: &[&str]) -> PeerList {
        let file = SubnetFile::parse(&format!(
            "FLANNEL_NETWORK=10.244.0.0/16\nFLANNEL_SUBNET=10.244.{own}.1/24\n\
             FLANNEL_MTU=1480\nFLANNEL_IPMASQ=true"
        ));
        let tunnel = Link {
            index: 5,
            name: "flannel.ipip".into(),
            kind: "ipip".into(),
            mtu: 1480,
            ..Link::default()
        };
        let route = |destination: &str, node: u8| GatewayRoute {
            destination: destination.parse().unwrap(),
            gateway: [192, 0, 2, node].into(),
            link: tunnel.index,
        };

        let mut tables = RouteTables::default();
        let of_nodes = (0..size).map(|node| route(&format!("10.244.{node}.0/24"), node));
        tables.routes.extend(of_nodes);
        tables.routes.extend(
            further_routes
                .iter()
                .map(|destination| route(destination, 254)),
        );
        let network = NetworkState {
            links: vec![tunnel.clone()],
            ..NetworkState::default()
        };
        PeerList::from_tables(&tables, &network, &file.unwrap(), &[&tunnel])
    }

    #[test]
    fn an_ipip_peer_is_its_route_and_other_routes_are_no_peers() {
        let peers = peer_list(0, 2, &["10.244.0.0/16", "10.244.7.7/32"]).peers;
        let [peer] = &peers[..] else {
            panic!("{peers:?}");
        };
        assert_eq!(peer.to_string(), "10.244.1.0/24 on 192.0.2.1");
        assert_eq!(
            (peer.is_by_ipip, peer.mtu, peer.missing_entry),
            (true, 1480, None)
        );
    }

    #[test]
    fn each_node_is_probed_by_ten_others() {
        let mut times_probed = BTreeMap::new();
        for peer in (0..30).flat_map(|own| peer_list(own, 30, &[]).to_probe()) {
            *times_probed.entry(peer.range).or_insert(0) += 1;
        }
        assert_eq!(Vec::from_iter(times_probed.into_values()), [10; 30]);
    }
}
