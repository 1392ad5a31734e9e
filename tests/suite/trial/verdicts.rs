//! Tests that a verdict depends only on the config. Trouble with the machine or the sandbox, or an
//! earlier state of the node, must not decide it.

use std::time::{Duration, Instant};

use serde_json::{Value, json};

use crate::support::live::*;
use crate::support::*;

const KILLED: &str = "kill -KILL $$";

/// A node and the flags that install a stand-in for `name`, with a config that calls it.
fn with_stand_in(name: &str) -> (Live, String) {
    let live = Live::with_few_plugins();
    live.put_stand_in("input/stand-in");
    let config = live.with_config(&net(&[bridge(json!({})), tuning(json!({}))]));
    let args = format!("{config} {FEW_PLUGINS} --plugin {name}=/input/stand-in");
    (live, args)
}

#[test]
#[ignore = "needs root and .ci/install"]
fn trouble_of_the_machine_is_an_io_error_and_is_not_kept() {
    let out_of_threads = "echo 'runtime: failed to create new OS thread' >&2; exit 2";
    for (name, scripts) in [
        ("host-local", &[KILLED, out_of_threads][..]),
        ("tuning", &[KILLED, "kill -STOP $$"]),
    ] {
        let (live, args) = with_stand_in(name);
        for script in scripts {
            live.stand_in_does(script);
            let ran = live.run_as("env CHECKPOINT=hurry@trial", &format!("install {args}"));
            assert_eq!(ran.fails("io").json["trial"], Value::Null);
        }
        assert!(!live.node.state("trials.json").exists());
    }
}

#[test]
#[ignore = "needs root and .ci/install"]
fn the_watcher_tries_again_after_trouble_and_a_restart_tries_nothing() {
    let (live, args) = with_stand_in("tuning");
    live.stand_in_does(KILLED);
    let watcher = live.watch("", &args);
    watcher.process.logs("the trial could not be finished");
    assert_eq!(watcher.metric("trial{verdict=\"failed\"}"), 0);
    assert!(!live.node.state("trials.json").exists());

    // As some releases of `nft` do, it opens its input by name.
    live.stand_in_does("jq .prevResult /dev/stdin");
    let watcher = watcher.ready();
    watcher.reaches("trial{verdict=\"passed\"}", 1);
    watcher.stop();

    // Any trial, of the live config too, would now be an error.
    live.stand_in_does(KILLED);
    live.sh("rm /run/flannel/subnet.env /opt/cni/bin/bridge; ip link set up0 mtu 1400");
    assert_eq!(
        live.run(&format!("install {args}")).ok().json["trial"],
        Value::Null
    );
    live.watch("", &args).ready().stop();
}

#[test]
#[ignore = "needs root and .ci/install"]
fn newer_settings_end_the_trial_of_older_ones() {
    let (live, args) = with_stand_in("tuning");
    let marker = format!("superseded-{}", std::process::id());
    live.stand_in_does(&format!("sh -c 'sleep 1000; :' {marker}-$(jq .mtu)"));
    let watcher = live.watch("", &args);
    eventually("the first trial hangs", || count_processes(&marker) == 1);

    let start = Instant::now();
    for mtu in [1401, 1402] {
        live.with_config(&net(&[bridge(json!({})), tuning(json!({"mtu": mtu}))]));
        eventually("only the latest is tried", || {
            count_processes(&format!("{marker}-{mtu}")) == 1 && count_processes(&marker) == 1
        });
    }
    live.with_config(&net(&[bridge(json!({}))]));
    watcher.ready();
    assert!(
        start.elapsed() < Duration::from_secs(40),
        "each ran to its limit of 20 s"
    );
    assert_eq!(count_processes(&marker), 0);
}

#[test]
#[ignore = "needs root and .ci/install"]
fn a_verdict_is_kept_for_one_role_and_for_each_of_many_networks() {
    let live = Live::with_few_plugins();
    // Only a conflist must give an address.
    let bare = |name: &str| {
        json!({"name": name, "cniVersion": "1.0.0", "plugins": [{"type": "bridge"}]}).to_string()
    };
    live.install(&bare("side0"), "").fails("trial-failed");

    let mut networks = String::from("--no-conflist --conflist-after /never");
    for number in 0..17 {
        let path = format!("/input/side{number}.conflist");
        live.put(&path[1..], bare(&format!("side{number}")));
        networks += &format!(" --network {path}");
    }
    let as_sidecar =
        |args: &str| live.run_as(WITHOUT_PRIVILEGE, &format!("install --dry-run {args}"));
    as_sidecar(&networks).warns("not-tried");

    live.run(&format!("install {networks}")).ok();
    live.run("rollback").ok();
    assert_eq!(as_sidecar(&networks).ok().json["trial"], "passed");
    as_sidecar("--conflist /input/side0.conflist").fails("trial-failed");
}

#[test]
#[ignore = "needs root and .ci/install"]
fn a_failure_from_before_the_links_changed_gives_way_to_not_tried() {
    let live = Live::with_few_plugins();
    let macvlan =
        json!({"type": "macvlan", "master": "late0", "ipam": host_local(&["10.77.0.0/24"])});
    let install = format!("install {}", live.with_config(&net(&[macvlan])));
    live.run(&install).fails("trial-failed");

    live.sh("ip link add br0 type bridge; ip link add late0 master br0 type veth peer name late1");
    live.run_as(WITHOUT_PRIVILEGE, &install)
        .fails("trial-failed");
    live.run(&install)
        .warns("not-tried")
        .says("late0 is a port of another link");
}

#[test]
#[ignore = "needs root and .ci/install"]
fn the_sandbox_has_no_limit_or_range_that_a_working_config_meets() {
    let live = Live::with_few_plugins();
    live.sh("rm /run/flannel/subnet.env");
    let routed = |destinations: Vec<String>| {
        let routes: Vec<Value> = destinations
            .iter()
            .map(|destination| json!({"dst": destination}))
            .collect();
        net(&[with(
            flannel(json!({})),
            json!({"ipam": {"routes": routes}}),
        )])
    };
    let many = (0..1400).map(|number| format!("172.{}.{}.0/24", 16 + number / 256, number % 256));
    let taken = ["10.244.0.0/16", "198.19.1.0/24", "198.19.2.0/25"].map(String::from);
    for config in [routed(many.collect()), routed(taken.into())] {
        assert_eq!(
            live.install(&config, "--dry-run").ok().json["trial"],
            "passed"
        );
    }
}

#[test]
#[ignore = "needs root and .ci/install"]
fn where_the_sandbox_differs_from_the_node_nothing_passes_that_may_fail() {
    let live = Live::with_plugins("v1.3.0");
    let dry = |chain: &[Value]| live.install(&net(chain), "--dry-run");

    live.put(
        "etc/cni/tuning/allowlist.conf",
        "^net\\.core\\.somaxconn$\n",
    );
    let sets = |name: &str| dry(&[bridge(json!({})), tuning(json!({"sysctl": {name: "1"}}))]);
    assert_eq!(sets("net.core.somaxconn").ok().json["trial"], "passed");
    sets("net.ipv4.ip_forward")
        .fails("trial-failed")
        .says("not allowed");

    let in_usr = with(
        host_local(&["10.77.0.0/24"]),
        json!({"dataDir": "/usr/leases"}),
    );
    dry(&[bridge(json!({"ipam": in_usr}))])
        .warns("not-tried")
        .says("/usr/leases is read-only");
    dry(&[bridge(json!({"capabilities": {"ipRanges": true}}))])
        .warns("not-tried")
        .says("ranges of its own");
}
