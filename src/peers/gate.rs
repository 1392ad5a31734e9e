//! Opens, advances and closes the probation, keeps its file up to date, and says why a pod is
//! unready. The rules that decide a probation are in `probation/`.
//!
//! Nothing here returns an error. What cannot be done is logged, and the node passes.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Instant;

use serde::Serialize;

use super::list::{NoPeerList, PeerList};
use super::probation::{GateRound, NodeBefore, Probation, ProbationStage, Progress};
use super::probe::{PeerSurvey, probe_peers};
use super::revisions::PassedRevisions;
use crate::node::Node;
use crate::state::{Record, StateDir, WatcherPresence};
use crate::sys::{Digest, Pace, PublicText, Stamp, durable};

/// The file in the state dir that holds an open probation.
pub const PROBATION: &str = "probation.json";
/// The variable in which the manifests give the pod its label `controller-revision-hash`.
const POD_REVISION: &str = "POD_REVISION";

/// The watcher's side of the gate. It follows the probation that `install` has opened, and feeds it
/// rounds until it closes.
pub struct Gate {
    node: Arc<Node>,
    open: Option<OpenProbation>,
    /// The stamp of the probation's file as we last read or wrote it. The file is read only when
    /// its stamp changes, so a closed probation whose file cannot be removed stays closed.
    file_stamp: Option<Stamp>,
}

/// A probation and how far it has come. A round runs on a copy, so that it can have a thread.
#[derive(Clone)]
pub struct OpenProbation {
    probation: Probation,
    progress: Progress,
    /// When the watcher first saw the probation.
    since: Instant,
    /// Where the latest round found flanneld's subnet file, and the stamp that it had then.
    pub subnet_file: (Option<PathBuf>, Option<Digest>),
    /// Why the probation is over, once it is.
    end: Option<String>,
}

impl OpenProbation {
    /// Reads the node, and takes the probation a step further. `errors` gives the codes of the
    /// node's errors.
    pub fn run_round(
        mut self,
        node: &Node,
        record: Option<Record>,
        errors: &dyn Fn() -> Vec<String>,
    ) -> Self {
        let began = self.since.elapsed();
        let survey = PeerSurvey::take(node, record);
        let mut obstacle = survey.list.as_ref().err().cloned();
        let round = GateRound {
            began,
            subnet_stamp: survey.subnet_stamp,
            list: survey.list.as_ref().ok(),
            probe: &mut |peers| {
                let results = probe_peers(peers, Pace::Thorough);
                results.map_err(|error| obstacle = Some(error.into())).ok()
            },
            errors,
        };
        let stage = match survey.subnet_path {
            Some(_) => self.probation.advance(&mut self.progress, round),
            // No flanneld will ever be seen to start.
            None => ProbationStage::PassedUnchecked,
        };
        self.subnet_file = (survey.subnet_path, survey.subnet_stamp);
        self.end = match (stage, obstacle) {
            (ProbationStage::Open, _) => None,
            (ProbationStage::Passed, _) => Some("the peers answer".into()),
            (_, Some(reason)) => Some(format!("the peers cannot be checked: {reason}")),
            (_, None) => {
                Some("the node has no new error, and no peer is there to compare with".into())
            }
        };
        self
    }
}

impl Gate {
    pub fn new(node: Arc<Node>) -> Self {
        Self {
            node,
            open: None,
            file_stamp: None,
        }
    }

    /// Reads the probation's file if it has changed, and returns true if so.
    ///
    /// The probation is closed at once if it has nothing to compare, or if `is_enabled` is false
    /// because `peer-check` is not `gate`.
    pub fn reload(&mut self, is_enabled: bool) -> bool {
        let stamp = self.read_file_stamp();
        let is_new = stamp != self.file_stamp;
        if is_new {
            self.file_stamp = stamp;
            self.open = read_probation(&self.node).map(|probation| OpenProbation {
                probation,
                progress: Progress::default(),
                since: Instant::now(),
                subnet_file: (None, None),
                end: None,
            });
        }
        match self.probation() {
            Some(_) if !is_enabled => self.close("peer-check is not `gate`"),
            Some(probation) if !probation.has_something_to_compare() => {
                self.close("no peer answered before, as on a new or rebooted node, so there is nothing to compare");
            }
            _ => {}
        }
        is_new
    }

    /// Returns the open probation. The pod is unready while there is one.
    pub fn open(&self) -> Option<&OpenProbation> {
        self.open.as_ref()
    }

    fn probation(&self) -> Option<&Probation> {
        self.open.as_ref().map(|open| &open.probation)
    }

    /// Returns since when the probation has been waiting for flanneld to start, if it is.
    pub fn awaits_flanneld_since(&self) -> Option<Instant> {
        let open = self.open.as_ref()?;
        (!open.probation.has_flanneld_started()).then_some(open.since)
    }

    /// Takes over the outcome of a round. The probation is closed if it has ended. Otherwise what
    /// has changed is logged and written to the file.
    pub fn apply_round(&mut self, after: OpenProbation) {
        let Some(open) = &mut self.open else {
            return;
        };
        let before = std::mem::replace(open, after).probation;
        if let Some(reason) = open.end.clone() {
            return self.close(&reason);
        }
        if open.probation == before {
            return;
        }

        let hold = open.probation.hold_message();
        if let Some(message) = &hold
            && hold != before.hold_message()
        {
            tracing::warn!("{message}");
        }
        if let Err(error) = self.node.state.write_json(PROBATION, &open.probation) {
            tracing::warn!("{}", error.message);
        }
        self.file_stamp = self.read_file_stamp();
    }

