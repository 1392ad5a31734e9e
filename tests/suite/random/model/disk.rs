//! The bin and conf dirs at one moment, read with none of the product's code.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::os::unix::fs::MetadataExt;

use serde_json::Value;

use crate::support::*;

pub const MESH: &str = "istio-cni";

#[derive(Clone, Debug, PartialEq)]
pub struct File {
    /// The target, if it is a symlink.
    pub link: Option<String>,
    /// The text and mode are those behind any link.
    pub text: String,
    pub mode: u32,
}

impl File {
    /// Whether it is the same file, though perhaps with another mode.
    pub fn has_content_of(&self, other: &Self) -> bool {
        self.link == other.link && self.text == other.text
    }
}

/// What a config declares.
pub struct Network {
    pub name: String,
    /// As JSON, with its quotes.
    pub version: String,
    pub lease_dir: String,
    /// The plugins that it calls, without a mesh's.
    pub plugins: Vec<String>,
}

/// By node path. The installer's temporary files are left out.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Disk(pub BTreeMap<String, File>);

impl Disk {
    pub fn of(node: &Node) -> Self {
        let mut files = BTreeMap::new();
        for dir in [BIN, CONF] {
            for name in names(node.root.join(dir)) {
                if name.starts_with(".cni-installer-") {
                    continue;
                }
                let real = node.root.join(dir).join(&name);
                let link = real
                    .is_symlink()
                    .then(|| fs::read_link(&real).unwrap().display().to_string());
                let mode = fs::metadata(&real).unwrap().mode() & 0o7777;
                files.insert(
                    format!("/{dir}/{name}"),
                    File {
                        link,
                        text: read(&real),
                        mode,
                    },
                );
            }
        }
        Self(files)
    }

    pub fn get(&self, path: &str) -> Option<&File> {
        self.0.get(path)
    }

    pub fn differences(&self, other: &Self) -> BTreeSet<String> {
        self.0
            .keys()
            .chain(other.0.keys())
            .filter(|path| self.get(path) != other.get(path))
            .cloned()
            .collect()
    }

    /// The path of the config that a runtime would use.
    pub fn live_config(&self) -> Option<&str> {
        self.0
            .keys()
            .map(String::as_str)
            .find(|path| is_config(path))
    }

    /// `None` unless there is a valid config at `path`.
    pub fn network(&self, path: &str) -> Option<Network> {
        let config: Value = serde_json::from_str(&self.get(path)?.text).ok()?;
        let entries = config["plugins"]
            .as_array()
            .cloned()
            .unwrap_or(vec![config.clone()]);

        let mut plugins = Vec::new();
        let mut data_dir = "/var/lib/cni/networks";
        for entry in &entries {
            plugins.push(entry["type"].as_str().unwrap());
            plugins.extend(entry["ipam"]["type"].as_str());
            data_dir = entry["ipam"]["dataDir"].as_str().unwrap_or(data_dir);
        }
        plugins.retain(|name| *name != MESH);
        if plugins.contains(&"flannel") {
            plugins.extend(["bridge", "host-local"]);
        }

        let name = config["name"].as_str().unwrap();
        Some(Network {
            name: name.into(),
            version: config["cniVersion"].to_string(),
            lease_dir: format!("{data_dir}/{name}"),
            plugins: plugins.into_iter().map(String::from).collect(),
        })
    }

    /// Why the config at `path` cannot give a pod its network, if it cannot.
    pub fn why_not_runnable(&self, path: &str) -> Option<String> {
        let Some(Network {
            version, plugins, ..
        }) = self.network(path)
        else {
            return Some(format!("{path} is missing or invalid"));
        };
        let can_run = |name: &str, version: &str| {
            self.get(&format!("/{BIN}/{name}"))
                .is_some_and(|file| file.mode & 0o100 != 0 && file.text.contains(version))
        };
        for name in plugins {
            if !can_run(&name, &version) {
                return Some(format!("{path} needs {name} with CNI {version}"));
            }
        }
        // The runtime calls loopback with a version of its own choice.
        (!can_run("loopback", "supportedVersions")).then(|| format!("{path} needs loopback"))
    }
}

pub fn is_config(path: &str) -> bool {
    path.starts_with(&format!("/{CONF}/"))
}
