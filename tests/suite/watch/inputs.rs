//! Tests that `watch` notices a change to its settings or to the files that they name.

use std::fs;
use std::os::unix::fs::symlink;

use nix::sys::signal::Signal;

use crate::support::*;

fn settings(version: &str) -> String {
    format!("plugins-version = '{version}'\nflannel-version = '{FLANNEL}'\n")
}

/// Updates a ConfigMap volume the way the kubelet does.
fn project(node: &Node, revision: u32, version: &str, config: &str) {
    node.input(
        &format!("volume/..{revision}/config.toml"),
        settings(version) + "conflist = 'cni-conf.json'",
    );
    node.input(&format!("volume/..{revision}/cni-conf.json"), config);
    symlink(format!("..{revision}"), node.outside("volume/..data_tmp")).unwrap();
    fs::rename(
        node.outside("volume/..data_tmp"),
        node.outside("volume/..data"),
    )
    .unwrap();
    for name in ["config.toml", "cni-conf.json"]
        .into_iter()
        .filter(|_| revision == 1)
    {
        symlink(
            format!("..data/{name}"),
            node.outside(&format!("volume/{name}")),
        )
        .unwrap();
    }
    let _ = fs::remove_dir_all(node.outside(&format!("volume/..{}", revision - 1)));
}

#[test]
fn a_config_map_swap_applies_without_a_restart() {
    let node = Node::new();
    project(&node, 1, OLD, &conflist("n", "1.0.0", &["bridge"]));
    let watcher = node.watch(&format!("--config {}", node.outside("volume/config.toml")));
    project(&node, 2, NEW, &conflist("n", "1.1.0", &["bridge", "tap"]));
    eventually("it has upgraded", || {
        node.has(NEW) && node.chain() == ["bridge", "tap"]
    });
    project(&node, 3, NEW, &conflist("n", "1.1.0", &["bridge"]));
    eventually("the config has changed", || node.chain() == ["bridge"]);
    assert_eq!(watcher.metric("drift_total"), 0);
}

#[test]
fn a_changed_plugin_file_is_installed_and_sighup_applies_the_settings_again() {
    let node = Node::new();
    let local = node.input("flannel", plugin("flannel", OLD));
    let watcher = node.watch(&format!("{} --plugin flannel={local}", release(OLD)));
    fs::write(&local, plugin("flannel", NEW)).unwrap();
    eventually("the new file is installed", || {
        read(node.bin("flannel")) == plugin("flannel", NEW)
    });
    node.install(NEW, "").ok();
    watcher.process.signal(Signal::SIGHUP);
    eventually("the settings are back", || node.has(OLD));
}

#[test]
fn bad_new_input_is_reported_until_fixed_while_the_last_good_state_is_guarded() {
    let node = Node::new();
    let file = node.input("config.toml", settings(OLD));
    let watcher = node.watch(&format!(
        "--config {file} {}",
        node.with_config(conflist("n", "1.0.0", &["bridge"]))
    ));
    for (name, bad) in [
        ("config.toml", "plugins-version = "),
        ("cni-conf.json", "{"),
        ("config.toml", "plugins-version = 'v0.9.9'"),
    ] {
        let good = read(node.outside(name));
        node.input(name, bad);
        watcher.reaches("settings_rejected", 1);
        watcher.catch_up(&node);
        assert!(
            node.has(OLD)
                && watcher.get("/readyz").0 == 200
                && watcher.metric("settings_rejected") == 1
        );
        node.input(name, good);
        watcher.reaches("settings_rejected", 0);
    }
}

#[test]
fn bad_settings_at_the_start_are_fatal_unless_there_is_a_last_good_state_to_keep() {
    let node = Node::installed(OLD);
    let file = node.input("config.toml", "plugins-version = ");
    node.run(&format!("watch --config {file}"))
        .fails("settings");
    node.run(&format!("watch {}", node.with_config("{")))
        .fails("invalid-config");
    fs::remove_file(node.bin("bridge")).unwrap();
    let watcher =
        Watcher::start(&mut node.command(&format!("watch --keep-last-good --config {file}")));
    watcher.reaches("settings_rejected", 1);
    eventually(
        "it says why",
        || matches!(watcher.get("/readyz"), (503, reason) if reason.contains("config.toml")),
    );
    assert!(node.has(OLD));
    node.input("config.toml", settings(NEW));
    watcher.ready();
    assert!(node.has(NEW));
}

#[test]
fn the_config_appears_once_flanneld_has_written_its_subnet_file() {
    let node = Node::new();
    let watcher = node.watch(&format!(
        "{} --conflist-after /run/flannel/subnet.env",
        release(OLD)
    ));
    watcher.catch_up(&node);
    assert!(!node.conf(OURS).exists());
    put(
        node.root.join("run/flannel/subnet.env"),
        "FLANNEL_MTU=1450\n",
    );
    eventually("it is published", || node.conf(OURS).exists());
}

#[test]
fn it_keeps_trying_a_mirror_that_lacks_the_release() {
    let node = Node::new();
    let server = Server::files(&node.mirror);
    let watcher = Watcher::start(&mut node.command(&format!(
        "watch {} --mirror {}",
        release("v0.3.0"),
        server.url
    )));
    eventually("it has failed twice", || {
        watcher.metric("download_failures_total") >= 2
    });
    assert!(matches!(watcher.get("/readyz"), (503, reason) if reason.contains("404")));
    node.publish(&plugins_path("v0.3.0", ARCH), &archive("v0.3.0"));
    watcher.ready();
    assert!(node.has("v0.3.0"));
}

#[test]
fn repairs_probes_and_new_settings_go_on_while_a_download_hangs() {
    let node = Node::installed(OLD);
    let server = Server::new(|_, _| hang());
    let file = node.input("config.toml", settings(NEW));
    let watcher = Watcher::start(&mut node.command(&format!(
        "watch --config {file} --retry-for 1h --mirror {}",
        server.url
    )));
    eventually("it is downloading", || !server.requests().is_empty());
    watcher.catch_up(&node);
    assert_eq!(
        [watcher.get("/healthz").0, watcher.get("/readyz").0],
        [200, 503]
    );
    node.input("config.toml", settings(OLD));
    let watcher = watcher.ready();
    node.input("config.toml", settings("v0.3.0"));
    eventually("it is downloading again", || {
        server
            .requests()
            .iter()
            .any(|request| request.target.contains("v0.3.0"))
    });
    watcher.stop();
    assert!(node.debris().is_empty());
}

#[test]
fn a_manual_uninstall_stands_against_settings_that_wait_for_a_retry() {
    let node = Node::new();
    let file = node.input("config.toml", settings(OLD));
    let watcher = node.watch(&format!("--config {file}"));
    node.input("config.toml", settings("v0.3.0"));
    watcher.reaches("settings_rejected", 1);
    node.run("uninstall").ok();
    node.publish(&plugins_path("v0.3.0", ARCH), &archive("v0.3.0"));
    watcher.process.logs("another run changed the node");
    assert!(node.files().is_empty());
    watcher.process.signal(Signal::SIGHUP);
    eventually("it installs on request", || node.has("v0.3.0"));
}
