//! Builds the commands that let a packet through the base chain that drops it.
//!
//! A new rule goes just ahead of the drop, so that the rules before it, such as a network policy's,
//! still decide first. Where ufw or firewalld manages the chain, the remedy uses their commands.

use super::flow::{TrafficFlow, Tunnel};
use super::legs::Opening;
use super::managers;
use super::ruleset::FirewallTool;
use super::walk::ChainResult;
use crate::doctor::remedy::{Remedy, ShellCommand, sh};
use crate::sys::Family;

/// Returns the remedy that allows the traffic of `opening` in the chain that dropped the packet.
pub fn allow_remedy(chain_result: &ChainResult<'_>, opening: &Opening, family: Family) -> Remedy {
    if let Some(remedy) = managers::manager_remedy(chain_result, opening, family) {
        return remedy;
    }

    let (matches, accept, keep) = match chain_result.table.tool {
        FirewallTool::Iptables { .. } => (
            iptables_matches(opening),
            sh!("-j ACCEPT"),
            "and keep that in your firewall",
        ),
        FirewallTool::Nft { .. } => (
            nft_matches(opening, family),
            sh!("accept"),
            "and keep that in the file that loads the table",
        ),
    };
    let command = |matches| add_rule(chain_result, &sh!("{matches} {accept}", matches, accept));
    ShellCommand::join(matches.iter().map(command), " && ").comment(keep)
}

/// Returns the command that masquerades the pods' traffic to the outside. It uses iptables, or nft
/// on a node without it. `nat` is the packet's result in POSTROUTING of iptables, if that exists.
///
/// Traffic that goes back into the bridge is left alone, since multicast between pods does that.
pub fn masquerade_command(
    flow: &TrafficFlow,
    nat: Option<&ChainResult<'_>>,
    has_iptables: bool,
) -> ShellCommand {
    let (subnet, cluster, family) = (flow.subnet, flow.cluster, Family::of(flow.pod));
    if nat.is_none() && !has_iptables {
        let ip = nft_family(family);
        let not_back = flow
            .bridge()
            .map(|bridge| sh!("oifname != {bridge} ", bridge));
        return sh!(
            "nft add table {ip} pods && nft add chain {ip} pods out '{{ type nat hook postrouting priority 100; }}' && nft add rule {ip} pods out {ip} saddr {subnet} {ip} daddr != {cluster} {not_back}masquerade",
            ip,
            subnet,
            cluster,
            not_back = not_back.unwrap_or(sh!(""))
        );
    }

    let not_back = flow.bridge().map(|bridge| sh!("! -o {bridge} ", bridge));
    let rule = sh!(
        "-s {subnet} ! -d {cluster} {not_back}-j MASQUERADE",
        subnet,
        cluster,
        not_back = not_back.unwrap_or(sh!(""))
    );
    match nat {
        Some(chain_result) => add_rule(chain_result, &rule),
        None => sh!(
            "{program} -t nat -A POSTROUTING {rule}",
            program = family.iptables(),
            rule
        ),
    }
}

/// Returns the command that inserts `rule` just ahead of the rule at which the packet leaves the
/// base chain. If the packet gets to the chain's end, `rule` is appended.
fn add_rule(chain_result: &ChainResult<'_>, rule: &ShellCommand) -> ShellCommand {
    let (table, chain) = (&chain_result.table.name, chain_result.chain);
    match (&chain_result.table.tool, chain_result.exit) {
        (FirewallTool::Iptables { program }, exit) => {
            let program = match &**table {
                "filter" => sh!("{program}", program),
                _ => sh!("{program} -t {table}", program, table),
            };
            let place = match exit {
                Some(index) => sh!("-I {chain} {number}", chain, number = index as u32 + 1),
                None => sh!("-A {chain}", chain),
            };
            sh!("{program} {place} {rule}", program, place, rule)
        }
        (FirewallTool::Nft { family }, Some(index)) => sh!(
            "nft insert rule {family} {table} {chain} position {handle} {rule}",
            family,
            table,
            chain,
            handle = chain_result.table.chains[chain].rules[index].name,
            rule
        ),
        (FirewallTool::Nft { family }, None) => sh!(
            "nft add rule {family} {table} {chain} {rule}",
            family,
            table,
            chain,
            rule
        ),
    }
}

/// Returns the match options of each iptables rule that `opening` needs.
fn iptables_matches(opening: &Opening) -> Vec<ShellCommand> {
    let outer = |tunnel: &Tunnel| match tunnel.port().map(u32::from) {
        Some(port) => sh!("-p udp --dport {port}", port),
        None => sh!("-p 4"),
    };
    match opening {
        Opening::Forward { cluster } => {
            vec![sh!("-s {cluster}", cluster), sh!("-d {cluster}", cluster)]
        }
        Opening::FromPods { subnet, bridge, .. } => vec![match bridge {
            Some(bridge) => sh!("-i {bridge} -s {subnet}", bridge, subnet),
            None => sh!("-s {subnet}", subnet),
        }],
        Opening::ToPods { subnet } => vec![sh!("-d {subnet}", subnet)],
        Opening::TunnelIn { tunnel, link } => {
            vec![sh!("-i {link} {packets}", link, packets = outer(tunnel))]
        }
        Opening::TunnelOut { tunnel, link } => {
            vec![sh!("-o {link} {packets}", link, packets = outer(tunnel))]
        }
        Opening::Answers { cluster } => vec![sh!(
            "-s {cluster} -m conntrack --ctstate RELATED,ESTABLISHED",
            cluster
        )],
        Opening::Neighbours => vec![
            sh!("-p 58 --icmpv6-type neighbour-solicitation"),
            sh!("-p 58 --icmpv6-type neighbour-advertisement"),
        ],
    }
}

/// Returns the match expressions of each nft rule that `opening` needs.
fn nft_matches(opening: &Opening, family: Family) -> Vec<ShellCommand> {
    let ip = nft_family(family);
    let from = |range| sh!("{ip} saddr {range}", ip, range);
    let to = |range| sh!("{ip} daddr {range}", ip, range);
    let outer = |tunnel: &Tunnel| match tunnel.port().map(u32::from) {
        Some(port) => sh!("udp dport {port}", port),
        None => sh!("meta l4proto 4"),
    };
    match opening {
        Opening::Forward { cluster } => vec![from(cluster), to(cluster)],
        Opening::FromPods { subnet, bridge, .. } => vec![match bridge {
            Some(bridge) => sh!("iifname {bridge} {source}", bridge, source = from(subnet)),
            None => from(subnet),
        }],
        Opening::ToPods { subnet } => vec![to(subnet)],
        Opening::TunnelIn { tunnel, link } => {
            vec![sh!(
                "iifname {link} {packets}",
                link,
                packets = outer(tunnel)
            )]
        }
        Opening::TunnelOut { tunnel, link } => {
            vec![sh!(
                "oifname {link} {packets}",
                link,
                packets = outer(tunnel)
            )]
        }
        Opening::Answers { cluster } => {
            vec![sh!(
                "{source} ct state established,related",
                source = from(cluster)
            )]
        }
        Opening::Neighbours => vec![sh!(
            "icmpv6 type '{{ nd-neighbor-solicit, nd-neighbor-advert }}'"
        )],
    }
}

fn nft_family(family: Family) -> &'static str {
    match family {
        Family::Ipv4 => "ip",
        Family::Ipv6 => "ip6",
    }
}
