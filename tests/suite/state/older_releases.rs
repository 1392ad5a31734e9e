//! Tests that every state dir that a release wrote still opens, with nothing lost.
//! tests/fixtures/README.md describes the fixtures.
//!
//! The first tests run on each row of `FROZEN_NODES`. The others check what is special to one
//! fixture.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::PathBuf;

use serde_json::{Value, json};

use crate::support::live;
use crate::support::*;

/// What `status` says about a frozen node before any run.
#[derive(Clone, Copy, PartialEq)]
enum Found {
    InSync,
    Drifted,
    Interrupted,
}

/// Each node, what `status` finds, and how many of its originals a restore does and does not put
/// back.
#[rustfmt::skip]
const FROZEN_NODES: &[(&str, Found, usize, usize)] = {
    use Found::*;
    &[
        ("nodes-0.1.0/upgraded",                     InSync,      4, 3),
        ("nodes-0.1.0/upgrade-killed-among-renames", Interrupted, 4, 3),
        ("nodes-0.1.0/upgrade-killed-after-commit",  Interrupted, 4, 3),
        ("nodes-0.1.0/first-install-killed",         Interrupted, 4, 0),
        ("nodes-0.1.0/first-conflist",               InSync,      1, 0),
        ("nodes-0.1.0/newcomer-in-first",            InSync,      4, 1),
        ("nodes-0.2.0/upgraded",                     InSync,      5, 3),
        ("nodes-0.2.0/upgrade-killed-among-renames", Interrupted, 5, 3),
        ("nodes-0.2.0/upgrade-killed-after-commit",  Interrupted, 5, 3),
        ("nodes-0.2.0/first-install-killed",         Interrupted, 4, 0),
        ("nodes-0.2.0/first-conflist",               InSync,      1, 0),
        ("nodes-0.2.0/conflist-waiting-by-name",     InSync,      0, 0),
        ("nodes-0.3.0/upgraded",                     InSync,      6, 3),
        ("nodes-0.3.0/upgrade-killed-among-renames", Interrupted, 6, 3),
        ("nodes-0.3.0/upgrade-killed-after-commit",  Interrupted, 6, 3),
        ("nodes-0.3.0/first-install-killed",         Interrupted, 4, 0),
        ("nodes-0.4.0/upgraded",                     InSync,      6, 3),
        ("nodes-0.4.0/upgrade-killed-among-renames", Interrupted, 6, 3),
        ("nodes-0.4.0/upgrade-killed-after-commit",  Interrupted, 6, 3),
        ("nodes-0.4.0/first-install-killed",         Interrupted, 5, 0),
        ("nodes-mixed/network-dropped-by-upgrade",   InSync,      5, 1),
        ("nodes-mixed/network-dropped-by-uninstall", InSync,      3, 1),
        ("nodes-mixed/network-never-written",        Drifted,     4, 0),
        ("nodes-mixed/removed-plugin-given-back",    Drifted,     0, 0),
    ]
};

/// Runs `check` on a fresh copy of each frozen node.
fn on_each_node(check: impl Fn(&str, FrozenNode) + Sync) {
    in_parallel(FROZEN_NODES, |(name, ..)| {
        check(name, FrozenNode::open(name))
    });
}

/// Returns false for a node on which `uninstall` ran last, which has nothing to repair.
fn is_installed(name: &str) -> bool {
    !name.ends_with("-by-uninstall")
}

#[test]
fn every_frozen_node_has_a_row() {
    let mut frozen = Vec::new();
    for (path, _) in walk(&fixtures_dir()) {
        let name = path.strip_prefix(fixtures_dir()).unwrap().to_str().unwrap();
        if name.starts_with("nodes-") {
            frozen.extend(name.strip_suffix(".json").map(String::from));
        }
    }
    frozen.retain(|name| FROZEN_NODES.iter().all(|(row, ..)| row != name));
    assert_eq!(frozen, [] as [String; 0]);
}

#[test]
fn status_history_and_originals_read_each_node_with_no_write() {
    in_parallel(FROZEN_NODES, |(name, found, restorable, others)| {
        let node = FrozenNode::open(name).node;
        let before = node.stamps();

        let status = node.run("status");
        let problem = status.json["problem"].as_str().unwrap_or_default();
        assert_eq!(
            status.json["in_sync"],
            *found == Found::InSync,
            "{name}: {}",
            status.stdout
        );
        assert_eq!(
            problem.contains("interrupted"),
            *found == Found::Interrupted,
            "{name}"
        );
        assert!(!problem.contains("damaged"), "{name}: {problem}");
        node.run("history").ok();

        let originals = node.run("originals").ok();
        let listed = originals.json["originals"].as_array().unwrap();
        let count = |wanted: bool| {
            listed
                .iter()
                .filter(|original| original["restorable"] == wanted)
                .count()
        };
        assert_eq!(
            (count(true), count(false)),
            (*restorable, *others),
            "{name}"
        );
        assert_eq!(node.stamps(), before, "{name}");
    });
}

