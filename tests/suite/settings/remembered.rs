//! Tests that a node remembers its settings, and that a run changes only those that it names.

use std::fs;

use nix::sys::signal::Signal;
use serde_json::json;

use crate::support::*;

const STORAGE: &str = "20-storage.conflist";
const BACKUP: &str = "30-backup.conflist";
const SECRET: &str = "hunter2";

/// Returns each setting that `status` lists, as `NAME VALUE`. It leaves out the mirror and the
/// versions, which every test has.
fn in_force(node: &Node) -> Vec<String> {
    let status = node.run("status");
    let rows = status
        .each("settings", "name")
        .into_iter()
        .zip(status.each("settings", "value"));
    rows.filter(|(name, _)| *name != "mirror" && !name.ends_with("-version"))
        .map(|(name, value)| format!("{name} {value}"))
        .collect()
}

/// Runs the binary without the variable that gives every other run its mirror. The dead proxy of
/// `Node::command` stays, so a run that falls back to GitHub cannot reach it.
fn run_without_mirror(node: &Node, args: &str) -> Ran {
    Ran::of(
        node.command(&format!("{args} --retry-for 0 -o json"))
            .env_remove("CNI_INSTALLER_MIRROR"),
    )
}

fn network_flag(node: &Node, file: &str) -> String {
    format!(
        "--network {}",
        node.input(file, conflist(&file[3..7], "1.0.0", &["bridge"]))
    )
}

fn settings_flag(node: &Node, text: &str) -> String {
    format!("--config {}", node.input("config.toml", text))
}

/// Returns a conflist whose bridge has a field `token` with this text.
fn with_token(token: &str) -> String {
    json!({"name": "n", "cniVersion": "1.0.0", "plugins": [{"type": "bridge", "token": token}]})
        .to_string()
}

#[test]
fn an_upgrade_changes_only_the_version_and_a_rerun_writes_nothing() {
    let node = Node::new();
    put(node.bin("tap"), plugin("tap", "vendor"));
    let config = node.with_config(conflist("n", "1.0.0", &["bridge"]));
    node.install(
        OLD,
        &format!("{config} --skip tap --remove portmap --exclusive"),
    )
    .ok();
    let before = in_force(&node);

    node.run(&format!("install --plugins-version {NEW}"))
        .changed(true);
    assert_eq!(read(node.bin("bridge")), plugin("bridge", NEW));
    assert_eq!(read(node.bin("tap")), plugin("tap", "vendor"));
    assert!(!node.bin("portmap").exists());
    assert_eq!(in_force(&node), before);

    let stamps = node.stamps();
    node.run("install").changed(false);
    node.install(NEW, "--skip tap").changed(false);
    assert_eq!(node.stamps(), stamps);
}

#[test]
fn the_mirror_and_require_pin_are_kept_and_named_when_they_fail() {
    let node = Node::new();
    let server = Server::files(&node.mirror);
    let run = |args: &str| run_without_mirror(&node, &format!("install {args}"));
    let pin = |version| {
        format!(
            "--plugins-version {version} --plugins-sha256 {}",
            sha256(archive(version))
        )
    };
    let mirror = server.url.replace("://", &format!("://user:{SECRET}@"));
    run(&format!(
        "--no-conflist --mirror {mirror} --require-pin {}",
        pin(OLD)
    ))
    .ok();
    assert!(!read(node.state("record.json")).contains(SECRET));

    run(&format!("--plugins-version {OLD}")).changed(false);
    run(&format!("--plugins-version {NEW}"))
        .fails("unverified")
        .says("clear it with --require-pin=false");
    run(&pin(NEW)).changed(true);

    node.go_offline();
    run("").changed(false);
    run("--plugins-version v99.9.9 --require-pin=false")
        .fails("download")
        .says("clear it with --mirror=")
        .says("use --auth-file");
    run("--mirror=").changed(true).says("mirror unset");
}

