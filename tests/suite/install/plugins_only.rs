//! Tests of the recipes in docs/plugins-only.md: just the plugins beside another installer, and the
//! list of all plugins on a node.

use std::fs;

use serde_json::{Value, json};

use crate::support::*;

const GUIDE: &str = include_str!("../../../docs/plugins-only.md");
/// The flags of the guide's first command, as the shell passes them on.
const RECIPE: &str = "--no-conflist --if-missing *";

/// Returns a stand-in plugin with the note that Go leaves in an upstream build. It leaves a file
/// beside itself if it is ever run.
fn upstream_build(name: &str, version: &str) -> String {
    let note = format!("-ldflags=\"-X pkg/utils/buildversion.BuildVersion={version}\"");
    format!(
        "#!/bin/sh\ntouch \"$0.ran\"\n# {note}\n{}",
        plugin(name, version)
    )
}

fn listed(node: &Node, name: &str) -> Value {
    let status = node.run("status").json;
    let mut plugins = status["plugins"].as_array().unwrap().iter();
    let item = plugins.find(|item| item["path"] == format!("/opt/cni/bin/{name}"));
    item.map_or(Value::Null, |item| {
        json!([item["version"], item["managed"], item["advisories"]])
    })
}

#[test]
fn status_lists_the_plugins_of_any_node_and_starts_none() {
    let node = Node::new();
    put(node.bin("portmap"), upstream_build("portmap", "v1.6.2"));
    put(node.bin("calico"), plugin("calico", NEW));
    std::os::unix::fs::symlink("portmap", node.bin("ptp")).unwrap();
    for other in ["LICENSE", ".portmap.tmp", "folder/inside"] {
        put(node.bin(other), "text");
    }
    let before = node.stamps();
    let status = node.run("status");
    assert_eq!(
        status.each("plugins", "path"),
        ["calico", "portmap", "ptp"].map(|name| format!("/opt/cni/bin/{name}"))
    );
    assert_eq!(
        status.each("plugins", "sha256")[0],
        sha256(plugin("calico", NEW))
    );
    assert_eq!(
        listed(&node, "portmap"),
        json!(["v1.6.2", false, ["CVE-2025-67499"]])
    );
    assert_eq!(listed(&node, "ptp"), json!(["v1.6.2", false, []]));
    assert_eq!(listed(&node, "calico"), json!([null, false, []]));
    Ran::of(&mut node.command("status"))
        .says("UNMANAGED PLUGIN")
        .says("affected by CVE-2025-67499");
    assert_eq!(node.stamps(), before);

    node.install(OLD, RECIPE).ok();
    assert_eq!(listed(&node, "bridge"), json!([OLD, true, []]));
    assert_eq!(
        listed(&node, "portmap"),
        json!(["v1.6.2", false, ["CVE-2025-67499"]])
    );
    // A file of ours that has been overwritten is still ours to repair, but not of our release.
    node.run("install --if-missing=").ok();
    put(node.bin("bridge"), upstream_build("bridge", "v0.8.5"));
    assert_eq!(
        listed(&node, "bridge"),
        json!(["v0.8.5", true, ["CVE-2020-10749"]])
    );
}

#[test]
#[ignore = "needs jq, from .ci/install"]
fn the_guides_query_finds_the_vulnerable_nodes() {
    assert!(GUIDE.contains("install --no-conflist --if-missing '*'"));
    let nodes = tempfile::tempdir().unwrap();
    for (name, portmap) in [
        ("node-1", upstream_build("portmap", "v1.9.1")),
        ("node-2", upstream_build("portmap", "v1.6.2")),
        ("node-3", plugin("portmap", NEW)),
    ] {
        put(nodes.path().join(name).join("opt/cni/bin/portmap"), portmap);
    }
    let blocks: Vec<&str> = GUIDE.split("```").collect();
    let index = blocks
        .iter()
        .position(|block| block.contains("$NODES"))
        .unwrap();
    let stand_in_for_ssh = format!(
        "ssh() {{ node=$1; shift 3; {BINARY} \"$@\" --config /dev/null --root {}/$node; }}",
        nodes.path().display()
    );
    let script = blocks[index].strip_prefix("sh").unwrap();
    let output = sh(&format!(
        "{stand_in_for_ssh}; NODES='node-1 node-2 node-3'{script}"
    ));
    assert_eq!(format!("text\n{output}"), blocks[index + 2]);
}

