//! Describes a change to an operator: how each config changes, what pods still lack afterwards, and
//! how two generations differ.
//!
//! Only `config_diffs` shows a config's content, which may hold credentials.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::{fmt, io};

use serde::Serialize;
use serde_json::Value;

use super::apply::RunOutcome;
use crate::cni::{self, ConfigError, FieldChange, Masks, NetworkConfig, Origin, SourceName};
use crate::node::{Analysis, Node, Readiness, Snapshot, WaitReason};
use crate::settings::HIDDEN;
use crate::state::{
    Action, DeclaredFile, EntryKind, Generation, Record, RecordedArchive, Role, Step,
};
use crate::sys::{base_name, file, is_list_name, parent, text};

/// How one step changes a config, field by field.
#[derive(Serialize)]
pub struct ConfigDiff {
    pub path: String,
    /// The path of the config that this one takes over from, if that is another path.
    pub compared_with: Option<String>,
    /// What `changes` cannot show, such as a new mode or a file that is not a valid config.
    pub remarks: Vec<String>,
    pub changes: Vec<FieldChange>,
    /// True if both the old and the new file could be read as configs. Only then does an empty
    /// `changes` mean that they are equal.
    #[serde(skip)]
    pub is_compared: bool,
}

/// Why a file is left out of a diff.
#[derive(Clone, Copy, PartialEq)]
enum NotCompared {
    NoConfig,
    TooLarge,
}

/// Returns a diff for each config step of `outcome`, except for those that retire a config.
///
/// Call it only after a dry run, since it reads the old files from their places. The diffs may hold
/// credentials.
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
        diffs.push(diff_of_step(node, step, old_path));
    }
    hide_values(&mut diffs, outcome);
    diffs
}

/// Puts `${NAME}` in the place of each variable's value, on both sides of the diffs.
///
/// An earlier release did not record what it took from a vars file. If it filled in the old config,
/// every text on the old side is hidden.
fn hide_values(diffs: &mut [ConfigDiff], outcome: &RunOutcome) {
    let mut masks = Masks::default();
    for generation in outcome
        .record
        .iter()
        .flat_map(Record::generations)
        .chain([&outcome.before])
    {
        generation.add_masks(&mut masks);
    }
    let has_unknown_values = outcome.before.configs().any(|(_, config)| {
        config.template.is_some()
            && config
                .filling
                .as_ref()
                .is_none_or(|filling| filling.template.is_none())
    });
    let mask = |text: &str| masks.apply(text);
    let mask_old = |text: &str| {
        if has_unknown_values {
            HIDDEN.into()
        } else {
            mask(text)
        }
    };
    for change in diffs.iter_mut().flat_map(|diff| &mut diff.changes) {
        change.field = mask(&change.field);
        change.before = change
            .before
            .take()
            .map(|value| map_texts(value, &mask_old, &mask));
        change.after = change
            .after
            .take()
            .map(|value| map_texts(value, &mask, &mask));
    }
}

/// Returns `value` with each string passed through `map_text`, and each key through `map_key`.
fn map_texts(
    value: Value,
    map_text: &dyn Fn(&str) -> String,
    map_key: &dyn Fn(&str) -> String,
) -> Value {
    let descend = |inner| map_texts(inner, map_text, map_key);
    match value {
        Value::String(text) => map_text(&text).into(),
        Value::Array(items) => items.into_iter().map(descend).collect(),
        Value::Object(fields) => fields
            .into_iter()
            .map(|(key, inner)| (map_key(&key), descend(inner)))
            .collect(),
        other => other,
    }
}

/// Returns the config that pods have had so far, to compare a conflist at a new path with.
///
/// That is the first config, by path, that the steps take away, or else our conflist in its old
/// place. Further networks and files that are not configs do not count.
fn former_conflist<'a>(
    node: &Node,
    steps: &[&'a Step],
    before: &'a Generation,
) -> Option<&'a PathBuf> {
    let is_config =
        |path: &&PathBuf| read_config(&node.root.follow(path)) != Err(NotCompared::NoConfig);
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

/// Compares the config that `step` leaves behind with the file at `old_path`, if there is one.
fn diff_of_step(node: &Node, step: &Step, old_path: Option<&PathBuf>) -> ConfigDiff {
    let old = old_path.map(|path| read_config(&node.root.follow(path)));
    let new = config_after(node, step);

    let mut remarks = Vec::new();
    if old == Some(Err(NotCompared::TooLarge)) {
        remarks.push("what is there now is too large to be compared".into());
    } else if let Some(reason) = old_path.and_then(|path| why_not_loadable(node, path)) {
        remarks.push(format!("what is there now {reason}"));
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

/// Returns the config that the step puts in place, from the step's text, a backup or a symlink's
/// target. Returns `None` if the step leaves the path empty.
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
    Some(source.map_or(Err(NotCompared::NoConfig), |real| read_config(&real)))
}

/// Returns why the file at `path` is not a loadable config by itself, or `None` if it is one. The
/// text completes the sentence "what is there now ...".
fn why_not_loadable(node: &Node, path: &Path) -> Option<&'static str> {
    let as_list = is_list_name(&base_name(path));
    match file::read(&node.root.follow(path)).map(|bytes| NetworkConfig::load(&bytes, as_list)) {
        Ok(Ok(_)) => None,
        Ok(Err(ConfigError::NoPlugins)) => Some("has no plugins of its own"),
        _ => Some("is no config that a runtime can load"),
    }
}

