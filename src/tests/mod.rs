//! What the unit tests of several layers share: a node that exists only in memory.
//!
//! - `samples.rs` makes plugins, configs and goals.
//! - `memory.rs` is the node, and applies plans to it.
//! - `reading.rs` answers a snapshot's questions from it.

mod memory;
mod reading;
pub mod samples;

pub use memory::{Disk, Memory};
