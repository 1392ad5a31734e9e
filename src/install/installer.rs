//! Drives a run from the settings to the finished node, for the commands and for the watcher.
//!
//! It resolves the settings, and then attempts the goal under the lock. Whatever slow work an
//! attempt asks for is done without the lock, before the next attempt.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};

use super::apply::{self, PluginAnswers, Prerequisites, Run, RunOptions, RunOutcome};
use super::plan::{Declaration, Goal};
use super::resolve::{
    MergedSettings, ResolvedGoal, Resolver, UnpackedArchives, choose_conflist, merge,
};
use crate::download::DownloadHooks;
use crate::node::Node;
use crate::settings::{Layers, Settings};
use crate::state::{DeclaredFile, Record, Step, Workspace, unless_damaged};
use crate::sys::{Digest, Error, ErrorKind, Result};

/// How often a run does slow work between attempts before it gives up. A quiet node needs three
/// attempts at most. The rest allow for plugins that change in between.
const MAX_PREPARATIONS: usize = 12;

/// Brings one node to a goal, and remembers the downloads and answers that it has gathered on the
/// way. Threads may share it.
pub struct Installer {
    pub node: Arc<Node>,
    pub workspace: Workspace,
    unpacked: UnpackedArchives,
    /// In a dry run, the steps with which `recover` would have dealt with an interrupted change.
    unfinished: OnceLock<Vec<Step>>,
    memory: Mutex<RunMemory>,
}

/// What the slow work has found out so far, kept from one attempt to the next.
#[derive(Default)]
struct RunMemory {
    answers: PluginAnswers,
    /// The digests of the plugins for which a refill has been tried, with or without success.
    refilled: BTreeSet<Digest>,
    /// The error of the latest refill that failed.
    refill_failure: Option<Error>,
    /// How often `answer_questions` has run.
    preparations: usize,
}

