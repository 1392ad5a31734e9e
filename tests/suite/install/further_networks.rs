//! Tests of the networks that we publish besides the main conflist, and of the variables in our
//! configs.

use std::fs;

use crate::support::*;

fn network(node: &Node, file: &str, name: &str) -> String {
    format!(
        "--network {}",
        node.input(file, conflist(name, "1.0.0", &["bridge"]))
    )
}

const TEMPLATE: &str = r#"{"name": "n", "cniVersion": "1.0.0", "plugins": [{"type": "flannel", "mtu": ${FLANNEL_MTU}, "note": "$${${WHO}}"}]}"#;

fn with_template(node: &Node) -> String {
    format!(
        "{} --var WHO=a,\"b --vars-file /run/vars",
        node.with_config(TEMPLATE)
    )
}

fn mtu(node: &Node) -> Option<u64> {
    serde_json::from_str::<serde_json::Value>(&read_if_there(node.conf(OURS))?).unwrap()["plugins"]
        [0]["mtu"]
        .as_u64()
}

#[test]
fn further_networks_are_guarded_kept_by_hand_and_rolled_back() {
    let node = Node::installed(OLD);
    let before = node.files();
    let old_style = format!(
        "--network {}",
        node.input("30-old.conf", single("old", "bridge"))
    );
    let ran = node
        .run(&format!(
            "install --exclusive {} {old_style}",
            network(&node, "20-storage.conflist", "storage")
        ))
        .ok();
    assert!(
        !ran.stderr.contains("configs-behind")
            && read(node.conf("30-old.conf")) == single("old", "bridge")
    );
    let with_networks = node.files();

    put(node.conf("20-storage.conflist"), "{");
    fs::remove_file(node.conf("30-old.conf")).unwrap();
    node.run("status").exits(3).says("20-storage.conflist");
    assert!(
        node.run("doctor")
            .each("findings", "code")
            .contains(&"drift")
    );
    node.run("install").changed(true);
    assert_eq!(node.files(), with_networks);

    node.run("rollback").ok();
    assert_eq!(node.files(), before);
    node.run("rollback").ok();
    node.install(NEW, "").ok();
    assert_eq!(
        names(node.conf("")),
        [OURS, "20-storage.conflist", "30-old.conf"]
    );
    node.run("uninstall").ok();
    assert!(node.files().is_empty());
}

#[test]
fn one_that_is_no_longer_declared_goes_unless_pods_are_on_it() {
    let node = Node::new();
    put(
        node.conf("a.conflist"),
        conflist("theirs", "1.0.0", &["bridge"]),
    );
    put(node.conf("00-other.conf"), single("other", "bridge"));
    let (a, b) = (
        network(&node, "a.conflist", "a"),
        network(&node, "b.conflist", "b"),
    );
    node.install(OLD, &format!("--no-conflist {a} {b}")).ok();

    let lease = node.root.join("var/lib/cni/networks/a/10.1.0.2");
    put(&lease, "a pod");
    node.refuses(
        &format!("install --network= {b}"),
        "network-in-use",
        "\"a\"",
    );
    fs::remove_file(lease).unwrap();
    node.run(&format!("install --network= {b}")).ok();
    assert!(read(node.conf("a.conflist")).contains("theirs"));
    node.run(&format!(
        "install --config {}",
        node.input("none.toml", "network = []")
    ))
    .ok();
    assert_eq!(names(node.conf("")), ["00-other.conf", "a.conflist"]);
}

