//! Tests of the probes that `doctor` sends from real pods, on clusters of network namespaces. Each
//! result is compared with real pings.

use expect_test::expect;
use serde_json::{Value, json};

use crate::support::cluster::Family::{V4, V6};
use crate::support::cluster::*;
use crate::support::live::{WITHOUT_PRIVILEGE, flannel, net};
use crate::support::*;

const IN_WEB: &str = "nsenter --net=/run/netns/web";
/// Sets `$port` to the node's end of the pod `web`.
const PORT: &str = r#"index=$(nsenter --net=/run/netns/web ip -j link show eth0 | jq '.[0].link_index')
    port=$(ip -j link | jq -r ".[] | select(.ifindex == $index) | .ifname")"#;
const CACHE: &str = "/var/lib/cni/results";

/// Node 0 has the pods `web` and `db`, and node 1 has `far`.
fn with_pods(backend: Backend, families: &'static [Family]) -> Cluster {
    let cluster = Cluster::new(2, backend, families);
    cluster[0].add_pod("web");
    cluster[0].add_pod("db");
    cluster[1].add_pod("far");

    // A new port takes a moment to pass packets.
    for &family in families {
        for pod in [
            cluster[0].in_range(family, 3),
            cluster[1].in_range(family, 2),
        ] {
            eventually("the pods talk", || pings(&cluster[0], &pod, 56));
        }
    }
    cluster
}

fn pings(node: &Member, address: &str, size: u32) -> bool {
    node.succeeds(&format!(
        "{IN_WEB} ping -q -c 1 -i 0.2 -w 1 -s {size} {address}"
    ))
}

/// Whether `web` reaches its gateway, `db`, `far` and the switch, with large packets.
fn all_works(cluster: &Cluster) -> bool {
    let node = &cluster[0];
    let targets = ["10.244.1.1", "10.244.1.3", "10.244.2.2", "192.0.2.1"];
    targets.iter().all(|target| pings(node, target, 1400))
}

#[track_caller]
fn is_healthy(node: &Member) -> Ran {
    let ran = node.run("doctor").ok();
    assert_eq!(ran.json["measured"]["from_pod"], true, "{}", ran.stdout);
    ran
}

#[track_caller]
fn finds(node: &Member, codes: &[&str]) -> Ran {
    let ran = node.run("doctor").exits(3);
    assert_eq!(ran.each("findings", "code"), codes, "{}", ran.stdout);
    ran
}

/// Runs each remedy as printed.
#[track_caller]
fn is_cured(cluster: &Cluster, ran: &Ran) {
    for remedy in ran.each("findings", "remedy") {
        cluster[0].sh(remedy);
    }
    eventually("the packets are back", || all_works(cluster));
}

fn passed(ran: &Ran) -> &Value {
    &ran.json["measured"]["passed"]
}

#[test]
#[ignore = "needs root and .ci/install"]
fn stock_flannel_is_measured_as_healthy_in_each_family() {
    for (backend, families, mtu) in [
        (VXLAN, IPV4, 1450),
        (VXLAN, IPV6, 1450),
        (VXLAN, DUAL_STACK, 1450),
        (Backend::HostGw, DUAL_STACK, 1500),
    ] {
        let cluster = with_pods(backend, families);
        let ran = is_healthy(&cluster[0]);
        let peers = families.len();
        let expected = json!([
            "pods default/db, default/web reach their gateway",
            "each other",
            format!("{peers} of {peers} peers at {mtu} bytes"),
            "the node's default gateway"
        ]);
        assert_eq!(passed(&ran), &expected, "{}", ran.stdout);
    }
}

#[test]
#[ignore = "needs root and .ci/install"]
fn pods_that_share_the_nodes_limit_on_icmp_errors_raise_no_false_alarm() {
    let cluster = with_pods(VXLAN, IPV4);
    cluster[0].add_pod("third");
    cluster[0].net("iptables -t nat -A POSTROUTING -o flannel.1 -j MASQUERADE");
    cluster[1].net("sysctl -qw net.ipv4.icmp_ratelimit=1000");
    for _ in 0..5 {
        is_healthy(&cluster[0]).says("1 of 1 peers");
    }
}

