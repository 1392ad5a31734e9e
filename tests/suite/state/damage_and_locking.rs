//! Tests of a damaged state dir, of odd files at our paths, and of runs that compete for the lock.

use std::fs;
use std::os::unix::fs::symlink;

use crate::support::*;

#[test]
fn a_lost_or_damaged_record_is_rebuilt_and_the_originals_still_serve() {
    let damages: [fn(&str) -> Option<String>; 3] = [
        |_| None,
        |text| Some(text[..text.len() / 2].into()),
        |text| Some(text.replace("hairpinMode", "hairpinMood")),
    ];
    for damage in damages {
        let node = used_node();
        let before = node.files();
        node.install(OLD, "").ok();
        let damaged = damage(&read(node.state("record.json")));
        fs::remove_file(node.state("record.json")).unwrap();
        if let Some(damaged) = &damaged {
            put(node.state("record.json"), damaged);
            node.refuses("uninstall", "state-damaged", "rebuilds");
        }
        node.run("status").exits(3);
        assert_eq!(
            node.install(OLD, "").ok().each("actions", "kind"),
            ["record"]
        );
        assert_eq!(read_if_there(node.state("record.json.damaged")), damaged);
        node.run("uninstall --restore").ok();
        assert_eq!(node.files(), before);
    }
}

#[test]
fn a_deleted_state_dir_is_rebuilt_without_touching_the_node() {
    let node = Node::installed(OLD);
    fs::remove_dir_all(node.state("")).unwrap();
    assert_eq!(
        node.install(OLD, "").ok().each("actions", "kind"),
        ["record"]
    );
    node.go_offline();
    fs::remove_dir_all(node.bin("")).unwrap();
    node.run("install").ok();
    assert!(node.has(OLD));
}

#[test]
fn a_damaged_blob_is_refilled_from_the_installed_file() {
    let node = Node::installed(OLD);
    node.go_offline();
    fs::write(node.blob("bridge", OLD), "rot").unwrap();
    fs::remove_file(node.blob("vlan", OLD)).unwrap();
    node.run("install").changed(false);
    fs::remove_dir_all(node.bin("")).unwrap();
    node.run("install").ok();
    assert!(node.has(OLD));
}

#[test]
fn a_damaged_blob_is_never_installed_and_is_fetched_again() {
    let node = Node::installed(OLD);
    node.install(NEW, "").ok();
    // Rot that leaves the size and time alone.
    for path in [node.blob("bridge", NEW), node.blob("portmap", OLD)] {
        let (time, text) = (
            fs::metadata(&path).unwrap().modified().unwrap(),
            read(&path),
        );
        fs::write(&path, text.replace("stand-in", "rotten!!")).unwrap();
        fs::File::open(&path).unwrap().set_modified(time).unwrap();
    }
    node.refuses("rollback", "state-damaged", "portmap");
    fs::remove_dir_all(node.bin("")).unwrap();
    fs::rename(&node.mirror, node.outside("away")).unwrap();
    node.run("install")
        .fails("download")
        .says("no intact copy")
        .says("the other files were repaired");
    assert!(!node.bin("bridge").exists() && node.bin("tap").exists());
    fs::rename(node.outside("away"), &node.mirror).unwrap();
    node.run("install").changed(true);
    assert!(node.has(NEW));
    node.install(OLD, "").ok();
    assert!(node.has(OLD));
}

#[test]
fn odd_things_in_our_way_are_named_and_kept() {
    let node = Node::new();
    fs::create_dir_all(node.bin("portmap")).unwrap();
    fs::create_dir_all(node.conf("05-dir.conf")).unwrap();
    symlink("gone", node.bin("loopback")).unwrap();
    sh(&format!(
        "mkfifo {} {} {}",
        node.bin("bridge").display(),
        node.conf(OURS).display(),
        node.conf("00-pipe.conf").display()
    ));
    let before = node.files();
    node.install(OLD, "")
        .warns("odd-file")
        .says("bridge is a FIFO")
        .says("loopback is a symlink")
        .says("portmap is a directory");
    assert!(node.has(OLD));
    assert_eq!(names(node.conf("")), ["05-dir.conf", OURS]);
    node.run("uninstall --restore").ok();
    assert_eq!(node.files(), before);

    put(node.bin("portmap/data"), "precious");
    node.refuses(
        &format!("install {}", release(OLD)),
        "obstructed",
        "portmap is a directory",
    );
}

#[test]
fn one_file_that_cannot_be_mended_does_not_hold_up_the_others() {
    let node = Node::installed(OLD);
    fs::remove_dir_all(node.bin("")).unwrap();
    put(node.bin("vlan/data"), "precious");
    node.run("install").fails("obstructed").says("vlan");
    assert_eq!(read(node.bin("portmap")), plugin("portmap", OLD));
    node.run("install --keep-last-good").warns("kept-last-good");
    for dir in [node.bin(""), node.conf("")] {
        fs::remove_dir_all(dir).unwrap();
    }
    put(node.root.join(CONF), "a file");
    node.run("install").fails("obstructed").says(CONF);
    assert!(node.has(OLD));
}

#[test]
fn twenty_runs_at_once_end_in_one_complete_version() {
    let node = Node::new();
    let versions: Vec<String> = (0..20).map(|number| format!("v0.3.{number}")).collect();
    for version in &versions {
        node.publish(&plugins_path(version, ARCH), &archive(version));
    }
    std::thread::scope(|scope| {
        for version in &versions {
            scope.spawn(|| node.install(version, "").ok());
        }
    });
    let status = node.run("status").ok();
    assert!(node.has(status.json["plugins_version"].as_str().unwrap()) && node.debris().is_empty());
    assert_eq!(status.json["generation"], 20);
}

#[test]
fn a_run_that_waits_for_the_lock_says_so() {
    let node = Node::installed(OLD);
    let lock = fs::File::open(node.state("lock")).unwrap();
    lock.lock().unwrap();
    let mut run = Process::start(&mut node.command(&format!("install {}", release(NEW))));
    run.logs("waiting for another run");
    assert!(node.has(OLD));
    lock.unlock().unwrap();
    assert_eq!(run.exit_code(), Some(0));
}

#[test]
#[ignore = "takes a minute"]
fn a_run_does_not_wait_for_the_lock_for_ever() {
    let node = Node::installed(OLD);
    let watcher = node.watch("");
    let lock = fs::File::open(node.state("lock")).unwrap();
    lock.lock().unwrap();
    fs::remove_file(node.bin("bridge")).unwrap();
    watcher.process.logs("waiting for another run");
    node.refuses("uninstall", "locked", "lslocks");
    watcher.reaches("in_sync", 0);
    lock.unlock().unwrap();
    watcher.reaches("in_sync", 1);
}
