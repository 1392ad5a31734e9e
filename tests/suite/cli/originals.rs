//! Tests of `originals`, which lists the files that we displaced, gives them back, and discards
//! them.

use std::fs;

use crate::support::*;

fn given_back(node: &Node, args: &str) -> String {
    let output = node.command(&format!("originals {args}")).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

#[test]
fn each_displaced_file_is_listed_with_its_reason_and_given_back_exactly() {
    let node = used_node();
    assert!(
        node.run("originals")
            .ok()
            .each("originals", "path")
            .is_empty()
    );
    node.install(OLD, "").ok();
    put(node.bin("bridge"), "drift");
    node.run("install").ok();

    let before = node.stamps();
    let listed = node.run("originals").ok();
    let rows: Vec<_> = listed
        .each("originals", "path")
        .into_iter()
        .zip(listed.each("originals", "reason"))
        .collect();
    assert!(
        rows[0].0 == "/etc/cni/net.d/10-flannel.conf" && rows[0].1.starts_with("was retired ("),
        "{rows:?}"
    );
    assert_eq!(
        rows[1],
        ("/opt/cni/bin/bridge", "was replaced by our own file")
    );
    assert_eq!(
        rows[2],
        (
            "/opt/cni/bin/bridge",
            "was drift, and was repaired (modified)"
        )
    );
    assert!(
        listed
            .each("originals", "time")
            .iter()
            .all(|time| humantime::parse_rfc3339(time).is_ok())
    );

    assert_eq!(
        given_back(&node, "/etc/cni/net.d/10-flannel.conf"),
        single("old", "bridge")
    );
    assert_eq!(
        node.run("originals 10-flannel.conf").ok().json["content"],
        single("old", "bridge")
    );
    assert_eq!(given_back(&node, "bridge"), plugin("bridge", "v0.0.1"));
    node.run("originals bridge").says(&sha256("drift")[..12]);
    assert_eq!(
        given_back(
            &node,
            &format!("bridge --sha256 {}", &sha256("drift")[..12])
        ),
        "drift"
    );
    assert_eq!(node.stamps(), before);
}

#[test]
fn what_cannot_be_given_back_is_an_error_that_says_why() {
    let node = used_node();
    node.install(OLD, "").ok();
    node.run("originals /opt/cni/bin/vlan")
        .fails("no-original")
        .says("lists them");
    node.run("originals host-local")
        .fails("no-original")
        .says("symlink to multicall");

    let saved = names(node.state("originals/first"));
    let copy = saved
        .iter()
        .find(|name| name.starts_with("bridge") && !name.ends_with(".json"))
        .unwrap();
    put(node.state("originals/first").join(copy), "rotten");
    assert!(
        !node
            .run("originals bridge")
            .fails("state-damaged")
            .stdout
            .contains("rotten")
    );

    fs::remove_file(node.state("record.json")).unwrap();
    assert_eq!(
        given_back(&node, "10-flannel.conf"),
        single("old", "bridge")
    );
}

#[test]
fn a_file_is_put_back_for_good_as_the_manual_says() {
    let node = used_node();
    node.install(OLD, "").ok();
    node.run("install --reuse-settings --keep-config 10-flannel.conf --skip bridge")
        .ok();
    put(
        node.conf("10-flannel.conf"),
        given_back(&node, "10-flannel.conf"),
    );
    put(node.bin("bridge"), given_back(&node, "bridge"));
    node.run("install").changed(false);
}

const FIRST: &str = "their first vlan";
const LATER: &str = "their later vlan";

/// Our `vlan` is in place, and two versions of another's are saved.
fn node_with_two_versions() -> Node {
    let node = Node::in_memory();
    put(node.bin("vlan"), FIRST);
    put(node.bin("portmap"), "their portmap");
    node.install(OLD, "").ok();
    put(node.bin("vlan"), LATER);
    node.run("install").ok();
    node
}

#[test]
fn every_version_goes_and_a_restore_says_what_does_not_come_back() {
    let node = node_with_two_versions();
    let stamps = node.stamps();
    let planned = node.run("originals vlan --discard --dry-run").ok();
    assert_eq!(node.stamps(), stamps);

    let done = node.run("originals /opt/cni/bin/vlan --discard").ok();
    assert_eq!(
        done.each("originals", "sha256"),
        [sha256(FIRST), sha256(LATER)]
    );
    assert_eq!(done.json["originals"], planned.json["originals"]);
    assert!(!node.has_saved(FIRST) && !node.has_saved(LATER));
    node.run("originals vlan --discard").fails("no-original");
    node.run("history")
        .says("discarded the saved /opt/cni/bin/vlan");
    node.run("status").ok();
    node.run("install").changed(false);

    node.run("uninstall --restore")
        .warns("discarded")
        .says("what stood at /opt/cni/bin/vlan");
    assert_eq!(names(node.bin("")), ["portmap"]);
    node.install(OLD, "").ok();
    let again = node.run("uninstall --restore").ok();
    assert!(!again.each("warnings", "kind").contains(&"discarded"));
}

#[test]
fn a_digest_picks_one_version_and_a_vague_request_none() {
    let node = node_with_two_versions();
    for args in ["--discard", "vlan --discard --sha256=", "vlan --dry-run"] {
        node.run(&format!("originals {args}")).fails("settings");
    }
    Ran::of(node.command("originals --discard").arg("")).exits(2);

    let twin = (0..)
        .map(|n| format!("build {n}"))
        .find(|text| sha256(text)[..1] == sha256(FIRST)[..1])
        .unwrap();
    put(node.bin("vlan"), &twin);
    node.run("install").ok();
    let discard = |digits: usize| {
        node.run(&format!(
            "originals vlan --discard --sha256 {}",
            &sha256(&twin)[..digits]
        ))
    };
    discard(1).fails("settings").says("give more of it");
    discard(12).ok();
    assert!(!node.has_saved(&twin));
    node.run("uninstall --restore").ok();
    assert_eq!(read(node.bin("vlan")), FIRST);
}

#[test]
fn with_no_original_it_still_names_our_copy_in_the_store() {
    let node = Node::installed(OLD);
    node.run("install --remove vlan").ok();
    node.run("originals vlan --discard")
        .fails("no-original")
        .says("is our own vlan, kept for `rollback`");
}

#[test]
fn a_rollback_goes_on_without_what_was_discarded() {
    let node = used_node();
    node.install(OLD, "--no-conflist").ok();
    node.install(OLD, "--no-conflist=false --remove multicall")
        .ok();
    node.run("originals multicall --discard").ok();
    node.run("originals 10-flannel.conf --discard").ok();
    node.run("install --remove multicall").changed(false);

    node.run("rollback")
        .warns("discarded")
        .says("bin/multicall does not come back")
        .says("10-flannel.conf does not come back");
    node.run("status").ok();
}

#[test]
#[ignore = "slow"]
fn after_a_kill_at_any_step_a_restore_brings_back_the_whole_original_or_nothing() {
    let faults = [
        "kill@discard#1",
        "kill@discard#2",
        "kill@discard-bytes#1",
        "kill@discard-bytes#2",
        "",
    ];
    in_parallel(&faults, |fault| {
        let node = node_with_two_versions();
        let ran = Ran::of(
            node.with_checkpoints("originals vlan --discard")
                .env("CHECKPOINT", fault),
        );
        assert_eq!(ran.code, fault.is_empty().then_some(0), "{fault}");

        node.run("status").ok();
        node.run("uninstall --restore").ok();
        let expected = (*fault == "kill@discard#1").then_some(FIRST);
        assert_eq!(
            read_if_there(node.bin("vlan")).as_deref(),
            expected,
            "{fault}"
        );
        assert_eq!(read(node.bin("portmap")), "their portmap");

        // No bytes stay behind that `originals` does not list.
        node.run("originals vlan --discard");
        assert!(!node.has_saved(FIRST) && !node.has_saved(LATER), "{fault}");
        if fault.is_empty() {
            node.run("history").says("discarded the saved");
        }
    });
}

#[test]
#[ignore = "slow"]
fn an_unfinished_change_is_finished_before_its_original_goes() {
    let node = node_with_two_versions();
    Ran::of(
        node.with_checkpoints("uninstall --restore")
            .env("CHECKPOINT", "kill@intent-recorded"),
    )
    .was_killed("a restore");
    node.run("originals vlan --discard")
        .ok()
        .says("finished an interrupted");
    assert_eq!(read(node.bin("vlan")), FIRST);
}
