//! Changes that would harm the pods on a node are refused until it is drained.

use std::fs;

use serde_json::json;

use crate::support::*;

fn with_leases_in(network: &str, data_dir: &str) -> String {
    let ipam = json!({"type": "host-local", "dataDir": data_dir});
    json!({"name": network, "cniVersion": "1.0.0", "plugins": [{"type": "bridge", "ipam": ipam}]})
        .to_string()
}

fn lease(node: &Node, dir: &str) -> std::path::PathBuf {
    let file = node.root.join(dir).join("10.244.0.2");
    put(&file, "a pod");
    file
}

#[test]
fn leases_do_not_move_under_running_pods() {
    for (file, flag) in [(OURS, "--conflist"), ("20-more.conflist", "--network")] {
        for is_ours in [true, false] {
            let node = Node::new();
            let declare = |dir| format!("{flag} {}", node.input(file, with_leases_in("net", dir)));
            if is_ours {
                node.install(OLD, &declare("")).ok();
            } else {
                put(node.conf(file), with_leases_in("net", ""));
                node.install(OLD, "--no-conflist").ok();
            }
            let lease = lease(&node, "var/lib/cni/networks/net");

            let moved = format!("install {}", declare("/run/leases"));
            node.refuses(&moved, "network-in-use", "keep ipam.dataDir");
            fs::remove_file(lease).unwrap();
            node.run(&moved).changed(true);
        }
    }
}

#[test]
fn another_name_for_the_same_lease_dir_is_no_move() {
    let node = Node::new();
    node.install(OLD, &node.with_config(with_leases_in("net", "")))
        .ok();
    lease(&node, "var/lib/cni/networks/net");
    std::os::unix::fs::symlink("/var/lib/cni/networks", node.root.join("leases")).unwrap();
    for dir in ["/var/lib/cni/networks/", "/leases"] {
        node.install(OLD, &node.with_config(with_leases_in("net", dir)))
            .changed(true);
    }
}

#[test]
fn the_plugins_of_anothers_live_config_stay_while_it_has_pods() {
    let installed_beside_it = || {
        let node = Node::new();
        put(
            node.conf("07-other.conflist"),
            conflist("other", "1.0.0", &["bridge"]),
        );
        node.install(OLD, "").ok();
        node.run("uninstall --restore").ok();
        node.install(OLD, "").ok();
        node
    };
    for last in ["uninstall --restore", "rollback"] {
        let node = installed_beside_it();
        node.run(last).changed(true);
        assert!(!node.bin("bridge").exists());
    }

    for last in ["uninstall --restore", "rollback"] {
        let node = installed_beside_it();
        lease(&node, "var/lib/cni/networks/other");
        node.run(last).warns("plugin-left");
        assert!(node.bin("bridge").exists() && !node.bin("tap").exists());
    }
}

#[test]
fn leases_do_not_move_from_anothers_config_under_another_file_name() {
    for (flag, theirs) in [
        ("--conflist", "05-theirs.conflist"),
        ("--network", "30-theirs.conflist"),
    ] {
        for node in [Node::new(), Node::installed(OLD)] {
            put(node.conf(theirs), with_leases_in("net", ""));
            let lease = lease(&node, "var/lib/cni/networks/net");
            let ours = node.input("20-ours.conflist", with_leases_in("net", "/run/leases"));

            let install = format!("install {} {flag} {ours}", release(OLD));
            let exclusive = format!("{install} --exclusive");
            node.refuses(&install, "network-in-use", "keep ipam.dataDir");
            node.refuses(&exclusive, "network-in-use", "keep ipam.dataDir");
            fs::remove_file(lease).unwrap();
            node.run(&exclusive).changed(true);
        }
    }
}

#[test]
fn a_namesake_with_leases_of_its_own_holds_up_only_its_retirement() {
    let node = Node::new();
    let ours = node.with_config(with_leases_in("net", "/run/leases"));
    node.install(OLD, &ours).ok();
    put(node.conf("05-theirs.conflist"), with_leases_in("net", ""));
    lease(&node, "var/lib/cni/networks/net");

    node.install(NEW, &ours).changed(true);
    let exclusive = format!("install {ours} --exclusive");
    node.refuses(&exclusive, "network-in-use", "keep ipam.dataDir");
}
