//! Opens, advances and closes the probation, keeps its file up to date, and says why a pod is
//! unready. The rules that decide a probation are in `probation/`.
//!
//! Nothing here returns an error. What cannot be done is logged, and the node passes.

use std::sync::Arc;
use std::time::Instant;

use ipnet::IpNet;
use serde::Serialize;

use super::list::NoPeerList;
use super::probation::{GateRound, Probation, ProbationStage};
use super::probe::{PeerRound, run_round};
use crate::node::Node;
use crate::state::{Record, StateDir, WatcherPresence};
use crate::sys::{Digest, Pace, PublicText, Stamp, durable};

/// The file in the state dir that holds an open probation.
pub const PROBATION: &str = "probation.json";
/// After this many failed rounds in a row, the gate gives up and lets the node pass. A single round
/// may fail by chance, as while flanneld adds thousands of routes.
const MAX_FAILED_ROUNDS: u32 = 3;

/// The watcher's side of the gate. It follows the probation that `install` has opened, and feeds it
/// rounds until it closes.
pub struct Gate {
    node: Arc<Node>,
    /// The moment from which the rounds' start times are measured.
    created: Instant,
    /// The open probation and how far it has come, or `None` if there is none.
    open: Option<(Probation, ProbationStage)>,
    /// How many rounds in a row have failed.
    failed_rounds: u32,
    /// The stamp of the probation's file as we last read or wrote it. The file is read only when
    /// its stamp changes, so a closed probation whose file cannot be removed stays closed.
    file_stamp: Option<Stamp>,
}

impl Gate {
    pub fn new(node: Arc<Node>) -> Self {
        Self {
            node,
            created: Instant::now(),
            open: None,
            failed_rounds: 0,
            file_stamp: None,
        }
    }

    /// Reads the probation's file if it has changed, and returns true if a new probation is open.
    ///
    /// The probation is closed at once if its baseline is empty, or if `is_enabled` is false
    /// because `peer-check` is not `gate`.
    pub fn reload(&mut self, is_enabled: bool) -> bool {
        let stamp = self.read_file_stamp();
        let is_new = stamp != self.file_stamp;
        if is_new {
            self.file_stamp = stamp;
            self.failed_rounds = 0;
            self.open = read_probation(&self.node).map(|probation| {
                let stage = probation.first_stage();
                (probation, stage)
            });
        }
        match &self.open {
            Some(_) if !is_enabled => self.close("peer-check is not `gate`"),
            Some((_, ProbationStage::Passed)) => {
                self.close("no peer answered before, as on a new or rebooted node, so there is nothing to compare");
            }
            _ => {}
        }
        is_new && self.is_open()
    }

    /// Returns true while a probation is open, and the pod is therefore unready.
    pub fn is_open(&self) -> bool {
        self.open.is_some()
    }

    /// Returns true if a probation is open and flanneld has started, so that a round would count.
    /// `subnet_stamp` reads the current stamp of flanneld's subnet file.
    pub fn wants_round(&self, subnet_stamp: impl FnOnce() -> Option<Digest>) -> bool {
        self.open
            .as_ref()
            .is_some_and(|(probation, _)| probation.has_flanneld_started(subnet_stamp()))
    }

    /// Returns the pod ranges of the baseline's peers, which a round for the gate must probe.
    pub fn baseline_ranges(&self) -> Vec<IpNet> {
        let baseline = self
            .open
            .iter()
            .flat_map(|(probation, _)| &probation.baseline);
        baseline.map(|peer| peer.range).collect()
    }

    /// Advances the open probation by a finished round, which started at `began`.
    ///
    /// 1. If the round found no subnet file to wait for, the probation is closed.
    /// 2. Otherwise the round counts only if it `probed_baseline`, and not the usual choice of
    ///    peers.
    /// 3. The probation is closed when it passes, or after `MAX_FAILED_ROUNDS` failed rounds.
    /// 4. If the reason for holding the rollout has changed, it is logged and written to the file.
    pub fn apply_round(&mut self, round: &PeerRound, began: Instant, probed_baseline: bool) {
        let Some((probation, stage)) = &mut self.open else {
            return;
        };
        let (peer_list, results) = match &round.outcome {
            // No flanneld will ever be seen to start.
            Err(reason) if round.subnet_path.is_none() => return self.give_up(reason),
            _ if !probed_baseline => return,
            Ok(results) => results,
            Err(reason) => {
                self.failed_rounds += 1;
                if self.failed_rounds == MAX_FAILED_ROUNDS {
                    self.give_up(reason);
                }
                return;
            }
        };
        self.failed_rounds = 0;

        let hold_before = probation.hold_message();
        let gate_round = GateRound {
            began: began - self.created,
            subnet_stamp: round.subnet_stamp,
            results,
            families_without_peers: &peer_list.families_without_peers(),
        };
        *stage = probation.advance(*stage, &gate_round);
        if *stage == ProbationStage::Passed {
            return self.close("the peers answer");
        }
        if probation.hold_message() == hold_before {
            return;
        }

        match probation.hold_message() {
            Some(hold) => tracing::warn!("{hold}; see `cni-installer doctor`"),
            None => tracing::info!("the peers answer again"),
        }
        if let Err(error) = self.node.state.write_json(PROBATION, probation) {
            tracing::warn!("{}", error.message);
        }
        self.file_stamp = self.read_file_stamp();
    }

