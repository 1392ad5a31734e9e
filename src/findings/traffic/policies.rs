//! A network policy loses packets on purpose. That is no fault, and a remedy must not undo it.

use super::outcome::{Fate, Outcome};
use super::scene::Scene;
use crate::analysis::attached::Pod;
use crate::findings::exam::Exam;
use crate::findings::finding::Code;
use crate::findings::firewall::{self, Way};
use crate::text::first_few;

/// The pods that may call anyone, or all of them if there is no such pod.
pub fn prefer_free<'p, 'a>(
    exam: &Exam<'_>,
    scene: &Scene<'_>,
    pods: &'p [Pod<'a>],
) -> Vec<&'p Pod<'a>> {
    let is_free = |pod: &&Pod| {
        pod.addresses.iter().all(|&from| {
            let address = scene.segment.gateway_of(from);
            let flow = scene.flow(from, &pod.node_link.name, Way::ToNode { address });
            firewall::policy_on(exam, &flow).is_none()
        })
    };
    let free: Vec<&Pod> = pods.iter().filter(is_free).collect();
    if free.is_empty() {
        pods.iter().collect()
    } else {
        free
    }
}

/// Makes a note of each loss that a policy may mean. Such a flow counts as not measured.
pub fn excuse(exam: &mut Exam<'_>, scene: &Scene<'_>, outcomes: &mut Vec<Outcome>) {
    outcomes.retain(|outcome| {
        if outcome.fate <= Fate::OnlySmall {
            return true;
        }
        let Some(chain) = firewall::policy_on(exam, &scene.flow_of(outcome)) else {
            return true;
        };
        let text = format!(
            "a network policy ({chain}) decides on probes from {}, so their loss proves nothing",
            first_few(&outcome.pods)
        );
        exam.note(Code::PodUnreachable, text);
        false
    });
}
