//! A stand-in for a cluster, its network and the DaemonSet controller, around the real gate.
//!
//! A tick is a second. An unready pod of another revision is replaced at once, and a ready one
//! while fewer than `max_unavailable` are unavailable. A node that is off counts as unavailable.

use std::net::{IpAddr, Ipv4Addr};
use std::time::Duration;

use fastrand::Rng;
use ipnet::IpNet;

use crate::peers::peer::{Peer, PeerResult, Reachability};
use crate::peers::probation::{GateRound, Probation, ProbationStage};
use crate::sys::{Digest, Family, Hop};

/// How often a baseline and a round send each packet.
const BASELINE_ATTEMPTS: u32 = 3;
const ROUND_ATTEMPTS: u32 = 4;
/// A rollout in which no pod is replaced or passes for this many ticks has ended.
const QUIET: u64 = 60;

/// What a revision makes of a node's tunnel.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Tunnel {
    Good,
    /// Carries nothing, as with a wrong `--iface`.
    Dead,
    /// Loses large packets.
    Narrow,
    /// Works only with its like, as with another port or VNI.
    OtherPort,
}

/// One simulated node, with its pod.
#[derive(Clone)]
pub struct Node {
    pub is_on: bool,
    pub is_removed: bool,
    /// A firewall silences its node address.
    pub is_shy: bool,
    /// A fault that no revision cures.
    pub is_blocked: bool,
    pub revision: u32,
    pub tunnel: Option<Tunnel>,
    /// What its pod's flanneld will set up.
    wanted: Tunnel,
    /// When flanneld writes its subnet file, and when it has added the peers.
    starts: Option<(u64, u64)>,
    /// The tick at which the node comes back from a reboot.
    boots: Option<u64>,
    subnet_stamp: Option<Digest>,
    /// The pod's probation. It is still fed rounds after it has passed, to show that no round takes
    /// that back.
    gate: Option<(Probation, ProbationStage)>,
    passed_at: u64,
}

pub struct Cluster {
    pub nodes: Vec<Node>,
    pub rng: Rng,
    pub max_unavailable: usize,
    /// Of each packet with its answer.
    pub loss: f64,
    /// The DaemonSet's current revision, and the tunnel that it sets up.
    revision: (u32, Tunnel),
    now: u64,
    last_progress: u64,
}

impl Node {
    pub fn stage(&self) -> ProbationStage {
        self.gate
            .as_ref()
            .map_or(ProbationStage::Passed, |(_, stage)| *stage)
    }

    pub fn is_running(&self) -> bool {
        self.is_on && !self.is_removed
    }

    pub fn is_ready(&self) -> bool {
        self.is_on && self.starts.is_none() && self.stage() == ProbationStage::Passed
    }
}

impl Cluster {
    pub fn new(seed: u64, size: usize, max_unavailable: usize, tunnel: Tunnel) -> Self {
        let node = Node {
            is_on: true,
            is_removed: false,
            is_shy: false,
            is_blocked: false,
            revision: 0,
            tunnel: Some(tunnel),
            wanted: tunnel,
            starts: None,
            boots: None,
            subnet_stamp: Some(Digest::of(b"")),
            gate: None,
            passed_at: 0,
        };
        Self {
            nodes: vec![node; size],
            rng: Rng::with_seed(seed),
            max_unavailable,
            loss: 0.0,
            revision: (0, tunnel),
            now: 0,
            last_progress: 0,
        }
    }

    /// Starts the rollout of a revision that sets up `tunnel`.
    pub fn apply(&mut self, revision: u32, tunnel: Tunnel) {
        self.revision = (revision, tunnel);
    }

    /// Returns how many nodes have a pod of the current revision.
    pub fn updated(&self) -> usize {
        let is_updated = |node: &&Node| node.revision == self.revision.0;
        self.nodes.iter().filter(is_updated).count()
    }

    pub fn any_node(&mut self) -> &mut Node {
        let index = self.rng.usize(..self.nodes.len());
        &mut self.nodes[index]
    }

    /// Each running node loses its tunnel and subnet file, and comes back at a time of its own.
    pub fn reboot(&mut self) {
        for node in self.nodes.iter_mut().filter(|node| node.is_running()) {
            (node.is_on, node.tunnel, node.subnet_stamp) = (false, None, None);
            node.boots = Some(self.now + self.rng.u64(1..30));
        }
    }

    /// Runs until the rollout has made no progress for `QUIET` ticks.
    pub fn run_to_the_end(&mut self) {
        self.last_progress = self.now;
        while self.now < self.last_progress + QUIET {
            self.tick();
        }
    }

    pub fn run_for(&mut self, ticks: u64) {
        for _ in 0..ticks {
            self.tick();
        }
    }

    fn tick(&mut self) {
        self.now += 1;
        self.replace_pods();
        for index in 0..self.nodes.len() {
            let node = &mut self.nodes[index];
            if node.boots == Some(self.now) {
                (node.is_on, node.boots) = (true, None);
                self.start_pod(index);
            } else if node.is_running() && node.gate.is_some() {
                self.run_flanneld(index);
                self.run_watcher(index);
            }
        }
    }

    /// Plays the DaemonSet controller for one tick.
    fn replace_pods(&mut self) {
        let (mut unavailable, mut due, mut ready) = (0, Vec::new(), Vec::new());
        for (index, node) in self.nodes.iter().enumerate() {
            if node.is_removed {
                continue;
            }
            unavailable += usize::from(!node.is_ready());
            if node.is_on && node.revision != self.revision.0 {
                if node.is_ready() {
                    &mut ready
                } else {
                    &mut due
                }
                .push(index);
            }
        }
        while unavailable < self.max_unavailable && !ready.is_empty() {
            due.push(ready.swap_remove(self.rng.usize(..ready.len())));
            unavailable += 1;
        }
        for index in due {
            (self.nodes[index].revision, self.nodes[index].wanted) = self.revision;
            self.start_pod(index);
        }
    }

