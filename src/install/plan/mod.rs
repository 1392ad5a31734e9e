//! The planner: a pure function from a goal and a snapshot to steps in their final order.
//!
//! - Each step comes from a row of the table in `ownership.rs`.
//! - A plan is judged on the analysis of the node with that plan applied.
//! - A change happens whole or is refused. A repair is a plan that keeps the record, and each of
//!   its steps stands alone.
//! - While the snapshot has open questions for programs, a change is only provisional.
//!
//! `tests/golden/` is the specification. In the code, start with `make`.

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
pub use ownership::UNFORESEEN;
pub use runnable::{defective_plugin_error, removed_plugin_error};

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use super::drift::FileState;
use crate::node::{Analysis, NodeChange, WaitReason};
use crate::state::{Action, Generation, Operation, Record, Step, Verdict};
use crate::sys::{Error, Result, Warning};
use builder::PlanBuilder;

#[derive(Debug)]
pub struct Plan {
    pub operation: Operation,
    /// The record stays, and each step stands alone. Otherwise the steps happen whole or not at
    /// all.
    pub is_repair: bool,
    /// The record afterwards.
    pub record: Record,
    /// All that it does, with the steps in their final order.
    pub change: NodeChange,
    /// The same steps again. Those of each phase are durable before the next begins.
    pub phases: Vec<Vec<Step>>,
    /// The row of the ownership table that each path has met.
    pub rules: Vec<(PathBuf, &'static str)>,
    /// Files that a repair cannot put right.
    pub refusals: BTreeMap<PathBuf, Error>,
    /// Of the trials that it called for.
    pub verdict: Option<Verdict>,
    /// Why the configs are not published yet.
    pub wait: Option<WaitReason>,
    /// The files that are not as the target has them.
    pub drift: BTreeMap<PathBuf, FileState>,
    /// A config that we do not retire wins over ours.
    pub is_shadowed: bool,
    pub warnings: Vec<Warning>,
}

impl Plan {
    pub fn steps(&self) -> impl Iterator<Item = &Step> {
        self.change.steps.iter()
    }

    pub fn target(&self) -> &Generation {
        &self.record.current
    }
}

/// Plans the way to `target`, which is what `goal` has come to.
pub fn make_plan(goal: &Goal, target: Generation, given: PlanInput<'_>) -> Result<Plan> {
    let may_hold_values = given.may_hold_values(&target);
    let mut plan =
        draw_up(goal, target, given).map_err(|error| error.private_if(may_hold_values))?;
    for refusal in plan.refusals.values_mut() {
        *refusal = refusal.clone().private_if(may_hold_values);
    }
    Ok(plan)
}

fn draw_up(goal: &Goal, mut target: Generation, given: PlanInput<'_>) -> Result<Plan> {
    if matches!(goal, Goal::Declare(_)) {
        keep_needed::needed_plugins(&mut target, &given);
    }
    let awaited = target.waits_for.clone();
    let wait = wait_of(goal, &target, &given)?;
    if wait.is_none() {
        target.waits_for = None;
    }
    let only_guards =
        matches!(goal, Goal::Keep(_) | Goal::Repair) && given.current() == Some(&target);

    let mut draft = PlanBuilder::new(given, goal.operation(), target);
    given.snapshot.check_all_read()?;
    draft.wait = wait;
    withdraw::yield_again(&mut draft)?;
    removal::bring_back(&mut draft)?;
    place::plugins(&mut draft);
    place::configs(
        &mut draft,
        matches!(goal, Goal::Declare(declaration) if declaration.sets_mode),
    )?;
    place::retirements(&mut draft);
    removal::take_out(&mut draft);
    if !only_guards {
        withdraw_the_rest(&mut draft)?;
        removal::note(&mut draft);
    }

    let record = next_record(&draft);
    let withdraws = draft
        .steps()
        .iter()
        .filter(|step| !draft.is_removal(step))
        .any(|step| matches!(step.action, Action::Remove | Action::Restore));
    let is_same = given.record() == Some(&record) && !withdraws && draft.change.released.is_empty();
    let has_notes_to_drop =
        draft.operation == Operation::Restore && !given.claims().listings.is_empty();
    if is_same && !has_notes_to_drop {
        Ok(checks::as_repair(draft, record))
    } else {
        checks::as_change(draft, record, awaited.as_deref())
    }
}

/// Only the first publication waits, and a repair never makes it.
fn wait_of(goal: &Goal, target: &Generation, given: &PlanInput<'_>) -> Result<Option<WaitReason>> {
    let Some(file) = &target.waits_for else {
        return Ok(None);
    };
    if !target.has_configs() || given.published().is_some() {
        return Ok(None);
    }
    if matches!(goal, Goal::Repair) || target.configs().any(|(path, _)| given.held.contains(path)) {
        return Ok(Some(WaitReason::After(file.clone())));
    }
    let wait = Analysis::against(given.snapshot, target).wait_of_configs()?;
    Ok(wait.filter(|wait| !(given.force && matches!(wait, WaitReason::Clash(_)))))
}

fn withdraw_the_rest(draft: &mut PlanBuilder<'_>) -> Result<()> {
    place::remember_entries(draft);
    if draft.operation == Operation::Restore || draft.target.is_restored {
        withdraw::restore(draft)?;
        // A restore that finds nothing to do does not change the record to say so.
        draft.target.is_restored |= !draft.change.released.is_empty();
    } else {
        withdraw::dropped_files(draft)?;
    }

    if draft.is_first_publication() || draft.is_first_conflist() {
        revival::note(draft);
    }
    Ok(())
}

fn next_record(draft: &PlanBuilder<'_>) -> Record {
    let given = draft.input;
    let mut record = Record::advance(given.record(), draft.target.clone());

    // A rollback will need to know which copies of another installer the outgoing generation ran
    // with.
    if given
        .current()
        .is_some_and(|current| !current.declares_the_same(&draft.target))
        && let Some(outgoing) = &mut record.previous
    {
        let is_ours = |path: &Path| {
            given
                .snapshot
                .entry(path)
                .is_ok_and(|found| given.claims().of(path).holds_ours(found.as_ref()))
        };
        outgoing.yielded = outgoing
            .files
            .keys()
            .filter(|path| outgoing.shares(path) && !is_ours(path))
            .cloned()
            .collect();
    }
    record
}

fn finish(draft: PlanBuilder<'_>, record: Record, publish_early: bool) -> Plan {
    let after = draft.afterwards();
    let mut remarks = warnings::about(&draft, after.shadow());
    remarks.extend(runtime::warnings(&draft, &after));
    let phases = order::phases(draft.change.steps, draft.target.is_empty(), publish_early);
    Plan {
        operation: draft.operation,
        is_repair: false,
        change: NodeChange {
            steps: phases.concat(),
            record: Some(record.clone()),
            ..draft.change
        },
        phases,
        rules: draft.rules,
        refusals: BTreeMap::new(),
        verdict: draft.verdict,
        wait: draft.wait,
        drift: draft.drift.by_path(),
        is_shadowed: after.shadow().is_some(),
        warnings: [draft.warnings, remarks].concat(),
        record,
    }
}
