//! Tests of the peer check and the gate on nodes whose firewalls drop or ration ICMP, or whose
//! routes swallow the probe.

use super::pod::*;
use crate::support::cluster::Family::V4;
use crate::support::cluster::*;
use crate::support::*;

const DROP_ICMP: &str = "iptables -I INPUT -p icmp -j DROP";
const RATION_ICMP: &str = "iptables -I INPUT -p icmp -j DROP
    iptables -I INPUT -p icmp -m limit --limit 1/second -j ACCEPT";
const DROP_TCP: &str = "iptables -A INPUT ! -i lo -p tcp --syn -j DROP";

fn behind(firewall: &str, size: usize, backend: Backend) -> Cluster {
    let cluster = Cluster::new(size, backend, IPV4);
    for node in &cluster.nodes {
        node.net(firewall);
    }
    cluster
}

/// Lets a watcher on `node` send a few rounds, and asserts that it and `doctor` find nothing.
#[track_caller]
fn assert_no_alarm(node: &Member) {
    node.net(
        "iptables -I OUTPUT -p udp --dport 33434 -m length --length 1400:9000 -d 10.244.2.254",
    );
    let watcher = node.sidecar("--peer-check report --resync 500ms").ready();
    eventually("some rounds are over", || {
        let sent = node.net("iptables -nvxL OUTPUT | awk 'NR == 3 { print $1 }'");
        sent.trim().parse::<u32>().unwrap() > 12
    });
    assert!(
        !watcher.process.log().contains("code="),
        "{}",
        watcher.process.log()
    );
    watcher.stop();
    node.run_as(AS_SIDECAR, "doctor").ok();
}

#[test]
#[ignore = "needs root and .ci/install"]
fn with_rationed_icmp_and_ten_peers_a_restart_passes_and_raises_nothing() {
    in_parallel(&["true", DROP_TCP], |more| {
        let cluster = behind(&format!("{RATION_ICMP}; {more}"), 11, VXLAN);
        let watcher = start_pod(&cluster, 0, "b", VXLAN).ready();
        assert!(!watcher.process.log().contains(HELD), "{more}");
        watcher.stop();
        assert_no_alarm(&cluster[0]);
    });
}

#[test]
#[ignore = "needs root and .ci/install"]
fn with_icmp_dropped_a_healthy_node_raises_nothing() {
    let closed = format!("{DROP_ICMP}; {DROP_TCP}");
    let cases = [VXLAN, Backend::HostGw].map(|backend| [(backend, DROP_ICMP), (backend, &closed)]);
    in_parallel(cases.as_flattened(), |(backend, firewall)| {
        let cluster = behind(firewall, 3, *backend);
        // Under host-gw, only this peer has an address in its pod range.
        cluster[2].add_pod("first");
        start_pod(&cluster, 0, "b", *backend).ready().stop();
        assert_no_alarm(&cluster[0]);
    });
}

#[test]
#[ignore = "needs root and .ci/install"]
fn with_icmp_dropped_or_rationed_a_wrong_iface_is_held_and_reported() {
    in_parallel(&[DROP_ICMP, RATION_ICMP], |firewall| {
        let cluster = behind(firewall, 3, VXLAN);
        run_init_container(&cluster[0], "b").says("2 peers must answer");
        let watcher = cluster[0].sidecar("--peer-check gate");
        cluster.start_flanneld(0, VXLAN, Iface::Side);
        becomes_unready(&watcher, HELD);
        watcher.reaches("findings{code=\"peer-unreachable\"}", 1);
    });
}

#[test]
#[ignore = "needs root and .ci/install"]
fn one_lost_peer_is_found_whichever_probes_the_firewalls_pass() {
    let only_ping = format!("{DROP_TCP}; iptables -A INPUT -p udp --dport 33434 -j DROP");
    in_parallel(&[DROP_ICMP, &only_ping], |firewall| {
        let cluster = behind(firewall, 3, VXLAN);
        cluster[1].net("iptables -I INPUT -p udp --dport 8472 -j DROP");
        let ran = cluster[0].run("doctor").exits(3).says("1 of 2 peers");
        assert_eq!(ran.each("findings", "code"), ["peer-unreachable"]);
    });
}

/// flanneld's `--ip-blackhole-route` swallows the probe where no bridge has the pod range.
#[test]
#[ignore = "needs root and .ci/install"]
fn peers_with_a_blackhole_for_their_range_raise_nothing_unless_the_path_is_narrow() {
    let cluster = Cluster::new(2, VXLAN, IPV4);
    cluster[0].add_pod("first");
    cluster[1].net(&format!("ip route add blackhole {}", cluster[1].range(V4)));
    cluster[0].run("doctor").ok();
    assert_no_alarm(&cluster[0]);

    sh("ip link set port1 mtu 1400");
    let ran = cluster[0].run_as(AS_SIDECAR, "doctor").exits(3);
    assert_eq!(ran.each("findings", "code"), ["path-mtu"]);
}

#[test]
#[ignore = "needs root and .ci/install"]
fn under_host_gw_hidden_peers_that_fall_silent_with_flannelds_start_are_reported() {
    let cluster = behind(DROP_TCP, 3, Backend::HostGw);
    for node in &cluster.nodes {
        node.net("iptables -A INPUT -p udp -j DROP");
    }
    let watcher = cluster[0].sidecar("--peer-check report --resync 1h");
    watcher.reaches("peers{state=\"reachable\"}", 2);
    cluster.unplug(0);
    cluster.restart_flanneld(0);
    watcher.reaches("findings{code=\"peer-unreachable\"}", 1);
}
