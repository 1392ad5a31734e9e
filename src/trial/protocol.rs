//! A trial as a question, and what its sandbox is told.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::state::{Verdict, VerdictKind};
use crate::sys::Family;
use crate::sys::any_path::AnyPath;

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

#[derive(Debug, Deserialize, Serialize)]
pub enum TrialOutcome {
    Passed(TrialPass),
    Failed(String),
    /// No sandbox could be fair to this config on this node.
    CannotSimulate(String),
    /// This process lacks what another one may have, such as a capability.
    CannotTry(String),
}

/// What ends a trial early.
#[derive(Debug, Deserialize, Serialize)]
pub enum TrialError {
    With(TrialOutcome),
    /// The machine's trouble, which says nothing about the config.
    Machine(String),
}

#[derive(Debug, Default, Deserialize, Serialize)]
pub struct TrialPass {
    pub unexamined: Vec<String>,
    pub has: BTreeSet<(Family, PodFeature)>,
    /// What a real pod may have, although the sandbox cannot show it.
    pub may_have: BTreeSet<(Family, PodFeature)>,
}

#[derive(Clone, Copy, Debug, Deserialize, Eq, Ord, PartialEq, PartialOrd, Serialize)]
pub enum PodFeature {
    Address,
    DefaultRoute,
    /// One that answers.
    Gateway,
    /// A packet of the pod's full MTU gets to the gateway and back.
    FullSize,
}

impl TrialOutcome {
    pub fn verdict(&self) -> Verdict {
        match self {
            Self::Passed(pass) => Verdict::new(VerdictKind::Passed, pass.unexamined.clone()),
            Self::Failed(reason) => Verdict::failed(reason),
            Self::CannotSimulate(reason) | Self::CannotTry(reason) => Verdict::not_tried(reason),
        }
    }
}

impl TrialError {
    pub fn failed(reason: String) -> Self {
        Self::With(TrialOutcome::Failed(reason))
    }

    pub fn cannot_try(reason: String) -> Self {
        Self::With(TrialOutcome::CannotTry(reason))
    }
}

impl TrialPass {
    /// In words. What follows from another loss is left out.
    pub fn losses_since(&self, before: &Self) -> Vec<String> {
        let lost: Vec<_> = before
            .has
            .difference(&self.has)
            .filter(|it| !self.may_have.contains(it))
            .collect();
        let describe = |&&(family, asset): &&(Family, PodFeature)| {
            let lacks = |other| lost.contains(&&(family, other));
            match asset {
                PodFeature::Address => Some(format!("new pods lose their {family} address")),
                _ if lacks(PodFeature::Address) => None,
                PodFeature::DefaultRoute => {
                    Some(format!("new pods lose their {family} default route"))
                }
                PodFeature::Gateway => Some(format!(
                    "new pods lose their {family} gateway, so they reach nothing beyond their own link"
                )),
                PodFeature::FullSize if lacks(PodFeature::Gateway) => None,
                PodFeature::FullSize => Some(format!(
                    "new pods lose {family} packets of their full MTU on the way to their gateway"
                )),
            }
        };
        lost.iter().filter_map(describe).collect()
    }
}
