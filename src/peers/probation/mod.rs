//! The rules of the gate, which stops a rollout at the first node that the change cuts off. This is
//! a pure state machine: the caller reads the files, sends the probes and keeps the time. `tests/`
//! runs it through simulated rollouts.
//!
//! 1. `install` opens a probation, unless the pod is an undo. It notes which peers answer, by which
//!    paths, and which errors the node has.
//! 2. Once flanneld has started and the paths have settled, the watcher asks those peers again, and
//!    some on each new path. An answer counts from then on, so rationed answers add up.
//! 3. The rollout is held while the node has a new error, or has lost more peers than it has gained
//!    in a way that points to the change.
//! 4. The pod is not ready while a probation is open. Only `install` opens one, so a pod that has
//!    passed stays ready.
//!
//! This file has the probation as it is stored, and its words. `progress.rs` gathers the evidence
//! of step 2, and `losses.rs` weighs it for step 3. Start at `Probation::advance`.

mod losses;
mod progress;
#[cfg(test)]
mod tests;

use std::fmt;
use std::net::IpAddr;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use super::DEFAULT_VXLAN_PORT;
use super::list::PeerList;
use super::peer::{PeerPath, PeerResult, Reachability};
use crate::sys::{Digest, Family, text};
pub use progress::{GateRound, ProbationStage, Progress};

/// The most peers that the message of a hold names, so that its advice is never cut off.
const MAX_NAMED: usize = 3;

/// An open probation, as it is stored in `probation.json`.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
pub struct Probation {
    /// The peers that answered by ICMP before this pod's flanneld started.
    baseline: Vec<KnownPeer>,
    /// The other peers that we know of. They are kept apart from `baseline`, since release 0.3.0
    /// would wait for ICMP from each peer there. They are those that were silent or answered only
    /// by TCP, and those that have since turned up on a new path.
    #[serde(default)]
    others: Vec<KnownPeer>,
    /// The stamp that the subnet file had before this pod's flanneld started.
    subnet_stamp: Option<Digest>,
    /// The silent peers that hold the rollout.
    silent: Vec<KnownPeer>,
    /// The codes of the node's errors before the change. It is `None` if the node could not be
    /// checked, or flanneld had not run since the boot. Most errors show only once it has.
    errors_before: Option<Vec<String>>,
    /// The codes of the errors that hold the rollout.
    #[serde(default)]
    new_errors: Vec<String>,
    /// What would end the hold.
    #[serde(default)]
    advice: Advice,
    /// The pod's `controller-revision-hash`, if it knows that.
    pub revision: Option<String>,
    /// True if the config that this pod replaces was never seen to reach all its peers.
    #[serde(default)]
    was_unproven: bool,
    /// True if the baseline was taken for another revision, which did not pass.
    #[serde(default)]
    is_second_attempt: bool,
    /// True if a pod before this one was held, and none has passed since.
    #[serde(default)]
    follows_hold: bool,
    /// The pods' MTU when the baseline was taken.
    mtu_before: Option<u32>,
    /// The pods' MTU when silent peers last held the rollout, if that was another one. It shows
    /// that the held pod had another back end.
    other_mtu_in_hold: Option<u32>,
    #[serde(default)]
    has_flanneld_started: bool,
}

/// A peer, as it was before the change.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
struct KnownPeer {
    range: IpNet,
    node: Option<IpAddr>,
    reach: Reachability,
    /// `None` if the peer was first seen after the change, on a new path. It is then taken to have
    /// answered by another.
    path: Option<PeerPath>,
}

/// What the operator can do about a hold. Its text ends the hold's message.
#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq, Serialize, strum::Display)]
#[serde(rename_all = "kebab-case")]
enum Advice {
    #[strum(to_string = "undo the rollout")]
    Undo,
    /// The tunnel has left the default port. An earlier net-conf.json may name none, and flanneld
    /// then keeps the link as it is.
    #[strum(
        to_string = "go back to a net-conf.json that names \"Port\": 8472 in its Backend, since flanneld otherwise keeps the new port"
    )]
    NameOldPort,
    /// This node's paths are as they were. Only the peers' paths to it can have changed.
    #[default]
    #[strum(
        to_string = "undo the rollout if it changed flanneld's --iface or --public-ip, and otherwise run `cni-installer doctor` on this node"
    )]
    Diagnose,
}

/// What `install` sees of the node, just before a new flanneld starts.
pub struct NodeBefore<'a> {
    /// The peers, and the results of those that were probed. `None` if they cannot be checked.
    pub peers: Option<(&'a PeerList, &'a [PeerResult])>,
    pub subnet_stamp: Option<Digest>,
    /// See `Probation::errors_before`.
    pub errors: Option<Vec<String>>,
    /// See `Probation::was_unproven`.
    pub is_unproven: bool,
}

