//! Each earlier release and the current binary take over each other's nodes, as in a rollout and
//! its undo.

use std::fs;

use crate::support::*;

/// The binary that writes the node, and the one that takes it over.
fn both_ways() -> Vec<(String, String)> {
    let mut pairs = Vec::new();
    for release in Released::ALL {
        pairs.push((release.binary(), binary_under_test()));
        pairs.push((binary_under_test(), release.binary()));
    }
    pairs
}

#[track_caller]
fn assert_restores(prepared: &Prepared, binary: &str, at: &str) {
    let node = &prepared.node;
    node.run_with(binary, "uninstall --restore").ok();
    assert_eq!(node.files(), prepared.pristine, "{at}");
    assert!(
        prepared.lost().is_empty(),
        "{at}: lost {:?}",
        prepared.lost()
    );
}

#[test]
#[ignore = "needs the releases"]
fn each_binary_repairs_upgrades_rolls_back_and_restores_the_node_of_the_other() {
    for (writer, taker) in both_ways() {
        let at = format!("{taker} after {writer}");
        let prepared = Situation::Upgrade.prepare(&writer);
        let node = &prepared.node;
        let status = node.run_with(&taker, "status").ok();
        assert_eq!(status.json["plugins_version"], OLD, "{at}");
        node.run_with(&taker, &install_old(node)).changed(false);

        put(node.bin("bridge"), "drift");
        fs::remove_file(node.bin("vlan")).unwrap();
        node.run_with(&taker, "status").exits(3);
        node.run_with(&taker, "install").changed(true);
        assert!(node.has(OLD) && node.has_saved("drift"), "{at}");

        node.run_with(&taker, &install_new(node)).changed(true);
        assert!(node.has(NEW), "{at}");
        assert_eq!(node.chain(), ["flannel", "tap", "istio-cni"], "{at}");
        node.run_with(&writer, "status").ok();

        node.go_offline();
        node.run_with(&taker, "rollback").changed(true);
        assert!(node.has(OLD), "{at}");
        assert_eq!(node.chain(), ["flannel", "vlan", "istio-cni"], "{at}");
        assert_restores(&prepared, &taker, &at);
    }
}

#[test]
#[ignore = "needs the releases and the checkpoints feature"]
fn each_binary_makes_the_change_that_was_due_on_the_node_of_the_other() {
    for (writer, taker) in both_ways() {
        for situation in Situation::ALL {
            let at = format!("{situation:?} by {taker} after {writer}");
            let (alone, shared) = (situation.prepare(&writer), situation.prepare(&writer));
            alone.node.run_with(&writer, &alone.args).changed(true);
            shared.node.run_with(&taker, &shared.args).changed(true);
            assert_eq!(shared.node.files(), alone.node.files(), "{at}");
            assert_restores(&shared, &writer, &at);
        }
    }
}

#[test]
#[ignore = "needs the releases and the checkpoints feature"]
fn each_binary_takes_over_a_change_that_the_other_left_unfinished() {
    for (writer, taker) in both_ways() {
        for situation in Situation::ALL {
            let Prepared { node, args, .. } = situation.prepare(&writer);
            Ran::of(
                node.command_of(&writer, &args)
                    .env("CHECKPOINT_LOG", node.outside("log")),
            )
            .ok();
            let finished = node.files();
            let log = read(node.outside("log"));
            let checkpoints: Vec<&str> = log.lines().collect();
            assert!(
                checkpoints.len() > 3,
                "{situation:?} passes only {checkpoints:?}"
            );

            in_parallel(&checkpoints, |checkpoint| {
                let at = format!("{situation:?} by {writer}, killed at {checkpoint}, for {taker}");
                let interrupted = || {
                    let prepared = situation.prepare(&writer);
                    let mut command = prepared.node.command_of(&writer, &prepared.args);
                    Ran::of(command.env("CHECKPOINT", format!("kill@{checkpoint}")))
                        .was_killed(&at);
                    prepared
                };

                let prepared = interrupted();
                let node = &prepared.node;
                if node.state("intent.json").exists() {
                    node.run_with(&taker, "status").exits(3).says("interrupted");
                }
                node.run_with(&taker, &prepared.args).ok();
                assert_eq!(
                    (&node.files(), node.debris()),
                    (&finished, Vec::new()),
                    "{at}"
                );
                node.run_with(&taker, "status").ok();
                assert_restores(&prepared, &taker, &at);

                let mut prepared = interrupted();
                // A restore rightly leaves a newer config that was not yet retired.
                if situation == Situation::Repair && prepared.node.conf("05-stale.conf").exists() {
                    prepared.pristine.extend(
                        prepared
                            .node
                            .files()
                            .into_iter()
                            .filter(|(path, _)| path.ends_with("/05-stale.conf")),
                    );
                }
                // Until a first install has an intent, 0.1.0 finds nothing to undo, not even
                // debris.
                if situation != Situation::FirstInstall
                    || prepared.node.state("intent.json").exists()
                {
                    assert_restores(&prepared, &taker, &format!("{at}, then restored at once"));
                }
            });
        }
    }
}

