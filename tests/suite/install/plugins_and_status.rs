//! Tests of the main path: `install` puts the plugins on a node, and `status` reports on them.

use std::fs;
use std::os::unix::fs::{MetadataExt, symlink};

use crate::support::*;

#[test]
fn a_bare_install_gives_an_empty_node_all_that_flannel_needs() {
    let node = Node::new();
    node.publish(&plugins_path("v1.9.1", ARCH), &archive(NEW));
    node.publish(&flannel_path("v1.9.1-flannel3", ARCH), &flannel_archive());
    let server = Server::files(&node.mirror);
    let pins = format!(
        "--plugins-sha256 {} --flannel-sha256 {}",
        sha256(archive(NEW)),
        sha256(flannel_archive())
    );
    let ran = Ran::of(&mut node.command_after(
        "umask 077",
        &format!("install --output json --mirror {} {pins}", server.url),
    ))
    .changed(true);

    assert_eq!(
        names(node.bin("")),
        [
            "bridge",
            "flannel",
            "host-local",
            "loopback",
            "portmap",
            "tap"
        ]
    );
    assert!(node.has(NEW));
    assert_eq!(node.chain(), ["flannel", "portmap"]);
    assert_eq!(ran.place_of(OURS), 6);
    let access = |path| {
        fs::metadata(path)
            .map(|meta| (meta.mode() & 0o7777, meta.uid()))
            .unwrap()
    };
    let me = nix::unistd::geteuid().as_raw();
    assert_eq!(
        [
            node.bin("tap"),
            node.bin(""),
            node.conf(OURS),
            node.state("")
        ]
        .map(access),
        [0o755, 0o755, 0o600, 0o700].map(|mode| (mode, me))
    );
}

#[test]
fn a_second_run_makes_no_write_and_no_request() {
    let node = Node::new();
    let server = Server::files(&node.mirror);
    let mirror = format!("--mirror {}", server.url);
    node.install(OLD, &mirror).changed(true).warns("unpinned");
    let before = (node.stamps(), server.requests().len());
    node.install(OLD, &mirror).changed(false);
    Ran::of(
        node.command("install -o json")
            .env_remove("CNI_INSTALLER_MIRROR"),
    )
    .changed(false);
    node.run("status").ok();
    assert_eq!((node.stamps(), server.requests().len()), before);
}

#[test]
fn upgrade_and_downgrade_win_over_older_copies_and_spare_other_files() {
    let node = Node::new();
    put(node.bin("bridge"), plugin("bridge", "v0.0.1"));
    put(node.bin("calico"), plugin("calico", "v3.0.0"));
    chmod(node.bin(""), 0o775);
    let identity = || {
        fs::metadata(node.bin(""))
            .map(|dir| (dir.ino(), dir.mode()))
            .unwrap()
    };
    let before = identity();
    node.install(NEW, "").ok();
    assert!(node.has(NEW) && node.has_saved(&plugin("bridge", "v0.0.1")));
    node.install(OLD, "").warns("downgrade");
    assert!(node.has(OLD));
    assert_eq!(
        (read(node.bin("calico")), identity()),
        (plugin("calico", "v3.0.0"), before)
    );
}

#[test]
fn a_plugin_that_is_no_longer_wanted_stays_unguarded_until_pruned() {
    let node = Node::installed(OLD);
    node.install(NEW, "").ok();
    assert!(node.bin("vlan").exists());
    let guarded = node.run("status").ok().json["files"].to_string();
    assert!(!guarded.contains("vlan"));
    assert_eq!(
        node.install(NEW, "--prune").each("actions", "kind"),
        ["remove"]
    );
    assert!(!node.bin("vlan").exists());
    node.install(NEW, "--prune").changed(false);
}

#[test]
fn only_and_skip_choose_the_plugins() {
    let node = Node::new();
    node.install(OLD, "--no-conflist --only bridge,*o* --skip portmap")
        .ok();
    assert_eq!(names(node.bin("")), ["bridge", "host-local", "loopback"]);
    assert!(!node.root.join("etc").exists());
    node.install(NEW, "--no-conflist --only= --skip= --skip bridge --prune")
        .ok();
    assert_eq!(
        [read(node.bin("bridge")), read(node.bin("tap"))],
        [plugin("bridge", OLD), plugin("tap", NEW)]
    );
    node.install(NEW, "--no-conflist --skip=").ok();
    assert!(node.has(NEW));
    node.refuses(
        &format!("install {} --no-conflist --only brigde", release(NEW)),
        "missing-plugin",
        "brigde",
    );
}

