//! Decides what the Node's condition says, and when it changes.

use std::time::{Duration, Instant, SystemTime};

use super::guard::Guard;
use super::kubernetes::{ConditionStatus, NodeCondition};
use super::peer_check::{PeerChecker, PeerCoverage};
use crate::doctor::{Finding, FindingCode};
use crate::state::Generation;
use crate::sys::{Error, PublicText, text};

/// How long flanneld may take to start before that is called a problem.
const TIME_TO_START: Duration = Duration::from_secs(15);

/// All that the watcher knows of the node's health.
pub struct NodeHealth<'a> {
    pub guard: &'a Guard,
    pub peers: &'a PeerChecker,
    /// Why the latest settings are not in force, if they are not.
    pub rejection: Option<&'a Error>,
    /// The findings, worst first.
    pub findings: &'a [Finding],
    /// Whether the pods' network is flannel's, which is the only one that has peers to check.
    pub uses_flannel: bool,
}

/// What the condition should say.
#[derive(Clone, Debug)]
pub struct HealthSummary {
    status: ConditionStatus,
    /// The condition's reason, in CamelCase.
    reason: String,
    message: PublicText,
    /// Two summaries with the same reason and identity count as one, even if figures in their
    /// messages differ.
    identity: String,
}

impl HealthSummary {
    fn new(status: ConditionStatus, reason: &str, message: PublicText) -> Self {
        Self {
            status,
            reason: reason.into(),
            identity: message.to_string(),
            message,
        }
    }

    fn is_like(&self, other: &Self) -> bool {
        self.reason == other.reason && self.identity == other.identity
    }
}

impl NodeHealth<'_> {
    /// Returns the worst problem. If there is none, it says how much has been checked.
    pub fn summary(&self) -> HealthSummary {
        self.worst_problem().unwrap_or_else(|| self.coverage())
    }

    /// Returns the first of these: rejected settings, drift that cannot be repaired, a flanneld
    /// that has not started, a hold, and the worst finding.
    fn worst_problem(&self) -> Option<HealthSummary> {
        let problem = |reason, message| HealthSummary::new(ConditionStatus::True, reason, message);
        if let Some(error) = self.rejection {
            return Some(HealthSummary {
                identity: format!("{} {}", error.kind, error.message),
                ..problem("ChangeRefused", error.public_line())
            });
        }
        if let Some(message) = self.guard.lasting_drift() {
            return Some(problem("DriftNotRepaired", message));
        }
        if let Some(message) = flanneld_not_started(self.peers, self.uses_flannel) {
            return Some(problem("FlanneldNotStarted", message));
        }
        if let Some(message) = self.peers.gate.hold_message() {
            let of_peers = self.peers.findings.first();
            let of_peers = of_peers.map_or(FindingCode::PeerUnreachable, |finding| finding.code);
            let error = self.peers.gate.holding_error();
            let reason = condition_reason(error.unwrap_or(&of_peers.to_string()));
            return Some(HealthSummary::new(ConditionStatus::True, &reason, message));
        }

        let worst = self.findings.first()?;
        let codes = text::list(self.findings.iter().map(|finding| finding.code));
        let mut message = format!("`cni-installer doctor` has the remedy for: {codes}");
        // The evidence may quote a config, so it is left out if that may hold a variable's value.
        if !self
            .guard
            .current()
            .is_some_and(Generation::may_hold_values)
        {
            message = format!("{}; {message}", worst.evidence);
        }
        Some(HealthSummary {
            status: ConditionStatus::True,
            reason: condition_reason(&worst.code.to_string()),
            message: PublicText::vetted(message),
            identity: codes,
        })
    }

    /// Says how much has been checked, on a node where nothing is known to be wrong.
    fn coverage(&self) -> HealthSummary {
        use ConditionStatus::{False, Unknown};

        let nothing_wrong = "cni-installer's checks of this node found nothing wrong";
        let is_on_probation = self.peers.gate.open().is_some();
        let (status, reason, message) = match &self.peers.coverage {
            _ if !self.uses_flannel => (
                False,
                "NoProblemFound",
                format!("{nothing_wrong}; they cover traffic between nodes only under flannel"),
            ),
            PeerCoverage::Checked if !is_on_probation => {
                let rest =
                    "only `cni-installer doctor` checks the firewall, Services, DNS and host ports";
                (False, "NoProblemFound", format!("{nothing_wrong}; {rest}"))
            }
            PeerCoverage::Impossible(why) if !is_on_probation => (
                False,
                "PeersNotChecked",
                format!(
                    "traffic to other nodes cannot be checked here: {why}; the other checks found nothing wrong"
                ),
            ),
            _ => (
                Unknown,
                "NotYetChecked",
                "traffic to other nodes is not yet checked".into(),
            ),
        };
        HealthSummary::new(status, reason, PublicText::vetted(message))
    }
}

