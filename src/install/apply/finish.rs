//! Cleans up after a change has been committed or undone. The intent is removed only when the
//! essential work is done, so the next run can repeat that work after a crash.

use super::run::{Run, RunOutcome};
use super::{history, saved_files};
use crate::state::{INTENT, Intent, RECORD, Record};
use crate::sys::{Result, checkpoint};

/// What an error says about the node when undoing a change has failed too.
pub const HALF_DONE: &str =
    "the change could not be undone: each file is whole, and the next run finishes the change";

/// Tidies up after a change whose record is committed, and removes its intent. This is the rest of
/// step 9 of the commit protocol.
pub fn conclude(run: Run<'_>, intent: &Intent, outcome: &mut RunOutcome) -> Result<()> {
    tidy(run, intent, outcome)?;
    run.node.state.remove(INTENT)
}

/// Tidies the state dir after a committed change, but leaves the intent. It makes the change's
/// backups final, drops the backups of files that are back in place or over the budget, and deletes
/// unused plugins from the store.
pub fn tidy(run: Run<'_>, intent: &Intent, outcome: &mut RunOutcome) -> Result<()> {
    let state = &run.node.state;
    state.originals().confirm()?;
    state
        .originals()
        .release(intent, |path| run.node.entry(path))?;
    history::note_unsaved(run, intent.record.current.number, &intent.steps);
    saved_files::take_in_kept_files(run.node, &intent.record);
    saved_files::evict(run, &intent.record, outcome);
    state
        .store()
        .remove_all_but(&intent.record.plugin_digests());
    checkpoint::reach("collected")
}

/// Makes sure that the record on disk is `old_record`, or that there is none if that is `None`. An
/// undo needs this because a commit may have failed after its rename.
pub fn restore_old_record(run: Run<'_>, old_record: Option<&Record>) -> Result<()> {
    let state = &run.node.state;
    match (state.record(), old_record) {
        (Ok(on_disk), _) if on_disk.as_ref() == old_record => Ok(()),
        (_, Some(old_record)) => state.write_record(old_record),
        (_, None) => state.remove(RECORD),
    }
}

/// Cleans up after a change whose steps have been reversed. It removes the intent, the plugins that
/// only the change needed in the store, and the change's provisional notes of backups.
pub fn abandon(run: Run<'_>, old_record: Option<&Record>) -> Result<()> {
    let state = &run.node.state;
    state.remove(INTENT)?;
    state
        .store()
        .remove_all_but(&old_record.map(Record::plugin_digests).unwrap_or_default());
    // If the disk refuses, the next run does it.
    let _ = state.originals().disclaim();
    Ok(())
}
