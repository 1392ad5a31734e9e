//! Tests of asking the runtime, with stand-ins for its socket.

use std::io::Write;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use serde_json::json;

use crate::support::cri::{Answer, CONTAINERD_SOCKET, listen, serve_cri};
use crate::support::doctor::{containerd, finds, stock};
use crate::support::*;

#[test]
fn a_socket_that_gives_no_usable_answer_leaves_the_settings_to_decide() {
    let node = Node::installed(OLD);
    containerd(
        &node,
        "etc/containerd/config.toml",
        "bin_dir = '/elsewhere'",
    );
    let socket = node.root.join(CONTAINERD_SOCKET);
    let falls_back = |reason: &str| {
        for command in ["status", "doctor", "install"] {
            let ran = node.run(command).says(reason);
            assert_eq!(ran.json["runtime"]["source"], "settings");
        }
        node.run("install")
            .warns("runtime-directories")
            .says("/elsewhere");
    };
    falls_back("is not there");
    drop(listen(&socket));
    falls_back("takes no connection");

    let listener = listen(&socket);
    std::thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            let _ = stream.write_all(b"HTTP/1.1 400 Bad Request\r\n\r\n");
        }
    });
    falls_back("does not answer as containerd or CRI-O does");
    serve_cri(&socket, Answer::default);
    falls_back("does not answer as containerd or CRI-O does");
}

#[test]
fn a_socket_that_hangs_is_asked_only_once_in_a_run() {
    let node = Node::installed(OLD);
    let listener = listen(&node.root.join(CONTAINERD_SOCKET));
    node.install(NEW, "").ok().says("gives no answer");
    listener.set_nonblocking(true).unwrap();
    assert_eq!(listener.incoming().map_while(Result::ok).count(), 1);
}

#[test]
fn debians_own_plugins_hide_ours_and_only_read_only_calls_are_made() {
    let node = Node::installed(OLD);
    node.start_flanneld();
    let conf_dir = node.conf("");
    let calls = serve_cri(&node.root.join(CONTAINERD_SOCKET), move || {
        Answer::of_containerd(
            "2.1.9+unknown",
            &["/usr/lib/cni", "/opt/cni/bin"],
            &conf_dir,
        )
    });
    put(
        node.root.join("usr/lib/cni/bridge"),
        plugin("bridge", "v1.1.1"),
    );
    node.install(NEW, "").warns("plugin-hidden");
    finds(&node, &["plugin-hidden"]);
    assert!(
        node.run("status")
            .each("plugins", "path")
            .contains(&"/usr/lib/cni/bridge")
    );
    let calls = calls.lock().unwrap();
    assert!(
        calls
            .iter()
            .all(|call| call == "Version" || call == "Status")
    );
}

#[test]
fn the_socket_is_found_wherever_the_settings_or_the_kubelet_put_it() {
    let far = format!("/run/{}/cri.sock", "far".repeat(40));
    for (file, text, socket) in [
        (
            "var/lib/kubelet/config.yaml",
            format!("containerRuntimeEndpoint: unix://{far}"),
            &*far,
        ),
        (
            "var/lib/kubelet/kubeadm-flags.env",
            "A=\"--container-runtime-endpoint=unix:///var/run/a.sock\"".into(),
            "/run/a.sock",
        ),
        (
            "etc/containerd/config.toml",
            "grpc.address = '/run/b.sock'".into(),
            "/run/b.sock",
        ),
        (
            "etc/unrelated",
            String::new(),
            "/run/k3s/containerd/containerd.sock",
        ),
    ] {
        let node = stock();
        put(node.root.join(file), text);
        let conf_dir = node.conf("");
        serve_cri(&node.root.join(&socket[1..]), move || {
            Answer::of_containerd("v2.1.5-k3s1", &["/opt/cni/bin", "/more"], &conf_dir)
        });
        let report = finds(&node, &[]).json;
        assert_eq!(report["runtime"]["path"], socket);
        assert_eq!(report["bin_dirs"], json!(["/opt/cni/bin", "/more"]));
    }
}

