//! The node as a plain value: one type for every command.
//!
//! Nothing here reads or writes. A snapshot starts out knowing only what the state dir says. Each
//! question about anything else is noted and answered with an error, never with "nothing there".
//! `observe/` then reads what was noted, and asks again, until no question is new. So a command
//! pays only for what its judgement used, and no flag decides what a plan gets to see.
//!
//! - `Facts` are quick to read, and are read under the lock.
//! - `ProgramResults` take a process to find out, so they are found without the lock.
//! - `Snapshot::after` is the node with a change applied, for the same questions.
//!
//! Start with `part.rs`, then `view.rs`.

mod change;
mod config_file;
mod facts;
mod lookup;
mod queries;
mod runtime;

pub use change::{NodeChange, StoredState};
pub use config_file::{ConfigContent, ConfigFile, DropIn};
pub use facts::{Attachment, Disk, FileReads, ProgramResults, RESULTS_DIR, Stat};
pub use lookup::Lookup;
pub use queries::Snapshot;
pub use runtime::{
    CriSwitch, InstalledRuntime, Libcni, LibcniRange, NomadSettings, Runtime, RuntimeKind,
    Runtimes, SocketState,
};