#[test]
fn each_node_is_recovered_repaired_rolled_back_and_restored() {
    on_each_node(|name, frozen| {
        let node = &frozen.node;
        if is_installed(name) {
            node.run("install").ok();
            assert_eq!(node.listing(), frozen.current, "{name}: recovered");
            assert_eq!(node.debris(), [] as [PathBuf; 0], "{name}");

            for path in node.run("status").ok().each("files", "path") {
                // A config that waits for its values is listed too, and is not there.
                let _ = fs::remove_file(node.root.join(path.trim_start_matches('/')));
            }
            assert_ne!(node.listing(), frozen.current, "{name}: damaged");
            node.run("install").changed(true);
            assert_eq!(node.listing(), frozen.current, "{name}: repaired");
        }

        if let Some(previous) = &frozen.previous {
            node.run("rollback").changed(true);
            assert_eq!(node.listing(), *previous, "{name}: rolled back");
        }
        node.run("uninstall --restore").ok();
        assert_eq!(node.listing(), frozen.pristine, "{name}: restored");
    });
}

#[test]
fn each_node_is_restored_exactly_by_the_first_run_on_it() {
    on_each_node(|name, frozen| {
        frozen.node.run("uninstall --restore").ok();
        assert_eq!(frozen.node.listing(), frozen.pristine, "{name}");
        assert_eq!(frozen.node.debris(), [] as [PathBuf; 0], "{name}");
    });
}

#[test]
fn a_plain_uninstall_gives_back_the_plugin_that_a_release_took_again() {
    for name in ["nodes-0.2.0/upgraded", "nodes-0.3.0/upgraded"] {
        let node = FrozenNode::open(name).node;
        node.run("uninstall").changed(true);
        assert_eq!(
            read(node.bin("portmap")),
            plugin("portmap", "v0.0.3"),
            "{name}"
        );
    }
}

#[test]
fn the_settings_that_0_4_0_remembered_stay_and_are_rolled_back() {
    let node = FrozenNode::open("nodes-0.4.0/upgraded").node;
    node.run("install").changed(false);
    node.run("status").ok().says("*podman*").says("--remove");
    node.run("rollback").changed(true);
    assert!(
        !node
            .run("status")
            .ok()
            .says("*podman*")
            .stdout
            .contains("--remove")
    );
}

#[test]
fn a_newcomer_that_0_1_0_kept_in_first_stays_saved_and_is_not_restored() {
    let node = FrozenNode::open("nodes-0.1.0/newcomer-in-first").node;
    let stale = r#"{"name": "stale", "cniVersion": "0.3.1", "type": "bridge"}"#;
    assert_eq!(node.copies_of(stale), ["originals/first"]);
    node.run("uninstall --restore").changed(true);
    assert!(node.has_saved(stale));
    let originals = node.run("originals").ok();
    assert_eq!(originals.json["originals"][0]["restorable"], false);
}

#[test]
fn a_run_asks_for_the_file_of_a_conflist_that_0_2_0_left_waiting() {
    let node = FrozenNode::open("nodes-0.2.0/conflist-waiting-by-name").node;
    put(node.root.join("run/vars"), "LINK=eth1");

    node.run("install")
        .warns("config-waiting")
        .says("name its file again");
    node.run("status")
        .exits(3)
        .says("by an `install` that names its file again");
    node.run("doctor")
        .says("with the node's usual settings, since the record has only the name of");

    let conflist = node.with_config(conflist("${LINK}", "1.0.0", &["bridge"]));
    node.run(&format!("install {conflist} --vars-file /run/vars"))
        .changed(true);
    node.run("status").ok();
}

#[test]
fn a_network_that_0_3_0_left_waiting_is_published_from_the_record() {
    let node = FrozenNode::open("nodes-0.3.0/upgraded").node;
    put(node.root.join("run/vars"), "LINK=eth1");
    node.run("install").changed(true);
    assert!(read(node.conf("30-waiting.conflist")).contains("eth1"));
}

#[test]
fn a_network_that_0_1_0_dropped_does_not_replace_the_saved_edit_of_it() {
    for name in ["upgrade", "uninstall"] {
        let node = FrozenNode::open(&format!("nodes-mixed/network-dropped-by-{name}")).node;
        let edit = r#"{"name": "edited", "cniVersion": "1.0.0", "plugins": [{"type": "bridge"}]}"#;
        node.run("uninstall --restore").changed(true);
        assert_eq!(node.copies_of(edit), ["originals/later"], "{name}");
    }
}