/// Stands in for Calico's installer, which writes its config and overwrites these plugins at each
/// start of its pod.
fn start_calico(node: &Node, build: &str) {
    for name in ["calico", "host-local", "loopback", "portmap"] {
        put(node.bin(&format!("{name}.tmp")), plugin(name, build));
        fs::rename(node.bin(&format!("{name}.tmp")), node.bin(name)).unwrap();
    }
    put(
        node.conf("10-calico.conflist"),
        conflist("k8s-pod-network", "0.3.1", &["calico", "portmap"]),
    );
}

/// Returns once the watcher has looked at everything that happened before.
fn catch_up(node: &Node) {
    for _ in 0..2 {
        fs::remove_file(node.bin("bridge")).unwrap();
        eventually("bridge is back", || node.bin("bridge").exists());
    }
}

#[test]
fn the_recipe_never_fights_calico_whichever_comes_first() {
    for is_calico_first in [true, false] {
        let node = Node::new();
        if is_calico_first {
            start_calico(&node, "v3.0.0");
        }
        node.install(OLD, RECIPE).ok();
        let watcher = node.watch("");
        for build in ["v3.1.0", "v3.2.0"] {
            start_calico(&node, build);
            catch_up(&node);
            assert_eq!(read(node.bin("portmap")), plugin("portmap", build));
        }
        node.install(NEW, "").ok();
        assert_eq!(read(node.bin("bridge")), plugin("bridge", NEW));
        assert_eq!(read(node.bin("portmap")), plugin("portmap", "v3.2.0"));
        assert_eq!(names(node.conf("")), ["10-calico.conflist"]);
        node.run("status").ok();

        put(node.bin("portmap"), "");
        eventually("ours replaces a damaged copy", || {
            read(node.bin("portmap")) == plugin("portmap", NEW)
        });
        assert_eq!(watcher.metric("contested_files"), 0);
    }
}

#[test]
fn the_report_of_a_fight_names_the_setting_that_ends_it() {
    let node = Node::new();
    node.install(OLD, "--no-conflist").ok();
    let watcher = node.watch("");
    let theirs = plugin("portmap", "v3.0.0");
    eventually("it is contested", || {
        put(node.bin("portmap"), &theirs);
        watcher.metric("contested_files") == 1
    });
    let setting = "--if-missing portmap";
    watcher.process.logs(setting);
    eventually("the contest is stored", || {
        node.state("contests.json").exists()
    });
    node.run("status").says(setting);
    node.run("doctor").says(setting);

    node.run(&format!("install {setting}")).ok();
    put(node.bin("portmap"), &theirs);
    catch_up(&node);
    assert_eq!(read(node.bin("portmap")), theirs);
}

#[test]
#[ignore = "needs root and dpkg"]
fn the_recipe_never_fights_the_package() {
    let node = Node::new();
    put(node.root.join("var/lib/dpkg/status"), "");
    let dpkg = |args: &str| {
        sh(&format!(
            "dpkg --root {} --log /dev/null {args}",
            node.root.display()
        ))
    };
    let install_package = |version: &str| {
        let tree = node.outside(version);
        put(
            format!("{tree}/DEBIAN/control"),
            format!(
                "Package: kubernetes-cni\nVersion: {version}\nArchitecture: all\nMaintainer: none\nDescription: stand-in\n"
            ),
        );
        for name in ["host-local", "loopback", "portmap"] {
            put(format!("{tree}/opt/cni/bin/{name}"), plugin(name, version));
        }
        sh(&format!("dpkg-deb --build {tree} {tree}.deb"));
        dpkg(&format!("--install {tree}.deb"));
    };

    node.install(OLD, RECIPE).ok();
    let _watcher = node.watch("");
    for version in ["1.6.0", "1.7.1"] {
        install_package(version);
        catch_up(&node);
        assert_eq!(dpkg("--verify kubernetes-cni"), "");
        assert_eq!(read(node.bin("portmap")), plugin("portmap", version));
    }
    dpkg("--remove kubernetes-cni");
    eventually("ours are back", || {
        read_if_there(node.bin("portmap")) == Some(plugin("portmap", OLD))
    });
}
