//! Carries out a change, which happens whole or is undone. These are steps 4 to 9 of the commit
//! protocol in `mod.rs`.

use std::collections::BTreeSet;

use super::confirm::{self, Confirmation};
use super::finish::{self, HALF_DONE};
use super::run::{Run, RunOutcome};
use super::stage::{self, StagedStep};
use super::{fill_store, history, preflight};
use crate::install::plan::Plan;
use crate::state::{self, Arrival, Backup, INTENT, Intent, Record, Step};
use crate::sys::{Digest, Error, ErrorKind, Result, checkpoint, clock, parallel};

const UNDONE: &str = "the change was undone, and the node is as it was";

/// Stages the plan's files, renames them into place and commits the new record. If anything fails
/// before the commit, the node is put back as it was. A dry run only fills in `outcome`.
///
/// The caller holds the lock, and the plan has passed `check_feasible`.
pub fn apply_change(
    run: Run<'_>,
    plan: Plan,
    old_record: Option<&Record>,
    outcome: &mut RunOutcome,
) -> Result<()> {
    outcome.add_warnings(
        plan.warnings
            .iter()
            .cloned()
            .chain(plan.steps().filter_map(stage::warning_if_unsaved)),
    );
    let has_steps = plan.steps().next().is_some();
    let needs_ready_runtime =
        has_steps && confirm::refuse_or_require_confirmation(run, plan.operation, &plan.record)?;
    if run.options.dry_run {
        outcome.steps.extend(plan.steps().cloned());
        outcome.record_changed = true;
        outcome.record = Some(plan.record);
        return Ok(());
    }

    // 4. Stage every new file.
    let steps: Vec<Step> = plan.steps().cloned().collect();
    let mut staged = stage::stage_all(run, &steps)
        .into_iter()
        .collect::<Result<Vec<StagedStep>>>()?;
    outcome.add_warnings(stage::keep_selinux_labels(run, &staged));

    let id = Some(format!("{:016x}", fastrand::u64(..)));
    let summary = history::summarize_change(old_record, &plan);
    let intent = Intent {
        description: Some(format!("{summary}, by {}", run.options.cause)),
        operation: plan.operation,
        is_forced: run.options.force,
        needs_ready_runtime,
        steps: staged.iter().map(|staged| staged.step.clone()).collect(),
        record: Record {
            intent_id: id.clone(),
            arrival: arrival_after(&plan, old_record),
            ..plan.record.clone()
        },
        released: plan.change.released.clone(),
        id,
    };
    if let Err(error) = switch_and_commit(run, &plan, &mut staged, &intent, outcome) {
        let error = undo(run, &staged, old_record, error);
        return Err(match error.kind {
            ErrorKind::RuntimeNotReady => confirm::add_state_after_undo(run, &plan.record, error),
            _ => error,
        });
    }

    drop(staged);
    outcome.steps.extend(intent.steps.iter().cloned());
    outcome.record_changed = true;
    outcome.record = Some(intent.record.clone());
    let tidied = checkpoint::reach("committed").and_then(|()| finish::tidy(run, &intent, outcome));
    // The history is written between tidying and removing the intent. Any sooner, it could take the
    // disk space that tidying needs. Any later, a kill would leave no trace of the change.
    history::note_change(run, Some(plan.target().number), &summary);
    let concluded = tidied.and_then(|()| run.node.state.remove(INTENT));
    concluded
        .map_err(|error| error.aftermath("the change is in place, and the next run tidies up"))?;
    Ok(())
}

/// Returns when the plan's target became the current generation: now, unless it is current already.
fn arrival_after(plan: &Plan, old_record: Option<&Record>) -> Option<Arrival> {
    let generation = plan.target().number;
    match old_record {
        Some(old_record) if old_record.current.number == generation => old_record.arrival,
        _ => Some(Arrival {
            generation,
            time: clock::unix_time(),
        }),
    }
}

