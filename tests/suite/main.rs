//! Black-box tests of the built binary, on real directories and loopback servers.
//!
//! Plugins here are stand-ins: shell scripts that answer `VERSION`. Tests that need root, the
//! `checkpoints` feature or other programs are ignored by default, and `.ci/run` runs them.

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
mod disks;
mod doctor;
mod doctor_live;
mod doctor_runtimes;
mod download_limits;
mod downloads;
mod fetch;
mod fixture_0_2_0;
mod flannel_archives;
mod ground_truth;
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
mod originals;
mod preview;
mod private_values;
mod proxies;
mod ranges;
mod recovery;
mod remedies;
mod reporting;
mod rollback;
mod secrets;
mod settings;
mod sources;
mod support;
mod sweep;
mod takeover;
mod trial;
mod uninstall;
mod waiting;
mod watch;
mod watch_inputs;
mod watch_limits;
mod watch_survival;
