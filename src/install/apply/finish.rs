//! The two ends of an intent. It is removed last, so each can be repeated after a crash.

use super::run::{Run, RunOutcome};
use crate::state::{INTENT, Intent, RECORD, Record};
use crate::sys::{Result, WarningKind, checkpoint, text};

pub const HALF_DONE: &str =
    "the change could not be undone: each file is whole, and the next run finishes the change";

/// The rest of step 9, once the record is committed.
pub fn conclude(run: Run<'_>, intent: &Intent, outcome: &mut RunOutcome) -> Result<()> {
    tidy(run, intent, outcome)?;
    run.node.state.remove(INTENT)
}

/// All of that but the removal of the intent.
pub fn tidy(run: Run<'_>, intent: &Intent, outcome: &mut RunOutcome) -> Result<()> {
    let state = &run.node.state;
    state.originals().confirm()?;
    state
        .originals()
        .release(&intent.released, intent.restores(), |path| {
            run.node.entry(path)
        })?;
    trim_originals(run, outcome);
    state.store().collect(&intent.record.blobs());
    checkpoint::reach("collected")
}

/// Makes sure that the record is `old` again. A commit may have failed after its rename.
pub fn revoke(run: Run<'_>, old: Option<&Record>) -> Result<()> {
    let state = &run.node.state;
    match (state.record(), old) {
        (Ok(on_disk), _) if on_disk.as_ref() == old => Ok(()),
        (_, Some(old)) => state.commit(old),
        (_, None) => state.remove(RECORD),
    }
}

/// Ends an intent whose steps have been reversed.
pub fn abandon(run: Run<'_>, old: Option<&Record>) -> Result<()> {
    let state = &run.node.state;
    state.remove(INTENT)?;
    state
        .store()
        .collect(&old.map(Record::blobs).unwrap_or_default());
    // If the disk refuses, the next run does it.
    let _ = state.originals().disclaim();
    Ok(())
}

/// Keeps `later/` within its cap, and says which copies that costs.
pub fn trim_originals(run: Run<'_>, outcome: &mut RunOutcome) {
    // If the disk refuses, the next change or repair does it.
    let Ok(dropped) = run.node.state.originals().collect() else {
        return;
    };
    if !dropped.is_empty() {
        let paths = text::first_few(dropped.iter().map(|path| path.display()));
        let message = format!(
            "the originals have no more room for later versions, so there is no copy of {paths}"
        );
        outcome.warn(WarningKind::NotSaved, message);
    }
}
