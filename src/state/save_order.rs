//! Numbers the originals in the order in which they are saved, whatever the clock does.
//!
//! A number is the time in microseconds or, if that is no higher, one more than the highest so far.
//! Being times, they also compare with the mtimes that `older.rs` uses for items with no number.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::SystemTime;

/// Remembers the highest number, so that a run which saves thousands of files searches only once.
#[derive(Clone, Default)]
pub struct SaveOrder(Arc<Mutex<Option<u64>>>);

impl SaveOrder {
    /// `search` finds the highest number on the disk. The caller holds the node's lock.
    pub fn next(&self, search: impl FnOnce() -> u64) -> u64 {
        let mut highest = self.highest();
        let above_all = highest.unwrap_or_else(search).saturating_add(1);
        *highest.insert(above_all.max(number_of(SystemTime::now())))
    }

    /// Another process may have saved more while we did not hold the lock.
    pub fn forget(&self) {
        *self.highest() = None;
    }

    fn highest(&self) -> MutexGuard<'_, Option<u64>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

pub fn number_of(time: SystemTime) -> u64 {
    let elapsed = time
        .duration_since(SystemTime::UNIX_EPOCH)
        .unwrap_or_default();
    elapsed.as_micros().try_into().unwrap_or(u64::MAX)
}
