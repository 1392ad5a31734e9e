//! How one run goes about its goal, and what comes of it.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::time::Duration;

use tokio::sync::watch;

use crate::install::drift::FileState;
use crate::node::{Node, PluginFiles, WaitReason};
use crate::settings::TrialMode;
use crate::state::{Generation, LOCK_TIMEOUT, Record, Step, Verdict, Workspace};
use crate::sys::{Error, Result, Warning, WarningKind};

#[derive(Clone, Copy)]
pub struct Run<'a> {
    pub node: &'a Node,
    pub workspace: &'a Workspace,
    pub options: &'a RunOptions,
}

#[derive(Clone)]
pub struct RunOptions {
    /// For the history: the command, or what moved the watcher.
    pub cause: String,
    pub dry_run: bool,
    pub force: bool,
    pub trial: TrialMode,
    pub refuses_regressions: bool,
    /// Its sender goes once nobody waits for the result, which ends a trial.
    pub cancel: Option<watch::Receiver<()>>,
    /// How long to wait for the lock.
    pub timeout: Duration,
    /// Paths that a repair leaves for now: still being written, contested, or failing.
    pub held: BTreeSet<PathBuf>,
    /// Hash the store too, rather than trust its seals.
    pub rehash_store: bool,
    /// How many stale configs and unwanted plugins one repair takes out. The next does the rest.
    pub max_retirements: usize,
}

/// What a run did or, in a dry run, would do.
#[derive(Default)]
pub struct RunOutcome {
    /// What the run did to the state that an earlier one left, in words.
    pub recovered: Vec<String>,
    pub steps: Vec<Step>,
    pub record_changed: bool,
    /// The steps repaired drift, rather than changed the generation.
    pub is_repair: bool,
    pub warnings: Vec<Warning>,
    /// Files that could not be put right.
    pub failures: BTreeMap<PathBuf, Error>,
    /// The files that were not as planned before the steps.
    pub drift: BTreeMap<PathBuf, FileState>,
    /// A config that we do not retire wins over ours.
    pub is_shadowed: bool,
    /// Of the trials that the run called for.
    pub verdict: Option<Verdict>,
    /// Why the configs are not published yet.
    pub wait: Option<WaitReason>,
    /// The plan went without some answer, so the next attempt may judge otherwise.
    pub is_provisional: bool,
    /// The generation that the run's own goal started from, or an empty one.
    pub before: Generation,
    /// The record afterwards.
    pub record: Option<Record>,
}

impl<'a> Run<'a> {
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
            refuses_regressions: false,
            cancel: None,
            timeout: LOCK_TIMEOUT,
            held: BTreeSet::new(),
            rehash_store: false,
            max_retirements: usize::MAX,
        }
    }
}

impl RunOptions {
    /// The watcher's loop never waits for the lock, so that it stays alive and obeys SIGTERM.
    pub fn without_waiting(cause: &str) -> Self {
        Self {
            cause: cause.into(),
            timeout: Duration::ZERO,
            ..Self::default()
        }
    }
}

impl RunOutcome {
    pub fn changed(&self) -> bool {
        self.record_changed || !self.steps.is_empty()
    }

    pub fn current(&self) -> Option<&Generation> {
        self.record.as_ref().map(|record| &record.current)
    }

    pub fn warn(&mut self, kind: WarningKind, message: impl Into<String>) {
        self.add_warnings([Warning::new(kind, message)]);
    }

    /// A run may take several attempts, and says each thing once.
    pub fn add_warnings(&mut self, warnings: impl IntoIterator<Item = Warning>) {
        for warning in warnings {
            if !self.warnings.contains(&warning) {
                self.warnings.push(warning);
            }
        }
    }

    /// The failures as one error.
    pub fn failure(&self) -> Option<Error> {
        const MAX_SHOWN: usize = 20;
        let mut failures = self.failures.values();
        let mut error = failures.next()?.clone();
        for other in failures.take(MAX_SHOWN) {
            error = error.detail(format!("also: {}", other.message));
        }
        Some(error)
    }

    /// Fails if any file could not be put right.
    pub fn check(&self) -> Result<()> {
        self.failure().map_or(Ok(()), Err)
    }

    /// Makes `error` say what the run had done before it failed.
    pub fn explain(&self, mut error: Error) -> Error {
        if self.is_repair && !self.steps.is_empty() {
            error = error.aftermath("the other files were repaired");
        }
        if !self.recovered.is_empty() {
            error = error.after(&format!("this run {}", self.recovered.join(", and ")));
        }
        error
    }
}
