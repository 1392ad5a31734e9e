//! A plan in the making: what the planner is given, and what each of its parts adds to.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::questions::{Answers, Questions};
use crate::analysis::survey::Survey;
use crate::cni::chain::Chained;
use crate::cni::clash::Clash;
use crate::cni::config::NetworkConfig;
use crate::error::{Error, Result};
use crate::model::claim::{BackupKind, Claims};
use crate::model::entry::Entry;
use crate::model::generation::{File, Generation, Role};
use crate::model::intent::Operation;
use crate::model::record::Record;
use crate::model::step::{Cause, Step};
use crate::model::verdict::{TrialMode, Verdict};
use crate::model::warning::{Warning, WarningKind};
use crate::observe::probe::Answer;
use crate::snapshot::config_file::{Build, Observation, Program, SavedConfig};
use crate::state::originals::Taking;

/// All that a plan depends on, besides its goal.
#[derive(Clone, Copy)]
pub struct Situation<'a> {
    pub record: Option<&'a Record>,
    pub claims: &'a Claims,
    pub seen: &'a Observation,
    pub answers: &'a Answers,
    /// Paths that a repair leaves for now: still being written, contested, or failing.
    pub held: &'a BTreeSet<PathBuf>,
    pub force: bool,
    pub trial: TrialMode,
}

pub struct Draft<'a> {
    pub given: Situation<'a>,
    pub operation: Operation,
    pub target: Generation,
    pub survey: Survey,
    pub steps: Vec<Step>,
    /// Files that are right already, and are taken as they stand.
    pub adopted: Vec<Taking>,
    pub released: BTreeMap<PathBuf, BackupKind>,
    /// The mesh entries to remember, if that is to change.
    pub chained: Option<Vec<Chained>>,
    /// Our configs as they will stand, chained entries included.
    pub published: BTreeMap<PathBuf, Arc<NetworkConfig>>,
    pub warnings: Vec<Warning>,
    pub questions: Questions,
    /// Of the trials that this plan calls for.
    pub verdict: Option<Verdict>,
    pub put_off_by: Option<Clash>,
}

impl<'a> Situation<'a> {
    pub fn current(&self) -> Option<&'a Generation> {
        self.record.map(|record| &record.current)
    }
}

impl<'a> Draft<'a> {
    pub fn new(given: Situation<'a>, operation: Operation, target: Generation) -> Self {
        Self {
            survey: Survey::take(&target, given.claims, given.seen),
            given,
            operation,
            target,
            steps: Vec::new(),
            adopted: Vec::new(),
            released: BTreeMap::new(),
            chained: None,
            published: BTreeMap::new(),
            warnings: Vec::new(),
            questions: Questions::default(),
            verdict: None,
            put_off_by: None,
        }
    }

    pub fn warn(&mut self, kind: WarningKind, message: impl Into<String>) {
        self.warnings.push(Warning::new(kind, message));
    }

    /// Fails with `objection` or, under `--force`, turns it into a warning.
    pub fn object(&mut self, objection: Error) -> Result<()> {
        if !self.given.force {
            return Err(objection);
        }
        self.warn(
            WarningKind::Forced,
            format!("going on because of --force: {}", objection.message),
        );
        Ok(())
    }

    /// Adds a step. An undo must be able to bring back a config of ours, from its text or from a
    /// copy.
    pub fn add(&mut self, mut step: Step, backup: Option<BackupKind>, cause: Cause) {
        step.cause = cause;
        step.backup = backup;
        if let (Role::Config, Some(digest)) =
            (step.role, step.before.as_ref().and_then(Entry::digest))
        {
            let generations = self.given.record.into_iter().flat_map(Record::generations);
            let recorded = generations
                .flat_map(|it| it.files.values())
                .find(|file| file.sha256 == digest);
            let text = recorded.and_then(File::config).map(|config| &config.text);
            step.text_before = text
                .or(self.given.seen.leftover_texts.get(&digest))
                .cloned();
            if step.text_before.is_none() {
                step.backup = backup.or(Some(BackupKind::Later));
            }
        }
        self.steps.push(step);
    }

    pub fn step_at(&self, path: &Path) -> Option<&Step> {
        self.steps.iter().find(|step| step.path == path)
    }

    /// Whether this plan is the first to publish in its conf dir since we last left it.
    pub fn is_first_publication(&self) -> bool {
        let published_here =
            |current: &Generation| current.publishes() && current.conf_dir == self.target.conf_dir;
        self.target.publishes() && !self.given.current().is_some_and(published_here)
    }

    pub fn installed(&self, name: &str) -> Result<Option<Program>> {
        self.given.seen.program(&self.target.bin_dir.join(name))
    }

    /// The build that a step puts in the place of a plugin.
    pub fn coming(&self, name: &str) -> Option<Program> {
        let path = self.target.bin_dir.join(name);
        let digest = self.step_at(&path)?.after.as_ref()?.digest()?;
        Some(Program {
            path,
            build: Build::Coming(digest),
        })
    }

    /// The build that will answer to a name once the steps are done.
    pub fn future(&self, name: &str) -> Result<Option<Program>> {
        match self.step_at(&self.target.bin_dir.join(name)) {
            Some(_) => Ok(self.coming(name)),
            None => self.installed(name),
        }
    }

    /// What a plugin says to `VERSION`. If it has yet to be asked, the plan is only provisional.
    pub fn ask(&mut self, program: Program) -> Option<&'a Answer> {
        let answer = self.given.answers.versions.get(&program);
        if answer.is_none() {
            self.questions.versions.insert(program);
        }
        answer
    }

    /// The valid configs of the conf dir once the steps are done.
    pub fn networks_afterwards(&self) -> Vec<&NetworkConfig> {
        let seen = self.given.seen;
        let touched: BTreeSet<&PathBuf> = self
            .steps
            .iter()
            .map(|step| &step.path)
            .chain(self.published.keys())
            .collect();
        let staying = seen
            .load_order(&self.target.conf_dir)
            .filter(|file| !touched.contains(&file.path));
        let returns = |saved: &&SavedConfig| {
            self.step_at(&saved.path)
                .is_some_and(|step| step.after.as_ref() == Some(&saved.entry))
        };
        let returning = seen
            .saved_configs
            .iter()
            .filter(returns)
            .map(|saved| &saved.network);
        staying
            .filter_map(|file| file.valid())
            .chain(returning.chain(self.published.values()).map(Arc::as_ref))
            .collect()
    }
}
