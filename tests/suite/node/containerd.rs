//! Tests with the lab's real containerd 1.6, which runs inside the node's root.

use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::support::cri::CONTAINERD_SOCKET;
use crate::support::live::*;
use crate::support::*;

const CRI: &str = "version = 2\n[plugins.'io.containerd.grpc.v1.cri']";

fn good() -> String {
    net(&[bridge(json!({}))])
}

/// Returns a config that passes our checks if there is no trial, and that containerd cannot parse.
fn unloadable() -> String {
    net(&[bridge(json!({"dns": {"domain": 5}}))])
}

fn runtime(live: &Live) -> Value {
    live.run("status").json["runtime"].take()
}

#[track_caller]
fn until_ready_is(live: &Live, ready: bool) {
    eventually("containerd has loaded the change", || {
        runtime(live)["ready"] == ready
    });
}

/// Starts containerd with these settings, and waits until it has finished starting.
fn start_containerd(live: &Live, settings: &str) -> Process {
    live.put("etc/containerd/config.toml", settings);
    let containerd = Process::start(&mut live.command("exec /lab/debian/usr/bin/containerd"));
    containerd.logs("successfully booted");
    eventually("containerd answers", || {
        let runtime = runtime(live);
        runtime["source"] == "socket" || runtime.to_string().contains("does not offer CRI")
    });
    containerd
}

/// Returns a node with a working config, and its containerd, which is ready.
fn ready_node() -> (Live, Process) {
    let live = Live::with_few_plugins();
    live.install(&good(), "").ok();
    let containerd = start_containerd(&live, CRI);
    until_ready_is(&live, true);
    (live, containerd)
}

#[test]
#[ignore = "needs root and .ci/install"]
fn its_answer_wins_over_its_settings_also_under_root() {
    let (live, mut containerd) = ready_node();
    live.put(
        "etc/containerd/config.toml",
        format!("{CRI}\ncni.bin_dir = '/since/edited'"),
    );
    for report in [live.run("doctor").ok(), live.node.run("doctor")] {
        assert_eq!(report.json["bin_dirs"], json!(["/opt/cni/bin"]));
        let runtime = &report.json["runtime"];
        assert_eq!(runtime["source"], "socket");
        assert!(runtime["version"].as_str().unwrap().starts_with("1.6."));
    }
    // Only the socket tells that this containerd is too old for the version.
    let further = chain_of("1.1.0", &[json!({"type": "loopback"})]).replace("\"net\"", "\"other\"");
    live.put("input/20-other.conflist", further);
    live.run("install --network /input/20-other.conflist")
        .fails("unsupported-cni-version");

    containerd.signal(Signal::SIGKILL);
    containerd.exit_code();
    let report = live.run("doctor").says("takes no connection");
    assert_eq!(report.json["runtime"]["source"], "settings");
    assert_eq!(report.json["bin_dirs"], json!(["/since/edited"]));
}

#[test]
#[ignore = "needs root and .ci/install"]
fn a_change_that_it_cannot_load_is_undone() {
    let (live, _containerd) = ready_node();
    let upgraded = net(&[bridge(json!({"hairpinMode": true}))]);
    assert_eq!(
        live.install(&upgraded, "").ok().json["runtime"]["ready"],
        true
    );

    let record = || read(live.node.state("record.json"));
    let before = (read(live.node.conf(OURS)), record());
    for _ in 0..2 {
        live.install(&unloadable(), "--trial off")
            .fails("runtime-not-ready")
            .says("cannot unmarshal number")
            .says("the change was undone");
        assert_eq!((read(live.node.conf(OURS)), record()), before);
        until_ready_is(&live, true);
    }
    live.run("rollback").ok();
    assert_eq!(read(live.node.conf(OURS)), good());

    live.install(&unloadable(), "--trial off --force")
        .warns("forced");
    let report = live.run("doctor").exits(3).says("cannot unmarshal number");
    assert!(
        report
            .each("findings", "code")
            .contains(&"runtime-not-ready")
    );
    report.says("cni-installer rollback");
    let status = live.run("status").exits(3);
    assert_eq!(status.json["active_config"], Value::Null);
    assert!(
        live.sh("cni-installer install")
            .contains("pods still need a runtime that is ready")
    );
    live.run("rollback").ok();
    until_ready_is(&live, true);
    live.run("uninstall").ok();
}

#[test]
#[ignore = "needs root and .ci/install"]
fn it_is_undone_too_if_the_run_was_killed_before_it_could_ask() {
    let (live, _containerd) = ready_node();
    let install = format!("install --trial off {}", live.with_config(&unloadable()));
    live.run_as("env CHECKPOINT=kill@renames-synced", &install);
    until_ready_is(&live, false);
    live.run("install").warns("recovered").says("undid");
    assert_eq!(read(live.node.conf(OURS)), good());
    until_ready_is(&live, true);
}

