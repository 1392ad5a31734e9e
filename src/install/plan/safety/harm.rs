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
    /// True if nobody relies yet on what the harm would take, as with a runtime's unused sample.
    pub is_unfelt: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub enum HarmKind {
    NewPodsFail,
    /// New pods start, but lack something that pods have now.
    NewPodsLose,
    NodeCutOff,
    /// New pods would get the addresses of running ones.
    AddressesReused,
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
            Self::AddressesReused | Self::TeardownFails | Self::LeaseStays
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
            is_unfelt: false,
        }
    }

    /// Returns true if the harm only draws a warning.
    ///
    /// 1. Nobody feels it, or it is a regression and `refuse-regressions` is off.
    /// 2. The change is a cure: pods cannot start on this network now, and can afterwards. That
    ///    never excuses cutting off the node, or giving two pods one address.
    /// 3. The change is a return to the previous generation, which may take back what the undone
    ///    change gave, and may leave a stale rule.
    pub fn is_excused(&self, plan: &PlanBuilder<'_>, assessment: &Assessment) -> bool {
        let is_allowed =
            self.error.kind == ErrorKind::Regression && !plan.input.refuses_regressions;
        if self.is_unfelt || is_allowed {
            return true;
        }
        let is_cure = assessment.cured_networks.contains(&self.network);
        let brings_back = |fault| {
            let config = self.config.as_deref();
            config.is_some_and(|config| plan.brings_back(config, fault))
        };
        match self.kind {
            HarmKind::NewPodsFail => brings_back(EarlierFault::PodsFailed),
            HarmKind::NodeCutOff => brings_back(EarlierFault::NodeCutOff),
            HarmKind::NewPodsLose | HarmKind::RuleStays => {
                is_cure || plan.is_return() || plan.was_let_through()
            }
            HarmKind::TeardownFails | HarmKind::LeaseStays => is_cure,
            HarmKind::AddressesReused => false,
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
    /// Returns true if the plan goes back to the previous generation. That is a rollback, or an
    /// install of that generation's files or configs, as after `kubectl rollout undo`.
    pub fn is_return(&self) -> bool {
        let Some((current, previous)) = self
            .input
            .record()
            .and_then(|record| Some((&record.current, record.previous.as_ref()?)))
        else {
            return false;
        };
        let returns_to_configs =
            self.target.has_same_networks(previous) && !self.target.has_same_networks(current);
        self.operation == Operation::Rollback
            || (self.operation == Operation::Install
                && (returns_to_configs || self.target.has_same_files(previous)))
    }

    /// Returns true if the plan undoes a change before which the config of this name had `fault`.
    pub fn brings_back(&self, config: &str, fault: EarlierFault) -> bool {
        let Some(record) = self.input.record().filter(|_| self.is_return()) else {
            return false;
        };
        let verdict = record
            .previous
            .iter()
            .find_map(|previous| previous.trial.as_ref());
        let was_forced = verdict.is_some_and(|verdict| verdict.kind == VerdictKind::Failed);
        record.earlier_faults.contains(&(config.into(), fault))
            || (was_forced && fault == EarlierFault::PodsFailed)
    }

    /// Returns true if the plan publishes configs that have waited, and whose losses were accepted
    /// when they were declared.
    fn was_let_through(&self) -> bool {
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
