//! Finds the firewall rules that stop pods' traffic, and says how to let it through. Start with
//! `explain_loss`, for a flow that was measured as lost. `predict_loss` takes one that was not.
//!
//! 1. `read.rs` runs the node's iptables and nft, and `ruleset/` parses their output into one form.
//! 2. `flow.rs` describes a `TrafficFlow`, and `packets.rs` lists the packets that it needs.
//! 3. `walk.rs` follows each packet through every base chain on its way.
//! 4. This file reports each chain that is sure to drop a packet, and `remedy.rs` builds the
//!    command that opens that very chain.
//!
//! A rule that is not understood may match or not, and so never makes a drop sure.
//!
//! `intent.rs` tells the drops that somebody intends. For Services and host ports,
//! `redirections.rs` follows the NAT rules, and `kube_proxy.rs` knows how kube-proxy writes them.
//! `plugin_tools.rs` is a check of its own: that plugins find the firewall programs they call.

mod flow;
mod intent;
mod kube_proxy;
mod packets;
mod plugin_tools;
mod read;
mod redirections;
mod remedy;
mod ruleset;
#[cfg(test)]
mod tests;
mod walk;

pub use flow::{FlowDirection, Protocol, TrafficFlow, Tunnel, outside_address};
pub use intent::{HarmlessLoss, network_policy, why_loss_is_harmless};
pub use kube_proxy::{API_SERVICE, DNS_PORT, Service, find_services};
pub use plugin_tools::{check_mark_chain, check_tools};
pub use read::{has_nat_chain, read_endpoint_addresses, read_firewall};
pub use redirections::{Redirection, Redirections, obstacle_remedy};
pub use ruleset::Firewall;
#[cfg(test)]
pub use ruleset::parse_iptables;

use std::net::SocketAddr;

use ipnet::IpNet;

use super::context::Diagnosis;
use super::finding::{Finding, FindingCode};
use super::remedy::ShellCommand;
use super::report::FirewallPart;
use crate::cni::{Interface, interfaces};
use crate::peers;
use crate::sys::Family;
use packets::{FlowEvidence, FlowPacket, Opening, answers_to_node, packets_of};
use ruleset::{DESTINATION_NAT, FirewallTable, FirewallTool, Hook};
use walk::{ChainResult, PacketFate, RuleLocation};

/// The mark bits that kube-proxy puts on traffic to a Service, and on no other.
const KUBE_MARKS: u32 = 0xc000;

/// Reports every firewall rule that stops a flow which was measured as lost, and missing
/// masquerading. Returns true if it found a cause.
pub fn explain_loss(diagnosis: &mut Diagnosis<'_>, flow: &TrafficFlow) -> bool {
    let Some(firewall) = firewall_for(diagnosis, flow) else {
        return false;
    };
    let mut is_explained = false;
    for flow_packet in packets_of(flow, FlowEvidence::Measured) {
        is_explained |= report_drops(
            diagnosis,
            firewall,
            flow,
            &flow_packet,
            FlowEvidence::Measured,
        );
    }

    let is_one_family = flow.family() == Family::of(flow.pod);
    match flow.direction {
        FlowDirection::Tunnel { .. } if is_explained && is_one_family => {
            let flow_packet = answers_to_node(flow, cluster_range(diagnosis, flow));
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
        FlowDirection::ToEndpoint {
            endpoint,
            link: Some(_),
            ..
        } if !is_explained
            && !flow.cluster.contains(&endpoint.ip())
            && is_meant_to_masquerade(diagnosis) =>
        {
            is_explained = report_no_masquerading(diagnosis, firewall, flow);
        }
        _ => {}
    }
    is_explained
}

/// Reports the firewall rules that are sure to stop a flow which could not be measured. Returns
/// true if there is one.
pub fn predict_loss(diagnosis: &mut Diagnosis<'_>, flow: &TrafficFlow) -> bool {
    let mut is_dropped = false;
    if let Some(firewall) = firewall_for(diagnosis, flow) {
        for flow_packet in packets_of(flow, FlowEvidence::RulesOnly) {
            is_dropped |= report_drops(
                diagnosis,
                firewall,
                flow,
                &flow_packet,
                FlowEvidence::RulesOnly,
            );
        }

        // A cloud's gateway answers no probe, so this is all that shows a flushed nat table there.
        let needs_masquerading = matches!(flow.direction, FlowDirection::ToOutside { .. })
            && is_meant_to_masquerade(diagnosis)
            && has_flanneld_run(diagnosis, Family::of(flow.pod));
        if needs_masquerading {
            report_no_masquerading(diagnosis, firewall, flow);
        }
    }
    is_dropped
}

/// Adds notes on what may stop pods beyond the node's gateway, which `flow` has reached, and past
/// which nothing is sent: a rule that diverts their traffic, or the lack of one that masquerades
/// it.
pub fn note_what_lies_beyond(diagnosis: &mut Diagnosis<'_>, flow: &TrafficFlow) {
    let Ok(firewall) = diagnosis.probes.firewalls.get(&flow.family()) else {
        return;
    };
    let web_server = SocketAddr::new(outside_address(flow.family()), 443);
    let diversions = redirections_from_pod(firewall, flow, web_server, Protocol::Tcp).all;
    if let Some(rule) = diversions.iter().find(|rule| rule.is_sure) {
        let text = format!(
            "{} diverts the pods' connections to the outside, as to a proxy; whether they get through was not tried",
            rule.describe()
        );
        diagnosis.add_note(FindingCode::NoEgress, text);
    }
    if let Some(command) = missing_masquerading(diagnosis, firewall, flow) {
        let text = format!(
            "no rule masquerades the traffic from the pods in {}. The node's gateway has a route to them, but hosts beyond it may have none; if pods cannot reach those, run `{command}`",
            flow.subnet
        );
        diagnosis.add_note(FindingCode::MasqueradeMissing, text);
    }
}

/// Returns the rules that would send the call of the flow's pod to `to` elsewhere.
pub fn redirections_from_pod<'a>(
    firewall: &'a Firewall,
    flow: &TrafficFlow,
    to: SocketAddr,
    protocol: Protocol,
) -> Redirections<'a> {
    redirections::find_redirections(firewall, &flow.call_from_pod(to, protocol))
}

