//! Tests of what a first install chooses when the settings name no config, or no release.

use serde_json::json;

use crate::support::doctor::attach;
use crate::support::*;

/// The stand-in plugins are older than any real release, but not than this one.
const ANCIENT: &str = "v0.0.1";

fn with_foreign_network(file: &str, text: String) -> Node {
    let node = Node::new();
    for name in [
        "calico",
        "ptp",
        "bridge",
        "host-local",
        "loopback",
        "portmap",
    ] {
        put(node.bin(name), plugin(name, ANCIENT));
    }
    put(node.conf(file), text);
    node
}

fn calico_node() -> Node {
    let config = conflist("k8s-pod-network", "0.3.1", &["calico", "portmap"]);
    with_foreign_network("10-calico.conflist", config)
}

#[test]
fn beside_a_network_with_pods_only_plugins_are_installed() {
    for (file, text) in [
        (
            "10-kindnet.conflist",
            conflist("theirs", "0.3.1", &["ptp", "portmap"]),
        ),
        ("10-bridge.conf", single("theirs", "bridge")),
        ("05-bridge.conf", single("theirs", "bridge")),
    ] {
        let node = with_foreign_network(file, text);
        attach(&node, "web", "theirs", "eth0");
        node.install(OLD, "")
            .warns("other-network")
            .says("--no-conflist=false");
        assert_eq!(names(node.conf("")), [file]);
        assert_eq!(read(node.bin("portmap")), plugin("portmap", ANCIENT));
        assert_eq!(read(node.bin("vlan")), plugin("vlan", OLD));
        node.run("status").ok();
    }
}

#[test]
fn a_drained_node_keeps_a_network_that_is_no_runtimes_sample() {
    let kindnet = conflist("kindnet", "0.3.1", &["ptp", "portmap"]);
    let node = with_foreign_network("10-kindnet.conflist", kindnet);
    node.install(OLD, "").warns("other-network");
    assert!(!node.conf(OURS).exists());
}

#[test]
fn containers_on_a_config_that_is_in_no_file_count_too() {
    let node = Node::new();
    cache_pod_with(
        &node,
        "db",
        &conflist("podman", "1.0.0", &["bridge"]),
        json!({}),
    );
    node.install(OLD, "").warns("other-network").says("podman");
    assert!(!node.conf(OURS).exists());
}

#[test]
fn an_unused_sample_gives_way_to_flannels_config() {
    let node = with_foreign_network("05-sample.conf", single("sample", "bridge"));
    node.install(OLD, "").ok();
    assert_eq!(names(node.conf("")), [OURS]);
    assert!(node.has(OLD));
}

#[test]
fn a_calico_node_gets_plugins_only_and_no_advice_against_calico() {
    let node = calico_node();
    let status = Ran::of(&mut node.command("status"));
    assert!(
        !status.stdout.contains("run `cni-installer install`"),
        "{}",
        status.stdout
    );

    node.install(OLD, "").warns("other-network");
    assert_eq!(names(node.conf("")), ["10-calico.conflist"]);
    assert_eq!(node.run("doctor").ok().each("findings", "code"), [""; 0]);

    // Calico's installer writes its copies again, which is no drift.
    put(node.bin("portmap"), plugin("portmap", "v0.0.2"));
    node.run("status").ok();
    for flags in ["", "--reuse-settings=false"] {
        node.install(NEW, flags).ok();
        assert_eq!(read(node.bin("portmap")), plugin("portmap", "v0.0.2"));
        assert_eq!(names(node.conf("")), ["10-calico.conflist"]);
    }
}

#[test]
fn each_choice_of_the_first_install_can_be_changed() {
    let node = calico_node();
    node.install(OLD, "").ok();
    node.run("install --remove bridge").ok();
    assert!(!node.bin("bridge").exists());
    node.run("install --remove= --if-missing=").ok();
    assert!(node.has(OLD));
    node.start_flanneld();
    node.install(OLD, "--no-conflist=false").warns("shadowed");
    assert!(node.conf(OURS).exists());
}

#[test]
fn a_flannel_config_under_another_name_is_adopted_as_it_is() {
    let entry = json!({"type": "flannel", "delegate": {"mtu": 1200}});
    let text = json!({"name": "cbr0", "cniVersion": "0.3.1", "plugins": [entry]}).to_string();
    for has_sample in [false, true] {
        let node = Node::new();
        put(node.conf("10-flannel-prod.conflist"), &text);
        if has_sample {
            put(node.conf("05-sample.conf"), single("sample", "bridge"));
        }
        for version in [OLD, NEW] {
            node.install(version, "").ok();
            assert_eq!(names(node.conf("")), ["10-flannel-prod.conflist"]);
            assert_eq!(read(node.conf("10-flannel-prod.conflist")), text);
        }
    }
}

#[test]
fn an_old_style_flannel_config_keeps_its_settings() {
    let node = Node::new();
    let old = json!({"name": "cbr0", "cniVersion": "0.3.1", "type": "flannel", "delegate": {"mtu": 1200}});
    put(node.conf("10-flannel.conf"), old.to_string());
    node.install(OLD, "").ok();
    assert_eq!(names(node.conf("")), [OURS]);
    assert!(read(node.conf(OURS)).contains("1200"));
}

#[test]
fn anothers_newer_plugins_stay_unless_a_release_is_named() {
    let node = Node::new();
    put(node.bin("bridge"), plugin("bridge", "v99.0.0"));
    put(node.bin("portmap"), plugin("portmap", ANCIENT));
    node.install(OLD, "--no-conflist --dry-run")
        .warns("downgrade")
        .says("from v99.0.0 to v0.1.0: bridge");
    node.run(&format!(
        "install --dry-run {}",
        node.with_archive(&archive(OLD))
    ))
    .warns("downgrade");

    // The mirror serves a stand-in under the default release's name.
    let help = Ran::of(&mut node.command("install --help")).stdout;
    let mut words = help
        .split("--plugins-version")
        .nth(1)
        .unwrap()
        .split([' ', ']']);
    let default = words.find(|word| word.starts_with("v1.")).unwrap();
    node.publish(&plugins_path(default, ARCH), &archive(NEW));
    node.run(&format!(
        "install --no-conflist --plugins-sha256 {}",
        sha256(archive(NEW))
    ))
    .warns("downgrade")
    .says("so they stay: bridge");
    assert_eq!(read(node.bin("bridge")), plugin("bridge", "v99.0.0"));
    assert_eq!(read(node.bin("portmap")), plugin("portmap", NEW));
    node.run("install").changed(false);

    node.install(OLD, "").warns("downgrade");
    assert!(node.has(OLD));
}
