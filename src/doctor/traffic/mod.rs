//! Measures running pods' traffic, and only then looks for what stops it.
//!
//! 1. `defects.rs` reports what the pods' own links and routes show.
//! 2. `probes.rs` has probes sent from up to three pods, and says what became of each kind.
//!    `policies.rs` leaves out what a network policy may mean to lose.
//! 3. `losses.rs` reports each loss, after its causes. `tunnel.rs` does that for the node's own.
//! 4. `overrule.rs` makes a note of each finding that predicted the loss of a packet that passed.
//! 5. What was not measured is left to the firewall's rules, in `unmeasured.rs`.
//!
//! A pod's silence counts only where the node gets an answer, and only if all tried pods share it.

mod defects;
mod discards;
mod losses;
mod measure;
mod namespaces;
mod outcome;
mod overrule;
mod pod_network;
mod pods;
mod policies;
mod probe_types;
mod reverse_path;
mod send;
mod tunnel;
mod unmeasured;

pub use discards::count_discards;
pub use namespaces::read_namespaces;
pub use probe_types::{Discards, PodNamespaces, PodProbeTargets, PodReplies};
pub use send::probe_from_pods;

use super::context::{ActiveNetwork, Diagnosis, Effort};
use super::peers::NodeProbes;
use outcome::TrafficResult;
use pod_network::PodNetwork;
use pods::{PodSubnet, RunningPod};

const SUBJECT: &str = "pods' own traffic";

pub fn check_pod_traffic(
    diagnosis: &mut Diagnosis<'_>,
    networks: &[ActiveNetwork],
    node_probes: &NodeProbes<'_>,
) {
    let snapshot = diagnosis.snapshot;
    let Ok(Ok(live)) = snapshot.network() else {
        return;
    };

    overrule::prefer_path_mtu_remedy(diagnosis);

    let mut results = Vec::new();
    let mut is_each_measured = true;
    for network in networks.iter().filter(|network| !network.is_displaced) {
        let subnet_file = snapshot.subnet_file(&network.config).unwrap_or_default();
        let Some(subnet) = PodSubnet::from_config(&network.config, subnet_file.as_ref()) else {
            let name = network.config.name();
            diagnosis.mark_not_checked(format!("{SUBJECT}: the node is not the gateway of {name}"));
            is_each_measured = false;
            continue;
        };
        let pod_network = PodNetwork {
            subnet,
            live,
            node_probes,
        };

        let pods = pods::list_running_pods(snapshot, diagnosis.probes, &network.config)
            .map_err(|error| error.message);
        let pods = pods.and_then(|pods| match pods.is_empty() {
            true => Err(format!("no pod is seen on {}", network.config.name())),
            false => Ok(pods),
        });
        let measured = pods.and_then(|pods| check_running_pods(diagnosis, &pod_network, &pods));
        let measured = measured.unwrap_or_else(|reason| {
            diagnosis.mark_not_checked(format!("{SUBJECT}: {reason}"));
            Vec::new()
        });
        unmeasured::predict_unmeasured_flows(diagnosis, &pod_network, &measured);
        is_each_measured &= !measured.is_empty();
        results.extend(measured);
    }

    if is_each_measured {
        overrule::overrule_local_findings(diagnosis, live, &results);
    }
    overrule::overrule_tunnel_findings(diagnosis, node_probes, &results);
    tunnel::explain_silent_peers(diagnosis, node_probes);
    diagnosis.report.measured.passed = measure::summarise_passed(&results, node_probes);
}

fn check_running_pods(
    diagnosis: &mut Diagnosis<'_>,
    pod_network: &PodNetwork<'_>,
    pods: &[RunningPod<'_>],
) -> Result<Vec<TrafficResult>, String> {
    let results = match diagnosis.effort {
        Effort::Full => probe_around_policies(diagnosis, pod_network, pods),
        Effort::Quiet | Effort::Glance => Err("peer-check is off".into()),
    };
    if let Ok(results) = &results {
        overrule::overrule_peer_findings(diagnosis, pod_network, pods, results);
    }

    diagnosis.mark_checked("the pods' links, routes and MTU");
    defects::check_pod_links(diagnosis, pod_network, pods);

    let results = results?;
    diagnosis.mark_checked(SUBJECT);
    diagnosis.report.measured.from_pod = true;
    losses::report_losses(diagnosis, pod_network, &results);
    Ok(results)
}

fn probe_around_policies(
    diagnosis: &mut Diagnosis<'_>,
    pod_network: &PodNetwork<'_>,
    pods: &[RunningPod<'_>],
) -> Result<Vec<TrafficResult>, String> {
    let candidates = policies::prefer_pods_without_policy(diagnosis, pod_network, pods);
    let mut results = measure::measure_traffic(diagnosis, pod_network, &candidates)?;
    policies::excuse_policy_losses(diagnosis, pod_network, &mut results);
    if results.is_empty() {
        return Err("network policies hold every pod".into());
    }
    Ok(results)
}
