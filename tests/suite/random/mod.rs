//! Generators of random cases, each with the code that judges them. There are no tests here: the
//! folders of `main.rs` run a few seeds, and `long.rs` runs many.
//!
//! - `model/` draws a history of commands, foreign writes and kills, and checks that nothing is
//!   lost.
//! - `agreement/` draws one node with a runtime and rival configs, and compares what the commands
//!   say of it.
//! - `foreign_files.rs` has the plugins and configs that those two draw from.
//! - `commands/` draws commands for nodes with running pods, to test the check before a change with
//!   real plugins and real packets.
//! - `mutants.rs` draws mistakes in a config, to test the trial with real plugins.
//! - `traffic/` draws faults in a cluster's network, to test `doctor` with real pings.

pub mod agreement;
pub mod commands;
mod foreign_files;
pub mod model;
pub mod mutants;
pub mod traffic;

use fastrand::Rng;

fn one_in(rng: &mut Rng, count: usize) -> bool {
    rng.usize(0..count) == 0
}

fn pick<T: Copy>(rng: &mut Rng, items: &[T]) -> T {
    items[rng.usize(0..items.len())]
}
