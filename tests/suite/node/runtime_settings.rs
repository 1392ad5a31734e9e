//! Tests that we read each runtime's settings as the runtime does, and leave alone the configs that
//! it uses.

use std::fs;
use std::os::unix::net::UnixListener;

use serde_json::{Value, json};

use crate::support::doctor::{containerd, finds, stock};
use crate::support::*;

const OLD_TABLE: &str = "[plugins.'io.containerd.grpc.v1.cri'.cni]";
const NEW_TABLE: &str = "[plugins.'io.containerd.cri.v1.runtime'.cni]";

fn bin_dirs(node: &Node) -> Value {
    node.run("doctor").json["bin_dirs"].clone()
}

#[test]
fn containerd_2_picks_its_bin_dir_by_its_release() {
    let default = "/opt/cni/bin";
    for (release, version, table, keys, dir) in [
        ("v2.1.0", 3, NEW_TABLE, "bin_dir = '/a'", "/a"),
        (
            "v2.1.0",
            3,
            NEW_TABLE,
            "bin_dir = '/a'\nbin_dirs = ['/opt/cni/bin']",
            "/a",
        ),
        (
            "v2.1.0",
            3,
            NEW_TABLE,
            "bin_dir = ''\nbin_dirs = ['/b']",
            "/b",
        ),
        (
            "v2.1.0",
            2,
            OLD_TABLE,
            "bin_dir = '/a'\nbin_dirs = ['/b']",
            "/a",
        ),
        ("v2.0.4", 3, NEW_TABLE, "bin_dirs = ['/b']", default),
        ("v2.2.0", 3, OLD_TABLE, "bin_dir = '/a'", default),
        ("v2.3.0", 3, OLD_TABLE, "bin_dir = '/a'", "/a"),
        ("v2.3.0", 4, OLD_TABLE, "bin_dir = '/a'", default),
    ] {
        let node = stock();
        node.use_containerd(release, &format!("version = {version}\n{table}\n{keys}"));
        let unimported = format!("version = 3\n{NEW_TABLE}\nbin_dir = '/c'");
        put(
            node.root.join("etc/containerd/conf.d/more.toml"),
            unimported,
        );
        assert_eq!(
            bin_dirs(&node),
            json!([dir]),
            "{release} {version} {table} {keys}"
        );
    }
}

#[test]
fn settings_that_keep_containerd_from_starting_are_found() {
    let both =
        format!("version = 3\n{NEW_TABLE}\nbin_dir = '/a'\nbin_dirs = ['/opt/cni/bin', '/b']");
    for (settings, fault) in [
        (both.as_str(), "both bin_dir and bin_dirs"),
        (
            "version = 3\nimports = ['gone.toml', 'none/*.toml']",
            "imports /etc/containerd/gone.toml",
        ),
        ("version = 2\nimports = ['newer.toml']", "a higher version"),
    ] {
        let node = stock();
        node.use_containerd("v2.3.0", settings);
        put(node.root.join("etc/containerd/newer.toml"), "version = 3");
        finds(&node, &["runtime-settings"]).says(fault);
    }
}

#[test]
fn crio_appends_plugin_dir_and_reads_subfolders() {
    let node = stock();
    node.use_crio("plugin_dir = '/old'");
    assert_eq!(bin_dirs(&node), json!(["/opt/cni/bin", "/old"]));
    let drop_in = node.root.join("etc/crio/crio.conf.d/site/10-cni");
    put(drop_in, "[crio.network]\nplugin_dirs = ['/new']");
    assert_eq!(bin_dirs(&node), json!(["/new", "/old"]));
}

#[test]
fn crio_skips_a_config_whose_version_its_plugins_lack_and_is_known_by_its_cache() {
    let node = Node::installed(OLD);
    put(
        node.conf("05-other.conflist"),
        conflist("other", "1.1.0", &["bridge"]),
    );
    let active = || node.run("status").json["active_config"].clone();
    node.cache_pod("results", Some(&format!("cni-{UUID}")));
    assert_eq!(active(), "05-other.conflist");
    node.cache_pod("results", Some(UUID));
    assert_eq!(active(), OURS);
}

#[test]
fn crios_default_network_is_not_retired() {
    let node = Node::new();
    node.use_crio("cni_default_network = 'site'");
    put(node.conf("05-site.conf"), single("site", "bridge"));
    put(node.conf("20-other.conf"), single("other", "bridge"));
    node.install(OLD, "--exclusive")
        .warns("other-default-network")
        .says("cni_default_network");
    assert_eq!(names(node.conf("")), ["05-site.conf", OURS]);
}

