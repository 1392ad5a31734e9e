//! Tests of the trial with real plugins, on a node that has a network namespace of its own.

use serde_json::{Value, json};

use crate::support::live::*;
use crate::support::*;

#[test]
#[ignore = "needs root and .ci/install"]
fn no_config_that_works_is_refused() {
    in_parallel(&["v1.1.1", "v1.3.0"], |release| {
        let live = Live::with_plugins(release);
        let mut configs: Vec<String> = working_chains()
            .iter()
            .map(|chain| chain_of("1.0.0", chain))
            .collect();
        configs.extend(["0.1.0", "0.2.0"].map(|version| chain_of(version, &[bridge(json!({}))])));
        configs.extend(
            ["0.3.0", "0.3.1", "0.4.0"].map(|version| chain_of(version, &working_chains()[0])),
        );
        for config in configs {
            assert_eq!(
                live.install(&config, "--dry-run").ok().json["trial"],
                "passed",
                "{release}: {config}"
            );
        }
    });
}

#[test]
#[ignore = "needs root and .ci/install"]
fn a_config_that_fails_every_pod_is_refused_in_the_plugins_words() {
    let live = Live::with_plugins("v1.3.0");
    assert_eq!(
        live.install(&chain_of("1.0.0", &working_chains()[0]), "")
            .ok()
            .json["trial"],
        "passed"
    );
    let before = live.node.files();

    let plain = || bridge(json!({}));
    let subnet = |subnet| {
        vec![bridge(
            json!({"ipam": {"type": "host-local", "subnet": subnet}}),
        )]
    };
    for (chain, entry, words) in [
        (
            vec![flannel(json!({"mtu": 70000}))],
            "1 (flannel)",
            "invalid argument",
        ),
        (
            vec![flannel(json!({"mtu": "1400"}))],
            "1 (flannel)",
            "cannot unmarshal string",
        ),
        (
            vec![plain(), portmap(json!({"markMasqBit": 99}))],
            "2 (portmap)",
            "between 0 and 31",
        ),
        (
            vec![plain(), json!({"type": "bandwidth", "ingressRate": 1000})],
            "2 (bandwidth)",
            "burst",
        ),
        (
            vec![
                plain(),
                json!({"type": "tuning", "sysctl": {"net.ipv4.nonsense": "1"}}),
            ],
            "2 (tuning)",
            "nonsense",
        ),
        (subnet("10.77.0.0/33"), "1 (bridge)", "invalid CIDR address"),
        (subnet("__NODE_RANGE__"), "1 (bridge)", "__NODE_RANGE__"),
        (
            vec![json!({"type": "bridge", "ipamm": host_local(&["10.77.0.0/24"])})],
            "1 (bridge)",
            "no address",
        ),
        (
            vec![
                json!({"type": "macvlan", "master": "eth7", "ipam": host_local(&["10.77.0.0/24"])}),
            ],
            "1 (macvlan)",
            "not found",
        ),
        (
            vec![with(
                flannel(json!({})),
                json!({"subnetFile": "/run/flanel/subnet.env"}),
            )],
            "1 (flannel)",
            "/run/flanel/",
        ),
        (
            vec![json!({"type": "loopback"})],
            "1 (loopback)",
            "no address",
        ),
        (
            vec![bridge(json!({"dns": {"domain": ["a"]}}))],
            "1 (bridge)",
            "cannot unmarshal array",
        ),
    ] {
        let ran = live
            .install(&chain_of("1.0.0", &chain), "")
            .fails("trial-failed")
            .says(entry)
            .says(words);
        assert_eq!(ran.json["trial"], "failed");
    }
    assert_eq!(
        (live.node.files(), live.node.debris()),
        (before, Vec::new())
    );
    assert!(live.succeeds("works pod1"));
}

