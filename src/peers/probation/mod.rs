//! The gate, which stops a rollout at the first node that loses its peers. It is a pure state
//! machine: the caller reads the files, sends the probes and keeps the time.
//!
//! 1. `install` opens a probation, whose baseline is what answered before flanneld started. If one
//!    is open already, its baseline stays.
//! 2. Answers count once flanneld has written its subnet file again. The probation passes after
//!    `SETTLE` of good ones, or at once if nothing answered before.
//! 3. A peer is silent if a size that answered before does not. It is excused if its node has
//!    fallen silent too, or if it has left the list. The node is held while most others are silent.
//! 4. The pod is not ready while a probation is open.
//! 5. Nothing else opens one, so a pod that has passed stays ready.

#[cfg(test)]
mod tests;

use std::net::IpAddr;
use std::time::Duration;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use super::peer::{PeerResult, Reachability};
use crate::sys::{Digest, Family, text};

/// From the start of the first good round to that of the last: five rounds, a second apart.
/// flanneld writes its subnet file before it has added any peer, so one round would prove little.
const SETTLE: Duration = Duration::from_secs(4);

#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub struct Probation {
    pub baseline: Vec<KnownPeer>,
    /// The stamp that the subnet file had before this pod's flanneld started.
    pub subnet_stamp: Option<Digest>,
    /// The peers for which the node is held, for `status` and `doctor` to show.
    pub silent: Vec<KnownPeer>,
}

#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub struct KnownPeer {
    pub range: IpNet,
    pub node: Option<IpAddr>,
    pub reach: Reachability,
}

/// What one round saw of the baseline's peers.
pub struct GateRound<'a> {
    /// Since any fixed moment, by a clock that is never set.
    pub began: Duration,
    /// As it was before the probes went out.
    pub subnet_stamp: Option<Digest>,
    /// Of those that are still listed.
    pub sightings: &'a [PeerResult],
    /// The families in which this node has pods, and lists no peer at all.
    pub without_peers: &'a [Family],
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ProbationStage {
    AwaitsFlanneld,
    /// The peers have answered since then.
    Settling(Duration),
    Held,
    Passed,
}

impl Probation {
    pub fn open(earlier: Option<Self>, seen: &[PeerResult], subnet_stamp: Option<Digest>) -> Self {
        let answering = seen.iter().filter(|it| it.reach.small).map(|it| KnownPeer {
            range: it.peer.range,
            node: it.peer.node,
            reach: it.reach,
        });
        // An empty baseline has nothing to keep: the pod ended before its watcher could close it.
        let kept = earlier.map(|it| it.baseline).filter(|it| !it.is_empty());
        Self {
            baseline: kept.unwrap_or_else(|| answering.collect()),
            subnet_stamp,
            silent: Vec::new(),
        }
    }

    /// Where a watcher starts.
    pub fn first_stage(&self) -> ProbationStage {
        if self.baseline.is_empty() {
            ProbationStage::Passed
        } else {
            ProbationStage::AwaitsFlanneld
        }
    }

    pub fn has_flanneld_started(&self, subnet_stamp: Option<Digest>) -> bool {
        subnet_stamp.is_some() && subnet_stamp != self.subnet_stamp
    }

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

    /// The silent peers of each address family in which they are the greater part.
    fn holding_peers(&self, round: &GateRound<'_>) -> Vec<KnownPeer> {
        let mut holding = Vec::new();
        for family in [Family::Ipv4, Family::Ipv6] {
            let (mut silent, mut answering) = (Vec::new(), 0);
            for known in self.baseline.iter().filter(|it| it.family() == family) {
                match known.standing(round) {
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

    /// Why the rollout is held here, if it is.
    pub fn hold(&self) -> Option<String> {
        let name = |it: &KnownPeer| match it.node {
            Some(node) => format!("{} on {node}", it.range),
            None => it.range.to_string(),
        };
        (!self.silent.is_empty()).then(|| {
            format!(
                "the rollout is held: peers that answered before this pod started are silent: {}",
                text::first_few(self.silent.iter().map(name))
            )
        })
    }
}

enum BaselineState {
    Answers,
    Silent,
    Excused,
}

impl KnownPeer {
    fn family(&self) -> Family {
        Family::of(self.range.addr())
    }

    fn standing(&self, round: &GateRound<'_>) -> BaselineState {
        let seen = round
            .sightings
            .iter()
            .find(|it| it.peer.range == self.range);
        let Some(now) = seen.map(|it| it.reach) else {
            return if round.without_peers.contains(&self.family()) {
                BaselineState::Silent
            } else {
                BaselineState::Excused
            };
        };
        let is_node_unknown = seen.is_some_and(|it| it.peer.node.is_none());

        if now.full || (now.small && !self.reach.full) {
            BaselineState::Answers
        } else if self.reach.node && !now.node && !now.small && !is_node_unknown {
            BaselineState::Excused
        } else {
            BaselineState::Silent
        }
    }
}
