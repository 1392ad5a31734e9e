//! What is kept beside the record, because it changes without a new generation.

use std::path::Path;
use std::time::SystemTime;

use serde::{Deserialize, Serialize};
use serde_json::Value;

/// An entry that someone else added to our conflist, and its place.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub struct Chained {
    pub entry: Value,
    /// The type of the entry of ours that follows it, and which one of that type, from 0.
    pub before: Option<(String, usize)>,
}

/// A file that another writer keeps reverting.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub struct Contest {
    pub path: String,
    pub difference: String,
    pub rival: String,
    /// In Unix seconds. The note lapses then, even if its watcher has died.
    pub until: u64,
}

impl Contest {
    pub fn is_about(&self, path: &Path) -> bool {
        self.path == path.to_string_lossy()
    }
}

pub fn unix_time() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs()
}
