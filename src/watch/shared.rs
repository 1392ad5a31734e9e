//! The state that the loop shares with the other threads: the inbox of events that wake it, the
//! answers of the health probes, and what systemd has been told.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use sd_notify::{NotifyState, notify};
use tokio::sync::watch;

use super::events::PodEvent;
use super::kubernetes::{NodeAnnotations, NodeCondition};
use super::metrics::Metrics;
use crate::sys::{PublicText, checkpoint};

/// Everything that the loop, its jobs, the inotify thread and the service thread have in common.
pub struct Shared {
    pub inbox: Inbox,
    pub health: Health,
    pub metrics: Metrics,
    pub systemd: Systemd,
    /// The annotations that the Node should have. `None` means that there is nothing to send.
    pub annotations: watch::Sender<Option<NodeAnnotations>>,
    /// The condition that the Node should have. It is `None` until a first state has lasted.
    pub condition: watch::Sender<Option<NodeCondition>>,
    /// The Event that says why the latest settings are refused, while they are.
    pub refusal_event: watch::Sender<Option<PodEvent>>,
    /// The latest Event of the gate.
    pub gate_event: watch::Sender<Option<PodEvent>>,
}

impl Shared {
    pub fn new() -> Self {
        Self {
            inbox: Inbox::default(),
            health: Health::new(),
            metrics: Metrics::new(),
            systemd: Systemd::default(),
            annotations: watch::Sender::new(None),
            condition: watch::Sender::new(None),
            refusal_event: watch::Sender::new(None),
            gate_event: watch::Sender::new(None),
        }
    }
}

/// A burst of file events has ended after this much quiet.
const QUIET: Duration = Duration::from_millis(5);
/// The longest that the loop waits for a burst to end.
const LONGEST_BURST: Duration = Duration::from_millis(100);
/// With more touched paths than this, the inbox drops them and reports an overflow.
const MAX_PATHS: usize = 2048;

/// What has happened since the loop's last turn. Events merge, so a flood of them takes no more
/// memory than a few.
#[derive(Default)]
pub struct Events {
    /// SIGTERM or SIGINT has arrived.
    pub stop: bool,
    /// SIGHUP has arrived.
    pub reload: bool,
    /// Events were lost, so nothing that is remembered about files or watches can be trusted.
    pub overflow: bool,
    /// A watched directory was removed or renamed, so all watches must be set up again.
    pub rewatch: bool,
    /// A file was deleted, perhaps as the first of many.
    pub has_removals: bool,
    /// The real paths for which inotify has reported an event.
    pub touched: BTreeSet<PathBuf>,
    /// Whether each file is open for writing, by its latest event.
    pub writing: BTreeMap<PathBuf, bool>,
    /// When the latest event arrived, or `None` if none has.
    last_arrival: Option<Instant>,
}

/// Collects events from the other threads until the loop takes them.
#[derive(Default)]
pub struct Inbox {
    events: Mutex<Events>,
    arrived: Condvar,
}

impl Inbox {
    /// Lets `update` add to the pending events, and wakes the loop.
    pub fn post(&self, update: impl FnOnce(&mut Events)) {
        let mut events = self.lock();
        update(&mut events);
        if events.touched.len() > MAX_PATHS {
            events.touched.clear();
            events.writing.clear();
            events.overflow = true;
        }
        if events.last_arrival.replace(Instant::now()).is_none() {
            self.arrived.notify_one();
        }
    }

    /// Makes the loop take another turn, without reporting any event.
    pub fn wake(&self) {
        self.post(|_| {});
    }

    /// Waits for an event or the deadline, and takes all pending events out of the inbox.
    ///
    /// A burst of file events is given time to end, so that we do not repair what a program is
    /// still in the middle of changing.
    pub fn wait_for_events(&self, deadline: Instant) -> Events {
        let wait = deadline.saturating_duration_since(Instant::now());
        drop(
            self.arrived
                .wait_timeout_while(self.lock(), wait, |events| events.last_arrival.is_none()),
        );
        let start = Instant::now();
        loop {
            let mut events = self.lock();
            let quiet_left = events.last_arrival.map_or(Duration::ZERO, |last_arrival| {
                QUIET.saturating_sub(last_arrival.elapsed())
            });
            let is_burst_over = quiet_left.is_zero()
                || events.touched.is_empty()
                || start.elapsed() >= LONGEST_BURST;
            if is_burst_over {
                return std::mem::take(&mut events);
            }
            drop(events);
            std::thread::sleep(quiet_left);
        }
    }

    fn lock(&self) -> MutexGuard<'_, Events> {
        self.events.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// The loop counts as stuck once one turn has taken this long. A turn may write every plugin to a
/// slow disk, so the limit is generous.
const STUCK_AFTER: Duration = Duration::from_secs(120);

/// What `/healthz` and `/readyz` answer.
pub struct Health(Mutex<HealthState>);

struct HealthState {
    /// When the current turn began, or `None` while the loop waits for events.
    busy_since: Option<Instant>,
    /// Why the watcher is not ready, or `None` if it is.
    unready: Option<PublicText>,
}

impl Health {
    pub fn new() -> Self {
        Self(Mutex::new(HealthState {
            busy_since: None,
            unready: Some(PublicText::vetted("starting")),
        }))
    }

    /// Records that a turn begins or has ended. A loop that waits for events is healthy however
    /// long it waits, so it need not wake up to prove that it is alive.
    pub fn set_busy(&self, is_busy: bool) {
        self.lock().busy_since = is_busy.then(Instant::now);
    }

    pub fn set_unready(&self, reason: Option<PublicText>) {
        self.lock().unready = reason;
    }

    /// Returns a message if the current turn has taken longer than `STUCK_AFTER`.
    pub fn stuck_reason(&self) -> Option<PublicText> {
        let busy = self.lock().busy_since?.elapsed();
        (busy > checkpoint::period("stuck", STUCK_AFTER)).then(|| {
            PublicText::vetted(format!("the loop has been stuck for {} s", busy.as_secs()))
        })
    }

    /// Returns why the watcher is not ready, or `None` if it is.
    pub fn unready(&self) -> Option<PublicText> {
        self.lock().unready.clone()
    }

    fn lock(&self) -> MutexGuard<'_, HealthState> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Sends READY, STATUS and WATCHDOG to systemd. Outside systemd, it does nothing.
#[derive(Default)]
pub struct Systemd {
    has_started: AtomicBool,
    /// The status line that was last sent.
    status: Mutex<PublicText>,
}

impl Systemd {
    /// Sends READY, which lets the units ordered after ours start. Only the first call sends it.
    pub fn notify_ready(&self) {
        if !self.has_started.swap(true, Ordering::Relaxed) {
            send_to_systemd(NotifyState::Ready);
        }
    }

    /// Sets the line that `systemctl status` shows, unless it is unchanged.
    pub fn set_status(&self, text: PublicText) {
        let mut status = self.status.lock().unwrap_or_else(PoisonError::into_inner);
        if *status != text {
            send_to_systemd(NotifyState::Status(&text.to_string()));
            *status = text;
        }
    }

    pub fn feed_watchdog(&self) {
        send_to_systemd(NotifyState::Watchdog);
    }
}

/// Sends one notification to systemd. A failure is ignored, because systemd then acts on its own
/// time-outs.
fn send_to_systemd(state: NotifyState<'_>) {
    let _ = notify(&[state]);
}
