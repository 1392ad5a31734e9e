//! Tests of how `--dry-run` and a real run describe a change.

use serde_json::json;

use crate::support::*;

fn text_of(node: &Node, args: &str) -> String {
    let ran = Ran::of(&mut node.command(args)).ok();
    ran.stdout + &ran.stderr
}

/// Stock flannel's, with an MTU and an entry that somebody added by hand.
fn hand_edited() -> String {
    let flannel = json!({"type": "flannel", "delegate": {"hairpinMode": true, "isDefaultGateway": true, "mtu": 1400}});
    let portmap = json!({"type": "portmap", "capabilities": {"portMappings": true}});
    json!({"name": "cbr0", "cniVersion": "0.3.1", "plugins": [flannel, portmap, {"type": "bandwidth", "token": "s3cret"}]})
        .to_string()
}

#[test]
fn a_dry_run_shows_what_a_config_would_lose_and_a_real_run_keeps_its_content_to_itself() {
    // The config in use may have our name, or another.
    for name in [OURS, "05-flannel.conflist"] {
        let node = Node::new();
        put(node.conf(name), hand_edited());
        if name == OURS {
            put(node.conf("05-old.conf"), single("old", "bridge"));
        }
        let stock = include_str!("../../../data/flannel.conflist");
        let install = format!("install {} {}", release(OLD), node.with_config(stock));

        let planned = text_of(&node, &format!("{install} --dry-run"));
        assert!(
            planned.contains("  - plugins[flannel].delegate.mtu: 1400\n"),
            "{planned}"
        );
        assert!(
            planned.contains("  - plugins[bandwidth]: {") && !planned.contains("portmap]"),
            "{planned}"
        );
        assert!(
            planned.contains("saving it in /var/lib/cni-installer/originals/first")
                && !planned.contains('\x1b')
        );

        let dry = node.run(&format!("{install} --dry-run")).ok();
        let changes = dry.json["diffs"][0]["changes"].as_array().unwrap();
        assert!(
            changes.contains(&json!({"field": "plugins[flannel].delegate.mtu", "before": 1400}))
        );
        assert_eq!(
            dry.json["diffs"][0]["compared_with"].is_null(),
            name == OURS
        );

        let done = text_of(&node, &install);
        assert!(
            done.contains("pods still need flanneld")
                && !done.contains("s3cret")
                && !done.contains("1400"),
            "{done}"
        );
        let summary = |text: &str| {
            text.lines()
                .filter(|line| line.contains(" /"))
                .map(String::from)
                .collect::<Vec<_>>()
        };
        assert_eq!(
            summary(&done),
            summary(&planned.replace("    compared with /", ""))
        );

        let undone = text_of(&node, "uninstall --restore --dry-run");
        assert!(undone.contains("+ plugins[bandwidth]: {"), "{undone}");
    }
}

#[test]
fn a_release_takes_one_line_and_a_retirement_says_why_and_where() {
    let node = Node::installed(OLD);
    put(node.conf("05-old.conf"), single("old", "bridge"));
    put(node.root.join("run/flannel/subnet.env"), live::SUBNET_FILE);
    let upgrade = format!("install {} --dry-run", release(NEW));

    let planned = text_of(&node, &upgrade);
    assert!(
        planned.starts_with("plugins v0.1.0 -> v0.2.0: create 1, replace 4 in /opt/cni/bin\n"),
        "{planned}"
    );
    assert!(
        !planned.contains("/opt/cni/bin/") && !planned.contains("still need"),
        "{planned}"
    );

    let json = node.run(&upgrade).ok().json;
    assert_eq!(
        json["releases"],
        json!([{"name": "plugins", "from": OLD, "to": NEW}])
    );
    let retired = json["actions"]
        .as_array()
        .unwrap()
        .iter()
        .find(|action| action["kind"] == "retire")
        .unwrap();
    let (cause, place) = (
        retired["cause"].as_str().unwrap(),
        retired["saved_in"].as_str().unwrap(),
    );
    assert!(planned.contains(&format!(
        "retire /etc/cni/net.d/05-old.conf ({cause}), saving it in {place}\n"
    )));

    node.install(NEW, "").ok();
    assert!(
        names(node.root.join(&place[1..]))
            .iter()
            .any(|name| name.starts_with("05-old"))
    );
}

#[test]
fn a_diff_is_coloured_on_a_terminal_unless_no_color_is_set() {
    let node = Node::installed(OLD);
    let args = format!(
        "install --dry-run {}",
        node.with_config(conflist("cbr0", "1.0.0", &["bridge"]))
    );
    for (no_color, is_coloured) in [("", true), ("1", false)] {
        let terminal = nix::pty::openpty(None, None).unwrap();
        let mut command = node.command(&args);
        let mut child = command
            .env("NO_COLOR", no_color)
            .env("TERM", "xterm")
            .stdout(terminal.slave)
            .spawn()
            .unwrap();
        drop(command);

        // The end of a terminal reads as an error.
        let mut shown = Vec::new();
        let _ = std::io::copy(&mut std::fs::File::from(terminal.master), &mut shown);
        assert!(child.wait().unwrap().success());
        let shown = String::from_utf8(shown).unwrap();
        assert!(shown.contains("+ plugins[bridge]"), "{shown}");
        assert_eq!(shown.contains("\x1b[32m  + "), is_coloured, "{shown}");
    }
}

#[test]
fn a_takeover_from_stock_flannel_is_undone_under_running_pods_without_force() {
    for (theirs, is_allowed) in [
        (conflist("cbr0", "0.3.1", &["flannel"]), true),
        (conflist("cbr0", "0.3.1", &["bridge"]), false),
    ] {
        let node = Node::new();
        for name in ["flannel", "bridge", "host-local", "loopback"] {
            put(node.bin(name), plugin(name, "v0.0.1"));
        }
        put(node.conf(OURS), theirs);
        let before = node.files();
        node.install(
            OLD,
            &node.with_config(conflist("cbr0", "1.0.0", &["flannel", "portmap"])),
        )
        .ok();
        put(
            node.root.join("var/lib/cni/networks/cbr0/10.244.0.2"),
            "a pod",
        );

        if is_allowed {
            node.run("uninstall --restore").ok();
            assert_eq!(node.files(), before);
        } else {
            node.refuses("uninstall --restore", "network-in-use", "1 pod(s)");
        }
    }
}

#[test]
fn a_conflist_that_moves_is_compared_with_itself_and_not_with_a_further_network() {
    let node = Node::new();
    let storage = node.input(
        "20-storage.conflist",
        conflist("storage", "1.0.0", &["bridge"]),
    );
    node.install(OLD, &format!("--network {storage}")).ok();

    let dry = node.run("install --conf-dir /etc/other --dry-run").ok();
    let compared = dry.each("diffs", "compared_with");
    assert!(
        compared.contains(&format!("/{CONF}/{OURS}").as_str()),
        "{dry:?}"
    );
    assert!(!compared.iter().any(|path| path.contains("storage")));
}
