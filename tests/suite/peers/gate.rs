//! Tests of the gate, which keeps a new pod unready if its change cuts the node off from its peers.
//! The binary runs on node 0, as that pod's init container and sidecar.

use std::path::PathBuf;

use super::pod::{AWAITS, HELD, OTHER_PORT, becomes_unready};
use crate::support::cluster::*;
use crate::support::*;

fn probation(node: &Member) -> PathBuf {
    node.node.state("probation.json")
}

fn init_container(node: &Member, mode: &str) -> Ran {
    let args = format!("install {SETTINGS} --peer-check {mode}");
    node.run_as(AS_SIDECAR, &args).ok()
}

/// A new pod, whose flanneld has not started yet.
fn new_pod(node: &Member) -> Watcher {
    init_container(node, "gate");
    node.sidecar("--peer-check gate")
}

/// Node 0 has taken a port that its two peers do not listen on.
fn held() -> (Cluster, Watcher) {
    let cluster = Cluster::new(3, VXLAN, IPV4);
    let watcher = new_pod(&cluster[0]);
    cluster.start_flanneld(0, OTHER_PORT, Iface::Uplink);
    becomes_unready(&watcher, HELD);
    (cluster, watcher)
}

#[test]
#[ignore = "needs root and .ci/install"]
fn a_harmless_change_passes_once_flanneld_has_written_the_same_bytes() {
    let cluster = Cluster::new(3, VXLAN, DUAL_STACK);
    let node = &cluster[0];
    init_container(node, "gate").says("4 peers must answer again");
    let watcher = node.sidecar("--peer-check gate");

    // The old tunnel answers, and that does not count.
    watcher.reaches("peers{state=\"reachable\"}", 4);
    becomes_unready(&watcher, AWAITS);

    let subnet_file = || read(node.node.root.join("run/flannel/subnet.env"));
    let before = subnet_file();
    cluster.restart_flanneld(0);
    assert_eq!(subnet_file(), before);
    becomes_unready(&watcher, "the peers answer");
    let watcher = watcher.ready();
    assert!(!probation(node).exists());
    assert!(!watcher.process.log().contains(HELD));
}

#[test]
#[ignore = "needs root and .ci/install"]
fn a_hold_names_the_peers_survives_a_new_pod_and_ends_by_its_advice() {
    let (cluster, watcher) = held();
    let node = &cluster[0];
    let text = becomes_unready(&watcher, HELD);
    assert!(text.contains("10.244.2.0/24 on 192.0.2.11"), "{text}");
    assert!(text.contains("10.244.3.0/24 on 192.0.2.12"), "{text}");
    eventually("status shows the hold", || {
        node.run("status").ok().json["held"] == true
    });
    assert_eq!(watcher.get("/healthz").0, 200);
    watcher.reaches("findings{code=\"peer-unreachable\"}", 1);
    watcher.catch_up(&node.node);
    watcher.stop();

    let restarted = node.sidecar("--peer-check gate");
    becomes_unready(&restarted, HELD);
    restarted.stop();

    let recreated = new_pod(node);
    becomes_unready(&recreated, AWAITS);
    cluster.restart_flanneld(0);
    becomes_unready(&recreated, HELD);
    recreated.stop();

    // With no port named, flanneld keeps the link that it finds.
    let undone = new_pod(node);
    cluster.start_flanneld(0, VXLAN, Iface::Uplink);
    becomes_unready(&undone, "names \"Port\": 8472");
    undone.stop();

    let advised = new_pod(node);
    cluster.start_flanneld(0, vxlan(1, 8472), Iface::Uplink);
    advised.ready();
}

#[test]
#[ignore = "needs root and .ci/install"]
fn a_hold_ends_by_itself_and_nothing_makes_the_pod_unready_again() {
    let (cluster, watcher) = held();
    let node = &cluster[0];
    for index in [1, 2] {
        cluster.start_flanneld(index, OTHER_PORT, Iface::Uplink);
    }
    watcher.ready().stop();

    cluster.start_flanneld(0, vxlan(1, 8472), Iface::Uplink);
    let restarted = node.sidecar("--peer-check gate --resync 1s").ready();
    cluster.restart_flanneld(0);
    eventually("the outage is reported", || {
        assert_eq!(restarted.get("/readyz").0, 200);
        restarted.metric("findings{code=\"peer-unreachable\"}") == 1
    });
    assert!(!probation(node).exists());
}

