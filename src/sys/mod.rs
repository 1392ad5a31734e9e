//! The operating system: files, rooted paths, processes, threads, cgroups and netlink. Nothing here
//! decides what belongs on a node.
//!
//! - A write that must survive a power cut goes through `durable.rs`.
//! - `Root` turns a node's path into a real one, and lets no symlink lead out of `--root`.
//! - `file.rs` reads within a limit, and refuses a FIFO where a file of the node should be.
//! - `process.rs` runs a program within limits of time and output, and ends all that it started.
//! - `checkpoint.rs` does nothing unless the build has the `checkpoints` feature.
//!
//! Start at `root.rs` and `durable.rs`, on which the commit protocol rests. Each of the other files
//! can be read alone.

pub mod cgroup;
pub mod checkpoint;
pub mod clock;
pub mod durable;
pub mod file;
#[cfg(all(target_env = "gnu", target_feature = "crt-static"))]
pub mod glibc;
pub mod knock;
pub mod label;
pub mod log;
pub mod namespace;
pub mod netlink;
pub mod packets;
pub mod parallel;
pub mod process;
pub mod root;
pub mod stamp;
