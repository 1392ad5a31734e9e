//! Fetches archives of plugins, verifies them and unpacks them.
//!
//! # Rules
//!
//! - An archive is hashed as it arrives, and is unpacked only if its digest is an accepted one. The
//!   exception is an archive that was unpacked when the container image was built; `unpacked.rs`
//!   says why that is trusted.
//! - The accepted digests are those that the operator has pinned, or else those built into this
//!   binary, or else those in a `.sha256` file beside the archive. A `.sha256` is not trusted over
//!   plain HTTP, except from loopback.
//! - No name in an archive becomes a path. Programs go into the run's workspace, each in a file
//!   named by its digest.
//! - An archive is streamed, within limits on its size and on the number of its members.
//!
//! # Files, in the order in which an install uses them
//!
//! - `sources.rs` turns the settings into a `WantedArchive`: which archive, where to look for it,
//!   and which digests to accept.
//! - `catalog.rs` knows the file names and digests of the upstream releases.
//! - `unpacked.rs` takes the programs from the image, if the image has that archive.
//! - `fetch.rs` otherwise tries the mirrors in order, with retries, until one delivers an archive
//!   with an accepted digest.
//! - `checksum_file.rs` reads the `.sha256` beside an archive for which no digest is known.
//! - `http/` moves the bytes. The watcher also uses its client, for the Kubernetes API.
//! - `archive/` unpacks a verified tar or zip archive.
//!
//! `mirror.rs` is no part of an install. It does the work of the `fetch` command, which writes
//! verified archives into a directory that serves as a mirror for other nodes or in an image.
//!
//! Start at `fetch_archive` in `fetch.rs`, and then read `archive::unpack`. Their caller for an
//! install is `crate::install::resolve`, which decides whether a download is needed at all.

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
