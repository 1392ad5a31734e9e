//! Applies the settings: notices that they changed, runs the job, and accepts or rejects its result.

use std::sync::Arc;

use super::job::{Job, Task};
use super::{Watcher, impatient};
use crate::desired::Desired;
use crate::error::{Error, Kind, Result};
use crate::model::warning::Warning;
use crate::reconcile::Outcome;
use crate::state::intent::Step;
use crate::state::record::Generation;
use crate::state::workspace::Workspace;
use crate::sys::root::Root;
use crate::text::printable;

impl Watcher {
    pub(super) fn follow_inputs(&mut self, is_forced: bool) {
        let host = Root::host();
        if !is_forced && self.inputs.paths.iter().any(|path| self.guard.is_being_written(&host.follow(path))) {
            return;
        }
        if self.inputs.refresh(is_forced) || is_forced {
            tracing::info!(
                cause = if is_forced { "SIGHUP" } else { "an input file changed" },
                "applying the settings again"
            );
            (self.job, self.is_pending, self.has_reloaded) = (None, true, true);
            self.basis = self.node.state.expected_record().ok().flatten().map(|record| record.current.number);
            self.retry.reset();
            let (now, then) = (&self.inputs.watching, &self.watching);
            if self.inputs.settings().is_ok() && (now.listen, &now.annotate_node) != (then.listen, &then.annotate_node)
            {
                tracing::warn!("a change of listen or annotate-node takes a restart");
            }
        }
    }

    pub(super) fn start_settings_job(&mut self) -> Result<()> {
        match self.node.state.expected_record() {
            Ok(None) => {
                (self.basis, self.is_pending) =
                    (None, self.is_pending || (self.has_applied && self.rejection.is_none()))
            }
            // A manual change stands, also against settings that are waiting for a retry.
            Ok(Some(record)) if self.is_pending && self.is_overtaken_by(&record.current) => {
                tracing::info!("another run changed the node, so the settings wait for their next change or SIGHUP");
                (self.is_pending, self.job) = (false, None);
            }
            _ => {}
        }
        if !self.is_pending || self.retry.is_waiting() || self.job.as_ref().is_some_and(|job| job.applies_settings) {
            return Ok(());
        }
        match self.inputs.settings().clone() {
            Err(error) => self.reject(error),
            Ok(settings)
                if (&settings.layout.root, &settings.layout.state_dir)
                    != (&self.layout.root, &self.layout.state_dir) =>
            {
                self.reject(
                    Error::new(Kind::Settings, "root and state-dir cannot change while the watcher runs")
                        .remedy("restart it"),
                )
            }
            Ok(settings) => {
                self.settings = Some(settings);
                self.start_job(Task::Resolve, true, Arc::new(self.node.state.workspace(false)));
                Ok(())
            }
        }
    }

    /// A watcher that has never applied its settings yields only to an uninstall, or it could never be ready.
    fn is_overtaken_by(&self, current: &Generation) -> bool {
        (self.has_applied || current.is_empty()) && self.basis.is_some_and(|basis| basis != current.number)
    }

    pub(super) fn start_job(&mut self, task: Task, applies_settings: bool, workspace: Arc<Workspace>) {
        let record = self.node.state.expected_record().ok().flatten().or(self.guard.record.clone());
        self.job = self
            .settings
            .clone()
            .map(|settings| Job::start(task, applies_settings, settings, record, workspace, &self.shared));
    }

    /// Applies what a job has made ready.
    pub(super) fn finish_job(&mut self) -> Result<()> {
        let Some((result, mut job)) =
            self.job.as_mut().and_then(Job::take).and_then(|result| Some((result, self.job.take()?)))
        else {
            return Ok(());
        };
        let error = match result
            .map(|desired| (impatient(&self.node, &job.workspace).reconcile(&desired.goal), desired))
        {
            Ok((Err(error), desired)) if error.kind == Kind::Locked => {
                job.put_back(desired);
                self.job = Some(job);
                return Err(error);
            }
            Ok((Ok(Outcome { lacking: Some((generation, lacking)), steps, .. }), desired)) if !job.is_replenishing => {
                steps.iter().for_each(Step::log);
                self.start_job(
                    Task::Replenish(Box::new((desired, generation, lacking))),
                    job.applies_settings,
                    job.workspace.clone(),
                );
                return Ok(());
            }
            Ok((Ok(outcome), desired)) => match outcome.failure().filter(|_| outcome.lacking.is_some()) {
                Some(error) => error,
                None => {
                    self.accept(&job, &desired, outcome);
                    return Ok(());
                }
            },
            Ok((Err(error), _)) | Err(error) => error,
        };
        if job.applies_settings {
            return self.reject(error);
        }
        tracing::error!(kind = %error.kind, "{}", printable(&error.line()));
        self.retry.failed();
        Ok(())
    }

    fn accept(&mut self, job: &Job, desired: &Desired, outcome: Outcome) {
        desired.warnings.iter().for_each(Warning::log);
        self.guard.absorb(&self.node, outcome, &self.shared.metrics);
        self.retry.reset();
        if job.applies_settings {
            (self.is_pending, self.has_applied, self.rejection) = (false, true, None);
            tracing::info!(generation = self.guard.current().map(|current| current.number), "the settings are applied");
        }
    }

    /// Keeps trying what may pass. What will not is fatal only at the start, with nothing to fall back on.
    fn reject(&mut self, error: Error) -> Result<()> {
        use Kind::*;

        let may_pass =
            matches!(error.kind, Download | DigestMismatch | Unverified | DiskFull | Io | StateDamaged | NetworkInUse);
        let has_fallback =
            self.inputs.keeps_last_good() && self.guard.current().is_some_and(|current| !current.is_empty());
        if !(may_pass || has_fallback || self.has_applied || self.has_reloaded) {
            return Err(error);
        }
        // These depend on the node too, which may change with no change of ours.
        self.is_pending =
            may_pass || matches!(error.kind, MissingPlugin | Obstructed | PermissionDenied | ReadOnly | Noexec);
        self.retry.failed();
        tracing::error!(kind = %error.kind, retrying = self.is_pending, "the settings are not applied: {}", printable(&error.line()));
        self.rejection = Some(error);
        Ok(())
    }
}
