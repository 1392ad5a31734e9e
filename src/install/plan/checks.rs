//! Runs the checks on a plan whose steps are collected. `mod.rs` tells how to add one.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use super::builder::{PlanBuilder, PlanInput};
use super::{Plan, into_plan, order, runtime, safety};
use crate::state::{Action, BackupKind, Intent, Record, Role, Step};
use crate::sys::{Error, ErrorKind, Result};

/// Runs every check that comes before a change, and returns the finished plan. The first refusal
/// fails the whole change.
///
/// `awaited` is the file that the configs were told to wait for, even if it has come since.
pub fn check_change(
    mut builder: PlanBuilder<'_>,
    mut record: Record,
    awaited: Option<&Path>,
) -> Result<Plan> {
    // 1. Every file that the change is about must be readable, and we must be able to back up what
    // we will have to give back.
    for file in builder.drift.files.values() {
        file.found.clone()?;
    }
    for found in builder.drift.unwanted.values() {
        found.clone()?;
    }
    for step in builder.steps() {
        check_can_be_saved(&builder, step)?;
    }
    // 2. The change must do no harm to new pods, to running pods or to the node.
    safety::check(&mut builder, &mut record, awaited)?;
    let (input, target) = (builder.input, builder.target.clone());
    let doubts = runtime::doubts(&builder)?;
    builder.warnings.extend(doubts);
    let publish_early = order::must_publish_early(&builder);

    // A first publication notes which configs were there before it, since a restore brings back
    // only those.
    if builder.is_first_publication()
        && !input
            .claims()
            .firsts
            .config_names
            .contains_key(&target.conf_dir)
    {
        let files = input.snapshot.load_order(&target.conf_dir)?;
        builder.change.first_config_names = Some((
            target.conf_dir,
            files.iter().map(|file| file.name()).collect(),
        ));
    }
    Ok(into_plan(builder, record, publish_early))
}

/// Runs the checks for a repair, and returns the finished plan. A step that fails a check is
/// dropped, with its error in `Plan::refusals`, and the other steps go ahead.
pub fn check_repair(mut builder: PlanBuilder<'_>, record: Record) -> Plan {
    // 1. Refuse the files that cannot be read or backed up. The paths that the watcher asks
    // to leave alone for now are skipped without an error.
    let held = builder.input.held_paths;
    let mut refusals = BTreeMap::new();
    for (path, file) in builder
        .drift
        .files
        .iter()
        .filter(|(_, file)| file.state.is_drift())
    {
        refusals.extend(file.found.clone().err().map(|error| (path.clone(), error)));
    }
    for (path, found) in &builder.drift.unwanted {
        refusals.extend(found.clone().err().map(|error| (path.clone(), error)));
    }
    for step in builder.steps() {
        refusals.extend(
            check_can_be_saved(&builder, step)
                .err()
                .map(|error| (step.path.clone(), error)),
        );
    }
    refusals.retain(|path, _| !held.contains(path));
    builder
        .change
        .steps
        .retain(|step| !held.contains(&step.path) && !refusals.contains_key(&step.path));
    builder.change.adopted.clear();

    // 2. A config is written only if it is certain to run. While a plugin has yet to answer, the
    // step is dropped without an error, and the next attempt plans it again.
    for (path, config) in builder.target.clone().configs() {
        if builder.step_at(path).is_none() {
            continue;
        }
        let checked = safety::can_repair_config(&builder, config);
        if checked != Ok(true) {
            builder.change.steps.retain(|step| step.path != *path);
        }
        refusals.extend(checked.err().map(|error| (path.clone(), error)));
    }

    // 3. While our conflist cannot be put back, no other config is touched. A stale config is
    // better than none, and a further network must not come back as the first config.
    let stays_damaged = |path: &PathBuf| {
        builder.drift.files[path].state.is_drift() && builder.step_at(path).is_none()
    };
    if builder
        .target
        .conflist()
        .is_some_and(|(path, _)| stays_damaged(path))
    {
        builder
            .change
            .steps
            .retain(|step| step.role == Role::Plugin);
    }
    // 4. A plugin that `remove` names stays while it is in use.
    for (path, objection) in safety::removals_in_use(&builder) {
        if let Err(refusal) = builder.refuse_unless_forced(objection) {
            builder.change.steps.retain(|step| step.path != path);
            refusals.insert(path, refusal);
        }
    }
    Plan {
        is_repair: true,
        refusals,
        ..into_plan(builder, record, false)
    }
}

/// Fails if the step displaces a file that we may have to give back but cannot back up. Mere drift
/// may be overwritten without a backup, since the network comes first.
fn check_can_be_saved(builder: &PlanBuilder<'_>, step: &Step) -> Result<()> {
    let is_at_our_path = builder.input.claims().of(&step.path).is_guarded();
    let is_repaired = is_at_our_path || !step.is_declared();
    let may_come_back =
        step.action == Action::Retire || step.backup == Some(BackupKind::First) || !is_repaired;
    match &step.before {
        Some(before) if may_come_back && !before.can_be_saved() => {
            let message = format!("{} is a {}", step.path.display(), before.form);
            Err(Error::new(ErrorKind::Obstructed, message).remedy("move it away"))
        }
        _ => Ok(()),
    }
}

/// Returns an objection if the `remaining` steps of an interrupted change would harm running pods,
/// which may have started since the change was planned. An `Err` means that we could not tell.
pub fn objection_to_finishing(
    intent: &Intent,
    remaining: &[Step],
    input: PlanInput<'_>,
) -> Result<Option<Error>> {
    let mut builder = PlanBuilder::new(input, intent.operation, intent.record.current.clone());
    builder.change.steps = remaining.to_vec();
    let keep_private = |error: Error| error.private_if(input.may_hold_values(&builder.target));
    Ok(safety::danger_to_running_pods(&builder)
        .map_err(keep_private)?
        .map(keep_private))
}
