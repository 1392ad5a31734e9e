//! Simulates whole rollouts, each from a seed. The invariants are:
//!
//! - A healthy rollout ends.
//! - A change that cuts nodes off reaches at most `max_unavailable` of them, or one more if only
//!   pairs of changed nodes break. A node that joins or reboots takes it without the rollout.
//! - An undo ends, with every pair of nodes connected again.

mod network;
mod simulation;

use network::{Config, DEFAULT_TUNNEL, Firewall, Icmp, Iface, Tunnel};
use simulation::Cluster;

const GOOD: Config = Config::Vxlan(DEFAULT_TUNNEL);
const DEAD: Config = through(Iface::Dead);
const NARROW: Config = through(Iface::Narrow);
const OTHER_PORT: Config = Config::Vxlan(Tunnel {
    port: 4789,
    ..DEFAULT_TUNNEL
});
const OTHER_VNI: Config = Config::Vxlan(Tunnel {
    vni: 2,
    ..DEFAULT_TUNNEL
});

/// The harmful changes. host-gw is one where the network checks addresses.
const HARMS: [Config; 6] = [
    DEAD,
    NARROW,
    OTHER_PORT,
    OTHER_VNI,
    Config::HugeMtu,
    Config::HostGw,
];

const fn through(iface: Iface) -> Config {
    Config::Vxlan(Tunnel {
        iface,
        ..DEFAULT_TUNNEL
    })
}

/// Returns pairs of a seed and a cluster size: many small clusters, and a few large ones.
/// `GATE_SEEDS` sets the number of the small ones.
fn cases() -> impl Iterator<Item = (u64, usize)> {
    let count = std::env::var("GATE_SEEDS").map_or(51, |count| count.parse().unwrap());
    let small = (3..count).map(|seed| (seed, 3 + seed as usize % 12));
    small.chain([(0, 40), (1, 40), (2, 120)])
}

/// Returns a cluster that loses up to 2% of its packets, and whose nodes may all have a firewall.
fn drawn(seed: u64, size: usize, max_unavailable: usize, config: Config) -> Cluster {
    let mut cluster = Cluster::new(seed, size, max_unavailable, config);
    let network = &mut cluster.network;
    network.loss = [0.0, 0.005, 0.02][network.rng.usize(..3)];
    let firewall = Firewall {
        icmp: [Icmp::Passed, Icmp::Passed, Icmp::Rationed, Icmp::Dropped][network.rng.usize(..4)],
        drops_tcp: network.rng.u8(..3) == 0,
    };
    for machine in &mut network.machines {
        machine.firewall = firewall;
    }
    cluster
}

/// Returns true if the firewall lets the gate see this harm.
fn can_be_seen(harm: Config, cluster: &Cluster) -> bool {
    let Firewall { icmp, drops_tcp } = cluster.network.machines[0].firewall;
    match harm {
        Config::HugeMtu => true,
        // Only ICMP shows a packet's size, and one must have got in from each peer before.
        NARROW => icmp == Icmp::Passed,
        // The one peer whose path changes must have been seen to answer.
        Config::HostGw => icmp == Icmp::Passed || !drops_tcp,
        _ => icmp != Icmp::Dropped || !drops_tcp,
    }
}

fn any_running(cluster: &mut Cluster) -> usize {
    let running = Vec::from_iter(cluster.network.running());
    running[cluster.network.rng.usize(..running.len())]
}

/// Runs the rollout to its end, and asserts that every running node is updated and ready.
#[track_caller]
fn assert_ends(cluster: &mut Cluster, case: &str) {
    cluster.run_to_the_end();
    let stragglers = cluster.stragglers();
    let mut probations = stragglers
        .iter()
        .filter_map(|index| cluster.pods[*index].probation.as_ref());
    assert!(
        stragglers.is_empty(),
        "{case}: {stragglers:?}, {:?}",
        probations.next()
    );
}

#[track_caller]
fn assert_ends_connected(cluster: &mut Cluster, case: &str) {
    assert_ends(cluster, case);
    assert_eq!(cluster.network.broken_pairs(), [], "{case}");
}

/// Rolls out `harm`, and returns the cluster once the rollout has stopped, with the most nodes that
/// it may have reached. Returns `None` if the cluster's firewall hides that harm.
fn held(seed: u64, size: usize, harm: Config) -> Option<(Cluster, usize)> {
    // Nodes that take a new port or VNI together answer each other, so they must be a minority.
    let most = (size / 3).min(4);
    let max_unavailable = fastrand::Rng::with_seed(seed).usize(1..=most);
    let mut cluster = drawn(seed, size, max_unavailable, GOOD);
    if !can_be_seen(harm, &cluster) {
        return None;
    }
    // Behind such a firewall the baseline has only a few peers, which may all change together.
    let Firewall { icmp, drops_tcp } = cluster.network.machines[0].firewall;
    if icmp == Icmp::Rationed && drops_tcp {
        cluster.max_unavailable = 1;
    }
    let limit = cluster.max_unavailable + usize::from(harm == Config::HostGw);
    cluster.network.checks_addresses = true;
    cluster.apply(harm);
    cluster.run_to_the_end();
    Some((cluster, limit))
}

