//! Steps 4 to 9 of the commit protocol: a change that happens whole or is undone.

use std::collections::BTreeSet;

use super::finish::{self, HALF_DONE};
use super::run::{Run, RunOutcome};
use super::stage::{self, StagedStep};
use super::{fill_store, history, preflight};
use crate::install::plan::Plan;
use crate::state::{self, Arrival, INTENT, Intent, Record, Step, Taking};
use crate::sys::{Digest, Error, Result, checkpoint, clock, parallel};

const UNDONE: &str = "the change was undone, and the node is as it was";

/// The plan has passed `check`.
pub fn change(
    run: Run<'_>,
    plan: Plan,
    old: Option<&Record>,
    outcome: &mut RunOutcome,
) -> Result<()> {
    outcome.add_warnings(
        plan.warnings
            .iter()
            .cloned()
            .chain(plan.steps().filter_map(stage::unsaved)),
    );
    if run.options.dry_run {
        outcome.steps.extend(plan.steps().cloned());
        outcome.record_changed = true;
        outcome.record = Some(plan.record);
        return Ok(());
    }

    // 4. Stage every new file.
    let steps: Vec<Step> = plan.steps().cloned().collect();
    let mut staged = stage::prepare(run, &steps)
        .into_iter()
        .collect::<Result<Vec<StagedStep>>>()?;
    outcome.add_warnings(stage::keep_labels(run, &staged));

    let id = Some(format!("{:016x}", fastrand::u64(..)));
    let summary = history::summary(old, &plan);
    let intent = Intent {
        description: Some(format!("{summary}, by {}", run.options.cause)),
        operation: plan.operation,
        is_forced: run.options.force,
        steps: staged.iter().map(|staged| staged.step.clone()).collect(),
        record: Record {
            intent_id: id.clone(),
            arrival: arrival(&plan, old),
            ..plan.record.clone()
        },
        released: plan.change.released.clone(),
        id,
    };
    if let Err(error) = carry_out(run, &plan, &mut staged, &intent) {
        return Err(undo(run, &staged, old, error));
    }

    drop(staged);
    outcome.steps.extend(intent.steps.iter().cloned());
    outcome.record_changed = true;
    outcome.record = Some(intent.record.clone());
    let tidied = checkpoint::reach("committed").and_then(|()| finish::tidy(run, &intent, outcome));
    // Any sooner, it could take the room that tidying needs. Any later, a kill would leave no trace
    // of the change.
    history::note_change(run, Some(plan.target().number), &summary);
    let concluded = tidied.and_then(|()| run.node.state.remove(INTENT));
    concluded
        .map_err(|error| error.aftermath("the change is in place, and the next run tidies up"))?;
    Ok(())
}

fn arrival(plan: &Plan, old: Option<&Record>) -> Option<Arrival> {
    let generation = plan.target().number;
    match old {
        Some(old) if old.current.number == generation => old.arrival,
        _ => Some(Arrival {
            generation,
            time: clock::unix_time(),
        }),
    }
}

/// Refuses what the filesystem would, and returns the plugins that must be fetched first.
pub fn check(run: Run<'_>, plan: &Plan, outcome: &mut RunOutcome) -> Result<BTreeSet<Digest>> {
    let target = plan.target();
    preflight::check_executable(run, target)?;

    let to_write = plan
        .steps()
        .filter_map(|step| step.after.as_ref()?.digest())
        .collect();
    let lacking = fill_store::gather(run, &plan.record, &to_write)?;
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

fn carry_out(run: Run<'_>, plan: &Plan, staged: &mut [StagedStep], intent: &Intent) -> Result<()> {
    let state = &run.node.state;

    // 5. Fill the store, save the originals, and record the intent.
    checkpoint::reach("staged")?;
    fill_store::store(run, &plan.record)?;
    checkpoint::reach("stored")?;
    save_originals(run, plan, staged)?;
    if let Some(chained) = &plan.change.chained {
        state.remember_chained(chained)?;
    }
    checkpoint::reach("originals-saved")?;
    state.begin(intent)?;
    checkpoint::reach("intent-recorded")?;

    // 6 to 8. Rename plugins, publish, retire and prune, in the order of the plan's phases.
    let mut rest = staged;
    for phase in &plan.phases {
        let (group, later) = rest.split_at_mut(phase.len());
        for staged in group.iter_mut() {
            staged.switch()?;
            staged.save_concurrent_write(run)?;
        }
        stage::sync_dirs(&*group)?;
        checkpoint::reach("renames-synced")?;
        rest = later;
    }

    // 9. Commit the record.
    state.commit(&intent.record)
}

fn save_originals(run: Run<'_>, plan: &Plan, staged: &[StagedStep]) -> Result<()> {
    let originals = run.node.state.originals();
    let takings: Vec<Taking> = staged
        .iter()
        .filter_map(StagedStep::taking)
        .chain(plan.change.adopted.iter().cloned())
        .collect();
    let listing = plan
        .change
        .listing
        .as_ref()
        .map(|(conf_dir, names)| (conf_dir.as_path(), names));
    originals.note(&takings, listing, true)?;
    parallel::map_io(&takings, |taking| {
        originals.save(taking, &run.node.root.entry(&taking.path))
    })
    .into_iter()
    .collect()
}

/// Reverses the switched steps, and says in `error` how that went.
fn undo(run: Run<'_>, staged: &[StagedStep], old: Option<&Record>, error: Error) -> Error {
    let reverse = || {
        finish::revoke(run, old)?;
        for staged in staged.iter().rev() {
            staged.undo(run)?;
        }
        finish::abandon(run, old)
    };
    match reverse() {
        Ok(()) => error.aftermath(UNDONE),
        Err(second) => error
            .detail(format!("while undoing: {}", second.message))
            .aftermath(HALF_DONE),
    }
}