#[test]
fn a_network_that_podman_uses_is_not_retired() {
    let since_4 = json!([["K8S_POD_NAME", "db"]]);
    let before_4 = json!([["K8S_POD_NAMESPACE", "db"], ["K8S_POD_NAME", "db"]]);
    for arguments in [since_4, before_4] {
        let node = Node::new();
        put(
            node.conf("87-podman.conflist"),
            conflist("podman", "1.0.0", &["bridge"]),
        );
        put(
            node.conf("idle.conflist"),
            conflist("idle", "1.0.0", &["bridge"]),
        );
        let result = json!({"networkName": "podman", "cniArgs": arguments});
        put(
            node.root.join("var/lib/cni/results/podman-db-eth0"),
            result.to_string(),
        );
        node.install(OLD, "--exclusive").ok();
        assert_eq!(names(node.conf("")), [OURS, "87-podman.conflist"]);
    }
}

#[test]
fn cri_dockerd_has_its_own_folders_and_cache() {
    let node = Node::installed(OLD);
    containerd(&node, "etc/containerd/config.toml", "");
    let units = node.root.join("etc/systemd/system");
    put(
        units.join("cri-docker.service"),
        "[Service]\nExecStart=/usr/bin/cri-dockerd\n",
    );
    node.cache_pod("cache/results", None);
    node.refuses("uninstall", "network-in-use", "1 pod(s)");
    node.refuses(
        &node.install_at("1.1.0"),
        "unsupported-cni-version",
        "libcni",
    );
    assert_eq!(
        node.run("doctor").each("runtimes", "name")[2],
        "cri-dockerd"
    );

    fs::remove_dir_all(node.root.join("var/lib/cni/cache")).unwrap();
    node.cache_pod("docker/results", None);
    let flags = "--cni-bin-dir=/a,/b --cni-conf-dir /c --cni-cache-dir=/var/lib/cni/docker";
    let drop_in = format!("[Service]\nExecStart=\nExecStart=/usr/bin/cri-dockerd {flags}\n");
    put(units.join("cri-docker.service.d/cni.conf"), drop_in);
    node.run("install")
        .says("cri-dockerd looks for plugins in /a, /b")
        .says("configs in /c");
    node.refuses("uninstall", "network-in-use", "1 pod(s)");
}

#[test]
fn k3s_is_found_in_another_data_dir() {
    for (file, text) in [
        (
            "etc/rancher/k3s/config.yaml",
            "data-dir: \"/data/k3s\" # big\n",
        ),
        (
            "etc/systemd/system/k3s-agent.service",
            "ExecStart=/bin/k3s \\\n agent \\\n '-d' '/data/k3s'\n",
        ),
    ] {
        let node = stock();
        put(node.root.join(file), text);
        containerd(
            &node,
            "data/k3s/agent/etc/containerd/config.toml",
            "bin_dir = '/data/k3s/data/cni'",
        );
        assert_eq!(bin_dirs(&node), json!(["/data/k3s/data/cni"]));
    }
}

#[test]
fn nomad_looks_for_plugins_in_its_cni_path() {
    let node = Node::new();
    put(
        node.root.join("etc/nomad.d/client.hcl"),
        "client {\n  cni_path = \"/a:/b\"\n}\n",
    );
    node.install(OLD, "--no-conflist")
        .warns("runtime-directories")
        .says("Nomad looks for");
    finds(&node, &["runtime-directories"]);
    node.install(OLD, "--no-conflist --bin-dir /b").ok();
    // The stand-in release lacks it.
    put(node.root.join("a/firewall"), plugin("firewall", OLD));
    finds(&node, &[]);
}

#[test]
fn a_runtime_that_has_lost_its_conf_dir_must_be_restarted() {
    let node = Node::installed(OLD);
    node.start_flanneld();
    let socket = node.root.join("run/crio/crio.sock");
    fs::create_dir_all(socket.parent().unwrap()).unwrap();
    let _crio = UnixListener::bind(&socket).unwrap();
    let start_crio = |when: &str| sh(&format!("touch -d '{when}' {}", socket.display()));
    start_crio("1 hour ago");

    fs::remove_dir_all(node.conf("")).unwrap();
    node.run("install").warns("runtime-not-watching");
    let filesystem = sh(&format!("stat -f -c %T {}", node.root.display()));
    let tells_births = node.conf("").metadata().unwrap().created().is_ok();
    if tells_births && !filesystem.starts_with("overlay") {
        finds(&node, &["runtime-not-watching"]).says("systemctl restart crio");
    }
    start_crio("now");
    finds(&node, &[]);
}
