//! The survey: how an observation compares with a generation.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde::Serialize;
use strum::{Display, VariantNames};

use super::standing::{Judge, Standing};
use crate::cni::chain;
use crate::error::Result;
use crate::model::claim::{Claim, Claims};
use crate::model::entry::{Entry, Form};
use crate::model::generation::{Config, Content, File, Generation};
use crate::model::names::base_name;
use crate::snapshot::config_file::{ConfigFile, Observation};

/// How a file compares with the record. Its name is public, as `files[].state`.
#[derive(Clone, Copy, Debug, Display, PartialEq, Serialize, VariantNames)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum FileState {
    Ok,
    /// Another installer's working copy, under `--if-missing`.
    Kept,
    /// A config, while its first publication is put off.
    Waiting,
    Missing,
    Modified,
    WrongMode,
    WrongOwner,
    WrongType,
    Unreadable,
    /// Someone else's config, due to be retired.
    Stale,
    Contested,
}

impl FileState {
    pub fn is_drift(self) -> bool {
        !matches!(self, Self::Ok | Self::Kept | Self::Waiting)
    }
}

/// What stands in the place of one declared file.
#[derive(Clone, Debug)]
pub struct Compared {
    pub found: Result<Option<Entry>>,
    pub state: FileState,
}

#[derive(Debug)]
pub struct Survey {
    pub files: BTreeMap<PathBuf, Compared>,
    /// The conf dir in load order. Empty if the generation has no conflist.
    pub standings: Vec<(PathBuf, Standing)>,
}

impl Survey {
    pub fn take(target: &Generation, claims: &Claims, seen: &Observation) -> Self {
        let mut files = BTreeMap::new();
        for (path, file) in &target.files {
            let mut found = seen.entry(path);
            let state = match &file.content {
                Content::Plugin(_) => plugin_state(target, path, &mut found, claims.of(path), seen),
                Content::Config(_) if target.waits_for.is_some() => FileState::Waiting,
                Content::Config(config) => {
                    // Without the listing, nobody knows what the runtime would load instead.
                    if let Some(error) = &seen.unlisted {
                        found = Err(error.clone());
                    }
                    config_state(target, file, &found, means(config, target, path, seen))
                }
            };
            files.insert(path.clone(), Compared { found, state });
        }
        Self {
            files,
            standings: standings(target, claims, seen),
        }
    }

    /// Each file that is not as declared, stale configs included.
    pub fn drift(&self) -> BTreeMap<PathBuf, FileState> {
        let ours = self
            .files
            .iter()
            .map(|(path, file)| (path, file.state))
            .filter(|(_, state)| state.is_drift());
        let stale = self.stale().map(|(path, _)| (path, FileState::Stale));
        ours.chain(stale)
            .map(|(path, state)| (path.clone(), state))
            .collect()
    }

    pub fn stale(&self) -> impl Iterator<Item = (&PathBuf, &'static str)> {
        self.standings
            .iter()
            .filter_map(|(path, standing)| match standing {
                Standing::Stale(reason) => Some((path, *reason)),
                _ => None,
            })
    }

    /// The config that wins over ours once the stale ones are gone, and what to do about it.
    pub fn shadow(&self) -> Option<(&PathBuf, &'static str)> {
        match self
            .standings
            .iter()
            .find(|(_, standing)| !matches!(standing, Standing::Stale(_)))?
        {
            (path, Standing::Shadowing(remedy)) => Some((path, remedy)),
            _ => None,
        }
    }
}

fn plugin_state(
    target: &Generation,
    path: &Path,
    found: &mut Result<Option<Entry>>,
    claim: &Claim,
    seen: &Observation,
) -> FileState {
    let state = compare(target, &target.files[path], found);
    let is_theirs = matches!(found, Ok(Some(entry)) if !claim.holds_ours(Some(entry)));
    if !state.is_drift() || !is_theirs || !target.shares(path) {
        return state;
    }
    match seen.working.get(path) {
        Some(Ok(true)) => FileState::Kept,
        Some(Err(error)) => {
            *found = Err(error.clone());
            FileState::Unreadable
        }
        _ => state,
    }
}

fn compare(target: &Generation, file: &File, found: &Result<Option<Entry>>) -> FileState {
    let found = match found {
        Err(_) => return FileState::Unreadable,
        Ok(None) => return FileState::Missing,
        Ok(Some(found)) => found,
    };
    match found.form {
        Form::Unreadable => FileState::Unreadable,
        Form::Oversized => FileState::Modified,
        Form::File(digest) if digest != file.sha256 => FileState::Modified,
        Form::File(_) if found.mode != file.mode => FileState::WrongMode,
        Form::File(_) if found.uid != target.uid => FileState::WrongOwner,
        Form::File(_) => FileState::Ok,
        _ => FileState::WrongType,
    }
}

/// Whether the file at `path` is our config, whatever its formatting and its chained entries.
fn means(config: &Config, target: &Generation, path: &Path, seen: &Observation) -> bool {
    let own_part = |live| chain::split(live, Some(&config.network), &target.rules.keep_chained).0;
    seen.config(path)
        .is_some_and(|live| own_part(live) == *config.network)
}

fn config_state(
    target: &Generation,
    file: &File,
    found: &Result<Option<Entry>>,
    means_ours: bool,
) -> FileState {
    let Ok(Some(Entry {
        form: Form::File(_),
        mode,
        ..
    })) = found
    else {
        return compare(target, file, found);
    };

    // A mesh rewrites the file with a mode of its own, so only a mode that lets others choose what
    // root runs counts as drift.
    let is_newly_writable = mode & !file.mode & 0o022 != 0;
    match (means_ours, is_newly_writable) {
        (false, _) => FileState::Modified,
        (true, true) => FileState::WrongMode,
        (true, false) => FileState::Ok,
    }
}

fn standings(target: &Generation, claims: &Claims, seen: &Observation) -> Vec<(PathBuf, Standing)> {
    let Some((path, conflist)) = target.conflist() else {
        return Vec::new();
    };
    let is_installed = |name: &str| {
        target.plugin_named(name).is_some()
            || !matches!(seen.program(&target.bin_dir.join(name)), Ok(None))
    };
    // Once it has been given up, a file is ours only while it is untouched or still our network.
    let was_ours = |file: &ConfigFile| match claims.of(&file.path) {
        Claim::Guarded(..) => true,
        claim @ Claim::Unguarded(..) => {
            seen.entry(&file.path)
                .is_ok_and(|found| claim.holds_ours(found.as_ref()))
                || file
                    .valid()
                    .is_some_and(|other| other.name() == conflist.network.name())
        }
        _ => false,
    };
    let judge = Judge {
        name: &base_name(path),
        config: &conflist.network,
        rules: &target.rules,
        is_installed: &is_installed,
        was_ours: &was_ours,
    };

    let files: Vec<&ConfigFile> = seen.load_order(&target.conf_dir).collect();
    let mut standings = Vec::new();
    for (file, standing) in files.iter().zip(judge.standings(&files)) {
        let standing = match standing {
            _ if target.files.contains_key(&file.path) => Standing::Ours,
            Standing::Stale(_) | Standing::Shadowing(_) if target.waits_for.is_some() => {
                Standing::Behind
            }
            standing => standing,
        };
        standings.push((file.path.clone(), standing));
    }
    standings
}
