//! Which pods are on the node, and what the runtime needs in order to tear them down.

use std::path::Path;
use std::sync::Arc;

use super::{Analysis, chain, leases};
use crate::cni::{LOOPBACK, NetworkConfig, RequiredPlugin};
use crate::node::snapshot::{Attachment, RESULTS_DIR, RuntimeKind, Snapshot};
use crate::sys::{Result, parent, text};

/// Pods that were set up with one config, and are torn down in one way.
#[derive(Clone, Debug)]
pub struct PodGroup {
    /// The config that the pods were set up with. If the runtime's cache does not say, it is the
    /// present config of their network.
    pub config: Arc<NetworkConfig>,
    /// True if `config` is the one from the cache.
    pub is_config_saved: bool,
    pub teardown: Teardown,
    pub count: usize,
    /// The names of those pods whose name is known, as `namespace/name`.
    pub names: Vec<String>,
    pub has_host_port: bool,
    /// False if only traces of the pods are left, as after a crash. The runtime may still call DEL
    /// for them.
    pub is_running: bool,
}

/// Which config the runtime passes to DEL.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Teardown {
    /// The config that it saved at ADD, as CRI-O and Multus do.
    SavedConfig,
    /// The config that it has loaded by then, as containerd does.
    LoadedConfig,
    /// Either of the two, because we cannot tell which runtime made the pods.
    Unknown,
}

impl PodGroup {
    /// Says who the pods are, as the subject of a sentence.
    pub fn describe(&self) -> String {
        format!("{} pod(s) on {}", self.count, self.whereabouts())
    }

    /// Names the pods' network, and the first few of the pods.
    pub fn whereabouts(&self) -> String {
        let network = format!("the network {:?}", self.config.name());
        if self.names.is_empty() {
            network
        } else {
            format!("{network} ({})", text::first_few(&self.names))
        }
    }

    /// Returns true if these are not really pods on a network, but containerd's note of each pod's
    /// loopback interface.
    pub fn is_loopback(&self) -> bool {
        self.config.types().eq([LOOPBACK])
    }
}

impl Analysis {
    /// Returns the pods that the runtime may yet tear down, from its cache and from the leases of
    /// the configs in the conf dir and in the record.
    pub fn pod_groups(&self) -> Result<Vec<PodGroup>> {
        let snapshot = &self.snapshot;
        let (own, delegates) = (
            snapshot.reads.attachments.get(&()),
            snapshot.reads.multus_attachments.get(&()),
        );
        let known = self.known_configs()?;
        let mut groups: Vec<PodGroup> = Vec::new();
        let own = own?.iter().map(|pod| (pod, self.teardown_of(pod)));
        let delegates = delegates?.iter().map(|pod| (pod, Teardown::SavedConfig));
        for (attachment, teardown) in own.chain(delegates) {
            let present = || {
                known
                    .iter()
                    .find(|known| known.name() == attachment.network)
            };
            if let Some(config) = attachment.config.as_ref().or_else(present) {
                add_to_group(&mut groups, snapshot, attachment, config, teardown);
            }
        }

        // A lease with no entry in the cache is a pod of a runtime that keeps its cache elsewhere.
        // If the usual cache is there, the lease has more likely leaked.
        let counts = Vec::from_iter(known.iter().map(|config| leases::leases(snapshot, config)));
        for (config, leases) in known.iter().zip(counts) {
            let is_covered =
                |group: &PodGroup| leases::share_leases(snapshot, &group.config, config);
            let count = leases?.len();
            if count > 0 && !groups.iter().any(is_covered) {
                groups.push(PodGroup {
                    config: config.clone(),
                    is_config_saved: false,
                    teardown: Teardown::Unknown,
                    count,
                    names: Vec::new(),
                    has_host_port: false,
                    is_running: !snapshot.exists(RESULTS_DIR),
                });
            }
        }
        Ok(groups)
    }

    /// Returns the plugins that tear down `pods` if the runtime has `config` for their network by
    /// then, each with the CNI versions that it is called with.
    ///
    /// Those of the config that the pods were set up with count too, if the runtime may go by that.
    /// Even if it does not, flannel calls the delegates that it called at ADD.
    pub fn plugins_needed_by(
        &self,
        pods: &PodGroup,
        config: &NetworkConfig,
    ) -> Vec<RequiredPlugin> {
        let mut needs = self.plugins_called_for(&pods.config);
        if pods.teardown == Teardown::LoadedConfig || !pods.is_config_saved {
            let delegates = pods.config.flannel_delegates();
            needs.retain(|need| config.flannel().is_some() && delegates.contains(&need.name));
        }
        needs.extend(self.plugins_called_for(config));
        needs
    }