    /// Plays the init container of a new pod, which opens a probation.
    fn start_pod(&mut self, index: usize) {
        let size = self.nodes.len();
        let next = (1..size).map(|step| (index + step) % size);
        let listed = next.filter(|peer| self.is_listed(index, *peer));
        let seen = self.probe(index, listed.take(10).collect(), BASELINE_ATTEMPTS);

        let writes = self.now + self.rng.u64(1..5);
        let node = &mut self.nodes[index];
        let open = node
            .gate
            .take()
            .filter(|(_, stage)| *stage != ProbationStage::Passed);
        let probation = Probation::open(
            open.map(|(probation, _)| probation),
            &seen,
            node.subnet_stamp,
        );
        let stage = probation.first_stage();
        node.gate = Some((probation, stage));
        node.starts = Some((writes, writes + self.rng.u64(0..3)));
        (node.passed_at, self.last_progress) = (self.now, self.now);
    }

    /// Plays a node's starting flanneld for one tick.
    fn run_flanneld(&mut self, index: usize) {
        let node = &mut self.nodes[index];
        let Some((writes, has_peers)) = node.starts else {
            return;
        };
        if self.now == writes {
            node.subnet_stamp = Some(Digest::of(&self.now.to_le_bytes()));
            // It either makes the link anew, or the old one answers for a little longer.
            if self.rng.bool() {
                node.tunnel = None;
            }
        }
        if self.now >= has_peers {
            (node.tunnel, node.starts) = (Some(node.wanted), None);
        }
    }

    /// Plays a node's watcher for one tick, which feeds the probation one round.
    fn run_watcher(&mut self, index: usize) {
        let (mut probation, before) = self.nodes[index].gate.take().unwrap();
        let baseline = probation.baseline.iter().map(|known| index_of(known.range));
        let listed = baseline
            .filter(|peer| self.is_listed(index, *peer))
            .collect();
        let results = self.probe(index, listed, ROUND_ATTEMPTS);
        let lists_any = (0..self.nodes.len()).any(|peer| self.is_listed(index, peer));

        let node = &mut self.nodes[index];
        let round = GateRound {
            began: Duration::from_secs(self.now),
            subnet_stamp: node.subnet_stamp,
            results: &results,
            families_without_peers: if lists_any { &[] } else { &[Family::Ipv4] },
        };
        let stage = probation.advance(before, &round);
        if before == ProbationStage::Passed {
            assert_eq!(stage, before, "node {index} turned unready");
        } else if stage == ProbationStage::Passed {
            (node.passed_at, self.last_progress) = (self.now, self.now);
        }
        if stage != ProbationStage::Passed || self.now < node.passed_at + 8 {
            node.gate = Some((probation, stage));
        }
    }

    /// Returns true if node `by` has node `peer` in its kernel's tables.
    fn is_listed(&self, by: usize, peer: usize) -> bool {
        by != peer && self.nodes[by].tunnel.is_some() && !self.nodes[peer].is_removed
    }

    /// Simulates a round from node `from` to `peers`, which sends each packet up to `attempts`
    /// times.
    fn probe(&mut self, from: usize, peers: Vec<usize>, attempts: u32) -> Vec<PeerResult> {
        let mut results = Vec::new();
        for to in peers {
            let (ours, theirs) = (&self.nodes[from], &self.nodes[to]);
            let is_open = theirs.is_on && !ours.is_blocked && !theirs.is_blocked;
            let (small, full) = match (ours.tunnel, theirs.tunnel) {
                (Some(Tunnel::Good), Some(Tunnel::Good | Tunnel::Narrow))
                | (Some(Tunnel::OtherPort), Some(Tunnel::OtherPort)) => (is_open, is_open),
                (Some(Tunnel::Narrow), Some(Tunnel::Good | Tunnel::Narrow)) => (is_open, false),
                _ => (false, false),
            };

            // TCP sends again only after a second, so the node's address gets fewer attempts.
            let mut arrives = |attempts| (0..attempts).any(|_| self.rng.f64() >= self.loss);
            let full = full && arrives(attempts);
            let reach = Reachability {
                full,
                small: full || (small && arrives(attempts - 1)),
                node: theirs.is_on && !theirs.is_shy && arrives(attempts - 2),
            };
            results.push(peer_result(to, reach));
        }
        results
    }
}

/// Returns the result for the node with this index, whose routes are in order.
pub fn peer_result(index: usize, reach: Reachability) -> PeerResult {
    let start = IpAddr::from(Ipv4Addr::from_bits(0x0a00_0000 | ((index as u32) << 8)));
    let hop = Hop {
        link: 1,
        gateway: Some(start),
    };
    PeerResult {
        peer: Peer {
            range: IpNet::new(start, 24).unwrap(),
            node: Some(Ipv4Addr::from_bits(0xc612_0000 | index as u32).into()),
            hop,
            is_by_ipip: false,
            mtu: 1450,
            missing_entry: None,
        },
        reach,
        route: Some(hop),
        route_to_node: None,
    }
}

/// Returns the index of the node that has this pod range.
fn index_of(range: IpNet) -> usize {
    let IpAddr::V4(start) = range.addr() else {
        unreachable!("the simulation has only IPv4");
    };
    (start.to_bits() as usize >> 8) & 0xffff
}
