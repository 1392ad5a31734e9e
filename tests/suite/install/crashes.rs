//! Stops every operation at every checkpoint, by a kill, a power cut or an I/O error, and checks
//! the node afterwards.

use std::collections::BTreeMap;
use std::fs;

use crate::support::mounts::Mount;
use crate::support::*;

const OPERATIONS: [&str; 8] = [
    "first install",
    "upgrade",
    "repair",
    "rollback",
    "removal",
    "rollback of a removal",
    "uninstall",
    "uninstall --restore",
];

/// Brings the node to just before the operation, and returns its command.
fn prepare(node: &Node, operation: &str) -> String {
    add_foreign_files(node);
    let install_old = format!(
        "install {} {}",
        release(OLD),
        node.with_config(conflist("cbr0", "1.0.0", &["flannel", "vlan"]))
    );
    if operation == "first install" {
        return install_old;
    }
    node.run(&install_old).ok();
    let upgrade = format!(
        "install {} --prune {}",
        release(NEW),
        node.with_config(conflist("cbr0", "1.1.0", &["flannel", "tap"]))
    );
    let removal = "install --remove portmap,multicall".to_owned();
    match operation {
        "upgrade" => return upgrade,
        "rollback" => drop(node.run(&upgrade).ok()),
        "removal" => return removal,
        "rollback of a removal" => {
            node.run(&removal).ok();
            return "rollback".into();
        }
        "repair" => {
            put(node.bin("bridge"), plugin("bridge", "v0.0.2"));
            fs::remove_file(node.bin("vlan")).unwrap();
            fs::remove_file(node.conf(OURS)).unwrap();
            put(node.conf("05-stale.conf"), single("stale", "bridge"));
            return "install".into();
        }
        _ => {}
    }
    operation.into()
}

struct Expected {
    before: BTreeMap<String, String>,
    after: BTreeMap<String, String>,
    checkpoints: Vec<String>,
}

fn rehearse(operation: &str) -> Expected {
    let node = Node::new();
    let args = prepare(&node, operation);
    let before = node.files();
    Ran::of(
        node.with_checkpoints(&args)
            .env("CHECKPOINT_LOG", node.outside("log")),
    )
    .ok();
    let checkpoints: Vec<String> = read(node.outside("log")).lines().map(Into::into).collect();
    assert!(checkpoints.len() > 8);
    Expected {
        before,
        after: node.files(),
        checkpoints,
    }
}

/// What must hold at every instant.
fn assert_whole(node: &Node, expected: &Expected, at: &str) {
    let files = node.files();
    for path in files
        .keys()
        .chain(expected.before.keys())
        .filter(|path| !path.contains("/.cni-installer-"))
    {
        assert!(
            [&expected.before, &expected.after]
                .iter()
                .any(|side| side.get(path) == files.get(path)),
            "{at}: {path} is neither old nor new"
        );
    }
    if let Some(config) = read_if_there(node.conf(OURS)) {
        let version = if config.contains("1.1.0") {
            "1.1.0"
        } else {
            "1.0.0"
        };
        for name in
            node.chain()
                .iter()
                .map(String::as_str)
                .chain(["bridge", "host-local", "loopback"])
        {
            let can_run =
                read_if_there(node.bin(name)).is_some_and(|plugin| plugin.contains(version));
            assert!(can_run, "{at}: the config cannot run {name}");
        }
    }

    let everything: Vec<String> = walk(&node.root)
        .iter()
        .filter(|(path, meta)| {
            meta.is_file() && !path.to_string_lossy().contains("/.cni-installer-")
        })
        .map(|(path, _)| read(path))
        .collect();
    let mut displaced = vec![plugin("bridge", "v0.0.1"), single("old", "bridge")];
    displaced.push(plugin("multicall", NEW));
    if at.starts_with("repair") {
        displaced.extend([plugin("bridge", "v0.0.2"), single("stale", "bridge")]);
    }
    for content in &displaced {
        assert!(everything.contains(content), "{at}: lost {content}");
    }
}

/// The store's files. Before the first install there may be no store.
fn stored(node: &Node) -> Vec<String> {
    let store = node.state("store");
    if store.exists() {
        names(store)
    } else {
        Vec::new()
    }
}

fn assert_converges(node: &Node, args: &str, expected: &Expected, at: &str) {
    // Once the intent is on the disk, finishing needs no network.
    if node.state("intent.json").exists() {
        node.run("status").exits(3).says("interrupted");
        node.go_offline();
    }
    node.run(args).ok();
    assert_eq!(
        (&node.files(), node.debris()),
        (&expected.after, Vec::new()),
        "{at}"
    );
    node.run("status").ok();
}

#[test]
#[ignore = "slow"]
fn a_kill_at_any_checkpoint_leaves_whole_files_and_the_next_run_converges() {
    for operation in OPERATIONS {
        let expected = rehearse(operation);
        for checkpoint in &expected.checkpoints {
            let (node, at) = (Node::in_memory(), format!("{operation} at {checkpoint}"));
            let args = prepare(&node, operation);
            Ran::of(
                node.with_checkpoints(&args)
                    .env("CHECKPOINT", format!("kill@{checkpoint}")),
            )
            .was_killed(&at);
            assert_whole(&node, &expected, &at);
            assert_converges(&node, &args, &expected, &at);
        }
    }
}

