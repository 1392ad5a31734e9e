//! Checks that the plugins find the programs and the chains that they need to write their rules.

use crate::cni::{Interface, NetworkConfig, SubnetFile};
use crate::doctor::context::Diagnosis;
use crate::doctor::finding::FindingCode;
use crate::doctor::remedy::sh;
use crate::sys::Family;
use crate::trial;

/// Lists the firewall programs of `interface` as checked or not. A missing one is among the
/// problems of the chain.
pub fn check_tools(diagnosis: &mut Diagnosis<'_>, interface: &Interface<'_>) {
    for tool in diagnosis.analysis.firewall_tools(interface) {
        if diagnosis.analysis.sees_firewall_tools() {
            diagnosis.mark_checked("the firewall's tools");
        } else {
            diagnosis.mark_not_checked(format!("whether the node has {tool}"));
        }
    }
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

    for range in config.ranges(subnet_file) {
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
