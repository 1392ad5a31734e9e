//! Keeps the node as the record says. Each check finds the drift and repairs it, and the `Guard`
//! remembers between checks what is still wrong and what must wait.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::contest::{self, Contests};
use super::inotify::Writers;
use super::jobs::{BackgroundJobs, Retry};
use super::shared::{Events, Shared};
use crate::install::{self, FileState, Goal, RunOptions, RunOutcome};
use crate::node::{Node, ProgramResults, WaitReason};
use crate::settings::Settings;
use crate::state::{Contest, Entry, Generation, LOCK_TIMEOUT, Record, Step, VerdictKind};
use crate::sys::{
    Error, ErrorKind, PublicText, Result, Warning, base_name, checkpoint, is_config_name,
};

/// How soon the node is checked again after files have been written.
const RECHECK_AFTER: Duration = Duration::from_millis(500);
/// How often to check while a link is in our config's way. No event tells that it has gone.
const CLASH_RECHECK_AFTER: Duration = Duration::from_secs(5);
const CAUSE: &str = "watch";
/// How often every file, the store included, is hashed again instead of trusted by its stamp.
const REHASH_EVERY: Duration = Duration::from_secs(3600);
/// A wait for the lock is logged once it has lasted this long.
const NOTICEABLE_LOCK_WAIT: Duration = Duration::from_secs(1);
/// How many stale configs and unwanted plugins one repair takes out. Each costs several syncs, and
/// a missing plugin must not wait for thousands of them.
const MAX_RETIREMENTS: usize = 16;

/// Repairs drift from the record, and knows what could not be repaired.
pub struct Guard {
    node: Arc<Node>,
    shared: Arc<Shared>,
    pub background: BackgroundJobs,
    /// The record as last seen. It stands in if the one on disk is lost.
    pub record: Option<Record>,
    /// The files that are still wrong after the last check.
    drift: BTreeMap<PathBuf, FileState>,
    writers: Writers,
    contests: Contests,
    /// The contests as they were last stored in the state dir.
    stored_contests: Vec<Contest>,
    /// The files that could not be repaired, and why. They are left alone until `retry` is due.
    failing: BTreeMap<PathBuf, Error>,
    /// Why the last check failed as a whole, if it did.
    check_error: Option<Error>,
    retry: Retry,
    /// The warnings since the last check that had all its answers, so that each is logged once.
    warned: Vec<Warning>,
    /// What the programs that were run had answered, in the last check that had all its answers.
    pub answers: ProgramResults,
    /// Whether that same check found that another config wins over ours.
    pub is_shadowed: bool,
    rehash_at: Instant,
    recheck_at: Option<Instant>,
    locked_out: Option<LockedOut>,
}

/// A stretch of time in which another run has held the lock.
struct LockedOut {
    since: Instant,
    is_logged: bool,
}

impl Guard {
    pub fn new(node: Arc<Node>, shared: Arc<Shared>) -> Result<Self> {
        let record = match node.state.expected_record() {
            // A lack of resources is not fatal: the first check reads the record again.
            Err(error) if error.is_resource_error() => None,
            record => record?,
        };
        Ok(Self {
            background: BackgroundJobs::new(node.clone(), shared.clone()),
            record,
            drift: BTreeMap::new(),
            writers: Writers::default(),
            contests: Contests::default(),
            // A note that cannot be read lapses by itself.
            stored_contests: node.state.contests().unwrap_or_default(),
            failing: BTreeMap::new(),
            check_error: None,
            retry: Retry::up_to(Duration::from_secs(4)),
            warned: Vec::new(),
            answers: ProgramResults::default(),
            is_shadowed: false,
            rehash_at: next_rehash(),
            recheck_at: None,
            locked_out: None,
            node,
            shared,
        })
    }

    pub fn current(&self) -> Option<&Generation> {
        self.record.as_ref().map(|record| &record.current)
    }

    /// Returns true if the current generation's configs have not yet been published.
    fn awaits_first_publication(&self) -> bool {
        self.current()
            .is_some_and(|current| current.waits_for.is_some())
    }

