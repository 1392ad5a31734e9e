//! What the probes answer.

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use crate::sys::{PublicText, checkpoint};

/// One turn of the loop may write every plugin to a slow disk, so this is generous.
const STUCK_AFTER: Duration = Duration::from_secs(120);

pub struct Health(Mutex<HealthState>);

struct HealthState {
    busy_since: Option<Instant>,
    unready: Option<PublicText>,
}

impl Health {
    pub fn new() -> Self {
        Self(Mutex::new(HealthState {
            busy_since: None,
            unready: Some(PublicText::vetted("starting")),
        }))
    }

    /// A waiting loop is healthy however long it waits, so it need not wake to say so.
    pub fn set_busy(&self, is_busy: bool) {
        self.inner().busy_since = is_busy.then(Instant::now);
    }

    pub fn set_unready(&self, reason: Option<PublicText>) {
        self.inner().unready = reason;
    }

    pub fn stuck(&self) -> Option<PublicText> {
        let busy = self.inner().busy_since?.elapsed();
        (busy > checkpoint::period("stuck", STUCK_AFTER)).then(|| {
            PublicText::vetted(format!("the loop has been stuck for {} s", busy.as_secs()))
        })
    }

    pub fn unready(&self) -> Option<PublicText> {
        self.inner().unready.clone()
    }

    fn inner(&self) -> MutexGuard<'_, HealthState> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
