//! Runs slow work on threads of its own, so that repairs and probes go on while a download or a
//! plugin hangs.
//!
//! `Job` is one piece of such work, and `Retry` says when to try again after a failure.
//! `BackgroundJobs` holds the two jobs that a repair may need.

use std::sync::Arc;
use std::sync::mpsc::{Receiver, channel};
use std::time::{Duration, Instant};

use tokio::sync::watch;

use super::shared::Shared;
use crate::download::{self, DownloadHooks};
use crate::install::{DownloadContext, Installer, Prerequisites, RunOptions};
use crate::node::Node;
use crate::settings::Settings;
use crate::sys::{Result, parallel};

/// A piece of work that runs on a thread of its own. Dropping the job cancels its download or
/// trial.
pub struct Job<T> {
    finished: Receiver<Result<T>>,
    /// Nothing is ever sent. The work takes the drop of this sender as the signal to stop.
    _cancel: watch::Sender<()>,
}

impl<T: Send + 'static> Job<T> {
    /// Starts `work` on a new thread, and wakes the loop when it ends. If no thread can be started,
    /// the job's result is that error.
    pub fn start(
        shared: &Arc<Shared>,
        work: impl FnOnce(&DownloadHooks) -> Result<T> + Send + 'static,
    ) -> Self {
        let (sender, finished) = channel();
        let (_cancel, cancel) = watch::channel(());
        let shared_with_hook = shared.clone();
        let on_failure = move || {
            shared_with_hook.metrics.download_failures.inc();
            // Boot does not wait for a mirror that is down.
            shared_with_hook.systemd.notify_ready();
        };
        let hooks = DownloadHooks {
            show_bar: false,
            on_failure: Some(Box::new(on_failure)),
            cancel: Some(cancel),
        };

        let shared = shared.clone();
        let report = move |result| {
            // Nobody waits for a job that has been dropped.
            let _ = sender.send(result);
            shared.inbox.wake();
        };
        let report_from_thread = report.clone();
        if let Err(cause) =
            std::thread::Builder::new().spawn(move || report_from_thread(work(&hooks)))
        {
            report(Err(parallel::spawn_error(cause)));
        }
        Self { finished, _cancel }
    }

    /// Returns the result of the job in `slot` and empties the slot, if that job has finished.
    /// Returns `None` if it is still running or there is no job.
    pub fn take_result(slot: &mut Option<Self>) -> Option<Result<T>> {
        let result = slot.as_ref()?.finished.try_recv().ok()?;
        *slot = None;
        Some(result)
    }
}

/// Says when to try again after a failure. The pause grows with each failure in a row.
pub struct Retry {
    /// The upper limit of the pause.
    longest: Duration,
    /// The pauses still to come, or `None` before the first failure.
    pauses: Option<backon::ExponentialBackoff>,
    /// When the next try is due, or `None` if nothing has failed since the last reset.
    pub due: Option<Instant>,
}

impl Retry {
    /// Creates a retry whose pauses start at about half a second and grow to `longest`.
    pub fn up_to(longest: Duration) -> Self {
        Self {
            longest,
            pauses: None,
            due: None,
        }
    }

    /// Records a failure, and schedules the next try.
    pub fn failed(&mut self) {
        let pauses = self
            .pauses
            .get_or_insert_with(|| download::backoff(Duration::from_millis(500), self.longest));
        self.due = Some(Instant::now() + pauses.next().unwrap_or(self.longest));
    }

    pub fn reset(&mut self) {
        *self = Self::up_to(self.longest);
    }

    /// Returns true if the pause after the last failure has not yet passed.
    pub fn is_waiting(&self) -> bool {
        self.due.is_some_and(|due| Instant::now() < due)
    }
}

/// The slow work that the guard needs before it can finish a repair or a first publication.
///
/// Each of the two jobs has its own thread, so that a download that hangs does not keep a config
/// from being restored.
pub struct BackgroundJobs {
    /// Holds what the jobs have downloaded and found out, until the guard has used it.
    pub installer: Arc<Installer>,
    shared: Arc<Shared>,
    /// Downloads again the plugins of which the store has no good copy.
    refill: Option<Job<()>>,
    /// Asks the plugins for their versions, and runs the trials of configs.
    plugin_run: Option<Job<()>>,
    refill_retry: Retry,
}

impl BackgroundJobs {
    pub fn new(node: Arc<Node>, shared: Arc<Shared>) -> Self {
        let installer = Arc::new(Installer::new(node, false));
        Self {
            installer,
            shared,
            refill: None,
            plugin_run: None,
            refill_retry: Retry::up_to(Duration::from_secs(120)),
        }
    }

    /// Returns true from the start of the job that runs plugins and trials until its result has
    /// been collected.
    pub fn is_running_plugins(&self) -> bool {
        self.plugin_run.is_some()
    }

    /// Collects the jobs that have finished, and returns true if one of them has succeeded.
    ///
    /// A failed refill is logged and retried later. An error is returned only for the job that runs
    /// plugins and trials.
    pub fn collect_finished(&mut self) -> Result<bool> {
        let refilled = Job::take_result(&mut self.refill);
        match &refilled {
            Some(Ok(())) => self.refill_retry.reset(),
            Some(Err(error)) => {
                tracing::error!(kind = %error.kind, "{}", error.one_line());
                self.refill_retry.failed();
            }
            None => {}
        }
        let plugin_run_result = Job::take_result(&mut self.plugin_run).transpose()?;
        Ok(plugin_run_result.is_some() || matches!(refilled, Some(Ok(()))))
    }

    /// Starts the jobs that `prerequisites` calls for, unless they are running already.
    ///
    /// If no job is running afterwards, the installer is replaced by a fresh one, so that its
    /// downloads and answers do not outlive the repair that they were for.
    pub fn start_needed(
        &mut self,
        prerequisites: Option<Prerequisites>,
        settings: Option<&Settings>,
    ) {
        if let Some(prerequisites) = prerequisites {
            self.start_refill(&prerequisites, settings);
            if prerequisites.questions.has_questions() && self.plugin_run.is_none() {
                let installer = self.installer.clone();
                self.plugin_run = Some(Job::start(&self.shared, move |_| {
                    installer.answer_questions(&prerequisites, &RunOptions::default());
                    Ok(())
                }));
            }
        }
        if self.refill.is_none() && self.plugin_run.is_none() {
            self.installer.workspace.discard();
            self.installer = Arc::new(Installer::new(self.installer.node.clone(), false));
        }
    }

    /// Starts to download the plugins that the store lacks. It does nothing without settings, which
    /// name the sources, or while a refill is running or waiting for its retry.
    fn start_refill(&mut self, prerequisites: &Prerequisites, settings: Option<&Settings>) {
        let Some(settings) = settings.cloned() else {
            return;
        };
        let must_wait = self.refill.is_some() || self.refill_retry.is_waiting();
        if prerequisites.missing_blobs.is_empty() || must_wait {
            return;
        }
        let (installer, prerequisites) = (self.installer.clone(), prerequisites.clone());
        let work = move |hooks: &_| {
            installer.refill(
                &prerequisites,
                Some(DownloadContext {
                    settings: &settings,
                    hooks,
                }),
            )
        };
        self.refill = Some(Job::start(&self.shared, work));
    }
}
