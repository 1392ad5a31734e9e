//! Lists the saved files, keeps them within their budget, and discards them on request.

use std::collections::BTreeSet;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use super::history;
use super::run::{Run, RunOutcome};
use crate::install::plan::Goal;
use crate::node::Node;
use crate::state::{self, Backup, BackupKind, Entry, Record, SavedFile};
use crate::sys::{Context, Error, Result, WarningKind, durable, file, names_in, text};

/// Returns every saved file, whether it is in the state dir or kept beside its path, and the
/// descriptions that are damaged. Each path's versions are sorted from the oldest to the newest.
pub fn list_saved_files(node: &Node) -> Result<(Vec<SavedFile>, Vec<PathBuf>)> {
    let (mut all, damaged) = node.state.originals().list()?;
    let record = node.state.expected_record().unwrap_or_default();
    for (path, real) in kept_beside(node, record.as_ref()) {
        if let Some(entry) = node.entries.read(&real)? {
            let since = real.symlink_metadata().doing("inspect", &real)?.ctime();
            all.push(SavedFile::kept_beside(
                path,
                entry,
                real,
                since.unsigned_abs(),
            ));
        }
    }
    all.sort_by(|left, right| left.path.cmp(&right.path));
    Ok((all, damaged))
}

/// Returns each file that is kept beside its path: that path on the node, and its real path now. A
/// directory that cannot be listed is passed over.
fn kept_beside(node: &Node, record: Option<&Record>) -> Vec<(PathBuf, PathBuf)> {
    let generations = record.into_iter().flat_map(Record::generations);
    let mut dirs: BTreeSet<&PathBuf> = generations
        .flat_map(|generation| [&generation.bin_dir, &generation.conf_dir])
        .collect();
    if record.is_none() {
        dirs.extend(&node.declared_dirs);
    }

    let mut kept = Vec::new();
    for dir in dirs {
        let real_dir = node.root.follow(dir);
        for name in names_in(&real_dir).unwrap_or_default() {
            if let Some(own_name) = state::name_before_keeping(&name) {
                kept.push((dir.join(own_name), real_dir.join(&name)));
            }
        }
    }
    kept
}

/// Moves the files that are kept beside their paths into the state dir. One that is still being
/// written, or for which there is still no room, stays for a later run.
pub fn take_in_kept_files(node: &Node, record: &Record) {
    let take_in = |path: PathBuf, real: &Path| {
        let found = node.entries.read(real)?.filter(Entry::can_be_saved);
        if found.is_none() || file::is_being_written(real) {
            return Ok(());
        }
        let backup = Backup {
            path,
            found,
            kind: BackupKind::Later,
            reason: "was replaced while the state dir had no room for its backup".into(),
        };
        node.state.originals().save(&backup, real)?;
        durable::remove(real)
    };
    for (path, real) in kept_beside(node, Some(record)) {
        if let Err(error) = take_in(path, &real) {
            tracing::debug!("{} stays for now: {}", real.display(), error.message);
        }
    }
}

/// Deletes the saved files that are over the budget, each only once the history says so. If the
/// disk refuses, the next change or repair does it.
pub fn evict(run: Run<'_>, record: &Record, outcome: &mut RunOutcome) {
    let originals = run.node.state.originals();
    let mut evicted = originals.over_budget(record).unwrap_or_default();
    evicted.retain(|saved| {
        let summary = format!("deleted the saved {}, for want of room", describe(saved));
        history::note_eviction(run, record.current.number, &summary).is_ok()
    });
    if evicted.is_empty() {
        return;
    }
    let _ = originals
        .discard(&evicted)
        .and_then(|()| originals.finish_discarding());

    let paths = text::first_few(evicted.iter().map(describe));
    let message = format!("the saved files have no more room, so there is no copy of {paths}");
    outcome.warn(WarningKind::NotSaved, message);
}

/// Deletes the saved files that `choose` picks from the list of all, under the lock. Returns
/// those that were deleted or, in a dry run, would be.
pub fn discard_saved_files(
    run: Run<'_>,
    choose: impl Fn(Vec<SavedFile>) -> Result<Vec<SavedFile>>,
    outcome: &mut RunOutcome,
) -> Result<Vec<SavedFile>> {
    let state = &run.node.state;
    let originals = state.originals();

    // Fail on a newer format or a damaged record before touching anything. Rebuilding a damaged
    // record is left to `install`.
    outcome.record = state.record()?;
    state.expected_record()?;
    if run.options.dry_run || !state.exists()? {
        let _pause = state.pause_writers();
        return choose(list_saved_files(run.node)?.0);
    }

    // Recover first, since an interrupted change may need a saved file to be finished or undone.
    let _lock = state.lock(run.options.timeout)?;
    outcome.record = history::recover_and_note(run, &Goal::Recover, outcome)?.record;
    let chosen = choose(list_saved_files(run.node)?.0)?;

    let mark_unfinished = |error: Error| error.aftermath("some of it may be gone; run this again");
    originals.discard(&chosen).map_err(mark_unfinished)?;
    let generation = outcome.current().map(|current| current.number);
    let names = text::first_few(chosen.iter().map(describe));
    history::note_change(run, generation, &format!("discarded the saved {names}"));
    originals.finish_discarding().map_err(mark_unfinished)?;
    Ok(chosen)
}

/// Names a saved file by its path and version.
fn describe(saved: &SavedFile) -> String {
    match saved.entry.digest() {
        Some(digest) => format!("{} (sha256 {})", saved.path.display(), digest.short()),
        None => format!("{} (a {})", saved.path.display(), saved.entry.form),
    }
}
