//! Probes the other nodes at each resync, and each second while the gate waits for their answers.
//!
//! A round of probes is a `Job`, so it never delays a repair.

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

/// The time between the gate's rounds. A peer's kernel does not keep answering at a higher rate.
const GATE_PERIOD: Duration = Duration::from_secs(1);

/// Schedules the rounds of probes, and turns their results into findings and input for the gate.
pub struct PeerChecker {
    node: Arc<Node>,
    shared: Arc<Shared>,
    pub gate: Gate,
    /// The problems that two rounds in a row have found.
    pub findings: Vec<Finding>,
    suspected: Suspected,
    /// Why the latest round could not list the peers. It is kept so that a reason is logged once.
    list_error: Option<NoPeerList>,
    /// The path of flanneld's subnet file, as the latest round found it.
    pub subnet_path: Option<PathBuf>,
    job: Option<Job<PeerRound>>,
    /// When the latest round began, and whether it was run for the gate.
    latest_round: Option<(Instant, bool)>,
    /// When the loop must wake for the peer check. `None` if it is off or a round is running.
    due: Option<Instant>,
}

/// What the latest round found wrong. It is reported only if the next round finds it too.
#[derive(Default)]
struct Suspected {
    codes: Vec<FindingCode>,
    /// The pod ranges of the peers that did not answer a packet of full size.
    peers: Vec<IpNet>,
}

impl Suspected {
    fn from_round(peer_list: &PeerList, results: &[PeerResult]) -> Self {
        let failing = results.iter().filter(|result| !result.reach.full);
        Self {
            codes: peer_findings(peer_list, results)
                .iter()
                .map(|finding| finding.code)
                .collect(),
            peers: failing.map(|result| result.peer.range).collect(),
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
            list_error: None,
            subnet_path: None,
            job: None,
            latest_round: None,
            due: None,
        }
    }

    /// Returns when the loop must wake for the peer check. A round that is running needs no
    /// deadline, because it wakes the loop when it ends.
    pub fn next_deadline(&self) -> Option<Instant> {
        self.due
    }

    /// Collects the round that has finished, if any, and starts the next one if it is due.
    pub fn advance(&mut self, watching: &WatchSettings, record: Option<&Record>) {
        if self.gate.reload(watching.peer_check == PeerCheck::Gate) {
            // A new probation has opened, and a round that began before it does not count.
            self.job = None;
            self.latest_round = None;
        }
        self.due = None;
        if watching.peer_check == PeerCheck::Off {
            self.job = None;
            self.latest_round = None;
            return self.clear_results();
        }

        match Job::take_result(&mut self.job) {
            Some(Ok(round)) => self.record_round(round),
            Some(Err(error)) => tracing::warn!("other nodes are not checked: {}", error.message),
            None if self.job.is_some() => return,
            None => {}
        }

        let stamp = || peers::subnet_file_stamp(&self.node, self.subnet_path.as_ref());
        // The first round finds the subnet file, and counts if flanneld has written it already.
        let is_first = self.latest_round.is_none();
        let is_for_gate = (is_first && self.gate.is_open()) || self.gate.wants_round(stamp);
        let period = if is_for_gate {
            GATE_PERIOD
        } else {
            watching.resync
        };
        let due = self.latest_round.map(|(began, _)| began + period);
        if due.is_some_and(|due| Instant::now() < due) {
            // Without inotify, nothing else says that flanneld has started.
            let poll = self.gate.is_open().then(|| Instant::now() + GATE_PERIOD);
            self.due = due.into_iter().chain(poll).min();
            return;
        }

        let (node, record) = (self.node.clone(), record.cloned());
        let ranges = is_for_gate.then(|| self.gate.baseline_ranges());
        self.latest_round = Some((Instant::now(), is_for_gate));
        self.job = Some(Job::start(&self.shared, move |_| {
            Ok(peers::run_round(
                &node,
                record,
                ranges.as_deref(),
                Pace::Thorough,
            ))
        }));
    }

    /// Passes a finished round to the gate, and updates the metrics and the findings from it.
    fn record_round(&mut self, round: PeerRound) {
        if let Some((began, is_for_gate)) = self.latest_round {
            self.gate.apply_round(&round, began, is_for_gate);
        }
        self.subnet_path = round.subnet_path;

        let (peer_list, results) = match round.outcome {
            Ok(seen) => seen,
            Err(reason) => {
                if self.list_error.as_ref() != Some(&reason) {
                    tracing::info!("other nodes are not checked: {reason}");
                }
                self.list_error = Some(reason);
                return self.clear_results();
            }
        };
        self.list_error = None;
        self.shared.metrics.set_peers(&results);

        // A peer's failure counts once that same peer has failed in two rounds in a row. A finding,
        // such as one about the kernel's tables, counts once both rounds have its code.
        let earlier = std::mem::replace(
            &mut self.suspected,
            Suspected::from_round(&peer_list, &results),
        );
        let is_confirmed =
            |result: &PeerResult| result.reach.full || earlier.peers.contains(&result.peer.range);
        let confirmed: Vec<PeerResult> = results.into_iter().filter(is_confirmed).collect();
        self.findings = peer_findings(&peer_list, &confirmed);
        self.findings
            .retain(|finding| earlier.codes.contains(&finding.code));
    }

    /// Clears the findings and the metrics, for when the peers are not being checked.
    fn clear_results(&mut self) {
        self.findings.clear();
        self.suspected = Suspected::default();
        self.shared.metrics.set_peers(&[]);
    }
}
