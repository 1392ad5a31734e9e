//! Tests of changes to our config behind Multus, which either keeps a copy of it or opens it for
//! each pod.

use serde_json::{Value, json};

use crate::support::doctor::{containerd, finds};
use crate::support::*;

fn node_with_multus() -> Node {
    let node = Node::new();
    node.start_flanneld();
    for name in ["multus", "multus-shim"] {
        put(node.bin(name), plugin(name, NEW));
    }
    node
}

/// Writes what thin Multus does as it starts.
fn start_thin_multus(node: &Node) {
    let copy: Value = serde_json::from_str(&read(node.conf(OURS))).unwrap();
    let entry = json!({"type": "multus", "delegates": [copy]});
    let (name, mut config) = match copy["cniVersion"].as_str() {
        Some("0.3.1") => ("00-multus.conf", entry),
        _ => ("00-multus.conflist", json!({"plugins": [entry]})),
    };
    config["name"] = "multus-cni-network".into();
    config["cniVersion"] = copy["cniVersion"].clone();
    put(node.conf(name), config.to_string());
}

#[test]
fn a_rollback_of_only_the_version_says_to_restart_thin_multus() {
    let node = node_with_multus();
    node.run(&node.install_at("0.3.1")).ok();
    node.run(&node.install_at("1.0.0")).ok();
    start_thin_multus(&node);
    node.run("rollback")
        .warns("shadowed")
        .says("restart Multus");
}

#[test]
fn a_rollback_is_refused_if_the_copy_would_not_run() {
    let node = node_with_multus();
    node.install(
        OLD,
        &node.with_config(conflist("cbr0", "1.0.0", &["flannel"])),
    )
    .ok();
    node.run(&node.install_at("1.1.0")).ok();
    start_thin_multus(&node);
    node.refuses("rollback", "unsupported-cni-version", "Multus's copy");
}

#[test]
fn the_advice_covers_the_file_that_a_restart_leaves_behind() {
    let node = node_with_multus();
    node.run(&node.install_at("0.3.1")).ok();
    start_thin_multus(&node);
    node.run(&node.install_at("1.0.0"))
        .says("restart Multus, and then remove this file");
    finds(&node, &["shadowed-config"]).says("if [ -e /etc/cni/net.d/00-multus.conf ]");

    start_thin_multus(&node);
    let ran = finds(&node, &["shadowed-config"]).says("mv /etc/cni/net.d/00-multus.conf ");
    assert!(!ran.stdout.contains("restart"));
    std::fs::remove_file(node.conf("00-multus.conf")).unwrap();
    finds(&node, &[]);
}

#[test]
fn what_thick_multus_opens_is_not_uninstalled_and_is_run_by_its_own_libcni() {
    let node = node_with_multus();
    node.use_containerd("v1.7.27", "version = 2");
    let config = json!({"name": "multus", "cniVersion": "0.3.1", "type": "multus-shim",
        "clusterNetwork": format!("/host/{CONF}/{OURS}")});
    put(node.conf("00-multus.conf"), config.to_string());
    node.run(&node.install_at("1.1.0")).warns_of_nothing();

    node.run("uninstall --dry-run").ok();
    let result = json!({"networkName": "multus"}).to_string();
    put(
        node.root.join("var/lib/cni/results/multus-pod-eth0"),
        result,
    );
    for command in ["uninstall", "uninstall --restore"] {
        node.refuses(command, "network-in-use", "which Multus opens");
    }
    node.run("uninstall --force").warns("forced");
}

#[test]
#[ignore = "slow"]
fn the_watcher_retires_multus_config_only_once_multus_stays_gone() {
    let node = node_with_multus();
    node.run(&node.install_at("0.3.1")).ok();
    start_thin_multus(&node);

    let watcher = node.watch("").ready();
    std::fs::remove_file(node.bin("multus")).unwrap();
    watcher.catch_up(&node);
    watcher.catch_up(&node);
    assert!(node.conf("00-multus.conf").exists());
    put(node.bin("multus"), plugin("multus", NEW));
    watcher.stop();

    let mut impatient = node.with_checkpoints("watch");
    let watcher = Watcher::start(impatient.env("CHECKPOINT", "hurry@absence")).ready();
    std::fs::remove_file(node.bin("multus")).unwrap();
    watcher.catch_up(&node);
    eventually("it is retired", || !node.conf("00-multus.conf").exists());
}

#[test]
fn networks_in_multus_own_folder_are_no_fault() {
    let node = crate::support::doctor::stock();
    containerd(&node, "etc/containerd/config.toml", "");
    let network = node.input("storage.conflist", conflist("storage", "1.0.0", &["tap"]));
    let flags = "--trial off --no-conflist --conf-dir /etc/cni/multus/net.d";
    let ran = node.install(NEW, &format!("{flags} --network {network}"));
    assert_eq!(ran.ok().each("warnings", "kind"), ["downgrade"]);
    assert!(finds(&node, &[]).each("chain", "name").contains(&"tap"));

    containerd(
        &node,
        "etc/containerd/config.toml",
        "bin_dir = '/usr/lib/cni'",
    );
    node.run("doctor")
        .says("--bin-dir /usr/lib/cni --conf-dir /etc/cni/multus/net.d");
}
