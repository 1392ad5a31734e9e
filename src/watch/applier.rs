//! Applies the settings: notices when they change, takes them through the `Installer` one step in
//! each turn of the loop, and retries after a failure.

use std::path::PathBuf;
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
    self, DownloadContext, Goal, Installer, Prerequisites, ResolvedGoal, RunOptions, RunOutcome,
};
use crate::node::Node;
use crate::settings::{Settings, WatchSettings};
use crate::state::Generation;
use crate::sys::{Error, ErrorKind, Result, Root, Stamp, Warning, WarningKind};

/// Applies the settings without blocking the loop.
///
/// A job resolves the settings into a goal, and the loop then attempts that goal. If the attempt
/// needs slow work first, another job does that work, and the loop attempts the goal again.
pub struct Applier {
    pub inputs: Inputs,
    pub progress: SettingsProgress,
    /// The latest settings that were valid, merged with the remembered ones. They name the sources
    /// from which the store is refilled.
    pub settings: Option<Settings>,
    /// The layout at the start. Its root and state dir cannot change while the watcher runs.
    layout: Layout,
    /// The watch settings at the start, which the service thread still goes by.
    watching_at_start: WatchSettings,
    shared: Arc<Shared>,
    /// Kept until the settings are in force or change, so that a retry downloads nothing again.
    pub installer: Arc<Installer>,
    /// The job that is resolving the settings, or preparing the next attempt.
    job: Option<Job<ResolvedGoal>>,
    /// The goal that a job has returned, kept here while another run holds the lock.
    ready_goal: Option<ResolvedGoal>,
    retry: Retry,
    /// Why the settings are being applied, for the history.
    cause: String,
    /// The last error that was logged for these settings. A retry that meets it again logs nothing.
    logged_error: Option<Error>,
    /// The number of the generation that the settings last led to. A later generation is another
    /// run's, and is left as it is.
    in_force_at: Option<u64>,
    /// The stamp, as last seen, of the vars file that the record's pending templates wait for.
    vars_file_stamp: Option<Stamp>,
    purpose: Purpose,
}

