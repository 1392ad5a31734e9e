//! The state dir in tests/fixtures/release-0.2.0: how release 0.2.0 wrote it, and that every later
//! release can use all of it.

use std::fs;
use std::os::unix::fs::symlink;

use serde_json::{Value, json};

use crate::support::live::{self, Live};
use crate::support::*;

const STORAGE: &str = "20-storage.conflist";
const BACKUP: &str = "30-backup.conflist";

/// The plugins that the configs run. Only real ones get a verdict, and those are too large for a
/// fixture. So they are another installer's, which keeps them out of the state dir.
const SHARED: [&str; 3] = ["bridge", "host-local", "loopback"];

/// A conflist with one bridge, whose name and range come from `number`.
fn bridge_network(name: &str, number: u8, mtu: &str) -> String {
    let bridge = live::bridge(json!({
        "bridge": format!("br{number}"),
        "mtu": "MTU",
        "ipam": live::host_local(&[&format!("10.77.{number}.0/24")]),
    }));
    let config = json!({"name": name, "cniVersion": "1.0.0", "plugins": [bridge]});
    config.to_string().replace(r#""MTU""#, mtu)
}

fn add_shared_plugins(node: &Node) {
    for name in SHARED {
        put(node.bin(name), plugin(name, "v0.0.1"));
    }
}

/// The files that release 0.2.0 displaced.
fn add_originals(node: &Node) {
    put(node.bin("portmap"), plugin("portmap", "v0.0.1"));
    chmod(node.bin("portmap"), 0o750);
    put(node.bin("extra"), plugin("extra", "v0.0.1"));
    symlink("multicall", node.bin("tap")).unwrap();
    put(node.conf("10-flannel.conf"), single("old", "bridge"));
    put(node.conf(STORAGE), conflist("theirs", "1.0.0", &["bridge"]));
}

fn fixture_node() -> Node {
    let node = Node::of_fixture("release-0.2.0");
    add_shared_plugins(&node);
    node
}

/// The last part of each `path` in a list of the output.
fn file_names<'r>(ran: &'r Ran, list: &str) -> Vec<&'r str> {
    let paths = ran.each(list, "path").into_iter();
    paths.map(|path| path.rsplit('/').next().unwrap()).collect()
}

#[test]
fn its_record_history_and_originals_are_shown_with_no_write() {
    let node = fixture_node();
    let before = node.stamps();

    let status = node.run("status").exits(3);
    assert_eq!(status.json["problem"], Value::Null);
    assert_eq!(status.json["generation"], 2);
    assert_eq!(status.json["plugins_version"], NEW);
    assert_eq!(status.json["trial"], "passed");
    assert_eq!(
        file_names(&status, "files"),
        [
            "bridge",
            "extra",
            "host-local",
            "loopback",
            "portmap",
            "tap",
            OURS,
            STORAGE,
            BACKUP
        ]
    );
    assert!(status.each("files", "origin").contains(&"more v6.0.0"));

    let history = node.run("history").ok().says("more v5.0.0 -> v6.0.0");
    assert_eq!(
        history.each("events", "kind"),
        ["change", "repair", "change", "refusal"]
    );

    let originals = node.run("originals").ok();
    assert_eq!(
        file_names(&originals, "originals"),
        [
            "10-flannel.conf",
            STORAGE,
            "extra",
            "portmap",
            "portmap",
            "tap"
        ]
    );
    assert_eq!(node.stamps(), before);
}

