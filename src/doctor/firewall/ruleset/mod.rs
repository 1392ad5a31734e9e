//! A node's firewall rules for one address family, in one form for iptables and nftables.
//!
//! This file has the tables, chains and rules as plain values; start with `Firewall`. `iptables.rs`
//! and `nft.rs` parse what the tools print. A condition that they do not know is `Match::Maybe`, so
//! that it never makes a rule look sure.

mod iptables;
mod nft;
mod rules;

pub use iptables::{TABLES, parse_iptables};
pub use nft::parse_nft;

pub use rules::*;
