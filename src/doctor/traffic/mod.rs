//! Measures running pods' traffic, and only then looks for what stops it. Start with
//! `check_pod_traffic`, which takes these steps for each network:
//!
//! 1. `pods.rs` reads the pods' network namespaces, names the pods, and chooses up to three.
//! 2. `measure.rs` picks their targets, `send.rs` probes from inside them, and `measure.rs` sums
//!    the replies up. This file leaves out the losses that a network policy may intend.
//! 3. `defects.rs` reports what every pod's own links and routes show.
//! 4. `losses.rs` reports each loss, after its causes. `tunnel.rs` finds the causes for the node's
//!    own lost probes. Both ask `discards.rs` what the kernel threw away.
//! 5. `unmeasured.rs` judges the flows that no probe has tried, by the firewall's rules alone.
//!
//! Along the way, `overrule.rs` turns into a note each finding that predicted the loss of a packet
//! that passed. `pod_network.rs` holds what the steps share.
//!
//! A pod's silence counts only where the node gets an answer, and only if all probed pods share it.

mod defects;
mod discards;
mod losses;
mod measure;
mod overrule;
mod pod_network;
mod pods;
mod send;
mod tunnel;
mod unmeasured;

pub use discards::{Discards, count_discards};
pub use pods::{PodNamespaces, read_namespaces};
pub use send::{PodProbeTargets, PodReplies, probe_from_pods};

use super::context::{ActiveNetwork, Diagnosis, Effort};
use super::finding::FindingCode;
use super::firewall::{self, FlowDirection};
use super::peers::NodeProbes;
use crate::sys::text::first_few;
use measure::{Delivery, TrafficResult};
use pod_network::PodNetwork;
use pods::{PodSubnet, RunningPod};

/// The name of this check in the lists of what was and was not checked.
const SUBJECT: &str = "pods' own traffic";

/// Measures the traffic of each network's running pods, and reports what is lost and why. Earlier
/// findings that the measurement disproves become notes. `node_probes` are the node's own probes to
/// its peers, with which the pods' are compared.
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
        let pods = pods.and_then(|pods| {
            if pods.is_empty() {
                return Err(format!("no pod is seen on {}", network.config.name()));
            }
            Ok(pods)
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

/// Probes from one network's pods, and reports their defects and their lost packets. Returns the
/// results, or the reason why nothing was measured. The defects are reported in either case.
fn check_running_pods(
    diagnosis: &mut Diagnosis<'_>,
    pod_network: &PodNetwork<'_>,
    pods: &[RunningPod<'_>],
) -> Result<Vec<TrafficResult>, String> {
    let results = match diagnosis.effort {
        Effort::Full => probe_around_policies(diagnosis, pod_network, pods),
        Effort::NoPackets | Effort::Glance => Err("peer-check is off".into()),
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

/// Probes from pods that no network policy restricts, if there are any, and leaves out the losses
/// that a policy may intend. Returns the remaining results, or the reason why there are none.
fn probe_around_policies(
    diagnosis: &mut Diagnosis<'_>,
    pod_network: &PodNetwork<'_>,
    pods: &[RunningPod<'_>],
) -> Result<Vec<TrafficResult>, String> {
    let candidates = prefer_pods_without_policy(diagnosis, pod_network, pods);
    let mut results = measure::measure_traffic(diagnosis, pod_network, &candidates)?;
    excuse_policy_losses(diagnosis, pod_network, &mut results);
    if results.is_empty() {
        return Err("network policies hold every pod".into());
    }
    Ok(results)
}

/// Returns the pods whose packets to their gateway meet no network policy, or all pods if there is
/// no such pod.
fn prefer_pods_without_policy<'p, 'a>(
    diagnosis: &Diagnosis<'_>,
    pod_network: &PodNetwork<'_>,
    pods: &'p [RunningPod<'a>],
) -> Vec<&'p RunningPod<'a>> {
    let is_free = |pod: &&RunningPod| {
        pod.addresses.iter().all(|&from| {
            let address = pod_network.subnet.gateway_of(from);
            let flow =
                pod_network.flow(from, &pod.node_link.name, FlowDirection::ToNode { address });
            firewall::network_policy_chain(diagnosis, &flow).is_none()
        })
    };
    let free: Vec<&RunningPod> = pods.iter().filter(is_free).collect();
    if free.is_empty() {
        pods.iter().collect()
    } else {
        free
    }
}

/// Removes from `results` each loss that a network policy may intend, and adds a note instead.
///
/// Such a loss is no fault, and a remedy must not undo the policy. The flow counts as not measured.
fn excuse_policy_losses(
    diagnosis: &mut Diagnosis<'_>,
    pod_network: &PodNetwork<'_>,
    results: &mut Vec<TrafficResult>,
) {
    results.retain(|result| {
        if result.delivery <= Delivery::OnlySmall {
            return true;
        }
        let Some(chain) = firewall::network_policy_chain(diagnosis, &pod_network.flow_of(result))
        else {
            return true;
        };
        let text = format!(
            "a network policy ({chain}) decides on probes from {}, so their loss proves nothing",
            first_few(&result.pods)
        );
        diagnosis.add_note(FindingCode::PodUnreachable, text);
        false
    });
}
