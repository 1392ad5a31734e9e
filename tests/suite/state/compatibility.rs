//! Tests of what every later release must keep: the documented JSON fields, and a state dir on
//! which the latest release can run. `older_releases.rs` tests the state dirs that releases wrote.

use std::fs;

use serde_json::{Value, json};

use crate::support::interface::{fields, listed_fields};
use crate::support::*;

#[test]
fn every_listed_json_field_is_printed() {
    let node = Node::installed(NEW);
    put(
        node.conf("99-fallback.conflist"),
        conflist("fallback", "1.0.0", &["bridge"]),
    );
    put(node.conf("05-old.conf"), single("old", "bridge"));
    let runs = [
        format!("install {}", release(OLD)),
        format!(
            "install --dry-run --conflist-mode 0644 {}",
            node.with_config(conflist("other", "1.0.0", &["bridge"]))
        ),
        "check --offline --only [".into(),
        "history".into(),
        "originals".into(),
        "originals 05-old.conf".into(),
        "status".into(),
        "doctor".into(),
        "install --only [".into(),
        format!("fetch --to copy {}", release(OLD)),
        "uninstall --restore".into(),
    ];
    let printed: Vec<String> = runs
        .iter()
        .flat_map(|args| fields(&node.run(args).json, ""))
        .collect();
    // These lists are empty on a node that has no live network, and no vulnerable plugin.
    let mut expected = listed_fields();
    expected.retain(|field| !["measured.passed", "plugins[].advisories"].contains(field));
    for field in expected {
        assert!(
            printed.iter().any(|printed| printed == field),
            "{field} is never printed"
        );
    }
}

#[test]
fn unknown_fields_are_kept_and_a_newer_format_is_refused_untouched() {
    let node = Node::installed(OLD);
    let record = || serde_json::from_str::<Value>(&read(node.state("record.json"))).unwrap();
    let places = [
        "",
        "/current",
        "/current/rules",
        "/current/config",
        "/current/plugins/bridge",
        "/current/archives/plugins",
    ];
    let mut newer = record();
    for place in places {
        newer.pointer_mut(place).unwrap()["later"] = json!({"n": 1.5});
    }
    put(node.state("record.json"), newer.to_string());
    node.install(OLD, "").changed(false);
    node.install(NEW, "").ok();
    node.run("rollback").ok();
    for place in places {
        assert_eq!(
            record().pointer(place).unwrap()["later"],
            json!({"n": 1.5}),
            "{place}"
        );
    }

    put(
        node.state("record.json"),
        r#"{"format": 2, "current": "anything"}"#,
    );
    let before = node.stamps();
    for command in [
        "install --keep-last-good",
        "watch",
        "status",
        "rollback",
        "uninstall",
    ] {
        node.run(command).fails("newer-format");
    }
    assert_eq!(node.stamps(), before);
}

/// `kubectl rollout undo` starts the old image on the node as the new one left it.
#[test]
#[ignore = "needs release 0.3.0"]
fn release_0_3_0_installs_watches_and_restores_a_node_that_we_wrote() {
    let releases = std::env::var("CNI_RELEASES")
        .expect("set CNI_RELEASES to the directory that scripts/build-released prints");
    let (released, ours) = (
        format!("{releases}/0.3.0/cni-installer"),
        binary_under_test(),
    );

    let cases = [("", &released), ("", &ours), ("kill@rename#3", &released)];
    in_parallel(&cases, |(fault, restorer)| {
        let prepared = Situation::Repair.prepare();
        let node = &prepared.node;
        let at = format!("{fault} {restorer}");
        node.run("install").changed(true);

        // This upgrade gives the record most of its optional parts.
        let storage = conflist("storage", "1.0.0", &["bridge"]);
        let waiting = conflist("${NAME}", "1.0.0", &["bridge"]);
        let upgrade = format!(
            "{} --remove multicall --network {} --network {} --vars-file /run/vars",
            install_new(node),
            node.input("20-storage.conflist", &storage),
            node.input("30-waiting.conflist", waiting),
        );
        let ran = Ran::of(node.with_checkpoints(&upgrade).env("CHECKPOINT", fault));
        assert_eq!(ran.code, fault.is_empty().then_some(0), "{at}: {ran:?}");

        let files = node.files();
        node.run_with(&released, &upgrade).ok();
        assert_eq!(node.files() == files, fault.is_empty(), "{at}");
        node.run_with(&released, "status").ok();
        assert!(node.has(NEW) && !node.bin("multicall").exists(), "{at}");

        let watch = upgrade.replacen("install", "watch", 1);
        let watcher = Watcher::start(&mut node.command_of(&released, &watch));
        put(node.root.join("run/vars"), "NAME=waiting");
        eventually(
            "the released watcher has published the waiting configs",
            || node.conf("30-waiting.conflist").exists() && node.run("status").code == Some(0),
        );
        assert_eq!(node.chain(), ["flannel", "tap", "istio-cni"], "{at}");

        eventually(
            "the released watcher has removed its staging directories",
            || {
                let mut names = names(node.bin("")).into_iter().chain(names(node.conf("")));
                !names.any(|name| name.starts_with(".cni-installer"))
            },
        );
        let upgraded = node.files();
        put(node.bin("tap"), "drift");
        fs::remove_file(node.conf("20-storage.conflist")).unwrap();
        eventually("the released watcher has repaired the node", || {
            node.has(NEW) && node.conf("20-storage.conflist").exists()
        });
        watcher.stop();
        assert_eq!(node.files(), upgraded, "{at}");

        node.run_with(&released, &install_old(node)).changed(true);
        assert!(node.has(OLD), "{at}");

        node.run_with(restorer, "uninstall --restore").ok();
        assert_eq!(node.files(), prepared.pristine, "{at}");
        assert!(prepared.lost().is_empty(), "{at}: {:?}", prepared.lost());
    });
}
