//! The findings on a node that exists only in memory: each with its evidence, and its remedy.
//!
//! `UPDATE_EXPECT=1 cargo test` rewrites the texts. The suite runs the remedies on real nodes.

use std::ops::{Deref, DerefMut};

use expect_test::{Expect, expect};

use super::context::Effort;
use super::firewall::{self, Firewall};
use super::probes::Probes;
use super::report::DoctorReport;
use super::run_checks;
use crate::node::{Analysis, Questions, RuntimeKind};
use crate::peers::{Peer, PeerResult, Reachability};
use crate::state::Verdict;
use crate::sys::GatewayRoute;
use crate::tests::samples::{OURS, PLUGINS, bridged, conf, conflist, install, plugin};
use crate::tests::{Memory, wrap};

const SUBNET_FILE: &str = "/run/flannel/subnet.env";
const SUBNET: &str = "FLANNEL_NETWORK=10.244.0.0/16\nFLANNEL_SUBNET=10.244.1.1/24\n\
    FLANNEL_MTU=1450\nFLANNEL_IPMASQ=true\n";
/// A node in memory has no network namespaces.
const NO_POD: &str = "pods' own traffic: no pod is seen on net";

/// A node in memory, with a stand-in for what `doctor`'s probes would find on it.
#[derive(Default)]
struct TestNode {
    memory: Memory,
    /// How every peer answers. With `None`, the peers answer every probe.
    reach: Option<Reachability>,
    /// The filter table, as `iptables -S` prints it. There is no nat table.
    firewall_rules: String,
}

impl Deref for TestNode {
    type Target = Memory;

    fn deref(&self) -> &Memory {
        &self.memory
    }
}

impl DerefMut for TestNode {
    fn deref_mut(&mut self) -> &mut Memory {
        &mut self.memory
    }
}

impl TestNode {
    /// Answers the open questions of `probes` from this node's fields.
    fn answer(&self, probes: &mut Probes) {
        let mut firewall = Firewall::default();
        let table = firewall::parse_iptables("iptables", "filter", &self.firewall_rules);
        firewall.tables.push(table);
        probes.firewalls.fill(|_| Ok(firewall.clone()));
        probes.containerd_complaint.fill(|()| Ok(None));
        probes.nat_chains.fill(|_| Ok(false));
        probes.namespaces.fill(|_| Ok(Default::default()));
        probes.discards.fill(|_| Ok(Default::default()));
        probes
            .peer_results
            .fill(|peers| Ok(peers.iter().map(|peer| self.probe(peer)).collect()));
        probes.routes.fill(|_| Ok(None));
        self.try_configs(&mut probes.trials);
    }

    fn probe(&self, peer: &Peer) -> PeerResult {
        let all = Reachability {
            small: true,
            full: true,
            node: true,
            ..Reachability::default()
        };
        PeerResult {
            peer: peer.clone(),
            reach: self.reach.unwrap_or(all),
            route: Some(peer.hop),
            route_to_node: None,
            silence_counts: true,
        }
    }
}

/// Returns a working node with containerd, `config`, and one pod at the address `pod`. We did not
/// install it.
fn node_with(config: &str, pod: &str) -> TestNode {
    let mut node = TestNode {
        memory: Memory::new(),
        ..TestNode::default()
    };
    node.use_runtime(RuntimeKind::Containerd);
    for name in PLUGINS {
        node.write(name, &plugin(name, "new"));
    }
    node.write(OURS, config);
    node.start_pod("net", pod);

    for file in [
        "/bin/sh",
        "/usr/sbin/iptables",
        "/var/lib/kubelet/config.yaml",
    ] {
        node.write(file, "something");
    }
    node.write("/proc/sys/net/ipv4/ip_forward", "1");
    node.write("/proc/sys/net/bridge/bridge-nf-call-iptables", "1");
    node.firewall_rules = "-P FORWARD ACCEPT".into();
    node.network.uplink = Some(node.add_link("eth0", "", "192.0.2.2/24").index);
    node
}

fn flannel_node() -> TestNode {
    let mut node = node_with(&flannel_conflist(), "10.244.1.2");
    node.write(SUBNET_FILE, SUBNET);
    node.add_link("cni0", "bridge", "10.244.1.1/24");
    node.add_link("flannel.1", "vxlan", "10.244.1.0/32");
    node
}

