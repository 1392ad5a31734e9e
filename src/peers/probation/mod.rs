//! The rules of the gate, which stops a rollout at the first node that loses its peers. This is a
//! pure state machine: the caller reads the files, sends the probes and keeps the time. `tests/`
//! runs it through simulated rollouts.
//!
//! 1. `install` opens a probation, whose baseline is the peers that answered before flanneld
//!    started. If a probation is open already, its baseline stays.
//! 2. Rounds count once flanneld has written its subnet file again. The probation passes after good
//!    rounds for the time `SETTLE`, or at once if the baseline is empty.
//! 3. A peer is silent if it does not answer a packet size that it answered before. It is excused
//!    if its node has fallen silent too, or if it has left the list. The rollout is held while, in
//!    some address family, more peers are silent than answer.
//! 4. The pod is not ready while a probation is open.
//! 5. Only `install` opens a probation, so a pod that has passed stays ready.
//!
//! Start at `Probation::advance`.

#[cfg(test)]
mod tests;

use std::net::IpAddr;
use std::time::Duration;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use super::peer::{PeerResult, Reachability};
use crate::sys::{Digest, Family, text};

/// The time from the start of the first good round to the start of the last, which makes five
/// rounds a second apart. One round would prove little, because flanneld writes its subnet file
/// before it has added any peer.
const SETTLE: Duration = Duration::from_secs(4);

/// An open probation, as it is stored in `probation.json`.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub struct Probation {
    /// The peers that answered before this pod's flanneld started.
    pub baseline: Vec<KnownPeer>,
    /// The stamp that the subnet file had before this pod's flanneld started.
    pub subnet_stamp: Option<Digest>,
    /// The silent peers that hold the rollout, for `status` and `doctor` to show.
    pub silent: Vec<KnownPeer>,
}

/// A peer of the baseline, with the probes that it answered then.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub struct KnownPeer {
    pub range: IpNet,
    pub node: Option<IpAddr>,
    pub reach: Reachability,
}

/// What one round saw of the baseline's peers.
pub struct GateRound<'a> {
    /// When the round began, measured from any fixed moment by a clock that is never set.
    pub began: Duration,
    /// The subnet file's stamp from before the probes went out.
    pub subnet_stamp: Option<Digest>,
    /// The results of those peers of the baseline that are still listed.
    pub results: &'a [PeerResult],
    /// The families in which this node has pods, and lists no peer at all.
    pub families_without_peers: &'a [Family],
}

/// How far an open probation has come. It is not stored, so a new watcher starts again.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ProbationStage {
    /// flanneld has not yet been seen to write its subnet file again.
    AwaitsFlanneld,
    /// Every round has been good since the one that began at this time.
    Settling(Duration),
    /// Too many peers were silent in the latest round.
    Held,
    Passed,
}

impl Probation {
    /// Opens a probation whose baseline is the peers that answered in `results`. If an `earlier`
    /// probation is still open, its baseline is kept instead, so that replacing a held pod does not
    /// let the node pass.
    pub fn open(
        earlier: Option<Self>,
        results: &[PeerResult],
        subnet_stamp: Option<Digest>,
    ) -> Self {
        let answering = results
            .iter()
            .filter(|result| result.reach.small)
            .map(|result| KnownPeer {
                range: result.peer.range,
                node: result.peer.node,
                reach: result.reach,
            });
        // An empty baseline is not kept: its pod ended before the watcher could close the
        // probation.
        let kept = earlier
            .map(|probation| probation.baseline)
            .filter(|baseline| !baseline.is_empty());
        Self {
            baseline: kept.unwrap_or_else(|| answering.collect()),
            subnet_stamp,
            silent: Vec::new(),
        }
    }

    /// Returns the stage at which a watcher starts. With an empty baseline there is nothing to wait
    /// for, so that stage is `Passed`.
    pub fn first_stage(&self) -> ProbationStage {
        if self.baseline.is_empty() {
            ProbationStage::Passed
        } else {
            ProbationStage::AwaitsFlanneld
        }
    }

