//! Tests of what `watch` reports to the kubelet's probes, Prometheus, systemd and the API server.

use std::io::Write;
use std::net::TcpStream;
use std::os::unix::net::UnixDatagram;
use std::process::Command;
use std::sync::mpsc::{Receiver, channel};

use serde_json::{Value, json};

use crate::support::*;

/// A stand-in for systemd's notification socket.
struct Systemd(Receiver<String>);

impl Systemd {
    /// Also returns the command that runs the binary under it, with a watchdog of 300 ms.
    fn supervise(node: &Node, args: &str) -> (Self, Command) {
        let path = node.outside("notify");
        let socket = UnixDatagram::bind(&path).unwrap();
        let (sender, messages) = channel();
        // A socket that is not read fills up, and blocks its sender.
        std::thread::spawn(move || {
            let mut buffer = [0; 4096];
            while let Ok(count) = socket.recv(&mut buffer) {
                let _ = sender.send(String::from_utf8_lossy(&buffer[..count]).into_owned());
            }
        });
        let prelude = format!("export WATCHDOG_PID=$$ WATCHDOG_USEC=300000 NOTIFY_SOCKET={path}");
        (Self(messages), node.command_after(&prelude, args))
    }

    #[track_caller]
    fn hears(&self, wanted: &str) {
        eventually(wanted, || {
            self.0.try_iter().any(|message| message.contains(wanted))
        });
    }

    /// What has arrived and not yet been heard, up to a marker that is sent now.
    fn backlog(&self, node: &Node) -> Vec<String> {
        UnixDatagram::unbound()
            .unwrap()
            .send_to(b"marker", node.outside("notify"))
            .unwrap();
        self.0
            .iter()
            .take_while(|message| message != "marker")
            .collect()
    }
}

#[test]
fn systemd_hears_ready_status_and_the_watchdog() {
    let node = Node::new();
    let (systemd, mut command) = Systemd::supervise(&node, &format!("watch {}", release(OLD)));
    let _watcher = Process::start(&mut command);
    systemd.hears("STATUS=guarding generation 1");
    systemd.hears("READY=1");
    assert!(node.has(OLD));
    systemd.hears("WATCHDOG=1");
}

#[test]
fn each_change_is_one_structured_log_line_with_its_cause() {
    let node = Node::installed(OLD);
    let watcher = node.watch("--log-format json");
    std::fs::remove_file(node.bin("bridge")).unwrap();
    watcher.process.logs("missing");
    let lines = watcher
        .process
        .log()
        .lines()
        .map(|line| serde_json::from_str(line).unwrap())
        .collect::<Vec<Value>>();
    let changes: Vec<_> = lines
        .iter()
        .filter(|line| line["message"] == "changed")
        .map(|line| json!([line["action"], line["path"], line["cause"]]))
        .collect();
    assert_eq!(
        changes,
        [json!(["create", "/opt/cni/bin/bridge", "missing"])]
    );
}

#[test]
fn idle_and_slow_clients_neither_starve_probes_nor_pile_up() {
    let node = Node::new();
    let watcher = node.watch(&release(OLD));
    let descriptors = || names(watcher.process.proc("fd")).len();
    let before = descriptors();
    let mut clients = Vec::new();
    for number in 0..300 {
        let mut client = TcpStream::connect(&watcher.address).unwrap();
        let _ = client.write_all(&b"GET /metrics HTTP/1.1\r\nX: y".repeat(number % 2));
        clients.push(client);
        assert_eq!(watcher.get("/healthz").0, 200);
        // 64 connections, and the few files of a look that may be under way.
        assert!(descriptors() <= before + 80);
    }
    assert_eq!(watcher.get("/nothing").0, 404);
}

#[test]
#[ignore = "slow"]
fn a_stuck_loop_fails_healthz_and_starves_the_watchdog_and_sigterm_still_ends_it() {
    let node = Node::installed(OLD);
    let (systemd, mut command) = Systemd::supervise(&node, "watch");
    let reached = node.input("checkpoints", "");
    command
        .env("CHECKPOINT", "hang@rename,hurry@stuck")
        .env("CHECKPOINT_LOG", &reached);
    let watcher = Watcher::start(&mut command).ready();
    systemd.hears("WATCHDOG=1");
    std::fs::remove_file(node.bin("bridge")).unwrap();
    let seconds_stuck = || match watcher.get("/healthz") {
        (503, reason) => reason
            .split_once("stuck for ")?
            .1
            .split(' ')
            .next()?
            .parse::<u64>()
            .ok(),
        _ => None,
    };
    eventually("it hangs and is unhealthy", || {
        read_if_there(&reached).is_some_and(|log| log.contains("rename#"))
            && seconds_stuck().is_some()
    });
    let first = seconds_stuck().unwrap();
    systemd.backlog(&node);
    eventually("several feeds were due", || {
        seconds_stuck().unwrap() >= first + 2
    });
    assert_eq!(systemd.backlog(&node), [""; 0]);
    watcher.stop();
}