#[test]
fn the_conflist_keeps_its_name_and_mode() {
    let node = Node::new();
    node.install(OLD, "--conflist-name 05-lab.conflist --conflist-mode 0644")
        .ok();
    let config = node.with_config(conflist("cbr0", "1.0.0", &["bridge"]));
    node.run(&format!("install {config}")).changed(true);
    node.run("install --reuse-settings=false").changed(false);
    assert_eq!(names(node.conf("")), ["05-lab.conflist"]);
    assert!(in_force(&node).contains(&"conflist-mode 0644".into()));
}

#[test]
fn a_list_grows_by_flag_until_an_empty_value_clears_it() {
    let node = Node::installed(OLD);
    for file in [STORAGE, BACKUP] {
        node.run(&format!("install {}", network_flag(&node, file)))
            .changed(true);
        fs::remove_file(node.outside(file)).unwrap();
    }
    assert_eq!(names(node.conf("")), [OURS, STORAGE, BACKUP]);
    node.run(&format!(
        "install --network= {}",
        network_flag(&node, BACKUP)
    ))
    .changed(true);
    assert_eq!(names(node.conf("")), [OURS, BACKUP]);

    node.run("install --network= --skip a --ca-file /ca.pem")
        .ok();
    node.run("install --skip b, --ca-file=").ok();
    assert_eq!(in_force(&node), ["skip a, b"]);
}

#[test]
fn a_file_unsets_its_own_keys_and_never_a_flags() {
    let node = Node::new();
    node.install(OLD, &network_flag(&node, STORAGE)).ok();
    for text in ["# only comments\n", ""] {
        node.watch(&settings_flag(&node, text)).stop();
        assert!(node.conf(STORAGE).exists());
    }

    let file = settings_flag(&node, "skip = ['a']\nexclusive = true");
    node.run(&format!("install {file} --network= --skip b"))
        .ok();
    node.run("install").changed(false);
    node.run(&format!("install {}", settings_flag(&node, "")))
        .warns("empty-settings-file")
        .changed(false);
    node.run(&format!("install {}", settings_flag(&node, "skip = [")))
        .fails("settings");
    node.run(&format!(
        "install --config {}",
        node.input("other.toml", "# nothing")
    ))
    .changed(false);
    assert_eq!(in_force(&node), ["skip a", "skip b", "exclusive true"]);

    node.run(&format!("install {}", settings_flag(&node, "# nothing")))
        .warns("settings-dropped")
        .says("--skip a, --exclusive");
    assert_eq!(in_force(&node), ["skip b"]);
    node.run(&format!("install {}", settings_flag(&node, "skip = ['c']")))
        .warns("settings-dropped")
        .says("--skip b");
    assert_eq!(in_force(&node), ["skip c"]);
}

#[test]
fn a_list_that_is_read_again_unchanged_keeps_what_flags_have_added() {
    let node = Node::installed(OLD);
    let file = settings_flag(&node, "skip = ['tap']");
    node.run(&format!("install {file}")).ok();
    node.run(&format!(
        "install --skip vlan {}",
        network_flag(&node, STORAGE)
    ))
    .ok();
    let before = in_force(&node);
    put(node.bin("vlan"), plugin("vlan", "vendor"));

    node.watch(&file).stop();
    node.run(&format!("install {file}")).changed(false);
    assert_eq!(in_force(&node), before);
    assert_eq!(read(node.bin("vlan")), plugin("vlan", "vendor"));
}

#[test]
fn a_name_that_is_taken_out_of_the_file_is_unset_at_once() {
    let node = Node::new();
    node.install(
        OLD,
        &settings_flag(&node, "conflist-name = '05-lab.conflist'"),
    )
    .ok();
    node.run(&format!("install {}", settings_flag(&node, "# nothing")))
        .warns("settings-dropped")
        .says("--conflist-name 05-lab.conflist");
    assert_eq!(names(node.conf("")), [OURS]);
}

