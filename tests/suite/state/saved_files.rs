//! Tests that no displaced file is lost, and that `rollback` brings back exactly what a change took.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::Write;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::symlink;

use crate::support::mounts::Mount;
use crate::support::*;

/// Returns the text of every saved version of the file with this name, oldest first, as
/// `originals` gives them back.
fn saved_versions(node: &Node, name: &str) -> Vec<String> {
    let listed = node.run("originals").ok();
    let all = listed.json["originals"].as_array().unwrap().iter();
    let versions = all.filter(|saved| saved["path"].as_str().unwrap().ends_with(name));
    let text = |saved: &serde_json::Value| {
        let digest = saved["sha256"].as_str().unwrap();
        let given = node
            .run(&format!("originals {name} --sha256 {digest}"))
            .ok();
        given.json["content"].as_str().unwrap().to_owned()
    };
    versions.map(text).collect()
}

/// Runs `change` and then `rollback`, twice over, and expects each to be undone exactly.
#[track_caller]
fn assert_undone_exactly(node: &Node, change: &str) {
    let before = node.files();
    node.run(change).changed(true);
    let after = node.files();
    for expected in [&before, &after, &before] {
        node.run("rollback").changed(true);
        assert_eq!(node.files(), *expected, "{change}");
    }
}

/// Makes `name` in the bin dir a sparse file of `mebibytes` that starts with `text`.
fn put_large(node: &Node, name: &str, text: &str, mebibytes: u64) {
    put(node.bin(name), text);
    let file = File::options().write(true).open(node.bin(name)).unwrap();
    file.set_len(mebibytes << 20).unwrap();
}

#[test]
fn a_rollback_brings_back_a_skipped_plugin_that_the_change_overwrote() {
    for was_there_before_us in [true, false] {
        let node = Node::new();
        if !was_there_before_us {
            node.install(OLD, "").ok();
        }
        put(node.bin("portmap"), plugin("portmap", "v0.0.1"));
        chmod(node.bin("portmap"), 0o750);
        node.install(OLD, "--skip portmap").ok();
        assert_undone_exactly(&node, &format!("install {} --skip=", release(NEW)));
    }
}

#[test]
fn a_rollback_undoes_each_kind_of_change_exactly() {
    let storage = conflist("storage", "1.0.0", &["bridge"]);
    for change in [
        "install --exclusive",
        "install --remove theirs,link",
        "install --conflist-name 20-renamed.conflist",
        "install --network NETWORK",
        "install --only bridge,host-local,loopback,portmap,flannel --prune",
        "install --bin-dir /opt/other --conf-dir /etc/other",
        "uninstall",
        "uninstall --restore",
    ] {
        let node = Node::new();
        put(node.bin("bridge"), plugin("bridge", "v0.0.1"));
        put(node.conf("05-old.conf"), single("old", "bridge"));
        node.install(OLD, "").ok();
        put(node.bin("theirs"), plugin("theirs", "v0.0.1"));
        symlink("theirs", node.bin("link")).unwrap();
        put(
            node.conf("50-storage.conflist"),
            conflist("theirs", "1.0.0", &["theirs-too"]),
        );

        let network = node.input("50-storage.conflist", &storage);
        assert_undone_exactly(&node, &change.replace("NETWORK", &network));
    }
}

#[test]
fn a_rollback_of_a_prune_brings_back_plugins_that_no_generation_declares() {
    let node = Node::installed(OLD);
    node.install(OLD, "--only bridge,host-local,loopback,portmap,flannel")
        .ok();
    node.install(NEW, "--only bridge,host-local,loopback,portmap,flannel")
        .ok();
    assert!(node.bin("vlan").exists());
    assert_undone_exactly(&node, "install --prune");
}

#[test]
fn a_rollback_leaves_what_others_have_done_since() {
    let node = Node::installed(OLD);
    put(node.bin("theirs"), plugin("theirs", "v0.0.1"));
    node.run("install --remove theirs").changed(true);
    put(node.bin("theirs"), plugin("theirs", "v0.0.2"));

    node.run("rollback").changed(true);
    assert_eq!(read(node.bin("theirs")), plugin("theirs", "v0.0.2"));
    assert_eq!(
        saved_versions(&node, "theirs"),
        [plugin("theirs", "v0.0.1")]
    );
}

#[test]
fn a_rollback_does_not_bring_back_damage_that_the_change_repaired() {
    let node = Node::installed(OLD);
    let healthy = node.files();
    put(node.bin("bridge"), "truncated");
    put(node.conf("05-broken.conf"), "{");
    node.install(NEW, "").changed(true);

    node.run("rollback").changed(true);
    assert_eq!(node.files(), healthy);
    assert_eq!(saved_versions(&node, "bridge"), ["truncated"]);
    assert_eq!(saved_versions(&node, "05-broken.conf"), ["{"]);
}

#[test]
fn every_version_that_was_repaired_or_retired_is_kept() {
    let node = Node::installed(OLD);
    let stale = ["one", "two", "three"].map(|name| single(name, "bridge"));
    for (number, config) in stale.iter().enumerate() {
        put(node.conf(OURS), format!("edit {number}"));
        put(node.conf("05-stale.conf"), config);
        node.run("install").changed(true);
    }
    assert_eq!(saved_versions(&node, OURS), ["edit 0", "edit 1", "edit 2"]);
    assert_eq!(saved_versions(&node, "05-stale.conf"), stale);
}

