//! Tests of the setting `remove`, which keeps plugins off the node. `crashes.rs` interrupts such
//! runs.

use std::fs;
use std::os::unix::fs::symlink;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::json;

use crate::support::*;

fn theirs(name: &str) -> String {
    plugin(name, "v7.0.0")
}

fn has(node: &Node, name: &str) -> bool {
    node.bin(name).symlink_metadata().is_ok()
}

#[test]
fn plugins_go_whoever_wrote_them_and_rollback_and_restore_bring_them_back() {
    let node = Node::new();
    put(node.bin("vlan"), theirs("vlan"));
    put(node.bin("dhcp"), theirs("dhcp"));
    symlink("nowhere", node.bin("dhcp-link")).unwrap();
    put(node.bin("dhcp.d/note"), "a directory is no plugin");
    let pristine = node.files();
    node.install(OLD, "").ok();
    let installed = node.files();
    node.go_offline();

    let stamps = node.stamps();
    let planned = node
        .run("install --remove vlan,dhcp* --dry-run")
        .changed(true);
    assert_eq!(node.stamps(), stamps);
    let done = node.run("install --remove vlan,dhcp*").changed(true);
    assert_eq!(done.json["actions"], planned.json["actions"]);
    assert_eq!(done.each("actions", "cause"), ["unwanted"; 3]);
    assert!(!has(&node, "vlan") && !has(&node, "dhcp") && !has(&node, "dhcp-link"));
    assert!(has(&node, "dhcp.d"));
    node.run("install --remove vlan,dhcp*").changed(false);
    node.run("history").ok().says("dhcp*, vlan kept away");
    let cleared = node.files();

    node.run("rollback").ok();
    assert_eq!(node.files(), installed);
    node.run("rollback").ok();
    assert_eq!(node.files(), cleared);
    node.run("uninstall").ok();
    assert!(!has(&node, "vlan") && !has(&node, "dhcp"));
    node.run("uninstall --restore").ok();
    assert_eq!(node.files(), pristine);
}

#[test]
fn one_that_comes_later_is_drift() {
    let node = Node::new();
    node.install(OLD, "--remove dhcp").ok();
    put(node.bin("dhcp"), theirs("dhcp"));
    let status = node.run("status").exits(3);
    assert!(status.each("files", "state").contains(&"unwanted"));
    node.run("doctor").says("dhcp (unwanted)");

    assert_eq!(node.run("install").changed(true).json["generation"], 1);
    assert_eq!(node.copies_of(&theirs("dhcp")), ["originals/later"]);
    node.run("status").ok();
}

#[test]
fn the_setting_stays_with_the_plugins_and_dropping_it_brings_back_only_ours() {
    let node = Node::new();
    put(node.bin("dhcp"), theirs("dhcp"));
    node.install(OLD, "--remove dhcp,vlan,tap").ok();
    node.run("install --conflist-mode 0644").ok();
    node.install(NEW, "").ok();
    assert!(!has(&node, "vlan") && !has(&node, "tap"));

    node.install(NEW, "--reuse-settings=false")
        .warns("settings-dropped")
        .says("--remove dhcp,tap,vlan");
    assert!(node.has(NEW) && !has(&node, "dhcp"));
    put(node.bin("dhcp"), "welcome again");
    node.run("install").changed(false);
}

#[test]
fn theirs_stays_away_when_ours_has_come_and_gone_in_its_place() {
    for (between, leaving) in [
        ("uninstall", "rollback"),
        ("install", "uninstall"),
        (
            "install",
            "install --only bridge,host-local,loopback,portmap --prune",
        ),
    ] {
        let node = Node::new();
        put(node.bin("tap"), theirs("tap"));
        let pristine = node.files();
        node.install(NEW, "--remove tap").ok();
        node.run(between).ok();
        node.install(NEW, "--remove=").changed(true);
        node.install(NEW, "").changed(false);

        node.run(leaving).changed(true);
        assert!(!has(&node, "tap"), "{leaving}");
        node.run("uninstall --restore").ok();
        assert_eq!(node.files(), pristine, "{leaving}");
    }
}

#[test]
fn the_same_copy_is_given_back_if_it_returned_before_ours_displaced_it() {
    for copy in [theirs("tap"), plugin("tap", NEW)] {
        for leaving in ["uninstall", "rollback"] {
            let node = Node::new();
            put(node.bin("tap"), &copy);
            node.install(OLD, "--remove tap").ok();
            node.install(OLD, "--remove=").ok();
            put(node.bin("tap"), &copy);

            node.install(NEW, "").changed(true);
            node.run(leaving).ok();
            assert_eq!(read(node.bin("tap")), copy, "{leaving}");
        }
    }
}

