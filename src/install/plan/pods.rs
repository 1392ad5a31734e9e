//! Objects to changes that would harm running pods.

use std::path::Path;
use std::sync::Arc;

use super::builder::PlanBuilder;
use crate::cni::{Multus, NetworkConfig};
use crate::node::{self, Analysis, Chain, RESULTS_DIR};
use crate::state::{Action, Role, Step};
use crate::sys::{Error, ErrorKind, Result, parent};

type NetworkWithPods = Arc<NetworkConfig>;

pub fn objection(builder: &PlanBuilder<'_>) -> Result<Option<Error>> {
    let snapshot = builder.input.snapshot;
    for (old, new) in successions(builder)? {
        if !node::share_leases(snapshot, &old, &new) {
            let count = node::leases(snapshot, &old)?.len();
            if count > 0 {
                return Ok(Some(forgets_leases(&old, &new, count)));
            }
        }
    }

    let after = builder.analysis_after();
    for network in leaving(builder) {
        let count = node::count_pods_on(snapshot, &network)?;
        if count > 0 && !can_be_torn_down(&after, &network)? {
            return Ok(Some(in_use(&network, count, "it")));
        }
    }
    for (network, plugin) in losing_a_plugin(builder, &after)? {
        let count = node::count_pods_on(snapshot, &network)?;
        if count > 0 {
            return Ok(Some(in_use(
                &network,
                count,
                &format!("the plugin {plugin}"),
            )));
        }
    }
    needed_by_multus(builder, &after)
}

/// Objects if the plan removes a config that Multus opens for each pod. A conflist that only gets
/// another name is no such case: Multus cannot move on to that before it is there.
fn needed_by_multus(builder: &PlanBuilder<'_>, after: &Analysis) -> Result<Option<Error>> {
    let is_renamed = |path: &Path| {
        let old = builder
            .input
            .current()
            .and_then(|current| current.conflist());
        builder.target.conflist().is_some() && old.is_some_and(|(old, _)| old == path)
    };
    for step in builder.steps() {
        if step.role != Role::Config || step.action != Action::Remove || is_renamed(&step.path) {
            continue;
        }
        let going = builder.input.snapshot.config(&step.path);
        let remaining = after.snapshot.load_order(parent(&step.path))?;
        let has_namesake = |name: &str| {
            let mut configs = remaining.iter().filter_map(|file| file.valid());
            configs.any(|config| config.name() == name)
        };
        let lost_network = going
            .valid()
            .map(|config| config.name())
            .filter(|name| !has_namesake(name));

        for front in &after.loaded_configs()?.loaded {
            if let Some(multus) = front.valid().and_then(|config| Multus::of(config))
                && after.is_installed(multus.plugin())
                && (multus.refers_to_file(&going.name())
                    || lost_network.is_some_and(|name| multus.refers_to_network(name)))
            {
                let message = format!(
                    "Multus, by {}, needs {} to set up and tear down each pod",
                    front.path.display(),
                    going.name()
                );
                let objection = Error::new(ErrorKind::NetworkInUse, message)
                    .remedy("remove Multus first, or have it use another config")
                    .bypass("pass --force");
                return Ok(Some(objection));
            }
        }
    }
    Ok(None)
}

/// Each config that pods may be on, with the one that takes its place.
fn successions(builder: &PlanBuilder<'_>) -> Result<Vec<(NetworkWithPods, NetworkWithPods)>> {
    let snapshot = builder.input.snapshot;
    let mut pairs = Vec::new();
    for (path, new) in builder.target.configs() {
        let published = builder.input.published();
        let recorded = published.and_then(|published| published.predecessor_of(path, new));
        let mut old: Vec<NetworkWithPods> = recorded
            .iter()
            .map(|predecessor| predecessor.1.network.clone())
            .collect();
        let keeps_its_leases = old
            .iter()
            .any(|old| node::share_leases(snapshot, old, &new.network));

        // Pods may be on any config of this name, and on any of flannel's if our conflist is.
        // One that already stands beside ours holds up only the change that retires it.
        let is_flannels = new.is_conflist && new.network.flannel().is_some();
        for file in snapshot.load_order(&builder.target.conf_dir)? {
            let Some(other) = file.valid() else { continue };
            let is_same_network =
                other.name() == new.network.name() || (is_flannels && other.flannel().is_some());
            let is_retired = builder
                .step_at(&file.path)
                .is_some_and(|step| step.action == Action::Retire);
            if is_same_network && (is_retired || !keeps_its_leases) {
                old.push(other.clone());
            }
        }
        if recorded.is_none() && !new.is_conflist {
            old.extend(snapshot.config(path).valid().cloned());
        }
        pairs.extend(old.into_iter().map(|old| (old, new.network.clone())));
    }
    Ok(pairs)
}

