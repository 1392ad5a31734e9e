//! Warns about what a plan does, and about what it leaves as it is.

use std::rc::Rc;

use super::builder::PlanBuilder;
use crate::cni::Version;
use crate::node::{ConfigClass, ConfigFile, ShadowKind};
use crate::state::{Action, EntryKind, Generation, Operation};
use crate::sys::{Warning, WarningKind, base_name, text};

/// Returns the warnings for a plan whose steps are final: about a downgrade, about odd
/// files that it displaces, and about configs that wait or compete with ours. `shadow`
/// is the config that will win over ours, if any.
pub fn plan_warnings(
    builder: &PlanBuilder<'_>,
    shadow: Option<(&Rc<ConfigFile>, ShadowKind)>,
) -> Vec<Warning> {
    let mut warnings: Vec<Warning> = downgrade_warning(builder).into_iter().collect();
    for step in builder
        .steps()
        .iter()
        .filter(|step| step.action != Action::Restore)
    {
        if let Some(odd) = step.before.as_ref().filter(|before| {
            matches!(
                before.form,
                EntryKind::Symlink(_) | EntryKind::Fifo | EntryKind::Directory
            )
        }) {
            let message = format!(
                "{} is a {}; it is noted among the originals",
                step.path.display(),
                odd.form
            );
            warnings.push(Warning::new(WarningKind::OddFile, message));
        }
    }

    warnings.extend(same_name_warnings(builder));

    let Some((path, _)) = builder.target.configs().next() else {
        return warnings;
    };
    let name = base_name(path);
    if let Some(wait) = &builder.wait {
        let message = format!("{name} is not written {wait}");
        warnings.push(Warning::new(WarningKind::ConfigWaiting, message));
        return warnings;
    }
    if let Some((file, remedy)) = shadow {
        let message = format!(
            "{} sorts ahead of {name}, and shadows it; {remedy}",
            file.name()
        );
        warnings.push(Warning::new(WarningKind::Shadowed, message));
    }
    let behind = builder
        .drift
        .configs
        .iter()
        .filter(|(_, class)| *class == ConfigClass::Behind);
    let behind = text::first_few(behind.map(|(file, _)| file.name()));
    if !behind.is_empty() {
        let message =
            format!("waiting behind {name}, to take over if it is ever missing: {behind}");
        warnings.push(Warning::new(WarningKind::ConfigsBehind, message));
    }
    warnings
}

/// Warns of each config that stays and has the same network name as a further network of ours.
/// Nomad and Multus pick a further network by that name, wherever its file sorts.
fn same_name_warnings(builder: &PlanBuilder<'_>) -> Vec<Warning> {
    let mut warnings = Vec::new();
    for (path, ours) in builder
        .target
        .configs()
        .filter(|(_, config)| !config.is_conflist)
    {
        let name = ours.network.name();
        let others = builder.input.snapshot.load_order(&builder.target.conf_dir);
        for other in others.unwrap_or_default() {
            let stays = other.path != *path && builder.step_at(&other.path).is_none();
            if stays && other.valid().is_some_and(|other| other.name() == name) {
                let (other, ours) = (base_name(&other.path), base_name(path));
                let message = format!(
                    "{other} has the network name {name:?} too, and may be used instead of {ours}; remove it"
                );
                warnings.push(Warning::new(WarningKind::Shadowed, message));
            }
        }
    }
    warnings
}

/// Returns a warning if an install goes to an older release of the plugins.
fn downgrade_warning(builder: &PlanBuilder<'_>) -> Option<Warning> {
    let version = |generation: &Generation| generation.plugins_version()?.parse::<Version>().ok();
    let (old, new) = (
        version(builder.input.current()?)?,
        version(&builder.target)?,
    );
    let message = format!("this is a downgrade of the plugins from {old} to {new}");
    (new < old && builder.operation == Operation::Install)
        .then(|| Warning::new(WarningKind::Downgrade, message))
}
