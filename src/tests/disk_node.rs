//! A node in a temporary directory, as under `--root`.

use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::PathBuf;

use tempfile::TempDir;

use super::generator::ForeignAct;
use super::samples::{all_plugins, path_of};
use crate::cni::Layout;
use crate::node::Node;
use crate::sys::{Digest, Root, parent};

/// Its methods name files as `path_of` takes them.
pub struct DiskNode {
    dir: TempDir,
}

impl DiskNode {
    pub fn new() -> Self {
        Self {
            dir: TempDir::new().unwrap(),
        }
    }

    /// Opens the node for a run. The store holds every plugin that a goal can declare, as it would
    /// after a download.
    pub fn open(&self) -> Node {
        let node = Node::new(&Layout {
            root: Root::new(self.dir.path()),
            bin_dir: None,
            conf_dir: None,
            state_dir: "/var/lib/cni-installer".into(),
        });
        for text in all_plugins() {
            let blob = node.state.store().path(Digest::of(text.as_bytes()));
            if !blob.exists() {
                fs::create_dir_all(parent(&blob)).unwrap();
                fs::write(blob, text).unwrap();
            }
        }
        node
    }

    pub fn apply(&self, act: &ForeignAct) {
        match act {
            ForeignAct::Write { name, text, .. } => self.write(name, text),
            ForeignAct::Link { name, target } => self.link(name, target),
            ForeignAct::Delete { name } => self.delete(name),
        }
    }

    pub fn write(&self, name: &str, text: &str) {
        let file = self.vacate(name);
        fs::write(&file, text).unwrap();
        fs::set_permissions(&file, Permissions::from_mode(0o755)).unwrap();
    }

    pub fn link(&self, name: &str, target: &str) {
        symlink(target, self.vacate(name)).unwrap();
    }

    pub fn delete(&self, name: &str) {
        self.vacate(name);
    }

    /// Creates the file's directory, removes whatever has its name, and returns its real path.
    fn vacate(&self, name: &str) -> PathBuf {
        let file = self
            .dir
            .path()
            .join(path_of(name).strip_prefix("/").unwrap());
        fs::create_dir_all(parent(&file)).unwrap();
        if file.symlink_metadata().is_ok() {
            fs::remove_file(&file).unwrap();
        }
        file
    }
}
