//! Objects to changes that would harm running pods.

use super::draft::Draft;
use crate::cni::config::NetworkConfig;
use crate::error::{Error, Kind, Result};
use crate::model::generation::{Generation, Role};
use crate::model::step::Action;
use crate::observe::pods::RESULTS_DIR;
use crate::snapshot::config_file::Pods;

pub fn objection(draft: &Draft<'_>) -> Result<Option<Error>> {
    let pods = &draft.given.seen.pods;
    for (old, new) in renamings(draft) {
        if old.name() != new.name() && pods.leases(old)? > 0 {
            return Ok(Some(renaming(pods, old, new)?));
        }
    }

    let afterwards = draft.networks_afterwards();
    for network in leaving(draft) {
        if !afterwards
            .iter()
            .any(|other| serves_the_pods_of(draft, other, network))
            && pods.on(network)? > 0
        {
            return Ok(Some(in_use(pods, network)?));
        }
    }
    Ok(None)
}

/// Each config that pods may be on, with the one that takes its place.
fn renamings<'d>(draft: &'d Draft<'_>) -> Vec<(&'d NetworkConfig, &'d NetworkConfig)> {
    let published = draft.given.current().filter(|current| current.publishes());
    let mut pairs = Vec::new();
    for (path, new) in draft.target.configs() {
        let recorded = if new.is_conflist {
            published
                .and_then(Generation::conflist)
                .map(|(_, config)| config)
        } else {
            published.and_then(|current| current.files.get(path)?.config())
        };
        if let Some(old) = recorded {
            pairs.push((&*old.network, &*new.network));
        } else if !new.is_conflist {
            pairs.extend(
                draft
                    .given
                    .seen
                    .config(path)
                    .map(|theirs| (theirs, &*new.network)),
            );
        } else if new.network.flannel().is_some() {
            // Before our first publication, any flannel config may be the one that pods are on.
            let others = draft
                .given
                .seen
                .load_order(&draft.target.conf_dir)
                .filter_map(|file| file.valid());
            pairs.extend(
                others
                    .filter(|old| old.flannel().is_some())
                    .map(|old| (old, &*new.network)),
            );
        }
    }
    pairs
}

/// The networks whose configs the plan takes away, other than by retiring them.
fn leaving<'d>(draft: &'d Draft<'_>) -> Vec<&'d NetworkConfig> {
    let withdrawals = draft
        .steps
        .iter()
        .filter(|step| matches!(step.action, Action::Remove | Action::Restore));
    let paths = withdrawals
        .filter(|step| step.role == Role::Config)
        .map(|step| &step.path);
    let mut networks: Vec<&NetworkConfig> = paths
        .filter_map(|path| draft.given.seen.config(path))
        .collect();

    // Pods stay attached to a recorded network even while its file is missing.
    if let Some(current) = draft.given.current().filter(|current| current.publishes()) {
        for (path, config) in current.configs() {
            let has_successor = config.is_conflist && draft.target.conflist().is_some();
            if !has_successor
                && !draft.target.files.contains_key(path)
                && !draft.target.leftovers.contains_key(path)
            {
                networks.push(&config.network);
            }
        }
    }
    networks
}

/// Whether `other` can tear down the pods of `network`: the same leases, from the same kind of
/// chain.
fn serves_the_pods_of(draft: &Draft<'_>, other: &NetworkConfig, network: &NetworkConfig) -> bool {
    let will_be_there = |name: &str| match draft.step_at(&draft.target.bin_dir.join(name)) {
        Some(step) => step.after.is_some(),
        None => matches!(draft.installed(name), Ok(Some(_))),
    };
    other.lease_dir() == network.lease_dir()
        && other.types().next() == network.types().next()
        && other.needs().iter().all(|need| will_be_there(&need.name))
}

fn renaming(pods: &Pods, old: &NetworkConfig, new: &NetworkConfig) -> Result<Error> {
    let (from, to) = (old.name(), new.name());
    let message = format!(
        "renaming the network from {from:?} to {to:?} would hand out the addresses of running pods again"
    );
    Ok(Error::new(Kind::NetworkInUse, message)
        .detail(format!(
            "{} holds {} lease(s)",
            old.lease_dir().display(),
            pods.leases(old)?
        ))
        .remedy("keep the name, or drain the node first")
        .bypass("pass --force"))
}

fn in_use(pods: &Pods, network: &NetworkConfig) -> Result<Error> {
    let (count, name) = (pods.on(network)?, network.name());
    let message = format!(
        "{count} pod(s) are attached to the network {name:?}, and could not be torn down without it"
    );
    Ok(Error::new(Kind::NetworkInUse, message)
        .detail(format!(
            "see {RESULTS_DIR} and {}",
            network.lease_dir().display()
        ))
        .remedy("drain the node first")
        .bypass("pass --force"))
}
