//! Step 2 of the commit protocol: deals with what an interrupted run left, offline.

use super::apply::{self, HALF_DONE};
use super::{Outcome, Run, stage};
use crate::error::{Kind, Result};
use crate::model::names::parent;
use crate::model::warning::WarningKind;
use crate::state::entry::Entry;
use crate::state::intent::{Intent, Operation, Step};
use crate::state::record::Record;
use crate::state::{INTENT, RECORD};
use crate::sys::durable;

/// Returns the record, and the operation that was finished here, if any. The caller holds the lock.
pub fn recover(run: &Run<'_>, outcome: &mut Outcome) -> Result<(Option<Record>, Option<Operation>)> {
    let state = &run.node.state;
    state.sweep();
    let record = set_aside_if_damaged(run, RECORD, state.record(), outcome)?;
    let had_intent = state.dir().join(INTENT).exists();
    let Some(intent) = set_aside_if_damaged(run, INTENT, state.intent(), outcome)? else {
        record.iter().for_each(|record| run.sweep(&record.current));
        let mut originals = state.originals();
        // A damaged intent may have been carried out in part, so its originals are needed.
        if had_intent {
            originals.confirm();
        }
        originals.disclaim()?;
        return Ok((record, None));
    };
    for step in &intent.steps {
        run.workspace.sweep_around(parent(&run.node.root.entry(&step.path)));
    }
    let Intent { operation, .. } = intent;
    let Err(error) = finish(run, &intent) else {
        apply::conclude(run, &intent)?;
        outcome.warn(WarningKind::Recovered, format!("finished an interrupted {operation}"));
        outcome.record_changed = true;
        return Ok((Some(intent.record), Some(operation)));
    };
    // Once its record is committed a change stands, and what is left of it is drift.
    if record.as_ref() == Some(&intent.record) {
        return apply::conclude(run, &intent).map(|()| (record, Some(operation)));
    }
    undo(run, &intent).and_then(|()| apply::abandon(run, record.as_ref())).map_err(|second| {
        error
            .clone()
            .detail(format!("while undoing an interrupted {operation}: {}", second.message))
            .aftermath(HALF_DONE)
    })?;
    outcome.warn(
        WarningKind::Recovered,
        format!("undid an interrupted {operation}, which cannot be finished: {}", error.message),
    );
    outcome.record_changed = true;
    Ok((record, None))
}

fn set_aside_if_damaged<T>(
    run: &Run<'_>,
    file: &str,
    read: Result<Option<T>>,
    outcome: &mut Outcome,
) -> Result<Option<T>> {
    match read {
        Err(error) if error.kind == Kind::StateDamaged => {
            let aside = run.node.state.set_aside(file)?;
            outcome
                .warn(WarningKind::RecordDamaged, format!("{}; it is set aside as {}", error.message, aside.display()));
            Ok(None)
        }
        other => other,
    }
}

fn finish(run: &Run<'_>, intent: &Intent) -> Result<()> {
    for step in &intent.steps {
        let found = run.node.entry(&step.path)?;
        let is_untouched = Entry::satisfies(found.as_ref(), step.before.as_ref());
        // What someone has put there since is saved before it is replaced, and is never removed.
        if Entry::satisfies(found.as_ref(), step.after.as_ref()) || (step.after.is_none() && !is_untouched) {
            // The killed run's rename may not be on the disk yet.
            let _ = durable::sync(parent(&run.node.root.entry(&step.path)));
            continue;
        }
        stage::perform(run, Step { before: found, displaces: !is_untouched, ..step.clone() })?;
    }
    run.node.state.commit(&intent.record)
}

fn undo(run: &Run<'_>, intent: &Intent) -> Result<()> {
    for step in intent.steps.iter().rev() {
        if Entry::satisfies(run.node.entry(&step.path)?.as_ref(), step.after.as_ref()) {
            stage::perform(run, step.reversed())?;
        }
    }
    Ok(())
}
