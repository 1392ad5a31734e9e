//! The options of one run, and its outcome.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::time::Duration;

use tokio::sync::watch;

use crate::install::drift::FileState;
use crate::node::{Node, PluginFiles, RuntimeSummary, WaitReason};
use crate::settings::TrialMode;
use crate::state::{Generation, LOCK_TIMEOUT, Record, Step, Verdict, Workspace};
use crate::sys::{Error, Result, Warning, WarningKind};

/// What every part of an attempt works with: the node, the run's workspace and its options.
#[derive(Clone, Copy)]
pub struct Run<'a> {
    pub node: &'a Node,
    pub workspace: &'a Workspace,
    pub options: &'a RunOptions,
}

/// How a run goes about its goal.
#[derive(Clone)]
pub struct RunOptions {
    /// What started the run, for the history: the command, or the watcher's reason.
    pub cause: String,
    pub dry_run: bool,
    /// Turns the planner's objections into warnings.
    pub force: bool,
    pub trial: TrialMode,
    /// Refuses a config with which pods would lose something, rather than only warning.
    pub refuses_regressions: bool,
    /// Tries a change again that was undone because the runtime was not ready with it.
    pub retries_undone_change: bool,
    /// Cancels a trial. The sender is dropped once nobody waits for the result.
    pub cancel: Option<watch::Receiver<()>>,
    /// How long to wait for the lock.
    pub timeout: Duration,
    /// The paths that a repair leaves alone for now, because they are still being written, are
    /// contested, or keep failing.
    pub held_paths: BTreeSet<PathBuf>,
    /// Hashes the plugins in the store too, rather than trusting their seals.
    pub rehash_store: bool,
    /// How many stale configs or unwanted plugins each phase of a repair takes out at most. The
    /// next repair does the rest.
    pub max_retirements: usize,
}

/// What a run did or, in a dry run, would do.
#[derive(Default)]
pub struct RunOutcome {
    /// What the run did about interrupted changes and damaged state files, in words.
    pub recovered: Vec<String>,
    pub steps: Vec<Step>,
    pub record_changed: bool,
    /// True if the steps repaired drift, rather than changed the generation.
    pub is_repair: bool,
    pub warnings: Vec<Warning>,
    /// After a restore: what is still in the state dir, and how to delete it.
    pub remains: Option<String>,
    /// The files that could not be put right, each with its error.
    pub failures: BTreeMap<PathBuf, Error>,
    /// The files that differed from the target before the steps.
    pub drift: BTreeMap<PathBuf, FileState>,
    /// True if a config that we do not retire wins over ours.
    pub is_shadowed: bool,
    /// The combined verdict of the run's trials, if it called for any.
    pub verdict: Option<Verdict>,
    /// The runtime, and how we know of it. It is called ready only if it has confirmed a change.
    pub runtime: Option<RuntimeSummary>,
    /// Why the configs are not published yet.
    pub wait: Option<WaitReason>,
    /// True if the plan was made while questions were open, so that the next attempt may decide
    /// otherwise.
    pub is_provisional: bool,
    /// The generation that was current after recovery, or an empty one if there was none.
    pub before: Generation,
    /// The record after the run.
    pub record: Option<Record>,
}

impl<'a> Run<'a> {
    /// Returns the means to find a plugin's bytes, in the workspace or on the node.
    pub fn plugin_files(self) -> PluginFiles<'a> {
        PluginFiles {
            node: self.node,
            workspace: self.workspace,
        }
    }
}

impl Default for RunOptions {
    fn default() -> Self {
        Self {
            cause: String::new(),
            dry_run: false,
            force: false,
            trial: TrialMode::Auto,
            refuses_regressions: true,
            retries_undone_change: true,
            cancel: None,
            timeout: LOCK_TIMEOUT,
            held_paths: BTreeSet::new(),
            rehash_store: false,
            max_retirements: usize::MAX,
        }
    }
}

impl RunOptions {
    /// Returns options that fail at once if the lock is taken. The watcher's loop uses them, so
    /// that it stays responsive and obeys SIGTERM.
    pub fn without_waiting(cause: &str) -> Self {
        Self {
            cause: cause.into(),
            timeout: Duration::ZERO,
            retries_undone_change: false,
            ..Self::default()
        }
    }
}

impl RunOutcome {
    /// Returns true if the run changed a file or the record or, in a dry run, would.
    pub fn changed(&self) -> bool {
        self.record_changed || !self.steps.is_empty()
    }

    /// Returns the generation that is current after the run.
    pub fn current(&self) -> Option<&Generation> {
        self.record.as_ref().map(|record| &record.current)
    }

    pub fn warn(&mut self, kind: WarningKind, message: impl Into<String>) {
        self.add_warnings([Warning::new(kind, message)]);
    }

    /// Adds the warnings that are not there yet, since each attempt of a run may give the same
    /// ones.
    pub fn add_warnings(&mut self, warnings: impl IntoIterator<Item = Warning>) {
        for warning in warnings {
            if !self.warnings.contains(&warning) {
                self.warnings.push(warning);
            }
        }
    }

    /// Joins the failures into one error: the first, with some of the others as details. Returns
    /// `None` if no file failed.
    pub fn combined_failure(&self) -> Option<Error> {
        const MAX_SHOWN: usize = 20;
        let mut failures = self.failures.values();
        let mut error = failures.next()?.clone();
        for other in failures.take(MAX_SHOWN) {
            error = error.detail(format!("also: {}", other.message));
        }
        Some(error)
    }

    /// Fails if any file could not be put right.
    pub fn ensure_no_failures(&self) -> Result<()> {
        self.combined_failure().map_or(Ok(()), Err)
    }

    /// Extends `error` to say what the run had repaired or recovered before it failed.
    pub fn add_progress_to(&self, mut error: Error) -> Error {
        if self.is_repair && !self.steps.is_empty() {
            error = error.aftermath("the other files were repaired");
        }
        if !self.recovered.is_empty() {
            error = error.with_work_done(&format!("this run {}", self.recovered.join(", and ")));
        }
        error
    }
}
