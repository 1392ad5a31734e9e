//! Tests that `watch` repairs drift, and that it shares the node with other runs and programs.

use std::fs;
use std::sync::atomic::{AtomicBool, Ordering};

use serde_json::json;

use crate::support::*;

#[test]
fn every_kind_of_drift_is_repaired_with_the_mirror_gone() {
    let node = Node::new();
    let watcher = node.watch(&release(OLD));
    let right = node.files();
    node.go_offline();
    let damages: [&dyn Fn(); 8] = [
        &|| fs::remove_file(node.bin("bridge")).unwrap(),
        &|| fs::write(node.bin("flannel"), "").unwrap(),
        &|| put(node.bin("loopback"), plugin("loopback", NEW)),
        &|| chmod(node.bin("portmap"), 0o644),
        &|| fs::write(node.bin("vlan"), plugin("vlan", "v0.1.1")).unwrap(),
        &|| fs::write(node.conf(OURS), conflist("other", "0.3.1", &["bridge"])).unwrap(),
        &|| fs::remove_file(node.conf(OURS)).unwrap(),
        &|| fs::write(node.conf("10-flannel.conf"), single("old", "flannel")).unwrap(),
    ];
    for (count, damage) in (1..).zip(damages) {
        damage();
        eventually("it is repaired", || {
            assert_eq!(watcher.get("/readyz").0, 200);
            watcher.metric("repairs_total") == count
        });
        assert_eq!(node.files(), right);
    }
    assert_eq!(
        [
            watcher.metric("drift_total{kind=\"modified\"}"),
            watcher.metric("contested")
        ],
        [4, 0]
    );
    watcher.stop();
    assert_eq!((node.files(), node.debris()), (right, Vec::new()));
}

#[test]
fn mesh_entries_keep_their_place_until_their_owner_removes_them() {
    let node = Node::new();
    let args = format!(
        "{} --keep-chained my-mesh {}",
        release(OLD),
        node.with_config(conflist("n", "1.0.0", &["bridge", "portmap"]))
    );
    let watcher = node.watch(&args);
    for name in ["istio-cni", "my-mesh"] {
        put(node.bin(name), plugin(name, NEW));
    }
    node.edit_chain(|chain| {
        chain.insert(1, json!({"type": "my-mesh"}));
        chain.push(json!({"type": "istio-cni", "level": 3}));
    });
    let edited = read(node.conf(OURS));
    watcher.catch_up(&node);
    watcher.stop();
    let watcher = node.watch(&args);
    assert_eq!(read(node.conf(OURS)), edited);

    let becomes = |chain: &[&str]| {
        eventually(&format!("the chain is {chain:?}"), || {
            node.chain_if_valid().is_some_and(|found| found == chain)
        })
    };
    node.with_config(conflist("n", "1.0.0", &["bridge", "portmap", "vlan"]));
    becomes(&["bridge", "my-mesh", "portmap", "vlan", "istio-cni"]);
    fs::write(node.conf(OURS), "{ wrecked").unwrap();
    becomes(&["bridge", "my-mesh", "portmap", "vlan", "istio-cni"]);
    fs::remove_file(node.bin("my-mesh")).unwrap();
    fs::remove_file(node.conf(OURS)).unwrap();
    becomes(&["bridge", "portmap", "vlan", "istio-cni"]);
    node.edit_chain(|chain| assert_eq!(chain.pop().unwrap()["level"], 3));
    watcher.catch_up(&node);
    fs::remove_file(node.conf(OURS)).unwrap();
    becomes(&["bridge", "portmap", "vlan"]);
}

