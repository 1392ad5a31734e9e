//! Adds the steps that put our files in place and retire stale configs.
//!
//! A service mesh may have chained entries of its own into our configs. Those mesh entries are
//! carried over each time we rewrite a config.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use super::builder::PlanBuilder;
use super::paths::Want;
use super::withdraw::Returns;
use crate::cni::{self, MeshEntry, NetworkConfig, plugin_type};
use crate::install::drift::{ComparedFile, FileState};
use crate::state::{DeclaredConfig, Entry, Operation, Role, StepCause};
use crate::sys::{Digest, Result, WarningKind};

/// Plans each declared plugin. A file that could not be inspected gets no step, nor does a path
/// that the plan already gives back to another installer.
pub fn place_plugins(builder: &mut PlanBuilder<'_>, returns: &Returns) {
    for (path, ComparedFile { found, state }) in builder.drift.files.clone() {
        let is_given_back = returns.contains_key(&path);
        let is_plugin = builder.target.files[&path].role() == Role::Plugin;
        let is_ours_to_place = is_plugin && !is_given_back;
        if is_ours_to_place && let Ok(found) = found {
            place_file(builder, &path, found, state, None);
        }
    }
}

/// Plans each declared config, with its mesh entries merged in, unless the configs still wait. With
/// `sets_mode`, the declared mode is set even where another mode is no drift.
pub fn place_configs(builder: &mut PlanBuilder<'_>, sets_mode: bool) -> Result<()> {
    if !builder.target.has_published_configs() {
        return Ok(());
    }
    for (path, ComparedFile { found, state }) in builder.drift.files.clone() {
        let (Ok(found), Some(config)) = (found, builder.target.files[&path].config().cloned())
        else {
            continue;
        };
        let chained = mesh_entries_for(builder, &path, &config)?;
        let merged = cni::merge_mesh_entries(&config.network, &chained);
        let state = match state {
            FileState::Ok => compare_strictly(builder, &path, found.as_ref(), &merged, sets_mode),
            drift => drift,
        };

        if config.is_conflist {
            let keep_chained = &builder.target.rules.keep_chained;
            builder.change.mesh_entries =
                Some(cni::split_mesh_entries(&merged, Some(&config.network), keep_chained).1);
        }
        if state.is_drift() {
            warn_of_missing_plugins(builder, &chained);
        }
        let is_as_declared = chained.is_empty() || !state.is_drift();
        let text = if is_as_declared {
            config.text
        } else {
            merged.render().into()
        };
        place_file(builder, &path, found, state, Some(text));
        builder.published.insert(path, Arc::new(merged));
    }
    Ok(())
}

/// Compares a config again that `Drift` has found to be in order, and returns its state.
///
/// `Drift` tolerates the extra entries and the mode that a mesh may have given the file. But an
/// entry that we used to declare and now drop only looks like a mesh's, and a mode that is newly
/// asked for must be set.
fn compare_strictly(
    builder: &PlanBuilder<'_>,
    path: &Path,
    found: Option<&Entry>,
    merged: &NetworkConfig,
    sets_mode: bool,
) -> FileState {
    let live = builder.input.snapshot.config(path);
    if live
        .valid()
        .is_some_and(|live| live.plugins.len() != merged.plugins.len())
    {
        return FileState::Modified;
    }

    let mode = builder.target.files[path].mode;
    let recorded = builder
        .input
        .published()
        .and_then(|published| published.files.get(path));
    let is_new_mode = sets_mode || recorded.is_none_or(|recorded| recorded.mode != mode);
    if is_new_mode && found.is_some_and(|found| found.mode != mode) {
        FileState::WrongMode
    } else {
        FileState::Ok
    }
}

/// Plans the declared file at `path`, where `before` is now. `text` is what a config is written
/// with, and is `None` for a plugin.
fn place_file(
    builder: &mut PlanBuilder<'_>,
    path: &Path,
    before: Option<Entry>,
    state: FileState,
    text: Option<Arc<str>>,
) {
    let (file, claim) = (&builder.target.files[path], builder.input.claims().of(path));
    let recorded = builder
        .input
        .current()
        .and_then(|current| current.files.get(path));
    let is_repair = claim.ours().is_some_and(|ours| ours.sha256 == file.sha256)
        && recorded.is_none_or(|recorded| recorded.mode == file.mode);
    let cause = if is_repair {
        StepCause::Other(state.to_string())
    } else {
        StepCause::Declared
    };
    let sha256 = text
        .as_ref()
        .map_or(file.sha256, |text| Digest::of(text.as_bytes()));
    let ours = Entry::file(sha256, file.mode, builder.target.uid);
    let is_shared = builder.target.accepts_other_copy(path);
    let is_foreign = claim.ours().is_none();

    if state.is_drift() {
        builder.plan_path(file.role(), path, before, Want::Ours(ours, text), cause);
    } else if !is_shared {
        builder.adopt(path, before);
    } else if is_foreign && builder.input.claims().first(path).is_some() {
        // The other installer's copy stays. Should ours ever stand in for it, that displaces
        // nothing, and least of all an original that `remove` once took out.
        builder.target.displaced.insert(path.into(), None);
    }
}

