//! What the loop shares with the other threads.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use sd_notify::{NotifyState, notify};
use tokio::sync::watch;

use super::kubernetes::{NodeAnnotations, NodeCondition};
use super::metrics::Metrics;
use crate::sys::{PublicText, checkpoint};

pub struct Shared {
    pub inbox: Inbox,
    pub health: Health,
    pub metrics: Metrics,
    pub systemd: Systemd,
    pub applied: watch::Sender<Option<NodeAnnotations>>,
    pub condition: watch::Sender<Option<NodeCondition>>,
}

impl Shared {
    pub fn new() -> Self {
        Self {
            inbox: Inbox::default(),
            health: Health::new(),
            metrics: Metrics::new(),
            systemd: Systemd::default(),
            applied: watch::Sender::new(None),
            condition: watch::Sender::new(None),
        }
    }
}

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

#[derive(Default)]
pub struct Systemd {
    has_started: AtomicBool,
    status: Mutex<PublicText>,
}

impl Systemd {
    /// Lets boot go on.
    pub fn started(&self) {
        if !self.has_started.swap(true, Ordering::Relaxed) {
            tell(NotifyState::Ready);
        }
    }

    pub fn status(&self, text: PublicText) {
        let mut status = self.status.lock().unwrap_or_else(PoisonError::into_inner);
        if *status != text {
            tell(NotifyState::Status(&text.to_string()));
            *status = text;
        }
    }

    pub fn feed_watchdog(&self) {
        tell(NotifyState::Watchdog);
    }
}

/// If systemd does not hear, it acts on its own time-outs.
fn tell(state: NotifyState<'_>) {
    let _ = notify(&[state]);
}
