//! ufw and firewalld write the rules anew at each reload, so only their own commands cure for good.
//! None of these reloads: under firewalld's iptables back end, that would wipe the other programs'
//! rules.

use super::flow::Tunnel;
use super::legs::Opening;
use super::ruleset::{Hook, RuleAction};
use super::walk::{ChainResult, PacketFate};
use crate::doctor::remedy::{Remedy, ShellCommand, sh};
use crate::sys::Family;

/// Nothing if no manager's command would come ahead of the drop.
pub fn open(passage: &ChainResult<'_>, need: &Opening, family: Family) -> Option<Remedy> {
    let ufw_prefix = match family {
        Family::Ipv4 => "ufw-",
        Family::Ipv6 => "ufw6-",
    };
    let dropping_chain = match passage.fate {
        PacketFate::Dropped(place) => place.chain,
        _ => passage.chain,
    };

    if is_ufw_ahead(passage, ufw_prefix) {
        let part = dropping_chain.strip_prefix(ufw_prefix).unwrap_or_default();
        // Its before.rules come ahead of all that its commands add.
        if part.starts_with("before") {
            return None;
        }
        return ufw(need, part.starts_with("user"));
    }
    let is_filter = matches!(passage.base.hook, Hook::Input | Hook::Forward);
    let is_zones = |chain: &str| chain.ends_with("_ZONES");
    if is_filter && calls_before_exit(passage, is_zones) {
        return firewalld(need, dropping_chain);
    }
    None
}

/// A ufw that is switched off leaves its first chains behind, empty.
fn is_ufw_ahead(passage: &ChainResult<'_>, prefix: &str) -> bool {
    let first = format!("{prefix}before-{}", passage.chain.to_lowercase());
    let chain = passage.table.chains.get(&first);
    chain.is_some_and(|chain| !chain.rules.is_empty())
        && calls_before_exit(passage, |chain| chain == first)
}

/// Whether the base chain calls such a chain, no later than where the packet leaves it.
fn calls_before_exit(passage: &ChainResult<'_>, is_wanted: impl Fn(&str) -> bool) -> bool {
    let rules = &passage.table.chains[passage.chain].rules;
    let mut met = rules
        .iter()
        .take(passage.exit.map_or(usize::MAX, |it| it + 1));
    met.any(|rule| matches!(&rule.action, RuleAction::Jump(chain) if is_wanted(chain)))
}

/// `is_denied`: one of the operator's own rules drops the packet, so ours must come first.
fn ufw(need: &Opening, is_denied: bool) -> Option<Remedy> {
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
    let command = match need {
        Opening::Forward { cluster } => sh!(
            "ufw route {allow} from {cluster} && ufw route {allow} to {cluster}",
            allow,
            cluster
        ),
        Opening::FromPods { subnet, bridge, .. } => match bridge {
            Some(it) => sh!("ufw {allow} in on {it} from {subnet}", allow, it, subnet),
            None => sh!("ufw {allow} from {subnet}", allow, subnet),
        },
        Opening::ToPods { subnet } => sh!("ufw {allow} out to {subnet}", allow, subnet),
        Opening::TunnelIn { tunnel, link } => outer("in", link, tunnel)?,
        Opening::TunnelOut { tunnel, link } => outer("out", link, tunnel)?,
        Opening::Answers { .. } | Opening::Neighbours => return None,
    };
    Some(command.into())
}

fn firewalld(need: &Opening, dropping_chain: &str) -> Option<Remedy> {
    let (zone, setting) = match need {
        // A source in the trusted zone is both forwarded and let in, so one entry cures both.
        Opening::Forward { cluster } | Opening::FromPods { cluster, .. } => {
            (sh!("trusted"), sh!("--add-source={cluster}", cluster))
        }
        Opening::TunnelIn { tunnel, link } => {
            let (zone, is_denied) = zone(dropping_chain, link);
            (zone, tunnel_setting(*tunnel, is_denied))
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

/// The zone that the packet came into, and whether one of its rich rules dropped it.
fn zone(dropping_chain: &str, link: &str) -> (ShellCommand, bool) {
    let chain = dropping_chain.trim_start_matches("filter_");
    let Some(name) = chain.strip_prefix("IN_") else {
        let ask = sh!(
            r#""$(firewall-cmd --get-zone-of-interface={link} 2>/dev/null || firewall-cmd --get-default-zone)""#,
            link
        );
        return (ask, false);
    };
    let denied = name.strip_suffix("_deny").or(name.strip_suffix("_pre"));
    (sh!("{it}", it = denied.unwrap_or(name)), denied.is_some())
}

fn tunnel_setting(tunnel: Tunnel, is_denied: bool) -> ShellCommand {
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
