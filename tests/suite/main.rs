//! Black-box tests of the built binary, on real directories and loopback servers.
//!
//! Plugins here are stand-ins: shell scripts that answer `VERSION`. Tests that need root, the
//! `checkpoints` feature or other programs are ignored by default, and `.ci/run` runs them.
//!
//! These longer runs are on demand:
//!
//! - `cargo test -- --ignored --nocapture soak` makes 10,000 random drifts, in six minutes.
//! - `cargo test --features checkpoints -- --ignored long_model` runs 5,000 random sequences
//!   against the binary in ten minutes, and finds a minimal one for each broken invariant.
//! - `PLANNER_SEQUENCES=100000 cargo test every_sequence` runs the same kind against the planner.
//! - `SWEEP_CALLS=100000 cargo test --features checkpoints -- --ignored sweep::` fails every system
//!   call on a node or state path once, in each command. It needs root and strace.

mod cli;
mod dependencies;
mod doctor;
mod download;
mod install;
mod node;
mod peers;
mod settings;
mod state;
mod support;
mod trial;
mod watch;
