//! Finds what is odd about the bin dir and the conf dir themselves.

use std::path::{Path, PathBuf};

use crate::node::snapshot::Snapshot;

/// Returns a sentence about the symlink on the way to `dir` that leads nowhere, and that link.
pub fn dangling_link(snapshot: &Snapshot, dir: &Path) -> Option<(String, PathBuf)> {
    let is_missing = |path: &&Path| matches!(snapshot.reads.stats.get(*path), Ok(None));
    dir.ancestors().take_while(is_missing).find_map(|link| {
        let target = snapshot.reads.link_targets.get(link).ok()?.as_ref()?;
        let sentence = format!(
            "{} is a link to {}, which is not there",
            link.display(),
            target.display()
        );
        Some((sentence, link.into()))
    })
}

/// Returns the ID of the user who owns `dir`, unless that is root or the owner of the whole tree
/// under `--root`.
pub fn unusual_owner(snapshot: &Snapshot, dir: &Path) -> Option<u32> {
    let owner_of = |path: &Path| Some(snapshot.reads.stats.get(path).ok()?.as_ref()?.owner);
    owner_of(dir).filter(|owner| *owner != 0 && Some(*owner) != owner_of(Path::new("/")))
}
