//! The one check that every change passes, whichever command asks for it. It compares the node
//! before and after the change, for every network in use, and asks three questions.
//!
//! 1. **Would new pods fail, or get less than now?** `new_pods.rs` compares each chain's problems,
//!    which are those that `doctor` reports, and has a trial pod made.
//! 2. **Could the running pods still be deleted cleanly?** `running_pods.rs` checks the plugins
//!    that they need, and has a trial pod handed over from the old files to the new.
//!    `neighbours.rs` checks that new pods leave them their addresses and their gateway until then.
//! 3. **Would the node itself be cut off?** That is one of a chain's problems too.
//!
//! Each answer is a `Harm`, which is refused unless forced. But a guard must not stand in the way
//! of a cure, so `harm.rs` lists the cases in which a harm only draws a warning. Repairs are never
//! judged.
//!
//! `networks.rs` finds the networks that a change touches, `trials.rs` describes their trials, and
//! `own_plugins.rs` has the one refusal that `--force` cannot override. Start with `check` below.

mod harm;
mod neighbours;
mod networks;
mod new_pods;
mod own_plugins;
mod refusals;
mod running_pods;
mod trials;

pub use own_plugins::can_repair_config;
pub use refusals::{defective_plugin_error, removed_plugin_error};

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use super::builder::PlanBuilder;
use crate::cni::Multus;
use crate::node::{self, Analysis, ChainCheck, PluginDepth, PodGroup, Program};
use crate::state::{Action, EarlierFault, Operation, Record, Role, Step, Verdict};
use crate::sys::{Error, Result, Warning};
use harm::Harm;

/// The node before and after a plan, and how closely the two are compared.
pub struct Comparison<'a> {
    pub plan: &'a PlanBuilder<'a>,
    pub before: Analysis,
    pub after: Analysis,
    pub pods: Vec<PodGroup>,
    /// The steps that do more than repair drift.
    pub judged_steps: Vec<&'a Step>,
    /// The file that the configs were told to wait for, even if it has come since.
    pub awaited: Option<&'a Path>,
    /// False if the comparison must do without running plugins, and so without trials.
    pub runs_plugins: bool,
}

/// What a comparison has shown.
#[derive(Default)]
pub struct Assessment {
    pub harms: Vec<Harm>,
    pub warnings: Vec<Warning>,
    /// The combined verdict of the trials of new pods.
    pub verdict: Option<Verdict>,
    /// True if the plan alters a config of ours, or one of its plugins.
    pub alters_our_configs: bool,
    /// The names of the networks on which pods cannot start now, and can after the change.
    pub cured_networks: BTreeSet<String>,
    /// What is wrong with the node before the change, so that an undo may bring it back.
    pub earlier_faults: BTreeSet<(String, EarlierFault)>,
    /// True if a plugin or a trial has yet to answer.
    pub is_pending: bool,
}

/// Refuses the plan if it does harm, and otherwise notes its warnings and its verdict in `builder`
/// and `record`.
pub fn check(
    builder: &mut PlanBuilder<'_>,
    record: &mut Record,
    awaited: Option<&Path>,
) -> Result<()> {
    let not_probed = own_plugins::check(builder)?;
    builder.warnings.extend(not_probed);
    let assessment = match assess(builder, awaited, true) {
        Ok(assessment) => assessment,
        Err(_)
            if builder.steps().iter().all(only_adds_a_plugin) && !builder.target.has_configs() =>
        {
            return Ok(());
        }
        Err(doubt) => {
            let doubt = doubt.detail("so nobody knows whether this change would harm pods");
            return builder.refuse_unless_forced(doubt);
        }
    };
    // An open question may yet show that the change is a cure. The plan is not carried out until
    // all are answered.
    if assessment.is_pending {
        return Ok(());
    }

    for harm in &assessment.harms {
        if harm.is_excused(builder, &assessment) {
            builder.warnings.push(harm.as_warning());
        } else {
            builder.refuse_unless_forced(harm.error.clone())?;
        }
    }
    builder.warnings.extend(assessment.warnings);
    builder.verdict = assessment.verdict;
    if record.previous.is_some() {
        record.earlier_faults.extend(assessment.earlier_faults);
    }
    if builder.operation == Operation::Install {
        let earlier = builder
            .input
            .current()
            .and_then(|current| current.trial.clone());
        let keeps_verdict = builder.target.has_configs() && !assessment.alters_our_configs;
        record.current.trial = if keeps_verdict {
            earlier
        } else {
            builder.verdict.clone()
        };
    }
    Ok(())
}

fn only_adds_a_plugin(step: &Step) -> bool {
    step.role == Role::Plugin && step.action == Action::Create
}

