//! Simulates whole rollouts, each from a seed. Every simulation also checks that no pod turns
//! unready once it has passed.

mod simulation;

use super::*;
use simulation::{Cluster, Tunnel, peer_result};

/// The ways in which a revision can break the tunnel.
const HARMS: [Tunnel; 3] = [Tunnel::Dead, Tunnel::Narrow, Tunnel::OtherPort];

/// Returns pairs of a seed and a cluster size: many small clusters, and a few large ones.
fn cases() -> impl Iterator<Item = (u64, usize)> {
    let small = (0..120).map(|seed| (seed, 3 + seed as usize % 12));
    small.chain([(120, 40), (121, 40), (122, 200), (123, 1000)])
}

/// Returns a cluster that loses up to 5% of its packets, and has a firewall on some nodes.
fn lossy(seed: u64, size: usize, max_unavailable: usize, tunnel: Tunnel) -> Cluster {
    let mut cluster = Cluster::new(seed, size, max_unavailable, tunnel);
    cluster.loss = [0.0, 0.01, 0.05][cluster.rng.usize(..3)];
    for _ in 0..cluster.rng.usize(..size) {
        cluster.any_node().is_shy = true;
    }
    cluster
}

/// Returns the most nodes that may at once take a change that both ends of a tunnel need. With one
/// more, half of a node's probed peers may have taken the change too.
fn safe_at_once(size: usize) -> usize {
    (size - 1).min(10).div_ceil(2)
}

/// Runs the rollout to its end, and asserts that every running node is updated and ready.
#[track_caller]
fn assert_completes(cluster: &mut Cluster, seed: u64) {
    cluster.run_to_the_end();
    let running = cluster.nodes.iter().filter(|node| node.is_running());
    let stages: Vec<ProbationStage> = running.clone().map(|node| node.stage()).collect();
    assert!(
        running.clone().all(|node| node.is_ready()),
        "seed {seed}: {stages:?}"
    );
    assert!(cluster.updated() >= running.count(), "seed {seed}");
}

#[test]
fn a_harmful_change_stops_within_max_unavailable_and_its_undo_completes() {
    for (seed, size) in cases() {
        for harm in HARMS {
            let most = if harm == Tunnel::OtherPort {
                safe_at_once(size)
            } else {
                size.div_ceil(2)
            };
            let max_unavailable = fastrand::Rng::with_seed(seed).usize(1..=most);
            let mut cluster = lossy(seed, size, max_unavailable, Tunnel::Good);

            cluster.apply(1, harm);
            cluster.run_to_the_end();
            assert_eq!(cluster.updated(), max_unavailable, "seed {seed}, {harm:?}");

            cluster.apply(0, Tunnel::Good);
            assert_completes(&mut cluster, seed);
        }
    }
}

#[test]
fn a_harmful_change_stops_although_some_nodes_are_off_or_removed() {
    for (seed, size) in cases().filter(|(_, size)| *size > 5) {
        let mut cluster = lossy(seed, size, 2, Tunnel::Good);
        cluster.nodes[0].is_on = false;
        cluster.nodes[2].is_removed = true;
        cluster.apply(1, HARMS[seed as usize % 3]);
        cluster.run_to_the_end();
        assert_eq!(cluster.updated(), 1, "seed {seed}");
    }
}

#[test]
fn a_harmless_change_completes_whatever_happens_to_other_nodes() {
    for (seed, size) in cases() {
        // Each node that is off uses up one of `max_unavailable`, gate or no gate.
        let mishaps = (size - 2).min(4);
        let mut cluster = lossy(seed, size, mishaps + 1 + size / 10, Tunnel::Good);
        cluster.any_node().is_blocked = seed % 2 == 0;
        // Nothing tells a node that hides its address and goes off from a path that is lost.
        for node in &mut cluster.nodes {
            node.is_shy &= size > 10;
        }

        cluster.apply(1, Tunnel::Good);
        for _ in 0..mishaps {
            let ticks = cluster.rng.u64(..12);
            cluster.run_for(ticks);
            match cluster.rng.u8(..4) {
                0 => cluster.any_node().is_on = false,
                1 => cluster.any_node().is_removed = true,
                2 => cluster.reboot(),
                _ => {}
            }
        }
        assert_completes(&mut cluster, seed);
    }
}

#[test]
fn the_cure_of_an_earlier_fault_completes() {
    for (seed, size) in cases() {
        let fault = [Tunnel::Dead, Tunnel::Narrow][seed as usize % 2];
        let mut cluster = lossy(seed, size, 1 + size / 10, fault);
        for _ in 0..cluster.rng.usize(..size) {
            cluster.any_node().tunnel = Some(Tunnel::Good);
        }
        cluster.apply(1, Tunnel::Good);
        assert_completes(&mut cluster, seed);
    }
}

/// This test and the next each show a limit of the gate.
#[test]
fn nodes_that_take_another_port_together_answer_each_other() {
    let escapes = |size, max_unavailable| {
        let has_escaped = |seed: &u64| {
            let mut cluster = Cluster::new(*seed, size, max_unavailable, Tunnel::Good);
            cluster.apply(1, Tunnel::OtherPort);
            cluster.run_to_the_end();
            cluster.updated() > max_unavailable
        };
        (0..10).filter(has_escaped).count()
    };
    for size in 3..=11 {
        assert_eq!(escapes(size, safe_at_once(size)), 0, "{size} nodes");
        assert_eq!(escapes(size, safe_at_once(size) + 1), 10, "{size} nodes");
    }
}

#[test]
fn a_reboot_of_the_whole_cluster_lets_a_held_change_through() {
    let mut cluster = Cluster::new(0, 5, 1, Tunnel::Good);
    cluster.apply(1, Tunnel::Dead);
    cluster.run_to_the_end();
    assert_eq!(cluster.updated(), 1);

    // Every pod is unready, so each is replaced, and no node has a tunnel to compare with.
    cluster.reboot();
    cluster.run_to_the_end();
    assert_eq!(cluster.updated(), 5);
}

#[test]
fn a_family_that_is_lost_is_not_outvoted_by_the_other() {
    let all = Reachability {
        small: true,
        full: true,
        node: true,
    };
    let mut seen = vec![
        peer_result(1, all),
        peer_result(2, all),
        peer_result(3, all),
    ];
    seen[2].peer.range = "fd00:10:244:3::/64".parse().unwrap();
    let mut probation = Probation::open(None, &seen, None);

    let mut stage_with = |families_without_peers| {
        let round = GateRound {
            began: Duration::ZERO,
            subnet_stamp: Some(Digest::of(b"")),
            results: &seen[..2],
            families_without_peers,
        };
        probation.advance(ProbationStage::AwaitsFlanneld, &round)
    };
    assert_eq!(stage_with(&[Family::Ipv6]), ProbationStage::Held);
    assert_eq!(stage_with(&[]), ProbationStage::Settling(Duration::ZERO));
}
