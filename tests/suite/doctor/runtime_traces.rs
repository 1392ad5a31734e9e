//! Tests that `doctor` works out what the runtime and the plugins really do, from the files that
//! they have left on the node.

use std::fs;
use std::os::unix::net::UnixListener;

use serde_json::json;

use crate::support::doctor::{containerd, finds, stock};
use crate::support::*;

#[test]
fn a_socket_that_is_listened_on_outweighs_one_that_is_left_over() {
    let node = stock();
    containerd(
        &node,
        "var/lib/rancher/k3s/agent/etc/containerd/config.toml",
        "conf_dir = '/k3s/net.d'",
    );
    containerd(&node, "etc/containerd/config.toml", "");
    let listen = |dir: &str| {
        fs::create_dir_all(node.root.join(dir)).unwrap();
        UnixListener::bind(node.root.join(dir).join("containerd.sock")).unwrap()
    };
    let (k3s, _plain) = (listen("run/k3s/containerd"), listen("run/containerd"));
    assert_eq!(node.run("doctor").json["conf_dir"], "/k3s/net.d");

    drop(k3s);
    // A child that another test is starting holds the socket for a moment.
    eventually("k3s counts as dead", || {
        node.run("status").json["active_config"] == OURS
    });
    finds(&node, &[]);
}

#[test]
fn status_and_doctor_agree_on_what_crio_skips() {
    let node = stock();
    node.install(NEW, "").ok();
    put(node.root.join("etc/crio/crio.conf"), "");
    put(
        node.conf("05-other.conflist"),
        conflist("other", "0.3.1", &["vendor"]),
    );
    put(node.bin("vendor"), "#!/bin/sh\nexit 1\n");
    assert_eq!(node.run("status").ok().json["active_config"], OURS);
    assert_eq!(finds(&node, &[]).each("runtimes", "config")[1], OURS);

    put(node.bin("vendor"), plugin("vendor", "v1.0.0"));
    assert_eq!(
        node.run("status").exits(3).json["active_config"],
        "05-other.conflist"
    );
    finds(&node, &["shadowed-config"]);
}

#[test]
fn a_pod_whose_namespace_is_gone_is_no_stray() {
    let node = stock();
    let pod = json!([["K8S_POD_NAMESPACE", "shop"], ["K8S_POD_NAME", "old"]]);
    let result = json!({"networkName": "other", "netns": "/run/netns/old", "cniArgs": pod});
    put(
        node.root.join("var/lib/cni/results/other-old-eth0"),
        result.to_string(),
    );
    // As in a container that has no view of the namespaces.
    finds(&node, &["pods-on-other-network"]);

    put(node.root.join("run/netns/old"), "");
    finds(&node, &["pods-on-other-network"]);
    fs::remove_file(node.root.join("run/netns/old")).unwrap();
    finds(&node, &[]);
}

#[test]
fn recent_plugins_masquerade_with_nft_where_there_is_no_iptables() {
    let node = stock();
    let masquerade_with = |backend: Option<&str>| {
        let entry =
            json!({"type": "flannel", "delegate": {"ipMasq": true, "ipMasqBackend": backend}});
        put(
            node.conf(OURS),
            json!({"name": "cbr0", "cniVersion": "0.3.1", "plugins": [entry]}).to_string(),
        );
    };
    masquerade_with(None);
    put(node.root.join("bin/sh"), "");
    finds(&node, &["firewall-tool-missing"]);
    put(node.root.join("usr/sbin/nft"), "");
    finds(&node, &[]);

    masquerade_with(Some("iptables"));
    finds(&node, &["firewall-tool-missing"]);
    masquerade_with(None);
    put(node.bin("bridge"), plugin("bridge", "v1.5.1"));
    finds(&node, &["firewall-tool-missing"]);
}

#[test]
fn a_bare_install_and_status_agree_on_what_crio_skips() {
    let node = Node::installed(OLD);
    put(node.root.join("etc/crio/crio.conf"), "");
    put(
        node.conf("05-other.conflist"),
        conflist("other", "0.3.1", &["vendor"]),
    );

    for (vendor, is_shadowed) in [
        ("#!/bin/sh\nexit 1\n".into(), false),
        (plugin("vendor", "v1.0.0"), true),
    ] {
        put(node.bin("vendor"), vendor);
        assert_eq!(
            node.run("status").json["active_config"] != OURS,
            is_shadowed
        );
        for install in ["install --dry-run", "install"] {
            let ran = node.run(install).ok();
            assert_eq!(
                ran.each("warnings", "kind").contains(&"shadowed"),
                is_shadowed,
                "{ran:?}"
            );
        }
    }
}
