//! Tests that running pods keep the plugins that they were set up with, whichever command would
//! take those away. The pods are entries in libcni's cache.

use serde_json::json;

use crate::support::*;

const ALL: &str = "bridge,host-local,loopback,flannel,portmap,vlan";

fn flannel_with(delegate: &str, version: &str) -> String {
    let entry = json!({"type": "flannel", "delegate": {"type": delegate}});
    json!({"name": "cbr0", "cniVersion": version, "plugins": [entry]}).to_string()
}

/// Each case has the config of a running pod, the config that replaces it, and the plugin that only
/// the pod still needs.
fn cases() -> [(String, String, &'static str); 2] {
    let plain = flannel_with("bridge", "1.0.0");
    [
        (
            conflist("cbr0", "1.0.0", &["flannel", "portmap"]),
            plain.clone(),
            "portmap",
        ),
        (flannel_with("vlan", "1.0.0"), plain, "vlan"),
    ]
}

fn without(name: &str) -> String {
    ALL.replace(&format!(",{name}"), "")
}

#[test]
fn pruning_leaves_what_a_running_pod_needs() {
    for (old, new, name) in cases() {
        let node = Node::new();
        node.install(OLD, &node.with_config(&old)).ok();
        let pod = cache_pod_with(&node, "web", &old, json!({}));
        let prune = format!(
            "install {} --only {} --prune",
            node.with_config(new),
            without(name)
        );
        node.run(&prune)
            .warns("plugin-left")
            .says("running pods need");
        assert!(node.bin(name).exists());
        node.refuses(
            &format!("install --remove {name}"),
            "network-in-use",
            "1 pod(s)",
        );

        std::fs::remove_file(pod).unwrap();
        node.run(&prune).changed(true);
        assert!(!node.bin(name).exists());
    }
}

#[test]
fn a_rollback_leaves_what_a_running_pod_needs() {
    for (newer, older, name) in cases() {
        let node = Node::new();
        node.install(
            OLD,
            &format!("{} --only {}", node.with_config(older), without(name)),
        )
        .ok();
        node.install(OLD, &format!("{} --only {ALL}", node.with_config(&newer)))
            .ok();
        cache_pod_with(&node, "web", &newer, json!({}));
        node.run("rollback").warns("plugin-left").says(name);
        assert!(node.bin(name).exists());
    }
}

#[test]
fn a_delegate_of_multus_keeps_its_plugin() {
    let node = Node::installed(OLD);
    let pod = cache_pod_with(
        &node,
        "web",
        &conflist("storage", "1.0.0", &["vlan"]),
        json!({}),
    );
    put(
        node.root
            .join("var/lib/cni/multus/results/storage-web-net1"),
        read(&pod),
    );
    std::fs::remove_file(pod).unwrap();
    node.run(&format!("install --only {} --prune", without("vlan")))
        .warns("plugin-left");
    assert!(node.bin("vlan").exists());
}

#[test]
fn containers_on_a_built_in_config_hold_up_an_uninstall() {
    let node = Node::new();
    node.install(OLD, "--no-conflist").ok();
    let config = conflist("nomad", "1.0.0", &["bridge", "portmap"]);
    let pod = cache_pod_with(&node, "job", &config, json!({"cniArgs": null}));
    for command in ["uninstall", "uninstall --restore"] {
        node.refuses(command, "network-in-use", "without the plugin bridge");
    }
    std::fs::remove_file(pod).unwrap();
    node.run("uninstall").changed(true);
}

#[test]
fn plugins_go_back_only_if_they_have_the_cni_version_of_the_running_pods() {
    let flannel = "--plugin flannel=";
    for (first, netns, is_refused) in [
        ("flannel", format!("cni-{UUID}"), true),
        ("bridge", UUID.into(), true),
        // containerd passes DEL the version of the config that it has by then.
        ("bridge", format!("cni-{UUID}"), false),
    ] {
        let node = Node::new();
        let flags = |version| {
            let config = node.with_config(conflist("cbr0", version, &[first]));
            format!(
                "{config} {flannel}{}",
                node.input("flannel", plugin("flannel", NEW))
            )
        };
        node.install(OLD, &flags("1.0.0")).ok();
        node.install(NEW, &flags("1.1.0")).ok();
        let netns = json!({"netns": format!("/var/run/netns/{netns}")});
        cache_pod_with(&node, "web", &read(node.conf(OURS)), netns);
        if is_refused {
            node.refuses("rollback", "network-in-use", "does not support CNI 1.1.0");
        } else {
            node.run("rollback").changed(true);
        }
    }
}

#[test]
fn without_a_trial_the_configs_show_what_would_stay_behind() {
    let node = Node::installed(OLD);
    let stock = read(node.conf(OURS));
    let no_portmap = format!(
        "install {}",
        node.with_config(conflist("cbr0", "0.3.1", &["flannel"]))
    );
    cache_pod_with(&node, "db", &stock, json!({}));
    node.run(&format!("{no_portmap} --dry-run")).changed(true);

    let ports = json!({"capabilityArgs": {"portMappings": [{"hostPort": 80}]}});
    cache_pod_with(&node, "web", &stock, ports);
    node.refuses(&no_portmap, "regression", "host ports' forwarding rules")
        .says("default/web");
    node.run(&format!("{no_portmap} --refuse-regressions=false"))
        .warns("regression");
}
