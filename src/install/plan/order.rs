//! Orders the steps, so that the config in use can run at every moment of a change.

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
