//! Keeps a node's CNI plugins and network config exactly as declared. See docs/architecture.md.
//!
//! The manual's glossary is in docs/README.md. The code uses these words as well:
//!
//! - **generation:** one declared state: a map from node path to the file that belongs there, with
//!   its sources and rules.
//! - **goal:** what a run is asked for. It comes to a generation, the *target*.
//! - **claim:** whose a path is, and what goes back there: foreign, guarded, unguarded or vacated.
//! - **original:** what we displaced. It is a *backup* of one of three kinds: first, retaken or
//!   later.
//! - **leftover:** a file that we wrote and no longer declare.
//! - **snapshot:** what one look at the node found, errors included.
//! - **analysis:** what the runtime makes of a snapshot: the live configs, their chains, plugin
//!   copies and leases.
//! - **survey:** a snapshot compared with a generation. A difference is *drift*.
//! - **plan, step:** the renames that lead to the target, in order; one rename, with its path's
//!   state before and after.
//! - **change, repair:** a plan that alters the record, and happens whole or not at all; one that
//!   only removes drift.
//! - **intent:** a change, written down before its first rename.
//! - **peer:** another node's pod range, in one address family.
//! - **round, sighting:** one probe of up to ten peers of each family; what it learnt of one.
//! - **probation, baseline:** the time for which the gate keeps a new pod unready; the peers that
//!   answered before it.
//! - **refill:** to put back into the store a plugin that it has lost.
//!
//! The check of other nodes has the same layers as the rest. `analysis/peers.rs` lists them from
//! the kernel's tables, `observe/peers.rs` probes them through `sys/packets.rs`, and
//! `findings/peers.rs` judges the answers. The gate is the state machine in `model/probation.rs`:
//! `rounds.rs` opens a probation for `install`, and `watch/gate.rs` feeds it rounds until it
//! closes.
//!
//! So has `doctor`'s measurement from pods. `observe/namespaces.rs` reads their namespaces,
//! `analysis/attached.rs` names them and chooses up to three, `observe/traffic.rs` probes from
//! those, and `findings/traffic/` reports each loss after its causes.

mod cli;
mod cni;
mod doctor;
mod download;
#[cfg(feature = "fuzzing")]
pub mod fuzz;
mod install;
mod node;
mod peers;
mod settings;
mod state;
mod sys;
#[cfg(test)]
mod tests;
mod trial;
mod watch;

/// Runs the command line. The library exists so that `fuzz/` can call the parsers, and promises
/// nothing to other programs.
pub fn main() -> std::process::ExitCode {
    #[cfg(all(target_env = "gnu", target_feature = "crt-static"))]
    sys::glibc::use_built_in_resolver();
    trial::serve_if_asked().unwrap_or_else(cli::run)
}

/// The same cases on every run, so that a property test is never flaky.
#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    use proptest::test_runner::{Config, RngSeed};

    Config {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Config::default()
    }
}
