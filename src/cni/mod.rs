//! Network configs, as libcni and the plugins read them.
//!
//! - Nothing here reads or writes a file, or knows which runtime the node has.
//! - Top-level keys are case-sensitive, as in libcni. Keys inside a plugin are not, as in Go, so
//!   read those with `config::field`.
//! - A config may hold credentials. No message here repeats one whole.
//!
//! Start with `config.rs`. `interface.rs` is what one entry makes of a pod's link.

mod abridge;
pub mod budget;
pub mod chain;
pub mod clash;
pub mod config;
pub mod diff;
pub mod interface;
pub mod layout;
pub mod multus;
pub mod subnet;
pub mod syntax;
pub mod variables;
mod versions;

/// The plugins of containernetworking/plugins.
pub const REFERENCE_PLUGINS: &[&str] = &[
    "bandwidth",
    "bridge",
    "dhcp",
    "dummy",
    "firewall",
    "host-device",
    "host-local",
    "ipvlan",
    "loopback",
    "macvlan",
    "portmap",
    "ptp",
    "sbr",
    "static",
    "tap",
    "tuning",
    "vlan",
    "vrf",
];

pub const FLANNEL: &str = "flannel";
pub const LOOPBACK: &str = "loopback";

/// Where a plugin finds the programs that it runs.
pub const SEARCH_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
