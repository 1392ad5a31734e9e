//! Draws a node from a seed: its runtime, other programs' configs, our rules, and later drift.

use std::fs;

use fastrand::Rng;

use crate::random::foreign_files::{Content, THEIR_NETWORK};
use crate::random::{one_in, pick};
use crate::support::*;

/// The name of our network.
pub const NETWORK: &str = "cbr0";
/// A config whose plugin nobody has installed.
pub const MISSING_PLUGIN: Content = Content::Network("gone");
/// The foreign configs to draw from. We install `bridge`, and the node already has `vendor`.
const CONTENTS: &[Content] = &[
    Content::Network("bridge"),
    Content::Network("vendor"),
    MISSING_PLUGIN,
    Content::Garbage,
    Content::Multus,
    Content::OutdatedMultus,
];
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
            crio(Some(THEIR_NETWORK)),
            Runtime::NoneFound,
            Runtime::Nomad,
        ];
        let mut scene = Self {
            runtime: pick(rng, &runtimes),
            is_exclusive: one_in(rng, 4),
            kept: Vec::new(),
            early: Vec::new(),
            late: Vec::new(),
            drift: Vec::new(),
        };

        for &name in FOREIGN_NAMES {
            let content = pick(rng, CONTENTS);
            match rng.usize(0..5) {
                0 => scene.early.push(Foreign { name, content }),
                1 => scene.late.push(Foreign { name, content }),
                _ => continue,
            }
            if one_in(rng, 3) {
                scene.kept.push(name);
            }
        }
        for name in ["bridge", "portmap", OURS] {
            if one_in(rng, 4) {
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
        all.find(|foreign| foreign.name == name)
            .map(|foreign| foreign.content)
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
        // A scene builds its node twice, and the two must be equal, so the serial number is fixed.
        self.content.text(self.name, 0)
    }
}
