//! A trial as a question, and what its sandbox is told.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::model::any_path::AnyPath;
use crate::model::digest::Digest;
use crate::model::program::Program;

/// One config, with the plugins that it will meet.
#[derive(Clone, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub struct Trial {
    /// The error says why a sandbox could not be fair to it.
    pub job: Result<Job, String>,
    pub programs: BTreeMap<String, Program>,
    /// Set for a config that we declare, whose verdict the state dir keeps.
    pub declared: Option<Declared>,
}

#[derive(Clone, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub struct Declared {
    pub config: Digest,
    /// The plugins that only we write.
    pub guarded: BTreeSet<String>,
}

/// The sandbox sees nothing of the node but this.
#[derive(Clone, Debug, Default, Deserialize, Eq, Ord, PartialEq, PartialOrd, Serialize)]
pub struct Job {
    /// The config's text, in list form.
    pub config: String,
    /// The numbers, from 0, of the entries that are left out.
    pub left_out: Vec<usize>,
    /// A further network may have no IPAM.
    pub needs_address: bool,
    /// The plugins that the other entries call.
    pub needs: BTreeSet<String>,
    /// Their files, which are added when the trial starts.
    pub plugins: BTreeMap<String, Plugin>,
    /// The node's files that plugins read, with their text.
    pub files: BTreeMap<PathBuf, String>,
    /// The names and MTUs of the node's links that the chain uses.
    pub links: BTreeMap<String, u32>,
    pub uplink: Option<String>,
    pub is_ipv6_off: bool,
    /// The programs that the chain runs to write firewall rules.
    pub firewall_tools: Vec<String>,
    /// The sysctls that the chain sets. Those that the node lacks go when the trial starts.
    pub sysctls: Vec<String>,
    pub unexamined: Vec<String>,
    pub limit: Duration,
}

#[derive(Clone, Debug, Deserialize, Eq, Ord, PartialEq, PartialOrd, Serialize)]
pub struct Plugin {
    pub file: AnyPath,
    pub is_dynamic: bool,
}
