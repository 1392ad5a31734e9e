//! `watch`: applies the settings at its start and when they change, and guards the record in
//! between.
//!
//! One loop does all the writing, through the same flow as `install`. In each turn `applier.rs`
//! takes the settings a step further, `guard.rs` repairs drift, `peers.rs` probes the other nodes,
//! and `checkup.rs` runs the cheap checks of `doctor`.
//!
//! - The loop never waits for a download, a plugin or the lock. Slow work is a `Job` on a thread.
//! - An event only says when to look. What is done follows from the node, as in any run.
//! - `service.rs` faces outward on a thread of its own, and knows only what is in `Shared`.
//!
//! Start with `Watcher::turn`.

mod applier;
mod contest;
mod guard;
mod inotify;
mod inputs;
mod jobs;
mod kubernetes;
mod metrics;
mod peer_check;
mod problems;
mod service_thread;
mod settings_progress;
mod shared;

#[cfg(test)]
pub use kubernetes::{CONFIG_SHA256, PLUGINS_VERSION};
#[cfg(test)]
pub use metrics::Metrics;
#[cfg(test)]
pub use service_thread::Endpoint;

use std::fs::File;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::cni::Layout;
use crate::node::Node;
use crate::peers::PROBATION;
use crate::settings::Layers;
use crate::state::{INTENT, RECORD, Verdict};
use crate::sys::{Error, ErrorKind, PublicText, Result, clock, durable, log};
use applier::Applier;
use guard::Guard;
use inotify::{WatchedPaths, Watches};
use inputs::Inputs;
use kubernetes::NodeAnnotations;
use peer_check::PeerChecker;
use problems::Checkup;
use shared::{Events, Shared};

/// How soon to look again when another run holds the lock.
const LOCKED_PAUSE: Duration = Duration::from_millis(100);

struct Watcher {
    /// Fixed at the start.
    layout: Layout,
    shared: Arc<Shared>,
    watches: Watches,
    applier: Applier,
    guard: Guard,
    checkup: Checkup,
    peers: PeerChecker,
    /// Tells other commands that a watcher runs.
    presence: Option<File>,
    node: Arc<Node>,
}

/// Runs until SIGTERM. `process` holds the flags and variables.
pub fn run(process: Layers) -> Result<()> {
    log::start_queue()?;
    let inputs = Inputs::read(process);
    let layout = inputs.layers.layout()?;
    let node = Arc::new(Node::new(&layout));
    let shared = Arc::new(Shared::new());
    let guard = Guard::new(node.clone(), shared.clone())?;
    layout.check_apart(guard.current().map(|current| current.directories()))?;
    service_thread::start(&inputs.watching, &shared)?;

    let applier = Applier::new(inputs, layout.clone(), &node, &guard, shared.clone());
    let mut watcher = Watcher {
        checkup: Checkup::new(node.clone(), shared.clone()),
        peers: PeerChecker::new(node.clone(), shared.clone()),
        presence: None,
        node,
        watches: Watches::new(shared.clone()),
        layout,
        shared,
        applier,
        guard,
    };
    let ended = watcher.run();
    // A job's thread may still hold its flow, and ends with the process.
    watcher.applier.flow.workspace.discard();
    watcher.guard.background.flow.workspace.discard();
    ended
}

impl Watcher {
    fn run(&mut self) -> Result<()> {
        let mut events = Events::default();
        while !events.stop {
            self.shared.health.set_busy(true);
            let deadline = match self.turn(&events) {
                Ok(()) => self.next_deadline(),
                Err(error) if error.kind == ErrorKind::Locked => {
                    self.guard.absorb_locked();
                    Instant::now() + LOCKED_PAUSE
                }
                Err(error) => return Err(error),
            };
            self.report();
            self.shared.health.set_busy(false);
            events = self.shared.inbox.take(deadline);
        }
        tracing::info!("stopping; nothing is removed");
        Ok(())
    }

    fn turn(&mut self, events: &Events) -> Result<()> {
        if events.has_removals {
            self.watches.listings.let_finish();
        }
        self.guard.hear(events);
        // Watch first and check second, so that nothing can change unseen in between.
        self.follow_paths(events.rewatch || events.overflow);
        // First, so that nothing below can let a pod on probation count as ready.
        self.peers
            .run(&self.applier.inputs.watching, self.guard.record.as_ref());
        let peer_check = self.applier.inputs.watching.peer_check;
        self.applier.advance(&mut self.guard, events.reload)?;
        if peer_check != self.applier.inputs.watching.peer_check {
            self.shared.inbox.wake();
        }
        // A first install makes the state dir.
        if self.presence.is_none() && self.node.state.has_been_used() {
            self.presence = self.node.state.presence().announce();
        }

        self.check_mounts()?;
        self.guard.look(self.applier.settings.as_ref())?;
        if self.guard.is_in_sync() {
            self.shared
                .metrics
                .last_success
                .set(clock::unix_time() as i64);
        }
        self.check_mounts()?;
        if self.is_settled() {
            let (rejection, resync) = (
                self.applier.progress.rejection(),
                self.applier.inputs.watching.resync,
            );
            self.checkup
                .run(&self.layout, &self.guard, &self.peers, rejection, resync);
        }

        // A change may have named other directories, or made them.
        if self.follow_paths(false) {
            self.shared.inbox.wake();
        }
        Ok(())
    }

