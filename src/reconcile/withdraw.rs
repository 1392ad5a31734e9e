//! Plans for files that were ours and are no longer declared: left, removed, or given back.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use super::Node;
use super::plan::{Plan, own_text};
use crate::cni::config::NetworkConfig;
use crate::cni::directory;
use crate::durable::parent;
use crate::error::Result;
use crate::root::base_name;
use crate::state::entry::Entry;
use crate::state::intent::{Action, Operation, Released, Step};
use crate::state::record::{Generation, Owned, Role};
use crate::text;
use crate::warning::{Concern, Warning};

/// Adds the steps, and narrows the target's leftovers to the files that really stay.
pub fn plan(node: &Node, plan: &mut Plan, current: Option<&Generation>) -> Result<()> {
    let Some(current) = current else {
        let declared = plan.target().declared();
        plan.record.current.leftovers.retain(|path, _| !declared.contains_key(path));
        return Ok(());
    };
    let may_stay = std::mem::take(&mut plan.record.current.leftovers);
    let declared = plan.target().declared();
    let mut dropped = current.owned();
    dropped.retain(|path, _| !declared.contains_key(path) && plan.steps.iter().all(|step| step.path != *path));
    if plan.operation == Operation::Restore {
        return restore(node, plan, current, &dropped);
    }
    let (staying, going): (BTreeMap<_, _>, BTreeMap<_, _>) =
        dropped.into_iter().partition(|(path, _)| may_stay.contains_key(path));
    plan.record.current.leftovers = staying;
    let (configs, plugins): (BTreeMap<_, _>, BTreeMap<_, _>) =
        going.into_iter().partition(|(_, owned)| owned.role == Role::Config);
    withdraw_configs(node, plan, current, configs.into_keys().collect())?;
    withdraw_plugins(node, plan, current, plugins)
}

fn withdraw_configs(node: &Node, plan: &mut Plan, current: &Generation, paths: Vec<PathBuf>) -> Result<()> {
    let mut wanted: BTreeMap<PathBuf, Option<Entry>> = paths.into_iter().map(|path| (path, None)).collect();
    // A rollback to a time with no config of ours must not leave the node without any.
    if !wanted.is_empty()
        && plan.operation == Operation::Rollback
        && plan.target().config.is_none()
        && !plan.target().is_empty()
    {
        for (path, original) in node.state.originals().before_us()? {
            if parent(&path) == current.conf_dir && (wanted.contains_key(&path) || node.entry(&path)?.is_none()) {
                plan.released.push(Released(path.clone()));
                wanted.insert(path, original);
            }
        }
    }
    wanted.into_iter().try_for_each(|(path, original)| give_back(node, plan, current, Role::Config, path, original))
}

fn withdraw_plugins(
    node: &Node,
    plan: &mut Plan,
    current: &Generation,
    plugins: BTreeMap<PathBuf, Owned>,
) -> Result<()> {
    if plugins.is_empty() {
        return Ok(());
    }
    let needed = needed_afterwards(node, plan)?;
    let originals = node.state.originals();
    let mut left = Vec::new();
    for (path, owned) in plugins {
        let name = base_name(&path);
        let holds_ours = node.entry(&path)?.and_then(|found| found.digest()) == Some(owned.sha256);
        let original = originals.first(&path)?.map(|original| original.entry);
        // Under --if-missing the same bytes may be the other installer's.
        let is_taken = originals.knows(&path) || !current.rules.if_missing.matches(&name);
        let is_absent = node.root.entry(&path).symlink_metadata().is_err();
        if !(holds_ours || is_absent) || !is_taken {
            continue;
        }
        if holds_ours && (needed.contains(&name) || plan.target().rules.skip.matches(&name)) {
            left.extend(needed.contains(&name).then_some(name));
            plan.record.current.leftovers.insert(path, owned);
            continue;
        }
        plan.released.push(Released(path.clone()));
        give_back(node, plan, current, Role::Plugin, path, original)?;
    }
    if !left.is_empty() {
        plan.warnings.push(Warning::new(
            Concern::PluginLeft,
            format!("left in place, because a remaining config needs them: {}", text::list(left)),
        ));
    }
    Ok(())
}

/// The plugins that the configs will need once the plan's steps are done.
fn needed_afterwards(node: &Node, plan: &Plan) -> Result<BTreeSet<String>> {
    let mut files = directory::load_order(&node.root, &plan.target().conf_dir)?;
    files.retain(|file| plan.steps.iter().all(|step| step.path != file.path));
    let originals = node.state.originals();
    let returning =
        plan.steps.iter().filter(|step| step.role == Role::Config && step.action == Action::Restore).filter_map(
            |step| {
                let [copy, _] = originals.copies(&step.path, step.after.as_ref()?.digest()?);
                Some(NetworkConfig::from_input(&text::read(&copy).ok()?).ok()?.0)
            },
        );
    let configs = files.into_iter().filter_map(|file| file.config.ok()).chain(returning).chain(plan.config());
    Ok(configs.flat_map(|config| config.needs()).map(|need| need.name).collect())
}

/// Returns every path that we took or retired to what stood there before the first install.
fn restore(node: &Node, plan: &mut Plan, current: &Generation, owned: &BTreeMap<PathBuf, Owned>) -> Result<()> {
    let mut wanted = node.state.originals().before_us()?;
    // If the originals were lost, our own files still go.
    for (path, ours) in owned.iter().filter(|(path, _)| !current.rules.if_missing.matches(&base_name(path))) {
        if node.entry(path)?.and_then(|found| found.digest()) == Some(ours.sha256) {
            wanted.entry(path.clone()).or_default();
        }
    }
    for (path, original) in wanted {
        plan.released.push(Released(path.clone()));
        give_back(node, plan, current, role_of(&path), path, original)?;
    }
    Ok(())
}

fn role_of(path: &Path) -> Role {
    if directory::is_config_name(&base_name(path)) { Role::Config } else { Role::Plugin }
}

/// Plans for `path` to hold `original`, or nothing.
fn give_back(
    node: &Node,
    plan: &mut Plan,
    current: &Generation,
    role: Role,
    path: PathBuf,
    original: Option<Entry>,
) -> Result<()> {
    let found = node.entry(&path)?;
    if Entry::satisfies(found.as_ref(), original.as_ref()) {
        return Ok(());
    }
    let holds_ours =
        current.owned().get(&path).is_some_and(|ours| Some(ours.sha256) == found.as_ref().and_then(Entry::digest));
    let action = if original.is_some() { Action::Restore } else { Action::Remove };
    let cause = if plan.operation == Operation::Install { "pruned".into() } else { plan.operation.to_string() };
    let mut step = Step::new(action, role, path, found, original, cause);
    step.text_before = own_text(&step, Some(current));
    step.displaces &= !holds_ours;
    plan.steps.push(step);
    Ok(())
}
