//! Real firewalls on a cluster of namespaces: pods lose their traffic, `doctor` names every cause,
//! its remedies are run as printed, and the traffic is back.

use serde_json::json;

use crate::support::cluster::Family::{V4, V6};
use crate::support::cluster::*;
use crate::support::live::{flannel, net, portmap};
use crate::support::*;

const IN_POD: &str = "nsenter --net=/run/netns/first";
const OFFICE: &str = "nft -f - <<END
table inet office {
  set staff { type ipv4_addr; flags interval; elements = { 172.16.0.0/12 }; }
  chain known { ip saddr @staff accept; }
  chain pass {
    type filter hook forward priority 10; policy drop;
    ct state vmap { established : accept, invalid : drop }
    jump known
  }
  chain enter { type filter hook input priority 0; udp dport { 53, 8000-9000 } reject; }
}
END";

/// Two nodes with a pod each.
fn with_pods(families: &'static [Family]) -> Cluster {
    let cluster = Cluster::new(2, VXLAN, families);
    cluster[0].add_pod("first");
    cluster[1].add_pod("first");
    cluster
}

/// Whether the first node's pod reaches its gateway, the other pod and the switch, and the other
/// pod reaches it.
fn pods_work(cluster: &Cluster, family: Family) -> bool {
    let ping = |from: usize, address: &str| {
        cluster[from].succeeds(&format!("{IN_POD} ping -q -c 1 -i 0.2 -w 1 {address}"))
    };
    ping(0, &cluster[0].in_range(family, 1))
        && ping(0, &cluster[1].in_range(family, 2))
        && ping(1, &cluster[0].in_range(family, 2))
        && ping(
            0,
            if family == V4 {
                "192.0.2.1"
            } else {
                "2001:db8::1"
            },
        )
}

/// Returns the remedies.
#[track_caller]
fn is_cured(cluster: &Cluster, family: Family, codes: &[&str]) -> String {
    assert!(!pods_work(cluster, family), "nothing is broken");
    let ran = cluster[0].run("doctor").exits(3);
    let findings = ran.each("findings", "code").into_iter();
    let findings = findings.zip(ran.each("findings", "remedy"));
    // The losses themselves have no remedy of their own.
    let causes = findings.filter(|(_, remedy)| !remedy.starts_with("cni-installer doctor"));
    let (mut found, remedies): (Vec<_>, Vec<_>) = causes.unzip();
    found.dedup();
    assert_eq!(found, codes, "{}", ran.stdout);

    let remedies = remedies.join("\n");
    cluster[0].sh(&remedies);
    eventually("the pods work", || pods_work(cluster, family));
    cluster[0].run("doctor").ok();
    remedies
}

#[test]
#[ignore = "needs root and .ci/install"]
fn rejects_in_input_and_forward_are_both_named() {
    for (families, family, tool) in [(IPV4, V4, "iptables-legacy"), (IPV6, V6, "ip6tables")] {
        let cluster = with_pods(families);
        cluster[0].net(&format!(
            "{tool} -A INPUT -j REJECT; {tool} -A FORWARD -j REJECT"
        ));
        is_cured(&cluster, family, &["forward-dropped", "input-dropped"]);
    }
}

#[test]
#[ignore = "needs root and .ci/install"]
fn drops_in_raw_and_mangle_are_named() {
    let cluster = with_pods(IPV4);
    cluster[0].net(
        "iptables -t raw -A PREROUTING -p udp --dport 8472 -j DROP
         iptables-legacy -t mangle -A FORWARD -o up0 -j DROP",
    );
    is_cured(&cluster, V4, &["forward-dropped", "input-dropped"]);
}

