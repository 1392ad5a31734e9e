//! A network policy loses packets on purpose. That is no fault, and a remedy must not undo it.

use super::outcome::{Delivery, TrafficResult};
use super::pod_network::PodNetwork;
use super::pods::RunningPod;
use crate::doctor::context::Diagnosis;
use crate::doctor::finding::FindingCode;
use crate::doctor::firewall::{self, FlowDirection};
use crate::sys::text::first_few;

/// The pods that may call anyone, or all of them if there is no such pod.
pub fn prefer_free<'p, 'a>(
    exam: &Diagnosis<'_>,
    scene: &PodNetwork<'_>,
    pods: &'p [RunningPod<'a>],
) -> Vec<&'p RunningPod<'a>> {
    let is_free = |pod: &&RunningPod| {
        pod.addresses.iter().all(|&from| {
            let address = scene.segment.gateway_of(from);
            let flow = scene.flow(from, &pod.node_link.name, FlowDirection::ToNode { address });
            firewall::policy_on(exam, &flow).is_none()
        })
    };
    let free: Vec<&RunningPod> = pods.iter().filter(is_free).collect();
    if free.is_empty() {
        pods.iter().collect()
    } else {
        free
    }
}

/// Makes a note of each loss that a policy may mean. Such a flow counts as not measured.
pub fn excuse(exam: &mut Diagnosis<'_>, scene: &PodNetwork<'_>, outcomes: &mut Vec<TrafficResult>) {
    outcomes.retain(|outcome| {
        if outcome.fate <= Delivery::OnlySmall {
            return true;
        }
        let Some(chain) = firewall::policy_on(exam, &scene.flow_of(outcome)) else {
            return true;
        };
        let text = format!(
            "a network policy ({chain}) decides on probes from {}, so their loss proves nothing",
            first_few(&outcome.pods)
        );
        exam.note(FindingCode::PodUnreachable, text);
        false
    });
}
