//! Brings the node to a generation: observe, plan, apply. No network, and no settings.

mod apply;
mod content;
mod goal;
mod guard;
mod plan;
mod recover;
mod repair;
mod runnable;
mod stage;
pub mod stale;
pub mod status;
pub mod survey;
mod withdraw;

use std::cell::LazyCell;
use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::time::Duration;

pub use goal::{Goal, Inherited};
use plan::Plan;
use survey::FileState;

use crate::error::{Error, Result};
use crate::model::digest::Digest;
use crate::model::warning::{Warning, WarningKind};
use crate::settings::Layout;
use crate::state::entry::{Entry, Observer};
use crate::state::intent::{Operation, Step};
use crate::state::record::{Generation, Owned, Record};
use crate::state::workspace::Workspace;
use crate::state::{LOCK_PATIENCE, State};
use crate::sys::checkpoint;
use crate::sys::root::Root;

/// The node's files, as this process reaches them.
pub struct Node {
    pub root: Root,
    pub state: State,
    pub observer: Observer,
}

/// How one run goes about its goal.
pub struct Run<'a> {
    pub node: &'a Node,
    pub workspace: &'a Workspace,
    pub dry_run: bool,
    pub force: bool,
    /// How long to wait for the lock.
    pub patience: Duration,
    /// Paths that a repair leaves for now: still being written, or contested.
    pub held: BTreeSet<PathBuf>,
    /// Hash the store too, rather than trust its seals.
    pub rehash_store: bool,
}

/// What a run did or, in a dry run, would do.
#[derive(Default)]
pub struct Outcome {
    pub steps: Vec<Step>,
    pub record_changed: bool,
    /// The steps mended drift, rather than changed the generation.
    pub is_repair: bool,
    pub warnings: Vec<Warning>,
    /// Files that a repair could not mend.
    pub failures: Vec<(PathBuf, Error)>,
    /// Plugins of which no good copy is left. With a source for them, another run can succeed.
    pub lacking: Option<(Generation, BTreeSet<Digest>)>,
    /// The files that were not as planned before the steps.
    pub drift: Vec<(PathBuf, FileState)>,
    /// A config that we do not retire wins over ours.
    pub is_shadowed: bool,
    /// The record afterwards.
    pub record: Option<Record>,
}

impl Node {
    pub fn new(layout: &Layout) -> Self {
        Self { root: layout.root.clone(), state: State::of(layout), observer: Observer::default() }
    }

    pub fn entry(&self, path: &Path) -> Result<Option<Entry>> {
        self.observer.entry(&self.root.entry(path))
    }

    /// The files that are on the node because of us. Under `--if-missing`, a declared plugin is the
    /// other installer's until we have taken its path, even if its bytes equal ours.
    fn owned(&self, current: Option<&Generation>) -> BTreeMap<PathBuf, Owned> {
        let Some(current) = current else { return BTreeMap::new() };
        let mut owned = current.written();
        let originals = LazyCell::new(|| self.state.originals());
        let shared = current.plugins.keys().filter(|name| current.rules.if_missing.matches(name));
        for path in shared.map(|name| current.bin_dir.join(name)).filter(|path| !originals.knows(path)) {
            owned.remove(&path);
        }
        owned
    }
}

impl Outcome {
    pub fn changed(&self) -> bool {
        self.record_changed || !self.steps.is_empty()
    }

    /// The outcome of this run and a later one together.
    pub fn then(mut self, mut later: Self) -> Self {
        self.steps.retain(|step| later.steps.iter().all(|again| again.path != step.path));
        later.steps.splice(..0, self.steps);
        self.warnings.retain(|warning| !later.warnings.contains(warning));
        later.warnings.splice(..0, self.warnings);
        later.record_changed |= self.record_changed;
        later
    }

    fn warn(&mut self, kind: WarningKind, message: impl Into<String>) {
        self.warnings.push(Warning::new(kind, message));
    }

    /// The failures as one error.
    pub fn failure(&self) -> Option<Error> {
        let ((_, first), others) = self.failures.split_first()?;
        let error = others
            .iter()
            .take(20)
            .fold(first.clone(), |error, (_, other)| error.detail(format!("also: {}", other.message)));
        Some(if self.changed() { error.aftermath("the other files were repaired") } else { error })
    }
}

impl<'a> Run<'a> {
    pub fn new(node: &'a Node, workspace: &'a Workspace) -> Self {
        let patience = LOCK_PATIENCE;
        Self { node, workspace, dry_run: false, force: false, patience, held: BTreeSet::new(), rehash_store: false }
    }

    /// Removes what dead runs left in the generation's directories. The caller holds the lock.
    fn sweep(&self, generation: &Generation) {
        for dir in [&generation.bin_dir, &generation.conf_dir] {
            self.workspace.sweep_around(&self.node.root.follow(dir));
        }
    }

    /// Runs the commit protocol from step 2; docs/state.md numbers the steps. Step 1, the download,
    /// is the caller's.
    pub fn reconcile(&self, goal: &Goal) -> Result<Outcome> {
        let mut outcome = Outcome::default();
        // Reading first refuses a newer format before anything is touched.
        let mut record = self.node.state.expected_record()?;

        // 2. Take the lock, finish or undo a pending intent, sweep, and read the record.
        let mut _lock = None;
        if self.dry_run {
            _lock = self.node.state.pause_writers();
        } else if goal.has_generation() || self.node.state.dir().exists() {
            _lock = Some(self.node.state.lock(self.patience)?);
            checkpoint::reach("locked")?;
            let finished;
            (record, finished) = recover::recover(self, &mut outcome)?;
            // Running an interrupted rollback again means that rollback, not one more.
            if finished == Some(Operation::Rollback) && matches!(goal, Goal::Rollback) {
                return Ok(Outcome { record, ..outcome });
            }
        }

        // 3. Observe and plan.
        let Some(plan) = Plan::make(self, goal, record.as_ref())? else { return Ok(Outcome { record, ..outcome }) };
        outcome.warnings.extend(plan.warnings.iter().cloned());
        outcome.drift = plan.survey.drift().map(|(path, state)| (path.into(), state)).collect();
        outcome.is_shadowed = plan.survey.shadow().is_some();
        if record.as_ref() == Some(&plan.record) && plan.operation == Operation::Install {
            repair::repair(self, plan, &mut outcome)?;
        } else if record.as_ref() != Some(&plan.record) || !plan.steps.is_empty() || !plan.released.is_empty() {
            apply::change(self, plan, record.as_ref(), &mut outcome)?;
        } else {
            outcome.record = record;
        }
        Ok(outcome)
    }
}
