//! Plain values. Nothing here reads or writes.

pub mod any_path;
pub mod arch;
pub mod checksum;
pub mod claim;
pub mod contest;
pub mod digest;
pub mod entry;
pub mod event;
pub mod generation;
pub mod globs;
pub mod intent;
pub mod names;
pub mod network;
pub mod origin;
pub mod program;
pub mod record;
pub mod step;
pub mod trust;
pub mod unfilled;
pub mod verdict;
pub mod version;
pub mod warning;