#[test]
fn a_file_that_undoes_a_rollback_is_reported() {
    let node = Node::installed(OLD);
    let file = settings_flag(&node, &format!("plugins-version = '{NEW}'"));
    node.run(&format!("install {file}")).ok();
    node.run("rollback").ok();
    node.run(&format!("install {file}"))
        .warns("settings-will-return")
        .says("rollback undid: plugins-version");
}

#[test]
fn an_archive_that_has_gone_is_named_in_place_of_the_mirror() {
    let node = Node::new();
    let file = node.input("plugins.tgz", archive(OLD));
    let pin = sha256(archive(OLD));
    node.run(&format!(
        "install --no-conflist --skip flannel,portmap --plugins-archive {file} --plugins-sha256 {pin}"
    ))
    .ok();
    fs::remove_file(&file).unwrap();
    let ran = run_without_mirror(&node, "install --skip= --skip flannel")
        .exits(1)
        .says("name another with --plugins-archive");
    assert!(!ran.stdout.contains("--mirror="), "{ran:?}");
}

#[test]
fn a_run_that_reuses_nothing_keeps_only_the_release_and_the_conflist() {
    let node = Node::new();
    let config = node.with_config(conflist("n", "1.0.0", &["bridge"]));
    node.install(
        OLD,
        &format!("{config} --remove portmap {}", network_flag(&node, STORAGE)),
    )
    .ok();
    node.run("install --reuse-settings=false")
        .warns("settings-dropped");
    assert!(node.has(OLD) && !node.conf(STORAGE).exists());
    assert_eq!(node.chain(), ["bridge"]);
}

#[test]
fn a_contradiction_with_a_remembered_setting_says_how_to_clear_it() {
    let node = Node::new();
    node.install(OLD, "--skip tap").ok();
    node.refuses("install --remove tap", "settings", "clear it with --skip=");
    node.run("install --remove tap --skip=").changed(true);
}

#[test]
fn a_contradiction_names_only_the_remembered_items_that_are_part_of_it() {
    let node = Node::new();
    node.install(OLD, "--skip vlan --remove ta*").ok();
    let ran = node.run("install --skip tap").fails("settings");
    assert!(ran.stdout.contains("--remove=ta* is remembered"));
    assert!(!ran.stdout.contains("--skip=vlan"));
}

#[test]
fn an_edited_source_is_reported_with_the_command_that_applies_it() {
    let node = Node::new();
    let source = node.input("extra", plugin("extra", OLD));
    let local = format!("--plugin extra={source}");
    put(node.root.join("run/vars"), "T=one");
    let config = node.with_config(with_token("${T}"));
    node.install(OLD, &format!("{config} {local} --vars-file /run/vars"))
        .ok();
    assert!(
        !node
            .run("install")
            .changed(false)
            .stdout
            .contains("source-changed")
    );

    put(node.root.join("run/vars"), "T=two");
    node.input("extra", plugin("extra", NEW));
    node.with_config(with_token("${T}!"));
    let ran = node.run("install").warns("source-changed").changed(false);
    ran.says(&config)
        .says(&format!("--plugin 'extra={source}'"))
        .says("install --vars-file /run/vars");
    node.run(&format!("install {config} {local}")).changed(true);
    assert!(read(node.conf(OURS)).contains("two!"));
}

#[test]
fn a_new_value_fills_in_the_recorded_template() {
    let node = Node::new();
    node.install(
        OLD,
        &format!(
            "{} --var A=1,B=2",
            node.with_config(with_token("${A}-${B}"))
        ),
    )
    .ok();
    fs::remove_file(node.outside("cni-conf.json")).unwrap();
    node.run("install --var B=3").changed(true);
    assert!(read(node.conf(OURS)).contains("1-3"));
    node.refuses("install --var=", "invalid-config", "${A}");
}

