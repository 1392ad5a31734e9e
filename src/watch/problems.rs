//! Runs the cheap checks of `doctor` at each resync, and keeps the Node's condition.

use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use super::guard::Guard;
use super::kubernetes::NodeCondition;
use super::peer_check::PeerChecker;
use super::shared::Shared;
use crate::cni::Layout;
use crate::doctor::{self, Finding, FindingCode};
use crate::node::{Node, Observer, StoredState};
use crate::state::{Backups, Generation, Record};
use crate::sys::{Error, PublicText, text};

/// How long a state must last before the condition follows it, unless the resync is shorter.
const DEBOUNCE: Duration = Duration::from_secs(5);

pub struct Checkup {
    node: Arc<Node>,
    shared: Arc<Shared>,
    /// All of them, and those of the latest glance.
    findings: Vec<Finding>,
    glanced: Vec<Finding>,
    /// The generation that the glance was at, whether it had published, and whether it was shadowed.
    basis: Option<(u64, bool, bool)>,
    due: Instant,
    steady: Debouncer,
}

impl Checkup {
    pub fn new(node: Arc<Node>, shared: Arc<Shared>) -> Self {
        Self {
            node,
            shared,
            findings: Vec::new(),
            glanced: Vec::new(),
            basis: None,
            due: Instant::now(),
            steady: Debouncer::default(),
        }
    }

    pub fn next_deadline(&self) -> Instant {
        self.due
    }

    /// `rejection` says why the settings are not in force.
    pub fn run(
        &mut self,
        layout: &Layout,
        guard: &Guard,
        peers: &PeerChecker,
        rejection: Option<&Error>,
        resync: Duration,
    ) {
        let now = Instant::now();
        let basis = guard
            .current()
            .map(|current| (current.number, current.publishes(), guard.is_shadowed));
        if now >= self.due || basis != self.basis {
            self.glanced = self.glance(layout, guard);
            self.basis = basis;
            self.due = now + resync;
        }

        let mut findings = [&self.glanced[..], &peers.findings].concat();
        findings.sort_by_key(|finding| (finding.severity, finding.code));
        if findings != self.findings {
            self.take_in(findings);
        }

        let debounce = DEBOUNCE.min(resync);
        if let Some(condition) =
            self.steady
                .see(self.problem(guard, peers, rejection), debounce, now)
        {
            self.shared.condition.send_replace(Some(condition));
        }
        self.due = self
            .steady
            .next_deadline(debounce)
            .map_or(self.due, |deadline| deadline.min(self.due));
    }

    fn glance(&self, layout: &Layout, guard: &Guard) -> Vec<Finding> {
        // After an uninstall there is nothing of ours to judge.
        if guard.record.as_ref().and_then(Record::installed).is_none() {
            return Vec::new();
        }
        let books = StoredState::new(guard.record.clone(), Backups::default());
        Observer::new(&self.node, books, guard.answers.clone())
            .run_until_read(|snapshot| doctor::glance(snapshot, layout))
    }

    fn take_in(&mut self, findings: Vec<Finding>) {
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

    fn problem(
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
        if let Some(message) = guard.trouble() {
            return Some(Problem {
                reason: "DriftNotRepaired".into(),
                identity: message.to_string(),
                message,
            });
        }
        if let Some(message) = peers.gate.hold() {
            let code = peers
                .findings
                .first()
                .map_or(FindingCode::PeerUnreachable, |it| it.code);
            return Some(Problem {
                reason: reason_from(&code.to_string()),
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
            reason: reason_from(&worst.code.to_string()),
            message,
            identity,
        })
    }
}

const NO_PROBLEM: &str = "NoProblemFound";

/// The worst thing that the watcher knows of.
#[derive(Clone, Debug)]
pub struct Problem {
    pub reason: String,
    pub message: PublicText,
    /// What makes it the same problem while figures in its message change.
    pub identity: String,
}

#[derive(Default)]
pub struct Debouncer {
    /// The identity that the condition has, and what it says.
    told: Option<(String, NodeCondition)>,
    /// Another identity, and since when it has been seen.
    rising: Option<(String, Instant)>,
}

impl Debouncer {
    /// Returns the condition if it is to change, now that `problem` has been the state for
    /// `debounce`.
    pub fn see(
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
            .told
            .as_ref()
            .is_some_and(|(told, _)| *told == identity)
        {
            self.rising = None;
            return None;
        }

        self.rising.take_if(|(rising, _)| *rising != identity);
        let (_, since) = self.rising.get_or_insert((identity.clone(), now));
        if now.duration_since(*since) < debounce {
            return None;
        }

        let unchanged = self
            .told
            .take()
            .filter(|(_, told)| told.is_problem == is_problem);
        let since = unchanged.map_or(SystemTime::now(), |(_, told)| told.since);
        let condition = NodeCondition {
            is_problem,
            reason,
            message: message.to_string(),
            since,
        };
        self.told = Some((identity, condition.clone()));
        self.rising = None;
        Some(condition)
    }

    /// When a state that is rising will have lasted long enough.
    pub fn next_deadline(&self, debounce: Duration) -> Option<Instant> {
        self.rising.as_ref().map(|(_, since)| *since + debounce)
    }
}

/// `bridge-clash` gives `BridgeClash`, as Kubernetes writes a reason.
pub fn reason_from(name: &str) -> String {
    name.split('-')
        .flat_map(|word| {
            word.chars()
                .take(1)
                .map(|c| c.to_ascii_uppercase())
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
        let (mut steady, start) = (Debouncer::default(), Instant::now());
        let mut told = Vec::new();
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
            let condition = steady.see(
                state,
                Duration::from_secs(1),
                start + Duration::from_secs(second as u64),
            );
            told.extend(condition.map(|condition| (second, condition.is_problem)));
        }
        assert_eq!(told, [(1, false), (5, true), (10, false)]);
    }
}