#[test]
#[ignore = "needs the releases"]
fn a_node_goes_new_old_new_with_every_original_intact() {
    for release in Released::ALL {
        go_new_old_new(release);
    }
}

fn go_new_old_new(release: Released) {
    let (new, old) = (binary_under_test(), release.binary());
    for last in [&new, &old] {
        let mut prepared = Situation::Repair.prepare(&new);
        // This path is first taken by the old binary.
        put(prepared.node.bin("tap"), plugin("tap", "v0.0.1"));
        prepared.pristine.extend(
            prepared
                .node
                .files()
                .into_iter()
                .filter(|(path, _)| path.ends_with("/tap")),
        );
        prepared.displaced.push(plugin("tap", "v0.0.1"));
        let node = &prepared.node;
        node.run_with(&new, "install").changed(true);

        // The new binary gives a path up, and takes it again from a package.
        put(node.bin("portmap"), plugin("portmap", "v0.0.3"));
        prepared.displaced.push(plugin("portmap", "v0.0.3"));
        node.run_with(&new, &format!("{} --skip portmap", install_old(node)))
            .ok();
        node.run_with(&new, &install_old(node)).changed(true);

        for (binary, args) in [
            (&old, install_new(node)),
            (&new, "rollback".into()),
            (&old, "rollback".into()),
            (&new, install_old(node)),
        ] {
            node.run_with(binary, &args).changed(true);
            node.run_with(&old, "status").ok();
            node.run_with(&new, "status").ok();
            assert!(
                prepared.lost().is_empty(),
                "{binary} {args}: lost {:?}",
                prepared.lost()
            );
            assert_eq!(node.chain().last().unwrap(), "istio-cni", "{binary} {args}");
        }
        assert_restores(&prepared, last, last);
    }
}

#[test]
#[ignore = "needs the releases"]
fn each_release_takes_over_a_node_with_a_source_further_networks_and_variables() {
    for release in Released::ALL {
        take_over_further_networks(&binary_under_test(), &release.binary());
    }
}

#[test]
#[ignore = "needs the releases"]
fn a_node_on_which_0_2_0_put_a_source_further_networks_and_variables_is_taken_over() {
    take_over_further_networks(&Released::V0_2_0.binary(), &binary_under_test());
}