/// Plans the retirement of each stale config. A further network that we have dropped is left to
/// `withdraw.rs`.
pub fn retire_stale_configs(builder: &mut PlanBuilder<'_>, returns: &Returns) {
    let input = builder.input;
    let stale: Vec<_> = builder
        .drift
        .stale()
        .map(|(path, reason)| (path.clone(), reason))
        .collect();
    for (path, reason) in stale {
        // A file is judged stale only once it has been read, so its entry is known.
        let Ok(Some(entry)) = input.snapshot.entry(&path) else {
            continue;
        };
        let gets_a_saved_file = returns
            .get(&path)
            .is_some_and(|saved| saved.entry().is_some());
        if !gets_a_saved_file && !builder.is_dropped_network(&path) {
            let cause = StepCause::Other(reason.to_string());
            builder.plan_path(Role::Config, &path, Some(entry), Want::Retired, cause);
        }
    }
}

/// Adds the steps for the plugins that `remove` names, whoever wrote them. A file that could not be
/// looked at gets no step.
///
/// Only a rollback or a restore brings such a plugin back. Dropping the setting and a plain
/// uninstall do not, since it may well be vulnerable.
pub fn remove_unwanted_plugins(builder: &mut PlanBuilder<'_>) {
    let mut unwanted = BTreeMap::new();
    // A plugin of ours that is missing already is given up all the same.
    for (path, _) in builder.input.claims().owned() {
        if builder.target.removes(path) && !builder.drift.unwanted.contains_key(path) {
            unwanted.insert(path.clone(), None);
        }
    }
    for (path, found) in builder.drift.unwanted.clone() {
        unwanted.extend(found.ok().map(|entry| (path, Some(entry))));
    }
    for (path, found) in unwanted {
        let cause = StepCause::Other(FileState::Unwanted.to_string());
        builder.plan_path(Role::Plugin, &path, found, Want::Nothing, cause);
    }
}

/// Returns the mesh entries that the config at `path` is to carry. They come from the live file or,
/// for a conflist that is missing or overwritten, from the state dir. An entry whose plugin type
/// `config` declares itself is left out.
fn mesh_entries_for(
    builder: &PlanBuilder<'_>,
    path: &Path,
    config: &DeclaredConfig,
) -> Result<Vec<MeshEntry>> {
    let mut entries = match live_mesh_entries(builder, path, config) {
        Some(entries) if !entries.is_empty() || !undoes_restore_of(builder, path) => entries,
        _ if config.is_conflist && !starts_afresh(builder) => remembered_mesh_entries(builder)?,
        _ => Vec::new(),
    };
    let is_declared = |entry: &MeshEntry| {
        config
            .network
            .types()
            .any(|plugin| plugin == plugin_type(&entry.entry))
    };
    entries.retain(|entry| !is_declared(entry));
    Ok(entries)
}

/// Returns the mesh entries in the file that `config` takes over from, or `None` if that file is
/// missing or no longer holds our config.
fn live_mesh_entries(
    builder: &PlanBuilder<'_>,
    path: &Path,
    config: &DeclaredConfig,
) -> Option<Vec<MeshEntry>> {
    let recorded = builder
        .input
        .published()
        .and_then(|published| published.predecessor_of(path, config));
    let (live_path, declared) = recorded.unwrap_or((path, config));
    let live = builder.input.snapshot.config(live_path);
    cni::mesh_entries_on(
        live.valid()?,
        &declared.network,
        &builder.target.rules.keep_chained,
    )
}

/// Returns true if this plan undoes a change that put the first original back at `path`. That file
/// may equal our config, but says nothing about the mesh entries that ours had.
fn undoes_restore_of(builder: &PlanBuilder<'_>, path: &Path) -> bool {
    builder.input.published().is_none() && builder.takes_first_again(path)
}

/// Returns true if this is a new install on a node that has all its originals back. The remembered
/// mesh entries are then out of date. Only a rollback brings them back to such a node.
fn starts_afresh(builder: &PlanBuilder<'_>) -> bool {
    let is_restored = builder.input.current().is_some() && builder.input.claims().firsts.is_empty();
    is_restored && builder.operation != Operation::Rollback
}

/// Returns the mesh entries that our conflist had when it was last seen, except for those whose
/// plugins are gone.
fn remembered_mesh_entries(builder: &PlanBuilder<'_>) -> Result<Vec<MeshEntry>> {
    let mut entries = builder.input.snapshot.mesh_entries()?.to_vec();
    entries.retain(|entry| has_plugin(builder, entry));
    Ok(entries)
}

fn has_plugin(builder: &PlanBuilder<'_>, entry: &MeshEntry) -> bool {
    builder.before.is_installed(plugin_type(&entry.entry))
}

/// Warns of each of these mesh entries whose plugin is not installed.
fn warn_of_missing_plugins(builder: &mut PlanBuilder<'_>, entries: &[MeshEntry]) {
    for entry in entries {
        if !has_plugin(builder, entry) {
            let (name, bin_dir) = (plugin_type(&entry.entry), builder.target.bin_dir.display());
            let message =
                format!("{name} is chained into our conflist, but its plugin is not in {bin_dir}");
            builder.warn(WarningKind::ChainedPluginMissing, message);
        }
    }
}

/// Notes the mesh entries of the published conflist, for a rollback to bring back. This is for a
/// conflist that is about to go: `place_configs` has noted those of a conflist that stays.
pub fn remember_mesh_entries(builder: &mut PlanBuilder<'_>) {
    if builder.change.mesh_entries.is_none()
        && let Some(current) = builder.input.current()
        && let Some((path, conflist)) = current.published_conflist()
        && let Some(live) = builder.input.snapshot.config(path).valid()
    {
        builder.change.mesh_entries =
            cni::mesh_entries_on(live, &conflist.network, &current.rules.keep_chained);
    }
}
