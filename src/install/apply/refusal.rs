//! Keeps the note by which `status` and `doctor` know that the latest settings are not in force.
//! The history cannot tell that, since a run that changes nothing leaves no entry there.

use super::events::note_refusal;
use super::run::RunOptions;
use crate::node::Node;
use crate::state::Refusal;
use crate::sys::{Error, ErrorKind};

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
