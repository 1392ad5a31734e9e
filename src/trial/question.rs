//! A trial as a question, and what its sandbox is told.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::node::Program;
use crate::sys::Digest;
use crate::sys::any_path::AnyPath;

/// One config, with the plugins that it will meet.
#[derive(Clone, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub struct Trial {
    /// The error says why a sandbox could not be fair to it.
    pub spec: Result<TrialSpec, String>,
    pub programs: BTreeMap<String, Program>,
    /// Set for a config that we declare, whose verdict the state dir keeps.
    pub declared: Option<DeclaredTrial>,
    /// The live config, against which this one must lose nothing.
    pub baseline: Option<Box<Trial>>,
    /// What the analysis says that pods would lose.
    pub foreseen_losses: Vec<String>,
}

#[derive(Clone, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub struct DeclaredTrial {
    pub config: Digest,
    pub is_conflist: bool,
    /// The plugins that only we write.
    pub guarded: BTreeSet<String>,
}

/// Where `tuning` looks for its allowlist.
pub const ALLOWLIST: &str = "/etc/cni/tuning/allowlist.conf";

#[derive(Clone, Debug, Deserialize, Eq, Ord, PartialEq, PartialOrd, Serialize)]
pub struct HostPort {
    /// The firewall tools that must work for it to be tried.
    pub tools: Vec<String>,
    /// A chain of the nat table that another program makes on the node, as kube-proxy does.
    pub mark_chain: Option<String>,
}

/// The sandbox sees nothing of the node but this.
#[derive(Clone, Debug, Default, Deserialize, Eq, Ord, PartialEq, PartialOrd, Serialize)]
pub struct TrialSpec {
    /// The config's text, in list form.
    pub config: String,
    /// The numbers, from 0, of the entries that are left out.
    pub left_out: Vec<usize>,
    /// A further network may have no IPAM.
    pub needs_address: bool,
    pub calls_check: bool,
    /// The pods' gateway may be a router on a link of the node, for which nothing stands in.
    pub has_outside_gateway: bool,
    /// flanneld's subnet file is made up, so the pod's address families say nothing.
    pub is_subnet_made_up: bool,
    /// Set if the runtime would pass portmap a host port.
    pub host_port: Option<HostPort>,
    /// The back end that portmap would pick on the node, where the config names none.
    pub portmap_backend: Option<String>,
    /// The node's list of the sysctls that `tuning` may set.
    pub allowlist: Option<String>,
    /// Why a pass would prove nothing.
    pub doubt: Option<String>,
    /// The plugins that the other entries call.
    pub needs: BTreeSet<String>,
    /// Their files, which are added when the trial starts.
    pub plugins: BTreeMap<String, TrialPlugin>,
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
pub struct TrialPlugin {
    pub file: AnyPath,
    pub is_dynamic: bool,
}
