//! Reads the node, to fill a snapshot. Nothing here writes to the node, and nothing here judges.
//!
//! - What cannot be read stays an error. It is never taken for absent.
//! - Other programs' files cost a bounded amount of time and memory.
//! - `probe.rs`, `firewall/` and containerd's release start programs, and `peers.rs` and
//!   `traffic.rs` wait for packets, so they never run under the lock.
//!
//! Start with `observer.rs`, which has one line for each kind of fact.

mod binary;
mod configs;
mod files;
mod network;
mod observer;
mod pods;
mod run_plugin;
mod runtime;

pub use binary::{program_defect, read_program_header};
pub use files::{EntryCache, stat};
pub use network::is_node_network;
pub use observer::Observer;
pub use run_plugin::{Executable, ask_release, ask_versions, check_resources};
pub use runtime::release;
