//! Tests of Services and DNS, with the real kube-proxy in both modes and real firewalls. Each result
//! is compared with real requests from a pod.

use serde_json::json;

use crate::support::cluster::*;
use crate::support::live::{flannel, net};
use crate::support::services::*;
use crate::support::*;

/// The API runs on node 0, which has the pod `web`. The DNS is the pod `coredns` on node 1.
const API_SERVER: &str = "192.0.2.10:6443";
const DNS_SERVER: &str = "10.244.2.2:53";

struct Scene {
    /// The API's and the DNS's.
    servers: Vec<Daemon>,
    cluster: Cluster,
    mode: Mode,
}

impl Scene {
    fn new(mode: Mode) -> Self {
        let cluster = Cluster::new(2, VXLAN, IPV4);
        cluster[0].add_pod("web");
        cluster[1].add_pod("coredns");
        let servers = vec![
            serve_http(&cluster[0].network_path(), 6443),
            serve_dns(&pod(&cluster[1], "coredns"), Some(API)),
        ];
        let scene = Self {
            servers,
            cluster,
            mode,
        };
        tell_kubelet(&scene.cluster[0], "10.96.0.10");
        scene.has(&[api(&[API_SERVER]), dns(&[DNS_SERVER])]);
        eventually("both Services answer", || scene.works());
        scene
    }

    fn has(&self, services: &[Service]) {
        run_kube_proxy(&self.cluster[0], self.mode, services);
    }

    fn web_reaches(&self, server: &str) -> bool {
        answers(&pod(&self.cluster[0], "web"), server)
    }

    fn works(&self) -> bool {
        self.web_reaches(API) && self.web_reaches(DNS)
    }

    #[track_caller]
    fn finds(&self, codes: &[&str]) -> Ran {
        let ran = self.cluster[0].run("doctor");
        assert_eq!(
            ran.each("findings", "code"),
            codes,
            "{:?}: {}",
            self.mode,
            ran.stdout
        );
        ran
    }

    /// Runs the remedies as printed. Then both Services must work, and `doctor` must say so.
    #[track_caller]
    fn is_cured(&self, ran: &Ran) {
        for remedy in ran.each("findings", "remedy") {
            if !remedy.starts_with("cni-installer doctor") {
                self.cluster[0].sh(remedy);
            }
        }
        eventually("both Services answer", || self.works());
        self.finds(&[])
            .says("the API's Service\",")
            .says("the cluster's DNS\"");
    }

    /// Counts the packets that get to the gateway for an address in `range`, while `work` runs.
    fn packets_for(&self, range: &str, work: impl FnOnce()) -> u32 {
        sh(&format!(
            "iptables -t raw -F; iptables -t raw -A PREROUTING -d {range}"
        ));
        work();
        sh("iptables -t raw -nvxL PREROUTING | awk 'NR > 2 { print $1 }'")
            .trim()
            .parse()
            .unwrap()
    }
}

#[test]
#[ignore = "needs root and .ci/install"]
fn a_failing_service_is_traced_to_its_rule_or_its_endpoint() {
    for mode in MODES {
        let mut scene = Scene::new(mode);
        scene
            .finds(&[])
            .says("the API's Service\",")
            .says("the cluster's DNS\"");

        scene.has(&[api(&[]), dns(&[])]);
        assert!(!scene.web_reaches(API));
        scene
            .finds(&["service-unreachable", "dns-unreachable"])
            .says("has no ready endpoint");

        scene.has(&[api(&[API_SERVER, "192.0.2.11:6443"]), dns(&[DNS_SERVER])]);
        eventually("a call fails", || !scene.web_reaches(API));
        assert!(scene.web_reaches(DNS));
        scene
            .finds(&["service-unreachable"])
            .says("192.0.2.11:6443 refuses them, and this node cannot reach it either");

        scene.has(&[dns(&[DNS_SERVER])]);
        assert!(!scene.web_reaches(API));
        scene
            .finds(&["service-unreachable"])
            .says("10.96.0.1:443 fail: kube-proxy has no rule that leads there");

        scene.has(&[api(&[API_SERVER]), dns(&[DNS_SERVER])]);
        scene.servers.pop();
        let _refusing = serve_dns(&pod(&scene.cluster[1], "coredns"), None);
        assert!(!scene.web_reaches(DNS));
        scene
            .finds(&["dns-unreachable"])
            .says("is reached, but answers REFUSED");
    }
}

