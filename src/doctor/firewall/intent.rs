//! Tells a loss that somebody intends, or that hits only `doctor`'s probes, from a fault.
//!
//! A rule that singles out the pods was put there on purpose. What it blocks outside the cluster is
//! no fault, and no remedy may get around it.

use std::collections::BTreeSet;

use super::flow::{FlowDirection, TrafficFlow};
use super::packets::{FlowEvidence, FlowPacket, Opening, icmp_packets, packets_of};
use super::ruleset::{Firewall, FirewallRule, FirewallTable, RuleAction, RuleCondition, Side};
use super::walk::{self, ChainResult, Packet, PacketFate};
use super::{describe_drop, outside_address};
use crate::doctor::context::Diagnosis;
use crate::sys::Family;

/// Why the loss of a probe is no fault. Each variant names the rule or the chain.
pub enum HarmlessLoss {
    /// A network policy decides on the packet.
    Policy(String),
    OnPurpose(String),
    /// The firewall drops the ICMP that the probe needs, and passes TCP and UDP.
    OnlyIcmp(String),
}

/// Returns the reason why the measured loss of `flow` is no fault, if there is one.
pub fn why_loss_is_harmless(diagnosis: &Diagnosis<'_>, flow: &TrafficFlow) -> Option<HarmlessLoss> {
    if let Some(policy) = network_policy(diagnosis, flow) {
        return Some(HarmlessLoss::Policy(policy.into()));
    }
    let firewall = diagnosis.probes.firewalls.get(&flow.family()).ok()?;
    let packets = packets_of(flow, FlowEvidence::Measured);
    let drops_of = |packet| sure_drops(firewall, packet);
    let drops = Vec::from_iter(packets.iter().flat_map(|each| drops_of(&each.packet)));

    if let Some(first) = drops.first() {
        let is_intended = |drop: &&ChainResult<'_>| is_on_purpose(firewall, drop, flow);
        let intended = match flow.direction {
            // If another chain drops it by accident, the later check of the rules reports that.
            FlowDirection::ToOutside { .. } => drops.iter().find(is_intended),
            _ => drops.iter().all(|drop| is_intended(&drop)).then_some(first),
        };
        return intended.map(|drop| HarmlessLoss::OnPurpose(describe_drop(drop)));
    }
    let is_forwarded = !matches!(flow.direction, FlowDirection::ToNode { .. });
    let icmp = icmp_packets(flow);
    let drop = icmp
        .iter()
        .flat_map(|packet| sure_drops(firewall, packet))
        .next();
    drop.filter(|_drop| is_forwarded)
        .map(|drop| HarmlessLoss::OnlyIcmp(describe_drop(&drop)))
}

/// Returns the chain or the table of a network policy that the flow's first packet may meet. A rule
/// that drops the packets of just some of the node's pods counts as such a policy.
pub fn network_policy<'a>(diagnosis: &Diagnosis<'a>, flow: &TrafficFlow) -> Option<&'a str> {
    let firewall = diagnosis.probes.firewalls.get(&flow.family()).ok()?;
    let first = &packets_of(flow, FlowEvidence::Measured)[0];
    let chain_results = walk::walk_packet(firewall, &first.packet, 0);
    let mut unread = firewall.unread.iter().map(|unread| unread.table.as_str());
    let met = chain_results.iter().find_map(|result| result.policy);
    let is_for_some_pods = |condition: &RuleCondition| {
        matches!(condition, RuleCondition::Address(Side::Source, _))
            && names_some_pods(condition, flow)
    };
    let mut drops = chain_results.iter().filter(|result| result.drops());
    let quarantine = drops.find(|drop| is_decided_by(drop, &is_for_some_pods));
    met.or(quarantine.map(|drop| drop.chain))
        .or(unread.find(|table| walk::is_network_policy_table(table)))
}

/// Returns true if `drop` keeps the pods from something outside the cluster on purpose.
///
/// - From or to the outside, that is so if the rule singles out the pods.
/// - To a host nearby, it is also so if the same chain lets the pods reach hosts far away.
/// - To the node itself, the rule must single out the pods, and still let them answer the kubelet.
pub fn is_on_purpose(firewall: &Firewall, drop: &ChainResult<'_>, flow: &TrafficFlow) -> bool {
    let is_dropped_there = |packet: &Packet| {
        let is_same_chain = |other: &ChainResult<'_>| {
            std::ptr::eq(other.table, drop.table) && other.chain == drop.chain
        };
        sure_drops(firewall, packet).iter().any(is_same_chain)
    };
    match &flow.direction {
        FlowDirection::FromOutside { .. } => singles_out_pods(drop, flow),
        FlowDirection::ToOutside { link, .. } => {
            let far_away = TrafficFlow {
                direction: FlowDirection::ToOutside {
                    address: outside_address(Family::of(flow.pod)),
                    link: link.clone(),
                },
                ..flow.clone()
            };
            let packets = packets_of(&far_away, FlowEvidence::Measured);
            singles_out_pods(drop, flow)
                || !packets.iter().any(|each| is_dropped_there(&each.packet))
        }
        FlowDirection::ToNode { .. } => {
            let packets = packets_of(flow, FlowEvidence::Measured);
            let [from_pod, to_pod] = [0, 1].map(|index| &packets[index].packet);
            singles_out_pods(drop, flow)
                && is_dropped_there(from_pod)
                && !is_dropped_there(&to_pod.answer())
        }
        _ => false,
    }
}

