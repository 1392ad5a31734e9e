//! Tests of `doctor` on directory trees that are built to have each finding.

use std::fs;
use std::os::unix::fs::symlink;

use serde_json::json;

use crate::support::doctor::*;
use crate::support::*;

/// Runs each remedy under `dash`, on this node's conf dir. They must end in a healthy node, and
/// lose no file.
#[track_caller]
fn apply_remedies(node: &Node, ran: &Ran) {
    let contents = || {
        walk(&node.conf(""))
            .into_iter()
            .filter(|(_, meta)| meta.is_file())
            .map(|(path, _)| read(path))
            .collect::<Vec<_>>()
    };
    let before = contents();
    for remedy in ran.each("findings", "remedy") {
        let remedy = remedy.replace("/etc/cni", &format!("{}/etc/cni", node.root.display()));
        assert!(
            std::process::Command::new("dash")
                .args(["-ec", &remedy])
                .status()
                .unwrap()
                .success(),
            "{remedy}"
        );
    }
    finds(node, &[]);
    assert!(before.iter().all(|text| contents().contains(text)));
}

#[test]
fn it_shows_the_configs_and_the_whole_chain() {
    let node = stock();
    let ran = finds(&node, &[]);
    assert_eq!(
        ran.each("chain", "name"),
        ["flannel", "bridge", "host-local", "portmap", "loopback"]
    );
    assert_eq!(
        (
            ran.each("chain", "path")[1],
            ran.each("chain", "version")[1]
        ),
        ("/opt/cni/bin/bridge", "v1.9.1")
    );
    assert_eq!(
        ran.json["chain"][1]["cni_versions"],
        json!(["0.3.1", "1.0.0", "1.1.0"])
    );
}

#[test]
fn healthy_neighbours_raise_no_alarm() {
    let node = stock();
    for name in ["multus-shim", "istio-cni", "calico", "calico-ipam", "cni"] {
        put(node.bin(name), plugin(name, "v3.0.0"));
    }
    put(
        node.conf("02-istio-cni.conflist"),
        conflist("cbr0", "0.3.1", &["flannel", "portmap", "istio-cni"]),
    );
    finds(&node, &[]);
    fs::remove_file(node.conf("02-istio-cni.conflist")).unwrap();
    node.edit_chain(|chain| chain.push(json!({"type": "istio-cni"})));
    finds(&node, &[]);
    put(
        node.conf("00-multus.conf"),
        single("multus-cni-network", "multus-shim"),
    );
    attach(&node, "db", "multus-cni-network", "eth0");
    finds(&node, &[]);

    sh(&format!("cd {}; rm -r {CONF} run var", node.root.display()));
    put(node.conf("10-calico.conflist"), json!({"name": "k8s-pod-network", "cniVersion": "0.3.1", "plugins": [{"type": "calico", "ipam": {"type": "calico-ipam"}}]}).to_string());
    put(node.conf("calico-kubeconfig"), "apiVersion: v1");
    finds(&node, &[]);
}

#[test]
fn k3s_with_its_symlinks_is_healthy_until_we_install_elsewhere() {
    let node = stock();
    sh(&format!(
        "cd {}; mkdir -p k3s/bin k3s/cni; mv {CONF} k3s/net.d; mv {BIN}/bridge k3s/bin/cni; rm -r opt",
        node.root.display()
    ));
    for name in plugin_names(NEW).iter().chain(&["flannel"]) {
        symlink("/k3s/bin/cni", node.root.join("k3s/cni").join(name)).unwrap();
    }
    containerd(
        &node,
        "var/lib/rancher/k3s/agent/etc/containerd/config.toml",
        "bin_dir = '/k3s/cni'\nconf_dir = '/k3s/net.d'",
    );
    finds(&node, &[]);
    node.install(OLD, "").warns("runtime-directories");
    finds(&node, &["runtime-directories"]).says("--bin-dir /k3s/cni --conf-dir /k3s/net.d");
}