#[test]
fn a_damaged_description_does_not_cost_the_bytes_beside_it() {
    let node = Node::installed(OLD);
    put(node.conf(OURS), "the only copy");
    node.run("install").changed(true);
    for (path, _) in walk(&node.state("originals/later")) {
        if path.extension().is_some_and(|ending| ending == "json") {
            put(path, "{");
        }
    }

    for edit in ["another edit", "a third edit"] {
        put(node.conf(OURS), edit);
        node.run("install").changed(true);
    }
    assert!(node.has_saved("the only copy"));
}

#[test]
fn what_a_slow_writer_adds_after_the_repair_is_kept() {
    for path in [
        |node: &Node| node.conf(OURS),
        |node: &Node| node.bin("portmap"),
    ] {
        let node = Node::installed(OLD);
        let (healthy, path) = (node.files(), path(&node));
        let name = path.file_name().unwrap().to_str().unwrap();
        let mut writer = File::create(&path).unwrap();
        writer.write_all(b"the first half").unwrap();

        node.run("install")
            .warns("not-saved")
            .says("open for writing");
        node.run("status").ok();
        writer.write_all(b", and the second").unwrap();
        let whole = "the first half, and the second".to_owned();
        assert!(saved_versions(&node, name).contains(&whole));

        // A child that another test has forked may hold the descriptor for a moment longer.
        drop(writer);
        eventually("the file is in the state dir", || {
            node.run("install").changed(false);
            node.files() == healthy
        });
        assert!(node.has_saved(&whole));
    }
}

#[test]
#[ignore = "needs root"]
fn with_the_state_disk_full_a_displaced_file_is_kept_beside_its_path() {
    let node = Node::new();
    let disk = Mount::new("-t tmpfs -o size=1m tmpfs", &node.root.join("var"));
    node.install(OLD, "").ok();
    let (healthy, filler) = (node.files(), disk.fill());
    let stale = single("stale", "bridge");
    let displaced = [
        (OURS, "an edit"),
        ("portmap", "a build"),
        ("05-stale.conf", &stale),
    ];
    put(node.conf(OURS), "an edit");
    put(node.bin("portmap"), "a build");
    put(node.conf("05-stale.conf"), &stale);

    node.run("install").warns("not-saved").says("is kept as");
    node.run("status").ok();
    for (name, text) in displaced {
        assert_eq!(saved_versions(&node, name), [text]);
    }

    fs::remove_file(filler).unwrap();
    node.run("install").changed(false);
    assert_eq!(node.files(), healthy);
    for (name, text) in displaced {
        assert_eq!(saved_versions(&node, name), [text]);
    }
}

#[test]
fn a_config_whose_name_is_not_utf_8_can_be_got_back() {
    let node = Node::installed(OLD);
    let (name, text) = (
        OsStr::from_bytes(b"05-r\xe9seau.conf"),
        single("old", "bridge"),
    );
    put(node.conf("").join(name), &text);
    node.run("install").changed(true);

    let by_its_bytes = node.command("originals").arg(name).output().unwrap();
    assert_eq!(by_its_bytes.stdout, text.as_bytes());
    assert_eq!(saved_versions(&node, &name.to_string_lossy()), [text]);
}

#[test]
fn past_the_budget_the_oldest_plugin_with_no_pointer_goes_and_the_history_says_so() {
    let node = Node::installed(OLD);
    put(node.conf(OURS), "the oldest edit");
    node.run("install").changed(true);
    node.install(OLD, "--skip vlan").ok();
    // The rollback of the next change points to this version, although it is the oldest plugin.
    put_large(&node, "vlan", "theirs", 90);
    node.install(OLD, "--skip=").changed(true);

    for build in ["one", "two"] {
        put_large(&node, "vlan", build, 90);
        assert_eq!(node.run("install").each("warnings", "kind"), [""; 0]);
    }
    let digests = |node: &Node| {
        let listed = node.run("originals").ok();
        Vec::from_iter(
            listed
                .each("originals", "sha256")
                .into_iter()
                .map(String::from),
        )
    };
    let [edit, theirs, one, two] = &digests(&node)[..] else {
        panic!("{:?}", digests(&node));
    };

    put_large(&node, "vlan", "three", 90);
    node.run("install").warns("not-saved").says(&one[..12]);
    assert_eq!(digests(&node)[..3], [&**edit, theirs, two]);
    let history = node.run("history").ok().says(&one[..12]);
    assert!(history.each("events", "kind").contains(&"eviction"));

    node.run("rollback").changed(true);
    assert_eq!(node.bin("vlan").metadata().unwrap().len(), 90 << 20);
}

#[test]
fn a_restore_says_what_remains_and_how_to_delete_it() {
    let node = Node::installed(OLD);
    put(node.conf(OURS), "an edit");
    node.run("install").changed(true);

    let restored = node.run("uninstall --restore").changed(true);
    let remains = restored.json["remains"].as_str().unwrap();
    assert!(remains.contains("1 saved file"), "{remains}");
    let command = remains.rsplit('`').nth(1).unwrap();
    assert!(command.starts_with("rm -r "), "{remains}");
    sh(command);
    assert!(!node.state("").exists());
}

#[test]
fn a_restore_leaves_anothers_plugin_that_is_skipped() {
    let node = Node::installed(OLD);
    node.run("install --skip tap,portmap").ok();
    put(node.bin("tap"), plugin("tap", "vendor"));
    node.run("uninstall --restore").changed(true);
    assert_eq!(names(node.bin("")), ["tap"]);
    node.run("uninstall --restore").changed(false);
}
