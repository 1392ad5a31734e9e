//! Steps 4 to 9 of the commit protocol: a change that happens whole or is undone.

use std::collections::BTreeSet;
use std::path::Path;

use super::plan::Plan;
use super::runnable::{self, Plugins};
use super::stage::{Stage, Staged, sync_dirs};
use super::survey::FileState;
use super::{Outcome, Run, content, guard};
use crate::error::{Error, Result};
use crate::state::entry::Entry;
use crate::state::intent::{Action, Intent, Operation, Step};
use crate::state::record::{FORMAT, Generation, Record, Role};
use crate::state::{INTENT, RECORD, store};
use crate::sys::{checkpoint, parallel};

const UNDONE: &str = "the change was undone, and the node is as it was";
pub const HALF_DONE: &str = "the change could not be undone: each file is whole, and the next run finishes the change";

/// The order of the renames. Each phase is durable before the next begins.
#[derive(Clone, Copy, Eq, Ord, PartialEq, PartialOrd)]
enum Phase {
    /// Our config goes before its plugins do.
    Withdraw,
    /// New plugins come before a config that needs them.
    Add,
    /// In a downgrade the new config comes before the plugins that cannot run the old one.
    PublishEarly,
    RetireEarly,
    Replace,
    Publish,
    Retire,
    Prune,
}

pub fn change(run: &Run<'_>, plan: Plan, old: Option<&Record>, outcome: &mut Outcome) -> Result<()> {
    let (node, current) = (run.node, old.map(|record| &record.current));
    check(run, &plan, current, outcome)?;
    let lacking = content::gather(run, &plan.record, &content::to_write(&plan.survey))?;
    if let Some(file) =
        plan.survey.files.iter().find(|file| file.role == Role::Plugin && lacking.contains(&file.sha256))
    {
        outcome.failures.push((file.path.clone(), store::lacking(&file.path, file.sha256)));
        (outcome.lacking, outcome.record) = (Some((plan.record.current, lacking)), old.cloned());
        return Ok(());
    }
    if !run.dry_run {
        run.sweep(plan.target());
    }

    // 4. Stage the plugins, and check there that the config can run.
    let mut stage = Stage::new(run);
    let steps_of = |role| plan.steps.iter().filter(|step| step.role == role).cloned().collect();
    let mut staged = stage.prepare(steps_of(Role::Plugin)).into_iter().collect::<Result<Vec<_>>>()?;
    let publish_early = Plugins { run, plan: &plan, staged: &staged }.check(outcome)?;
    staged.extend(stage.prepare(steps_of(Role::Config)).into_iter().collect::<Result<Vec<_>>>()?);
    outcome.warnings.extend(stage.keep_labels(&staged));
    let phase = |staged: &Staged| phase(&staged.step, plan.target(), publish_early);
    staged.sort_by_key(phase);
    let intent = Intent {
        format: FORMAT,
        operation: plan.operation,
        steps: staged.iter().map(|staged| staged.step.clone()).collect(),
        record: plan.record.clone(),
        released: plan.released.clone(),
    };

    if !run.dry_run {
        let committed = write_ahead(run, &plan, &staged, &intent).and_then(|()| {
            // 6 to 8. Rename plugins, publish, retire and prune. 9. Commit the record.
            staged.chunk_by_mut(|a, b| phase(a) == phase(b)).try_for_each(|group| switch(run, group))?;
            node.state.commit(&intent.record)
        });
        committed.map_err(|error| undo(run, &staged, old, error))?;
        checkpoint::reach("committed")?;
        drop(stage);
        // The entries outlive an uninstall, for a rollback to bring back.
        if plan.target().published().is_some() || plan.operation == Operation::Restore {
            let _ = node.state.remember_chained(&plan.chained);
        }
        conclude(run, &intent)
            .map_err(|error| error.aftermath("the change is in place, and the next run tidies up"))?;
    }
    outcome.steps.extend(intent.steps);
    outcome.record_changed |= old != Some(&plan.record);
    outcome.record = Some(plan.record);
    Ok(())
}

/// What can be refused before anything is written.
fn check(run: &Run<'_>, plan: &Plan, current: Option<&Generation>, outcome: &mut Outcome) -> Result<()> {
    plan.survey.files.iter().try_for_each(|file| file.found.as_ref().map(drop).map_err(Error::clone))?;
    guard::check(run, plan, current, outcome)?;
    runnable::check_executable(run.node, plan.target())?;
    let is_coming = |path: &Path| plan.steps.iter().any(|step| step.path == path && step.after.is_some());
    plan.survey.ours.iter().try_for_each(|ours| runnable::check_present(run.node, plan.target(), ours, is_coming))
}

