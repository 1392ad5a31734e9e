//! Applies the settings: notices that they changed, takes them through the flow, and retries.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::guard::Guard;
use super::inputs::Inputs;
use super::jobs::{Job, Retry};
use super::settings_progress::SettingsProgress;
use super::shared::Shared;
use crate::cni::Layout;
use crate::download::DownloadHooks;
use crate::install::{
    self, DownloadContext, Installer, Prerequisites, ResolvedGoal, RunOptions, RunOutcome,
};
use crate::node::Node;
use crate::settings::{Settings, WatchSettings};
use crate::state::Generation;
use crate::sys::{Error, ErrorKind, Result, Stamp, WarningKind};

pub struct Applier {
    pub inputs: Inputs,
    pub progress: SettingsProgress,
    /// The latest that were valid. They name the sources that refill the store.
    pub settings: Option<Settings>,
    /// What is fixed at the start.
    layout: Layout,
    watching: WatchSettings,
    shared: Arc<Shared>,
    /// It lasts until the settings are in force or change, so that a retry downloads nothing again.
    pub flow: Arc<Installer>,
    job: Option<Job<ResolvedGoal>>,
    /// What a job has made ready, while another run holds the lock.
    ready: Option<ResolvedGoal>,
    retry: Retry,
    /// Why the settings are being applied, for the history.
    cause: String,
    /// The last error that these settings met. A retry that meets it again is no news.
    logged: Option<Error>,
    /// The generation that the settings last came to. A later one is another run's, and stands.
    in_force_at: Option<u64>,
    /// The vars file that the record waits for, as last seen.
    awaited_values: Option<Stamp>,
}

impl Applier {
    pub fn new(
        inputs: Inputs,
        layout: Layout,
        node: &Arc<Node>,
        guard: &Guard,
        shared: Arc<Shared>,
    ) -> Self {
        Self {
            progress: SettingsProgress::new(guard.current().map(|current| current.number)),
            settings: None,
            watching: inputs.watching.clone(),
            flow: Arc::new(Installer::new(node.clone(), false)),
            job: None,
            ready: None,
            retry: Retry::up_to(Duration::from_secs(120)),
            cause: "watch: started".into(),
            logged: None,
            in_force_at: None,
            awaited_values: None,
            inputs,
            layout,
            shared,
        }
    }

    /// Does what can be done now. An error ends the watcher, unless it only says that the node is
    /// locked.
    pub fn advance(&mut self, guard: &mut Guard, is_hang_up: bool) -> Result<()> {
        // A record that cannot be read is the guard's to report.
        let record = self.flow.node.state.expected_record();
        self.follow_inputs(
            guard,
            is_hang_up,
            record
                .iter()
                .flatten()
                .map(|record| record.current.number)
                .next(),
        );
        match record {
            Ok(None) => self.progress.record_lost(),
            Ok(Some(record)) if self.progress.record_seen(&record.current) => {
                tracing::info!(
                    "another run changed the node, so the settings wait for their next change or SIGHUP"
                );
                self.drop_work();
            }
            _ => {}
        }
        self.follow_awaited_values(guard);

        match self.step(guard) {
            Err(error) if error.kind != ErrorKind::Locked => self.reject(error, guard),
            stepped => stepped,
        }
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        if self.progress.is_due() && self.job.is_none() {
            self.retry.due
        } else {
            None
        }
    }

    fn follow_inputs(&mut self, guard: &Guard, is_hang_up: bool, basis: Option<u64>) {
        if !is_hang_up
            && self
                .inputs
                .paths
                .iter()
                .any(|(root, path)| guard.is_being_written(&root.follow(path)))
        {
            return;
        }
        // The machine may have failed a read of an input, which then looks no different.
        let is_retry = self
            .next_deadline()
            .is_some_and(|due| due <= Instant::now());
        if !self.inputs.refresh(is_hang_up || is_retry) && !is_hang_up {
            return;
        }

        let cause = if is_hang_up {
            "SIGHUP"
        } else {
            "an input file changed"
        };
        tracing::info!(cause, "applying the settings again");
        self.cause = format!("watch: {cause}");
        self.progress.settings_changed(basis);
        self.drop_work();
        if self.inputs.settings().is_ok() && !self.inputs.watching.serves_like(&self.watching) {
            tracing::warn!("a change of listen, annotate-node or node-condition takes a restart");
        }
    }

    /// An earlier run may have left configs waiting for a vars file that our settings do not name.
    fn follow_awaited_values(&mut self, guard: &Guard) {
        let Some(Generation {
            number,
            unfilled: Some(unfilled),
            ..
        }) = guard.current()
        else {
            return;
        };
        if self.in_force_at != Some(*number) || self.progress.is_due() {
            return;
        }
        let file = self.layout.root.follow(&unfilled.vars_file);
        let stamp = file.metadata().ok().map(|found| Stamp::of(&found));
        if stamp != self.awaited_values && !guard.is_being_written(&file) {
            self.awaited_values = stamp;
            self.cause = "watch: a vars file changed".into();
            self.progress.settings_changed(Some(*number));
        }
    }

    fn drop_work(&mut self) {
        self.logged = None;
        self.job = None;
        self.ready = None;
        self.flow = Arc::new(Installer::new(self.flow.node.clone(), false));
        self.retry.reset();
    }

