//! Plain values. Nothing here reads or writes.

pub mod arch;
pub mod checksum;
pub mod digest;
pub mod globs;
pub mod names;
pub mod version;
pub mod warning;