fn phase(step: &Step, target: &Generation, publish_early: bool) -> Phase {
    match (step.role, step.action) {
        (Role::Plugin, Action::Remove) => Phase::Prune,
        (Role::Plugin, _) if step.before.is_none() => Phase::Add,
        (Role::Plugin, _) => Phase::Replace,
        (Role::Config, Action::Remove) if target.is_empty() => Phase::Withdraw,
        (Role::Config, Action::Remove | Action::Retire) if publish_early => Phase::RetireEarly,
        (Role::Config, Action::Remove | Action::Retire) => Phase::Retire,
        (Role::Config, _) if publish_early => Phase::PublishEarly,
        (Role::Config, _) => Phase::Publish,
    }
}

/// 5. Fill the store, save the originals, and record the intent.
fn write_ahead(run: &Run<'_>, plan: &Plan, staged: &[Staged], intent: &Intent) -> Result<()> {
    checkpoint::reach("staged")?;
    content::adopt(run, &plan.record)?;
    checkpoint::reach("stored")?;
    save_originals(run, plan, staged)?;
    checkpoint::reach("originals-saved")?;
    run.node.state.begin(intent)?;
    checkpoint::reach("intent-recorded")
}

/// The renames of one phase.
fn switch(run: &Run<'_>, group: &mut [Staged]) -> Result<()> {
    for staged in group.iter_mut() {
        staged.switch()?;
        staged.save_latecomer(run)?;
    }
    sync_dirs(&*group)?;
    checkpoint::reach("renames-synced")
}

fn save_originals(run: &Run<'_>, plan: &Plan, staged: &[Staged]) -> Result<()> {
    let (node, target) = (run.node, plan.target());
    let mut originals = node.state.originals();
    let touched = staged.iter().map(|staged| &staged.step.path).chain(plan.survey.files.iter().map(|file| &file.path));
    let owned = &plan.survey.owned;
    let new: BTreeSet<&Path> =
        touched.chain([&target.conf_dir]).filter(|path| !owned.contains_key(*path)).map(AsRef::as_ref).collect();
    originals.claim(new.into_iter());
    if target.config.is_some() {
        originals.note_listing(&target.conf_dir, &node.root.names(&target.conf_dir).unwrap_or_default());
    }
    // A file that is already right is taken too, so that uninstalling leaves it there.
    let mut adopted: Vec<(&Path, &Entry)> = Vec::new();
    for file in plan.survey.files.iter().filter(|file| !matches!(file.state, FileState::Kept | FileState::Waiting)) {
        let is_staged = staged.iter().any(|staged| staged.step.path == file.path);
        let is_shared =
            file.role == Role::Plugin && target.rules.if_missing.matches(&crate::model::names::base_name(&file.path));
        match &file.found {
            Ok(None) => originals.note_vacant(&file.path),
            Ok(Some(found)) if !is_staged && !is_shared && !owned.contains_key(&file.path) => {
                adopted.push((&file.path, found))
            }
            _ => {}
        }
    }
    originals.flush()?;
    let displaced = parallel::map_io(staged, |staged| staged.save_original(run, &originals));
    let identical =
        parallel::map_io(&adopted, |(path, found)| originals.save(path, &node.root.entry(path), found, false));
    displaced.into_iter().chain(identical).collect()
}

/// Reverses the switched steps, and says in `error` how that went.
fn undo(run: &Run<'_>, staged: &[Staged], old: Option<&Record>, error: Error) -> Error {
    let undone = staged.iter().rev().try_for_each(|staged| staged.undo(run)).and_then(|()| abandon(run, old));
    match undone {
        Ok(()) => error.aftermath(UNDONE),
        Err(second) => error.detail(format!("while undoing: {}", second.message)).aftermath(HALF_DONE),
    }
}

/// Ends an intent whose steps have been reversed.
pub fn abandon(run: &Run<'_>, old: Option<&Record>) -> Result<()> {
    let state = &run.node.state;
    // The commit may have failed after its rename.
    if state.record().ok().flatten().as_ref() != old {
        old.map_or_else(|| state.remove(RECORD), |old| state.commit(old))?;
    }
    state.remove(INTENT)?;
    state.store().collect(&old.map(Record::blobs).unwrap_or_default());
    // If the disk refuses, the next run does it.
    let _ = state.originals().disclaim();
    Ok(())
}

/// The rest of step 9, once the record is committed. The intent goes last, so all this is repeatable.
pub fn conclude(run: &Run<'_>, intent: &Intent) -> Result<()> {
    let state = &run.node.state;
    let mut originals = state.originals();
    originals.confirm();
    intent.released.iter().try_for_each(|released| originals.release(&released.0))?;
    if intent.operation == Operation::Restore {
        originals.forget_listings();
    }
    originals.flush()?;
    originals.collect();
    state.store().collect(&intent.record.blobs());
    checkpoint::reach("collected")?;
    state.remove(INTENT)
}