    /// Returns the config that a runtime would find under this network's name.
    pub fn config_named(&self, name: &str) -> Result<Option<Arc<NetworkConfig>>> {
        let mut known = self.known_configs()?.into_iter();
        Ok(known.find(|config| config.name() == name))
    }

    /// Returns true if somebody relies on `config`: some of `pods` are on its network, or it cannot
    /// be a runtime's sample and its plugin is installed. The samples all use `bridge` or
    /// `loopback`.
    pub fn is_in_use(&self, config: &NetworkConfig, pods: &[PodGroup]) -> bool {
        let first = config.types().next().unwrap_or_default();
        let may_be_sample = matches!(first, "bridge" | LOOPBACK);
        pods.iter().any(|pods| pods.config.name() == config.name())
            || (!may_be_sample && self.is_installed(first))
    }

    /// Returns the configs of the runtime's conf dir and of ours, and those that we have published
    /// even if their files are missing.
    fn known_configs(&self) -> Result<Vec<Arc<NetworkConfig>>> {
        let (snapshot, runtime) = (&self.snapshot, self.runtime()?);
        let mut files = self.loaded_configs()?.files.clone();
        if runtime.conf_dir != self.conf_dir {
            files.extend(self.load_order()?);
        }
        let mut configs = Vec::new();
        for file in &files {
            let chain = chain::runtime_chain(snapshot, runtime, file)?;
            configs.extend(chain.map(|chain| chain.config));
        }
        configs.extend(self.published_networks());
        Ok(configs)
    }

    fn teardown_of(&self, attachment: &Attachment) -> Teardown {
        let found = self.detected_runtime().ok().filter(|found| found.is_found);
        let kubelets = found.map(|found| found.runtime.kind);
        match attachment.made_by.or(kubelets) {
            _ if attachment.pod.is_none() => Teardown::Unknown,
            Some(RuntimeKind::CriO) => Teardown::SavedConfig,
            Some(RuntimeKind::Containerd | RuntimeKind::CriDockerd) => Teardown::LoadedConfig,
            Some(RuntimeKind::Nomad | RuntimeKind::Other) | None => Teardown::Unknown,
        }
    }
}

/// Counts `attachment` in the group of its `config` and `teardown`, which is made if need be.
fn add_to_group(
    groups: &mut Vec<PodGroup>,
    snapshot: &Snapshot,
    attachment: &Attachment,
    config: &Arc<NetworkConfig>,
    teardown: Teardown,
) {
    let is_running = !is_gone(snapshot, attachment);
    let is_its_group = |group: &PodGroup| {
        (Arc::ptr_eq(&group.config, config) || group.config == *config)
            && (group.teardown, group.is_running) == (teardown, is_running)
    };
    let index = groups.iter().position(is_its_group).unwrap_or_else(|| {
        groups.push(PodGroup {
            config: config.clone(),
            is_config_saved: attachment.config.is_some(),
            teardown,
            count: 0,
            names: Vec::new(),
            has_host_port: false,
            is_running,
        });
        groups.len() - 1
    });
    let group = &mut groups[index];
    group.count += 1;
    group.has_host_port |= !attachment.host_ports.is_empty();
    if let Some((namespace, name)) = &attachment.pod {
        group.names.push(format!("{namespace}/{name}"));
    }
}

/// Returns true if the attachment's network namespace is gone, as after a crash. A namespace in a
/// directory that this process cannot see does not count as gone.
fn is_gone(snapshot: &Snapshot, attachment: &Attachment) -> bool {
    let is_visible =
        |namespace: &Path| snapshot.sees_whole_node() || snapshot.exists(parent(namespace));
    attachment.is_namespace_missing && attachment.namespace.as_deref().is_some_and(is_visible)
}

/// Returns the entries of libcni's cache, except those whose network namespace is gone.
pub fn running_pods(snapshot: &Snapshot) -> Result<Vec<&Attachment>> {
    let attachments = snapshot.reads.attachments.get(&())?;
    Ok(attachments
        .iter()
        .filter(|attachment| !is_gone(snapshot, attachment))
        .collect())
}

/// Returns true if a running pod is attached to the network of this name. An unreadable cache gives
/// false.
pub fn any_pod_runs_on(snapshot: &Snapshot, network: &str) -> bool {
    running_pods(snapshot).is_ok_and(|pods| pods.iter().any(|pod| pod.network == network))
}

/// Returns true if containers outside Kubernetes, such as podman's, may be on the network of this
/// name. An unreadable cache gives true.
pub fn may_serve_other_containers(snapshot: &Snapshot, network: &str) -> bool {
    let is_outside_kubernetes = |pod: &&Attachment| pod.pod.is_none() && pod.network == network;
    running_pods(snapshot).map_or(true, |pods| pods.iter().any(is_outside_kubernetes))
}
