//! The planner: a pure function from a goal and a snapshot of the node to steps in their final
//! order.
//!
//! # Rules
//!
//! - The planner does no I/O. Looking up a file that the snapshot lacks notes a question, and the
//!   caller reads the file and plans again. A plugin's CNI versions and a trial's verdict are asked
//!   for in the same way, and a change is not carried out while such a question is open.
//! - Each step comes from a row of the table in `ownership.rs`.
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
//! - `place.rs` adds the steps for declared files and stale configs, `removal.rs` those for
//!   `--remove`, and `withdraw.rs` those for files that are no longer declared. `revival.rs`
//!   chooses the retired configs that a rollback brings back.
//! - `checks.rs` runs the checks. They ask whether running pods would be harmed (`pods.rs`), a
//!   removed plugin is in use (`removal_check.rs`, `plugin_users.rs`), the configs can run
//!   (`runnable.rs`), a trial pod gets a network (`require_trial.rs`), and pods would lose
//!   something (`regression.rs`).
//! - `order.rs` sorts the steps into phases.
//! - `warnings.rs` warns about the plan, and `runtime.rs` about what the runtime will make of it.
//!
//! # How to add a check before a change
//!
//! 1. Write a function that takes the `PlanBuilder` and returns `Result<()>`, in the file of its
//!    subject or in a new one. `check_clash` in `require_trial.rs` is a short example.
//! 2. Read the node through the builder: `before` is the node as it is, `analysis_after()` is the
//!    node with the plan applied, and `steps()` and `target` are the plan. Pass errors on with `?`,
//!    since they may only mean "not read yet". If the snapshot lacks the kind of fact that you
//!    need, add a `Lookup` for it in `node/`.
//! 3. Build an `Error` with a `remedy`. Pass it to `refuse_unless_forced` if `--force` may override
//!    it, and return it if not. For a mere warning, call `warn`.
//! 4. Call the function from `check_change` in `checks.rs`. The first refusal is the one that the
//!    operator sees. Rollbacks and uninstalls pass there too, so test `operation` if the check is
//!    only for installs.
//! 5. Repairs do not run that check. If they must, call it from `check_repair` too, and drop only
//!    the step that it refuses.
//! 6. Add a case to `tests/golden/refusals.rs`.
//!
//! A check that must touch the real filesystem, such as for a `noexec` mount, belongs in
//! `apply/preflight.rs` instead.

mod builder;
mod checks;
mod goal;
mod keep_needed;
mod order;
mod ownership;
mod place;
mod plugin_users;
mod pods;
mod regression;
mod removal;
mod removal_check;
mod require_trial;
mod revival;
mod runnable;
mod runtime;
#[cfg(test)]
mod tests;
mod warnings;
mod withdraw;

pub use builder::PlanInput;
pub use checks::objection_to_finishing;
pub use goal::{Declaration, Goal};
pub use ownership::UNFORESEEN_BACKUP;
pub use runnable::{defective_plugin_error, removed_plugin_error};

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use super::drift::FileState;
use crate::node::{Analysis, NodeChange, WaitReason};
use crate::state::{Action, Generation, Operation, Record, Step, Verdict};
use crate::sys::{Error, Result, Warning};
use builder::PlanBuilder;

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
    /// For each path, the name of the row of the ownership table that decided it.
    pub ownership_rows: Vec<(PathBuf, &'static str)>,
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

    // 2. Collect the steps. Another installer's plugins that come back are planned first, so that
    //    ours are not placed over them.
    let mut builder = PlanBuilder::new(input, goal.operation(), target);
    input.snapshot.check_all_read()?;
    builder.wait = wait;
    withdraw::yield_again(&mut builder)?;
    removal::bring_back(&mut builder)?;
    place::place_plugins(&mut builder);
    place::place_configs(
        &mut builder,
        matches!(goal, Goal::Declare(declaration) if declaration.sets_mode),
    )?;
    place::retire_stale_configs(&mut builder);
    removal::take_out(&mut builder);
    if !keeps_current_generation {
        withdraw_undeclared(&mut builder)?;
        removal::note(&mut builder);
    }

    // 3. The plan is a repair if it keeps the record, withdraws no file, and drops no backup or
    //    note. Taking out a plugin that `remove` names is no withdrawal, since that plugin is
    //    drift.
    let record = next_record(&builder);
    let withdraws = builder
        .steps()
        .iter()
        .filter(|step| !builder.is_removal(step))
        .any(|step| matches!(step.action, Action::Remove | Action::Restore));
    let keeps_the_state =
        input.record() == Some(&record) && !withdraws && builder.change.released.is_empty();
    let has_notes_to_drop =
        builder.operation == Operation::Restore && !input.claims().listings.is_empty();
    if keeps_the_state && !has_notes_to_drop {
        Ok(checks::check_repair(builder, record))
    } else {
        checks::check_change(builder, record, awaited.as_deref())
    }
}

/// Returns why the target's configs cannot be published yet, or `None` if they can.
///
/// Only a first publication waits. It always does under `Goal::Repair`, and while one of its paths
/// is held. `--force` overrides a wait for a clash, but not a wait for a file.
fn reason_to_wait(
    goal: &Goal,
    target: &Generation,
    input: &PlanInput<'_>,
) -> Result<Option<WaitReason>> {
    let Some(file) = &target.waits_for else {
        return Ok(None);
    };
    if !target.has_configs() || input.published().is_some() {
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

/// Adds the steps for the files that the target does not declare: a restore puts every original
/// back, and any other operation leaves or removes the dropped files. It also notes the mesh
/// entries and displaced configs that a rollback will need.
fn withdraw_undeclared(builder: &mut PlanBuilder<'_>) -> Result<()> {
    place::remember_mesh_entries(builder);
    if builder.operation == Operation::Restore || builder.target.is_restored {
        withdraw::restore(builder)?;
        // A restore that finds nothing to do does not change the record to say so.
        builder.target.is_restored |= !builder.change.released.is_empty();
    } else {
        withdraw::dropped_files(builder)?;
    }

    if builder.is_first_publication() || builder.is_first_conflist() {
        revival::note(builder);
    }
    Ok(())
}

/// Returns the record that the plan will commit.
fn next_record(builder: &PlanBuilder<'_>) -> Record {
    let input = builder.input;
    let mut record = Record::advance(input.record(), builder.target.clone());

    // Note in the outgoing generation where it ran with another installer's copy of a plugin, so
    // that a rollback can give those copies back.
    if input
        .current()
        .is_some_and(|current| !current.declares_the_same(&builder.target))
        && let Some(outgoing) = &mut record.previous
    {
        let is_ours = |path: &Path| {
            input
                .snapshot
                .entry(path)
                .is_ok_and(|found| input.claims().of(path).holds_ours(found.as_ref()))
        };
        outgoing.yielded = outgoing
            .files
            .keys()
            .filter(|path| outgoing.accepts_other_copy(path) && !is_ours(path))
            .cloned()
            .collect();
    }
    record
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
        ownership_rows: builder.rules,
        refusals: BTreeMap::new(),
        verdict: builder.verdict,
        wait: builder.wait,
        drift: builder.drift.by_path(),
        is_shadowed: after.shadowing_config().is_some(),
        warnings: [builder.warnings, new_warnings].concat(),
        record,
    }
}
