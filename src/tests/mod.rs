//! The code that the unit tests of several folders share.
//!
//! - `samples.rs` makes plugins, configs and goals.
//! - `memory.rs` is a node that exists only in memory, and applies plans to it.
//! - `reading.rs` answers a snapshot's questions from that node.
//! - `disk_node.rs` is a node in a temporary directory.
//! - `generator.rs` draws random goals and foreign writes, for either kind of node.
//!
//! `prediction.rs` holds the tests that span the planner, the analysis and a real run.

mod disk_node;
pub mod generator;
mod memory;
mod prediction;
mod reading;
pub mod samples;

#[cfg(test)]
pub use memory::{Disk, Memory};

/// Breaks long lines at spaces, so that a golden text fits the width of the source.
pub fn wrap(text: &str) -> String {
    const WIDTH: usize = 84;
    let mut wrapped = String::new();
    for mut line in text.lines() {
        while let Some((head, _)) = line.get(..WIDTH).and_then(|start| start.rsplit_once(' ')) {
            wrapped.extend([head, "\n    "]);
            line = &line[head.len() + 1..];
        }
        wrapped.extend([line, "\n"]);
    }
    wrapped
}
