//! What a config means depends on the runtime's libcni, and on the copies of the plugins it finds.

use serde_json::json;

use crate::support::doctor::{finds, stock};
use crate::support::*;

const TOO_NEW: &str = "unsupported-cni-version";

#[test]
fn cni_1_1_is_refused_where_containerd_is_known_to_be_too_old() {
    for old in ["1.6.20~ds1", "v1.7.27"] {
        let node = Node::new();
        node.use_containerd(old, "version = 2");
        node.run(&node.install_at("1.0.0")).warns_of_nothing();
        node.refuses(&node.install_at("1.1.0"), TOO_NEW, "containerd is v1.");
    }

    let node = Node::new();
    node.use_containerd("v2.0.4", "version = 2");
    node.cache_pod("results", None);
    node.run(&node.install_at("1.1.0")).warns_of_nothing();
}

#[test]
fn without_the_program_the_settings_and_the_cache_tell_the_libcni() {
    let node = Node::new();
    node.run(&node.install_at("1.1.0")).warns("runtime-unknown");

    let node = Node::new();
    node.cache_pod("results", None);
    node.refuses(&node.install_at("1.1.0"), TOO_NEW, "every pod in its cache");
    node.cache_pod("results", Some(&format!("cni-{UUID}")));
    node.run(&node.install_at("1.1.0")).warns_of_nothing();

    let node = Node::new();
    node.cache_pod("results", None);
    put(
        node.root
            .join("var/lib/rancher/k3s/agent/etc/containerd/config.toml"),
        "version = 3",
    );
    node.run(&node.install_at("1.1.0")).warns_of_nothing();
}

#[test]
fn a_forced_cni_1_1_is_found_by_doctor_and_the_watcher() {
    let node = Node::new();
    node.start_flanneld();
    node.use_containerd("v1.7.27", "version = 2");
    node.run(&format!("{} --force", node.install_at("1.1.0")))
        .warns("forced");
    node.run("install").warns("runtime-cni-version");
    finds(&node, &["runtime-cni-version"]);
    node.watch("--resync 1s")
        .reaches("findings{code=\"runtime-cni-version\"}", 1);
}

#[test]
fn a_list_of_versions_counts_only_where_the_runtime_reads_it() {
    let config = json!({"name": "cbr0", "cniVersion": "1.0.0", "cniVersions": ["1.0.0", "1.1.0"],
        "plugins": [{"type": "flannel"}]});
    let install = |containerd: Option<&str>| {
        let node = Node::new();
        if let Some(release) = containerd {
            node.use_containerd(release, "version = 2");
        }
        node.install(
            OLD,
            &format!("--trial off {}", node.with_config(config.to_string())),
        )
    };
    install(Some("v1.7.27")).warns_of_nothing();
    install(Some("v2.0.4")).fails(TOO_NEW);
    install(None).warns("runtime-unknown");
}

