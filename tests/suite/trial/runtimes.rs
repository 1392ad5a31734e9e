//! Tests that the trial makes the same calls as the node's runtime, with the same chain and the
//! same copies of the plugins.

use serde_json::{Value, json};

use crate::support::live::*;
use crate::support::*;

const CONTAINERD: &str = "version = 3
[plugins.'io.containerd.cri.v1.runtime'.cni]
bin_dirs = ['/opt/early', '/opt/cni/bin']
";
const REFUSES: &str = r#"echo '{"code":999,"msg":"this copy refuses"}'; exit 1"#;

/// Release 2.1 brought both drop-ins and `bin_dirs`.
fn on_containerd() -> Live {
    let live = Live::with_few_plugins();
    live.put("etc/containerd/config.toml", CONTAINERD);
    live.put("opt/bin/containerd", "#!/bin/sh\necho containerd v2.1.0\n");
    live
}

fn after_bridge(entry: Value) -> String {
    net(&[bridge(json!({})), entry])
}

#[track_caller]
fn passes(live: &Live, config: &str) -> Ran {
    let ran = live.install(config, "--dry-run").ok();
    assert_eq!(ran.json["trial"], "passed", "{}", ran.stdout);
    ran
}

#[test]
#[ignore = "needs root and .ci/install"]
fn check_is_called_only_where_the_runtime_calls_it() {
    let live = Live::with_few_plugins();
    let ports = tuning(json!({"sysctl": {"net.ipv4.ip_local_port_range": "20000 60000"}}));
    let configs = [
        after_bridge(ports.clone()),
        after_bridge(json!({"type": "sbr"})),
    ];
    for config in &configs {
        passes(&live, config);
    }

    live.put("etc/crio/crio.conf", "");
    for config in &configs {
        live.install(config, "")
            .fails("trial-failed")
            .says("CHECK failed in entry");
    }
    passes(&live, &net(&working_chains()[0]));
    passes(&live, &chain_of("0.3.1", &[bridge(json!({})), ports]));
    let unchecked = with(configs[0].parse().unwrap(), json!({"disableCheck": true}));
    passes(&live, &unchecked.to_string());
}

#[test]
#[ignore = "needs root and .ci/install"]
fn drop_ins_are_part_of_the_chain() {
    let live = on_containerd();
    let config = net(&[bridge(json!({}))]);
    let drop_in = |mtu: u32| {
        put(
            live.node.conf("net/10-mtu.conf"),
            tuning(json!({"mtu": mtu})).to_string(),
        )
    };
    drop_in(70000);
    live.install(&config, "")
        .fails("trial-failed")
        .says("entry 2 (tuning)")
        .says("the drop-ins in /etc/cni/net.d/net");
    drop_in(1400);
    live.install(&config, "").ok();

    // Only the drop-in needs this plugin.
    live.put_stand_in("input/tuning");
    live.stand_in_does(REFUSES);
    live.install(
        &config,
        &format!("{FEW_PLUGINS} --plugin tuning=/input/tuning"),
    )
    .fails("trial-failed")
    .says("this copy refuses");
}

#[test]
#[ignore = "needs root and .ci/install"]
fn doctor_leads_to_the_drop_in_that_is_at_fault() {
    let live = on_containerd();
    live.install(&net(&[flannel(json!({"mtu": 1450}))]), "")
        .ok();
    let drop_in = live.node.conf("net/10-mtu.conf");
    put(&drop_in, tuning(json!({"mtu": 70000})).to_string());

    let ran = live
        .run("doctor")
        .says("from entry 2 on, correct the drop-ins in /etc/cni/net.d/net");
    let codes = ran.each("findings", "code");
    let place = codes
        .iter()
        .position(|code| *code == "mtu-too-large")
        .unwrap();
    live.sh(ran.each("findings", "remedy")[place]);

    let after = live.run("doctor");
    let codes = after.each("findings", "code");
    assert!(
        !codes.contains(&"mtu-too-large") && !codes.contains(&"trial-failed"),
        "{codes:?}"
    );
}

