//! The kinds of harm that a change can do, and when each only draws a warning.

use std::path::PathBuf;

use super::Assessment;
use crate::install::plan::builder::PlanBuilder;
use crate::state::{EarlierFault, Operation, VerdictKind};
use crate::sys::{Error, ErrorKind, Warning, WarningKind};

/// One way in which a change would hurt pods or the node.
pub struct Harm {
    pub kind: HarmKind,
    /// The refusal, which says who would suffer and how, and what to do instead.
    pub error: Error,
    /// The name of the network that is harmed.
    pub network: String,
    /// The name of the config that pods would get, if the harm is to new pods or to the node.
    pub config: Option<String>,
    /// The plugin whose removal is the cause.
    pub lost_plugin: Option<PathBuf>,
    /// True if the harm is already known to be no reason to refuse, as when nobody uses the config
    /// that it takes something from.
    pub only_warns: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub enum HarmKind {
    NewPodsFail,
    /// New pods fail until the node gets something that it lacks, such as flannel's subnet file.
    NewPodsWait,
    /// New pods start, but lack something that pods have now.
    NewPodsLose,
    NodeCutOff,
    /// New pods would get the addresses of running ones.
    AddressesReused,
    /// Running pods would lose their gateway when the next pod starts.
    GatewayLost,
    TeardownFails,
    /// Running pods are deleted, but their addresses are never released.
    LeaseStays,
    /// Running pods are deleted, but a firewall rule or a link of theirs stays.
    RuleStays,
}

impl HarmKind {
    /// Returns true if the harm is to pods that are running, and more than untidiness.
    pub fn endangers_pods(self) -> bool {
        matches!(
            self,
            Self::AddressesReused | Self::GatewayLost | Self::TeardownFails | Self::LeaseStays
        )
    }
}

impl Harm {
    pub fn new(kind: HarmKind, network: &str, error: Error) -> Self {
        Self {
            kind,
            error,
            network: network.into(),
            config: None,
            lost_plugin: None,
            only_warns: false,
        }
    }

    /// Returns true if the harm only draws a warning.
    ///
    /// 1. It is marked as `only_warns`, or it is a regression and `refuse-regressions` is off.
    /// 2. The change is a cure: pods cannot start on this network now, and can afterwards.
    /// 3. The change is an undo. It may bring back what pods had before the last change, however
    ///    little that was, and may leave a stale rule.
    ///
    /// Neither a cure nor an undo may cut off the node, or give two pods one address.
    pub fn is_excused(&self, plan: &PlanBuilder<'_>, assessment: &Assessment) -> bool {
        let is_allowed =
            self.error.kind == ErrorKind::Regression && !plan.input.refuses_regressions;
        if self.only_warns || is_allowed {
            return true;
        }
        let is_cure = assessment.cured_networks.contains(&self.network);
        let restores_fault = |fault| {
            let config = self.config.as_deref();
            config.is_some_and(|config| plan.restores_fault(config, fault))
        };
        match self.kind {
            HarmKind::NewPodsFail => restores_fault(EarlierFault::PodsFailed),
            HarmKind::NewPodsWait => restores_fault(EarlierFault::PodsWaited),
            HarmKind::NewPodsLose | HarmKind::RuleStays => {
                is_cure || plan.is_undo() || plan.publishes_accepted_losses()
            }
            HarmKind::GatewayLost | HarmKind::TeardownFails | HarmKind::LeaseStays => is_cure,
            HarmKind::NodeCutOff | HarmKind::AddressesReused => false,
        }
    }

    pub fn as_warning(&self) -> Warning {
        let kind = if self.error.kind == ErrorKind::NetworkInUse && self.kind != HarmKind::RuleStays
        {
            WarningKind::NetworkInUse
        } else {
            WarningKind::Regression
        };
        Warning::new(kind, self.error.message.clone())
    }
}

impl PlanBuilder<'_> {
    /// Returns true if the plan undoes the last change. That is a rollback, or an install that
    /// brings back the previous generation's configs and no plugin that the node has not had, as
    /// after `kubectl rollout undo`. Installing again what a rollback has undone is no undo.
    pub fn is_undo(&self) -> bool {
        let Some(record) = self.input.record() else {
            return false;
        };
        let (current, Some(previous)) = (&record.current, &record.previous) else {
            return false;
        };
        if self.operation != Operation::Install || record.undone_by_rollback().is_some() {
            return self.operation == Operation::Rollback;
        }
        let has_known_plugins = self.target.plugins().all(|(path, file)| {
            let mut earlier = record
                .generations()
                .filter_map(|generation| generation.files.get(path));
            earlier.any(|earlier| earlier.sha256 == file.sha256)
        });
        let undoes_configs =
            self.target.has_same_networks(previous) && !self.target.has_same_networks(current);
        self.target.has_same_files(previous) || (undoes_configs && has_known_plugins)
    }

    /// Returns true if the plan undoes a change before which the config of this name had `fault`.
    pub fn restores_fault(&self, config: &str, fault: EarlierFault) -> bool {
        let Some(record) = self.input.record() else {
            return false;
        };
        if !self.is_undo() {
            return false;
        }
        let verdict = record
            .previous
            .iter()
            .find_map(|previous| previous.trial.as_ref());
        let was_forced = verdict.is_some_and(|verdict| verdict.kind == VerdictKind::Failed);
        was_forced || record.earlier_faults.contains(&(config.into(), fault))
    }

    /// Returns true if the plan publishes configs that have waited, and whose losses were accepted
    /// when they were declared.
    fn publishes_accepted_losses(&self) -> bool {
        self.input.current().is_some_and(|current| {
            let has_losses = current
                .trial
                .iter()
                .any(|verdict| !verdict.losses.is_empty());
            has_losses
                && !current.has_published_configs()
                && current.has_same_networks(&self.target)
        })
    }
}
