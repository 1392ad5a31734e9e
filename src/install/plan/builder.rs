//! The planner's input, and the plan under construction that each part of the planner adds to.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::cni::NetworkConfig;
use crate::install::drift::Drift;
use crate::node::{Analysis, NodeChange, Snapshot, WaitReason};
use crate::settings::TrialMode;
use crate::state::{
    Action, Claims, Generation, Operation, Record, Role, Step, Verdict, VerdictKind,
};
use crate::sys::{Error, Result, Warning, WarningKind};
use crate::trial::Trials;

/// All that a plan depends on, besides its goal.
#[derive(Clone, Copy)]
pub struct PlanInput<'a> {
    pub snapshot: &'a Snapshot,
    /// The trials' verdicts so far. Looking up a missing verdict asks for that trial, and the plan
    /// is made again once it has run.
    pub trials: &'a Trials,
    /// The paths that a repair leaves alone for now, because they are still being written, are
    /// contested, or keep failing.
    pub held_paths: &'a BTreeSet<PathBuf>,
    /// Turns objections into warnings.
    pub force: bool,
    pub trial: TrialMode,
    /// Refuses a config with which pods would lose something, rather than only warning.
    pub refuses_regressions: bool,
}

/// A plan under construction.
pub struct PlanBuilder<'a> {
    pub input: PlanInput<'a>,
    pub operation: Operation,
    pub target: Generation,
    /// The analysis of the node as it is, before any step.
    pub before: Analysis,
    /// How the node differs from the target, before any step.
    pub drift: Drift,
    /// What is planned so far. Its record is filled in last.
    pub change: NodeChange,
    /// Our configs as they will be on the node, including the entries that a mesh has chained in.
    pub published: BTreeMap<PathBuf, Arc<NetworkConfig>>,
    pub warnings: Vec<Warning>,
    /// The combined verdict of the plan's trials so far.
    pub verdict: Option<Verdict>,
    /// Why the target's configs are not published yet.
    pub wait: Option<WaitReason>,
}

impl<'a> PlanInput<'a> {
    pub fn record(&self) -> Option<&'a Record> {
        self.snapshot.stored.record.as_ref()
    }

    /// Returns the record's current generation, which the plan starts from.
    pub fn current(&self) -> Option<&'a Generation> {
        self.snapshot.stored.current()
    }

    /// Returns the current generation, if it has configs and they are published.
    pub fn published(&self) -> Option<&'a Generation> {
        self.current()
            .filter(|current| current.has_published_configs())
    }

    /// Returns true if the current generation's `remove` names this path.
    pub fn keeps_empty(&self, path: &Path) -> bool {
        self.current().is_some_and(|current| current.removes(path))
    }

    /// Returns true if a config of the target or of the current generation may hold values of
    /// variables, which may be secrets.
    pub fn may_hold_values(&self, target: &Generation) -> bool {
        target.may_hold_values() || self.current().is_some_and(Generation::may_hold_values)
    }

    /// Returns, for each path, whether it is ours and what stood there before us.
    pub fn claims(&self) -> &'a Claims {
        &self.snapshot.stored.claims
    }
}

impl<'a> PlanBuilder<'a> {
    /// Starts a plan with no steps, and compares the node with `target`.
    pub fn new(input: PlanInput<'a>, operation: Operation, target: Generation) -> Self {
        let before = Analysis::against(input.snapshot, &target);
        Self {
            drift: Drift::of(&before),
            before,
            input,
            operation,
            target,
            change: NodeChange::default(),
            published: BTreeMap::new(),
            warnings: Vec::new(),
            verdict: None,
            wait: None,
        }
    }

    /// Returns an analysis of the node as it is. It differs from `before` if the plan moves our
    /// directories, since a runtime that cannot be found is taken to use the present ones.
    pub fn analysis_before(&self) -> Analysis {
        let installed = self.input.record().and_then(Record::installed);
        let (bin_dir, conf_dir) = installed.unwrap_or(&self.target).directories();
        let generation = Some(&self.target).filter(|target| !target.is_empty());
        Analysis::new(
            self.input.snapshot,
            generation,
            [bin_dir.into(), conf_dir.into()],
        )
    }

