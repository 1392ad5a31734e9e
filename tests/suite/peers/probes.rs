//! Tests of the probes to other nodes, on clusters of network namespaces. Each result is compared
//! with what real pods can reach.

use super::pod::Api;
use crate::support::cluster::Family::{V4, V6};
use crate::support::cluster::*;
use crate::support::live::{bridge, net};
use crate::support::*;

/// It leaves out the trial, which is slow and beside the point.
fn doctor(node: &Member) -> Ran {
    node.run_as(AS_SIDECAR, "doctor")
}

fn with_pods(backend: Backend, families: &'static [Family]) -> Cluster {
    let cluster = Cluster::new(3, backend, families);
    cluster[0].add_pod("first");
    cluster[1].add_pod("first");
    cluster
}

/// Pings from the pod of node 0 to that of node 1, for a second, with packets of `size` bytes.
fn ping(cluster: &Cluster, family: Family, size: u32) -> bool {
    let payload = size - if family == V4 { 28 } else { 48 };
    cluster[0].succeeds(&format!(
        "nsenter --net=/run/netns/first ping -q -c 1 -i 0.2 -w 1 -s {payload} {}",
        cluster[1].in_range(family, 2)
    ))
}

/// A ping ends early when it learns the path's MTU.
#[track_caller]
fn pods_talk(cluster: &Cluster, family: Family, size: u32) {
    eventually("the pods talk", || ping(cluster, family, size));
}

fn pods_are_cut_off(cluster: &Cluster, family: Family, size: u32) -> bool {
    !ping(cluster, family, size)
}

#[track_caller]
fn is_content(node: &Member) {
    let ran = doctor(node).ok();
    let checked = ran.json["checked"].to_string();
    assert!(checked.contains("traffic to other nodes"), "{}", ran.stdout);
    let notes = ran.each("notes", "code");
    assert!(!notes.contains(&"peer-unreachable"), "{}", ran.stdout);
}

#[track_caller]
fn finds(node: &Member, code: &str) -> Ran {
    let ran = doctor(node).exits(3);
    assert_eq!(ran.each("findings", "code"), [code], "{}", ran.stdout);
    ran
}

#[track_caller]
fn does_not_check(ran: Ran, reason: &str) {
    let expected = format!("traffic to other nodes: {reason}");
    let not_checked = ran.json["not_checked"].to_string();
    assert!(not_checked.contains(&expected), "{}", ran.stdout);
    assert!(!ran.json["checked"].to_string().contains("other nodes"));
}

/// Counts the packets that the node's own programs send, by where they go.
fn count_sent(node: &Member, destinations: Vec<String>) -> impl Fn() -> Vec<u64> {
    for destination in destinations {
        node.net(&format!("iptables -A OUTPUT -d {destination}"));
    }
    move || {
        let counts = node.net("iptables -nvxL OUTPUT | awk 'NR > 2 { print $1 }'");
        counts.lines().map(|count| count.parse().unwrap()).collect()
    }
}

#[test]
#[ignore = "needs root and .ci/install"]
fn pods_talk_and_doctor_is_content_on_each_back_end_and_family() {
    for (backend, mtu) in [(VXLAN, 1450), (Backend::HostGw, 1500)] {
        for families in [IPV4, IPV6, DUAL_STACK] {
            let cluster = with_pods(backend, families);
            for &family in families {
                pods_talk(&cluster, family, mtu);
            }
            is_content(&cluster[0]);
        }
    }
}

#[test]
#[ignore = "needs root and .ci/install"]
fn the_peers_limit_on_icmp_errors_raises_no_false_alarm() {
    let cluster = Cluster::new(2, VXLAN, DUAL_STACK);
    cluster[1].net("sysctl -qw net.ipv4.icmp_ratelimit=1000 net.ipv6.icmp.ratelimit=1000");
    for _ in 0..10 {
        is_content(&cluster[0]);
    }
}

