//! Measures running pods' traffic, and only then looks for what stops it. Start with
//! `check_pod_traffic`, which takes these steps for each network:
//!
//! 1. `pods.rs` reads the pods' network namespaces, names the pods, and chooses up to three.
//! 2. `measure.rs` picks their targets, `send.rs` probes from inside them, and `measure.rs` sums
//!    the replies up. This file leaves out the losses that somebody intends.
//! 3. `defects.rs` reports what every pod's own links and routes show, and `duplicates.rs` the pods
//!    that share an address.
//! 4. `losses.rs` reports each loss, after its causes. `tunnel.rs` finds the causes for the node's
//!    own lost probes. Both ask `discards.rs` what the kernel threw away.
//! 5. `unmeasured.rs` judges the flows that no probe has tried, by the firewall's rules alone.
//! 6. `host_ports.rs` follows each host port through the rules. Last, when the other faults are
//!    known, `services/` calls the API's Service and the cluster's DNS.
//!
//! Along the way, `overrule.rs` turns into a note each finding that predicted the loss of a packet
//! that passed. `pod_network.rs` holds what the steps share.
//!
//! A pod's silence counts only where the node gets an answer, and only if all probed pods share it.

mod defects;
mod discards;
mod duplicates;
mod host_ports;
mod losses;
mod measure;
mod overrule;
mod pod_network;
mod pods;
mod send;
mod services;
mod tunnel;
mod unmeasured;

pub use discards::{Discards, count_discards};
pub use pods::{PodNamespaces, read_namespaces};
pub use send::{PodProbeTargets, PodReplies, probe_from_pods};
pub use services::{ServiceCalls, ServiceReplies, call_services};

use super::context::{ActiveNetwork, Diagnosis, Effort};
use super::finding::FindingCode;
use super::firewall::{self, FlowDirection, HarmlessLoss};
use super::peers::NodeProbes;
use crate::sys::Family;
use crate::sys::text::first_few;
use measure::{Delivery, Destination, TrafficResult};
use pod_network::PodNetwork;
use pods::{PodSubnet, RunningPod};

/// The name of this check in the lists of what was and was not checked.
const SUBJECT: &str = "pods' own traffic";

/// Measures the traffic of each network's running pods, and reports what is lost and why. Earlier
/// findings that the measurement disproves become notes. `node_probes` are the node's own probes to
/// its peers, with which the pods' are compared.
pub fn check_pod_traffic(
    diagnosis: &mut Diagnosis<'_>,
    networks: &[&ActiveNetwork],
    node_probes: &NodeProbes<'_>,
) {
    let snapshot = diagnosis.snapshot;
    let Ok(Ok(live)) = snapshot.network() else {
        return;
    };

    overrule::prefer_path_mtu_remedy(diagnosis);

    let mut results = Vec::new();
    let mut is_each_measured = true;
    let mut with_pods = Vec::new();
    for network in networks {
        let subnet_file = snapshot.subnet_file(&network.config).unwrap_or_default();
        let Some(subnet) = PodSubnet::from_config(&network.config, subnet_file.as_ref()) else {
            let name = network.config.name();
            diagnosis.mark_not_checked(format!("{SUBJECT}: the node is not the gateway of {name}"));
            is_each_measured = false;
            continue;
        };
        let pod_network = PodNetwork {
            config_path: &network.path,
            subnet,
            live,
            node_probes,
        };

        let (pods, measured) =
            match pods::list_running_pods(snapshot, diagnosis.probes, &network.config) {
                Ok(Some((pods, namespaces))) => {
                    duplicates::check_addresses(
                        diagnosis,
                        &pod_network,
                        &network.config,
                        &pods,
                        namespaces,
                    );
                    let measured = check_running_pods(diagnosis, &pod_network, &pods);
                    (pods, measured)
                }
                Ok(None) => (
                    Vec::new(),
                    Err(format!("no pod is seen on {}", network.config.name())),
                ),
                Err(error) => (Vec::new(), Err(error.message)),
            };
        let measured = measured.unwrap_or_else(|reason| {
            diagnosis.mark_not_checked(format!("{SUBJECT}: {reason}"));
            Vec::new()
        });
        unmeasured::predict_unmeasured_flows(diagnosis, &pod_network, &measured);
        is_each_measured &= !measured.is_empty();
        results.extend(measured);
        host_ports::check_host_ports(diagnosis, &pod_network, &network.config, &pods);
        with_pods.push((pod_network, pods));
    }

    if is_each_measured {
        overrule::overrule_local_findings(diagnosis, live, &results);
    }
    overrule::overrule_tunnel_findings(diagnosis, node_probes, &results);
    tunnel::explain_silent_peers(diagnosis, node_probes);

    let mut passed = measure::summarise_passed(&results, node_probes);
    // Pods reach Services by their first network.
    if let Some((pod_network, pods)) = with_pods.first() {
        passed.extend(services::check_services(diagnosis, pod_network, pods));
    }
    diagnosis.report.measured.passed = passed;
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
    for result in &results {
        if result.destination == Destination::Outside && result.delivery == Delivery::Passed {
            firewall::note_what_lies_beyond(diagnosis, &pod_network.flow_of(result));
        }
    }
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
    drop_harmless_losses(diagnosis, pod_network, &mut results);
    if results.is_empty() {
        return Err(
            "network policies hold every pod, or the firewall stops every probe on purpose".into(),
        );
    }
    Ok(results)
}