#[test]
fn crio_tells_its_release_and_why_it_is_not_ready() {
    let node = Node::installed(NEW);
    node.start_flanneld();
    serve_cri(&node.root.join("run/crio/crio.sock"), || Answer {
        name: "cri-o",
        version: "1.30.4",
        complaint: Some("Network plugin returns error: it is \u{1b}[1mdown".into()),
        ..Answer::default()
    });
    node.refuses(
        &node.install_at("1.1.0"),
        "unsupported-cni-version",
        "CRI-O is v1.30.4",
    );
    finds(&node, &["runtime-not-ready"]).says("Network plugin returns error");
    for command in ["status", "doctor"] {
        let text = Ran::of(&mut node.command(command))
            .says("CRI-O 1.30.4, asked on")
            .stdout;
        assert!(!text.contains('\u{1b}'));
    }
}

#[test]
fn the_runtimes_words_never_show_a_variables_value_or_reach_the_history() {
    let node = Node::installed(OLD);
    let conf_dir = node.conf("");
    serve_cri(&node.root.join(CONTAINERD_SOCKET), move || {
        let text = read(conf_dir.join(OURS));
        Answer {
            complaint: text
                .contains("token")
                .then(|| format!("cannot parse {text}")),
            ..Answer::of_containerd("2.1.9", &["/opt/cni/bin"], &conf_dir)
        }
    });
    let config = r#"{"name": "cbr0", "cniVersion": "0.3.1", "plugins": [{"type": "flannel", "token": "${T}"}]}"#;
    let install = format!(
        "install --trial off --var T=hunter22 {}",
        node.with_config(config)
    );
    let refused = node.refuses(&install, "runtime-not-ready", "${T}");
    let history = node.run("history");
    assert!(
        !history.stdout.contains("cannot parse"),
        "{}",
        history.stdout
    );
    let forced = node.run(&format!("{install} --force")).warns("forced");
    let later = ["status", "doctor"].map(|command| node.run(command).says("cannot parse"));
    for ran in [refused, history, forced].iter().chain(&later) {
        assert!(!format!("{}{}", ran.stdout, ran.stderr).contains("hunter22"));
    }
}

#[test]
fn a_runtime_that_is_unready_only_while_it_reloads_keeps_the_change() {
    let node = Node::installed(OLD);
    let (conf_dir, asked_since) = (node.conf(""), Arc::new(AtomicUsize::new(0)));
    serve_cri(&node.root.join(CONTAINERD_SOCKET), move || {
        let is_changed = read(conf_dir.join(OURS)).contains("1.0.0");
        let is_reloading = is_changed && asked_since.fetch_add(1, Ordering::Relaxed) < 2;
        Answer {
            complaint: is_reloading.then(|| "cni plugin not initialized".into()),
            ..Answer::of_containerd("2.1.9", &["/opt/cni/bin"], &conf_dir)
        }
    });
    assert_eq!(
        node.run(&node.install_at("1.0.0")).ok().json["runtime"]["ready"],
        true
    );
}

#[test]
fn two_runtimes_that_nothing_tells_apart_are_unknown() {
    let node = stock();
    containerd(&node, "etc/containerd/config.toml", "bin_dir = '/a'");
    node.use_crio("plugin_dirs = ['/b']");
    let report = finds(&node, &[]).says("it is unknown which runtime runs the pods");
    assert_eq!(report.json["runtime"]["source"], "unknown");
}

#[test]
fn thick_multus_needs_its_daemon_and_its_pods_outlast_its_config() {
    let node = stock();
    put(node.bin("multus-shim"), plugin("multus-shim", NEW));
    let front = json!({"name": "multus-cni-network", "cniVersion": "0.3.1", "type": "multus-shim",
        "clusterNetwork": format!("/host/etc/cni/net.d/{OURS}")});
    put(node.conf("00-multus.conf"), front.to_string());
    cache_pod_with(&node, "db", &front.to_string(), json!({"ifName": "eth0"}));

    let daemon = listen(&node.root.join("run/multus/multus.sock"));
    finds(&node, &[]);
    drop(daemon);
    eventually("no child of another test holds the socket", || {
        node.run("doctor").code == Some(3)
    });
    finds(&node, &["plugin-fails"]).says("daemon does not listen");
    std::fs::remove_file(node.conf("00-multus.conf")).unwrap();
    finds(&node, &[]);
}