#[test]
fn a_rollback_brings_back_the_earlier_settings() {
    let node = Node::installed(OLD);
    node.run("install --keep-config a").changed(true);
    node.run("install --exclusive").changed(true);
    node.run("history").ok().says("exclusive set");
    node.run("rollback").ok().says("exclusive unset");
    node.run("install").changed(false);
    assert_eq!(in_force(&node), ["keep-config a"]);
    Ran::of(&mut node.command("install --dry-run -v --skip b"))
        .ok()
        .says("SETTING")
        .says("--keep-config");
}

#[test]
fn a_rollback_outlasts_a_restart_of_the_watcher_and_a_reboot() {
    let node = Node::installed(OLD);
    let flags = format!(
        "{} --vars-file /run/vars",
        node.with_config(with_token("${T}").replace("\"n\"", "\"cbr0\""))
    );
    let before = read(node.conf(OURS));
    put(node.root.join("run/vars"), "T=bad");
    node.watch(&flags).stop();
    node.run("rollback").changed(true);

    node.watch(&flags).stop();
    fs::remove_file(node.root.join("run/vars")).unwrap();
    let watcher = node.watch(&flags);
    watcher.process.logs("the rollback stands");
    put(node.root.join("run/vars"), "T=bad");
    eventually("the values are seen", || {
        watcher.process.log().matches("the rollback stands").count() > 1
    });
    assert_eq!(read(node.conf(OURS)), before);

    watcher.process.signal(Signal::SIGHUP);
    eventually("the settings are back", || {
        read(node.conf(OURS)).contains("bad")
    });
}

#[test]
fn a_running_watcher_completes_another_runs_configs_and_adds_nothing() {
    let node = Node::new();
    let watcher = node.watch(&release(OLD));
    let storage = node.input(STORAGE, with_token("${T}"));
    node.install(NEW, &format!("--network {storage} --vars-file /run/vars"))
        .warns("config-waiting");
    put(node.root.join("run/vars"), "T=one");
    eventually("it is published", || node.conf(STORAGE).exists());
    watcher.stop();
    assert!(node.has(NEW));

    node.run("rollback").ok();
    assert!(node.has(OLD) && !node.conf(STORAGE).exists());
}

#[test]
fn a_comma_does_not_cut_a_value_in_silence() {
    let node = Node::new();
    let config = node.with_config(with_token("${T}"));
    let refused = node
        .install(OLD, &format!("{config} --var T=user=cni,password={SECRET}"))
        .fails("settings")
        .says("comma");
    assert!(!refused.stdout.contains("password") && !refused.stdout.contains(SECRET));
    node.install(OLD, &format!(r"{config} --var T=user=cni\,password=x"))
        .ok();
    assert!(read(node.conf(OURS)).contains("user=cni,password=x"));
}

#[test]
fn a_secret_is_in_no_diff_even_once_it_is_rotated_or_removed() {
    let node = Node::new();
    put(node.root.join("run/vars"), format!("T='{SECRET}\"'"));
    let flags = format!(
        "{} --vars-file /run/vars",
        node.with_config(with_token("Bearer ${T}"))
    );
    let is_masked = |args: &str| {
        let ran = node
            .run(&format!("{args} --dry-run -v"))
            .ok()
            .says("Bearer ${T}");
        assert!(!format!("{ran:?}").contains(SECRET), "{ran:?}");
    };
    is_masked(&format!("install {} {flags}", release(OLD)));
    node.install(OLD, &flags).ok();

    put(node.root.join("run/vars"), format!("T={SECRET}-new"));
    is_masked(&format!("install {flags}"));
    node.with_config(conflist("n", "1.0.0", &["bridge"]));
    is_masked(&format!("install {flags}"));
    node.run(&format!("install {flags}")).ok();
    is_masked("rollback");
}

