//! Tells a plugin that has only just gone from one that is gone for good.
//!
//! Another installer may delete its plugin and write it anew a moment later. Its config must not be
//! retired in between. Only a process that has seen the plugin before can tell, so this helps the
//! watcher and not a single `install`.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use crate::sys::checkpoint;

/// How long a plugin may be gone before it counts as uninstalled.
const PATIENCE: Duration = Duration::from_secs(30);

/// The plugins that this process has seen, each with the end of our patience if it has gone since.
#[derive(Default)]
pub struct PluginAbsences(Mutex<BTreeMap<PathBuf, Option<Instant>>>);

impl PluginAbsences {
    /// Notes whether the plugin at `path` is there now. Returns true if it is, or was until lately.
    pub fn note(&self, path: &Path, is_there: bool) -> bool {
        let mut seen = self.seen();
        if is_there {
            seen.insert(path.into(), None);
            return true;
        }
        let Some(deadline) = seen.get_mut(path) else {
            return false;
        };
        let now = Instant::now();
        now < *deadline.get_or_insert(now + checkpoint::period("absence", PATIENCE))
    }

    /// Returns when the next plugin that has gone will count as uninstalled.
    pub fn next_deadline(&self) -> Option<Instant> {
        let now = Instant::now();
        let seen = self.seen();
        seen.values()
            .flatten()
            .copied()
            .filter(|deadline| *deadline > now)
            .min()
    }

    fn seen(&self) -> MutexGuard<'_, BTreeMap<PathBuf, Option<Instant>>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