#[test]
fn it_serves_repair_rollback_and_restore() {
    let node = fixture_node();
    let has = |name: &str, version: &str| assert_eq!(read(node.bin(name)), plugin(name, version));

    node.run("install").changed(true);
    node.run("status").ok();
    assert_eq!(names(node.conf("")), [OURS, STORAGE, BACKUP]);
    assert_eq!(read(node.conf(OURS)), bridge_network("cbr0", 0, "1450"));
    assert_eq!(
        read(node.conf(STORAGE)),
        bridge_network("storage", 1, "1450")
    );
    has("portmap", NEW);
    has("extra", "v6.0.0");

    node.run("rollback").changed(true);
    node.run("status").ok();
    assert_eq!(names(node.conf("")), [OURS, STORAGE]);
    assert_eq!(read(node.conf(OURS)), bridge_network("cbr0", 0, "1400"));
    has("portmap", OLD);
    has("extra", "v5.0.0");

    node.run("uninstall --restore").changed(true);
    let pristine = Node::new();
    add_shared_plugins(&pristine);
    add_originals(&pristine);
    assert_eq!(node.files(), pristine.files());
    assert!(node.has_saved("a later foreign version"));
    node.run("history").ok().says("more v5.0.0 -> v6.0.0");
}

#[test]
#[ignore = "needs root"]
fn its_failed_verdict_holds_in_a_process_that_cannot_try() {
    let node = fixture_node();
    node.run("install").changed(true);

    let install = |mtu: &str| {
        let config = node.with_config(bridge_network("cbr0", 0, mtu));
        let (binary, shared) = (binary_under_test(), SHARED.join(","));
        let script = format!(
            "{} {binary} install --if-missing {shared} {config} --output json",
            live::WITHOUT_PRIVILEGE
        );
        Ran::of(&mut node.wrapped("sh", &["-c", &script]))
    };
    install("70000")
        .fails("trial-failed")
        .says("invalid argument");
    assert_eq!(read(node.conf(OURS)), bridge_network("cbr0", 0, "1450"));
    install("70001").warns("not-tried");
}

#[test]
#[ignore = "writes a new fixture in $FIXTURE, and needs root, .ci/install and the releases"]
fn write_fixture() {
    let live = Live::new();
    let node = &live.node;
    fs::copy(Released::V0_2_0.binary(), node.root.join("tools/released")).unwrap();
    let run = |args: &str| Ran::of(&mut live.command(&format!("released {args} --output json")));

    add_originals(node);
    live.sh(&format!(
        "tar -xzf /lab/cni-plugins-v1.3.0.tgz -C /tmp; cd /tmp; cp {} /{BIN}",
        SHARED.join(" ")
    ));
    for (file, text) in [
        ("net.conflist", bridge_network("cbr0", 0, "${MTU}")),
        (STORAGE, bridge_network("storage", 1, "${FLANNEL_MTU}")),
        (BACKUP, bridge_network("backup", 2, "1500")),
    ] {
        live.put(&format!("input/{file}"), text);
    }

    let install = |version: &str, source_version: &str, flags: &str| {
        let plugins = archive(version);
        live.put(&format!("mirror/{}", plugins_path(version, ARCH)), &plugins);

        let more = archive_of(&["extra"], source_version);
        let version_key = format!("version = {source_version:?}");
        let settings = source("more", "\"/input/more.tgz\"", &more, &version_key);
        live.put("input/more.tgz", &more);
        live.put("input/settings.toml", settings);

        run(&format!(
            "install --config /input/settings.toml --mirror /mirror --plugins-version {version} \
             --plugins-sha256 {} --if-missing {} --conflist /input/net.conflist \
             --vars-file /run/flannel/subnet.env --network /input/{STORAGE} {flags}",
            sha256(plugins),
            SHARED.join(",")
        ))
    };

    let first = install(OLD, "v5.0.0", "--var MTU=1400").ok();
    assert_eq!(first.json["trial"], "passed", "{}", first.stdout);
    put(node.bin("portmap"), "a later foreign version");
    run("install").changed(true);
    let backup = format!("--network /input/{BACKUP}");
    install(NEW, "v6.0.0", &format!("{backup} --var MTU=1450")).ok();
    install(NEW, "v6.0.0", &format!("{backup} --var MTU=70000")).fails("trial-failed");

    let fixture = std::env::var("FIXTURE").unwrap();
    sh(&format!("cp -r {} {fixture}", node.state("").display()));
}
