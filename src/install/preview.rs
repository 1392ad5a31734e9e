//! What a run's steps mean to an operator: how each config changes, and what pods still lack
//! afterwards.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::{fmt, io};

use serde::Serialize;

use super::apply::RunOutcome;
use crate::cni::{self, ConfigError, FieldChange, NetworkConfig, Origin, SourceName};
use crate::node::{Node, Snapshot, WaitReason};
use crate::state::{Action, DeclaredFile, EntryKind, Generation, RecordedArchive, Role, Step};
use crate::sys::{base_name, file, is_list_name, parent, text};

#[derive(Serialize)]
pub struct ConfigDiff {
    pub path: String,
    /// The config that it takes over from, if that has another name.
    pub compared_with: Option<String>,
    /// Such as a mode, or a side that is no config.
    pub remarks: Vec<String>,
    pub changes: Vec<FieldChange>,
    /// Both sides could be read as configs. Only then does a lack of changes mean anything.
    #[serde(skip)]
    pub is_compared: bool,
}

/// Why a file is left out of a diff.
#[derive(Clone, Copy, PartialEq)]
enum NotCompared {
    NoConfig,
    TooLarge,
}

/// For a dry run, since it reads the files that are still in place. They may hold credentials.
pub fn config_diffs(node: &Node, outcome: &RunOutcome) -> Vec<ConfigDiff> {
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
    let is_config = |path: &&PathBuf| parse(&node.root.follow(path)) != Err(NotCompared::NoConfig);
    let is_further_network = |path: &PathBuf| {
        before
            .files
            .get(path)
            .is_some_and(DeclaredFile::is_further_network)
    };

    let going = steps
        .iter()
        .filter(|step| step.after.is_none() && !is_further_network(&step.path))
        .map(|step| &step.path);
    let ours = before.published_conflist().map(|(path, _)| path);
    going.filter(is_config).min().or(ours.filter(is_config))
}

fn diff_of(node: &Node, step: &Step, old_path: Option<&PathBuf>) -> ConfigDiff {
    let old = old_path.map(|path| parse(&node.root.follow(path)));
    let new = config_after(node, step);

    let mut remarks = Vec::new();
    if old == Some(Err(NotCompared::TooLarge)) {
        remarks.push("what is there now is too large to be compared".into());
    } else if let Some(oddity) = old_path.and_then(|path| oddity(node, path)) {
        remarks.push(format!("what is there now {oddity}"));
    }
    match new {
        Some(Err(NotCompared::NoConfig)) => {
            remarks.push("what comes back is no valid config".into())
        }
        Some(Err(NotCompared::TooLarge)) => {
            remarks.push("what comes back is too large to be compared".into())
        }
        Some(Ok(_)) | None => {}
    }
    if let (Some(before), Some(after)) = (&step.before, &step.after) {
        if before.digest().is_none() || after.digest().is_none() {
            remarks.push(format!("{} -> {}", before.form, after.form));
        } else if before.mode != after.mode {
            remarks.push(format!("mode {:04o} -> {:04o}", before.mode, after.mode));
        }
    }

    let (old, new) = (old.and_then(Result::ok), new.and_then(Result::ok));
    ConfigDiff {
        path: step.path.to_string_lossy().into(),
        compared_with: old_path
            .filter(|path| **path != step.path)
            .map(|path| path.to_string_lossy().into()),
        changes: cni::diff_configs(old.as_ref(), new.as_ref()),
        is_compared: old.is_some() && new.is_some(),
        remarks,
    }
}

/// `None` if the step leaves the path empty.
fn config_after(node: &Node, step: &Step) -> Option<Result<NetworkConfig, NotCompared>> {
    if let Some(text) = &step.text_after {
        let config = NetworkConfig::from_input(text.as_bytes()).map(|(config, _)| config);
        return Some(config.or(Err(NotCompared::NoConfig)));
    }
    let source = match &step.after.as_ref()?.form {
        EntryKind::File(digest) => {
            let copies = node.state.originals().copies(&step.path, *digest);
            copies.into_iter().find(|copy| copy.exists())
        }
        EntryKind::Symlink(target) => Some(node.root.follow(&parent(&step.path).join(target))),
        _ => None,
    };
    Some(source.map_or(Err(NotCompared::NoConfig), |real| parse(&real)))
}

/// Why the file is no config by itself, if it is none.
fn oddity(node: &Node, path: &Path) -> Option<&'static str> {
    let as_list = is_list_name(&base_name(path));
    match file::read(&node.root.follow(path)).map(|bytes| NetworkConfig::load(&bytes, as_list)) {
        Ok(Ok(_)) => None,
        Ok(Err(ConfigError::NoPlugins)) => Some("has no plugins of its own"),
        _ => Some("is no config that a runtime can load"),
    }
}

/// As an operator would read it, in any encoding. The plan has dealt with a file that cannot be
/// read. Here it is only not shown.
fn parse(real: &Path) -> Result<NetworkConfig, NotCompared> {
    let bytes = match file::read(real) {
        Err(cause) if cause.kind() == io::ErrorKind::FileTooLarge => {
            return Err(NotCompared::TooLarge);
        }
        read => read.or(Err(NotCompared::NoConfig))?,
    };
    if cni::has_too_many_values(&bytes) {
        return Err(NotCompared::TooLarge);
    }

    let text = text::decode(&bytes).or(Err(NotCompared::NoConfig))?;
    let value = cni::parse_json(text.as_bytes()).or(Err(NotCompared::NoConfig))?;
    NetworkConfig::of_either_form(value).or(Err(NotCompared::NoConfig))
}

