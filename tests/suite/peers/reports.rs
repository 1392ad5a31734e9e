//! Tests of what the sidecar tells Kubernetes of its peers: the Node's condition, and Events.

use serde_json::json;

use super::pod::*;
use crate::support::cluster::*;
use crate::support::*;

#[test]
#[ignore = "needs root and .ci/install"]
fn a_hold_its_end_and_a_refusal_are_events_on_the_pod() {
    let cluster = Cluster::new(2, VXLAN, IPV4);
    let (node, api) = (&cluster[0], Api::on(&cluster[0], 201));
    run_init_container(node, "b");
    let _watcher = api.sidecar(node, "--peer-check gate");
    cluster.start_flanneld(0, vxlan(2, 0), Iface::Uplink);

    let held = api.event("RolloutHeld");
    assert_eq!(held["type"], "Warning");
    assert_eq!(
        held["involvedObject"],
        json!({"apiVersion": "v1", "kind": "Pod", "namespace": "kube-flannel", "name": "flannel-a", "uid": "1234"})
    );
    let message = held["message"].as_str().unwrap();
    assert!(
        message.ends_with("10.244.2.0/24 on 192.0.2.11; undo the rollout"),
        "{message}"
    );
    api.condition_becomes("True PeerUnreachable: the rollout is held");

    cluster.start_flanneld(1, vxlan(2, 0), Iface::Uplink);
    assert_eq!(api.event("HoldEnded")["type"], "Normal");
    node.with_config("{");
    api.event("ChangeRefused");
    assert_eq!(api.events().len(), 3);
}

#[test]
#[ignore = "needs root and .ci/install"]
fn without_the_right_to_create_events_the_rest_works_on() {
    let cluster = Cluster::new(2, VXLAN, IPV4);
    let (node, api) = (&cluster[0], Api::on(&cluster[0], 403));
    run_init_container(node, "b");
    let watcher = api.sidecar(node, "--peer-check gate");
    cluster.start_flanneld(0, OTHER_PORT, Iface::Uplink);
    api.condition_becomes("True PeerUnreachable");
    cluster.start_flanneld(1, OTHER_PORT, Iface::Uplink);
    api.event("HoldEnded");

    let log = watcher.ready().process.log();
    assert_eq!(log.matches("cannot create an Event").count(), 1, "{log}");
    assert_eq!(api.events().len(), 2);
}

#[test]
#[ignore = "needs root and .ci/install"]
fn a_flanneld_that_does_not_start_is_named() {
    in_parallel(
        &["true", "ip link del flannel.1; rm /run/flannel/subnet.env"],
        |reboot| {
            let cluster = Cluster::new(2, VXLAN, IPV4);
            let (node, api) = (&cluster[0], Api::on(&cluster[0], 201));
            has_passed(node, "a");
            node.sh(reboot);
            run_init_container(node, "b");
            let _watcher = api.sidecar(node, "--peer-check gate");
            api.condition_becomes("True FlanneldNotStarted");
            api.event("FlanneldNotStarted");
            if *reboot == "true" {
                node.run("status").says("flanneld has not started");
            }
            assert!(!api.conditions().concat().contains("NoProblemFound"));

            cluster.restart_flanneld(0);
            api.condition_becomes("False NoProblemFound");
        },
    );
}

/// The resync is far off, so only flanneld's start can bring the rounds about.
#[test]
#[ignore = "needs root and .ci/install"]
fn without_the_gate_a_node_that_is_cut_off_says_so_once_flanneld_has_started() {
    let cluster = Cluster::new(2, VXLAN, IPV4);
    let (node, api) = (&cluster[0], Api::on(&cluster[0], 201));
    let watcher = api.sidecar(node, "--peer-check report --resync 1h").ready();
    api.condition_becomes("False NoProblemFound");
    cluster.start_flanneld(0, VXLAN, Iface::Side);
    let condition = api.condition_becomes("True PeerUnreachable");
    assert!(
        condition.contains("10.244.2.0/24 on 192.0.2.11"),
        "{condition}"
    );
    assert_eq!(watcher.get("/readyz").0, 200);

    cluster.start_flanneld(0, VXLAN, Iface::Uplink);
    api.condition_becomes("False NoProblemFound");
}

#[test]
#[ignore = "needs root and .ci/install"]
fn peers_that_cannot_be_checked_are_not_called_fine() {
    let closed =
        "iptables -A INPUT -i lo -j ACCEPT; iptables -A INPUT -p udp --dport 8472 -j ACCEPT
        iptables -P INPUT DROP";
    let cases = [
        ("off", "true", "peer-check is off"),
        (
            "report",
            "iptables -A OUTPUT -d 10.244.0.0/16 -j DROP",
            "no probe can be sent",
        ),
        (
            "report",
            closed,
            "a firewall may be dropping only the answers",
        ),
    ];
    in_parallel(&cases, |(mode, firewall, reason)| {
        let cluster = Cluster::new(2, VXLAN, IPV4);
        let (node, api) = (&cluster[0], Api::on(&cluster[0], 201));
        node.net(firewall);
        let _watcher = api.sidecar(node, &format!("--peer-check {mode} --resync 1s"));
        let condition = api.condition_becomes("False PeersNotChecked");
        assert!(condition.contains(reason), "{condition}");
        assert!(!api.conditions().concat().contains("NoProblemFound"));
    });
}
