//! The one flow that serves `install` and `watch`: resolve the settings, then attempt the goal
//! under the lock, and do without the lock whatever slow work an attempt asks for.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};

use super::apply::{self, Prerequisites, ProgramsAndTrials, Run, RunOptions, RunOutcome};
use super::plan::Goal;
use super::resolve::{ResolvedGoal, Resolver, UnpackedArchives};
use crate::download::DownloadHooks;
use crate::node::Node;
use crate::settings::Settings;
use crate::state::{Record, Step, Workspace, unless_damaged};
use crate::sys::{Digest, Error, ErrorKind, Result};

/// A quiet node needs three at most. The others are for what changes between them.
const MAX_ATTEMPTS: usize = 12;

/// What a run has fetched and found out so far. Threads may share it.
pub struct Installer {
    pub node: Arc<Node>,
    pub workspace: Workspace,
    unpacked: UnpackedArchives,
    /// What `settle` would have done, had it not been a dry run.
    unfinished: OnceLock<Vec<Step>>,
    learned: Mutex<Learned>,
}

#[derive(Default)]
struct Learned {
    answers: ProgramsAndTrials,
    /// The blobs that a refill has been tried for, and why the last one failed.
    refilled: BTreeSet<Digest>,
    refill_failure: Option<Error>,
    preparations: usize,
}

/// Where downloads come from, and who hears of them.
#[derive(Clone, Copy)]
pub struct DownloadContext<'a> {
    pub settings: &'a Settings,
    pub hooks: &'a DownloadHooks,
}

impl Installer {
    pub fn new(node: Arc<Node>, dry_run: bool) -> Self {
        let workspace = node.state.workspace(&node.root, dry_run);
        Self {
            node,
            workspace,
            unpacked: UnpackedArchives::default(),
            unfinished: OnceLock::new(),
            learned: Mutex::default(),
        }
    }

    /// Returns the record that the settings are to be resolved against. An interrupted change is
    /// dealt with first, since it may be finished or undone.
    pub fn recover(
        &self,
        options: &RunOptions,
        outcome: &mut RunOutcome,
    ) -> Result<Option<Record>> {
        if unless_damaged(self.node.state.intent())?.is_none() {
            return self.node.state.expected_record();
        }
        self.attempt(&Goal::Recover, options, outcome)?;
        if options.dry_run {
            self.unfinished.get_or_init(|| outcome.steps.clone());
        }
        Ok(outcome.record.clone())
    }

    /// Step 1: works out what the settings mean, and downloads what the node lacks for that.
    pub fn resolve(
        &self,
        supply: DownloadContext<'_>,
        record: Option<&Record>,
    ) -> Result<ResolvedGoal> {
        self.resolver(supply, record).resolve()
    }

    /// Attempts and prepares in turn until the goal is reached, or `outcome` holds the failures.
    pub fn reach(
        &self,
        goal: &Goal,
        options: &RunOptions,
        supply: Option<DownloadContext<'_>>,
        outcome: &mut RunOutcome,
    ) -> Result<()> {
        while let Some(wants) = self.attempt(goal, options, outcome)? {
            self.prepare(&wants, options, supply);
        }
        Ok(())
    }

    /// Takes the lock and does what can be done. Returns what could bring another attempt further.
    pub fn attempt(
        &self,
        goal: &Goal,
        options: &RunOptions,
        outcome: &mut RunOutcome,
    ) -> Result<Option<Prerequisites>> {
        let answers = self.answers();
        let Some(mut wants) = apply::attempt(self.run(options), goal, &answers, outcome)? else {
            return Ok(None);
        };

        let learned = self.learned();
        if wants.blobs.is_subset(&learned.refilled) {
            wants.blobs.clear();
            let lacking = outcome
                .failures
                .values_mut()
                .find(|error| error.kind == ErrorKind::StateDamaged);
            if let (Some(lacking), Some(cause)) = (lacking, &learned.refill_failure) {
                *lacking = cause.clone().detail(&lacking.message);
            }
        }
        if wants.blobs.is_empty() && !wants.questions.has_questions() {
            return Ok(None);
        }
        if learned.preparations >= MAX_ATTEMPTS {
            return Err(Error::new(
                ErrorKind::Io,
                "the plugins keep changing while they are being checked",
            )
            .remedy("stop the other program that writes them, and run again"));
        }
        Ok(Some(wants))
    }

    /// Does all that an attempt has asked for.
    pub fn prepare(
        &self,
        wants: &Prerequisites,
        options: &RunOptions,
        supply: Option<DownloadContext<'_>>,
    ) {
        // The next attempt reports a failed refill, with the file that it was for.
        let _ = self.refill(wants, supply);
        self.answer_questions(wants, options);
    }

    /// Fetches again the plugins of which no good copy is left.
    pub fn refill(&self, wants: &Prerequisites, supply: Option<DownloadContext<'_>>) -> Result<()> {
        let refilled = match supply {
            Some(supply) => self
                .resolver(supply, None)
                .refill(&wants.generation, &wants.blobs),
            None => Ok(()),
        };
        let mut learned = self.learned();
        learned.refilled.extend(&wants.blobs);
        learned.refill_failure = refilled.clone().err().or(learned.refill_failure.take());
        refilled
    }

    /// Asks the plugins for their versions, and has the configs tried.
    pub fn answer_questions(&self, wants: &Prerequisites, options: &RunOptions) {
        self.learned().preparations += 1;
        let mut answers = wants.questions.clone();
        answers.fill(self.run(options));
        self.learned().answers = answers;
    }

    pub fn answers(&self) -> ProgramsAndTrials {
        self.learned().answers.clone()
    }

    /// Forgets all but the downloads, for a retry on a node that may have been put right.
    pub fn start_over(&self) {
        *self.learned() = Learned::default();
        self.workspace.leave_node();
    }

    fn run<'a>(&'a self, options: &'a RunOptions) -> Run<'a> {
        Run {
            node: &self.node,
            workspace: &self.workspace,
            options,
        }
    }

    pub fn resolver<'a>(
        &'a self,
        supply: DownloadContext<'a>,
        record: Option<&'a Record>,
    ) -> Resolver<'a> {
        let DownloadContext { settings, hooks } = supply;
        Resolver {
            settings,
            hooks,
            record,
            node: &self.node,
            workspace: &self.workspace,
            unpacked: &self.unpacked,
            unfinished: self.unfinished.get().map_or(&[], Vec::as_slice),
        }
    }

    fn learned(&self) -> MutexGuard<'_, Learned> {
        self.learned.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