/// Checks, without changing the node, that the plan can be carried out. Fails if the filesystem
/// would refuse a step, or if a new plugin cannot run on this machine.
///
/// If a plugin of the target has no good copy, notes that in `outcome` and returns the digests to
/// refill. An empty set means that the change can go ahead.
pub fn check_feasible(
    run: Run<'_>,
    plan: &Plan,
    outcome: &mut RunOutcome,
) -> Result<BTreeSet<Digest>> {
    let target = plan.target();
    preflight::check_bin_dir_allows_exec(run, target)?;

    let to_write = plan
        .steps()
        .filter_map(|step| step.after.as_ref()?.digest())
        .collect();
    let lacking = fill_store::gather_blobs(run, &plan.record, &to_write)?;
    if let Some((path, file)) = target
        .plugins()
        .find(|(_, file)| lacking.contains(&file.sha256))
    {
        outcome
            .failures
            .insert(path.clone(), state::no_good_copy(path, file.sha256));
        return Ok(lacking);
    }

    for step in plan.steps() {
        preflight::check_path(run, step)?;
        preflight::check_binary(run, step)?;
    }
    Ok(BTreeSet::new())
}

/// Writes the intent, renames the staged files into place and commits the record (steps 5 to 9).
/// After an error the caller must call `undo`.
fn switch_and_commit(
    run: Run<'_>,
    plan: &Plan,
    staged: &mut [StagedStep],
    intent: &Intent,
    outcome: &mut RunOutcome,
) -> Result<()> {
    let state = &run.node.state;

    // 5. Fill the store, save the originals, and record the intent.
    checkpoint::reach("staged")?;
    fill_store::store_blobs(run, &plan.record)?;
    checkpoint::reach("stored")?;
    save_originals(run, plan, staged)?;
    if let Some(chained) = &plan.change.mesh_entries {
        state.store_mesh_entries(chained)?;
    }
    checkpoint::reach("originals-saved")?;
    state.write_intent(intent)?;
    checkpoint::reach("intent-recorded")?;

    // 6 to 8. Rename plugins, publish, retire and prune, in the order of the plan's phases.
    let mut rest = staged;
    for phase in &plan.phases {
        let (group, later) = rest.split_at_mut(phase.len());
        for staged in group.iter_mut() {
            staged.switch()?;
            outcome.add_warnings(staged.save_late_writes(run));
        }
        stage::sync_dirs(&*group)?;
        checkpoint::reach("renames-synced")?;
        rest = later;
    }

    match confirm::confirm(run, intent)? {
        Confirmation::NotNeeded => {}
        Confirmation::Confirmed(runtime) => outcome.runtime = Some(runtime),
        Confirmation::Doubtful(warning) => outcome.add_warnings([warning]),
    }

    // 9. Commit the record.
    state.write_record(&intent.record)
}

/// Backs up the files that the change displaces or adopts. The notes of these backups are
/// provisional until the change is committed.
fn save_originals(run: Run<'_>, plan: &Plan, staged: &[StagedStep]) -> Result<()> {
    let originals = run.node.state.originals();
    let backups: Vec<Backup> = staged
        .iter()
        .filter_map(|staged| staged.step.to_backup())
        .chain(plan.change.adopted.iter().cloned())
        .collect();
    let earlier_configs = plan
        .change
        .first_config_names
        .as_ref()
        .map(|(conf_dir, names)| (conf_dir.as_path(), names));
    originals.note_firsts(&backups, earlier_configs, true)?;
    parallel::map_io(&backups, |backup| {
        originals.save(backup, &run.node.root.entry_path(&backup.path))
    })
    .into_iter()
    .collect()
}

/// Undoes a change that failed with `error`, last step first. Returns `error`, extended to say
/// whether the node is as it was.
fn undo(run: Run<'_>, staged: &[StagedStep], old_record: Option<&Record>, error: Error) -> Error {
    let reverse = || {
        finish::restore_old_record(run, old_record)?;
        for staged in staged.iter().rev() {
            staged.undo(run)?;
        }
        finish::abandon(run, old_record)
    };
    match reverse() {
        Ok(()) => error.aftermath(UNDONE),
        Err(undo_error) => error
            .detail(format!("while undoing: {}", undo_error.message))
            .aftermath(HALF_DONE),
    }
}
