//! Parses one table, as `nft --json list table` prints it. See libnftables-json(5).

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::Value;
use serde_json::value::RawValue;

use super::{
    BaseChain, FirewallChain, FirewallRule, FirewallTable, FirewallTool, IcmpKind, Match,
    NEIGHBOUR_ADVERTISEMENT, NEIGHBOUR_SOLICITATION, RuleAction, RuleCondition, Side,
};
use crate::sys::Family;

/// What nft prints. The items stay unparsed until their turn, which bounds the memory.
#[derive(Deserialize)]
struct NftOutput<'a> {
    #[serde(borrow)]
    nftables: Vec<&'a RawValue>,
}

/// Turns the rules of one table into conditions and actions.
struct NftParser {
    /// The address family of the packets to follow. An `inet` table has rules for both.
    family: Family,
    /// The elements of the named sets and maps. A terse listing has none.
    sets: BTreeMap<String, Value>,
}

/// Parses the table `name` of nft's family `table_family`, for packets of `family`. Returns `None`
/// if `json` has an unknown shape. A dormant table comes back with no chains.
pub fn parse_nft(
    family: Family,
    table_family: &str,
    name: &str,
    json: &str,
) -> Option<FirewallTable> {
    let output: NftOutput<'_> = serde_json::from_str(json).ok()?;
    let mut parser = NftParser {
        family,
        sets: BTreeMap::new(),
    };
    let mut chains = BTreeMap::<String, FirewallChain>::new();

    // nft lists the sets before the rules.
    for item in output.nftables {
        let item: Value = serde_json::from_str(item.get()).ok()?;
        match tagged(&item)? {
            ("set" | "map", set) => {
                let name = format!("@{}", set["name"].as_str()?);
                parser.sets.insert(name, set["elem"].clone());
            }
            ("chain", chain) => {
                let name = chain["name"].as_str()?;
                chains.entry(name.into()).or_default().base = parse_base_chain(chain);
            }
            ("rule", rule) => {
                let chain = chains.entry(rule["chain"].as_str()?.into()).or_default();
                chain.rules.extend(parser.parse_rule(rule));
            }
            ("table", table) if table["flags"].to_string().contains("dormant") => break,
            _ => {}
        }
    }
    Some(FirewallTable {
        tool: FirewallTool::Nft {
            family: table_family.into(),
        },
        name: name.into(),
        chains,
    })
}

/// Returns the first key of an object and its value. Most things in nft's JSON are an object with
/// one key, which says what it is.
fn tagged(value: &Value) -> Option<(&str, &Value)> {
    let (tag, inner) = value.as_object()?.iter().next()?;
    Some((tag, inner))
}

/// Returns the hook, priority and policy of a chain, or `None` if it is at no hook that we follow.
fn parse_base_chain(chain: &Value) -> Option<BaseChain> {
    Some(BaseChain {
        hook: chain["hook"].as_str()?.parse().ok()?,
        priority: chain["prio"].as_i64()?,
        is_nat: chain["type"] == "nat",
        drops_by_default: chain["policy"] == "drop",
    })
}

impl NftParser {
    /// Turns one nft rule into a `FirewallRule` for each action that it has, such as each entry of
    /// a verdict map.
    fn parse_rule(&self, rule: &Value) -> Vec<FirewallRule> {
        let mut conditions = Vec::new();
        let mut rules = Vec::new();
        let mut add = |conditions: Vec<RuleCondition>, action| {
            rules.push(FirewallRule {
                name: rule["handle"].to_string(),
                condition: RuleCondition::All(conditions),
                action,
            });
        };

        for statement in rule["expr"].as_array().into_iter().flatten() {
            match tagged(statement).unwrap_or(("", statement)) {
                ("counter" | "log" | "set" | "flow", _) => {}
                ("xt", xt) if xt["name"] == "comment" => {}
                ("match", test) => conditions.push(self.parse_match(test)),
                ("vmap", map) => {
                    for (condition, action) in self.parse_verdict_map(map) {
                        add([&conditions[..], &[condition]].concat(), action);
                    }
                }
                _ => match parse_action(statement) {
                    Some(action) => add(conditions.clone(), action),
                    None => conditions.push(RuleCondition::UNKNOWN),
                },
            }
        }
        rules
    }

