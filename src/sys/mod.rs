//! The toolbox that every other folder may use: files, paths under `--root`, processes, threads,
//! network probes, errors and digests. Nothing here decides what belongs on a node.
//!
//! # Rules
//!
//! - A write that must survive a power cut goes through `durable.rs`.
//! - A node path is a path as the node names it, such as `/opt/cni/bin`. A real path is where this
//!   process finds that file. `Root` turns the first into the second, and lets no symlink lead out
//!   of `--root`.
//! - Files are read within a size limit, and a FIFO in the place of a node's file is refused.
//! - Programs run within limits of time and output, and leave no process behind.
//! - Text that anyone but root can read must be a `PublicText`.
//!
//! # Files
//!
//! Other folders keep their files private. Here, the modules whose functions read best with a
//! prefix are public, as in `file::read`, `durable::sync` and `parallel::map`.
//!
//! - Failures: `error.rs` has the crate's `Error`, and `warning.rs` has what does not fail a run.
//! - Paths: `root.rs` resolves node paths, `names.rs` has the rules for file names, `globs.rs`
//!   matches names, and `any_path.rs` stores paths that are not UTF-8.
//! - Files: `file.rs` reads, `durable.rs` writes, and `selinux.rs` gets and sets labels.
//! - Content: `digest.rs` is SHA-256, `checksum.rs` parses checksum files, `text.rs` decodes and
//!   escapes text, and `arch.rs` names CPU architectures.
//! - Network: `network.rs` has links and routes as plain values, `namespace.rs` enters a network
//!   namespace, `packets.rs` probes the path to a host, `ping.rs` pings the host itself, and
//!   `calls.rs` calls a server on it.
//! - This process: `process.rs` runs programs, `parallel.rs` runs threads, `log.rs` writes to
//!   standard error, `clock.rs` tells the time, `cgroup.rs` reads the memory limit, and `glibc.rs`
//!   keeps a static build independent of the host's libraries.
//! - Tests: `checkpoint.rs` injects faults, and only in a build with the `checkpoints` feature.
//!
//! Start with `error.rs`, `root.rs` and `durable.rs`, on which every change to a node rests. Each
//! of the other files can be read alone.

pub mod any_path;
mod arch;
mod calls;
pub mod cgroup;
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
pub use calls::{Call, CallResult, make_calls};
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
