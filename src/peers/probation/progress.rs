//! Takes a probation through its rounds: waits for flanneld, lets the paths settle, and gathers the
//! peers' answers until the node passes.

use std::collections::BTreeMap;
use std::time::Duration;

use ipnet::IpNet;

use super::{KnownPeer, Probation};
use crate::peers::list::PeerList;
use crate::peers::peer::{MissingEntry, Peer, PeerPath, PeerResult, Reachability};
use crate::sys::{Digest, Hop};

/// How long the paths must stay as they are before an answer counts. flanneld writes its subnet
/// file before it has added any peer, and the peers need a moment to learn of its new lease.
const SETTLE: Duration = Duration::from_secs(4);
/// The number of rounds after which silence is believed. Packets get lost, and a firewall may
/// ration the answers.
pub(super) const PATIENCE: u32 = 2;
/// After this many rounds in a row in which the peers cannot be checked, they no longer count. A
/// single round may fail by chance, as while flanneld adds thousands of routes.
const MAX_FAILED_ROUNDS: u32 = 3;

/// What the caller offers for one round. The two functions are called only when they are needed.
pub struct GateRound<'a> {
    /// When the round began, measured from any fixed moment by a clock that is never set.
    pub began: Duration,
    /// The subnet file's stamp from before the peers were listed.
    pub subnet_stamp: Option<Digest>,
    /// `None` if the peers cannot be listed.
    pub list: Option<&'a PeerList>,
    /// Probes these peers. It gives `None` if no probe can be sent.
    pub probe: &'a mut dyn FnMut(&[Peer]) -> Option<Vec<PeerResult>>,
    /// Gives the codes of the node's errors.
    pub errors: &'a dyn Fn() -> Vec<String>,
}

/// Where a round has left a probation.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ProbationStage {
    /// The probation goes on. `Probation::hold_message` says whether the rollout is held.
    Open,
    /// The node has no new error, and its peers answer.
    Passed,
    /// The node has no new error, and its peers cannot be checked, or are off or gone.
    PassedUnchecked,
}

/// What the rounds have shown since flanneld started. It is not stored, so a new watcher starts
/// again.
#[derive(Clone, Debug, Default)]
pub struct Progress {
    /// The stamp of the subnet file that the running flanneld wrote.
    subnet_stamp: Option<Digest>,
    /// When flanneld started, or last changed the path to a known peer.
    last_change: Duration,
    evidence: BTreeMap<IpNet, PeerEvidence>,
    /// How many rounds in a row have brought no new answer.
    idle_rounds: u32,
    failed_rounds: u32,
}

/// What the rounds have shown of one peer, since its path became `path`.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct PeerEvidence {
    pub path: Option<PeerPath>,
    /// True once it has answered as well as it did before the change.
    pub has_answered: bool,
    /// True once large packets were seen to be lost. Only a large one can then make up for that.
    is_narrow: bool,
    /// How many rounds in a row have brought no sign of life from its node.
    pub lifeless_rounds: u32,
}

impl Probation {
    /// Takes the probation a step further, and notes what holds the rollout.
    pub fn advance(&mut self, progress: &mut Progress, round: GateRound<'_>) -> ProbationStage {
        self.has_flanneld_started =
            round.subnet_stamp.is_some() && round.subnet_stamp != self.subnet_stamp;
        if !self.has_flanneld_started {
            return ProbationStage::Open;
        }
        if progress.subnet_stamp != round.subnet_stamp {
            *progress = Progress {
                subnet_stamp: round.subnet_stamp,
                last_change: round.began,
                ..Progress::default()
            };
        }

        let errors = round.errors;
        let stage = self.check_peers(progress, round);
        let is_time_for_errors = stage != ProbationStage::Open || self.hold_message().is_some();
        if is_time_for_errors && let Some(before) = &self.errors_before {
            self.new_errors = errors();
            self.new_errors.retain(|code| !before.contains(code));
        }
        if self.new_errors.is_empty() {
            stage
        } else {
            ProbationStage::Open
        }
    }

