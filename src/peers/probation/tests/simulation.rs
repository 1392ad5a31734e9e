//! A stand-in for the DaemonSet controller and the pods' two containers, around the real gate.
//!
//! A tick is a second. An unready pod of another revision is replaced at once, and a ready one
//! while fewer than `max_unavailable` are unavailable. A node that is off counts as unavailable.

use std::time::Duration;

use fastrand::Rng;

use super::network::{Config, Machine, Network};
use crate::peers::probation::{GateRound, NodeBefore, Probation, ProbationStage, Progress};
use crate::peers::revisions::PassedRevisions;
use crate::sys::{Digest, Pace};

/// A rollout in which no pod is replaced or passes for this many ticks has ended.
const QUIET: u64 = 45;

/// A node's pod, and what the gate keeps in its state dir.
#[derive(Clone, Default)]
pub struct Pod {
    pub revision: u32,
    /// False if the node got this revision because it joined or rebooted.
    pub was_rolled_out: bool,
    /// When flanneld writes its subnet file, and when it has added the peers.
    starts: Option<(u64, u64)>,
    /// The tick at which the node comes back from a reboot.
    boots: Option<u64>,
    subnet_stamp: Option<Digest>,
    pub probation: Option<(Probation, Progress)>,
    passed: PassedRevisions,
}

pub struct Cluster {
    pub network: Network,
    pub pods: Vec<Pod>,
    pub max_unavailable: usize,
    /// False for manifests that do not tell the pods their revision.
    pub knows_revisions: bool,
    /// The config of each revision.
    configs: Vec<Config>,
    revision: u32,
    last_progress: u64,
}

impl Cluster {
    /// Returns a cluster in which every node has passed revision 0, with this config.
    pub fn new(seed: u64, size: usize, max_unavailable: usize, config: Config) -> Self {
        let mut pod = Pod {
            subnet_stamp: Some(Digest::of(b"")),
            ..Pod::default()
        };
        pod.passed.note_pass(Some(&"0".into()), false);
        Self {
            network: Network::new(Rng::with_seed(seed), size, config),
            pods: vec![pod; size],
            max_unavailable,
            knows_revisions: true,
            configs: vec![config],
            revision: 0,
            last_progress: 0,
        }
    }

    /// Starts the rollout of a new revision.
    pub fn apply(&mut self, config: Config) {
        self.revision = self.configs.len() as u32;
        self.configs.push(config);
    }

    /// Starts the rollout of an earlier revision again, as `kubectl rollout undo` does.
    pub fn go_to_revision(&mut self, revision: u32) {
        self.revision = revision;
    }

    /// Returns how many nodes of the cluster the rollout has given the current revision.
    pub fn reached(&self) -> usize {
        let has_it = |index: &usize| {
            let pod = &self.pods[*index];
            pod.revision == self.revision && pod.was_rolled_out
        };
        self.network.members().filter(has_it).count()
    }

    /// Returns the running nodes that are not yet updated and ready.
    pub fn stragglers(&self) -> Vec<usize> {
        let is_done =
            |index: usize| self.is_ready(index) && self.pods[index].revision == self.revision;
        let running = self.network.running();
        running.filter(|index| !is_done(*index)).collect()
    }

    fn is_ready(&self, index: usize) -> bool {
        let pod = &self.pods[index];
        self.network.machines[index].is_on && pod.starts.is_none() && pod.probation.is_none()
    }

    /// Adds a node with the firewall of the first. It gets the current revision.
    pub fn join(&mut self) {
        let firewall = self.network.machines[0].firewall;
        self.network.machines.push(Machine::new(firewall));
        self.pods.push(Pod::default());
        self.boot(self.pods.len() - 1);
    }

    /// The node loses its links and its subnet file, and comes back after a while.
    pub fn reboot(&mut self, index: usize) {
        self.network.power_off(index);
        let pod = &mut self.pods[index];
        (pod.subnet_stamp, pod.starts) = (None, None);
        pod.boots = Some(self.network.now + self.network.rng.u64(1..30));
    }

    /// Runs until the rollout has made no progress for `QUIET` ticks.
    pub fn run_to_the_end(&mut self) {
        self.last_progress = self.network.now;
        while self.network.now < self.last_progress + QUIET {
            self.tick();
        }
    }

    pub fn run_for(&mut self, ticks: u64) {
        for _ in 0..ticks {
            self.tick();
        }
    }

