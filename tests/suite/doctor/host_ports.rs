//! Tests of host ports, with the real portmap. Each result is compared with a real connection from
//! outside the node.

use serde_json::json;

use crate::support::cluster::*;
use crate::support::live::{flannel, net, portmap};
use crate::support::services::*;
use crate::support::*;

/// Returns a node whose config has portmap, or lacks it.
fn lone_node(has_portmap: bool) -> Cluster {
    let cluster = Cluster::new(1, VXLAN, IPV4);
    if has_portmap {
        put(
            cluster[0].node.conf(OURS),
            net(&[flannel(json!({})), portmap(json!({}))]),
        );
    }
    cluster
}

fn start_web(node: &Member) -> Daemon {
    node.keep_namespace("run/netns/web");
    node.sh(&add_with_host_port("web"));
    serve_http(&pod(node, "web"), 80)
}

/// The calling thread is on the switch.
fn is_open() -> bool {
    answers("/proc/thread-self/ns/net", "192.0.2.10:8080")
}

#[track_caller]
fn is_cured(node: &Member, codes: &[&str]) {
    assert!(!is_open());
    let ran = node.run("doctor");
    assert_eq!(ran.each("findings", "code"), codes, "{}", ran.stdout);
    node.sh(ran.each("findings", "remedy")[0]);
    eventually("the port is open", is_open);
    node.run("doctor").ok();
}

#[test]
#[ignore = "needs root and .ci/install"]
fn rules_of_pods_that_are_gone_are_deleted_and_no_others() {
    let cluster = lone_node(true);
    let node = &cluster[0];
    for name in ["gone1", "gone2"] {
        node.sh(&format!(
            "{}; rm /var/lib/cni/results/*",
            add_with_host_port(name)
        ));
    }
    let _server = start_web(node);
    is_cured(node, &["host-port-broken"]);

    node.net(r#"iptables -t nat -I PREROUTING -p tcp --dport 8080 -m comment --comment "a \"b\" \\ \$(c)" -j DNAT --to 10.244.1.99:80"#);
    is_cured(node, &["host-port-broken"]);

    firewalls::install(node);
    node.sh("nft add table ip old; nft add chain ip old in '{ type nat hook prerouting priority -110; }'
             nft add rule ip old in tcp dport 8080 dnat to 10.244.1.99:80");
    is_cured(node, &["host-port-broken"]);

    // A container of Docker's, and a running pod.
    for server in ["172.17.0.2:80", "10.244.1.4:81"] {
        node.net(&format!(
            "iptables -t nat -I PREROUTING -p tcp --dport 8080 -j DNAT --to {server}"
        ));
        node.run("doctor")
            .exits(3)
            .says("only a person can choose which of the two keeps the port");
        node.net("iptables -t nat -D PREROUTING 1");
    }
}

#[test]
#[ignore = "needs root and .ci/install"]
fn a_rule_that_runs_before_portmaps_is_named() {
    let cluster = lone_node(true);
    let node = &cluster[0];
    let _server = start_web(node);
    for (table, action) in [("raw", "DROP"), ("raw", "NOTRACK"), ("nat", "ACCEPT")] {
        node.net(&format!(
            "iptables -t {table} -I PREROUTING -i up0 -p tcp -j {action}"
        ));
        assert!(!is_open());
        node.run("doctor")
            .exits(3)
            .says(&format!("{action}` in the {table} table of iptables stops"));
        node.net(&format!("iptables -t {table} -D PREROUTING 1"));
    }
}

#[test]
#[ignore = "needs root and .ci/install"]
fn a_port_without_a_rule_is_traced_to_the_config_or_to_a_flush() {
    for (has_portmap, cause) in [
        (false, "config has no portmap"),
        (true, "portmap's rules are gone"),
    ] {
        let cluster = lone_node(has_portmap);
        let _server = start_web(&cluster[0]);
        cluster[0].net("iptables -t nat -F PREROUTING");
        assert!(!is_open());
        let ran = cluster[0].run("doctor").exits(3).says(cause);
        assert_eq!(ran.each("findings", "code"), ["host-port-broken"]);
    }
}

#[test]
#[ignore = "needs root and .ci/install"]
fn a_firewall_that_stops_the_port_is_opened_unless_it_singles_out_the_pods() {
    let cluster = lone_node(true);
    let node = &cluster[0];
    let _server = start_web(node);
    firewalls::enable_ufw(node);
    node.sh("ufw route allow from 10.244.0.0/16");
    is_cured(node, &["forward-dropped", "host-port-broken"]);

    node.sh("ufw route prepend deny in on up0 to 10.244.0.0/16");
    assert!(!is_open());
    node.run("doctor").ok().says("seems to be on purpose");
}
