//! Whether the chain finds its firewall tools, and the firewall lets the pods' traffic through.

mod flow;
mod rules;

use ipnet::IpNet;

pub use self::flow::{Flow, Tunnel, Way};
use self::rules::{Direction, Packet, Rules};
use super::exam::Exam;
use super::finding::Code;
use super::shell::sh;
use crate::cni::config::NetworkConfig;
use crate::cni::interface::Interface;
use crate::cni::subnet::SubnetFile;
use crate::model::network::Family;
use crate::model::version::Version;
use crate::snapshot::answers::FilterTable;

/// Reports all that stops a flow that was measured as lost, and returns whether there is any.
pub fn explain(exam: &mut Exam<'_>, flow: &Flow) -> bool {
    predict(exam, flow);
    exam.has_found(Code::ForwardDropped)
}

/// For a flow that could not be measured: reports only what is sure to stop it.
pub fn predict(exam: &mut Exam<'_>, flow: &Flow) {
    if matches!(flow.way, Way::ToNode { .. } | Way::Tunnel { .. }) {
        return;
    }
    let tables = exam.node.answers.firewalls.get(&Family::of(flow.pod));
    for table in exam.readable("the firewall", tables).into_iter().flatten() {
        check_policy(exam, table, flow.subnet, flow.cluster, Some(&flow.pod_link));
    }
}

/// `predict`, for the way out of each of an interface's ranges.
pub fn check_rules(
    exam: &mut Exam<'_>,
    config: &NetworkConfig,
    interface: &Interface<'_>,
    subnet_file: Option<&SubnetFile>,
) {
    // The firewall plugin lets each pod through by itself.
    if !exam.is_full() || !interface.is_gateway() || config.types().any(|name| name == "firewall") {
        return;
    }

    for range in interface.range_sets().concat() {
        let networks = subnet_file.into_iter().flat_map(|file| &file.networks);
        let pods = networks
            .copied()
            .find(|network| network.contains(&range.subnet))
            .unwrap_or(range.subnet);
        let family = if range.gateway.is_ipv4() {
            Family::Ipv4
        } else {
            Family::Ipv6
        };
        let tables = exam.readable("the firewall", exam.node.answers.firewalls.get(&family));
        for table in tables.into_iter().flatten() {
            check_policy(exam, table, range.subnet, pods, interface.bridge());
        }
    }
}

pub fn check_tools(exam: &mut Exam<'_>, interface: &Interface<'_>) {
    for tool in interface.firewall_tools() {
        if !exam.node.is_whole_node() || exam.runtime.is_embedded {
            exam.skipped(format!("whether the node has {tool}"));
            continue;
        }
        exam.examined("the firewall's tools");
        let is_replaced = tool != "nft" && falls_back_on_nft(exam, interface);
        if !exam.node.has_tool(tool) && !is_replaced {
            let package = if tool == "nft" {
                "nftables"
            } else {
                "iptables"
            };
            let evidence = format!(
                "{} needs {tool} for every pod, and the node has none",
                interface.plugin
            );
            exam.find(
                Code::FirewallToolMissing,
                evidence,
                sh!(
                    "apt-get install -y {package} || dnf install -y {package}",
                    package
                ),
            );
        }
    }
}

/// From v1.6.0, masquerading with no back end named uses nft on a node without iptables. A plugin
/// whose release is unknown may be that recent.
fn falls_back_on_nft(exam: &Exam<'_>, interface: &Interface<'_>) -> bool {
    let plugin = exam
        .report
        .chain
        .iter()
        .find(|plugin| plugin.name == interface.plugin);
    let version = plugin.and_then(|plugin| plugin.version.as_ref()?.parse::<Version>().ok());
    interface.masquerades()
        && interface.text("ipMasqBackend").is_none()
        && version.is_none_or(|version| version.numbers >= [1, 6, 0])
        && !exam.node.has_tool("iptables")
        && exam.node.has_tool("nft")
}

fn check_policy(
    exam: &mut Exam<'_>,
    table: &FilterTable,
    subnet: IpNet,
    pods: IpNet,
    bridge: Option<&str>,
) {
    let tool = &table.tool;
    let Some(rules) = &table.rules else {
        return exam.skipped(format!(
            "the firewall's FORWARD policy, since {tool} cannot be run here"
        ));
    };
    exam.examined("the firewall's FORWARD policy");
    let rules = Rules::parse(rules);
    for (direction, what) in [
        (Direction::Out, "the traffic from the pods"),
        (Direction::Back, "the return traffic to the pods"),
    ] {
        let Some(rule) = rules.drops(&Packet {
            direction,
            subnet,
            pods,
            bridge,
        }) else {
            continue;
        };
        let evidence = format!(
            "`{rule}` in {tool} drops {what} in {subnet}, and no rule before it accepts it"
        );
        let remedy = sh!(
            "{tool} -I FORWARD -s {pods} -j ACCEPT && {tool} -I FORWARD -d {pods} -j ACCEPT",
            tool,
            pods
        )
        .comment("and keep that in your firewall");
        return exam.find(Code::ForwardDropped, evidence, remedy);
    }
}
