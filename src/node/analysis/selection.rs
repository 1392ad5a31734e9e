//! Which of a conf dir's configs a runtime loads.

use std::rc::Rc;

use super::chain;
use crate::cni::{ConfigError, NetworkConfig};
use crate::node::snapshot::{ConfigContent, ConfigFile, Runtime, Snapshot};
use crate::sys::{Result, text};

/// Of networks that are picked by name, so many are looked into.
const MAX_BY_NAME: usize = 32;

#[derive(Clone, Debug, Default)]
pub struct LoadedConfigs {
    /// The whole conf dir, in load order.
    pub files: Vec<Rc<ConfigFile>>,
    /// Each pod joins all of these, or one of them if it picks by name.
    pub loaded: Vec<Rc<ConfigFile>>,
    /// The file that keeps the runtime from loading any.
    pub blocker: Option<Rc<ConfigFile>>,
    pub reason: String,
}

pub fn select_configs(snapshot: &Snapshot, runtime: &Runtime) -> Result<LoadedConfigs> {
    let files = chain::load_order(snapshot, runtime, &runtime.conf_dir)?;
    let selection = if files.is_empty() {
        LoadedConfigs::loading(&[], "there is no config".into())
    } else if runtime.picks_by_name {
        let reason = "networks are picked by name".into();
        let named = files.iter().filter(|file| file.valid().is_some());
        LoadedConfigs::loading(
            &named.take(MAX_BY_NAME).cloned().collect::<Vec<_>>(),
            reason,
        )
    } else if runtime.kind.skips_unusable_configs() {
        first_usable(snapshot, runtime, &files)
    } else {
        as_containerd(runtime, &files)
    };
    Ok(LoadedConfigs { files, ..selection })
}

/// Whether `config` is used if nothing sorts ahead of it, and only then.
pub fn is_chosen_by_order(runtime: &Runtime, config: &NetworkConfig) -> bool {
    let is_wanted = runtime
        .default_network
        .as_ref()
        .is_none_or(|name| name == config.name());
    is_wanted && !runtime.picks_by_name
}

/// Whether the runtime goes on to the next file as if this one were not there. containerd never
/// does. CRI-O and cri-dockerd pass over a config that is invalid, or that its plugins cannot run.
pub fn passes_over(snapshot: &Snapshot, runtime: &Runtime, file: &ConfigFile) -> bool {
    if !runtime.kind.skips_unusable_configs() {
        return false;
    }
    match (&file.reading, &runtime.default_network) {
        (ConfigContent::Valid(config), Some(wanted)) if config.name() != wanted => true,
        (ConfigContent::Valid(_), _) => fails_validation(snapshot, runtime, file),
        (_, Some(_)) => true,
        // It names a nameless single config after its file.
        (ConfigContent::Invalid(ConfigError::NoName), None) => file.is_list(),
        (_, None) => !parses(file),
    }
}

/// Each plugin that the chain names must be there, and list its version. What cannot be read or
/// asked counts as working.
fn fails_validation(snapshot: &Snapshot, runtime: &Runtime, file: &ConfigFile) -> bool {
    let chain = match chain::runtime_chain(snapshot, runtime, file) {
        Ok(Some(chain)) => chain,
        Ok(None) => return true,
        Err(_) => return false,
    };
    let versions = chain.config.versions();
    let cannot_run = |name: &str| match chain::plugin(snapshot, &runtime.bin_dirs, name) {
        Ok(Some(program)) => match snapshot.programs.versions.answer(&program) {
            Some(Ok(answer)) => answer.is_failure() || answer.lacks(&versions).is_some(),
            _ => false,
        },
        Ok(None) => true,
        Err(_) => false,
    };
    let is_broken = !chain.broken.is_empty() && !chain.is_in_doubt;
    is_broken || chain.config.types().any(cannot_run)
}

/// A bad network name fails each pod, but not the loading. What we cannot read, the runtime may.
fn parses(file: &ConfigFile) -> bool {
    match &file.reading {
        ConfigContent::Invalid(fault) => matches!(fault, ConfigError::BadName(_)),
        reading => !matches!(reading, ConfigContent::BeingWritten),
    }
}

fn as_containerd(runtime: &Runtime, files: &[Rc<ConfigFile>]) -> LoadedConfigs {
    let wanted = &files[..files.len().min(runtime.max_configs)];
    let Some(place) = wanted.iter().position(|file| !parses(file)) else {
        let reason = match wanted.len() {
            1 => "it sorts first, and plugins are not checked".into(),
            count => {
                format!("max_conf_num has it load {count} configs, and plugins are not checked")
            }
        };
        return LoadedConfigs::loading(wanted, reason);
    };

    let name = wanted[place].name();
    let reason = match place {
        0 => format!("{name} sorts first and is invalid, and it tries no other"),
        _ => format!("max_conf_num has it load {name} too, which is invalid"),
    };
    LoadedConfigs {
        blocker: Some(wanted[place].clone()),
        ..LoadedConfigs::loading(&[], reason)
    }
}

fn first_usable(snapshot: &Snapshot, runtime: &Runtime, files: &[Rc<ConfigFile>]) -> LoadedConfigs {
    let place = files
        .iter()
        .position(|file| !passes_over(snapshot, runtime, file));
    let (skipped, rest) = files.split_at(place.unwrap_or(files.len()));
    let reason = match &runtime.default_network {
        Some(name) => {
            format!("cni_default_network has it use only a working config named {name:?}")
        }
        None if skipped.is_empty() => {
            "it is the first valid config whose plugins are installed".into()
        }
        None => {
            let names = text::first_few(skipped.iter().map(|file| file.name()));
            format!("it skips what is invalid or lacks a plugin that can run it ({names})")
        }
    };
    LoadedConfigs::loading(rest.get(..1).unwrap_or_default(), reason)
}

impl LoadedConfigs {
    fn loading(loaded: &[Rc<ConfigFile>], reason: String) -> Self {
        Self {
            loaded: loaded.to_vec(),
            reason,
            ..Self::default()
        }
    }

    /// The valid configs that pods get. If there is none, the one that they will get once whatever
    /// is in its way has been put right.
    pub fn in_effect(&self) -> Vec<&Rc<ConfigFile>> {
        let is_valid = |file: &&Rc<ConfigFile>| file.valid().is_some();
        let loaded: Vec<_> = self.loaded.iter().filter(is_valid).collect();
        if loaded.is_empty() {
            self.files.iter().filter(is_valid).take(1).collect()
        } else {
            loaded
        }
    }
}
