//! Nodes that look broken to a ping and are not, and nodes that look fine to one and are not.

use serde_json::json;

use crate::support::cluster::*;
use crate::support::live::{bridge, host_local, net};
use crate::support::services::{answers, pod, serve_http};
use crate::support::*;

/// Node 0 has the pods `web` and `db`, and node 1 has `far`.
fn with_pods(backend: Backend) -> Cluster {
    let cluster = Cluster::new(2, backend, IPV4);
    for (node, name) in [(0, "web"), (0, "db"), (1, "far")] {
        cluster[node].add_pod(name);
    }
    eventually("the pods talk", || {
        pings(&cluster[0], "10.244.2.2") && pings(&cluster[0], "10.244.1.3")
    });
    cluster
}

fn pings(node: &Member, address: &str) -> bool {
    node.succeeds(&format!(
        "nsenter --net=/run/netns/web ping -qc 1 -i 0.2 -w 1 {address}"
    ))
}

fn follow_remedies(node: &Member, ran: &Ran) {
    for remedy in ran.each("findings", "remedy") {
        if !remedy.starts_with("cni-installer doctor") && !remedy.contains("only a person") {
            node.sh(remedy);
        }
    }
}

#[test]
#[ignore = "needs root and .ci/install"]
fn what_is_closed_on_purpose_is_a_note_and_no_remedy_opens_it() {
    let cluster = with_pods(VXLAN);
    let node = &cluster[0];
    for (rules, closed) in [
        (
            "-A FORWARD -s 10.244.0.0/16 -d 192.0.2.0/24 -j DROP",
            "192.0.2.1",
        ),
        ("-A FORWARD -i cni0 -o up0 -j REJECT", "192.0.2.1"),
        ("-A FORWARD -d 192.0.2.0/24 -j DROP", "192.0.2.1"),
        (
            "-A INPUT -i cni0 -m conntrack --ctstate NEW -j DROP",
            "10.244.1.1",
        ),
    ] {
        node.net(&format!("iptables -F; iptables {rules}"));
        assert!(!pings(node, closed), "{rules}");
        node.run("doctor").ok().says("seems to be on purpose");
    }

    // An accident ahead of the restriction, and a restriction that catches the other nodes' pods.
    for rules in [
        "-A FORWARD -o flannel.1 -j DROP; iptables -A FORWARD -s 10.244.0.0/16 -o up0 -j DROP",
        "-A FORWARD -s 10.244.1.0/24 ! -d 10.244.1.0/24 -j DROP",
    ] {
        node.net(&format!("iptables -F; iptables {rules}"));
        follow_remedies(node, &node.run("doctor").exits(3));
        assert!(
            pings(node, "10.244.2.2") && !pings(node, "192.0.2.1"),
            "{rules}"
        );
        node.run("doctor").ok();
    }
}

#[test]
#[ignore = "needs root and .ci/install"]
fn a_firewall_that_forwards_only_tcp_and_udp_is_no_fault() {
    let cluster = with_pods(VXLAN);
    let node = &cluster[0];
    let _server = serve_http(&pod(&cluster[1], "far"), 80);
    for end in ["-P FORWARD DROP", "-A FORWARD -j REJECT"] {
        node.net(&format!(
            "iptables -F; iptables -A FORWARD -p tcp -j ACCEPT; iptables -A FORWARD -p udp -j ACCEPT; iptables {end}"
        ));
        assert!(!pings(node, "10.244.2.2") && answers(&pod(node, "web"), "10.244.2.2:80"));
        node.run("doctor").ok();
    }
}

#[test]
#[ignore = "needs root and .ci/install"]
fn a_dual_stack_pod_that_has_just_started_is_no_fault() {
    let cluster = Cluster::new(2, VXLAN, DUAL_STACK);
    let node = &cluster[0];
    node.net("sysctl -qw net.ipv6.conf.default.accept_dad=1");
    for name in ["first", "second"] {
        node.keep_namespace(&format!("run/netns/{name}"));
        let script = format!("pod add {name} >/dev/null; cni-installer doctor --output json");
        Ran::of(&mut node.command(&script))
            .ok()
            .says("2 of 2 peers");
    }
}

#[test]
#[ignore = "needs root and .ci/install"]
fn missing_masquerading_is_noted_where_the_gateway_routes_the_pods() {
    let cluster = with_pods(VXLAN);
    sh("ip route add 10.244.1.0/24 via 192.0.2.10");
    cluster[0].net("iptables -t nat -F");
    let ran = cluster[0].run("doctor").ok();
    assert_eq!(ran.each("notes", "code"), ["masquerade-missing"]);
}

#[test]
#[ignore = "needs root and .ci/install"]
fn lost_leases_are_written_again_and_shared_addresses_are_named() {
    let cluster = with_pods(VXLAN);
    let node = &cluster[0];
    let lose_leases = || node.sh("rm -r /var/lib/cni/networks");
    lose_leases();
    follow_remedies(
        node,
        &node
            .run("doctor")
            .exits(3)
            .says("new pods may get their addresses"),
    );
    node.add_pod("third");
    node.run("doctor").ok();
    node.sh("pod del third; pod del db; [ $(ls /var/lib/cni/networks/net | grep -c ^10) = 1 ]");

    lose_leases();
    node.add_pod("twin");
    node.run("doctor")
        .exits(3)
        .says("10.244.1.2 (default/twin and default/web)");
    node.sh("rm $(grep -l '\"web\"' /var/lib/cni/results/*)");
    let ran = node
        .run("doctor")
        .exits(3)
        .says("default/twin and the pod in /run/netns/web");
    assert_eq!(ran.each("findings", "code")[0], "duplicate-address");
}

