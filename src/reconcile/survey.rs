//! Observation: how the disk compares with a generation.

use std::collections::BTreeMap;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use serde::Serialize;
use strum::{Display, VariantNames};

use super::Node;
use super::stale::{Judge, Standing};
use crate::cni::chain;
use crate::cni::config::NetworkConfig;
use crate::error::{Error, Kind, Result};
use crate::model::digest::Digest;
use crate::observe::binary;
use crate::observe::directory::{self, ConfigFile};
use crate::state::entry::{Entry, Form};
use crate::state::notes::Chained;
use crate::state::record::{Config, Generation, Owned, Plugin, Role};
use crate::sys::parallel;

/// How a file compares with the record. Its name is public, as `files[].state`.
#[derive(Clone, Copy, Debug, Display, PartialEq, Serialize, VariantNames)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum FileState {
    Ok,
    /// Another installer's working copy, under `--if-missing`.
    Kept,
    /// The config, while `--conflist-after` puts it off.
    Waiting,
    Missing,
    Modified,
    WrongMode,
    WrongOwner,
    WrongType,
    Unreadable,
    /// Someone else's config, due to be retired.
    Stale,
    Contested,
}

impl FileState {
    pub fn is_drift(self) -> bool {
        !matches!(self, Self::Ok | Self::Kept | Self::Waiting)
    }
}

/// One declared file, and what stands in its place.
pub struct Managed {
    pub path: PathBuf,
    pub role: Role,
    pub sha256: Digest,
    pub wanted: Entry,
    pub found: Result<Option<Entry>>,
    pub state: FileState,
}

pub struct Survey {
    /// The files that are on the node because of us.
    pub owned: BTreeMap<PathBuf, Owned>,
    /// The plugins, then the config.
    pub files: Vec<Managed>,
    /// The conf dir in load order. Empty if the generation has no config.
    pub configs: Vec<(ConfigFile, Standing)>,
    /// The generation's config.
    pub ours: Option<NetworkConfig>,
    /// The entries chained into our live conflist, or `None` if it is gone or wrecked.
    pub chained: Option<Vec<Chained>>,
}

impl Survey {
    /// Compares the disk with `target`. `current` tells which other bytes and names are ours.
    pub fn take(node: &Node, target: &Generation, current: Option<&Generation>) -> Result<Self> {
        let owned = node.owned(current);
        let mut survey =
            Self { files: plugins(node, target, &owned), owned, configs: Vec::new(), ours: None, chained: None };
        let Some(config) = &target.config else { return Ok(survey) };
        let ours = parse(config)?;
        // A conf dir that cannot be listed fails the config alone, and not the plugins.
        let listing = directory::load_order(&node.root, &target.conf_dir);
        let configs = listing.clone().unwrap_or_default();
        survey.chained = live_chained(node, &configs, target, current.unwrap_or(target))?;
        let live = configs.iter().find(|file| file.name == config.name).and_then(|file| file.config.as_ref().ok());
        let means_ours = live.is_some_and(|live| chain::split(live, Some(&ours), &target.rules.keep_chained).0 == ours);
        let found = listing.and_then(|_| node.entry(&target.conf_dir.join(&config.name)));
        survey.files.push(conflist(target, config, found, means_ours));

        let is_installed = |name: &str| {
            target.plugins.contains_key(name) || directory::find_plugin(&node.root, &target.bin_dir, name).is_some()
        };
        let judge = Judge { name: &config.name, config: &ours, rules: &target.rules, is_installed: &is_installed };
        let standing = |file: &ConfigFile| match judge.standing(file, survey.owned.contains_key(&file.path)) {
            Standing::Stale(_) | Standing::Shadowing if config.after.is_some() => Standing::Behind,
            standing => standing,
        };
        survey.configs =
            configs.into_iter().map(|file| (standing(&file), file)).map(|(standing, file)| (file, standing)).collect();
        survey.ours = Some(ours);
        Ok(survey)
    }

    /// Each file that is not as recorded, stale configs included.
    pub fn drift(&self) -> impl Iterator<Item = (&Path, FileState)> {
        let managed =
            self.files.iter().filter(|file| file.state.is_drift()).map(|file| (file.path.as_path(), file.state));
        managed.chain(self.stale().map(|(file, _)| (file.path.as_path(), FileState::Stale)))
    }

    pub fn stale(&self) -> impl Iterator<Item = (&ConfigFile, &'static str)> {
        self.configs.iter().filter_map(|(file, standing)| {
            if let Standing::Stale(reason) = standing { Some((file, *reason)) } else { None }
        })
    }

