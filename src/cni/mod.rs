//! What CNI and the container runtimes make of the two directories. Nothing here writes.

mod abridge;
pub mod binary;
pub mod chain;
pub mod config;
pub mod directory;
pub mod pods;
pub mod probe;
pub mod runtime;
mod syntax;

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
