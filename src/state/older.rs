//! Maps what releases 0.1.0 and 0.2.0 left in a state dir to today's model, as it is loaded.
//!
//! A state dir that any release wrote must open whole. That includes one on which an old release
//! took over from a newer one, and mishandled the parts that it did not know. The old releases need
//! not run on what we write, so nothing here writes. `tests/fixtures` has a node for each case.
//!
//! These gaps need no code here, because a default or a rule of today's model covers them:
//!
//! - 0.1.0 does not note how a contest was `observed`, so that text is empty.
//! - 0.1.0 keeps in `first/` the configs that belong in `later/`, and marks each as a `newcomer`.
//!   The mark loads as `Item::belongs_in_later`.
//! - 0.1.0 drops further networks from the record, and leaves their files in place. The previous
//!   generation still lists them, so `Back::left_behind` recognises them as ours.
//! - 0.2.0 notes only the names of configs that wait for values. They have no `templates`, and
//!   `PendingTemplates::has_only_names` makes the commands ask for their files again.
//! - Neither notes which configs were `retired_earlier` than our first publication, so a rollback
//!   of that publication brings back every retired config.

use std::fs;
use std::path::Path;

use super::claim::Backups;
use super::intent::Intent;
use super::record::{Arrival, Record};
use super::save_order;
use crate::sys::{Context, Result};

/// Returns why an original was saved. 0.1.0 notes no reason, so its originals get a general one.
pub(super) fn saving_reason(noted: Option<String>) -> String {
    noted.unwrap_or("was displaced".into())
}

/// Returns when an original was saved, in Unix seconds, and its place in the order of saving.
///
/// 0.1.0 notes no time, and neither release notes an order. The mtime of the original's
/// `description` stands in for what is missing.
pub(super) fn saving_time_and_order(
    time: Option<u64>,
    order: Option<u64>,
    description: &Path,
) -> Result<(u64, u64)> {
    if let (Some(time), Some(order)) = (time, order) {
        return Ok((time, order));
    }
    let written = fs::metadata(description)
        .and_then(|file| file.modified())
        .doing("inspect", description)?;
    let microseconds = save_order::number_of(written);
    Ok((
        time.unwrap_or(microseconds / 1_000_000),
        order.unwrap_or(microseconds),
    ))
}

/// Returns the record's arrival if it dates the generation with the number `current`.
///
/// 0.1.0 does not know the field, and carries it along unchanged when it changes the generation.
pub(super) fn current_arrival(arrival: Option<Arrival>, current: u64) -> Option<Arrival> {
    arrival.filter(|arrival| arrival.generation == current)
}

/// Returns true if nothing tells whether this intent has been committed already.
///
/// 0.1.0 gives an intent no identity. An equal record is then the only sign of a commit, and it
/// proves nothing, because a change may commit the record that was there before.
pub fn may_be_committed(intent: &Intent, record: Option<&Record>) -> bool {
    intent.id.is_none() && record == Some(&intent.record)
}

/// Notes in `backups` the paths where an old release left the record at odds with the node.
pub(super) fn note_mismatches(record: &Record, has_ledger: bool, backups: &mut Backups) {
    // A path with no backup was never taken, unless damage has cost us the note of it.
    if has_ledger && backups.nameless.is_empty() {
        note_unwritten_networks(record, backups);
    }
    note_returned_originals(record, backups);
}

/// 0.1.0 carries further networks along in the record, even into a generation that it rolls back
/// to, but it never writes them. What stands at such a path is still another program's file.
fn note_unwritten_networks(record: &Record, backups: &mut Backups) {
    for (path, file) in record.current.due_files() {
        if file.is_further_network() && !backups.backs.contains_key(path) {
            backups.never_written.insert(path.clone());
        }
    }
}

/// Neither release knows `remove`, so either may put a removed plugin's original back and leave the
/// rule in the record. That file is still an original, and must not be treated as drift.
fn note_returned_originals(record: &Record, backups: &mut Backups) {
    for path in &record.current.kept_away {
        if !backups.backs.contains_key(path) {
            backups.given_back.insert(path.clone());
        }
    }
}
