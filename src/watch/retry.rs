//! When to try again after a failure.

use std::time::{Duration, Instant};

use crate::download;

pub struct Retry {
    longest: Duration,
    waits: Option<backon::ExponentialBackoff>,
    pub due: Option<Instant>,
}

impl Retry {
    pub fn up_to(longest: Duration) -> Self {
        Self {
            longest,
            waits: None,
            due: None,
        }
    }

    pub fn failed(&mut self) {
        let waits = self
            .waits
            .get_or_insert_with(|| download::backoff(Duration::from_millis(500), self.longest));
        self.due = Some(Instant::now() + waits.next().unwrap_or(self.longest));
    }

    pub fn reset(&mut self) {
        *self = Self::up_to(self.longest);
    }

    pub fn is_waiting(&self) -> bool {
        self.due.is_some_and(|due| Instant::now() < due)
    }
}
