//! `watch`: applies the settings at its start and when they change, and guards the record in between.

pub mod annotate;
mod apply;
mod contest;
mod events;
mod guard;
mod health;
mod inbox;
mod inputs;
mod job;
mod listings;
pub mod metrics;
mod retry;
pub mod server;
mod service;
mod systemd;

use std::os::unix::fs::FileTypeExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use annotate::Applied;
use events::{Events, Interest};
use guard::Guard;
use inbox::{Cues, Inbox};
use inputs::Inputs;
use job::{Job, Task};
use retry::Retry;

use crate::desired::Desired;
use crate::error::{Error, Kind, Result};
use crate::reconcile::{Goal, Node, Run};
use crate::settings::{Layers, Layout, Settings, Watching};
use crate::state::notes::unix_time;
use crate::state::workspace::Workspace;
use crate::state::{INTENT, RECORD};
use crate::sys::root::Root;

/// How soon to look again when another run holds the lock.
const LOCKED_PAUSE: Duration = Duration::from_millis(100);

/// What the loop shares with the other threads.
pub struct Shared {
    inbox: Inbox,
    health: health::Health,
    metrics: metrics::Metrics,
    systemd: systemd::Systemd,
    applied: tokio::sync::watch::Sender<Option<Applied>>,
}

struct Watcher {
    /// Fixed at the start, like `watching`'s address and Node.
    layout: Layout,
    watching: Watching,
    node: Node,
    shared: Arc<Shared>,
    events: Events,
    inputs: Inputs,
    guard: Guard,
    /// The latest that were valid. They name the sources that refill the store.
    settings: Option<Settings>,
    job: Option<Job>,
    retry: Retry,
    /// The settings are to be applied, now or when `retry` says.
    is_pending: bool,
    /// The generation that was current when they became so.
    basis: Option<u64>,
    has_applied: bool,
    has_reloaded: bool,
    /// Why the latest settings are not in force.
    rejection: Option<Error>,
}

/// Runs until SIGTERM. `process` holds the flags and variables.
pub fn run(process: Layers) -> Result<()> {
    crate::sys::log::start_queue()?;
    let inputs = Inputs::read(process);
    let layout = Layout::read(&inputs.layers)?;
    let node = Node::new(&layout);
    let shared = Arc::new(Shared {
        inbox: Inbox::default(),
        health: health::Health::new(),
        metrics: metrics::Metrics::new(),
        systemd: systemd::Systemd::default(),
        applied: tokio::sync::watch::Sender::new(None),
    });
    let guard = Guard::new(&node)?;
    let mut watcher = Watcher {
        basis: guard.current().map(|current| current.number),
        guard,
        watching: inputs.watching.clone(),
        events: Events::new(shared.clone()),
        settings: None,
        job: None,
        retry: Retry::up_to(Duration::from_secs(120)),
        is_pending: true,
        has_applied: false,
        has_reloaded: false,
        rejection: None,
        layout,
        node,
        shared,
        inputs,
    };
    service::start(&watcher.watching, &watcher.shared)?;
    let ended = watcher.run();
    watcher.job.iter().for_each(|job| job.workspace.discard());
    ended
}

impl Watcher {
    fn run(&mut self) -> Result<()> {
        let mut cues = Cues::default();
        while !cues.stop {
            self.shared.health.set_busy(true);
            let deadline = match self.turn(&cues) {
                Ok(()) => self.next_deadline(),
                Err(error) if error.kind == Kind::Locked => {
                    self.guard.absorb_locked(&self.node);
                    Instant::now() + LOCKED_PAUSE
                }
                Err(error) => return Err(error),
            };
            self.report();
            self.shared.health.set_busy(false);
            cues = self.shared.inbox.take(deadline);
        }
        tracing::info!("stopping; nothing is removed");
        Ok(())
    }

    fn turn(&mut self, cues: &Cues) -> Result<()> {
        if cues.has_removals {
            self.events.listings.let_finish();
        }
        self.guard.hear(&self.node, cues);
        // Watch first and check second, so that nothing can change unseen in between.
        self.follow_events(cues.rewatch || cues.overflow);
        self.follow_inputs(cues.reload);
        self.start_settings_job()?;
        self.finish_job()?;
        self.look()?;
        // A change may have named other directories, or made them.
        if self.follow_events(false) {
            self.shared.inbox.post(|_| {});
        }
        Ok(())
    }

