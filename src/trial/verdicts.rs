//! Answers the questions that the planner and `doctor` have for a trial. A process that can make a
//! sandbox runs the trials, and any other reuses the verdicts that such a process has stored.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::sync::{Mutex, PoisonError};

use super::adapt;
use super::protocol::{PodLife, TrialOutcome, TrialSpec};
use super::stored::{self, StoredAs};
use crate::cni::Masks;
use crate::node::{Lookup, PluginFiles, Program};
use crate::state::{Verdict, VerdictKind};
use crate::sys::{Digest, Result, cgroup, parallel};

/// Under a lower memory limit, as in our pods, only one sandbox runs at a time.
const ROOM_FOR_SEVERAL: u64 = 256 << 20;
/// Keeps the trials of newer settings from running beside those of older ones.
static ONE_BATCH: Mutex<()> = Mutex::new(());

/// One config, with the plugins that the runtime would call for it.
#[derive(Clone, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub struct TrialFiles {
    /// What to run, or why no sandbox can simulate the config.
    pub spec: std::result::Result<TrialSpec, String>,
    /// The copy of each plugin to call, by name.
    pub programs: BTreeMap<String, Program>,
}

/// A request to try a config and its plugins.
#[derive(Clone, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub struct Trial {
    pub files: TrialFiles,
    pub question: TrialQuestion,
    /// Set if the state dir is to keep the verdict.
    pub stored_as: Option<StoredAs>,
    /// Hides the values of variables in the verdict, since a plugin's error may quote its config.
    pub masks: Masks,
}

/// What a trial is to find out about its files.
#[derive(Clone, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub enum TrialQuestion {
    /// Does a new pod get a network, and all that it gets with the `present` files?
    NewPod {
        present: Option<TrialFiles>,
        /// What pods would lose according to the configs alone. It is stored with the verdict.
        foreseen_losses: Vec<String>,
        /// True if pods have no such network yet, so that none can be harmed. The removal of a host
        /// port, which takes half of a trial's time, is then not tried.
        is_first_network: bool,
    },
    /// Is a pod that was `added_with` other files deleted as cleanly as the `present` files would?
    Handover {
        added_with: Box<TrialFiles>,
        present: TrialFiles,
    },
}

/// The trials that the planner or `doctor` has asked for, and their verdicts so far.
#[derive(Clone, Debug, Default)]
pub struct Trials {
    pub verdicts: Lookup<Trial, Verdict>,
    /// The verdicts that this process reached itself and the state dir should store, by the digest
    /// of what was tried.
    pub to_store: BTreeMap<Digest, Verdict>,
}

/// The life of one pod in one sandbox: the files that add it, and those that delete it, if any.
#[derive(Clone, Copy, Eq, Ord, PartialEq, PartialOrd)]
enum PodRun<'a> {
    AddOnly(&'a TrialFiles),
    AddAndDelete(&'a TrialFiles),
    /// As `AddAndDelete`, for a pod that asks for no host port.
    WithoutHostPort(&'a TrialFiles),
    Handover(&'a TrialFiles, &'a TrialFiles),
}

/// The pods of some trials, each run once however many trials need it.
struct Batch<'a> {
    plugins: PluginFiles<'a>,
    is_cancelled: &'a (dyn Fn() -> bool + Sync),
    /// The file of each plugin, ready to be brought into a sandbox.
    paths: BTreeMap<&'a Program, Result<PathBuf>>,
    outcomes: BTreeMap<PodRun<'a>, Result<TrialOutcome>>,
}

impl Trials {
    /// Runs each trial that has been asked for, and notes its verdict. A trial whose plugins have
    /// changed meanwhile gets no verdict, so the caller asks for it again.
    pub fn run(&mut self, plugins: PluginFiles<'_>, is_cancelled: &(dyn Fn() -> bool + Sync)) {
        let trials = self.verdicts.take_asked();
        if trials.is_empty() {
            return;
        }
        let _one_batch = ONE_BATCH.lock().unwrap_or_else(PoisonError::into_inner);
        let mut batch = Batch::start(&trials, plugins, is_cancelled);
        for trial in &trials {
            let mut to_store = BTreeMap::new();
            let verdict = batch.reach_verdict(trial, &mut to_store);
            if plugins.is_result_current(trial.programs(), &verdict) {
                self.to_store.extend(to_store);
                self.verdicts.insert(trial.clone(), verdict);
            }
        }
    }
}

impl Trial {
    /// Asks only whether a new pod gets a network with `files`.
    pub fn of_new_pod(files: TrialFiles) -> Self {
        Self {
            files,
            question: TrialQuestion::NewPod {
                present: None,
                foreseen_losses: Vec::new(),
                is_first_network: false,
            },
            stored_as: None,
            masks: Masks::default(),
        }
    }

    /// Returns every plugin that the trial may call.
    fn programs(&self) -> impl Iterator<Item = &Program> {
        let others = match &self.question {
            TrialQuestion::NewPod { present, .. } => [present.as_ref(), None],
            TrialQuestion::Handover {
                added_with,
                present,
            } => [Some(&**added_with), Some(present)],
        };
        let all = others.into_iter().flatten().chain([&self.files]);
        all.flat_map(|files| files.programs.values())
    }

    /// Returns the pods that get the trial's own files. They must all pass.
    fn main_runs(&self) -> Vec<PodRun<'_>> {
        let files = &self.files;
        let host_port = files.spec.iter().find_map(|spec| spec.host_port.as_ref());
        let gets_host_port = host_port.is_some_and(|port| adapt::are_installed(&port.tools));
        match &self.question {
            TrialQuestion::NewPod {
                is_first_network: true,
                ..
            } if gets_host_port => {
                vec![PodRun::AddOnly(files), PodRun::WithoutHostPort(files)]
            }
            TrialQuestion::NewPod { .. } => vec![PodRun::AddAndDelete(files)],
            TrialQuestion::Handover { added_with, .. } => vec![PodRun::Handover(added_with, files)],
        }
    }
}

