//! A node's firewall rules for one address family, in one form for iptables and nftables.
//!
//! `iptables.rs` and `nft.rs` parse what the tools print. A condition that they do not know is
//! `Match::Maybe`, so that it never makes a rule look sure.

pub mod iptables;
pub mod nft;
mod rules;

pub use rules::*;