    /// Returns the condition and the action of each entry. A map whose entries are unknown may
    /// accept any packet.
    fn parse_verdict_map(&self, map: &Value) -> Vec<(RuleCondition, RuleAction)> {
        let Some(entries) = self.elements(&map["data"]) else {
            return vec![(RuleCondition::UNKNOWN, RuleAction::Accept)];
        };
        let branch = |entry: &Value| {
            let condition = self.equality_test(&map["key"], &entry[0], false);
            (
                condition,
                parse_action(&entry[1]).unwrap_or(RuleAction::Continue),
            )
        };
        entries.iter().map(branch).collect()
    }

    /// Returns the elements of a list, of a set in the rule, or of a named set. Returns `None` for
    /// a single value, and for a set whose elements are unknown.
    fn elements<'a>(&'a self, value: &'a Value) -> Option<&'a [Value]> {
        let elements = match value.as_str() {
            Some(name) => self.sets.get(name)?,
            None => value.get("set").unwrap_or(value),
        };
        match elements {
            Value::Array(elements) => Some(elements),
            Value::Null => None,
            one => value.get("set").map(|_| std::slice::from_ref(one)),
        }
    }

    /// Parses a `match` statement. Only equality, membership and their negation are understood.
    fn parse_match(&self, test: &Value) -> RuleCondition {
        match test["op"].as_str() {
            Some("==" | "in") => self.equality_test(&test["left"], &test["right"], false),
            Some("!=") => self.equality_test(&test["left"], &test["right"], true),
            _ => RuleCondition::All(vec![
                self.implied_protocol(&test["left"]),
                RuleCondition::UNKNOWN,
            ]),
        }
    }

    /// Returns the condition for `left == right`, or for `left != right`, including the protocol
    /// that `left` implies.
    fn equality_test(&self, left: &Value, right: &Value, is_negated: bool) -> RuleCondition {
        let equals = self.equals(left, right).negated_if(is_negated);
        RuleCondition::All(vec![self.implied_protocol(left), equals])
    }

    /// Returns the condition that reading the field `left` implies. `tcp dport != 22` holds only
    /// for TCP, and `ip saddr != 10.0.0.1` only for IPv4.
    fn implied_protocol(&self, left: &Value) -> RuleCondition {
        if let Some(parts) = left["concat"].as_array() {
            return RuleCondition::All(
                parts
                    .iter()
                    .map(|part| self.implied_protocol(part))
                    .collect(),
            );
        }
        let field = left.get("&").map_or(left, |operands| &operands[0]);
        match field["payload"]["protocol"].as_str() {
            None | Some("th" | "ether" | "vlan") => RuleCondition::Fixed(Match::Yes),
            Some("ip") => self.is_family(Family::Ipv4),
            Some("ip6") => self.is_family(Family::Ipv6),
            Some(protocol) => RuleCondition::protocol(protocol),
        }
    }

    fn is_family(&self, family: Family) -> RuleCondition {
        RuleCondition::Fixed(Match::from_bool(self.family == family))
    }

    /// Returns the condition that `left` equals `right`, or is an element of it if that is a set.
    fn equals(&self, left: &Value, right: &Value) -> RuleCondition {
        // Unwrap an element that has a timeout, a counter or a comment.
        let right = right.get("elem").map_or(right, |element| &element["val"]);
        if let Some(elements) = self.elements(right) {
            return RuleCondition::Any(
                elements
                    .iter()
                    .map(|element| self.equals(left, element))
                    .collect(),
            );
        }
        if let (Some(keys), Some(values)) = (left["concat"].as_array(), right["concat"].as_array())
        {
            let pairs = keys.iter().zip(values);
            return RuleCondition::All(pairs.map(|(key, value)| self.equals(key, value)).collect());
        }
        if right.as_str().is_some_and(|name| name.starts_with('@')) {
            return RuleCondition::UNKNOWN;
        }
        self.field_equals(left, right)
            .unwrap_or(RuleCondition::UNKNOWN)
    }

