//! Tables, chains and rules, as plain values.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::ops::RangeInclusive;

use strum::EnumString;

pub const IPIP: u8 = 4;
pub const TCP: u8 = 6;
pub const UDP: u8 = 17;
pub const ICMPV6: u8 = 58;
pub const NEIGHBOUR_SOLICITATION: u8 = 135;
pub const NEIGHBOUR_ADVERTISEMENT: u8 = 136;

#[derive(Clone, Debug, Default)]
pub struct Firewall {
    pub tables: Vec<FirewallTable>,
    pub unread: Vec<UnreadRules>,
}

/// Rules that may be there, and could not be read.
#[derive(Clone, Debug)]
pub struct UnreadRules {
    pub reason: String,
    /// They can translate addresses, and drop nothing.
    pub is_nat: bool,
}

#[derive(Clone, Debug)]
pub struct FirewallTable {
    pub tool: FirewallTool,
    pub name: String,
    pub chains: BTreeMap<String, FirewallChain>,
}

/// What changes a table.
#[derive(Clone, Debug, PartialEq)]
pub enum FirewallTool {
    /// Such as `ip6tables-legacy`.
    Iptables { program: String },
    /// `family` is `ip`, `ip6` or `inet`.
    Nft { family: String },
}

#[derive(Clone, Debug, Default)]
pub struct FirewallChain {
    pub base: Option<BaseChain>,
    pub rules: Vec<FirewallRule>,
}

/// Where the kernel enters a chain.
#[derive(Clone, Copy, Debug)]
pub struct BaseChain {
    pub hook: Hook,
    pub priority: i64,
    pub is_nat: bool,
    pub drops_by_default: bool,
}

#[derive(Clone, Copy, Debug, EnumString, PartialEq)]
#[strum(ascii_case_insensitive)]
pub enum Hook {
    Prerouting,
    Input,
    Forward,
    Output,
    Postrouting,
}

#[derive(Clone, Debug)]
pub struct FirewallRule {
    /// How its tool names it: iptables by its line, and nft by its handle.
    pub name: String,
    pub condition: RuleCondition,
    pub action: RuleAction,
}

#[derive(Clone, Debug, PartialEq)]
pub enum RuleAction {
    Accept,
    /// Or reject.
    Drop,
    /// Masquerade, or any other change of the source address.
    Translate,
    /// To a chain, or to a target that is not known here and so may accept.
    Jump(String),
    Goto(String),
    Return,
    /// It may set these bits of the packet's mark.
    Mark(u32),
    Continue,
}

#[derive(Clone, Debug)]
pub enum RuleCondition {
    Fixed(Match),
    Not(Box<RuleCondition>),
    All(Vec<RuleCondition>),
    Any(Vec<RuleCondition>),
    Address(Side, RangeInclusive<IpAddr>),
    /// The address is one of the node's.
    IsLocal(Side),
    /// A name that ends in `*` is a prefix.
    Link(Side, String),
    Protocol(u8),
    Port(Side, RangeInclusive<u16>),
    IcmpType(u8),
    State(ConntrackState),
    Mark {
        value: u32,
        mask: u32,
    },
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Side {
    Source,
    Destination,
}

/// Of connection tracking.
#[derive(Clone, Copy, Debug, EnumString, PartialEq)]
#[strum(ascii_case_insensitive)]
pub enum ConntrackState {
    New,
    Established,
    Untracked,
}

/// Whether a condition holds for a packet. A rule is as sure as the least of its conditions.
#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub enum Match {
    No,
    Maybe,
    Yes,
}

impl Match {
    pub fn from_bool(holds: bool) -> Self {
        if holds { Self::Yes } else { Self::No }
    }

    pub fn negated(self) -> Self {
        match self {
            Self::No => Self::Yes,
            Self::Maybe => Self::Maybe,
            Self::Yes => Self::No,
        }
    }
}

impl RuleCondition {
    pub(super) const UNKNOWN: Self = Self::Fixed(Match::Maybe);
    pub(super) const NEVER: Self = Self::Fixed(Match::No);

    pub(super) fn negated_if(self, is_negated: bool) -> Self {
        if is_negated {
            Self::Not(Box::new(self))
        } else {
            self
        }
    }

    /// No packet that we ask about has another state, such as `INVALID` or `DNAT`.
    pub(super) fn state(name: &str) -> Self {
        name.parse().map_or(Self::NEVER, Self::State)
    }

    pub(super) fn protocol(name: &str) -> Self {
        match name {
            "all" | "0" => Self::Fixed(Match::Yes),
            "ipencap" | "ipv4" | "ipip" => Self::Protocol(IPIP),
            "tcp" => Self::Protocol(TCP),
            "udp" => Self::Protocol(UDP),
            "icmpv6" | "ipv6-icmp" => Self::Protocol(ICMPV6),
            number => number.parse().map_or(Self::NEVER, Self::Protocol),
        }
    }

    pub(super) fn address_type(side: Side, name: &str) -> Self {
        match &*name.to_ascii_lowercase() {
            "local" => Self::IsLocal(side),
            "unicast" => Self::IsLocal(side).negated_if(true),
            _ => Self::NEVER,
        }
    }

    pub(super) fn network(side: Side, text: &str) -> Option<Self> {
        let network: ipnet::IpNet = text.parse().ok()?;
        Some(Self::Address(side, network.network()..=network.broadcast()))
    }
}
