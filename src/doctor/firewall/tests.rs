//! Tests what each flow meets in rules that are written by hand. The black-box suite has real ones.

use expect_test::{Expect, expect};
use serde_json::{Value, json};

use super::flow::{FlowDirection, TrafficFlow, Tunnel};
use super::packets::{FlowEvidence, FlowPacket, packets_of};
use super::ruleset::{self, Firewall, FirewallTable};
use super::{KUBE_MARKS, describe_drop, remedy, walk};
use crate::sys::Family;

const DOCKER: &str = "-P FORWARD DROP\n-N DOCKER-USER\n-A FORWARD -j DOCKER-USER\n\
    -A DOCKER-USER -j RETURN\n\
    -A FORWARD -o docker0 -m conntrack --ctstate RELATED,ESTABLISHED -j ACCEPT\n\
    -A FORWARD -i docker0 ! -o docker0 -j ACCEPT";

fn flow(direction: FlowDirection) -> TrafficFlow {
    TrafficFlow {
        pod: "10.244.1.2".parse().unwrap(),
        subnet: "10.244.1.0/24".parse().unwrap(),
        cluster: "10.244.0.0/16".parse().unwrap(),
        pod_link: "cni0".into(),
        direction,
    }
}

fn to_peer() -> TrafficFlow {
    flow(FlowDirection::ToPeer {
        address: "10.244.2.2".parse().unwrap(),
        link: "flannel.1".into(),
    })
}

fn through(tunnel: Tunnel) -> TrafficFlow {
    flow(FlowDirection::Tunnel {
        tunnel,
        local: "192.0.2.10".parse().unwrap(),
        peer: "192.0.2.11".parse().unwrap(),
        link: "eth0".into(),
    })
}

fn filter(rules: &str) -> FirewallTable {
    let policies = "-P INPUT ACCEPT\n-P FORWARD ACCEPT\n-P OUTPUT ACCEPT";
    ruleset::parse_iptables("iptables", "filter", &format!("{policies}\n{rules}"))
}

/// Returns an nft table with the set `@lan`, and a forward chain with one rule for each list of
/// statements.
fn office(policy: &str, rules: &[Value]) -> FirewallTable {
    let mut items = vec![
        json!({"set": {"name": "lan", "elem": [{"prefix": {"addr": "10.0.0.0", "len": 8}}]}}),
        json!({"set": {"name": "terse"}}),
        json!({"chain": {"name": "pass", "type": "filter", "hook": "forward", "prio": 0, "policy": policy}}),
    ];
    for (handle, statements) in rules.iter().enumerate() {
        items.push(json!({"rule": {"chain": "pass", "handle": handle + 10, "expr": statements}}));
    }
    let listing = json!({"nftables": items}).to_string();
    ruleset::parse_nft(Family::Ipv4, "inet", "office", &listing).unwrap()
}

/// Returns, for each packet of the flow, the rule and the remedy of each sure drop.
fn drops(tables: &[FirewallTable], flow: &TrafficFlow, basis: FlowEvidence) -> Vec<Vec<String>> {
    let firewall = Firewall {
        tables: tables.into(),
        ..Firewall::default()
    };
    let marks = if basis == FlowEvidence::Measured {
        0
    } else {
        !KUBE_MARKS
    };
    let drops_of_packet = |flow_packet: &FlowPacket| {
        let mut chain_results = walk::walk_packet(&firewall, &flow_packet.packet, marks);
        chain_results.retain(|chain_result| chain_result.drops() && chain_result.doubt.is_none());
        let describe = |chain_result| {
            format!(
                "{}\n$ {}",
                describe_drop(chain_result),
                remedy::allow_remedy(chain_result, &flow_packet.opening, Family::Ipv4)
            )
        };
        chain_results.iter().map(describe).collect()
    };
    packets_of(flow, basis)
        .iter()
        .map(drops_of_packet)
        .collect()
}

/// Returns whether the first packet passes, and whether the answer does.
fn passes(table: FirewallTable, flow: &TrafficFlow, basis: FlowEvidence) -> Vec<bool> {
    drops(&[table], flow, basis)
        .iter()
        .map(Vec::is_empty)
        .collect()
}

/// Compares the drops of the flow's first packet, and their remedies, with the `expected` text.
fn assert_drops(tables: &[FirewallTable], flow: &TrafficFlow, expected: &Expect) {
    let first = drops(tables, flow, FlowEvidence::Measured).remove(0);
    expected.assert_eq(&crate::tests::wrap(&first.join("\n")));
}