    fn step(&mut self, guard: &mut Guard) -> Result<()> {
        if let Some(result) = Job::finish(&mut self.job) {
            self.ready = Some(result?);
        }
        if let Some(desired) = self.ready.take() {
            return self.attempt(desired, guard);
        }
        if self.progress.is_due() && self.job.is_none() && !self.retry.is_waiting() {
            self.resolve(guard)?;
        }
        Ok(())
    }

    fn resolve(&mut self, guard: &Guard) -> Result<()> {
        let settings = self.inputs.settings().clone()?;
        if settings.layout.root != self.layout.root
            || settings.layout.state_dir != self.layout.state_dir
        {
            let message = "root and state-dir cannot change while the watcher runs";
            return Err(Error::new(ErrorKind::Settings, message).remedy("restart it"));
        }

        self.settings = Some(settings.clone());
        let mut outcome = RunOutcome::default();
        let settled = self
            .flow
            .recover(&RunOptions::without_waiting(&self.cause), &mut outcome);
        log_interim(&outcome);

        // The record as last seen stands in for a lost one.
        let (flow, record) = (self.flow.clone(), settled?.or(guard.record.clone()));
        let work = move |hooks: &_| {
            flow.resolve(
                DownloadContext {
                    settings: &settings,
                    hooks,
                },
                record.as_ref(),
            )
        };
        self.job = Some(Job::start(&self.shared, work));
        Ok(())
    }

    fn attempt(&mut self, desired: ResolvedGoal, guard: &mut Guard) -> Result<()> {
        let settings = self.settings.as_ref();
        let options = RunOptions {
            trial: settings.map(|it| it.trial).unwrap_or_default(),
            refuses_regressions: settings.is_some_and(|it| it.refuses_regressions),
            ..RunOptions::without_waiting(&self.cause)
        };
        let mut outcome = RunOutcome::default();
        let attempted = self.flow.attempt(&desired.goal, &options, &mut outcome);
        let failure = if outcome.is_repair {
            None
        } else {
            outcome.failure()
        };
        if matches!(attempted, Ok(None)) && failure.is_none() {
            self.accept(&desired, outcome, guard);
            return Ok(());
        }

        log_interim(&outcome);
        match attempted {
            Ok(Some(wants)) => {
                self.prepare(desired, wants, options);
                Ok(())
            }
            Ok(None) => failure.map_or(Ok(()), Err),
            Err(error) => {
                if error.kind == ErrorKind::Locked {
                    self.ready = Some(desired);
                }
                Err(error)
            }
        }
    }

    fn prepare(&mut self, desired: ResolvedGoal, wants: Prerequisites, options: RunOptions) {
        let (flow, settings) = (self.flow.clone(), self.settings.clone());
        let work = move |hooks: &DownloadHooks| {
            let options = RunOptions {
                cancel: hooks.cancel.clone(),
                ..options
            };
            flow.prepare(
                &wants,
                &options,
                settings
                    .as_ref()
                    .map(|settings| DownloadContext { settings, hooks }),
            );
            Ok(desired)
        };
        self.job = Some(Job::start(&self.shared, work));
    }

    fn accept(&mut self, desired: &ResolvedGoal, outcome: RunOutcome, guard: &mut Guard) {
        for warning in &desired.warnings {
            warning.log();
        }
        install::forget_refused_settings(
            &self.flow.node,
            &RunOptions::without_waiting(&self.cause),
        );
        guard.absorb(outcome);
        self.progress.applied();
        self.in_force_at = guard.current().map(|current| current.number);
        // The job's thread may hold the flow for a moment longer.
        self.flow.workspace.discard();
        self.drop_work();
        tracing::info!(
            generation = guard.current().map(|current| current.number),
            "the settings are applied"
        );
    }

    fn reject(&mut self, error: Error, guard: &Guard) -> Result<()> {
        // `watch` has no --force.
        let error = match error.kind {
            ErrorKind::TrialFailed => error.bypass("turn the trial off to publish it all the same"),
            _ => error.without_bypass(),
        };
        install::note_refused_settings(
            &self.flow.node,
            &RunOptions::without_waiting(&self.cause),
            &error,
        );

        // A trial may fail for a link that is not up yet, and a restart would download everything
        // again.
        let is_installed = guard.current().is_some_and(|current| !current.is_empty());
        let has_fallback = self.inputs.keeps_last_good()
            && (is_installed
                || matches!(error.kind, ErrorKind::TrialFailed | ErrorKind::Regression));
        self.progress.failed(error.clone(), has_fallback)?;

        let retrying = self.progress.is_due();
        if retrying {
            self.flow.start_over();
            self.retry.failed();
        } else {
            self.drop_work();
        }
        if self.logged.as_ref() != Some(&error) {
            tracing::error!(kind = %error.kind, retrying, "the settings are not applied: {}", error.line());
        }
        self.logged = retrying.then_some(error);
        Ok(())
    }
}

/// An attempt that did not reach its goal may still have repaired or recovered something.
fn log_interim(outcome: &RunOutcome) {
    for warning in &outcome.warnings {
        if matches!(
            warning.kind,
            WarningKind::Recovered | WarningKind::RecordDamaged
        ) {
            warning.log();
        }
    }
    for step in &outcome.steps {
        step.log();
    }
}