#[test]
#[ignore = "needs root and .ci/install"]
fn host_firewalls_that_pass_the_tunnel_raise_nothing() {
    let cluster = with_pods(VXLAN, IPV4);
    for node in &cluster.nodes {
        node.net(
            "iptables -A INPUT -m conntrack --ctstate ESTABLISHED,RELATED -j ACCEPT
             iptables -A INPUT -p udp --dport 8472 -j ACCEPT; iptables -P INPUT DROP",
        );
    }
    pods_talk(&cluster, V4, 1450);
    is_content(&cluster[0]);
}

#[test]
#[ignore = "needs root and .ci/install"]
fn a_blocked_port_at_either_end_is_named() {
    let cluster = with_pods(VXLAN, IPV4);
    for (node, rule, lost) in [
        (1, "INPUT -j DROP", "1 of 2"),
        (1, "INPUT -j REJECT", "1 of 2"),
        (0, "INPUT -j DROP", "2 of 2"),
        (0, "OUTPUT -j REJECT", "2 of 2"),
    ] {
        cluster[node].net(&format!("iptables -A {rule} -p udp --dport 8472"));
        assert!(pods_are_cut_off(&cluster, V4, 100), "{rule}");
        let ran = finds(&cluster[0], "peer-unreachable")
            .says(&format!("{lost} peers does not answer"))
            .says("10.244.2.0/24 on 192.0.2.11")
            .says("although the node's own address answers")
            .says("must pass UDP 8472");
        cluster[0].sh(ran.each("findings", "remedy")[0]);
        cluster[node].net("iptables -F");
    }
    is_content(&cluster[0]);
}

#[test]
#[ignore = "needs root and .ci/install"]
fn another_port_or_vni_than_the_peers_is_named() {
    let cluster = with_pods(VXLAN, IPV4);
    for (vni, port) in [(1, 4789), (2, 8472)] {
        cluster.start_flanneld(0, vxlan(vni, port), Iface::Uplink);
        assert!(pods_are_cut_off(&cluster, V4, 100));
        finds(&cluster[0], "peer-unreachable")
            .says(&format!("flannel.{vni} (UDP port {port}, VNI {vni})"))
            .says("begin with this node");
    }
}

#[test]
#[ignore = "needs root and .ci/install"]
fn a_peer_that_does_not_forward_is_a_note_and_one_with_no_way_back_is_unreachable() {
    for backend in [VXLAN, Backend::HostGw] {
        let cluster = with_pods(backend, DUAL_STACK);
        cluster[1].net("sysctl -qw net.ipv4.ip_forward=0");
        assert!(pods_are_cut_off(&cluster, V4, 100));
        // From outside it looks like a peer with a blackhole route, so its own `doctor` must tell.
        doctor(&cluster[0])
            .ok()
            .says("10.244.2.0/24 on 192.0.2.11 works, but a probe for its pods");
        finds(&cluster[1], "forwarding-off");
    }

    let cluster = with_pods(VXLAN, DUAL_STACK);
    cluster[1].net(&format!("ip route del {}", cluster[0].range(V6)));
    assert!(pods_are_cut_off(&cluster, V6, 100));
    finds(&cluster[0], "peer-unreachable")
        .says("fd00:10:244:2::/64 on 2001:db8::11")
        .says("run `cni-installer doctor` on those nodes");
}

#[test]
#[ignore = "needs root and .ci/install"]
fn a_narrow_switch_port_loses_only_large_packets() {
    for (backend, families, mtu) in [
        (VXLAN, IPV4, 1450),
        (VXLAN, IPV6, 1450),
        (Backend::HostGw, IPV4, 1500),
    ] {
        let cluster = with_pods(backend, families);
        sh("ip link set port1 mtu 1400");
        pods_talk(&cluster, families[0], 100);
        assert!(pods_are_cut_off(&cluster, families[0], 1420));
        finds(&cluster[0], "path-mtu")
            .says(&cluster[1].range(families[0]))
            .says(&format!("those of {mtu} bytes vanish"));
    }
}

