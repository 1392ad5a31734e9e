//! `doctor` on a live scratch network with real plugins: a pod fails or traffic stops, `doctor`
//! names the cause, its remedy is run as it stands, and then the pod works.

use serde_json::json;

use crate::support::live::*;
use crate::support::mounts::Mount;
use crate::support::*;

const IN_POD: &str = "nsenter --net=/run/netns/first";
const OUTSIDE: &str = "nsenter --net=/run/outside";

/// A node as stock flannel leaves it, with one pod, and another host at the end of its wire.
fn running() -> Live {
    let live = Live::with_plugins("v1.3.0");
    live.put(
        "etc/cni/net.d/10-flannel.conflist",
        chain_of("1.0.0", &working_chains()[0]),
    );
    live.sh("rm -r /var/lib/cni-installer");
    live.keep_namespace("run/outside");
    live.keep_namespace("run/netns/first");
    live.sh(&format!(
        "ip link set wire netns /run/outside; pod add first
         iptables -t nat -A POSTROUTING -s 10.244.0.0/16 ! -d 10.244.0.0/16 -j MASQUERADE
         {OUTSIDE} sh -ec 'ip link set wire up; ip address add 192.0.2.1/24 dev wire; ip route add 10.244.1.0/24 via 192.0.2.2'"
    ));
    live.run("doctor").ok();
    live
}

/// The same, with a tunnel to that host, which has the subnet 10.244.2.0/24.
fn with_tunnel() -> Live {
    let live = running();
    let end = |subnet: u8, link: &str, peer: &str| {
        format!(
            "ip link add flannel.1 up type vxlan id 1 dev {link} remote {peer} dstport 8472; ip address add 10.244.{subnet}.0/32 dev flannel.1"
        )
    };
    live.sh(&format!(
        "{}; ip route add 10.244.2.0/24 dev flannel.1; {OUTSIDE} sh -ec '{}; ip route replace 10.244.1.0/24 via 10.244.1.0 dev flannel.1 onlink'",
        end(1, "up0", "192.0.2.1"),
        end(2, "wire", "192.0.2.2")
    ));
    live.sh(&format!("{IN_POD} ping -c 1 -w 20 10.244.2.0"));
    live.run("doctor").ok();
    live
}

/// `test` must fail now, and pass once the remedy has run, and `afterwards`: what its comment asks
/// for.
#[track_caller]
fn is_cured(live: &Live, code: &str, test: &str, afterwards: &str) {
    assert!(
        !live.succeeds(&test.replace("TIMEOUT", "1")),
        "nothing is broken"
    );
    // The kernel takes a moment to remove the link of the pod that has just failed.
    eventually(&format!("doctor finds only {code}"), || {
        let ran = live.run("doctor").exits(3);
        let mut causes = ran.each("findings", "code");
        causes.retain(|code| !matches!(*code, "pod-unreachable" | "no-egress"));
        causes == [code]
    });
    let ran = live.run("doctor").exits(3);
    live.sh(ran.each("findings", "remedy")[0]);
    live.sh(afterwards);
    live.sh(&test.replace("TIMEOUT", "20"));
    live.run("doctor").ok();
}

fn ping(address: &str) -> String {
    format!("{IN_POD} ping -c 1 -w TIMEOUT {address}")
}

#[test]
#[ignore = "needs root and .ci/install"]
fn a_healthy_node_is_tried_and_left_as_it_is() {
    let live = running();
    let look = || {
        live.sh("ip -o -4 address; ip route; iptables-save | sed '/^#/d'; find /run /etc /var /opt -xdev -printf '%p %T@\n' | sort")
    };
    let before = look();
    live.run("doctor")
        .ok()
        .says("a trial pod\"")
        .says("pods' own traffic\"");
    assert_eq!(look(), before);
}

#[test]
#[ignore = "needs root and .ci/install"]
fn a_bridge_with_the_address_of_an_earlier_range() {
    let live = running();
    live.put(
        "run/flannel/subnet.env",
        SUBNET_FILE.replace("244.1.1", "244.7.1"),
    );
    is_cured(&live, "bridge-clash", "works second$$", "pod del first");
}

#[test]
#[ignore = "needs root and .ci/install"]
fn a_bridge_with_a_foreign_address_ahead_of_its_gateway() {
    let live = running();
    live.sh("ip address add 10.244.9.1/24 dev cni0; works second");
    live.run("doctor").ok();
    live.sh("ip address del 10.244.1.1/24 dev cni0; ip address add 10.244.1.1/24 dev cni0");
    is_cured(&live, "bridge-clash", "works second$$", "");
}

