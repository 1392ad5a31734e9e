//! Which firewall rules stop the pods' traffic, and how to let it through.
//!
//! A `TrafficFlow` (`flow.rs`) is split into packets (`legs.rs`), and each is followed through every base
//! chain on its way (`walk.rs`). Each chain that is sure to drop one is a finding, with a remedy for
//! that very chain (`remedy.rs`).
//!
//! Start with `explain`.

mod flow;
mod legs;
mod managers;
mod packet;
mod read;
mod remedy;
mod ruleset;
#[cfg(test)]
mod tests;
mod tools;
mod walk;

pub use flow::{FlowDirection, TrafficFlow, Tunnel};
pub use read::{has_nat_chain, read_firewall};
pub use ruleset::Firewall;
#[cfg(test)]
pub use ruleset::parse_iptables;
pub use tools::{check_mark_chain, check_tools};

use ipnet::IpNet;

use super::context::Diagnosis;
use super::finding::{Finding, FindingCode};
use super::report::FirewallPart;
use crate::cni::{Interface, interfaces};
use crate::sys::Family;
use legs::{FlowEvidence, FlowPacket, Opening};
use ruleset::{FirewallTable, FirewallTool, Hook};
use walk::{ChainResult, PacketFate, RuleLocation};

/// kube-proxy puts these on traffic to a Service, and on no other.
const KUBE_MARKS: u32 = 0xc000;

/// Reports all that stops a flow that was measured as lost, and returns whether there is any.
pub fn explain_loss(diagnosis: &mut Diagnosis<'_>, flow: &TrafficFlow) -> bool {
    let Some(firewall) = firewall_for(diagnosis, flow) else {
        return false;
    };
    let mut is_explained = false;
    for flow_packet in legs::packets_of(flow, FlowEvidence::Measured) {
        is_explained |= report_drops(
            diagnosis,
            firewall,
            flow,
            &flow_packet,
            FlowEvidence::Measured,
        );
    }

    let is_one_family = Family::of(flow.remote_address()) == Family::of(flow.pod);
    match flow.direction {
        FlowDirection::Tunnel { .. } if is_explained && is_one_family => {
            let flow_packet = legs::answers_to_node(flow, cluster_range(diagnosis, flow));
            report_drops(
                diagnosis,
                firewall,
                flow,
                &flow_packet,
                FlowEvidence::Measured,
            );
        }
        // Where nothing is meant to masquerade, the network may well route the pods' range.
        FlowDirection::ToOutside { .. } if !is_explained || is_meant_to_masquerade(diagnosis) => {
            is_explained |= report_no_masquerading(diagnosis, firewall, flow);
        }
        _ => {}
    }
    is_explained
}

/// For a flow that could not be measured: reports only what is sure to stop it.
pub fn predict_loss(diagnosis: &mut Diagnosis<'_>, flow: &TrafficFlow) {
    if let Some(firewall) = firewall_for(diagnosis, flow) {
        for flow_packet in legs::packets_of(flow, FlowEvidence::RulesOnly) {
            report_drops(
                diagnosis,
                firewall,
                flow,
                &flow_packet,
                FlowEvidence::RulesOnly,
            );
        }

        // A cloud's gateway answers no probe, so this is all that shows a flushed nat table there.
        if matches!(flow.direction, FlowDirection::ToOutside { .. })
            && is_meant_to_masquerade(diagnosis)
            && has_flanneld_chain(diagnosis, Family::of(flow.pod))
        {
            report_no_masquerading(diagnosis, firewall, flow);
        }
    }
}

/// Whether flanneld has masqueraded here. A subnet file alone may have been written by hand.
pub fn has_flanneld_chain(diagnosis: &Diagnosis<'_>, family: Family) -> bool {
    let chain = (family, "FLANNEL-POSTRTG".to_string());
    matches!(diagnosis.probes.nat_chains.get(&chain), Ok(true))
}

/// The chain of a network policy that decides on the flow's first packet. Its loss may be meant.
pub fn network_policy_chain<'a>(diagnosis: &Diagnosis<'a>, flow: &TrafficFlow) -> Option<&'a str> {
    let family = Family::of(flow.remote_address());
    let firewall = diagnosis.probes.firewalls.get(&family).ok()?;
    let first = &legs::packets_of(flow, FlowEvidence::Measured)[0];
    let chain_results = walk::walk_packet(firewall, &first.packet, 0);
    chain_results
        .iter()
        .find_map(|chain_result| chain_result.policy)
}