#[test]
#[ignore = "needs root and .ci/install"]
fn forward_rules_at_either_end_do_not_meet_the_probe() {
    let cluster = Cluster::new(2, VXLAN, IPV4);
    cluster[0].net("iptables -A FORWARD -d 10.244.2.0/24 -j REJECT");
    cluster[1].net("iptables -P FORWARD DROP");
    is_content(&cluster[0]);
}

#[test]
#[ignore = "needs root and .ci/install"]
fn each_missing_entry_is_named_and_flanneld_puts_it_back() {
    for (families, link) in [(IPV4, "flannel.1"), (IPV6, "flannel-v6.1")] {
        let (cluster, family) = (with_pods(VXLAN, families), families[0]);
        let (peer, range) = (&cluster[1], cluster[1].range(family));
        // Without the route, the default gateway gets the probe, and answers it.
        sh("ip route add 10.244.0.0/16 dev switch; ip route add fd00:10:244::/56 dev switch");
        for (damage, lacks) in [
            (
                format!("ip route del {range}"),
                format!("route for {range}"),
            ),
            (
                format!("ip neighbour del {} dev {link}", peer.in_range(family, 0)),
                format!("neighbour entry for {range}"),
            ),
            (
                format!("bridge fdb del {} dev {link} self", peer.mac()),
                format!("FDB entry for {range}"),
            ),
        ] {
            cluster[0].net(&damage);
            assert!(pods_are_cut_off(&cluster, family, 100), "{damage}");
            finds(&cluster[0], "peer-route-missing")
                .says(&format!("lacks the {lacks}"))
                .says("delete pod -l app=flannel");
            cluster.restart_flanneld(0);
        }
        pods_talk(&cluster, family, 100);
        is_content(&cluster[0]);
    }
}

#[test]
#[ignore = "needs root and .ci/install"]
fn a_tunnel_that_was_set_down_and_up_has_lost_its_routes() {
    let cluster = Cluster::new(3, VXLAN, DUAL_STACK);
    cluster[0].net("ip link set flannel.1 down; ip link set flannel.1 up");
    finds(&cluster[0], "peer-route-missing").says("the route for the pods on 192.0.2.11");
    cluster.restart_flanneld(0);
    is_content(&cluster[0]);
}

#[test]
#[ignore = "needs root and .ci/install"]
fn a_rule_that_wins_over_the_route_is_no_answer() {
    let cluster = Cluster::new(3, VXLAN, IPV4);
    sh("ip route add 10.244.0.0/16 dev switch");
    cluster[0].net("ip rule add to 10.244.2.0/24 table 52");
    for (route, effect) in [
        ("default via 192.0.2.1", "sends the packets out of up0"),
        ("blackhole default", "drops the packets"),
        ("prohibit default", "drops the packets"),
    ] {
        cluster[0].net(&format!("ip route replace {route} table 52"));
        let ran = finds(&cluster[0], "peer-route-missing").says(effect);
        let shown = cluster[0].sh(ran.each("findings", "remedy")[0]);
        assert!(shown.contains("table 52"), "{shown}");
    }
}

#[test]
#[ignore = "needs root and .ci/install"]
fn a_local_reject_is_no_answer() {
    let cluster = Cluster::new(2, VXLAN, IPV4);
    cluster[0].net("iptables -A OUTPUT -d 10.244.0.0/16 -j REJECT");
    does_not_check(doctor(&cluster[0]).ok(), "no probe can be sent");
}

#[test]
#[ignore = "needs root and .ci/install"]
fn stale_fdb_entries_and_a_left_over_tunnel_raise_nothing() {
    let cluster = Cluster::new(3, VXLAN, IPV4);
    cluster[0].net(
        "bridge fdb add 02:00:00:00:09:01 dev flannel.1 dst 192.0.2.11 self permanent
         bridge fdb add 02:00:00:00:09:02 dev flannel.1 dst 192.0.2.99 self permanent",
    );
    is_content(&cluster[0]);

    // The old tunnel also knows a node that has left since.
    cluster[0].net("ip neighbour add 10.244.9.0 lladdr 02:00:00:00:09:02 dev flannel.1");
    for backend in [vxlan(2, 8472), Backend::HostGw] {
        for index in 0..3 {
            cluster.start_flanneld(index, backend, Iface::Uplink);
        }
        is_content(&cluster[0]);
    }
}

