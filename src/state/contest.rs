//! Contests, which a watcher notes beside the record for `status` to show.

use std::path::Path;

use serde::{Deserialize, Serialize};

/// A file that another writer keeps reverting.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub struct Contest {
    pub path: String,
    pub difference: String,
    /// How often and how fast, and with what. Release 0.1.0 notes none of that.
    #[serde(default)]
    pub observed: String,
    pub rival: String,
    /// In Unix seconds. The note lapses then, even if its watcher has died.
    pub until: u64,
}

impl Contest {
    pub fn is_about(&self, path: &Path) -> bool {
        self.path == path.to_string_lossy()
    }
}