/// Returns what a remedy may allow in order to get `packet` past `drop`, or `None` if only a person
/// can say.
///
/// A rule that closes certain ports, or that singles out the pods, gets the narrowest opening that
/// will do. A rule that does both means just what it says, and gets none. Nor does a rule that
/// stands ahead of a network policy, since pods' new connections would then skip that policy.
pub fn permitted_opening<'p>(
    drop: &ChainResult<'_>,
    flow: &TrafficFlow,
    packet: &'p FlowPacket,
) -> Option<&'p Opening> {
    let closes_ports = is_decided_by(drop, &|condition| {
        matches!(condition, RuleCondition::Port(..))
    });
    let skips_a_policy = packet.opening.admits_pods_connections()
        && is_ahead_of_restriction(drop, &|condition| names_some_pods(condition, flow));
    if skips_a_policy || (closes_ports && singles_out_pods(drop, flow)) {
        None
    } else if closes_ports
        || is_ahead_of_restriction(drop, &|condition| names_pods(condition, flow))
    {
        packet.narrow_opening.as_ref()
    } else {
        Some(&packet.opening)
    }
}

/// Returns true if a rule that accepts packets ahead of `drop` would get around a rule that drops
/// those which `picks_pods` names: that one, or a later one.
fn is_ahead_of_restriction(
    drop: &ChainResult<'_>,
    picks_pods: &dyn Fn(&RuleCondition) -> bool,
) -> bool {
    let rules = &drop.table.chains[drop.chain].rules;
    let later = &rules[drop.exit.unwrap_or(rules.len())..];
    restricts_pods(drop.table, later, picks_pods, false, &mut BTreeSet::new())
}

/// Returns true if `rules`, or a chain that they lead to, drop packets for being the pods'.
/// `is_for_pods` says that a jump on the way there has singled out the pods already.
fn restricts_pods<'a>(
    table: &'a FirewallTable,
    rules: &'a [FirewallRule],
    picks_pods: &dyn Fn(&RuleCondition) -> bool,
    is_for_pods: bool,
    seen: &mut BTreeSet<(&'a str, bool)>,
) -> bool {
    rules.iter().any(|rule| {
        let is_for_pods = is_for_pods || asks_for(&rule.condition, picks_pods);
        match &rule.action {
            RuleAction::Drop => is_for_pods,
            RuleAction::Jump(next) | RuleAction::Goto(next) if seen.insert((next, is_for_pods)) => {
                let chain = table.chains.get(next);
                chain.is_some_and(|chain| {
                    restricts_pods(table, &chain.rules, picks_pods, is_for_pods, seen)
                })
            }
            _ => false,
        }
    })
}

/// Returns true if the rule that drops the packet, or a jump to it, names the pods.
fn singles_out_pods(drop: &ChainResult<'_>, flow: &TrafficFlow) -> bool {
    is_decided_by(drop, &|condition| names_pods(condition, flow))
}

/// Returns true if the rule that drops the packet, or a jump to it, has such a condition.
fn is_decided_by(drop: &ChainResult<'_>, is_wanted: &dyn Fn(&RuleCondition) -> bool) -> bool {
    let mut rules = drop.deciding_rules.iter();
    matches!(drop.fate, PacketFate::Dropped(_))
        && rules.any(|rule| asks_for(&rule.condition, is_wanted))
}

/// Returns true if a part of `condition` that is not negated `is_wanted`.
fn asks_for(condition: &RuleCondition, is_wanted: &dyn Fn(&RuleCondition) -> bool) -> bool {
    match condition {
        RuleCondition::All(parts) | RuleCondition::Any(parts) => {
            parts.iter().any(|part| asks_for(part, is_wanted))
        }
        single => is_wanted(single),
    }
}

/// Returns true if `condition` asks for the pods' addresses or their link.
fn names_pods(condition: &RuleCondition, flow: &TrafficFlow) -> bool {
    match condition {
        RuleCondition::Address(_, range) => {
            flow.cluster.contains(range.start()) && flow.cluster.contains(range.end())
        }
        RuleCondition::Link(_, name) => name != "*" && walk::is_link_named(&flow.pod_link, name),
        _ => false,
    }
}

/// Returns true if `condition` asks for the addresses of just some of the node's pods.
fn names_some_pods(condition: &RuleCondition, flow: &TrafficFlow) -> bool {
    matches!(condition, RuleCondition::Address(_, range)
        if flow.subnet.network() < *range.start() && *range.end() < flow.subnet.broadcast())
}

fn sure_drops<'a>(firewall: &'a Firewall, packet: &Packet) -> Vec<ChainResult<'a>> {
    let mut results = walk::walk_packet(firewall, packet, 0);
    results.retain(|result| result.drops() && result.doubt.is_none());
    results
}
