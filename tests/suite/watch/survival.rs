//! Tests that `watch` survives trouble on the node, or else exits with a clear error.

use std::fs;
use std::os::unix::fs::{FileExt, symlink};
use std::path::Path;

use nix::sys::signal::Signal;

use crate::support::mounts::Mount;
use crate::support::*;

/// Does `damage` while the watcher cannot run, so that its repairs do not race with it.
fn behind_its_back(watcher: &Watcher, damage: impl FnOnce()) {
    watcher.process.signal(Signal::SIGSTOP);
    watcher.process.until_stopped();
    damage();
    watcher.process.signal(Signal::SIGCONT);
}

#[test]
fn it_follows_directories_that_are_deleted_recreated_or_repointed() {
    let node = Node::new();
    let watcher = node.watch(&release(OLD));
    let root = node.root.display();
    for damage in [
        "rm -r opt etc",
        "rm -r opt/cni/bin; mkdir opt/cni/bin",
        "mv opt/cni opt/away",
        "mkdir disk; rm -r opt/cni/bin; ln -s ../../disk opt/cni/bin",
    ] {
        behind_its_back(&watcher, || drop(sh(&format!("cd {root}; {damage}"))));
        eventually("it is whole again", || node.run("status").code == Some(0));
        chmod(node.conf(OURS), 0o666);
        eventually("it still sees events", || {
            node.run("status").code == Some(0)
        });
    }
    fs::create_dir(node.root.join("other")).unwrap();
    symlink("../../other", node.root.join("opt/cni/link")).unwrap();
    fs::rename(node.root.join("opt/cni/link"), node.root.join(BIN)).unwrap();
    eventually("the new target is filled", || node.has(OLD));
    fs::remove_file(node.bin("vlan")).unwrap();
    eventually("the new target is watched", || node.has(OLD));
}

#[test]
fn it_rebuilds_a_deleted_state_dir_offline() {
    let node = Node::new();
    let watcher = node.watch(&release(OLD));
    node.go_offline();
    behind_its_back(&watcher, || fs::remove_dir_all(node.state("")).unwrap());
    eventually("the record is back", || node.run("status").code == Some(0));
    watcher.catch_up(&node);
    assert_eq!(
        (
            names(node.state("store")).len(),
            watcher.metric("settings_rejected")
        ),
        (6, 0)
    );
}

#[test]
fn it_downloads_again_when_no_good_copy_is_left() {
    let node = Node::new();
    let watcher = node.watch(&release(OLD));
    fs::rename(&node.mirror, node.outside("away")).unwrap();
    behind_its_back(&watcher, || {
        for dir in [node.state("store"), node.bin("")] {
            fs::remove_dir_all(dir).unwrap();
        }
    });
    eventually(
        "it says what it lacks",
        || matches!(watcher.get("/readyz"), (503, reason) if reason.contains("no intact copy")),
    );
    fs::rename(node.outside("away"), &node.mirror).unwrap();
    watcher.ready();
    assert!(node.has(OLD));
}

#[test]
fn it_recovers_from_queue_overflow() {
    let node = Node::new();
    let watcher = node.watch(&release(OLD));
    let queue: usize = read("/proc/sys/fs/inotify/max_queued_events")
        .trim()
        .parse()
        .unwrap();
    behind_its_back(&watcher, || {
        for name in ["a", "b"] {
            put(node.bin(name), "");
        }
        for number in 0..queue + 10 {
            chmod(node.bin(["a", "b"][number % 2]), 0o644);
        }
        fs::remove_file(node.bin("bridge")).unwrap();
    });
    watcher.process.logs("events were lost");
    eventually("it is repaired", || node.has(OLD));
}

#[test]
#[ignore = "needs user namespaces"]
fn without_inotify_it_polls_and_says_so() {
    for limit in ["instances", "watches"] {
        let node = Node::new();
        let script = format!(
            "echo 0 > /proc/sys/user/max_inotify_{limit}; exec {BINARY} watch --resync 200ms {}",
            release(OLD)
        );
        let watcher =
            Watcher::start(&mut node.wrapped("unshare", &["-Ur", "sh", "-ec", &script])).ready();
        watcher.catch_up(&node);
        assert_eq!(
            (
                watcher.metric("polling"),
                watcher
                    .process
                    .log()
                    .matches("inotify is unavailable")
                    .count()
            ),
            (1, 1)
        );
    }
}

#[test]
#[ignore = "needs root"]
fn it_repairs_once_a_full_disk_has_emptied() {
    let node = Node::new();
    let disk = Mount::new("-t tmpfs -o size=1m tmpfs", &node.root.join("opt"));
    let watcher = node.watch(&release(OLD));
    let ballast = disk.fill();
    fs::rename(node.bin("bridge"), node.root.join("opt/moved")).unwrap();
    eventually(
        "it is unready",
        || matches!(watcher.get("/readyz"), (503, reason) if reason.contains("No space")),
    );
    assert!(watcher.metric("repair_failures_total") > 0 && watcher.metric("in_sync") == 0);
    fs::remove_file(ballast).unwrap();
    watcher.ready();
    assert!(node.has(OLD));
}

#[test]
#[ignore = "needs root"]
fn it_exits_when_its_bind_mount_has_gone_stale() {
    let node = Node::new();
    let source = node.outside("host-bin");
    fs::create_dir(&source).unwrap();
    let _mount = Mount::new(&format!("--bind {source}"), &node.bin(""));
    let mut watcher = node.watch(&release(OLD));
    behind_its_back(&watcher, || fs::remove_dir_all(&source).unwrap());
    assert_eq!(watcher.process.exit_code(), Some(1));
    watcher.process.logs("has been deleted");
}

/// Changes one byte on the disk itself, so that no event fires and no metadata moves.
fn rot(image: &str, file: &Path) {
    let content = fs::read(file).unwrap();
    let disk = fs::read(image).unwrap();
    let blocks = disk
        .chunks(1024)
        .enumerate()
        .filter(|(_, block)| block.starts_with(&content));
    let image = fs::File::options().write(true).open(image).unwrap();
    for (number, _) in blocks {
        image.write_all_at(b"?", number as u64 * 1024).unwrap();
    }
    eventually("the cached copy is gone", || {
        sh(&format!("dd if={} iflag=nocache count=0", file.display()));
        fs::read(file).unwrap() != content
    });
}

#[test]
#[ignore = "needs root"]
fn the_hourly_rehash_finds_rot_in_a_plugin_and_in_the_store() {
    let node = Node::new();
    let (bin_disk, state_disk) = (node.outside("bin.img"), node.outside("state.img"));
    let _mounts = [
        Mount::ext4(&bin_disk, &node.root.join("opt")),
        Mount::ext4(&state_disk, &node.root.join("var")),
    ];
    node.install(OLD, "").ok();
    node.go_offline();
    let watcher = Watcher::start(
        node.with_checkpoints("watch --resync 1h")
            .env("CHECKPOINT", "hurry@rehash"),
    )
    .ready();
    watcher.catch_up(&node);
    let portmap = plugin("portmap", OLD);
    let blob = node.blob("portmap", OLD);
    behind_its_back(&watcher, || {
        rot(&bin_disk, &node.bin("bridge"));
        rot(&state_disk, &blob);
    });
    eventually("both are mended", || {
        node.has(OLD) && fs::read_to_string(&blob).is_ok_and(|found| found == portmap)
    });
}