#[test]
#[ignore = "needs root and .ci/install"]
fn pods_are_found_wherever_the_runtime_keeps_them() {
    let cluster = Cluster::new(2, VXLAN, IPV4);
    let node = &cluster[0];
    node.add_pod("web");
    node.keep_namespace("run/netns/somebody-elses");
    let doctor_after = |script: &str, args: &str| {
        let script = format!("{script}\ncni-installer doctor {args} --output json");
        Ran::of(&mut node.command(&script)).ok()
    };
    let named = "pod default/web reaches its gateway";

    // Each command has mounts of its own.
    let as_docker = "mkdir -p /run/docker/netns
        touch /run/docker/netns/1a2b /run/docker/netns/default
        mount --bind /proc/self/ns/net /run/docker/netns/default
        mount --bind /run/netns/web /run/docker/netns/1a2b; umount /run/netns/web";
    doctor_after(as_docker, "").says(named);
    doctor_after("mount --rbind / /mnt", "--root /mnt").says(named);

    let by_descriptor = format!(
        r#"exec 7</run/netns/web; umount -l /run/netns/web; file=$(ls {CACHE}/*)
           jq ".netns = \"/proc/$$/fd/7\"" $file >/tmp/noted; cp /tmp/noted $file"#
    );
    doctor_after(&by_descriptor, "").says(named);

    let only_leased = format!("rm {CACHE}/*");
    doctor_after(&only_leased, "").says("pod 10.244.1.2 reaches its gateway");
    doctor_after("umount /run/netns/web", "").says("no pod is seen on net");
}

#[test]
#[ignore = "needs root and .ci/install"]
fn without_privilege_or_leave_nothing_is_sent_from_pods_and_rules_decide() {
    let cluster = with_pods(VXLAN, IPV4);
    let node = &cluster[0];
    node.sh(&format!("{IN_WEB} iptables -A OUTPUT"));
    let sent = || {
        node.sh(&format!(
            "{IN_WEB} iptables -nvxL OUTPUT | awk 'NR > 2 {{ print $1 }}'"
        ))
    };

    let ran = node.run_as(WITHOUT_PRIVILEGE, "doctor").ok();
    assert_eq!(ran.json["measured"]["from_pod"], false);
    ran.says("pods' own traffic: entering a pod's network takes root");

    node.net("iptables -P FORWARD DROP");
    let ran = node.run("doctor --peer-check off").exits(3);
    assert!(ran.each("findings", "code").contains(&"forward-dropped"));
    ran.says("pods' own traffic: peer-check is off");
    assert_eq!(sent().trim(), "0");
}

#[test]
#[ignore = "needs root and .ci/install"]
fn a_silent_gateway_and_one_silenced_pod_are_no_fault() {
    let cluster = with_pods(VXLAN, IPV4);
    sh("iptables -A INPUT -j DROP");
    // As a network policy would.
    cluster[0].net("iptables -A FORWARD -s 10.244.1.2 -m conntrack --ctstate NEW -j DROP");
    is_healthy(&cluster[0]).says("no default gateway that answers the node");
}

#[test]
#[ignore = "needs root and .ci/install"]
fn a_loss_that_no_rule_here_explains_is_a_finding() {
    let cluster = with_pods(Backend::HostGw, IPV4);
    let node = &cluster[0];

    sh("iptables -A INPUT -m ttl --ttl-lt 64 -j DROP");
    assert!(!pings(node, "192.0.2.1", 56));
    finds(node, &["no-egress"])
        .says("default/db, default/web to the node's default gateway 192.0.2.1 cross cni0")
        .says("only a person can");
    sh("iptables -F");

    // As a cloud's check of source addresses would.
    cluster[1].net("iptables -t raw -A PREROUTING -s 10.244.1.0/24 -j DROP");
    assert!(!pings(node, "10.244.2.2", 56));
    finds(node, &["pod-unreachable"]).says("to 10.244.2.0/24 on 192.0.2.11 cross cni0");
    cluster[1].net("iptables -t raw -F");

    node.sh(&format!("{PORT}; bridge link set dev $port learning off flood off; bridge fdb flush dev cni0 dynamic"));
    node.sh("nsenter --net=/run/netns/db ip link set eth0 down");
    assert!(!pings(node, "10.244.1.1", 56));
    let ran = node.run("doctor").exits(3);
    ran.says("from default/web to their gateway 10.244.1.1 get no answer across cni0");
}

