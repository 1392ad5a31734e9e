//! Tests of `rollback`, which goes back to the previous generation.

use std::fs;

use crate::support::*;

#[test]
fn rollback_restores_plugins_and_config_offline_and_twice_returns() {
    let node = Node::installed(OLD);
    let old = node.files();
    node.install(
        NEW,
        &node.with_config(conflist("cbr0", "1.1.0", &["bridge", "tap"])),
    )
    .ok();
    let new = node.files();
    node.go_offline();
    fs::remove_file(node.bin("bridge")).unwrap();
    node.run("install").changed(true);
    node.run("install").changed(false);

    let ran = node.run("rollback").warns("settings-will-return");
    assert!(ran.place_of(OURS) < ran.place_of("tap"));
    assert_eq!(node.files(), old);
    node.run("rollback").ok();
    assert_eq!(node.files(), new);
    node.run("status").ok();
}

#[test]
fn without_a_previous_generation_it_says_so() {
    let node = Node::new();
    node.refuses(
        "rollback",
        "no-previous-generation",
        "no previous generation",
    );
    assert!(node.stamps().is_empty());
    node.install(OLD, "").ok();
    node.install(OLD, "").changed(false);
    node.refuses("rollback", "no-previous-generation", "uninstall --restore");
}

#[test]
fn rollback_gives_back_what_the_undone_generation_displaced() {
    let node = Node::new();
    node.install(OLD, "--no-conflist").ok();
    put(node.bin("tap"), plugin("tap", "v9.0.0"));
    put(node.conf("10-flannel.conf"), single("old", "bridge"));
    let before = node.files();
    node.install(NEW, "").ok();
    node.run("rollback").ok();
    assert_eq!(node.files(), before);
}

#[test]
fn rollback_undoes_a_rename_and_an_uninstall() {
    let node = Node::installed(OLD);
    let before = node.files();
    for undone in ["install --conflist-name 05-first.conflist", "uninstall"] {
        node.run(undone).changed(true);
        node.run("rollback").ok();
        assert_eq!(node.files(), before);
    }
}

#[test]
fn fifty_upgrades_leave_two_generations_and_the_originals() {
    let node = Node::new();
    put(node.bin("bridge"), "the very first");
    for number in 0..50 {
        let version = format!("v0.3.{number}");
        node.publish(&plugins_path(&version, ARCH), &archive(&version));
        node.install(&version, "--no-conflist").changed(true);
        put(node.bin("tap"), format!("foreign {number}"));
    }
    assert_eq!(names(node.state("store")).len(), 10);
    assert_eq!(
        [
            names(node.state("originals/first")).len(),
            names(node.state("originals/later")).len()
        ],
        [2, 2 * 49]
    );
    assert!(
        node.has_saved("the very first")
            && node.has_saved("foreign 48")
            && node.debris().is_empty()
    );
}

#[test]
fn rollback_brings_back_the_copies_that_if_missing_had_kept() {
    let node = Node::new();
    put(node.bin("bridge"), plugin("bridge", "v9.0.0"));
    node.install(OLD, "--if-missing bridge").ok();
    let old = node.files();
    node.install(NEW, "").ok();
    let new = node.files();
    for expected in [&old, &new, &old] {
        node.run("rollback").ok();
        assert_eq!(&node.files(), expected);
        node.run("install").changed(false);
    }
}

#[test]
fn mesh_entries_return_with_the_rollback_of_an_uninstall() {
    let node = Node::installed(OLD);
    put(node.bin("istio-cni"), plugin("istio-cni", NEW));
    node.edit_chain(|chain| chain.push(serde_json::json!({"type": "istio-cni"})));
    for command in ["install", "uninstall", "rollback"] {
        node.run(command).ok();
    }
    assert_eq!(node.chain(), ["flannel", "portmap", "istio-cni"]);
}

#[test]
fn a_rollback_that_withdraws_a_network_leaves_the_conflist_that_was_given_up() {
    let node = Node::new();
    let further = node.input(
        "40-further.conflist",
        conflist("further", "1.0.0", &["bridge"]),
    );
    node.install(OLD, &format!("--network {further}")).ok();
    node.install(
        OLD,
        &format!(
            "--config {}",
            node.input("settings.toml", "no-conflist = true\nnetwork = []")
        ),
    )
    .changed(true);
    let before = node.files();
    assert!(node.conf(OURS).exists() && !node.conf("40-further.conflist").exists());

    node.run("rollback").changed(true);
    node.run("rollback").changed(true);
    assert_eq!(node.files(), before);
}

#[test]
fn a_rollback_to_further_networks_alone_brings_back_what_the_conflist_displaced() {
    let node = Node::new();
    for name in ["05-old.conflist", OURS] {
        put(node.conf(name), conflist(name, "1.0.0", &["bridge"]));
    }
    let storage = conflist("storage", "1.0.0", &["bridge"]);
    let storage = node.input("20-storage.conflist", storage);
    node.install(OLD, &format!("--no-conflist --network {storage}"))
        .ok();
    let before = node.files();

    let pods = node.with_config(conflist("pods", "1.0.0", &["bridge"]));
    node.run(&format!("install {pods} --exclusive")).ok();
    let after = node.files();
    for expected in [&before, &after, &before] {
        node.run("rollback").ok();
        assert_eq!(node.files(), *expected);
    }
}