#[test]
fn if_missing_keeps_a_working_foreign_copy_but_upgrades_and_repairs_ours() {
    let node = Node::new();
    put(node.bin("bridge"), plugin("bridge", "v9.0.0"));
    put(node.bin("portmap"), "");
    node.install(OLD, "--if-missing *").ok();
    node.install(NEW, "--if-missing *").ok();
    assert_eq!(
        [read(node.bin("bridge")), read(node.bin("portmap"))],
        [plugin("bridge", "v9.0.0"), plugin("portmap", NEW)]
    );
    assert_eq!(node.run("status").ok().each("files", "state")[0], "kept");
    fs::remove_file(node.bin("bridge")).unwrap();
    chmod(node.bin("tap"), 0o777);
    assert_eq!(
        node.run("install").ok().each("actions", "kind"),
        ["create", "replace"]
    );
    assert!(node.has(NEW));
}

#[test]
fn a_local_plugin_wins_and_spares_the_flannel_release() {
    let node = Node::new();
    let local = node.input("mine", plugin("mine", NEW));
    node.run(&format!(
        "install --plugins-version {OLD} --plugin flannel={local} --plugin bridge={local}"
    ))
    .ok();
    assert_eq!(
        [read(node.bin("flannel")), read(node.bin("bridge"))],
        [read(&local), read(&local)]
    );
}

#[test]
fn what_a_run_does_not_declare_stays_as_recorded() {
    let node = Node::new();
    let config = node.with_config(conflist("net", "1.0.0", &["bridge"]));
    node.install(
        OLD,
        &format!("{config} --conflist-name 05-net.conflist --bin-dir /usr/lib/cni"),
    )
    .ok();
    node.install(NEW, "").ok();
    assert_eq!(names(node.conf("")), ["05-net.conflist"]);
    node.go_offline();
    node.run(&format!(
        "install {}",
        node.with_config(conflist("net", "1.1.0", &["bridge"]))
    ))
    .changed(true);
    assert_eq!(
        read(node.root.join("usr/lib/cni/bridge")),
        plugin("bridge", NEW)
    );
}

#[test]
fn a_dry_run_prints_the_real_plan_and_writes_nothing() {
    let node = Node::new();
    put(node.conf("10-flannel.conf"), single("old", "flannel"));
    for args in [
        format!("install {}", release(OLD)),
        format!("install {}", release(NEW)),
        "rollback".into(),
        "uninstall --restore".into(),
    ] {
        let before = node.stamps();
        let plan = node.run(&format!("{args} --dry-run")).changed(true);
        assert_eq!(node.stamps(), before);
        assert_eq!(node.run(&args).ok().json["actions"], plan.json["actions"]);
    }
}

#[test]
fn status_names_each_kind_of_drift_and_install_repairs_it_offline() {
    let node = Node::installed(OLD);
    let (right, victim) = (node.files(), node.input("victim", "precious"));
    node.go_offline();
    fs::remove_file(node.bin("bridge")).unwrap();
    fs::write(node.bin("flannel"), "x").unwrap();
    chmod(node.bin("host-local"), 0o644);
    fs::remove_file(node.bin("loopback")).unwrap();
    symlink(&victim, node.bin("loopback")).unwrap();
    chmod(node.conf(OURS), 0o666);
    put(node.conf("05-old.conf"), single("old", "bridge"));

    let status = node.run("status").exits(3);
    assert_eq!(
        status.each("files", "state"),
        [
            "missing",
            "modified",
            "wrong-mode",
            "wrong-type",
            "ok",
            "ok",
            "wrong-mode",
            "stale"
        ]
    );
    assert_eq!(
        (&status.json["in_sync"], &status.json["active_config"]),
        (&false.into(), &"05-old.conf".into())
    );
    assert_eq!(
        status.each("files", "sha256")[0],
        sha256(plugin("bridge", OLD))
    );
    node.run("install").changed(true);
    assert_eq!((node.files(), read(victim)), (right, "precious".into()));
    Ran::of(&mut node.command("status"))
        .ok()
        .says("plugins v0.1.0")
        .says("The runtime uses:  10-flannel.conflist");
}

#[test]
fn status_without_a_record_is_a_problem_and_writes_nothing() {
    let node = Node::new();
    assert!(node.run("status").exits(3).says("no record").json["active_config"].is_null());
    assert!(node.stamps().is_empty());
}

#[test]
fn a_config_that_cannot_run_is_refused() {
    let node = Node::installed(OLD);
    let install = |args: String| format!("install {} {args}", release(OLD));
    node.refuses(
        &install(node.with_config("{\n \"name\": x}")),
        "invalid-config",
        "line 2, column 10",
    );
    node.refuses(
        &install("--conflist /nowhere".into()),
        "invalid-config",
        "/nowhere",
    );
    node.refuses(
        &install(node.with_config(conflist("cbr0", "1.0.0", &["calico"]))),
        "missing-plugin",
        "--plugin calico=PATH",
    );
    node.refuses(
        &install(node.with_config(conflist("cbr0", "1.1.0", &["bridge"]))),
        "unsupported-cni-version",
        "bridge does not support CNI 1.1.0",
    );
    let real_elf = fs::read("/bin/sh").unwrap();
    for (content, kind, text) in [
        (&foreign_elf()[..], "wrong-architecture", "riscv64"),
        (
            &real_elf[..real_elf.len() / 2],
            "invalid-plugin",
            "truncated",
        ),
        (b"just text", "invalid-plugin", "neither"),
        (
            b"#!/bin/sh\necho '{\"msg\":\"sorry\"}'; exit 1",
            "invalid-plugin",
            "sorry",
        ),
        (b"#!/bin/sh\nyes", "invalid-plugin", "without end"),
        (b"#!/bin/sh\nsleep 600", "invalid-plugin", "no answer"),
    ] {
        node.refuses(
            &install(format!("--plugin bridge={}", node.input("bridge", content))),
            kind,
            text,
        )
        .says("nothing was changed");
    }
}

