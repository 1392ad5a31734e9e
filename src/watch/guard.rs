//! Guards the record: one look and its repairs, and what is remembered between looks.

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

const RECHECK_AFTER: Duration = Duration::from_millis(500);
/// No event tells that a link which was in the way has gone.
const CLASH_RECHECK_AFTER: Duration = Duration::from_secs(5);
const CAUSE: &str = "watch";
const REHASH_EVERY: Duration = Duration::from_secs(3600);
/// A wait for the lock that is worth a log line.
const NOTICEABLE: Duration = Duration::from_secs(1);
/// Each costs several syncs, and a missing plugin must not wait for thousands.
const MAX_RETIREMENTS: usize = 16;

pub struct Guard {
    node: Arc<Node>,
    shared: Arc<Shared>,
    pub background: BackgroundJobs,
    /// As last seen. It stands in if the one on disk is lost.
    pub record: Option<Record>,
    /// What is still wrong after the last look.
    drift: BTreeMap<PathBuf, FileState>,
    writers: Writers,
    contests: Contests,
    noted_contests: Vec<Contest>,
    /// Files that could not be repaired. They wait for `retry`.
    failing: BTreeMap<PathBuf, Error>,
    /// Why the last look as a whole failed.
    fault: Option<Error>,
    retry: Retry,
    /// The warnings since the last look that had all its answers, so that each is logged once.
    warned: Vec<Warning>,
    /// What programs had told that look, and whether it found ours shadowed.
    pub answers: ProgramResults,
    pub is_shadowed: bool,
    rehash_at: Instant,
    recheck_at: Option<Instant>,
    locked_out: Option<LockedOut>,
}

struct LockedOut {
    since: Instant,
    is_logged: bool,
}