#[test]
fn without_a_measurement_only_a_certain_drop_is_one() {
    for (rules, expected) in [
        ("-A FORWARD -p udp -j DROP", [true, true]),
        ("-A FORWARD -p tcp -m tcp --dport 25 -j DROP", [true, true]),
        ("-A FORWARD -s 10.244.1.2/32 -j DROP", [true, true]),
        ("-A FORWARD -d 198.51.100.0/24 -j DROP", [true, true]),
        (
            "-A FORWARD -m conntrack --ctstate INVALID -j DROP",
            [true, true],
        ),
        (
            "-A FORWARD -m mark --mark 0x8000/0x8000 -j DROP",
            [true, true],
        ),
        (
            "-A FORWARD -m set --match-set bad src -j DROP",
            [true, true],
        ),
        ("-A FORWARD -j NFQUEUE\n-A FORWARD -j DROP", [true, true]),
        (
            "-A FORWARD -j X\n-A X -p tcp -j RETURN\n-A X -j DROP",
            [true, true],
        ),
        (
            "-A FORWARD -j X\n-A X -j X\n-A X -j X\n-P FORWARD DROP",
            [true, true],
        ),
        ("-A FORWARD -g X\n-N X\n-A FORWARD -j DROP", [true, true]),
        ("-A FORWARD -i cni0 ! -o cni0 -j DROP", [false, true]),
        ("-A FORWARD -j REJECT\n-A FORWARD -j ACCEPT", [false, false]),
    ] {
        assert_eq!(
            passes(filter(rules), &to_peer(), FlowEvidence::RulesOnly),
            expected,
            "{rules}"
        );
    }
}

#[test]
fn only_a_rule_for_the_pods_ordinary_traffic_accepts_it() {
    for (conditions, expected) in [
        (
            r#"-m comment --comment "a \" -s b" -s 10.244.0.0/16"#,
            [true, true],
        ),
        ("-m mark --mark 0x20000/0x20000", [true, true]),
        ("-i cni+", [true, false]),
        ("-s 10.244.1.0/24", [true, false]),
        ("-m conntrack --ctstate RELATED,ESTABLISHED", [false, true]),
        ("-m mark --mark 0x4000/0x4000", [false, false]),
        ("-s 10.9.0.0/16", [false, false]),
        ("-o virbr0", [false, false]),
        ("-p icmp -m icmp --icmp-type 3", [false, false]),
        ("-p tcp -m multiport --dports 80,443", [false, false]),
    ] {
        let rules = format!("{DOCKER}\n-N X\n-A FORWARD -j X\n-A X {conditions} -j ACCEPT");
        assert_eq!(
            passes(filter(&rules), &to_peer(), FlowEvidence::RulesOnly),
            expected,
            "{conditions}"
        );
    }
}

#[test]
fn a_measured_packet_has_only_the_marks_that_rules_give_it() {
    let rules = "-P FORWARD DROP\n-A FORWARD -i cni0 -j MARK --set-xmark 0x40000/0xff0000\n\
        -A FORWARD -m mark --mark 0x40000/0xff0000 -j ACCEPT";
    assert_eq!(
        passes(filter(rules), &to_peer(), FlowEvidence::Measured),
        [true, false]
    );
}

#[test]
fn a_tunnel_needs_its_own_port_or_protocol() {
    let rules = "-P INPUT DROP\n-A INPUT -m state --state ESTABLISHED -j ACCEPT\n\
        -A INPUT -p udp -m udp --dport 8472 -j ACCEPT\n-A OUTPUT -p ipencap -j DROP";
    for (tunnel, basis, expected) in [
        (
            Tunnel::Vxlan { port: 8472 },
            FlowEvidence::Measured,
            [true, true],
        ),
        (
            Tunnel::Vxlan { port: 4789 },
            FlowEvidence::RulesOnly,
            [false, true],
        ),
        (Tunnel::Ipip, FlowEvidence::RulesOnly, [true, false]),
        (Tunnel::Ipip, FlowEvidence::Measured, [false, false]),
    ] {
        assert_eq!(
            passes(filter(rules), &through(tunnel), basis),
            expected,
            "{tunnel}"
        );
    }
}

