//! Finds the node's problems while the watcher runs, and reports them in the log, the metrics and
//! the condition of the Kubernetes Node. The cheap checks of `doctor` run at each resync.

use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use super::guard::Guard;
use super::kubernetes::NodeCondition;
use super::peer_check::PeerChecker;
use super::shared::Shared;
use crate::cni::Layout;
use crate::doctor::{self, Finding, FindingCode};
use crate::node::{Node, Observer, StoredState};
use crate::state::{FirstOriginals, Generation, Record};
use crate::sys::{Error, PublicText, text};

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
    /// The state in which the local checks last ran: the generation's number, whether its configs
    /// were published, and whether another config won over ours. A change runs the checks again.
    checked_state: Option<(u64, bool, bool)>,
    /// True if the runtime was not ready with the present configs at the last check.
    has_heard_complaint: bool,
    /// When the local checks run next.
    due: Instant,
    debouncer: Debouncer,
}

impl ProblemMonitor {
    pub fn new(node: Arc<Node>, shared: Arc<Shared>) -> Self {
        Self {
            node,
            shared,
            findings: Vec::new(),
            local_findings: Vec::new(),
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
        let checked_state = guard.current().map(|current| {
            (
                current.number,
                current.has_published_configs(),
                guard.is_shadowed,
            )
        });
        if now >= self.due || checked_state != self.checked_state {
            self.local_findings = self.run_local_checks(layout, guard);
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
        findings.sort_by_key(|finding| (finding.severity, finding.code));
        if findings != self.findings {
            self.set_findings(findings);
        }

        let debounce = DEBOUNCE.min(resync);
        if let Some(condition) =
            self.debouncer
                .observe(self.worst_problem(guard, peers, rejection), debounce, now)
        {
            self.shared.condition.send_replace(Some(condition));
        }
        self.due = self
            .debouncer
            .next_deadline(debounce)
            .map_or(self.due, |deadline| deadline.min(self.due));
    }

    /// Reads the node, and returns what the cheap checks of `doctor` find.
    fn run_local_checks(&self, layout: &Layout, guard: &Guard) -> Vec<Finding> {
        // After an uninstall there is nothing of ours to judge.
        if guard.record.as_ref().and_then(Record::installed).is_none() {
            return Vec::new();
        }
        self.node.sockets.forget_answers();
        let stored = StoredState::new(guard.record.clone(), FirstOriginals::default());
        Observer::new(&self.node, stored, guard.answers.clone())
            .run_until_read(|snapshot| doctor::glance(snapshot, layout))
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

    /// Returns the problem that the Node's condition should show, or `None` if all is well.
    ///
    /// The first of these wins: rejected settings, drift that cannot be repaired, a pod that the
    /// gate holds unready, and the worst finding. A finding's evidence is left out if the configs
    /// may hold the values of variables.
    fn worst_problem(
        &self,
        guard: &Guard,
        peers: &PeerChecker,
        rejection: Option<&Error>,
    ) -> Option<Problem> {
        if let Some(error) = rejection {
            let identity = format!("{} {}", error.kind, error.message);
            return Some(Problem {
                reason: "ChangeRefused".into(),
                message: error.public_line(),
                identity,
            });
        }
        if let Some(message) = guard.lasting_drift() {
            return Some(Problem {
                reason: "DriftNotRepaired".into(),
                identity: message.to_string(),
                message,
            });
        }
        if let Some(message) = peers.gate.hold_message() {
            let code = peers
                .findings
                .first()
                .map_or(FindingCode::PeerUnreachable, |finding| finding.code);
            return Some(Problem {
                reason: condition_reason(&code.to_string()),
                identity: format!("held {code}"),
                message,
            });
        }
        let worst = self.findings.first()?;
        let identity = text::list(self.findings.iter().map(|finding| finding.code));
        let advice = format!("`cni-installer doctor` has the remedy for: {identity}");
        let message = if guard.current().is_some_and(Generation::may_hold_values) {
            PublicText::vetted(advice)
        } else {
            PublicText::vetted(format!("{}; {advice}", worst.evidence))
        };
        Some(Problem {
            reason: condition_reason(&worst.code.to_string()),
            message,
            identity,
        })
    }
}

/// The condition's reason while nothing is wrong.
const NO_PROBLEM: &str = "NoProblemFound";

/// The worst thing that the watcher knows to be wrong.
#[derive(Clone, Debug)]
struct Problem {
    /// The condition's reason, in CamelCase.
    reason: String,
    message: PublicText,
    /// Two problems with the same identity count as one, even if figures in their messages differ.
    identity: String,
}

/// Lets the Node's condition change only once a new state has lasted, so that it does not flap.
#[derive(Default)]
struct Debouncer {
    /// The identity of the state that was last reported, and the condition that reported it. The
    /// identity is empty for "no problem".
    reported: Option<(String, NodeCondition)>,
    /// The identity of a different state that has not yet lasted long enough, and when it began.
    pending: Option<(String, Instant)>,
}

impl Debouncer {
    /// Takes the current problem, or `None` if all is well. Returns the new condition if that state
    /// differs from the reported one and has lasted for `debounce`.
    fn observe(
        &mut self,
        problem: Option<Problem>,
        debounce: Duration,
        now: Instant,
    ) -> Option<NodeCondition> {
        let is_problem = problem.is_some();
        let Problem {
            reason,
            message,
            identity,
        } = problem.unwrap_or(Problem {
            reason: NO_PROBLEM.into(),
            message: PublicText::vetted("cni-installer's checks of this node found nothing wrong"),
            identity: String::new(),
        });
        if self
            .reported
            .as_ref()
            .is_some_and(|(reported, _)| *reported == identity)
        {
            self.pending = None;
            return None;
        }

        self.pending.take_if(|(pending, _)| *pending != identity);
        let (_, since) = self.pending.get_or_insert((identity.clone(), now));
        if now.duration_since(*since) < debounce {
            return None;
        }

        let unchanged = self
            .reported
            .take()
            .filter(|(_, reported)| reported.is_problem == is_problem);
        let since = unchanged.map_or(SystemTime::now(), |(_, reported)| reported.since);
        let condition = NodeCondition {
            is_problem,
            reason,
            message: message.to_string(),
            since,
        };
        self.reported = Some((identity, condition.clone()));
        self.pending = None;
        Some(condition)
    }

    /// Returns when the pending state will have lasted long enough to be reported, if there is one.
    fn next_deadline(&self, debounce: Duration) -> Option<Instant> {
        self.pending.as_ref().map(|(_, since)| *since + debounce)
    }
}

/// Converts a finding's code to the CamelCase of a Kubernetes reason: `bridge-clash` gives
/// `BridgeClash`.
fn condition_reason(name: &str) -> String {
    name.split('-')
        .flat_map(|word| {
            word.chars()
                .take(1)
                .map(|letter| letter.to_ascii_uppercase())
                .chain(word.chars().skip(1))
        })
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_state_that_lasts_is_told_and_only_once() {
        let problem = |message: &str| {
            Some(Problem {
                reason: "Low".into(),
                message: PublicText::vetted(message),
                identity: "low".into(),
            })
        };
        let (mut debouncer, start) = (Debouncer::default(), Instant::now());
        let mut reported = Vec::new();
        let states = [
            None,
            None,
            problem("a"),
            None,
            problem("b"),
            problem("c"),
            problem("d"),
            None,
            problem("e"),
            None,
            None,
        ];
        for (second, state) in states.into_iter().enumerate() {
            let condition = debouncer.observe(
                state,
                Duration::from_secs(1),
                start + Duration::from_secs(second as u64),
            );
            reported.extend(condition.map(|condition| (second, condition.is_problem)));
        }
        assert_eq!(reported, [(1, false), (5, true), (10, false)]);
    }
}
