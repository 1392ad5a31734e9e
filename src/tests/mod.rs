//! What the unit tests of several layers share: a node that exists only in memory.
//!
//! - `samples.rs` makes plugins, configs and goals.
//! - `memory.rs` is the node, and applies plans to it.
//! - `reading.rs` answers a snapshot's questions from it.
//!
//! `prediction.rs` is a test of several layers at once, on the real directories of `random_node.rs`.

mod memory;
mod prediction;
mod random_node;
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