/// What must still happen, as far as the files tell, before a new pod gets the declared network.
pub fn still_needed(node: &Snapshot, outcome: &RunOutcome) -> Vec<String> {
    let Some(current) = outcome.current().filter(|current| !current.is_empty()) else {
        return Vec::new();
    };
    let mut needed = Vec::new();

    let subnet_file = current
        .conflist()
        .and_then(|(_, config)| cni::subnet_file_path(&config.network));
    if let Some(file) = subnet_file.as_ref().filter(|file| !node.has_content(file)) {
        needed.push(format!(
            "flanneld, which has not written {} yet",
            file.display()
        ));
    }
    let values = current
        .unfilled
        .as_ref()
        .map(|it| WaitReason::Values(it.vars_file.clone()));
    if let Some(wait) = outcome.wait.clone().or(values) {
        let condition = match wait {
            WaitReason::After(file) | WaitReason::Values(file) => {
                format!("{} is there", file.display())
            }
            WaitReason::Clash(clash) => format!("{} is out of its way", clash.obstacle()),
        };
        needed.push(format!(
            "`watch` or another `install`, to publish the config once {condition}"
        ));
    } else if !current.has_configs()
        && node
            .load_order(&current.conf_dir)
            .is_ok_and(|all| all.is_empty())
    {
        // What was saved as a later version does not come back by itself.
        let hint = match outcome.before.published_conflist() {
            Some(_) => "; `cni-installer originals` lists any that made way for ours",
            None => "",
        };
        needed.push(format!(
            "a network config, unless the runtime brings its own: {} has none{hint}",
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

/// A release that comes, goes or is exchanged for another.
#[derive(Serialize)]
pub struct ReleaseChange {
    pub name: SourceName,
    pub from: Option<String>,
    pub to: Option<String>,
}

pub fn release_changes(old: &Generation, new: &Generation) -> Vec<ReleaseChange> {
    let names: BTreeSet<&SourceName> = old
        .sources
        .keys()
        .chain(new.sources.keys())
        .filter_map(Origin::name)
        .collect();
    let mut changes = Vec::new();
    for name in names {
        let declared = Origin::Declared(name.clone());
        let (from, to) = (old.sources.get(&declared), new.sources.get(&declared));
        if from.map(|source| source.sha256) == to.map(|source| source.sha256) {
            continue;
        }
        let has_one_version = from
            .zip(to)
            .is_some_and(|(from, to)| from.version == to.version);
        let label = |source: &RecordedArchive| match &source.version {
            Some(version) if !has_one_version => version.clone(),
            _ => format!("sha256:{}", source.sha256.short()),
        };
        changes.push(ReleaseChange {
            name: name.clone(),
            from: from.map(label),
            to: to.map(label),
        });
    }
    changes
}

impl ReleaseChange {
    /// Whether the file at `path` comes or goes with this release.
    pub fn covers(&self, path: &Path, old: &Generation, new: &Generation) -> bool {
        let plugin = new
            .files
            .get(path)
            .or(old.files.get(path))
            .and_then(DeclaredFile::plugin);
        plugin.is_some_and(|plugin| plugin.origin == Origin::Declared(self.name.clone()))
    }
}

impl fmt::Display for ReleaseChange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (from, to) = (
            self.from.as_deref().unwrap_or("none"),
            self.to.as_deref().unwrap_or("none"),
        );
        write!(f, "{} {from} -> {to}", self.name)
    }
}

/// The way from `old` to `new`, on one line.
pub fn describe_change(old: &Generation, new: &Generation) -> String {
    let releases = release_changes(old, new);
    let paths: BTreeSet<_> = old.files.keys().chain(new.files.keys()).collect();
    let mut files = Vec::new();
    for path in paths.into_iter().filter(|path| {
        !releases
            .iter()
            .any(|release| release.covers(path, old, new))
    }) {
        let what = match (old.files.get(path), new.files.get(path)) {
            (None, _) => "added",
            (_, None) => "dropped",
            (Some(old), Some(new)) if old.sha256 != new.sha256 => "changed",
            (Some(old), Some(new)) if old.mode != new.mode => "given another mode",
            _ if old.waits_for.is_some()
                && new.publishes()
                && new.files[path].config().is_some() =>
            {
                "published"
            }
            _ => continue,
        };
        files.push(format!("{} {what}", base_name(path)));
    }

    let mut parts: Vec<String> = releases.iter().map(ToString::to_string).collect();
    if !files.is_empty() {
        parts.push(text::first_few(files));
    }
    let (was, is) = (old.rules.remove.patterns(), new.rules.remove.patterns());
    for (these, those, verb) in [(is, was, "kept away"), (was, is, "no longer kept away")] {
        let patterns = text::first_few(these.iter().filter(|it| !those.contains(it)));
        if !patterns.is_empty() {
            parts.push(format!("{patterns} {verb}"));
        }
    }
    if parts.is_empty() {
        "the same files are declared".into()
    } else {
        text::list(parts)
    }
}