#[test]
fn a_runtime_that_looks_elsewhere_is_found() {
    let node = stock();
    containerd(
        &node,
        "etc/containerd/config.toml",
        "bin_dir = '/usr/lib/cni'",
    );
    for name in plugin_names(NEW) {
        put(node.root.join("usr/lib/cni").join(name), plugin(name, NEW));
    }
    finds(&node, &["runtime-directories", "plugin-missing"])
        .says("cp -an /opt/cni/bin/. /usr/lib/cni/");
    put(
        node.root.join("etc/containerd/config.toml"),
        "version = 2\nimports = ['conf.d/*.toml']",
    );
    put(
        node.root.join("usr/bin/containerd"),
        "#!/bin/sh\necho containerd, a stand-in, v2.1.0",
    );
    containerd(
        &node,
        "etc/containerd/conf.d/cni.toml",
        "bin_dirs = ['/usr/lib/cni', '/opt/cni/bin']",
    );
    finds(&node, &["plugin-hidden"; 4]);
    containerd(
        &node,
        "etc/containerd/conf.d/cni.toml",
        "bin_dirs = ['/opt/cni/bin', '/usr/lib/cni']",
    );
    finds(&node, &[]);

    fs::remove_dir_all(node.root.join("etc/containerd")).unwrap();
    put(
        node.root.join("etc/crio/crio.conf.d/10-net.conf"),
        "[crio.network]\nnetwork_dir = '/etc/kubernetes/cni/net.d'",
    );
    finds(&node, &["runtime-directories", "no-config"]);
}

#[test]
fn each_config_fault_is_found_with_each_runtimes_choice() {
    let cases: [(&str, String, &[&str], [&str; 2]); 8] = [
        (
            "00-empty.conf",
            String::new(),
            &["broken-config"],
            ["null", OURS],
        ),
        (
            "00-bom.conflist",
            format!("\u{feff}{}", conflist("n", "0.3.1", &["bridge"])),
            &["broken-config"],
            ["null", OURS],
        ),
        (
            "10-flannel.conf",
            single("old", "bridge"),
            &["shadowed-config"],
            ["10-flannel.conf"; 2],
        ),
        (
            "05-gone.conflist",
            conflist("gone", "0.3.1", &["gone"]),
            &["shadowed-config", "plugin-missing"],
            ["05-gone.conflist", OURS],
        ),
        (
            "05-list.conf",
            conflist("n", "0.3.1", &["bridge"]),
            &["list-under-conf-name"],
            ["null", OURS],
        ),
        (
            "05-name.conflist",
            conflist("bad name", "0.3.1", &["bridge"]),
            &["broken-config"],
            ["05-name.conflist"; 2],
        ),
        (
            "cbr0/10-extra.conf",
            "{}".into(),
            &["broken-subdirectory"],
            [OURS; 2],
        ),
        ("cbr0", "a file".into(), &["broken-subdirectory"], [OURS; 2]),
    ];
    for (name, content, codes, choices) in cases {
        let node = stock();
        put(node.conf(name), content);
        let ran = finds(&node, codes);
        assert_eq!(ran.each("runtimes", "config"), choices, "{name}");
        assert_eq!(
            node.run("status").json["active_config"],
            ran.json["runtimes"][0]["config"]
        );
        apply_remedies(&node, &ran);
    }
    finds(&Node::new(), &["no-config"]);
}

