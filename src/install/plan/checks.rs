//! The checks.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use super::builder::{PlanBuilder, PlanInput};
use super::runnable::{self, PluginsToAsk};
use super::{Plan, finish, pods, removal_check, require_trial};
use crate::state::{Action, BackupKind, Intent, Operation, Record, Role, Step};
use crate::sys::{Error, ErrorKind, Result};

pub fn as_change(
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

pub fn as_repair(mut draft: PlanBuilder<'_>, record: Record) -> Plan {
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