#[test]
fn networks_that_cannot_stand_together_are_refused() {
    let node = Node::installed(OLD);
    for (flags, kind, text) in [
        (
            network(&node, "05-first.conflist", "first"),
            "settings",
            "sorts ahead",
        ),
        (
            network(&node, "20-same.conflist", "cbr0"),
            "invalid-config",
            "both have the network name",
        ),
        (network(&node, OURS, "other"), "settings", "two configs"),
        (
            format!(
                "--conflist {0} --network {0}",
                node.input("20-twice.conflist", conflist("twice", "1.0.0", &["bridge"]))
            ),
            "invalid-config",
            "installed twice",
        ),
        (
            network(&node, "20-list.conf", "list"),
            "invalid-config",
            ".conflist",
        ),
        (
            network(&node, "20-name.txt", "name"),
            "settings",
            "no runtime would load",
        ),
        (
            format!(
                "--network {}",
                node.input("20-new.conflist", conflist("new", "1.1.0", &["bridge"]))
            ),
            "unsupported-cni-version",
            "20-new",
        ),
    ] {
        node.refuses(&format!("install {flags}"), kind, text);
    }
}

#[test]
fn the_record_holds_the_filled_in_text_and_a_missing_vars_file_only_waits() {
    let node = Node::new();
    let (flags, vars) = (with_template(&node), node.root.join("run/vars"));
    node.install(OLD, &flags).warns("config-waiting");
    node.run("install").changed(false);
    assert!(node.bin("flannel").exists() && mtu(&node).is_none());
    node.run("status").ok().says("waiting");

    put(
        &vars,
        "\u{feff}# by flanneld\r\nexport FLANNEL_MTU=\"1450\"\r\nWHO=loses\r\n",
    );
    node.run("status").exits(3).says("due to be written");
    node.install(OLD, &flags).changed(true);
    assert!(mtu(&node) == Some(1450) && read(node.conf(OURS)).contains(r#""${a,\"b}""#));

    fs::remove_file(&vars).unwrap();
    node.install(OLD, &flags).changed(false);
    node.install(NEW, &flags).changed(true);
    fs::remove_file(node.conf(OURS)).unwrap();
    node.run("install").changed(true);
    assert_eq!(mtu(&node), Some(1450));

    for (text, reason) in [
        ("FLANNEL_MTU=1, \"x\": 2", "no number or boolean"),
        ("MTU=1", "has no value"),
        ("FLANNEL_MTU 1", "line 1"),
    ] {
        put(&vars, text);
        node.refuses(&format!("install {flags}"), "invalid-config", reason);
    }
}

#[test]
fn without_either_setting_a_config_is_published_as_it_is() {
    let node = Node::new();
    let text = r#"{"name": "n", "cniVersion": "1.0.0", "plugins": [{"type": "bridge", "note": "${A} $${B}"}]}"#;
    node.install(OLD, &node.with_config(text)).ok();
    assert_eq!(read(node.conf(OURS)), text);
}

#[test]
fn the_watcher_follows_the_vars_file_and_the_networks() {
    let node = Node::new();
    let vars = node.root.join("run/vars");
    let watcher = node.watch(&format!(
        "{} {} {}",
        release(OLD),
        with_template(&node),
        network(&node, "20-a.conflist", "a")
    ));
    assert!(!node.conf("20-a.conflist").exists());
    for value in [1450, 8950] {
        put(&vars, format!("FLANNEL_MTU={value}"));
        eventually("it is filled in", || mtu(&node) == Some(value));
    }

    // A rollback stands while the file goes and comes back as it was.
    node.run("rollback").ok();
    fs::remove_file(&vars).unwrap();
    watcher.catch_up(&node);
    put(&vars, "FLANNEL_MTU=8950 # again");
    watcher.catch_up(&node);
    assert_eq!(mtu(&node), Some(1450));

    network(&node, "20-a.conflist", "b");
    eventually("it is published", || {
        read(node.conf("20-a.conflist")).contains("\"b\"")
    });
}

#[test]
#[ignore = "needs root and .ci/install"]
fn a_further_network_is_tried_and_may_have_no_ipam() {
    use serde_json::json;

    let live = live::Live::with_plugins("v1.3.0");
    let install = |entry| {
        live.put("input/20-l2.conflist", live::chain_of("1.0.0", &[entry]));
        live.run("install --network /input/20-l2.conflist")
    };
    assert_eq!(
        install(json!({"type": "bridge", "bridge": "l2"})).ok().json["trial"],
        "passed"
    );
    live.run("doctor").ok().says("a trial pod\"");
    install(json!({"type": "bridge", "bridge": "l2", "mtu": 70000}))
        .fails("trial-failed")
        .says("20-l2.conflist");
}

#[test]
#[ignore = "needs root and .ci/install"]
fn nomad_sees_the_plugins_and_three_networks_of_one_install() {
    let live = live::Live::new();
    let mut networks = String::new();
    for (number, name) in ["front", "back", "storage"].iter().enumerate() {
        let entry = live::bridge(
            serde_json::json!({"bridge": name, "ipam": live::host_local(&[&format!("10.{number}.0.0/24")])}),
        );
        live.put(
            &format!("input/{name}.conflist"),
            live::chain_of("1.0.0", &[entry]).replace("\"net\"", &format!("\"{name}\"")),
        );
        networks += &format!(" --network /input/{name}.conflist");
    }
    live.run(&format!(
        "install --no-conflist --conf-dir /opt/cni/config {}{networks}",
        live::Live::release("v1.3.0")
    ))
    .ok();

    // Nothing but loopback is in reach, and Nomad is told not to look for a cloud's metadata
    // service.
    live.sh("ip route del default");
    let clouds = "env_aws,env_gce,env_azure,env_digitalocean";
    live.put(
        "input/nomad.hcl",
        format!("client {{ options = {{ \"fingerprint.denylist\" = \"{clouds}\" }} }}"),
    );
    // With no cgroups to be seen, it runs no tasks and leaves this machine's alone.
    let agent = "exec unshare --pid --fork --kill-child /lab/tools/bin/nomad agent -dev -bind 127.0.0.1 -config /input/nomad.hcl";
    let _agent = Process::start(&mut live.command(agent));
    let ask = "N=http://127.0.0.1:4646/v1; curl -sf --noproxy '*' $N/node/$(curl -sf --noproxy '*' $N/nodes | jq -er '.[0].ID')";
    eventually("Nomad has the node", || live.succeeds(ask));
    let seen: serde_json::Value = serde_json::from_str(&live.sh(ask)).unwrap();
    let modes: Vec<_> = seen["NodeResources"]["Networks"]
        .as_array()
        .unwrap()
        .iter()
        .map(|network| &network["Mode"])
        .collect();
    for name in ["front", "back", "storage"] {
        assert!(modes.contains(&&format!("cni/{name}").into()), "{modes:?}");
    }
    assert!(
        seen["Attributes"]["plugins.cni.version.bridge"].is_string(),
        "{}",
        seen["Attributes"]
    );
    live.run("doctor").ok();
}

#[test]
fn the_recipes_in_the_manual_leave_the_platforms_own_files_alone() {
    let manual = include_str!("../../../docs/networks.md");
    for (platform, conf_dir) in [
        ("Nomad", "opt/cni/config"),
        ("Multus", "etc/cni/multus/net.d"),
        ("k3s", "etc/cni/multus/net.d"),
        ("podman", "etc/cni/net.d"),
    ] {
        let recipe = manual
            .split("```toml\n")
            .find(|block| block.starts_with(&format!("# {platform}\n")))
            .unwrap();
        let node = Node::new();
        let theirs = [
            (
                format!("{conf_dir}/10-flannel.conflist"),
                conflist("cbr0", "1.0.0", &["flannel"]),
            ),
            (format!("{conf_dir}/05-old.conf"), single("old", "bridge")),
            (format!("{CONF}/00-multus.conf"), single("multus", "multus")),
            (
                "var/lib/rancher/k3s/data/cni/bridge".into(),
                plugin("k3s", NEW),
            ),
        ];
        for (path, text) in &theirs {
            put(node.root.join(path), text);
        }
        network(&node, "front.conflist", "front");
        network(&node, "storage.conflist", "storage");

        node.install(
            OLD,
            &format!(
                "--config {}",
                node.input("settings.toml", recipe.split("```").next().unwrap())
            ),
        )
        .ok();
        assert!(
            read(node.root.join(conf_dir).join("storage.conflist")).contains("storage"),
            "{platform}"
        );
        for (path, text) in theirs {
            assert_eq!(read(node.root.join(path)), text, "{platform}");
        }
        node.run("status").ok();
    }
}

#[test]
fn the_recipe_for_crio_retires_its_sample_and_spares_podmans_network() {
    let recipe = include_str!("../../../docs/networks.md")
        .split("```")
        .find_map(|block| block.strip_prefix("toml\n# CRI-O\n"))
        .unwrap();
    let node = Node::new();
    node.use_crio("");
    for (file, name) in [
        ("10-crio-bridge.conflist", "crio"),
        ("87-podman-bridge.conflist", "podman"),
    ] {
        put(node.conf(file), conflist(name, "1.0.0", &["bridge"]));
    }

    let settings = node.input("settings.toml", recipe);
    node.install(OLD, &format!("--config {settings}")).ok();

    assert_eq!(names(node.conf("")), [OURS, "87-podman-bridge.conflist"]);
    assert_eq!(node.run("status").ok().json["active_config"], OURS);
}

#[test]
fn a_further_network_respects_the_one_that_was_there() {
    let node = Node::installed(OLD);
    let theirs = conflist("theirs", "1.0.0", &["bridge"]);
    put(node.conf("20-a.conflist"), &theirs);
    put(
        node.conf("30-legacy.conflist"),
        conflist("a", "1.0.0", &["bridge"]),
    );
    let (install, lease) = (
        format!("install {}", network(&node, "20-a.conflist", "a")),
        "var/lib/cni/networks/theirs/10.6.0.2",
    );
    put(node.root.join(lease), "a pod");
    node.refuses(&install, "network-in-use", "\"theirs\"");

    fs::remove_file(node.root.join(lease)).unwrap();
    node.run(&install)
        .warns("shadowed")
        .says("30-legacy.conflist has the network name");
    node.run(&format!(
        "install --config {}",
        node.input("none.toml", "network = []")
    ))
    .ok();
    assert_eq!(read(node.conf("20-a.conflist")), theirs);
}

#[test]
fn values_are_reused_and_none_is_dropped_or_ignored_in_silence() {
    let node = Node::new();
    let config = node
        .with_config(conflist("n", "1.0.0", &["bridge"]).replace("}]", r#","master":"${LINK}"}]"#));
    node.install(OLD, &format!("{config} --var LINK=eth1")).ok();
    node.install(NEW, "").ok();
    node.run(&format!("install {config}")).changed(false);

    node.run("install --var LINK=eth2").changed(true);
    assert!(read(node.conf(OURS)).contains("eth2"));
    node.run(&format!("install {config} --var LINK=eth1 --var dc=b"))
        .warns("settings-dropped")
        .says("uses --var dc");
    node.run(&format!("install {config} --reuse-settings=false"))
        .warns("settings-dropped")
        .says("--var LINK");

    let own = format!(
        "install --conflist {} --var LINK=eth1",
        node.conf(OURS).display()
    );
    node.refuses(&own, "settings", "overwritten by its own");
}

#[test]
fn the_stock_conflist_is_published_with_a_network_that_waited_for_its_values() {
    let node = Node::new();
    let template = node.input(
        "20-storage.conflist",
        conflist("${NAME}", "1.0.0", &["bridge"]),
    );
    let flags = format!("--network {template} --vars-file /run/vars");
    node.install(OLD, &flags).warns("config-waiting");
    node.install(OLD, &flags).changed(false);
    put(node.root.join("run/vars"), "NAME=storage");
    node.install(OLD, &flags).changed(true);
    assert!(node.conf(OURS).exists() && node.conf("20-storage.conflist").exists());
}
