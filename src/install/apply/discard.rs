//! Deletes saved originals for good, under the lock.

use super::history;
use super::run::{Run, RunOutcome};
use crate::install::plan::Goal;
use crate::state::Held;
use crate::sys::{Error, Result, text};

/// `choose` picks from all that we hold. Returns what is gone or, in a dry run, would be.
pub fn discard(
    run: Run<'_>,
    choose: impl Fn(Vec<Held>) -> Result<Vec<Held>>,
    outcome: &mut RunOutcome,
) -> Result<Vec<Held>> {
    let state = &run.node.state;
    let originals = state.originals();

    // A newer format is refused untouched, and a damaged record is left for `install` to rebuild.
    outcome.record = state.record()?;
    state.expected_record()?;
    if run.options.dry_run || !state.exists()? {
        let _pause = state.pause_writers();
        return choose(originals.list()?.0);
    }

    // An unfinished change may need an original, to be finished or undone.
    let _lock = state.lock(run.options.timeout)?;
    outcome.record = history::recover_and_note(run, &Goal::Recover, outcome)?.record;
    let chosen = choose(originals.list()?.0)?;

    let unfinished = |error: Error| error.aftermath("some of it may be gone; run this again");
    originals.discard(&chosen).map_err(unfinished)?;
    let generation = outcome.current().map(|current| current.number);
    history::note_change(run, generation, &summary(&chosen));
    originals.finish_discarding().map_err(unfinished)?;
    Ok(chosen)
}

fn summary(gone: &[Held]) -> String {
    let describe = |held: &Held| match held.entry.digest() {
        Some(digest) => format!("{} (sha256 {})", held.path.display(), digest.short()),
        None => format!("{} (a {})", held.path.display(), held.entry.form),
    };
    format!(
        "discarded the saved {}",
        text::first_few(gone.iter().map(describe))
    )
}
