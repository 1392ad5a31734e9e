//! Runs random sequences of commands, foreign writes, damage and kills against the real binary.
//!
//! `generate` makes a sequence of `operation`s from a seed. `world`, `run` and `watch` perform it,
//! and judge it with `disk`, `foreign`, `checks`, `declaration`, `settings`, `rollback`, `networks`
//! and `pods`. For each broken invariant, `shrink` finds a minimal sequence. To run one seed
//! again:
//!
//! ```text
//! MODEL_SEED=7 MODEL_SEQUENCES=1 cargo test --test long long_model
//! ```

mod checks;
mod declaration;
mod disk;
mod foreign;
mod generate;
pub mod known;
mod networks;
mod operation;
mod pods;
mod rollback;
mod run;
mod settings;
mod shrink;
mod watch;
mod world;

use std::collections::BTreeMap;
use std::ops::Range;
use std::panic::catch_unwind;
use std::time::Instant;

use crate::support::*;
use operation::Operation;
pub use world::World;

/// Runs the sequence of each seed, and returns how many sequences exercised each thing. If an
/// invariant breaks, it panics with a minimal sequence that breaks it.
pub fn explore(seeds: Range<u64>) -> BTreeMap<&'static str, usize> {
    let seeds: Vec<u64> = seeds.collect();
    assert!(!seeds.is_empty(), "there are no sequences to run");
    let start = Instant::now();
    let outcomes = in_parallel(&seeds, |seed| {
        let world = catch_unwind(|| World::after(&generate::sequence(*seed)));
        world.map(|world| (world.seen, world.broken)).ok()
    });

    let mut counts = BTreeMap::new();
    let mut failing_seeds: BTreeMap<&str, Vec<u64>> = BTreeMap::new();
    let mut reports = Vec::new();
    for (seed, outcome) in seeds.iter().zip(outcomes) {
        let Some((seen, broken)) = outcome else {
            reports.push(format!(
                "seed {seed} panicked, as shown above: {:?}",
                generate::sequence(*seed)
            ));
            continue;
        };
        for thing in seen {
            *counts.entry(thing).or_default() += 1;
        }
        for invariant in broken.into_keys() {
            failing_seeds.entry(invariant).or_default().push(*seed);
        }
    }
    println!(
        "{} sequences took {:.0?}. This many exercised: {counts:#?}",
        seeds.len(),
        start.elapsed()
    );

    let failures: Vec<_> = failing_seeds.into_iter().collect();
    reports.extend(in_parallel(&failures, |(invariant, seeds)| {
        report(invariant, seeds)
    }));
    assert!(reports.is_empty(), "\n{}", reports.join("\n\n"));
    counts
}

fn report(invariant: &str, seeds: &[u64]) -> String {
    let evidence = |sequence: &[_]| World::after(sequence).broken.remove(invariant);
    let minimal = shrink::shrink(generate::sequence(seeds[0]), |sequence| {
        evidence(sequence).is_some()
    });

    let first_seeds = &seeds[..seeds.len().min(10)];
    let mut report = format!(
        "BROKEN: {invariant}\n{} sequences, first {first_seeds:?}\n",
        seeds.len()
    );
    report += &format!("MODEL_SEED={} MODEL_SEQUENCES=1 shrinks to:\n", seeds[0]);
    report + &listing(&minimal) + &evidence(&minimal).unwrap_or("it did not fail again".into())
}

pub fn listing(sequence: &[Operation]) -> String {
    let mut listing = String::new();
    for operation in sequence {
        listing += &format!("    {operation}\n");
    }
    listing
}
