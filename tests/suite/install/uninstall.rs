//! Tests of `uninstall`, with and without `--restore`.

use std::fs;
use std::os::unix::fs::symlink;

use crate::support::*;

#[test]
fn uninstall_removes_the_config_first_and_gives_plugins_back() {
    let node = used_node();
    let mut expected = node.files();
    node.install(OLD, "").ok();
    node.install(NEW, "").ok();
    put(node.bin("portmap"), "someone else's now");
    fs::remove_file(node.bin("bridge")).unwrap();
    node.go_offline();

    assert_eq!(
        node.run("uninstall")
            .warns("settings-will-return")
            .place_of(OURS),
        0
    );
    expected.remove(&format!("{CONF}/10-flannel.conf"));
    assert_eq!(read(node.bin("portmap")), "someone else's now");
    fs::remove_file(node.bin("portmap")).unwrap();
    assert_eq!(node.files(), expected);
    node.run("uninstall").changed(false);
    node.run("status").ok();
}

#[test]
fn uninstall_leaves_what_a_remaining_config_needs() {
    let node = Node::installed(OLD);
    put(
        node.conf("20-calico.conflist"),
        conflist("k8s", "0.3.1", &["calico", "portmap"]),
    );
    node.run("uninstall").warns("plugin-left");
    assert_eq!(names(node.bin("")), ["loopback", "portmap"]);
    node.run("uninstall").changed(false);
    fs::remove_file(node.conf("20-calico.conflist")).unwrap();
    node.run("uninstall").changed(true);
    assert!(node.files().is_empty());
}

#[test]
fn restore_returns_to_before_the_first_install_however_the_node_drifted() {
    for first_step in ["status", "uninstall"] {
        let node = used_node();
        put(node.conf(OURS), conflist("cbr0", "0.3.1", &["bridge"]));
        put(node.conf("99-late.conf"), single("late", "bridge"));
        symlink("nowhere", node.conf("00-dangling.conf")).unwrap();
        let before = node.files();
        node.install(
            OLD,
            &node.with_config(conflist("cbr0", "1.0.0", &["flannel"])),
        )
        .ok();
        put(node.conf("01-newcomer.conf"), single("new", "bridge"));
        node.install(NEW, "--exclusive --prune").ok();
        node.install(OLD, "--conflist-name 05-other.conflist").ok();
        put(node.bin("bridge"), "drifted");
        put(node.bin("flannel"), "drifted too");
        node.go_offline();

        node.run(first_step);
        node.run("uninstall --restore").changed(true);
        assert_eq!(node.files(), before);
        assert!(node.has_saved("drifted too") && node.has_saved(&single("new", "bridge")));
        node.run("uninstall --restore").changed(false);
    }
}

#[test]
fn an_install_after_a_restore_starts_afresh() {
    let node = used_node();
    node.install(OLD, "").ok();
    node.run("uninstall --restore").ok();
    put(node.bin("bridge"), plugin("bridge", "v5.0.0"));
    put(node.conf("05-since.conf"), single("since", "bridge"));
    let before = node.files();
    node.install(OLD, "").ok();
    node.run("uninstall --restore").ok();
    assert_eq!(node.files(), before);
}

#[test]
fn a_shared_plugin_that_we_never_wrote_survives() {
    let node = Node::new();
    put(node.bin("bridge"), plugin("bridge", OLD));
    node.install(OLD, "--if-missing bridge").ok();
    node.run("uninstall").ok();
    node.run("uninstall --restore").ok();
    assert_eq!(names(node.bin("")), ["bridge"]);
}

#[test]
fn a_copy_that_if_missing_has_accepted_survives_a_restore() {
    for first_step in ["status", "uninstall"] {
        let node = Node::new();
        node.install(OLD, "--no-conflist --if-missing *").ok();
        put(node.bin("portmap"), plugin("portmap", NEW));
        node.run(first_step);
        node.run("uninstall --restore").ok();
        assert_eq!(names(node.bin("")), ["portmap"]);
        assert_eq!(read(node.bin("portmap")), plugin("portmap", NEW));
    }
}

#[test]
fn a_restore_leaves_what_another_network_in_use_needs_unless_forced() {
    for first_step in ["status", "uninstall"] {
        let node = Node::new();
        node.install(OLD, "--no-conflist").ok();
        put(node.bin("calico"), plugin("calico", OLD));
        put(
            node.conf("10-calico.conflist"),
            conflist("k8s", "0.3.1", &["calico", "portmap"]),
        );
        node.run(first_step);
        node.run("uninstall --restore").warns("plugin-left");
        assert_eq!(names(node.bin("")), ["calico", "loopback", "portmap"]);
        node.run("uninstall --restore").changed(false);
        node.run("uninstall --restore --force").changed(true);
        assert_eq!(names(node.bin("")), ["calico"]);
    }
}

