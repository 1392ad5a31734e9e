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
mod difference;
mod goal;
mod keep_needed;
mod mesh;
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
pub use difference::{ReleaseChange, describe_change, release_changes};
pub use goal::{Declaration, Goal};
pub use ownership::UNFORESEEN;
pub use runnable::{defective_plugin_error, removed_plugin_error};

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use super::drift::FileState;
use crate::node::{Analysis, NodeChange, WaitReason};
use crate::state::{
    Action, BackupKind, Generation, Intent, Operation, Record, Role, Step, Verdict,
};
use crate::sys::{Error, ErrorKind, Result, Warning};
use builder::PlanBuilder;
use runnable::PluginsToAsk;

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
        Ok(as_repair(draft, record))
    } else {
        as_change(draft, record, awaited.as_deref())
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
    mesh::remember_entries(draft);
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

fn as_change(
    mut draft: PlanBuilder<'_>,
    mut record: Record,
    awaited: Option<&Path>,
) -> Result<Plan> {
    for file in draft.drift.files.values() {
        file.found.clone()?;
    }
    for found in draft.drift.unwanted.values() {
        found.clone()?;
    }
    for step in draft.steps() {
        check_can_be_saved(step)?;
    }
    removal_check::check_change(&mut draft)?;
    if let Some(objection) = pods::objection(&draft)? {
        draft.object(objection)?;
    }

    // A config that waits is checked now too, since nobody may be watching when its time comes.
    let (target, after) = (draft.target.clone(), draft.afterwards());
    for (path, config) in target.configs() {
        runnable::check_config(&mut draft, &after, path, config, PluginsToAsk::All)?;
        runnable::check_runtime(&mut draft, &after, path, config)?;
    }
    let publish_early = runnable::check_live_chains(&mut draft, &after)?;

    let given = draft.input;
    if draft.operation == Operation::Install {
        let is_altered = require_trial::check(&mut draft, &after, awaited)?;
        let earlier = given.current().and_then(|current| current.trial.clone());
        record.current.trial = if is_altered || !target.has_configs() {
            draft.verdict.clone()
        } else {
            earlier
        };
    }

    if draft.is_first_publication() && !given.claims().listings.contains_key(&target.conf_dir) {
        let files = given.snapshot.load_order(&target.conf_dir)?;
        draft.change.listing = Some((
            target.conf_dir,
            files.iter().map(|file| file.name()).collect(),
        ));
    }
    draft.change.forgets_listings =
        draft.operation == Operation::Restore || record.current.is_restored;
    Ok(finish(draft, record, publish_early))
}

fn as_repair(mut draft: PlanBuilder<'_>, record: Record) -> Plan {
    let held = draft.input.held;
    let mut refusals = BTreeMap::new();
    for (path, file) in draft
        .drift
        .files
        .iter()
        .filter(|(_, file)| file.state.is_drift())
    {
        refusals.extend(file.found.clone().err().map(|error| (path.clone(), error)));
    }
    for (path, found) in &draft.drift.unwanted {
        refusals.extend(found.clone().err().map(|error| (path.clone(), error)));
    }
    for step in draft.steps() {
        refusals.extend(
            check_can_be_saved(step)
                .err()
                .map(|error| (step.path.clone(), error)),
        );
    }
    refusals.retain(|path, _| !held.contains(path));
    draft
        .change
        .steps
        .retain(|step| !held.contains(&step.path) && !refusals.contains_key(&step.path));
    draft.change.adopted.clear();

    for (path, config) in draft.target.clone().configs() {
        if draft.step_at(path).is_none() {
            continue;
        }
        let after = draft.afterwards();
        let checked =
            runnable::check_config(&mut draft, &after, path, config, PluginsToAsk::OnlyForeign);
        if checked != Ok(true) {
            draft.change.steps.retain(|step| step.path != *path);
        }
        refusals.extend(checked.err().map(|error| (path.clone(), error)));
    }

    // A stale config is better than none, so it stays until ours is back. Nor may a further network
    // come back while it would be the first.
    let is_away =
        |path: &PathBuf| draft.drift.files[path].state.is_drift() && draft.step_at(path).is_none();
    if draft
        .target
        .conflist()
        .is_some_and(|(path, _)| is_away(path))
    {
        draft.change.steps.retain(|step| step.role == Role::Plugin);
    }
    refusals.extend(removal_check::spare_in_repair(&mut draft));
    Plan {
        is_repair: true,
        refusals,
        ..finish(draft, record, false)
    }
}

/// Drift may go unsaved, since the network comes first. What is owed back to the node may not.
fn check_can_be_saved(step: &Step) -> Result<()> {
    let is_owed = step.action == Action::Retire || step.backup.is_some_and(BackupKind::is_owed);
    match &step.before {
        Some(before) if is_owed && !before.can_be_saved() => {
            let message = format!("{} is a {}", step.path.display(), before.form);
            Err(Error::new(ErrorKind::Obstructed, message).remedy("move it away"))
        }
        _ => Ok(()),
    }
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

/// Why finishing an interrupted change, of which `remaining` is still to do, would harm the pods
/// that have started since.
pub fn objection_to_finishing(
    intent: &Intent,
    remaining: &[Step],
    given: PlanInput<'_>,
) -> Result<Option<Error>> {
    let mut draft = PlanBuilder::new(given, intent.operation, intent.record.current.clone());
    draft.change.steps = remaining.to_vec();
    let keep_private = |error: Error| error.private_if(given.may_hold_values(&draft.target));
    Ok(pods::objection(&draft)
        .map_err(keep_private)?
        .map(keep_private))
}