impl Guard {
    pub fn new(node: Arc<Node>, shared: Arc<Shared>) -> Result<Self> {
        let record = match node.state.expected_record() {
            // The first look meets it again, and retries.
            Err(error) if error.is_of_machine() => None,
            record => record?,
        };
        Ok(Self {
            background: BackgroundJobs::new(node.clone(), shared.clone()),
            record,
            drift: BTreeMap::new(),
            writers: Writers::default(),
            contests: Contests::default(),
            // A note that cannot be read lapses by itself.
            noted_contests: node.state.contests().unwrap_or_default(),
            failing: BTreeMap::new(),
            fault: None,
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

    pub fn hear(&mut self, events: &Events) {
        if events.overflow {
            tracing::info!("events were lost; looking at everything");
            self.node.entries.forget_all();
        }
        for path in &events.touched {
            self.node.entries.forget(path);
        }
        self.writers.hear(&events.writing);
    }

    /// Whether a program may be part-way through writing this real path.
    pub fn is_being_written(&self, real: &Path) -> bool {
        self.writers.includes(real)
    }

    /// Looks and repairs. `settings` name the sources that refill the store. It fails only if
    /// another run holds the lock.
    pub fn look(&mut self, settings: Option<&Settings>) -> Result<()> {
        match self.background.collect() {
            Ok(true) => self.retry.reset(),
            Ok(false) => {}
            Err(error) => self.absorb_fault(error, true),
        }
        let rehash_store = Instant::now() >= self.rehash_at;
        if rehash_store {
            self.node.entries.forget_all();
            self.rehash_at = next_rehash();
        }

        let options = RunOptions {
            held: self.held(),
            rehash_store,
            trial: settings.map(|settings| settings.trial).unwrap_or_default(),
            refuses_regressions: settings.is_some_and(|it| it.refuses_regressions),
            max_retirements: MAX_RETIREMENTS,
            ..RunOptions::without_waiting(CAUSE)
        };
        let goal = Goal::Keep(self.record.as_ref().and_then(Record::installed).cloned());
        let mut outcome = RunOutcome::default();
        let wants = match self.background.flow.attempt(&goal, &options, &mut outcome) {
            Ok(wants) => {
                if !outcome.is_provisional {
                    self.answers = self.background.flow.answers().programs;
                }
                self.absorb(outcome);
                wants
            }
            Err(error) if error.kind == ErrorKind::Locked => return Err(error),
            Err(error) => {
                let waits = self
                    .current()
                    .is_some_and(|current| current.waits_for.is_some());
                self.absorb_fault(error, waits);
                None
            }
        };

        let was_examining = self.background.is_examining();
        self.background.follow(wants, settings);
        // A first publication that now waits for its answers has kept this look from repairing.
        if !was_examining && self.background.is_examining() {
            self.shared.inbox.wake();
        }
        Ok(())
    }

    fn held(&self) -> BTreeSet<PathBuf> {
        let mut held: BTreeSet<PathBuf> = self.contests.held(Instant::now()).collect();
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
        if self.background.is_examining() && current.waits_for.is_some() {
            held.extend(current.configs().map(|(path, _)| path.clone()));
        }
        held
    }

    /// Takes in what a run did: logs, counts, and decides what is held back.
    pub fn absorb(&mut self, outcome: RunOutcome) {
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
        self.absorb_judgement(&outcome);
        self.absorb_drift(&outcome);
        self.absorb_failures(&outcome.failures);

        // A file that has only just been written cannot be trusted by its stamp. Looking again soon
        // hashes it while it is still in memory, and leaves the idle resync with metadata only.
        if !outcome.steps.is_empty() {
            self.recheck_at = Some(Instant::now() + RECHECK_AFTER);
        } else if matches!(outcome.wait, Some(WaitReason::Clash(_))) {
            self.recheck_at = Some(Instant::now() + CLASH_RECHECK_AFTER);
        }
        self.recheck_at.take_if(|time| *time <= Instant::now());

        self.fault = None;
        self.locked_out = None;
        self.record = outcome.record.or(self.record.take());
        self.settle_contests();
    }

    /// A look that went without some answer may have judged wrongly, so it changes no alert.
    fn absorb_judgement(&mut self, outcome: &RunOutcome) {
        let warnings = outcome.warnings.clone();
        let unsaid: Vec<Warning> = warnings
            .iter()
            .filter(|it| !self.warned.contains(it))
            .cloned()
            .collect();
        for warning in &unsaid {
            warning.log();
        }

        if outcome.is_provisional {
            self.warned.extend(unsaid);
        } else {
            self.warned = warnings;
            self.is_shadowed = outcome.is_shadowed;
            self.shared.metrics.shadowed.set(outcome.is_shadowed.into());
        }
    }

    fn absorb_drift(&mut self, outcome: &RunOutcome) {
        let known = std::mem::replace(&mut self.drift, outcome.drift.clone());
        for (path, state) in &outcome.drift {
            if outcome.is_repair && !known.contains_key(path) {
                self.shared.metrics.drifted(*state);
            }
        }
        for step in &outcome.steps {
            if let Some(state) = self.drift.remove(&step.path)
                && outcome.is_repair
            {
                self.shared.metrics.repaired(state);
                self.note_repair(step, state);
            }
        }
    }

    fn absorb_failures(&mut self, failures: &BTreeMap<PathBuf, Error>) {
        // A first publication that was refused is no drift, and waits for its retry all the same.
        let waits = self.retry.is_waiting()
            && self
                .current()
                .is_some_and(|current| current.waits_for.is_some());
        self.failing.retain(|path, _| {
            self.drift.contains_key(path) || (waits && is_config_name(&base_name(path)))
        });

        for (path, error) in failures {
            self.shared.metrics.repair_failures.inc();
            let earlier = self.failing.insert(path.clone(), error.clone());
            if earlier.is_none_or(|earlier| earlier.kind != error.kind) {
                tracing::error!(path = &*path.to_string_lossy(), kind = %error.kind, "cannot repair: {}", error.line());
                install::note_refusal(&self.node, &RunOptions::without_waiting(CAUSE), error);
            }
        }
        if !failures.is_empty() {
            self.retry.failed();
        } else if self.failing.is_empty() {
            self.retry.reset();
        }
    }

    /// Takes in a turn that another run's lock cut short.
    pub fn absorb_locked(&mut self) {
        let locked_out = self.locked_out.get_or_insert(LockedOut {
            since: Instant::now(),
            is_logged: false,
        });
        if locked_out.since.elapsed() >= LOCK_TIMEOUT {
            self.absorb_fault(self.node.state.lock_timeout(LOCK_TIMEOUT), false);
        } else if locked_out.since.elapsed() >= NOTICEABLE && !locked_out.is_logged {
            locked_out.is_logged = true;
            tracing::info!("waiting for another run to release the lock");
        }
    }

    /// Takes in a look that failed as a whole. If it `is_about_configs`, those wait for the retry,
    /// so that the plugins are repaired meanwhile.
    fn absorb_fault(&mut self, error: Error, is_about_configs: bool) {
        let is_known = |earlier: &Error| earlier.kind == error.kind;
        if !self.fault.iter().chain(self.failing.values()).any(is_known) {
            tracing::error!(kind = %error.kind, "cannot check the node: {}", error.line());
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
        self.fault = Some(error);
        self.recheck_at = None;
    }

    fn note_repair(&mut self, step: &Step, state: FileState) {
        let (path, found) = (&step.path, step.before.as_ref().and_then(Entry::digest));
        let rival = || contest::rival(&self.node.root, path);
        if let Some(contest) = self
            .contests
            .repaired(path, state, found, rival, Instant::now())
        {
            tracing::warn!(
                path = &*path.to_string_lossy(),
                difference = contest.difference,
                observed = contest.observed,
                rival = contest.rival,
                "contested: another writer keeps reverting this file, so its repairs back off"
            );
        }
    }

    fn settle_contests(&mut self) {
        for path in self
            .contests
            .settle(|path| self.drift.contains_key(path), Instant::now())
        {
            tracing::info!(path = &*path.to_string_lossy(), "no longer contested");
        }
        // If the state disk refuses, the next look tries again.
        let notes = self.contests.notes();
        if notes != self.noted_contests && self.node.state.report_contests(&notes).is_ok() {
            self.noted_contests = notes;
        }
    }

    pub fn contested(&self) -> usize {
        self.contests.notes().len()
    }

    pub fn is_in_sync(&self) -> bool {
        self.record.is_some() && self.fault.is_none() && self.drift.is_empty()
    }

    /// Why the recorded plugins are not known to be intact. A repair under way, a contest and a
    /// plugin that resists `remove` are no reason.
    pub fn damage(&self) -> Option<PublicText> {
        let is_plugin = |path: &Path| {
            self.current().is_some_and(|current| {
                path.parent() == Some(&current.bin_dir) && !current.removes(path)
            })
        };
        if let Some((path, error)) = self
            .failing
            .iter()
            .find(|(path, _)| is_plugin(path) && !self.contests.includes(path))
        {
            let lead = format!("{} cannot be repaired", path.display());
            return Some(error.public().after(lead));
        }
        if self.failing.is_empty() {
            self.fault.as_ref().map(Error::public)
        } else {
            None
        }
    }

    /// Why some file is not as recorded, and will not be soon.
    pub fn trouble(&self) -> Option<PublicText> {
        if let Some(contest) = self.noted_contests.first() {
            let Contest {
                path, difference, ..
            } = contest;
            return Some(PublicText::vetted(format!(
                "{path} keeps being {difference}"
            )));
        }
        let failing = self
            .failing
            .iter()
            .next()
            .map(|(path, error)| error.public().after(path.display()));
        failing.or(self.fault.as_ref().map(Error::public))
    }

    pub fn next_deadline(&self) -> Instant {
        let now = Instant::now();
        let mut deadlines = vec![
            self.writers.next_deadline(),
            self.contests.next_deadline(now),
            self.recheck_at,
        ];
        if self.fault.is_some() || !self.failing.is_empty() {
            // A retry that is overdue is held by something else, and must not make the loop spin.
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
