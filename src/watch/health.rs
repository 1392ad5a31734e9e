//! What the probes answer.

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use crate::sys::checkpoint;

/// One turn of the loop may write every plugin to a slow disk, so this is generous.
const STUCK_AFTER: Duration = Duration::from_secs(120);

pub struct Health(Mutex<Inner>);

struct Inner {
    busy_since: Option<Instant>,
    unready: Option<String>,
}

impl Health {
    pub fn new() -> Self {
        Self(Mutex::new(Inner {
            busy_since: None,
            unready: Some("starting".into()),
        }))
    }

    /// A waiting loop is healthy however long it waits, so it need not wake to say so.
    pub fn set_busy(&self, is_busy: bool) {
        self.inner().busy_since = is_busy.then(Instant::now);
    }

    pub fn set_unready(&self, reason: Option<String>) {
        self.inner().unready = reason;
    }

    pub fn stuck(&self) -> Option<String> {
        let busy = self.inner().busy_since?.elapsed();
        (busy > checkpoint::period("stuck", STUCK_AFTER))
            .then(|| format!("the loop has been stuck for {} s", busy.as_secs()))
    }

    pub fn unready(&self) -> Option<String> {
        self.inner().unready.clone()
    }

    fn inner(&self) -> MutexGuard<'_, Inner> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
