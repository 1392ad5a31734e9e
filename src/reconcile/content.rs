//! Finds verified bytes for a digest, and keeps the store supplied.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use super::Run;
use super::survey::Survey;
use crate::error::{Context, Result};
use crate::model::digest::Digest;
use crate::state::record::{Record, Role};
use crate::state::store;
use crate::sys::durable::NewFile;
use crate::sys::{file, parallel};

/// Fills `file` with the bytes of `digest`, which belong at the node's `path`.
pub fn fill(run: &Run<'_>, file: &mut NewFile, path: &Path, digest: Digest) -> Result<()> {
    if let Some(blob) = run.workspace.blob(digest) {
        return file.copy(&file::open_regular(&blob).doing("read", &blob)?);
    }
    for copy in copies(run, path, digest) {
        let Ok(source) = file::open_regular(&copy) else { continue };
        if file.copy_hashed(source, &copy)? == digest {
            return Ok(());
        }
        file.restart()?;
    }
    Err(store::lacking(path, digest))
}

/// Where the bytes may be: the store, the originals, or the installed file itself.
fn copies(run: &Run<'_>, path: &Path, digest: Digest) -> [PathBuf; 4] {
    let [first, later] = run.node.state.originals().copies(path, digest);
    [run.node.state.store().path(digest), first, later, run.node.root.entry(path)]
}

/// Brings into the workspace each blob of `record` that the store lacks and that has a good copy on
/// the node. Returns the digests that have none. Blobs in `doubted` are hashed whatever their seal.
pub fn gather(run: &Run<'_>, record: &Record, doubted: &BTreeSet<Digest>) -> Result<BTreeSet<Digest>> {
    let store = run.node.state.store();
    let mut paths = BTreeMap::<Digest, Vec<PathBuf>>::new();
    for generation in record.generations() {
        generation
            .plugins
            .iter()
            .for_each(|(name, plugin)| paths.entry(plugin.sha256).or_default().push(generation.bin_dir.join(name)));
    }
    paths.retain(|digest, _| run.workspace.blob(*digest).is_none());
    let (suspect, sealed): (Vec<Digest>, Vec<Digest>) =
        paths.keys().partition(|digest| run.rehash_store || doubted.contains(digest));
    let damaged = parallel::map(&suspect, |digest| (!store.holds(*digest, true)).then_some(*digest));
    let mut lacking = BTreeSet::new();
    for digest in damaged.into_iter().flatten().chain(sealed.into_iter().filter(|digest| !store.holds(*digest, false)))
    {
        let mut candidates = paths[&digest].iter().flat_map(|path| copies(run, path, digest).into_iter().skip(1));
        let is_good = |copy: &PathBuf| {
            run.node.observer.entry(copy).is_ok_and(|found| found.and_then(|found| found.digest()) == Some(digest))
        };
        match candidates.find(is_good) {
            Some(copy) if run.workspace.import(&copy)? == digest => {}
            _ => lacking.extend([digest]),
        }
    }
    Ok(lacking)
}

/// Moves the blobs of `record` from the workspace into the store.
pub fn adopt(run: &Run<'_>, record: &Record) -> Result<()> {
    let blobs: Vec<_> =
        record.blobs().into_iter().filter_map(|digest| Some((digest, run.workspace.blob(digest)?))).collect();
    run.node.state.store().adopt(&blobs)
}

/// The plugins that must be written.
pub fn to_write(survey: &Survey) -> BTreeSet<Digest> {
    survey
        .files
        .iter()
        .filter(|file| file.role == Role::Plugin && file.state.is_drift())
        .map(|file| file.sha256)
        .collect()
}