#[test]
fn drop_ins_are_run_only_from_containerd_2_1_on() {
    let node = stock();
    put(node.conf("cbr0/10-more.conf"), r#"{"type": "absent"}"#);
    finds(&node, &[]).says("the drop-ins of");
    node.run(&format!("{} --dry-run", node.install_at("1.0.0")))
        .says("holds drop-ins");
    node.use_containerd("v2.0.4", "version = 2");
    finds(&node, &[]);
    node.use_containerd("v2.1.0", "version = 2");
    finds(&node, &["plugin-missing"]);

    // The drop-ins are new to a node whose pods have had another network.
    put(node.conf(OURS), conflist("other", "1.0.0", &["flannel"]));
    node.refuses(&node.install_at("1.0.0"), "missing-plugin", "its drop-ins");
    put(node.conf("cbr0/10-more.conf"), "{");
    node.refuses(&node.install_at("1.0.0"), "invalid-config", "10-more.conf");
    node.use_containerd("v2.0.4", "version = 2");
    let ran = node.run(&node.install_at("1.0.0")).ok();
    assert_eq!(ran.each("warnings", "kind"), ["downgrade"]);
}

#[test]
fn a_list_with_only_drop_ins_gets_one_answer_from_every_command() {
    for (release, is_valid) in [("v2.0.4", false), ("v2.1.0", true)] {
        let node = Node::new();
        node.start_flanneld();
        node.use_containerd(release, "version = 2");
        put(
            node.conf("05-other.conflist"),
            conflist("other", "1.0.0", &[]),
        );
        put(node.conf("other/10-main.conf"), r#"{"type": "tap"}"#);

        let installed = node.run(&node.install_at("1.0.0")).warns("shadowed");
        assert_eq!(installed.stdout.contains("it is invalid"), !is_valid);
        let active = node.run("status").json["active_config"].clone();
        assert_eq!(active == "05-other.conflist", is_valid, "{active}");
        let doctor = node.run("doctor");
        assert_eq!(
            doctor.each("findings", "code").contains(&"broken-config"),
            !is_valid
        );
    }
}

#[test]
fn our_own_list_with_its_chain_moved_to_drop_ins_is_drift_only_where_they_are_not_read() {
    let hollow = conflist("cbr0", "1.0.0", &[]);
    let rearranged = |release| {
        let node = Node::new();
        node.start_flanneld();
        node.use_containerd(release, "version = 2");
        node.run(&node.install_at("1.0.0")).ok();
        put(node.conf(OURS), &hollow);
        put(node.conf("cbr0/10-main.conf"), r#"{"type": "flannel"}"#);
        node
    };

    let node = rearranged("v2.1.0");
    node.run("status").ok();
    finds(&node, &[]);
    node.run("install").changed(false);
    let as_input = format!("install {}", node.with_config(&hollow));
    node.refuses(&as_input, "invalid-config", "but not be all of it");

    let node = rearranged("v2.0.4");
    node.run("status").exits(3);
    finds(&node, &["broken-config", "drift"]);
    node.run("install --dry-run")
        .says("has no plugins of its own");
    node.run("install").changed(true);
    finds(&node, &[]);

    put(node.conf(OURS), &hollow);
    let _watcher = node.watch("");
    eventually("it is repaired", || read(node.conf(OURS)) != hollow);
    put(node.conf(OURS), &hollow);
    eventually("it is repaired again", || read(node.conf(OURS)) != hollow);
}

#[test]
fn a_copy_in_an_earlier_bin_dir_is_judged_and_named() {
    let node = Node::new();
    node.start_flanneld();
    node.use_crio("plugin_dirs = ['/usr/libexec/cni', '/opt/cni/bin']");
    node.cache_pod("results", Some(UUID));
    let theirs = node.root.join("usr/libexec/cni/bridge");
    put(&theirs, plugin("bridge", OLD));
    node.refuses(
        &node.install_at("1.1.0"),
        TOO_NEW,
        "/usr/libexec/cni/bridge",
    );
    node.run(&node.install_at("1.0.0"))
        .warns("plugin-hidden")
        .says("/usr/libexec/cni/bridge");
    finds(&node, &["plugin-hidden"]);

    let watcher = node.watch("--resync 1s");
    watcher.reaches("findings{code=\"plugin-hidden\"}", 1);
    put(
        &theirs,
        "#!/bin/sh\necho '{\"supportedVersions\": [\"0.3.1\"]}'\n",
    );
    watcher.reaches("findings{code=\"plugin-cni-version\"}", 1);
    watcher
        .process
        .logs("/usr/libexec/cni/bridge does not support CNI 1.0.0");
}

#[test]
fn install_and_doctor_both_miss_a_cni_version() {
    let node = Node::new();
    node.start_flanneld();
    for name in ["flannel", "bridge", "host-local", "loopback"] {
        put(
            node.bin(name),
            "#!/bin/sh\necho '{\"supportedVersions\": [\"0.1.0\"]}'\n",
        );
    }
    let config = node.with_config(r#"{"name": "cbr0", "plugins": [{"type": "flannel"}]}"#);
    node.install(NEW, &format!("--trial off --if-missing * {config}"))
        .warns("no-cni-version");
    finds(&node, &["no-cni-version"]);
}