/// Returns the rules that would send a call elsewhere which comes from outside the cluster, by
/// `link`, for the node's own address `to`.
pub fn redirections_from_outside<'a>(
    firewall: &'a Firewall,
    flow: &TrafficFlow,
    link: &str,
    to: SocketAddr,
    protocol: Protocol,
) -> Redirections<'a> {
    redirections::find_redirections(firewall, &flow.call_to_node(link, to, protocol))
}

/// Returns true if the firewall has flanneld's chain of iptables, or its table of nftables. Either
/// proves that flanneld has run here, while a subnet file may have been written by hand.
pub fn has_flanneld_rules(diagnosis: &Diagnosis<'_>, family: Family) -> bool {
    let chain = (family, "FLANNEL-POSTRTG".to_string());
    let has_table = |firewall: &Firewall| {
        let mut tables = firewall.tables.iter();
        tables.any(|table| table.name.starts_with("flannel-ipv"))
    };
    matches!(diagnosis.probes.nat_chains.get(&chain), Ok(true))
        || diagnosis.probes.firewalls.get(&family).is_ok_and(has_table)
}

/// Returns true if flanneld has run here, as its rules or its routes to other nodes show. With
/// nftables it never writes its rules again, so a flushed ruleset leaves only the routes.
fn has_flanneld_run(diagnosis: &Diagnosis<'_>, family: Family) -> bool {
    has_flanneld_rules(diagnosis, family)
        || peers::list_peers(diagnosis.analysis).is_ok_and(|list| list.count_of(family) > 0)
}

/// Returns the rules of the flow's address family, and records their coverage in the report. The
/// flow's part of the firewall counts as checked only if every table that can drop was read.
fn firewall_for<'a>(diagnosis: &mut Diagnosis<'a>, flow: &TrafficFlow) -> Option<&'a Firewall> {
    let part = match flow.direction {
        FlowDirection::ToNode { .. }
        | FlowDirection::ToEndpoint { link: None, .. }
        | FlowDirection::FromNodes { .. }
        | FlowDirection::Tunnel { .. } => FirewallPart::InputAndOutput,
        _ => FirewallPart::Forward,
    };
    let firewall = diagnosis.probes.firewalls.get(&flow.family());
    let reason = match &firewall {
        Ok(firewall) => firewall
            .unread
            .iter()
            .find(|unread| !unread.are_nat())
            .map(|unread| &unread.reason),
        Err(error) => Some(&error.message),
    };
    record_coverage(diagnosis, part, reason);
    firewall.ok()
}

/// Lists `part` as checked, or as not checked because of `obstacle`. One address family that could
/// not be read is enough to keep `part` off the list of what was checked.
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

