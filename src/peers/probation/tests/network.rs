//! A stand-in for the nodes' kernels, their firewalls and flanneld v0.28.9.
//!
//! flanneld keeps a link that fits, and leaves that of an earlier VNI or back end behind. It
//! ignores the lease of a peer with another back end, and so keeps its old route to that peer.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr};

use fastrand::Rng;
use ipnet::IpNet;

use crate::peers::list::PeerList;
use crate::peers::peer::{Peer, PeerResult, Reachability};
use crate::sys::{Hop, Link, NetworkState, Pace, Vxlan};

/// The index of the link by which host-gw sends.
const UPLINK: u32 = 1;
/// How many ICMP packets a rationing firewall lets in at once. It then allows one a second.
const ICMP_BURST: u64 = 5;

/// What a revision gives flanneld.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Config {
    Vxlan(Tunnel),
    HostGw,
    /// The default tunnel, with an MTU for pods that it cannot carry.
    HugeMtu,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Tunnel {
    pub vni: u32,
    pub port: u16,
    pub iface: Iface,
}

/// The link that a tunnel sends through.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Iface {
    Good,
    AlsoGood,
    /// It leads nowhere.
    Dead,
    /// It loses large packets.
    Narrow,
}

pub const DEFAULT_TUNNEL: Tunnel = Tunnel {
    vni: 1,
    port: 8472,
    iface: Iface::Good,
};

/// What a node's firewall does to packets for the node itself.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Firewall {
    pub icmp: Icmp,
    pub drops_tcp: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Icmp {
    #[default]
    Passed,
    Rationed,
    Dropped,
}

#[derive(Clone, Default)]
pub struct Machine {
    pub is_on: bool,
    pub has_left: bool,
    pub firewall: Firewall,
    /// A fault that no revision cures.
    pub is_blocked: bool,
    /// True while a flanneld follows the leases.
    pub runs_flanneld: bool,
    /// The config of its latest lease.
    lease: Option<Config>,
    /// Its VXLAN links, by index.
    tunnels: BTreeMap<u32, Tunnel>,
    /// The link to each peer.
    routes: BTreeMap<usize, u32>,
    /// The tick up to which its ration of ICMP is used up, counted from `ICMP_BURST` ticks earlier.
    icmp_spent: u64,
}

pub struct Network {
    pub machines: Vec<Machine>,
    pub rng: Rng,
    pub now: u64,
    /// The share of packets that are lost, each counted with its answer.
    pub loss: f64,
    /// True if the network drops packets with pods' addresses, and so breaks host-gw.
    pub checks_addresses: bool,
    last_link: u32,
}

impl Machine {
    pub fn new(firewall: Firewall) -> Self {
        Self {
            is_on: true,
            firewall,
            ..Self::default()
        }
    }
}

impl Config {
    fn tunnel(self) -> Option<Tunnel> {
        match self {
            Self::Vxlan(tunnel) => Some(tunnel),
            Self::HugeMtu => Some(DEFAULT_TUNNEL),
            Self::HostGw => None,
        }
    }
}

impl Network {
    pub fn new(rng: Rng, size: usize, config: Config) -> Self {
        let mut network = Self {
            machines: vec![Machine::new(Firewall::default()); size],
            rng,
            now: 100,
            loss: 0.0,
            checks_addresses: false,
            last_link: UPLINK,
        };
        for index in 0..size {
            network.set_up(index, config);
        }
        for index in 0..size {
            network.add_peers(index);
        }
        network
    }

    pub fn members(&self) -> impl Iterator<Item = usize> {
        (0..self.machines.len()).filter(|index| !self.machines[*index].has_left)
    }

    pub fn running(&self) -> impl Iterator<Item = usize> {
        self.members().filter(|index| self.machines[*index].is_on)
    }

