//! A probe and what came back, as plain values. `sys/packets.rs` sends them.

use std::net::IpAddr;

/// Where a probe goes.
#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub struct ProbeTarget {
    pub target: IpAddr,
    pub ttl: u8,
    /// The size of the full packet.
    pub mtu: u32,
    /// Who is asked by TCP whether it is up, to tell a dead path from a dead host.
    pub host: Option<IpAddr>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ProbeReply {
    pub from: IpAddr,
    /// "Time exceeded", which only the hop at the end of the TTL sends. Else it is a refusal.
    pub is_expiry: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct ProbeReplies {
    /// The reply to a packet of either size.
    pub any: Option<ProbeReply>,
    pub full: Option<ProbeReply>,
    pub host_answers: bool,
}

/// How long to wait for replies.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Pace {
    /// For a baseline, which keeps flanneld waiting. It asks every host, silent path or not.
    Quick,
    /// For a verdict. It outlasts the second for which a kernel may withhold its ICMP errors.
    Thorough,
}

/// What came back when a host itself was called, by ping and by TCP.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum PingResult {
    Answered,
    /// An ICMP error from this address.
    Refused(IpAddr),
    Silent,
}
