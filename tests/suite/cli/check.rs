//! Tests of `check`, which judges settings and configs without changing a node.

use std::fs;

use crate::support::*;

fn check(node: &Node, settings: &str, flags: &str) -> Ran {
    let file = node.input(
        "settings.toml",
        format!("plugins-version = '{OLD}'\nflannel-version = '{FLANNEL}'\n{settings}"),
    );
    node.run(&format!("check --config {file} {flags}"))
}

fn listed(ran: &Ran, list: &str) -> String {
    ran.json[list].to_string()
}

#[test]
fn good_settings_pass_with_nothing_left_behind_and_no_look_at_the_node() {
    let node = Node::new();
    put(node.state("record.json"), "{");
    fs::create_dir(node.outside("tmp")).unwrap();
    let before = node.stamps();
    let file = node.input("settings.toml", "resync = '5s'\nprune = true");
    let mut command = node.command(&format!(
        "check --config {file} {} --output json",
        release(OLD)
    ));
    let ran = Ran::of(
        command
            .env("TMPDIR", node.outside("tmp"))
            .env("CNI_INSTALLER_RESYNC", "9s"),
    )
    .ok();
    assert!(node.stamps() == before && names(node.outside("tmp")).is_empty());
    assert!(
        listed(&ran, "checked").contains("support its CNI version")
            && ran.json["trial"] == "not-tried"
    );

    let settings = ran.json["settings"].as_array().unwrap();
    for (name, value, origin) in [
        ("plugins-version", OLD, "--plugins-version"),
        ("resync", "9s", "CNI_INSTALLER_RESYNC"),
        ("prune", "true", "settings.toml, line 2"),
        ("conflist-mode", "0600", "default"),
    ] {
        let setting = settings
            .iter()
            .find(|setting| setting["name"] == name)
            .unwrap();
        assert!(
            setting["value"] == value && setting["origin"].as_str().unwrap().ends_with(origin),
            "{setting}"
        );
    }
}

#[test]
fn every_mistake_is_reported_at_once() {
    let node = Node::new();
    node.input("main.conflist", "{");
    node.input("20-a.conflist", conflist("a", "1.0.0", &["brdige"]));
    node.input("30-b.conflist", conflist("b", "1.1.0", &["bridge"]));
    node.input("40-c.conflist", conflist("a", "1.0.0", &["bridge"]));
    let configs = "conflist = 'main.conflist'\nnetwork = ['20-a.conflist', '30-b.conflist', '40-c.conflist']\n";
    let ran = check(&node, configs, "").exits(1);
    assert_eq!(
        ran.each("errors", "kind"),
        [
            "invalid-config",
            "invalid-config",
            "missing-plugin",
            "unsupported-cni-version"
        ]
    );

    node.input("x.tgz", "other bytes");
    let sources = source("x", "'x.tgz'", b"", "") + &source("y", "'absent.tgz'", b"", "");
    let ran = check(
        &node,
        &format!("{configs}prun = true\nlisten = 'x'\nresync = 'x'\nexclusiv = true\n{sources}"),
        "",
    )
    .exits(2);
    let kinds = ran.each("errors", "kind").join(" ");
    assert_eq!(
        kinds,
        "settings settings settings settings invalid-config invalid-config digest-mismatch download"
    );
}

#[test]
fn offline_it_makes_no_request_says_what_is_left_and_hides_credentials() {
    let node = Node::new();
    let server = Server::files(node.outside("mirror").as_ref());
    let url = server.url.replace("://", "://user:s3cret@") + "/?token=s3cret";
    node.input("a.conflist", conflist("a", "1.0.0", &["brdige"]));
    let settings = format!(
        "[var]\nKEY = 's3cret'\n{}",
        source("x", &format!("'{url}'"), b"", "only = ['x']")
    );

    let ran = check(&node, &settings, &format!("--offline --mirror {url}")).ok();
    assert!(listed(&ran, "not_checked").contains("the trial: --offline is on"));
    assert!(listed(&ran, "settings").contains(&server.url) && !ran.stdout.contains("s3cret"));
    let flags = format!(
        "--offline --conflist {} --listen s3cret",
        node.outside("a.conflist")
    );
    let ran = check(&node, &settings, &flags).exits(2);
    assert!(
        ran.each("errors", "kind") == ["settings", "missing-plugin"]
            && !ran.stdout.contains("s3cret")
    );
    assert!(server.requests().is_empty());

    // What takes no request is still judged, and a trial that is required is not just left out.
    let offline = |flags: &str| {
        check(
            &node,
            "",
            &format!("--offline --mirror {} {flags}", server.url),
        )
    };
    offline("--require-pin").fails("unverified");
    offline("--plugins-archive absent.tgz").fails("download");
    offline("--trial require").fails("not-tried");
    assert!(server.requests().is_empty());
}

