//! Which of a conf dir's configs a runtime loads.

use std::rc::Rc;

use super::chain;
use crate::cni::{ConfigError, NetworkConfig};
use crate::node::snapshot::{ConfigContent, ConfigFile, Runtime, Snapshot};
use crate::sys::{Result, text};

/// The most configs that count as loaded for a runtime that picks networks by name.
const MAX_BY_NAME: usize = 32;

/// Which configs a runtime loads from its conf dir, and why.
#[derive(Clone, Debug, Default)]
pub struct LoadedConfigs {
    /// The whole conf dir, in load order.
    pub files: Vec<Rc<ConfigFile>>,
    /// The configs that the runtime loads. Each pod joins all of them, or just one if the runtime
    /// picks networks by name.
    pub loaded: Vec<Rc<ConfigFile>>,
    /// The invalid file that keeps the runtime from loading any config.
    pub blocker: Option<Rc<ConfigFile>>,
    /// Why the runtime loads these, in words for the operator.
    pub reason: String,
}

/// Works out which configs of its conf dir `runtime` loads.
pub fn select_configs(snapshot: &Snapshot, runtime: &Runtime) -> Result<LoadedConfigs> {
    let files = chain::load_order(snapshot, runtime, &runtime.conf_dir)?;
    let selection = if files.is_empty() {
        LoadedConfigs::with_loaded(&[], format!("{} holds none", runtime.conf_dir.display()))
    } else if runtime.picks_by_name {
        let reason = "networks are picked by name".into();
        let named = files.iter().filter(|file| file.valid().is_some());
        LoadedConfigs::with_loaded(
            &named.take(MAX_BY_NAME).cloned().collect::<Vec<_>>(),
            reason,
        )
    } else if runtime.kind.skips_unusable_configs() {
        select_first_usable(snapshot, runtime, &files)
    } else {
        select_as_containerd(runtime, &files)
    };
    Ok(LoadedConfigs { files, ..selection })
}

/// Returns true if the order of the files decides whether the runtime uses `config`. It does not if
/// the runtime picks networks by name, or is set to use only another network.
pub fn is_chosen_by_order(runtime: &Runtime, config: &NetworkConfig) -> bool {
    let is_wanted = runtime
        .default_network
        .as_ref()
        .is_none_or(|name| name == config.name());
    is_wanted && !runtime.picks_by_name
}

/// Returns true if the runtime goes on to the next file as if `file` were not there. containerd
/// never does. CRI-O and cri-dockerd skip a config that is invalid, or that its plugins cannot run.
pub fn skips_config(snapshot: &Snapshot, runtime: &Runtime, file: &ConfigFile) -> bool {
    if !runtime.kind.skips_unusable_configs() {
        return false;
    }
    match (&file.content, &runtime.default_network) {
        (ConfigContent::Valid(config), Some(wanted)) if config.name() != wanted => true,
        (ConfigContent::Valid(_), _) => fails_validation(snapshot, runtime, file),
        (_, Some(_)) => true,
        // The runtime names a nameless single config after its file, and skips only a list.
        (ConfigContent::Invalid(ConfigError::NoName), None) => file.is_list(),
        (_, None) => !may_parse(file),
    }
}

/// Returns true if a runtime that validates configs would reject `file`. To pass, no drop-in may be
/// known to break it, and each plugin must be there, run, and list the config's CNI version. What
/// we cannot read or ask counts as working.
fn fails_validation(snapshot: &Snapshot, runtime: &Runtime, file: &ConfigFile) -> bool {
    let chain = match chain::runtime_chain(snapshot, runtime, file) {
        Ok(Some(chain)) => chain,
        Ok(None) => return true,
        Err(_) => return false,
    };
    let versions = chain.config.cni_versions();
    let cannot_run = |name: &str| match chain::find_plugin(snapshot, &runtime.bin_dirs, name) {
        Ok(Some(program)) => match snapshot.programs.versions.get_if_known(&program) {
            Some(Ok(answer)) => {
                answer.is_failure() || answer.first_unsupported(&versions).is_some()
            }
            _ => false,
        },
        Ok(None) => true,
        Err(_) => false,
    };
    let is_broken = !chain.broken_drop_ins.is_empty() && !chain.is_in_doubt;
    is_broken || chain.config.types().any(cannot_run)
}

/// Returns true if the runtime may be able to parse `file`. A bad network name gives true, because
/// it fails each pod but not the loading. So does a file that we cannot read, since the runtime
/// may.
fn may_parse(file: &ConfigFile) -> bool {
    match &file.content {
        ConfigContent::Invalid(fault) => matches!(fault, ConfigError::BadName(_)),
        reading => !matches!(reading, ConfigContent::BeingWritten),
    }
}

/// Selects configs as containerd does: it loads the first `max_configs` files without checking
/// their plugins, and loads none at all if one of those does not parse.
fn select_as_containerd(runtime: &Runtime, files: &[Rc<ConfigFile>]) -> LoadedConfigs {
    let wanted = &files[..files.len().min(runtime.max_configs)];
    let Some(index) = wanted.iter().position(|file| !may_parse(file)) else {
        let reason = match wanted.len() {
            1 => "it sorts first, and plugins are not checked".into(),
            count => {
                format!("max_conf_num has it load {count} configs, and plugins are not checked")
            }
        };
        return LoadedConfigs::with_loaded(wanted, reason);
    };

    let name = wanted[index].name();
    let reason = match index {
        0 => format!("{name} sorts first and is invalid, and it tries no other"),
        _ => format!("max_conf_num has it load {name} too, which is invalid"),
    };
    LoadedConfigs {
        blocker: Some(wanted[index].clone()),
        ..LoadedConfigs::with_loaded(&[], reason)
    }
}

/// Selects a config as CRI-O and cri-dockerd do: they load the first file that they do not skip.
fn select_first_usable(
    snapshot: &Snapshot,
    runtime: &Runtime,
    files: &[Rc<ConfigFile>],
) -> LoadedConfigs {
    let index = files
        .iter()
        .position(|file| !skips_config(snapshot, runtime, file));
    let (skipped, rest) = files.split_at(index.unwrap_or(files.len()));
    let reason = match &runtime.default_network {
        Some(name) => {
            format!("its setting cni_default_network allows only a working config named {name:?}")
        }
        None if skipped.is_empty() => {
            "it is the first valid config whose plugins are installed".into()
        }
        None => {
            let names = text::first_few(skipped.iter().map(|file| file.name()));
            format!("it skips what is invalid or lacks a plugin that can run it ({names})")
        }
    };
    LoadedConfigs::with_loaded(rest.get(..1).unwrap_or_default(), reason)
}

impl LoadedConfigs {
    /// Makes a result with the configs `loaded`, no blocker, and `files` left for the caller to
    /// fill in.
    fn with_loaded(loaded: &[Rc<ConfigFile>], reason: String) -> Self {
        Self {
            loaded: loaded.to_vec(),
            reason,
            ..Self::default()
        }
    }

    /// Returns the valid configs that pods get. If the runtime loads none, returns the first valid
    /// config, which pods will get once whatever is in its way has been put right.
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