/// The flow's hook counts as checked only if every table that can drop was read.
fn firewall_for<'a>(diagnosis: &mut Diagnosis<'a>, flow: &TrafficFlow) -> Option<&'a Firewall> {
    let part = match flow.direction {
        FlowDirection::ToNode { .. } | FlowDirection::Tunnel { .. } => FirewallPart::InputAndOutput,
        _ => FirewallPart::Forward,
    };
    let firewall = diagnosis
        .probes
        .firewalls
        .get(&Family::of(flow.remote_address()));
    let reason = match &firewall {
        Ok(firewall) => firewall
            .unread
            .iter()
            .find(|unread| !unread.is_nat)
            .map(|unread| &unread.reason),
        Err(error) => Some(&error.message),
    };
    record_coverage(diagnosis, part, reason);
    firewall.ok()
}

/// One family that could not be read is enough to take `part` off the list of what was checked.
fn record_coverage(diagnosis: &mut Diagnosis<'_>, part: FirewallPart, obstacle: Option<&String>) {
    let what: &'static str = part.into();
    if let Some(reason) = obstacle {
        diagnosis.report.unread_firewall_parts.push(part);
        diagnosis.report.checked.retain(|checked| *checked != what);
        diagnosis.mark_not_checked(format!("{what}: {reason}"));
    } else if !diagnosis.report.unread_firewall_parts.contains(&part) {
        diagnosis.mark_checked(what);
    }
}

fn report_drops(
    diagnosis: &mut Diagnosis<'_>,
    firewall: &Firewall,
    flow: &TrafficFlow,
    flow_packet: &FlowPacket,
    basis: FlowEvidence,
) -> bool {
    let code = match flow_packet.opening {
        Opening::Forward { .. } => FindingCode::ForwardDropped,
        _ => FindingCode::InputDropped,
    };
    // A program that no rule shows, such as one in eBPF, may mark packets.
    let marks = match basis {
        FlowEvidence::Measured => 0,
        FlowEvidence::RulesOnly => !KUBE_MARKS,
    };

    let mut is_dropped = false;
    for chain_result in walk::walk_packet(firewall, &flow_packet.packet, marks) {
        if !chain_result.drops() || !chain_sees_packet_as_modelled(&chain_result, flow, flow_packet)
        {
            continue;
        }
        if basis == FlowEvidence::RulesOnly && is_opened_for_each_pod(diagnosis, &chain_result) {
            continue;
        }
        let evidence = format!(
            "{} drops {}",
            describe_drop(&chain_result),
            flow_packet.description
        );
        if let Some(doubt) = chain_result.doubt {
            if basis == FlowEvidence::Measured {
                let rule = describe_rule(chain_result.table, doubt);
                diagnosis.add_note(code, format!("{evidence}, unless {rule} accepts it"));
            }
            continue;
        }

        is_dropped = true;
        let remedy = remedy::allow_remedy(
            &chain_result,
            &flow_packet.opening,
            Family::of(flow.remote_address()),
        );
        let is_same = |finding: &Finding| finding.code == code && finding.remedy == remedy;
        if !diagnosis.report.findings.iter().any(is_same) {
            diagnosis.add_finding(code, evidence, remedy);
        }
    }
    is_dropped
}

/// Whether the chain sees the addresses and the state that the leg names.
fn chain_sees_packet_as_modelled(
    chain_result: &ChainResult<'_>,
    flow: &TrafficFlow,
    flow_packet: &FlowPacket,
) -> bool {
    const DESTINATION_NAT: i64 = -100;
    const SOURCE_NAT: i64 = 100;

    let (hook, priority) = (chain_result.base.hook, chain_result.base.priority);
    let is_from_pod = flow_packet.packet.source.link.as_ref() == Some(&flow.pod_link);
    match (&flow.direction, hook) {
        // Towards the outside, a pod goes by the node's address.
        (FlowDirection::ToOutside { .. }, Hook::Prerouting) => {
            is_from_pod || priority > DESTINATION_NAT
        }
        (FlowDirection::ToOutside { .. }, Hook::Postrouting) => {
            !is_from_pod || priority <= SOURCE_NAT
        }
        _ => hook == Hook::Input || !matches!(flow_packet.opening, Opening::Answers { .. }),
    }
}