#[test]
#[ignore = "needs root and .ci/install"]
fn the_firewall_is_asked_about_each_way_that_loses_packets() {
    let cluster = with_pods(VXLAN, IPV4);
    let node = &cluster[0];
    for (rule, code, place) in [
        (
            "FORWARD -o flannel.1 -j REJECT",
            "pod-unreachable",
            "are refused by this node",
        ),
        (
            "FORWARD -o up0 -j DROP",
            "no-egress",
            "they or their answers vanish",
        ),
        (
            "FORWARD -i cni0 -o cni0 -j DROP",
            "pod-unreachable",
            "vanish on that bridge",
        ),
        (
            "INPUT -i cni0 -j REJECT",
            "pod-unreachable",
            "gateway 10.244.1.1 are refused",
        ),
        (
            "INPUT -i cni0 -j DROP",
            "pod-unreachable",
            "the node does not answer them",
        ),
        (
            "INPUT -p udp --dport 8472 -j DROP",
            "peer-unreachable",
            "through flannel.1",
        ),
    ] {
        node.net(&format!("iptables -F; iptables -A {rule}"));
        assert!(!all_works(&cluster), "{rule}");
        let ran = node.run("doctor").exits(3).says(place);
        let codes = ran.each("findings", "code");
        assert!(
            codes.len() > 1 && codes.last() == Some(&code),
            "{}",
            ran.stdout
        );
        is_cured(&cluster, &ran);
    }
}

#[test]
#[ignore = "needs root and .ci/install"]
fn each_defect_of_a_pod_or_its_bridge_is_named_and_cured() {
    let cluster = with_pods(VXLAN, IPV4);
    let node = &cluster[0];
    let isolate =
        "for it in $(ls /sys/class/net/cni0/brif); do bridge link set dev $it isolated on; done";
    for (damage, evidence) in [
        (
            format!("{IN_WEB} ip link set eth0 down"),
            "their own link is down: default/web",
        ),
        (
            format!("{IN_WEB} ip route del default"),
            "lost their default route: default/web",
        ),
        (
            format!("{PORT}; ip link set $port down"),
            "their port is down: default/web",
        ),
        (
            format!("{PORT}; ip link set $port nomaster"),
            "off the bridge: default/web",
        ),
        (isolate.into(), "are isolated: default/db, default/web"),
        ("ip link set cni0 down".into(), "the bridge cni0 is down"),
        (
            "ip -4 address flush dev cni0".into(),
            "lacks the address 10.244.1.1/24",
        ),
        (
            "ip route del 10.244.1.0/24".into(),
            "no route to 10.244.1.0/24",
        ),
        ("sysctl -qw net.ipv4.ip_forward=0".into(), "ip_forward is 0"),
        (
            format!("ip link del cni0; {IN_WEB} ip neighbour flush all"),
            "cni0 was deleted",
        ),
    ] {
        node.sh(&damage);
        assert!(!all_works(&cluster), "{damage}");
        let ran = node.run("doctor").exits(3).says(evidence);
        assert!(!ran.stdout.contains("only a person"), "{}", ran.stdout);
        is_cured(&cluster, &ran);
    }
}