impl PodRun<'_> {
    /// Returns true if this run adds its pod with the config and the plugins of `files`.
    fn adds_as(self, files: &TrialFiles) -> bool {
        let (Self::AddOnly(own)
        | Self::AddAndDelete(own)
        | Self::WithoutHostPort(own)
        | Self::Handover(own, _)) = self;
        let has_same_config = match (&own.spec, &files.spec) {
            (Ok(own), Ok(other)) => own.config == other.config,
            _ => false,
        };
        has_same_config && own.programs == files.programs
    }
}

impl<'a> Batch<'a> {
    /// Runs side by side the pods that `trials` surely need. Most of a pod's time is spent waiting
    /// for the kernel. A pod with the present files is added only if no hand-over adds one.
    fn start(
        trials: &'a BTreeSet<Trial>,
        plugins: PluginFiles<'a>,
        is_cancelled: &'a (dyn Fn() -> bool + Sync),
    ) -> Self {
        let mut runs = Vec::from_iter(trials.iter().flat_map(Trial::main_runs));
        for trial in trials {
            if let TrialQuestion::NewPod {
                present: Some(present),
                ..
            } = &trial.question
                && !runs.iter().any(|run| run.adds_as(present))
            {
                runs.push(PodRun::AddOnly(present));
            }
        }

        let programs = BTreeSet::from_iter(trials.iter().flat_map(Trial::programs));
        let path_of = |program| (program, plugins.callable(program).map(|found| found.file));
        let mut batch = Self {
            plugins,
            is_cancelled,
            paths: programs.into_iter().map(path_of).collect(),
            outcomes: BTreeMap::new(),
        };
        let outcomes = if cgroup::memory_limit().is_some_and(|limit| limit < ROOM_FOR_SEVERAL) {
            runs.iter().map(|run| batch.run_pod(*run)).collect()
        } else {
            parallel::map(&runs, |run| batch.run_pod(*run))
        };
        batch.outcomes.extend(runs.into_iter().zip(outcomes));
        batch
    }

    /// Returns the verdict on `trial`, and adds to `to_store` what the state dir should store.
    fn reach_verdict(
        &mut self,
        trial: &'a Trial,
        to_store: &mut BTreeMap<Digest, Verdict>,
    ) -> Result<Verdict> {
        let runs = trial.main_runs();
        let mut outcome = self.outcome(runs[0])?;
        for run in &runs[1..] {
            if let (TrialOutcome::Passed(_), failed @ TrialOutcome::Failed(_)) =
                (&outcome, self.outcome(*run)?)
            {
                outcome = failed;
            }
        }
        let mut verdict = match &trial.question {
            TrialQuestion::NewPod {
                present,
                foreseen_losses,
                ..
            } => {
                let mut verdict = self.compare_new_pod(&outcome, present.as_ref())?;
                verdict.losses.splice(..0, foreseen_losses.clone());
                verdict
            }
            TrialQuestion::Handover {
                added_with,
                present,
            } => self.compare_handover(&outcome, PodRun::Handover(added_with, present))?,
        };
        for remark in verdict.remarks.iter_mut().chain(&mut verdict.losses) {
            *remark = trial.masks.apply(remark);
        }
        stored::reconcile(self.plugins, trial, &outcome, verdict, to_store)
    }

