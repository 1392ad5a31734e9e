//! Tests that nothing blocks the watcher, or makes it use ever more memory.

use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::net::TcpListener;
use std::path::Path;
use std::process::Stdio;

use serde_json::json;

use crate::support::mounts::Mount;
use crate::support::*;

/// Appears whole, and takes no room.
fn put_sparse(path: &Path, length: u64) {
    let temp = path.with_added_extension("part");
    File::create(&temp).unwrap().set_len(length).unwrap();
    fs::rename(temp, path).unwrap();
}

fn peak_mib(watcher: &Watcher) -> u64 {
    watcher.process.figure("status", "VmHWM") / 1024
}

#[test]
fn it_guards_while_its_port_is_taken_and_listens_once_it_is_free() {
    let node = Node::installed(OLD);
    // An address that no other test uses, so that nobody else can get the port in between.
    let holder = TcpListener::bind("127.0.0.97:0").unwrap();
    let address = holder.local_addr().unwrap().to_string();
    let process = Process::start(&mut node.command(&format!("watch --listen {address}")));
    process.logs("cannot listen");
    process.logs("the settings are applied");
    fs::remove_file(node.bin("bridge")).unwrap();
    eventually("it is repaired", || node.has(OLD));

    drop(holder);
    process.logs("listening");
    Watcher { process, address }.ready();
}

#[test]
fn repairs_go_on_while_nobody_reads_the_log_and_the_dropped_lines_are_counted() {
    let node = Node::new();
    let name = |number: usize| format!("{}{number}", "p".repeat(90));
    let many = tarball(OLD, |builder| {
        for number in 0..600 {
            add_file(builder, &name(number), plugin("p", OLD));
        }
    });
    // A long path makes long lines.
    let bin_dir = format!("/{}", vec!["d".repeat(200); 5].join("/"));
    let mut command = node.command(&format!(
        "watch --listen 127.0.0.1:0 --bin-dir {bin_dir} {}",
        node.with_archive(&many)
    ));
    let mut process = Process::spawn(command.stderr(Stdio::piped()));
    let mut log = BufReader::new(process.take_stderr())
        .lines()
        .map(Result::unwrap);
    let listening = log.find(|line| line.contains("listening")).unwrap();
    let watcher = Watcher {
        process,
        address: listening.rsplit('=').next().unwrap().into(),
    }
    .ready();
    assert!(watcher.metric("dropped_log_lines_total") > 0);

    let bridge = node.root.join(&bin_dir[1..]).join("bridge");
    fs::remove_file(&bridge).unwrap();
    eventually("it is repaired", || bridge.exists());
    assert!(log.any(|line| line.contains("log lines were dropped")));
    watcher.stop();
}

#[test]
fn a_file_of_ours_that_has_grown_huge_is_judged_by_its_size() {
    let node = Node::new();
    let watcher = node.watch(&release(OLD));
    let right = node.files();
    put_sparse(&node.bin("bridge"), 1 << 40);
    put_sparse(&node.conf(OURS), 1 << 40);
    watcher.reaches("repairs_total{kind=\"modified\"}", 2);
    watcher.process.logs("not-saved");
    eventually("the repair has tidied up", || node.files() == right);
    node.run("history").ok().says("too large to be saved");
}

#[test]
#[ignore = "needs root"]
fn a_stale_config_that_is_larger_than_the_state_disk_does_not_fill_it() {
    let node = Node::new();
    let _disk = Mount::new("-t tmpfs -o size=4m tmpfs", &node.root.join("var"));
    let watcher = node.watch(&release(OLD));
    put_sparse(&node.conf("05-sparse.conf"), 64 << 20);
    eventually("it is retired", || !node.conf("05-sparse.conf").exists());

    let written = watcher.process.figure("io", "wchar");
    put(node.conf("06-solid.conf"), "x".repeat(8 << 20));
    eventually("it is retired too", || !node.conf("06-solid.conf").exists());
    watcher.catch_up(&node);
    assert!(watcher.process.figure("io", "wchar") - written < 1 << 20);
    let given = node.command("originals 06-solid.conf").output().unwrap();
    assert_eq!(given.stdout.len(), 8 << 20);
}

#[test]
fn large_neighbours_fit_in_little_memory() {
    let node = Node::new();
    let watcher = node.watch(&release(OLD));
    let before = peak_mib(&watcher);
    let bulk = json!(vec![json!({"a": 1}); 100_000]);
    let chain = json!(vec![json!({"type": "a"}); 70_000]);
    put(
        node.conf("20-keys.conflist"),
        json!({"plugins": [{"x": bulk, "type": "a"}], "name": "n"}).to_string(),
    );
    put(
        node.conf("30-chain.conflist"),
        json!({"plugins": chain, "name": "n"}).to_string(),
    );
    put(
        node.conf("05-stale.conf"),
        json!({"x": bulk, "type": "bridge", "name": "n"}).to_string(),
    );
    put(
        node.conf(OURS),
        json!({"plugins": chain, "name": "cbr0"}).to_string(),
    );
    watcher.reaches("repairs_total", 2);
    assert_eq!(
        names(node.conf("")),
        [OURS, "20-keys.conflist", "30-chain.conflist"]
    );
    assert!(
        peak_mib(&watcher) < before + 10,
        "{before} MiB grew to {}",
        peak_mib(&watcher)
    );
}

#[test]
fn thousands_of_configs_behind_ours_make_one_short_line() {
    let node = Node::installed(OLD);
    for number in 0..4000 {
        fs::write(
            node.conf(&format!("50-{number:04}.conf")),
            single("other", "bridge"),
        )
        .unwrap();
    }
    let watcher = node.watch("");
    watcher.process.logs("4000 in all");
    watcher.catch_up(&node);
    assert!(watcher.process.log().contains("50-0000.conf") && watcher.process.log().len() < 4096);
}

#[test]
fn a_program_that_is_removing_the_bin_dir_may_finish() {
    let node = Node::new();
    let watcher = node.watch(&release(OLD));
    // The look that follows an install by half a second must not fall into the removal.
    let installed = watcher.metric("last_success");
    eventually("the watcher is idle", || {
        std::time::UNIX_EPOCH.elapsed().unwrap().as_secs() > installed + 2
    });
    // What `rm -r` does, on a slow disk.
    let (plugins, open) = (names(node.bin("")), File::open(node.bin("")).unwrap());
    for name in plugins {
        fs::remove_file(node.bin(&name)).unwrap();
        std::thread::sleep(std::time::Duration::from_millis(40));
    }
    fs::remove_dir(node.bin("")).unwrap();
    drop(open);
    eventually("it is repaired", || node.has(OLD));
}
