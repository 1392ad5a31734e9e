//! Slow work on a thread of its own, so that repairs and probes go on while a download or a plugin
//! hangs.

use std::sync::Arc;
use std::sync::mpsc::{Receiver, channel};
use std::time::{Duration, Instant};

use tokio::sync::watch;

use super::shared::Shared;
use crate::download;
use crate::download::DownloadHooks;
use crate::install::{DownloadContext, Installer, Prerequisites, RunOptions};
use crate::node::Node;
use crate::settings::Settings;
use crate::sys::{Result, parallel};

/// Dropping it cancels its download or trial.
pub struct Job<T> {
    finished: Receiver<Result<T>>,
    _cancel: watch::Sender<()>,
}

impl<T: Send + 'static> Job<T> {
    /// The loop is woken when `work` ends.
    pub fn start(
        shared: &Arc<Shared>,
        work: impl FnOnce(&DownloadHooks) -> Result<T> + Send + 'static,
    ) -> Self {
        let (sender, finished) = channel();
        let (_cancel, cancel) = watch::channel(());
        let observer = shared.clone();
        let on_failure = move || {
            observer.metrics.download_failures.inc();
            // Boot does not wait for a mirror that is down.
            observer.systemd.started();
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
            report(Err(parallel::no_thread(cause)));
        }
        Self { finished, _cancel }
    }

    /// Takes the result out of `slot`, once there is one.
    pub fn finish(slot: &mut Option<Self>) -> Option<Result<T>> {
        let result = slot.as_ref()?.finished.try_recv().ok()?;
        *slot = None;
        Some(result)
    }
}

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

pub struct BackgroundJobs {
    /// Holds what they bring, until a look has used it.
    pub flow: Arc<Installer>,
    shared: Arc<Shared>,
    /// Each has a thread, so that a download that hangs keeps no config from coming back.
    refill: Option<Job<()>>,
    examination: Option<Job<()>>,
    refill_retry: Retry,
}

impl BackgroundJobs {
    pub fn new(node: Arc<Node>, shared: Arc<Shared>) -> Self {
        let flow = Arc::new(Installer::new(node, false));
        Self {
            flow,
            shared,
            refill: None,
            examination: None,
            refill_retry: Retry::up_to(Duration::from_secs(120)),
        }
    }

    pub fn is_examining(&self) -> bool {
        self.examination.is_some()
    }

    /// Returns whether a job has brought something. An error is that of an examination.
    pub fn collect(&mut self) -> Result<bool> {
        let refilled = Job::finish(&mut self.refill);
        match &refilled {
            Some(Ok(())) => self.refill_retry.reset(),
            Some(Err(error)) => {
                tracing::error!(kind = %error.kind, "{}", error.line());
                self.refill_retry.failed();
            }
            None => {}
        }
        let examined = Job::finish(&mut self.examination).transpose()?;
        Ok(examined.is_some() || matches!(refilled, Some(Ok(()))))
    }

    /// Starts what is wanted and not yet under way. With nothing under way, the flow starts afresh.
    pub fn follow(&mut self, wants: Option<Prerequisites>, settings: Option<&Settings>) {
        if let Some(wants) = wants {
            self.start_refill(&wants, settings);
            if wants.questions.has_questions() && self.examination.is_none() {
                let flow = self.flow.clone();
                self.examination = Some(Job::start(&self.shared, move |_| {
                    flow.answer_questions(&wants, &RunOptions::default());
                    Ok(())
                }));
            }
        }
        if self.refill.is_none() && self.examination.is_none() {
            self.flow.workspace.discard();
            self.flow = Arc::new(Installer::new(self.flow.node.clone(), false));
        }
    }

    fn start_refill(&mut self, wants: &Prerequisites, settings: Option<&Settings>) {
        let Some(settings) = settings.cloned() else {
            return;
        };
        if wants.blobs.is_empty() || self.refill.is_some() || self.refill_retry.is_waiting() {
            return;
        }
        let (flow, wants) = (self.flow.clone(), wants.clone());
        let work = move |hooks: &_| {
            flow.refill(
                &wants,
                Some(DownloadContext {
                    settings: &settings,
                    hooks,
                }),
            )
        };
        self.refill = Some(Job::start(&self.shared, work));
    }
}
