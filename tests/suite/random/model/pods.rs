//! Starts pods on the node's networks, and checks that a run without `--force` does not harm them.

use std::fs;

use serde_json::{Value, json};

use super::checks::{self, Step};
use super::disk::{Disk, Network};
use super::operation::*;
use super::world::World;
use crate::support::*;

/// Holds libcni's cache of results, and every directory of leases.
const TRACES: &str = "var/lib/cni";

pub struct Pod {
    network: String,
    /// Where its address is noted, if it has a lease.
    lease_dir: Option<String>,
}

impl Pod {
    /// Whether this network's config would find the pod, to tear it down.
    pub fn is_on(&self, network: &Network) -> bool {
        let has_its_lease = |dir: &String| *dir == network.lease_dir;
        self.network == network.name && self.lease_dir.as_ref().is_none_or(has_its_lease)
    }
}

impl World {
    /// No pod starts on a config that cannot run.
    pub fn start_pod(&mut self, joins: Joins, trace: Trace) {
        let disk = Disk::of(&self.node);
        let path = match joins {
            Joins::LiveConfig => disk.live_config().map(String::from),
            Joins::Config(name) => Some(Place::Conf(name).path()),
        };
        let path = path.filter(|path| disk.why_not_runnable(path).is_none());
        let Some(network) = path.and_then(|path| disk.network(&path)) else {
            return;
        };

        let number = self.pods.len() + 2;
        let container = format!("pod{number}");
        if trace != Trace::CachedResult {
            let lease = format!("{}/10.244.1.{number}", &network.lease_dir[1..]);
            put(self.node.root.join(lease), format!("{container}\r\neth0"));
        }
        if trace != Trace::Lease {
            let file = format!("{TRACES}/results/{}-{container}-eth0", network.name);
            let result = json!({
                "kind": "cniCacheV1",
                "containerId": container,
                "ifName": "eth0",
                "networkName": network.name,
            });
            put(self.node.root.join(file), result.to_string());
        }
        self.pods.push(Pod {
            network: network.name,
            lease_dir: (trace != Trace::CachedResult).then_some(network.lease_dir),
        });
    }

    pub fn drain(&mut self) {
        if !self.pods.is_empty() {
            fs::remove_dir_all(self.node.root.join(TRACES)).unwrap();
            self.pods.clear();
        }
    }

    pub fn check_refusal_for_pods(&mut self, command: &Command, step: &Step) {
        if step.is_refused_for_pods() {
            let is_for_new_pods = step.ran.stderr.contains("new pods would get no network");
            let is_groundless = (self.pods.is_empty() && !is_for_new_pods) || command.is_forced();
            self.check(
                "only pods hold up a run, and not a forced one",
                is_groundless.then(|| step.ran.stderr.clone()),
            );
        }
    }

    pub fn check_pods(&mut self, command: &Command, earlier_status: &Value, step: &Step) {
        if self.pods.is_empty() || command.is_forced() {
            return;
        }
        let (mut lost_configs, mut lost_plugins) = (Vec::new(), Vec::new());
        for pod in &self.pods {
            lost_configs.extend(lost_config(pod, earlier_status, &self.status, step));
            lost_plugins.extend(lost_plugin(pod, step));
        }
        self.check("pods keep their network and leases", lost_configs);
        self.check("pods keep their plugins", lost_plugins);
    }
}

/// Only a config of ours counts. Retiring another program's, or repairing what it wrote over ours,
/// does not wait for pods.
fn lost_config(pod: &Pod, earlier_status: &Value, status: &Value, step: &Step) -> Option<String> {
    let is_on = |disk: &Disk, path: &str| {
        disk.network(path)
            .is_some_and(|network| pod.is_on(&network))
    };
    let (path, _) = checks::rows(earlier_status)
        .into_iter()
        .find(|(path, state)| *state == "ok" && is_on(&step.before, path))?;

    let is_served = step.after.0.keys().any(|path| is_on(&step.after, path));
    // With no lease at stake, the config that takes its place tears a pod down under any name.
    let has_successor = if checks::is_conflist(path) {
        checks::published(status).is_some()
    } else {
        checks::state_of(status, path) == Some("ok")
    };
    let is_safe = is_served || (pod.lease_dir.is_none() && has_successor);
    (!is_safe).then(|| format!("{path} had pods, and is {:?}", step.after.get(path)))
}

/// A config that stays, whoever wrote it, keeps each plugin that it had.
fn lost_plugin(pod: &Pod, step: &Step) -> Option<String> {
    for path in step.after.0.keys() {
        let stays = step.before.get(path) == step.after.get(path);
        let Some(network) = step
            .after
            .network(path)
            .filter(|network| stays && pod.is_on(network))
        else {
            continue;
        };
        for name in network
            .plugins
            .iter()
            .map(String::as_str)
            .chain(["loopback"])
        {
            let plugin = format!("/{BIN}/{name}");
            if step.before.get(&plugin).is_some() && step.after.get(&plugin).is_none() {
                return Some(format!("{path} has pods, and lost {name}"));
            }
        }
    }
    None
}
