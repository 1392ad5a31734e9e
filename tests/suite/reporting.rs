//! What `watch` tells probes, Prometheus, systemd and the API server.

use std::io::Write;
use std::net::TcpStream;
use std::os::unix::net::UnixDatagram;
use std::time::Duration;

use serde_json::{Value, json};

use crate::support::*;

/// A stand-in for systemd's notification socket.
fn notify_socket(node: &Node) -> impl Fn(&str) + use<> {
    let socket = UnixDatagram::bind(node.outside("notify")).unwrap();
    socket.set_read_timeout(Some(Duration::from_secs(120))).unwrap();
    move |wanted| {
        let mut buffer = [0; 4096];
        eventually(wanted, || {
            socket.recv(&mut buffer).is_ok_and(|count| String::from_utf8_lossy(&buffer[..count]).contains(wanted))
        });
    }
}

#[test]
fn systemd_hears_ready_status_and_the_watchdog() {
    let node = Node::new();
    let hears = notify_socket(&node);
    let script = format!(
        "WATCHDOG_PID=$$ WATCHDOG_USEC=300000 NOTIFY_SOCKET={}; export WATCHDOG_PID WATCHDOG_USEC NOTIFY_SOCKET",
        node.outside("notify")
    );
    let _watcher = Process::start(&mut node.command_after(&script, &format!("watch {}", release(OLD))));
    hears("STATUS=guarding generation 1");
    hears("READY=1");
    assert!(node.has(OLD));
    hears("WATCHDOG=1");
}

#[test]
fn each_change_is_one_structured_log_line_with_its_cause() {
    let node = Node::installed(OLD);
    let watcher = node.watch("--log-format json");
    std::fs::remove_file(node.bin("bridge")).unwrap();
    watcher.process.logs("missing");
    let lines = watcher.process.log().lines().map(|line| serde_json::from_str(line).unwrap()).collect::<Vec<Value>>();
    let changes: Vec<_> = lines
        .iter()
        .filter(|line| line["message"] == "changed")
        .map(|line| json!([line["action"], line["path"], line["cause"]]))
        .collect();
    assert_eq!(changes, [json!(["create", "/opt/cni/bin/bridge", "missing"])]);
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
#[ignore = "needs the checkpoints feature"]
fn healthz_fails_when_the_loop_is_stuck_and_sigterm_still_ends_it() {
    let node = Node::installed(OLD);
    let watcher = Watcher::start(node.command("watch").env("CHECKPOINT", "hang@rename")).ready();
    std::fs::remove_file(node.bin("bridge")).unwrap();
    eventually("it is unhealthy", || matches!(watcher.get("/healthz"), (503, reason) if reason.contains("stuck")));
    watcher.stop();
}

#[test]
#[ignore = "needs promtool"]
fn the_metrics_and_the_alert_rules_pass_promtool() {
    let node = Node::new();
    let (_, metrics) = node.watch(&release(OLD)).get("/metrics");
    assert!(
        metrics.contains(&format!("plugins_version=\"{OLD}\",config_sha256=\"{}\"", sha256(read(node.conf(OURS)))))
    );
    let (promtool, rules) =
        (lab("debian/usr/bin/promtool"), concat!(env!("CARGO_MANIFEST_DIR"), "/manifests/prometheus/alerts.yaml"));
    sh(&format!("{promtool} check metrics < {}; {promtool} check rules {rules}", node.input("metrics", &metrics)));
    for name in read(rules)
        .split(|c: char| !c.is_ascii_alphanumeric() && c != '_')
        .filter(|word| word.starts_with("cni_installer_"))
    {
        assert!(metrics.lines().any(|line| line.split([' ', '{']).next() == Some(name)), "{name}");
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
        reply(out, if request.header("authorization") == Some("Bearer fresh") { 200 } else { 401 }, "", b"{}")
    });
    let mut command = node.command(&format!("watch {} --annotate-node node-1", release(OLD)));
    let watcher = Watcher::start(
        command.env("KUBERNETES_SERVICE_HOST", "127.0.0.1").env("KUBERNETES_SERVICE_PORT", api.port.to_string()),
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
    eventually("it tells of the upgrade", || accepted().iter().any(|request| request.body.contains(NEW)));
    let patch = |version| json!({"metadata": {"annotations": {"cni-installer/plugins-version": version, "cni-installer/config-sha256": digest}}});
    assert_eq!(
        accepted().iter().map(|request| serde_json::from_str(&request.body).unwrap()).collect::<Vec<Value>>(),
        [patch(OLD), patch(NEW)]
    );
    assert!(accepted()[0].head.starts_with("PATCH /api/v1/nodes/node-1/status "));
}
