//! Repairs drift from the current generation. Each file stands alone, so no intent is needed and
//! one that cannot be repaired does not hold up the others.

use std::collections::BTreeSet;
use std::path::Path;

use super::run::{Run, RunOutcome};
use super::stage::{self, StagedStep};
use super::{fill_store, finish, history, preflight};
use crate::install::plan::Plan;
use crate::state::{BackupKind, Generation, Role, Step};
use crate::sys::{Digest, Error, ErrorKind, Result, WarningKind, base_name, checkpoint};

/// Returns the plugins that must be fetched again.
pub fn repair(run: Run<'_>, plan: &Plan, outcome: &mut RunOutcome) -> Result<BTreeSet<Digest>> {
    let target = plan.target();
    preflight::check_executable(run, target)?;
    outcome.add_warnings(plan.warnings.iter().cloned());
    outcome.failures.clone_from(&plan.refusals);

    let done_before = outcome.steps.len();
    for phase in &plan.phases {
        let steps = due_steps(run, target, phase, outcome);
        if run.options.dry_run {
            pretend(run, steps, outcome);
        } else {
            carry_out(run, &steps, outcome);
        }
    }

    // A plugin that failed for want of its bytes can be fetched again.
    let failed_plugins = target
        .plugins()
        .filter_map(|(path, file)| Some((outcome.failures.get(path)?, file.sha256)));
    let (mut doubted, mut blobs) = (BTreeSet::new(), BTreeSet::new());
    for (error, digest) in failed_plugins {
        doubted.insert(digest);
        if error.kind == ErrorKind::StateDamaged {
            blobs.insert(digest);
        }
    }

    if !run.options.dry_run {
        if outcome.steps.len() > done_before {
            history::note_repair(run, target.number, &outcome.steps[done_before..]);
            finish::trim_originals(run, outcome);
        }
        match tend_state(run, plan, &doubted, outcome) {
            Ok(lacking) if !blobs.is_empty() => blobs.extend(lacking),
            Ok(_) => {}
            Err(error) => outcome.warn(
                WarningKind::NotSaved,
                format!("the state dir is not up to date: {}", error.message),
            ),
        }
    }
    Ok(blobs)
}

/// The steps of a phase that may go ahead, given what has failed before it.
fn due_steps(
    run: Run<'_>,
    target: &Generation,
    phase: &[Step],
    outcome: &mut RunOutcome,
) -> Vec<Step> {
    let mut due = Vec::new();
    for step in phase {
        let conflist_failed = target
            .conflist()
            .is_some_and(|(path, _)| outcome.failures.contains_key(path));
        if step.role == Role::Config && conflist_failed {
            continue;
        }
        if let Some(error) = blocked_by_plugin(target, &step.path, outcome) {
            outcome.failures.insert(step.path.clone(), error);
            continue;
        }
        // One that its writer has changed since is judged again at the next look. Staging reports
        // errors.
        let is_put_off = step.after.is_none()
            && (due.len() >= run.options.max_retirements
                || stage::is_as_planned(run, step) == Ok(false));
        if !is_put_off {
            due.push(step.clone());
        }
    }
    due
}

/// A config is not published while a plugin that it needs could not be repaired.
fn blocked_by_plugin(target: &Generation, path: &Path, outcome: &RunOutcome) -> Option<Error> {
    let needs = target.files.get(path)?.config()?.network.needs();
    let need = needs.iter().find(|need| {
        outcome
            .failures
            .contains_key(&target.bin_dir.join(&need.name))
    })?;
    let message = format!(
        "{} is not published while its plugin {} is not repaired",
        base_name(path),
        need.name
    );
    Some(Error::new(ErrorKind::MissingPlugin, message))
}

fn pretend(run: Run<'_>, steps: Vec<Step>, outcome: &mut RunOutcome) {
    for step in steps {
        match preflight::check_path(run, &step).and_then(|()| preflight::check_content(run, &step))
        {
            Ok(()) => {
                outcome.add_warnings(stage::unsaved(&step));
                outcome.steps.push(step);
            }
            Err(error) => {
                outcome.failures.insert(step.path, error);
            }
        }
    }
}

fn carry_out(run: Run<'_>, steps: &[Step], outcome: &mut RunOutcome) {
    let mut switched = Vec::new();
    for (step, staged) in steps.iter().zip(stage::prepare(run, steps)) {
        match staged.and_then(|staged| switch(run, staged, outcome)) {
            Ok(staged) => switched.push(staged),
            Err(error) => {
                outcome.failures.insert(step.path.clone(), error);
            }
        }
    }

    let Some(first) = switched.first() else {
        return;
    };
    if let Err(error) =
        stage::sync_dirs(&switched).and_then(|()| checkpoint::reach("renames-synced"))
    {
        outcome.failures.insert(first.step.path.clone(), error);
    }
    outcome
        .steps
        .extend(switched.iter().map(|staged| staged.step.clone()));
}

fn switch(run: Run<'_>, mut staged: StagedStep, outcome: &mut RunOutcome) -> Result<StagedStep> {
    checkpoint::reach("staged")?;
    outcome.add_warnings(stage::keep_labels(run, [&staged]));

    let takings: Vec<_> = staged.taking().into_iter().collect();
    let saved = run
        .node
        .state
        .originals()
        .note(&takings, None, false)
        .and_then(|()| staged.save_original(run));
    if let Err(error) = saved {
        // A state disk that is full or read-only must not keep the network down. But nothing that
        // is owed back goes unsaved, and nothing does for an error that may pass.
        let is_drift = staged.step.backup == Some(BackupKind::Later) && staged.step.after.is_some();
        if !is_drift || error.is_of_machine() {
            return Err(error);
        }
        outcome.add_warnings([stage::not_saved(&staged.step.path, &error.message)]);
    }
    checkpoint::reach("originals-saved")?;

    staged.switch()?;
    outcome.add_warnings(stage::unsaved(&staged.step));
    if let Err(error) = staged.save_concurrent_write(run) {
        outcome.add_warnings([stage::not_saved(&staged.step.path, &error.message)]);
    }
    Ok(staged)
}

/// Notes the chained entries, and refills the store from good installed files. Returns what it
/// lacks.
fn tend_state(
    run: Run<'_>,
    plan: &Plan,
    doubted: &BTreeSet<Digest>,
    outcome: &RunOutcome,
) -> Result<BTreeSet<Digest>> {
    let state = &run.node.state;
    state.store().collect(&plan.record.blobs());

    // While our conflist is away, a mesh's plugin that is missing for a moment must not be
    // forgotten.
    let is_in_place = |path| {
        !plan.drift.contains_key(path) || outcome.steps.iter().any(|step| step.path == *path)
    };
    if let (Some(chained), Some((path, _))) =
        (&plan.change.chained, plan.target().published_conflist())
        && is_in_place(path)
    {
        state.remember_chained(chained)?;
    }

    let lacking = fill_store::gather(run, &plan.record, doubted)?;
    fill_store::store(run, &plan.record)?;
    Ok(lacking)
}
