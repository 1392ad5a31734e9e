//! Keeps a node's CNI plugins and network config exactly as declared. See docs/architecture.md.

mod analysis;
mod check;
mod cli;
mod cni;
mod commit;
mod desired;
mod error;
mod findings;
mod model;
mod observe;
mod plan;
mod preview;
mod public;
mod rounds;
mod settings;
mod snapshot;
mod source;
mod state;
mod status;
mod sync;
mod sys;
#[cfg(test)]
mod tests;
mod text;
mod trial;
mod watch;

fn main() -> std::process::ExitCode {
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