    /// Drops the cached state of each file that the events have touched, or of all files if events
    /// were lost, and records which files are being written.
    pub fn note_events(&mut self, events: &Events) {
        if events.overflow {
            tracing::info!("events were lost; looking at everything");
            self.node.entries.forget_all();
        }
        for path in &events.touched {
            self.node.entries.forget(path);
        }
        self.writers.update(&events.writing);
    }

    /// Returns true if a program may be part-way through writing this real path.
    pub fn is_being_written(&self, real: &Path) -> bool {
        self.writers.includes(real)
    }

    /// Compares the node with the record, repairs what it can, and starts jobs for the slow work
    /// that the rest needs. `settings` name the sources from which the store is refilled.
    ///
    /// It fails only if another run holds the lock. Any other error is logged and retried.
    pub fn check_and_repair(&mut self, settings: Option<&Settings>) -> Result<()> {
        match self.background.collect_finished() {
            Ok(true) => self.retry.reset(),
            Ok(false) => {}
            Err(error) => self.record_failed_check(error, true),
        }
        let rehash_store = Instant::now() >= self.rehash_at;
        if rehash_store {
            self.node.entries.forget_all();
            self.rehash_at = next_rehash();
        }

        let options = RunOptions {
            held_paths: self.paths_to_leave_alone(),
            rehash_store,
            trial: settings.map(|settings| settings.trial).unwrap_or_default(),
            refuses_regressions: settings.is_none_or(|settings| settings.refuses_regressions),
            max_retirements: MAX_RETIREMENTS,
            ..RunOptions::without_waiting(CAUSE)
        };
        let goal = Goal::Keep(self.record.as_ref().and_then(Record::installed).cloned());
        let mut outcome = RunOutcome::default();
        let prerequisites = match self
            .background
            .installer
            .attempt(&goal, &options, &mut outcome)
        {
            Ok(prerequisites) => {
                if !outcome.is_provisional {
                    self.answers = self.background.installer.answers().programs;
                }
                self.record_outcome(outcome);
                prerequisites
            }
            Err(error) if error.kind == ErrorKind::Locked => return Err(error),
            Err(error) => {
                self.record_failed_check(error, self.awaits_first_publication());
                None
            }
        };

        let was_running_plugins = self.background.is_running_plugins();
        self.background.start_needed(prerequisites, settings);
        // A first publication that waits for its answers has kept this check from repairing. The
        // next check leaves the configs out, so run it at once.
        if !was_running_plugins && self.background.is_running_plugins() {
            self.shared.inbox.wake();
        }
        Ok(())
    }

    /// Returns the paths that a repair must leave alone for now: those that are contested, are
    /// being written, or wait for a retry or a trial.
    fn paths_to_leave_alone(&self) -> BTreeSet<PathBuf> {
        let mut held: BTreeSet<PathBuf> = self.contests.paused_paths(Instant::now()).collect();
        let Some(current) = self.current() else {
            return held;
        };
        for dir in [&current.bin_dir, &current.conf_dir] {
            held.extend(
                self.writers
                    .names_in(&self.node.root.follow(dir))
                    .map(|name| dir.join(name)),
            );
        }
        if self.retry.is_waiting() {
            held.extend(self.failing.keys().cloned());
        }
        // A first publication that waits for its trial must not hold up the repairs.
        if self.background.is_running_plugins() && current.waits_for.is_some() {
            held.extend(current.configs().map(|(path, _)| path.clone()));
        }
        held
    }

    /// Records the outcome of a run, which may be the guard's or the applier's: logs its steps,
    /// updates the metrics, and remembers what is still wrong and when to check again.
    pub fn record_outcome(&mut self, outcome: RunOutcome) {
        for step in &outcome.steps {
            step.log();
        }
        if let Some(verdict) = outcome
            .verdict
            .as_ref()
            .filter(|verdict| verdict.kind == VerdictKind::Passed)
        {
            tracing::info!("the trial {verdict}");
        }
        self.record_warnings(&outcome);
        self.record_drift(&outcome);
        self.record_failures(&outcome.failures);

        // A file that has only just been written cannot be trusted by its stamp. Looking again soon
        // hashes it while it is still in memory, and leaves the idle resync with metadata only.
        if !outcome.steps.is_empty() {
            self.recheck_at = Some(Instant::now() + RECHECK_AFTER);
        } else if matches!(outcome.wait, Some(WaitReason::Clash(_))) {
            self.recheck_at = Some(Instant::now() + CLASH_RECHECK_AFTER);
        }
        self.recheck_at.take_if(|time| *time <= Instant::now());

        self.check_error = None;
        self.locked_out = None;
        self.record = outcome.record.or(self.record.take());
        self.settle_contests();
    }