#[test]
fn several_mistakes_in_one_setting_are_all_named() {
    let node = Node::new();
    node.input("a.conflist", conflist("${A}", "1.0.0", &["${B}"]));
    check(&node, "conflist = 'a.conflist'", "--var C=1")
        .exits(1)
        .says("${A}")
        .says("nor does B");
    check(&node, "", "--only brige,portmapp")
        .exits(1)
        .says("brige, portmapp");
    check(&node, "[source.a]\nulr = 'x'\n[source.b]\nurl = 'x'", "")
        .exits(2)
        .says("`ulr`")
        .says("sha256 is missing");
}

#[test]
fn each_architecture_gets_its_own_archives_checked() {
    let node = Node::new();
    let ran = check(
        &node,
        "no-conflist = true",
        &format!("--arch {ARCH},riscv64"),
    )
    .exits(1);
    assert!(
        ran.each("errors", "kind") == ["download"] && listed(&ran, "errors").contains("riscv64")
    );

    node.publish(
        &plugins_path(OLD, "riscv64"),
        &gzip(&tarball(OLD, |tar| add_file(tar, "native", foreign_elf()))),
    );
    node.input("a.conflist", conflist("a", "1.0.0", &["bridge"]));
    let ran = check(&node, "conflist = 'a.conflist'", "--arch riscv64").ok();
    assert!(listed(&ran, "not_checked").contains("cannot run here"));
    check(
        &node,
        "conflist = 'a.conflist'\nplugin = ['x=/bin/sh']",
        "--arch riscv64",
    )
    .fails("wrong-architecture");
}

#[test]
fn what_only_a_node_has_is_no_mistake() {
    let node = Node::new();
    node.input(
        "a.conflist",
        conflist("a", "1.0.0", &["bridge"]).replace("}]", r#","mtu":${FLANNEL_MTU}}]"#),
    );
    node.input("b.conflist", conflist("b", "1.0.0", &["calico"]));
    for (settings, unchecked) in [
        (
            "conflist = 'a.conflist'\nvars-file = '/run/flannel/subnet.env'",
            "made-up",
        ),
        (
            "conflist = 'a.conflist'\nvars-file = '/run/other'",
            "give samples",
        ),
        (
            "conflist = 'b.conflist'\nskip = ['calico']",
            "another installer",
        ),
    ] {
        assert!(
            listed(&check(&node, settings, "").ok(), "not_checked").contains(unchecked),
            "{settings}"
        );
    }
}

#[test]
#[ignore = "needs root and .ci/install"]
fn an_ordinary_user_has_each_config_tried() {
    let live = live::Live::new();
    let run = |mtu: u32| {
        live.put(
            "input/net.conflist",
            live::chain_of("1.0.0", &[live::bridge(serde_json::json!({"mtu": mtu}))]),
        );
        let check = format!(
            "cni-installer check --output json --conflist /input/net.conflist {}",
            live::Live::release("v1.3.0")
        );
        Ran::of(&mut live.command(&format!(
            "setpriv --reuid 65534 --regid 65534 --clear-groups {check}"
        )))
    };
    assert_eq!(run(1400).ok().json["trial"], "passed");
    let refused = run(70000).fails("trial-failed");
    assert_eq!(refused.json["trial"], "failed");
    assert!(
        !refused.json.to_string().contains("--force"),
        "{}",
        refused.json
    );
}
