//! Nodes and commands that several test modules start from.

use std::os::unix::fs::symlink;

use super::*;

/// Returns a node on which other tools have left plugins, a link and a config.
pub fn used_node() -> Node {
    let node = Node::new();
    add_foreign_files(&node);
    node
}

pub fn add_foreign_files(node: &Node) {
    put(node.bin("bridge"), plugin("bridge", "v0.0.1"));
    chmod(node.bin("bridge"), 0o750);
    put(node.bin("loopback"), plugin("loopback", OLD));
    put(node.bin("multicall"), plugin("multicall", NEW));
    symlink("multicall", node.bin("host-local")).unwrap();
    put(node.conf("10-flannel.conf"), single("old", "bridge"));
}

/// Returns the command that installs the old plugins from these mirrors, with their digest given.
pub fn pinned(mirrors: &str) -> String {
    format!(
        "install --no-conflist --plugins-version {OLD} --plugins-sha256 {} --mirror {mirrors}",
        sha256(archive(OLD))
    )
}

/// Returns the command that installs the old plugins from these mirrors, with no digest given.
pub fn unpinned(mirrors: &str) -> String {
    format!("install --no-conflist --plugins-version {OLD} --mirror {mirrors}")
}
