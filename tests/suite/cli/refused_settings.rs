//! `status` and `doctor` show that the latest settings were refused, for as long as that holds.

use serde_json::Value;

use crate::support::*;

fn installed() -> Node {
    let node = Node::installed(OLD);
    node.start_flanneld();
    node
}

/// Both commands must agree, and neither may call the node broken for it.
#[track_caller]
fn refused(node: &Node) -> Option<String> {
    let [status, doctor] = ["status", "doctor"].map(|command| node.run(command).ok().json);
    assert_eq!(status["refused"], doctor["refused"]);
    for command in ["status", "doctor"] {
        let text = Ran::of(&mut node.command(command)).ok().stdout;
        assert_eq!(text.contains("Refused:"), !status["refused"].is_null());
    }
    status["refused"].as_str().map(str::to_owned)
}

#[test]
fn a_refusal_shows_until_settings_are_applied_even_by_a_run_that_changes_nothing() {
    let node = installed();
    let bad = format!("install {}", node.with_config("{"));
    node.run(&format!("{bad} --dry-run")).exits(1);
    assert_eq!(refused(&node), None);

    let (same, newer) = (release(OLD), release(NEW));
    for (flags, cure, changes) in [
        ("", format!("install {same}"), false),
        ("--keep-last-good", format!("install {same}"), false),
        ("", format!("install {newer}"), true),
        ("", "rollback".into(), true),
    ] {
        node.run(&format!("{bad} {flags}"));
        node.run(&format!("{cure} --dry-run")).ok();
        assert!(refused(&node).unwrap().starts_with("invalid-config: "));
        node.run(&cure).changed(changes);
        assert_eq!(refused(&node), None, "{cure}");
    }
}

#[test]
fn a_refused_rollback_is_no_refusal_of_the_settings() {
    let node = installed();
    node.run("rollback").fails("no-previous-generation");
    assert_eq!(refused(&node), None);
}

#[test]
fn a_refusal_outlasts_the_watchers_repairs_and_ends_when_the_settings_go_back() {
    let node = installed();
    let good = conflist("cbr0", "0.3.1", &["flannel"]);
    let watcher = node.watch(&format!("--keep-last-good {}", node.with_config(&good)));
    let shown = || node.run("status").json["refused"].clone();

    node.with_config("{");
    eventually("the refusal shows", || shown().is_string());
    std::fs::remove_file(node.bin("bridge")).unwrap();
    eventually("the plugin is back", || node.bin("bridge").exists());
    assert!(shown().is_string());

    node.with_config(&good);
    eventually("the refusal is gone", || shown() == Value::Null);
    watcher.stop();
}

#[test]
fn a_refusal_shows_no_value_of_a_variable() {
    let node = installed();
    let template = node.with_config(conflist("cbr0", "1.0.0", &["${V}"]));
    node.run(&format!("install {template} --var V=hunter2"))
        .exits(1);
    for text in [refused(&node).unwrap(), read(node.state("refusal.json"))] {
        assert!(!text.contains("hunter2"), "{text}");
    }
}

#[test]
fn a_note_that_is_damaged_or_that_an_earlier_release_left_behind_is_not_shown() {
    let node = installed();
    node.run(&format!("install {}", node.with_config("{")))
        .exits(1);
    let note = read(node.state("refusal.json"));
    node.install(NEW, "").ok();
    for left in [&note, "{"] {
        put(node.state("refusal.json"), left);
        assert_eq!(refused(&node), None);
    }
}

#[test]
fn an_open_probation_and_a_held_rollout_show_and_change_no_exit_status() {
    let node = installed();
    let peer = r#"{"range": "10.244.2.0/24", "node": "192.0.2.3", "reach": {"small": true, "full": true, "node": true}}"#;
    for (silent, words) in [
        ("", "a probation is open"),
        (peer, "are silent: 10.244.2.0/24 on 192.0.2.3"),
    ] {
        let probation = format!(r#"{{"baseline": [{peer}], "silent": [{silent}]}}"#);
        put(node.state("probation.json"), probation);
        for command in ["status", "doctor"] {
            let ran = node.run(command).ok().says(words);
            assert_eq!(ran.json["held"], !silent.is_empty());
            Ran::of(&mut node.command(command)).ok().says(words);
        }
    }
}
