//! Keeps a node's CNI plugins and network config exactly as declared. See docs/architecture.md.

mod arch;
mod cgroup;
mod checkpoint;
mod checksum;
mod cli;
mod client;
mod cni;
mod desired;
mod digest;
mod doctor;
mod durable;
mod error;
#[cfg(all(target_env = "gnu", target_feature = "crt-static"))]
mod glibc;
mod globs;
mod label;
mod location;
mod log;
mod parallel;
mod process;
mod reconcile;
mod release;
mod root;
mod settings;
mod state;
mod text;
mod version;
mod warning;
mod watch;

fn main() -> std::process::ExitCode {
    #[cfg(all(target_env = "gnu", target_feature = "crt-static"))]
    glibc::use_built_in_resolver();
    cli::run()
}

/// The same cases on every run, so that a property test is never flaky.
#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    use proptest::test_runner::{Config, RngSeed};

    Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}
