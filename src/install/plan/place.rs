//! The steps that put our files in place, and retire stale configs.

use std::path::Path;
use std::sync::Arc;

use super::builder::{PathChange, PlanBuilder};
use super::ownership::{FoundAtPath, Want};
use crate::cni::{self, MeshEntry, NetworkConfig, plugin_type};
use crate::install::drift::{ComparedFile, FileState};
use crate::state::{DeclaredConfig, Entry, Role, StepCause};
use crate::sys::{Digest, Result, WarningKind, base_name};

/// A file that could not be looked at gets no step.
pub fn plugins(draft: &mut PlanBuilder<'_>) {
    for (path, ComparedFile { found, state }) in draft.drift.files.clone() {
        let is_given_back = draft.change.released.contains_key(&path);
        let is_plugin = draft.target.files[&path].role() == Role::Plugin;
        if is_plugin
            && !is_given_back
            && let Ok(found) = found
        {
            place(draft, &path, found, state, None);
        }
    }
}

/// With `sets_mode`, the declared mode is set even where another one is no drift.
pub fn configs(draft: &mut PlanBuilder<'_>, sets_mode: bool) -> Result<()> {
    if !draft.target.publishes() {
        return Ok(());
    }
    for (path, ComparedFile { found, state }) in draft.drift.files.clone() {
        let (Ok(found), Some(config)) = (found, draft.target.files[&path].config().cloned()) else {
            continue;
        };
        let chained = entries_for(draft, &path, &config)?;
        let merged = cni::merge_mesh_entries(&config.network, &chained);
        let state = match state {
            FileState::Ok => compare_strictly(draft, &path, found.as_ref(), &merged, sets_mode),
            drift => drift,
        };

        if config.is_conflist {
            let keep_chained = &draft.target.rules.keep_chained;
            draft.change.chained =
                Some(cni::split_mesh_entries(&merged, Some(&config.network), keep_chained).1);
        }
        if state.is_drift() {
            warn_of_missing_plugins(draft, &chained);
        }
        let is_as_declared = chained.is_empty() || !state.is_drift();
        let text = if is_as_declared {
            config.text
        } else {
            merged.render().into()
        };
        place(draft, &path, found, state, Some(text));
        draft.published.insert(path, Arc::new(merged));
    }
    Ok(())
}

/// The survey lets be what a mesh may have done to a config. But an entry that we declared and now
/// drop only looks like a mesh's, and a mode that is newly asked for must be set.
fn compare_strictly(
    draft: &PlanBuilder<'_>,
    path: &Path,
    found: Option<&Entry>,
    merged: &NetworkConfig,
    sets_mode: bool,
) -> FileState {
    let live = draft.input.snapshot.config(path);
    if live
        .valid()
        .is_some_and(|live| live.plugins.len() != merged.plugins.len())
    {
        return FileState::Modified;
    }

    let mode = draft.target.files[path].mode;
    let recorded = draft.input.published().and_then(|it| it.files.get(path));
    let is_new_mode = sets_mode || recorded.is_none_or(|recorded| recorded.mode != mode);
    if is_new_mode && found.is_some_and(|found| found.mode != mode) {
        FileState::WrongMode
    } else {
        FileState::Ok
    }
}

fn place(
    draft: &mut PlanBuilder<'_>,
    path: &Path,
    before: Option<Entry>,
    state: FileState,
    text: Option<Arc<str>>,
) {
    let (file, claim) = (&draft.target.files[path], draft.input.claims().of(path));
    let recorded = draft
        .input
        .current()
        .and_then(|current| current.files.get(path));
    let is_repair = claim.ours().is_some_and(|ours| ours.sha256 == file.sha256)
        && recorded.is_none_or(|recorded| recorded.mode == file.mode);
    let found = match state {
        FileState::Kept => FoundAtPath::Usable,
        _ => FoundAtPath::of(claim, before.as_ref(), state == FileState::Ok),
    };

    let sha256 = text
        .as_ref()
        .map_or(file.sha256, |text| Digest::of(text.as_bytes()));
    let wish = PathChange {
        want: if draft.target.shares(path) {
            Want::Shared
        } else {
            Want::Declared
        },
        role: file.role(),
        path,
        before,
        after: Some(Entry::file(sha256, file.mode, draft.target.uid)),
        text,
        cause: if is_repair {
            StepCause::Other(state.to_string())
        } else {
            StepCause::Declared
        },
    };
    draft.settle(wish, found);
}

