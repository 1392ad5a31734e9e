//! A network policy loses packets on purpose. That is no fault, and a remedy must not undo it.

use super::outcome::{Delivery, TrafficResult};
use super::pod_network::PodNetwork;
use super::pods::RunningPod;
use crate::doctor::context::Diagnosis;
use crate::doctor::finding::FindingCode;
use crate::doctor::firewall::{self, FlowDirection};
use crate::sys::text::first_few;

/// Returns the pods whose packets to their gateway meet no network policy, or all pods if there is
/// no such pod.
pub fn prefer_pods_without_policy<'p, 'a>(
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
pub fn excuse_policy_losses(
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
