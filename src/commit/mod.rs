//! The commit protocol, from step 2 on. docs/state.md numbers the steps. No network, and no
//! settings.

mod change;
mod conclude;
mod content;
mod events;
mod examine;
mod preflight;
mod recover;
mod repair;
mod run;
mod stage;

pub use events::note_refusal;
pub use examine::examine;
pub use run::{Options, Outcome, Run, Wants};

use crate::error::Result;
use crate::model::claim::Claims;
use crate::model::intent::Operation;
use crate::observe::look::Look;
use crate::plan::goal::Goal;
use crate::plan::questions::Answers;
use crate::plan::{self, Situation};
use crate::sys::checkpoint;

/// Brings the node to `goal` under the lock, or says what that needs first.
pub fn attempt(
    run: Run<'_>,
    goal: &Goal,
    answers: &Answers,
    outcome: &mut Outcome,
) -> Result<Option<Wants>> {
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
    let recovered_before = outcome.recovered.len();
    let start = recover::recover(run, goal, outcome);
    if outcome.recovered.len() > recovered_before {
        events::note_recovery(
            run,
            start.as_ref().ok(),
            &outcome.recovered[recovered_before..],
        );
    }
    let start = start?;
    if !options.dry_run {
        node.state.keep_verdicts(&answers.to_keep)?;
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
    let depth = goal.depth(record);
    let claims = start.claims(run, depth)?;
    let Some(target) = goal.target(record, &claims)? else {
        return Ok(None);
    };
    let current = record.map(|record| &record.current);
    let seen = Look {
        node,
        target: &target,
        current,
        claims: &claims,
        depth,
        pretended: &start.pretended,
    }
    .take()?;
    let Options {
        held, force, trial, ..
    } = options;
    let given = Situation {
        record,
        claims: &claims,
        seen: &seen,
        answers,
        held,
        force: *force,
        trial: *trial,
    };
    let plan = plan::make(goal, target, given)?;

    outcome.drift.clone_from(&plan.drift);
    outcome.is_shadowed = plan.is_shadowed;
    outcome.verdict.clone_from(&plan.verdict);
    outcome.is_put_off = plan.is_put_off;
    outcome.is_repair = plan.is_repair;
    if plan.is_repair {
        repair::repair(run, plan, outcome)
    } else {
        change::change(run, plan, record, outcome)
    }
}
