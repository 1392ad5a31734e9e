//! Measures running pods' traffic, and only then looks for what stops it.
//!
//! 1. `defects.rs` reports what the pods' own links and routes show.
//! 2. `probes.rs` has probes sent from up to three pods, and says what became of each kind.
//! 3. `losses.rs` reports each loss, after its causes. `tunnel.rs` does that for the node's own.
//! 4. A packet that passed turns each finding that predicted its loss into a note.
//! 5. What was not measured is left to the firewall's rules, in `unmeasured.rs`.
//!
//! A pod's silence counts only where the node gets an answer, and only if all tried pods share it.

mod defects;
mod losses;
mod probes;
mod tunnel;
mod unmeasured;

use self::probes::{Fate, Goal, Outcome};
use super::exam::{Effort, Exam, InUse};
use super::finding::Code;
use super::peers::Round;
use crate::analysis::attached::{self, Pod, Segment};
use crate::model::network::Network;
use crate::model::peer::PeerState;

const WHAT: &str = "pods' own traffic";

/// What the steps share about one network.
struct Scene<'a> {
    segment: Segment,
    live: &'a Network,
    round: &'a Round<'a>,
}

pub fn check(exam: &mut Exam<'_>, networks: &[InUse], round: &Round<'_>) {
    let node = exam.node;
    let Ok(Ok(live)) = node.network() else {
        return;
    };

    let mut outcomes = Vec::new();
    for network in networks.iter().filter(|it| !it.is_going) {
        let subnet_file = node.subnet_file(&network.config).unwrap_or_default();
        let Some(segment) = Segment::of(&network.config, subnet_file.as_ref()) else {
            let name = network.config.name();
            exam.skipped(format!("{WHAT}: the node is not the gateway of {name}"));
            continue;
        };
        let scene = Scene {
            segment,
            live,
            round,
        };

        let pods = attached::list(node, &network.config).map_err(|error| error.message);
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
        outcomes.extend(measured);
    }

    overrule_by_node(exam, round);
    overrule_by_pods(exam, &outcomes);
    tunnel::explain(exam, round);
    exam.report.measured.passed = probes::summary(&outcomes, round);
}

fn measure(
    exam: &mut Exam<'_>,
    scene: &Scene<'_>,
    pods: &[Pod<'_>],
) -> Result<Vec<Outcome>, String> {
    exam.examined("the pods' links, routes and MTU");
    defects::check(exam, scene, pods);
    if exam.effort == Effort::Quiet {
        return Err("peer-check is off".into());
    }

    let outcomes = probes::outcomes(exam, scene, pods)?;
    exam.examined(WHAT);
    exam.report.measured.from_pod = true;
    losses::check(exam, scene, &outcomes);

    let is_uniform = pods.iter().all(|it| Some(it.mtu()) == scene.segment.mtu);
    let to_peers = outcomes.iter().filter(|it| it.goal.is_peer());
    if is_uniform && all_pass(to_peers) {
        overrule(exam, Code::MtuTooLarge, "a pod's largest packets");
    }
    Ok(outcomes)
}

fn all_pass<'a>(outcomes: impl Iterator<Item = &'a Outcome>) -> bool {
    let mut outcomes = outcomes.peekable();
    outcomes.peek().is_some() && outcomes.all(|it| it.fate == Fate::Passed)
}

/// A tunnel that is down while every family's peers answer is one that a former back end has left.
fn overrule_by_node(exam: &mut Exam<'_>, round: &Round<'_>) {
    let Some(listing) = &round.listing else {
        return;
    };
    let is_reached = |state| matches!(state, PeerState::Reachable | PeerState::PathMtu);
    let mut states = round.sightings.iter().map(|it| it.state());
    if listing.families_without_peers().is_empty()
        && round.lost().is_empty()
        && states.any(is_reached)
        && !exam.has_found(Code::PeerRouteMissing)
    {
        overrule(exam, Code::TunnelDown, "packets to other nodes");
        overrule(exam, Code::TunnelRange, "packets to other nodes");
    }
}

fn overrule_by_pods(exam: &mut Exam<'_>, outcomes: &[Outcome]) {
    let to_gateway = || outcomes.iter().filter(|it| it.goal == Goal::Gateway);
    if all_pass(to_gateway()) {
        overrule(exam, Code::BridgeDown, "pods' packets to their gateway");
    }
    if all_pass(outcomes.iter().filter(|it| it.goal.is_peer())) {
        overrule(exam, Code::PeerUnreachable, "pods' packets to those peers");
        overrule(exam, Code::PathMtu, "a pod's largest packets");
    }

    // Forwarding has a switch for each link and family, so every way must have been tried.
    let ways_out = outcomes.iter().filter(|it| it.goal == Goal::Out);
    if all_pass(outcomes.iter()) && ways_out.count() == to_gateway().count() {
        overrule(exam, Code::ForwardingOff, "pods' packets");
    }
}

fn overrule(exam: &mut Exam<'_>, code: Code, packets: &str) {
    let findings = &mut exam.report.findings;
    let overruled: Vec<_> = findings.extract_if(.., |it| it.code == code).collect();
    for finding in overruled {
        let text = format!("{packets} pass, against this sign: {}", finding.evidence);
        exam.note(code, text);
    }
}