    /// Returns an analysis of the node as it will be once the steps planned so far are done.
    pub fn analysis_after(&self) -> Analysis {
        let record = Some(Record::advance(self.input.record(), self.target.clone()));
        let snapshot = self.input.snapshot.after(&NodeChange {
            record,
            ..self.change.clone()
        });
        Analysis::against(&snapshot, &self.target)
    }

    pub fn warn(&mut self, kind: WarningKind, message: impl Into<String>) {
        self.warnings.push(Warning::new(kind, message));
    }

    /// Fails with `objection` or, under `--force`, turns it into a warning.
    pub fn refuse_unless_forced(&mut self, objection: Error) -> Result<()> {
        if !self.input.force {
            return Err(objection);
        }
        self.warn(
            WarningKind::Forced,
            format!("going on because of --force: {}", objection.message),
        );
        Ok(())
    }

    /// Returns true if `step` takes out a plugin that the target's `remove` names.
    pub fn is_removal(&self, step: &Step) -> bool {
        step.removes_a_plugin() && self.target.removes(&step.path)
    }

    /// Returns true if `step` only undoes drift from the current generation, as a repair would.
    pub fn only_repairs(&self, step: &Step) -> bool {
        let Some(current) = self.input.current() else {
            return false;
        };
        match step.action {
            Action::Create | Action::Replace => {
                let takes_over = current.accepts_other_copy(&step.path)
                    && !self.target.accepts_other_copy(&step.path);
                !takes_over && !self.declares_anew(&step.path)
            }
            Action::Retire => {
                let (old, new) = (&current.rules, &self.target.rules);
                let conflist = |generation: &Generation| {
                    generation
                        .published_conflist()
                        .map(|(path, _)| path.clone())
                };
                conflist(current) == conflist(&self.target)
                    && (old.exclusive, &old.keep_config) == (new.exclusive, &new.keep_config)
            }
            Action::Remove | Action::Restore | Action::Record => false,
        }
    }

    /// Returns true if the target declares other bytes at `path` than the current generation, or
    /// publishes a config there for the first time. A config that was forced through its trial
    /// while it waited is not stopped when its time comes.
    pub fn declares_anew(&self, path: &Path) -> bool {
        let Some(current) = self.input.current() else {
            return true;
        };
        let file_of = |generation: &Generation| {
            generation
                .files
                .get(path)
                .map(|file| (file.sha256, file.role()))
        };
        let is_config = file_of(&self.target).is_some_and(|(_, role)| role == Role::Config);
        file_of(&self.target) != file_of(current)
            || (is_config && self.is_first_publication() && !self.was_forced_while_waiting())
    }

    fn was_forced_while_waiting(&self) -> bool {
        let verdict = self
            .input
            .current()
            .and_then(|current| current.trial.as_ref());
        verdict.is_some_and(|verdict| verdict.kind == VerdictKind::Failed)
    }

    /// Returns true if `path` is a further network that we have published and that the target no
    /// longer declares. Such a network is taken away, while a dropped conflist stays for others to
    /// manage. A network that still waits has no file, so whatever stands at its path is not ours.
    pub fn is_dropped_network(&self, path: &Path) -> bool {
        let published = self.input.published();
        let recorded = published.and_then(|published| published.files.get(path)?.config());
        recorded.is_some_and(|config| !config.is_conflist) && !self.target.files.contains_key(path)
    }

    pub fn steps(&self) -> &[Step] {
        &self.change.steps
    }

    pub fn step_at(&self, path: &Path) -> Option<&Step> {
        self.steps().iter().find(|step| step.path == path)
    }

    /// Returns true if the target publishes configs in a conf dir in which the current generation
    /// has none published.
    pub fn is_first_publication(&self) -> bool {
        let has_published_here = self
            .input
            .published()
            .is_some_and(|published| published.conf_dir == self.target.conf_dir);
        self.target.has_published_configs() && !has_published_here
    }
}