#[test]
#[ignore = "needs root and .ci/install"]
fn a_secret_is_not_in_a_plugins_error() {
    let live = live::Live::with_plugins("v1.3.0");
    let ipam = json!({"type": "host-local", "subnet": "${T}"});
    let config = live::chain_of("1.0.0", &[live::bridge(json!({"ipam": ipam}))]);
    let refused = live
        .install(&config, &format!("--var T={SECRET}"))
        .fails("trial-failed")
        .says("${T}");
    let forced = live
        .install(&config, &format!("--var T={SECRET} --force"))
        .ok();
    for ran in [
        refused,
        forced,
        live.run("status").says("${T}"),
        live.run("doctor"),
    ] {
        assert!(!format!("{ran:?}").contains(SECRET), "{ran:?}");
    }
}

#[test]
fn no_conflist_says_that_ours_stays_live() {
    let node = Node::installed(OLD);
    for _ in 0..2 {
        node.run("install --no-conflist")
            .warns("conflist-left")
            .says(&format!("rm /{CONF}/{OURS}"));
    }
    fs::remove_file(node.conf(OURS)).unwrap();
    assert!(!node.run("install").ok().stdout.contains("conflist-left"));
}

#[test]
fn the_rules_of_an_earlier_release_are_kept_unless_a_file_takes_them_over() {
    for name in [
        "nodes-0.1.0/upgraded",
        "nodes-0.2.0/upgraded",
        "nodes-0.3.0/upgraded",
    ] {
        let FrozenNode { node, current, .. } = FrozenNode::open(name);
        let (before, generation) = (
            in_force(&node),
            node.run("status").json["generation"].clone(),
        );
        let stamps = node.stamps();
        run_without_mirror(&node, "install").changed(false);
        assert_eq!(
            node.stamps().get(&node.state("record.json")),
            stamps.get(&node.state("record.json")),
            "{name}"
        );

        node.run(&format!(
            "install {}",
            settings_flag(&node, "# only comments")
        ))
        .ok();
        assert_eq!(node.run("status").json["generation"], generation, "{name}");
        node.run(&format!(
            "install {}",
            settings_flag(&node, "trial = 'off'")
        ))
        .changed(false);
        assert_eq!(
            (in_force(&node), node.listing()),
            (before, current),
            "{name}"
        );
    }

    let node = FrozenNode::open("nodes-0.3.0/upgraded").node;
    assert!(
        in_force(&node)
            .iter()
            .any(|setting| setting.starts_with("network "))
    );
    node.run(&format!(
        "install {}",
        settings_flag(&node, "exclusive = false")
    ))
    .warns("settings-dropped");
    assert!(
        !in_force(&node)
            .iter()
            .any(|setting| setting.starts_with("network "))
    );
}

#[test]
fn a_file_that_only_says_how_to_download_takes_over_no_rule_of_an_earlier_release() {
    let FrozenNode { node, current, .. } = FrozenNode::open("nodes-0.3.0/upgraded");
    let before = in_force(&node);
    let file = settings_flag(&node, "mirror = ['/nowhere']\ntrial = 'off'");
    run_without_mirror(&node, &format!("install {file}")).ok();
    assert_eq!((in_force(&node), node.listing()), (before, current));
}

#[test]
fn a_rollback_to_an_earlier_releases_generation_keeps_the_mirror_and_require_pin() {
    let node = FrozenNode::open("nodes-0.3.0/upgraded").node;
    run_without_mirror(&node, "install --mirror /nowhere --require-pin").ok();
    node.run("rollback").ok();
    let status = node.run("status");
    let names = status.each("settings", "name");
    assert!(
        names.contains(&"mirror") && names.contains(&"require-pin"),
        "{names:?}"
    );
}

#[test]
fn rules_that_an_earlier_release_changed_win_over_the_declaration() {
    let node = Node::new();
    node.install(OLD, "--keep-config a").ok();
    let mut record: serde_json::Value =
        serde_json::from_str(&read(node.state("record.json"))).unwrap();
    record["current"]["rules"]["keep_config"] = json!(["b"]);
    put(node.state("record.json"), record.to_string());
    node.run("install").ok();
    assert_eq!(in_force(&node), ["keep-config b"]);
}
