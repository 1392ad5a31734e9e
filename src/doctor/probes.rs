//! What `doctor` measures for itself, beside the snapshot: firewall rules, packets and a trial.
//!
//! A check asks for a probe's result as it asks the snapshot for a file. The first time it gets an
//! error, and the question is noted. `Probes::answer` then runs the probe, and all checks run
//! again. So only the probes that some check needs are sent.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::path::PathBuf;
use std::thread;

use super::firewall::{self, Firewall};
use super::runtime_settings::ask_containerd_to_load_settings;
use super::traffic::{
    self, Discards, PodNamespaces, PodProbeTargets, PodReplies, ServiceCalls, ServiceReplies,
};
use crate::node::{Lookup, Netlink, PluginFiles, Questions};
use crate::peers::{self, Peer, PeerResult};
use crate::sys::{Error, Family, Hop, parallel};
use crate::trial::Trials;

/// The results of the probes that have run, and the questions that are still open.
#[derive(Default)]
pub struct Probes {
    /// Why containerd's program cannot load its settings, or `None` if it can or was not run.
    pub containerd_complaint: Lookup<(), Option<String>>,
    pub firewalls: Lookup<Family, Firewall>,
    /// Whether the `nat` table of iptables has a chain of this name.
    pub nat_chains: Lookup<(Family, String), bool>,
    /// What the node's own probes to these peers showed.
    pub peer_results: Lookup<Vec<Peer>, Vec<PeerResult>>,
    /// What this node's kernel discarded while these peers were probed again.
    pub discards: Lookup<Vec<Peer>, Discards>,
    /// The pods' network namespaces, given the paths that libcni has noted for them.
    pub namespaces: Lookup<Vec<PathBuf>, PodNamespaces>,
    /// The replies to the probes from each pod address. `None` stands for a pod that has ended.
    pub pod_replies: Lookup<Vec<PodProbeTargets>, Vec<Option<PodReplies>>>,
    /// The results of the pods' calls to one Service.
    pub service_replies: Lookup<ServiceCalls, ServiceReplies>,
    /// The address of every Service's every endpoint, in kube-proxy's iptables mode.
    pub endpoint_addresses: Lookup<Family, BTreeSet<IpAddr>>,
    /// The route that the kernel picks for the node's own packets to an address.
    pub routes: Lookup<IpAddr, Option<Hop>>,
    pub trials: Trials,
}

impl Questions for Probes {
    fn forget(&self) {
        self.containerd_complaint.take_asked();
        self.firewalls.take_asked();
        self.nat_chains.take_asked();
        self.peer_results.take_asked();
        self.discards.take_asked();
        self.namespaces.take_asked();
        self.pod_replies.take_asked();
        self.service_replies.take_asked();
        self.endpoint_addresses.take_asked();
        self.routes.take_asked();
        self.trials.verdicts.take_asked();
    }

    fn are_open(&self) -> bool {
        self.containerd_complaint.is_asked()
            || self.firewalls.is_asked()
            || self.nat_chains.is_asked()
            || self.peer_results.is_asked()
            || self.discards.is_asked()
            || self.namespaces.is_asked()
            || self.pod_replies.is_asked()
            || self.service_replies.is_asked()
            || self.endpoint_addresses.is_asked()
            || self.routes.is_asked()
            || self.trials.verdicts.is_asked()
    }

    fn answer(&mut self, files: PluginFiles<'_>) {
        let root = &files.node.root;
        self.containerd_complaint
            .fill(|()| Ok(ask_containerd_to_load_settings(root)));
        self.firewalls
            .fill(|family| firewall::read_firewall(root, *family));
        self.nat_chains
            .fill(|(family, chain)| firewall::has_nat_chain(root, *family, chain));
        self.peer_results
            .fill(|asked| peers::probe_and_ping_peers(asked));
        self.namespaces
            .fill(|noted| traffic::read_namespaces(root, noted));
        self.pod_replies
            .fill(|aims| traffic::probe_from_pods(root, aims));
        self.endpoint_addresses
            .fill(|family| firewall::read_endpoint_addresses(root, *family));
        self.routes.fill(|address| {
            let route = Netlink::open().and_then(|netlink| netlink.route_to(*address));
            route.map_err(|cause| Error::from_system_call("look up a route", &cause))
        });

        // The calls come after the pods' probes, since refused calls would use up the ICMP errors
        // that those need. They overlap with the second look at silent peers, which needs none.
        let services = Vec::from_iter(self.service_replies.take_asked());
        let replies = thread::scope(|scope| {
            let calls = parallel::spawn(scope, || traffic::call_services(root, &services));
            self.discards.fill(|asked| traffic::count_discards(asked));
            calls.map_or_else(|error| vec![Err(error); services.len()], parallel::join)
        });
        for (calls, replies) in services.into_iter().zip(replies) {
            self.service_replies.insert(calls, replies);
        }
        self.trials.run(files, &|| false);
    }
}
