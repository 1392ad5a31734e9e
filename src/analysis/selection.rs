//! Which of a conf dir's configs a runtime loads.

use std::path::PathBuf;

use crate::cni::config::{Fault, NetworkConfig};
use crate::observe::node::Node;
use crate::observe::probe::{self, Answer, Executable};
use crate::snapshot::config_file::{ConfigFile, Reading};
use crate::snapshot::runtime::{CRI_O, Runtime};
use crate::text;

pub struct Loaded<'a> {
    /// Each pod joins all of these.
    pub files: Vec<&'a ConfigFile>,
    /// The file that keeps it from loading any.
    pub blocker: Option<&'a ConfigFile>,
    pub reason: String,
}

/// The first regular file of that name in the bin dirs. One that cannot be looked at is passed
/// over.
pub fn plugin_path(node: &Node, bin_dirs: &[PathBuf], name: &str) -> Option<PathBuf> {
    bin_dirs
        .iter()
        .map(|dir| dir.join(name))
        .find(|path| matches!(node.regular_file(path), Ok(Some(_))))
}

/// CRI-O passes over a config with a plugin that is missing or fails `VERSION`, which is run only
/// with `may_ask`. containerd checks neither.
pub fn accepts_plugins(
    node: &Node,
    runtime: &Runtime,
    config: &NetworkConfig,
    may_ask: bool,
) -> bool {
    let can_run = |name: &str| {
        let Some(path) = plugin_path(node, &runtime.bin_dirs, name) else {
            return false;
        };
        let ask = || probe::versions(&Executable::on_node(&node.root, &path));
        !may_ask || !matches!(ask(), Ok(Answer::Failed(_) | Answer::Defective(_)))
    };
    runtime.name != CRI_O || config.types().all(can_run)
}

/// `files` are in load order. With `may_ask`, plugins are run where the runtime would run them.
pub fn load<'a>(
    node: &Node,
    runtime: &Runtime,
    files: &'a [ConfigFile],
    may_ask: bool,
) -> Loaded<'a> {
    if files.is_empty() {
        return Loaded {
            files: Vec::new(),
            blocker: None,
            reason: "there is no config".into(),
        };
    }
    if runtime.name == CRI_O {
        load_as_crio(node, runtime, files, may_ask)
    } else {
        load_as_containerd(runtime, files)
    }
}

/// A bad network name fails each pod, but not the loading. What we cannot read, the runtime may.
fn parses(file: &ConfigFile) -> bool {
    match &file.reading {
        Reading::Invalid(fault) => matches!(fault, Fault::BadName(_)),
        reading => !matches!(reading, Reading::BeingWritten),
    }
}

fn load_as_containerd<'a>(runtime: &Runtime, files: &'a [ConfigFile]) -> Loaded<'a> {
    let wanted: Vec<&ConfigFile> = files.iter().take(runtime.max_configs).collect();
    let Some(place) = wanted.iter().position(|file| !parses(file)) else {
        let reason = match wanted.len() {
            1 => "it sorts first, and plugins are not checked".into(),
            count => {
                format!("max_conf_num has it load {count} configs, and plugins are not checked")
            }
        };
        return Loaded {
            files: wanted,
            blocker: None,
            reason,
        };
    };
    let reason = match place {
        0 => format!(
            "{} sorts first and is invalid, and it tries no other",
            wanted[0].name()
        ),
        _ => format!(
            "max_conf_num has it load {} too, which is invalid",
            wanted[place].name()
        ),
    };
    Loaded {
        files: Vec::new(),
        blocker: Some(wanted[place]),
        reason,
    }
}

fn load_as_crio<'a>(
    node: &Node,
    runtime: &Runtime,
    files: &'a [ConfigFile],
    may_ask: bool,
) -> Loaded<'a> {
    let is_usable = |file: &ConfigFile| match (&file.reading, &runtime.default_network) {
        (Reading::Valid(config), wanted) => {
            wanted.as_ref().is_none_or(|name| name == config.name())
                && accepts_plugins(node, runtime, config, may_ask)
        }
        // It names a nameless single config after its file.
        (Reading::Invalid(Fault::NoName), None) => !file.is_list(),
        (_, wanted) => wanted.is_none() && parses(file),
    };
    let place = files.iter().position(is_usable);
    let skipped = text::first_few(
        files
            .iter()
            .take(place.unwrap_or(files.len()))
            .map(ConfigFile::name),
    );
    let reason = match (&runtime.default_network, place) {
        (Some(name), _) => {
            format!("cni_default_network has it use only a working config named {name:?}")
        }
        (None, Some(0)) => "it is the first valid config whose plugins are installed".into(),
        (None, _) => format!("it skips what is invalid or names a missing plugin ({skipped})"),
    };
    Loaded {
        files: place.map(|place| &files[place]).into_iter().collect(),
        blocker: None,
        reason,
    }
}
