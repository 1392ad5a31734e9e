//! Tests that a run changes only what it was asked to, and says so when it drops an earlier rule.

use std::fs;

use crate::support::*;

#[test]
fn a_node_without_a_config_gets_flannels_only_when_asked() {
    let node = Node::new();
    put(
        node.conf("20-mine.conflist"),
        conflist("mine", "0.3.1", &["bridge"]),
    );
    node.install(OLD, "--no-conflist").ok();
    for flags in ["", "--exclusive", "--conflist-mode 0644"] {
        node.install(NEW, flags).ok();
        assert_eq!(names(node.conf("")), ["20-mine.conflist"]);
    }
    node.install(NEW, "--no-conflist=false").ok();
    assert_eq!(node.chain(), ["flannel", "portmap"]);
}

#[test]
fn each_rule_that_a_run_drops_is_named_and_reuse_keeps_it() {
    let node = Node::new();
    let config = node.with_config(conflist("n", "1.0.0", &["bridge"]));
    let local = format!(
        "--plugin extra={}",
        node.input("extra", plugin("extra", NEW))
    );
    let rules = [
        "--only bridge,loopback,portmap",
        "--skip portmap",
        "--if-missing loopback",
        &local,
        "--exclusive",
        "--keep-config 9*",
        "--keep-chained mine",
        "--conflist-name 05-n.conflist",
        "--conflist-mode 0644",
    ];
    node.install(OLD, &format!("{config} {}", rules.join(" ")))
        .ok();
    fs::remove_file(node.outside("extra")).unwrap();
    node.install(OLD, &format!("{config} --trial off"))
        .changed(false);
    assert_eq!(
        node.install(NEW, "--trial off")
            .ok()
            .each("warnings", "kind"),
        [""; 0]
    );
    assert_eq!(names(node.bin("")), ["bridge", "extra", "loopback"]);

    let ran = node
        .install(NEW, &format!("{config} --reuse-settings=false"))
        .warns("settings-dropped");
    for rule in rules {
        assert!(ran.stderr.contains(rule), "{rule} is not in {}", ran.stderr);
    }
    assert_eq!(
        node.install(NEW, &config).ok().each("warnings", "kind"),
        [""; 0]
    );
}

#[test]
fn a_rule_that_is_turned_off_by_name_draws_no_warning() {
    let node = Node::new();
    node.install(OLD, "--exclusive --skip vlan").ok();
    assert_eq!(
        node.install(OLD, "--exclusive=false --skip=")
            .ok()
            .each("warnings", "kind"),
        [""; 0]
    );
}

#[test]
fn a_plugin_that_our_config_needs_stays_guarded_whatever_a_later_source_lacks() {
    let node = Node::installed(OLD);
    let mut builder = tar::Builder::new(Vec::new());
    add_file(&mut builder, "unrelated", plugin("unrelated", NEW));
    let flags = node
        .with_archive(&gzip(&builder.into_inner().unwrap()))
        .replace("--no-conflist", "--prune");
    node.run(&format!("install {flags}")).ok();
    node.run(&format!("install {flags}")).changed(false);
    assert_eq!(
        names(node.bin("")),
        [
            "bridge",
            "flannel",
            "host-local",
            "loopback",
            "portmap",
            "unrelated"
        ]
    );

    fs::remove_file(node.bin("bridge")).unwrap();
    fs::remove_file(node.blob("bridge", OLD)).unwrap();
    node.run("status").exits(3);
    node.run("install").changed(true);
    assert_eq!(read(node.bin("bridge")), plugin("bridge", OLD));
}

#[test]
fn settings_that_are_refused_again_and_again_are_downloaded_once() {
    let node = Node::installed(OLD);
    let leases = node.root.join("var/lib/cni/networks/cbr0");
    put(leases.join("10.244.0.1"), "a pod");
    let server = Server::files(&node.mirror);
    let renamed = node.with_config(conflist("renamed", "1.0.0", &["bridge"]));
    let watcher = Watcher::start(&mut node.command(&format!(
        "watch {} {renamed} --mirror {}",
        release(NEW),
        server.url
    )));
    // A retry is logged only if it meets something new.
    for pods in 1..=3 {
        put(leases.join(format!("10.244.0.{pods}")), "a pod");
        watcher.process.logs(&format!("holds {pods} lease(s)"));
    }

    fs::remove_dir_all(leases).unwrap();
    watcher.ready();
    assert!(node.has(NEW));
    assert_eq!(
        server
            .requests()
            .iter()
            .filter(|request| request.target.ends_with(".tgz"))
            .count(),
        1
    );
}

#[test]
fn a_plugin_that_hangs_holds_no_repair_up() {
    let node = Node::new();
    node.install(OLD, "--if-missing portmap").ok();
    let watcher = node.watch("");
    let (called, gate) = (node.outside("called"), node.outside("gate"));
    let slow = format!("#!/bin/sh\ntouch {called}\nuntil [ -e {gate} ]; do sleep 0.02; done\n");
    put(
        node.bin("portmap"),
        plugin("portmap", NEW).replace("#!/bin/sh\n", &slow),
    );
    fs::remove_file(node.conf(OURS)).unwrap();
    eventually("it is being asked", || fs::exists(&called).unwrap());

    watcher.catch_up(&node);
    assert!(!node.conf(OURS).exists());
    put(gate, "");
    eventually("the config is back", || node.conf(OURS).exists());
}

#[test]
fn a_flannel_plugin_that_only_leaves_out_is_blamed_on_only() {
    Node::new().refuses(
        &format!(
            "install {} --only bridge,host-local,loopback,portmap",
            release(OLD)
        ),
        "missing-plugin",
        "check --only",
    );
}

#[test]
fn only_a_step_back_in_the_order_of_releases_is_a_downgrade() {
    let node = Node::new();
    for (tag, is_downgrade) in [
        ("v0.3.0-rc2", false),
        ("v0.3.0-rc10", false),
        ("v0.3.0+build2", false),
        ("v0.3.0", false),
        ("v0.3.0-rc1", true),
    ] {
        node.publish(&plugins_path(tag, ARCH), &archive_of(&["bridge"], tag));
        let ran = node.install(tag, "--no-conflist").ok();
        assert_eq!(
            ran.each("warnings", "kind").contains(&"downgrade"),
            is_downgrade,
            "{tag}"
        );
    }
}
