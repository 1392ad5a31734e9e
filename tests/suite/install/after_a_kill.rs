//! Tests of what the next run does and says after a run was killed.

use std::fs;

use crate::support::mounts::Mount;
use crate::support::*;

fn kill(node: &Node, args: &str, at: &str) {
    Ran::of(
        node.with_checkpoints(args)
            .env("CHECKPOINT", format!("kill@{at}")),
    )
    .was_killed(at);
}

#[test]
#[ignore = "needs root"]
fn a_restore_that_cannot_be_finished_keeps_the_originals() {
    let node = used_node();
    let before = node.files();
    node.install(OLD, "").ok();
    node.run("uninstall").ok();
    kill(&node, "uninstall --restore", "rename#1");

    let read_only = Mount::over_itself(&node.conf(""), "ro");
    node.run("uninstall --restore").fails("read-only");
    drop(read_only);
    node.run("uninstall --restore").changed(true);
    assert_eq!(node.files(), before);
}

#[test]
#[ignore = "slow"]
fn a_rollback_after_a_killed_first_install_says_that_it_finished_it() {
    let node = Node::new();
    kill(&node, &format!("install {}", release(OLD)), "rename#2");
    let ran = node
        .run("rollback")
        .fails("no-previous-generation")
        .says("finished an interrupted install");
    assert!(node.has(OLD) && !ran.stderr.contains("nothing was changed"));
}

#[test]
#[ignore = "slow"]
fn an_uninstall_is_not_finished_under_pods_that_started_since() {
    let node = Node::installed(OLD);
    let before = node.files();
    kill(&node, "uninstall", "intent-recorded");
    put(
        node.root.join("var/lib/cni/networks/cbr0/10.244.0.2"),
        "a pod",
    );
    node.run("install")
        .warns("recovered")
        .says("undid an interrupted uninstall");
    assert_eq!(node.files(), before);
}

#[test]
#[ignore = "slow"]
fn a_killed_first_install_leaves_nothing_in_directories_that_no_record_names() {
    let node = Node::new();
    kill(
        &node,
        &format!("install {} --bin-dir /b --conf-dir /c", release(OLD)),
        "staged",
    );
    assert!(!node.debris().is_empty());
    node.run("uninstall --restore").ok();
    assert_eq!(node.debris(), [] as [std::path::PathBuf; 0]);
}

#[test]
#[ignore = "slow"]
fn two_state_dirs_leave_each_others_staged_files_alone() {
    let node = Node::new();
    let mut run = Process::start(
        node.with_checkpoints(&format!("install {}", release(OLD)))
            .env("CHECKPOINT", "stop@staged"),
    );
    run.until_stopped();
    node.install(NEW, "--state-dir /other --only tap --no-conflist")
        .ok();
    run.signal(nix::sys::signal::SIGCONT);
    assert_eq!(run.exit_code(), Some(0));
    assert!(node.has(OLD) && node.chain() == ["flannel", "portmap"]);
}

#[test]
#[ignore = "needs root"]
fn a_dry_run_needs_no_exec_in_its_temporary_folder() {
    let node = Node::new();
    let temp = std::path::PathBuf::from(node.outside("temp"));
    let _noexec = Mount::new("-t tmpfs -o noexec tmpfs", &temp);
    let dry = |config: &str| {
        let config = node.with_config(conflist("n", config, &["bridge"]));
        Ran::of(
            node.command(&format!(
                "install {} {config} --dry-run --output json",
                release(OLD)
            ))
            .env("TMPDIR", &temp),
        )
    };
    dry("1.1.0").fails("unsupported-cni-version");
    let planned = dry("1.0.0").ok();
    let done = node
        .install(OLD, &node.with_config(conflist("n", "1.0.0", &["bridge"])))
        .ok();
    assert_eq!(
        [&planned.json["actions"], &planned.json["warnings"]],
        [&done.json["actions"], &done.json["warnings"]]
    );
}

#[test]
fn a_dry_run_copes_with_one_name_in_two_bin_dirs() {
    let node = used_node();
    node.install(OLD, "").ok();
    let planned = node.install(NEW, "--bin-dir /new --prune --dry-run").ok();
    assert_eq!(
        planned.json["actions"],
        node.install(NEW, "--bin-dir /new --prune").ok().json["actions"]
    );
}

#[test]
fn force_leaves_a_damaged_original_where_it_can_be_put_right() {
    let node = used_node();
    let before = node.files();
    node.install(OLD, "").ok();
    let is_description = |path: &std::path::Path| {
        path.to_string_lossy().contains("first/bridge") && path.extension().unwrap() == "json"
    };
    let (description, _) = walk(&node.state("originals"))
        .into_iter()
        .find(|(path, _)| is_description(path))
        .unwrap();
    let text = read(&description);
    fs::write(&description, "{").unwrap();
    node.refuses(
        "uninstall",
        "state-damaged",
        "saved original of /opt/cni/bin/bridge",
    );
    node.run("uninstall --restore --force").warns("forced");

    fs::write(&description, text).unwrap();
    node.run("uninstall --restore").changed(true);
    assert_eq!(node.files(), before);
}

#[test]
#[ignore = "slow"]
fn a_dry_run_after_a_killed_restore_adopts_what_the_real_run_does() {
    for original in [None, Some(conflist("theirs", "1.0.0", &["bridge"]))] {
        for at in ["intent-recorded", "rename#1", "rename#2"] {
            let node = Node::new();
            if let Some(text) = &original {
                put(node.conf(OURS), text);
            }
            let ours = node.with_config(conflist("ours", "1.0.0", &["bridge", "portmap"]));
            node.install(OLD, &ours).ok();
            kill(&node, "uninstall --restore", at);

            let dry = node.install(OLD, "--dry-run").ok();
            let real = node.install(OLD, "").ok();
            assert_eq!(dry.json["actions"], real.json["actions"], "{at}");
        }
    }
}
