//! Tests of the gate over several nodes: changes that it must stop, and their undo. The test plays
//! the DaemonSet controller, and real pods tell which nodes are connected.

use super::pod::*;
use crate::support::cluster::Family::V4;
use crate::support::cluster::*;
use crate::support::*;

fn with_pods(size: usize) -> Cluster {
    let cluster = Cluster::new(size, VXLAN, IPV4);
    cluster.nodes.iter().for_each(|node| node.add_pod("first"));
    cluster
}

fn talk(cluster: &Cluster, from: usize, to: usize) -> bool {
    cluster[from].succeeds(&format!(
        "nsenter --net=/run/netns/first ping -q -c 1 -i 0.2 -w 1 -s 1422 {}",
        cluster[to].in_range(V4, 2)
    ))
}

#[track_caller]
fn assert_all_talk(cluster: &Cluster) {
    for from in 0..cluster.nodes.len() {
        for to in 0..from {
            eventually("the pods talk", || talk(cluster, from, to));
        }
    }
}

#[test]
#[ignore = "needs root and .ci/install"]
fn host_gw_stops_at_the_second_node_where_addresses_are_checked_and_is_undone() {
    // With an empty revision, the pod does not know that it is an undo.
    in_parallel(&[("a", "b"), ("", "")], |(old, new)| {
        let cluster = with_pods(4);
        // The switch drops packets that have a pod's address, as a cloud's network does.
        sh("sysctl -qw net.bridge.bridge-nf-call-iptables=1
            iptables -A FORWARD -s 10.244.0.0/16 -j DROP");
        for index in 0..2 {
            has_passed(&cluster[index], old);
        }

        start_pod(&cluster, 0, new, Backend::HostGw).ready().stop();
        let second = start_pod(&cluster, 1, new, Backend::HostGw);
        becomes_unready(
            &second,
            "are silent: 10.244.1.0/24 on 192.0.2.10; undo the rollout",
        );
        assert!(!talk(&cluster, 0, 1));
        second.stop();

        for index in [1, 0] {
            start_pod(&cluster, index, old, VXLAN).ready().stop();
        }
        assert_all_talk(&cluster);
    });
}

#[test]
#[ignore = "needs root and .ci/install"]
fn a_move_to_host_gw_that_works_is_not_held_and_raises_nothing() {
    let cluster = with_pods(3);
    for index in 0..3 {
        let watcher = start_pod(&cluster, index, "b", Backend::HostGw).ready();
        assert!(
            !watcher.process.log().contains("WARN"),
            "{}",
            watcher.process.log()
        );
        cluster[index].run_as(AS_SIDECAR, "doctor").ok();
    }
    assert_all_talk(&cluster);
}

#[test]
#[ignore = "needs root and .ci/install"]
fn the_undo_of_a_vni_ends_on_nodes_that_joined_with_it() {
    let (cluster, other_vni) = (with_pods(6), vxlan(2, 0));
    has_passed(&cluster[0], "a");
    let held = start_pod(&cluster, 0, "b", other_vni);
    becomes_unready(&held, HELD);
    held.stop();

    // Those that join outnumber the others, so each loses more peers by the undo than it gains.
    for index in 2..6 {
        cluster[index].sh("ip link del flannel.1; rm /run/flannel/subnet.env");
        run_init_container(&cluster[index], "b");
        cluster.start_flanneld(index, other_vni, Iface::Uplink);
        cluster[index].sidecar("--peer-check gate").ready().stop();
    }
    run_init_container(&cluster[0], "a").says("goes back to a revision that has passed");
    cluster.start_flanneld(0, VXLAN, Iface::Uplink);
    for index in 2..6 {
        let watcher = start_pod(&cluster, index, "a", VXLAN).ready();
        assert!(!watcher.process.log().contains(HELD));
    }
    assert_all_talk(&cluster);
}

#[test]
#[ignore = "needs root and .ci/install"]
fn an_mtu_of_9000_is_held_and_doctor_names_the_pod_that_outlives_the_undo() {
    let cluster = with_pods(2);
    let (node, huge) = (
        &cluster[0],
        Backend::Vxlan {
            vni: 1,
            port: 0,
            mtu: 9000,
        },
    );
    has_passed(node, "a");
    // This pod is replaced before it is judged.
    run_init_container(node, "b");
    cluster.start_flanneld(0, huge, Iface::Uplink);
    for _ in [
        "the pod that replaces it",
        "a pod that replaces the held one",
    ] {
        let watcher = start_pod(&cluster, 0, "b", huge);
        becomes_unready(
            &watcher,
            "before this pod started: mtu-too-large; undo the rollout",
        );
        watcher.stop();
    }
    for name in ["bridge", "host-local", "loopback", "portmap"] {
        node.sh(&format!("ln -sf /lab/conda/lib/cni/{name} /opt/cni/bin"));
    }
    node.sh("ln -sf /lab/flannel /opt/cni/bin");
    node.add_pod("wide");

    start_pod(&cluster, 0, "a", VXLAN).ready().stop();
    let ran = node.run("doctor").exits(3).says("have an MTU of 8950");
    assert_eq!(ran.each("findings", "code"), ["mtu-too-large"]);
    assert!(
        ran.each("findings", "evidence")[0].ends_with("wide"),
        "{}",
        ran.stdout
    );
}

#[test]
#[ignore = "needs root and .ci/install"]
fn a_restart_of_the_same_revision_is_judged_since_the_configmap_may_have_changed() {
    let cluster = Cluster::new(2, VXLAN, IPV4);
    has_passed(&cluster[0], "a");
    becomes_unready(&start_pod(&cluster, 0, "a", OTHER_PORT), HELD);
}
