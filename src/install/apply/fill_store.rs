//! Keeps the store supplied with the plugins of a record.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use super::run::Run;
use crate::state::{Generation, Record};
use crate::sys::{Digest, Result, parallel};

/// Brings into the workspace each blob of `record` that the store lacks and that has a good copy on
/// the node. Returns the digests that have none. Blobs in `doubted` are hashed whatever their seal.
pub fn gather(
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
    let mut held = parallel::map(&suspect, |digest| (*digest, store.holds(*digest, true)));
    held.extend(
        sealed
            .into_iter()
            .map(|digest| (digest, store.holds(digest, false))),
    );

    let mut lacking = BTreeSet::new();
    for (digest, is_held) in held {
        if !is_held? && !import(run, digest, &paths[&digest])? {
            lacking.insert(digest);
        }
    }
    Ok(lacking)
}

/// Returns whether there was a good copy for one of these paths.
fn import(run: Run<'_>, digest: Digest, paths: &[&PathBuf]) -> Result<bool> {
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
pub fn store(run: Run<'_>, record: &Record) -> Result<()> {
    let in_workspace = |digest| Some((digest, run.workspace.blob(digest)?));
    let blobs: Vec<_> = record
        .blobs()
        .into_iter()
        .filter_map(in_workspace)
        .collect();
    run.node.state.store().adopt(&blobs)
}