#[test]
fn a_removed_copy_does_not_stand_in_for_a_shared_plugin_that_was_missing() {
    let node = Node::new();
    put(node.bin("tap"), theirs("tap"));
    node.install(NEW, "--remove tap").ok();
    node.install(NEW, "--remove= --if-missing tap").ok();
    fs::remove_file(node.bin("tap")).unwrap();
    node.install(NEW, "--if-missing= --skip portmap --no-conflist")
        .ok();

    node.run("rollback").ok();
    assert_eq!(read(node.bin("tap")), plugin("tap", NEW));
}

#[test]
fn after_a_rollback_of_the_setting_an_uninstall_gives_theirs_back() {
    let node = Node::new();
    put(node.bin("tap"), theirs("tap"));
    node.install(NEW, "").ok();
    node.install(NEW, "--remove tap").ok();
    node.run("rollback").ok();
    node.run("uninstall").ok();
    assert_eq!(read(node.bin("tap")), theirs("tap"));
}

#[test]
fn the_state_dir_holds_a_removed_plugin_only_where_and_as_long_as_the_manual_says() {
    let (node, ours) = (Node::new(), plugin("vlan", OLD));
    node.install(OLD, "--remove vlan").ok();
    assert_eq!(node.copies_of(&ours), [""; 0]);

    let node = Node::new();
    put(node.bin("vlan"), theirs("vlan"));
    node.install(OLD, "").ok();
    node.install(OLD, "--remove vlan").ok();
    put(node.bin("vlan"), "drift");
    node.run("install").ok();
    assert_eq!(node.copies_of(&ours), ["store"]);
    assert_eq!(node.copies_of(&theirs("vlan")), ["originals/first"]);
    assert_eq!(node.copies_of("drift"), ["originals/later"]);

    node.run("originals vlan --discard")
        .ok()
        .says("kept for `rollback`");
    node.install(OLD, "--remove vlan,no-such-plugin").ok();
    for content in [&ours, &theirs("vlan"), "drift"] {
        assert_eq!(node.copies_of(content), [""; 0]);
    }
}

#[test]
fn a_plugin_that_our_config_needs_is_refused() {
    let node = Node::installed(OLD);
    for (name, reason) in [
        ("portmap", "named in the config"),
        ("flannel", "named in the config"),
        ("bridge", "flannel's delegate"),
        ("host-local", "flannel's IPAM"),
        ("loopback", "most runtimes run it"),
    ] {
        let args = format!("{} --remove {name}", release(OLD));
        node.refuses(&format!("install {args} --force"), "missing-plugin", reason)
            .says(&format!("take {name} out of --remove"));
        for check in ["check", "check --offline --mirror https://mirror.invalid"] {
            node.run(&format!("{check} {args}"))
                .fails("missing-plugin")
                .says("--remove names");
        }
    }
    node.run(&format!("check {} --remove vlan", release(OLD)))
        .ok();
}