#[test]
fn nftables_sets_maps_and_families_count() {
    let field = |protocol, field| json!({"payload": {"protocol": protocol, "field": field}});
    let when = |left: Value, op, right: Value| json!([{"match": {"op": op, "left": left, "right": right}}, {"accept": null}]);
    let by_state = json!({"key": {"ct": {"key": "state"}}, "data": {"set": [["established", {"accept": null}]]}});
    let pair = json!({"concat": [{"meta": {"key": "iifname"}}, field("ip", "daddr")]});
    let pairs = json!({"set": [{"concat": ["cni0", {"range": ["10.244.2.1", "10.244.2.9"]}]}]});
    for (rule, expected) in [
        (
            when(field("ip", "saddr"), "==", json!("@lan")),
            [true, true],
        ),
        (
            when(field("ip", "saddr"), "!=", json!("@lan")),
            [false, false],
        ),
        (
            when(field("ip", "saddr"), "!=", json!("@terse")),
            [true, true],
        ),
        (
            when(field("ip6", "saddr"), "!=", json!("fd00::1")),
            [false, false],
        ),
        (when(field("tcp", "dport"), "!=", json!(22)), [false, false]),
        (when(pair, "==", pairs), [true, false]),
        (json!([{"vmap": by_state}]), [false, true]),
    ] {
        let table = office("drop", std::slice::from_ref(&rule));
        assert_eq!(
            passes(table, &to_peer(), FlowEvidence::Measured),
            expected,
            "{rule}"
        );
    }
}

#[test]
fn each_chain_that_drops_gets_a_rule_just_ahead_of_the_drop() {
    let tables = [
        filter("-N POLICIES\n-A FORWARD -j POLICIES\n-A FORWARD -j REJECT"),
        office("accept", &[json!([{"reject": null}])]),
        ruleset::parse_iptables(
            "iptables-legacy",
            "raw",
            "*raw\n:PREROUTING DROP [0:0]\nCOMMIT",
        ),
    ];
    assert_drops(
        &tables,
        &to_peer(),
        &expect![[r#"
        `-P PREROUTING DROP` in the raw table of iptables-legacy
        $ iptables-legacy -t raw -A PREROUTING -s 10.244.0.0/16 -j ACCEPT &&
            iptables-legacy -t raw -A PREROUTING -d 10.244.0.0/16 -j ACCEPT  # and keep that in
            your firewall
        `-A FORWARD -j REJECT` in iptables
        $ iptables -I FORWARD 2 -s 10.244.0.0/16 -j ACCEPT && iptables -I FORWARD 2 -d
            10.244.0.0/16 -j ACCEPT  # and keep that in your firewall
        the rule with handle 10 of the chain pass in nft's table inet office
        $ nft insert rule inet office pass position 10 ip saddr 10.244.0.0/16 accept && nft
            insert rule inet office pass position 10 ip daddr 10.244.0.0/16 accept  # and keep
            that in the file that loads the table
    "#]],
    );
}

#[test]
fn a_manager_gets_its_own_command_where_that_comes_first() {
    let ufw = "-P INPUT DROP\n-A INPUT -j ufw-before-input\n\
        -A ufw-before-input -j ufw-user-input\n-N ufw-user-input";
    let firewalld = "-A INPUT -j INPUT_ZONES\n-A INPUT_ZONES -g IN_work\n-A IN_work -j REJECT";
    let tables = [
        filter(ufw),
        filter(&format!("{ufw}\n-A ufw-user-input -p udp -j DROP")),
        filter(&format!("-A INPUT -p udp -j DROP\n{ufw}")),
        filter(firewalld),
    ];
    assert_drops(
        &tables,
        &through(Tunnel::Vxlan { port: 8472 }),
        &expect![[r#"
            `-P INPUT DROP` in iptables
            $ ufw allow in on eth0 to any port 8472 proto udp
            `-A ufw-user-input -p udp -j DROP` in iptables
            $ ufw prepend allow in on eth0 to any port 8472 proto udp
            `-A INPUT -p udp -j DROP` in iptables
            $ iptables -I INPUT 1 -i eth0 -p udp --dport 8472 -j ACCEPT  # and keep that in
                your firewall
            `-A IN_work -j REJECT` in iptables
            $ firewall-cmd --zone=work --add-port=8472/udp && firewall-cmd --permanent
                --zone=work --add-port=8472/udp
        "#]],
    );
}
