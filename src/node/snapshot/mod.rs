//! The node as a plain value, which every command judges. Nothing in this folder does I/O.
//!
//! A snapshot starts out knowing only what the state dir says. A question about anything else is
//! noted and answered with an error, never with "nothing there". `Observer` in `read/` then reads
//! what was noted, and the judgement is repeated. So a command pays only for the facts that it
//! uses, and no flag decides what a plan gets to see.
//!
//! - `lookup.rs`: `Lookup`, the map that notes the keys which it lacks.
//! - `facts.rs`: one `Lookup` for each kind of fact. `FileReads` are quick, and may be read under
//!   the lock. `ProgramResults` take a process to find out, and are found without the lock.
//! - `queries.rs`: `Snapshot` and its questions about files. `Snapshot::after` answers the same
//!   questions for the node as a planned change would leave it.
//! - `change.rs`: what the state dir says, and the description of a planned change.
//! - `config_file.rs`: a file of a conf dir, parsed.
//! - `runtime.rs`: a container runtime's settings, and the rules in which runtimes differ.
//! - `runtime_reply.rs`: what a running runtime says over its socket.
//!
//! Start with `lookup.rs`, then read `queries.rs`.

mod change;
mod config_file;
mod facts;
mod lookup;
mod queries;
mod runtime;
mod runtime_reply;

pub use change::{NodeChange, StoredState};
pub use config_file::{ConfigContent, ConfigFile, DropIn};
pub use facts::{Attachment, Disk, FileReads, PortMapping, ProgramResults, RESULTS_DIR, Stat};
pub use lookup::Lookup;
pub use queries::{SIGNS_OF_A_HOST, Snapshot};
pub use runtime::{
    CriSwitch, Libcni, LibcniRange, NomadSettings, Runtime, RuntimeKind, Runtimes, SettingsFault,
};
pub use runtime_reply::{CniSettings, LoadedNetwork, RuntimeReply, SocketState};