#[test]
fn a_plugin_that_a_live_config_of_anothers_needs_is_refused_unless_forced() {
    let multus = |more: &str| {
        format!(r#"{{"name":"m","cniVersion":"0.3.1","type":"multus","clusterNetwork":"a"{more}}}"#)
    };
    let with_ipam = r#"{"name":"a","cniVersion":"0.3.1","type":"bridge","ipam":{"type":"dhcp"}}"#;
    let plain = || ("10-a.conflist", conflist("a", "1.0.0", &["bridge"]));
    let cases = [
        ("dhcp", vec![("10-a.conf", with_ipam.to_owned())]),
        ("loopback", vec![plain()]),
        (
            "vlan",
            vec![plain(), ("a/drop-in.conf", r#"{"type":"vlan"}"#.into())],
        ),
        ("multus", vec![("00-m.conf", multus("")), plain()]),
        ("bridge", vec![("00-m.conf", multus("")), plain()]),
        (
            "vlan",
            vec![
                ("00-m.conf", multus(r#","defaultNetworks":["b"]"#)),
                plain(),
                ("20-b.conf", single("b", "vlan")),
            ],
        ),
        ("multicall", vec![("10-a.conf", single("a", "linked"))]),
        ("linked", vec![("10-a.conf", single("a", "linked-twice"))]),
    ];
    for (name, configs) in cases {
        let node = Node::new();
        for other in ["dhcp", "multus", "multicall"] {
            put(node.bin(other), theirs(other));
        }
        symlink("multicall", node.bin("linked")).unwrap();
        symlink("linked", node.bin("linked-twice")).unwrap();
        put(
            node.root.join("etc/containerd/config.toml"),
            "version = 3\n",
        );
        node.install(OLD, "--no-conflist").ok();
        for (file, text) in configs {
            put(node.conf(file), text);
        }

        let args = format!("install --remove {name}");
        node.refuses(
            &args,
            "missing-plugin",
            &format!("--remove names {name}, which /{CONF}/"),
        );
        node.run(&format!("{args} --force")).warns("forced");
        assert!(!has(&node, name));
    }
}

#[test]
fn doctor_names_the_setting_that_keeps_a_needed_plugin_away() {
    let node = Node::new();
    node.install(OLD, "--no-conflist --remove vlan").ok();
    put(node.conf("10-theirs.conf"), single("theirs", "vlan"));
    node.run("doctor").exits(3).says("--remove keeps vlan away");
}

#[test]
fn a_list_that_replaces_a_flags_warns_of_what_it_no_longer_keeps_away() {
    let node = Node::new();
    node.install(OLD, "--remove vlan").ok();
    for meant in ["dhcp,vlan", "dhcp", "v*", ""] {
        let ran = node
            .run(&format!("install --dry-run --remove={meant}"))
            .ok();
        assert!(
            !ran.each("warnings", "kind").contains(&"settings-dropped"),
            "{meant}"
        );
    }

    let settings = node.input("config.toml", "remove = ['dhcp']");
    node.run(&format!("install --config {settings}"))
        .warns("settings-dropped")
        .says("unsets --remove vlan");
}

#[test]
fn a_plugin_that_a_pod_was_set_up_with_is_refused() {
    // A bulky config is read only in part, and still names its plugin.
    for (cache, bulk) in [("results", 0), ("multus/results", 0), ("results", 100_000)] {
        let node = Node::installed(OLD);
        let config =
            json!({"x": vec![0; bulk], "name": "storage", "cniVersion": "1.0.0", "type": "vlan"});
        let config = BASE64_STANDARD.encode(config.to_string());
        let result = node
            .root
            .join(format!("var/lib/cni/{cache}/storage-pod-net1"));
        put(
            &result,
            json!({"kind": "cniCacheV1", "networkName": "storage", "config": config}).to_string(),
        );
        node.refuses(
            "install --remove vlan",
            "network-in-use",
            "could not be torn down",
        );

        fs::remove_file(result).unwrap();
        node.run("install --remove vlan").changed(true);
    }
}

#[test]
fn it_wins_over_a_glob_and_contradicts_a_name() {
    let node = Node::installed(OLD);
    let local = format!("--plugin vlan={}", node.input("vlan", theirs("vlan")));
    for other in [
        "--skip vlan",
        "--skip v*",
        "--only vlan",
        "--if-missing vlan",
        &local,
    ] {
        let args = format!("--remove v* {other}");
        node.refuses(&format!("install {args}"), "settings", "off the node, but");
        node.run(&format!("check --offline {args}"))
            .says("off the node, but")
            .exits(2);
    }
    node.refuses(
        "install --remove /opt/cni/bin/vlan",
        "settings",
        "no directory",
    );

    node.install(OLD, "--skip vlan").ok();
    node.refuses("install --remove vlan", "settings", "take it out of --skip");
    node.install(
        OLD,
        "--remove vlan --skip= --skip v* --if-missing * --only *",
    )
    .ok();
    assert!(!has(&node, "vlan"));
}

#[test]
fn a_slip_that_would_match_nothing_is_refused() {
    let node = Node::installed(OLD);
    let with = |value: &str| {
        let file = node.input("settings.toml", format!("remove = {value}"));
        node.run(&format!("install --config {file}"))
    };
    for value in [
        "true",
        r#"["tap vlan"]"#,
        r#"["tap,vlan"]"#,
        r#"["tap;vlan"]"#,
        r#"["bin/vlan"]"#,
    ] {
        with(value).fails("settings").says("bad value for `remove`");
    }
    for value in [r#""tap, vlan""#, r#"["{tap,vlan}"]"#] {
        with("[]").ok();
        assert!(has(&node, "vlan"));
        with(value).ok();
        assert!(!has(&node, "vlan"), "{value}");
    }
}

#[test]
fn the_watcher_keeps_it_away_and_backs_off_from_a_rival() {
    let node = Node::new();
    let watcher = node.watch(&format!("{} --remove dhcp", release(OLD)));
    for round in 1..=6 {
        put(node.bin("dhcp"), format!("build {round}"));
        watcher.reaches("repairs_total{kind=\"unwanted\"}", round);
        assert!(!has(&node, "dhcp"));
    }
    watcher.reaches("contested_files", 1);
    node.run("status").exits(3).says("keeps being put back");
    node.run("doctor").says("out of --remove");
    assert!((1..=6).all(|round| node.has_saved(&format!("build {round}"))));
}

#[test]
fn the_watcher_leaves_a_plugin_while_a_config_needs_it_and_stays_ready() {
    let node = Node::new();
    let watcher = node.watch(&format!("{} --no-conflist --remove dhcp", release(OLD)));
    put(node.conf("10-theirs.conf"), single("theirs", "dhcp"));
    put(node.bin("dhcp"), theirs("dhcp"));
    watcher.process.logs("--remove names dhcp");
    watcher.catch_up(&node);
    assert!(has(&node, "dhcp"));
    assert_eq!(watcher.get("/readyz").0, 200);

    fs::remove_file(node.conf("10-theirs.conf")).unwrap();
    eventually("it is gone", || !has(&node, "dhcp"));
}
