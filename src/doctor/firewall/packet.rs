//! One packet of a flow, and which conditions it meets.

use std::net::IpAddr;
use std::ops::RangeInclusive;

use ipnet::IpNet;

use super::ruleset::{ConntrackState, Hook, Match, RuleCondition, Side};

/// A port that stands for any port which no rule singles out.
const SOME_PORT: u16 = 45_678;

/// A packet to follow through the rules. A field that lists several values may have any of them.
#[derive(Clone, Debug)]
pub struct Packet {
    pub source: PacketEnd,
    pub destination: PacketEnd,
    /// The IP protocols that the packet may have.
    pub protocols: &'static [u8],
    pub icmp_type: Option<u8>,
    /// The states of connection tracking that the packet may have.
    pub states: &'static [ConntrackState],
}

/// The source or the destination of a packet.
#[derive(Clone, Debug)]
pub struct PacketEnd {
    /// The address is one of this range.
    pub addresses: IpNet,
    pub port: u16,
    /// The link by which the node reaches this end, or `None` if this end is the node itself.
    pub link: Option<String>,
}

/// What is known of a packet at one base chain.
#[derive(Clone, Copy)]
pub struct HookContext {
    pub hook: Hook,
    /// Whether connection tracking has seen the packet by then.
    pub is_tracked: bool,
    /// The bits of the packet's mark that may be set.
    pub marks: u32,
}

impl PacketEnd {
    /// Returns an end that the node reaches through `link`.
    pub fn behind_link(link: &str, addresses: impl Into<IpNet>) -> Self {
        Self {
            link: Some(link.into()),
            ..Self::on_node(addresses)
        }
    }

    /// Returns an end that is the node itself.
    pub fn on_node(addresses: impl Into<IpNet>) -> Self {
        Self {
            addresses: addresses.into(),
            port: SOME_PORT,
            link: None,
        }
    }

    /// Says whether all, some or none of this end's possible addresses are in `range`.
    fn is_within(&self, range: &RangeInclusive<IpAddr>) -> Match {
        let (first, last) = (self.addresses.network(), self.addresses.broadcast());
        if range.contains(&first) && range.contains(&last) {
            Match::Yes
        } else if first <= *range.end() && *range.start() <= last {
            Match::Maybe
        } else {
            Match::No
        }
    }
}

impl Packet {
    /// Returns the packet that answers this one, on an established connection.
    pub fn answer(&self) -> Self {
        Self {
            source: self.destination.clone(),
            destination: self.source.clone(),
            states: &[ConntrackState::Established],
            ..*self
        }
    }

    /// Returns the netfilter hooks that the packet passes, in order.
    pub fn hooks(&self) -> &'static [Hook] {
        match (&self.source.link, &self.destination.link) {
            (None, _) => &[Hook::Output, Hook::Postrouting],
            (_, None) => &[Hook::Prerouting, Hook::Input],
            _ => &[Hook::Prerouting, Hook::Forward, Hook::Postrouting],
        }
    }

    /// Says whether `condition` holds for this packet: surely, possibly or not at all.
    pub fn matches(&self, condition: &RuleCondition, context: HookContext) -> Match {
        let matches = |condition| self.matches(condition, context);
        match condition {
            RuleCondition::Fixed(answer) => *answer,
            RuleCondition::Not(inner) => matches(inner).negated(),
            RuleCondition::All(all) => all.iter().map(matches).min().unwrap_or(Match::Yes),
            RuleCondition::Any(any) => any.iter().map(matches).max().unwrap_or(Match::No),
            RuleCondition::Address(end, range) => self.end(*end).is_within(range),
            RuleCondition::IsLocal(end) => Match::from_bool(self.end(*end).link.is_none()),
            RuleCondition::Link(Side::Destination, _) if context.hook == Hook::Prerouting => {
                Match::No
            }
            RuleCondition::Link(end, pattern) => {
                let link = self.end(*end).link.as_deref().unwrap_or_default();
                let prefix = pattern.strip_suffix('*');
                Match::from_bool(prefix.map_or(link == pattern, |prefix| link.starts_with(prefix)))
            }
            RuleCondition::Protocol(protocol) => match_candidates(self.protocols, protocol),
            RuleCondition::Port(end, ports) => {
                Match::from_bool(ports.contains(&self.end(*end).port))
            }
            RuleCondition::IcmpType(kind) => Match::from_bool(self.icmp_type == Some(*kind)),
            RuleCondition::State(_) if !context.is_tracked => Match::Maybe,
            RuleCondition::State(state) => match_candidates(self.states, state),
            RuleCondition::Mark { value, .. } if value & !context.marks != 0 => Match::No,
            RuleCondition::Mark { mask, .. } if mask & context.marks == 0 => Match::Yes,
            RuleCondition::Mark { .. } => Match::Maybe,
        }
    }

    fn end(&self, end: Side) -> &PacketEnd {
        match end {
            Side::Source => &self.source,
            Side::Destination => &self.destination,
        }
    }
}

/// Says whether a value that is one of `candidates` equals `wanted`. That is sure only if there is
/// no other candidate.
fn match_candidates<T: PartialEq>(candidates: &[T], wanted: &T) -> Match {
    match candidates {
        [only] => Match::from_bool(only == wanted),
        several if several.contains(wanted) => Match::Maybe,
        _ => Match::No,
    }
}