pub fn retirements(draft: &mut PlanBuilder<'_>) {
    let given = draft.input;
    let listing = given.claims().listings.get(&draft.target.conf_dir);
    let is_first = draft.is_first_publication();
    // With the record lost, a publication only looks like the first.
    let is_surely_first = is_first && (given.record().is_some() || given.claims().is_empty());
    let is_first_conflist = draft.is_first_conflist();

    let stale: Vec<_> = draft
        .drift
        .stale()
        .map(|(path, reason)| (path.clone(), reason))
        .collect();
    for (path, reason) in stale {
        // A file is judged stale only once it has been read, so its entry is known.
        let Ok(Some(entry)) = given.snapshot.entry(&path) else {
            continue;
        };
        if draft.is_dropped_network(&path) {
            continue;
        }
        let found = FoundAtPath::of(given.claims().of(&path), Some(&entry), false);
        let wish = PathChange {
            want: Want::Retired {
                is_old: listing.map_or(is_first, |names| names.contains(&base_name(&path))),
                is_first_publication: is_surely_first || is_first_conflist,
            },
            role: Role::Config,
            path: &path,
            before: Some(entry),
            after: None,
            text: None,
            cause: StepCause::Other(reason.to_string()),
        };
        draft.settle(wish, found);
    }
}

/// The entries that the config at `path` carries afterwards.
fn entries_for(
    draft: &PlanBuilder<'_>,
    path: &Path,
    config: &DeclaredConfig,
) -> Result<Vec<MeshEntry>> {
    let mut entries = match live_entries(draft, path, config) {
        Some(entries) => entries,
        None if config.is_conflist && !starts_afresh(draft) => remembered_entries(draft)?,
        None => Vec::new(),
    };
    let is_declared = |entry: &MeshEntry| {
        config
            .network
            .types()
            .any(|it| it == plugin_type(&entry.entry))
    };
    entries.retain(|entry| !is_declared(entry));
    Ok(entries)
}

/// Those of the file that `config` follows, unless that is missing or no longer ours.
fn live_entries(
    draft: &PlanBuilder<'_>,
    path: &Path,
    config: &DeclaredConfig,
) -> Option<Vec<MeshEntry>> {
    let recorded = draft
        .input
        .published()
        .and_then(|it| it.predecessor_of(path, config));
    let (live_path, declared) = recorded.unwrap_or((path, config));
    let live = draft.input.snapshot.config(live_path);
    cni::mesh_entries_on(
        live.valid()?,
        &declared.network,
        &draft.target.rules.keep_chained,
    )
}

/// After a restore, only a rollback brings the entries back. Its generation has a number already.
fn starts_afresh(draft: &PlanBuilder<'_>) -> bool {
    draft
        .input
        .current()
        .is_some_and(|current| current.is_restored)
        && draft.target.number == 0
}

/// Those that our conflist had when it was last seen, and whose plugins are still there.
fn remembered_entries(draft: &PlanBuilder<'_>) -> Result<Vec<MeshEntry>> {
    let mut entries = draft.input.snapshot.chained()?.to_vec();
    entries.retain(|entry| has_plugin(draft, entry));
    Ok(entries)
}

fn has_plugin(draft: &PlanBuilder<'_>, entry: &MeshEntry) -> bool {
    draft.before.is_installed(plugin_type(&entry.entry))
}

fn warn_of_missing_plugins(draft: &mut PlanBuilder<'_>, entries: &[MeshEntry]) {
    for entry in entries {
        if !has_plugin(draft, entry) {
            let (name, bin_dir) = (plugin_type(&entry.entry), draft.target.bin_dir.display());
            let message =
                format!("{name} is chained into our conflist, but its plugin is not in {bin_dir}");
            draft.warn(WarningKind::ChainedPluginMissing, message);
        }
    }
}

/// Notes the entries of a conflist that is about to go, for a rollback to bring back.
pub fn remember_entries(draft: &mut PlanBuilder<'_>) {
    if draft.change.chained.is_none()
        && let Some(current) = draft.input.current()
        && let Some((path, conflist)) = current.published_conflist()
        && let Some(live) = draft.input.snapshot.config(path).valid()
    {
        draft.change.chained =
            cni::mesh_entries_on(live, &conflist.network, &current.rules.keep_chained);
    }
}
