//! Notes in the state dir what a run did or was refused. A failure to do so never fails the run.
//!
//! Changes, repairs, recoveries and refusals go into the history. Refused settings also get a note
//! of their own, by which `status` and `doctor` know that they are not in force. The history cannot
//! tell that, since a later run that succeeds without changing anything leaves no entry there.

use std::time::Duration;

use super::recover::{self, RecoveredState};
use super::run::{Run, RunOptions, RunOutcome};
use super::stage;
use crate::install::plan::{Goal, Plan};
use crate::install::preview;
use crate::node::Node;
use crate::state::{Action, Event, EventKind, Generation, Record, Refusal, Step};
use crate::sys::{Error, ErrorKind, PublicText, Result, clock, text};

/// The longest wait for the lock just to note a refusal.
const REFUSAL_TIMEOUT: Duration = Duration::from_secs(2);

/// Describes a change in one line: how the generations differ, and then the steps that this does
/// not explain, such as retired configs and repaired drift.
pub fn summarize_change(old: Option<&Record>, plan: &Plan) -> String {
    let empty = Generation::default();
    let declared = preview::describe_change(old.map_or(&empty, |old| &old.current), plan.target());

    let is_undeclared = |step: &&Step| {
        let is_withdrawal = matches!(step.action, Action::Remove | Action::Restore);
        plan.target().removes(&step.path) || (!is_withdrawal && !step.is_declared())
    };
    match describe_steps(plan.steps().filter(is_undeclared)) {
        undeclared if undeclared.is_empty() => declared,
        undeclared => format!("{declared}; {undeclared}"),
    }
}

/// Adds a change to the history. The caller holds the lock.
pub fn note_change(run: Run<'_>, generation: Option<u64>, summary: &str) {
    append(
        run.node,
        &new_event(
            EventKind::Change,
            generation,
            run.options,
            &PublicText::vetted(summary),
        ),
    );
}

/// Adds a repair to the history. The caller holds the lock.
pub fn note_repair(run: Run<'_>, generation: u64, steps: &[Step]) {
    append(
        run.node,
        &new_event(
            EventKind::Repair,
            Some(generation),
            run.options,
            &PublicText::vetted(describe_steps(steps)),
        ),
    );
}

/// Adds to the history that a displaced file has no copy. The caller holds the lock.
pub fn note_eviction(run: Run<'_>, generation: u64, summary: &str) -> Result<()> {
    let summary = PublicText::vetted(summary);
    let event = new_event(EventKind::Eviction, Some(generation), run.options, &summary);
    run.node.state.history().append(&event)
}

/// Adds to the history each of `steps` that displaced a file of which no copy could be made.
pub fn note_unsaved(run: Run<'_>, generation: u64, steps: &[Step]) {
    for warning in steps.iter().filter_map(stage::warning_if_unsaved) {
        // The run's own warning says the same.
        let _ = note_eviction(run, generation, &warning.message);
    }
}

/// Recovers from an interrupted run, and adds what that did to the history, even if it then failed.
/// The caller holds the lock.
pub fn recover_and_note(
    run: Run<'_>,
    goal: &Goal,
    outcome: &mut RunOutcome,
) -> Result<RecoveredState> {
    let recovered_before = outcome.recovered.len();
    let recovered_state = recover::recover(run, goal, outcome);
    if outcome.recovered.len() > recovered_before {
        note_recovery(
            run,
            recovered_state.as_ref().ok(),
            &outcome.recovered[recovered_before..],
        );
    }
    recovered_state
}

/// Adds one entry to the history for all that recovery has `done`. `recovered_state` is `None` if
/// recovery failed afterwards.
fn note_recovery(run: Run<'_>, recovered_state: Option<&RecoveredState>, done: &[String]) {
    let generation = recovered_state
        .and_then(|recovered_state| Some(recovered_state.record.as_ref()?.current.number));
    let mut summary = done.join("; ");
    if let Some(description) = recovered_state.and_then(RecoveredState::finished_description) {
        summary += &format!(" ({description})");
    }
    append(
        run.node,
        &new_event(
            EventKind::Recovery,
            generation,
            run.options,
            &PublicText::vetted(summary),
        ),
    );
}