#[test]
fn attached_pods_block_it_unless_forced() {
    for (file, content) in [
        ("results/cbr0-abc-eth0", r#"{"networkName":"cbr0"}"#),
        ("networks/cbr0/10.244.0.2", "abc"),
    ] {
        let node = Node::installed(OLD);
        put(node.root.join("var/lib/cni").join(file), content);
        node.refuses("uninstall", "network-in-use", "drain");
        node.refuses("uninstall --restore", "network-in-use", "--force");
        node.run("uninstall --force").warns("forced");
        assert!(node.files().is_empty());
    }
}

#[test]
fn a_node_that_was_never_installed_is_left_alone() {
    let node = used_node();
    let before = node.stamps();
    node.run("uninstall --restore").changed(false);
    assert_eq!(node.stamps(), before);
}

#[test]
#[ignore = "needs root"]
fn owners_are_repaired_and_restored() {
    let node = used_node();
    sh(&format!(
        "cd {}; chown -h 1001:1002 . bridge host-local; chmod 4750 bridge",
        node.bin("").display()
    ));
    let before = node.files();
    node.install(OLD, "").ok();
    sh(&format!("chown 1001 {}", node.bin("vlan").display()));
    node.run("status").exits(3).says("wrong-owner");
    node.run("install").changed(true);
    node.run("uninstall --restore").ok();
    assert_eq!(
        (
            node.files(),
            sh(&format!("stat -c %u {}", node.bin("").display()))
        ),
        (before, "1001\n".into())
    );
}

#[test]
fn shared_plugins_are_saved_when_if_missing_is_dropped() {
    for version in [OLD, NEW] {
        let node = Node::new();
        for name in plugin_names(OLD) {
            put(node.bin(name), plugin(name, OLD));
        }
        let before = node.files();
        node.install(OLD, "--if-missing *").ok();
        node.install(version, "").ok();
        node.run("uninstall").ok();
        assert_eq!(node.files(), before);
    }
}

#[test]
fn a_conflist_given_up_with_no_conflist_stays_with_its_plugins() {
    let node = Node::installed(OLD);
    node.install(OLD, "--no-conflist").ok();
    put(
        node.root.join("var/lib/cni/networks/cbr0/10.244.0.2"),
        "abc",
    );
    node.run("uninstall").warns("plugin-left");
    assert_eq!(node.chain(), ["flannel", "portmap"]);
    assert_eq!(
        names(node.bin("")),
        ["bridge", "flannel", "host-local", "loopback", "portmap"]
    );
    node.refuses("uninstall --restore", "network-in-use", "cbr0");
    node.run("uninstall --restore --force").ok();
    assert!(node.files().is_empty());
}

#[test]
fn a_plugin_that_a_config_appends_from_its_subdirectory_stays() {
    let node = Node::installed(OLD);
    put(
        node.conf("20-calico.conflist"),
        conflist("k8s", "0.3.1", &["calico"]),
    );
    put(node.conf("k8s/ports.conf"), r#"{"type": "portmap"}"#);
    node.run("uninstall").ok();
    assert_eq!(names(node.bin("")), ["loopback", "portmap"]);
}

#[test]
fn restore_needs_no_record() {
    let node = used_node();
    let before = node.files();
    node.install(OLD, "").ok();
    fs::remove_file(node.state("record.json")).unwrap();
    node.refuses("uninstall", "state-damaged", "--restore");
    node.run("uninstall --restore").changed(true);
    assert_eq!(node.files(), before);
}

#[test]
fn a_damaged_original_is_named_and_force_goes_on_without_it() {
    let node = used_node();
    node.install(OLD, "").ok();
    let (saved, _) = walk(&node.state("originals"))
        .into_iter()
        .find(|(path, _)| read(path) == plugin("bridge", "v0.0.1"))
        .unwrap();
    fs::write(saved, "rot").unwrap();
    node.refuses(
        "uninstall",
        "state-damaged",
        "saved original of /opt/cni/bin/bridge",
    );
    node.run("uninstall --force").warns("forced");
    assert_eq!(
        (read(node.bin("bridge")), node.bin("vlan").exists()),
        (plugin("bridge", OLD), false)
    );
}

#[test]
fn restore_brings_the_old_config_back_before_plugins_that_cannot_run_ours() {
    let node = Node::new();
    put(node.bin("bridge"), plugin("bridge", OLD));
    put(node.conf(OURS), conflist("n", "1.0.0", &["bridge"]));
    node.install(NEW, &node.with_config(conflist("n", "1.1.0", &["bridge"])))
        .ok();
    let ran = node.run("uninstall --restore").ok();
    assert!(ran.place_of(OURS) < ran.place_of("bridge"));
}

#[test]
fn further_networks_go_even_if_the_ledger_is_lost() {
    for run_between in [None, Some("install")] {
        let node = Node::new();
        let storage = node.input("20-storage.conflist", conflist("s", "1.0.0", &["bridge"]));
        node.install(OLD, &format!("--network {storage}")).ok();
        fs::remove_file(node.state("originals/ledger.json")).unwrap();
        if let Some(args) = run_between {
            node.run(args).changed(false);
        }
        node.run("uninstall --restore").ok();
        assert!(node.files().is_empty());
    }
}