#[test]
fn a_generation_that_0_1_0_made_does_not_get_the_date_of_the_one_before() {
    let node = FrozenNode::open("nodes-mixed/network-dropped-by-upgrade").node;
    assert_eq!(node.run("status").ok().json["since"], Value::Null);
}

// The fixtures below are state dirs without their node.

#[test]
fn a_state_dir_of_format_1_serves_status_repair_rollback_and_restore() {
    let node = Node::of_fixture("format-1");
    let says = |name: &str, text: &str| assert!(read(node.bin(name)).contains(text), "{name}");
    assert_eq!(
        node.run("status").exits(3).each("files", "state"),
        ["missing"; 7]
    );
    put(node.bin("istio-cni"), plugin("istio-cni", NEW));
    node.run("install").changed(true);
    assert_eq!(node.run("status").ok().json["plugins_version"], "v0.2.0");
    assert_eq!(node.chain(), ["flannel", "tap", "istio-cni"]);
    says("bridge", "v0.2.0");

    node.run("rollback").ok();
    assert_eq!(node.chain(), ["flannel", "portmap", "istio-cni"]);
    says("bridge", "v0.1.0");

    node.run("uninstall --restore").ok();
    assert_eq!(names(node.bin("")), ["bridge", "host-local", "istio-cni"]);
    assert_eq!(names(node.conf("")), ["10-flannel.conf"]);
    says("bridge", "v0.0.1");
    assert!(node.files()[&format!("{BIN}/bridge")].contains(" 100750 "));
    assert_eq!(
        fs::read_link(node.bin("host-local")).unwrap().to_str(),
        Some("multicall")
    );
}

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
fn add_originals_of_0_2_0(node: &Node) {
    put(node.bin("portmap"), plugin("portmap", "v0.0.1"));
    chmod(node.bin("portmap"), 0o750);
    put(node.bin("extra"), plugin("extra", "v0.0.1"));
    symlink("multicall", node.bin("tap")).unwrap();
    put(node.conf("10-flannel.conf"), single("old", "bridge"));
    put(node.conf(STORAGE), conflist("theirs", "1.0.0", &["bridge"]));
}

fn node_of_0_2_0() -> Node {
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
fn the_record_history_and_originals_of_0_2_0_are_shown_with_no_write() {
    let node = node_of_0_2_0();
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
fn the_state_dir_of_0_2_0_serves_repair_rollback_and_restore() {
    let node = node_of_0_2_0();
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
    add_originals_of_0_2_0(&pristine);
    assert_eq!(node.files(), pristine.files());
    assert!(node.has_saved("a later foreign version"));
    node.run("history").ok().says("more v5.0.0 -> v6.0.0");
}

#[test]
#[ignore = "needs root"]
fn a_failed_verdict_of_0_2_0_holds_in_a_process_that_cannot_try() {
    let node = node_of_0_2_0();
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

const TEMPLATE: &str =
    r#"{"name": "${NAME}", "cniVersion": "1.0.0", "plugins": [{"type": "bridge"}]}"#;
const VARS_FILE: &str = "run/flannel/subnet.env";

fn with_template(node: &Node) -> String {
    format!("{} --vars-file /{VARS_FILE}", node.with_config(TEMPLATE))
}

#[test]
fn the_state_dir_of_0_3_0_keeps_removed_plugins_away_and_brings_them_back() {
    let node = Node::of_fixture("release-0.3.0");
    node.run("history").ok().says("dhcp, vlan kept away");

    put(node.bin("vlan"), "another installer's");
    node.run("install").changed(true);
    node.run("status").ok();
    assert!(!node.bin("vlan").exists() && !node.bin("dhcp").exists());
    assert_eq!(read(node.conf(OURS)), TEMPLATE.replace("${NAME}", "cbr0"));

    node.run("rollback").changed(true);
    assert_eq!(read(node.bin("vlan")), plugin("vlan", OLD));
    assert_eq!(read(node.bin("dhcp")), plugin("dhcp", "v0.0.1"));

    node.run("rollback").changed(true);
    node.run("uninstall --restore").changed(true);
    assert_eq!(read(node.bin("dhcp")), plugin("dhcp", "v0.0.1"));
}

#[test]
fn a_template_of_0_3_0_is_known_again_before_the_vars_file_is_back() {
    let node = Node::of_fixture("release-0.3.0");
    node.run("install").changed(true);
    // Only the template's path is new, so nothing waits.
    let ran = node.run(&format!("install {}", with_template(&node)));
    assert_eq!(
        ran.says("stay as they are").each("actions", "kind"),
        ["record"]
    );
}