    /// Returns true if flanneld has written its subnet file since the probation was opened.
    /// `subnet_stamp` is the file's current stamp, or `None` if it is missing.
    pub fn has_flanneld_started(&self, subnet_stamp: Option<Digest>) -> bool {
        subnet_stamp.is_some() && subnet_stamp != self.subnet_stamp
    }

    /// Returns the stage that follows `stage` after `round`, and notes which peers hold the
    /// rollout. `Passed` is final.
    pub fn advance(&mut self, stage: ProbationStage, round: &GateRound<'_>) -> ProbationStage {
        if stage == ProbationStage::Passed {
            return stage;
        }
        if !self.has_flanneld_started(round.subnet_stamp) {
            return ProbationStage::AwaitsFlanneld;
        }
        self.silent = self.holding_peers(round);
        match stage {
            _ if !self.silent.is_empty() => ProbationStage::Held,
            ProbationStage::AwaitsFlanneld | ProbationStage::Held => {
                ProbationStage::Settling(round.began)
            }
            ProbationStage::Settling(since) if round.began < since + SETTLE => stage,
            ProbationStage::Settling(_) | ProbationStage::Passed => ProbationStage::Passed,
        }
    }

    /// Returns the peers that hold the rollout: the silent peers of each address family in which
    /// more are silent than answer.
    fn holding_peers(&self, round: &GateRound<'_>) -> Vec<KnownPeer> {
        let mut holding = Vec::new();
        for family in [Family::Ipv4, Family::Ipv6] {
            let (mut silent, mut answering) = (Vec::new(), 0);
            for known in self
                .baseline
                .iter()
                .filter(|known| known.family() == family)
            {
                match known.state_in(round) {
                    BaselineState::Answers => answering += 1,
                    BaselineState::Silent => silent.push(known.clone()),
                    BaselineState::Excused => {}
                }
            }
            if silent.len() > answering {
                holding.extend(silent);
            }
        }
        holding
    }

    /// Returns the message that names the silent peers, if the rollout is held at this node.
    pub fn hold_message(&self) -> Option<String> {
        let name = |known: &KnownPeer| match known.node {
            Some(node) => format!("{} on {node}", known.range),
            None => known.range.to_string(),
        };
        if self.silent.is_empty() {
            return None;
        }
        Some(format!(
            "the rollout is held: peers that answered before this pod started are silent: {}",
            text::first_few(self.silent.iter().map(name))
        ))
    }
}

/// How a peer of the baseline counts in one round.
enum BaselineState {
    Answers,
    Silent,
    /// The peer counts for neither side, because its node is down or has left the cluster.
    Excused,
}

impl KnownPeer {
    fn family(&self) -> Family {
        Family::of(self.range.addr())
    }

    /// Decides how this peer counts in `round`.
    ///
    /// 1. A peer that is no longer listed is excused, since its node has left. But if its whole
    ///    address family has no peer left, it is silent.
    /// 2. A peer answers if it answers the packet sizes that it answered before.
    /// 3. A peer that answers nothing is excused if its node's address answered before, is still
    ///    known, and has fallen silent too.
    /// 4. Any other peer is silent.
    fn state_in(&self, round: &GateRound<'_>) -> BaselineState {
        let result = round
            .results
            .iter()
            .find(|result| result.peer.range == self.range);
        let Some(now) = result.map(|result| result.reach) else {
            return if round.families_without_peers.contains(&self.family()) {
                BaselineState::Silent
            } else {
                BaselineState::Excused
            };
        };
        let is_node_unknown = result.is_some_and(|result| result.peer.node.is_none());
        let answers_as_before = now.full || (now.small && !self.reach.full);
        let has_node_gone_down = self.reach.node && !now.node && !now.small && !is_node_unknown;

        if answers_as_before {
            BaselineState::Answers
        } else if has_node_gone_down {
            BaselineState::Excused
        } else {
            BaselineState::Silent
        }
    }
}
