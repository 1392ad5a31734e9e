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

mod agreement;
mod archives;
mod attached_pods;
mod certificates;
mod check;
mod clock;
mod compatibility;
mod configs;
mod crashes;
mod declared;
mod discard;
mod disks;
mod doctor;
mod doctor_live;
mod doctor_platforms;
mod doctor_remedies;
mod doctor_runtimes;
mod doctor_text;
mod download_limits;
mod downloads;
mod fetch;
mod firewalls;
mod flannel_archives;
mod gate;
mod ground_truth;
mod habits;
mod history;
mod hosts;
mod input_limits;
mod install;
mod interrupted;
mod layers;
mod lists;
mod model;
mod neighbours;
mod networks;
mod older_state;
mod originals;
mod peers;
mod pending;
mod pod_traffic;
mod preview;
mod private_values;
mod proxies;
mod ranges;
mod recovery;
mod regressions;
mod remedies;
mod removal;
mod reporting;
mod rollback;
mod runtime_libcni;
mod runtime_multus;
mod runtime_settings;
mod secrets;
mod settings;
mod sources;
mod support;
mod sweep;
mod traffic_comparison;
mod trial;
mod trial_runtimes;
mod trial_verdicts;
mod uninstall;
mod waiting;
mod watch;
mod watch_inputs;
mod watch_limits;
mod watch_survival;
