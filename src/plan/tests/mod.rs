//! The planner on a node that exists only in memory.

mod sequences;

use super::goal::Goal;
use crate::analysis::survey::FileState;
use crate::error::Kind;
use crate::model::claim::BackupKind;
use crate::model::names::base_name;
use crate::model::step::Action;
use crate::tests::Memory;
use crate::tests::samples::{self, Install, OURS, conflist, path_of};

const STALE: &str = r#"{"name": "old", "type": "bridge"}"#;

fn install(release: &str, version: &str) -> Install {
    samples::install(release, &["bridge", "loopback"])
        .conflist(OURS, &conflist("net", version, &["bridge"]))
}

fn installed() -> Memory {
    let mut node = Memory::new();
    node.run(install("new", "1.1.0")).unwrap();
    node
}

fn order(plan: &super::Plan) -> Vec<String> {
    plan.steps()
        .map(|step| format!("{} {}", step.action, base_name(&step.path)))
        .collect()
}

#[test]
fn plugins_come_before_the_config_and_retiring_comes_last() {
    let mut node = Memory::new();
    node.write("05-old.conf", STALE);
    let expected = [
        "create bridge",
        "create loopback",
        &format!("create {OURS}"),
        "retire 05-old.conf",
    ];
    assert_eq!(
        order(&node.plan(install("new", "1.1.0")).unwrap()),
        expected
    );
}

#[test]
fn in_a_downgrade_the_config_goes_first() {
    let plan = installed().plan(install("old", "1.0.0")).unwrap();
    assert_eq!(
        order(&plan),
        [
            &format!("replace {OURS}"),
            "replace bridge",
            "replace loopback"
        ]
    );
}

#[test]
fn a_config_that_the_plugins_do_not_support_is_refused() {
    assert_eq!(
        installed().plan(install("old", "1.1.0")).unwrap_err().kind,
        Kind::UnsupportedCniVersion
    );
}

#[test]
fn drift_is_a_later_version_and_never_an_original() {
    let mut node = installed();
    node.write("bridge", "theirs");
    let plan = node.plan(Goal::Repair).unwrap();
    assert!(plan.is_repair && plan.drift[&path_of("bridge")] == FileState::Modified);
    assert_eq!(
        plan.steps().map(|step| step.backup).collect::<Vec<_>>(),
        [Some(BackupKind::Later)]
    );
}

#[test]
fn a_file_that_cannot_be_read_is_neither_absent_nor_broken() {
    let mut node = installed();
    node.write("00-multus.conf", "");
    node.write("05-old.conf", STALE);
    node.fail_to_read("00-multus.conf");
    node.fail_to_read("bridge");
    let plan = node.plan(Goal::Repair).unwrap();
    assert_eq!((order(&plan), plan.refusals.len()), (Vec::new(), 1));
    assert_eq!(
        node.plan(install("newer", "1.1.0")).unwrap_err(),
        node.errors[&path_of("bridge")]
    );
}

#[test]
fn an_unlistable_conf_dir_refuses_new_plugins() {
    let mut node = installed();
    node.fail_to_read("/etc/cni/net.d");
    let error = node
        .plan(samples::install("old", &["bridge", "loopback"]))
        .unwrap_err();
    assert!(
        error
            .to_string()
            .contains("whether the config in use can run"),
        "{error}"
    );
}

#[test]
fn a_needed_plugin_stays_guarded_when_the_source_lacks_it() {
    let mut node = installed();
    let config = conflist("net", "1.1.0", &["bridge"]);
    node.run(samples::install("new", &["tap"]).conflist(OURS, &config))
        .unwrap();
    node.delete("bridge");
    assert_eq!(order(&node.plan(Goal::Repair).unwrap()), ["create bridge"]);
}

#[test]
fn a_stale_config_stays_while_ours_is_held_away() {
    let mut node = installed();
    node.delete(OURS);
    node.write("05-old.conf", STALE);
    node.held.insert(path_of(OURS));
    assert!(
        node.plan(Goal::Repair)
            .unwrap()
            .steps()
            .all(|step| step.action != Action::Retire)
    );
}
