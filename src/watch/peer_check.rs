//! Probes the other nodes at each resync, and each second while a probation is open.
//!
//! A round is a `Job`, so it never delays a repair.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ipnet::IpNet;

use super::jobs::Job;
use super::shared::Shared;
use crate::doctor::{Finding, FindingCode, peer_findings};
use crate::node::Node;
use crate::peers::{self, Gate, NoPeerList, PeerList, PeerResult, PeerRound};
use crate::settings::{PeerCheck, WatchSettings};
use crate::state::Record;
use crate::sys::Pace;

/// A peer's kernel answers no more often for long.
const GATE_PERIOD: Duration = Duration::from_secs(1);

pub struct PeerChecker {
    node: Arc<Node>,
    shared: Arc<Shared>,
    pub gate: Gate,
    /// What two rounds in a row have found.
    pub findings: Vec<Finding>,
    suspected: Suspected,
    unlisted: Option<NoPeerList>,
    pub subnet_path: Option<PathBuf>,
    job: Option<Job<PeerRound>>,
    /// When the latest round began, and whether it was the gate's.
    latest: Option<(Instant, bool)>,
    due: Option<Instant>,
}

/// What the latest round found wrong.
#[derive(Default)]
struct Suspected {
    codes: Vec<FindingCode>,
    peers: Vec<IpNet>,
}

impl Suspected {
    fn of(listing: &PeerList, sightings: &[PeerResult]) -> Self {
        let failing = sightings.iter().filter(|it| !it.reach.full);
        Self {
            codes: peer_findings(listing, sightings)
                .iter()
                .map(|it| it.code)
                .collect(),
            peers: failing.map(|it| it.peer.range).collect(),
        }
    }
}

impl PeerChecker {
    pub fn new(node: Arc<Node>, shared: Arc<Shared>) -> Self {
        Self {
            gate: Gate::new(node.clone()),
            node,
            shared,
            findings: Vec::new(),
            suspected: Suspected::default(),
            unlisted: None,
            subnet_path: None,
            job: None,
            latest: None,
            due: None,
        }
    }

    /// A round under way wakes the loop when it ends.
    pub fn next_deadline(&self) -> Option<Instant> {
        self.due
    }

    pub fn run(&mut self, watching: &WatchSettings, record: Option<&Record>) {
        if self.gate.follow(watching.peer_check == PeerCheck::Gate) {
            // What is under way began before this probation.
            self.job = None;
            self.latest = None;
        }
        self.due = None;
        if watching.peer_check == PeerCheck::Off {
            self.job = None;
            self.latest = None;
            return self.forget();
        }

        match Job::finish(&mut self.job) {
            Some(Ok(measured)) => self.take_in(measured),
            Some(Err(error)) => tracing::warn!("other nodes are not checked: {}", error.message),
            None if self.job.is_some() => return,
            None => {}
        }

        let stamp = || peers::subnet_file_stamp(&self.node, self.subnet_path.as_ref());
        // The first round finds the subnet file, and counts if flanneld has written it already.
        let is_first = self.latest.is_none();
        let is_for_gate = (is_first && self.gate.is_open()) || self.gate.wants_round(stamp);
        let period = if is_for_gate {
            GATE_PERIOD
        } else {
            watching.resync
        };
        let due = self.latest.map(|(began, _)| began + period);
        if due.is_some_and(|due| Instant::now() < due) {
            // Without inotify, nothing else says that flanneld has started.
            let poll = self.gate.is_open().then(|| Instant::now() + GATE_PERIOD);
            self.due = due.into_iter().chain(poll).min();
            return;
        }

        let (node, record) = (self.node.clone(), record.cloned());
        let ranges = is_for_gate.then(|| self.gate.ranges());
        self.latest = Some((Instant::now(), is_for_gate));
        self.job = Some(Job::start(&self.shared, move |_| {
            Ok(peers::run_round(
                &node,
                record,
                ranges.as_deref(),
                Pace::Thorough,
            ))
        }));
    }

    fn take_in(&mut self, measured: PeerRound) {
        if let Some((began, is_for_gate)) = self.latest {
            self.gate.take_in(&measured, began, is_for_gate);
        }
        self.subnet_path = measured.subnet_path;

        let (listing, sightings) = match measured.seen {
            Ok(seen) => seen,
            Err(reason) => {
                if self.unlisted.as_ref() != Some(&reason) {
                    tracing::info!("other nodes are not checked: {reason}");
                }
                self.unlisted = Some(reason);
                return self.forget();
            }
        };
        self.unlisted = None;
        self.shared.metrics.set_peers(&sightings);

        // A peer's fault counts once that same peer has had it twice, and a table's once it has lasted.
        let earlier = std::mem::replace(&mut self.suspected, Suspected::of(&listing, &sightings));
        let is_confirmed =
            |it: &PeerResult| it.reach.full || earlier.peers.contains(&it.peer.range);
        let confirmed: Vec<PeerResult> = sightings.into_iter().filter(is_confirmed).collect();
        self.findings = peer_findings(&listing, &confirmed);
        self.findings.retain(|it| earlier.codes.contains(&it.code));
    }

    fn forget(&mut self) {
        self.findings.clear();
        self.suspected = Suspected::default();
        self.shared.metrics.set_peers(&[]);
    }
}
