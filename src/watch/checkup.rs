//! Runs the cheap checks of `doctor` at each resync, and keeps the Node's condition.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::condition::{Debouncer, Problem, reason_from};
use super::guard::Guard;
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
