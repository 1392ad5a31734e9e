//! Tests of `doctor` under Docker's containerd, Nomad, k3s, RKE2 and MicroK8s.

use std::fs;
use std::os::unix::fs::symlink;

use crate::support::doctor::{containerd, finds, stock};
use crate::support::*;

/// Runs the first remedy below the node's root. Stand-ins: `systemctl` does nothing, and the
/// installer takes the test's release in place of the default one.
fn follow(node: &Node, ran: &Ran) {
    let mut remedy = ran.each("findings", "remedy")[0].to_owned();
    if !remedy.contains("cni-installer install") {
        for dir in ["/etc/", "/var/", "/snap/", "/data/"] {
            for lead in [" ", ">"] {
                let below_root = format!("{lead}{}{dir}", node.root.display());
                remedy = remedy.replace(&format!("{lead}{dir}"), &below_root);
            }
        }
    }
    let installer = format!("{} install {}", binary_under_test(), release(NEW));
    if let Some((_, flags)) = remedy.split_once("install --plugins-version ") {
        remedy = format!("{installer} {}", flags.split_once(' ').unwrap().1);
    }
    let script = format!("systemctl() {{ :; }}; {remedy}");
    Ran::of(&mut node.wrapped("dash", &["-ec", &script])).ok();
}

fn with_kubelet(release: &str, settings: &str) -> Node {
    let node = stock();
    put(node.root.join("var/lib/kubelet/config.yaml"), "");
    node.use_containerd(release, settings);
    node
}

