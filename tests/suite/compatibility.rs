//! What every later release must keep: the listed JSON, and state dirs that released versions
//! wrote.

use std::fs;
use std::os::unix::fs::symlink;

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
    ];
    let printed: Vec<String> = runs
        .iter()
        .flat_map(|args| fields(&node.run(args).json, ""))
        .collect();
    // This list is empty on a node that has no live network.
    let mut expected = listed_fields();
    expected.retain(|field| *field != "measured.passed");
    for field in expected {
        assert!(
            printed.iter().any(|printed| printed == field),
            "{field} is never printed"
        );
    }
}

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

#[test]
#[ignore = "writes a new fixture: FIXTURE=DIR cargo test -- --ignored write_fixture"]
fn write_fixture() {
    let node = Node::new();
    put(node.bin("bridge"), plugin("bridge", "v0.0.1"));
    chmod(node.bin("bridge"), 0o750);
    symlink("multicall", node.bin("host-local")).unwrap();
    put(node.conf("10-flannel.conf"), single("old", "bridge"));
    let mirror = format!("--mirror {}", Server::files(&node.mirror).url);
    node.install(OLD, &mirror).ok();
    put(node.bin("istio-cni"), plugin("istio-cni", NEW));
    put(node.bin("portmap"), "a later foreign version");
    node.edit_chain(|chain| chain.push(json!({"type": "istio-cni"})));
    let mut upgrade = node.command(&format!(
        "install {} {mirror} --conflist /dev/stdin",
        release(NEW)
    ));
    Ran::of(
        upgrade.stdin(
            fs::File::open(node.input("config", conflist("cbr0", "1.1.0", &["flannel", "tap"])))
                .unwrap(),
        ),
    )
    .ok();
    sh(&format!(
        "cp -r {} {}",
        node.state("").display(),
        std::env::var("FIXTURE").unwrap()
    ));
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
