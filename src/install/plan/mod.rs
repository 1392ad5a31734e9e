//! The planner: a pure function from a goal and a snapshot of the node to steps in their final
//! order.
//!
//! # Rules
//!
//! - The planner does no I/O. Looking up a file that the snapshot lacks notes a question, and the
//!   caller reads the file and plans again. A plugin's CNI versions and a trial's verdict are asked
//!   for in the same way, and a change is not carried out while such a question is open.
//! - A command says what it wants at each path, and the small table in `paths.rs` makes the step.
//! - A plan is checked on an analysis of the node as it would be with the plan applied.
//! - A change happens whole or is refused. A repair keeps the record, and a refusal drops only the
//!   steps that it is about.
//!
//! # Files
//!
//! `tests/golden/` is the specification. In the code, start with `make_plan` below.
//!
//! - `goal.rs` turns a goal into its target, to which `keep_needed.rs` adds the plugins of ours
//!   that a config still needs.
//! - `builder.rs` has the planner's input, and the plan under construction.
//! - `place.rs` says what is wanted for declared files, stale configs and `--remove`. `withdraw.rs`
//!   does so for files that are no longer declared, and for the saved files that come back. It
//!   leaves the plugins that `plugin_users.rs` finds to be still needed.
//! - `checks.rs` runs the checks. The one that protects pods and the node is in `safety/`.
//! - `order.rs` sorts the steps into phases.
//! - `warnings.rs` warns about the plan, and `runtime.rs` about what the runtime will make of it.
//!
//! # How to add a check before a change
//!
//! Every command passes the same check, so a new rule goes into one of its three questions:
//!
//! 1. If a config and the node alone show the fault, add a `ChainProblem` in
//!    `node/analysis/problems.rs`. The compiler then asks for its finding in `doctor`. Give it its
//!    words in `safety/refusals.rs`.
//! 2. If only a pod shows it, add a `PodFeature` in `trial/protocol.rs`, and measure it in
//!    `trial/connectivity.rs`.
//! 3. If it concerns pods that are running, add a `Harm` in `safety/running_pods.rs`.
//!
//! Pass errors on with `?`, since they may only mean "not read yet". Then add a case to
//! `tests/golden/refusals.rs`.
//!
//! A check that must touch the real filesystem, such as for a `noexec` mount, belongs in
//! `apply/preflight.rs` instead.

mod builder;
mod checks;
mod goal;
mod keep_needed;
mod order;
mod paths;
mod place;
mod plugin_users;
mod runtime;
mod safety;
#[cfg(test)]
mod tests;
mod warnings;
mod withdraw;

pub use builder::PlanInput;
pub use checks::objection_to_finishing;
pub use goal::{Declaration, Goal};
pub use safety::{defective_plugin_error, removed_plugin_error};

use std::collections::BTreeMap;
use std::path::PathBuf;

use super::drift::FileState;
use crate::node::{Analysis, NodeChange, WaitReason};
use crate::state::{Action, Generation, Operation, Record, Step, Verdict};
use crate::sys::{Error, Result, Warning};
use builder::PlanBuilder;
use withdraw::Returns;

/// The steps that bring the node to a target, with the record to commit and what to tell the
/// operator.
#[derive(Debug)]
pub struct Plan {
    pub operation: Operation,
    /// True for a repair, in which the record stays and each step succeeds or fails by itself. The
    /// steps of a change happen whole or not at all.
    pub is_repair: bool,
    /// The record after the plan is carried out.
    pub record: Record,
    /// Everything that the plan does to the node and the state dir, with the steps in their final
    /// order.
    pub change: NodeChange,
    /// The same steps, grouped into phases. Each phase is durable before the next begins.
    pub phases: Vec<Vec<Step>>,
    /// The files that a repair cannot put right, each with the reason. A change has none.
    pub refusals: BTreeMap<PathBuf, Error>,
    /// The combined verdict of the plan's trials, if it called for any.
    pub verdict: Option<Verdict>,
    /// Why the configs are not published yet.
    pub wait: Option<WaitReason>,
    /// The files that are not as the target has them.
    pub drift: BTreeMap<PathBuf, FileState>,
    /// True if a config that we do not retire wins over ours.
    pub is_shadowed: bool,
    pub warnings: Vec<Warning>,
}

impl Plan {
    pub fn steps(&self) -> impl Iterator<Item = &Step> {
        self.change.steps.iter()
    }

    /// Returns the generation that the plan leads to.
    pub fn target(&self) -> &Generation {
        &self.record.current
    }
}

/// Plans the steps from the snapshot to `target`, which `Goal::target` has derived from `goal`.
/// Fails if a check refuses the change.
///
/// If a config may hold values of variables, the errors are marked private, since a value may be a
/// secret.
pub fn make_plan(goal: &Goal, target: Generation, input: PlanInput<'_>) -> Result<Plan> {
    let may_hold_values = input.may_hold_values(&target);
    let mut plan =
        build_plan(goal, target, input).map_err(|error| error.private_if(may_hold_values))?;
    for refusal in plan.refusals.values_mut() {
        *refusal = refusal.clone().private_if(may_hold_values);
    }
    Ok(plan)
}

