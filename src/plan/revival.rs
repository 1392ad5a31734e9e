//! Which retired configs a rollback brings back.

use std::collections::BTreeSet;
use std::path::PathBuf;

use super::draft::Draft;
use crate::error::Result;
use crate::model::claim::Claim;
use crate::model::generation::Role;
use crate::model::intent::Operation;
use crate::model::names::{base_name, is_config_name, parent};

/// A rollback of our first publication brings back the configs that made way for it. And one to
/// plugins alone must not leave the node with no config, whenever those were retired. Further
/// networks are no substitute for the conflist that it takes away.
pub fn returning_configs(
    draft: &Draft<'_>,
    leaving: &BTreeSet<PathBuf>,
) -> Result<BTreeSet<PathBuf>> {
    let (given, target) = (draft.given, &draft.target);
    let Some(current) = given.current() else {
        return Ok(BTreeSet::new());
    };
    let keeps_publishing = target.has_configs() && target.conf_dir == current.conf_dir;
    let keeps_only_networks =
        keeps_publishing && current.conflist().is_some() && target.conflist().is_none();
    if draft.operation != Operation::Rollback || (keeps_publishing && !keeps_only_networks) {
        return Ok(BTreeSet::new());
    }

    // A conflist that the target gave up with --no-conflist is its config still.
    let mut keeps_a_config = target.has_configs() && !keeps_only_networks;
    for (path, ours) in &target.leftovers {
        let is_config = ours.role == Role::Config && parent(path) == current.conf_dir;
        keeps_a_config |= is_config && given.snapshot.entry(path)?.is_some();
    }

    let wants_all = !leaving.is_empty() && !target.is_empty() && !keeps_a_config;
    let mut returning = BTreeSet::new();
    for (path, claim) in given.claims().iter() {
        let is_config = parent(path) == current.conf_dir && is_config_name(&base_name(path));
        if !is_config || !(wants_all || current.displaced.contains(path)) {
            continue;
        }
        let is_network = target.files.contains_key(path) || draft.is_dropped_network(path);
        if keeps_only_networks && (is_network || !wants_all) {
            continue;
        }
        if matches!(claim, Claim::Guarded(..))
            || leaving.contains(path)
            || given.snapshot.entry(path)?.is_none()
        {
            returning.insert(path.clone());
        }
    }
    Ok(returning)
}