#[test]
fn each_plugin_fault_is_found() {
    let real_elf = fs::read("/bin/sh").unwrap();
    let cases = [
        (Vec::new(), 0o755, "plugin-empty"),
        (real_elf[..2000].to_vec(), 0o755, "plugin-truncated"),
        (foreign_elf(), 0o755, "plugin-wrong-architecture"),
        (
            plugin("portmap", NEW).into(),
            0o644,
            "plugin-not-executable",
        ),
        (b"#!/bin/sh\nexit 1".to_vec(), 0o755, "plugin-fails"),
        (
            plugin("portmap", NEW).replace("0.3.1", "0.4.0").into(),
            0o755,
            "plugin-cni-version",
        ),
        (plugin("portmap", "v1.7.1").into(), 0o755, "plugin-advisory"),
    ];
    let node = stock();
    for (content, mode, code) in cases {
        put(node.bin("portmap"), content);
        chmod(node.bin("portmap"), mode);
        finds(&node, &[code]).says("portmap");
    }
    put(node.bin("portmap"), "#!/no/such/shell");
    assert!(
        finds(&node, &[]).json["not_checked"]
            .to_string()
            .contains("portmap")
    );
    fs::remove_file(node.bin("host-local")).unwrap();
    finds(&node, &["plugin-missing"]).says("flannel's IPAM");
}

#[test]
fn faults_in_the_pods_state_are_found_worst_first() {
    let node = stock();
    put(
        node.root.join(SUBNET),
        "FLANNEL_IPV6_NETWORK=fd00::/56\nFLANNEL_IPV6_SUBNET=fd00::1/64\nFLANNEL_IPMASQ=true\n",
    );
    finds(&node, &["subnet-file-incomplete"]).says("lacks FLANNEL_MTU");
    fs::remove_file(node.root.join(SUBNET)).unwrap();
    put(node.root.join("var/lib/cni/flannel/abc"), "");
    attach(&node, "stray", "old", "eth0");
    finds(&node, &["subnet-file-missing", "pods-on-other-network"]).says("no podCIDR");
    put(node.bin("flannel"), plugin("flannel", "v1.1.0"));
    let ran = finds(
        &node,
        &[
            "subnet-file-missing",
            "empty-state-file",
            "pods-on-other-network",
        ],
    )
    .says("shop/stray");
    assert_eq!(
        ran.each("findings", "remedy")[2],
        "kubectl -n shop delete pod stray"
    );
}

#[test]
fn our_own_drift_and_unfinished_runs_are_found() {
    let node = stock();
    node.install(OLD, "").ok();
    finds(&node, &[]);
    fs::remove_file(node.bin("vlan")).unwrap();
    finds(&node, &["drift"]).says("vlan");
    let intent = format!(
        r#"{{"format":1,"operation":"install","steps":[],"released":[],"record":{}}}"#,
        read(node.state("record.json"))
    );
    put(node.state("intent.json"), intent);
    finds(&node, &["unfinished-run", "drift"]);
}

#[test]
fn what_cannot_be_read_is_said_and_text_from_files_is_escaped() {
    let node = stock();
    put(node.root.join("etc/containerd/config.toml"), "not toml");
    assert!(
        finds(&node, &["runtime-settings"]).json["not_checked"]
            .to_string()
            .contains("/etc/containerd/config.toml")
    );
    fs::remove_file(node.root.join("etc/containerd/config.toml")).unwrap();
    put(node.conf("00-\x1b[2J'\n.conf"), "{");
    finds(&node, &["broken-config"]);
    for command in ["doctor", "status", &format!("install {}", release(OLD))] {
        let ran = Ran::of(&mut node.command(command)).says("[2J");
        assert!(
            !ran.stdout.contains('\x1b') && !ran.stderr.contains('\x1b'),
            "{ran:?}"
        );
    }
}

#[test]
fn while_our_config_is_missing_the_strays_are_the_pods_on_the_fallback() {
    let node = stock();
    node.install(OLD, "").ok();
    put(
        node.conf("87-podman.conflist"),
        conflist("podman", "0.3.1", &["bridge"]),
    );
    attach(&node, "stray", "podman", "eth0");
    fs::remove_file(node.conf(OURS)).unwrap();
    assert_eq!(
        finds(&node, &["drift", "pods-on-other-network"]).each("findings", "remedy")[1],
        "kubectl -n shop delete pod stray"
    );
}

