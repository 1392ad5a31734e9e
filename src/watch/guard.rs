//! Guards the record: one look and its repairs, and what is remembered between looks.

use std::collections::{BTreeMap, BTreeSet};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use super::contest::{self, Contests};
use super::inbox::Cues;
use super::metrics::Metrics;
use super::retry::Retry;
use crate::error::{Error, Kind, Result};
use crate::model::warning::Warning;
use crate::reconcile::survey::FileState;
use crate::reconcile::{Goal, Node, Outcome, Run};
use crate::state::LOCK_PATIENCE;
use crate::state::intent::Step;
use crate::state::notes::Contest;
use crate::state::record::{Generation, Record};
use crate::sys::checkpoint;
use crate::text::printable;

/// How long a file that is open for writing is left to its writer.
const WRITER_GRACE: Duration = Duration::from_secs(1);
const RECHECK_AFTER: Duration = Duration::from_millis(500);
const REHASH_EVERY: Duration = Duration::from_secs(3600);

pub struct Guard {
    /// As last seen. It stands in if the one on disk is lost.
    pub record: Option<Record>,
    /// What is still wrong after the last look.
    drift: BTreeMap<PathBuf, FileState>,
    /// By real path, since when.
    writers: BTreeMap<PathBuf, Instant>,
    contests: Contests,
    noted_contests: Vec<Contest>,
    /// Files that could not be mended. They wait for `retry`.
    failing: BTreeMap<PathBuf, Error>,
    /// Why the last look as a whole failed.
    pub fault: Option<Error>,
    retry: Retry,
    /// So that each is logged once.
    warned: Vec<Warning>,
    rehash_at: Instant,
    recheck_at: Option<Instant>,
    /// Since when another run has held the lock, and whether the log has said so.
    locked: Option<(Instant, bool)>,
}

impl Guard {
    pub fn new(node: &Node) -> Result<Self> {
        Ok(Self {
            record: node.state.expected_record()?,
            drift: BTreeMap::new(),
            writers: BTreeMap::new(),
            contests: Contests::default(),
            noted_contests: node.state.contests(),
            failing: BTreeMap::new(),
            fault: None,
            retry: Retry::up_to(Duration::from_secs(4)),
            warned: Vec::new(),
            locked: None,
            recheck_at: None,
            rehash_at: next_rehash(),
        })
    }

    pub fn current(&self) -> Option<&Generation> {
        self.record.as_ref().map(|record| &record.current)
    }

    pub fn hear(&mut self, node: &Node, cues: &Cues) {
        if cues.overflow {
            tracing::info!("events were lost; looking at everything");
            node.observer.forget_all();
        }
        cues.touched.iter().for_each(|path| node.observer.forget(path));

        // A new symlink is announced like a new file, but is never closed.
        for (path, _) in cues.writing.iter().filter(|(path, is_open)| **is_open && !path.is_symlink()) {
            self.writers.entry(path.clone()).or_insert_with(Instant::now);
        }
        self.writers.retain(|path, since| since.elapsed() < WRITER_GRACE && cues.writing.get(path) != Some(&false));
    }

    /// Whether a program may be part-way through writing this real path.
    pub fn is_being_written(&self, real: &Path) -> bool {
        self.writers.contains_key(real)
    }

    /// Looks and repairs. A locked node is left to the run that holds the lock.
    pub fn look(&mut self, run: Run<'_>) -> Result<Outcome> {
        let rehash_store = Instant::now() >= self.rehash_at;
        if rehash_store {
            run.node.observer.forget_all();
            self.rehash_at = next_rehash();
        }
        let run = Run { held: self.held(run.node), rehash_store, ..run };
        run.reconcile(&Goal::Keep(self.record.as_ref().and_then(Record::installed).cloned()))
    }

    fn held(&self, node: &Node) -> BTreeSet<PathBuf> {
        let mut held: BTreeSet<PathBuf> = self.contests.held(Instant::now()).collect();
        let Some(current) = self.current() else { return held };
        for dir in [&current.bin_dir, &current.conf_dir] {
            let real = node.root.follow(dir);
            held.extend(self.writers.keys().filter_map(|path| Some(dir.join(path.strip_prefix(&real).ok()?))));
        }
        if self.retry.is_waiting() {
            held.extend(self.failing.keys().cloned());
        }
        held
    }

    /// Takes in what a run did: logs, counts, and decides what is held back.
    pub fn absorb(&mut self, node: &Node, outcome: Outcome, metrics: &Metrics) {
        outcome.steps.iter().for_each(Step::log);
        outcome.warnings.iter().filter(|warning| !self.warned.contains(warning)).for_each(Warning::log);
        let mut drift: BTreeMap<PathBuf, FileState> = outcome.drift.into_iter().collect();
        if outcome.is_repair {
            drift
                .iter()
                .filter(|(path, _)| !self.drift.contains_key(*path))
                .for_each(|(_, state)| metrics.drifted(*state));
        }
        for step in &outcome.steps {
            if let Some(state) = drift.remove(&step.path).filter(|_| outcome.is_repair) {
                metrics.repaired(state);
                self.note_repair(node, &step.path, state);
            }
        }
        // Of a change that failed, the drift is from a generation that is not ours to guard.
        if !outcome.is_repair && !outcome.failures.is_empty() {
            drift.retain(|path, _| self.record.is_none() || outcome.failures.iter().any(|(failed, _)| failed == path));
        }
        self.failing.retain(|path, _| drift.contains_key(path));
        for (path, error) in &outcome.failures {
            metrics.repair_failures.inc();
            if self.failing.insert(path.clone(), error.clone()).is_none_or(|earlier| earlier.kind != error.kind) {
                tracing::error!(path = &*path.to_string_lossy(), kind = %error.kind, "cannot repair: {}", printable(&error.line()));
            }
        }
        if !outcome.failures.is_empty() {
            self.retry.failed();
        } else if self.failing.is_empty() {
            self.retry.reset();
        }
        metrics.shadowed.set(outcome.is_shadowed.into());
        // A file that has only just been written cannot be trusted by its stamp. Looking again soon
        // hashes it while it is still in memory, and leaves the idle resync with metadata only.
        self.recheck_at = (!outcome.steps.is_empty())
            .then(|| Instant::now() + RECHECK_AFTER)
            .or(self.recheck_at.filter(|time| *time > Instant::now()));
        (self.drift, self.warned, self.fault, self.locked) = (drift, outcome.warnings, None, None);
        self.record = outcome.record.or(self.record.take());
        self.settle_contests(node);
    }