#[test]
fn plugins_that_the_config_does_not_name_are_needed_too() {
    for name in ["bridge", "host-local", "loopback", "flannel"] {
        let node = Node::new();
        node.refuses(
            &format!("install {} --skip {name}", release(OLD)),
            "missing-plugin",
            name,
        );
        assert!(!node.root.join("opt").exists() && !node.root.join("etc").exists());
    }
}

#[test]
fn a_plugin_whose_interpreter_is_absent_is_installed_with_a_warning() {
    let node = Node::new();
    node.install(
        OLD,
        &format!(
            "--plugin flannel={}",
            node.input("flannel", "#!/no/such/shell\n")
        ),
    )
    .warns("not-probed");
}

#[test]
fn a_downgrade_publishes_first_if_the_live_config_needs_the_newer_plugins() {
    let node = Node::new();
    node.install(OLD, &node.with_config(conflist("n", "1.0.0", &["bridge"])))
        .ok();
    let up = node
        .install(NEW, &node.with_config(conflist("n", "1.1.0", &["bridge"])))
        .ok();
    assert!(up.place_of("bridge") < up.place_of(OURS));
    node.refuses(
        &format!("install {} --no-conflist", release(OLD)),
        "unsupported-cni-version",
        OURS,
    );
    let down = node.run("rollback").ok();
    assert!(down.place_of(OURS) < down.place_of("bridge"));
}

#[test]
fn directories_may_be_symlinks() {
    let node = Node::new();
    for dir in ["opt/cni", "etc/cni", "data/bin", "data/conf"] {
        fs::create_dir_all(node.root.join(dir)).unwrap();
    }
    symlink("/data/bin", node.root.join(BIN)).unwrap();
    symlink("../../data/conf", node.root.join(CONF)).unwrap();
    node.install(OLD, "").ok();
    assert!(
        node.root.join(BIN).is_symlink()
            && node.root.join("data/bin/bridge").exists()
            && node.root.join("data/conf").join(OURS).exists()
    );
}

#[test]
fn a_user_who_may_not_write_is_told_before_any_download() {
    use std::os::unix::process::CommandExt;

    let node = Node::new();
    let server = Server::files(&node.mirror);
    fs::create_dir_all(node.bin("")).unwrap();
    chmod(node.bin(""), 0o555);
    // Through a descriptor, since the build directory may be closed to that user.
    let mut command = node.wrapped(
        "/proc/self/fd/0",
        &["install", "--output", "json", "--mirror", &server.url],
    );
    if nix::unistd::geteuid().is_root() {
        command.uid(65534);
    }
    Ran::of(command.stdin(fs::File::open(BINARY).unwrap()))
        .fails("permission-denied")
        .says(BIN)
        .says("run as root");
    assert!(server.requests().is_empty());
}

#[test]
fn two_names_for_one_directory_never_cost_a_declared_file() {
    let node = Node::installed(OLD);
    symlink("/etc/cni/net.d", node.root.join("alias")).unwrap();
    node.run("install --conf-dir /alias").changed(false);
    node.run("install --bin-dir /moved").changed(true);
    fs::remove_dir_all(node.bin("")).unwrap();
    symlink("../../moved", node.root.join(BIN)).unwrap();
    node.run("install --prune").ok();
    assert!(node.has(OLD));
    node.run("rollback").ok();
    assert!(node.has(OLD));
    node.run("uninstall --restore").ok();
    assert!(node.files().is_empty());
}

#[test]
fn a_slow_upgrade_does_not_revert_a_config_that_changed_meanwhile() {
    let node = Node::installed(OLD);
    let (dir, gate) = (node.mirror.clone(), node.outside("gate"));
    let server = Server::new(move |request, out| {
        eventually("the gate opens", || fs::exists(&gate).unwrap());
        serve_file(&dir, request, out);
    });
    let mut upgrade = Process::start(&mut node.command(&format!(
        "install {} --mirror {}",
        release(NEW),
        server.url
    )));
    eventually("it is downloading", || !server.requests().is_empty());
    node.run(&format!(
        "install {}",
        node.with_config(conflist("cbr0", "1.0.0", &["flannel"]))
    ))
    .ok();
    node.input("gate", "");
    assert_eq!(upgrade.exit_code(), Some(0));
    assert!(node.has(NEW) && node.chain() == ["flannel"]);
}
