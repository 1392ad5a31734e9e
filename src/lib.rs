//! Installs a node's CNI plugins and network config safely, and keeps them repaired.
//!
//! Each folder is one feature, and its `mod.rs` opens with a tour that defines the folder's words.
//! docs/architecture.md says what each folder is for, and where a change goes. A good place to
//! start is `install/mod.rs`, which follows one `install` from the settings to the disk.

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
