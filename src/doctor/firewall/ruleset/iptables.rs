//! Parses one table, as `iptables-save` or `iptables -S` prints it.

use std::collections::BTreeMap;
use std::net::SocketAddr;

use super::{
    BaseChain, DESTINATION_NAT, FirewallChain, FirewallRule, FirewallTable, FirewallTool, Hook,
    Match, RuleAction, RuleCondition, Side,
};

/// The tables of iptables, under either back end.
pub const TABLES: [&str; 5] = ["raw", "mangle", "filter", "security", "nat"];

/// Parses `text`, which `program` printed for the table `name`. Lines that are neither a chain nor
/// a rule are ignored.
pub fn parse_iptables(program: &str, name: &str, text: &str) -> FirewallTable {
    let mut chains = BTreeMap::<String, FirewallChain>::new();
    for line in text.lines() {
        let declaration = ["-P ", "-N ", ":"]
            .iter()
            .find_map(|start| line.strip_prefix(start));
        if let Some(declaration) = declaration {
            let mut words = declaration.split(' ');
            let chain = words.next().unwrap_or_default();
            let policy = words.next().filter(|policy| *policy != "-");
            chains.entry(chain.into()).or_default().base =
                policy.and_then(|policy| parse_base_chain(name, chain, policy));
        } else if let ["-A", chain, words @ ..] = &split_words(line)[..] {
            let chain = chains.entry((*chain).into()).or_default();
            chain.rules.push(parse_rule(line, words));
        }
    }
    FirewallTable {
        tool: FirewallTool::Iptables {
            program: program.into(),
        },
        name: name.into(),
        chains,
    }
}

/// Returns the hook, priority and policy of a built-in chain, or `None` for any other chain.
fn parse_base_chain(table: &str, chain: &str, policy: &str) -> Option<BaseChain> {
    let hook = chain.parse().ok()?;
    let priority = match table {
        "raw" => -300,
        "mangle" => -150,
        "nat" if hook == Hook::Prerouting => DESTINATION_NAT,
        "nat" => 100,
        "security" => 50,
        _ => 0,
    };
    Some(BaseChain {
        hook,
        priority,
        is_nat: table == "nat",
        drops_by_default: policy == "DROP",
    })
}

/// Splits a line at its spaces. A text in double quotes is one word and keeps its quotes, so it
/// never looks like a flag.
fn split_words(line: &str) -> Vec<&str> {
    let (mut is_quoted, mut is_escaped) = (false, false);
    let is_gap = |character: char| {
        is_quoted ^= character == '"' && !is_escaped;
        is_escaped = character == '\\' && !is_escaped;
        character == ' ' && !is_quoted
    };
    line.split(is_gap).filter(|word| !word.is_empty()).collect()
}

