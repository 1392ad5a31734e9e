//! Tests of the text that `doctor` prints for an operator. `UPDATE_EXPECT=1 cargo test --test suite
//! text_report::` rewrites the expected texts.

use std::fs;

use expect_test::expect;

use crate::support::doctor::{containerd, stock};
use crate::support::*;

/// The reasons for what was not checked depend on the privileges of the test.
fn text(node: &Node) -> String {
    let stdout = Ran::of(&mut node.command("doctor -v")).stdout;
    let lines = stdout.split_inclusive('\n');
    lines
        .filter(|line| !line.starts_with("Not checked:"))
        .collect()
}

#[test]
fn a_node_with_no_fault_and_no_pod_to_measure() {
    let node = stock();
    containerd(&node, "etc/containerd/config.toml", "");
    expect![[r#"
        Nothing was found that stops pods here. No pod's traffic was measured.

        Runtime:     containerd, going by /etc/containerd/config.toml, since /run/containerd/containerd.sock is not there
        Runtime:     containerd uses 10-flannel.conflist
        Configs:     in /etc/cni/net.d: 10-flannel.conflist (network cbr0)
        Plugins:     in /opt/cni/bin: flannel v1.9.1, bridge v1.9.1, host-local v1.9.1, portmap v1.9.1, loopback v1.9.1
        Checked:     the runtime's settings, the configs, the pods' networks, the plugins, flannel's subnet file, free space, the leases
    "#]].assert_eq(&text(&node));
}

#[test]
fn the_causes_come_in_the_order_in_which_to_cure_them() {
    let node = stock();
    node.use_crio("");
    put(node.conf("05-old.conf"), single("old", "bridge"));
    put(node.bin("portmap"), plugin("portmap", "v1.7.1"));
    fs::remove_file(node.bin("host-local")).unwrap();
    expect![[r#"
        Pod networking is broken here (2 errors, 1 warning). No pod's traffic was measured.

        1. error [shadowed-config] /etc/cni/net.d/05-old.conf sorts ahead of 10-flannel.conflist, so new pods join its network "old"
           mv /etc/cni/net.d/05-old.conf "$(mktemp /etc/cni/net.d/05-old.conf.disabled.XXXXXX)"

        2. error [plugin-missing] host-local (flannel's IPAM) is not in /opt/cni/bin
           cni-installer install --plugins-version v1.9.1 --no-conflist --bin-dir /opt/cni/bin

        3. warning [plugin-advisory] portmap v1.7.1 is affected by CVE-2025-67499, in its nftables back end
           cni-installer install --plugins-version v1.9.1 --no-conflist --bin-dir /opt/cni/bin

        Runtime:     CRI-O, going by /etc/crio/crio.conf, since /run/crio/crio.sock is not there
        Runtime:     CRI-O uses 05-old.conf
        Configs:     in /etc/cni/net.d: 05-old.conf (network old), 10-flannel.conflist (network cbr0)
        Plugins:     in /opt/cni/bin: bridge v1.9.1, flannel v1.9.1, host-local (not found), portmap v1.7.1
        Checked:     the runtime's settings, the configs, the pods' networks, the plugins, flannel's subnet file, free space, the leases
    "#]].assert_eq(&text(&node));
}

#[test]
fn both_runtimes_are_named_if_the_live_one_is_unknown_and_that_matters() {
    let node = stock();
    assert!(text(&node).contains("unknown; any would use 10-flannel.conflist"));
    put(node.conf("00-empty.conf"), "");
    expect![[r#"
        Pod networking is broken here (1 error). No pod's traffic was measured.

        1. error [broken-config] /etc/cni/net.d/00-empty.conf is empty; so containerd loads no network
           mv /etc/cni/net.d/00-empty.conf "$(mktemp /etc/cni/net.d/00-empty.conf.disabled.XXXXXX)"

        Runtime:     containerd would use no config: 00-empty.conf sorts first and is invalid, and it tries no other
        Runtime:     CRI-O would use 10-flannel.conflist
        Configs:     in /etc/cni/net.d: 00-empty.conf (is empty), 10-flannel.conflist (network cbr0)
        Plugins:     in /opt/cni/bin: flannel v1.9.1, bridge v1.9.1, host-local v1.9.1, portmap v1.9.1, loopback v1.9.1
        Checked:     the configs, the pods' networks, the plugins, flannel's subnet file, free space, the leases
    "#]].assert_eq(&text(&node));
}

#[test]
fn no_command_speaks_of_another_runtime_than_the_live_one() {
    for (settings, live, other) in [
        ("etc/crio/crio.conf", "CRI-O", "containerd"),
        ("etc/containerd/config.toml", "containerd", "CRI-O"),
    ] {
        let node = Node::new();
        put(node.root.join(settings), "");
        let bad_name = conflist("bad name", "0.3.1", &["bridge"]);
        put(node.conf("05-bad.conflist"), bad_name);

        let install = node.install_at("1.1.0");
        for command in [&install, "status", "doctor", "check", "uninstall"] {
            let ran = Ran::of(&mut node.command(command));
            assert!(!format!("{ran:?}").contains(other), "{command}: {ran:?}");
        }
        assert!(text(&node).contains(&format!("{live} uses")));
        let ran = node.run("doctor");
        assert_eq!(ran.each("runtimes", "name"), ["containerd", "CRI-O"]);
    }
}

#[test]
fn uninstall_speaks_of_a_running_watcher_only_if_there_is_one() {
    let node = Node::installed(OLD);
    let ran = node.run("uninstall").warns("settings-will-return");
    assert!(!ran.stdout.contains("watcher"), "{ran:?}");

    let watcher = node.watch(&release(OLD));
    node.run("uninstall").says("the running watcher follows");
    watcher.stop();
}
