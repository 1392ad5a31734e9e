//! One round of probes to the other nodes, for `install` and the watcher, and the opening of a
//! probation. The gate's rules are in `model/probation.rs`.
//!
//! Nothing here fails: what cannot be done is said, and the node passes.

use std::path::PathBuf;

use ipnet::IpNet;
use serde::Serialize;

use super::list::{self, NoPeerList, PeerList};
use super::peer::PeerResult;
use super::probation::Probation;
use super::probe;
use crate::node::{self, Analysis, Node, Observer, ProgramResults, StoredState};
use crate::state::{Backups, Record, StateDir, WatcherPresence};
use crate::sys::{Digest, Pace, durable};

/// The file in the state dir that holds an open probation.
pub const PROBATION: &str = "probation.json";

pub struct PeerRound {
    pub subnet_path: Option<PathBuf>,
    /// From before the tables were read.
    pub subnet_stamp: Option<Digest>,
    pub seen: Result<(PeerList, Vec<PeerResult>), NoPeerList>,
}

/// Probes the peers with these ranges, or else the next ones after this node.
pub fn run_round(
    node: &Node,
    record: Option<Record>,
    ranges: Option<&[IpNet]>,
    pace: Pace,
) -> PeerRound {
    let mut observer = Observer::new(
        node,
        StoredState::new(record, Backups::default()),
        ProgramResults::default(),
    );
    let subnet_path = observer
        .run_until_read(|it| list::subnet_path(&Analysis::of(it)))
        .ok()
        .flatten();
    let subnet_stamp = subnet_file_stamp(node, subnet_path.as_ref());

    let seen = observer
        .run_until_read(|it| list::list_peers(&Analysis::of(it)))
        .and_then(|listing| {
            let chosen = match ranges {
                Some(ranges) => listing
                    .peers
                    .iter()
                    .filter(|it| ranges.contains(&it.range))
                    .cloned()
                    .collect(),
                None => listing.to_probe(),
            };
            Ok((listing, probe::probe_peers(&chosen, pace)?))
        });
    PeerRound {
        subnet_path,
        subnet_stamp,
        seen,
    }
}

pub fn subnet_file_stamp(node: &Node, subnet_path: Option<&PathBuf>) -> Option<Digest> {
    Some(node::stat(&node.root, subnet_path?).ok()??.stamp)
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
pub fn read_probation(node: &Node) -> Option<Probation> {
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