    /// Logs the run's new warnings, and records whether another config wins over ours. A run that
    /// lacked some answer may have judged wrongly, so it changes no alert.
    fn record_warnings(&mut self, outcome: &RunOutcome) {
        let warnings = outcome.warnings.clone();
        let new_warnings: Vec<Warning> = warnings
            .iter()
            .filter(|warning| !self.warned.contains(warning))
            .cloned()
            .collect();
        for warning in &new_warnings {
            warning.log();
        }

        if outcome.is_provisional {
            self.warned.extend(new_warnings);
        } else {
            self.warned = warnings;
            self.is_shadowed = outcome.is_shadowed;
            self.shared.metrics.shadowed.set(outcome.is_shadowed.into());
        }
    }

    /// Remembers the drift that the run has left. For a repair, it also counts the newly drifted
    /// and the repaired files, and records each repair in case the file is contested.
    fn record_drift(&mut self, outcome: &RunOutcome) {
        let known = std::mem::replace(&mut self.drift, outcome.drift.clone());
        for (path, state) in &outcome.drift {
            if outcome.is_repair && !known.contains_key(path) {
                self.shared.metrics.count_drift(*state);
            }
        }
        for step in &outcome.steps {
            if let Some(state) = self.drift.remove(&step.path)
                && outcome.is_repair
            {
                self.shared.metrics.count_repair(state);
                self.record_repair(step, state);
            }
        }
    }

    /// Remembers the files that the run could not repair, and schedules their retry. A failure is
    /// logged and noted as a refusal only if it is the file's first, or of another kind than
    /// before.
    fn record_failures(&mut self, failures: &BTreeMap<PathBuf, Error>) {
        // A file stops failing once it has no drift. The exception is a config whose first
        // publication was refused: that is no drift, but it waits for its retry all the same.
        let configs_wait = self.retry.is_waiting() && self.awaits_first_publication();
        self.failing.retain(|path, _| {
            self.drift.contains_key(path) || (configs_wait && is_config_name(&base_name(path)))
        });

        for (path, error) in failures {
            self.shared.metrics.repair_failures.inc();
            let earlier = self.failing.insert(path.clone(), error.clone());
            if earlier.is_none_or(|earlier| earlier.kind != error.kind) {
                tracing::error!(path = &*path.to_string_lossy(), kind = %error.kind, "cannot repair: {}", error.one_line());
                install::note_refusal(&self.node, &RunOptions::without_waiting(CAUSE), error);
            }
        }
        if !failures.is_empty() {
            self.retry.failed();
        } else if self.failing.is_empty() {
            self.retry.reset();
        }
    }

    /// Records that another run's lock has cut a turn short. A wait is logged once it is
    /// noticeable, and counts as a failed check after `LOCK_TIMEOUT`.
    pub fn record_locked_out(&mut self) {
        let locked_out = self.locked_out.get_or_insert(LockedOut {
            since: Instant::now(),
            is_logged: false,
        });
        if locked_out.since.elapsed() >= LOCK_TIMEOUT {
            self.record_failed_check(self.node.state.lock_timeout_error(LOCK_TIMEOUT), false);
        } else if locked_out.since.elapsed() >= NOTICEABLE_LOCK_WAIT && !locked_out.is_logged {
            locked_out.is_logged = true;
            tracing::info!("waiting for another run to release the lock");
        }
    }

    /// Records a check that failed as a whole, and schedules a retry. If the error
    /// `is_about_configs`, the configs are left alone until then, so that the plugins can be
    /// repaired meanwhile.
    fn record_failed_check(&mut self, error: Error, is_about_configs: bool) {
        let is_known = |earlier: &Error| earlier.kind == error.kind;
        if !self
            .check_error
            .iter()
            .chain(self.failing.values())
            .any(is_known)
        {
            tracing::error!(kind = %error.kind, "cannot check the node: {}", error.one_line());
        }
        if is_about_configs && let Some(record) = &self.record {
            self.failing.extend(
                record
                    .current
                    .configs()
                    .map(|(path, _)| (path.clone(), error.clone())),
            );
        }
        self.retry.failed();
        self.check_error = Some(error);
        self.recheck_at = None;
    }