    /// Returns the message that names the silent peers, if the rollout is held at this node.
    pub fn hold_message(&self) -> Option<PublicText> {
        let (probation, _) = self.open.as_ref()?;
        probation.hold_message().map(PublicText::vetted)
    }

    /// Returns why the gate keeps the pod unready, or `None` if no probation is open.
    pub fn unready_reason(&self) -> Option<PublicText> {
        let (_, stage) = self.open.as_ref()?;
        let reason = match stage {
            ProbationStage::AwaitsFlanneld => {
                "on probation: waiting for flanneld to write its subnet file"
            }
            ProbationStage::Settling(_) | ProbationStage::Passed => {
                "on probation: the peers answer, and must do so for 5 s"
            }
            ProbationStage::Held => return self.hold_message(),
        };
        Some(PublicText::vetted(reason))
    }

    /// Closes the probation because the peers cannot be checked, which lets the node pass.
    fn give_up(&mut self, reason: &NoPeerList) {
        self.close(&format!("the peers cannot be checked: {reason}"));
    }

    /// Logs `reason`, and ends the probation both in memory and in the state dir.
    fn close(&mut self, reason: &str) {
        tracing::info!("the probation is closed: {reason}");
        close_probation(&self.node);
        self.open = None;
        self.file_stamp = self.read_file_stamp();
    }

    /// Returns the current stamp of the probation's file, or `None` if it cannot be inspected.
    fn read_file_stamp(&self) -> Option<Stamp> {
        let metadata = self.node.state.dir().join(PROBATION).symlink_metadata();
        metadata.ok().map(|metadata| Stamp::of(&metadata))
    }
}

/// Probes the peers, and writes a probation whose baseline is those that answer. `install` does
/// this last, while the old flanneld's tunnel is still in the kernel.
pub fn open_probation(node: &Node, record: Option<Record>) {
    // An `install` that is run by hand inside the sidecar has the pod's variables, but no new
    // flanneld will follow it. So it must open no probation.
    if node.state.watcher_lock().presence() == WatcherPresence::InThisContainer {
        return;
    }

    let earlier = read_probation(node);
    let round = run_round(node, record, None, Pace::Quick);
    let results = match &round.outcome {
        Ok((_, results)) => &results[..],
        Err(reason) => {
            tracing::info!("other nodes are not checked: {reason}");
            &[]
        }
    };
    let probation = Probation::open(earlier, results, round.subnet_stamp);
    match node.state.write_json(PROBATION, &probation) {
        Ok(()) => tracing::info!(
            "opened a probation: {} peers must answer again once flanneld has started",
            probation.baseline.len()
        ),
        Err(error) => tracing::warn!("no probation is opened: {}", error.message),
    }
}

/// Reads the open probation, if there is one. A probation that cannot be read is closed.
fn read_probation(node: &Node) -> Option<Probation> {
    node.state.read_json(PROBATION).unwrap_or_else(|error| {
        tracing::warn!("{}; the node passes without that probation", error.message);
        close_probation(node);
        None
    })
}

/// Removes the probation's file, if there is one. A failure is only logged.
pub fn close_probation(node: &Node) {
    let path = node.state.dir().join(PROBATION);
    if path.symlink_metadata().is_err() {
        return;
    }
    // Also remove an empty directory in the file's place, which would block every later probation.
    durable::remove_if_empty(std::slice::from_ref(&path));
    if let Err(error) = durable::remove(&path) {
        tracing::warn!("{}", error.message);
    }
}

/// Says whether a rollout waits at this node. Waiting is no fault of the node, so it decides no
/// exit status. The fields are public JSON, of both `status` and `doctor`.
#[derive(Default, Serialize)]
pub struct GateStatus {
    /// A sentence about the open probation, or `None` if there is none.
    pub probation: Option<String>,
    /// True if silent peers hold the rollout.
    pub held: bool,
}

impl GateStatus {
    /// Reads the status from the probation's file. A probation that cannot be read counts as none,
    /// as it does for `install` and the watcher.
    pub fn read(state: &StateDir) -> Self {
        let probation: Option<Probation> = state.read_json(PROBATION).ok().flatten();
        let hold = probation.as_ref().and_then(Probation::hold_message);
        Self {
            held: hold.is_some(),
            probation: hold.or(probation.as_ref().map(describe_open)),
        }
    }

    /// Returns the label and the sentence with which `status` and `doctor` print an open probation.
    pub fn line(&self) -> Option<(&'static str, String)> {
        let mut text = self.probation.clone()?;
        if self.held {
            text += "; undo the rollout, or mend the path to them";
        }
        Some(("Rollout", text))
    }
}

/// Says what an open probation waits for, while no silent peer holds it.
fn describe_open(probation: &Probation) -> String {
    let awaited = match probation.baseline.len() {
        0 => "its watcher has started".into(),
        1 => "1 peer answers again".into(),
        count => format!("{count} peers answer again"),
    };
    format!("a probation is open: the new pod is not ready until {awaited}")
}
