//! Repairs drift from the current generation. Each file is repaired by itself, so no intent is
//! needed, and a file that cannot be repaired does not hold up the others.

use std::collections::BTreeSet;
use std::path::Path;

use super::run::{Run, RunOutcome};
use super::stage::{self, StagedStep};
use super::{fill_store, history, preflight, saved_files};
use crate::install::plan::Plan;
use crate::state::{BackupKind, Generation, Role, Step};
use crate::sys::{Digest, Error, ErrorKind, Result, WarningKind, base_name, checkpoint};

/// Carries out a repair, phase by phase, and notes each file that fails in `outcome.failures`.
/// Returns the digests of the plugins that must be refilled. The caller holds the lock.
pub fn apply_repair(
    run: Run<'_>,
    plan: &Plan,
    outcome: &mut RunOutcome,
) -> Result<BTreeSet<Digest>> {
    let target = plan.target();
    preflight::check_bin_dir_allows_exec(run, target)?;
    outcome.add_warnings(plan.warnings.iter().cloned());
    outcome.failures.clone_from(&plan.refusals);

    let done_before = outcome.steps.len();
    for phase in &plan.phases {
        let steps = due_steps(run, target, phase, outcome);
        if run.options.dry_run {
            rehearse_steps(run, steps, outcome);
        } else {
            perform_steps(run, &steps, outcome);
        }
    }

    // The store's copy of each plugin that failed is hashed again. A plugin that failed for lack of
    // a good copy is refilled.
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
            history::note_unsaved(run, target.number, &outcome.steps[done_before..]);
            saved_files::evict(run, &plan.record, outcome);
        }
        saved_files::take_in_kept_files(run.node, &plan.record);
        match update_state_dir(run, plan, &doubted, outcome) {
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

/// Returns the steps of `phase` that may go ahead, given what has failed so far.
///
/// No config is touched once our conflist has failed, and a config whose plugin has failed is noted
/// as a failure too. Removals beyond `max_retirements` are left for the next repair.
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
        // A file that has changed since the plan saw it is not removed, and the next repair judges
        // it anew. If it cannot be read, the step goes ahead so that staging reports the error.
        let is_put_off = step.after.is_none()
            && (due.len() >= run.options.max_retirements
                || stage::is_as_planned(run, step) == Ok(false));
        if !is_put_off {
            due.push(step.clone());
        }
    }
    due
}

/// Returns an error if `path` is a config of ours that needs a plugin whose repair has failed. Such
/// a config must not be published.
fn blocked_by_plugin(target: &Generation, path: &Path, outcome: &RunOutcome) -> Option<Error> {
    let needs = target.files.get(path)?.config()?.network.required_plugins();
    let need = needs.iter().find(|need| {
        outcome
            .failures
            .contains_key(&target.bin_dir.join(&need.name))
    })?;
    let message = format!(
        "{} is not written until its plugin {} has been repaired",
        base_name(path),
        need.name
    );
    Some(Error::new(ErrorKind::MissingPlugin, message))
}

/// Checks the steps for a dry run, and notes each in `outcome` as done or failed.
fn rehearse_steps(run: Run<'_>, steps: Vec<Step>, outcome: &mut RunOutcome) {
    for step in steps {
        match preflight::check_path(run, &step).and_then(|()| preflight::check_content(run, &step))
        {
            Ok(()) => {
                outcome.add_warnings(stage::warning_if_unsaved(&step));
                outcome.steps.push(step);
            }
            Err(error) => {
                outcome.failures.insert(step.path, error);
            }
        }
    }
}

/// Stages the steps of one phase, renames them into place and syncs their directories. Notes each
/// in `outcome` as done or failed.
fn perform_steps(run: Run<'_>, steps: &[Step], outcome: &mut RunOutcome) {
    let mut switched = Vec::new();
    for (step, staged) in steps.iter().zip(stage::stage_all(run, steps)) {
        match staged.and_then(|staged| save_and_switch(run, staged, outcome)) {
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

/// Backs up the file that one staged step displaces, and then does the step's rename.
fn save_and_switch(
    run: Run<'_>,
    mut staged: StagedStep,
    outcome: &mut RunOutcome,
) -> Result<StagedStep> {
    checkpoint::reach("staged")?;
    outcome.add_warnings(stage::keep_selinux_labels(run, [&staged]));

    let backups = Vec::from_iter(staged.step.to_backup());
    let originals = run.node.state.originals();
    let saved = originals
        .note_firsts(&backups, None, false)
        .and_then(|()| staged.save_original(run));
    if let Err(error) = saved {
        // A full or read-only state disk must not keep the network down, so the file is kept beside
        // its path instead. That will not do for a first original, which a restore must find, nor
        // for a plugin that is to be off the node. And an error that may pass is worth a retry.
        let is_later = staged.step.backup == Some(BackupKind::Later);
        if !is_later || staged.step.removes_a_plugin() || error.is_resource_error() {
            return Err(error);
        }
        outcome.add_warnings([staged.keep_beside(run, &error.message)]);
    }
    checkpoint::reach("originals-saved")?;

    staged.switch()?;
    outcome.add_warnings(stage::warning_if_unsaved(&staged.step));
    outcome.add_warnings(staged.save_late_writes(run));
    Ok(staged)
}

/// Brings the state dir up to date after a repair. It deletes unused plugins from the store, saves
/// the entries that a mesh has chained into our conflist, and copies good installed plugins into
/// the store where it lacks them. Returns the digests that the store still lacks.
fn update_state_dir(
    run: Run<'_>,
    plan: &Plan,
    doubted: &BTreeSet<Digest>,
    outcome: &RunOutcome,
) -> Result<BTreeSet<Digest>> {
    let state = &run.node.state;
    state.store().remove_all_but(&plan.record.plugin_digests());

    // Save the mesh's entries only if our conflist is in place. Otherwise an entry whose plugin is
    // missing for a moment would be forgotten.
    let is_in_place = |path| {
        !plan.drift.contains_key(path) || outcome.steps.iter().any(|step| step.path == *path)
    };
    if let (Some(chained), Some((path, _))) = (
        &plan.change.mesh_entries,
        plan.target().published_conflist(),
    ) && is_in_place(path)
    {
        state.store_mesh_entries(chained)?;
    }

    let lacking = fill_store::gather_blobs(run, &plan.record, doubted)?;
    fill_store::store_blobs(run, &plan.record)?;
    Ok(lacking)
}
