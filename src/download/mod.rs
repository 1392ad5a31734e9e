//! Archives of plugins: where they are, how they are verified, and what they hold.
//!
//! - An archive is hashed as it arrives, and unpacked only if its digest is an accepted one. The
//!   exception is what the image has already unpacked; `unpacked.rs` says why that is trusted.
//! - The digest comes from a pin, from `catalog.rs`, or from a `.sha256` beside the archive. A
//!   `.sha256` is not trusted over plain HTTP, except from loopback.
//! - No name in an archive becomes a path. Programs go into the run's workspace, by digest.
//! - An archive is streamed, within limits on its size and on the number of its members.
//!
//! Start at `download::get`, which tries each mirror through `transfer.rs`, `body.rs` and
//! `http.rs`. Then read `archive::unpack`, which `tar.rs` and `zip.rs` feed. Which archive is
//! wanted is decided in `crate::install::resolve`.

mod archive;
mod catalog;
mod checksum_file;
mod fetch;
mod http;
mod mirror;
mod sources;
mod unpacked;

#[cfg(feature = "fuzzing")]
pub use archive::fuzz;
pub use archive::{UnpackOptions, unpack};
pub use fetch::{DownloadHooks, DownloadRequest, VerifiedArchive, fetch_archive};
#[cfg(feature = "fuzzing")]
pub use http::no_proxy_covers;
pub use http::{async_runtime, backoff, build_client, describe_http_error, read_roots};
pub use mirror::write_mirror;
pub use sources::{WantedArchive, check_only_names, release_choice, warn_if_unpinned};
pub use unpacked::{ArchiveContents, ObtainedArchive, take_from_image};