#[test]
#[ignore = "needs root and .ci/install"]
fn one_peer_that_is_off_is_a_note_and_all_are_a_finding() {
    let cluster = Cluster::new(3, VXLAN, IPV4);
    cluster.unplug(1);
    let ran = doctor(&cluster[0])
        .ok()
        .says("no answer from 10.244.2.0/24 on 192.0.2.11");
    assert!(ran.each("notes", "code").contains(&"peer-unreachable"));

    finds(&cluster[1], "peer-unreachable").says("neither does the node's own address");
}

#[test]
#[ignore = "needs root and .ci/install"]
fn the_remedy_for_a_wrong_iface_names_the_right_one() {
    let cluster = with_pods(VXLAN, IPV4);
    cluster.start_flanneld(0, VXLAN, Iface::Side);
    assert!(pods_are_cut_off(&cluster, V4, 100));
    finds(&cluster[0], "peer-unreachable")
        .says("the tunnel sends through side0")
        .says("--iface=up0");

    cluster.start_flanneld(0, VXLAN, Iface::Uplink);
    pods_talk(&cluster, V4, 100);
    is_content(&cluster[0]);
}

#[test]
#[ignore = "needs root and .ci/install"]
fn without_flannel_or_peers_doctor_says_what_it_did_not_check() {
    let cluster = Cluster::new(1, VXLAN, IPV4);
    let node = &cluster[0];
    does_not_check(doctor(node).ok(), "this node has a route to no other");

    put(node.node.conf(OURS), net(&[bridge(serde_json::json!({}))]));
    does_not_check(doctor(node).ok(), "the live network is not flannel's");
}

#[test]
#[ignore = "needs root and .ci/install"]
fn nothing_is_sent_when_off_nor_by_install_and_watch_unasked() {
    let cluster = Cluster::new(2, VXLAN, IPV4);
    let node = &cluster[0];
    let sent = count_sent(node, vec!["10.244.0.0/16".into(), "192.0.2.0/24".into()]);

    does_not_check(
        node.run("doctor --peer-check off").ok(),
        "peer-check is off",
    );
    node.run(&format!("install {SETTINGS}")).ok();
    let watcher = node.sidecar("--resync 100ms").ready();
    watcher.catch_up(&node.node);
    watcher.stop();
    assert_eq!(sent(), [0, 0]);

    // One probe, and the tunnel's packet around it.
    is_content(node);
    assert!(sent().iter().all(|count| *count > 0));
}

#[test]
#[ignore = "needs root and .ci/install"]
fn of_many_peers_only_the_next_ten_are_probed() {
    let cluster = Cluster::new(2, Backend::HostGw, IPV4);
    // Node 0 stands in for thirty more.
    let ranges: Vec<String> = (3..33)
        .map(|third_byte| format!("10.244.{third_byte}.0/24"))
        .collect();
    for range in &ranges {
        cluster[1].net(&format!("ip route add {range} via 192.0.2.10"));
    }
    cluster[0].net("sysctl -qw net.ipv4.icmp_ratelimit=0");

    let sent = count_sent(&cluster[1], ranges);
    is_content(&cluster[1]);
    let probed: Vec<bool> = sent().iter().map(|count| *count > 0).collect();
    assert_eq!(probed, [[true; 10], [false; 10], [false; 10]].concat());
}