/// The firewall plugin lets each new pod through FORWARD of iptables or firewalld, and no other.
fn is_opened_for_each_pod(diagnosis: &Diagnosis<'_>, chain_result: &ChainResult<'_>) -> bool {
    let table = chain_result.table;
    let is_in_reach = match table.tool {
        FirewallTool::Iptables { .. } => {
            table.name == "filter" && chain_result.base.hook == Hook::Forward
        }
        FirewallTool::Nft { .. } => table.name == "firewalld",
    };
    let chains = diagnosis.analysis.live_chains().unwrap_or_default();
    is_in_reach
        && chains
            .iter()
            .any(|chain| chain.config.types().any(|name| name == "firewall"))
}

fn describe_drop(chain_result: &ChainResult<'_>) -> String {
    let (table, chain) = (chain_result.table, chain_result.chain);
    match (chain_result.fate, &table.tool) {
        (PacketFate::Dropped(place), _) => describe_rule(table, place),
        (_, FirewallTool::Iptables { .. }) => {
            format!("`-P {chain} DROP` in {}", describe_table(table))
        }
        (_, FirewallTool::Nft { .. }) => {
            format!(
                "the policy of the chain {chain} in {}",
                describe_table(table)
            )
        }
    }
}

fn describe_rule(table: &FirewallTable, RuleLocation { chain, rule }: RuleLocation<'_>) -> String {
    let (name, title) = (&rule.name, describe_table(table));
    match table.tool {
        FirewallTool::Iptables { .. } => format!("`{name}` in {title}"),
        FirewallTool::Nft { .. } => {
            format!("the rule with handle {name} of the chain {chain} in {title}")
        }
    }
}

fn describe_table(table: &FirewallTable) -> String {
    match &table.tool {
        FirewallTool::Iptables { program } if table.name == "filter" => program.clone(),
        FirewallTool::Iptables { program } => format!("the {} table of {program}", table.name),
        FirewallTool::Nft { family } => format!("nft's table {family} {}", table.name),
    }
}

/// The range that flanneld names. A tunnel's flow has no pod to tell it by.
fn cluster_range(diagnosis: &Diagnosis<'_>, flow: &TrafficFlow) -> IpNet {
    let chains = diagnosis.analysis.live_chains().unwrap_or_default();
    let files = chains
        .iter()
        .filter_map(|chain| diagnosis.snapshot.subnet_file(&chain.config).ok()?);
    let mut networks = files.flat_map(|file| file.networks);
    networks
        .find(|range| range.contains(&flow.subnet))
        .unwrap_or(flow.cluster)
}

/// By flanneld, or by a plugin.
fn is_meant_to_masquerade(diagnosis: &Diagnosis<'_>) -> bool {
    let chains = diagnosis.analysis.live_chains().unwrap_or_default();
    chains.iter().any(|chain| {
        let file = diagnosis.snapshot.subnet_file(&chain.config).ok().flatten();
        let all = interfaces(&chain.config, file.as_ref());
        file.as_ref().is_some_and(|file| file.masquerades) || all.iter().any(Interface::masquerades)
    })
}

fn report_no_masquerading(
    diagnosis: &mut Diagnosis<'_>,
    firewall: &Firewall,
    flow: &TrafficFlow,
) -> bool {
    let obstacle = firewall.unread.first().map(|unread| &unread.reason);
    record_coverage(diagnosis, FirewallPart::Masquerading, obstacle);

    let first = &legs::packets_of(flow, FlowEvidence::Measured)[0];
    let mut chain_results = walk::walk_packet(firewall, &first.packet, 0);
    chain_results.retain(|chain_result| chain_result.base.is_nat);
    let may_translate = |chain_result: &ChainResult<'_>| {
        chain_result.doubt.is_some()
            || matches!(
                chain_result.fate,
                PacketFate::Translated | PacketFate::Unknown
            )
    };
    if obstacle.is_some() || chain_results.iter().any(may_translate) {
        return false;
    }

    let of_iptables = chain_results
        .iter()
        .find(|chain_result| matches!(chain_result.table.tool, FirewallTool::Iptables { .. }));
    let has_iptables =
        diagnosis.snapshot.has_tool("iptables") || !diagnosis.snapshot.has_tool("nft");
    let evidence = format!(
        "no rule masquerades {}, so {} cannot answer unless it has a route to them",
        first.description,
        flow.remote_address()
    );
    let remedy = remedy::masquerade_command(flow, of_iptables, has_iptables).comment(
        "that lasts until nat is flushed; flanneld with --ip-masq, or a plugin with ipMasq, writes such a rule when it or a pod starts",
    );
    diagnosis.add_finding(FindingCode::MasqueradeMissing, evidence, remedy);
    true
}