    /// A starting flanneld makes its tunnel unless that fits, and publishes its lease.
    pub fn set_up(&mut self, index: usize, config: Config) {
        let machine = &mut self.machines[index];
        if let Some(wanted) = config.tunnel()
            && !machine.tunnels.values().any(|tunnel| *tunnel == wanted)
        {
            machine.tunnels.retain(|_, tunnel| tunnel.vni != wanted.vni);
            let tunnels = &machine.tunnels;
            let is_there = |link: &u32| *link == UPLINK || tunnels.contains_key(link);
            machine.routes.retain(|_, link| is_there(link));
            self.last_link += 1;
            machine.tunnels.insert(self.last_link, wanted);
        }
        machine.lease = Some(config);
        for other in 0..self.machines.len() {
            self.follow_lease(other, index);
        }
    }

    /// flanneld goes through all leases, and follows them from then on.
    pub fn add_peers(&mut self, index: usize) {
        self.machines[index].runs_flanneld = true;
        for peer in Vec::from_iter(self.members()) {
            self.follow_lease(index, peer);
        }
    }

    pub fn power_off(&mut self, index: usize) {
        let machine = &mut self.machines[index];
        (machine.is_on, machine.runs_flanneld) = (false, false);
        machine.tunnels.clear();
        machine.routes.clear();
    }

    /// Switches a node off and deletes it. A flanneld that is not running never hears of that.
    pub fn leave(&mut self, index: usize) {
        self.power_off(index);
        self.machines[index].has_left = true;
        for other in 0..self.machines.len() {
            self.follow_lease(other, index);
        }
    }

    /// Has the flanneld of node `by` add or remove its route to `peer`.
    fn follow_lease(&mut self, by: usize, peer: usize) {
        let (theirs, has_left) = (self.machines[peer].lease, self.machines[peer].has_left);
        let machine = &mut self.machines[by];
        let Some((ours, theirs)) = machine.lease.zip(theirs) else {
            return;
        };
        let is_same_back_end = ours.tunnel().is_some() == theirs.tunnel().is_some();
        if by == peer || !machine.runs_flanneld || !is_same_back_end {
            return;
        }
        let mut tunnels = machine.tunnels.iter();
        let in_use = tunnels.find(|(_, tunnel)| Some(**tunnel) == ours.tunnel());
        let link = in_use.map_or(UPLINK, |(link, _)| *link);
        if has_left {
            machine.routes.remove(&peer);
        } else {
            machine.routes.insert(peer, link);
        }
    }

    /// Returns whether a small and a large packet from `from` arrive at `to`.
    fn delivers(&self, from: usize, to: usize) -> (bool, bool) {
        let (ours, theirs) = (&self.machines[from], &self.machines[to]);
        let link = ours.routes.get(&to);
        if link.is_none() || !theirs.is_on || ours.is_blocked || theirs.is_blocked {
            return (false, false);
        }
        let Some(tunnel) = link.and_then(|link| ours.tunnels.get(link)) else {
            return (!self.checks_addresses, !self.checks_addresses);
        };
        let listens = |other: &Tunnel| {
            (other.vni, other.port) == (tunnel.vni, tunnel.port) && other.iface != Iface::Dead
        };
        let arrives = tunnel.iface != Iface::Dead && theirs.tunnels.values().any(listens);
        (arrives, arrives && tunnel.iface != Iface::Narrow)
    }

    /// Returns the pairs of running nodes whose pods cannot send each other large packets.
    pub fn broken_pairs(&self) -> Vec<(usize, usize)> {
        let working = || {
            self.running()
                .filter(|index| !self.machines[*index].is_blocked)
        };
        let pairs = working().flat_map(|from| working().map(move |to| (from, to)));
        let is_broken = |(from, to): &(usize, usize)| from != to && !self.delivers(*from, *to).1;
        pairs.filter(is_broken).collect()
    }

    pub fn errors(&self, index: usize) -> Vec<String> {
        let is_too_large = self.machines[index].lease == Some(Config::HugeMtu);
        Vec::from_iter(is_too_large.then(|| "mtu-too-large".into()))
    }