#[test]
fn a_remedy_overwrites_nothing_whatever_a_file_is_called() {
    let node = stock();
    for name in ["05-it's $(here).conf", "06-\u{1b}\u{e9}\n%s.conf"] {
        put(node.conf(name), single("old", "bridge"));
        put(node.conf(&format!("{name}.disabled")), "an earlier one");
    }
    apply_remedies(&node, &finds(&node, &["shadowed-config"; 2]));
}

#[test]
fn working_nodes_get_no_harmful_advice() {
    // Calico has taken over from flannel.
    let node = stock();
    sh(&format!("cd {}; rm -r run var", node.root.display()));
    put(node.bin("calico"), plugin("calico", "v3.0.0"));
    put(
        node.conf("10-calico.conflist"),
        conflist("k8s-pod-network", "0.3.1", &["calico"]),
    );
    attach(&node, "web", "k8s-pod-network", "eth0");
    assert_eq!(finds(&node, &[]).each("notes", "code"), ["fallback-config"]);

    // podman's network waits behind flannel's, and a crash has left files that today's releases
    // tolerate.
    let node = stock();
    put(
        node.conf("87-podman-bridge.conflist"),
        conflist("podman", "0.3.1", &["bridge"]),
    );
    put(node.root.join("var/lib/cni/flannel/abc"), "");
    put(node.root.join("var/lib/cni/results/cbr0-abc-eth0"), "");
    assert_eq!(finds(&node, &[]).each("notes", "code"), ["fallback-config"]);

    // All of a conflist's plugins come from its subdirectory.
    put(
        node.conf(OURS),
        r#"{"name": "cbr0", "cniVersion": "0.3.1"}"#,
    );
    put(node.conf("cbr0/10-flannel.conf"), r#"{"type": "flannel"}"#);
    assert_eq!(
        finds(&node, &[]).each("chain", "name"),
        ["flannel", "bridge", "host-local", "loopback"]
    );

    // A Nomad client, with no config and with several.
    let node = stock();
    sh(&format!(
        "cd {}; rm -r run var {CONF}; mkdir etc/nomad.d",
        node.root.display()
    ));
    finds(&node, &[]);
    for name in ["back", "front"] {
        put(
            node.root.join(format!("opt/cni/config/{name}.conflist")),
            conflist(name, "1.0.0", &["bridge"]),
        );
    }
    assert_eq!(
        finds(&node, &[]).each("configs", "network"),
        ["back", "front"]
    );
}

#[test]
fn the_live_runtime_is_told_from_a_dead_one_and_all_commands_agree() {
    let node = stock();
    containerd(
        &node,
        "var/lib/rancher/k3s/agent/etc/containerd/config.toml",
        "bin_dir = '/k3s/bin'\nconf_dir = '/k3s/net.d'",
    );
    put(
        node.root.join("k3s/net.d/05-k3s.conflist"),
        conflist("k3s", "0.3.1", &["bridge"]),
    );
    containerd(&node, "etc/containerd/config.toml", "");
    finds(&node, &[]).says("unknown which runtime");

    put(node.root.join("run/containerd/containerd.sock"), "");
    assert_eq!(finds(&node, &[]).json["notes"], json!([]));
    assert!(
        !node
            .install(OLD, "")
            .ok()
            .stderr
            .contains("runtime-directories")
    );

    put(node.root.join("run/k3s/containerd/containerd.sock"), "");
    node.run("install").warns("runtime-directories");
    assert_eq!(node.run("status").json["active_config"], "05-k3s.conflist");
    assert_eq!(node.run("doctor").json["conf_dir"], "/k3s/net.d");
}

#[test]
fn the_runtimes_other_settings_are_followed() {
    let node = stock();
    put(node.conf("20-broken.conflist"), "{");
    containerd(&node, "etc/containerd/config.toml", "max_conf_num = 0");
    apply_remedies(&node, &finds(&node, &["broken-config"]));

    fs::remove_file(node.bin("loopback")).unwrap();
    put(
        node.root.join("etc/containerd/config.toml"),
        "version = 3\n[plugins.'io.containerd.cri.v1.runtime'.cni]\nuse_internal_loopback = true",
    );
    finds(&node, &[]);

    fs::remove_dir_all(node.root.join("etc/containerd")).unwrap();
    put(
        node.root.join("etc/crio/crio.conf"),
        "[crio.network]\ncni_default_network = 'cbr0'\nplugin_dir = '/opt/cni/bin'",
    );
    put(
        node.conf("05-other.conflist"),
        conflist("other", "0.3.1", &["bridge"]),
    );
    assert_eq!(
        finds(&node, &[]).each("runtimes", "config"),
        ["05-other.conflist", OURS]
    );
}

#[test]
fn multus_is_followed_to_the_config_that_it_uses() {
    let node = stock();
    put(node.bin("multus"), plugin("multus", "v4.0.0"));
    let multus = |key: &str, value: serde_json::Value| {
        put(
            node.conf("00-multus.conf"),
            json!({"name": "m", "cniVersion": "0.3.1", "type": "multus", key: value}).to_string(),
        );
    };
    multus(
        "clusterNetwork",
        json!(format!("/host/etc/cni/net.d/{OURS}")),
    );
    finds(&node, &[]);
    multus(
        "delegates",
        json!([{"name": "cbr0", "cniVersion": "0.3.1", "type": "flannel"}]),
    );
    finds(&node, &["shadowed-config"]).says("rollout restart");
    multus(
        "kubeconfig",
        json!("/etc/cni/net.d/multus.d/multus.kubeconfig"),
    );
    apply_remedies(&node, &finds(&node, &["missing-reference"]));
    multus("clusterNetwork", json!("/host/etc/cni/net.d/10-gone.conf"));
    finds(&node, &["shadowed-config", "missing-reference"]);
}

#[test]
#[ignore = "needs .ci/install"]
fn containerds_settings_are_read_as_containerd_reads_them() {
    // The lab's release reads these as current ones do.
    let long = "[plugins.'io.containerd.grpc.v1.cri'.cni]";
    let cases = [
        [
            format!("version = 2\n{long}\nbin_dir = '/a'\nconf_dir = '/b'"),
            String::new(),
            String::new(),
        ],
        [
            "[plugins.cri.cni]\nconf_dir = '/b'".into(),
            String::new(),
            String::new(),
        ],
        [
            format!("version = 2\nimports = ['one.toml']\n{long}\nbin_dir = '/a'"),
            "version = 2\n[debug]\nlevel = 'info'".into(),
            String::new(),
        ],
        [
            "version = 2\nimports = ['one.toml']".into(),
            "version = 2\nimports = ['two.toml']".into(),
            format!("version = 2\n{long}\nbin_dir = '/c'"),
        ],
    ];
    let program = lab("debian/usr/bin/containerd");
    for files in cases {
        let node = Node::new();
        let dir = node.root.join("etc/containerd");
        for (name, text) in ["config.toml", "one.toml", "two.toml"].iter().zip(&files) {
            put(dir.join(name), text);
        }
        put(
            node.root.join("usr/bin/containerd"),
            format!("#!/bin/sh\nexec {program} \"$@\""),
        );

        let dump: toml::Table = toml::from_str(&sh(&format!(
            "{program} --config {}/config.toml config dump",
            dir.display()
        )))
        .unwrap();
        let cni = &dump["plugins"]["io.containerd.grpc.v1.cri"]["cni"];
        let report = node.run("doctor").json;
        assert_eq!(
            [report["bin_dirs"][0].as_str(), report["conf_dir"].as_str()],
            [cni["bin_dir"].as_str(), cni["conf_dir"].as_str()],
            "{files:?}"
        );
    }
}