#[test]
#[ignore = "needs root and .ci/install"]
fn a_bridge_that_carries_more_than_pods_is_left_alone() {
    let live = running();
    live.sh(
        "ip link add br0 up type bridge; ip address flush dev up0; ip link set up0 master br0
             ip address add 192.0.2.2/24 dev br0; ip route add default via 192.0.2.1
             ip link add br1 up type bridge; ip address add 10.66.0.1/24 dev br1
             ip link add port1 master br1 type vxlan id 9 dstport 4789",
    );
    for (fields, advice) in [
        (json!({"bridge": "br0"}), "another bridge"),
        (json!({"bridge": "br1"}), "another bridge"),
        (
            json!({"bridge": "new0", "ipam": host_local(&["192.0.2.0/24"])}),
            "another subnet",
        ),
    ] {
        let config = chain_of("1.0.0", &[bridge(fields)]);
        live.sh("rm /etc/cni/net.d/*");
        let install = format!("--dry-run {}", Live::release("v1.3.0"));
        assert!(
            !live
                .install(&config, &install)
                .fails("network-in-use")
                .says(advice)
                .stdout
                .contains("delete")
        );

        live.put("etc/cni/net.d/10-flannel.conflist", config);
        let before = live.sh("ip -4 -o address");
        let ran = live.run("doctor").exits(3).says(advice);
        live.sh(&ran.each("findings", "remedy").join("\n"));
        assert_eq!(live.sh("ip -4 -o address"), before);
    }
    live.put(
        "etc/cni/net.d/10-flannel.conflist",
        chain_of("1.0.0", &[bridge(json!({"bridge": "new0"}))]),
    );
    live.sh("works second; ping -c 1 -w 20 192.0.2.1");
    live.run("doctor").ok();
}

#[test]
#[ignore = "needs root and .ci/install"]
fn another_bridge_clashes_only_where_the_pods_addresses_are() {
    let live = Live::with_plugins("v1.3.0");
    live.sh("ip link add docker0 up type bridge; ip address add 10.88.200.1/24 dev docker0");
    let up_to = |last: &str| {
        let ipam = json!({"type": "host-local", "subnet": "10.88.0.0/16", "rangeStart": "10.88.0.10", "rangeEnd": last});
        chain_of("1.0.0", &[bridge(json!({"ipam": ipam}))])
    };
    live.install(&up_to("10.88.200.9"), "")
        .fails("network-in-use");
    live.install(&up_to("10.88.0.250"), "").ok();
    live.sh("works first");
    live.run("doctor").ok();

    live.sh("ip address add 10.88.0.2/29 dev docker0");
    live.run("doctor").exits(3).says("docker0 already serves");
}

#[test]
#[ignore = "needs root and .ci/install"]
fn a_bridge_that_is_down_or_has_lost_its_route_or_address() {
    let live = running();
    for damage in [
        "ip link set cni0 down",
        "ip route del 10.244.1.0/24",
        "ip -4 address flush dev cni0",
    ] {
        live.sh(damage);
        is_cured(
            &live,
            "bridge-down",
            &ping("10.244.1.1"),
            &format!("{IN_POD} ip neigh flush all"),
        );
    }
    live.sh("pod del first; ip link set cni0 down");
    live.run("doctor").ok();
}

#[test]
#[ignore = "needs root and .ci/install"]
fn a_lease_is_freed_only_if_its_pod_would_have_answered() {
    let live = running();
    let leak =
        "cd /var/lib/cni/networks/net; for n in $(seq 3 254); do echo gone$n >10.244.1.$n; done";
    live.sh(&format!(
        "rm /var/lib/cni/results/*; {leak}; ip route del 10.244.1.0/24; ip neigh flush all"
    ));
    let ran = live.run("doctor").exits(3);
    assert_eq!(
        ran.each("findings", "code"),
        ["bridge-down", "leases-exhausted", "pod-unreachable"]
    );
    let remedies = ran.each("findings", "remedy");
    live.sh(remedies[1]);
    live.sh("cd /var/lib/cni/networks/net; test -e 10.244.1.2; test -e 10.244.1.3");

    // A reboot takes the pods and the bridge, and leaves the leases.
    live.sh(&format!(
        "{IN_POD} ip link delete eth0; ip link delete cni0"
    ));
    is_cured(&live, "leases-exhausted", "works second$$", "");

    let ptp = json!({"type": "ptp", "ipam": host_local(&["10.244.1.0/24"])});
    live.put(
        "etc/cni/net.d/10-flannel.conflist",
        chain_of("1.0.0", &[ptp]),
    );
    live.sh(&format!("ip link delete cni0; {leak}"));
    live.run("doctor").exits(3).says("cannot ask these pods");
}