    /// Takes in a look that another run's lock prevented.
    pub fn absorb_locked(&mut self, node: &Node) {
        let (since, is_announced) = self.locked.get_or_insert((Instant::now(), false));
        if since.elapsed() >= LOCK_PATIENCE {
            self.absorb_fault(node.state.lock_timeout(LOCK_PATIENCE));
        } else if since.elapsed() >= WRITER_GRACE && !std::mem::replace(is_announced, true) {
            tracing::info!("waiting for another run to release the lock");
        }
    }

    /// Takes in a look that failed as a whole.
    pub fn absorb_fault(&mut self, error: Error) {
        if self.fault.as_ref().is_none_or(|earlier| earlier.kind != error.kind) {
            tracing::error!(kind = %error.kind, "cannot check the node: {}", printable(&error.line()));
        }
        self.retry.failed();
        // A first publication that is refused must not keep the plugins from being repaired.
        let waiting = self.current().filter(|current| current.published().is_none()).and_then(Generation::config_path);
        self.failing.extend(waiting.map(|path| (path, error.clone())));
        (self.fault, self.recheck_at) = (Some(error), None);
    }

    fn note_repair(&mut self, node: &Node, path: &Path, state: FileState) {
        let conf_dir = self.record.as_ref().map_or(Path::new("/"), |record| &record.current.conf_dir);
        if let Some(contest) =
            self.contests.repaired(path, state, || contest::rival(&node.root, path, conf_dir), Instant::now())
        {
            tracing::warn!(
                path = &*path.to_string_lossy(),
                difference = contest.difference,
                rival = contest.rival,
                "contested: another writer keeps reverting this file, so its repairs back off"
            );
        }
    }

    fn settle_contests(&mut self, node: &Node) {
        for path in self.contests.settle(|path| self.drift.contains_key(path), Instant::now()) {
            tracing::info!(path = &*path.to_string_lossy(), "no longer contested");
        }
        let notes = self.contests.notes();
        if notes != self.noted_contests && node.state.report_contests(&notes).is_ok() {
            self.noted_contests = notes;
        }
    }

    pub fn contested(&self) -> usize {
        self.contests.notes().len()
    }

    pub fn is_in_sync(&self) -> bool {
        self.record.is_some() && self.fault.is_none() && self.drift.is_empty()
    }

    /// Why the recorded plugins are not known to be intact. A repair under way and a contest are no reason.
    pub fn damage(&self) -> Option<String> {
        let is_plugin = |path: &Path| self.current().is_some_and(|current| path.parent() == Some(&current.bin_dir));
        let failing = self.failing.iter().find(|(path, _)| is_plugin(path) && !self.contests.includes(path));
        let failing = failing.map(|(path, error)| format!("{} cannot be repaired: {}", path.display(), error.message));
        failing.or(self.fault.as_ref().filter(|_| self.failing.is_empty()).map(|fault| fault.message.clone()))
    }

    pub fn next_deadline(&self) -> Instant {
        let now = Instant::now();
        let graces = self.writers.values().map(|since| *since + WRITER_GRACE);
        let retry = self.retry.due.filter(|_| self.fault.is_some() || !self.failing.is_empty());
        // A retry that is overdue is held by something else, and must not make the loop spin.
        graces
            .chain(retry.map(|due| due.max(now + Duration::from_millis(250))))
            .chain(self.contests.next_deadline(now))
            .chain(self.recheck_at)
            .fold(self.rehash_at, Instant::min)
    }
}

fn next_rehash() -> Instant {
    Instant::now() + checkpoint::period("rehash", REHASH_EVERY)
}

/// A bind mount whose source was deleted can never be written again. Only a restart brings a new one.
pub fn check_mounts<'a>(dirs: impl IntoIterator<Item = &'a PathBuf>) -> Result<()> {
    let is_deleted = |dir: &Path| dir.metadata().is_ok_and(|found| found.nlink() == 0);
    // Asked twice, since an ordinary directory may be deleted between the look-up and the answer.
    let stale = dirs
        .into_iter()
        .map(|dir| crate::sys::durable::nearest_existing(dir))
        .find(|dir| is_deleted(dir) && is_deleted(dir));
    stale.map_or(Ok(()), |dir| {
        Err(Error::new(Kind::StaleMount, format!("{} is a mount of a directory that has been deleted", dir.display()))
            .remedy("exiting, so that a restart mounts it afresh"))
    })
}