/// Returns the pods whose packets meet no network policy, on their way to the node or beyond. If
/// there is no such pod, it returns them all.
fn prefer_pods_without_policy<'p, 'a>(
    diagnosis: &Diagnosis<'_>,
    pod_network: &PodNetwork<'_>,
    pods: &'p [RunningPod<'a>],
) -> Vec<&'p RunningPod<'a>> {
    let is_free = |pod: &&RunningPod| {
        pod.addresses.iter().all(|&from| {
            let address = pod_network.subnet.gateway_of(from);
            let family = Family::of(address);
            let beyond = FlowDirection::ToOutside {
                address: firewall::outside_address(family),
                link: pod_network.link_name(pod_network.uplink(family)),
            };
            [FlowDirection::ToNode { address }, beyond]
                .into_iter()
                .all(|direction| {
                    let flow = pod_network.flow(from, &pod.node_link.name, direction);
                    firewall::network_policy(diagnosis, &flow).is_none()
                })
        })
    };
    let free: Vec<&RunningPod> = pods.iter().filter(is_free).collect();
    if free.is_empty() {
        pods.iter().collect()
    } else {
        free
    }
}

/// Removes from `results` each loss that somebody intends, or that hits only our probes, and says
/// so instead.
///
/// Such a loss is no fault, and a remedy must not undo the rule. The flow counts as not measured.
fn drop_harmless_losses(
    diagnosis: &mut Diagnosis<'_>,
    pod_network: &PodNetwork<'_>,
    results: &mut Vec<TrafficResult>,
) {
    results.retain(|result| {
        if result.delivery <= Delivery::OnlySmall {
            return true;
        }
        let Some(reason) = firewall::why_loss_is_harmless(diagnosis, &pod_network.flow_of(result)) else {
            return true;
        };
        let pods = first_few(&result.pods);
        match reason {
            HarmlessLoss::Policy(policy) => diagnosis.add_note(
                FindingCode::PodUnreachable,
                format!("a network policy ({policy}) decides on probes from {pods}, so their loss proves nothing"),
            ),
            HarmlessLoss::OnPurpose(rule) => diagnosis.add_note(
                FindingCode::NoEgress,
                format!("{rule} keeps pods from {}, which seems to be on purpose", result.to),
            ),
            HarmlessLoss::OnlyIcmp(rule) => diagnosis.mark_not_checked(format!(
                "the pods' probes that need ICMP: {rule} drops that, and lets TCP and UDP pass"
            )),
        }
        false
    });
}
