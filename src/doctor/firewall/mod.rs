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
pub fn explain(exam: &mut Diagnosis<'_>, flow: &TrafficFlow) -> bool {
    let Some(firewall) = read(exam, flow) else {
        return false;
    };
    let mut is_explained = false;
    for leg in legs::of(flow, FlowEvidence::Measured) {
        is_explained |= report_drops(exam, firewall, flow, &leg, FlowEvidence::Measured);
    }

    let is_one_family = Family::of(flow.address()) == Family::of(flow.pod);
    match flow.way {
        FlowDirection::Tunnel { .. } if is_explained && is_one_family => {
            let leg = legs::answers_to_node(flow, cluster_of(exam, flow));
            report_drops(exam, firewall, flow, &leg, FlowEvidence::Measured);
        }
        // Where nothing is meant to masquerade, the network may well route the pods' range.
        FlowDirection::Out { .. } if !is_explained || is_meant_to_masquerade(exam) => {
            is_explained |= report_no_masquerading(exam, firewall, flow);
        }
        _ => {}
    }
    is_explained
}

/// For a flow that could not be measured: reports only what is sure to stop it.
pub fn predict(exam: &mut Diagnosis<'_>, flow: &TrafficFlow) {
    if let Some(firewall) = read(exam, flow) {
        for leg in legs::of(flow, FlowEvidence::RulesOnly) {
            report_drops(exam, firewall, flow, &leg, FlowEvidence::RulesOnly);
        }

        // A cloud's gateway answers no probe, so this is all that shows a flushed nat table there.
        if matches!(flow.way, FlowDirection::Out { .. })
            && is_meant_to_masquerade(exam)
            && has_flanneld_chain(exam, Family::of(flow.pod))
        {
            report_no_masquerading(exam, firewall, flow);
        }
    }
}

/// Whether flanneld has masqueraded here. A subnet file alone may have been written by hand.
pub fn has_flanneld_chain(exam: &Diagnosis<'_>, family: Family) -> bool {
    let chain = (family, "FLANNEL-POSTRTG".to_string());
    matches!(exam.probes.nat_chains.get(&chain), Ok(true))
}

/// The chain of a network policy that decides on the flow's first packet. Its loss may be meant.
pub fn policy_on<'a>(exam: &Diagnosis<'a>, flow: &TrafficFlow) -> Option<&'a str> {
    let family = Family::of(flow.address());
    let firewall = exam.probes.firewalls.get(&family).ok()?;
    let first = &legs::of(flow, FlowEvidence::Measured)[0];
    let passages = walk::passages(firewall, &first.packet, 0);
    passages.iter().find_map(|it| it.policy)
}

/// The flow's hook counts as checked only if every table that can drop was read.
fn read<'a>(exam: &mut Diagnosis<'a>, flow: &TrafficFlow) -> Option<&'a Firewall> {
    let part = match flow.way {
        FlowDirection::ToNode { .. } | FlowDirection::Tunnel { .. } => FirewallPart::InputAndOutput,
        _ => FirewallPart::Forward,
    };
    let firewall = exam.probes.firewalls.get(&Family::of(flow.address()));
    let reason = match &firewall {
        Ok(firewall) => firewall
            .unread
            .iter()
            .find(|it| !it.is_nat)
            .map(|it| &it.reason),
        Err(error) => Some(&error.message),
    };
    note_coverage(exam, part, reason);
    firewall.ok()
}

/// One family that could not be read is enough to take `part` off the list of what was checked.
fn note_coverage(exam: &mut Diagnosis<'_>, part: FirewallPart, obstacle: Option<&String>) {
    let what: &'static str = part.into();
    if let Some(reason) = obstacle {
        exam.report.unread_firewall_parts.push(part);
        exam.report.checked.retain(|checked| *checked != what);
        exam.skipped(format!("{what}: {reason}"));
    } else if !exam.report.unread_firewall_parts.contains(&part) {
        exam.examined(what);
    }
}

fn report_drops(
    exam: &mut Diagnosis<'_>,
    firewall: &Firewall,
    flow: &TrafficFlow,
    leg: &FlowPacket,
    basis: FlowEvidence,
) -> bool {
    let code = match leg.need {
        Opening::Forward { .. } => FindingCode::ForwardDropped,
        _ => FindingCode::InputDropped,
    };
    // A program that no rule shows, such as one in eBPF, may mark packets.
    let marks = match basis {
        FlowEvidence::Measured => 0,
        FlowEvidence::RulesOnly => !KUBE_MARKS,
    };

    let mut is_dropped = false;
    for passage in walk::passages(firewall, &leg.packet, marks) {
        if !passage.drops() || !sees_it_as_it_is(&passage, flow, leg) {
            continue;
        }
        if basis == FlowEvidence::RulesOnly && is_opened_for_each_pod(exam, &passage) {
            continue;
        }
        let evidence = format!("{} drops {}", culprit(&passage), leg.what);
        if let Some(doubt) = passage.doubt {
            if basis == FlowEvidence::Measured {
                let rule = describe(passage.table, doubt);
                exam.note(code, format!("{evidence}, unless {rule} accepts it"));
            }
            continue;
        }

        is_dropped = true;
        let remedy = remedy::open(&passage, &leg.need, Family::of(flow.address()));
        let is_same = |it: &Finding| it.code == code && it.remedy == remedy;
        if !exam.report.findings.iter().any(is_same) {
            exam.find(code, evidence, remedy);
        }
    }
    is_dropped
}