#[test]
#[ignore = "needs root and .ci/install"]
fn force_off_and_keep_last_good_each_have_their_way() {
    let live = Live::with_few_plugins();
    let (good, bad) = (
        chain_of("1.0.0", &[bridge(json!({}))]),
        chain_of("1.0.0", &[bridge(json!({"mtu": 70000}))]),
    );
    live.install(&good, "").ok();
    assert_eq!(
        live.install(&good, "").changed(false).json["trial"],
        Value::Null
    );
    assert_eq!(
        live.install(&bad, "--keep-last-good")
            .warns("kept-last-good")
            .json["trial"],
        "failed"
    );
    assert_eq!(live.run("status").ok().json["trial"], "passed");

    assert_eq!(
        live.install(&bad, "--force").warns("forced").json["trial"],
        "failed"
    );
    assert_eq!(live.run("status").json["trial"], "failed");
    assert_eq!(live.run("rollback").ok().json["trial"], "passed");
    assert_eq!(live.run("status").json["trial"], "passed");
    assert_eq!(
        live.install(&bad, "--trial off")
            .ok()
            .each("warnings", "kind"),
        [""; 0]
    );
    assert_eq!(live.run("status").json["trial"], Value::Null);
}

#[test]
#[ignore = "needs root and .ci/install"]
fn a_process_that_cannot_try_honours_the_kept_verdict() {
    let live = Live::with_few_plugins();
    let config = live.with_config(&chain_of(
        "1.0.0",
        &[json!({"type": "macvlan", "master": "late0", "ipam": host_local(&["10.77.0.0/24"])})],
    ));
    let unprivileged =
        |args: &str| live.run_as(WITHOUT_PRIVILEGE, &format!("install {config} {args}"));
    assert_eq!(
        unprivileged("--dry-run")
            .warns("not-tried")
            .says("SYS_ADMIN")
            .json["trial"],
        "not-tried"
    );
    unprivileged("--trial require").fails("not-tried");

    live.run(&format!("install {config}")).fails("trial-failed");
    live.sh("ip link add late0 type veth peer name late1");
    unprivileged("").fails("trial-failed");
    let watch = format!(
        "exec {WITHOUT_PRIVILEGE} cni-installer watch {config} --keep-last-good --reuse-settings=false"
    );
    let watcher = Watcher::start(&mut live.command(&watch));
    watcher.reaches("trial{verdict=\"failed\"}", 1);
    assert_eq!(watcher.get("/readyz").0, 503);

    // A run that can try does so again. This one publishes nothing, and the watcher then does.
    live.run(&format!(
        "install {config} --conflist-after /never --conflist-name later.conflist"
    ))
    .warns("config-waiting");
    watcher.reaches("trial{verdict=\"passed\"}", 1);
    watcher.ready();
    assert!(live.node.conf(OURS).exists());
}

#[test]
#[ignore = "needs root and .ci/install"]
fn a_refusal_stands_when_another_installer_replaces_its_own_plugin() {
    let live = Live::with_plugins("v1.3.0");
    let config = live.with_config(&chain_of(
        "1.0.0",
        &[json!({"type": "flannel", "delegate": {"mtu": 70000}})],
    ));
    let install =
        format!("install {config} --plugins-archive /lab/cni-plugins-v1.3.0.tgz --skip flannel");
    live.run(&install).fails("trial-failed");
    live.sh("echo later >>/opt/cni/bin/flannel");
    live.run_as(WITHOUT_PRIVILEGE, &install)
        .fails("trial-failed");
}

#[test]
#[ignore = "needs root and .ci/install"]
fn an_ordinary_user_tries_in_a_user_namespace() {
    let live = Live::new();
    let install = |chain: &[Value]| {
        let args = format!(
            "install --root /tmp/node {} {}",
            Live::release("v1.3.0"),
            live.with_config(&chain_of("1.0.0", chain))
        );
        live.run_as("setpriv --reuid 65534 --regid 65534 --clear-groups", &args)
    };
    assert_eq!(install(&working_chains()[2]).ok().json["trial"], "passed");
    install(&[flannel(json!({"mtu": 70000}))]).fails("trial-failed");
    // This root has no /proc, so the links of this process are not its node's.
    install(&working_chains()[7])
        .warns("not-tried")
        .says("uses a link of the node");
}

