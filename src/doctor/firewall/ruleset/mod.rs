//! A node's firewall rules for one address family, in one form for iptables and nftables.
//!
//! This file has the tables, chains and rules as plain values; start with `Firewall`. `iptables.rs`
//! and `nft.rs` parse what the tools print. A condition that they do not know is `Match::Maybe`, so
//! that it never makes a rule look sure.

mod iptables;
mod nft;

pub use iptables::{TABLES, parse_iptables, unquoted_words};
pub use nft::parse_nft;

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::ops::RangeInclusive;

use strum::EnumString;

use super::kube_proxy::KubeProxyTable;
use crate::sys::Family;

pub const ICMP: u8 = 1;
pub const IPIP: u8 = 4;
pub const TCP: u8 = 6;
pub const UDP: u8 = 17;
pub const ICMPV6: u8 = 58;
pub const SCTP: u8 = 132;
pub const NEIGHBOUR_SOLICITATION: u8 = 135;
pub const NEIGHBOUR_ADVERTISEMENT: u8 = 136;

/// The priority of the chains that change a packet's destination.
pub const DESTINATION_NAT: i64 = -100;

/// The kinds of ICMP that `doctor`'s probes rely on, by their names in nft.
#[derive(Clone, Copy, EnumString)]
#[strum(serialize_all = "kebab-case")]
pub enum IcmpKind {
    EchoRequest,
    EchoReply,
    TimeExceeded,
}

impl IcmpKind {
    pub fn number(self, family: Family) -> u8 {
        match (self, family) {
            (Self::EchoRequest, Family::Ipv4) => 8,
            (Self::EchoReply, Family::Ipv4) => 0,
            (Self::TimeExceeded, Family::Ipv4) => 11,
            (Self::EchoRequest, Family::Ipv6) => 128,
            (Self::EchoReply, Family::Ipv6) => 129,
            (Self::TimeExceeded, Family::Ipv6) => 3,
        }
    }
}

/// All the tables that apply to one address family.
#[derive(Clone, Debug, Default)]
pub struct Firewall {
    pub tables: Vec<FirewallTable>,
    pub unread: Vec<UnreadRules>,
    /// What kube-proxy's own table of nftables says, if there is one. It is not among `tables`.
    pub kube_proxy_table: Option<KubeProxyTable>,
}

/// Rules that may be there, and could not be read.
#[derive(Clone, Debug)]
pub struct UnreadRules {
    pub table: String,
    pub reason: String,
}

impl UnreadRules {
    /// Returns true if they are in the `nat` table, where rules translate addresses and drop
    /// nothing.
    pub fn are_nat(&self) -> bool {
        self.table == "nat"
    }
}

#[derive(Clone, Debug)]
pub struct FirewallTable {
    pub tool: FirewallTool,
    pub name: String,
    pub chains: BTreeMap<String, FirewallChain>,
}

/// The tool that a table was read with, and that a remedy must use to change it.
#[derive(Clone, Debug, PartialEq)]
pub enum FirewallTool {
    /// `program` is a name such as `ip6tables-legacy`.
    Iptables { program: String },
    /// `family` is `ip`, `ip6` or `inet`.
    Nft { family: String },
}

#[derive(Clone, Debug, Default)]
pub struct FirewallChain {
    /// `None` for a chain that only a jump leads to.
    pub base: Option<BaseChain>,
    pub rules: Vec<FirewallRule>,
}

/// Where the kernel enters a chain.
#[derive(Clone, Copy, Debug)]
pub struct BaseChain {
    pub hook: Hook,
    /// Chains with a lower priority run first.
    pub priority: i64,
    pub is_nat: bool,
    pub drops_by_default: bool,
}

/// A point on a packet's way through the kernel at which base chains run.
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
    /// How its tool names the rule: iptables by its line, and nft by its handle.
    pub name: String,
    pub condition: RuleCondition,
    pub action: RuleAction,
}

/// What a rule does to a packet that matches.
#[derive(Clone, Debug, PartialEq)]
pub enum RuleAction {
    Accept,
    /// Drop or reject the packet.
    Drop,
    /// Masquerade, or any other change of the source address.
    Translate,
    /// Change the destination. No address stands for the node, and no port for the same as before.
    Redirect(Option<IpAddr>, Option<u16>),
    /// Keep connection tracking, and so NAT, from seeing the packet.
    Untrack,
    /// Hand the packet to a program, which decides.
    Queue,
    /// Jump to a chain, or to a target that is not known here and so may accept.
    Jump(String),
    Goto(String),
    Return,
    /// The rule may set these bits of the packet's mark.
    Mark(u32),
    /// The rule decides nothing, as when it only logs.
    Continue,
}

/// What a packet must be like for a rule to match.
#[derive(Clone, Debug)]
pub enum RuleCondition {
    /// The answer is the same for every packet.
    Fixed(Match),
    Not(Box<RuleCondition>),
    All(Vec<RuleCondition>),
    Any(Vec<RuleCondition>),
    Address(Side, RangeInclusive<IpAddr>),
    /// The address is one of the node's.
    IsLocal(Side),
    /// The packet comes in or goes out by this link. A name that ends in `*` is a prefix.
    Link(Side, String),
    Protocol(u8),
    Port(Side, RangeInclusive<u16>),
    IcmpType(u8),
    State(ConntrackState),
    /// The destination of the packet's connection was changed, as for a Service or a host port.
    IsRedirected,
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

/// A packet's state in connection tracking.
#[derive(Clone, Copy, Debug, EnumString, PartialEq)]
#[strum(ascii_case_insensitive)]
pub enum ConntrackState {
    New,
    Established,
    Related,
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
    const UNKNOWN: Self = Self::Fixed(Match::Maybe);
    const NEVER: Self = Self::Fixed(Match::No);

    fn negated_if(self, is_negated: bool) -> Self {
        if is_negated {
            Self::Not(Box::new(self))
        } else {
            self
        }
    }

    /// Returns the condition for the conntrack state `name`. Other states, such as `INVALID`,
    /// never match, since no packet that we follow has them.
    fn state(name: &str) -> Self {
        if name.eq_ignore_ascii_case("dnat") {
            return Self::IsRedirected;
        }
        name.parse().map_or(Self::NEVER, Self::State)
    }

    /// Returns the condition for an IP protocol, given by name or number. Other names never match.
    fn protocol(name: &str) -> Self {
        match name {
            "all" | "0" => Self::Fixed(Match::Yes),
            "ipencap" | "ipv4" | "ipip" => Self::Protocol(IPIP),
            "icmp" => Self::Protocol(ICMP),
            "sctp" => Self::Protocol(SCTP),
            "tcp" => Self::Protocol(TCP),
            "udp" => Self::Protocol(UDP),
            "icmpv6" | "ipv6-icmp" => Self::Protocol(ICMPV6),
            number => number.parse().map_or(Self::NEVER, Self::Protocol),
        }
    }

    /// Returns the condition for an address type. Our packets' addresses are `local` or `unicast`.
    fn address_type(side: Side, name: &str) -> Self {
        match &*name.to_ascii_lowercase() {
            "local" => Self::IsLocal(side),
            "unicast" => Self::IsLocal(side).negated_if(true),
            _ => Self::NEVER,
        }
    }

    /// Returns the condition that an address is in the CIDR range `text`, if that parses.
    fn network(side: Side, text: &str) -> Option<Self> {
        let network: ipnet::IpNet = text.parse().ok()?;
        Some(Self::Address(side, network.network()..=network.broadcast()))
    }
}
