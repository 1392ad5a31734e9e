//! Slow work on a thread of its own, so that repairs and probes go on while a download or a plugin
//! hangs.

use std::sync::Arc;
use std::sync::mpsc::{Receiver, channel};

use tokio::sync::watch;

use super::shared::Shared;
use crate::download::DownloadHooks;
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
