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

pub mod any_path;
mod arch;
mod cgroup;
pub mod checkpoint;
pub mod checksum;
pub mod clock;
mod digest;
pub mod durable;
mod error;
pub mod file;
#[cfg(all(target_env = "gnu", target_feature = "crt-static"))]
pub mod glibc;
mod globs;
pub mod log;
mod names;
mod namespace;
mod network;
pub mod packets;
pub mod parallel;
mod ping;
pub mod process;
mod root;
pub mod selinux;
pub mod text;
mod warning;

pub use arch::{Arch, ELF_MAGIC, is_program};
pub use digest::{CHUNK, Digest, Hasher};
pub use error::{Context, Error, ErrorKind, Result, if_present};
pub use file::Stamp;
pub use globs::Globs;
pub use names::{
    TEMP_PREFIX, base_name, default_directories, is_config_name, is_file_name, is_list_name, parent,
};
pub use namespace::Namespace;
pub use network::{Family, GatewayRoute, Hop, Link, Neighbour, NetworkState, RouteTables, Vxlan};
pub use packets::{Pace, ProbeReplies, ProbeReply, ProbeTarget};
pub use ping::{PingResult, answers_ping, ping_host};
pub use root::{Root, names_in, names_where};
pub use text::PublicText;
pub use warning::{Warning, WarningKind};