/// Whether the chain sees the addresses and the state that the leg names.
fn sees_it_as_it_is(passage: &ChainResult<'_>, flow: &TrafficFlow, leg: &FlowPacket) -> bool {
    const DESTINATION_NAT: i64 = -100;
    const SOURCE_NAT: i64 = 100;

    let (hook, priority) = (passage.base.hook, passage.base.priority);
    let is_from_pod = leg.packet.source.link.as_ref() == Some(&flow.pod_link);
    match (&flow.way, hook) {
        // Towards the outside, a pod goes by the node's address.
        (FlowDirection::Out { .. }, Hook::Prerouting) => is_from_pod || priority > DESTINATION_NAT,
        (FlowDirection::Out { .. }, Hook::Postrouting) => !is_from_pod || priority <= SOURCE_NAT,
        _ => hook == Hook::Input || !matches!(leg.need, Opening::Answers { .. }),
    }
}

/// The firewall plugin lets each new pod through FORWARD of iptables or firewalld, and no other.
fn is_opened_for_each_pod(exam: &Diagnosis<'_>, passage: &ChainResult<'_>) -> bool {
    let table = passage.table;
    let is_in_reach = match table.tool {
        FirewallTool::Iptables { .. } => {
            table.name == "filter" && passage.base.hook == Hook::Forward
        }
        FirewallTool::Nft { .. } => table.name == "firewalld",
    };
    let chains = exam.analysis.live_chains().unwrap_or_default();
    is_in_reach
        && chains
            .iter()
            .any(|it| it.config.types().any(|name| name == "firewall"))
}

fn culprit(passage: &ChainResult<'_>) -> String {
    let (table, chain) = (passage.table, passage.chain);
    match (passage.fate, &table.tool) {
        (PacketFate::Dropped(place), _) => describe(table, place),
        (_, FirewallTool::Iptables { .. }) => format!("`-P {chain} DROP` in {}", title(table)),
        (_, FirewallTool::Nft { .. }) => {
            format!("the policy of the chain {chain} in {}", title(table))
        }
    }
}

fn describe(table: &FirewallTable, RuleLocation { chain, rule }: RuleLocation<'_>) -> String {
    let (name, title) = (&rule.name, title(table));
    match table.tool {
        FirewallTool::Iptables { .. } => format!("`{name}` in {title}"),
        FirewallTool::Nft { .. } => {
            format!("the rule with handle {name} of the chain {chain} in {title}")
        }
    }
}

fn title(table: &FirewallTable) -> String {
    match &table.tool {
        FirewallTool::Iptables { program } if table.name == "filter" => program.clone(),
        FirewallTool::Iptables { program } => format!("the {} table of {program}", table.name),
        FirewallTool::Nft { family } => format!("nft's table {family} {}", table.name),
    }
}

/// The range that flanneld names. A tunnel's flow has no pod to tell it by.
fn cluster_of(exam: &Diagnosis<'_>, flow: &TrafficFlow) -> IpNet {
    let chains = exam.analysis.live_chains().unwrap_or_default();
    let files = chains
        .iter()
        .filter_map(|it| exam.node.subnet_file(&it.config).ok()?);
    let mut networks = files.flat_map(|file| file.networks);
    networks
        .find(|it| it.contains(&flow.subnet))
        .unwrap_or(flow.cluster)
}

/// By flanneld, or by a plugin.
fn is_meant_to_masquerade(exam: &Diagnosis<'_>) -> bool {
    let chains = exam.analysis.live_chains().unwrap_or_default();
    chains.iter().any(|chain| {
        let file = exam.node.subnet_file(&chain.config).ok().flatten();
        let all = interfaces(&chain.config, file.as_ref());
        file.as_ref().is_some_and(|it| it.masquerades) || all.iter().any(Interface::masquerades)
    })
}

fn report_no_masquerading(
    exam: &mut Diagnosis<'_>,
    firewall: &Firewall,
    flow: &TrafficFlow,
) -> bool {
    let obstacle = firewall.unread.first().map(|it| &it.reason);
    note_coverage(exam, FirewallPart::Masquerading, obstacle);

    let first = &legs::of(flow, FlowEvidence::Measured)[0];
    let mut passages = walk::passages(firewall, &first.packet, 0);
    passages.retain(|it| it.base.is_nat);
    let may_translate = |it: &ChainResult<'_>| {
        it.doubt.is_some() || matches!(it.fate, PacketFate::Translated | PacketFate::Unknown)
    };
    if obstacle.is_some() || passages.iter().any(may_translate) {
        return false;
    }

    let of_iptables = passages
        .iter()
        .find(|it| matches!(it.table.tool, FirewallTool::Iptables { .. }));
    let has_iptables = exam.node.has_tool("iptables") || !exam.node.has_tool("nft");
    let evidence = format!(
        "no rule masquerades {}, so {} cannot answer unless it has a route to them",
        first.what,
        flow.address()
    );
    let remedy = remedy::masquerade(flow, of_iptables, has_iptables).comment(
        "that lasts until nat is flushed; flanneld with --ip-masq, or a plugin with ipMasq, writes such a rule when it or a pod starts",
    );
    exam.find(FindingCode::MasqueradeMissing, evidence, remedy);
    true
}
