//! The order of the renames.

use crate::state::{Action, Role, Step};

/// Each phase is durable before the next begins.
#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
enum Phase {
    /// Our config goes before its plugins do.
    Withdraw,
    /// New plugins come before a config that needs them.
    Add,
    /// In a downgrade the new config comes before the plugins that cannot run the old one.
    PublishEarly,
    RetireEarly,
    Replace,
    Publish,
    Retire,
    Prune,
}

/// Sorts the steps into phases, none of them empty.
pub fn phases(mut steps: Vec<Step>, is_uninstall: bool, publish_early: bool) -> Vec<Vec<Step>> {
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
    // At each moment the first config must be the old one or our conflist, never a further network.
    // So configs come in load order, and go in the reverse.
    steps.sort_by(|a, b| {
        let by_path = if phase(a) == Phase::Withdraw {
            b.path.cmp(&a.path)
        } else {
            a.path.cmp(&b.path)
        };
        phase(a).cmp(&phase(b)).then(by_path)
    });
    steps
        .chunk_by(|a, b| phase(a) == phase(b))
        .map(<[Step]>::to_vec)
        .collect()
}
