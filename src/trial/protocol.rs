//! What a trial's processes tell each other as JSON: the `TrialSpec` that goes into the sandbox,
//! and the pass or error that comes back.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::state::{Verdict, VerdictKind};
use crate::sys::Family;
use crate::sys::any_path::AnyPath;

/// Where `tuning` looks for its allowlist.
pub const ALLOWLIST: &str = "/etc/cni/tuning/allowlist.conf";

/// What the sandbox needs in order to try a host port.
#[derive(Clone, Debug, Deserialize, Eq, Ord, PartialEq, PartialOrd, Serialize)]
pub struct HostPort {
    /// The firewall tools that must work for the host port to be tried.
    pub tools: Vec<String>,
    /// A chain of the nat table that another program makes on the node, as kube-proxy does.
    pub mark_chain: Option<String>,
}

/// The description of one trial. The sandbox knows nothing else of the node.
#[derive(Clone, Debug, Default, Deserialize, Eq, Ord, PartialEq, PartialOrd, Serialize)]
pub struct TrialSpec {
    /// The config's text, in list form.
    pub config: String,
    /// The indexes, from 0, of the entries that are not called, because they are a service mesh's.
    pub left_out: Vec<usize>,
    /// True if the pod must get an address. A further network may have no IPAM, and then need not.
    pub needs_address: bool,
    /// True if the node's runtime calls CHECK after ADD.
    pub calls_check: bool,
    /// True if the pods' gateway may be a router on a link of the node. The sandbox has no stand-in
    /// for such a router.
    pub has_outside_gateway: bool,
    /// True if flanneld's subnet file is made up, so that the pod's address families prove nothing.
    pub is_subnet_made_up: bool,
    /// Set if the runtime would pass portmap a host port.
    pub host_port: Option<HostPort>,
    /// The back end that portmap would pick on the node, where the config names none.
    pub portmap_backend: Option<String>,
    /// The node's list of the sysctls that `tuning` may set.
    pub allowlist: Option<String>,
    /// Why a pass would prove nothing, if there is such a reason. A failure still counts.
    pub doubt: Option<String>,
    /// The names of the plugins that the called entries need.
    pub needs: BTreeSet<String>,
    /// The files of those plugins, which are added when the trial starts.
    pub plugins: BTreeMap<String, TrialPlugin>,
    /// The node's files that plugins read, with their text.
    pub files: BTreeMap<PathBuf, String>,
    /// The names and MTUs of the node's links that the chain uses.
    pub links: BTreeMap<String, u32>,
    /// The link that gets the default route, for a plugin that uses that link when none is named.
    pub uplink: Option<String>,
    /// True if IPv6 is disabled on the node where the chain puts the pods' gateway.
    pub is_ipv6_off: bool,
    /// The programs that the chain runs to write firewall rules.
    pub firewall_tools: Vec<String>,
    /// The sysctls that the chain sets, as paths below `/proc/sys`. Those that the node lacks are
    /// dropped when the trial starts.
    pub sysctls: Vec<String>,
    /// The parts of the config that the trial cannot examine, in words.
    pub unexamined: Vec<String>,
    /// The time that all plugin calls may take together.
    pub limit: Duration,
}

/// A plugin that is brought into the sandbox.
#[derive(Clone, Debug, Deserialize, Eq, Ord, PartialEq, PartialOrd, Serialize)]
pub struct TrialPlugin {
    pub file: AnyPath,
    /// True if the plugin is linked dynamically.
    pub is_dynamic: bool,
}

/// How a trial ended. Each variant but `Passed` has the reason in words.
#[derive(Debug, Deserialize, Serialize)]
pub enum TrialOutcome {
    Passed(TrialPass),
    Failed(String),
    /// No sandbox could show how this config behaves on this node.
    CannotSimulate(String),
    /// This process lacks something that another process may have, such as a capability.
    CannotTry(String),
}

/// What ends a trial early.
#[derive(Debug, Deserialize, Serialize)]
pub enum TrialError {
    /// The trial has an outcome other than a pass.
    With(TrialOutcome),
    /// The machine had trouble, such as a lack of memory, which says nothing about the config.
    Machine(String),
}

/// What the network of a pod that passed the trial offers.
#[derive(Debug, Default, Deserialize, Serialize)]
pub struct TrialPass {
    /// The parts of the config that the trial could not examine, in words.
    pub unexamined: Vec<String>,
    /// What the pod was seen to have, in each address family.
    pub has: BTreeSet<(Family, PodFeature)>,
    /// What a real pod may have, although the sandbox cannot show it.
    pub may_have: BTreeSet<(Family, PodFeature)>,
}

/// Something that a pod's network can offer in one address family.
#[derive(Clone, Copy, Debug, Deserialize, Eq, Ord, PartialEq, PartialOrd, Serialize)]
pub enum PodFeature {
    Address,
    DefaultRoute,
    /// A gateway that answers.
    Gateway,
    /// A packet of the pod's full MTU gets to the gateway and back.
    FullSize,
}

impl TrialOutcome {
    /// Converts the outcome to a verdict. Both reasons for not running a trial become "not tried".
    pub fn verdict(&self) -> Verdict {
        match self {
            Self::Passed(pass) => Verdict::new(VerdictKind::Passed, pass.unexamined.clone()),
            Self::Failed(reason) => Verdict::failed(reason),
            Self::CannotSimulate(reason) | Self::CannotTry(reason) => Verdict::not_tried(reason),
        }
    }
}

impl TrialError {
    /// Ends the trial as failed, which blames the config or its plugins.
    pub fn failed(reason: String) -> Self {
        Self::With(TrialOutcome::Failed(reason))
    }

    /// Ends the trial because this process cannot run it, which blames nothing in the config.
    pub fn cannot_try(reason: String) -> Self {
        Self::With(TrialOutcome::CannotTry(reason))
    }
}

impl TrialPass {
    /// Describes each feature that the pod of `before` had and this pod surely lacks. A loss that
    /// follows from another is left out, such as the route of a lost address.
    pub fn losses_since(&self, before: &Self) -> Vec<String> {
        let lost: Vec<_> = before
            .has
            .difference(&self.has)
            .filter(|feature| !self.may_have.contains(feature))
            .collect();
        let describe = |&&(family, feature): &&(Family, PodFeature)| {
            let lacks = |other| lost.contains(&&(family, other));
            match feature {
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
