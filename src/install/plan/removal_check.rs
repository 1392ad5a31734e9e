//! Objects where `remove` takes out a plugin that a live config or an attached pod needs.
//!
//! What is live is judged on the node with every step done but the removals. Afterwards it would be
//! too late to ask, since CRI-O passes over a config that lacks a plugin.

use std::collections::BTreeMap;
use std::path::PathBuf;

use super::builder::PlanBuilder;
use super::plugin_users::{self, PluginUse, PluginUser};
use super::runnable;
use crate::node::Analysis;
use crate::state::Step;
use crate::sys::{Error, ErrorKind, Result, base_name};

pub fn check_change(builder: &mut PlanBuilder<'_>) -> Result<()> {
    if builder.target.rules.remove.is_empty() {
        return Ok(());
    }
    let after = builder.analysis_after();
    for (_, config) in builder.target.configs() {
        for need in config.network.required_plugins() {
            if builder.target.rules.remove.matches(&need.name)
                && after.plugin_for_our_configs(&need.name)?.is_none()
            {
                return Err(runnable::removed_plugin_error(&config.origin, &need));
            }
        }
    }

    for objection in objections(builder).into_values() {
        builder.refuse_unless_forced(objection)?;
    }
    Ok(())
}

/// Drops the removals that may not happen, and returns why. The other steps go ahead.
pub fn spare_in_repair(builder: &mut PlanBuilder<'_>) -> BTreeMap<PathBuf, Error> {
    let mut refusals = BTreeMap::new();
    for (path, objection) in objections(builder) {
        if let Err(refusal) = builder.refuse_unless_forced(objection) {
            builder.change.steps.retain(|step| step.path != path);
            refusals.insert(path, refusal);
        }
    }
    refusals
}

/// By the path that must stay. While nobody can tell what is needed, they all must.
fn objections(builder: &mut PlanBuilder<'_>) -> BTreeMap<PathBuf, Error> {
    let (removals, others): (Vec<Step>, Vec<Step>) = builder
        .steps()
        .iter()
        .cloned()
        .partition(|step| builder.is_removal(step));
    if removals.is_empty() {
        return BTreeMap::new();
    }
    let all = std::mem::replace(&mut builder.change.steps, others);
    let spared = builder.analysis_after();
    builder.change.steps = all;

    losses(&removals, &spared, &builder.analysis_after()).unwrap_or_else(|doubt| {
        let doubt = doubt.detail("so nobody knows whether what --remove names is in use");
        removals
            .iter()
            .map(|step| (step.path.clone(), doubt.clone()))
            .collect()
    })
}

fn losses(
    removals: &[Step],
    spared: &Analysis,
    after: &Analysis,
) -> Result<BTreeMap<PathBuf, Error>> {
    let snapshot = &spared.snapshot;
    let live = runnable::readable_live_chains(spared)?;
    let mut objections = BTreeMap::new();
    for plugin_use in plugin_users::of_plugins(spared, &live)? {
        // A copy in another of the runtime's bin dirs takes over.
        let (Some(program), None) = (
            spared.plugin(&plugin_use.need.name)?,
            after.plugin(&plugin_use.need.name)?,
        ) else {
            continue;
        };

        // The plugin may be a link to the file that goes.
        let way = snapshot.symlink_hops(&program.path);
        for step in removals {
            if way.contains(&snapshot.real_entry(&step.path)) {
                objections
                    .entry(step.path.clone())
                    .or_insert_with(|| objection(step, &plugin_use));
            }
        }
    }
    Ok(objections)
}

fn objection(step: &Step, plugin_use: &PluginUse) -> Error {
    let (name, need) = (base_name(&step.path), &plugin_use.need);
    let reason = if name == need.name {
        need.reason.to_string()
    } else {
        format!("{} is a link to it", need.name)
    };
    let error = match &plugin_use.user {
        PluginUser::Config(path) => {
            let message = format!(
                "--remove names {name}, which {} needs ({reason})",
                path.display()
            );
            Error::new(ErrorKind::MissingPlugin, message).remedy(format!(
                "take {name} out of --remove, or first change or delete that config"
            ))
        }
        PluginUser::Pods(network) => {
            let message = format!(
                "--remove names {name}, without which the pods on the network {network:?} could not be torn down ({reason})"
            );
            Error::new(ErrorKind::NetworkInUse, message)
                .remedy("delete those pods or drain the node first")
        }
    };
    error.bypass("pass --force")
}