#[test]
#[ignore = "needs root and .ci/install"]
fn each_kind_of_harm_is_held() {
    let harms: [fn(&Cluster); 5] = [
        |cluster| cluster.start_flanneld(0, VXLAN, Iface::Side),
        |cluster| cluster.start_flanneld(0, vxlan(2, 8472), Iface::Uplink),
        // Only large packets are lost.
        |cluster| {
            sh("ip link set port0 mtu 1400");
            cluster.restart_flanneld(0);
        },
        // flanneld adds no peer of one family.
        |cluster| {
            cluster.restart_flanneld(0);
            cluster[0].net("ip link set flannel-v6.1 down; ip link set flannel-v6.1 up");
        },
        // No probe can leave, while the nodes are up.
        |cluster| {
            cluster.restart_flanneld(0);
            cluster[0].net("ip route del default; ip -4 route flush dev flannel.1");
        },
    ];
    in_parallel(&harms, |harm| {
        let cluster = Cluster::new(2, VXLAN, DUAL_STACK);
        init_container(&cluster[0], "gate");
        harm(&cluster);
        becomes_unready(&cluster[0].sidecar("--peer-check gate"), HELD);
    });
}

#[test]
#[ignore = "needs root and .ci/install"]
fn peers_that_were_broken_go_off_or_leave_hold_nothing() {
    let cluster = Cluster::new(6, VXLAN, IPV4);
    let node = &cluster[0];
    cluster.start_flanneld(1, OTHER_PORT, Iface::Uplink);
    init_container(node, "gate").says("4 peers must answer again");

    cluster.restart_flanneld(0);
    cluster.unplug(2);
    cluster.unplug(3);
    cluster.delete_node(4, &[0]);
    cluster.delete_node(5, &[0]);
    let watcher = node.sidecar("--peer-check gate").ready();
    watcher.process.logs("the probation is closed");
    assert!(!watcher.process.log().contains(HELD));
}

#[test]
#[ignore = "needs root and .ci/install"]
fn report_and_off_close_a_probation() {
    let (cluster, watcher) = held();
    let node = &cluster[0];
    watcher.stop();
    let open = read(probation(node));

    for mode in ["report", "off"] {
        put(probation(node), &open);
        init_container(node, mode);
        assert!(!probation(node).exists(), "install, {mode}");

        put(probation(node), &open);
        node.sidecar(&format!("--peer-check {mode}")).ready().stop();
        assert!(!probation(node).exists(), "watch, {mode}");
    }

    // A running watcher follows its settings file.
    put(probation(node), &open);
    node.put("etc/cni-installer/config.toml", "peer-check = \"gate\"");
    let watcher = node.sidecar("");
    becomes_unready(&watcher, HELD);
    node.put("etc/cni-installer/config.toml", "peer-check = \"report\"");
    watcher.ready();
}

#[test]
#[ignore = "needs root and .ci/install"]
fn a_new_or_rebooted_node_passes_at_once_and_says_so() {
    let cluster = Cluster::new(2, VXLAN, IPV4);
    let node = &cluster[0];
    node.sh("ip link del flannel.1; rm /run/flannel/subnet.env");
    let watcher = new_pod(node).ready();
    watcher.process.logs("no peer answered before");
    assert!(!probation(node).exists());
}

#[test]
#[ignore = "needs root and .ci/install"]
fn a_damaged_probation_is_said_and_lets_the_node_pass() {
    let cluster = Cluster::new(2, VXLAN, IPV4);
    let node = &cluster[0];
    init_container(node, "off");
    let files = node.node.files();

    let path = probation(node).display().to_string();
    for damage in ["touch", "echo '{\"baseline\": 1}' >", "mkfifo", "mkdir"] {
        let spoil = || sh(&format!("rm -rf {path}; {damage} {path}"));
        spoil();
        init_container(node, "gate").says("probation.json is damaged");
        spoil();
        let watcher = node.sidecar("--peer-check gate").ready();
        watcher.process.logs("probation.json is damaged");
        watcher.stop();
        assert_eq!(node.node.files(), files, "{damage}");
    }

    // No damage switches the gate off for good.
    init_container(node, "gate").says("opened a probation");
}