#[test]
#[ignore = "needs root and .ci/install"]
fn a_node_without_rules_is_named_and_nothing_gets_past_its_gateway() {
    let scene = Scene::new(Mode::Iptables);
    let node = &scene.cluster[0];
    node.net("iptables -t nat -F KUBE-SERVICES");
    sh(
        "ip link add onwards up type bridge; ip route add default dev onwards; iptables -A FORWARD -o onwards",
    );
    scene
        .finds(&["service-unreachable"])
        .says("kube-proxy has no rules on this node");
    assert_eq!(
        sh("iptables -nvxL FORWARD | awk 'NR > 2 { print $1 }'").trim(),
        "0"
    );
    assert!(!scene.works());

    // A stand-in for a program that does kube-proxy's job in eBPF, and then one with rules of its own.
    node.net("ip link add cilium_host up type bridge");
    scene
        .finds(&[])
        .says("the link cilium_host suggests that another program");
    node.net(&format!(
        "ip link del cilium_host; iptables -t nat -A PREROUTING -d 10.96.0.10 -p udp -j DNAT --to {DNS_SERVER}
         iptables -t nat -A PREROUTING -d 10.96.0.1 -p tcp -j DNAT --to {API_SERVER}"
    ));
    assert!(scene.works());
    scene.finds(&[]).says("the API's Service\",");
}

