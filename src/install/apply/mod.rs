//! Carries a plan out on the node, so that a crash at any moment can be recovered from.
//!
//! # The commit protocol
//!
//! Step 1 is in `resolve/`, so nothing here needs the network or the settings.
//!
//! 1. Without the lock, download and unpack what the store lacks into the workspace, a directory on
//!    which this run holds a lock of its own. Meanwhile copy new plugins into a hidden staging
//!    directory in the bin dir, so that the disk is not idle.
//! 2. Take the lock. Finish an interrupted change, or undo it if finishing fails or would harm pods
//!    that have started since. Remove the temporary files of dead runs. Read the record.
//! 3. Read the node and plan. If the disk and the record are both right, stop. If the plan needs a
//!    plugin's CNI versions or a trial, or lacks a plugin's bytes, release the lock, get what is
//!    needed, and go back to step 2. `--dry-run` stops here, and works in `$TMPDIR`.
//! 4. Stage plugins in the staging directory, synced and closed. Stage the conflist in the conf dir
//!    itself, under a name that no runtime loads, since containerd reloads only on a rename within
//!    that directory.
//! 5. Sync the store, back up the files that will be displaced, and write the intent: the steps and
//!    the new record.
//! 6. Rename plugins into place, and sync the directory. Where the filesystem has
//!    `RENAME_EXCHANGE`, the old inode is kept, so an undo needs no space and a concurrent writer's
//!    file can be saved.
//! 7. Publish the conflist by rename, and sync. If the new plugins cannot run the live config but
//!    the old plugins can run the new config, this comes before plugins are replaced.
//! 8. Retire stale configs, and then prune plugins. If the runtime was ready before, ask it again,
//!    and undo the change unless it is ready with it.
//! 9. Commit the record with the intent's `id`, drop the backups of files that are back in place,
//!    delete unused plugins from the store, and remove the intent.
//!
//! A repair has no intent, and stages and renames each file by itself. Before it publishes a
//! config, each plugin of our own chain that is not our build must have told its CNI versions.
//!
//! # Rules
//!
//! - Every write happens under the lock, and nothing slow does, but for a few seconds at most of
//!   waiting for the runtime. An attempt returns the slow work as `Prerequisites`, and is repeated
//!   once that is done.
//! - A change writes its intent before its first rename, so that the next run can finish or undo
//!   it.
//! - A dry run takes the same decisions as a real one, on a snapshot in which recovery counts as
//!   done.
//!
//! # Files
//!
//! Start with `attempt` below, which does steps 2 and 3.
//!
//! - `run.rs` has a run's options and its outcome, and `prerequisites.rs` the slow work.
//! - `recover.rs` is step 2, `change.rs` is steps 4 to 9, and `repair.rs` carries out a repair.
//! - `preflight.rs` finds out what the filesystem would refuse, without writing.
//! - `confirm.rs` asks the running runtime whether it has taken a change.
//! - `stage.rs` stages, renames and undoes a single file.
//! - `fill_store.rs` keeps a copy of each recorded plugin in the store.
//! - `finish.rs` cleans up after a change has been committed or undone.
//! - `history.rs` notes changes, repairs, recoveries and refusals in the state dir.
//! - `saved_files.rs` lists the saved files, evicts them past their budget, and discards them.

mod change;
mod confirm;
mod fill_store;
mod finish;
mod history;
mod preflight;
mod prerequisites;
mod recover;
mod repair;
mod run;
mod saved_files;
mod stage;

pub use history::{forget_refused_settings, note_refusal, note_refused_settings};
pub use prerequisites::{PluginAnswers, Prerequisites};
pub use run::{Run, RunOptions, RunOutcome};
pub use saved_files::{discard_saved_files, list_saved_files};

use std::collections::BTreeSet;

use super::plan::{self, Goal, Plan, PlanInput};
use crate::node::Observer;
use crate::state::{Claims, Operation, Record};
use crate::sys::{Result, WarningKind, checkpoint};

