//! Tests with other programs' configs: those of Multus, files that are still being written, and
//! very many files.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::symlink;

use serde_json::json;

use crate::support::*;

fn with_multus(fields: serde_json::Value) -> Node {
    let node = Node::new();
    put(node.bin("multus"), plugin("multus", NEW));
    let mut config = json!({"name": "multus", "cniVersion": "0.3.1", "type": "multus"});
    config
        .as_object_mut()
        .unwrap()
        .extend(fields.as_object().unwrap().clone());
    put(node.conf("00-multus.conf"), config.to_string());
    node
}

#[test]
fn a_config_that_is_open_for_writing_is_left_to_its_writer() {
    let node = Node::installed(OLD);
    put(node.bin("multus"), plugin("multus", NEW));
    let watcher = node.watch("");
    let mut writer = File::create(node.conf("00-multus.conf")).unwrap();
    writer.write_all(b"{").unwrap();
    // A file of ours that is open gets a second's grace. By its repair, that of this one is over
    // too.
    let _ours = File::create(node.bin("vlan")).unwrap();
    watcher.reaches("repairs_total{kind=\"modified\"}", 1);
    node.run("install").changed(false);

    writer
        .write_all(&single("multus", "multus").as_bytes()[1..])
        .unwrap();
    drop(writer);
    watcher.catch_up(&node);
    assert_eq!(
        read(node.conf("00-multus.conf")),
        single("multus", "multus")
    );

    drop(File::create(node.conf("01-abandoned.conf")).unwrap());
    watcher.reaches("repairs_total{kind=\"stale\"}", 1);
}

#[test]
fn a_file_that_multus_names_is_not_retired() {
    for key in ["clusterNetwork", "readinessindicatorfile"] {
        let node = with_multus(json!({key: "/host/etc/cni/net.d/10-flannel.conf"}));
        put(node.conf("10-flannel.conf"), single("cbr0", "flannel"));
        let ran = node.install(OLD, "--exclusive").ok();
        assert_eq!(
            names(node.conf("")),
            ["00-multus.conf", "10-flannel.conf", OURS]
        );
        assert_eq!(
            ran.stderr.contains("restart Multus"),
            key == "clusterNetwork"
        );
    }
}

#[test]
fn multus_is_in_front_only_while_it_leads_to_our_config() {
    let ours = conflist("cbr0", "0.3.1", &["flannel"]);
    let copy: serde_json::Value = serde_json::from_str(&ours).unwrap();
    for (fields, survives_a_change) in [
        (json!({"delegates": [copy]}), false),
        (
            json!({"clusterNetwork": format!("/host/etc/cni/net.d/{OURS}")}),
            true,
        ),
        (json!({"clusterNetwork": "cbr0"}), true),
    ] {
        let node = with_multus(fields);
        let flags = format!("--trial off {}", node.with_config(&ours));
        assert_eq!(
            node.install(OLD, &flags).ok().each("warnings", "kind"),
            [""; 0]
        );
        let ran = node
            .install(
                OLD,
                &node.with_config(conflist("cbr0", "0.3.1", &["flannel", "portmap"])),
            )
            .ok();
        assert_eq!(ran.stderr.contains("restart Multus"), !survives_a_change);
        assert_eq!(node.run("status").json["shadowed"], !survives_a_change);
    }
}

#[test]
fn with_its_binary_gone_a_multus_config_is_like_any_other() {
    let node = with_multus(json!({}));
    node.install(OLD, "").ok();
    fs::remove_file(node.bin("multus")).unwrap();
    assert_eq!(node.run("install").ok().each("actions", "kind"), ["retire"]);
}

#[test]
fn another_network_under_our_name_is_displaced_whole() {
    for is_installed in [false, true] {
        let node = Node::new();
        let ours = node.with_config(conflist("cbr0", "0.3.1", &["flannel", "portmap"]));
        if is_installed {
            node.install(OLD, &ours).ok();
        }
        let cilium = conflist("cilium", "0.3.1", &["cilium-cni", "portmap"]);
        put(node.bin("cilium-cni"), plugin("cilium-cni", NEW));
        put(node.conf(OURS), &cilium);
        node.install(OLD, &ours).ok();
        assert!(node.chain() == ["flannel", "portmap"] && node.has_saved(&cilium));
    }
}