#[test]
#[ignore = "needs root and .ci/install"]
fn probes_that_are_forbidden_are_said_and_let_the_node_pass() {
    let cluster = Cluster::new(2, VXLAN, IPV4);
    let node = &cluster[0];
    let watcher = new_pod(node);
    node.net("iptables -A OUTPUT -d 10.244.0.0/16 -j DROP");
    cluster.restart_flanneld(0);
    let watcher = watcher.ready();
    watcher
        .process
        .logs("cannot be checked: no probe can be sent");
    watcher.stop();

    init_container(node, "gate").says("not checked: no probe can be sent");
    node.sidecar("--peer-check gate").ready();
}

#[test]
#[ignore = "needs root and .ci/install"]
fn a_dry_run_neither_opens_nor_closes_a_probation() {
    let cluster = Cluster::new(2, VXLAN, IPV4);
    let node = &cluster[0];
    for (real, dry) in [("off", "gate"), ("gate", "off")] {
        init_container(node, real);
        let state = || {
            sh(&format!(
                "ls -li --full-time {}",
                node.node.state("").display()
            ))
        };
        let before = state();
        init_container(node, &format!("{dry} --dry-run"));
        assert_eq!(state(), before);
        assert_eq!(probation(node).exists(), real == "gate");
    }
}

#[test]
#[ignore = "needs root and .ci/install"]
fn install_by_hand_inside_the_sidecar_opens_no_probation() {
    let cluster = Cluster::new(2, VXLAN, IPV4);
    let node = &cluster[0];
    let args = format!("{SETTINGS} --peer-check gate");
    let container = node
        .watch("unshare --pid --fork --kill-child", &args)
        .ready();

    let outer = container.process.proc("ns/pid_for_children");
    let install = node.command(&format!("cni-installer install {args}"));
    let mut inside = std::process::Command::new("nsenter");
    inside
        .arg(format!("--pid={outer}"))
        .arg(install.get_program());
    inside.args(install.get_args()).env_clear();
    Ran::of(inside.env("PATH", "/tools:/usr/sbin:/usr/bin")).ok();
    assert!(!probation(node).exists());

    init_container(node, "gate");
    eventually("one from outside counts", || {
        container.get("/readyz").1.contains(AWAITS)
    });
}

#[test]
#[ignore = "needs root and .ci/install"]
fn only_an_install_that_names_another_mode_releases_a_hold() {
    let (cluster, watcher) = held();
    let node = &cluster[0];
    node.run("install --trial off").ok();
    assert!(probation(node).exists());
    init_container(node, "report").says("is released");
    watcher.ready();
}

#[test]
#[ignore = "needs root and .ci/install"]
fn the_only_other_node_may_be_switched_off_and_deleted() {
    // The node goes while our flanneld runs, or before it has started.
    let cases = [VXLAN, Backend::HostGw].map(|backend| [(backend, &[0][..]), (backend, &[][..])]);
    in_parallel(cases.as_flattened(), |(backend, running)| {
        let cluster = Cluster::new(2, *backend, IPV4);
        let watcher = new_pod(&cluster[0]);
        cluster.unplug(1);
        cluster.delete_node(1, running);
        cluster.restart_flanneld(0);
        assert!(!watcher.ready().process.log().contains(HELD));
    });
}

#[test]
#[ignore = "needs root and .ci/install"]
fn a_subnet_file_under_var_run_is_found_where_that_is_no_link() {
    let cluster = Cluster::new(2, VXLAN, IPV4);
    let node = &cluster[0];
    node.sh("rm /var/run; mkdir /var/run");
    node.with_config(&read(node.node.conf(OURS)).replace(
        r#""type":"flannel""#,
        r#""type":"flannel","subnetFile":"/var/run/flannel/subnet.env""#,
    ));
    init_container(node, "gate").says("1 peers must answer");
    assert!(read(node.node.conf(OURS)).contains("/var/run/flannel"));
    let watcher = node.sidecar("--peer-check gate");
    becomes_unready(&watcher, AWAITS);
    cluster.restart_flanneld(0);
    watcher.ready().process.logs("closed: the peers answer");
}
