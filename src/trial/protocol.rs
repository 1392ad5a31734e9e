//! What a trial's processes tell each other as JSON: the `TrialSpec` that goes into the sandbox,
//! and the pass or error that comes back.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::path::PathBuf;
use std::time::Duration;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use crate::state::{PodRemains, Verdict, VerdictKind};
use crate::sys::any_path::AnyPath;
use crate::sys::{Family, text};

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

/// What happens to the trial pod after ADD.
#[derive(Clone, Debug, Default, Deserialize, Eq, Ord, PartialEq, PartialOrd, Serialize)]
pub enum PodLife {
    /// It is deleted with the same files.
    #[default]
    AddAndDelete,
    /// It ends with the sandbox.
    AddOnly,
    /// It is deleted with these other files.
    HandedOverTo(Box<TrialSpec>),
}

/// The description of one trial. The sandbox knows nothing else of the node.
#[derive(Clone, Debug, Default, Deserialize, Eq, Ord, PartialEq, PartialOrd, Serialize)]
pub struct TrialSpec {
    /// The config's text, in list form.
    pub config: String,
    pub life: PodLife,
    /// The indexes, from 0, of the entries that are not called. They are a service mesh's, or
    /// `untried` has the reason.
    pub left_out: BTreeSet<usize>,
    /// Why entries that are part of the network could not be called.
    pub untried: Vec<String>,
    /// True if the first entry is not the config's own, but a bridge that stands in for it.
    pub has_stand_in: bool,
    /// True if the firewall tools are tested before the chain relies on them. The tests are slow,
    /// so that is done only when a first run has failed, and the tools have failed them after it.
    pub tests_firewall_first: bool,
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
#[derive(Clone, Debug, Deserialize, Serialize)]
pub enum TrialOutcome {
    Passed(Box<TrialPass>),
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
    /// A plugin has failed, and so have the firewall tools that it may have called.
    FirewallUnusable,
}

/// What the network of a pod that passed the trial offers.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct TrialPass {
    /// The parts of the config that the trial could not examine, in words.
    pub unexamined: Vec<String>,
    /// What the pod was seen to have, in each address family.
    pub has: BTreeSet<(Family, PodFeature)>,
    /// What a real pod may have, although the sandbox cannot show it.
    pub may_have: BTreeSet<(Family, PodFeature)>,
    pub addresses: Vec<IpAddr>,
    /// The destinations of the routes that the plugins gave the pod, other than default routes.
    pub routes: BTreeSet<IpNet>,
    /// The subnets that the pod reaches without a route.
    pub subnets: BTreeSet<IpNet>,
    /// Why some entries were not called.
    pub untried: Vec<String>,
    /// After a hand-over: what DEL has left behind, or why it has failed.
    pub teardown: Result<BTreeSet<PodRemains>, String>,
}

impl Default for TrialPass {
    fn default() -> Self {
        Self {
            unexamined: Vec::new(),
            has: BTreeSet::new(),
            may_have: BTreeSet::new(),
            addresses: Vec::new(),
            routes: BTreeSet::new(),
            subnets: BTreeSet::new(),
            untried: Vec::new(),
            teardown: Ok(BTreeSet::new()),
        }
    }
}

impl TrialSpec {
    /// Returns the trial in which this spec's pod is deleted with the files of `new`.
    ///
    /// The pod is only added if `new` leaves out an entry for which DEL would have work to do,
    /// because what stayed behind would then prove nothing.
    pub fn handed_over_to(self, new: Self) -> Self {
        let is_fair = !new.has_stand_in && new.untried.iter().all(|why| self.untried.contains(why));
        let life = if is_fair {
            PodLife::HandedOverTo(Box::new(new))
        } else {
            PodLife::AddOnly
        };
        Self { life, ..self }
    }

    /// Returns the spec of the other files that delete the pod, if it is handed over.
    pub fn successor(&self) -> Option<&Self> {
        match &self.life {
            PodLife::HandedOverTo(new) => Some(new),
            PodLife::AddAndDelete | PodLife::AddOnly => None,
        }
    }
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
    /// Converts the outcome to a verdict. Both reasons for not running a trial become "not tried",
    /// and so does a pass of only a part of the chain.
    pub fn verdict(&self) -> Verdict {
        match self {
            Self::Passed(pass) if !pass.untried.is_empty() => Verdict::not_tried(format!(
                "{} (the rest of the chain passed)",
                pass.untried.join("; ")
            )),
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
        // An entry that was left out of only this trial may make up for any loss.
        if self.untried.iter().any(|why| !before.untried.contains(why)) {
            return Vec::new();
        }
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
        let mut losses = Vec::from_iter(lost.iter().filter_map(describe));
        let mut lost_routes = Vec::from_iter(before.routes.difference(&self.routes));
        lost_routes.retain(|destination| !self.may_reach(destination));
        if losses.is_empty() && !lost_routes.is_empty() {
            let destinations = text::first_few(lost_routes);
            losses.push(format!("new pods lose their route to {destinations}"));
        }
        losses
    }

    /// Returns true if a wider route, or the pod's own subnet, covers `destination`.
    fn may_reach(&self, destination: &IpNet) -> bool {
        let default_route = (Family::of(destination.addr()), PodFeature::DefaultRoute);
        let mut reached = self.routes.iter().chain(&self.subnets);
        self.has.contains(&default_route)
            || self.may_have.contains(&default_route)
            || reached.any(|wider| wider.contains(destination))
    }
}