/// Takes the lock, recovers from an interrupted run, plans the way to `goal` and carries the plan
/// out. Returns the slow work that must be done before another attempt, or `None` if there is none.
pub fn attempt(
    run: Run<'_>,
    goal: &Goal,
    answers: &PluginAnswers,
    outcome: &mut RunOutcome,
) -> Result<Option<Prerequisites>> {
    let Run { node, options, .. } = run;
    outcome.failures.clear();
    if options.dry_run {
        // In a dry run the earlier attempts did nothing, so this one plans the same steps again.
        outcome.steps.clear();
    }

    // Read the state first, so that a newer format is refused before anything is touched.
    node.state.expected_record()?;
    if !goal.has_generation() && !node.state.exists()? {
        // There is nothing to do, so create no state dir. A rollback still has to fail.
        goal.target(None, &Claims::default())?;
        return Ok(None);
    }

    // 2. Take the lock, finish or undo a pending intent, sweep, and read the record.
    let _lock = if options.dry_run {
        node.state.pause_writers()
    } else {
        Some(node.state.lock(options.timeout)?)
    };
    if !options.dry_run {
        checkpoint::reach("locked")?;
    }
    let recovered_state = history::recover_and_note(run, goal, outcome)?;
    if !options.dry_run {
        node.state.store_verdicts(&answers.trials.to_store)?;
    }
    let record = recovered_state.record.as_ref();
    outcome.record = recovered_state.record.clone();
    outcome.before = record
        .map(|record| record.current.clone())
        .unwrap_or_default();
    // Whoever runs an interrupted rollback again wants that rollback finished, not a second one.
    if recovered_state.finished_operation() == Some(Operation::Rollback)
        && matches!(goal, Goal::Rollback)
    {
        return Ok(None);
    }

    // 3. Read the node and plan. The planner runs again until it has every file that it asks for.
    let mut observer = Observer::new(
        node,
        recovered_state.stored_state(run)?,
        answers.programs.clone(),
    );
    if let Some(recovery) = &recovered_state.pretended {
        observer.pretend(recovery);
    }
    let Some(target) = goal.target(record, &observer.stored_state().claims)? else {
        return Ok(None);
    };
    observer.treat_as_ours(&target);
    let trials = answers.trials.clone();
    let plan = observer.run_until_read(|snapshot| {
        trials.verdicts.take_asked();
        let input = PlanInput {
            snapshot,
            trials: &trials,
            held_paths: &options.held_paths,
            force: options.force,
            trial: options.trial,
            refuses_regressions: options.refuses_regressions,
        };
        plan::make_plan(goal, target.clone(), input)
    });
    let programs = observer.program_results().clone();
    let questions = PluginAnswers { programs, trials };
    drop(observer);

    // A refusal may rest on a guess about the runtime, so it is final only once the questions about
    // the runtime are answered. The other questions are dropped.
    if plan.is_err() {
        questions.narrow_to_runtime();
    }
    outcome.is_provisional = questions.has_questions();
    let prerequisites = Prerequisites {
        generation: target,
        missing_blobs: BTreeSet::new(),
        questions,
    };
    match plan {
        Ok(plan) => apply_plan(run, plan, record, prerequisites, outcome),
        Err(_) if outcome.is_provisional => Ok(Some(prerequisites)),
        Err(refusal) => Err(refusal),
    }
}

/// Carries out `plan` as a repair or a change, and returns the slow work that is still needed. A
/// repair does what it can at once. A change starts only when no plugin and no answer is missing.
fn apply_plan(
    run: Run<'_>,
    mut plan: Plan,
    old: Option<&Record>,
    prerequisites: Prerequisites,
    outcome: &mut RunOutcome,
) -> Result<Option<Prerequisites>> {
    for step in plan.steps() {
        let rule = format!("{} ({})", step.action, step.cause);
        let saved_in = step.backup.map(|kind| kind.to_string());
        tracing::debug!(
            path = &*step.path.to_string_lossy(),
            rule,
            saved_in,
            "planned"
        );
    }
    // A repair goes ahead without the programs' answers. Until they come, its warnings about the
    // runtime are guesses, so drop those. The next attempt gives them again if they hold.
    if outcome.is_provisional {
        plan.warnings.retain(|warning| {
            !matches!(
                warning.kind,
                WarningKind::Shadowed | WarningKind::ConfigWaiting
            )
        });
    }
    outcome.drift.clone_from(&plan.drift);
    outcome.is_shadowed = plan.is_shadowed;
    outcome.verdict.clone_from(&plan.verdict);
    outcome.wait.clone_from(&plan.wait);
    outcome.is_repair = plan.is_repair;

    let generation = plan.target().clone();
    let blobs = if plan.is_repair {
        repair::apply_repair(run, &plan, outcome)?
    } else {
        let lacking = change::check_feasible(run, &plan, outcome)?;
        if !lacking.is_empty() {
            // A plugin that we have no copy of cannot be asked.
            prerequisites.questions.forget_questions();
        } else if !outcome.is_provisional {
            change::apply_change(run, plan, old, outcome)?;
        }
        lacking
    };
    let is_done = blobs.is_empty() && !prerequisites.questions.has_questions();
    Ok((!is_done).then_some(Prerequisites {
        generation,
        missing_blobs: blobs,
        ..prerequisites
    }))
}
