//! The values that every other folder speaks in. Nothing here reads or writes.
//!
//! A `Generation` is one declared state of the node, and the `Record` holds the current and the
//! previous one. A `Claim` says whose a path is, an `Entry` what stands there, and a `Step` changes
//! one. Paths carry no `--root`.
//!
//! Many of these are stored in the state dir, where a field may be added and never changed.
//!
//! Start with `generation.rs`, then `claim.rs`.

pub mod any_path;
pub mod arch;
pub mod checksum;
pub mod claim;
pub mod contest;
pub mod digest;
pub mod entry;
pub mod event;
pub mod firewall;
pub mod generation;
pub mod globs;
pub mod intent;
pub mod names;
pub mod network;
pub mod origin;
pub mod peer;
pub mod probation;
pub mod probe;
pub mod program;
pub mod record;
pub mod refusal;
pub mod step;
pub mod traffic;
pub mod trust;
pub mod unfilled;
pub mod verdict;
pub mod version;
pub mod warning;
