//! A variable named after a flag that has none, such as `CNI_INSTALLER_DRY_RUN`, is refused.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use crate::support::*;

/// Runs a command with one more variable, whose `name` is given without `CNI_INSTALLER_`.
fn run_with(node: &Node, name: &str, value: impl AsRef<OsStr>, args: &str) -> Ran {
    let variable = format!("CNI_INSTALLER_{name}");
    Ran::of(node.command(args).env(variable, value))
}

#[test]
fn the_variable_for_a_dry_run_installs_nothing_on_a_new_node() {
    let node = Node::new();
    let stamps = node.stamps();
    let install = format!("install {} -o json", release(OLD));
    for value in [&b"true"[..], b"1", b"hunter2", b"\xff"] {
        let ran = run_with(&node, "DRY_RUN", OsStr::from_bytes(value), &install)
            .fails("settings")
            .says("CNI_INSTALLER_DRY_RUN is set")
            .says("pass --dry-run")
            .says("nothing was changed");
        assert!(!format!("{ran:?}").contains("hunter2"), "{ran:?}");
    }
    assert_eq!(node.stamps(), stamps);
}

#[test]
fn each_flag_without_a_variable_is_refused_and_keep_last_good_repairs_nothing() {
    let node = Node::installed(OLD);
    std::fs::remove_file(node.bin("bridge")).unwrap();
    let stamps = node.stamps();
    let fetch = format!("fetch --to {}", node.outside("copy"));
    for (args, flag, value) in [
        ("install --keep-last-good", "dry-run", "true"),
        ("install --keep-last-good", "force", "true"),
        ("install", "quiet", "true"),
        ("rollback", "dry-run", "true"),
        ("uninstall", "restore", "true"),
        ("check", "offline", "true"),
        ("status", "output", "json"),
        ("doctor", "verbose", "true"),
        ("history", "last", "0"),
        ("originals", "discard", "true"),
        ("originals", "sha256", "abc"),
        (&fetch, "unpacked", "true"),
    ] {
        let name = flag.to_uppercase().replace('-', "_");
        run_with(&node, &name, value, args)
            .exits(2)
            .says(&format!("CNI_INSTALLER_{name} is set"))
            .says(&format!("pass --{flag}"));
    }
    assert_eq!(node.stamps(), stamps);
}

#[test]
fn a_command_that_writes_and_has_no_dry_run_refuses_the_variable() {
    let node = Node::new();
    let stamps = node.stamps();
    let copy = node.outside("copy");
    for command in [
        "watch --keep-last-good".into(),
        format!("fetch --to {copy}"),
    ] {
        let mut command = node.command(&format!("{command} {}", release(OLD)));
        let mut process = Process::start(command.env("CNI_INSTALLER_DRY_RUN", "true"));
        assert_eq!(process.exit_code(), Some(2));
        process.logs("CNI_INSTALLER_DRY_RUN is set");
        process.logs("has no dry run");
    }
    assert_eq!(node.stamps(), stamps);
    assert!(!std::path::Path::new(&copy).exists());
}

#[test]
fn a_variable_that_asks_for_nothing_new_is_no_error() {
    let node = Node::installed(OLD);
    for value in ["", " ", "false", "False", "0", "no", "off"] {
        run_with(&node, "DRY_RUN", value, "install").ok();
    }
    run_with(&node, "OUTPUT", "text", "status").ok();
    run_with(&node, "DRY_RUN", "true", "status").ok();
    run_with(&node, "FORCE", "true", "history").ok();

    let stamps = node.stamps();
    run_with(&node, "DRY_RUN", "true", "uninstall --dry-run").ok();
    assert_eq!(node.stamps(), stamps);
}

#[test]
fn the_variables_that_kubernetes_injects_for_a_service_are_ignored() {
    let node = Node::installed(OLD);
    for (name, value) in [
        ("PORT", "tcp://127.0.0.1:9740"),
        ("PORT_9740_TCP_PROTO", "tcp"),
        ("SERVICE_HOST", "127.0.0.1"),
        ("SERVICE_PORT", "9740"),
    ] {
        run_with(&node, name, value, "install").ok();
    }
}