/// Reports each base chain that is sure to drop `flow_packet`, and returns true if there is one. If
/// an earlier rule may accept the packet, a measured loss gets a note instead.
fn report_drops(
    diagnosis: &mut Diagnosis<'_>,
    firewall: &Firewall,
    flow: &TrafficFlow,
    flow_packet: &FlowPacket,
    basis: FlowEvidence,
) -> bool {
    let code = if flow_packet.packet.hooks().contains(&Hook::Forward) {
        FindingCode::ForwardDropped
    } else {
        FindingCode::InputDropped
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
        let is_opened = basis == FlowEvidence::RulesOnly
            && is_opened_for_each_pod(diagnosis, &chain_result, flow);
        if is_opened || walk::is_network_policy_table(&chain_result.table.name) {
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

        if intent::is_on_purpose(firewall, &chain_result, flow) {
            diagnosis.add_note(code, format!("{evidence}, which seems to be on purpose"));
            continue;
        }

        is_dropped = true;
        let opening = intent::permitted_opening(&chain_result, flow, flow_packet);
        let remedy = match opening {
            Some(opening) => remedy::allow_remedy(&chain_result, opening, flow.family()),
            None => remedy::show_chain_remedy(&chain_result),
        };
        let is_same = |finding: &Finding| finding.code == code && finding.remedy == remedy;
        if !diagnosis.report.findings.iter().any(is_same) {
            diagnosis.add_finding(code, evidence, remedy);
        }
    }
    is_dropped
}

/// Returns true if the chain sees the packet with the addresses and the state that `flow_packet`
/// gives it. Otherwise the chain's result proves nothing, as on the other side of NAT.
fn chain_sees_packet_as_modelled(
    chain_result: &ChainResult<'_>,
    flow: &TrafficFlow,
    flow_packet: &FlowPacket,
) -> bool {
    const SOURCE_NAT: i64 = 100;

    let (hook, priority) = (chain_result.base.hook, chain_result.base.priority);
    let is_from_pod = flow_packet.packet.source.link.as_ref() == Some(&flow.pod_link);
    match (&flow.direction, hook) {
        // Outside the node, masquerading has replaced the pod's address with the node's.
        (FlowDirection::ToOutside { .. }, Hook::Prerouting) => {
            is_from_pod || priority > DESTINATION_NAT
        }
        (FlowDirection::ToOutside { .. }, Hook::Postrouting) => {
            !is_from_pod || priority <= SOURCE_NAT
        }
        // Before NAT, the packet is still for the Service or the node.
        _ if flow_packet.packet.is_redirected && hook == Hook::Prerouting => {
            priority > DESTINATION_NAT
        }
        _ => hook == Hook::Input || !matches!(flow_packet.opening, Opening::Answers { .. }),
    }
}

/// Returns true if the `firewall` plugin is in use, and lets each new pod through this chain. It
/// does so for FORWARD of iptables and for firewalld, and for no other chain. A host port is
/// judged for a running pod, whose rules are there to be read.
fn is_opened_for_each_pod(
    diagnosis: &Diagnosis<'_>,
    chain_result: &ChainResult<'_>,
    flow: &TrafficFlow,
) -> bool {
    if matches!(flow.direction, FlowDirection::FromOutside { .. }) {
        return false;
    }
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

/// Names the rule, or else the chain's policy, that drops the packet.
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

/// Names a rule as its tool does: by its line for iptables, and by its handle for nft.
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

/// Returns the cluster's pod range from flanneld's subnet file, or else the flow's own. A tunnel's
/// flow is made without a pod, so it does not know that range.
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

/// Returns true if flanneld or a plugin of a live chain is set to masquerade the pods' traffic.
pub fn is_meant_to_masquerade(diagnosis: &Diagnosis<'_>) -> bool {
    let chains = diagnosis.analysis.live_chains().unwrap_or_default();
    chains.iter().any(|chain| {
        let file = diagnosis.snapshot.subnet_file(&chain.config).ok().flatten();
        let all = interfaces(&chain.config, file.as_ref());
        file.as_ref().is_some_and(|file| file.masquerades) || all.iter().any(Interface::masquerades)
    })
}

/// Reports that no rule masquerades a flow to the outside, and returns true if so.
fn report_no_masquerading(
    diagnosis: &mut Diagnosis<'_>,
    firewall: &Firewall,
    flow: &TrafficFlow,
) -> bool {
    let Some(command) = missing_masquerading(diagnosis, firewall, flow) else {
        return false;
    };
    let evidence = format!(
        "no rule masquerades the traffic from the pods in {} to the outside, so {} cannot answer unless it has a route to them",
        flow.subnet,
        flow.remote_address()
    );
    let remedy = command.comment(
        "that lasts until nat is flushed; flanneld with --ip-masq, or a plugin with ipMasq, writes such a rule when it or a pod starts",
    );
    if !diagnosis
        .report
        .findings
        .iter()
        .any(|known| known.remedy == remedy)
    {
        diagnosis.add_finding(FindingCode::MasqueradeMissing, evidence, remedy);
    }
    true
}

/// Returns the command that masquerades `flow`, if surely no rule does. Returns `None` if a table
/// could not be read, or if any rule may translate the packet.
fn missing_masquerading(
    diagnosis: &mut Diagnosis<'_>,
    firewall: &Firewall,
    flow: &TrafficFlow,
) -> Option<ShellCommand> {
    let obstacle = firewall.unread.first().map(|unread| &unread.reason);
    record_coverage(diagnosis, FirewallPart::Masquerading, obstacle);

    let first = &packets_of(flow, FlowEvidence::Measured)[0];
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
        return None;
    }

    let of_iptables = chain_results
        .iter()
        .find(|chain_result| matches!(chain_result.table.tool, FirewallTool::Iptables { .. }));
    let has_iptables =
        diagnosis.snapshot.has_tool("iptables") || !diagnosis.snapshot.has_tool("nft");
    Some(remedy::masquerade_command(flow, of_iptables, has_iptables))
}