    /// Probes the peers that have yet to answer, if their paths have settled. Returns the stage by
    /// the peers alone.
    fn check_peers(&mut self, progress: &mut Progress, round: GateRound<'_>) -> ProbationStage {
        if self.expected_count() == 0 {
            return ProbationStage::PassedUnchecked;
        }
        let Some(list) = round.list else {
            return self.note_failed_round(progress);
        };
        self.note_paths(progress, list, round.began);
        if round.began < progress.last_change + SETTLE {
            return ProbationStage::Open;
        }

        self.add_peers_on_new_paths(progress, list);
        // A peer that was silent before matters only as a gain, and would make every round wait.
        let matters = |known: &KnownPeer| known.is_expected() || known.path != known.path_in(list);
        let awaited = self.known_peers().filter(|known| {
            matters(known) && !progress.of(known).has_answered && !known.has_left(list)
        });
        let targets = Vec::from_iter(awaited.map(|known| known.as_target(list)));
        let Some(results) = (round.probe)(&targets) else {
            return self.note_failed_round(progress);
        };
        self.note_results(progress, &results);

        let lost = self.lost_peers(progress, list);
        let stage = if !lost.is_empty() {
            ProbationStage::Open
        } else if progress.evidence.values().any(|peer| peer.has_answered) {
            ProbationStage::Passed
        } else {
            ProbationStage::PassedUnchecked
        };
        let is_held = !self.silent.is_empty() || progress.idle_rounds >= PATIENCE;
        if is_held {
            self.silent = lost;
            self.advice = self.advice_for_silent(list);
            if self.mtu_before != Some(list.mtu) {
                self.other_mtu_in_hold = Some(list.mtu);
            }
        }
        stage
    }

    fn note_failed_round(&mut self, progress: &mut Progress) -> ProbationStage {
        progress.failed_rounds += 1;
        if progress.failed_rounds < MAX_FAILED_ROUNDS {
            return ProbationStage::Open;
        }
        self.silent.clear();
        ProbationStage::PassedUnchecked
    }

    /// Forgets what a peer has answered if its path has changed, and lets the new path settle.
    fn note_paths(&self, progress: &mut Progress, list: &PeerList, now: Duration) {
        for known in self.known_peers() {
            let path = known.path_in(list);
            let evidence = progress.evidence.entry(known.range).or_default();
            if evidence.path != path {
                *evidence = PeerEvidence::on(path);
                if path.is_some() {
                    (progress.last_change, progress.idle_rounds) = (now, 0);
                }
            }
        }
    }

    /// Adds some peers from each path on which no known peer is. A change of back end moves only
    /// the paths to the few nodes that have taken it, and the baseline may have none of them.
    fn add_peers_on_new_paths(&mut self, progress: &mut Progress, list: &PeerList) {
        let ranges = Vec::from_iter(self.known_peers().map(|known| known.range));
        for peer in list.sample_of_other_paths(&ranges) {
            let answered = Vec::from_iter(
                self.known_peers()
                    .filter(|known| known.family() == peer.family() && known.reach.answers()),
            );
            // Without an earlier answer, nothing shows that probes work in this family.
            if answered.is_empty() {
                continue;
            }
            let reach = Reachability {
                node: answered.iter().all(|known| known.reach.node),
                full: answered.iter().all(|known| known.reach.full),
                ..Reachability::default()
            };
            let evidence = PeerEvidence::on(Some(list.path_to(&peer)));
            progress.evidence.insert(peer.range, evidence);
            self.others.push(KnownPeer {
                range: peer.range,
                node: peer.node,
                reach,
                path: None,
            });
        }
    }

    /// Adds the `results` of a round to the evidence.
    fn note_results(&self, progress: &mut Progress, results: &[PeerResult]) {
        progress.failed_rounds = 0;
        progress.idle_rounds += 1;
        for known in self.known_peers() {
            let mut results = results.iter();
            let Some(result) = results.find(|result| result.peer.range == known.range) else {
                continue;
            };
            let evidence = progress.evidence.entry(known.range).or_default();
            let now = result.reach;
            evidence.is_narrow |= now.is_narrow && known.reach.full;
            evidence.has_answered = now.full || (now.answers() && !evidence.is_narrow);
            if now.node || now.answers() {
                evidence.lifeless_rounds = 0;
            } else {
                evidence.lifeless_rounds += 1;
            }
            if evidence.has_answered {
                progress.idle_rounds = 0;
            }
        }
    }
}

impl Progress {
    pub(super) fn of(&self, known: &KnownPeer) -> PeerEvidence {
        let evidence = self.evidence.get(&known.range);
        evidence.copied().unwrap_or_default()
    }
}

impl PeerEvidence {
    fn on(path: Option<PeerPath>) -> Self {
        Self {
            path,
            ..Self::default()
        }
    }
}

impl KnownPeer {
    /// Returns the peer to probe. If the kernel no longer names its node, that is asked at the
    /// address that it had.
    fn as_target(&self, list: &PeerList) -> Peer {
        let peer = list.find(self.range).cloned().unwrap_or(Peer {
            range: self.range,
            node: None,
            hop: Hop {
                link: 0,
                gateway: None,
            },
            source: None,
            is_by_tunnel: false,
            is_by_ipip: false,
            mtu: list.mtu,
            missing_entry: Some(MissingEntry::Route),
        });
        Peer {
            node: peer.node.or(self.node),
            ..peer
        }
    }
}