#[test]
#[ignore = "needs root and .ci/install"]
fn routes_that_only_the_pods_packets_take_are_named() {
    let cluster = with_pods(VXLAN, IPV4);
    let node = &cluster[0];
    sh("ip route add 10.244.0.0/16 dev switch");
    node.net("ip route add default via 192.0.2.1 table 52");
    for (rule, cause) in [
        ("iif cni0 to 10.244.2.0/24", "sends them out of up0"),
        (
            "to 10.244.1.0/24",
            "passes over the route to the pods by cni0",
        ),
    ] {
        node.net(&format!("ip rule add {rule} table 52"));
        assert!(!pings(node, "10.244.2.2", 56), "{rule}");
        let ran = node.run("doctor").exits(3).says(cause);
        let remedies = ran.each("findings", "remedy");
        assert!(node.sh(remedies.last().unwrap()).contains("lookup 52"));
        node.net("ip rule del table 52");
    }

    node.net("ip route flush table 52; ip route del default");
    is_healthy(node).says("the node has no default route");
}

#[test]
#[ignore = "needs root and .ci/install"]
fn answers_that_rp_filter_drops_are_named_and_let_in() {
    let cluster = with_pods(Backend::HostGw, IPV4);
    // The peer answers over a second wire.
    cluster[0].net(&format!(
        "ip link add back up type veth peer name back netns {}
         ip address add 198.51.100.10/24 dev back; sysctl -qw net.ipv4.conf.back.rp_filter=1
         sysctl -qw net.ipv4.conf.all.rp_filter=0",
        cluster[1].network_path()
    ));
    cluster[1].net(
        "ip link set back up; ip address add 198.51.100.11/24 dev back
         ip route replace 10.244.1.0/24 via 198.51.100.10 src 192.0.2.11",
    );
    assert!(!all_works(&cluster));
    let ran = cluster[0].run("doctor").exits(3).says("rp_filter");
    is_cured(&cluster, &ran);
}

#[test]
#[ignore = "needs root and .ci/install"]
fn a_tunnel_with_a_new_hardware_address_or_down_is_named() {
    let cluster = with_pods(VXLAN, IPV4);
    let node = &cluster[0];
    node.net("ip link set flannel.1 address 02:00:00:00:77:77");
    cluster.restart_flanneld(0);
    assert!(!all_works(&cluster));
    finds(node, &["peer-unreachable"])
        .says("a hardware address that flannel.1 no longer has")
        .says("delete pod -l app=flannel");

    node.net(&format!(
        "ip link set flannel.1 down address {}",
        node.mac()
    ));
    let ran = node.run("doctor").exits(3);
    assert_eq!(ran.each("findings", "code")[0], "tunnel-down");
    node.sh(ran.each("findings", "remedy")[0]);
    cluster.restart_flanneld(0);
    is_healthy(node);
}

#[test]
#[ignore = "needs root and .ci/install"]
fn pods_that_started_under_an_mtu_of_9000_are_named() {
    let cluster = Cluster::new(2, VXLAN, IPV4);
    let node = &cluster[0];
    put(node.node.conf(OURS), net(&[flannel(json!({"mtu": 9000}))]));
    node.add_pod("web");
    put(node.node.conf(OURS), net(&[flannel(json!({}))]));
    node.add_pod("db");
    cluster[1].add_pod("far");

    assert!(!pings(node, "10.244.1.3", 4000));
    let ran = finds(node, &["mtu-too-large"]).says("vanish between them: default/web\"");
    is_cured(&cluster, &ran);
    assert!(pings(node, "10.244.1.3", 4000));
    is_healthy(node);
}

#[test]
#[ignore = "needs root and .ci/install"]
fn a_narrow_uplink_is_a_fault_only_if_large_packets_do_not_come_in() {
    for (backend, codes) in [
        (Backend::HostGw, &["pod-unreachable"][..]),
        (VXLAN, &["mtu-too-large", "pod-unreachable"]),
    ] {
        let cluster = with_pods(backend, IPV4);
        let node = &cluster[0];
        node.net("ip link set up0 mtu 1400");
        assert!(!pings(node, "10.244.2.2", 1420));
        let ran = finds(node, codes).says("up0 takes in only 1400 bytes");
        for remedy in ran.each("findings", "remedy") {
            assert!(remedy.starts_with("ip link show up0  # only a person can"));
        }

        // The peer now splits what it sends.
        cluster[1].net("ip link set up0 mtu 1400");
        eventually("large pings pass", || pings(node, "10.244.2.2", 1420));
        is_healthy(node);
    }
}

