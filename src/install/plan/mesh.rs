//! The entries that a service mesh has chained into our configs. They outlive each rewrite.

use std::path::Path;

use super::builder::PlanBuilder;
use crate::cni::{self, MeshEntry, plugin_type};
use crate::state::DeclaredConfig;
use crate::sys::{Result, WarningKind};

/// The entries that the config at `path` carries afterwards.
pub fn entries_for(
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

pub fn warn_of_missing_plugins(draft: &mut PlanBuilder<'_>, entries: &[MeshEntry]) {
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