    /// Returns whether a watch was added.
    fn follow_paths(&mut self, start_afresh: bool) -> bool {
        let followed = self.watches.follow(&self.interest(), start_afresh);
        let was_polling = self.shared.metrics.polling.set(followed.is_err().into()) == 1;
        match &followed {
            Err(reason) if !was_polling => {
                let resync = humantime::format_duration(self.applier.inputs.watching.resync);
                tracing::warn!(
                    "inotify is unavailable ({reason}); polling every {resync}; raise the fs.inotify limits"
                );
            }
            Ok(_) if was_polling => tracing::info!("inotify is available again"),
            _ => {}
        }
        followed == Ok(true)
    }

    fn interest(&self) -> WatchedPaths {
        let root = &self.layout.root;
        let mut interest = WatchedPaths::default();
        for file in [RECORD, INTENT, PROBATION] {
            interest.add_file(root, &self.layout.state_dir.join(file));
        }
        for (root, path) in &self.applier.inputs.paths {
            // With `--config /dev/null`, every program on the node would wake us.
            if !root
                .follow(path)
                .metadata()
                .is_ok_and(|file| file.file_type().is_char_device())
            {
                interest.add_file(root, path);
            }
        }

        if self.peers.gate.is_open()
            && let Some(file) = &self.peers.subnet_path
        {
            interest.add_file(root, file);
        }

        let Some(current) = self.guard.current() else {
            return interest;
        };
        interest.add_directory(root, &current.bin_dir);
        if current.has_configs() {
            interest.add_directory(root, &current.conf_dir);
        }
        let vars_file = current.unfilled.as_ref().map(|it| &it.vars_file);
        for file in current.waits_for.iter().chain(vars_file) {
            interest.add_file(root, file);
        }
        interest
    }

    /// A bind mount whose source was deleted can never be written again. Only a restart brings a
    /// new one.
    fn check_mounts(&self) -> Result<()> {
        let is_deleted = |dir: &Path| dir.metadata().is_ok_and(|found| found.nlink() == 0);
        let ours = self
            .guard
            .current()
            .into_iter()
            .flat_map(|current| [&current.bin_dir, &current.conf_dir]);
        for dir in ours.chain([&self.layout.state_dir]) {
            let real = self.layout.root.follow(dir);
            let dir = durable::nearest_existing(&real);
            // Asked twice, since an ordinary directory may be deleted between the look-up and the
            // answer.
            if is_deleted(dir) && is_deleted(dir) {
                let message = format!(
                    "{} is a mount of a directory that has been deleted",
                    dir.display()
                );
                return Err(Error::new(ErrorKind::StaleMount, message)
                    .remedy("exiting, so that a restart mounts it afresh"));
            }
        }
        Ok(())
    }

    fn next_deadline(&self) -> Instant {
        let resync = Instant::now() + self.applier.inputs.watching.resync;
        let checkup = self.is_settled().then(|| self.checkup.next_deadline());
        [
            self.applier.next_deadline(),
            Some(self.guard.next_deadline()),
            checkup,
            self.peers.next_deadline(),
        ]
        .into_iter()
        .flatten()
        .fold(resync, Instant::min)
    }

    /// The fleet hears nothing of a generation that the first settings are about to replace.
    fn is_settled(&self) -> bool {
        self.applier.progress.has_applied() || self.applier.progress.rejection().is_some()
    }

    fn report(&self) {
        let Shared {
            health,
            metrics,
            systemd,
            applied,
            ..
        } = &*self.shared;
        let progress = &self.applier.progress;
        let rejection = progress
            .rejection()
            .map(|error| error.public_line().after("the settings are not applied"));
        let unready = if progress.has_applied() {
            self.guard.damage().or(self.peers.gate.unready())
        } else {
            rejection
                .clone()
                .or(Some(PublicText::vetted("the settings are being applied")))
        };
        metrics.ready.set(unready.is_none().into());
        metrics.in_sync.set(self.guard.is_in_sync().into());
        metrics.contested.set(self.guard.contested() as i64);
        metrics.settings_rejected.set(rejection.is_some().into());
        let refusal = progress.rejection().and_then(Verdict::of_refusal);
        let verdict = refusal.as_ref().or(self
            .guard
            .current()
            .and_then(|current| current.trial.as_ref()));
        metrics.set_verdict(verdict.map(|verdict| verdict.kind));

        let now = self.guard.current().map(NodeAnnotations::of);
        if self.is_settled() && *applied.borrow() != now {
            metrics.set_applied(&now.clone().unwrap_or_default());
            applied.send_replace(now);
        }

        let guarding = || {
            let number = self.guard.current().map_or(0, |current| current.number);
            PublicText::vetted(format!("guarding generation {number}"))
        };
        systemd.status(unready.clone().or(rejection).unwrap_or_else(guarding));
        health.set_unready(unready);
        if self.is_settled() {
            systemd.started();
        }
    }
}
