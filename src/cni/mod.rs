//! Network configs, as libcni and the plugins read them.
//!
//! - Nothing here reads or writes a file, or knows which runtime the node has.
//! - Top-level keys are case-sensitive, as in libcni. Keys inside a plugin are not, as in Go, so
//!   read those with `config::field`.
//! - A config may hold credentials. No message here repeats one whole.
//!
//! Start with `config.rs`. `interface.rs` is what one entry makes of a pod's link.

mod abridge;
mod bridge_clash;
mod budget;
mod config;
mod diff;
mod interface;
mod json;
mod layout;
mod mesh;
mod multus;
mod origin;
mod release_tag;
mod requirements;
mod subnet_file;
mod variables;

pub use bridge_clash::{BridgeClash, find_bridge_clash};
pub use budget::{ConfigBudget, check_chain_length, has_too_many_values};
pub use config::{ConfigError, NetworkConfig, check_plugin_entry, field, plugin_type};
pub use diff::{FieldChange, diff_configs};
pub use interface::{AddressRange, Interface, interfaces};
pub use json::{MAX_FOREIGN_VALUES, parse_json, parse_json_within};
pub use layout::Layout;
pub use mesh::{MeshEntry, is_mesh, merge_mesh_entries, mesh_entries_on, split_mesh_entries};
pub use multus::{Multus, MultusTarget};
pub use origin::{Origin, Project, SourceName};
pub use release_tag::Version;
pub use requirements::RequiredPlugin;
pub use subnet_file::{
    DEFAULT_SUBNET_FILE, MADE_UP_IPV4, MADE_UP_IPV6, SubnetFile, SubnetFileError,
    made_up_subnet_file, subnet_file_path,
};
pub use variables::{
    MAX_VARIABLES, SubstitutionError, Variables, is_variable_name, parse_vars_file, substitute,
    variables_in,
};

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