#[test]
fn a_harmful_change_stops_within_max_unavailable_and_its_undo_ends() {
    for ((seed, size), harm) in cases().flat_map(|case| HARMS.map(|harm| (case, harm))) {
        let Some((mut cluster, limit)) = held(seed, size, harm) else {
            continue;
        };
        let case = format!("seed {seed}, {harm:?}");
        assert!((1..=limit).contains(&cluster.reached()), "{case}");

        cluster.go_to_revision(0);
        assert_ends_connected(&mut cluster, &case);
        // The nodes that keep the link of the other VNI answer on it, which may hide the change.
        if harm != OTHER_VNI {
            cluster.go_to_revision(1);
            cluster.run_to_the_end();
            assert!(cluster.reached() <= limit, "{case}, again");
        }
    }
}

#[test]
fn a_hold_lasts_and_its_undo_ends_while_nodes_join_leave_and_reboot() {
    for ((seed, size), harm) in cases().flat_map(|case| HARMS.map(|harm| (case, harm))) {
        let Some((mut cluster, limit)) = held(seed, size, harm) else {
            continue;
        };
        let case = format!("seed {seed}, {harm:?}");
        let mut mishaps = Vec::new();
        for _ in 0..cluster.network.rng.usize(1..8) {
            let index = any_running(&mut cluster);
            let is_held = cluster.pods[index].probation.is_some();
            let is_updated = cluster.pods[index].revision != 0;
            let kind = cluster.network.rng.u8(..4);
            mishaps.push((kind, index, is_held, cluster.reached()));
            match kind {
                // A changed node that leaves makes room for another, which is rightly reached.
                0 if !is_updated && cluster.stragglers().len() > limit + 1 => {
                    cluster.network.leave(index)
                }
                1 if is_updated || cluster.stragglers().len() > limit + 1 => cluster.reboot(index),
                2 if is_held => cluster.start_pod(index),
                _ => cluster.join(),
            }
            let ticks = cluster.network.rng.u64(..20);
            cluster.run_for(ticks);
        }
        cluster.run_to_the_end();
        assert!(cluster.reached() <= limit, "{case}: {mishaps:?}");
        // If the nodes without the change have all gone, a node that joined has known nothing else.
        if cluster.network.broken_pairs().is_empty() && harm != Config::HugeMtu {
            continue;
        }

        cluster.go_to_revision(0);
        assert_ends_connected(&mut cluster, &case);
    }
}

/// So it is under manifests that name no revision, and when the old config is applied as a new one.
#[test]
fn the_way_back_ends_even_if_it_is_not_known_for_an_undo() {
    for ((seed, size), harm) in cases().flat_map(|case| HARMS.map(|harm| (case, harm))) {
        let Some((mut cluster, _)) = held(seed, size, harm) else {
            continue;
        };
        cluster.knows_revisions = seed % 2 == 0;
        cluster.apply(GOOD);
        assert_ends_connected(&mut cluster, &format!("seed {seed}, {harm:?}"));
    }
}

#[test]
fn a_healthy_rollout_ends_whatever_happens_to_other_nodes() {
    let changes = [GOOD, through(Iface::AlsoGood), Config::HostGw];
    for ((seed, size), change) in cases().flat_map(|case| changes.map(|change| (case, change))) {
        // Each node that is off uses up one of `max_unavailable`, gate or no gate.
        let mishaps = (size - 2).min(4);
        let mut cluster = drawn(seed, size, mishaps + 1 + size / 10, GOOD);
        let blocked = any_running(&mut cluster);
        cluster.network.machines[blocked].is_blocked = seed % 2 == 0 && change != Config::HostGw;
        let hides_nodes = cluster.network.machines[0].firewall.drops_tcp;

        cluster.apply(change);
        for _ in 0..mishaps {
            let ticks = cluster.network.rng.u64(..12);
            cluster.run_for(ticks);
            let index = any_running(&mut cluster);
            match cluster.network.rng.u8(..4) {
                // If a node that hides its address goes off for good just as the path to it
                // changes, nothing tells that from a lost path.
                0 | 1 if hides_nodes && change != GOOD => {}
                0 => cluster.network.power_off(index),
                1 => cluster.network.leave(index),
                2 => cluster.reboot(index),
                _ => cluster.join(),
            }
        }
        assert_ends_connected(&mut cluster, &format!("seed {seed}, {change:?}"));
    }
}

#[test]
fn the_only_other_node_may_leave_at_any_moment() {
    for (seed, config) in (0..60).flat_map(|seed| [(seed, GOOD), (seed, Config::HostGw)]) {
        let mut cluster = drawn(seed, 2, 1, config);
        cluster.apply(config);
        cluster.run_for(1 + seed % 8);
        let other = cluster.pods.iter().position(|pod| pod.revision == 0);
        cluster.network.leave(other.unwrap_or(0));
        assert_ends(&mut cluster, &format!("seed {seed}, {config:?}"));
    }
}

#[test]
fn the_cure_of_an_earlier_fault_ends() {
    for (seed, size) in cases() {
        let fault = [DEAD, NARROW, Config::HugeMtu][seed as usize % 3];
        let mut cluster = drawn(seed, size, 1 + size / 10, fault);
        cluster.apply(GOOD);
        assert_ends_connected(&mut cluster, &format!("seed {seed}"));
    }
}

/// This shows a limit of the gate.
#[test]
fn a_reboot_of_the_whole_cluster_lets_a_held_change_through() {
    let mut cluster = Cluster::new(0, 5, 1, GOOD);
    cluster.apply(DEAD);
    cluster.run_to_the_end();
    for index in 0..5 {
        cluster.reboot(index);
    }
    cluster.run_to_the_end();
    assert!(cluster.pods.iter().all(|pod| pod.revision == 1));

    cluster.go_to_revision(0);
    assert_ends_connected(&mut cluster, "the undo");
}
