//! The long runs. Each takes minutes, so neither `cargo test` nor CI runs them. Run one by its
//! name:
//!
//! ```text
//! cargo test --test long -- --nocapture long_model
//! ```
//!
//! This target shares `random/` and `support/` with `main.rs`, whose tests run a small sample of
//! the same random cases.

// The long runs use only a part of the shared code. `main.rs` uses all of it, and reports what is dead.
#[allow(dead_code)]
mod random;
#[allow(dead_code, unused_imports)]
mod support;

use std::fs;

use random::commands::Outcome;
use random::mutants::{self, Truth};
use random::{agreement, commands, model, traffic};
use support::*;

/// Runs 5,000 random sequences in twenty minutes, and finds a minimal one for each broken
/// invariant. `MODEL_SEED` and `MODEL_SEQUENCES` choose others.
#[test]
fn long_model_keeps_every_invariant() {
    let first = number_from("MODEL_SEED").unwrap_or(1000);
    model::explore(first..first + number_from("MODEL_SEQUENCES").unwrap_or(5000));
}

/// Compares the commands on 1,000 random nodes. `AGREEMENT_SEED` and `AGREEMENT_SCENES` choose
/// others.
#[test]
fn long_agreement() {
    let first = number_from("AGREEMENT_SEED").unwrap_or(1000);
    agreement::try_seeds(first..first + number_from("AGREEMENT_SCENES").unwrap_or(1000));
}

/// Compares `doctor` with pings on 66 faulty clusters. `TRAFFIC_SEED` and `TRAFFIC_CASES` choose
/// others. It needs root and `.ci/install`.
#[test]
fn long_doctor_agrees_with_pings() {
    let first = number_from("TRAFFIC_SEED").unwrap_or(0);
    let count = number_from("TRAFFIC_CASES").unwrap_or(66);
    traffic::compare(&Vec::from_iter(first..first + count));
}

/// Compares the trial with `cnitool` on 600 mutated configs. It needs root and `.ci/install`.
#[test]
fn long_comparison_with_the_ground_truth() {
    let counts = mutants::compare(600);
    let broken = |is_refused| -> usize {
        [Truth::TakesSomething, Truth::FailsThePod]
            .iter()
            .filter_map(|truth| counts.get(&(*truth, is_refused)))
            .sum()
    };
    assert!(counts[&(Truth::Works, false)] >= 150, "{counts:?}");
    assert!(
        100 * broken(true) >= 98 * (broken(true) + broken(false)),
        "{counts:?}"
    );
}

/// Plays 20 random commands on each of 100 nodes with running pods. `COMMANDS_SEED` and `COMMANDS_NODES` choose
/// others. It needs root and `.ci/install`.
#[test]
fn long_commands_break_no_node() {
    let first = number_from("COMMANDS_SEED").unwrap_or(0);
    let nodes = number_from("COMMANDS_NODES").unwrap_or(100);
    let counts = commands::play(first..first + nodes, 20);
    assert_eq!(counts.get(&Outcome::Missed), None);
    // docs/safety.md describes the six that the default seeds give.
    assert!(counts.get(&Outcome::FalselyRefused) <= Some(&6));
}

/// Makes 10,000 random drifts under one watcher, in six minutes.
#[test]
fn soak_ten_thousand_drifts_leave_the_node_right_and_the_watcher_flat() {
    const PLUGINS: usize = 900;
    let node = Node::new();
    // Many files, so that most drifts are accidents to repair at once, and some become contests.
    let many = tarball(OLD, |builder| {
        for number in 0..PLUGINS {
            add_file(builder, &format!("p{number}"), plugin("p", OLD));
        }
    });
    let watcher = node.watch(&format!(
        "{} --no-conflist=false --flannel-version {FLANNEL}",
        node.with_archive(&many)
    ));
    let right = node.files();
    let mut random = fastrand::Rng::with_seed(1);
    let mut drift = |count: usize| {
        for number in 0..count {
            let path = if number % 200 == 0 {
                node.conf(OURS)
            } else {
                node.bin(&format!("p{}", random.usize(..PLUGINS)))
            };
            let _ = match random.u8(..100) {
                0 => fs::write(node.conf("05-stale.conf"), single("stale", "bridge")),
                1..30 => fs::remove_file(path),
                30..55 => fs::write(path, ""),
                55..80 => fs::write(path, format!("foreign {number}")),
                _ => fs::set_permissions(path, std::os::unix::fs::PermissionsExt::from_mode(0o666)),
            };
            std::thread::sleep(std::time::Duration::from_millis(20));
        }
        eventually("the node is right", || {
            watcher.metric("in_sync") == 1 && watcher.metric("contested") == 0
        });
        assert_eq!(node.files(), right);
        (
            watcher.process.figure("status", "VmRSS"),
            names(watcher.process.proc("fd")).len(),
        )
    };
    // The allocator's arenas take the first stretch to fill.
    let (first, early, late) = (drift(2000), drift(3000), drift(5000));
    println!(
        "KiB resident and descriptors: {first:?} after 2,000 drifts, {early:?} after 5,000, {late:?} after 10,000; {} repairs",
        watcher.metric("repairs_total")
    );
    assert!(late.0 < early.0 + 1024 && late.1 <= early.1 + 1);
}
