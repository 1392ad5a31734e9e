//! Remembers which revisions of the DaemonSet have passed the gate on this node, so that a return
//! to one of them is known for an undo.

use serde::{Deserialize, Serialize};

use crate::state::StateDir;

const FILE: &str = "revisions.json";
/// A DaemonSet keeps this many old revisions by default.
const MAX_KEPT: usize = 10;

/// The revisions that have passed, as they are stored in `revisions.json`.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
pub struct PassedRevisions {
    /// The pods' `controller-revision-hash` labels, oldest first.
    hashes: Vec<String>,
    /// True if the last pod passed with nothing to compare, as on a new node, and has not reached
    /// all its peers since.
    pub is_unproven: bool,
}

impl PassedRevisions {
    /// Reads the list. One that cannot be read counts as empty.
    pub fn read(state: &StateDir) -> Self {
        state.read_json(FILE).ok().flatten().unwrap_or_default()
    }

    /// Lets `change` alter the stored list, and writes it if it differs. A failure is only logged.
    pub fn update(state: &StateDir, change: impl FnOnce(&mut Self)) {
        let before = Self::read(state);
        let mut after = before.clone();
        change(&mut after);
        if after != before
            && let Err(error) = state.write_json(FILE, &after)
        {
            tracing::warn!("{}", error.message);
        }
    }

    /// Returns true if a pod of `revision` goes back to one that has passed. A mere restart is no
    /// undo, since flanneld may read an edited ConfigMap.
    ///
    /// `on_probation` is the revision of the previous pod, if that pod has not passed.
    pub fn is_undo(&self, revision: &String, on_probation: Option<&Option<String>>) -> bool {
        let previous = on_probation.map_or(self.hashes.last(), Option::as_ref);
        self.hashes.contains(revision) && previous != Some(revision)
    }

    /// Notes that a pod has passed. An undo forgets the later revisions, so that one which is
    /// rolled out again is judged again.
    pub fn note_pass(&mut self, revision: Option<&String>, is_unproven: bool) {
        self.is_unproven = is_unproven;
        let Some(revision) = revision else {
            return;
        };
        if let Some(index) = self.hashes.iter().position(|hash| hash == revision) {
            self.hashes.truncate(index);
        }
        self.hashes.push(revision.clone());
        let excess = self.hashes.len().saturating_sub(MAX_KEPT + 1);
        self.hashes.drain(..excess);
    }
}