/// Why the settings are due, which decides how much of the node they may change.
#[derive(Clone, Copy, PartialEq)]
enum Purpose {
    /// The watcher has started. It applies its settings, unless a rollback has undone them.
    Start,
    /// The settings have changed, or SIGHUP has asked for them.
    Apply,
    /// The values have come for configs that another run declared. The watcher publishes those, and
    /// leaves its own settings out.
    Complete,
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
            watching_at_start: inputs.watching.clone(),
            installer: Arc::new(Installer::new(node.clone(), false)),
            job: None,
            ready_goal: None,
            retry: Retry::up_to(Duration::from_secs(120)),
            cause: "watch: started".into(),
            logged_error: None,
            in_force_at: None,
            vars_file_stamp: None,
            purpose: Purpose::Start,
            inputs,
            layout,
            shared,
        }
    }

    /// Notices changes to the settings and the record, and takes due settings one step further.
    /// `is_hang_up` says that SIGHUP has arrived.
    ///
    /// An error ends the watcher, unless it only says that another run holds the lock.
    pub fn advance(&mut self, guard: &mut Guard, is_hang_up: bool) -> Result<()> {
        // A record that cannot be read is the guard's to report.
        let record = self.installer.node.state.expected_record();
        self.reload_if_changed(
            guard,
            is_hang_up,
            record
                .iter()
                .flatten()
                .map(|record| record.current.number)
                .next(),
        );
        match record {
            Ok(None) => {
                self.purpose = Purpose::Apply;
                self.progress.record_lost();
            }
            Ok(Some(record)) if self.progress.yield_if_overtaken(&record.current) => {
                tracing::info!(
                    "another run changed the node, so the settings wait for their next change or SIGHUP"
                );
                self.drop_work();
            }
            _ => {}
        }
        self.reapply_if_vars_file_changed(guard);

        match self.step(guard) {
            Err(error) if error.kind != ErrorKind::Locked => self.reject(error, guard),
            stepped => stepped,
        }
    }

    /// Returns when the next retry is due, if the settings are waiting for one.
    pub fn next_deadline(&self) -> Option<Instant> {
        if self.progress.is_due() && self.job.is_none() {
            self.retry.due
        } else {
            None
        }
    }

    /// Makes the settings due again if their meaning has changed or SIGHUP has arrived. Without
    /// SIGHUP, nothing is read while a program is still writing one of the input files.
    fn reload_if_changed(&mut self, guard: &Guard, is_hang_up: bool, base_generation: Option<u64>) {
        let is_being_written =
            |(root, path): &(Root, PathBuf)| guard.is_being_written(&root.follow(path));
        if !is_hang_up && self.inputs.paths.iter().any(is_being_written) {
            return;
        }
        // A retry reads the inputs again even if their stamps are the same, because the last read
        // may have failed for lack of a resource.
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
        // A vars file that appears after a reboot is part of the start.
        let is_still_starting =
            self.purpose == Purpose::Start && self.inputs.has_only_gained_values && !is_hang_up;
        if !is_still_starting {
            self.purpose = Purpose::Apply;
        }
        self.progress.settings_changed(base_generation);
        self.drop_work();
        if self.inputs.settings().is_ok()
            && !self
                .inputs
                .watching
                .has_same_startup_settings(&self.watching_at_start)
        {
            tracing::warn!("a change of listen, annotate-node or node-condition takes a restart");
        }
    }

    /// Makes the settings due again if the vars file that the record waits for has changed.
    ///
    /// An earlier run may have left configs waiting for a vars file that our settings do not name,
    /// so `Inputs` would not notice that file.
    fn reapply_if_vars_file_changed(&mut self, guard: &Guard) {
        let Some(Generation {
            number,
            pending_templates: Some(pending),
            ..
        }) = guard.current()
        else {
            return;
        };
        let is_ours = self.in_force_at == Some(*number);
        // Completing another run's configs must not hide that our own settings were rejected.
        if self.progress.is_due() || (!is_ours && self.progress.rejection().is_some()) {
            return;
        }
        let file = self.layout.root.follow(&pending.vars_file);
        let stamp = file.metadata().ok().map(|metadata| Stamp::of(&metadata));
        if stamp != self.vars_file_stamp && !guard.is_being_written(&file) {
            self.vars_file_stamp = stamp;
            self.cause = "watch: a vars file changed".into();
            self.purpose = if is_ours {
                Purpose::Apply
            } else {
                Purpose::Complete
            };
            self.progress.settings_changed(Some(*number));
        }
    }

    /// Cancels the running job, and forgets the downloads, the retry and the last logged error.
    fn drop_work(&mut self) {
        self.logged_error = None;
        self.job = None;
        self.ready_goal = None;
        self.installer = Arc::new(Installer::new(self.installer.node.clone(), false));
        self.retry.reset();
    }

    /// Attempts the goal if a job has returned one. Otherwise starts to resolve the settings, if
    /// they are due and neither a job nor the pause of a retry is under way.
    fn step(&mut self, guard: &mut Guard) -> Result<()> {
        if let Some(result) = Job::take_result(&mut self.job) {
            self.ready_goal = Some(result?);
        }
        if let Some(resolved) = self.ready_goal.take() {
            return self.attempt(resolved, guard);
        }
        let should_start = self.progress.is_due() && self.job.is_none() && !self.retry.is_waiting();
        if should_start {
            self.start_resolving(guard)?;
        }
        Ok(())
    }

    /// Deals with any interrupted change, and starts the job that resolves the settings into a
    /// goal. Fails if the settings are invalid, or name another root or state dir.
    fn start_resolving(&mut self, guard: &Guard) -> Result<()> {
        let settings = self.inputs.settings().clone()?;
        if settings.layout.root != self.layout.root
            || settings.layout.state_dir != self.layout.state_dir
        {
            let message = "root and state-dir cannot change while the watcher runs";
            return Err(Error::new(ErrorKind::Settings, message).remedy("restart it"));
        }

        let mut outcome = RunOutcome::default();
        let recovered = self
            .installer
            .recover(&RunOptions::without_waiting(&self.cause), &mut outcome);
        log_partial_work(&outcome);

        // The record as last seen stands in for a lost one.
        let (installer, record) = (self.installer.clone(), recovered?.or(guard.record.clone()));
        let layers = match self.purpose {
            Purpose::Start | Purpose::Apply => self.inputs.layers.clone(),
            Purpose::Complete => self.inputs.layers.naming_nothing(),
        };
        let merged = install::merge(&layers, record.as_ref())?;
        if self.purpose != Purpose::Complete {
            self.settings = Some(merged.settings.clone());
        }
        let is_start = self.purpose == Purpose::Start;
        let work = move |hooks: &_| match &record {
            Some(record) if is_start && installer.were_rolled_back(&layers, hooks, record) => {
                Ok(leave_rollback_standing())
            }
            _ => installer.resolve(&merged, hooks, record.as_ref()),
        };
        self.job = Some(Job::start(&self.shared, work));
        Ok(())
    }

    /// Tries to bring the node to the goal. If the attempt needs slow work first, a job is started
    /// for it. If another run holds the lock, the goal is kept for the next turn. If one has
    /// changed the record, the goal is dropped, and the next turn merges the settings again.
    ///
    /// A failed repair does not count against the settings: the guard reports and retries it.
    fn attempt(&mut self, resolved: ResolvedGoal, guard: &mut Guard) -> Result<()> {
        let settings = self.settings.as_ref();
        let options = RunOptions {
            trial: settings.map(|settings| settings.trial).unwrap_or_default(),
            refuses_regressions: settings.is_none_or(|settings| settings.refuses_regressions),
            retries_undone_change: self.purpose == Purpose::Apply,
            ..RunOptions::without_waiting(&self.cause)
        };
        let mut outcome = RunOutcome::default();
        let attempted = self
            .installer
            .attempt(&resolved.goal, &options, &mut outcome);
        let failure = if outcome.is_repair {
            None
        } else {
            outcome.combined_failure()
        };
        if matches!(attempted, Ok(None)) && failure.is_none() {
            self.accept(&resolved, outcome, guard);
            return Ok(());
        }

        log_partial_work(&outcome);
        match attempted {
            Ok(Some(prerequisites)) => {
                self.start_preparing(resolved, prerequisites, options);
                Ok(())
            }
            Ok(None) => failure.map_or(Ok(()), Err),
            Err(error) => {
                if error.kind == ErrorKind::Locked
                    && !resolved.goal.is_outdated(outcome.record.as_ref())
                {
                    self.ready_goal = Some(resolved);
                }
                Err(error)
            }
        }
    }

    /// Starts the job that does the downloads, plugin runs and trials that an attempt has asked
    /// for. The job hands the goal back for the next attempt.
    fn start_preparing(
        &mut self,
        resolved: ResolvedGoal,
        prerequisites: Prerequisites,
        options: RunOptions,
    ) {
        let (installer, settings) = (self.installer.clone(), self.settings.clone());
        let work = move |hooks: &DownloadHooks| {
            let options = RunOptions {
                cancel: hooks.cancel.clone(),
                ..options
            };
            installer.meet_prerequisites(
                &prerequisites,
                &options,
                settings
                    .as_ref()
                    .map(|settings| DownloadContext { settings, hooks }),
            );
            Ok(resolved)
        };
        self.job = Some(Job::start(&self.shared, work));
    }

    /// Records that the settings are in force, and hands the outcome to the guard.
    fn accept(&mut self, resolved: &ResolvedGoal, outcome: RunOutcome, guard: &mut Guard) {
        for warning in &resolved.warnings {
            warning.log();
        }
        install::forget_refused_settings(
            &self.installer.node,
            &RunOptions::without_waiting(&self.cause),
        );
        if let Some(runtime) = outcome.runtime.as_ref().or(resolved.runtime.as_ref()) {
            tracing::info!("the runtime is {runtime}");
        }
        guard.record_outcome(outcome);
        self.progress.mark_applied();
        let are_ours_left_out =
            self.purpose == Purpose::Complete || matches!(resolved.goal, Goal::Keep(None));
        self.in_force_at = match guard.current() {
            Some(current) if !are_ours_left_out => Some(current.number),
            _ => None,
        };
        // Discard the workspace by hand, because the job's thread may hold the installer for a
        // moment longer.
        self.installer.workspace.discard();
        self.drop_work();
        tracing::info!(
            generation = guard.current().map(|current| current.number),
            "the settings are applied"
        );
    }

    /// Stores and logs why the settings could not be applied, and schedules a retry if one could
    /// help. Returns the error only if it must end the watcher.
    fn reject(&mut self, error: Error, guard: &Guard) -> Result<()> {
        // `watch` has no --force.
        let error = match error.kind {
            ErrorKind::TrialFailed => error.bypass("turn the trial off to install it all the same"),
            _ => error.without_bypass(),
        };
        install::note_refused_settings(
            &self.installer.node,
            &RunOptions::without_waiting(&self.cause),
            &error,
        );

        // With `keep-last-good`, a failed trial or a regression is not fatal even on an empty node.
        // A trial may fail for a link that is not up yet, and a restart would download everything
        // again.
        let is_installed = guard.current().is_some_and(|current| !current.is_empty());
        let is_trial_or_regression =
            matches!(error.kind, ErrorKind::TrialFailed | ErrorKind::Regression);
        // A change that the runtime has rejected is never fatal, or each restart would try it
        // again.
        let has_fallback = error.kind == ErrorKind::RuntimeNotReady
            || (self.inputs.keeps_last_good() && (is_installed || is_trial_or_regression));
        self.progress.mark_failed(error.clone(), has_fallback)?;

        let retrying = self.progress.is_due();
        if retrying {
            self.installer.start_over();
            self.retry.failed();
        } else {
            self.drop_work();
        }
        if self.logged_error.as_ref() != Some(&error) {
            tracing::error!(kind = %error.kind, retrying, "the settings are not applied: {}", error.one_line());
        }
        self.logged_error = retrying.then_some(error);
        Ok(())
    }
}

/// Returns the goal of a watcher that starts after its settings were rolled back.
fn leave_rollback_standing() -> ResolvedGoal {
    let message = "the rollback stands, so the settings that it undid are left out; to apply them again, reload the watcher (SIGHUP)";
    ResolvedGoal {
        goal: Goal::Keep(None),
        warnings: vec![Warning::new(WarningKind::SettingsWillReturn, message)],
        runtime: None,
    }
}

/// Logs what an attempt has repaired or recovered, although it did not reach its goal.
fn log_partial_work(outcome: &RunOutcome) {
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