#[test]
#[ignore = "needs root and .ci/install"]
fn forwarding_that_is_off_for_one_link() {
    let live = with_tunnel();
    for (link, address) in [
        ("cni0", "10.244.2.0"),
        ("flannel.1", "10.244.2.0"),
        ("up0", "192.0.2.1"),
    ] {
        live.sh(&format!(
            "echo 0 >/proc/sys/net/ipv4/conf/{link}/forwarding
             [ {link} != up0 ] || {OUTSIDE} ip route replace 10.244.1.0/24 via 192.0.2.2"
        ));
        is_cured(&live, "forwarding-off", &ping(address), "");
    }
}

#[test]
#[ignore = "needs root and .ci/install"]
fn firewall_rules_count_by_what_they_do_to_the_pods() {
    let live = running();
    for working in [
        "iptables -A FORWARD -s 10.244.1.200 -j DROP",
        "iptables -P FORWARD DROP; iptables -t mangle -A PREROUTING -j MARK --set-mark 0x20000
         iptables -A FORWARD -m mark --mark 0x20000/0x20000 -j ACCEPT",
    ] {
        live.sh(&format!("{working}; {IN_POD} ping -c 1 -w 20 192.0.2.1"));
        live.run("doctor").ok();
    }
    for too_narrow in [
        "-p icmp --icmp-type 3",
        "-d 192.168.122.0/24 -o virbr0",
        "-s 10.244.1.0/24",
    ] {
        live.sh(&format!(
            "iptables -F; iptables -A FORWARD {too_narrow} -j ACCEPT"
        ));
        is_cured(&live, "forward-dropped", &ping("192.0.2.1"), "");
    }
}

#[test]
#[ignore = "needs root and .ci/install"]
fn a_tunnel_with_no_address() {
    let live = with_tunnel();
    live.sh(&format!(
        "ip -4 address flush dev flannel.1; {OUTSIDE} ip neigh flush all"
    ));
    let as_flanneld_would =
        format!("ip route replace 10.244.2.0/24 dev flannel.1; {OUTSIDE} ip neigh flush all");
    is_cured(
        &live,
        "tunnel-range",
        &ping("10.244.2.0"),
        &as_flanneld_would,
    );
}

#[test]
#[ignore = "needs root and .ci/install"]
fn a_read_only_disk() {
    let live = running();
    let _disk = Mount::new("-t tmpfs tmpfs", &live.node.root.join("var/lib/cni"));
    live.sh("mount -o remount,ro /var/lib/cni");
    is_cured(&live, "disk-full", "works second$$", "");
}

#[test]
#[ignore = "needs root and .ci/install"]
fn leases_that_have_no_pod_are_freed_and_no_others() {
    let live = running();
    // The runtime's cache has forgotten the pod, which still has its address.
    live.sh("rm /var/lib/cni/results/*; cd /var/lib/cni/networks/net; for n in $(seq 3 240); do echo gone$n >10.244.1.$n; done");
    assert_eq!(
        live.run("doctor").exits(3).each("findings", "code"),
        ["leases-low"]
    );
    live.sh(
        "cd /var/lib/cni/networks/net; for n in $(seq 241 254); do echo gone$n >10.244.1.$n; done",
    );
    is_cured(
        &live,
        "leases-exhausted",
        "works second$$",
        "test -e /var/lib/cni/networks/net/10.244.1.2",
    );
}

#[test]
#[ignore = "needs root and .ci/install"]
fn forwarding_that_is_off_or_dropped() {
    let live = running();
    live.sh("echo 0 >/proc/sys/net/ipv4/ip_forward");
    is_cured(&live, "forwarding-off", &ping("192.0.2.1"), "");
    live.sh("iptables -P FORWARD DROP");
    is_cured(&live, "forward-dropped", &ping("192.0.2.1"), "");
}

#[test]
#[ignore = "needs root and .ci/install"]
fn bridged_traffic_that_misses_the_firewall() {
    let live = running();
    live.keep_namespace("run/netns/backend");
    // What kube-proxy does for a Service. The answer crosses only the bridge, and must be
    // translated back there.
    live.sh(
        "pod add backend; iptables -t nat -A PREROUTING -d 10.96.0.10 -j DNAT --to 10.244.1.3
             echo 0 >/proc/sys/net/bridge/bridge-nf-call-iptables",
    );
    is_cured(
        &live,
        "bridge-netfilter-off",
        &format!("{} | grep 'from 10.96.0.10'", ping("10.96.0.10")),
        "",
    );
}

#[test]
#[ignore = "needs root and .ci/install"]
fn a_tunnel_that_is_down_or_on_another_range() {
    let live = with_tunnel();
    let as_flanneld_would = "ip route replace 10.244.2.0/24 dev flannel.1";
    live.sh("ip link set flannel.1 down");
    is_cured(&live, "tunnel-down", &ping("10.244.2.0"), as_flanneld_would);
    live.sh(&format!("ip address add 10.244.9.0/32 dev flannel.1; ip address del 10.244.1.0/32 dev flannel.1; {OUTSIDE} ip neigh flush all"));
    is_cured(
        &live,
        "tunnel-range",
        &ping("10.244.2.0"),
        &format!("{OUTSIDE} ip neigh flush all"),
    );
}