#[test]
#[ignore = "needs root and .ci/install"]
fn a_peer_that_refuses_large_pings_does_not_make_the_uplink_narrow() {
    // Stock flannel's tunnel for IPv6 is narrower than the pods.
    let cluster = with_pods(VXLAN, IPV6);
    let (node, far) = (&cluster[0], cluster[1].in_range(V6, 2));
    cluster[1].net("ip6tables -A INPUT -p icmpv6 -m length --length 1000:65535 -j DROP");
    eventually("large pings pass", || pings(node, &far, 1402));
    is_healthy(node);

    node.net("ip link set up0 mtu 1400");
    cluster[1].net("ip6tables -F INPUT");
    finds(node, &["mtu-too-large", "pod-unreachable"]).says("up0 takes in only 1400 bytes");
}

#[test]
#[ignore = "needs root and .ci/install"]
fn faults_between_nodes_are_one_finding_with_pods_too() {
    let cluster = with_pods(VXLAN, DUAL_STACK);
    let node = &cluster[0];
    sh("ip link set port1 mtu 1400");
    assert!(!pings(node, &cluster[1].in_range(V6, 2), 1380));
    finds(node, &["path-mtu", "path-mtu"]);
    sh("ip link set port1 mtu 1500");

    cluster.start_flanneld(0, VXLAN, Iface::Side);
    assert!(!pings(node, &cluster[1].in_range(V4, 2), 56));
    finds(node, &["peer-unreachable", "peer-unreachable"]).says("--iface=up0");
}

#[test]
#[ignore = "needs root and .ci/install"]
fn a_changed_network_and_a_range_that_is_the_lans_are_named() {
    let cluster = with_pods(VXLAN, IPV4);
    let node = &cluster[0];
    node.net("ip address add 10.244.77.5/24 dev up0");
    finds(node, &["range-overlap"]);
    node.net("ip address del 10.244.77.5/24 dev up0");

    // flanneld has made its tunnel anew, and crashed before it added an address or a peer.
    node.net(
        "ip link del flannel.1; ip link add flannel.1 up type vxlan id 1 dev up0 dstport 8472",
    );
    assert!(!all_works(&cluster));
    finds(node, &["tunnel-range"]);
}

#[test]
#[ignore = "needs root and .ci/install"]
fn a_packet_that_passes_overrules_a_bad_sign() {
    let cluster = with_pods(Backend::HostGw, IPV4);
    let node = &cluster[0];
    node.net("ip link add flannel.1 type vxlan id 1 dev up0 dstport 8472");
    // The node's own probes go unanswered, and the pods' do not.
    node.net("iptables -A INPUT -p icmp --icmp-type time-exceeded -j DROP");
    eventually("all works", || all_works(&cluster));
    let ran = is_healthy(node);
    for code in ["tunnel-down", "peer-unreachable"] {
        assert!(ran.each("notes", "code").contains(&code), "{}", ran.stdout);
    }
}

#[test]
#[ignore = "needs root and .ci/install"]
fn a_pod_that_ends_while_it_is_probed_is_skipped() {
    let cluster = Cluster::new(1, VXLAN, IPV4);
    let node = &cluster[0];
    node.add_pod("web");
    // The switch is silent to the pod, which keeps its probe open.
    sh("iptables -A INPUT -m ttl --ttl-lt 64 -j DROP");
    node.net("iptables -A FORWARD -d 192.0.2.1");

    let script = r#"cni-installer doctor --output json & doctor=$!
        until iptables -nvxL FORWARD | awk 'NR > 2 && $1 > 0' | grep -q .; do kill -0 $doctor; done
        kill -STOP $doctor; pod del web; kill -CONT $doctor; wait $doctor"#;
    let ran = Ran::of(&mut node.command(script)).ok();
    ran.says("pods' own traffic: the pods have ended");
}