/// Asks the three questions. `uninstall` is meant to take the network away, so only the running
/// pods count for it.
fn assess(
    plan: &PlanBuilder<'_>,
    awaited: Option<&Path>,
    runs_plugins: bool,
) -> Result<Assessment> {
    let mut assessment = Assessment::default();
    let Some(comparison) = Comparison::of(plan, awaited, runs_plugins)? else {
        return Ok(assessment);
    };
    let mut networks = networks::touched_by(&comparison)?;
    if matches!(plan.operation, Operation::Uninstall | Operation::Restore) {
        for network in networks.drain(..) {
            new_pods::note_faults(&comparison, network, &mut assessment)?;
        }
    }
    neighbours::assess(&comparison, &networks, &mut assessment)?;
    // The first harm is the one that is shown. Where only its pods show that a network is in use,
    // draining them is the way forward, so their harm comes first.
    for network in networks.iter().filter(|network| !network.is_known_by_pods) {
        new_pods::assess(&comparison, network, &mut assessment)?;
    }
    running_pods::assess(&comparison, &mut assessment)?;
    for network in networks.iter().filter(|network| network.is_known_by_pods) {
        new_pods::assess(&comparison, network, &mut assessment)?;
    }
    plan.input.snapshot.check_all_read()?;
    Ok(assessment)
}

/// Returns, for a repair, each plugin that `remove` names and that is in use, with the refusal.
/// While nobody can tell what is in use, all of them are returned.
pub fn removals_in_use(plan: &PlanBuilder<'_>) -> BTreeMap<PathBuf, Error> {
    let removals = plan.steps().iter().filter(|step| plan.is_removal(step));
    if removals.clone().next().is_none() {
        return BTreeMap::new();
    }
    let harms = match assess(plan, None, false) {
        Ok(assessment) => assessment.harms,
        Err(doubt) => {
            let doubt = doubt.detail("so nobody knows whether what --remove names is in use");
            return removals
                .map(|step| (step.path.clone(), doubt.clone()))
                .collect();
        }
    };
    let refusal_of = |step: &Step| {
        let mut harms = harms.iter();
        let harm = harms.find(|harm| harm.lost_plugin.as_ref() == Some(&step.path))?;
        Some((step.path.clone(), harm.error.clone()))
    };
    removals.filter_map(refusal_of).collect()
}

/// Returns why the plan would leave running pods that cannot be deleted, or hand out their
/// addresses again. It runs no plugin.
pub fn danger_to_running_pods(plan: &PlanBuilder<'_>) -> Result<Option<Error>> {
    let assessment = assess(plan, None, false)?;
    let mut harms = assessment.harms.iter();
    let danger =
        harms.find(|harm| harm.kind.endangers_pods() && !harm.is_excused(plan, &assessment));
    Ok(danger.map(|harm| harm.error.clone()))
}

impl<'a> Comparison<'a> {
    /// Returns `None` if the plan has nothing to judge: it only repairs, and declares no new
    /// config.
    fn of(
        plan: &'a PlanBuilder<'a>,
        awaited: Option<&'a Path>,
        runs_plugins: bool,
    ) -> Result<Option<Self>> {
        let steps = plan.steps().iter();
        let judged_steps = Vec::from_iter(steps.filter(|step| !plan.only_repairs(step)));
        let mut configs = plan.target.configs();
        if judged_steps.is_empty() && !configs.any(|(path, _)| plan.declares_anew(path)) {
            return Ok(None);
        }
        let before = plan.analysis_before();
        Ok(Some(Self {
            pods: before.pod_groups()?,
            after: plan.analysis_after(),
            plan,
            before,
            judged_steps,
            awaited,
            runs_plugins,
        }))
    }

    /// Returns the check of a chain on one side of the change, with plugins from `bin_dirs`.
    pub fn chain_check<'c>(&self, side: &'c Analysis, bin_dirs: &'c [PathBuf]) -> ChainCheck<'c> {
        let depth: &dyn Fn(&Program) -> PluginDepth = if self.runs_plugins {
            &|_| PluginDepth::Run
        } else {
            &|_| PluginDepth::Presence
        };
        ChainCheck {
            depth,
            ..ChainCheck::thorough(side, bin_dirs)
        }
    }

    /// Returns true if a judged step changes some config.
    pub fn changes_configs(&self) -> bool {
        self.judged_steps
            .iter()
            .any(|step| step.role == Role::Config)
    }

    /// Returns the judged step that changes what a call of the plugin `name` runs. The plugin may
    /// be a link to the file that changes.
    pub fn step_for_plugin(&self, name: &str, bin_dirs: &[PathBuf]) -> Option<&'a Step> {
        let mut hops = Vec::new();
        for side in [&self.before, &self.after] {
            let found = node::find_plugin(&side.snapshot, bin_dirs, name);
            if let Ok(Some(program)) = found {
                hops.extend(side.snapshot.symlink_hops(&program.path));
            }
        }
        let snapshot = &self.before.snapshot;
        let mut steps = self.judged_steps.iter().copied();
        steps.find(|step| hops.contains(&snapshot.real_entry(&step.path)))
    }

    /// Returns true if the runtime hands its pods to Multus.
    pub fn has_multus(&self) -> bool {
        let mut chains = self.before.loaded_chains().into_iter().flatten();
        chains.any(|chain| Multus::of(&chain.config).is_some())
    }

    /// Returns true if a running pod, or a trace of one, is on the network of this name.
    pub fn has_pods_on(&self, network: &str) -> bool {
        self.pods.iter().any(|pods| pods.config.name() == network)
    }
}
