//! Tests that very large input is either installed or refused at a stated limit.

use std::fs;

use serde_json::{Value, json};

use crate::support::*;

fn many(count: usize, item: impl Fn(usize) -> String) -> String {
    (0..count).map(item).collect()
}

fn config_with(name: &str, bulk: Value) -> String {
    json!({"name": name, "cniVersion": "1.0.0", "plugins": [{"type": "bridge", "x": bulk}]})
        .to_string()
}

fn routes(count: usize) -> Value {
    vec![json!({"dst": "10.1.0.0/24", "gw": "10.0.0.1"}); count].into()
}

#[test]
fn thousands_of_routes_and_variables_are_installed() {
    let node = Node::new();
    node.install(OLD, &node.with_config(config_with("n", routes(3000))))
        .ok();

    let template = config_with("n", many(5000, |n| format!("${{V{n}}}")).into());
    let values = many(5000, |n| format!("var.V{n} = '{n};'\n"));
    let settings = node.input("settings.toml", values);
    node.install(
        OLD,
        &format!("{} --config {settings}", node.with_config(template)),
    )
    .ok();
    assert!(read(node.conf(OURS)).contains("4998;4999;"));
}

#[test]
fn configs_past_a_limit_are_refused_alone_or_together() {
    let node = Node::installed(OLD);
    for (config, limit) in [
        (
            config_with("n", vec![0; 250_000].into()),
            "10,000 JSON values",
        ),
        (config_with("n", "x".repeat(600_000).into()), "512 KiB"),
        (conflist("n", "1.0.0", &["bridge"; 65]), "64 plugins"),
    ] {
        node.refuses(
            &format!("install {}", node.with_config(config)),
            "invalid-config",
            limit,
        );
    }

    let one = node.input("20-a.conflist", config_with("a", routes(2000)));
    let other = node.input("20-b.conflist", config_with("b", routes(2000)));
    for command in ["install", "check --offline"] {
        let args = format!("{command} {} --network {one},{other}", release(OLD));
        node.refuses(&args, "invalid-config", "20-b.conflist is past the limit");
    }

    put(
        node.root.join("vars"),
        many(10_001, |n| format!("V{n}=1\n")),
    );
    let args = format!("install --network {one} --vars-file /vars");
    node.refuses(&args, "invalid-config", "limit of 10000 variables");
}

#[test]
fn settings_past_a_limit_are_refused() {
    let node = Node::installed(OLD);
    let list = |key, items| format!("{key} = [{items}]");
    let sources = |count, more: &str| many(count, |n| source(&format!("s{n}"), "'x'", b"", more));
    for (settings, limit) in [
        ("#".repeat(129 << 10), "limit of 128 KiB"),
        (
            list("network", many(101, |n| format!("'{n}.conf',"))),
            "101 networks",
        ),
        (
            list("plugin", many(1001, |n| format!("'p{n}=x',"))),
            "1001 plugins",
        ),
        (
            list("skip", many(1000, |n| format!("'*{n}*',"))),
            "bytes of globs",
        ),
        (sources(101, ""), "101 sources"),
        (
            sources(50, &format!("only = '{}'", "?".repeat(100))),
            "bytes of globs",
        ),
    ] {
        let file = node.input("settings.toml", settings);
        node.refuses(&format!("install --config {file}"), "settings", limit);
    }
}

#[test]
fn a_record_that_holds_a_larger_config_still_serves() {
    let node = Node::new();
    node.install(OLD, &node.with_config(config_with("n", routes(1))))
        .ok();
    let large = config_with("n", routes(5000));
    let mut record: Value = serde_json::from_str(&read(node.state("record.json"))).unwrap();
    record["current"]["config"]["text"] = json!(large);
    record["current"]["config"]["sha256"] = json!(sha256(&large));
    put(node.state("record.json"), record.to_string());
    fs::remove_file(node.conf(OURS)).unwrap();

    node.run("install").changed(true);
    node.install(NEW, "").ok();
    node.run("rollback").ok();
    node.run("status").ok();
    assert_eq!(read(node.conf(OURS)), large);
}

#[test]
fn a_dry_run_does_not_compare_a_foreign_config_past_the_limit() {
    // It has our name, or is retired.
    for name in [OURS, "05-old.conflist"] {
        let node = Node::new();
        put(node.conf(name), config_with("n", vec![0; 240_000].into()));
        let ours = node.with_config(config_with("n", 1.into()));
        let install = format!("install {} {ours} --exclusive", release(OLD));

        let planned = node.run(&format!("{install} --dry-run")).ok();
        assert!(planned.stdout.len() < 10_000);
        planned.says("what is there now is too large to be compared");

        node.run(&install).ok();
        let planned = node.run("uninstall --restore --dry-run").ok();
        assert!(planned.stdout.len() < 10_000);
        planned.says("what comes back is too large to be compared");
    }
}

#[test]
fn a_dry_run_says_that_the_meaning_stays_only_if_it_has_compared() {
    let says_so = |node: &Node, args: &str| {
        let planned = Ran::of(&mut node.command(&format!("{args} --dry-run"))).ok();
        planned.stdout.contains("no change in meaning")
    };
    for theirs in [config_with("n", vec![0; 20_000].into()), "{".into()] {
        let node = Node::new();
        put(node.conf("05-old.conflist"), theirs);
        node.install(OLD, "--exclusive").ok();

        assert!(says_so(&node, "install --conflist-mode 0644"));
        assert!(!says_so(&node, "uninstall --restore"));
    }
}
