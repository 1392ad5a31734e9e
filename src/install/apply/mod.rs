//! The commit protocol. Step 1 is in `crate::install::resolve`, so nothing here needs the network or the
//! settings.
//!
//! 1. Without the lock, download and unpack what the store lacks, into a folder that this run holds
//!    its own lock on. New plugins are copied into a hidden folder of the bin dir meanwhile, so the
//!    disk is not idle.
//! 2. Take the lock. Finish a pending intent, or undo it if that fails or would harm pods that have
//!    started since. Sweep the debris of dead runs. Read the record.
//! 3. Observe and plan. If the disk and the record are both right, stop. If the plan needs a
//!    plugin's CNI versions or a trial, or lacks a plugin's bytes, release the lock, get that, and
//!    go back to step 2. `--dry-run` stops here, and works in `$TMPDIR`.
//! 4. Stage plugins in the hidden folder, synced and closed. Stage the conflist under a name that
//!    no runtime loads, in the conf dir itself, since containerd reloads only on a rename within
//!    it.
//! 5. Sync the store, save the originals, and record the intent.
//! 6. Rename plugins into place, and sync the directory. `RENAME_EXCHANGE`, where there, keeps the
//!    old inode, so an undo needs no space and a concurrent writer's file is saved.
//! 7. Publish the conflist by rename, and sync. If the new plugins cannot run the live config but
//!    the old ones can run the new, this comes before plugins are replaced.
//! 8. Retire stale configs, then prune.
//! 9. Commit the record with the intent's `id`, let go of the originals that are back in place,
//!    collect the store, and remove the intent.
//!
//! A repair stages and renames each file by itself. Before it publishes a config, it asks each
//! plugin of our own chain that is not our build for its versions.
//!
//! Throughout:
//!
//! - Every write happens under the lock, and nothing slow does. What a plan still lacks comes back
//!   as `Prerequisites`, is found without the lock (`examine.rs`), and then the attempt is repeated.
//! - A change records its intent before its first rename, so that the next run can finish or undo
//!   it (`change.rs`, `recover.rs`). A repair needs none (`repair.rs`).
//! - A dry run takes the same decisions, on a snapshot in which recovery counts as done.
//!
//! Start with `attempt`.

mod change;
mod discard;
mod fill_store;
mod finish;
mod history;
mod preflight;
mod prerequisites;
mod recover;
mod repair;
mod run;
mod stage;

pub use discard::discard;
pub use history::{forget_refused_settings, note_refusal, note_refused_settings};
pub use prerequisites::{Prerequisites, ProgramsAndTrials};
pub use run::{Run, RunOptions, RunOutcome};

use std::collections::BTreeSet;

use super::plan::{self, Goal, Plan, PlanInput};
use crate::node::Observer;
use crate::state::{Claims, Operation, Record};
use crate::sys::{Result, WarningKind, checkpoint};

/// Brings the node to `goal` under the lock, or says what that needs first.
pub fn attempt(
    run: Run<'_>,
    goal: &Goal,
    answers: &ProgramsAndTrials,
    outcome: &mut RunOutcome,
) -> Result<Option<Prerequisites>> {
    let Run { node, options, .. } = run;
    outcome.failures.clear();
    if options.dry_run {
        // Nothing of an earlier attempt has happened, so this one finds it all again.
        outcome.steps.clear();
    }

    // Reading first refuses a newer format before anything is touched.
    node.state.expected_record()?;
    if !goal.has_generation() && !node.state.exists()? {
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
    let start = history::recover_and_note(run, goal, outcome)?;
    if !options.dry_run {
        node.state.keep_verdicts(&answers.trials.to_keep)?;
    }
    let record = start.record.as_ref();
    outcome.record = start.record.clone();
    outcome.before = record
        .map(|record| record.current.clone())
        .unwrap_or_default();
    // Running an interrupted rollback again means that rollback, not one more.
    if start.finished() == Some(Operation::Rollback) && matches!(goal, Goal::Rollback) {
        return Ok(None);
    }

    // 3. Observe and plan.
    let mut observer = Observer::new(node, start.books(run)?, answers.programs.clone());
    if let Some(recovery) = &start.pretended {
        observer.pretend(recovery);
    }
    let Some(target) = goal.target(record, &observer.stored_state().claims)? else {
        return Ok(None);
    };
    observer.expect(&target);
    let trials = answers.trials.clone();
    let plan = observer.run_until_read(|snapshot| {
        trials.verdicts.take_asked();
        let given = PlanInput {
            snapshot,
            trials: &trials,
            held: &options.held,
            force: options.force,
            trial: options.trial,
            refuses_regressions: options.refuses_regressions,
        };
        plan::make_plan(goal, target.clone(), given)
    });
    let programs = observer.program_results().clone();
    let questions = ProgramsAndTrials { programs, trials };
    drop(observer);

    // A refusal may rest on a guess at the runtime. It stands once that is settled.
    if plan.is_err() {
        questions.narrow_to_runtime();
    }
    outcome.is_provisional = questions.has_questions();
    let wants = Prerequisites {
        generation: target,
        blobs: BTreeSet::new(),
        questions,
    };
    match plan {
        Ok(plan) => carry_out(run, plan, record, wants, outcome),
        Err(_) if outcome.is_provisional => Ok(Some(wants)),
        Err(refusal) => Err(refusal),
    }
}

fn carry_out(
    run: Run<'_>,
    mut plan: Plan,
    old: Option<&Record>,
    wants: Prerequisites,
    outcome: &mut RunOutcome,
) -> Result<Option<Prerequisites>> {
    for (path, rule) in &plan.rules {
        tracing::debug!(path = &*path.to_string_lossy(), rule, "planned");
    }
    // A repair goes ahead without the programs' answers. What it says of the runtime is a guess
    // until then, and the next attempt says it again if it holds.
    if outcome.is_provisional {
        plan.warnings
            .retain(|it| !matches!(it.kind, WarningKind::Shadowed | WarningKind::ConfigWaiting));
    }
    outcome.drift.clone_from(&plan.drift);
    outcome.is_shadowed = plan.is_shadowed;
    outcome.verdict.clone_from(&plan.verdict);
    outcome.wait.clone_from(&plan.wait);
    outcome.is_repair = plan.is_repair;

    let generation = plan.target().clone();
    let blobs = if plan.is_repair {
        repair::repair(run, &plan, outcome)?
    } else {
        let lacking = change::check(run, &plan, outcome)?;
        if !lacking.is_empty() {
            // A plugin that we have no copy of cannot be asked.
            wants.questions.forget_questions();
        } else if !outcome.is_provisional {
            change::change(run, plan, old, outcome)?;
        }
        lacking
    };
    let is_done = blobs.is_empty() && !wants.questions.has_questions();
    Ok((!is_done).then_some(Prerequisites {
        generation,
        blobs,
        ..wants
    }))
}
