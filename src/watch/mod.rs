//! The `watch` command: applies the settings at its start and whenever they change, and in between
//! repairs any drift from the record.
//!
//! One loop does all the writing, through the same `Installer` as `install`. The rules are:
//!
//! - The loop never waits for a download, a plugin or the lock. Slow work is a `Job` on a thread.
//! - An event only says when to check the node. What is done follows from the state of the node, as
//!   in any other run.
//! - The service thread answers the outside world, and knows only what is in `Shared`.
//!
//! Each turn of the loop calls these four parts:
//!
//! - `peer_check.rs` probes the other nodes.
//! - `applier.rs` takes the settings a step further. `inputs.rs` tells it when they have changed,
//!   and `settings_progress.rs` decides whether to apply them, retry or give up.
//! - `guard.rs` repairs drift. `contest.rs` slows the repairs of a file that another program keeps
//!   reverting.
//! - `problems.rs` runs the cheap checks of `doctor`. `condition.rs` decides what the Node's
//!   condition says.
//!
//! The other files serve those parts:
//!
//! - `inotify.rs` turns changes of files into events.
//! - `jobs.rs` runs slow work on threads, and times the retries.
//! - `shared.rs` holds what the threads share: the loop's inbox, its health and systemd's status.
//! - `service_thread.rs` handles signals and HTTP. It serves `metrics.rs`, and runs
//!   `kubernetes.rs`, which patches the Node object, and `events.rs`, which creates Events.
//!
//! Start with `Watcher::turn`.

mod applier;
mod condition;
mod contest;
mod events;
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
use problems::ProblemMonitor;
use shared::{Events, Shared};

/// How soon the loop tries again when another run holds the lock.
const LOCKED_PAUSE: Duration = Duration::from_millis(100);

/// The state of the loop.
struct Watcher {
    /// The node's root and directories, as the settings named them when the watcher started.
    layout: Layout,
    shared: Arc<Shared>,
    watches: Watches,
    applier: Applier,
    guard: Guard,
    problems: ProblemMonitor,
    peers: PeerChecker,
    /// A locked file that tells other commands that a watcher runs. It is `None` until the state
    /// dir is in use and the lock has been taken.
    presence: Option<File>,
    node: Arc<Node>,
}

/// Runs the watcher until SIGTERM, SIGINT or a fatal error.
///
/// `process` holds the flags and variables. The settings file is read on top of them, and again
/// whenever it changes.
pub fn run(process: Layers) -> Result<()> {
    log::start_queue()?;
    let inputs = Inputs::read(process);
    let layout = inputs.layers.layout()?;
    let node = Arc::new(Node::new(&layout));
    let shared = Arc::new(Shared::new());
    let guard = Guard::new(node.clone(), shared.clone())?;
    layout.check_no_overlap(guard.current().map(|current| current.directories()))?;
    service_thread::start(&inputs.watching, &shared)?;

    let applier = Applier::new(inputs, layout.clone(), &node, &guard, shared.clone());
    let mut watcher = Watcher {
        problems: ProblemMonitor::new(node.clone(), shared.clone()),
        peers: PeerChecker::new(node.clone(), shared.clone(), layout.clone()),
        presence: None,
        node,
        watches: Watches::new(shared.clone()),
        layout,
        shared,
        applier,
        guard,
    };
    let result = watcher.run();
    // Discard the workspaces by hand. A job's thread may still hold its `Installer`, and ends with
    // the process without dropping it.
    watcher.applier.installer.workspace.discard();
    watcher.guard.background.installer.workspace.discard();
    result
}

impl Watcher {
    /// Takes turns until a signal says to stop, and sleeps between them until an event or a
    /// deadline. Any error but a held lock ends the loop.
    fn run(&mut self) -> Result<()> {
        let mut events = Events::default();
        while !events.stop {
            self.shared.health.set_busy(true);
            let deadline = match self.turn(&events) {
                Ok(()) => self.next_deadline(),
                Err(error) if error.kind == ErrorKind::Locked => {
                    self.guard.record_locked_out();
                    Instant::now() + LOCKED_PAUSE
                }
                Err(error) => return Err(error),
            };
            self.publish_status();
            self.shared.health.set_busy(false);
            events = self.shared.inbox.wait_for_events(deadline);
        }
        tracing::info!("stopping; nothing is removed");
        Ok(())
    }

    /// Does one turn of the loop: probes the peers, applies the settings if they are due, repairs
    /// drift, and checks the node for problems.
    fn turn(&mut self, events: &Events) -> Result<()> {
        if events.has_removals {
            self.watches.open_dirs.wait_until_closed();
        }
        self.guard.note_events(events);
        // Watch first and check second, so that nothing can change unseen in between.
        self.update_watches(events.rewatch || events.overflow);
        // The peer check comes first, so that nothing below can let a pod on probation count as
        // ready.
        self.peers
            .advance(&self.applier.inputs.watching, self.guard.record.as_ref());
        let peer_check = self.applier.inputs.watching.peer_check;
        self.applier.advance(&mut self.guard, events.reload)?;
        if peer_check != self.applier.inputs.watching.peer_check {
            self.shared.inbox.wake();
        }
        // A first install makes the state dir.
        if self.presence.is_none() && self.node.state.has_been_used() {
            self.presence = self.node.state.watcher_lock().announce();
        }

        self.check_mounts()?;
        self.guard
            .check_and_repair(self.applier.settings.as_ref())?;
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
            self.problems
                .update(&self.layout, &self.guard, &self.peers, rejection, resync);
        }

