//! Reads the node, to fill a snapshot. Nothing here writes to the node, and nothing here judges.
//!
//! - What cannot be read stays an error. It is never taken for absent.
//! - Other programs' files cost a bounded amount of time and memory.
//! - `probe.rs`, `firewall/` and containerd's release start programs, and `peers.rs` and
//!   `traffic.rs` wait for packets, so they never run under the lock.
//!
//! Start with `observer.rs`, which has one line for each kind of fact.

pub mod binary;
mod configs;
pub mod discards;
pub mod entries;
pub mod files;
pub mod firewall;
pub mod inspect;
pub mod namespaces;
mod network;
pub mod node;
pub mod observer;
pub mod peers;
pub mod plugin_files;
mod pods;
pub mod probe;
pub mod runtime;
pub mod traffic;
