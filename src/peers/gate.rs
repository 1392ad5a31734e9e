//! Keeps the probation's file and the gate's state machine in step, and says why a pod is unready.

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
/// One round may fail by chance, as while flanneld adds thousands of routes.
const MAX_FAILED_ROUNDS: u32 = 3;

pub struct Gate {
    node: Arc<Node>,
    epoch: Instant,
    open: Option<(Probation, ProbationStage)>,
    failed_rounds: u32,
    /// Of the file as we last read or wrote it. One that cannot be removed is not read again.
    stamp: Option<Stamp>,
}

impl Gate {
    pub fn new(node: Arc<Node>) -> Self {
        Self {
            node,
            epoch: Instant::now(),
            open: None,
            failed_rounds: 0,
            stamp: None,
        }
    }

    /// Follows the file and the mode. Returns whether `install` has opened a probation.
    pub fn follow(&mut self, is_enabled: bool) -> bool {
        let stamp = self.stamp_of_file();
        let is_new = stamp != self.stamp;
        if is_new {
            self.stamp = stamp;
            self.failed_rounds = 0;
            self.open = read_probation(&self.node).map(|it| {
                let stage = it.first_stage();
                (it, stage)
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

    pub fn is_open(&self) -> bool {
        self.open.is_some()
    }

    pub fn wants_round(&self, subnet_stamp: impl FnOnce() -> Option<Digest>) -> bool {
        self.open
            .as_ref()
            .is_some_and(|(it, _)| it.has_flanneld_started(subnet_stamp()))
    }

    pub fn ranges(&self) -> Vec<IpNet> {
        let baseline = self.open.iter().flat_map(|(it, _)| &it.baseline);
        baseline.map(|it| it.range).collect()
    }

    pub fn take_in(&mut self, measured: &PeerRound, began: Instant, is_of_baseline: bool) {
        let Some((probation, stage)) = &mut self.open else {
            return;
        };
        let (listing, sightings) = match &measured.seen {
            // No flanneld will ever be seen to start.
            Err(reason) if measured.subnet_path.is_none() => return self.give_up(reason),
            _ if !is_of_baseline => return,
            Ok(seen) => seen,
            Err(reason) => {
                self.failed_rounds += 1;
                if self.failed_rounds == MAX_FAILED_ROUNDS {
                    self.give_up(reason);
                }
                return;
            }
        };
        self.failed_rounds = 0;

        let held_before = probation.hold();
        let round = GateRound {
            began: began - self.epoch,
            subnet_stamp: measured.subnet_stamp,
            sightings,
            without_peers: &listing.families_without_peers(),
        };
        *stage = probation.advance(*stage, &round);
        if *stage == ProbationStage::Passed {
            return self.close("the peers answer");
        }
        if probation.hold() == held_before {
            return;
        }

        match probation.hold() {
            Some(hold) => tracing::warn!("{hold}; see `cni-installer doctor`"),
            None => tracing::info!("the peers answer again"),
        }
        if let Err(error) = self.node.state.write_json(PROBATION, probation) {
            tracing::warn!("{}", error.message);
        }
        self.stamp = self.stamp_of_file();
    }

    pub fn hold(&self) -> Option<PublicText> {
        self.open.as_ref()?.0.hold().map(PublicText::vetted)
    }

    pub fn unready(&self) -> Option<PublicText> {
        let reason = match self.open.as_ref()?.1 {
            ProbationStage::AwaitsFlanneld => {
                "on probation: waiting for flanneld to write its subnet file"
            }
            ProbationStage::Settling(_) | ProbationStage::Passed => {
                "on probation: the peers answer, and must do so for 5 s"
            }
            ProbationStage::Held => return self.hold(),
        };
        Some(PublicText::vetted(reason))
    }

    fn give_up(&mut self, reason: &NoPeerList) {
        self.close(&format!("the peers cannot be checked: {reason}"));
    }

    fn close(&mut self, reason: &str) {
        tracing::info!("the probation is closed: {reason}");
        close_probation(&self.node);
        self.open = None;
        self.stamp = self.stamp_of_file();
    }

    fn stamp_of_file(&self) -> Option<Stamp> {
        let metadata = self.node.state.dir().join(PROBATION).symlink_metadata();
        metadata.ok().map(|it| Stamp::of(&it))
    }
}

/// What `install` does last, while the old tunnel is still in the kernel.
pub fn open_probation(node: &Node, record: Option<Record>) {
    // Run by hand inside the sidecar, it has the pod's variables, and no new flanneld will follow.
    if node.state.presence().watcher() == WatcherPresence::InThisContainer {
        return;
    }

    let earlier = read_probation(node);
    let measured = run_round(node, record, None, Pace::Quick);
    let sightings = match &measured.seen {
        Ok((_, sightings)) => &sightings[..],
        Err(reason) => {
            tracing::info!("other nodes are not checked: {reason}");
            &[]
        }
    };
    let probation = Probation::open(earlier, sightings, measured.subnet_stamp);
    match node.state.write_json(PROBATION, &probation) {
        Ok(()) => tracing::info!(
            "opened a probation: {} peers must answer again once flanneld has started",
            probation.baseline.len()
        ),
        Err(error) => tracing::warn!("no probation is opened: {}", error.message),
    }
}

/// One that cannot be read is closed.
fn read_probation(node: &Node) -> Option<Probation> {
    node.state.read_json(PROBATION).unwrap_or_else(|error| {
        tracing::warn!("{}; the node passes without that probation", error.message);
        close_probation(node);
        None
    })
}

pub fn close_probation(node: &Node) {
    let path = node.state.dir().join(PROBATION);
    if path.symlink_metadata().is_err() {
        return;
    }
    // An empty directory in its place goes too, or no probation could be opened again.
    durable::remove_if_empty(std::slice::from_ref(&path));
    if let Err(error) = durable::remove(&path) {
        tracing::warn!("{}", error.message);
    }
}

/// Whether a rollout waits at this node. That is no fault of the node, so it decides no exit
/// status. The fields are public JSON, of both `status` and `doctor`.
#[derive(Default, Serialize)]
pub struct GateStatus {
    pub probation: Option<String>,
    pub held: bool,
}

impl GateStatus {
    /// A probation that cannot be read counts as none, as it does for `install` and the watcher.
    pub fn read(state: &StateDir) -> Self {
        let probation: Option<Probation> = state.read_json(PROBATION).ok().flatten();
        let hold = probation.as_ref().and_then(Probation::hold);
        Self {
            held: hold.is_some(),
            probation: hold.or(probation.as_ref().map(describe_open)),
        }
    }

    /// The label and the sentence with which `status` and `doctor` print an open probation.
    pub fn line(&self) -> Option<(&'static str, String)> {
        let mut text = self.probation.clone()?;
        if self.held {
            text += "; undo the rollout, or mend the path to them";
        }
        Some(("Rollout", text))
    }
}

fn describe_open(probation: &Probation) -> String {
    let awaited = match probation.baseline.len() {
        0 => "its watcher has started".into(),
        1 => "1 peer answers again".into(),
        count => format!("{count} peers answer again"),
    };
    format!("a probation is open: the new pod is not ready until {awaited}")
}