#[test]
#[ignore = "needs root and .ci/install"]
fn the_dns_is_the_one_that_pods_are_given() {
    let scene = Scene::new(Mode::Nftables);
    let node = &scene.cluster[0];
    tell_kubelet(node, "10.43.0.10");
    scene
        .finds(&["dns-unreachable"])
        .says("the Service kube-system/kube-dns is at 10.96.0.10");

    tell_kubelet(node, "203.0.113.53");
    let sent = scene.packets_for("203.0.113.53", || {
        scene
            .finds(&[])
            .says("203.0.113.53, which is outside the cluster");
    });
    assert_eq!(sent, 0);

    node.sh(r"dir=/var/lib/containerd/io.containerd.grpc.v1.cri/sandboxes/$(jq -r .containerId /var/lib/cni/results/*)
        mkdir -p $dir; printf 'search svc.other.example\nnameserver 10.96.0.10\n' >$dir/resolv.conf");
    scene
        .finds(&["dns-unreachable"])
        .says("NXDOMAIN for kubernetes.default.svc.other.example");

    node.sh("rm -r /var/lib/containerd /var/lib/kubelet/config.yaml");
    scene.finds(&[]).says("the cluster's DNS\"");

    tell_kubelet(node, "10.96.0.10");
    scene.has(&[api(&[API_SERVER])]);
    scene.finds(&[]).says("may not be deployed yet");
}

#[test]
#[ignore = "needs root and .ci/install"]
fn firewalls_that_let_pings_in_but_not_the_api_are_opened() {
    let stock_rules = "iptables -A INPUT -m state --state RELATED,ESTABLISHED -j ACCEPT
        iptables -A INPUT -p icmp -j ACCEPT; iptables -A INPUT -i lo -j ACCEPT
        iptables -A INPUT -j REJECT --reject-with icmp-host-prohibited";
    let cases = MODES.map(|mode| ["stock", "ufw", "firewalld"].map(|firewall| (mode, firewall)));
    in_parallel(&cases.concat(), |&(mode, firewall)| {
        let scene = Scene::new(mode);
        let node = &scene.cluster[0];
        let mut _daemon = None;
        match firewall {
            "stock" => drop(node.net(stock_rules)),
            "ufw" => firewalls::enable_ufw(node),
            _ => {
                // It flushes iptables, and flanneld and kube-proxy would write their rules again.
                let rules = "/tmp/nat";
                node.sh(&format!("iptables-save -t nat >{rules}"));
                _daemon = Some(firewalls::start_firewalld(node));
                node.sh(&format!("iptables-restore <{rules}"));
            }
        }
        // firewalld lets in whatever NAT has redirected, but not the tunnel to the DNS.
        assert_eq!(
            (scene.web_reaches(API), scene.web_reaches(DNS)),
            (firewall == "firewalld", false)
        );
        let ran = node.run("doctor").exits(3);
        assert_eq!(
            ran.stdout
                .contains("10.96.0.1:443 fail: this node's firewall"),
            firewall != "firewalld"
        );
        scene.is_cured(&ran);
        assert!(
            answers(&pod(&scene.cluster[1], "coredns"), API_SERVER),
            "{firewall}: {}",
            ran.stdout
        );
    });
}

#[test]
#[ignore = "needs root and .ci/install"]
fn a_remedy_opens_no_more_than_the_service_if_pods_are_kept_off_the_lan() {
    let scene = Scene::new(Mode::Iptables);
    let node = &scene.cluster[0];
    let _servers = [6443, 80].map(|port| serve_http(&scene.cluster[1].network_path(), port));
    scene.has(&[api(&["192.0.2.11:6443"]), dns(&[DNS_SERVER])]);
    node.net("iptables -I FORWARD -s 10.244.0.0/16 -d 192.0.2.0/24 -j DROP");
    assert!(!scene.web_reaches(API));
    let ran = scene
        .finds(&["forward-dropped", "service-unreachable"])
        .says("seems to be on purpose");
    scene.is_cured(&ran);
    assert!(!scene.web_reaches("192.0.2.11:80"));
}

#[test]
#[ignore = "needs root and .ci/install"]
fn a_rule_that_closes_ports_is_opened_for_one_port_at_most() {
    let scene = Scene::new(Mode::Iptables);
    let node = &scene.cluster[0];
    let _etcd = serve_http(&node.network_path(), 2379);
    node.net("iptables -A INPUT ! -s 192.0.2.0/24 -p tcp -m multiport --dports 2379,6443 -j DROP");
    scene.is_cured(&scene.finds(&["input-dropped", "service-unreachable"]));
    assert!(!scene.web_reaches("192.0.2.10:2379"));

    node.net("iptables -I INPUT -s 10.244.0.0/16 -p tcp --dport 6443 -j REJECT");
    scene
        .finds(&["input-dropped", "service-unreachable"])
        .says("only a person can allow this");
    node.net("iptables -R INPUT 1 -s 10.244.1.2 -p tcp --dport 6443 -j REJECT");
    scene
        .finds(&[])
        .says("a network policy decides on the calls from default/web");
}

#[test]
#[ignore = "needs root and .ci/install"]
fn rules_ahead_of_nat_are_named_and_rules_inside_a_pod_prove_nothing() {
    let scene = Scene::new(Mode::Nftables);
    let node = &scene.cluster[0];
    node.net("iptables -t raw -A PREROUTING -d 10.96.0.10 -j NOTRACK");
    assert!(!scene.web_reaches(DNS));
    scene
        .finds(&["dns-unreachable"])
        .says("NOTRACK` in the raw table of iptables keeps them");
    node.net("iptables -t raw -F");

    let _proxy = serve_http(&pod(node, "web"), 15001);
    for rule in [
        "-A OUTPUT -p tcp -j DROP",
        "-F; iptables -t nat -A OUTPUT -p tcp -j REDIRECT --to-ports 15001",
    ] {
        node.sh(&format!(
            "nsenter --net=/run/netns/web sh -c 'iptables {rule}'"
        ));
        let ran = scene.finds(&[]).says("have firewall rules of their own");
        assert!(!ran.json["measured"].to_string().contains("API"));
    }
}

#[test]
#[ignore = "needs root and .ci/install"]
fn a_pod_must_reach_itself_through_a_service() {
    for mode in MODES {
        let scene = Scene::new(mode);
        let (node, own) = (&scene.cluster[0], "10.96.0.80:80");
        let _server = serve_http(&pod(node, "web"), 80);
        node.sh("bridge link set dev $(ls /sys/class/net/cni0/brif) hairpin off");
        scene.finds(&[]).says("hairpin mode is off for default/web");

        scene.has(&[
            api(&[API_SERVER]),
            dns(&[DNS_SERVER]),
            service("default/web", own, &["10.244.1.2:80"]),
        ]);
        assert!(!scene.web_reaches(own));
        scene.is_cured(
            &scene
                .finds(&["service-unreachable"])
                .says("hairpin mode is off"),
        );
        assert!(scene.web_reaches(own));
    }
}

#[test]
#[ignore = "needs root and .ci/install"]
fn pods_and_the_node_need_a_route_to_the_services() {
    let scene = Scene::new(Mode::Iptables);
    let node = &scene.cluster[0];
    node.net("ip route del default");
    assert!(scene.works() && !answers(&node.network_path(), API));
    scene.is_cured(
        &scene
            .finds(&["service-unreachable"])
            .says("the node has no route to the Services' range"),
    );
    assert!(answers(&node.network_path(), API));

    node.sh("pod del web");
    put(
        node.node.conf(OURS),
        net(&[flannel(json!({"isDefaultGateway": false}))]),
    );
    node.sh("pod add web");
    assert!(!scene.works());
    scene
        .finds(&["service-unreachable", "dns-unreachable"])
        .says("the pods have no route to the Services' range");
}

#[test]
#[ignore = "needs root and .ci/install"]
fn rules_that_a_former_kube_proxy_left_in_the_other_iptables_are_named() {
    let scene = Scene::new(Mode::Iptables);
    scene.cluster[0]
        .net("iptables-save -t nat | sed s/10.244.2.2/10.244.2.99/ | iptables-legacy-restore");
    assert!(!scene.web_reaches(DNS));
    scene
        .finds(&["dns-unreachable"])
        .says("that rule is in the nat table of iptables-legacy");
}

#[test]
#[ignore = "needs root and .ci/install"]
fn services_in_ipv6_are_called_too() {
    for mode in MODES {
        let cluster = Cluster::new(1, VXLAN, DUAL_STACK);
        let (node, address) = (&cluster[0], "[fd00:96::1]:443");
        node.add_pod("web");
        let server = serve_http(&node.network_path(), 6443);
        run_kube_proxy(
            node,
            mode,
            &[service(
                "default/kubernetes",
                address,
                &["[2001:db8::10]:6443"],
            )],
        );
        eventually("it answers", || answers(&pod(node, "web"), address));
        node.run("doctor").ok().says("the API's Service\"\n");

        drop(server);
        node.run("doctor")
            .exits(3)
            .says("its endpoint [2001:db8::10]:6443 refuses them");
    }
}

/// This kernel has no nft queue. A drop stands in for the verdict of kube-network-policies' program.
#[test]
#[ignore = "needs root and .ci/install"]
fn pods_under_a_default_deny_policy_are_no_error() {
    let scene = Scene::new(Mode::Nftables);
    scene.cluster[0].sh("nft -f - <<END
table inet kube-network-policies {
  set podips-v4 { type ipv4_addr; elements = { 10.244.1.2 }; }
  chain postrouting {
    type filter hook postrouting priority 95
    meta skuid 0 accept
    ct state established,related accept
    ip saddr @podips-v4 drop
    ip daddr @podips-v4 drop
  }
}
END");
    assert!(!scene.web_reaches(DNS));
    scene
        .finds(&[])
        .says("a network policy (kube-network-policies)");
}
