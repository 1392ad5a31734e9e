//! Everything that wakes the loop. Cues merge, so a flood of events takes no memory.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

/// A burst of events has ended after this much quiet.
const QUIET: Duration = Duration::from_millis(10);
const LONGEST_BURST: Duration = Duration::from_millis(100);
const MOST_PATHS: usize = 2048;

#[derive(Default)]
pub struct Cues {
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
    cues: Mutex<Cues>,
    arrived: Condvar,
}

impl Inbox {
    pub fn post(&self, note: impl FnOnce(&mut Cues)) {
        let mut cues = self.lock();
        note(&mut cues);
        if cues.touched.len() > MOST_PATHS {
            (cues.touched, cues.writing, cues.overflow) = (BTreeSet::new(), BTreeMap::new(), true);
        }
        if cues.last.replace(Instant::now()).is_none() {
            self.arrived.notify_one();
        }
    }

    /// Waits for a cue or the deadline. It lets a burst end, so that we do not repair what a
    /// program is still in the middle of.
    pub fn take(&self, deadline: Instant) -> Cues {
        let wait = deadline.saturating_duration_since(Instant::now());
        drop(self.arrived.wait_timeout_while(self.lock(), wait, |cues| cues.last.is_none()));
        let start = Instant::now();
        loop {
            let mut cues = self.lock();
            let rest = cues
                .last
                .filter(|_| !cues.touched.is_empty() && start.elapsed() < LONGEST_BURST)
                .and_then(|last| QUIET.checked_sub(last.elapsed()));
            let Some(rest) = rest else { return std::mem::take(&mut cues) };
            drop(cues);
            std::thread::sleep(rest);
        }
    }

    fn lock(&self) -> MutexGuard<'_, Cues> {
        self.cues.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