#[test]
#[ignore = "needs root and loop devices"]
fn a_power_cut_at_any_checkpoint_leaves_whole_files_and_the_next_run_converges() {
    for operation in OPERATIONS {
        let expected = rehearse(operation);
        for (index, checkpoint) in expected
            .checkpoints
            .iter()
            .map(String::as_str)
            .chain(["the end"])
            .enumerate()
        {
            let (node, at) = (Node::new(), format!("{operation} at {checkpoint}"));
            // Three filesystems, so that a sync of one cannot cover for another.
            let places = ["opt", "etc", "var"]
                .map(|dir| (node.outside(&format!("{dir}.img")), node.root.join(dir)));
            let disks = places
                .each_ref()
                .map(|(image, dir)| Mount::ext4(image, dir));
            let args = prepare(&node, operation);
            let each_disk = |command: &str| {
                sh(&format!(
                    "cd {}; for disk in opt etc var; do {command}; done",
                    node.root.display()
                ))
            };
            each_disk("sync -f $disk");
            let ran = Ran::of(
                node.with_checkpoints(&args)
                    .env("CHECKPOINT", format!("kill@{checkpoint}")),
            );
            if checkpoint == "the end" {
                ran.ok();
            } else {
                ran.was_killed(&at);
            }
            // Both happen in life: nothing more reaches the disk, or the journal does but no data.
            if index % 2 == 1 {
                each_disk("touch $disk/other; sync $disk/other");
            }
            for disk in disks {
                disk.cut_power();
            }
            let _disks = places
                .each_ref()
                .map(|(image, dir)| Mount::again(image, dir));
            assert_whole(&node, &expected, &at);
            if checkpoint != "the end" {
                assert_converges(&node, &args, &expected, &at);
                continue;
            }
            assert_eq!(
                node.files()
                    .into_iter()
                    .filter(|(path, _)| !path.contains("/.cni-installer-"))
                    .collect::<BTreeMap<_, _>>(),
                expected.after,
                "{at}"
            );
            node.run("status").ok();
            for blob in stored(&node) {
                assert_eq!(sha256(read(node.state("store").join(&blob))), blob, "{at}");
            }
        }
    }
}

#[test]
#[ignore = "slow"]
fn an_io_error_before_the_commit_leaves_the_node_as_it_was() {
    for operation in OPERATIONS
        .into_iter()
        .filter(|operation| *operation != "repair")
    {
        let expected = rehearse(operation);
        let node = Node::new();
        let args = prepare(&node, operation);
        let store = stored(&node);
        for checkpoint in expected
            .checkpoints
            .iter()
            .take_while(|name| !name.starts_with("committed"))
        {
            let ran = Ran::of(
                node.with_checkpoints(&args)
                    .env("CHECKPOINT", format!("fail@{checkpoint}")),
            )
            .exits(1)
            .says("Input/output error");
            assert_eq!(stored(&node), store, "{operation} at {checkpoint}");
            assert!(
                ran.stderr.contains("nothing was changed") || ran.stderr.contains("was undone"),
                "{ran:?}"
            );
            assert_eq!(
                (&node.files(), node.debris()),
                (&expected.before, Vec::new()),
                "{operation} at {checkpoint}"
            );
        }
        assert_converges(&node, &args, &expected, operation);
    }
}

#[test]
#[ignore = "slow"]
fn when_the_undo_fails_too_the_next_run_finishes_or_else_undoes() {
    let expected = rehearse("upgrade");
    for (next_fault, outcome, says) in [
        ("", &expected.after, "finished an interrupted"),
        ("fail@rename#2", &expected.before, "undid an interrupted"),
    ] {
        let node = Node::new();
        let args = prepare(&node, "upgrade");
        Ran::of(
            node.with_checkpoints(&args)
                .env("CHECKPOINT", "fail@rename#4,fail@undo"),
        )
        .exits(1)
        .says("the next run finishes");
        assert_whole(&node, &expected, "upgrade");
        node.go_offline();
        Ran::of(
            node.with_checkpoints("install")
                .env("CHECKPOINT", next_fault),
        )
        .ok()
        .says(says);
        assert_eq!((&node.files(), node.debris()), (outcome, Vec::new()));
    }
}

#[test]
#[ignore = "slow"]
fn a_file_written_during_a_change_is_saved() {
    let node = Node::installed(OLD);
    let mut run = Process::start(
        node.with_checkpoints(&format!("install {}", release(NEW)))
            .env("CHECKPOINT", "stop@intent-recorded"),
    );
    run.until_stopped();
    put(node.bin("bridge"), "slipped in");
    run.signal(nix::sys::signal::SIGCONT);
    assert_eq!(run.exit_code(), Some(0));
    assert!(node.has(NEW) && node.has_saved("slipped in"));
}

#[test]
#[ignore = "slow"]
fn a_first_install_that_did_not_happen_leaves_no_false_originals() {
    for fault in ["kill@originals-saved", "fail@rename#3"] {
        let node = Node::new();
        let args = prepare(&node, "first install");
        let ran = Ran::of(node.with_checkpoints(&args).env("CHECKPOINT", fault));
        if fault.starts_with("kill") {
            ran.was_killed(fault);
        } else {
            ran.exits(1).says("Input/output error");
        }
        put(node.bin("bridge"), "from a package");
        put(node.bin("portmap"), "from a package too");
        put(node.conf("05-since.conf"), single("since", "bridge"));
        let mut before = node.files();
        before.retain(|path, _| !path.contains("/.cni-installer-"));
        node.run(&args).ok();
        node.run("uninstall --restore").ok();
        assert_eq!(node.files(), before, "{fault}");
    }
}