    /// Returns whether a watch was added.
    fn follow_events(&mut self, start_afresh: bool) -> bool {
        let (root, host) = (&self.layout.root, Root::host());
        let mut interest = Interest::default();
        [RECORD, INTENT].iter().for_each(|file| drop(interest.add_file(root, &self.layout.state_dir.join(file))));
        // With `--config /dev/null`, every program on the node would wake us.
        let is_device = |path: &&PathBuf| path.metadata().is_ok_and(|file| file.file_type().is_char_device());
        self.inputs.paths.iter().filter(|path| !is_device(path)).for_each(|path| drop(interest.add_file(&host, path)));
        if let Some(current) = self.guard.current() {
            interest.add_directory(root, &current.bin_dir);
            if let Some(config) = &current.config {
                interest.add_directory(root, &current.conf_dir);
                config.after.iter().for_each(|file| drop(interest.add_file(root, file)));
            }
        }
        let followed = self.events.follow(&interest, start_afresh);
        let was_polling = self.shared.metrics.polling.set(followed.is_err().into()) == 1;
        match &followed {
            Err(reason) if !was_polling => {
                let resync = humantime::format_duration(self.inputs.watching.resync);
                tracing::warn!(
                    "inotify is unavailable ({reason}); polling every {resync}; raise the fs.inotify limits"
                );
            }
            Ok(_) if was_polling => tracing::info!("inotify is available again"),
            _ => {}
        }
        followed.unwrap_or(false)
    }

    fn look(&mut self) -> Result<()> {
        let current = self.guard.current().into_iter();
        let dirs: Vec<_> = current
            .flat_map(|current| [&current.bin_dir, &current.conf_dir])
            .chain([&self.layout.state_dir])
            .map(|dir| self.node.root.follow(dir))
            .collect();
        guard::check_mounts(&dirs)?;
        let workspace = Arc::new(self.node.state.workspace(false));
        match self.guard.look(impatient(&self.node, &workspace)) {
            Ok(mut outcome) => {
                if let Some((generation, lacking)) =
                    outcome.lacking.take().filter(|_| self.job.is_none() && !self.retry.is_waiting())
                {
                    let desired = Desired { goal: Goal::Keep(Some(generation.clone())), warnings: Vec::new() };
                    self.start_job(Task::Replenish(Box::new((desired, generation, lacking))), false, workspace);
                }
                self.guard.absorb(&self.node, outcome, &self.shared.metrics);
            }
            Err(error) if error.kind == Kind::Locked => return Err(error),
            Err(error) => self.guard.absorb_fault(error),
        }
        if self.guard.is_in_sync() {
            self.shared.metrics.last_success.set(unix_time() as i64);
        }
        guard::check_mounts(&dirs)
    }

    fn next_deadline(&self) -> Instant {
        let retry = self.retry.due.filter(|_| self.is_pending && self.job.is_none());
        retry
            .into_iter()
            .chain([self.guard.next_deadline()])
            .fold(Instant::now() + self.inputs.watching.resync, Instant::min)
    }

    fn report(&self) {
        let Shared { health, metrics, systemd, applied, .. } = &*self.shared;
        let rejection = self.rejection.as_ref().map(|error| format!("the settings are not applied: {}", error.line()));
        let unready = if self.has_applied {
            self.guard.damage()
        } else {
            rejection.clone().or(Some("the settings are being applied".into()))
        };
        metrics.ready.set(unready.is_none().into());
        metrics.in_sync.set(self.guard.is_in_sync().into());
        metrics.contested.set(self.guard.contested() as i64);
        metrics.settings_rejected.set(rejection.is_some().into());
        let now = self.guard.current().map(Applied::of);
        // The fleet hears nothing of a generation that the first settings are about to replace.
        if (self.has_applied || rejection.is_some()) && *applied.borrow() != now {
            now.iter().for_each(|now| metrics.set_applied(now));
            applied.send_replace(now);
        }
        let guarding = || format!("guarding generation {}", self.guard.current().map_or(0, |current| current.number));
        systemd.status(&unready.clone().or(rejection).unwrap_or_else(guarding));
        health.set_unready(unready);
        if self.has_applied || self.rejection.is_some() {
            systemd.started();
        }
    }
}

/// The loop never waits for the lock, so that it stays alive and obeys SIGTERM.
fn impatient<'a>(node: &'a Node, workspace: &'a Workspace) -> Run<'a> {
    Run { patience: Duration::ZERO, ..Run::new(node, workspace) }
}