/// The settings that say where downloads come from, and the hooks that follow their progress.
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
            memory: Mutex::default(),
        }
    }

    /// Finishes or undoes an interrupted change, if there is one, and returns the record. The
    /// settings must be resolved against this record, since recovery decides which generation is
    /// current.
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

    /// Turns the settings into a goal, and downloads the plugins that are new to the node. They
    /// must have been merged with this `record`.
    pub fn resolve(
        &self,
        merged: &MergedSettings,
        hooks: &DownloadHooks,
        record: Option<&Record>,
    ) -> Result<ResolvedGoal> {
        let merged = match record.and_then(Record::installed) {
            Some(_) => merged.clone(),
            None => choose_conflist(&self.node, merged.clone())?,
        };
        let downloads = DownloadContext {
            settings: &merged.settings,
            hooks,
        };
        let mut resolved = self
            .resolver(downloads, record)
            .resolve(merged.declaration.clone())?;
        resolved
            .warnings
            .splice(..0, merged.warnings.iter().cloned());
        Ok(resolved)
    }

    /// Returns true if the last change was a rollback, and `layers` ask for what it undid.
    pub fn were_rolled_back(
        &self,
        layers: &Layers,
        hooks: &DownloadHooks,
        record: &Record,
    ) -> bool {
        let Some(undone) = record.undone_by_rollback() else {
            return false;
        };
        let before_rollback = Record {
            current: undone.clone(),
            previous: Some(record.current.clone()),
            ..record.clone()
        };
        let resolved = merge(layers, Some(&before_rollback))
            .and_then(|merged| self.resolve(&merged, hooks, Some(&before_rollback)));
        match resolved.map(|resolved| resolved.goal) {
            Ok(Goal::Declare(Declaration { generation, .. })) => {
                // The planner may add plugins that a config needs, so `undone` may have more files.
                let is_in_undone = |(path, file): (_, &DeclaredFile)| {
                    undone
                        .files
                        .get(path)
                        .is_some_and(|old| old.sha256 == file.sha256)
                };
                let is_repeated = generation.has_same_settings(undone)
                    && generation.files.iter().all(is_in_undone);
                is_repeated || generation.number == undone.number
            }
            other => other.is_ok(),
        }
    }

    /// Brings the node to `goal`, by attempting it and doing the slow work in turn. Without
    /// `downloads`, nothing is refilled.
    ///
    /// `Ok` does not mean success: files that could not be put right are in `outcome.failures`.
    pub fn reach_goal(
        &self,
        goal: &Goal,
        options: &RunOptions,
        downloads: Option<DownloadContext<'_>>,
        outcome: &mut RunOutcome,
    ) -> Result<()> {
        while let Some(prerequisites) = self.attempt(goal, options, outcome)? {
            self.meet_prerequisites(&prerequisites, options, downloads);
        }
        Ok(())
    }

    /// Makes one attempt at `goal` under the lock. Returns the slow work to do before the next
    /// attempt, or `None` if another attempt would get no further.
    pub fn attempt(
        &self,
        goal: &Goal,
        options: &RunOptions,
        outcome: &mut RunOutcome,
    ) -> Result<Option<Prerequisites>> {
        let answers = self.answers();
        let Some(mut prerequisites) = apply::attempt(self.run(options), goal, &answers, outcome)?
        else {
            return Ok(None);
        };

        let memory = self.memory();
        // Do not ask for the same refill twice. If it failed, report its error as the cause of the
        // missing copy.
        if prerequisites.missing_blobs.is_subset(&memory.refilled) {
            prerequisites.missing_blobs.clear();
            let no_copy_error = outcome
                .failures
                .values_mut()
                .find(|error| error.kind == ErrorKind::StateDamaged);
            if let (Some(error), Some(cause)) = (no_copy_error, &memory.refill_failure) {
                *error = cause.clone().detail(&error.message);
            }
        }
        if prerequisites.missing_blobs.is_empty() && !prerequisites.questions.has_questions() {
            return Ok(None);
        }
        if memory.preparations >= MAX_PREPARATIONS {
            return Err(Error::new(
                ErrorKind::Io,
                "the plugins keep changing while they are being checked",
            )
            .remedy("stop the other program that writes them, and run again"));
        }
        Ok(Some(prerequisites))
    }

    /// Does all the slow work that an attempt has asked for: first the refill, then the questions.
    pub fn meet_prerequisites(
        &self,
        prerequisites: &Prerequisites,
        options: &RunOptions,
        downloads: Option<DownloadContext<'_>>,
    ) {
        // The next attempt reports a failed refill, with the file that it was for.
        let _ = self.refill(prerequisites, downloads);
        self.answer_questions(prerequisites, options);
    }

    /// Fetches again the plugins of which no good copy is left, and remembers that it has tried.
    /// Without `downloads` it fetches nothing, but still counts as a try.
    pub fn refill(
        &self,
        prerequisites: &Prerequisites,
        downloads: Option<DownloadContext<'_>>,
    ) -> Result<()> {
        let refilled = match downloads {
            Some(downloads) => self
                .resolver(downloads, None)
                .refill(&prerequisites.generation, &prerequisites.missing_blobs),
            None => Ok(()),
        };
        let mut memory = self.memory();
        memory.refilled.extend(&prerequisites.missing_blobs);
        memory.refill_failure = refilled.clone().err().or(memory.refill_failure.take());
        refilled
    }

    /// Asks the plugins for their CNI versions and runs the trials. The next attempt uses the
    /// answers.
    pub fn answer_questions(&self, prerequisites: &Prerequisites, options: &RunOptions) {
        self.memory().preparations += 1;
        let mut answers = prerequisites.questions.clone();
        answers.answer_questions(self.run(options));
        self.memory().answers = answers;
    }

    /// Returns a copy of the answers that the plugins and the trials have given so far.
    pub fn answers(&self) -> PluginAnswers {
        self.memory().answers.clone()
    }

    /// Forgets everything but the downloads, and takes our staging directories off the node. Call
    /// it before a retry, since someone may have put the node right meanwhile.
    pub fn start_over(&self) {
        *self.memory() = RunMemory::default();
        self.workspace.remove_staging_dirs();
    }

    fn run<'a>(&'a self, options: &'a RunOptions) -> Run<'a> {
        Run {
            node: &self.node,
            workspace: &self.workspace,
            options,
        }
    }

    /// Returns a resolver that shares this installer's workspace and unpacked archives.
    pub fn resolver<'a>(
        &'a self,
        downloads: DownloadContext<'a>,
        record: Option<&'a Record>,
    ) -> Resolver<'a> {
        let DownloadContext { settings, hooks } = downloads;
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

    fn memory(&self) -> MutexGuard<'_, RunMemory> {
        self.memory.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