/// Returns a flannel node with a route to one other node's pods, through a link of this kind.
fn node_with_peer(link: &str, kind: &str) -> TestNode {
    let mut node = flannel_node();
    node.network.links.pop();
    let link = node.add_link(link, kind, "10.244.1.0/32").index;
    node.peer_tables.routes.push(GatewayRoute {
        destination: "10.244.2.0/24".parse().unwrap(),
        gateway: "192.0.2.3".parse().unwrap(),
        link,
    });
    node
}

fn flannel_conflist() -> String {
    conflist("net", "1.0.0", &["flannel", "portmap"])
}

/// Runs the checks again and again, as `doctor` does, until no probe is left unanswered.
fn report_for(node: &TestNode, effort: Effort) -> DoctorReport {
    let mut probes = Probes::default();
    for _ in 0..10 {
        let report = node.study(|snapshot| {
            probes.forget();
            run_checks(&Analysis::of(snapshot), &probes, effort, false)
        });
        if !probes.are_open() {
            return report;
        }
        node.answer(&mut probes);
    }
    panic!("a kind of probe is never answered");
}

/// Compares the node's findings, each with its evidence and remedy, with the `expected` text.
fn assert_findings(node: &TestNode, expected: &Expect) {
    let mut lines = Vec::new();
    for found in report_for(node, Effort::Full).findings {
        lines.push(format!(
            "{} {}: {}",
            found.severity, found.code, found.evidence
        ));
        lines.push(format!("  $ {}", found.remedy));
    }
    expected.assert_eq(&wrap(&lines.join("\n")));
}

#[track_caller]
fn assert_healthy(node: &TestNode) {
    for effort in [Effort::Glance, Effort::Full] {
        let report = report_for(node, effort);
        let evidence: Vec<_> = report
            .findings
            .iter()
            .map(|finding| &finding.evidence)
            .collect();
        assert!(report.healthy, "{evidence:?}");
    }
}

#[test]
fn a_healthy_node_has_no_findings_and_only_its_pods_go_unchecked() {
    let mut node = node_with_peer("flannel.ipip", "ipip");
    assert_healthy(&node);
    assert_eq!(report_for(&node, Effort::Full).not_checked, [NO_POD]);

    node.run(install("new", &PLUGINS).conflist(OURS, &flannel_conflist()))
        .unwrap();
    assert_healthy(&node);
    assert_eq!(report_for(&node, Effort::Full).not_checked, [NO_POD]);
}

#[test]
fn what_cannot_be_read_is_not_checked_and_is_no_finding() {
    for name in [
        OURS,
        "bridge",
        SUBNET_FILE,
        "/etc/cni/net.d",
        "/var/lib/cni/networks/net",
    ] {
        let mut node = flannel_node();
        node.fail_to_read(name);
        assert_healthy(&node);
        let not_checked = report_for(&node, Effort::Full).not_checked;
        assert!(
            not_checked.iter().any(|what| what.contains(name)),
            "{name}: {not_checked:?}"
        );
    }
}

