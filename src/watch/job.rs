//! Downloads on a thread of their own, so that repairs and probes go on while one hangs.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, channel};

use tokio::sync::watch;

use super::Shared;
use crate::desired::{Desired, Hooks, Resolver};
use crate::error::Result;
use crate::model::digest::Digest;
use crate::settings::Settings;
use crate::state::record::{Generation, Record};
use crate::state::workspace::Workspace;

pub enum Task {
    /// Work out what the settings mean.
    Resolve,
    /// Get the plugins that a goal turned out to lack.
    Replenish(Box<(Desired, Generation, BTreeSet<Digest>)>),
}

/// Dropping it cancels the download.
pub struct Job {
    pub workspace: Arc<Workspace>,
    /// Whether its goal is that of the settings, rather than the record's.
    pub applies_settings: bool,
    pub is_replenishing: bool,
    finished: Receiver<Result<Desired>>,
    result: Option<Result<Desired>>,
    _cancel: watch::Sender<()>,
}

impl Job {
    pub fn start(
        task: Task,
        applies_settings: bool,
        settings: Settings,
        record: Option<Record>,
        workspace: Arc<Workspace>,
        shared: &Arc<Shared>,
    ) -> Self {
        let (sender, finished) = channel();
        let (_cancel, cancel) = watch::channel(());
        let is_replenishing = matches!(task, Task::Replenish(_));
        let (observer, shared, folder) = (shared.clone(), shared.clone(), workspace.clone());
        let on_failure = move || {
            observer.metrics.download_failures.inc();
            // Boot does not wait for a mirror that is down.
            observer.systemd.started();
        };
        let hooks = Hooks { show_bar: false, on_failure: Some(Box::new(on_failure)), cancel: Some(cancel) };
        let work = move || {
            let resolver = Resolver { settings: &settings, record: record.as_ref(), workspace: &folder, hooks: &hooks };
            let result = match task {
                Task::Resolve => resolver.resolve(),
                Task::Replenish(lack) => resolver.replenish(&lack.1, &lack.2).map(|()| lack.0),
            };
            drop(folder);
            let _ = sender.send(result);
            shared.inbox.post(|_| {});
        };
        let result = std::thread::Builder::new().spawn(work).err().map(crate::sys::parallel::no_thread).map(Err);
        Self { workspace, applies_settings, is_replenishing, finished, result, _cancel }
    }

    /// Its result, once there is one.
    pub fn take(&mut self) -> Option<Result<Desired>> {
        self.result.take().or_else(|| self.finished.try_recv().ok())
    }

    /// Keeps the result for another try.
    pub fn put_back(&mut self, desired: Desired) {
        self.result = Some(Ok(desired));
    }
}
