//! Reaches the verdict on a config. A process that can make a sandbox runs the trial, and any other
//! reuses the verdict that such a process has stored.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use super::protocol::{TrialOutcome, TrialSpec};
use crate::cni::Masks;
use crate::node::{Build, Lookup, PluginFiles, Program};
use crate::state::{Verdict, VerdictKind};
use crate::sys::{Digest, Result};

/// The file of each plugin, by its name.
type PluginPaths = BTreeMap<String, PathBuf>;

/// A request to try one config with the plugins that the runtime would call for it.
#[derive(Clone, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub struct Trial {
    /// What to run, or why no sandbox can simulate the config.
    pub spec: std::result::Result<TrialSpec, String>,
    /// The copy of each plugin to call, by name.
    pub programs: BTreeMap<String, Program>,
    /// Set for a config that we declare, whose verdict the state dir keeps.
    pub declared: Option<DeclaredTrial>,
    /// The trial of the live config. Pods must lose nothing that they have with that config.
    pub baseline: Option<Box<Trial>>,
    /// What pods would lose according to the analysis of the configs, without any trial.
    pub foreseen_losses: Vec<String>,
    /// Hides the values of variables in the verdict, since a plugin's error may quote its config.
    pub masks: Masks,
}

/// What identifies the trial of a declared config among the stored verdicts.
#[derive(Clone, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub struct DeclaredTrial {
    /// The digest of the config.
    pub config: Digest,
    pub is_conflist: bool,
    /// The names of the plugins that only we write.
    pub guarded: BTreeSet<String>,
}

/// The trials that the planner or `doctor` has asked for, and their verdicts so far.
#[derive(Clone, Debug, Default)]
pub struct Trials {
    pub verdicts: Lookup<Trial, Verdict>,
    /// The verdicts that this process reached itself and the state dir should store, by the digest
    /// of what was tried.
    pub to_store: BTreeMap<Digest, Verdict>,
}

impl Trials {
    /// Runs each trial that has been asked for, and notes its verdict. A trial whose plugins have
    /// changed meanwhile gets no verdict, so the caller asks for it again.
    pub fn run(&mut self, plugins: PluginFiles<'_>, is_cancelled: &dyn Fn() -> bool) {
        for trial in self.verdicts.take_asked() {
            let mut to_store = BTreeMap::new();
            let verdict = reach_verdict(plugins, &trial, is_cancelled, &mut to_store);
            let tried = std::iter::once(&trial).chain(trial.baseline.as_deref());
            if plugins.is_result_current(tried.flat_map(|trial| trial.programs.values()), &verdict)
            {
                self.to_store.extend(to_store);
                self.verdicts.insert(trial, verdict);
            }
        }
    }
}

/// Returns the verdict on `trial`, and adds to `to_store` what the state dir should store.
///
/// 1. The trial is run. If it passes and differs from the live config's trial, that is run too, and
///    what pods would lose is added to the verdict.
/// 2. Only the verdict on a declared config is stored or looked up.
/// 3. "Not tried" is not stored if it has no losses and there is no stored verdict to replace.
/// 4. A process that cannot run the trial, such as the sidecar, reuses the stored verdict.
fn reach_verdict(
    plugins: PluginFiles<'_>,
    trial: &Trial,
    is_cancelled: &dyn Fn() -> bool,
    to_store: &mut BTreeMap<Digest, Verdict>,
) -> Result<Verdict> {
    let files = plugin_paths(plugins, trial)?;
    let outcome = run_trial(trial, &files, is_cancelled)?;
    let mut verdict = outcome.verdict();
    verdict.losses.clone_from(&trial.foreseen_losses);
    let differs = |live: &Trial| live.spec != trial.spec || live.programs != trial.programs;
    if let (TrialOutcome::Passed(now), Some(live)) = (&outcome, &trial.baseline)
        && differs(live)
        && let TrialOutcome::Passed(before) =
            run_trial(live, &plugin_paths(plugins, live)?, is_cancelled)?
    {
        verdict.losses.extend(now.losses_since(&before));
    }
    for remark in &mut verdict.remarks {
        *remark = trial.masks.apply(remark);
    }
    let Some(declared) = &trial.declared else {
        return Ok(verdict);
    };

    let keys = VerdictKeys::new(plugins, trial, declared, &files)?;
    if verdict.kind == VerdictKind::NotTried {
        let stored = keys.look_up(plugins)?;
        if stored.is_none() && !verdict.is_reason_to_refuse() {
            return Ok(verdict);
        }
        // A process that can make a sandbox stores the new "not tried" instead, since the stored
        // verdict may be out of date.
        let lacks_sandbox =
            matches!(outcome, TrialOutcome::CannotTry(_)) || !super::can_make_sandbox()?;
        if lacks_sandbox {
            return Ok(stored.unwrap_or(verdict));
        }
    }
    to_store.extend([keys.exact, keys.ours_only].map(|key| (key, verdict.clone())));
    Ok(verdict)
}

/// Returns the path of a file that can be run for each plugin of `trial`.
fn plugin_paths(plugins: PluginFiles<'_>, trial: &Trial) -> Result<PluginPaths> {
    let mut files = PluginPaths::new();
    for (name, program) in &trial.programs {
        files.insert(name.clone(), plugins.callable(program)?.file);
    }
    Ok(files)
}

/// Runs `trial` with the plugins in `files`, unless it is known that no sandbox can simulate it.
fn run_trial(
    trial: &Trial,
    files: &PluginPaths,
    is_cancelled: &dyn Fn() -> bool,
) -> Result<TrialOutcome> {
    match &trial.spec {
        Ok(spec) => super::run(spec, files, is_cancelled),
        Err(reason) => Ok(TrialOutcome::CannotSimulate(reason.clone())),
    }
}

/// The two digests under which the state dir keeps a verdict.
struct VerdictKeys {
    /// The digest of the config, its role and all of its plugins.
    exact: Digest,
    /// The same digest, but of only those plugins that nobody else writes. With it an objection
    /// still stands after another installer has replaced a plugin of its own.
    ours_only: Digest,
}

impl VerdictKeys {
    /// Computes both digests for `trial`. A plugin that is already on the node is hashed from its
    /// path in `files`.
    fn new(
        plugins: PluginFiles<'_>,
        trial: &Trial,
        declared: &DeclaredTrial,
        files: &PluginPaths,
    ) -> Result<Self> {
        let role = if declared.is_conflist { "" } else { " network" };
        let mut exact = format!("{}{role}", declared.config);
        let mut ours_only = exact.clone();
        for (name, program) in &trial.programs {
            let digest = match program.build {
                Build::Planned(digest) => Some(digest),
                Build::Installed(_) => plugins
                    .node
                    .entries
                    .read(&files[name])?
                    .and_then(|entry| entry.digest()),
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

    /// Returns the stored verdict for exactly this config and these plugins. Failing that, it
    /// returns the verdict under `ours_only`, if that is a reason to refuse the config.
    fn look_up(&self, plugins: PluginFiles<'_>) -> Result<Option<Verdict>> {
        let stored: BTreeMap<Digest, Verdict> =
            plugins.node.state.verdicts()?.into_iter().collect();
        let objection = stored
            .get(&self.ours_only)
            .filter(|verdict| verdict.is_reason_to_refuse());
        Ok(stored.get(&self.exact).or(objection).cloned())
    }
}