#[test]
fn a_kubelet_beside_a_containerd_without_cri() {
    let section = "[plugins.\"io.containerd.grpc.v1.cri\"]\nsandbox_image = \"cri\"\n";
    for (release, settings) in [
        ("1.6.20", r#"disabled_plugins = ["cri"]"#),
        ("1.7.0", "version = 2\ndisabled_plugins = [\"cri\", \"x\"]"),
        (
            "1.7.0",
            "version = 2\ndisabled_plugins = ['io.containerd.grpc.v1.cri']",
        ),
        ("2.1.0", "disabled_plugins = ['io.containerd.grpc.v1.cri']"),
        (
            "2.1.0",
            "version = 3\ndisabled_plugins = [ # see [1]\n 'x',\n 'io.containerd.cri.v1.runtime',\n]",
        ),
        (
            "2.3.0",
            "version = 4\ndisabled_plugins = ['io.containerd.cri.v1.images', 'io.containerd.grpc.v1.cri']",
        ),
        ("1.7.0", "version = 2\nimports = ['docker.toml']"),
    ] {
        let node = with_kubelet(release, &format!("{settings}\n{section}"));
        let dir = node.root.join("etc/containerd");
        let import = "version = 2\ndisabled_plugins = ['io.containerd.grpc.v1.cri']";
        put(dir.join("docker.toml"), import);

        let ran = finds(&node, &["runtime-settings"]).says("does not serve the kubelet");
        follow(&node, &ran);
        finds(&node, &[]);
        assert!(read(dir.join("config.toml")).ends_with(section));
    }
}

#[test]
fn a_containerd_without_cri_is_no_fault_where_no_kubelet_needs_it() {
    let docker = r#"disabled_plugins = ["cri"]"#;
    let flags = |socket: &str| format!("ARGS=\"--container-runtime-endpoint=unix://{socket}\"");
    let kubeadm = "var/lib/kubelet/kubeadm-flags.env";
    for (file, text) in [
        ("etc/crio/crio.conf", String::new()),
        ("run/cri-dockerd.sock", String::new()),
        ("run/dockershim.sock", String::new()),
        (kubeadm, flags("/run/other.sock")),
    ] {
        let node = with_kubelet("1.7.0", docker);
        put(node.root.join(file), text);
        finds(&node, &[]);

        put(
            node.root.join(kubeadm),
            flags("/var/run/containerd/containerd.sock"),
        );
        finds(&node, &["runtime-settings"]);
        fs::remove_dir_all(node.root.join("var/lib/kubelet")).unwrap();
        finds(&node, &[]);
    }

    let unknown_to_1 = "version = 2\ndisabled_plugins = ['io.containerd.cri.v1.images']";
    finds(&with_kubelet("1.7.0", unknown_to_1), &[]);
}

#[test]
fn nomad_with_a_cni_path_that_lacks_the_plugins_of_bridge_mode() {
    let node = Node::new();
    let settings = node.root.join("etc/nomad.d/client.hcl");
    put(&settings, "client {\n  enabled = true\n}");
    finds(&node, &[]);

    put(&settings, "client {\n  cni_path = \"/a:/b\"\n}");
    finds(&node, &["plugin-missing"])
        .says("no bridge network")
        .says("--no-conflist --bin-dir /a");
    for name in ["loopback", "bridge", "host-local", "portmap"] {
        put(node.root.join("b").join(name), plugin(name, "v1.9.1"));
    }
    finds(&node, &["plugin-missing"]).says("finds no firewall,");
    put(node.root.join("a/firewall"), "");
    finds(&node, &["plugin-empty"]);
    put(node.root.join("a/firewall"), plugin("firewall", "v1.9.1"));
    finds(&node, &[]);
}

/// A healthy node whose plugins and configs are where a platform's `settings` say.
fn platform(settings: &str, bin_dir: &str) -> Node {
    let node = stock();
    sh(&format!(
        "cd {}; mkdir -p data $(dirname {bin_dir}); mv {BIN} {bin_dir}; mv {CONF} data/net.d",
        node.root.display()
    ));
    let dirs = format!("bin_dir = '/{bin_dir}'\nconf_dir = '/data/net.d'");
    containerd(&node, settings, &dirs);
    node
}

#[test]
fn k3s_and_rke2_are_found_in_the_data_dir_of_their_settings() {
    for name in ["k3s", "rke2"] {
        for (main, drop_in) in [
            ("data-dir: /data", "node-name: a"),
            ("\"data-dir\" : '/data/'\r\n", "#data-dir: /old"),
            ("data-dir: /old", "data-dir: /data # the larger disk"),
        ] {
            let node = platform("data/agent/etc/containerd/config.toml", "data/cni");
            let dir = node.root.join("etc/rancher").join(name);
            put(dir.join("config.yaml"), main);
            put(dir.join("config.yaml.d/50-disk.yaml"), drop_in);
            assert_eq!(finds(&node, &[]).json["conf_dir"], "/data/net.d");

            fs::remove_file(node.root.join("data/net.d").join(OURS)).unwrap();
            let ran = finds(&node, &["no-config"]);
            assert!(!ran.stdout.contains("cni-installer install"), "{ran:?}");
        }
    }
}

const K3S: &str = "var/lib/rancher/k3s/agent/etc/containerd/config.toml";
const MICROK8S: &str = "var/snap/microk8s/current/args/containerd.toml";

/// portmap goes missing, and the remedy must bring it back and touch no other plugin.
fn only_portmap_is_put_back(node: &Node, bin_dir: &str, words: &str) {
    let dir = node.root.join(bin_dir);
    finds(node, &[]);
    fs::remove_file(dir.join("portmap")).unwrap();
    let mut others = node.stamps();
    others.retain(|path, _| path.starts_with(&dir) && *path != dir);
    assert!(!others.is_empty());

    follow(node, &finds(node, &["plugin-missing"]).says(words));
    finds(node, &[]);
    let after = node.stamps();
    assert!(others.iter().all(|(path, stamp)| after[path] == *stamp));
}

#[test]
fn k3s_gets_a_missing_plugin_back_as_a_link_to_its_own_program() {
    let node = platform(K3S, "data/cni");
    put(node.root.join("data/bin/cni"), plugin("cni", "v1.9.1"));
    for name in names(node.root.join("data/cni")) {
        let path = node.root.join("data/cni").join(name);
        fs::remove_file(&path).unwrap();
        symlink("../bin/cni", path).unwrap();
    }
    // `follow` puts the root in front of the new link's target too, and `doctor` reads that below it.
    let twice = node.root.join(node.root.strip_prefix("/").unwrap());
    fs::create_dir_all(twice.parent().unwrap()).unwrap();
    symlink("/", twice).unwrap();
    only_portmap_is_put_back(&node, "data/cni", "ln -sfn /data/bin/cni /data/cni/portmap");
}

#[test]
fn microk8s_gets_a_missing_plugin_back_from_its_snap() {
    let bin_dir = "var/snap/microk8s/current/opt/cni/bin";
    let node = platform(MICROK8S, bin_dir);
    let original = node.root.join("snap/microk8s/current/opt/cni/bin/portmap");
    put(original, plugin("portmap", "v1.9.1"));
    only_portmap_is_put_back(&node, bin_dir, "cp -p /snap/");
}

#[test]
fn a_platform_with_no_copy_of_its_own_gets_only_what_is_missing() {
    for settings in [K3S, MICROK8S] {
        let node = platform(settings, "data/cni");
        only_portmap_is_put_back(&node, "data/cni", "--if-missing");

        let node = platform(settings, "data/cni");
        put(
            node.root.join("data/cni/portmap"),
            plugin("portmap", "v1.7.1"),
        );
        let ran = finds(&node, &["plugin-advisory"]);
        assert!(!ran.stdout.contains("cni-installer install"), "{ran:?}");
    }
}

#[test]
fn each_of_nomads_networks_is_checked_for_its_own_cni_version() {
    let node = Node::new();
    node.install(OLD, "--no-conflist").ok();
    put(node.root.join("etc/nomad.d/nomad.hcl"), "");
    put(node.conf("a.conflist"), conflist("a", "1.0.0", &["bridge"]));
    put(node.conf("b.conflist"), conflist("b", "1.1.0", &["bridge"]));
    finds(&node, &["plugin-cni-version"]);
}

#[test]
fn openshift_is_not_offered_the_sample_that_comes_with_crio() {
    let node = stock();
    fs::remove_file(node.conf(OURS)).unwrap();
    put(
        node.conf("100-crio-bridge.conflist"),
        conflist("crio", "0.3.1", &["bridge"]),
    );
    node.use_crio("network_dir = \"/etc/kubernetes/cni/net.d/\"");
    let ran = finds(&node, &["no-config"]).says("waits for Multus's config");
    assert!(!ran.stdout.contains("cp -an"));
}
