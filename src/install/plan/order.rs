//! Orders the steps, so that the config in use can run at every moment of a change.

use super::builder::PlanBuilder;
use crate::cni::NetworkConfig;
use crate::node::{Analysis, ChainCheck, ChainProblem};
use crate::state::{Action, Role, Step};

/// The groups of steps, in the order in which they happen. Each is durable before the next begins.
#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
enum Phase {
    /// An uninstall removes our configs before their plugins.
    Withdraw,
    /// New plugins are added before a config that needs them.
    Add,
    /// In a downgrade, the new config is published before the plugins that cannot run the old one.
    PublishEarly,
    /// In a downgrade, the old configs go before those plugins too.
    RetireEarly,
    /// Existing plugins are replaced.
    Replace,
    /// Configs are written, once their plugins are in place.
    Publish,
    /// Stale and dropped configs go, once ours is there to take over.
    Retire,
    /// Plugins are removed last, after the configs that used them.
    Prune,
}

/// Returns true if the configs must change before plugins are replaced: the new plugins cannot run
/// the config in use, and the old plugins can run the new configs.
pub fn must_publish_early(builder: &PlanBuilder<'_>) -> bool {
    let replaces_a_plugin = |step: &Step| step.role == Role::Plugin && step.before.is_some();
    if !builder.steps().iter().any(replaces_a_plugin) {
        return false;
    }
    let (before, after) = (&builder.before, &builder.analysis_after());
    // Only a plugin that differs on the other side is affected by the order.
    let has_fault = |side: &Analysis, other: &Analysis, config: &NetworkConfig| {
        let Ok(runtime) = side.runtime() else {
            return false;
        };
        let mut needs = config.required_plugins();
        needs.retain(|need| side.plugin(&need.name) != other.plugin(&need.name));
        let problems = ChainCheck::thorough(side, &runtime.bin_dirs).plugin_problems(&needs);
        problems
            .found
            .iter()
            .any(|problem| matches!(problem, ChainProblem::PluginFault(..)))
    };
    let live = before.live_chains().unwrap_or_default();
    live.iter()
        .any(|chain| has_fault(after, before, &chain.config))
        && !builder
            .published
            .values()
            .any(|config| has_fault(before, after, config))
}

/// Sorts the steps into phases, none of them empty. With `publish_early`, the configs change before
/// existing plugins are replaced.
pub fn sort_into_phases(
    mut steps: Vec<Step>,
    is_uninstall: bool,
    publish_early: bool,
) -> Vec<Vec<Step>> {
    let phase = |step: &Step| match (step.role, step.action) {
        (Role::Plugin, Action::Remove) => Phase::Prune,
        (Role::Plugin, _) if step.before.is_none() => Phase::Add,
        (Role::Plugin, _) => Phase::Replace,
        (Role::Config, Action::Remove) if is_uninstall => Phase::Withdraw,
        (Role::Config, Action::Remove | Action::Retire) if publish_early => Phase::RetireEarly,
        (Role::Config, Action::Remove | Action::Retire) => Phase::Retire,
        (Role::Config, _) if publish_early => Phase::PublishEarly,
        (Role::Config, _) => Phase::Publish,
    };
    // At each moment the first config must be the old one or our conflist, never one between
    // them. So configs are written in load order, and taken away in the reverse order.
    steps.sort_by(|left, right| {
        let takes_configs_away = matches!(
            phase(left),
            Phase::Withdraw | Phase::RetireEarly | Phase::Retire
        );
        let by_path = if takes_configs_away {
            right.path.cmp(&left.path)
        } else {
            left.path.cmp(&right.path)
        };
        phase(left).cmp(&phase(right)).then(by_path)
    });
    steps
        .chunk_by(|left, right| phase(left) == phase(right))
        .map(<[Step]>::to_vec)
        .collect()
}
