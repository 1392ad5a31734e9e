//! Tests of the check before a change, with real plugins and real pods: each kind of harm is
//! refused, and each harmless change is not.

use serde_json::{Value, json};

use crate::random::commands::{self, Outcome};
use crate::support::live::*;
use crate::support::*;

const HOST_PORT: &str =
    r#"CAP_ARGS='{"portMappings":[{"hostPort":8080,"containerPort":80,"protocol":"tcp"}]}'"#;

fn routed(fields: Value) -> Value {
    bridge(with(json!({"isDefaultGateway": true}), fields))
}

fn running(chain: &[Value]) -> Live {
    let live = Live::with_few_plugins();
    live.install(&net(chain), "").ok();
    live
}

#[track_caller]
fn rolls_back_without_a_word(live: &Live) {
    let ran = live.run("rollback").ok();
    assert_eq!(ran.each("warnings", "kind"), ["settings-will-return"]);
}

fn start_pod(live: &Live, name: &str, variables: &str) {
    live.keep_namespace(&format!("run/netns/{name}"));
    live.sh(&format!("{variables} pod add {name}"));
}

#[test]
#[ignore = "needs root and .ci/install"]
fn random_commands_do_no_harm_and_only_harm_is_refused() {
    let counts = commands::play(0..6, 8);
    let seen = Vec::from_iter(
        counts
            .keys()
            .filter(|outcome| **outcome != Outcome::Impossible),
    );
    assert_eq!(seen, [&Outcome::Harmless, &Outcome::RightlyRefused]);
}

#[test]
#[ignore = "needs root and .ci/install"]
fn masquerading_and_routes_are_not_lost() {
    let to_services = with(
        host_local(&["10.77.0.0/24"]),
        json!({"routes": [{"dst": "10.96.0.0/12"}]}),
    );
    let live = running(&[bridge(json!({"ipMasq": true, "ipam": to_services}))]);
    live.install(&net(&[bridge(json!({"ipam": to_services}))]), "")
        .fails("regression")
        .says("lose their masquerading");
    live.install(&net(&[bridge(json!({"ipMasq": true}))]), "")
        .fails("regression")
        .says("lose their route to 10.96.0.0/12");
    live.install(&net(&[routed(json!({"ipMasq": true}))]), "")
        .ok();
}

#[test]
#[ignore = "needs root and .ci/install"]
fn an_undo_that_may_leave_a_rule_is_still_refused_if_pods_could_not_be_deleted() {
    let live = running(&[routed(json!({}))]);
    live.install(&net(&[routed(json!({"ipMasq": "true"}))]), "--force")
        .ok();
    live.install(&net(&[routed(json!({"ipMasq": true}))]), "")
        .ok();
    start_pod(&live, "web", "");

    live.run("rollback").exits(1).says("default/web");
    live.sh("pod del web");
    live.run("rollback").ok();
}

#[test]
#[ignore = "needs root and .ci/install"]
fn portmap_stays_while_a_pod_has_a_host_port() {
    let live = running(&[routed(json!({}))]);
    start_pod(&live, "db", "");
    let with_portmap = net(&[routed(json!({})), portmap(json!({}))]);
    live.install(&with_portmap, "").warns_of_nothing();
    start_pod(&live, "web", HOST_PORT);

    let dropped = net(&[routed(json!({"hairpinMode": true}))]);
    live.install(&dropped, "")
        .fails("regression")
        .says("default/web")
        .says("drain");
    live.run("rollback --dry-run")
        .warns("regression")
        .says("forwarding rules");
    live.sh(&format!("{HOST_PORT} pod del web"));
    live.install(&dropped, "").warns_of_nothing();
}

#[test]
#[ignore = "needs root and .ci/install"]
fn the_handover_finds_what_no_config_shows_and_the_sidecar_honours_it() {
    let live = running(&[routed(json!({})), portmap(json!({}))]);
    start_pod(&live, "web", HOST_PORT);
    live.put_stand_in("input/portmap");
    let install = "install --plugin portmap=/input/portmap";

    live.stand_in_does(PASSES_ON);
    live.run(install)
        .fails("regression")
        .says("leave their firewall rules behind");
    live.run_as(WITHOUT_PRIVILEGE, install).fails("regression");

    live.stand_in_does(
        r#"[ $CNI_COMMAND = DEL ] && iptables-save | grep -q CNI-DN && { echo '{"msg":"not mine"}'; exit 1; }
           jq .prevResult"#,
    );
    live.run(install)
        .fails("network-in-use")
        .says("could not be torn down")
        .says("not mine");

    live.sh(&format!("{HOST_PORT} pod del web"));
    live.run(install).changed(true);
}