/// Returns a message if pods use flannel, and flanneld has not written its subnet file in time.
pub fn flanneld_not_started(peers: &PeerChecker, uses_flannel: bool) -> Option<PublicText> {
    let since = match peers.coverage {
        PeerCoverage::NoFlanneld(since) => since,
        _ => peers.gate.awaits_flanneld_since()?,
    };
    let message =
        "flanneld has not started: its subnet file is still missing; see the log of its container";
    (uses_flannel && since.elapsed() >= TIME_TO_START).then(|| PublicText::vetted(message))
}

/// Lets the Node's condition change only once a new state has lasted, so that it does not flap.
#[derive(Default)]
pub struct Debouncer {
    /// The state that was last reported, and when its status was first reported.
    reported: Option<(HealthSummary, SystemTime)>,
    /// A different state that has not yet lasted long enough, and when it began.
    pending: Option<(HealthSummary, Instant)>,
}

impl Debouncer {
    /// Takes the current `state`. Returns the new condition if that state differs from the reported
    /// one and has lasted for `debounce`.
    pub fn observe(
        &mut self,
        state: HealthSummary,
        debounce: Duration,
        now: Instant,
    ) -> Option<NodeCondition> {
        let reported = self.reported.as_ref();
        if reported.is_some_and(|(reported, _)| reported.is_like(&state)) {
            self.pending = None;
            return None;
        }

        self.pending
            .take_if(|(pending, _)| !pending.is_like(&state));
        let (_, since) = self.pending.get_or_insert((state.clone(), now));
        if now.duration_since(*since) < debounce {
            return None;
        }

        let same_status = reported.filter(|(reported, _)| reported.status == state.status);
        let since = same_status.map_or(SystemTime::now(), |(_, since)| *since);
        self.reported = Some((state.clone(), since));
        self.pending = None;
        Some(NodeCondition {
            status: state.status,
            reason: state.reason,
            message: state.message.to_string(),
            since,
        })
    }

    /// Returns when the pending state will have lasted long enough to be reported, if there is one.
    pub fn next_deadline(&self, debounce: Duration) -> Option<Instant> {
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
        let problem = |message: &str| HealthSummary {
            identity: "low".into(),
            ..HealthSummary::new(ConditionStatus::True, "Low", PublicText::vetted(message))
        };
        let fine = || HealthSummary::new(ConditionStatus::False, "Fine", PublicText::vetted(""));
        let (mut debouncer, start) = (Debouncer::default(), Instant::now());
        let mut reported = Vec::new();
        let states = [
            fine(),
            fine(),
            problem("a"),
            fine(),
            problem("b"),
            problem("c"),
            problem("d"),
            fine(),
            problem("e"),
            fine(),
            fine(),
        ];
        for (second, state) in states.into_iter().enumerate() {
            let condition = debouncer.observe(
                state,
                Duration::from_secs(1),
                start + Duration::from_secs(second as u64),
            );
            reported.extend(
                condition.map(|condition| (second, condition.status == ConditionStatus::True)),
            );
        }
        assert_eq!(reported, [(1, false), (5, true), (10, false)]);
    }
}
