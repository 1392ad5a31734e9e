//! Finds the node's problems while the watcher runs, and reports them in the log, the metrics, the
//! condition of the Kubernetes Node and Events. The cheap checks of `doctor` run at each resync.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::condition::{self, Debouncer, NodeHealth};
use super::events::{EventReason, PodEvent};
use super::guard::Guard;
use super::peer_check::PeerChecker;
use super::shared::Shared;
use crate::cni::Layout;
use crate::doctor::{self, Finding, FindingCode};
use crate::node::{Analysis, Node, Observer, StoredState};
use crate::peers;
use crate::state::{FirstOriginals, Record};
use crate::sys::{Digest, Error, PublicText, text};

/// How long a state must last before the condition shows it. A shorter resync period takes its
/// place.
const DEBOUNCE: Duration = Duration::from_secs(5);

/// How long the runtime gets to load a new config.
const RELOAD_TIME: Duration = Duration::from_secs(1);

/// Runs the cheap checks of `doctor`, and keeps the Node's condition up to date.
pub struct ProblemMonitor {
    node: Arc<Node>,
    shared: Arc<Shared>,
    /// The findings of the local checks and of the peer check, worst first.
    findings: Vec<Finding>,
    /// The findings of the latest run of the local checks.
    local_findings: Vec<Finding>,
    /// Whether that run found the pods' network to be flannel's.
    uses_flannel: bool,
    /// The state in which the local checks last ran. A change runs them again.
    checked_state: Option<CheckedState>,
    /// True if the runtime was not ready with the present configs at the last check.
    has_heard_complaint: bool,
    /// When the local checks run next.
    due: Instant,
    debouncer: Debouncer,
}

/// What the local checks depend on most.
#[derive(PartialEq)]
struct CheckedState {
    generation: u64,
    has_published_configs: bool,
    is_shadowed: bool,
    subnet_stamp: Option<Digest>,
}

impl ProblemMonitor {
    pub fn new(node: Arc<Node>, shared: Arc<Shared>) -> Self {
        Self {
            node,
            shared,
            findings: Vec::new(),
            local_findings: Vec::new(),
            uses_flannel: false,
            checked_state: None,
            has_heard_complaint: false,
            due: Instant::now(),
            debouncer: Debouncer::default(),
        }
    }

    pub fn next_deadline(&self) -> Instant {
        self.due
    }

    /// Runs the local checks if they are due or the generation has changed, and updates the
    /// findings and the Node's condition. `rejection` says why the settings are not in force, if
    /// they are not.
    pub fn update(
        &mut self,
        layout: &Layout,
        guard: &Guard,
        peers: &PeerChecker,
        rejection: Option<&Error>,
        resync: Duration,
    ) {
        let now = Instant::now();
        let checked_state = guard.current().map(|current| CheckedState {
            generation: current.number,
            has_published_configs: current.has_published_configs(),
            is_shadowed: guard.is_shadowed,
            subnet_stamp: peers.subnet_stamp,
        });
        if now >= self.due || checked_state != self.checked_state {
            let (findings, uses_flannel) = self.run_local_checks(layout, guard);
            self.local_findings = findings;
            self.uses_flannel = uses_flannel;
            self.checked_state = checked_state;
            self.due = now + resync;

            // The runtime needs a moment to load a new config, so its complaint counts only once
            // it has been heard twice.
            let is_complaint = |finding: &Finding| finding.code == FindingCode::RuntimeNotReady;
            let has_complaint = self.local_findings.iter().any(is_complaint);
            if has_complaint && !self.has_heard_complaint {
                self.local_findings.retain(|finding| !is_complaint(finding));
                self.due = now + RELOAD_TIME.min(resync);
            }
            self.has_heard_complaint = has_complaint;
        }

        let mut findings = [&self.local_findings[..], &peers.findings].concat();
        // As for `doctor`, packets that pass overrule a finding that predicted their loss.
        findings.retain(|finding| !(finding.is_disproved_by_peers && peers.do_all_answer));
        findings.sort_by_key(|finding| (finding.severity, finding.code));
        if findings != self.findings {
            self.set_findings(findings);
        }

        let debounce = DEBOUNCE.min(resync);
        self.announce_events(peers, rejection);
        let facts = NodeHealth {
            guard,
            peers,
            rejection,
            findings: &self.findings,
            uses_flannel: self.uses_flannel,
        };
        if let Some(condition) = self.debouncer.observe(facts.summary(), debounce, now) {
            self.shared.condition.send_replace(Some(condition));
        }
        self.due = self
            .debouncer
            .next_deadline(debounce)
            .map_or(self.due, |deadline| deadline.min(self.due));
    }

    /// Reads the node, and returns what the cheap checks of `doctor` find, and whether the pods'
    /// network is flannel's.
    fn run_local_checks(&self, layout: &Layout, guard: &Guard) -> (Vec<Finding>, bool) {
        // After an uninstall there is nothing of ours to judge.
        if guard.record.as_ref().and_then(Record::installed).is_none() {
            return (Vec::new(), false);
        }
        self.node.sockets.forget_answers();
        let stored = StoredState::new(guard.record.clone(), FirstOriginals::default());
        Observer::new(&self.node, stored, guard.answers.clone()).run_until_read(|snapshot| {
            let subnet_file = peers::flanneld_subnet_file(&Analysis::of(snapshot));
            (
                doctor::glance(snapshot, layout),
                matches!(subnet_file, Ok(Some(_))),
            )
        })
    }

    /// Replaces the known findings, updates their metric, and logs each finding whose code is new.
    fn set_findings(&mut self, findings: Vec<Finding>) {
        for finding in findings
            .iter()
            .filter(|finding| self.findings.iter().all(|known| known.code != finding.code))
        {
            tracing::warn!(code = %finding.code, "{}; see `cni-installer doctor`", text::printable(&finding.evidence));
        }
        self.shared.metrics.set_findings(
            &findings
                .iter()
                .map(|finding| finding.code)
                .collect::<Vec<FindingCode>>(),
        );
        self.findings = findings;
    }

    /// Hands the service thread an Event for a refusal, for what keeps a rollout waiting at this
    /// node, and for the end of a hold.
    fn announce_events(&self, peers: &PeerChecker, rejection: Option<&Error>) {
        let event = |reason, message| PodEvent { reason, message };
        let refusal = rejection.map(|error| event(EventReason::ChangeRefused, error.public_line()));
        let was_held = self
            .shared
            .gate_event
            .borrow()
            .as_ref()
            .is_some_and(|last| {
                matches!(
                    last.reason,
                    EventReason::RolloutHeld | EventReason::HoldEnded
                )
            });
        let of_gate =
            if let Some(message) = condition::flanneld_not_started(peers, self.uses_flannel) {
                Some(event(EventReason::FlanneldNotStarted, message))
            } else if let Some(message) = peers.gate.hold_message() {
                Some(event(EventReason::RolloutHeld, message))
            } else {
                let message = PublicText::vetted("the rollout is no longer held at this node");
                was_held.then(|| event(EventReason::HoldEnded, message))
            };

        let Shared {
            refusal_event,
            gate_event,
            ..
        } = &*self.shared;
        for (channel, latest) in [(refusal_event, refusal), (gate_event, of_gate)] {
            if *channel.borrow() != latest {
                channel.send_replace(latest);
            }
        }
    }
}
