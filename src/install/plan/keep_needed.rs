//! Keeps guarding a plugin of ours that a config needs, when the declared sources lack it.

use super::builder::PlanInput;
use crate::cni::Origin;
use crate::state::{Content, DeclaredFile, Generation, Role};

pub fn needed_plugins(target: &mut Generation, input: &PlanInput<'_>) {
    let Some(current) = input.current() else {
        return;
    };
    let needs: Vec<_> = target
        .configs()
        .flat_map(|(_, config)| config.network.required_plugins())
        .collect();
    for need in needs {
        let path = target.bin_dir.join(&need.name);
        let Some(ours) = input
            .claims()
            .of(&path)
            .ours()
            .filter(|ours| ours.role == Role::Plugin)
        else {
            continue;
        };
        if target.files.contains_key(&path) || target.rules.leaves_out(&need.name) {
            continue;
        }

        if let Some(file) = current.files.get(&path) {
            let file = with_source(file, current, target);
            target.files.insert(path, file);
        } else if input
            .snapshot
            .entry(&path)
            .is_ok_and(|found| ours.matches(found.as_ref()))
        {
            // The record no longer says where a leftover came from.
            target.files.insert(
                path,
                DeclaredFile::of_plugin(ours.sha256, Origin::Local, None),
            );
        }
    }
}

/// Brings the plugin's source along, so that the store can be refilled from it.
fn with_source(file: &DeclaredFile, current: &Generation, target: &mut Generation) -> DeclaredFile {
    let mut file = file.clone();
    if let Content::Plugin(plugin) = &mut file.content
        && let Some(source) = current.sources.get(&plugin.origin)
        && target
            .sources
            .get(&plugin.origin)
            .is_none_or(|declared| declared.sha256 != source.sha256)
    {
        plugin.origin = plugin.origin.as_earlier(source.sha256);
        target.sources.insert(plugin.origin.clone(), source.clone());
    }
    file
}
