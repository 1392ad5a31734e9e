//! Which retired configs a rollback brings back.
//!
//! A rollback of our first publication, or of our first conflist, brings back the configs that made
//! way for it, at once or in a later run. Those that were retired earlier come back only if the
//! node would otherwise have no config, since they might sort ahead of the one that its pods use.
//! Further networks are no substitute for the conflist that goes.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use super::builder::PlanBuilder;
use crate::cni::LOOPBACK;
use crate::state::{BackupKind, Claim, Operation, Original, Role};
use crate::sys::{Result, base_name, is_config_name, parent};

/// Notes in the target of such a publication what makes way for it, and what had gone before.
pub fn note(builder: &mut PlanBuilder<'_>) {
    let is_config = |path: &Path| is_config_in(&builder.target.conf_dir, path);
    let replaced = builder
        .steps()
        .iter()
        .filter(|step| step.before.is_some())
        .map(|step| (&step.path, step.backup));
    let adopted = builder
        .change
        .adopted
        .iter()
        .map(|taking| (&taking.path, Some(taking.backup)));
    let owed = replaced
        .chain(adopted)
        .filter(|(path, backup)| backup.is_some_and(BackupKind::is_owed) && is_config(path));
    let displaced: BTreeSet<PathBuf> = owed.map(|(path, _)| path.clone()).collect();

    let earlier = builder
        .input
        .claims()
        .iter()
        .filter(|(path, claim)| is_config(path) && holds_a_file(claim));
    builder.target.retired_earlier = earlier.map(|(path, _)| path.clone()).collect();
    builder.target.displaced = displaced;
}

/// Returns the paths that get back what stood there, which may be nothing. `leaving` are our
/// configs that go.
pub fn returning_configs(
    builder: &PlanBuilder<'_>,
    leaving: &BTreeSet<PathBuf>,
) -> Result<BTreeSet<PathBuf>> {
    let (input, target) = (builder.input, &builder.target);
    let Some(current) = input.current() else {
        return Ok(BTreeSet::new());
    };
    let keeps_publishing = target.has_configs() && target.conf_dir == current.conf_dir;
    let keeps_only_networks =
        keeps_publishing && current.conflist().is_some() && target.conflist().is_none();
    if builder.operation != Operation::Rollback || (keeps_publishing && !keeps_only_networks) {
        return Ok(BTreeSet::new());
    }

    let keeps_ours = (target.has_configs() && !keeps_only_networks)
        || keeps_a_leftover(builder, &current.conf_dir)?;
    let loses_ours = !leaving.is_empty() && !target.is_empty() && !keeps_ours;
    if keeps_only_networks && !loses_ours {
        return Ok(BTreeSet::new());
    }

    let (mut returning, mut earlier) = (BTreeSet::new(), BTreeSet::new());
    for (path, claim) in input.claims().iter() {
        let is_network = target.files.contains_key(path) || builder.is_dropped_network(path);
        let is_due = loses_ours || current.displaced.contains(path);
        if !is_due || !is_config_in(&current.conf_dir, path) || (keeps_only_networks && is_network)
        {
            continue;
        }
        let is_ours = matches!(claim, Claim::Guarded(..)) || leaving.contains(path);
        if !is_ours && input.snapshot.entry(path)?.is_some() {
            continue;
        }

        let is_earlier =
            current.retired_earlier.contains(path) && !current.displaced.contains(path);
        if is_earlier && holds_a_file(claim) {
            earlier.insert(path.clone());
        } else {
            returning.insert(path.clone());
        }
    }

    let brings_a_config = returning
        .iter()
        .any(|path| holds_a_file(input.claims().of(path)));
    if loses_ours
        && !brings_a_config
        && !keeps_a_foreign_config(builder, &current.conf_dir, leaving)?
    {
        returning.extend(earlier);
    }
    Ok(returning)
}

fn is_config_in(conf_dir: &Path, path: &Path) -> bool {
    parent(path) == conf_dir && is_config_name(&base_name(path))
}

/// Where nothing stood before, giving the path back only ends our claim to it.
fn holds_a_file(claim: &Claim) -> bool {
    claim
        .latest()
        .is_some_and(|(_, original)| *original != Original::Vacant)
}

/// A conflist that the target gave up with --no-conflist is its config still.
fn keeps_a_leftover(builder: &PlanBuilder<'_>, conf_dir: &Path) -> Result<bool> {
    for (path, ours) in &builder.target.leftovers {
        let is_config = ours.role == Role::Config && parent(path) == conf_dir;
        if is_config && builder.input.snapshot.entry(path)?.is_some() {
            return Ok(true);
        }
    }
    Ok(false)
}

/// One with only `loopback` gives a pod no network.
fn keeps_a_foreign_config(
    builder: &PlanBuilder<'_>,
    conf_dir: &Path,
    leaving: &BTreeSet<PathBuf>,
) -> Result<bool> {
    let files = builder.input.snapshot.load_order(conf_dir)?;
    builder.input.snapshot.check_all_read()?;

    let is_ours = |path: &Path| leaving.contains(path) || builder.target.files.contains_key(path);
    let mut configs = files
        .iter()
        .filter(|file| !is_ours(&file.path))
        .filter_map(|file| file.valid());
    Ok(configs.any(|config| config.types().any(|plugin| plugin != LOOPBACK)))
}