#[test]
fn stale_configs_that_come_after_the_first_install_are_all_kept() {
    let node = Node::installed(OLD);
    for number in 0..200 {
        fs::write(
            node.conf(&format!("05-{number}.conf")),
            single("stale", "bridge"),
        )
        .unwrap();
    }
    node.run("install").changed(true);
    assert_eq!(names(node.conf("")), [OURS]);
    assert_eq!(
        walk(&node.state("originals"))
            .iter()
            .filter(|(_, meta)| meta.is_file())
            .count(),
        2 * 200 + 1
    );
}

#[test]
fn a_config_too_large_to_judge_is_left_alone() {
    let node = Node::installed(OLD);
    put(
        node.conf("00-large.conf"),
        format!("{{{}}}", " ".repeat(2 << 20)),
    );
    node.run("install").changed(false).warns("shadowed");
}

#[test]
fn a_config_that_another_depends_on_is_not_retired() {
    let node = with_multus(json!({"clusterNetwork": "old"}));
    put(node.conf("05-old.conf"), single("old", "bridge"));
    put(node.conf("06-target.conf"), single("linked", "bridge"));
    symlink("06-target.conf", node.conf("01-keep.conf")).unwrap();
    put(node.conf("08-far.conf"), single("far", "bridge"));
    symlink("08-far.conf", node.conf("07-between.conf")).unwrap();
    symlink("07-between.conf", node.conf("01-keep-too.conf")).unwrap();
    put(
        node.conf("50-source.conflist"),
        conflist("n", "1.0.0", &["bridge"]),
    );
    symlink(node.conf("50-source.conflist"), node.outside("link")).unwrap();
    let ran = node
        .install(
            OLD,
            &format!(
                "--exclusive --keep-config 01-* --conflist {}",
                node.outside("link")
            ),
        )
        .ok();
    assert!(
        !ran.each("actions", "kind").contains(&"retire"),
        "{}",
        ran.stdout
    );
}

#[test]
fn a_valid_stale_config_waits_for_its_writer_and_one_of_ours_draws_a_warning() {
    let node = Node::installed(OLD);
    put(node.conf("05-old.conf"), single("old", "bridge"));
    let writer = File::options()
        .write(true)
        .open(node.conf("05-old.conf"))
        .unwrap();
    let _ours = File::create(node.conf(OURS)).unwrap();
    assert_eq!(
        node.run("install")
            .warns("not-saved")
            .each("actions", "kind"),
        ["replace"]
    );
    drop(writer);
    eventually("it is retired", || {
        node.run("install").json["changed"] == true
    });
}

#[test]
fn a_mesh_plugin_cannot_keep_our_conflist_from_coming_back() {
    let node = Node::installed(OLD);
    put(node.bin("istio-cni"), "#!/bin/sh\nkill -9 $$\n");
    node.edit_chain(|chain| chain.push(json!({"type": "istio-cni"})));
    node.run("install").changed(false);
    fs::remove_file(node.conf(OURS)).unwrap();
    node.run("install").changed(true);
    assert_eq!(node.chain(), ["flannel", "portmap", "istio-cni"]);
}

#[test]
fn large_drift_pushes_no_retired_config_out() {
    let node = Node::installed(OLD);
    put(node.conf("05-mine.conf"), single("mine", "bridge"));
    node.run("install").changed(true);
    for name in ["bridge", "vlan"] {
        File::options()
            .write(true)
            .open(node.bin(name))
            .unwrap()
            .set_len(256 << 20)
            .unwrap();
    }
    node.run("install").warns("not-saved");
    assert!(node.has(OLD) && node.has_saved(&single("mine", "bridge")));
}