#[test]
#[ignore = "needs promtool"]
fn the_metrics_and_the_alert_rules_pass_promtool() {
    let node = Node::new();
    let (_, metrics) = node.watch(&release(OLD)).get("/metrics");
    assert!(metrics.contains(&format!(
        "plugins_version=\"{OLD}\",config_sha256=\"{}\"",
        sha256(read(node.conf(OURS)))
    )));
    let (promtool, rules) = (
        lab("debian/usr/bin/promtool"),
        concat!(
            env!("CARGO_MANIFEST_DIR"),
            "/manifests/prometheus/alerts.yaml"
        ),
    );
    sh(&format!(
        "{promtool} check metrics < {}; {promtool} check rules {rules}",
        node.input("metrics", &metrics)
    ));
    for name in read(rules)
        .split(|c: char| !c.is_ascii_alphanumeric() && c != '_')
        .filter(|word| word.starts_with("cni_installer_"))
    {
        assert!(
            metrics
                .lines()
                .any(|line| line.split([' ', '{']).next() == Some(name)),
            "{name}"
        );
    }
}

#[test]
#[ignore = "needs root"]
fn the_node_is_annotated_on_change_through_an_outage_and_a_token_rotation() {
    let (node, ca) = (Node::new(), Authority::new());
    let _run = mounts::Mount::new("-t tmpfs tmpfs", "/run".as_ref());
    put("/run/secrets/kubernetes.io/serviceaccount/ca.crt", &ca.pem);
    put("/run/secrets/kubernetes.io/serviceaccount/token", "expired");
    // A stand-in for the API server. The Kubernetes system test uses the real one.
    let api = Server::on("127.0.0.1", Some(&ca), |request, out| {
        reply(
            out,
            if request.header("authorization") == Some("Bearer fresh") {
                200
            } else {
                401
            },
            "",
            b"{}",
        )
    });
    let mut command = node.command(&format!("watch {} --annotate-node node-1", release(OLD)));
    let watcher = Watcher::start(
        command
            .env("KUBERNETES_SERVICE_HOST", "127.0.0.1")
            .env("KUBERNETES_SERVICE_PORT", api.port.to_string()),
    )
    .ready();
    eventually("it has retried", || api.requests().len() >= 2);
    watcher.catch_up(&node);
    put("/run/secrets/kubernetes.io/serviceaccount/token", "fresh\n");
    let accepted = || {
        api.requests()
            .into_iter()
            .filter(|request| request.header("authorization") == Some("Bearer fresh"))
            .collect::<Vec<_>>()
    };
    eventually("it gets through", || accepted().len() == 1);

    let digest = sha256(read(node.conf(OURS)));
    node.edit_chain(|chain| chain.push(json!({"type": "istio-cni"})));
    watcher.catch_up(&node);
    node.install(NEW, "").ok();
    eventually("it tells of the upgrade", || {
        accepted().iter().any(|request| request.body.contains(NEW))
    });
    let patch = |version| json!({"metadata": {"annotations": {"cni-installer/plugins-version": version, "cni-installer/config-sha256": digest}}});
    assert_eq!(
        accepted()
            .iter()
            .map(|request| serde_json::from_str(&request.body).unwrap())
            .collect::<Vec<Value>>(),
        [patch(OLD), patch(NEW)]
    );
    assert!(
        accepted()[0]
            .head
            .starts_with("PATCH /api/v1/nodes/node-1/status ")
    );
}

#[test]
#[ignore = "needs root"]
fn the_nodes_condition_follows_refusals_and_findings_and_is_written_only_on_a_change() {
    let (node, ca) = (Node::new(), Authority::new());
    let _run = mounts::Mount::new("-t tmpfs tmpfs", "/run".as_ref());
    put("/run/secrets/kubernetes.io/serviceaccount/ca.crt", &ca.pem);
    put("/run/secrets/kubernetes.io/serviceaccount/token", "token");
    // A stand-in for the API server, as above.
    let api = Server::on("127.0.0.1", Some(&ca), |_, out| reply(out, 200, "", b"{}"));
    let config = conflist("n", "1.0.0", &["bridge"]);
    let args = format!(
        "watch {} {} --resync 200ms --node-condition",
        release(OLD),
        node.with_config(&config)
    );
    node.run(&args).fails("settings").says("--annotate-node");

    let mut command = node.command(&format!("{args} --annotate-node node-1"));
    command
        .env("KUBERNETES_SERVICE_HOST", "127.0.0.1")
        .env("KUBERNETES_SERVICE_PORT", api.port.to_string());
    let watcher = Watcher::start(&mut command).ready();
    let reasons = || {
        let bodies = api
            .requests()
            .into_iter()
            .map(|request| serde_json::from_str::<Value>(&request.body).unwrap());
        bodies
            .filter_map(|body| {
                Some(
                    body["status"]["conditions"][0]["reason"]
                        .as_str()?
                        .to_owned(),
                )
            })
            .collect::<Vec<_>>()
    };
    let mut expected = Vec::new();
    let mut becomes = |reason: &'static str| {
        expected.push(reason);
        eventually(reason, || {
            reasons().last().is_some_and(|last| last == reason)
        });
        assert_eq!(
            (reasons(), watcher.get("/readyz").0),
            (expected.iter().map(|text| text.to_string()).collect(), 200)
        );
    };

    becomes("NoProblemFound");
    node.with_config("{");
    becomes("ChangeRefused");
    node.with_config(&config);
    becomes("NoProblemFound");
    put(
        node.conf("05-other.conflist"),
        conflist("other", "1.0.0", &["bridge"]),
    );
    becomes("ShadowedConfig");
}
