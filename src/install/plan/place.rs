//! The steps that put our files in place, and retire stale configs.

use std::path::Path;
use std::sync::Arc;

use super::builder::{PathChange, PlanBuilder};
use super::mesh;
use super::ownership::{FoundAtPath, Want};
use crate::cni::{self, NetworkConfig};
use crate::install::drift::{ComparedFile, FileState};
use crate::state::{Entry, Role, StepCause};
use crate::sys::{Digest, Result, base_name};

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
        let chained = mesh::entries_for(draft, &path, &config)?;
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
            mesh::warn_of_missing_plugins(draft, &chained);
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