/// The networks whose configs the plan takes away, other than by retiring them.
fn leaving(builder: &PlanBuilder<'_>) -> Vec<NetworkWithPods> {
    let mut networks = Vec::new();
    for step in builder.steps() {
        if step.role == Role::Config && matches!(step.action, Action::Remove | Action::Restore) {
            networks.extend(builder.input.snapshot.config(&step.path).valid().cloned());
        }
    }

    // Pods stay attached to a recorded network even while its file is missing.
    let target = &builder.target;
    for (path, config) in builder
        .input
        .published()
        .iter()
        .flat_map(|published| published.configs())
    {
        let has_successor = config.is_conflist && target.conflist().is_some();
        if !has_successor
            && !target.files.contains_key(path)
            && !target.leftovers.contains_key(path)
        {
            networks.push(config.network.clone());
        }
    }
    networks
}

/// The networks whose configs stay or come back, each with a plugin that the plan takes from it.
fn losing_a_plugin(
    builder: &PlanBuilder<'_>,
    after: &Analysis,
) -> Result<Vec<(NetworkWithPods, String)>> {
    if !builder.steps().iter().any(Step::removes_a_plugin) {
        return Ok(Vec::new());
    }
    let mut losses = Vec::new();
    for file in &after.loaded_configs()?.files {
        let Some(Chain { config, .. }) = node::chain_with_all_drop_ins(&after.snapshot, file)?
        else {
            continue;
        };
        for need in config.required_plugins() {
            if builder.before.plugin(&need.name)?.is_some() && after.plugin(&need.name)?.is_none() {
                losses.push((config.clone(), need.name));
            }
        }
    }
    Ok(losses)
}

/// Whether a config remains for the pods of `network`: one with the same leases and the same kind
/// of chain, whose plugins are all there.
fn can_be_torn_down(after: &Analysis, network: &NetworkConfig) -> Result<bool> {
    let snapshot = &after.snapshot;
    let has_plugin = |name: &str| matches!(after.plugin_for_our_configs(name), Ok(Some(_)));
    let serves = |other: &NetworkWithPods| {
        other.types().next() == network.types().next()
            && node::share_leases(snapshot, other, network)
            && other
                .required_plugins()
                .iter()
                .all(|need| has_plugin(&need.name))
    };
    let files = snapshot.load_order(&after.conf_dir)?;
    Ok(files.iter().filter_map(|file| file.valid()).any(serves))
}

fn forgets_leases(old: &NetworkConfig, new: &NetworkConfig, count: usize) -> Error {
    let (from, to) = (old.name(), new.name());
    let (change, setting) = if from == to {
        let dir = node::lease_dir(new);
        (
            format!("moving the leases of {from:?} to {}", dir.display()),
            "ipam.dataDir",
        )
    } else {
        (
            format!("renaming the network from {from:?} to {to:?}"),
            "the name",
        )
    };
    let message = format!("{change} would hand out the addresses of running pods again");
    Error::new(ErrorKind::NetworkInUse, message)
        .detail(format!(
            "{} holds {count} lease(s)",
            node::lease_dir(old).display()
        ))
        .remedy(format!("keep {setting}, or drain the node first"))
        .bypass("pass --force")
}

fn in_use(network: &NetworkConfig, count: usize, lost: &str) -> Error {
    let name = network.name();
    let message = format!(
        "{count} pod(s) are attached to the network {name:?}, and could not be torn down without {lost}"
    );
    Error::new(ErrorKind::NetworkInUse, message)
        .detail(format!(
            "see the runtime's cache, usually {RESULTS_DIR}, and {}",
            node::lease_dir(network).display()
        ))
        .remedy("drain the node first")
        .bypass("pass --force")
}
