//! From a seed to a node: its runtime, other programs' configs, our rules, and later drift.

use std::fs;

use fastrand::Rng;
use serde_json::json;

use crate::support::*;

/// The name of our network.
pub const NETWORK: &str = "cbr0";
/// The name of another program's network.
const OTHER: &str = "other";
const FOREIGN_NAMES: &[&str] = &[
    "00-first.conf",
    "03-early.conflist",
    "05-old.conf",
    "07-other.conflist",
    "20-late.conflist",
    "99-last.conf",
];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Runtime {
    Containerd,
    CriO {
        default_network: Option<&'static str>,
    },
    NoneFound,
    Nomad,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Content {
    /// Runs one of the plugins that we install.
    Bridge,
    /// Runs a vendor's plugin, which is installed.
    Vendor,
    MissingPlugin,
    Invalid,
    /// Multus, with our conflist as its cluster network.
    Multus,
    /// Multus, with a copy of a config that is not ours.
    OutdatedMultus,
}

#[derive(Clone, Copy, Debug)]
pub struct Foreign {
    pub name: &'static str,
    pub content: Content,
}

#[derive(Clone, Copy, Debug)]
pub enum Damage {
    Remove,
    Overwrite,
    Chmod,
}

#[derive(Debug)]
pub struct Scene {
    pub runtime: Runtime,
    pub is_exclusive: bool,
    pub kept: Vec<&'static str>,
    /// The configs that are there before the first install.
    pub early: Vec<Foreign>,
    /// The configs that come after it.
    pub late: Vec<Foreign>,
    /// What then happens to our files.
    pub drift: Vec<(&'static str, Damage)>,
}

impl Scene {
    pub fn of(seed: u64) -> Self {
        let rng = &mut Rng::with_seed(seed);
        let crio = |default_network| Runtime::CriO { default_network };
        let runtimes = [
            Runtime::Containerd,
            Runtime::Containerd,
            crio(None),
            crio(None),
            crio(Some(NETWORK)),
            crio(Some(OTHER)),
            Runtime::NoneFound,
            Runtime::Nomad,
        ];
        let mut scene = Self {
            runtime: pick(rng, &runtimes),
            is_exclusive: rng.usize(0..4) == 0,
            kept: Vec::new(),
            early: Vec::new(),
            late: Vec::new(),
            drift: Vec::new(),
        };

        for &name in FOREIGN_NAMES {
            let contents = [
                Content::Bridge,
                Content::Vendor,
                Content::MissingPlugin,
                Content::Invalid,
                Content::Multus,
                Content::OutdatedMultus,
            ];
            let content = pick(rng, &contents);
            match rng.usize(0..5) {
                0 => scene.early.push(Foreign { name, content }),
                1 => scene.late.push(Foreign { name, content }),
                _ => continue,
            }
            if rng.usize(0..3) == 0 {
                scene.kept.push(name);
            }
        }
        for name in ["bridge", "portmap", OURS] {
            if rng.usize(0..4) == 0 {
                let damage = pick(rng, &[Damage::Remove, Damage::Overwrite, Damage::Chmod]);
                scene.drift.push((name, damage));
            }
        }
        scene
    }

    /// The node before the first install.
    pub fn node(&self) -> Node {
        let node = Node::in_memory();
        self.runtime.set_up(&node);
        for name in ["vendor", "multus"] {
            put(node.bin(name), plugin(name, NEW));
        }
        for foreign in &self.early {
            put(node.conf(foreign.name), foreign.text());
        }
        node
    }

    /// The flags of `install` and `watch`.
    pub fn settings(&self, node: &Node) -> String {
        let config = node.with_config(conflist(NETWORK, "1.0.0", &["bridge", "portmap"]));
        let mut flags = format!("--plugins-version {NEW} --trial off {config}");
        if self.is_exclusive {
            flags += " --exclusive";
        }
        for name in &self.kept {
            flags += &format!(" --keep-config {name}");
        }
        flags
    }

    /// What other programs do after the first install.
    pub fn disturb(&self, node: &Node) {
        for foreign in &self.late {
            put(node.conf(foreign.name), foreign.text());
        }
        for &(name, damage) in &self.drift {
            let (path, other_content) = match name {
                OURS => (node.conf(name), conflist(NETWORK, "1.0.0", &["bridge"])),
                _ => (node.bin(name), plugin(name, "v0.0.1")),
            };
            match damage {
                Damage::Remove => fs::remove_file(path).unwrap(),
                Damage::Overwrite => put(path, other_content),
                Damage::Chmod => chmod(path, 0o777),
            }
        }
    }

    /// What the config of this name holds, unless it is ours.
    pub fn content_of(&self, name: &str) -> Option<Content> {
        let mut all = self.early.iter().chain(&self.late);
        all.find(|it| it.name == name).map(|it| it.content)
    }
}

impl Runtime {
    fn set_up(self, node: &Node) {
        let (file, text) = match self {
            Self::Containerd => ("etc/containerd/config.toml", "version = 2\n".into()),
            Self::CriO { default_network } => {
                let setting = default_network
                    .map(|name| format!("[crio.network]\ncni_default_network = {name:?}\n"));
                ("etc/crio/crio.conf", setting.unwrap_or_default())
            }
            Self::NoneFound => return,
            Self::Nomad => ("etc/nomad.d/nomad.hcl", String::new()),
        };
        put(node.root.join(file), text);
    }
}

impl Foreign {
    fn text(&self) -> String {
        let mut entry = match self.content {
            Content::Bridge => json!({"type": "bridge"}),
            Content::Vendor => json!({"type": "vendor"}),
            Content::MissingPlugin => json!({"type": "gone"}),
            Content::Invalid => return "{ not JSON }".into(),
            Content::Multus => {
                json!({"type": "multus", "clusterNetwork": format!("/{CONF}/{OURS}")})
            }
            Content::OutdatedMultus => {
                let copy = json!({"name": "before", "cniVersion": "0.3.1", "type": "vendor"});
                json!({"type": "multus", "delegates": [copy]})
            }
        };
        if self.name.ends_with(".conflist") {
            entry = json!({"plugins": [entry]});
        }
        entry["name"] = OTHER.into();
        entry["cniVersion"] = "0.3.1".into();
        entry.to_string()
    }
}

fn pick<T: Copy>(rng: &mut Rng, items: &[T]) -> T {
    items[rng.usize(0..items.len())]
}
