//! Network configs as libcni and the plugins read them, and the names of plugins and their
//! releases. Every other folder but `sys` may use this one.
//!
//! A config's chain is its `plugins` list, and an entry is one object in that list.
//!
//! # Rules
//!
//! - Nothing here reads or writes a file's content, or knows which runtime the node has.
//! - Top-level keys are case-sensitive, as in libcni. Keys inside an entry are not, as in Go, so
//!   read those with `field`.
//! - A config may hold credentials, so no message here repeats a whole config.
//! - An error that is a `String` completes the sentence "it ...", so that the caller can put a
//!   file's name in front.
//!
//! # Files
//!
//! - Parsing: `config.rs` has `NetworkConfig` and libcni's rules for it. `json.rs` explains syntax
//!   errors, `abridge.rs` reads huge foreign files in little memory, `budget.rs` limits the size of
//!   our own configs, and `variables.rs` fills in `${NAME}`.
//! - What a config does: `requirements.rs` lists the plugins and CNI versions that it needs, and
//!   `interface.rs` the bridges and address ranges that it uses. `bridge_clash.rs` compares those
//!   with the node's links, `traces.rs` says what outlasts a pod, and `diff.rs` compares two
//!   configs.
//! - Other programs: `subnet_file.rs` reads flanneld's subnet file, `multus.rs` follows a Multus
//!   config, and `mesh.rs` handles the entries that a service mesh adds to our config.
//! - Where things are: `layout.rs` has the node's directories, `origin.rs` names the source of a
//!   plugin, and `release_tag.rs` parses and orders versions. `advisories.rs` lists the
//!   vulnerable ones.
//!
//! Start with `config.rs`.

mod abridge;
mod advisories;
mod bridge_clash;
mod budget;
mod config;
mod diff;
mod interface;
mod json;
mod layout;
mod masks;
mod mesh;
mod multus;
mod origin;
mod release_tag;
mod requirements;
mod subnet_file;
mod traces;
mod variables;

pub use advisories::{Advisory, advisories_for};
pub use bridge_clash::{BridgeClash, find_bridge_clash};
pub use budget::{ConfigBudget, check_chain_length, has_too_many_values};
pub use config::{ConfigError, NetworkConfig, check_plugin_entry, field, plugin_type};
pub use diff::{FieldChange, diff_configs};
pub use interface::{AddressRange, Interface, interfaces, is_masqueraded};
pub use json::{MAX_FOREIGN_VALUES, parse_json, parse_json_within};
pub use layout::Layout;
pub use masks::Masks;
pub use mesh::{MeshEntry, is_mesh, merge_mesh_entries, mesh_entries_on, split_mesh_entries};
pub use multus::{Multus, MultusTarget};
pub use origin::{Origin, Project, SourceName};
pub use release_tag::Version;
pub use requirements::RequiredPlugin;
pub use subnet_file::{
    DEFAULT_SUBNET_FILE, MADE_UP_IPV4, MADE_UP_IPV6, SubnetFile, SubnetFileError,
    made_up_subnet_file, subnet_file_path,
};
pub use traces::{AttachedPod, is_vendor_plugin, takes_host_ports};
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

/// The `PATH` in which a plugin finds the programs that it runs.
pub const SEARCH_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