#[test]
fn an_empty_conf_dir_leaves_the_node_not_ready() {
    let mut node = flannel_node();
    node.delete(OURS);
    let findings = expect![[r#"
        error no-config: /etc/cni/net.d holds no .conf, .conflist or .json file, so the
            node is NotReady
          $ cni-installer install  # for flannel; else start your network's own DaemonSet
    "#]];
    assert_findings(&node, &findings);
}

#[test]
fn a_broken_first_config_stops_containerd_but_not_crio() {
    let mut node = flannel_node();
    node.write("05-broken.conflist", "");
    let findings = expect![[r#"
        error broken-config: /etc/cni/net.d/05-broken.conflist is empty; so containerd
            loads no network
          $ mv /etc/cni/net.d/05-broken.conflist "$(mktemp
            /etc/cni/net.d/05-broken.conflist.disabled.XXXXXX)"
    "#]];
    assert_findings(&node, &findings);

    node.use_runtime(RuntimeKind::CriO);
    assert_healthy(&node);
}

#[test]
fn a_leftover_ahead_of_flannel_takes_the_new_pods() {
    let mut node = flannel_node();
    node.write("05-old.conf", &conf("old", "bridge"));
    node.start_pod("old", "10.88.0.2");
    let findings = expect![[r#"
        error shadowed-config: /etc/cni/net.d/05-old.conf sorts ahead of 10-ours.conflist,
            so new pods join its network "old"
          $ mv /etc/cni/net.d/05-old.conf "$(mktemp
            /etc/cni/net.d/05-old.conf.disabled.XXXXXX)"
        warning pods-on-other-network: these pods joined another network than "net", and
            need recreating: default/pod-1 (old)
          $ kubectl -n default delete pod pod-1
    "#]];
    assert_findings(&node, &findings);
}

#[test]
fn each_plugin_of_the_chain_must_be_able_to_run() {
    let mut node = flannel_node();
    node.delete("flannel");
    node.write("host-local", "");
    node.write("portmap", "#!/bin/sh\nexit 1\n");
    let findings = expect![[r#"
        error plugin-missing: flannel (named in the config) is not in /opt/cni/bin
          $ kubectl -n kube-flannel rollout restart daemonset/kube-flannel-ds  # its init
            container installs the plugin
        error plugin-empty: /opt/cni/bin/host-local is empty
          $ cni-installer install --plugins-version v1.9.1 --no-conflist --bin-dir
            /opt/cni/bin
        error plugin-fails: /opt/cni/bin/portmap exits with status 1
          $ cni-installer install --plugins-version v1.9.1 --no-conflist --bin-dir
            /opt/cni/bin
    "#]];
    assert_findings(&node, &findings);
}

#[test]
fn a_plugin_must_support_the_version_of_the_config() {
    let mut node = flannel_node();
    node.write(OURS, &conflist("net", "1.1.0", &["flannel"]));
    node.write("bridge", &plugin("bridge", "old"));
    let findings = expect![[r#"
        error plugin-cni-version: /opt/cni/bin/bridge does not support CNI 1.1.0, which the
            config asks for; it supports 1.0.0
          $ cni-installer install --plugins-version v1.9.1 --no-conflist --bin-dir
            /opt/cni/bin  # or lower "cniVersion"
    "#]];
    assert_findings(&node, &findings);
}

#[test]
fn on_a_node_of_ours_install_puts_a_plugin_back() {
    let mut node = flannel_node();
    node.run(install("new", &PLUGINS).conflist(OURS, &flannel_conflist()))
        .unwrap();
    node.delete("bridge");
    let findings = expect![[r#"
        error plugin-missing: bridge (flannel's delegate) is not in /opt/cni/bin
          $ cni-installer install
        warning drift: these files differ from what was installed: /opt/cni/bin/bridge
            (missing)
          $ cni-installer install  # puts back what was installed, with no download
    "#]];
    assert_findings(&node, &findings);
}

#[test]
fn a_range_can_run_out_of_addresses() {
    let mut node = node_with(&bridged("net", "10.1.0.0/29"), "10.1.0.2");
    for address in ["10.1.0.3", "10.1.0.4", "10.1.0.5"] {
        node.start_pod("net", address);
    }
    let findings = expect![[r#"
        warning leases-low: 4 of the 5 addresses in 10.1.0.0/29 have a lease in
            /var/lib/cni/networks/net, 0 of them with no known pod
          $ kubectl get pods -A -o wide  # every lease has a pod: lower the kubelet's
            maxPods, or widen the node's range
    "#]];
    assert_findings(&node, &findings);

    node.start_pod("net", "10.1.0.6");
    let findings = expect![[r#"
        error leases-exhausted: 5 of the 5 addresses in 10.1.0.0/29 have a lease in
            /var/lib/cni/networks/net, 0 of them with no known pod
          $ kubectl get pods -A -o wide  # every lease has a pod: lower the kubelet's
            maxPods, or widen the node's range
    "#]];
    assert_findings(&node, &findings);
}

#[test]
fn only_leases_with_no_pod_are_offered_for_freeing() {
    let mut node = node_with(&bridged("net", "10.1.0.0/29"), "10.1.0.2");
    node.start_pod("net", "10.1.0.3");
    for host in 4..=6 {
        node.write(&format!("/var/lib/cni/networks/net/10.1.0.{host}"), "gone");
    }
    let remedy = report_for(&node, Effort::Full).findings[0]
        .remedy
        .to_string();
    assert!(
        remedy.contains("for a in 10.1.0.4 10.1.0.5 10.1.0.6;"),
        "{remedy}"
    );
}

#[test]
fn the_runtime_must_look_where_the_files_are() {
    let mut node = flannel_node();
    node.use_runtime(RuntimeKind::Containerd).conf_dir = "/etc/other/net.d".into();
    let findings = expect![[r#"
        error runtime-directories: by /etc/containerd/config.toml, containerd looks for
            configs in /etc/other/net.d, not in /etc/cni/net.d
          $ mkdir -p /etc/other/net.d && cp -an /etc/cni/net.d/. /etc/other/net.d/  # or
            change the runtime's settings
        error no-config: /etc/other/net.d holds no .conf, .conflist or .json file, so the
            node is NotReady
          $ cni-installer install  # for flannel; else start your network's own DaemonSet
    "#]];
    assert_findings(&node, &findings);
}

#[test]
fn the_firewall_must_forward_and_have_its_tools() {
    let mut node = flannel_node();
    let uplink = &mut node.network.links[0];
    uplink.routes.push("0.0.0.0/0".parse().unwrap());
    node.firewall_rules = "-P FORWARD DROP".into();
    node.write(SUBNET_FILE, &SUBNET.replace("IPMASQ=true", "IPMASQ=false"));
    node.delete("/usr/sbin/iptables");
    let findings = expect![[r#"
        error firewall-tool-missing: bridge needs iptables for every pod, and the node has
            none
          $ apt-get install -y iptables || dnf install -y iptables
        error forward-dropped: `-P FORWARD DROP` in iptables drops the traffic from the
            pods in 10.244.1.0/24 to the outside
          $ iptables -A FORWARD -s 10.244.0.0/16 -j ACCEPT && iptables -A FORWARD -d
            10.244.0.0/16 -j ACCEPT  # and keep that in your firewall
    "#]];
    assert_findings(&node, &findings);
}

#[test]
fn the_firewall_plugin_needs_no_iptables_to_talk_to_firewalld() {
    for (settings, is_needed) in [
        (r#""backend": "firewalld""#, false),
        (
            r#""backend": "firewalld", "ingressPolicy": "same-bridge""#,
            true,
        ),
        (r#""backend": "iptables""#, true),
    ] {
        let mut node = flannel_node();
        node.delete("/usr/sbin/iptables");
        let chain = format!(r#"[{{"type": "flannel"}}, {{"type": "firewall", {settings}}}]"#);
        node.write(
            OURS,
            &format!(r#"{{"name": "net", "cniVersion": "1.0.0", "plugins": {chain}}}"#),
        );
        let findings = report_for(&node, Effort::Full).findings;
        let is_missed = findings
            .iter()
            .any(|finding| finding.code == super::finding::FindingCode::FirewallToolMissing);
        assert_eq!(is_missed, is_needed, "{settings}");
    }
}

#[test]
fn the_kernel_must_forward_and_filter_bridged_traffic() {
    let mut node = flannel_node();
    node.write("/proc/sys/net/ipv4/ip_forward", "0");
    node.delete("/proc/sys/net/bridge/bridge-nf-call-iptables");
    let findings = expect![[r#"
        error forwarding-off: net.ipv4.ip_forward is 0, so the node does not forward the
            pods' traffic
          $ echo 1 >/proc/sys/net/ipv4/ip_forward  # and keep that in /etc/sysctl.d
        error bridge-netfilter-off: br_netfilter is not loaded, so Services time out
            between pods of this node, and a recent flanneld does not start
          $ modprobe br_netfilter  # and name it in /etc/modules-load.d
    "#]];
    assert_findings(&node, &findings);
}

#[test]
fn flannel_needs_its_subnet_file() {
    let mut node = flannel_node();
    node.delete(SUBNET_FILE);
    let findings = expect![[r#"
        error subnet-file-missing: /run/flannel/subnet.env is missing, so flannel fails
            every new pod; likely causes: flanneld is not running on this node, the Node has no
            podCIDR (kubeadm's --pod-network-cidr), that range is outside flannel's Network, or
            br_netfilter is not loaded
          $ kubectl -n kube-flannel logs -l app=flannel -c kube-flannel --prefix  #
            flanneld writes the file once it runs
    "#]];
    assert_findings(&node, &findings);
}

#[test]
fn the_bridge_must_follow_a_new_subnet_and_so_must_the_tunnel() {
    let mut node = flannel_node();
    node.write(SUBNET_FILE, &SUBNET.replace("10.244.1.1", "10.244.7.1"));
    let findings = expect![[r#"
        error bridge-clash: the bridge cni0 has the address 10.244.1.1/24, and pods need it
            to have 10.244.7.1/24, by /etc/cni/net.d/10-ours.conflist
          $ ip -4 address flush dev cni0 && ip address replace 10.244.7.1/24 dev cni0  #
            then recreate the pods that have addresses in 10.244.1.0/24
        error tunnel-range: flannel.1 has the address 10.244.1.0/32, which is outside this
            node's subnet 10.244.7.0/24
          $ ip address add 10.244.7.0/32 dev flannel.1 && ip address del 10.244.1.0/32 dev
            flannel.1  # and then: kubectl -n kube-flannel delete pod -l app=flannel
            --field-selector spec.nodeName="$(hostname)"
    "#]];
    assert_findings(&node, &findings);
}

#[test]
fn the_pods_packets_must_fit_the_tunnel() {
    let mut node = flannel_node();
    node.write(SUBNET_FILE, &SUBNET.replace("1450", "1500"));
    let findings = expect![[r#"
        error mtu-too-large: pods have an MTU of 1500, and flannel.1 over eth0 carries only
            1450, so large packets vanish
          $ old="$(mktemp /run/flannel/subnet.env.old.XXXXXX)" && cp -p
            /run/flannel/subnet.env "$old" && sed 's/^FLANNEL_MTU=.*/FLANNEL_MTU=1450/' "$old"
            >/run/flannel/subnet.env && ip link set flannel.1 mtu 1450  # then recreate the
            pods; flanneld comes to the same figure at its next start, unless you have set
            "MTU" under "Backend" in flannel's net-conf.json
    "#]];
    assert_findings(&node, &findings);
}

#[test]
fn a_trial_pod_finds_what_no_check_knows_of() {
    let mut node = flannel_node();
    node.verdict = Some(Verdict::failed("ADD failed"));
    let findings = expect![[r#"
        error trial-failed: /etc/cni/net.d/10-ours.conflist gives a trial pod no network:
            ADD failed
          $ cat /etc/cni/net.d/10-ours.conflist  # correct it where it comes from
    "#]];
    assert_findings(&node, &findings);
}

#[test]
fn an_ipip_peer_that_is_silent() {
    let mut node = node_with_peer("flannel.ipip", "ipip");
    node.reach = Some(Reachability {
        node: true,
        ..Reachability::default()
    });
    let findings = expect![[r#"
        error peer-unreachable: the pod range of 1 of 1 peers does not answer through
            flannel.ipip, although the node's own address answers: 10.244.2.0/24 on 192.0.2.3
          $ ip -d link show flannel.ipip  # only a person can mend this: every firewall
            between the nodes must pass IP protocol 4; every peer is lost, so begin with this
            node: its latest rollout, and any tc filter that a former network has left
    "#]];
    assert_findings(&node, &findings);
}

#[test]
fn the_mtu_of_wireguard_and_ipip_is_held_against_the_tunnel_and_not_the_uplink() {
    for (name, kind) in [("flannel-wg", "wireguard"), ("flannel.ipip", "ipip")] {
        let with_mtus = |uplink: u32, tunnel: u32| {
            let mut node = node_with_peer(name, kind);
            for link in &mut node.network.links {
                link.mtu = if link.name == "eth0" { uplink } else { tunnel };
            }
            node
        };
        // flanneld may use a wider link than that of the default route.
        assert_healthy(&with_mtus(1400, 1450));
        assert_healthy(&with_mtus(1470, 1450));

        let findings = report_for(&with_mtus(9000, 1420), Effort::Full).findings;
        let expected = format!("{name} carries only 1420");
        assert!(
            findings
                .iter()
                .any(|finding| finding.evidence.contains(&expected))
        );
    }
}

#[test]
fn wireguards_peers_are_not_checked() {
    let mut node = node_with_peer("flannel-wg", "wireguard");
    node.peer_tables.routes.clear();
    assert_healthy(&node);
    assert_eq!(
        report_for(&node, Effort::Full).not_checked,
        [
            "traffic to other nodes: the routes do not show WireGuard's peers",
            NO_POD
        ]
    );
}
