//! Tests of `history`, and of the dates that `status` shows.

use std::fs;

use serde_json::json;

use crate::support::*;

fn kinds(node: &Node) -> String {
    node.run("history").ok().each("events", "kind").join(" ")
}

#[test]
fn each_change_repair_and_refusal_is_there_with_its_command() {
    let node = Node::new();
    assert_eq!(kinds(&node), "");
    node.run("rollback").fails("no-previous-generation");
    assert!(!node.state("").exists());

    node.install(OLD, "").ok();
    node.install(NEW, "").ok();
    let before = node.stamps();
    node.install(NEW, "").changed(false);
    node.run("install --only nothing --dry-run")
        .fails("missing-plugin");
    node.run("history").ok();
    assert_eq!(node.stamps(), before);

    fs::remove_file(node.bin("bridge")).unwrap();
    node.run("install").changed(true);
    node.run("install --only nothing").fails("missing-plugin");
    node.run("rollback --force").ok();
    assert_eq!(kinds(&node), "change change repair refusal change");

    let history = node.run("history").ok();
    let (causes, summaries) = (
        history.each("events", "cause"),
        history.each("events", "summary"),
    );
    assert!(
        causes[1].contains("--plugins-version=v0.2.0") && causes[4].starts_with("rollback --force"),
        "{causes:?}"
    );
    assert_eq!(
        summaries[1..3],
        [
            "plugins v0.1.0 -> v0.2.0",
            "create /opt/cni/bin/bridge (missing)"
        ]
    );
    assert!(summaries[3].starts_with("missing-plugin: --only names nothing"));

    let status = node.run("status").ok().json;
    assert_eq!(status["last_change"], "plugins v0.2.0 -> v0.1.0");
    let since = humantime::parse_rfc3339(status["since"].as_str().unwrap()).unwrap();
    let time_of =
        |index: usize| humantime::parse_rfc3339(history.each("events", "time")[index]).unwrap();
    assert!(time_of(3) <= since && since <= time_of(4));
}

#[test]
fn it_holds_no_credential_and_no_content_of_a_config() {
    let node = Node::new();
    let server = Server::files(node.outside("mirror").as_ref());
    let mirror = server.url.replace("://", "://user:s3cret@") + "?token=s3cret";
    let config = node
        .with_config(conflist("n", "1.0.0", &["bridge"]).replace("}]", r#","s3cret":"${KEY}"}]"#));
    for key in ["s3cret", "s3cret,s3cret"] {
        node.run(&format!(
            "install --plugins-version {OLD} --mirror {mirror} {config} --var KEY={key}"
        ))
        .changed(true);
    }
    for slip in [
        "--mirror s3cret:s3cret@host",
        "--plugin a=https://u:s3cret@host/a",
        "--conflist {\"s3cret\":1}",
    ] {
        assert!(
            !node
                .run(&format!("install {slip}"))
                .fails("settings")
                .stderr
                .contains("s3cret")
        );
    }

    assert_eq!(kinds(&node), "change change refusal refusal refusal");
    assert!(!read(node.state("history.jsonl")).contains("s3cret"));
    assert_eq!(
        node.run("status").ok().json["last_change"],
        "10-flannel.conflist changed"
    );
}

#[test]
fn the_watcher_notes_why_it_acted_and_counts_a_repeated_repair() {
    let node = Node::new();
    let config = node.with_config(conflist("n", "1.0.0", &["bridge"]));
    let _watcher = node.watch(&format!("{} {config} --keep-last-good", release(OLD)));
    for _ in 0..3 {
        fs::remove_file(node.bin("bridge")).unwrap();
        eventually("it is repaired", || node.bin("bridge").exists());
    }
    node.with_config("{");
    eventually("the refusal is noted", || {
        kinds(&node) == "change repair refusal"
    });

    let history = node.run("history").ok();
    assert_eq!(
        history.each("events", "cause"),
        ["watch: started", "watch", "watch: an input file changed"]
    );
    assert_eq!(history.json["events"][1]["count"], 3);
}

#[test]
fn it_is_bounded_and_no_flood_of_repairs_pushes_a_change_out() {
    let node = Node::installed(OLD);
    let mut lines = read(node.state("history.jsonl"));
    for time in 0..3000 {
        let summary = format!("file {time}");
        let repair = json!({"time": time, "last_time": time, "count": 1, "kind": "repair", "cause": "watch", "summary": summary});
        lines += &format!("{repair}\n");
    }
    assert!(lines.len() > 256 << 10);
    put(node.state("history.jsonl"), lines);

    node.install(NEW, "").ok();
    assert!(fs::metadata(node.state("history.jsonl")).unwrap().len() < 40_000);
    assert!(kinds(&node).starts_with("change repair") && kinds(&node).ends_with("repair change"));
    node.run("history").says("file 2999");
}

#[test]
fn damage_to_it_harms_nothing_else() {
    let node = Node::installed(OLD);
    let whole = read(node.state("history.jsonl"));
    for torn in [&whole[..40], "\0\0\0\0"] {
        put(node.state("history.jsonl"), format!("{whole}{torn}"));
        fs::remove_file(node.bin("bridge")).unwrap();
        node.run("install").changed(true);
        assert_eq!(kinds(&node), "change repair");
    }

    fs::remove_file(node.state("history.jsonl")).unwrap();
    fs::create_dir(node.state("history.jsonl")).unwrap();
    node.install(NEW, "")
        .changed(true)
        .says("not in the history");
    node.run("status").ok();
}

#[test]
#[ignore = "slow"]
fn a_recovery_is_there() {
    let node = Node::installed(OLD);
    Ran::of(
        node.with_checkpoints(&format!("install {}", release(NEW)))
            .env("CHECKPOINT", "kill@rename#1"),
    )
    .was_killed("rename");
    node.run("install").ok();
    assert_eq!(kinds(&node), "change recovery");
    let recovery = &node.run("history").json["events"][1];
    let summary = recovery["summary"].as_str().unwrap();
    assert!(
        summary.starts_with(
            "finished an interrupted install (plugins v0.1.0 -> v0.2.0, by install --"
        ),
        "{summary}"
    );
    assert_eq!(recovery["generation"], 2);
}