#[test]
#[ignore = "needs root and .ci/install"]
fn what_a_sandbox_cannot_be_fair_to_is_not_tried_and_the_rest_is() {
    let live = Live::with_plugins("v1.3.0");
    let dry = |chain: &[Value]| live.install(&chain_of("1.0.0", chain), "--dry-run");
    live.put("opt/cni/bin/mine", plugin("mine", NEW));
    live.put("opt/cni/bin/istio-cni", plugin("istio-cni", NEW));
    dry(&[bridge(json!({"ipam": {"type": "dhcp"}}))])
        .warns("not-tried")
        .says("daemon");
    dry(&[bridge(json!({})), json!({"type": "mine"})])
        .warns("not-tried")
        .says("mine is not a reference plugin");
    dry(&[bridge(
        json!({"ipam": {"type": "static"}, "capabilities": {"ips": true}}),
    )])
    .warns("not-tried");
    assert_eq!(
        dry(&[bridge(json!({})), json!({"type": "istio-cni"})])
            .ok()
            .json["trial_remarks"],
        json!(["istio-cni"])
    );

    let config = live.with_config(&chain_of(
        "1.0.0",
        &[bridge(json!({"ipMasq": true})), json!({"type": "firewall"})],
    ));
    let no_iptables = format!(
        "mount -t tmpfs tmpfs /usr/sbin; exec cni-installer install {config} --output json"
    );
    let ran = Ran::of(&mut live.command(&no_iptables)).ok();
    assert_eq!(
        [&ran.json["trial"], &ran.json["trial_remarks"]],
        [&json!("passed"), &json!(["firewall rules"])]
    );
}

#[test]
#[ignore = "needs root and .ci/install"]
fn a_mistyped_subnet_file_is_caught_before_flanneld_has_written_any() {
    let live = Live::with_few_plugins();
    live.sh("rm /run/flannel/subnet.env");
    let mistyped = chain_of(
        "1.0.0",
        &[with(
            flannel(json!({})),
            json!({"subnetFile": "/run/flannel/subnet"}),
        )],
    );
    live.install(&mistyped, "--conflist-after /run/flannel/subnet.env")
        .fails("trial-failed");
    assert_eq!(
        live.install(&chain_of("1.0.0", &working_chains()[0]), "")
            .ok()
            .json["trial"],
        "passed"
    );
    live.install(&mistyped, "").fails("trial-failed");
}