#[test]
#[ignore = "needs root and .ci/install"]
fn a_native_table_is_opened_where_it_drops() {
    let cluster = with_pods(IPV4);
    firewalls::install(&cluster[0]);
    cluster[0].sh(OFFICE);
    // A native chain in a table of iptables.
    cluster[0].sh("iptables -A FORWARD -m comment --comment all -j ACCEPT
         nft add chain ip filter mine '{ type filter hook forward priority 5; policy drop; }'");
    is_cured(&cluster, V4, &["forward-dropped", "input-dropped"]);
}

#[test]
#[ignore = "needs root and .ci/install"]
fn ufw_gets_its_own_commands_which_outlast_a_reload() {
    let cluster = with_pods(IPV4);
    firewalls::enable_ufw(&cluster[0]);
    let remedies = is_cured(&cluster, V4, &["forward-dropped", "input-dropped"]);
    assert!(
        remedies.lines().all(|remedy| remedy.starts_with("ufw ")),
        "{remedies}"
    );

    cluster[0].sh("ufw reload");
    cluster[0].run("doctor").ok();
}

#[test]
#[ignore = "needs root and .ci/install"]
fn firewalld_gets_its_own_commands_which_outlast_a_reload() {
    let cluster = with_pods(IPV4);
    let _daemon = firewalls::start_firewalld(&cluster[0]);
    // It flushes iptables at its start and at each reload. flanneld would write its rule again.
    let masquerade = "iptables -t nat -A POSTROUTING -o up0 -j MASQUERADE";
    cluster[0].net(masquerade);
    let remedies = is_cured(&cluster, V4, &["forward-dropped", "input-dropped"]);
    assert!(
        remedies
            .lines()
            .all(|remedy| remedy.starts_with("firewall-cmd ")),
        "{remedies}"
    );

    cluster[0].sh(&format!("firewall-cmd --reload; {masquerade}"));
    eventually("the pods work", || pods_work(&cluster, V4));
}

#[test]
#[ignore = "needs root and .ci/install"]
fn masquerading_comes_back_and_leaves_traffic_between_pods_alone() {
    let cluster = with_pods(IPV4);
    cluster[0].net("iptables -t nat -F");
    cluster[1].net("iptables -A FORWARD -s 10.244.1.0 -j DROP");
    is_cured(&cluster, V4, &["masquerade-missing"]);
}

#[test]
#[ignore = "needs root and .ci/install"]
fn native_masquerading_in_the_table_of_iptables_counts() {
    let cluster = with_pods(IPV4);
    firewalls::install(&cluster[0]);
    cluster[0].sh("iptables -t nat -F; iptables -A FORWARD -o up0 -j DROP
         nft add chain ip nat out '{ type nat hook postrouting priority 100; }'
         nft add rule ip nat out oifname up0 masquerade");
    is_cured(&cluster, V4, &["forward-dropped"]);
}

/// A node with no pod, so only its rules can tell.
fn lone_node() -> Cluster {
    Cluster::new(1, VXLAN, IPV4)
}

#[test]
#[ignore = "needs root and .ci/install"]
fn a_table_that_no_tool_can_read_leaves_the_hook_unchecked() {
    let cluster = lone_node();
    firewalls::install(&cluster[0]);
    cluster[0].sh(&format!("rm /input/firewalls; {OFFICE}"));
    let ran = cluster[0].run("doctor").ok();
    assert!(!ran.json["checked"].to_string().contains("FORWARD"));
    ran.says("for the table inet office, nft is not on the node");
}

#[test]
#[ignore = "needs root and .ci/install"]
fn the_firewall_plugin_hides_no_native_drop() {
    let cluster = lone_node();
    let node = &cluster[0];
    node.sh("ln -s /lab/conda/lib/cni/firewall /opt/cni/bin; iptables -P FORWARD DROP");
    let chain = [flannel(json!({})), json!({"type": "firewall"})];
    put(node.node.conf(OURS), net(&chain));
    node.run("doctor").ok();

    firewalls::install(node);
    node.sh(OFFICE);
    let ran = node.run("doctor").exits(3);
    assert_eq!(ran.each("findings", "code"), ["forward-dropped"]);
    ran.says("table inet office");
}

#[test]
#[ignore = "needs root and .ci/install"]
fn from_a_root_with_no_tools_the_nodes_own_are_run_and_change_nothing() {
    let cluster = lone_node();
    let node = &cluster[0];
    node.net("iptables-legacy -A FORWARD -j REJECT");
    let look = || {
        node.sh("cat /proc/net/ip*_tables_names; iptables-save | sed /^#/d; find /run /etc | sort")
    };
    let before = look();

    // A stand-in for the image: the libraries of this build, and no other program.
    let ran = node.run_as(
        r#"sh -ec 'mkdir -p /tmp/image; mount -t tmpfs image /tmp/image; cd /tmp/image
           mkdir -p host tools proc usr/lib usr/lib64; ln -s usr/lib usr/lib64 .
           mount --rbind / host; mount --bind /usr/lib usr/lib; mount --bind /usr/lib64 usr/lib64
           mount --rbind /tools tools; mount -t proc proc proc; exec chroot . "$@"' image"#,
        "doctor --root /host",
    );
    ran.exits(3).says("in iptables-legacy drops");
    assert_eq!(look(), before);
}

#[test]
#[ignore = "needs root and .ci/install"]
fn a_table_too_long_to_take_in_is_read_chain_by_chain() {
    let cluster = lone_node();
    cluster[0].sh(
        r#"{ echo '*filter'; echo ':SERVICES - [0:0]'; echo '-A FORWARD -j REJECT'
        seq -f '-A SERVICES -m comment --comment %0250g -j RETURN' 16000; echo COMMIT
        } | iptables-restore"#,
    );
    cluster[0]
        .run("doctor")
        .exits(3)
        .says("`-A FORWARD -j REJECT");
}

#[test]
#[ignore = "needs root and .ci/install"]
fn portmap_needs_the_chain_that_its_config_names() {
    let cluster = lone_node();
    let node = &cluster[0];
    let chain = [
        flannel(json!({})),
        portmap(json!({"externalSetMarkChain": "KUBE-MARK-MASQ"})),
    ];
    put(node.node.conf(OURS), net(&chain));
    let start = r#"CAP_ARGS='{"portMappings":[{"hostPort":80,"containerPort":80,"protocol":"tcp"}]}' works pod$$"#;
    node.run("doctor").exits(3).says("names KUBE-MARK-MASQ");
    assert!(!node.succeeds(start));

    let ran = node.run("doctor").exits(3);
    assert_eq!(ran.each("findings", "code"), ["firewall-tool-missing"]);
    node.sh(ran.each("findings", "remedy")[0]);
    node.sh(start);
    node.run("doctor").ok();
}