impl Probation {
    /// Opens a probation for a pod of this `revision`.
    ///
    /// If an `earlier` probation is still open, the node is compared with the state before that
    /// one. So replacing a held pod does not let the node pass. A reboot gives every path anew, so
    /// after one that is done only if the node was held.
    pub fn open(earlier: Option<Self>, before: NodeBefore<'_>, revision: Option<String>) -> Self {
        let has_rebooted = before.subnet_stamp.is_none();
        let earlier = earlier.filter(|earlier| !has_rebooted || earlier.was_held());
        let follows_hold = earlier.as_ref().is_some_and(Self::was_held);
        let mut errors_before = before.errors;
        // An error that came with the earlier pod is still new.
        if let Some(older) = earlier
            .as_ref()
            .and_then(|earlier| earlier.errors_before.as_ref())
        {
            let errors = errors_before.get_or_insert_with(|| older.clone());
            errors.retain(|code| older.contains(code));
        }

        let probation = match earlier.filter(|earlier| earlier.expected_count() > 0) {
            Some(earlier) if revision.is_some() && revision == earlier.revision => earlier,
            Some(mut earlier) => {
                // What another revision did to the paths says nothing about this one.
                earlier.silent.clear();
                earlier.others.retain(|known| known.path.is_some());
                earlier.is_second_attempt = true;
                earlier
            }
            None => Self::with_peers(before.peers, before.is_unproven),
        };
        Self {
            subnet_stamp: before.subnet_stamp,
            errors_before,
            new_errors: Vec::new(),
            revision,
            follows_hold,
            has_flanneld_started: false,
            ..probation
        }
    }

    /// Returns true if this probation holds the rollout, or has taken over from one that did.
    fn was_held(&self) -> bool {
        self.follows_hold || self.hold_message().is_some()
    }

    fn with_peers(peers: Option<(&PeerList, &[PeerResult])>, was_unproven: bool) -> Self {
        let Some((list, results)) = peers else {
            return Self::default();
        };
        let known = results.iter().map(|result| KnownPeer {
            range: result.peer.range,
            node: result.peer.node,
            reach: result.reach,
            path: Some(list.path_to(&result.peer)),
        });
        let (baseline, others) = known.partition(|known| known.reach.small);
        Self {
            baseline,
            others,
            was_unproven,
            mtu_before: Some(list.mtu),
            ..Self::default()
        }
    }

    fn known_peers(&self) -> impl Iterator<Item = &KnownPeer> {
        self.baseline.iter().chain(&self.others)
    }

    /// Returns the number of peers that are expected to answer.
    pub fn expected_count(&self) -> usize {
        let expected = self.known_peers().filter(|known| known.is_expected());
        expected.count()
    }

    /// Returns false on a new or rebooted node, which has nothing to compare and passes at once.
    pub fn has_something_to_compare(&self) -> bool {
        self.errors_before.is_some() || self.expected_count() > 0
    }

    /// Returns true once the watcher has seen this pod's flanneld write its subnet file.
    pub fn has_flanneld_started(&self) -> bool {
        self.has_flanneld_started
    }

    /// Returns the code of the first new error, if such errors hold the rollout.
    pub fn holding_error(&self) -> Option<&str> {
        self.new_errors.first().map(String::as_str)
    }

    /// Returns why the rollout is held at this node and what would end that, if it is held.
    pub fn hold_message(&self) -> Option<String> {
        if !self.new_errors.is_empty() {
            return Some(format!(
                "the rollout is held: this node has an error that it did not have before this pod started: {}; {}",
                text::list(&self.new_errors),
                Advice::Undo
            ));
        }
        if self.silent.is_empty() {
            return None;
        }
        let mut peers = text::list(self.silent.iter().take(MAX_NAMED));
        if self.silent.len() > MAX_NAMED {
            peers += &format!(" and {} more", self.silent.len() - MAX_NAMED);
        }
        Some(format!(
            "the rollout is held: peers that answered before this pod started are silent: {peers}; {}",
            self.advice
        ))
    }

    /// Chooses the advice for the peers that are silent, by how their paths in `list` have changed.
    fn advice_for_silent(&self, list: &PeerList) -> Advice {
        let paths = |known: &KnownPeer| (known.path, known.path_in(list));
        let port = |path: Option<PeerPath>| path?.port;
        let mut advice = Advice::Diagnose;
        for (before, now) in self.silent.iter().map(paths) {
            let has_left_default_port = port(before) == Some(DEFAULT_VXLAN_PORT)
                && port(now).is_some_and(|port| port != DEFAULT_VXLAN_PORT);
            if has_left_default_port {
                return Advice::NameOldPort;
            }
            if before != now || self.mtu_before != Some(list.mtu) {
                advice = Advice::Undo;
            }
        }
        advice
    }
}

impl KnownPeer {
    fn family(&self) -> Family {
        Family::of(self.range.addr())
    }

    /// Returns true if the peer answered before the change, or is taken to have done so.
    fn is_expected(&self) -> bool {
        self.reach.answers() || self.path.is_none()
    }

    /// Returns the peer's present path, or `None` if it is no longer listed.
    fn path_in(&self, list: &PeerList) -> Option<PeerPath> {
        list.find(self.range).map(|peer| list.path_to(peer))
    }
}

impl fmt::Display for KnownPeer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.node {
            Some(node) => write!(f, "{} on {node}", self.range),
            None => self.range.fmt(f),
        }
    }
}