/// Adds a failed run to the history, taking the lock itself. It creates no state dir. A refusal
/// that repeats a recent one is left out, so that retries do not flood the history.
pub fn note_refusal(node: &Node, options: &RunOptions, error: &Error) {
    if !is_worth_noting(node, options, error) {
        return;
    }
    // A state dir that cannot be read, or has a newer format, is not written to.
    let Ok(record) = node.state.expected_record() else {
        return;
    };
    let generation = record.map(|record| record.current.number);
    let summary = error.public().with_prefix(error.kind);
    let refusal = new_event(EventKind::Refusal, generation, options, &summary);

    let Ok(events) = node.state.history().read() else {
        return;
    };
    let mut since_last_change = events
        .iter()
        .rev()
        .take_while(|earlier| earlier.kind != EventKind::Change);
    if since_last_change.any(|earlier| refusal.repeats(earlier)) {
        return;
    }
    // The refusal is being reported anyway, and a second error would only distract from it.
    if let Ok(_lock) = node.state.lock(options.timeout.min(REFUSAL_TIMEOUT)) {
        let _ = node.state.history().append(&refusal);
    }
}

/// Lists the first few steps, each with its action, path and cause.
fn describe_steps<'a>(steps: impl IntoIterator<Item = &'a Step>) -> String {
    text::first_few(
        steps
            .into_iter()
            .map(|step| format!("{} {} ({})", step.action, step.path.display(), step.cause)),
    )
}

/// Returns a history entry that is dated now.
fn new_event(
    kind: EventKind,
    generation: Option<u64>,
    options: &RunOptions,
    summary: &PublicText,
) -> Event {
    let time = clock::unix_time();
    Event {
        time,
        last_time: time,
        count: 1,
        kind,
        generation,
        cause: text::excerpt(&options.cause),
        summary: summary.to_string(),
    }
}

/// Appends `event` to the history, and only logs a failure.
fn append(node: &Node, event: &Event) {
    if let Err(error) = node.state.history().append(event) {
        tracing::warn!(
            "this {} is not in the history: {}",
            event.kind,
            error.message
        );
    }
}

/// Notes that the latest settings were refused, both in the history and for `status` and `doctor`.
/// It creates no state dir, and does not rewrite a note that says the same.
pub fn note_refused_settings(node: &Node, options: &RunOptions, error: &Error) {
    note_refusal(node, options, error);
    if !is_worth_noting(node, options, error) {
        return;
    }
    // A state dir that cannot be read, or has a newer format, is not written to.
    let Ok(record) = node.state.expected_record() else {
        return;
    };

    let refusal = Refusal {
        generation: record.map(|record| record.current.number),
        summary: error.public().with_prefix(error.kind).to_string(),
    };
    if !matches!(node.state.refusal(), Ok(Some(noted)) if noted == refusal) {
        // The refusal is being reported anyway, and a second error would only distract from it.
        let _ = node.state.store_refusal(&refusal);
    }
}

/// Removes the note that settings were refused. Call it when a run has reached its goal, whether or
/// not that took a change.
pub fn forget_refused_settings(node: &Node, options: &RunOptions) {
    if !options.dry_run
        && let Err(error) = node.state.forget_refusal()
    {
        tracing::warn!("an earlier refusal is still noted: {}", error.message);
    }
}

/// Returns true if a refusal is to be written down. It is not in a dry run, when the run only
/// failed to get the lock, or when the state dir has never been used.
fn is_worth_noting(node: &Node, options: &RunOptions, error: &Error) -> bool {
    !options.dry_run && error.kind != ErrorKind::Locked && node.state.has_been_used()
}
