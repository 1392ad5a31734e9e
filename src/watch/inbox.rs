//! Everything that wakes the loop. Events merge, so a flood of events takes no memory.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

/// A burst of events has ended after this much quiet.
const QUIET: Duration = Duration::from_millis(5);
const LONGEST_BURST: Duration = Duration::from_millis(100);
const MAX_PATHS: usize = 2048;

#[derive(Default)]
pub struct Events {
    pub stop: bool,
    /// SIGHUP.
    pub reload: bool,
    /// Events were lost, so nothing remembered about files or watches holds.
    pub overflow: bool,
    /// A watched directory, or the way to it, changed.
    pub rewatch: bool,
    /// A file was deleted, perhaps as the first of many.
    pub has_removals: bool,
    pub touched: BTreeSet<PathBuf>,
    /// Whether each file is open for writing, by its latest event.
    pub writing: BTreeMap<PathBuf, bool>,
    last: Option<Instant>,
}

#[derive(Default)]
pub struct Inbox {
    events: Mutex<Events>,
    arrived: Condvar,
}

impl Inbox {
    pub fn post(&self, note: impl FnOnce(&mut Events)) {
        let mut events = self.lock();
        note(&mut events);
        if events.touched.len() > MAX_PATHS {
            events.touched.clear();
            events.writing.clear();
            events.overflow = true;
        }
        if events.last.replace(Instant::now()).is_none() {
            self.arrived.notify_one();
        }
    }

    /// Has the loop take another turn.
    pub fn wake(&self) {
        self.post(|_| {});
    }

    /// Waits for an event or the deadline. It lets a burst end, so that we do not repair what a
    /// program is still in the middle of.
    pub fn take(&self, deadline: Instant) -> Events {
        let wait = deadline.saturating_duration_since(Instant::now());
        drop(
            self.arrived
                .wait_timeout_while(self.lock(), wait, |events| events.last.is_none()),
        );
        let start = Instant::now();
        loop {
            let mut events = self.lock();
            let rest = events
                .last
                .map_or(Duration::ZERO, |last| QUIET.saturating_sub(last.elapsed()));
            if rest.is_zero() || events.touched.is_empty() || start.elapsed() >= LONGEST_BURST {
                return std::mem::take(&mut events);
            }
            drop(events);
            std::thread::sleep(rest);
        }
    }

    fn lock(&self) -> MutexGuard<'_, Events> {
        self.events.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