    /// Notes that every probed peer answers. That proves the config of a node that has passed with
    /// nothing to compare.
    pub fn note_all_peers_answer(&self) {
        if self.open.is_none() {
            PassedRevisions::update(&self.node.state, |passed| passed.is_unproven = false);
        }
    }

    /// Returns why the rollout is held at this node and what would end that, if it is held.
    pub fn hold_message(&self) -> Option<PublicText> {
        self.probation()?.hold_message().map(PublicText::vetted)
    }

    /// Returns the code of the new error that holds the rollout, if one does.
    pub fn holding_error(&self) -> Option<&str> {
        self.probation()?.holding_error()
    }

    /// Returns why the gate keeps the pod unready, or `None` if no probation is open.
    pub fn unready_reason(&self) -> Option<PublicText> {
        if !self.probation()?.has_flanneld_started() {
            let reason = "on probation: waiting for flanneld, which has not started";
            return Some(PublicText::vetted(reason));
        }
        let checking = || PublicText::vetted("on probation: checking that the peers answer");
        Some(self.hold_message().unwrap_or_else(checking))
    }

    /// Logs `reason`, and ends the probation both in memory and in the state dir.
    fn close(&mut self, reason: &str) {
        tracing::info!("the probation is closed: {reason}");
        if let Some(OpenProbation { probation, .. }) = self.open.take() {
            let is_unproven = !probation.has_something_to_compare();
            let_pass(&self.node, probation.revision.as_ref(), is_unproven);
        }
        self.file_stamp = self.read_file_stamp();
    }

    /// Returns the current stamp of the probation's file, or `None` if it cannot be inspected.
    fn read_file_stamp(&self) -> Option<Stamp> {
        let metadata = self.node.state.dir().join(PROBATION).symlink_metadata();
        metadata.ok().map(|metadata| Stamp::of(&metadata))
    }
}

/// Probes the peers and opens a probation, unless this pod is an undo. `install` does this last,
/// while the old flanneld's tunnel is still in the kernel. `errors` gives the codes of the node's
/// errors.
pub fn open_probation(node: &Node, record: Option<Record>, errors: impl FnOnce() -> Vec<String>) {
    // An `install` that is run by hand inside the sidecar has the pod's variables, but no new
    // flanneld will follow it. So it must open no probation.
    if node.state.watcher_lock().presence() == WatcherPresence::InThisContainer {
        return;
    }

    let (earlier, revision) = (read_probation(node), pod_revision());
    let passed = PassedRevisions::read(&node.state);
    let on_probation = earlier.as_ref().map(|earlier| &earlier.revision);
    if let Some(revision) = &revision
        && passed.is_undo(revision, on_probation)
    {
        tracing::info!(
            "the rollout will not wait here: this pod goes back to a revision that has passed"
        );
        return let_pass(node, Some(revision), false);
    }

    let survey = PeerSurvey::take(node, record);
    let choose = |list: &PeerList| list.sample_of_other_paths(&[]);
    let log = |reason: &NoPeerList| tracing::info!("other nodes are not checked: {reason}");
    let probed = survey.probe(choose, Pace::Quick).inspect_err(log).ok();
    let is_comparable = probed.is_some() || matches!(survey.list, Err(NoPeerList::WireGuard));
    let before = NodeBefore {
        peers: probed.as_ref().map(|(list, results)| (*list, &results[..])),
        subnet_stamp: survey.subnet_stamp,
        errors: is_comparable.then(errors),
        is_unproven: passed.is_unproven,
    };
    let probation = Probation::open(earlier, before, revision);
    match node.state.write_json(PROBATION, &probation) {
        Ok(()) => tracing::info!(
            "opened a probation: {} peers must answer again once flanneld has started",
            probation.expected_count()
        ),
        Err(error) => tracing::warn!("the rollout will not wait here: {}", error.message),
    }
}

/// Lets the node pass without being judged. That ends a hold, if there is one.
pub fn skip_gate(node: &Node) {
    let earlier = read_probation(node);
    if earlier.as_ref().and_then(Probation::hold_message).is_some() {
        tracing::warn!("the hold at this node is released, so the rollout goes on");
    }
    let revision = pod_revision().or(earlier.and_then(|earlier| earlier.revision));
    let_pass(node, revision.as_ref(), false);
}

fn pod_revision() -> Option<String> {
    let hash = std::env::var(POD_REVISION).ok();
    hash.filter(|hash| !hash.is_empty())
}

/// Notes that `revision` has passed, and removes the probation's file.
fn let_pass(node: &Node, revision: Option<&String>, is_unproven: bool) {
    PassedRevisions::update(&node.state, |passed| {
        passed.note_pass(revision, is_unproven)
    });
    remove_probation(node);
}

/// Reads the open probation, if there is one. A probation that cannot be read is removed.
fn read_probation(node: &Node) -> Option<Probation> {
    node.state.read_json(PROBATION).unwrap_or_else(|error| {
        tracing::warn!("{}; the rollout will not wait at this node", error.message);
        remove_probation(node);
        None
    })
}

/// Removes the probation's file, if there is one. A failure is only logged.
fn remove_probation(node: &Node) {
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
    /// True if silent peers or a new error hold the rollout.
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
        Some(("Rollout", self.probation.clone()?))
    }
}

/// Says what an open probation waits for, while nothing holds it.
fn describe_open(probation: &Probation) -> String {
    let reason = if !probation.has_something_to_compare() {
        "its watcher has not started"
    } else if probation.has_flanneld_started() {
        "its peers are not yet checked"
    } else {
        "flanneld has not started"
    };
    format!("a probation is open: the new pod is not ready, because {reason}")
}
