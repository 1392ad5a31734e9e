//! Tests of the short flags `-n`, `-o`, `-q` and `-v`, of `history --last`, and of guessed flags.

use crate::support::*;

fn text(node: &Node, args: &str) -> Ran {
    Ran::of(&mut node.command(args))
}

#[test]
fn n_is_a_dry_run_and_o_chooses_the_output() {
    let node = Node::installed(OLD);
    let stamps = node.stamps();
    for args in [
        "uninstall -n -o json",
        "uninstall -nvojson",
        "uninstall -qn -o=json",
    ] {
        assert_eq!(text(&node, args).changed(true).json["dry_run"], true);
    }
    assert_eq!(node.stamps(), stamps);
    text(&node, "status -o json --no-such-flag").fails("settings");
}

#[test]
fn q_leaves_the_exit_status_the_warnings_the_errors_and_what_was_asked_for() {
    let node = Node::new();
    let mirror = node.outside("copy");
    for args in [
        format!("install {}", release(OLD)),
        format!("check {}", release(OLD)),
        format!("fetch {} --to {mirror}", release(OLD)),
        "status".into(),
    ] {
        let ran = text(&node, &format!("{args} -q")).ok();
        assert_eq!(ran.stdout, "", "{args}");
        assert!(!ran.stderr.contains("INFO"), "{ran:?}");
    }
    put(node.bin("vlan"), "drift");
    for command in ["status -q", "doctor -q"] {
        assert_eq!(text(&node, command).exits(3).stdout, "");
    }
    text(&node, "rollback -q")
        .exits(1)
        .says("no previous generation");
    text(&node, "check -q --offline --trial perhaps")
        .exits(2)
        .says("bad value for --trial");
    text(&node, "history -q").says("generation 1");
    text(&node, "uninstall -q").ok().says("WARN");
}

#[test]
fn v_shows_settings_decisions_and_files_but_no_secret() {
    let node = Node::new();
    let args = format!(
        "install -n {} --mirror {},https://me:hunter2@mirror.invalid --var TOKEN=hunter2",
        release(OLD),
        node.mirror.display()
    );
    let verbose = text(&node, &format!("{args} -q -v")).ok();
    assert!(!format!("{verbose:?}").contains("hunter2"), "{verbose:?}");
    let usual = text(&node, &args).ok();
    for detail in ["CNI_INSTALLER_ROOT", "rule=", "create /opt/cni/bin/bridge"] {
        assert!(format!("{verbose:?}").contains(detail), "{detail}");
        assert!(!format!("{usual:?}").contains(detail), "{detail}");
    }
}

#[test]
fn last_lists_the_newest_events_oldest_first() {
    let node = Node::installed(OLD);
    node.install(NEW, "").ok();
    node.run("rollback").ok();
    let all = node.run("history").ok();
    let all = all.each("events", "summary");
    for (last, first) in [(0, 3), (2, 1), (9, 0)] {
        let ran = node.run(&format!("history --last {last}")).ok();
        assert_eq!(ran.each("events", "summary"), all[first..]);
    }
    node.run("history --last many").fails("settings");
}

#[test]
fn a_guessed_command_or_flag_is_answered_with_the_right_one() {
    let node = Node::new();
    for (guess, advice) in [
        ("upgrade", "install --plugins-version"),
        ("undo", "`rollback`"),
        ("list", "`status`"),
        ("install --version v1.9.1", "install --plugins-version"),
        ("install --mtu=1400", "net-conf.json"),
    ] {
        let ran = text(&node, guess).exits(2).says(advice);
        assert!(!ran.stderr.contains("similar"), "{ran:?}");
    }
}