    /// Returns what the kernel's tables of a node show.
    pub fn peer_list(&self, index: usize) -> PeerList {
        let machine = &self.machines[index];
        let link = |(index, tunnel): (&u32, &Tunnel)| Link {
            index: *index,
            vxlan: Some(Vxlan {
                vni: tunnel.vni,
                port: tunnel.port,
            }),
            ..Link::default()
        };
        let routes = machine.routes.iter();
        PeerList {
            peers: routes.map(|(to, link)| peer(*to, *link)).collect(),
            mtu: match machine.lease {
                Some(Config::HostGw) => 1500,
                Some(Config::HugeMtu) => 8950,
                _ => 1450,
            },
            own_ranges: vec![peer(index, UPLINK).range],
            network: NetworkState {
                links: machine.tunnels.iter().map(link).collect(),
                ..NetworkState::default()
            },
            ..PeerList::default()
        }
    }

    /// Simulates a round from node `from` to `peers`, attempt by attempt.
    pub fn probe(&mut self, from: usize, peers: &[Peer], pace: Pace) -> Vec<PeerResult> {
        let attempts = if pace == Pace::Quick { 3 } else { 4 };
        let mut tallies = vec![(Reachability::default(), 0); peers.len()];
        for attempt in 0..attempts {
            for (peer, (reach, small_replies)) in peers.iter().zip(&mut tallies) {
                let to = index_of(peer.range);
                let (there, back) = (self.delivers(from, to), self.delivers(to, from).0);
                reach.full = reach.full || (there.1 && back && self.icmp_arrives(from));
                if attempt > 0 && !reach.full && there.0 && back && self.icmp_arrives(from) {
                    *small_replies += 1;
                }
                // TCP sends again only after a second, so it gets fewer attempts.
                let theirs = &self.machines[to];
                if attempt < attempts - 2 && theirs.is_on && !theirs.firewall.drops_tcp {
                    reach.node |= self.rng.f64() >= self.loss;
                    reach.tcp |= there.0 && back && self.rng.f64() >= self.loss;
                }
                reach.small = reach.full || *small_replies > 0;
                reach.is_narrow = !reach.full && *small_replies > 1;
            }
        }
        let result = |(peer, (reach, _)): (&Peer, (Reachability, u8))| PeerResult {
            peer: peer.clone(),
            reach,
            route: Some(peer.hop),
            route_to_node: None,
            silence_counts: true,
        };
        peers.iter().zip(tallies).map(result).collect()
    }

    /// Returns true if one ICMP answer gets through the network and the firewall of a node.
    fn icmp_arrives(&mut self, at: usize) -> bool {
        if self.rng.f64() < self.loss {
            return false;
        }
        let machine = &mut self.machines[at];
        match machine.firewall.icmp {
            Icmp::Passed => true,
            Icmp::Dropped => false,
            Icmp::Rationed => {
                machine.icmp_spent = machine.icmp_spent.max(self.now - ICMP_BURST);
                let has_ration = machine.icmp_spent < self.now;
                machine.icmp_spent += u64::from(has_ration);
                has_ration
            }
        }
    }
}

/// Returns the node with this index as a peer behind `link`.
fn peer(index: usize, link: u32) -> Peer {
    let start = IpAddr::from(Ipv4Addr::from_bits(0x0a00_0000 | ((index as u32) << 8)));
    Peer {
        range: IpNet::new(start, 24).unwrap(),
        node: Some(Ipv4Addr::from_bits(0xc612_0000 | index as u32).into()),
        hop: Hop {
            link,
            gateway: Some(start),
        },
        source: None,
        is_by_tunnel: link != UPLINK,
        is_by_ipip: false,
        mtu: 1450,
        missing_entry: None,
    }
}

/// Returns the index of the node that has this pod range.
fn index_of(range: IpNet) -> usize {
    let IpAddr::V4(start) = range.addr() else {
        unreachable!("the simulation has only IPv4");
    };
    (start.to_bits() as usize >> 8) & 0xffff
}