/// Everything that a trial could leave behind.
fn traces(live: &Live) -> String {
    live.sh("ip -o link; ip -o address | grep -v fe80; ip route; iptables-save | sed '/^#/d'; cat /proc/sys/net/ipv4/ip_forward
             find /run /etc /var /opt /tmp -xdev ! -path '/var/lib/cni-installer*' ! -path '/opt/cni/bin/.*' | sort")
}

#[test]
#[ignore = "needs root and .ci/install"]
fn a_trial_leaves_no_trace() {
    let live = Live::with_plugins("v1.3.0");
    let before = traces(&live);
    for chain in &working_chains()[..3] {
        let failing = [&chain[..], &[portmap(json!({"markMasqBit": 99}))]].concat();
        live.install(&chain_of("1.0.0", &failing), "")
            .fails("trial-failed");
    }
    assert_eq!(traces(&live), before);
}

#[test]
#[ignore = "needs root and .ci/install"]
fn a_plugin_that_hangs_is_ended_by_the_limit_or_with_the_run() {
    let live = Live::with_plugins("v1.3.0");
    // A stand-in for `tuning`, whose child leaves its session, writes where it can, and never ends.
    let marker = format!("hang-{}", std::process::id());
    live.put_stand_in("input/tuning");
    live.stand_in_does(&format!(
        "setsid -w sh -c 'touch /x /etc/x /opt/x /run/x /var/lib/x /tmp/x; sleep 1000; : {marker}'"
    ));
    let config = live.with_config(&chain_of(
        "1.0.0",
        &[bridge(json!({})), json!({"type": "tuning"})],
    ));
    let install = format!(
        "install {config} {} --plugin tuning=/input/tuning",
        Live::release("v1.3.0")
    );
    let is_hanging = || {
        live.succeeds(&format!(
            "grep -qsa '1000; : {}[{}]' /proc/[0-9]*/cmdline",
            &marker[..marker.len() - 1],
            &marker[marker.len() - 1..]
        ))
    };
    let before = traces(&live);

    live.run_as("env CHECKPOINT=hurry@trial", &install)
        .fails("trial-failed")
        .says("entry 2 (tuning): it gave no answer");
    assert!(!is_hanging());

    let mut run = Process::start(&mut live.command(&format!("exec cni-installer {install}")));
    eventually("the plugin hangs", is_hanging);
    run.signal(nix::sys::signal::SIGKILL);
    assert_eq!(run.exit_code(), None);
    eventually("the plugin has ended", || !is_hanging());
    assert_eq!(traces(&live), before);
}

#[test]
#[ignore = "needs root and .ci/install"]
fn a_bridge_that_clashes_with_the_nodes_links_is_refused() {
    let live = Live::with_few_plugins();
    let config = |delegate| chain_of("1.0.0", &[flannel(delegate)]);
    live.install(&config(json!({"bridge": "up0"})), "")
        .fails("network-in-use")
        .says("up0 is a veth link");

    live.sh("ip link add cni0 up type bridge; ip address add 10.88.0.1/16 dev cni0");
    live.install(&config(json!({})), "--trial off")
        .fails("network-in-use")
        .says("10.88.0.1/16");
    live.install(&config(json!({"forceAddress": true})), "--dry-run")
        .ok();
    let watch = format!(
        "exec cni-installer watch {} --conflist-after /run/flannel/subnet.env",
        live.with_config(&config(json!({})))
    );
    let watcher = Watcher::start(&mut live.command(&watch)).ready();
    watcher
        .process
        .logs("is not written while the bridge cni0 has");
    live.sh("ip link delete cni0");
    eventually("it is published", || live.node.conf(OURS).exists());
    watcher.stop();

    live.sh("pod add pod1");
    live.install(&config(json!({"bridge": "cni1"})), "")
        .fails("network-in-use")
        .says("cni0 already serves 10.244.1.0/24");
    live.put(
        "run/flannel/subnet.env",
        SUBNET_FILE.replace("244.1.1", "244.2.1"),
    );
    live.install(&config(json!({"mtu": 1400})), "")
        .warns("network-in-use");
}

#[test]
#[ignore = "needs root and .ci/install"]
fn the_watcher_logs_a_refusal_once_with_advice_that_it_can_take() {
    let live = Live::with_few_plugins();
    let on_link = |name: &str| json!({"type": "macvlan", "master": name, "ipam": host_local(&["10.77.0.0/24"])});
    let config = live.with_config(&chain_of("1.0.0", &[on_link("late0")]));
    let watch = format!("exec cni-installer watch {config} --keep-last-good");
    let watcher = Watcher::start(&mut live.command(&watch));
    watcher.process.logs("turn the trial off");

    // Each retry keeps its verdict.
    let verdicts = live.node.root.join("var/lib/cni-installer/trials.json");
    for _ in 0..2 {
        std::fs::remove_file(&verdicts).unwrap();
        eventually("it tries again", || verdicts.exists());
    }
    let log = watcher.process.log();
    assert!(
        log.matches("the settings are not applied").count() == 1 && !log.contains("--force"),
        "{log}"
    );
}
