//! One packet of a flow, and which conditions it meets.

use std::net::IpAddr;
use std::ops::RangeInclusive;

use ipnet::IpNet;

use crate::model::firewall::{Condition, End, Hook, Match, State};

/// It stands for any port that no rule singles out.
const SOME_PORT: u16 = 45_678;

#[derive(Clone, Debug)]
pub struct Packet {
    pub source: Endpoint,
    pub destination: Endpoint,
    /// It has one of these.
    pub protocols: &'static [u8],
    pub icmp_type: Option<u8>,
    /// It has one of these.
    pub states: &'static [State],
}

#[derive(Clone, Debug)]
pub struct Endpoint {
    /// It has one of these.
    pub addresses: IpNet,
    pub port: u16,
    /// The link that leads there. The node itself has none.
    pub link: Option<String>,
}

/// What is known of a packet at one base chain.
#[derive(Clone, Copy)]
pub struct Moment {
    pub hook: Hook,
    /// Connection tracking has seen it.
    pub is_tracked: bool,
    /// The bits of its mark that may be set.
    pub marks: u32,
}

impl Endpoint {
    pub fn behind(link: &str, addresses: impl Into<IpNet>) -> Self {
        Self {
            link: Some(link.into()),
            ..Self::node(addresses)
        }
    }

    pub fn node(addresses: impl Into<IpNet>) -> Self {
        Self {
            addresses: addresses.into(),
            port: SOME_PORT,
            link: None,
        }
    }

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
    pub fn answer(&self) -> Self {
        Self {
            source: self.destination.clone(),
            destination: self.source.clone(),
            states: &[State::Established],
            ..*self
        }
    }

    /// In the order in which it meets them.
    pub fn hooks(&self) -> &'static [Hook] {
        match (&self.source.link, &self.destination.link) {
            (None, _) => &[Hook::Output, Hook::Postrouting],
            (_, None) => &[Hook::Prerouting, Hook::Input],
            _ => &[Hook::Prerouting, Hook::Forward, Hook::Postrouting],
        }
    }

    pub fn meets(&self, condition: &Condition, moment: Moment) -> Match {
        let meets = |condition| self.meets(condition, moment);
        match condition {
            Condition::Fixed(answer) => *answer,
            Condition::Not(inner) => meets(inner).negated(),
            Condition::All(all) => all.iter().map(meets).min().unwrap_or(Match::Yes),
            Condition::Any(any) => any.iter().map(meets).max().unwrap_or(Match::No),
            Condition::Address(end, range) => self.end(*end).is_within(range),
            Condition::IsLocal(end) => Match::of(self.end(*end).link.is_none()),
            Condition::Link(End::Destination, _) if moment.hook == Hook::Prerouting => Match::No,
            Condition::Link(end, pattern) => {
                let link = self.end(*end).link.as_deref().unwrap_or_default();
                let prefix = pattern.strip_suffix('*');
                Match::of(prefix.map_or(link == pattern, |prefix| link.starts_with(prefix)))
            }
            Condition::Protocol(protocol) => is_the_one(self.protocols, protocol),
            Condition::Port(end, ports) => Match::of(ports.contains(&self.end(*end).port)),
            Condition::IcmpType(kind) => Match::of(self.icmp_type == Some(*kind)),
            Condition::State(_) if !moment.is_tracked => Match::Maybe,
            Condition::State(state) => is_the_one(self.states, state),
            Condition::Mark { value, .. } if value & !moment.marks != 0 => Match::No,
            Condition::Mark { mask, .. } if mask & moment.marks == 0 => Match::Yes,
            Condition::Mark { .. } => Match::Maybe,
        }
    }

    fn end(&self, end: End) -> &Endpoint {
        match end {
            End::Source => &self.source,
            End::Destination => &self.destination,
        }
    }
}

fn is_the_one<T: PartialEq>(candidates: &[T], wanted: &T) -> Match {
    match candidates {
        [only] => Match::of(only == wanted),
        several if several.contains(wanted) => Match::Maybe,
        _ => Match::No,
    }
}