        // A change may have named other directories, or made them.
        if self.update_watches(false) {
            self.shared.inbox.wake();
        }
        Ok(())
    }

    /// Updates the inotify watches to the paths that matter at present, and logs when inotify fails
    /// or recovers. With `start_afresh`, every watch is removed and added again.
    ///
    /// Returns true if a watch was added and none failed.
    fn update_watches(&mut self, start_afresh: bool) -> bool {
        let updated = self.watches.update(&self.paths_to_watch(), start_afresh);
        let was_polling = self.shared.metrics.polling.set(updated.is_err().into()) == 1;
        match &updated {
            Err(reason) if !was_polling => {
                let resync = humantime::format_duration(self.applier.inputs.watching.resync);
                tracing::warn!(
                    "inotify is unavailable ({reason}); polling every {resync}; raise the fs.inotify limits"
                );
            }
            Ok(_) if was_polling => tracing::info!("inotify is available again"),
            _ => {}
        }
        updated == Ok(true)
    }

    /// Lists the paths whose changes must wake the loop: our state files, the settings and the
    /// files that they name, the directories that we guard, the files that a config waits for, and
    /// the subnet file, which tells that flanneld has started.
    fn paths_to_watch(&self) -> WatchedPaths {
        let root = &self.layout.root;
        let mut paths = WatchedPaths::default();
        for file in [RECORD, INTENT, PROBATION] {
            paths.add_file(root, &self.layout.state_dir.join(file));
        }
        for (root, path) in &self.applier.inputs.paths {
            // With `--config /dev/null`, every program on the node would wake us.
            if !root
                .follow(path)
                .metadata()
                .is_ok_and(|file| file.file_type().is_char_device())
            {
                paths.add_file(root, path);
            }
        }

        if let Some(file) = &self.peers.subnet_path {
            paths.add_file(root, file);
        }

        let Some(current) = self.guard.current() else {
            return paths;
        };
        paths.add_directory(root, &current.bin_dir);
        if current.has_configs() {
            paths.add_directory(root, &current.conf_dir);
        }
        let vars_file = current
            .pending_templates
            .as_ref()
            .map(|pending| &pending.vars_file);
        for file in current.waits_for.iter().chain(vars_file) {
            paths.add_file(root, file);
        }
        paths
    }

    /// Fails if one of our directories is on a bind mount whose source has been deleted. Such a
    /// mount can never be written again, and only a restart brings a new one.
    fn check_mounts(&self) -> Result<()> {
        let is_deleted = |dir: &Path| dir.metadata().is_ok_and(|found| found.nlink() == 0);
        let our_dirs = self
            .guard
            .current()
            .into_iter()
            .flat_map(|current| [&current.bin_dir, &current.conf_dir]);
        for dir in our_dirs.chain([&self.layout.state_dir]) {
            let real = self.layout.root.follow(dir);
            let dir = durable::nearest_existing(&real);
            // Ask twice, because an ordinary directory may be deleted between the look-up of its
            // path and the answer. Only a mount is still found the second time.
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

    /// Returns when the loop must wake even without an event: at the next resync, or sooner if one
    /// of its parts has work due.
    fn next_deadline(&self) -> Instant {
        let resync = Instant::now() + self.applier.inputs.watching.resync;
        let problems = self.is_settled().then(|| self.problems.next_deadline());
        [
            self.applier.next_deadline(),
            Some(self.guard.next_deadline()),
            problems,
            self.peers.next_deadline(),
        ]
        .into_iter()
        .flatten()
        .fold(resync, Instant::min)
    }

    /// Returns true if settings have been applied at least once, or the latest ones were rejected.
    ///
    /// Until then the generation on the node is not reported to the cluster, because the first
    /// settings are about to replace it.
    fn is_settled(&self) -> bool {
        self.applier.progress.has_applied() || self.applier.progress.rejection().is_some()
    }

    /// Publishes the state after a turn to the metrics, the readiness probe, the Node's annotations
    /// and systemd.
    fn publish_status(&self) {
        let Shared {
            health,
            metrics,
            systemd,
            annotations,
            ..
        } = &*self.shared;
        let progress = &self.applier.progress;
        let rejection = progress.rejection().map(|error| {
            error
                .public_line()
                .with_prefix("the settings are not applied")
        });
        let unready = if progress.has_applied() {
            self.guard
                .unready_reason()
                .or(self.peers.gate.unready_reason())
        } else {
            rejection
                .clone()
                .or(Some(PublicText::vetted("the settings are being applied")))
        };
        metrics.ready.set(unready.is_none().into());
        metrics.in_sync.set(self.guard.is_in_sync().into());
        metrics.contested.set(self.guard.contested_count() as i64);
        metrics.settings_rejected.set(rejection.is_some().into());
        let refusal = progress.rejection().and_then(Verdict::from_error);
        let verdict = refusal.as_ref().or(self
            .guard
            .current()
            .and_then(|current| current.trial.as_ref()));
        metrics.set_verdict(verdict.map(|verdict| verdict.kind));

        let latest = self.guard.current().map(NodeAnnotations::for_generation);
        if self.is_settled() && *annotations.borrow() != latest {
            metrics.set_applied(&latest.clone().unwrap_or_default());
            annotations.send_replace(latest);
        }

        let guarding = || {
            let number = self.guard.current().map_or(0, |current| current.number);
            PublicText::vetted(format!("guarding generation {number}"))
        };
        systemd.set_status(unready.clone().or(rejection).unwrap_or_else(guarding));
        health.set_unready(unready);
        if self.is_settled() {
            systemd.notify_ready();
        }
    }
}
