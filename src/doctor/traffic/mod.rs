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

const WHAT: &str = "pods' own traffic";

pub fn check(exam: &mut Diagnosis<'_>, networks: &[ActiveNetwork], round: &NodeProbes<'_>) {
    let node = exam.node;
    let Ok(Ok(live)) = node.network() else {
        return;
    };

    overrule::mtu_remedy(exam);

    let mut outcomes = Vec::new();
    let mut is_each_measured = true;
    for network in networks.iter().filter(|it| !it.is_going) {
        let subnet_file = node.subnet_file(&network.config).unwrap_or_default();
        let Some(segment) = PodSubnet::of(&network.config, subnet_file.as_ref()) else {
            let name = network.config.name();
            exam.skipped(format!("{WHAT}: the node is not the gateway of {name}"));
            is_each_measured = false;
            continue;
        };
        let scene = PodNetwork {
            segment,
            live,
            round,
        };

        let pods = pods::list(node, exam.probes, &network.config).map_err(|error| error.message);
        let pods = pods.and_then(|pods| match pods.is_empty() {
            true => Err(format!("no pod is seen on {}", network.config.name())),
            false => Ok(pods),
        });
        let measured = pods.and_then(|pods| measure(exam, &scene, &pods));
        let measured = measured.unwrap_or_else(|reason| {
            exam.skipped(format!("{WHAT}: {reason}"));
            Vec::new()
        });
        unmeasured::check(exam, &scene, &measured);
        is_each_measured &= !measured.is_empty();
        outcomes.extend(measured);
    }

    if is_each_measured {
        overrule::on_this_node(exam, live, &outcomes);
    }
    overrule::idle_tunnels(exam, round, &outcomes);
    tunnel::explain(exam, round);
    exam.report.measured.passed = measure::summary(&outcomes, round);
}

fn measure(
    exam: &mut Diagnosis<'_>,
    scene: &PodNetwork<'_>,
    pods: &[RunningPod<'_>],
) -> Result<Vec<TrafficResult>, String> {
    let outcomes = match exam.effort {
        Effort::Full => probe(exam, scene, pods),
        Effort::Quiet | Effort::Glance => Err("peer-check is off".into()),
    };
    if let Ok(outcomes) = &outcomes {
        overrule::between_nodes(exam, scene, pods, outcomes);
    }

    exam.examined("the pods' links, routes and MTU");
    defects::check(exam, scene, pods);

    let outcomes = outcomes?;
    exam.examined(WHAT);
    exam.report.measured.from_pod = true;
    losses::check(exam, scene, &outcomes);
    Ok(outcomes)
}

fn probe(
    exam: &mut Diagnosis<'_>,
    scene: &PodNetwork<'_>,
    pods: &[RunningPod<'_>],
) -> Result<Vec<TrafficResult>, String> {
    let candidates = policies::prefer_free(exam, scene, pods);
    let mut outcomes = measure::outcomes(exam, scene, &candidates)?;
    policies::excuse(exam, scene, &mut outcomes);
    if outcomes.is_empty() {
        return Err("network policies hold every pod".into());
    }
    Ok(outcomes)
}
