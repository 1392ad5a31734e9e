//! Reads the node, to fill a snapshot. Nothing here changes the node or judges it.
//!
//! The rules:
//!
//! - What cannot be read stays an error. It is never taken for absent.
//! - Other programs' files cost a bounded amount of time and memory.
//! - The functions whose names start with `ask_` start a program, so they never run under the lock.
//!
//! A `path` is as the node sees it. A `real` path is the one that this process opens, with `--root`
//! applied.
//!
//! The files:
//!
//! - `observer.rs`: `Observer`, which calls the right reader for each open question. Start here.
//! - `files.rs`: metadata, contents and digests of files.
//! - `configs.rs`: the configs of a conf dir, and their drop-ins.
//! - `binary.rs`: what a plugin's headers show.
//! - `build_info.rs`: the release that a plugin's bytes name.
//! - `absences.rs`: whether a plugin has only just gone.
//! - `run_plugin.rs`: what a plugin says when it is run.
//! - `pods.rs`: libcni's cache of the pods that it has set up.
//! - `network.rs`: links, addresses and routes.
//! - `runtime/`: the container runtimes, by their sockets and their settings.

mod absences;
mod binary;
mod build_info;
mod configs;
mod files;
mod network;
mod observer;
mod pods;
mod run_plugin;
mod runtime;

pub use absences::PluginAbsences;
pub use binary::{program_defect, read_program_header};
pub use files::{EntryCache, stat};
pub use network::is_node_network;
pub use observer::Observer;
pub use run_plugin::{Executable, ask_release, ask_versions, check_resources};
pub use runtime::{ask_runtime_release, runtime_program};
