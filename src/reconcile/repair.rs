//! Mends drift from the current generation. Each file stands alone, so no intent is needed and one
//! that cannot be mended does not hold up the others.

use std::collections::BTreeSet;

use super::plan::Plan;
use super::stage::{Stage, Staged, sync_dirs};
use super::survey::FileState;
use super::{Outcome, Run, content, runnable};
use crate::error::{Kind, Result};
use crate::model::warning::WarningKind;
use crate::state::intent::{Action, Step};
use crate::state::record::Role;
use crate::sys::checkpoint;

pub fn repair(run: &Run<'_>, plan: Plan, outcome: &mut Outcome) -> Result<()> {
    let target = plan.target();
    runnable::check_executable(run.node, target)?;
    outcome.is_repair = true;
    let due = |test: fn(&Step) -> bool| {
        plan.steps.iter().filter(|step| test(step) && !run.held.contains(&step.path)).cloned().collect::<Vec<_>>()
    };

    mend(run, due(|step| step.role == Role::Plugin), outcome);
    let publication = due(|step| step.role == Role::Config && step.action != Action::Retire);
    if let Some((step, ours)) = publication.first().zip(plan.survey.ours.as_ref()) {
        let is_mended = |path: &std::path::Path| outcome.steps.iter().any(|step| step.path == path);
        match runnable::check_present(run.node, target, ours, is_mended) {
            Ok(()) => mend(run, publication, outcome),
            Err(error) => outcome.failures.push((step.path.clone(), error)),
        }
    }
    // A stale config is better than none, so it stays until ours is back.
    let config = plan.survey.files.iter().find(|file| file.role == Role::Config);
    if config.is_some_and(|file| file.state == FileState::Ok || outcome.steps.iter().any(|step| step.path == file.path))
    {
        mend(run, due(|step| step.action == Action::Retire), outcome);
    }

    let mut lacking = BTreeSet::new();
    if !run.dry_run {
        let failed =
            plan.survey.files.iter().filter(|file| outcome.failures.iter().any(|(path, _)| *path == file.path));
        let doubted = failed.map(|file| file.sha256).collect();
        lacking = tend_state(run, &plan, &doubted, outcome.changed()).unwrap_or_else(|error| {
            outcome.warn(WarningKind::NotSaved, format!("the state dir is not up to date: {}", error.message));
            BTreeSet::new()
        });
    }
    let beyond_mending = |(path, error): &(std::path::PathBuf, crate::error::Error)| {
        plan.survey
            .files
            .iter()
            .find(|file| file.path == *path && error.kind == Kind::StateDamaged)
            .map(|file| file.sha256)
    };
    let needed: BTreeSet<_> = outcome.failures.iter().filter_map(beyond_mending).collect();
    if !needed.is_empty() {
        lacking.extend(needed);
        outcome.lacking = Some((target.clone(), lacking));
    }
    outcome.record = Some(plan.record);
    Ok(())
}

/// Refills the store from good installed files, and notes the chained entries.
fn tend_state(
    run: &Run<'_>,
    plan: &Plan,
    doubted: &BTreeSet<crate::model::digest::Digest>,
    has_mended: bool,
) -> Result<BTreeSet<crate::model::digest::Digest>> {
    let state = &run.node.state;
    if has_mended {
        state.originals().collect();
    }
    state.store().collect(&plan.record.blobs());
    // While our conflist is away, a mesh's plugin that is missing for a moment must not be forgotten.
    if plan.target().published().is_some() && (plan.survey.chained.is_some() || has_mended) {
        state.remember_chained(&plan.chained)?;
    }
    let lacking = content::gather(run, &plan.record, doubted)?;
    content::adopt(run, &plan.record).map(|()| lacking)
}

fn mend(run: &Run<'_>, steps: Vec<Step>, outcome: &mut Outcome) {
    if steps.is_empty() {
        return;
    }
    let paths: Vec<_> = steps.iter().map(|step| step.path.clone()).collect();
    let mut stage = Stage::new(run);
    let mut mended = Vec::new();
    for (path, staged) in paths.into_iter().zip(stage.prepare(steps)) {
        if let Ok(staged) = &staged {
            let warning = stage.keep_labels(std::slice::from_ref(staged));
            if warning.as_ref().is_some_and(|warning| !outcome.warnings.contains(warning)) {
                outcome.warnings.extend(warning);
            }
        }
        match staged.and_then(|staged| switch(run, staged, outcome)) {
            Ok(staged) => mended.push(staged),
            Err(error) => outcome.failures.push((path, error)),
        }
    }
    if let Some(first) = mended.first().filter(|_| !run.dry_run)
        && let Err(error) = sync_dirs(&mended).and_then(|()| checkpoint::reach("renames-synced"))
    {
        outcome.failures.push((first.step.path.clone(), error));
    }
    outcome.steps.extend(mended.into_iter().map(|staged| staged.step));
}

fn switch(run: &Run<'_>, mut staged: Staged, outcome: &mut Outcome) -> Result<Staged> {
    if run.dry_run {
        return Ok(staged);
    }
    checkpoint::reach("staged")?;
    let mut originals = run.node.state.originals();
    let is_known = originals.knows(&staged.step.path);
    if staged.step.before.is_none() {
        originals.note_vacant(&staged.step.path);
    }
    // A full state disk must not keep the network down, but nothing is retired or first taken unsaved.
    if let Err(error) = staged.save_original(run, &originals).and_then(|()| originals.flush()) {
        if staged.step.action == Action::Retire || (!is_known && staged.step.displaces) {
            return Err(error);
        }
        outcome.warn(
            WarningKind::NotSaved,
            format!("no copy was kept of what stood at {}: {}", staged.step.path.display(), error.message),
        );
    }
    checkpoint::reach("originals-saved")?;
    staged.switch()?;
    if let Err(error) = staged.save_latecomer(run) {
        outcome.warn(WarningKind::NotSaved, error.message);
    }
    Ok(staged)
}
