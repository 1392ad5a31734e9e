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
fn containerds_bin_dirs_are_read_as_current_releases_read_them() {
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
        ("v2.4.0", 3, NEW_TABLE, "bin_dir = '/a'", default),
        ("v2.4.0", 2, OLD_TABLE, "bin_dir = '/a'", "/a"),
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
        ("version = 9", "too new"),
        (
            &format!("version = 3\n{NEW_TABLE}\nmax_conf_num = '1'"),
            "max_conf_num",
        ),
    ] {
        let node = stock();
        node.use_containerd("v2.3.0", settings);
        put(node.root.join("etc/containerd/newer.toml"), "version = 3");
        finds(&node, &["runtime-settings"]).says(fault);
    }
}

#[test]
fn version_4_is_a_fault_only_for_a_release_that_refuses_it() {
    for (release, codes) in [
        ("v1.6.20", &[][..]),
        ("v2.1.9", &["runtime-settings"]),
        ("v2.3.0", &[]),
    ] {
        let node = stock();
        node.use_containerd(release, "version = 4");
        finds(&node, codes);
    }
}

#[test]
fn k3s_has_bin_dirs_and_drop_ins_under_version_3() {
    let node = stock();
    let settings = format!("version = 3\n{NEW_TABLE}\nbin_dirs = ['/k3s', '/opt/cni/bin']");
    put(
        node.root
            .join("var/lib/rancher/k3s/agent/etc/containerd/config.toml"),
        settings,
    );
    put(node.root.join("k3s/bridge"), plugin("bridge", OLD));
    put(node.conf("cbr0/extra.conf"), r#"{"type": "gone"}"#);
    finds(&node, &["plugin-missing", "plugin-hidden"]);
}

#[test]
fn crios_default_network_shadows_ours_until_the_remedy_has_run() {
    for wanted in ["site", "nowhere"] {
        let node = Node::installed(OLD);
        node.start_flanneld();
        put(
            node.conf("20-site.conflist"),
            conflist("site", "1.0.0", &["bridge"]),
        );
        node.use_crio(&format!("  cni_default_network = '{wanted}' # ours\n"));
        let status = node.run("status").exits(3);
        assert_eq!(status.json["shadowed"], true);
        let report =
            finds(&node, &["shadowed-config"]).says("cni_default_network in /etc/crio/crio.conf");
        let remedy = report.each("findings", "remedy")[0];
        let edit = remedy.strip_suffix(" && systemctl restart crio").unwrap();
        sh(&edit.replace("/etc/crio", &format!("{}/etc/crio", node.root.display())));
        finds(&node, &[]);
        node.run("status").ok();
    }

    let node = stock();
    node.use_crio("cni_default_network = 'nowhere'");
    let report = finds(&node, &["no-config"]);
    assert!(report.each("findings", "remedy")[0].contains("cni_default_network"));
}

#[test]
fn what_crio_loads_and_fails_on_is_an_error() {
    for (file, text, code) in [
        ("cbr0/broken.conf", "{", "broken-subdirectory"),
        (
            "05-a.conf",
            r#"{"cniVersion": "1.0.0", "type": "bridge"}"#,
            "broken-config",
        ),
    ] {
        let node = stock();
        node.use_crio("");
        put(node.conf(file), text);
        let report = node.run("doctor");
        let index = report
            .each("findings", "code")
            .iter()
            .position(|found| *found == code);
        assert_eq!(
            report.each("findings", "severity")[index.expect(code)],
            "error"
        );
    }
}

#[test]
fn a_further_network_needs_a_recent_libcni_unless_multus_runs_it() {
    let node = Node::installed(NEW);
    node.use_containerd("v1.7.24", "version = 2");
    let further = node.input("20-b.conflist", conflist("b", "1.1.0", &["bridge"]));
    let install = format!("install --trial off --network {further}");
    node.refuses(&install, "unsupported-cni-version", "containerd is v1.7.24");

    put(node.bin("multus-shim"), plugin("multus-shim", NEW));
    put(
        node.conf("00-multus.conf"),
        single("multus-cni-network", "multus-shim"),
    );
    node.run(&install).ok();
}

#[test]
fn a_link_that_leads_nowhere_and_a_plugins_own_words_are_named() {
    let node = stock();
    let words = "version `GLIBC_2.38' not found";
    put(
        node.bin("bridge"),
        format!(
            "#!/bin/sh\necho \"{}\" >&2; exit 1",
            words.replace('`', "\\`")
        ),
    );
    finds(&node, &["plugin-fails"]).says(words);

    fs::remove_dir_all(node.root.join("opt/cni")).unwrap();
    std::os::unix::fs::symlink("/data/cni", node.root.join("opt/cni")).unwrap();
    let named = "/opt/cni is a link to /data/cni, which is not there";
    assert!(node.run("doctor").each("findings", "evidence")[0].contains(named));
    node.install(OLD, "")
        .warns("runtime-directories")
        .says(named);
}

#[test]
#[ignore = "needs root"]
fn a_bin_dir_of_another_user_is_named() {
    let node = stock();
    std::os::unix::fs::chown(node.bin(""), Some(1001), None).unwrap();
    finds(&node, &[]).says("/opt/cni/bin belongs to the user 1001");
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
    let crio = UnixListener::bind(&socket).unwrap();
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

    // A runtime that has stopped needs no restart.
    start_crio("1 hour ago");
    drop(crio);
    eventually("the socket is closed", || finds_nothing(&node));
}

fn finds_nothing(node: &Node) -> bool {
    node.run("doctor").each("findings", "code").is_empty()
}

#[test]
fn a_broken_drop_in_counts_even_as_crios_only_file() {
    let node = Node::installed(OLD);
    node.start_flanneld();
    put(node.root.join("etc/crio/crio.conf.d/99.conf"), "[crio");
    finds(&node, &["runtime-settings"]).says("99.conf");
}
