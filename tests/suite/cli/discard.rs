//! `originals PATH --discard`.

use crate::support::*;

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
        .find(|it| sha256(it)[..1] == sha256(FIRST)[..1])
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
#[ignore = "needs the checkpoints feature"]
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
            node.command("originals vlan --discard")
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
#[ignore = "needs the checkpoints feature"]
fn an_unfinished_change_is_finished_before_its_original_goes() {
    let node = node_with_two_versions();
    Ran::of(
        node.command("uninstall --restore")
            .env("CHECKPOINT", "kill@intent-recorded"),
    )
    .was_killed("a restore");
    node.run("originals vlan --discard")
        .ok()
        .says("finished an interrupted");
    assert_eq!(read(node.bin("vlan")), FIRST);
}