#[test]
#[ignore = "needs root and .ci/install"]
fn an_mtu_that_the_uplink_cannot_carry() {
    let live = with_tunnel();
    live.sh("ip link set up0 mtu 1400");
    let largest_packet =
        format!("-M do -s $(($({IN_POD} ip -j link show eth0 | jq '.[0].mtu') - 28)) 10.244.2.0");
    is_cured(
        &live,
        "mtu-too-large",
        &ping(&largest_packet),
        "pod del first; pod add first",
    );
}

#[test]
#[ignore = "needs root and .ci/install"]
fn a_subnet_file_that_does_not_parse_or_fit() {
    let live = running();
    live.put("input/subnet.env", SUBNET_FILE);
    live.put(
        "tools/kubectl",
        "#!/bin/sh\n# A stand-in for the restart of flanneld.\ncp /input/subnet.env /run/flannel",
    );
    live.put("run/flannel/subnet.env", SUBNET_FILE.replace("1450", "abc"));
    is_cured(&live, "subnet-file-invalid", "works second$$", "");
    live.put(
        "run/flannel/subnet.env",
        SUBNET_FILE.replace("10.244.0.0/16", "10.9.0.0/16"),
    );
    live.run("doctor").exits(3).says("outside its network");
}

#[test]
#[ignore = "needs root and .ci/install"]
fn an_address_family_that_is_switched_off() {
    let live = running();
    live.put(
        "etc/cni/net.d/10-flannel.conflist",
        chain_of(
            "1.0.0",
            &[bridge(
                json!({"bridge": "six0", "ipam": host_local(&["fd77::/64"])}),
            )],
        ),
    );
    live.sh("echo 1 >/proc/sys/net/ipv6/conf/all/disable_ipv6");
    is_cured(&live, "address-family-off", "works second$$", "");
}

#[test]
#[ignore = "needs root and .ci/install"]
fn a_chain_that_needs_iptables_on_a_node_without() {
    let live = running();
    live.put(
        "run/flannel/subnet.env",
        SUBNET_FILE.replace("true", "false"),
    );
    live.put(
        "tools/apt-get",
        "#!/bin/sh\n# A stand-in for the package manager.\nrm /input/no-iptables",
    );
    live.put("input/no-iptables", "");
    is_cured(&live, "firewall-tool-missing", "works second$$", "");
}

#[test]
#[ignore = "needs root and .ci/install"]
fn a_full_disk() {
    let live = running();
    let disk = Mount::new(
        "-t tmpfs -o size=1m tmpfs",
        &live.node.root.join("var/lib/cni"),
    );
    disk.fill();
    is_cured(
        &live,
        "disk-full",
        "works second$$",
        "find /var/lib/cni -type f -size +8 -delete",
    );
}

#[test]
#[ignore = "needs root and .ci/install"]
fn a_live_config_that_fails_its_trial_or_has_no_version() {
    let live = running();
    live.run(&format!("install {}", Live::release("v1.3.0")))
        .ok();
    live.install(
        &chain_of(
            "1.0.0",
            &[flannel(json!({})), portmap(json!({"markMasqBit": 99}))],
        ),
        "--force",
    )
    .ok();
    is_cured(&live, "trial-failed", "works second$$", "");

    live.sh("rm -r /var/lib/cni-installer");
    live.put(
        "etc/cni/net.d/10-flannel.conflist",
        json!({"name": "net", "plugins": [flannel(json!({}))]}).to_string(),
    );
    is_cured(
        &live,
        "no-cni-version",
        "jq -e .cniVersion /etc/cni/net.d/10-flannel.conflist && works second$$",
        "",
    );
}

#[test]
#[ignore = "needs root and .ci/install"]
fn the_watcher_exports_what_it_finds() {
    let live = running();
    let watch = format!(
        "exec cni-installer watch --resync 100ms {}",
        Live::release("v1.3.0")
    );
    let watcher = Watcher::start(&mut live.command(&watch)).ready();
    live.put(
        "run/flannel/subnet.env",
        SUBNET_FILE.replace("244.1.1", "244.7.1"),
    );
    watcher.reaches("findings{code=\"bridge-clash\"}", 1);
    assert_eq!(
        (watcher.metric("findings"), watcher.get("/readyz").0),
        (1, 200)
    );
    live.sh("ip link delete cni0");
    watcher.reaches("findings", 0);
}