#[test]
#[ignore = "needs root and .ci/install"]
fn routes_that_a_dhcp_client_gave_the_tunnel_are_named() {
    let cluster = with_pods(VXLAN);
    let node = &cluster[0];
    for (routes, words) in [
        (
            "add 192.0.2.8/29 dev flannel.1",
            "a stray route to 192.0.2.8/29",
        ),
        (
            "del default; ip route add default via 192.0.2.1 metric 300; ip route add default dev flannel.1 metric 200",
            "default route leads into flannel.1",
        ),
    ] {
        node.net(&format!("ip route {routes}"));
        let ran = node.run("doctor").exits(3).says(words);
        assert!(
            !ran.stdout.contains("--iface") && !ran.stdout.contains("range-overlap"),
            "{}",
            ran.stdout
        );
        follow_remedies(node, &ran);
        node.run("doctor").ok();
    }
}

#[test]
#[ignore = "needs root and .ci/install"]
fn the_remedy_restarts_what_runs_flanneld_here() {
    let cluster = with_pods(VXLAN);
    let node = &cluster[0];
    node.net("ip route del 10.244.2.0/24");
    for (dir, remedy) in [
        (
            "/var/log/pods/shop_web_1/nginx",
            "kubectl -n kube-flannel delete pod -l app=flannel",
        ),
        ("/var/lib/rancher/k3s/agent", "systemctl restart k3s-agent "),
        ("/var/lib/rancher/k3s/server", "systemctl restart k3s "),
        (
            "/var/log/pods/net_cni-x7k2p_2/kube-flannel",
            "kubectl -n net delete pod --ignore-not-found cni-x7k2p ",
        ),
    ] {
        node.sh(&format!("mkdir -p {dir}"));
        node.run("doctor").exits(3).says(remedy);
    }
}

#[test]
#[ignore = "needs root and .ci/install"]
fn no_remedy_for_an_mtu_changes_what_flanneld_ignores_or_overwrites() {
    let cluster = with_pods(Backend::HostGw);
    sh("ip link set port1 mtu 1400");
    let ran = cluster[0]
        .run("doctor")
        .exits(3)
        .says("the MTU of each node's own link");
    assert!(!ran.stdout.contains("net-conf.json"));

    let cluster = Cluster::new(
        1,
        Backend::Vxlan {
            vni: 1,
            port: 0,
            mtu: 9000,
        },
        IPV4,
    );
    let ran = cluster[0]
        .run("doctor")
        .exits(3)
        .says("only a person can remove or lower");
    assert!(!ran.stdout.contains("sed "));
}

#[test]
#[ignore = "needs root and .ci/install"]
fn a_renamed_master_is_named_and_no_rollback_is_offered() {
    let node = live::Live::with_few_plugins();
    for range in ["10.77.0.0/24", "10.78.0.0/24"] {
        let macvlan = json!({"type": "macvlan", "master": "wire", "ipam": host_local(&[range])});
        node.install(&net(&[macvlan]), "").ok();
    }
    node.sh("ip link set wire down; ip link set wire name cable up");
    let ran = node.run("doctor").exits(3).says("bring back the link wire");
    assert!(!ran.stdout.contains("rollback"));
}

#[test]
#[ignore = "needs root and .ci/install"]
fn every_network_with_containers_is_checked_where_they_are_picked_by_name() {
    let node = live::Live::with_few_plugins();
    for (name, range) in [("podman", "10.88.0.0/24"), ("second", "10.89.0.0/24")] {
        let entry = bridge(json!({"bridge": name, "ipam": host_local(&[range])}));
        let config = json!({"name": name, "cniVersion": "0.4.0", "plugins": [entry]});
        put(
            node.node.conf(&format!("{name}.conflist")),
            config.to_string(),
        );
        node.keep_namespace(&format!("run/netns/{name}"));
        node.sh(&format!(
            "CNI_PATH=/opt/cni/bin /lab/conda/bin/cnitool add {name} /run/netns/{name}"
        ));
    }
    node.run("doctor").ok();
    node.sh("ip link set second down");
    node.run("doctor")
        .exits(3)
        .says("the bridge second is down");
}

#[test]
#[ignore = "needs root and .ci/install"]
fn the_watcher_too_lets_packets_that_pass_overrule_a_bad_sign() {
    let cluster = with_pods(Backend::HostGw);
    let node = &cluster[0];
    let watcher = node.sidecar("--peer-check report --resync 200ms");
    let reports_it = || {
        node.inside(|| watcher.get("/metrics"))
            .1
            .contains(r#"code="tunnel-down"} 1"#)
    };
    node.net("ip link add flannel.1 type vxlan id 1 dev up0 dstport 8472");
    for is_cut_off in [true, false] {
        node.net(&format!(
            "ip route {} 10.244.2.0/24 via 192.0.2.11",
            if is_cut_off { "del" } else { "add" }
        ));
        eventually("the watcher agrees", || reports_it() == is_cut_off);
        let ran = node.run("doctor");
        assert_eq!(
            ran.each("findings", "code").contains(&"tunnel-down"),
            is_cut_off,
            "{}",
            ran.stdout
        );
    }
}
