//! Black-box tests of the built binary, on real directories and loopback servers.
//!
//! The folders follow those of `src`. `support/` makes nodes, mirrors and clusters, and `random/`
//! generates random cases. Plugins are stand-ins, shell scripts that answer `VERSION`, unless a
//! test takes the real ones from the lab that `.ci/install` builds.
//!
//! There are three kinds of test:
//!
//! - `cargo test` runs those that need no root. Add `--test suite doctor::` for one folder.
//! - `cargo test -- --ignored` runs those that are slow, or need root, the lab or another
//!   program. Each gives its reason in `#[ignore]`. One needs
//!   `CNI_RELEASES=$(scripts/build-released)`.
//! - `cargo test --test long` runs the long ones in `long.rs`.
//!
//! A variable makes some of the ordinary tests search further:
//!
//! ```text
//! PLANNER_SEQUENCES=100000 cargo test --lib install::plan::tests::sequences
//! PREDICTED_NODES=1000 cargo test --lib tests::prediction
//! SWEEP_CALLS=100000 cargo test --test suite -- --ignored \
//!     failed_system_calls::
//! ```

mod cli;
mod dependencies;
mod doctor;
mod download;
mod install;
mod node;
mod peers;
mod random;
mod settings;
mod state;
mod support;
mod trial;
mod watch;