/// Collects the steps, decides whether they are a repair or a change, and runs the checks for that
/// kind of plan.
fn build_plan(goal: &Goal, mut target: Generation, input: PlanInput<'_>) -> Result<Plan> {
    // 1. Complete the target, and decide whether its configs must wait.
    if matches!(goal, Goal::Declare(_)) {
        keep_needed::needed_plugins(&mut target, &input);
    }
    let awaited = target.waits_for.clone();
    let wait = reason_to_wait(goal, &target, &input)?;
    if wait.is_none() {
        target.waits_for = None;
    }
    let keeps_current_generation =
        matches!(goal, Goal::Keep(_) | Goal::Repair) && input.current() == Some(&target);

    // A generation that returns by rollback brings its own pointers. Any other inherits them.
    let operation = goal.operation();
    if operation != Operation::Rollback
        && let Some(current) = input.current()
    {
        target.displaced.clone_from(&current.displaced);
    }

    // 2. Collect the steps. What a rollback puts back is known first, so that nothing else is
    //    planned for those paths.
    let mut builder = PlanBuilder::new(input, operation, target);
    input.snapshot.check_all_read()?;
    builder.wait = wait;
    let returns = match operation {
        Operation::Rollback => withdraw::taken_by_last_change(&builder)?,
        _ => Returns::new(),
    };
    place::place_plugins(&mut builder, &returns);
    place::place_configs(
        &mut builder,
        matches!(goal, Goal::Declare(declaration) if declaration.sets_mode),
    )?;
    place::retire_stale_configs(&mut builder, &returns);
    place::remove_unwanted_plugins(&mut builder);
    if !keeps_current_generation {
        place::remember_mesh_entries(&mut builder);
        match operation {
            Operation::Restore => withdraw::restore_first_originals(&mut builder)?,
            _ => withdraw::withdraw_undeclared(&mut builder, returns)?,
        }
    }

    // 3. A plan that withdraws a file makes a new generation, even if that declares the same, so
    //    that a rollback undoes just this plan. Taking out a plugin that `remove` names is no
    //    withdrawal, since that plugin is drift.
    let withdraws = builder
        .steps()
        .iter()
        .filter(|step| !builder.is_removal(step))
        .any(|step| matches!(step.action, Action::Remove | Action::Restore));
    let mut record = match input.record() {
        Some(old) if withdraws || operation == Operation::Rollback => {
            old.followed_by(builder.target.clone())
        }
        old => Record::advance(old, builder.target.clone()),
    };

    // 4. The plan is a repair if it leaves the record and the first originals as they are.
    let has_notes_to_drop =
        operation == Operation::Restore && !input.claims().firsts.config_names.is_empty();
    if input.record() == Some(&record) && builder.change.released.is_empty() && !has_notes_to_drop {
        return Ok(checks::check_repair(builder, record));
    }
    let Generation {
        displaced,
        files,
        leftovers,
        ..
    } = &mut record.current;
    displaced.retain(|path, _| files.contains_key(path) || leftovers.contains_key(path));
    builder.note_undo(&mut record);
    builder.change.operation = Some(operation);
    checks::check_change(builder, record, awaited.as_deref())
}

/// Returns why the target's configs cannot be published yet, or `None` if they can.
///
/// Only a first publication waits, or a rollback to before it. It always does under `Goal::Repair`,
/// and while one of its paths is held. `--force` overrides a wait for a clash, but not a wait for a
/// file.
fn reason_to_wait(
    goal: &Goal,
    target: &Generation,
    input: &PlanInput<'_>,
) -> Result<Option<WaitReason>> {
    let Some(file) = &target.waits_for else {
        return Ok(None);
    };
    let has_published = input.published().is_some() && !matches!(goal, Goal::Rollback);
    if !target.has_configs() || has_published {
        return Ok(None);
    }
    if matches!(goal, Goal::Repair)
        || target
            .configs()
            .any(|(path, _)| input.held_paths.contains(path))
    {
        return Ok(Some(WaitReason::After(file.clone())));
    }
    let wait = Analysis::against(input.snapshot, target).config_wait_reason()?;
    Ok(wait.filter(|wait| !(input.force && matches!(wait, WaitReason::Clash(_)))))
}

/// Sorts the builder's steps into phases, adds the warnings, and returns the plan, marked as a
/// change. With `publish_early`, the configs are published before plugins are replaced.
fn into_plan(builder: PlanBuilder<'_>, record: Record, publish_early: bool) -> Plan {
    let after = builder.analysis_after();
    let mut new_warnings = warnings::plan_warnings(&builder, after.shadowing_config());
    new_warnings.extend(runtime::warnings(&builder, &after));
    let phases = order::sort_into_phases(
        builder.change.steps,
        builder.target.is_empty(),
        publish_early,
    );
    Plan {
        operation: builder.operation,
        is_repair: false,
        change: NodeChange {
            steps: phases.concat(),
            record: Some(record.clone()),
            ..builder.change
        },
        phases,
        refusals: BTreeMap::new(),
        verdict: builder.verdict,
        wait: builder.wait,
        drift: builder.drift.by_path(),
        is_shadowed: after.shadowing_config().is_some() || after.other_default_network().is_some(),
        warnings: [builder.warnings, new_warnings].concat(),
        record,
    }
}
