//! Puts what a run did into the history. A failure to do so never fails the run.

use std::time::Duration;

use super::recover::{self, RecoveredState};
use super::run::{Run, RunOptions, RunOutcome};
use crate::install::plan::{Goal, Plan};
use crate::install::preview;
use crate::node::Node;
use crate::state::{Action, Event, EventKind, Generation, Record, Refusal, Step};
use crate::sys::{Error, ErrorKind, PublicText, Result, clock, text};

const REFUSAL_TIMEOUT: Duration = Duration::from_secs(2);

/// What a change does, in one line.
pub fn summary(old: Option<&Record>, plan: &Plan) -> String {
    let none = Generation::default();
    let declared = preview::describe_change(old.map_or(&none, |old| &old.current), plan.target());

    let is_undeclared = |step: &&Step| {
        let is_withdrawal = matches!(step.action, Action::Remove | Action::Restore);
        plan.target().removes(&step.path) || (!is_withdrawal && !step.is_declared())
    };
    match describe(plan.steps().filter(is_undeclared)) {
        undeclared if undeclared.is_empty() => declared,
        undeclared => format!("{declared}; {undeclared}"),
    }
}

/// The caller holds the lock, as for the next two.
pub fn note_change(run: Run<'_>, generation: Option<u64>, summary: &str) {
    append(
        run.node,
        &event(
            EventKind::Change,
            generation,
            run.options,
            &PublicText::vetted(summary),
        ),
    );
}

pub fn note_repair(run: Run<'_>, generation: u64, steps: &[Step]) {
    append(
        run.node,
        &event(
            EventKind::Repair,
            Some(generation),
            run.options,
            &PublicText::vetted(describe(steps)),
        ),
    );
}

pub fn recover_and_note(
    run: Run<'_>,
    goal: &Goal,
    outcome: &mut RunOutcome,
) -> Result<RecoveredState> {
    let recovered_before = outcome.recovered.len();
    let start = recover::recover(run, goal, outcome);
    if outcome.recovered.len() > recovered_before {
        note_recovery(
            run,
            start.as_ref().ok(),
            &outcome.recovered[recovered_before..],
        );
    }
    start
}

fn note_recovery(run: Run<'_>, start: Option<&RecoveredState>, done: &[String]) {
    let generation = start.and_then(|start| Some(start.record.as_ref()?.current.number));
    let mut summary = done.join("; ");
    if let Some(description) = start.and_then(RecoveredState::description) {
        summary += &format!(" ({description})");
    }
    append(
        run.node,
        &event(
            EventKind::Recovery,
            generation,
            run.options,
            &PublicText::vetted(summary),
        ),
    );
}

/// Takes the lock. It makes no state dir, and a refusal that is retried is noted only now and then.
pub fn note_refusal(node: &Node, options: &RunOptions, error: &Error) {
    if options.dry_run || error.kind == ErrorKind::Locked || !node.state.has_been_used() {
        return;
    }
    // A state dir that cannot be read, or has a newer format, is not written to.
    let Ok(record) = node.state.expected_record() else {
        return;
    };
    let generation = record.map(|record| record.current.number);
    let summary = error.public().after(error.kind);
    let refusal = event(EventKind::Refusal, generation, options, &summary);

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

fn describe<'a>(steps: impl IntoIterator<Item = &'a Step>) -> String {
    text::first_few(
        steps
            .into_iter()
            .map(|step| format!("{} {} ({})", step.action, step.path.display(), step.cause)),
    )
}

fn event(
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

fn append(node: &Node, event: &Event) {
    if let Err(error) = node.state.history().append(event) {
        tracing::warn!(
            "this {} is not in the history: {}",
            event.kind,
            error.message
        );
    }
}

/// Notes it in the history too. It makes no state dir, and a retry writes nothing.
pub fn note_refused_settings(node: &Node, options: &RunOptions, error: &Error) {
    note_refusal(node, options, error);
    if options.dry_run || error.kind == ErrorKind::Locked || !node.state.has_been_used() {
        return;
    }
    // A state dir that cannot be read, or has a newer format, is not written to.
    let Ok(record) = node.state.expected_record() else {
        return;
    };

    let refusal = Refusal {
        generation: record.map(|record| record.current.number),
        summary: error.public().after(error.kind).to_string(),
    };
    if !matches!(node.state.refusal(), Ok(Some(noted)) if noted == refusal) {
        // The refusal is being reported anyway, and a second error would only distract from it.
        let _ = node.state.keep_refusal(&refusal);
    }
}

/// For a run that has reached its goal, whether or not that took a change.
pub fn forget_refused_settings(node: &Node, options: &RunOptions) {
    if !options.dry_run
        && let Err(error) = node.state.forget_refusal()
    {
        tracing::warn!("an earlier refusal is still noted: {}", error.message);
    }
}
