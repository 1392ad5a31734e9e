//! flannel's archives that hold more than one build.

use crate::support::*;

/// Publishes an archive of builds for other machines, and ours under these names.
fn publish(node: &Node, our_names: &[&str]) {
    let mut builder = tar::Builder::new(Vec::new());
    add_file(&mut builder, "flannel-arm", plugin("flannel-arm", FLANNEL));
    add_file(&mut builder, "flannel-riscv64", foreign_elf());
    add_file(&mut builder, "flannel.exe", b"MZ\x90\0");
    for name in our_names {
        add_file(&mut builder, name, plugin("flannel", FLANNEL));
    }
    node.publish(
        &flannel_path(FLANNEL, ARCH),
        &gzip(&builder.into_inner().unwrap()),
    );
}

#[test]
fn of_every_architecture_only_ours_is_installed() {
    let node = Node::new();
    publish(&node, &[&format!("flannel-{ARCH}")]);

    node.install(OLD, "").ok();

    assert_eq!(read(node.bin("flannel")), plugin("flannel", FLANNEL));
    assert_eq!(
        names(node.bin("")),
        [
            "bridge",
            "flannel",
            "host-local",
            "loopback",
            "portmap",
            "vlan"
        ]
    );
    assert!(!node.blob("flannel-arm", FLANNEL).exists());
}

#[test]
fn several_builds_without_ours_are_refused() {
    let node = Node::new();
    publish(&node, &[]);

    node.refuses(
        &format!("install {}", release(OLD)),
        "invalid-archive",
        &format!("none is named flannel-{ARCH}"),
    )
    .says("flannel-arm, flannel-riscv64");
}
