//! Deletes backups for good, at the operator's request.

use super::history;
use super::run::{Run, RunOutcome};
use crate::install::plan::Goal;
use crate::state::Held;
use crate::sys::{Error, Result, text};

/// Deletes the backups that `choose` picks from the list of all backups, under the lock. Returns
/// those that were deleted or, in a dry run, would be.
pub fn discard_backups(
    run: Run<'_>,
    choose: impl Fn(Vec<Held>) -> Result<Vec<Held>>,
    outcome: &mut RunOutcome,
) -> Result<Vec<Held>> {
    let state = &run.node.state;
    let originals = state.originals();

    // Fail on a newer format or a damaged record before touching anything. Rebuilding a damaged
    // record is left to `install`.
    outcome.record = state.record()?;
    state.expected_record()?;
    if run.options.dry_run || !state.exists()? {
        let _pause = state.pause_writers();
        return choose(originals.list()?.0);
    }

    // Recover first, since an interrupted change may need a backup to be finished or undone.
    let _lock = state.lock(run.options.timeout)?;
    outcome.record = history::recover_and_note(run, &Goal::Recover, outcome)?.record;
    let chosen = choose(originals.list()?.0)?;

    let mark_unfinished = |error: Error| error.aftermath("some of it may be gone; run this again");
    originals.discard(&chosen).map_err(mark_unfinished)?;
    let generation = outcome.current().map(|current| current.number);
    history::note_change(run, generation, &summarize_discard(&chosen));
    originals.finish_discarding().map_err(mark_unfinished)?;
    Ok(chosen)
}

/// Describes the deleted backups in one line, for the history.
fn summarize_discard(discarded: &[Held]) -> String {
    let describe = |original: &Held| match original.entry.digest() {
        Some(digest) => format!("{} (sha256 {})", original.path.display(), digest.short()),
        None => format!("{} (a {})", original.path.display(), original.entry.form),
    };
    format!(
        "discarded the saved {}",
        text::first_few(discarded.iter().map(describe))
    )
}
