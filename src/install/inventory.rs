//! Lists every plugin on the node, whoever installed it. It starts none of them.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use crate::cni::{Advisory, Version, advisories_for};
use crate::node::Analysis;
use crate::sys::{Digest, base_name};

/// One plugin in a bin dir.
pub struct InventoryItem {
    pub path: PathBuf,
    /// `None` if the file cannot be read, or is too large to be a plugin.
    pub sha256: Option<Digest>,
    /// `None` if neither our record nor the plugin's bytes tell the release.
    pub version: Option<Version>,
    /// True if we keep our own build at this path.
    pub is_managed: bool,
    pub advisories: Vec<&'static Advisory>,
}

/// Lists the plugins in our bin dir, and in any other that the runtime searches. The second list
/// says which directories could not be read.
pub fn inventory(analysis: &Analysis) -> (Vec<InventoryItem>, Vec<String>) {
    let snapshot = &analysis.snapshot;
    let runtime_dirs = analysis.runtime().map(|runtime| &runtime.bin_dirs);
    let dirs = BTreeSet::from_iter(
        runtime_dirs
            .into_iter()
            .flatten()
            .chain([&analysis.bin_dir]),
    );
    let (mut items, mut unread) = (Vec::new(), Vec::new());
    for dir in dirs {
        match snapshot.paths_in(dir) {
            Ok(paths) => items.extend(paths.iter().filter_map(|path| item_at(analysis, path))),
            Err(error) => unread.push(error.message),
        }
    }
    (items, unread)
}

/// Describes the plugin at `path`. Returns `None` for anything else, such as a directory, a
/// `LICENSE` or another installer's hidden temporary file.
fn item_at(analysis: &Analysis, path: &Path) -> Option<InventoryItem> {
    let (snapshot, name) = (&analysis.snapshot, base_name(path));
    let program = snapshot.program(path).ok()??;
    let generation = analysis.generation.as_ref();
    let declared = generation.and_then(|generation| generation.files.get(path));
    let is_document = || {
        let headers = snapshot.reads.headers.get(&program);
        let is_no_program = headers.is_ok_and(|checked| checked.is_err());
        is_no_program
            && (snapshot.is_executable(&program) == Ok(false)
                || ["LICENSE", "README.md"].contains(&name.as_str()))
    };
    if name.starts_with('.') || (declared.is_none() && is_document()) {
        return None;
    }

    let sha256 = snapshot.digest(path).ok().flatten();
    let installed_by_us = declared.filter(|file| Some(file.sha256) == sha256);
    let version_in_record = installed_by_us.and_then(|file| {
        let source = generation?.sources.get(&file.plugin()?.origin)?;
        source.version.as_ref()?.parse().ok()
    });
    // The bytes are searched only once the digest is known, since they may turn out to be ours.
    let version_in_bytes = || {
        sha256?;
        snapshot.reads.built_releases.get(&program).ok()?.clone()
    };
    let version: Option<Version> = version_in_record.or_else(version_in_bytes);
    let is_shared = generation.is_some_and(|generation| generation.accepts_other_copy(path));
    Some(InventoryItem {
        path: path.into(),
        sha256,
        is_managed: installed_by_us.is_some() || (declared.is_some() && !is_shared),
        advisories: version
            .iter()
            .flat_map(|version| advisories_for(&name, version))
            .collect(),
        version,
    })
}
