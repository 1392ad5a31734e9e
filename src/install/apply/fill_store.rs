//! Keeps a copy of each recorded plugin in the store, so that a repair or a rollback needs no
//! download. A blob is a plugin's bytes, filed under their digest.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use super::run::Run;
use crate::state::{Generation, Record};
use crate::sys::{Digest, Result, parallel};

/// Copies into the workspace each plugin of `record` that the store lacks, if the node has a good
/// copy. Returns the digests of the plugins that have no good copy anywhere.
///
/// A blob in the store is trusted while it has its seal, a special modification time. Blobs in
/// `doubted` are hashed all the same, and so is every blob under `rehash_store`.
pub fn gather_blobs(
    run: Run<'_>,
    record: &Record,
    doubted: &BTreeSet<Digest>,
) -> Result<BTreeSet<Digest>> {
    let mut paths = BTreeMap::<Digest, Vec<&PathBuf>>::new();
    for (path, file) in record.generations().flat_map(Generation::plugins) {
        if run.workspace.blob(file.sha256).is_none() {
            paths.entry(file.sha256).or_default().push(path);
        }
    }

    let store = run.node.state.store();
    let (suspect, sealed): (Vec<Digest>, Vec<Digest>) = paths
        .keys()
        .partition(|digest| run.options.rehash_store || doubted.contains(digest));
    let mut held = parallel::map(&suspect, |digest| {
        (*digest, store.has_intact(*digest, true))
    });
    held.extend(
        sealed
            .into_iter()
            .map(|digest| (digest, store.has_intact(digest, false))),
    );

    let mut lacking = BTreeSet::new();
    for (digest, is_held) in held {
        if !is_held? && !import_good_copy(run, digest, &paths[&digest])? {
            lacking.insert(digest);
        }
    }
    Ok(lacking)
}

/// Looks for a file with this digest, for each of the plugin's `paths` in turn, and copies the
/// first into the workspace. Returns true if it found one.
fn import_good_copy(run: Run<'_>, digest: Digest, paths: &[&PathBuf]) -> Result<bool> {
    for path in paths {
        if let Some(copy) = run.plugin_files().locate(path, digest)?
            && run.workspace.import(&copy)? == digest
        {
            return Ok(true);
        }
    }
    Ok(false)
}

/// Moves the blobs of `record` from the workspace into the store.
pub fn store_blobs(run: Run<'_>, record: &Record) -> Result<()> {
    let in_workspace = |digest| Some((digest, run.workspace.blob(digest)?));
    let blobs: Vec<_> = record
        .plugin_digests()
        .into_iter()
        .filter_map(in_workspace)
        .collect();
    run.node.state.store().adopt(&blobs)
}
