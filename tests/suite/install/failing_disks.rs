//! Tests on real filesystems that are full, read-only or noexec, or that hold an immutable file.

use std::fs;

use crate::support::mounts::Mount;
use crate::support::*;

#[test]
#[ignore = "needs root"]
fn a_full_disk_is_a_clear_error_and_leaves_the_node_as_it_was() {
    for dir in ["opt", "etc", "var"] {
        let node = Node::new();
        let disk = Mount::new("-t tmpfs -o size=1m tmpfs", &node.root.join(dir));
        node.install(OLD, "").ok();
        let upgrade = format!(
            "install {} {}",
            release(NEW),
            node.with_config(conflist("cbr0", "1.1.0", &["flannel"]))
        );
        let ballast = fs::File::options().write(true).open(disk.fill()).unwrap();
        node.refuses(&upgrade, "disk-full", "free space");
        // A page at a time, so that the disk fills at every write in turn.
        let before = node.files();
        loop {
            ballast
                .set_len(ballast.metadata().unwrap().len() - 4096)
                .unwrap();
            let ran = node.run(&upgrade);
            if ran.code == Some(0) {
                break;
            }
            let said = ran.fails("disk-full").json;
            assert_eq!(
                (&node.files(), node.debris()),
                (&before, Vec::new()),
                "{dir}: {said}"
            );
        }
        node.run("status").ok();
    }
}

#[test]
#[ignore = "needs root and loop devices"]
fn a_full_ext4_disk_is_refused_alike() {
    let node = Node::new();
    let disk = Mount::ext4(&node.outside("image"), &node.root.join("opt"));
    node.install(OLD, "").ok();
    let big = node.input("big", plugin("big", NEW) + &"#".repeat(1 << 20));
    disk.fill();
    node.refuses(
        &format!("install {} --plugin big={big}", release(NEW)),
        "disk-full",
        BIN,
    );
}

#[test]
#[ignore = "needs root"]
fn a_full_state_disk_does_not_stop_a_repair() {
    let node = Node::new();
    let disk = Mount::new("-t tmpfs -o size=1m tmpfs", &node.root.join("var"));
    node.install(OLD, "").ok();
    disk.fill();
    put(node.bin("bridge"), "foreign");
    fs::remove_file(node.conf(OURS)).unwrap();
    node.run("install").warns("not-saved");
    node.run("status").ok();
}

#[test]
#[ignore = "needs root"]
fn read_only_directories_fail_only_if_they_must_change() {
    for dir in [BIN, CONF, STATE] {
        let node = Node::installed(OLD);
        let _mount = Mount::over_itself(&node.root.join(dir), "ro");
        node.install(OLD, "").changed(false);
        node.refuses(
            &format!(
                "install {} {}",
                release(NEW),
                node.with_config(conflist("cbr0", "1.1.0", &["flannel"]))
            ),
            "read-only",
            dir,
        );
        if dir != STATE {
            fs::remove_dir_all(node.state("")).unwrap();
            node.install(OLD, "").ok();
        }
    }
}

#[test]
#[ignore = "needs root"]
fn a_noexec_bin_dir_is_refused_and_diagnosed() {
    let node = Node::installed(OLD);
    let _mount = Mount::over_itself(&node.bin(""), "noexec");
    node.refuses(
        &format!("install {} --no-conflist", release(NEW)),
        "noexec",
        "remount",
    );
    node.run("doctor").exits(3).says("plugin-noexec");
}

#[test]
#[ignore = "needs root and loop devices"]
fn an_immutable_file_is_named_and_the_change_undone() {
    let node = Node::new();
    let _disk = Mount::ext4(&node.outside("image"), &node.root.join("opt"));
    node.install(OLD, "").ok();
    sh(&format!("chattr +i {}", node.bin("portmap").display()));
    node.refuses(
        &format!("install {}", release(NEW)),
        "permission-denied",
        "portmap",
    )
    .says("chattr -i")
    .says("was undone");
}