    fn tick(&mut self) {
        self.network.now += 1;
        self.replace_pods();
        for index in Vec::from_iter(self.network.members()) {
            if self.pods[index].boots == Some(self.network.now) {
                self.boot(index);
            } else if self.network.machines[index].is_on {
                self.run_flanneld(index);
                self.run_watcher(index);
            }
        }
    }

    /// The old pod is unready after a boot, so the controller replaces it if it is out of date.
    fn boot(&mut self, index: usize) {
        self.network.machines[index].is_on = true;
        let pod = &mut self.pods[index];
        pod.was_rolled_out &= pod.revision == self.revision;
        pod.boots = None;
        self.start_pod(index);
    }

    /// Plays the DaemonSet controller for one tick.
    fn replace_pods(&mut self) {
        let members = self.network.members();
        let mut unavailable = members.filter(|index| !self.is_ready(*index)).count();
        let running = self.network.running();
        let outdated = running.filter(|index| self.pods[*index].revision != self.revision);
        let (mut ready, mut due): (Vec<_>, Vec<_>) =
            outdated.partition(|index| self.is_ready(*index));
        while unavailable < self.max_unavailable && !ready.is_empty() {
            due.push(ready.swap_remove(self.network.rng.usize(..ready.len())));
            unavailable += 1;
        }
        for index in due {
            self.pods[index].was_rolled_out = true;
            self.start_pod(index);
        }
    }

    /// Plays the init container of a new pod, which opens a probation unless it is an undo.
    pub fn start_pod(&mut self, index: usize) {
        let network = &mut self.network;
        network.machines[index].runs_flanneld = false;
        self.last_progress = network.now;
        let pod = &mut self.pods[index];
        pod.revision = self.revision;
        let writes = network.now + network.rng.u64(1..5);
        pod.starts = Some((writes, writes + network.rng.u64(0..3)));

        let revision = self.knows_revisions.then(|| self.revision.to_string());
        let earlier = pod.probation.take().map(|(probation, _)| probation);
        let on_probation = earlier.as_ref().map(|earlier| &earlier.revision);
        if let Some(revision) = &revision
            && pod.passed.is_undo(revision, on_probation)
        {
            return pod.passed.note_pass(Some(revision), false);
        }

        let list = network.peer_list(index);
        let results = network.probe(index, &list.sample_of_other_paths(&[]), Pace::Quick);
        let before = NodeBefore {
            peers: pod.subnet_stamp.map(|_| (&list, &results[..])),
            subnet_stamp: pod.subnet_stamp,
            errors: pod.subnet_stamp.map(|_| network.errors(index)),
            is_unproven: pod.passed.is_unproven,
        };
        let probation = Probation::open(earlier, before, revision);
        if probation.has_something_to_compare() {
            pod.probation = Some((probation, Progress::default()));
        } else {
            pod.passed.note_pass(probation.revision.as_ref(), true);
        }
    }

    /// Plays a node's starting flanneld for one tick.
    fn run_flanneld(&mut self, index: usize) {
        let (pod, now) = (&mut self.pods[index], self.network.now);
        let Some((writes, has_peers)) = pod.starts else {
            return;
        };
        if now == writes {
            self.network
                .set_up(index, self.configs[pod.revision as usize]);
            pod.subnet_stamp = Some(Digest::of(&now.to_le_bytes()));
        }
        if now >= has_peers {
            self.network.add_peers(index);
            pod.starts = None;
        }
    }

    /// Plays a node's watcher for one tick.
    fn run_watcher(&mut self, index: usize) {
        let (pod, network) = (&mut self.pods[index], &mut self.network);
        let Some((probation, progress)) = &mut pod.probation else {
            if pod.passed.is_unproven && pod.starts.is_none() && network.now % 5 == 0 {
                let peers = network.peer_list(index).to_probe();
                let results = network.probe(index, &peers, Pace::Thorough);
                let all_answer = results.iter().all(|result| result.reach.answers());
                pod.passed.is_unproven = results.is_empty() || !all_answer;
            }
            return;
        };
        let (list, errors) = (network.peer_list(index), network.errors(index));
        let round = GateRound {
            began: Duration::from_secs(network.now),
            subnet_stamp: pod.subnet_stamp,
            list: pod.subnet_stamp.map(|_| &list),
            probe: &mut |peers| Some(network.probe(index, peers, Pace::Thorough)),
            errors: &|| errors.clone(),
        };
        if probation.advance(progress, round) != ProbationStage::Open {
            pod.passed.note_pass(probation.revision.as_ref(), false);
            pod.probation = None;
            self.last_progress = network.now;
        }
    }
}
