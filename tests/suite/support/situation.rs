//! Prepares a node with many foreign files for each kind of change, so that a test can interrupt
//! that change and see whether anything is lost.

use std::collections::BTreeMap;
use std::fs;

use serde_json::json;

use super::*;

pub const MULTUS: &str = "00-multus.conf";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Situation {
    FirstInstall,
    Upgrade,
    Repair,
    Rollback,
    Uninstall,
    Restore,
    /// An upgrade was killed among its renames.
    Recovery,
}

pub struct Prepared {
    pub node: Node,
    /// The command that makes the change.
    pub args: String,
    /// The files before the first install, which `uninstall --restore` must bring back.
    pub pristine: BTreeMap<String, String>,
    /// The content of each foreign file that a run displaces.
    pub displaced: Vec<String>,
}

impl Situation {
    /// Builds a node that is ready for this change. It has foreign plugins, a stale config and a
    /// healthy Multus. After the first install, a mesh joins.
    pub fn prepare(self) -> Prepared {
        let node = Node::in_memory();
        add_foreign_files(&node);
        put(node.bin("multus"), plugin("multus", NEW));
        put(node.bin("istio-cni"), plugin("istio-cni", NEW));
        // One that named our conflist would stop an uninstall.
        put(node.conf(MULTUS), single("multus", "multus"));
        let pristine = node.files();
        let mut displaced = vec![plugin("bridge", "v0.0.1"), single("old", "bridge")];

        let (install, upgrade) = (install_old(&node), install_new(&node));
        if self != Self::FirstInstall {
            node.run(&install).ok();
            node.edit_chain(|chain| chain.push(json!({"type": "istio-cni"})));
        }
        let args = match self {
            Self::FirstInstall => install,
            Self::Upgrade => upgrade,
            Self::Repair => {
                put(node.bin("bridge"), plugin("bridge", "v0.0.2"));
                put(node.conf("05-stale.conf"), single("stale", "bridge"));
                displaced.extend([plugin("bridge", "v0.0.2"), single("stale", "bridge")]);
                fs::remove_file(node.bin("vlan")).unwrap();
                chmod(node.conf(OURS), 0o666);
                "install".into()
            }
            Self::Rollback => {
                node.run(&upgrade).ok();
                "rollback".into()
            }
            Self::Uninstall => "uninstall".into(),
            Self::Restore => "uninstall --restore".into(),
            Self::Recovery => {
                Ran::of(
                    node.with_checkpoints(&upgrade)
                        .env("CHECKPOINT", "kill@rename#3"),
                )
                .was_killed("an upgrade");
                upgrade
            }
        };
        Prepared {
            node,
            args,
            pristine,
            displaced,
        }
    }
}

impl Prepared {
    /// Returns the displaced files that are neither in the two directories nor among the originals.
    pub fn lost(&self) -> Vec<&String> {
        let files = self.node.files();
        let mut lost = Vec::new();
        for content in &self.displaced {
            let digest = sha256(content);
            let is_in_place = files.iter().any(|(path, file)| {
                file.starts_with(&digest) && !path.contains("/.cni-installer-")
            });
            if !is_in_place && !self.node.has_saved(content) {
                lost.push(content);
            }
        }
        lost
    }
}

pub fn install_old(node: &Node) -> String {
    let config = node.input("old.json", conflist("cbr0", "1.0.0", &["flannel", "vlan"]));
    format!("install {} --conflist {config}", release(OLD))
}

pub fn install_new(node: &Node) -> String {
    let config = node.input("new.json", conflist("cbr0", "1.1.0", &["flannel", "tap"]));
    format!("install {} --prune --conflist {config}", release(NEW))
}