#[test]
fn a_config_that_came_after_our_networks_returns_with_a_rollback_of_the_first_conflist() {
    let node = Node::new();
    let storage = conflist("storage", "1.0.0", &["bridge"]);
    let storage = node.input("20-storage.conflist", storage);
    node.install(OLD, &format!("--no-conflist --network {storage}"))
        .ok();
    let theirs = conflist("theirs", "1.0.0", &["bridge"]);
    put(node.conf("05-theirs.conflist"), theirs);
    let before = node.files();

    let pods = node.with_config(conflist("pods", "1.0.0", &["bridge"]));
    node.run(&format!("install {pods} --exclusive")).ok();
    let after = node.files();
    for expected in [&before, &after, &before] {
        node.run("rollback").ok();
        assert_eq!(node.files(), *expected);
    }
}

#[test]
fn a_config_that_was_retired_long_ago_does_not_return_ahead_of_the_nodes_own() {
    // It stays ahead of ours, stays behind it, or makes way for it.
    for (theirs, flags) in [
        ("09-calico.conflist", ""),
        ("50-calico.conflist", ""),
        ("09-calico.conflist", "--exclusive"),
    ] {
        for has_networks in [false, true] {
            let node = Node::new();
            let config = |name| conflist(name, "1.0.0", &["bridge"]);
            let pods = node.with_config(config("pods"));
            put(node.conf("05-old.conflist"), config("old"));
            node.install(OLD, &format!("{pods} --exclusive")).ok();
            node.run("uninstall").ok();

            put(node.conf(theirs), config("calico"));
            let mut without = "--no-conflist".to_owned();
            if has_networks {
                let storage = node.input("60-storage.conflist", config("storage"));
                without += &format!(" --network {storage}");
            }
            node.install(OLD, &without).ok();
            let before = node.files();

            node.run(&format!("install {pods} {flags}")).ok();
            let after = node.files();
            for expected in [&before, &after, &before] {
                node.run("rollback").ok();
                assert_eq!(node.files(), *expected, "{theirs} {flags} {without}");
            }
        }
    }
}

#[test]
fn a_config_that_was_retired_long_ago_is_not_brought_back_by_undoing_another_change() {
    let node = Node::new();
    let pods = node.with_config(conflist("pods", "1.0.0", &["bridge"]));
    let old = conflist("old", "1.0.0", &["bridge"]);
    put(node.conf("05-old.conflist"), old);
    node.install(OLD, &format!("{pods} --exclusive")).ok();
    node.run("uninstall").ok();

    let loopback = conflist("lo", "1.0.0", &["loopback"]);
    put(node.conf("99-lo.conflist"), loopback);
    node.install(OLD, "--no-conflist").ok();
    node.run(&format!("install {pods}")).ok();
    node.run("rollback").ok();
    assert_eq!(names(node.conf("")), ["99-lo.conflist"]);
    node.run("originals").ok().says("05-old.conflist");
}

#[test]
fn a_config_that_a_later_run_retired_returns() {
    // The other config is replaced by ours, or stays behind it.
    for other in [OURS, "87-podman.conflist"] {
        let node = Node::new();
        let config = |name| conflist(name, "1.0.0", &["bridge"]);
        put(node.conf("05-calico.conflist"), config("calico"));
        put(node.conf(other), config("other"));
        node.install(OLD, "--no-conflist").ok();

        let install = format!("install {}", node.with_config(config("pods")));
        node.run(&install).ok();
        let before = node.files();
        node.run(&format!("{install} --exclusive --keep-config 87-*"))
            .changed(true);
        let after = node.files();
        for expected in [&before, &after, &before] {
            node.run("rollback").ok();
            assert_eq!(node.files(), *expected, "{other}");
        }
    }
}

#[test]
fn a_rollback_of_exclusive_brings_back_the_config_that_it_retired() {
    let node = Node::new();
    let config = |name| conflist(name, "1.0.0", &["bridge"]);
    let pods = node.with_config(config("pods"));
    node.install(OLD, &pods).ok();
    node.run("uninstall").ok();

    // It comes after our first publication, and is retired by no other.
    put(node.conf("05-calico.conflist"), config("calico"));
    node.install(OLD, "--no-conflist").ok();
    node.run(&format!("install {pods}")).ok();
    let before = node.files();
    node.run(&format!("install {pods} --exclusive")).ok();

    node.run("rollback").changed(true);
    assert_eq!(node.files(), before);
}

#[test]
fn a_rollback_that_leaves_no_config_says_where_the_nodes_own_is() {
    let node = Node::new();
    put(node.conf("05-old.conf"), single("old", "bridge"));
    node.install(OLD, "").ok();
    node.run("uninstall").ok();
    node.install(OLD, "--no-conflist").ok();
    let pods = node.with_config(conflist("pods", "1.0.0", &["bridge"]));
    node.run(&format!("install {pods}")).ok();

    node.run("rollback")
        .ok()
        .says("has none; `cni-installer originals` lists");
    node.run("originals").ok().says("05-old.conf");
}