#[test]
#[ignore = "needs root and .ci/install"]
fn a_pod_from_the_nodes_former_range_is_named() {
    let cluster = Cluster::new(2, VXLAN, IPV4);
    let node = &cluster[0];
    node.sh("sed -i s/10.244.1.1/10.244.9.1/ /run/flannel/subnet.env");
    node.add_pod("web");
    cluster.restart_flanneld(0);
    node.net("ip -4 address flush dev cni0");
    node.add_pod("db");

    assert!(!pings(node, "10.244.9.1", 56));
    finds(node, &["pod-unreachable"])
        .says("packets from default/web to")
        .says("10.244.9.0/24 is no longer this node's pod range");
}

#[test]
#[ignore = "needs root and .ci/install"]
fn a_policy_that_holds_every_pod_is_no_fault_and_hides_no_rule() {
    let cluster = with_pods(VXLAN, IPV4);
    let node = &cluster[0];
    node.net(
        "iptables -N KUBE-NWPLCY-7QK2; iptables -N KUBE-POD-FW-1
         iptables -A KUBE-POD-FW-1 -j KUBE-NWPLCY-7QK2; iptables -A KUBE-POD-FW-1 -j REJECT
         for chain in INPUT FORWARD; do iptables -A $chain -s 10.244.1.2,10.244.1.3 -j KUBE-POD-FW-1; done",
    );
    assert!(!pings(node, "10.244.1.1", 56));
    node.run("doctor")
        .ok()
        .says("network policies hold every pod");

    node.net("iptables -P FORWARD DROP");
    node.run("doctor").exits(3).says("-P FORWARD DROP");
}

#[test]
#[ignore = "needs root and .ci/install"]
fn the_text_says_what_passed_and_then_what_to_cure() {
    let cluster = with_pods(VXLAN, IPV4);
    let node = &cluster[0];
    let text = || {
        let stdout = Ran::of(&mut node.command("cni-installer doctor")).stdout;
        stdout.split("Runtime:").next().unwrap().to_string()
    };
    expect![[r#"
        Pods work here. Probes from a pod passed: pods default/db, default/web reach their gateway, each other, 1 of 1 peers at 1450 bytes, the node's default gateway.

    "#]].assert_eq(&text());

    node.net("iptables -P FORWARD DROP; iptables -A INPUT -p udp --dport 8472 -j DROP");
    expect![[r#"
        Pod networking is broken here (5 errors). Probes from a pod passed: pods default/db, default/web reach their gateway.

        1. error [forward-dropped] `-P FORWARD DROP` in iptables drops the traffic between the pods in 10.244.1.0/24
           iptables -A FORWARD -s 10.244.0.0/16 -j ACCEPT && iptables -A FORWARD -d 10.244.0.0/16 -j ACCEPT  # and keep that in your firewall

        2. error [input-dropped] `-A INPUT -p udp -m udp --dport 8472 -j DROP` in iptables drops the tunnel's packets from other nodes (UDP port 8472)
           iptables -I INPUT 1 -i up0 -p udp --dport 8472 -j ACCEPT  # and keep that in your firewall

        These follow from the above. After the remedies, run `cni-installer doctor` again.
        -  error [peer-unreachable] the pod range of 1 of 1 peers does not answer through flannel.1 (UDP port 8472, VNI 1), although the node's own address answers: 10.244.2.0/24 on 192.0.2.11
        -  error [pod-unreachable] packets from default/db, default/web to another pod on cni0 vanish on that bridge, while the node's own are answered
        -  error [no-egress] packets from default/db, default/web to the node's default gateway 192.0.2.1 cross cni0, and then they or their answers vanish, while the node's own are answered

    "#]].assert_eq(&text());
}