#[test]
#[ignore = "needs root and .ci/install"]
fn the_copy_in_an_earlier_bin_dir_is_tried_and_named_and_tried_again_once_it_changes() {
    let live = on_containerd();
    live.put_stand_in("opt/early/bridge");
    live.stand_in_does(REFUSES);
    let config = live.with_config(&net(&[flannel(json!({}))]));
    live.run(&format!("install {config}"))
        .fails("trial-failed")
        .says("this copy refuses")
        .says("the runtime finds bridge at /opt/early/bridge");

    let watcher = live.watch("", &format!("{config} --keep-last-good"));
    watcher.reaches("trial{verdict=\"failed\"}", 1);
    live.sh("cp /opt/cni/bin/bridge /opt/new; mv /opt/new /opt/early/bridge");
    watcher.ready().reaches("trial{verdict=\"passed\"}", 1);
}

#[test]
#[ignore = "needs root and .ci/install"]
fn a_drop_ins_plugin_that_is_replaced_during_the_trial_is_tried_anew() {
    let live = on_containerd();
    put(
        live.node.conf("net/10-mtu.conf"),
        tuning(json!({"mtu": 70000})).to_string(),
    );
    live.put_stand_in("opt/early/tuning");
    let marker = format!("replaced-{}", std::process::id());
    live.stand_in_does(&format!(
        "sh -c 'until [ -e /etc/go ]; do sleep 0.02; done' {marker}; {PASSES_ON}"
    ));
    let config = live.with_config(&net(&[bridge(json!({}))]));
    let mut run =
        Process::start(&mut live.command(&format!("exec cni-installer install {config}")));
    eventually("the stand-in runs", || count_processes(&marker) > 0);

    live.sh("cp /opt/cni/bin/tuning /opt/new; mv /opt/new /opt/early/tuning; touch /etc/go");
    assert_eq!(run.exit_code(), Some(1));
    run.logs("ADD failed in entry 2 (tuning)");
}

#[test]
#[ignore = "needs root and .ci/install"]
fn the_pod_asks_for_a_host_port_where_one_would_reach_portmap() {
    let live = Live::with_few_plugins();
    let bad = after_bridge(portmap(json!({"conditionsV4": ["--no-such-option"]})));
    live.install(&bad, "")
        .fails("trial-failed")
        .says("entry 2 (portmap), for a pod with a host port");
    for fields in [
        json!({"externalSetMarkChain": "KUBE-MARK-MASQ"}),
        json!({"conditionsV4": ["!", "-d", "192.0.2.0/24"]}),
    ] {
        assert_eq!(
            passes(&live, &after_bridge(portmap(fields))).json["trial_remarks"],
            json!([])
        );
    }

    live.put("input/no-iptables", "");
    assert_eq!(
        passes(&live, &bad).json["trial_remarks"],
        json!(["host ports"])
    );
    live.sh("rm /input/no-iptables");
    live.put("etc/crio/crio.conf", "");
    assert_eq!(
        passes(&live, &bad).json["trial_remarks"],
        json!(["host ports"])
    );
}

#[test]
#[ignore = "needs root and .ci/install"]
fn portmap_is_told_the_back_end_that_it_would_pick_on_the_node() {
    let live = on_containerd();
    // The real plugins here are older than the choice.
    live.put_stand_in("opt/early/portmap");
    live.stand_in_does(r#"jq '{code: 999, msg: "told \(.backend)"}'; exit 1"#);
    let install = |fields| live.install(&after_bridge(portmap(fields)), "");
    live.put("run/current-system/sw/bin/nft", "");
    install(json!({})).says("told iptables");
    install(json!({"backend": "nftables"})).says("told nftables");
    live.put("input/no-iptables", "");
    install(json!({})).says("told nftables");
}
