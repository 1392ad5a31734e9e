//! Checks that the plugins find the programs and the chains that they need to write their rules.

use crate::cni::{Interface, NetworkConfig, SubnetFile, Version, interfaces};
use crate::doctor::context::Diagnosis;
use crate::doctor::finding::FindingCode;
use crate::doctor::remedy::sh;
use crate::sys::Family;
use crate::trial;

/// Reports each firewall program, such as iptables, that the plugin of `interface` needs and the
/// node lacks.
pub fn check_tools(diagnosis: &mut Diagnosis<'_>, interface: &Interface<'_>) {
    // With no back end named, the firewall plugin takes firewalld if that runs.
    let finds_firewalld = interface.plugin == "firewall"
        && interface.text("backend").is_none()
        && !interface.isolates_bridges()
        && ["/run/firewalld", "/run/firewalld.pid"]
            .iter()
            .any(|path| diagnosis.exists(path));
    if finds_firewalld {
        return;
    }

    for tool in interface.firewall_tools() {
        if !diagnosis.snapshot.sees_whole_node() || diagnosis.runtime.is_embedded {
            diagnosis.mark_not_checked(format!("whether the node has {tool}"));
            continue;
        }
        diagnosis.mark_checked("the firewall's tools");
        let is_replaced = tool != "nft" && falls_back_on_nft(diagnosis, interface);
        if !diagnosis.snapshot.has_tool(tool) && !is_replaced {
            let package = if tool == "nft" {
                "nftables"
            } else {
                "iptables"
            };
            let evidence = format!(
                "{} needs {tool} for every pod, and the node has none",
                interface.plugin
            );
            diagnosis.add_finding(
                FindingCode::FirewallToolMissing,
                evidence,
                sh!(
                    "apt-get install -y {package} || dnf install -y {package}",
                    package
                ),
            );
        }
    }
}

/// Returns true if the plugin may use nft in place of a missing iptables. From v1.6.0, masquerading
/// with no back end named does so. A plugin whose release is unknown may be that recent.
fn falls_back_on_nft(diagnosis: &Diagnosis<'_>, interface: &Interface<'_>) -> bool {
    let plugin = diagnosis
        .report
        .chain
        .iter()
        .find(|plugin| plugin.name == interface.plugin);
    let version = plugin.and_then(|plugin| plugin.version.as_ref()?.parse::<Version>().ok());
    interface.masquerades()
        && interface.text("ipMasqBackend").is_none()
        && version.is_none_or(|version| version.numbers >= [1, 6, 0])
        && !diagnosis.snapshot.has_tool("iptables")
        && diagnosis.snapshot.has_tool("nft")
}

/// Reports that the nat table lacks the chain which portmap's `externalSetMarkChain` names. portmap
/// jumps to that chain, but leaves it to others to create it.
pub fn check_mark_chain(
    diagnosis: &mut Diagnosis<'_>,
    config: &NetworkConfig,
    subnet_file: Option<&SubnetFile>,
) {
    let chain = trial::portmap_mark_chain(diagnosis.snapshot, diagnosis.runtime, config);
    let Some(chain) = chain.filter(|chain| diagnosis.is_thorough() && !chain.is_empty()) else {
        return;
    };

    let all = interfaces(config, subnet_file);
    for range in all
        .iter()
        .flat_map(|interface| interface.range_sets().concat())
    {
        let family = Family::of(range.gateway);
        let is_there = diagnosis.probes.nat_chains.get(&(family, chain.into()));
        if diagnosis.ok_or_not_checked("portmap's externalSetMarkChain", is_there) != Some(&false) {
            continue;
        }

        let program = family.iptables();
        let evidence = format!(
            "portmap's externalSetMarkChain names {chain}, which the nat table of {program} lacks, \
             so every pod with a host port fails"
        );
        // The mark and the rule are those that portmap uses by default.
        let remedy = sh!(
            "{program} -t nat -N {chain} && {program} -t nat -A {chain} -j MARK --set-xmark 0x2000/0x2000 && {program} -t nat -I POSTROUTING -m mark --mark 0x2000/0x2000 -j MASQUERADE",
            program,
            chain
        )
        .comment("that lasts until a reboot; take externalSetMarkChain out of the config, or start the program that makes the chain, such as kube-proxy");
        diagnosis.add_finding(FindingCode::FirewallToolMissing, evidence, remedy);
    }
}