#[test]
#[ignore = "needs root and .ci/install"]
fn a_range_must_not_take_the_nodes_gateway_or_resolver_even_at_a_first_install() {
    let live = Live::with_few_plugins();
    live.sh(
        "ip route replace default via 192.0.2.254; echo 'nameserver 10.0.0.1' >/etc/resolv.conf",
    );
    let on_range = |range| net(&[bridge(json!({"ipam": host_local(&[range])}))]);
    for (range, taken) in [
        ("192.0.2.128/25", "gateway 192.0.2.254"),
        ("10.0.0.0/24", "DNS server 10.0.0.1"),
    ] {
        live.install(&on_range(range), "")
            .fails("regression")
            .says(taken);
    }
    live.install(&on_range("192.0.2.128/25"), "--force")
        .warns("forced");
    assert!(
        live.run("doctor")
            .each("findings", "code")
            .contains(&"range-overlap")
    );

    // The cure needs no force. Cutting the node off again does, even as an undo.
    live.install(&on_range("10.77.0.0/24"), "")
        .warns_of_nothing();
    live.run("rollback").fails("regression");

    let fixed = json!({"type": "static", "addresses": [{"address": "192.0.2.200/25", "gateway": "192.0.2.129"}]});
    let uplink =
        json!({"type": "host-device", "device": "up0", "ipam": host_local(&["10.77.0.0/24"])});
    for (config, harm) in [
        (on_range("192.0.2.64/26"), "collides with 192.0.2.0/24"),
        (
            net(&[bridge(json!({"ipam": fixed}))]),
            "gateway 192.0.2.254",
        ),
        (net(&[uplink]), "uplink up0"),
    ] {
        live.install(
            &config,
            "--only bridge,host-device,host-local,loopback,static",
        )
        .fails("regression")
        .says(harm);
    }
}

#[test]
#[ignore = "needs root and .ci/install"]
fn force_address_does_not_take_the_gateway_of_running_pods() {
    let live = running(&[routed(json!({}))]);
    start_pod(&live, "web", "");
    let forced = |range| {
        net(&[routed(
            json!({"forceAddress": true, "ipam": host_local(&[range])}),
        )])
    };
    live.install(&forced("10.78.0.0/24"), "")
        .fails("network-in-use")
        .says("default/web");
    live.install(&forced("10.77.0.0/23"), "").warns_of_nothing();
}

#[test]
#[ignore = "needs root and .ci/install"]
fn neither_an_undo_nor_a_missing_subnet_file_excuses_a_new_fault() {
    let live = Live::with_few_plugins();
    live.sh("rm /run/flannel/subnet.env");
    let first = net(&[flannel(json!({}))]);
    live.install(&first, "").ok();
    let wrong = "--plugin bridge=/lab/conda/lib/cni/tuning";
    live.install(&first, wrong).fails("trial-failed");

    live.install(&net(&[flannel(json!({})), portmap(json!({}))]), "")
        .ok();
    live.put("run/flannel/subnet.env", SUBNET_FILE);
    live.install(&first, wrong).fails("trial-failed");

    // What a rollback has undone is judged anew.
    let worse = net(&[flannel(json!({"isDefaultGateway": false}))]);
    live.install(&worse, "--force").ok();
    live.run("rollback").ok();
    live.install(&worse, "").fails("regression");
}

#[test]
#[ignore = "needs root and .ci/install"]
fn the_rest_of_a_chain_is_tried_beside_a_third_partys_entry() {
    let live = Live::with_few_plugins();
    live.put("opt/cni/bin/mine", plugin("mine", NEW));
    let mine = json!({"type": "mine"});
    for chain in [
        [bridge(json!({"ipMasq": "true"})), mine.clone()],
        [mine.clone(), portmap(json!({"markMasqBit": 99}))],
    ] {
        live.install(&net(&chain), "").fails("trial-failed");
    }
    live.install(&net(&[mine.clone(), portmap(json!({}))]), "--dry-run")
        .warns("not-tried");
    live.install(&net(&[routed(json!({})), mine.clone()]), "")
        .warns("not-tried")
        .says("the rest of the chain passed");
    live.install(&net(&[bridge(json!({})), mine]), "")
        .fails("regression");
}

#[test]
#[ignore = "needs root and .ci/install"]
fn new_plugins_are_tried_on_anothers_live_config() {
    let live = Live::with_few_plugins();
    put(
        live.node.conf("10-theirs.conflist"),
        net(&[routed(json!({}))]),
    );
    live.run("install --plugin bridge=/lab/conda/lib/cni/portmap")
        .fails("trial-failed")
        .says("the new plugins are at fault");
    live.put("input/bridge", "#!/lib/no-such-loader\n");
    live.run("install --plugin bridge=/input/bridge")
        .fails("invalid-plugin")
        .says("interpreter is missing");
    assert!(live.succeeds("works pod"));

    live.run("install --plugin bridge=/lab/conda/lib/cni/portmap --force")
        .warns("forced");
    live.run("install --plugin bridge=/lab/conda/lib/cni/bridge")
        .warns_of_nothing();
    live.run("rollback").warns("regression");
}

#[test]
#[ignore = "needs root and .ci/install"]
fn a_plugin_that_calls_itself_is_stopped_long_before_the_node_runs_out_of_processes() {
    let live = running(&[flannel(json!({}))]);
    live.put_stand_in("input/bridge");
    live.stand_in_does("$CNI_PATH/bridge; :");
    live.run("install --plugin bridge=/input/bridge")
        .fails("trial-failed")
        .says("starts programs without end");
}