/// `taker` repairs and upgrades the node of `writer`, which then returns. Either may restore it,
/// after any of those steps.
fn take_over_further_networks(writer: &str, taker: &str) {
    for (steps, last) in [
        (0, taker),
        (1, taker),
        (1, writer),
        (2, taker),
        (2, writer),
        (3, taker),
        (3, writer),
    ] {
        let at = format!("{last} after {steps} steps");
        let node = Node::new();
        put(node.bin("extra"), plugin("extra", "v0.0.1"));
        put(
            node.conf("20-storage.conflist"),
            conflist("theirs", "1.0.0", &["bridge"]),
        );
        let pristine = node.files();

        let archive = archive_of(&["extra"], "v5.0.0");
        let table = source(
            "more",
            &format!("{:?}", node.input("more.tgz", &archive)),
            &archive,
            "",
        );
        let template = conflist("cbr0", "1.0.0", &["bridge"]).replace("}]", r#","mtu":${MTU}}]"#);
        let network = node.input(
            "20-storage.conflist",
            conflist("storage", "1.0.0", &["extra"]),
        );
        let settings = node.input("settings.toml", table);
        let install = format!(
            "install {} --config {settings} --network {network} --var MTU=1400 {}",
            release(OLD),
            node.with_config(&template)
        );
        node.run_with(writer, &install).changed(true);
        let written = node.files();
        node.run_with(taker, "status").ok();

        if steps >= 1 {
            fs::remove_file(node.bin("extra")).unwrap();
            fs::remove_file(node.conf(OURS)).unwrap();
            node.run_with(taker, "install").changed(true);
            assert_eq!(node.files(), written, "{at}");
        }
        if steps >= 2 {
            node.run_with(taker, &install_new(&node)).changed(true);
            assert!(
                node.bin("extra").exists()
                    && read(node.conf("20-storage.conflist")).contains("extra"),
                "{at}"
            );
        }
        if steps >= 3 {
            node.run_with(writer, &install).changed(true);
            assert_eq!(
                read(node.conf(OURS)),
                template.replace("${MTU}", "1400"),
                "{at}"
            );
            node.run("status").ok().says("20-storage.conflist");
        }
        node.run_with(last, "uninstall --restore").ok();
        assert_eq!(node.files(), pristine, "{at}");
    }
}

const STORAGE: &str = "20-storage.conflist";
const BACKUP: &str = "30-backup.conflist";

/// A node with two further networks, of which one has displaced another program's file.
fn with_further_networks() -> Prepared {
    let node = Node::new();
    let theirs = conflist("theirs", "1.0.0", &["bridge"]);
    put(node.conf(STORAGE), &theirs);
    let pristine = node.files();

    let mut args = release(OLD);
    for name in [STORAGE, BACKUP] {
        let file = node.input(name, conflist(name, "1.0.0", &["bridge"]));
        args += &format!(" --network {file}");
    }
    node.run(&format!("install {args}")).changed(true);
    Prepared {
        node,
        args,
        pristine,
        displaced: vec![theirs],
    }
}

#[test]
#[ignore = "needs the releases"]
fn nothing_is_lost_when_0_1_0_retires_further_networks() {
    let (new, old) = (binary_under_test(), Released::V0_1_0.binary());
    for (comes_back, last) in [(false, &old), (false, &new), (true, &old), (true, &new)] {
        let prepared = with_further_networks();
        let node = &prepared.node;
        let written = node.files();

        node.run_with(&old, "install --exclusive").changed(true);
        assert_eq!(names(node.conf("")), [OURS]);
        if comes_back {
            node.run("status").exits(3).says(STORAGE);
            node.run("install").changed(true);
            assert_eq!(node.files(), written);
        }
        assert_restores(&prepared, last, &format!("{last}, back: {comes_back}"));
    }
}

#[test]
#[ignore = "needs the releases"]
fn a_saved_edit_of_a_further_network_outlasts_its_retirement_by_0_1_0() {
    let node = with_further_networks().node;
    let edit = conflist("edited", "1.0.0", &["bridge"]);
    put(node.conf(BACKUP), &edit);
    node.run("install").changed(true);

    node.run_with(&Released::V0_1_0.binary(), "install --exclusive")
        .changed(true);
    assert_eq!(node.copies_of(&edit), ["originals/later"]);

    for release in Released::ALL {
        node.run_with(&release.binary(), "uninstall --restore").ok();
        assert_eq!(node.copies_of(&edit), ["originals/later"]);
    }
}

#[test]
#[ignore = "needs the releases"]
fn further_networks_stay_if_0_1_0_is_told_to_keep_them() {
    let node = with_further_networks().node;
    let written = node.files();

    let install = format!("install --exclusive --keep-config {STORAGE} --keep-config {BACKUP}");
    node.run_with(&Released::V0_1_0.binary(), &install).ok();
    assert_eq!(node.files(), written);
    node.run("status").ok();
}

#[test]
#[ignore = "needs the releases"]
fn a_watcher_publishes_again_the_networks_that_0_1_0_retires() {
    let old = Released::V0_1_0.binary();
    for last in [&old, &binary_under_test()] {
        let prepared = with_further_networks();
        let node = &prepared.node;
        let written = node.files();
        let watcher = node.watch(&prepared.args);

        for _ in 0..2 {
            let ran = node.run_with(&old, "install --exclusive").ok();
            assert!(ran.each("actions", "kind").contains(&"retire"));
            eventually("the networks are back", || {
                node.conf(STORAGE).exists() && node.conf(BACKUP).exists()
            });
        }
        watcher.stop();
        assert_eq!(node.files(), written);
        assert_restores(&prepared, last, last);
    }
}

#[test]
#[ignore = "needs the releases"]
fn nothing_is_lost_when_a_watcher_of_0_1_0_fights_a_newer_one_over_further_networks() {
    let prepared = with_further_networks();
    let node = &prepared.node;
    let written = node.files();

    let newer = node.watch(&prepared.args);
    let mut command = node.command_of(&Released::V0_1_0.binary(), "watch --exclusive");
    let older = Watcher::start(&mut command);
    eventually("one of them reports the contest", || {
        newer.metric("contested_files") + older.metric("contested_files") > 0
    });
    older.stop();
    newer.stop();

    node.run("install").ok();
    assert_eq!(node.files(), written);
    assert_restores(&prepared, &binary_under_test(), "after the fight");
}
