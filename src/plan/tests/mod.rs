//! The planner on a node that exists only in memory.

mod node;
mod sequences;

use std::path::Path;

use node::{Memory, conflist, declare};

use super::goal::Goal;
use crate::analysis::survey::FileState;
use crate::error::{Error, Kind};
use crate::model::claim::BackupKind;
use crate::model::step::Action;
use crate::snapshot::config_file::Reading;

const OURS: &str = "/conf/10-ours.conflist";
const STALE: &str = r#"{"name": "old", "type": "bridge"}"#;

fn install(release: &str, version: &str) -> Goal {
    declare(
        release,
        &["bridge", "loopback"],
        Some(("10-ours.conflist", conflist("net", version, &["bridge"]))),
        |_| {},
    )
}

fn installed() -> Memory {
    let mut node = Memory::default();
    node.run(&install("new", "1.1.0")).unwrap();
    node
}

fn read_error() -> Error {
    Error::io(
        "read",
        Path::new("/a/file"),
        &nix::errno::Errno::EMFILE.into(),
    )
}

fn order(plan: &super::Plan) -> Vec<String> {
    plan.steps()
        .map(|step| format!("{} {}", step.action, step.path.display()))
        .collect()
}

#[test]
fn plugins_come_before_the_config_and_retiring_comes_last() {
    let mut node = Memory::default();
    node.write("/conf/05-old.conf", STALE);
    let expected = [
        "create /bin/bridge",
        "create /bin/loopback",
        &format!("create {OURS}"),
        "retire /conf/05-old.conf",
    ];
    assert_eq!(
        order(&node.plan(&install("new", "1.1.0")).unwrap()),
        expected
    );
}

#[test]
fn in_a_downgrade_the_config_goes_first() {
    let plan = installed().plan(&install("old", "1.0.0")).unwrap();
    assert_eq!(
        order(&plan),
        [
            &format!("replace {OURS}"),
            "replace /bin/bridge",
            "replace /bin/loopback"
        ]
    );
}

#[test]
fn a_config_that_the_plugins_do_not_support_is_refused() {
    assert_eq!(
        installed().plan(&install("old", "1.1.0")).unwrap_err().kind,
        Kind::UnsupportedCniVersion
    );
}

#[test]
fn drift_is_a_later_version_and_never_an_original() {
    let mut node = installed();
    node.write("/bin/bridge", "theirs");
    let plan = node.plan(&Goal::Repair).unwrap();
    assert!(plan.is_repair && plan.drift[Path::new("/bin/bridge")] == FileState::Modified);
    assert_eq!(
        plan.steps().map(|step| step.backup).collect::<Vec<_>>(),
        [Some(BackupKind::Later)]
    );
}

#[test]
fn a_file_that_cannot_be_read_is_neither_absent_nor_broken() {
    let mut node = installed();
    node.write("/conf/00-multus.conf", "");
    node.write("/conf/05-old.conf", STALE);
    node.distort = |seen| {
        seen.configs
            .get_mut(Path::new("/conf/00-multus.conf"))
            .unwrap()
            .reading = Reading::Unreadable(read_error());
        seen.entries.insert("/bin/bridge".into(), Err(read_error()));
    };
    let plan = node.plan(&Goal::Repair).unwrap();
    assert_eq!((order(&plan), plan.refusals.len()), (Vec::new(), 1));
    assert_eq!(
        node.plan(&install("newer", "1.1.0")).unwrap_err(),
        read_error()
    );
}

#[test]
fn an_unlistable_conf_dir_refuses_new_plugins() {
    let mut node = installed();
    node.distort = |seen| seen.unlisted = Some(read_error());
    let error = node
        .plan(&declare("old", &["bridge", "loopback"], None, |_| {}))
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
    let config = Some(("10-ours.conflist", conflist("net", "1.1.0", &["bridge"])));
    node.run(&declare("new", &["tap"], config, |_| {})).unwrap();
    node.delete("/bin/bridge");
    assert_eq!(
        order(&node.plan(&Goal::Repair).unwrap()),
        ["create /bin/bridge"]
    );
}

#[test]
fn a_stale_config_stays_while_ours_is_held_away() {
    let mut node = installed();
    node.delete(OURS);
    node.write("/conf/05-old.conf", STALE);
    node.held.insert(OURS.into());
    assert!(
        node.plan(&Goal::Repair)
            .unwrap()
            .steps()
            .all(|step| step.action != Action::Retire)
    );
}
