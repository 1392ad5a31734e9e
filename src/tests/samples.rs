//! Plugins, configs and goals to test with.

use std::path::PathBuf;
use std::sync::Arc;

use serde_json::json;

use crate::cni::{NetworkConfig, Origin};
use crate::install::{Declaration, Goal};
use crate::state::{DeclaredConfig, DeclaredFile, Generation};
use crate::sys::{Digest, base_name, default_directories, is_config_name};

/// The name of our conflist.
pub const OURS: &str = "10-ours.conflist";
pub const PLUGINS: [&str; 6] = [
    "bridge",
    "loopback",
    "portmap",
    "tap",
    "flannel",
    "host-local",
];
/// Only `old` lacks CNI 1.1.0.
pub const RELEASES: [&str; 3] = ["old", "new", "newer"];

/// Returns the path of a config's name in the conf dir, and of any other name in the bin dir. An
/// absolute path is returned as it is.
pub fn path_of(name: &str) -> PathBuf {
    let (bin_dir, conf_dir) = default_directories();
    if is_config_name(name) {
        conf_dir.join(name)
    } else {
        bin_dir.join(name)
    }
}

/// A script that answers `VERSION`. Any release but those of `RELEASES` is somebody else's.
pub fn plugin(name: &str, release: &str) -> String {
    let versions: &[&str] = if release == "old" {
        &["1.0.0"]
    } else {
        &["1.0.0", "1.1.0"]
    };
    let answer = json!({"cniVersion": "1.0.0", "supportedVersions": versions});
    format!("#!/bin/sh\n# {name} {release}\necho '{answer}'\n")
}

/// Every plugin that a goal can declare.
pub fn all_plugins() -> impl Iterator<Item = String> {
    PLUGINS
        .into_iter()
        .flat_map(|name| RELEASES.map(|release| plugin(name, release)))
}

pub fn conflist(network: &str, version: &str, types: &[&str]) -> String {
    let plugins: Vec<_> = types.iter().map(|name| json!({"type": name})).collect();
    json!({"name": network, "cniVersion": version, "plugins": plugins}).to_string()
}

/// An old-style config, of one plugin.
pub fn conf(network: &str, plugin: &str) -> String {
    json!({"name": network, "cniVersion": "1.0.0", "type": plugin}).to_string()
}

/// A conflist whose bridge `cni0` is the gateway of `subnet`.
pub fn bridged(network: &str, subnet: &str) -> String {
    let ipam = json!({"type": "host-local", "subnet": subnet});
    let bridge = json!({"type": "bridge", "bridge": "cni0", "isGateway": true, "ipam": ipam});
    json!({"name": network, "cniVersion": "1.0.0", "plugins": [bridge]}).to_string()
}

/// The command `install`. Each method is the flag of that name.
#[derive(Clone, Debug)]
pub struct Install(pub Declaration);

pub fn install(release: &str, plugins: &[&str]) -> Install {
    let (bin_dir, conf_dir) = default_directories();
    let mut generation = Generation {
        bin_dir: bin_dir.into(),
        conf_dir: conf_dir.into(),
        ..Generation::default()
    };
    for name in plugins {
        let digest = Digest::of(plugin(name, release).as_bytes());
        generation.add(name, DeclaredFile::of_plugin(digest, Origin::PLUGINS, None));
    }
    Install(Declaration {
        generation,
        ..Declaration::default()
    })
}

impl Install {
    pub fn conflist(self, name: &str, text: &str) -> Self {
        self.config(name, text, true)
    }

    pub fn network(self, name: &str, text: &str) -> Self {
        self.config(name, text, false)
    }

    fn config(mut self, name: &str, text: &str, is_conflist: bool) -> Self {
        let config = DeclaredConfig {
            origin: "the template".into(),
            text: text.into(),
            network: Arc::new(NetworkConfig::load(text.as_bytes(), true).unwrap()),
            is_conflist,
            template: None,
            filling: None,
        };
        self.0
            .generation
            .add(name, DeclaredFile::of_config(config, 0o600));
        self
    }

    pub fn conflist_after(mut self, file: &str) -> Self {
        self.0.generation.waits_for = Some(file.into());
        self
    }

    pub fn prune(mut self) -> Self {
        self.0.prune = true;
        self
    }

    pub fn exclusive(mut self) -> Self {
        self.0.generation.rules.exclusive = true;
        self
    }

    pub fn remove(mut self, glob: &str) -> Self {
        let generation = &mut self.0.generation;
        generation.rules.remove = vec![glob.to_owned()].try_into().unwrap();
        let remove = &generation.rules.remove;
        generation
            .files
            .retain(|path, _| !remove.matches(&base_name(path)));
        self
    }

    pub fn if_missing(mut self, name: &str) -> Self {
        let rules = &mut self.0.generation.rules;
        rules.if_missing = rules.if_missing.with_name(name);
        self
    }
}

impl From<Install> for Goal {
    fn from(install: Install) -> Self {
        Self::Declare(install.0)
    }
}