#[test]
#[ignore = "needs root and .ci/install"]
fn the_watcher_reports_a_fault_and_stays_ready() {
    const FINDING: &str = "findings{code=\"peer-unreachable\"}";
    let cluster = Cluster::new(3, VXLAN, IPV4);
    let node = &cluster[0];
    cluster[1].net("iptables -A INPUT -p udp --dport 8472 -j DROP");

    let api = Api::on(node, 201);
    let watcher = api.sidecar(node, "--peer-check report --resync 1s");
    watcher.reaches(FINDING, 1);
    assert_eq!(watcher.metric("peers{state=\"reachable\"}"), 1);
    let condition = api.condition_becomes("True PeerUnreachable");
    assert!(condition.contains("10.244.2.0/24 on 192.0.2.11"));
    assert_eq!(watcher.get("/readyz").0, 200);

    cluster[1].net("iptables -F");
    watcher.reaches("peers{state=\"reachable\"}", 2);
    watcher.reaches(FINDING, 0);
    api.condition_becomes("False NoProblemFound");
}

#[test]
#[ignore = "needs root and .ci/install"]
fn the_watcher_does_not_report_what_only_one_round_has_seen() {
    let cluster = Cluster::new(3, VXLAN, IPV4);
    // A round sends at most four large packets to a peer's pod range.
    cluster[0].net("iptables -A OUTPUT -d 192.0.2.11 -p udp --dport 8472 -m length --length 0:200 -j ACCEPT
        iptables -A OUTPUT -d 192.0.2.11 -p udp --dport 8472 -m limit --limit 1/day --limit-burst 4 -j DROP");
    let watcher = cluster[0].sidecar("--peer-check report --resync 1s");
    watcher.reaches("peers{state=\"reachable\"}", 2);
    watcher.catch_up(&cluster[0].node);
    let dropped = cluster[0].net("iptables -nvxL OUTPUT | awk 'NR == 4 { print $1 }'");
    assert_eq!(dropped.trim(), "4");
    assert!(!watcher.process.log().contains("code="));
}

#[test]
#[ignore = "needs root and .ci/install"]
fn a_tunnel_that_flanneld_has_made_anew_has_lost_its_peers() {
    let cluster = with_pods(VXLAN, IPV4);
    let node = &cluster[0];
    let watcher = node.sidecar("--peer-check report --resync 1s").ready();
    node.net("ip link del flannel.1");
    cluster.make_tunnels(0);
    assert!(pods_are_cut_off(&cluster, V4, 100));
    finds(node, "peer-route-missing").says("flannel.1 was deleted and made anew");
    watcher.reaches("findings{code=\"peer-route-missing\"}", 1);

    cluster.restart_flanneld(0);
    pods_talk(&cluster, V4, 100);
    is_content(node);
    // A node whose peers have all left is merely alone.
    for index in 1..3 {
        cluster.delete_node(index, &[0]);
    }
    doctor(node).ok();
}

#[test]
#[ignore = "needs root and .ci/install"]
fn with_nftables_a_lost_tunnel_or_masquerading_is_found_too() {
    let cluster = with_pods(VXLAN, IPV4);
    let node = &cluster[0];
    // As in a cloud, the gateway answers no probe.
    sh("iptables -A INPUT -j DROP");
    let flannelds_table = "nft add table ip flannel-ipv4
        nft add chain ip flannel-ipv4 postrtg \"{ type nat hook postrouting priority 100; }\"
        nft add rule ip flannel-ipv4 postrtg ip saddr 10.244.0.0/16 ip daddr != 10.244.0.0/16 masquerade";
    firewalls::install(node);
    node.sh(&format!("iptables -t nat -F; {flannelds_table}"));
    node.run("doctor").ok();

    let finds = |damage: &str, code: &str| {
        node.sh(damage);
        let ran = node.run("doctor").exits(3);
        assert_eq!(ran.each("findings", "code"), [code], "{}", ran.stdout);
    };
    finds("nft flush table ip flannel-ipv4", "masquerade-missing");
    finds("nft flush ruleset", "masquerade-missing");
    finds(
        &format!("{flannelds_table}; ip link del flannel.1"),
        "tunnel-down",
    );
}
