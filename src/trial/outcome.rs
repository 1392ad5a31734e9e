//! How a trial ends, and what a pod that passed has that another may lack.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use crate::state::{Verdict, VerdictKind};
use crate::sys::Family;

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
