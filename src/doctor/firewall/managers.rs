//! ufw and firewalld write the rules anew at each reload, so only their own commands cure for good.
//! None of these reloads: under firewalld's iptables back end, that would wipe the other programs'
//! rules.

use super::flow::Tunnel;
use super::legs::Opening;
use super::ruleset::{Hook, RuleAction};
use super::walk::{ChainResult, PacketFate};
use crate::doctor::remedy::{Remedy, ShellCommand, sh};
use crate::sys::Family;

/// Returns the command of ufw or firewalld that lets the packet through, or `None` if no such
/// command would take effect ahead of the drop.
///
/// These managers write the rules anew at each reload, so only their own commands last. None of the
/// commands reloads: under firewalld's iptables back end, that would wipe other programs' rules.
pub fn manager_remedy(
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
        return ufw_remedy(opening, part.starts_with("user"));
    }
    let is_filter = matches!(chain_result.base.hook, Hook::Input | Hook::Forward);
    let is_zones = |chain: &str| chain.ends_with("_ZONES");
    if is_filter && calls_before_exit(chain_result, is_zones) {
        return firewalld_remedy(opening, dropping_chain);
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
fn ufw_remedy(opening: &Opening, is_denied: bool) -> Option<Remedy> {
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
        Opening::Answers { .. } | Opening::Neighbours => return None,
    };
    Some(command.into())
}

/// Returns the firewall-cmd commands for `opening`, at run time and permanently, if there are any.
fn firewalld_remedy(opening: &Opening, dropping_chain: &str) -> Option<Remedy> {
    let (zone, setting) = match opening {
        // A source in the trusted zone is both forwarded and let in, so one entry cures both.
        Opening::Forward { cluster } | Opening::FromPods { cluster, .. } => {
            (sh!("trusted"), sh!("--add-source={cluster}", cluster))
        }
        Opening::TunnelIn { tunnel, link } => {
            let (zone, is_denied) = firewalld_zone(dropping_chain, link);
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
/// If the chain's name tells no zone, the result is shell code that asks for the zone of `link`.
fn firewalld_zone(dropping_chain: &str, link: &str) -> (ShellCommand, bool) {
    let chain = dropping_chain.trim_start_matches("filter_");
    let Some(name) = chain.strip_prefix("IN_") else {
        let ask = sh!(
            r#""$(firewall-cmd --get-zone-of-interface={link} 2>/dev/null || firewall-cmd --get-default-zone)""#,
            link
        );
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
