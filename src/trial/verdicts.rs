//! Reaches the verdict on a config: by a trial if this process can make a sandbox, and otherwise
//! from the latest one that could.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use super::protocol::{TrialOutcome, TrialSpec};
use crate::node::{Build, Lookup, PluginFiles, Program};
use crate::state::{Verdict, VerdictKind};
use crate::sys::{Digest, Result};
use crate::trial;

/// The file of each plugin, by its name.
type PluginPaths = BTreeMap<String, PathBuf>;

/// One config, with the plugins that it will meet.
#[derive(Clone, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub struct Trial {
    /// The error says why a sandbox could not be fair to it.
    pub spec: std::result::Result<TrialSpec, String>,
    pub programs: BTreeMap<String, Program>,
    /// Set for a config that we declare, whose verdict the state dir keeps.
    pub declared: Option<DeclaredTrial>,
    /// The live config, against which this one must lose nothing.
    pub baseline: Option<Box<Trial>>,
    /// What the analysis says that pods would lose.
    pub foreseen_losses: Vec<String>,
}

#[derive(Clone, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub struct DeclaredTrial {
    pub config: Digest,
    pub is_conflist: bool,
    /// The plugins that only we write.
    pub guarded: BTreeSet<String>,
}

/// The trials that a judgement has asked for, and the verdicts so far.
#[derive(Clone, Debug, Default)]
pub struct Trials {
    pub verdicts: Lookup<Trial, Verdict>,
    /// The verdicts that this process reached itself, by the digest of what it tried.
    pub to_keep: BTreeMap<Digest, Verdict>,
}

impl Trials {
    /// Runs each trial that has been asked for. One whose plugins have changed meanwhile gets no
    /// verdict, and the next judgement asks anew.
    pub fn run(&mut self, plugins: PluginFiles<'_>, is_cancelled: &dyn Fn() -> bool) {
        for question in self.verdicts.take_asked() {
            let mut to_keep = BTreeMap::new();
            let verdict = reach(plugins, &question, is_cancelled, &mut to_keep);
            let tried = std::iter::once(&question).chain(question.baseline.as_deref());
            if plugins.still_holds(tried.flat_map(|trial| trial.programs.values()), &verdict) {
                self.to_keep.extend(to_keep);
                self.verdicts.insert(question, verdict);
            }
        }
    }
}

/// Adds to `to_keep` what the state dir is to remember.
fn reach(
    plugins: PluginFiles<'_>,
    question: &Trial,
    is_cancelled: &dyn Fn() -> bool,
    to_keep: &mut BTreeMap<Digest, Verdict>,
) -> Result<Verdict> {
    let files = files_of(plugins, question)?;
    let outcome = try_one(question, &files, is_cancelled)?;
    let mut verdict = outcome.verdict();
    verdict.losses.clone_from(&question.foreseen_losses);
    if let (TrialOutcome::Passed(now), Some(live)) = (&outcome, &question.baseline)
        && (live.spec != question.spec || live.programs != question.programs)
        && let TrialOutcome::Passed(before) =
            try_one(live, &files_of(plugins, live)?, is_cancelled)?
    {
        verdict.losses.extend(now.losses_since(&before));
    }
    let Some(declared) = &question.declared else {
        return Ok(verdict);
    };

    let keys = VerdictKeys::of(plugins, question, declared, &files)?;
    if verdict.kind == VerdictKind::NotTried {
        let kept = keys.look_up(plugins)?;
        if kept.is_none() && !verdict.objects() {
            return Ok(verdict);
        }
        // A process that can try goes by the node as it is now, even where that allows no trial.
        if matches!(outcome, TrialOutcome::CannotTry(_)) || !trial::is_possible()? {
            return Ok(kept.unwrap_or(verdict));
        }
    }
    to_keep.extend([keys.exact, keys.ours_only].map(|key| (key, verdict.clone())));
    Ok(verdict)
}

fn files_of(plugins: PluginFiles<'_>, question: &Trial) -> Result<PluginPaths> {
    let mut files = PluginPaths::new();
    for (name, program) in &question.programs {
        files.insert(name.clone(), plugins.callable(program)?.file);
    }
    Ok(files)
}

fn try_one(
    question: &Trial,
    files: &PluginPaths,
    is_cancelled: &dyn Fn() -> bool,
) -> Result<TrialOutcome> {
    match &question.spec {
        Ok(job) => trial::run(job, files, is_cancelled),
        Err(reason) => Ok(TrialOutcome::CannotSimulate(reason.clone())),
    }
}

/// The two digests under which the state dir keeps a verdict.
struct VerdictKeys {
    /// Of the config, its role and all of its plugins.
    exact: Digest,
    /// The same with only the plugins that nobody else writes. So an objection stands even once
    /// another installer has replaced a plugin of its own.
    ours_only: Digest,
}

impl VerdictKeys {
    fn of(
        plugins: PluginFiles<'_>,
        question: &Trial,
        declared: &DeclaredTrial,
        files: &PluginPaths,
    ) -> Result<Self> {
        let role = if declared.is_conflist { "" } else { " network" };
        let mut exact = format!("{}{role}", declared.config);
        let mut ours_only = exact.clone();
        for (name, program) in &question.programs {
            let digest = match program.build {
                Build::Coming(digest) => Some(digest),
                Build::InPlace(_) => plugins
                    .node
                    .entries
                    .read(&files[name])?
                    .and_then(|it| it.digest()),
            };
            let name_and_digest =
                format!(" {name} {}", digest.map(String::from).unwrap_or_default());
            exact += &name_and_digest;
            if declared.guarded.contains(name) {
                ours_only += &name_and_digest;
            }
        }
        Ok(Self {
            exact: Digest::of(exact.as_bytes()),
            ours_only: Digest::of(ours_only.as_bytes()),
        })
    }

    fn look_up(&self, plugins: PluginFiles<'_>) -> Result<Option<Verdict>> {
        let kept: BTreeMap<Digest, Verdict> = plugins.node.state.verdicts()?.into_iter().collect();
        let objection = kept.get(&self.ours_only).filter(|it| it.objects());
        Ok(kept.get(&self.exact).or(objection).cloned())
    }
}