    /// The config that wins over ours once the stale ones are gone, unless it leads to ours.
    pub fn shadow(&self) -> Option<&ConfigFile> {
        let (file, standing) = self.configs.iter().find(|(_, standing)| !matches!(standing, Standing::Stale(_)))?;
        (*standing == Standing::Shadowing).then_some(file)
    }
}

pub fn parse(config: &Config) -> Result<NetworkConfig> {
    NetworkConfig::load(config.text.as_bytes(), true).map_err(|reason| {
        Error::new(Kind::InvalidConfig, format!("the recorded config {reason}")).remedy("run `install --conflist FILE`")
    })
}

fn plugins(node: &Node, target: &Generation, owned: &BTreeMap<PathBuf, Owned>) -> Vec<Managed> {
    let bin_dir = node.root.follow(&target.bin_dir);
    let declared: Vec<_> = target.plugins.iter().collect();
    let observe = |(name, plugin): &(&String, &Plugin)| {
        let path = target.bin_dir.join(name);
        let wanted = Entry::file(plugin.sha256, plugin.mode, target.uid);
        let found = node.observer.entry(&bin_dir.join(name));
        let mut state = compare(&found, &wanted);
        if state.is_drift() && target.rules.if_missing.matches(name) {
            let digest = found.as_ref().ok().and_then(|found| found.as_ref()?.digest());
            if owned.get(&path).is_none_or(|ours| Some(ours.sha256) != digest) && can_run(&node.root.follow(&path)) {
                state = FileState::Kept;
            }
        }
        Managed { path, role: Role::Plugin, sha256: plugin.sha256, wanted, found, state }
    };
    // An idle watcher has nothing to hash, and threads would be most of its work.
    if declared.iter().filter(|(name, _)| node.observer.must_hash(&bin_dir.join(name))).nth(1).is_none() {
        return declared.iter().map(observe).collect();
    }
    parallel::map(&declared, observe)
}

fn can_run(real: &Path) -> bool {
    real.metadata().is_ok_and(|file| file.permissions().mode() & 0o111 != 0) && matches!(binary::defect(real), Ok(None))
}

fn compare(found: &Result<Option<Entry>>, wanted: &Entry) -> FileState {
    match found {
        Err(_) => FileState::Unreadable,
        Ok(None) => FileState::Missing,
        Ok(Some(found)) if found.form == Form::Oversized => FileState::Modified,
        Ok(Some(found)) if found.digest().is_none() => FileState::WrongType,
        Ok(Some(found)) if found.form != wanted.form => FileState::Modified,
        Ok(Some(found)) if found.mode != wanted.mode => FileState::WrongMode,
        Ok(Some(found)) if found.uid != wanted.uid => FileState::WrongOwner,
        Ok(Some(_)) => FileState::Ok,
    }
}

fn conflist(target: &Generation, config: &Config, found: Result<Option<Entry>>, means_ours: bool) -> Managed {
    let path = target.conf_dir.join(&config.name);
    let wanted = Entry::file(config.sha256, config.mode, target.uid);

    let state = match &found {
        _ if config.after.is_some() => FileState::Waiting,
        Ok(Some(found)) if found.digest().is_some() && !means_ours => FileState::Modified,
        // A mesh rewrites the file with a mode of its own, so only a mode that lets others choose
        // what root runs counts as drift.
        Ok(Some(found)) if found.digest().is_some() && found.mode & !config.mode & 0o022 != 0 => FileState::WrongMode,
        Ok(Some(found)) if found.digest().is_some() => FileState::Ok,
        _ => compare(&found, &wanted),
    };
    Managed { path, role: Role::Config, sha256: config.sha256, wanted, found, state }
}

/// Reads the chained entries from where our config is published now.
fn live_chained(
    node: &Node,
    configs: &[ConfigFile],
    target: &Generation,
    current: &Generation,
) -> Result<Option<Vec<Chained>>> {
    let live = if current.published().is_some() { current } else { target };
    let Some((config, path)) = live.config.as_ref().zip(live.config_path()) else { return Ok(None) };
    let file =
        configs.iter().find(|file| file.path == path).cloned().unwrap_or_else(|| ConfigFile::read(&node.root, &path));
    let Ok(found) = file.config else { return Ok(None) };
    let declared = parse(config)?;
    let (own, chained) = chain::split(&found, Some(&declared), &target.rules.keep_chained);
    // Our config without its entries means that their owner removed them. Another config says nothing.
    Ok((own == declared || !chained.is_empty()).then_some(chained))
}
