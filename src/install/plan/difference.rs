//! How two generations differ, without a word of any config's content.

use std::collections::BTreeSet;
use std::fmt;
use std::path::Path;

use serde::Serialize;

use crate::cni::{Origin, SourceName};
use crate::state::{DeclaredFile, Generation, RecordedArchive};
use crate::sys::{base_name, text};

/// A release that comes, goes or is exchanged for another.
#[derive(Serialize)]
pub struct ReleaseChange {
    pub name: SourceName,
    pub from: Option<String>,
    pub to: Option<String>,
}

pub fn release_changes(old: &Generation, new: &Generation) -> Vec<ReleaseChange> {
    let names: BTreeSet<&SourceName> = old
        .sources
        .keys()
        .chain(new.sources.keys())
        .filter_map(Origin::name)
        .collect();
    let mut changes = Vec::new();
    for name in names {
        let declared = Origin::Declared(name.clone());
        let (from, to) = (old.sources.get(&declared), new.sources.get(&declared));
        if from.map(|source| source.sha256) == to.map(|source| source.sha256) {
            continue;
        }
        let has_one_version = from
            .zip(to)
            .is_some_and(|(from, to)| from.version == to.version);
        let label = |source: &RecordedArchive| match &source.version {
            Some(version) if !has_one_version => version.clone(),
            _ => format!("sha256:{}", source.sha256.short()),
        };
        changes.push(ReleaseChange {
            name: name.clone(),
            from: from.map(label),
            to: to.map(label),
        });
    }
    changes
}

impl ReleaseChange {
    /// Whether the file at `path` comes or goes with this release.
    pub fn covers(&self, path: &Path, old: &Generation, new: &Generation) -> bool {
        let plugin = new
            .files
            .get(path)
            .or(old.files.get(path))
            .and_then(DeclaredFile::plugin);
        plugin.is_some_and(|plugin| plugin.origin == Origin::Declared(self.name.clone()))
    }
}

impl fmt::Display for ReleaseChange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (from, to) = (
            self.from.as_deref().unwrap_or("none"),
            self.to.as_deref().unwrap_or("none"),
        );
        write!(f, "{} {from} -> {to}", self.name)
    }
}

/// The way from `old` to `new`, on one line.
pub fn describe_change(old: &Generation, new: &Generation) -> String {
    let releases = release_changes(old, new);
    let paths: BTreeSet<_> = old.files.keys().chain(new.files.keys()).collect();
    let mut files = Vec::new();
    for path in paths.into_iter().filter(|path| {
        !releases
            .iter()
            .any(|release| release.covers(path, old, new))
    }) {
        let what = match (old.files.get(path), new.files.get(path)) {
            (None, _) => "added",
            (_, None) => "dropped",
            (Some(old), Some(new)) if old.sha256 != new.sha256 => "changed",
            (Some(old), Some(new)) if old.mode != new.mode => "given another mode",
            _ if old.waits_for.is_some()
                && new.publishes()
                && new.files[path].config().is_some() =>
            {
                "published"
            }
            _ => continue,
        };
        files.push(format!("{} {what}", base_name(path)));
    }

    let mut parts: Vec<String> = releases.iter().map(ToString::to_string).collect();
    if !files.is_empty() {
        parts.push(text::first_few(files));
    }
    let (was, is) = (old.rules.remove.patterns(), new.rules.remove.patterns());
    for (these, those, verb) in [(is, was, "kept away"), (was, is, "no longer kept away")] {
        let patterns = text::first_few(these.iter().filter(|it| !those.contains(it)));
        if !patterns.is_empty() {
            parts.push(format!("{patterns} {verb}"));
        }
    }
    if parts.is_empty() {
        "the same files are declared".into()
    } else {
        text::list(parts)
    }
}