/// Returns the arguments that iptables would take for the rule on `line`.
pub fn unquoted_words(line: &str) -> Vec<String> {
    let unquote = |word: &str| {
        let quoted = word
            .strip_prefix('"')
            .and_then(|rest| rest.strip_suffix('"'));
        let Some(quoted) = quoted else {
            return word.into();
        };
        let parts = quoted.split(r"\\").map(|part| part.replace('\\', ""));
        Vec::from_iter(parts).join(r"\")
    };
    split_words(line).into_iter().map(unquote).collect()
}

/// Parses the rule on `line`, whose `words` are those after `-A CHAIN`.
fn parse_rule(line: &str, words: &[&str]) -> FirewallRule {
    let jump = words.iter().position(|word| matches!(*word, "-j" | "-g"));
    let (matches, target) = words.split_at(jump.unwrap_or(words.len()));

    let mut conditions = Vec::new();
    for (at, flag) in matches.iter().enumerate() {
        if flag.starts_with('-') {
            let value = matches.get(at + 1).unwrap_or(&"");
            let is_negated = at > 0 && matches[at - 1] == "!";
            let known = parse_condition(flag, value).unwrap_or(RuleCondition::UNKNOWN);
            conditions.push(known.negated_if(is_negated));
        }
    }
    FirewallRule {
        name: line.into(),
        condition: RuleCondition::All(conditions),
        action: parse_action(target),
    }
}

/// Parses the end of a rule, from its `-j` or `-g` on. A rule without either decides nothing.
fn parse_action(words: &[&str]) -> RuleAction {
    let [flag, target, options @ ..] = words else {
        return RuleAction::Continue;
    };
    match *target {
        "ACCEPT" => RuleAction::Accept,
        "DROP" | "REJECT" => RuleAction::Drop,
        "MASQUERADE" | "SNAT" | "NETMAP" => RuleAction::Translate,
        "DNAT" | "REDIRECT" => parse_redirection(options),
        "NOTRACK" => RuleAction::Untrack,
        "CT" if options.contains(&"--notrack") => RuleAction::Untrack,
        "NFQUEUE" => RuleAction::Queue,
        "RETURN" => RuleAction::Return,
        "MARK" => {
            let bits = options.get(1).and_then(|text| parse_mark(text));
            RuleAction::Mark(bits.map_or(u32::MAX, |(value, _mask)| value))
        }
        "CONNMARK" if options.contains(&"--restore-mark") => RuleAction::Mark(u32::MAX),
        "AUDIT" | "CHECKSUM" | "CLASSIFY" | "CONNMARK" | "CT" | "DSCP" | "LOG" | "NFLOG"
        | "SET" | "TCPMSS" | "TOS" | "TRACE" => RuleAction::Continue,
        chain if *flag == "-g" => RuleAction::Goto(chain.into()),
        chain => RuleAction::Jump(chain.into()),
    }
}

/// Parses the options of DNAT or REDIRECT. Their first value is an address, a port, or both.
fn parse_redirection(options: &[&str]) -> RuleAction {
    let value = options.get(1).unwrap_or(&"");
    match value.parse::<SocketAddr>() {
        Ok(both) => RuleAction::Redirect(Some(both.ip()), Some(both.port())),
        Err(_) => RuleAction::Redirect(value.parse().ok(), value.parse().ok()),
    }
}

/// Parses one match option and its value. Returns `None` if either is not understood.
fn parse_condition(flag: &str, value: &str) -> Option<RuleCondition> {
    use Side::{Destination, Source};

    let any_of = |one: &dyn Fn(&str) -> Option<RuleCondition>| {
        let all: Option<Vec<_>> = value.split(',').map(one).collect();
        all.map(RuleCondition::Any)
    };
    match flag {
        "-s" => RuleCondition::network(Source, value),
        "-d" => RuleCondition::network(Destination, value),
        "--src-range" => parse_address_range(Source, value),
        "--dst-range" => parse_address_range(Destination, value),
        "-i" => Some(parse_link(Source, value)),
        "-o" => Some(parse_link(Destination, value)),
        "-p" => Some(RuleCondition::protocol(value)),
        "--sport" | "--sports" => any_of(&|text| parse_ports(Source, text)),
        "--dport" | "--dports" => any_of(&|text| parse_ports(Destination, text)),
        "--ports" => any_of(&|text| {
            let both = vec![parse_ports(Source, text)?, parse_ports(Destination, text)?];
            Some(RuleCondition::Any(both))
        }),
        "--icmp-type" | "--icmpv6-type" => Some(RuleCondition::IcmpType(
            value.split('/').next()?.parse().ok()?,
        )),
        "--ctstate" | "--state" => any_of(&|name| Some(RuleCondition::state(name))),
        "--src-type" => any_of(&|name| Some(RuleCondition::address_type(Source, name))),
        "--dst-type" => any_of(&|name| Some(RuleCondition::address_type(Destination, name))),
        "--mark" => parse_mark(value).map(|(value, mask)| RuleCondition::Mark { value, mask }),
        "--comment" => Some(RuleCondition::Fixed(Match::Yes)),
        "-m" => is_known_module(value).then_some(RuleCondition::Fixed(Match::Yes)),
        _ => None,
    }
}

/// Returns true if `-m name` adds no condition beyond the options that follow it.
fn is_known_module(name: &str) -> bool {
    let known = "addrtype comment conntrack icmp icmp6 iprange mark multiport sctp state tcp udp";
    known.split(' ').any(|module| module == name)
}

fn parse_address_range(side: Side, text: &str) -> Option<RuleCondition> {
    let (first, last) = text.split_once('-')?;
    let range = first.parse().ok()?..=last.parse().ok()?;
    Some(RuleCondition::Address(side, range))
}

/// Parses the value of `-i` or `-o`, where a final `+` makes the name a prefix.
fn parse_link(side: Side, name: &str) -> RuleCondition {
    let prefix = name.strip_suffix('+');
    RuleCondition::Link(
        side,
        prefix.map_or(name.into(), |prefix| format!("{prefix}*")),
    )
}

fn parse_ports(side: Side, text: &str) -> Option<RuleCondition> {
    let (first, last) = text.split_once(':').unwrap_or((text, text));
    let range = first.parse().ok()?..=last.parse().ok()?;
    Some(RuleCondition::Port(side, range))
}

/// Parses `0xVALUE` or `0xVALUE/0xMASK` into the value and the mask.
fn parse_mark(text: &str) -> Option<(u32, u32)> {
    let (value, mask) = text.split_once('/').unwrap_or((text, "0xffffffff"));
    let number = |text: &str| u32::from_str_radix(text.strip_prefix("0x")?, 16).ok();
    Some((number(value)?, number(mask)?))
}
