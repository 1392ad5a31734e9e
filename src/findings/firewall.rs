//! Whether the chain finds its firewall tools, and the firewall lets the pods' traffic through.

use std::path::Path;
use std::process::Command;
use std::time::Duration;

use ipnet::IpNet;

use super::exam::Exam;
use super::finding::Code;
use super::rules::{Direction, Packet, Rules};
use crate::cni::config::NetworkConfig;
use crate::cni::interface::Interface;
use crate::model::version::Version;
use crate::observe::probe::SEARCH_PATH;
use crate::observe::surroundings::{Surroundings, is_whole_node};
use crate::sys::process::{self, Ending};

pub fn check(
    exam: &mut Exam<'_>,
    config: &NetworkConfig,
    interface: &Interface<'_>,
    surroundings: &Surroundings,
) {
    check_tools(exam, interface);
    // The firewall plugin lets each pod through by itself.
    if !exam.is_full()
        || surroundings.network.is_err()
        || !interface.is_gateway()
        || config.types().any(|name| name == "firewall")
    {
        return;
    }

    for range in interface.range_sets().concat() {
        let networks = surroundings
            .subnet_file(config)
            .into_iter()
            .flat_map(|file| &file.networks);
        let pods = networks
            .copied()
            .find(|network| network.contains(&range.subnet))
            .unwrap_or(range.subnet);
        for tool in tools_with_rules(range.subnet) {
            check_policy(exam, &tool, range.subnet, pods, interface.bridge());
        }
    }
}

fn check_tools(exam: &mut Exam<'_>, interface: &Interface<'_>) {
    for tool in interface.firewall_tools() {
        if !is_whole_node(exam.root) || exam.runtime.is_embedded {
            exam.skipped(format!("whether the node has {tool}"));
            continue;
        }
        exam.examined("the firewall's tools");
        let is_replaced = tool != "nft" && falls_back_on_nft(exam, interface);
        if !has_tool(exam, tool) && !is_replaced {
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
                format!("apt-get install -y {package} || dnf install -y {package}"),
            );
        }
    }
}

fn has_tool(exam: &Exam<'_>, tool: &str) -> bool {
    let mut dirs = SEARCH_PATH.split(':').chain(["/run/current-system/sw/bin"]);
    dirs.any(|dir| exam.exists(Path::new(dir).join(tool)))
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
        && !has_tool(exam, "iptables")
        && has_tool(exam, "nft")
}

/// The older kind is asked only if it has a table, since asking would make one.
fn tools_with_rules(subnet: IpNet) -> Vec<String> {
    let family = if subnet.addr().is_ipv4() { "ip" } else { "ip6" };
    let has_legacy = std::fs::read_to_string(format!("/proc/net/{family}_tables_names"))
        .is_ok_and(|names| names.contains("filter"));
    let kinds = ["nft"].into_iter().chain(has_legacy.then_some("legacy"));
    kinds.map(|kind| format!("{family}tables-{kind}")).collect()
}

fn check_policy(exam: &mut Exam<'_>, tool: &str, subnet: IpNet, pods: IpNet, bridge: Option<&str>) {
    let Some(rules) = rules(tool) else {
        return exam.skipped(format!(
            "the firewall's FORWARD policy, since {tool} cannot be run here"
        ));
    };
    exam.examined("the firewall's FORWARD policy");
    let rules = Rules::parse(&rules);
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
        let remedy = format!(
            "{tool} -I FORWARD -s {pods} -j ACCEPT && {tool} -I FORWARD -d {pods} -j ACCEPT  # and keep that in your firewall"
        );
        return exam.find(Code::ForwardDropped, evidence, remedy);
    }
}

/// The whole filter table or, if that is too long to take in, FORWARD alone.
fn rules(tool: &str) -> Option<String> {
    for arguments in [&["-S"][..], &["-S", "FORWARD"]] {
        let mut command = Command::new(tool);
        command.args(arguments).env_clear().env("PATH", SEARCH_PATH);
        match process::run(&mut command, b"", Duration::from_secs(10)).ok()? {
            Ending::Exited { status, stdout, .. } if status.success() => {
                return Some(String::from_utf8_lossy(&stdout).into());
            }
            Ending::PrintsWithoutEnd => {}
            _ => return None,
        }
    }
    None
}