    /// Returns the condition that one field of the packet has `value`, or `None` if the field or
    /// the value is not understood.
    fn field_equals(&self, left: &Value, value: &Value) -> Option<RuleCondition> {
        use Side::{Destination, Source};

        let (kind, field) = tagged(left)?;
        let name = ["key", "field", "result"]
            .iter()
            .find_map(|key| field[key].as_str());
        let word = value.as_str().map_or(value.to_string(), String::from);
        Some(match (kind, name.unwrap_or_default()) {
            ("payload", "saddr") => parse_addresses(Source, value)?,
            ("payload", "daddr") => parse_addresses(Destination, value)?,
            ("payload", "sport") => parse_ports(Source, value)?,
            ("payload", "dport") => parse_ports(Destination, value)?,
            ("payload", "protocol" | "nexthdr") | ("meta", "l4proto") => {
                RuleCondition::protocol(&word)
            }
            ("payload", "type") if field["protocol"] != "ether" => {
                parse_icmp_type(&word, self.family)
            }
            ("meta", "iif" | "iifname") => RuleCondition::Link(Source, word),
            ("meta", "oif" | "oifname") => RuleCondition::Link(Destination, word),
            ("meta", "nfproto") if word == "ipv4" => self.is_family(Family::Ipv4),
            ("meta", "nfproto") if word == "ipv6" => self.is_family(Family::Ipv6),
            ("meta", "mark") => RuleCondition::Mark {
                value: number(value)?,
                mask: u32::MAX,
            },
            ("&", _) if field[0]["meta"]["key"] == "mark" => RuleCondition::Mark {
                value: number(value)?,
                mask: number(&field[1])?,
            },
            ("ct", "state") => RuleCondition::state(value.as_str()?),
            ("ct", "status") if word == "dnat" => RuleCondition::IsRedirected,
            ("fib", "type") if field["flags"][0] == "daddr" => {
                RuleCondition::address_type(Destination, &word)
            }
            _ => return None,
        })
    }
}

/// Returns what a statement does to a packet, or `None` if it is no action that is known here.
fn parse_action(statement: &Value) -> Option<RuleAction> {
    let (kind, details) = tagged(statement)?;
    Some(match kind {
        "accept" => RuleAction::Accept,
        "notrack" => RuleAction::Untrack,
        "queue" => RuleAction::Queue,
        "dnat" | "redirect" => RuleAction::Redirect(
            details["addr"].as_str().and_then(|text| text.parse().ok()),
            number(&details["port"]),
        ),
        "drop" | "reject" => RuleAction::Drop,
        "masquerade" | "snat" => RuleAction::Translate,
        "return" => RuleAction::Return,
        "jump" => RuleAction::Jump(details["target"].as_str()?.into()),
        "goto" => RuleAction::Goto(details["target"].as_str()?.into()),
        "mangle" if details["key"]["meta"]["key"] == "mark" => {
            RuleAction::Mark(number(&details["value"]).unwrap_or(u32::MAX))
        }
        "mangle" => RuleAction::Continue,
        // A target of iptables, in a table that it shares with native rules.
        "xt" if details["type"] == "target" => match details["name"].as_str()? {
            "REJECT" => RuleAction::Drop,
            "MASQUERADE" | "SNAT" => RuleAction::Translate,
            "DNAT" | "REDIRECT" => RuleAction::Redirect(None, None),
            "MARK" | "CONNMARK" => RuleAction::Mark(u32::MAX),
            _ => RuleAction::Continue,
        },
        _ => return None,
    })
}

fn number<T: TryFrom<u64>>(value: &Value) -> Option<T> {
    value.as_u64()?.try_into().ok()
}

/// Returns the two ends of a range, or a single value twice.
fn bounds(value: &Value) -> (&Value, &Value) {
    let range = value.get("range");
    range.map_or((value, value), |range| (&range[0], &range[1]))
}

fn parse_addresses(side: Side, value: &Value) -> Option<RuleCondition> {
    if let Some(prefix) = value.get("prefix") {
        let network = format!("{}/{}", prefix["addr"].as_str()?, prefix["len"]);
        return RuleCondition::network(side, &network);
    }
    let (first, last) = bounds(value);
    let range = first.as_str()?.parse().ok()?..=last.as_str()?.parse().ok()?;
    Some(RuleCondition::Address(side, range))
}

fn parse_ports(side: Side, value: &Value) -> Option<RuleCondition> {
    let (first, last) = bounds(value);
    Some(RuleCondition::Port(side, number(first)?..=number(last)?))
}

fn parse_icmp_type(word: &str, family: Family) -> RuleCondition {
    if let Ok(kind) = word.parse::<IcmpKind>() {
        return RuleCondition::IcmpType(kind.number(family));
    }
    match word {
        "nd-neighbor-solicit" => RuleCondition::IcmpType(NEIGHBOUR_SOLICITATION),
        "nd-neighbor-advert" => RuleCondition::IcmpType(NEIGHBOUR_ADVERTISEMENT),
        _ if word.contains("range") => RuleCondition::UNKNOWN,
        _ => word
            .parse()
            .map_or(RuleCondition::NEVER, RuleCondition::IcmpType),
    }
}