/// Reads the config at `real` leniently: in any encoding, and as a list or a single plugin. A file
/// that cannot be read is only left out of the diff, since the plan has dealt with the error.
fn read_config(real: &Path) -> Result<NetworkConfig, NotCompared> {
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
    NetworkConfig::from_list_or_single(value).or(Err(NotCompared::NoConfig))
}

/// Lists what must still happen after the run before a new pod gets the declared network, as far as
/// the files tell.
pub fn still_needed(snapshot: &Snapshot, outcome: &RunOutcome) -> Vec<String> {
    let Some(current) = outcome.current().filter(|current| !current.is_empty()) else {
        return Vec::new();
    };
    let mut needed = Vec::new();

    let subnet_file = current
        .conflist()
        .and_then(|(_, config)| cni::subnet_file_path(&config.network));
    if let Some(file) = subnet_file
        .as_ref()
        .filter(|file| !snapshot.has_content(file))
    {
        needed.push(format!(
            "flanneld, which has not written {} yet",
            file.display()
        ));
    }
    let wait_for_values = current
        .pending_templates
        .as_ref()
        .map(|pending| WaitReason::Values(pending.vars_file.clone()));
    if let Some(wait) = outcome.wait.clone().or(wait_for_values) {
        let condition = match wait {
            WaitReason::After(file) | WaitReason::Values(file) => {
                format!("{} is there", file.display())
            }
            WaitReason::Clash(clash) => format!("{} is out of its way", clash.obstacle()),
        };
        needed.push(format!(
            "`watch` or another `install`, to write the config once {condition}"
        ));
    } else if !current.has_configs()
        && snapshot
            .load_order(&current.conf_dir)
            .is_ok_and(|configs| configs.is_empty())
    {
        // A config that was saved as a later version does not come back by itself, so tell the
        // operator where to look for it.
        let hint = match outcome.before.published_conflist() {
            Some(_) => "; `cni-installer originals` lists any that were replaced",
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
            "the runtime to use {}, but another config or a setting wins over it; see `cni-installer doctor`",
            base_name(path)
        ));
    }
    // After a change, the runtime may just not have loaded the new config yet.
    if !outcome.changed() && current.published_conflist().is_some() {
        let readiness = Analysis::against(snapshot, current).readiness();
        if matches!(readiness, Ok(Readiness::NotReady(_))) {
            needed
                .push("a runtime that is ready; `cni-installer doctor` says why it is not".into());
        }
    }
    needed
}

/// A source of plugins whose archive is added, dropped or exchanged for another.
#[derive(Serialize)]
pub struct ReleaseChange {
    pub name: SourceName,
    /// The old archive's version, or its digest where the version does not tell the two apart.
    /// `None` means that the source is new.
    pub from: Option<String>,
    /// The new archive, named in the same way. `None` means that the source is dropped.
    pub to: Option<String>,
}

/// Returns the sources whose archive differs between two generations.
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
        let has_same_version = from
            .zip(to)
            .is_some_and(|(from, to)| from.version == to.version);
        let label = |source: &RecordedArchive| match &source.version {
            Some(version) if !has_same_version => version.clone(),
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
    /// Returns true if the file at `path` is a plugin from this source, so that it needs no mention
    /// of its own.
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

/// Says of each setting that differs whether it is set, changed or unset in `new`. It quotes no
/// value. A first install and an uninstall have no such differences.
pub fn setting_changes(old: &Generation, new: &Generation) -> Vec<String> {
    if old.is_empty() || new.is_empty() {
        return Vec::new();
    }
    let (old, new) = (old.settings(), new.settings());
    let describe = |name| match (old.items(name), new.items(name)) {
        ([], _) => format!("{name} set"),
        (_, []) => format!("{name} unset"),
        _ => format!("{name} changed"),
    };
    old.differences(&new).into_iter().map(describe).collect()
}

/// Describes in one line how `new` differs from `old`: the releases, the other files and the
/// `remove` rule, or else the settings. It quotes nothing of a config's content.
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
                && new.has_published_configs()
                && new.files[path].config().is_some() =>
            {
                "written"
            }
            _ => continue,
        };
        files.push(format!("{} {what}", base_name(path)));
    }

    let mut parts: Vec<String> = releases.iter().map(ToString::to_string).collect();
    if !files.is_empty() {
        parts.push(text::first_few(files));
    }
    let (old_patterns, new_patterns) = (old.rules.remove.patterns(), new.rules.remove.patterns());
    for (patterns, others, verb) in [
        (new_patterns, old_patterns, "kept away"),
        (old_patterns, new_patterns, "no longer kept away"),
    ] {
        let changed = text::first_few(patterns.iter().filter(|pattern| !others.contains(pattern)));
        if !changed.is_empty() {
            parts.push(format!("{changed} {verb}"));
        }
    }
    // A setting is named only where no file tells of the change.
    if parts.is_empty() {
        parts = setting_changes(old, new);
    }
    if parts.is_empty() && new.pending_templates.is_some() {
        parts.push("a change of the configs waits for its values".into());
    }
    if parts.is_empty() {
        "the same files are wanted".into()
    } else {
        text::list(parts)
    }
}
