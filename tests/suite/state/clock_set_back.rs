//! Tests of a node whose clock was set back. They simulate it with a state dir whose times lie in
//! the future.

use std::fs::File;
use std::time::{Duration, SystemTime};

use serde_json::{Value, json};

use crate::support::*;

const DAY: u64 = 24 * 3600;

fn now() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs()
}

/// Dates each original a day later. With `by_earlier_release`, it has no `order` either.
fn postdate_originals(node: &Node, by_earlier_release: bool) {
    let entries = walk(&node.state("originals")).into_iter();
    for (path, metadata) in entries.filter(|(path, _)| path.extension() == Some("json".as_ref())) {
        let Ok(mut item) = serde_json::from_str::<Value>(&read(&path)) else {
            continue;
        };
        let (Some(time), Some(order)) = (item["time"].as_u64(), item["order"].as_u64()) else {
            continue;
        };
        item["time"] = json!(time + DAY);
        item["order"] = json!(order + DAY * 1_000_000);
        if by_earlier_release {
            item.as_object_mut().unwrap().remove("order");
        }
        put(&path, item.to_string());
        let written = metadata.modified().unwrap() + Duration::from_secs(DAY);
        File::open(&path).unwrap().set_modified(written).unwrap();
    }
}

#[test]
fn the_newest_original_is_kept_when_the_budget_is_used_up() {
    for by_earlier_release in [false, true] {
        let node = Node::installed(OLD);
        let drift = |name: &str| {
            let file = File::options().write(true).open(node.bin(name)).unwrap();
            file.set_len(130 << 20).unwrap();
        };
        drift("vlan");
        node.run("install").ok();
        postdate_originals(&node, by_earlier_release);

        drift("portmap");
        node.run("install").warns("not-saved");
        assert_eq!(
            node.run("originals").each("originals", "path"),
            [format!("/{BIN}/portmap")]
        );
    }
}

#[test]
fn versions_of_a_file_are_listed_in_the_order_in_which_they_were_saved() {
    let node = Node::installed(OLD);
    let (older, newer) = (plugin("bridge", "v0.0.1"), plugin("bridge", "v0.0.2"));
    node.install(OLD, "--if-missing bridge").ok();
    put(node.bin("bridge"), &older);
    node.install(OLD, "--if-missing=").ok();
    postdate_originals(&node, false);
    put(node.bin("bridge"), &newer);
    node.run("install").ok();

    let listed = node.run("originals").ok();
    assert_eq!(
        listed.each("originals", "sha256"),
        [sha256(&older), sha256(&newer)]
    );
    assert_eq!(node.run("originals bridge").ok().json["content"], older);
}

#[test]
fn the_history_keeps_its_order_and_folds_no_repeat_across_the_step() {
    let node = Node::installed(OLD);
    let line = |time: u64, summary: &str| {
        let event = json!({
            "time": time, "last_time": time, "count": 1,
            "kind": "repair", "generation": 1, "cause": "watch", "summary": summary,
        });
        format!("{event}\n")
    };
    let lines = [
        line(DAY, "a"),
        line(5, "b"),
        line(6, "b"),
        line(DAY + 1, "a"),
    ];
    put(node.state("history.jsonl"), lines.concat());

    assert_eq!(
        node.run("history").ok().each("events", "summary"),
        ["a", "b", "a"]
    );
    let text = node.command("history").output().unwrap().stdout;
    assert!(
        String::from_utf8(text)
            .unwrap()
            .contains("the clock was set back")
    );
}

#[test]
fn a_dead_watchers_contest_does_not_last_until_the_clock_catches_up() {
    let node = Node::installed(OLD);
    for (until, is_shown) in [(now() + 120, true), (now() + DAY, false)] {
        let contests = json!([{
            "path": "/opt/cni/bin/bridge", "difference": "removed", "rival": "a test", "until": until,
        }]);
        put(node.state("contests.json"), contests.to_string());
        assert_eq!(
            node.run("status")
                .each("files", "state")
                .contains(&"contested"),
            is_shown
        );
    }
}