    /// Records that `step` has repaired a file, and warns if a contest begins with that repair.
    fn record_repair(&mut self, step: &Step, state: FileState) {
        let (path, found) = (&step.path, step.before.as_ref().and_then(Entry::digest));
        let rival = || contest::guess_rival(&self.node.root, path);
        if let Some(contest) =
            self.contests
                .record_repair(path, state, found, rival, Instant::now())
        {
            tracing::warn!(
                path = &*path.to_string_lossy(),
                difference = contest.difference,
                observed = contest.observed,
                rival = contest.rival,
                "contested: another writer keeps reverting this file, so its repairs back off; {}",
                self.way_to_end_contest(path)
            );
        }
    }

    fn way_to_end_contest(&self, path: &Path) -> String {
        let advice = |current| install::way_to_end_contest(current, path);
        self.current().map(advice).unwrap_or_default()
    }

    /// Ends the contests that have died down, and stores the remaining ones for `status` to show.
    fn settle_contests(&mut self) {
        for path in self
            .contests
            .end_quiet_contests(|path| self.drift.contains_key(path), Instant::now())
        {
            tracing::info!(path = &*path.to_string_lossy(), "no longer contested");
        }
        // If the write fails, the next check tries again.
        let contests = self.contests.descriptions();
        if contests != self.stored_contests && self.node.state.store_contests(&contests).is_ok() {
            self.stored_contests = contests;
        }
    }

    pub fn contested_count(&self) -> usize {
        self.contests.descriptions().len()
    }

    /// Returns true if there is a record, and the last check succeeded and left no drift.
    pub fn is_in_sync(&self) -> bool {
        self.record.is_some() && self.check_error.is_none() && self.drift.is_empty()
    }

    /// Returns why the recorded plugins are not known to be intact, which makes the watcher
    /// unready. A repair under way, a contest and a plugin that resists `remove` are no such
    /// reason.
    pub fn unready_reason(&self) -> Option<PublicText> {
        let is_plugin = |path: &Path| {
            self.current().is_some_and(|current| {
                path.parent() == Some(&current.bin_dir) && !current.removes(path)
            })
        };
        if let Some((path, error)) = self
            .failing
            .iter()
            .find(|(path, _)| is_plugin(path) && !self.contests.is_contested(path))
        {
            let lead = format!("{} cannot be repaired", path.display());
            return Some(error.public().with_prefix(lead));
        }
        if self.failing.is_empty() {
            self.check_error.as_ref().map(Error::public)
        } else {
            None
        }
    }

    /// Returns why some file is not as recorded and will not be soon, for the Node's condition: a
    /// contest, a failed repair or a failed check.
    pub fn lasting_drift(&self) -> Option<PublicText> {
        if let Some(contest) = self.stored_contests.first() {
            let Contest {
                path, difference, ..
            } = contest;
            return Some(PublicText::vetted(format!(
                "{path} keeps being {difference}; {}",
                self.way_to_end_contest(Path::new(path))
            )));
        }
        let failing = self
            .failing
            .iter()
            .next()
            .map(|(path, error)| error.public().with_prefix(path.display()));
        failing.or(self.check_error.as_ref().map(Error::public))
    }

    /// Returns when the node must be checked again even without an event.
    pub fn next_deadline(&self) -> Instant {
        let now = Instant::now();
        let mut deadlines = vec![
            self.writers.next_deadline(),
            self.contests.next_deadline(now),
            self.node.absences.next_deadline(),
            self.recheck_at,
        ];
        if self.check_error.is_some() || !self.failing.is_empty() {
            // An overdue retry is held up by something else, and must not make the loop spin.
            deadlines.push(
                self.retry
                    .due
                    .map(|due| due.max(now + Duration::from_millis(250))),
            );
        }
        deadlines
            .into_iter()
            .flatten()
            .fold(self.rehash_at, Instant::min)
    }
}

fn next_rehash() -> Instant {
    Instant::now() + checkpoint::period("rehash", REHASH_EVERY)
}
