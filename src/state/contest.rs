//! Contests, which a watcher notes beside the record for `status` to show.

use std::path::Path;

use serde::{Deserialize, Serialize};

/// No watcher notes a contest for longer than this many seconds.
pub const LONGEST_NOTE: u64 = 120;

/// A file that another writer keeps reverting.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub struct Contest {
    pub path: String,
    pub difference: String,
    /// How often and how fast the file was reverted, and with what. It may be empty.
    #[serde(default)]
    pub observed: String,
    pub rival: String,
    /// In Unix seconds. The note lapses then, even if its watcher has died.
    pub until: u64,
}

impl Contest {
    /// A note that reaches too far ahead is from before the clock was set back, and would outlive
    /// its watcher by as much. If the fight goes on, the next repair writes it anew.
    pub fn is_current(&self, now: u64) -> bool {
        now < self.until && self.until - now <= LONGEST_NOTE
    }

    pub fn is_about(&self, path: &Path) -> bool {
        self.path == path.to_string_lossy()
    }
}
