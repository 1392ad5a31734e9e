//! Finds verified bytes for a digest, and keeps the store supplied.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::path::{Path, PathBuf};

use super::run::Run;
use crate::error::{Context, Result};
use crate::model::digest::Digest;
use crate::model::generation::Generation;
use crate::model::record::Record;
use crate::state::store;
use crate::sys::durable::NewFile;
use crate::sys::{file, parallel};

/// Fills `file` with the bytes of `digest`, which belong at the node's `path`.
pub fn fill(run: Run<'_>, file: &mut NewFile, path: &Path, digest: Digest) -> Result<()> {
    if let Some(blob) = run.workspace.blob(digest) {
        return file.copy(&file::open_regular(&blob).doing("read", &blob)?);
    }
    for copy in copies(run, path, digest) {
        let Some(source) = open(&copy)? else { continue };
        if file.copy_hashed(source, &copy)? == digest {
            return Ok(());
        }
        file.restart()?;
    }
    Err(store::lacking(path, digest))
}

/// A file that holds the bytes of `digest`, if any does.
pub fn locate(run: Run<'_>, path: &Path, digest: Digest) -> Result<Option<PathBuf>> {
    if let Some(blob) = run.workspace.blob(digest) {
        return Ok(Some(blob));
    }
    for copy in copies(run, path, digest) {
        if open(&copy)?.is_some()
            && run
                .node
                .entries
                .read(&copy)?
                .and_then(|found| found.digest())
                == Some(digest)
        {
            return Ok(Some(copy));
        }
    }
    Ok(None)
}

/// Where the bytes may be: the store, the originals, or the installed file itself.
fn copies(run: Run<'_>, path: &Path, digest: Digest) -> Vec<PathBuf> {
    let mut copies = vec![run.node.state.store().path(digest)];
    copies.extend(run.node.state.originals().copies(path, digest));
    copies.push(run.node.root.entry(path));
    copies
}

/// `None` if there is no regular file. Only the machine's errors count, since another copy may
/// serve.
fn open(copy: &Path) -> Result<Option<File>> {
    match file::open_regular(copy).doing("read", copy) {
        Err(error) if error.is_of_machine() => Err(error),
        opened => Ok(opened.ok()),
    }
}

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
        if let Some(copy) = locate(run, path, digest)?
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
