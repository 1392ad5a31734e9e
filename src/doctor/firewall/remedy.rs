//! Builds the commands that let a packet through the base chain that drops it.
//!
//! A new rule goes just ahead of the drop, so that the rules before it, such as a network policy's,
//! still decide first. Where ufw or firewalld manages the chain, the remedy uses their commands.

use super::flow::{TrafficFlow, Tunnel};
use super::packets::{Opening, PortOpening};
use super::ruleset::{FirewallTool, Hook, RuleAction};
use super::walk::{ChainResult, PacketFate};
use crate::doctor::remedy::{Remedy, ShellCommand, sh};
use crate::sys::Family;

/// Returns the remedy that allows the traffic of `opening` in the chain that dropped the packet.
pub fn allow_remedy(chain_result: &ChainResult<'_>, opening: &Opening, family: Family) -> Remedy {
    if let Some(remedy) = manager_remedy(chain_result, opening, family) {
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

/// Returns the remedy for a drop that only a person can undo, since it would take getting around a
/// rule that singles out the pods. The command lists the chain.
pub fn show_chain_remedy(chain_result: &ChainResult<'_>) -> Remedy {
    let (table, chain) = (&chain_result.table.name, chain_result.chain);
    let command = match &chain_result.table.tool {
        FirewallTool::Iptables { program } => {
            sh!("{program} -t {table} -S {chain}", program, table, chain)
        }
        FirewallTool::Nft { family } => sh!(
            "nft list chain {family} {table} {chain}",
            family,
            table,
            chain
        ),
    };
    command.comment(
        "only a person can allow this, since a rule there restricts this traffic on purpose",
    )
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
        Opening::AmongPods { cluster } => vec![sh!("-s {cluster} -d {cluster}", cluster)],
        Opening::Port(opening) => {
            let PortOpening {
                from,
                to,
                protocol,
                port,
            } = opening;
            vec![sh!(
                "-s {from} -d {to} -p {protocol} --dport {port}{only_by_nat}",
                only_by_nat = if opening.is_for_anybody() {
                    sh!(" -m conntrack --ctstate DNAT")
                } else {
                    sh!("")
                },
                from,
                to,
                protocol,
                port
            )]
        }
        Opening::AnswersToPods { subnet } => vec![sh!(
            "-d {subnet} -m conntrack --ctstate RELATED,ESTABLISHED",
            subnet
        )],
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
        Opening::AmongPods { cluster } => {
            vec![ShellCommand::join([from(cluster), to(cluster)], " ")]
        }
        Opening::Port(opening) => {
            let PortOpening { protocol, port, .. } = opening;
            let only_by_nat = if opening.is_for_anybody() {
                sh!(" ct status dnat")
            } else {
                sh!("")
            };
            let port = sh!(
                "{protocol} dport {port}{only_by_nat}",
                protocol,
                port,
                only_by_nat
            );
            vec![ShellCommand::join(
                [from(&opening.from), to(&opening.to), port],
                " ",
            )]
        }
        Opening::AnswersToPods { subnet } => vec![sh!(
            "{destination} ct state established,related",
            destination = to(subnet)
        )],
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

/// Returns the command of ufw or firewalld that lets the packet through, or `None` if no such
/// command would take effect ahead of the drop.
///
/// These managers write the rules anew at each reload, so only their own commands last. None of the
/// commands reloads: under firewalld's iptables back end, that would wipe other programs' rules.
fn manager_remedy(
    chain_result: &ChainResult<'_>,
    opening: &Opening,
    family: Family,
) -> Option<Remedy> {
    let ufw_prefix = match family {
        Family::Ipv4 => "ufw-",
        Family::Ipv6 => "ufw6-",
    };
    let dropping_chain = match chain_result.fate {
        PacketFate::Dropped(place) => place.chain,
        _ => chain_result.chain,
    };

    if is_ufw_ahead(chain_result, ufw_prefix) {
        let part = dropping_chain.strip_prefix(ufw_prefix).unwrap_or_default();
        // ufw's before.rules come ahead of every rule that its commands add.
        if part.starts_with("before") {
            return None;
        }
        return ufw_remedy(opening, chain_result.base.hook, part.starts_with("user"));
    }
    let is_filter = matches!(chain_result.base.hook, Hook::Input | Hook::Forward);
    let is_zones = |chain: &str| chain.ends_with("_ZONES");
    if is_filter && calls_before_exit(chain_result, is_zones) {
        return firewalld_remedy(opening, chain_result.base.hook, dropping_chain);
    }
    None
}

/// Returns true if ufw is active, and the packet meets its chains before it is dropped. A ufw that
/// is switched off leaves its first chains behind, empty.
fn is_ufw_ahead(chain_result: &ChainResult<'_>, prefix: &str) -> bool {
    let first = format!("{prefix}before-{}", chain_result.chain.to_lowercase());
    let chain = chain_result.table.chains.get(&first);
    chain.is_some_and(|chain| !chain.rules.is_empty())
        && calls_before_exit(chain_result, |chain| chain == first)
}

/// Returns true if the base chain jumps to a chain that `is_wanted`, no later than at the rule
/// where the packet leaves the base chain.
fn calls_before_exit(chain_result: &ChainResult<'_>, is_wanted: impl Fn(&str) -> bool) -> bool {
    let rules = &chain_result.table.chains[chain_result.chain].rules;
    let mut met = rules
        .iter()
        .take(chain_result.exit.map_or(usize::MAX, |index| index + 1));
    met.any(|rule| matches!(&rule.action, RuleAction::Jump(chain) if is_wanted(chain)))
}

/// Returns the ufw command for `opening`, if there is one. `is_denied` says that one of the
/// operator's own rules drops the packet, so that ours must be put first.
fn ufw_remedy(opening: &Opening, hook: Hook, is_denied: bool) -> Option<Remedy> {
    let allow = if is_denied {
        sh!("prepend allow")
    } else {
        sh!("allow")
    };
    let outer = |direction: &str, link: &str, tunnel: &Tunnel| {
        let port = u32::from(tunnel.port()?);
        Some(sh!(
            "ufw {allow} {direction} on {link} to any port {port} proto udp",
            allow,
            direction,
            link,
            port
        ))
    };
    let command = match opening {
        Opening::Forward { cluster } => sh!(
            "ufw route {allow} from {cluster} && ufw route {allow} to {cluster}",
            allow,
            cluster
        ),
        Opening::AmongPods { cluster } => {
            sh!(
                "ufw route {allow} from {cluster} to {cluster}",
                allow,
                cluster
            )
        }
        Opening::Port(PortOpening {
            from,
            to,
            protocol,
            port,
        }) => sh!(
            "{ufw} {allow} from {from} to {to} port {port} proto {protocol}",
            ufw = if hook == Hook::Forward {
                sh!("ufw route")
            } else {
                sh!("ufw")
            },
            allow,
            from,
            to,
            port,
            protocol
        ),
        Opening::FromPods { subnet, bridge, .. } => match bridge {
            Some(bridge) => sh!(
                "ufw {allow} in on {bridge} from {subnet}",
                allow,
                bridge,
                subnet
            ),
            None => sh!("ufw {allow} from {subnet}", allow, subnet),
        },
        Opening::ToPods { subnet } => sh!("ufw {allow} out to {subnet}", allow, subnet),
        Opening::TunnelIn { tunnel, link } => outer("in", link, tunnel)?,
        Opening::TunnelOut { tunnel, link } => outer("out", link, tunnel)?,
        Opening::Answers { .. } | Opening::AnswersToPods { .. } | Opening::Neighbours => {
            return None;
        }
    };
    Some(command.into())
}

/// Returns the firewall-cmd commands for `opening`, at run time and permanently, if there are any.
fn firewalld_remedy(opening: &Opening, hook: Hook, dropping_chain: &str) -> Option<Remedy> {
    let (zone, setting) = match opening {
        // A source in the trusted zone is both forwarded and let in, so one entry cures both.
        Opening::Forward { cluster } | Opening::FromPods { cluster, .. } => {
            (sh!("trusted"), sh!("--add-source={cluster}", cluster))
        }
        Opening::Port(PortOpening {
            from,
            protocol,
            port,
            ..
        }) if hook == Hook::Input => {
            let version: u32 = if from.addr().is_ipv4() { 4 } else { 6 };
            let rule = sh!(
                "--add-rich-rule='rule priority=-32768 family=ipv{version} source address={from} port port={port} protocol={protocol} accept'",
                version,
                from,
                port,
                protocol
            );
            (firewalld_zone(dropping_chain, None).0, rule)
        }
        Opening::TunnelIn { tunnel, link } => {
            let (zone, is_denied) = firewalld_zone(dropping_chain, Some(link));
            (zone, firewalld_tunnel_option(*tunnel, is_denied))
        }
        _ => return None,
    };
    let command = sh!(
        "firewall-cmd --zone={zone} {setting} && firewall-cmd --permanent --zone={zone} {setting}",
        zone,
        setting
    );
    Some(command.into())
}

/// Returns the zone that the packet came into, and whether one of the zone's rich rules dropped it.
/// If the chain's name tells no zone, the result is shell code that asks for the zone of `link`,
/// or for the default zone.
fn firewalld_zone(dropping_chain: &str, link: Option<&str>) -> (ShellCommand, bool) {
    let chain = dropping_chain.trim_start_matches("filter_");
    let Some(name) = chain.strip_prefix("IN_") else {
        let of_link = link.map_or(sh!(""), |link| {
            sh!(
                "firewall-cmd --get-zone-of-interface={link} 2>/dev/null || ",
                link
            )
        });
        let ask = sh!(r#""$({of_link}firewall-cmd --get-default-zone)""#, of_link);
        return (ask, false);
    };
    let denied = name.strip_suffix("_deny").or(name.strip_suffix("_pre"));
    (
        sh!("{zone}", zone = denied.unwrap_or(name)),
        denied.is_some(),
    )
}

/// Returns the option of firewall-cmd that lets the tunnel's packets in. If a rich rule drops them,
/// as `is_denied` says, that takes a rich rule of the first priority.
fn firewalld_tunnel_option(tunnel: Tunnel, is_denied: bool) -> ShellCommand {
    match (tunnel.port().map(u32::from), is_denied) {
        (Some(port), false) => sh!("--add-port={port}/udp", port),
        (None, false) => sh!("--add-protocol=4"),
        (Some(port), true) => sh!(
            "--add-rich-rule='rule priority=-32768 port port={port} protocol=udp accept'",
            port
        ),
        (None, true) => sh!("--add-rich-rule='rule priority=-32768 protocol value=4 accept'"),
    }
}