    /// Returns the verdict on a new pod, with how a pod fares with the `present` files, and what it
    /// has with them that the new pod lacks.
    fn compare_new_pod(
        &mut self,
        outcome: &TrialOutcome,
        present: Option<&'a TrialFiles>,
    ) -> Result<Verdict> {
        let mut verdict = outcome.verdict();
        let Some(present) = present else {
            return Ok(verdict);
        };
        // Only the whole life of a pod shows whether the present files have the same failure.
        let run = match self.outcomes.keys().find(|run| run.adds_as(present)) {
            Some(run) if verdict.kind != VerdictKind::Failed => *run,
            _ => PodRun::AddAndDelete(present),
        };
        match (self.outcome(run)?, outcome) {
            (TrialOutcome::Passed(before), outcome) => {
                verdict.before = Some(VerdictKind::Passed);
                if let TrialOutcome::Passed(now) = outcome {
                    verdict.losses = now.losses_since(&before);
                }
            }
            (TrialOutcome::Failed(_), _) => verdict.before = Some(VerdictKind::Failed),
            _ => {}
        }
        Ok(verdict)
    }

    /// Returns the verdict on a hand-over. If DEL has failed or left something, the `control` is
    /// run, and whatever goes as wrong there is not held against the new files.
    fn compare_handover(&mut self, outcome: &TrialOutcome, control: PodRun<'a>) -> Result<Verdict> {
        let pass = match outcome {
            TrialOutcome::Passed(pass) => pass,
            TrialOutcome::Failed(reason)
            | TrialOutcome::CannotSimulate(reason)
            | TrialOutcome::CannotTry(reason) => return Ok(Verdict::not_tried(reason)),
        };
        let mut verdict = Verdict::new(VerdictKind::Passed, Vec::new());
        if pass.teardown.as_ref().is_ok_and(BTreeSet::is_empty) {
            return Ok(verdict);
        }
        if let TrialOutcome::Passed(control) = self.outcome(control)?
            && let Ok(left_anyway) = &control.teardown
        {
            match &pass.teardown {
                Ok(left) => verdict.remains = left - left_anyway,
                Err(reason) => verdict = Verdict::failed(reason),
            }
        }
        Ok(verdict)
    }

    /// Returns the outcome of `run`, and runs it first if that has not been done.
    fn outcome(&mut self, run: PodRun<'a>) -> Result<TrialOutcome> {
        if !self.outcomes.contains_key(&run) {
            self.outcomes.insert(run, self.run_pod(run));
        }
        self.outcomes[&run].clone()
    }

    fn run_pod(&self, run: PodRun<'a>) -> Result<TrialOutcome> {
        let prepare = |files: &TrialFiles| {
            let mut paths = BTreeMap::new();
            for (name, program) in &files.programs {
                paths.insert(name.clone(), self.paths[program].clone()?);
            }
            match &files.spec {
                Ok(spec) => super::with_plugins(spec, &paths),
                Err(reason) => Ok(Err(reason.clone())),
            }
        };
        let spec = match run {
            PodRun::AddAndDelete(files) => prepare(files)?,
            PodRun::WithoutHostPort(files) => prepare(files)?.map(|spec| TrialSpec {
                host_port: None,
                ..spec
            }),
            PodRun::AddOnly(files) => prepare(files)?.map(|spec| TrialSpec {
                life: PodLife::AddOnly,
                ..spec
            }),
            PodRun::Handover(old, new) => {
                let (old, new) = (prepare(old)?, prepare(new)?);
                old.and_then(|old| Ok(old.handed_over_to(new?)))
            }
        };
        match spec {
            Ok(spec) => super::run(spec, self.is_cancelled),
            Err(reason) => Ok(TrialOutcome::CannotSimulate(reason)),
        }
    }
}
