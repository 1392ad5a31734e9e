//! What a run's steps mean to an operator: how each config changes, and what pods still lack
//! afterwards.

use std::path::{Path, PathBuf};

use serde::Serialize;

use crate::analysis::wait::Wait;
use crate::cni::config::{Fault, NetworkConfig};
use crate::cni::diff::{self, Change};
use crate::cni::subnet;
use crate::commit::Outcome;
use crate::model::entry::Form;
use crate::model::generation::{File, Generation, Role};
use crate::model::names::{base_name, is_list_name, parent};
use crate::model::step::{Action, Step};
use crate::observe::node::Node;
use crate::snapshot::Snapshot;
use crate::sys::file;

#[derive(Serialize)]
pub struct ConfigDiff {
    pub path: String,
    /// The config that it takes over from, if that has another name.
    pub compared_with: Option<String>,
    /// Such as a mode, or a side that is no config.
    pub remarks: Vec<String>,
    pub changes: Vec<Change>,
}

/// For a dry run, since it reads the files that are still in place. They may hold credentials.
pub fn diffs(node: &Node, outcome: &Outcome) -> Vec<ConfigDiff> {
    let steps: Vec<&Step> = outcome
        .steps
        .iter()
        .filter(|step| step.role == Role::Config)
        .collect();
    let conflist = outcome
        .current()
        .and_then(Generation::conflist)
        .map(|(path, _)| path);
    let mut diffs = Vec::new();
    for step in steps.iter().filter(|step| step.action != Action::Retire) {
        let mut old_path = step.before.is_some().then_some(&step.path);
        if Some(&step.path) == conflist && old_path.is_none() {
            old_path = former_conflist(node, &steps, &outcome.before);
        }
        diffs.push(diff_of(node, step, old_path));
    }
    diffs
}

/// What pods have had: the first of the configs that go, or else our conflist in its old place. A
/// further network is neither.
fn former_conflist<'a>(
    node: &Node,
    steps: &[&'a Step],
    before: &'a Generation,
) -> Option<&'a PathBuf> {
    let is_config = |path: &&PathBuf| parse(&node.root.follow(path)).is_some();
    let is_further_network =
        |path: &PathBuf| before.files.get(path).is_some_and(File::is_further_network);

    let going = steps
        .iter()
        .filter(|step| step.after.is_none() && !is_further_network(&step.path))
        .map(|step| &step.path);
    let ours = before.published_conflist().map(|(path, _)| path);
    going.filter(is_config).min().or(ours.filter(is_config))
}

fn diff_of(node: &Node, step: &Step, old_path: Option<&PathBuf>) -> ConfigDiff {
    let old = old_path.and_then(|path| parse(&node.root.follow(path)));
    let new = match (
        &step.text_after,
        step.after.as_ref().map(|entry| &entry.form),
    ) {
        (Some(text), _) => NetworkConfig::from_input(text.as_bytes())
            .ok()
            .map(|(config, _)| config),
        (None, Some(Form::File(digest))) => node
            .state
            .originals()
            .copies(&step.path, *digest)
            .iter()
            .find_map(|copy| parse(copy)),
        (None, Some(Form::Symlink(target))) => {
            parse(&node.root.follow(&parent(&step.path).join(target)))
        }
        (None, _) => None,
    };

    let mut remarks = Vec::new();
    remarks.extend(
        old_path
            .and_then(|path| oddity(node, path))
            .map(|it| format!("what is there now {it}")),
    );
    if step.after.is_some() && new.is_none() {
        remarks.push("what comes back is no valid config".into());
    }
    if let (Some(before), Some(after)) = (&step.before, &step.after) {
        if before.digest().is_none() || after.digest().is_none() {
            remarks.push(format!("{} -> {}", before.form, after.form));
        } else if before.mode != after.mode {
            remarks.push(format!("mode {:04o} -> {:04o}", before.mode, after.mode));
        }
    }
    ConfigDiff {
        path: step.path.to_string_lossy().into(),
        compared_with: old_path
            .filter(|path| **path != step.path)
            .map(|path| path.to_string_lossy().into()),
        changes: diff::between(old.as_ref(), new.as_ref()),
        remarks,
    }
}

/// Why the file is no config by itself, if it is none.
fn oddity(node: &Node, path: &Path) -> Option<&'static str> {
    let as_list = is_list_name(&base_name(path));
    match file::read(&node.root.follow(path)).map(|bytes| NetworkConfig::load(&bytes, as_list)) {
        Ok(Ok(_)) => None,
        Ok(Err(Fault::NoPlugins)) => Some("has no plugins of its own"),
        _ => Some("is no config that a runtime can load"),
    }
}

/// As an operator would read it, in any encoding. The plan has dealt with a file that cannot be
/// read. Here it is only not shown.
fn parse(real: &Path) -> Option<NetworkConfig> {
    let value = crate::cni::syntax::parse(
        crate::text::decode(&file::read(real).ok()?)
            .ok()?
            .as_bytes(),
    )
    .ok()?;
    NetworkConfig::of_either_form(value).ok()
}

/// What must still happen, as far as the files tell, before a new pod gets the declared network.
pub fn still_needed(node: &Snapshot, outcome: &Outcome) -> Vec<String> {
    let Some(current) = outcome.current().filter(|current| !current.is_empty()) else {
        return Vec::new();
    };
    let mut needed = Vec::new();

    let subnet_file = current
        .conflist()
        .and_then(|(_, config)| subnet::path_of(&config.network));
    if let Some(file) = subnet_file.as_ref().filter(|file| !node.has_content(file)) {
        needed.push(format!(
            "flanneld, which has not written {} yet",
            file.display()
        ));
    }
    let values = current
        .unfilled
        .as_ref()
        .map(|it| Wait::Values(it.vars_file.clone()));
    if let Some(wait) = outcome.wait.clone().or(values) {
        let condition = match wait {
            Wait::After(file) | Wait::Values(file) => format!("{} is there", file.display()),
            Wait::Clash(clash) => format!("{} is out of its way", clash.obstacle()),
        };
        needed.push(format!(
            "`watch` or another `install`, to publish the config once {condition}"
        ));
    } else if !current.has_configs()
        && node
            .load_order(&current.conf_dir)
            .is_ok_and(|all| all.is_empty())
    {
        needed.push(format!(
            "a network config, unless the runtime brings its own: {} has none",
            current.conf_dir.display()
        ));
    }
    if outcome.is_shadowed
        && let Some((path, _)) = current.conflist()
    {
        needed.push(format!(
            "the removal of the config that sorts ahead of {}",
            base_name(path)
        ));
    }
    needed
}