#[test]
#[ignore = "needs root and .ci/install"]
fn a_config_ahead_of_a_working_one_needs_its_plugins_where_the_runtime_looks() {
    let live = Live::with_few_plugins();
    live.sh("mkdir -p /srv/cni; cd /opt/cni/bin; cp ptp host-local loopback /srv/cni");
    crate::support::doctor::containerd(
        &live.node,
        "etc/containerd/config.toml",
        "bin_dir = '/srv/cni'",
    );
    let ptp = json!({"type": "ptp", "ipam": host_local(&["10.77.0.0/24"])});
    put(live.node.conf("20-theirs.conflist"), net(&[ptp]));
    live.install(&net(&[bridge(json!({}))]), "")
        .fails("missing-plugin")
        .says("--bin-dir /srv/cni");
}

#[test]
#[ignore = "needs root and .ci/install"]
fn under_running_pods_plugins_change_and_the_mtu_is_lowered_and_each_is_undone() {
    let chain = |mtu: u32| [flannel(json!({"mtu": mtu})), portmap(json!({}))];
    let live = running(&chain(1450));
    start_pod(&live, "web", HOST_PORT);
    let ran = live.run("install --plugins-archive /lab/cni-plugins-v1.3.0.tgz");
    assert_eq!(ran.warns_of_nothing().json["trial"], "passed");
    rolls_back_without_a_word(&live);

    live.install(&net(&chain(1300)), "")
        .warns("recreate-pods")
        .says("default/web");
    rolls_back_without_a_word(&live);
    live.sh(&format!(
        "{HOST_PORT} pod del web; ! iptables-save | grep CNI-DN"
    ));
}

/// The forced change shows what `doctor` would find. A loss that only a comparison shows, such as
/// that of a default route, is no finding, so those are not among these chains.
#[test]
#[ignore = "needs root and .ci/install"]
fn install_refuses_a_chain_exactly_when_doctor_would_find_a_new_error() {
    let ipam = |fields| routed(json!({"ipam": with(host_local(&["10.77.0.0/24"]), fields)}));
    let named = |name: String| net(&[routed(json!({}))]).replace("\"net\"", &format!("{name:?}"));
    let chains = [
        vec![routed(json!({"mtu": 1400}))],
        vec![routed(json!({})), portmap(json!({}))],
        vec![routed(json!({})), tuning(json!({"mtu": 1300}))],
        vec![flannel(json!({"bridge": "cni1"}))],
        vec![flannel(json!({"bridge": "cni1", "mtu": 9000}))],
        vec![with(
            flannel(json!({})),
            json!({"subnetFile": "/run/other.env"}),
        )],
        vec![routed(json!({"ipMasq": "true"}))],
        vec![routed(json!({"ipMasq": true}))],
        vec![routed(json!({"bridge": "up0"}))],
        vec![routed(
            json!({"kubeconfig": "/etc/cni/net.d/gone.kubeconfig"}),
        )],
        vec![routed(json!({"ipam": host_local(&["192.0.2.0/25"])}))],
        vec![routed(
            json!({"ipam": host_local(&["10.77.0.0/24", "fd77::/64"])}),
        )],
        vec![ipam(json!({"resolvConf": "/etc/no-such.conf"}))],
        vec![ipam(json!({"dataDir": "/usr/leases"}))],
        vec![routed(json!({})), json!({"type": "absent"})],
    ];
    let mut configs = Vec::from_iter(chains.iter().map(|chain| net(chain)));
    configs.extend([named("n".repeat(185)), named("n".repeat(200))]);
    configs.push(chain_of("1.1.0", &[routed(json!({}))]));

    let oddities = [
        "true",
        "touch /input/no-iptables; echo 1 >/proc/sys/net/ipv6/conf/default/disable_ipv6",
        "touch /etc/crio/crio.conf",
    ];
    in_parallel(&oddities, |oddity| {
        let live = Live::with_few_plugins();
        live.sh(&format!("mkdir -p /input /etc/crio; {oddity}"));
        if oddity.contains("crio") {
            live.run("install --only= --remove loopback").ok();
        }
        let working = net(&[routed(json!({}))]);
        live.install(&working, "").ok();
        let errors = || {
            let ran = live.run("doctor --peer-check off");
            let all = ran
                .each("findings", "code")
                .into_iter()
                .zip(ran.each("findings", "severity"));
            let errors = all.filter(|(_, severity)| *severity == "error");
            Vec::from_iter(errors.map(|(code, _)| code.to_owned()))
        };
        let before = errors();

        let mut refused = 0;
        for config in &configs {
            let ran = live.install(config, "--dry-run");
            put(live.node.conf(OURS), config);
            let mut new_errors = errors();
            new_errors.retain(|code| !before.contains(code) && code != "bridge-netfilter-off");
            assert_eq!(
                ran.code != Some(0),
                !new_errors.is_empty(),
                "{oddity}: {config}: {new_errors:?} {}",
                ran.stderr
            );
            refused += new_errors.len().min(1);
            put(live.node.conf(OURS), &working);
        }
        assert!((10..configs.len() - 4).contains(&refused), "{refused}");
    });
}