#[test]
fn a_fight_backs_off_is_reported_and_clears_by_itself() {
    let node = Node::new();
    let watcher = node.watch(&release(OLD));
    let fighting = AtomicBool::new(true);
    std::thread::scope(|scope| {
        // A stand-in for Cilium's exclusive mode.
        scope.spawn(|| {
            eventually("the fight is over", || {
                let _ = fs::rename(node.conf(OURS), node.conf("10-flannel.conflist.cilium_bak"));
                !fighting.load(Ordering::Relaxed)
            })
        });
        watcher.reaches("contested_files", 1);
        watcher.process.logs("Cilium");
        node.run("status")
            .exits(3)
            .says("contested")
            .says("keeps being removed")
            .says("Cilium");
        node.run("doctor").exits(3).says("\"contested\"");
        watcher.catch_up(&node);
        assert!(watcher.metric("repairs_total{kind=\"missing\"}") < 12);
        assert_eq!(watcher.get("/readyz").0, 200);
        fighting.store(false, Ordering::Relaxed);
    });
    watcher.reaches("contested_files", 0);
    node.run("status").ok();
}

#[test]
fn shadowing_is_a_metric_and_leaves_the_watcher_ready() {
    let node = Node::new();
    let watcher = node.watch(&release(OLD));
    put(
        node.conf("05-cilium.conflist"),
        conflist("cilium", "0.3.1", &["cilium-cni"]),
    );
    watcher.reaches("shadowed", 1);
    assert_eq!(watcher.get("/readyz").0, 200);
    fs::remove_file(node.conf("05-cilium.conflist")).unwrap();
    watcher.reaches("shadowed", 0);
}

#[test]
fn manual_changes_stand_beside_running_watchers() {
    let node = Node::new();
    let config = conflist("n", "1.0.0", &["bridge"]);
    let old_pod = node.watch(&format!("{} {}", release(OLD), node.with_config(&config)));
    let new_pod = node.watch(&release(NEW));
    let info = format!(
        "info{{version=\"{}\",plugins_version=\"{NEW}\"",
        env!("CARGO_PKG_VERSION")
    );
    for pod in [&old_pod, &new_pod] {
        eventually("both follow the record", || {
            pod.get("/metrics").1.contains(&info)
        });
        assert_eq!(pod.metric(&info), 1);
    }
    new_pod.stop();

    node.run("rollback").ok();
    node.run("install --conflist-name 05-n.conflist").ok();
    node.with_config(config + "\n");
    old_pod.catch_up(&node);
    assert!(node.has(OLD));
    assert_eq!(names(node.conf("")), ["05-n.conflist"]);

    node.run("uninstall").ok();
    eventually("it follows the uninstall", || {
        old_pod.get("/metrics").1.contains("plugins_version=\"\"")
    });
    old_pod.stop();
    assert!(node.files().is_empty());
}

#[test]
fn an_idle_watcher_reads_no_plugin_writes_nothing_and_logs_nothing() {
    let node = Node::new();
    let big = node.input("big", plugin("big", NEW) + &"#".repeat(8 << 20));
    let watcher = node.watch(&format!(
        "{} --plugin big={big} --resync 100ms",
        release(OLD)
    ));
    let two_more_seconds = || {
        let now = watcher.metric("last_success");
        eventually("it has resynced", || {
            watcher.metric("last_success") >= now + 2
        });
    };
    two_more_seconds();
    let (before, bytes_read) = (
        (node.stamps(), watcher.process.log()),
        watcher.process.figure("io", "rchar"),
    );
    two_more_seconds();
    assert_eq!((node.stamps(), watcher.process.log()), before);
    assert!(watcher.process.figure("io", "rchar") - bytes_read < 4 << 20);
}

#[test]
fn a_contest_says_what_was_seen_and_blames_no_mere_neighbour() {
    let node = Node::new();
    put(
        node.conf("99-calico.conflist"),
        conflist("calico", "1.0.0", &["calico"]),
    );
    let watcher = node.watch(&release(OLD));
    eventually("it is contested", || {
        put(node.bin("bridge"), "theirs");
        watcher.metric("contested_files") == 1
    });
    let status = node
        .run("status")
        .exits(3)
        .says("overwritten with other content by an unknown program");
    assert!(
        status.stdout.contains(&format!(
            "each time with sha256 {}",
            &sha256("theirs")[..12]
        )),
        "{}",
        status.stdout
    );
    assert!(!status.stdout.contains("calico"));
}
