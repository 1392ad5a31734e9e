//! Tests that the values of variables appear neither in the history nor in the watcher's endpoints.

use serde_json::json;

use crate::support::*;

const SECRET: &str = "hunter2";

/// Templates that are refused for the value of `V`, each with such a value.
fn refused_templates() -> Vec<(String, String)> {
    let ipam = json!({"name": "n", "cniVersion": "1.0.0", "plugins": [{"type": "bridge", "ipam": {"type": "${V}"}}]});
    vec![
        (conflist("${V}", "1.0.0", &["bridge"]), format!("{SECRET}!")),
        (conflist("cbr0", "${V}", &["bridge"]), SECRET.into()),
        (conflist("cbr0", "1.0.0", &["${V}"]), SECRET.into()),
        (ipam.to_string(), SECRET.into()),
        (conflist("${V}", "1.0.0", &["flannel"]), SECRET.into()),
    ]
}

#[test]
fn a_refusal_keeps_the_values_out_of_the_history_and_the_probes() {
    for (template, value) in refused_templates() {
        let node = Node::installed(OLD);
        put(
            node.root.join("var/lib/cni/networks/cbr0/10.244.0.2"),
            "a pod",
        );
        let flags = format!("{} --var V={value}", node.with_config(&template));
        let refused = node.run(&format!("install {flags}")).exits(1);

        let watcher = Watcher::start(&mut node.command(&format!("watch --keep-last-good {flags}")));
        watcher.reaches("settings_rejected", 1);
        eventually("the probe says why", || {
            watcher.get("/readyz").1.contains("not applied")
        });
        let probe = watcher.get("/readyz").1;
        watcher.stop();

        let history = node.run("history").ok().stdout;
        let said = refused.json["error"]["kind"].as_str().unwrap();

        for text in [history, probe] {
            assert!(text.contains(said) && !text.contains(SECRET), "{text}");
        }
    }
}

#[test]
fn values_stay_private_in_a_network_that_a_later_run_inherits() {
    let node = Node::new();
    let storage = node.input(
        "20-storage.conflist",
        conflist("${V}", "1.0.0", &["bridge"]),
    );
    node.install(OLD, &format!("--network {storage} --var V={SECRET}"))
        .ok();
    let conflist = node.with_config(conflist("cbr0", "1.0.0", &["bridge"]));
    node.run(&format!("install {conflist}")).ok();

    put(
        node.root
            .join(format!("var/lib/cni/networks/{SECRET}/10.0.0.2")),
        "a pod",
    );
    node.refuses("uninstall", "network-in-use", SECRET);
    let history = node.run("history").ok().says("network-in-use");
    assert!(!history.stdout.contains(SECRET), "{history:?}");
}

#[test]
fn the_rest_of_a_value_that_looks_like_a_name_stays_out_of_the_history() {
    let node = Node::new();
    let template = node.with_config(conflist("${V}", "1.0.0", &["bridge"]));
    node.install(OLD, "").ok();
    node.install(OLD, &format!("{template} --var V=one,{SECRET}=="))
        .fails("settings");
    let history = node.run("history").ok().says("--var=V=<hidden>");
    assert!(!history.stdout.contains(SECRET), "{history:?}");
    assert!(!read(node.state("history.jsonl")).contains(SECRET));
}