#[test]
#[ignore = "needs root and .ci/install"]
fn the_watcher_tries_such_a_change_once_and_not_again_at_the_next_boot() {
    let (live, containerd) = ready_node();
    let args = format!("--trial off {}", live.with_config(&unloadable()));
    let attempts = |watcher: &Watcher| watcher.process.log().matches("is not ready with").count();

    let watcher = live.watch("", &args);
    watcher.process.logs("retrying=false");
    watcher.catch_up(&live.node);
    assert_eq!(attempts(&watcher), 1);
    let (_, reason) = watcher.get("/readyz");
    assert!(
        reason.contains("not ready") && !reason.contains("unmarshal"),
        "{reason}"
    );
    watcher.process.signal(Signal::SIGHUP);
    eventually("SIGHUP has it try again", || attempts(&watcher) == 2);
    watcher.stop();

    let restart = || {
        let watcher = live.watch("", &args);
        watcher.process.logs("has been undone before");
        assert_eq!(read(live.node.conf(OURS)), good());
    };
    restart();
    drop(containerd);
    live.sh("rm /run/containerd/containerd.sock");
    restart();
}

#[test]
#[ignore = "needs root and .ci/install"]
fn a_first_install_needs_no_ready_runtime_and_a_template_is_left_to_containerd() {
    let live = Live::new();
    let containerd = start_containerd(
        &live,
        &format!("{CRI}\ncni.conf_template = '/etc/net.tmpl'"),
    );
    let report = live
        .run("doctor")
        .says("conf_template /etc/net.tmpl")
        .says("no network config found");
    assert_eq!(report.each("findings", "code"), ["no-config"]);
    assert!(!report.each("findings", "remedy")[0].contains("cni-installer"));
    live.run(&format!("install {FEW_PLUGINS}"))
        .warns("other-network");
    assert_eq!(names(live.node.conf("")), [""; 0]);

    live.install(&good(), "").ok();
    until_ready_is(&live, true);
    drop(containerd);
}

#[test]
#[ignore = "needs root and .ci/install"]
fn a_quoted_disable_check_is_refused_and_doctor_quotes_the_runtime() {
    let (live, containerd) = ready_node();
    let with_value = |value: &str| good().replacen('{', &format!("{{\"disableCheck\":{value},"), 1);
    let quoted = with_value("\"true\"");
    live.install(&quoted, "")
        .fails("invalid-config")
        .says("disableCheck");
    live.install(&quoted, "--force").ok();
    let report = live.run("doctor").says("invalid disableCheck type string");
    assert_eq!(report.each("findings", "code"), ["broken-config"]);
    live.install(&with_value("true"), "").ok();
    until_ready_is(&live, true);
    live.install(&good(), "").ok();

    drop(containerd);
    live.install(&quoted, "").fails("invalid-config");
}

#[test]
#[ignore = "needs root and .ci/install"]
fn a_config_that_it_has_not_noticed_is_reported() {
    let (live, _containerd) = ready_node();
    // containerd does not reload for a file that is renamed in from another directory.
    live.put("etc/cni/new", good().replace("\"net\"", "\"early\""));
    live.sh("mv /etc/cni/new /etc/cni/net.d/05-early.conflist");
    assert_eq!(live.run("status").json["active_config"], OURS);
    live.run("doctor")
        .says("has not loaded the configs as they are now");
}

#[test]
#[ignore = "needs root and .ci/install"]
fn settings_that_it_refuses_are_found() {
    let live = Live::with_few_plugins();
    live.install(&good(), "").ok();
    let finds = |words: &str| {
        let report = live.run("doctor").says(words);
        assert_eq!(report.each("findings", "code"), ["runtime-settings"]);
    };
    // With these it runs, and its CRI plugin does not.
    for (setting, words) in [
        ("systemd_cgroup = true", "sets systemd_cgroup"),
        ("stream_idle_timeout = 'soon'", "offers no CRI"),
    ] {
        let _containerd = start_containerd(&live, &format!("{CRI}\n{setting}"));
        finds(words);
    }

    // With these it does not start.
    std::fs::remove_file(live.node.root.join(CONTAINERD_SOCKET)).unwrap();
    live.sh("mkdir -p /opt/bin; ln -s /lab/debian/usr/bin/containerd /opt/bin");
    for (setting, words) in [
        ("cni.max_conf_num = '1'", "max_conf_num"),
        ("enable_selinux = 'no'", "is refused by containerd"),
    ] {
        live.put("etc/containerd/config.toml", format!("{CRI}\n{setting}"));
        finds(words);
    }
    live.put("etc/containerd/config.toml", CRI);
    live.run("doctor").ok();
}
