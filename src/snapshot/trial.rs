//! What the sandbox is told. It sees nothing of the node but this.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::model::any_path::AnyPath;

#[derive(Debug, Default, Deserialize, Serialize)]
pub struct Job {
    /// The config's text, in list form.
    pub config: String,
    /// The numbers, from 0, of the entries that are left out.
    pub left_out: Vec<usize>,
    /// A further network may have no IPAM.
    pub needs_address: bool,
    pub plugins: BTreeMap<String, Plugin>,
    /// The node's files that plugins read, with their text.
    pub files: BTreeMap<PathBuf, String>,
    /// The names and MTUs of the node's links that the chain uses.
    pub links: BTreeMap<String, u32>,
    pub uplink: Option<String>,
    pub is_ipv6_off: bool,
    /// The programs that the chain runs to write firewall rules.
    pub firewall_tools: Vec<String>,
    /// The sysctls that the chain sets, and that the node has.
    pub sysctls: Vec<String>,
    pub unexamined: Vec<String>,
    pub limit: Duration,
}

#[derive(Debug, Deserialize, Serialize)]
pub struct Plugin {
    pub file: AnyPath,
    pub is_dynamic: bool,
}
