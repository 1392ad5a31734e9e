//! Transfers one file from one location, and builds the HTTP clients for mirrors and for the
//! Kubernetes API. Which mirror to try, and when to try again, is decided in `../fetch.rs`.
//!
//! # Rules
//!
//! - A server's certificate is always verified. A certificate that is itself among the trusted
//!   roots needs no issuer.
//! - A client gives up on a server that is silent, but not on one that is slow.
//! - The proxy comes from the environment, if the caller wants one. A request to loopback never
//!   goes through a proxy.
//! - Credentials go only to the origin that they are for, and no redirect leads from HTTPS to HTTP.
//! - A transfer that breaks off can be resumed, and its file is handed over only if the digest of
//!   the whole is an accepted one.
//!
//! # Files, from the top layer down
//!
//! - `transfer.rs` stores and hashes the bytes of one archive, remote or local, and shows progress.
//! - `request.rs` sends the GET requests, with their redirects, credentials and ranges.
//! - `failure.rs` sorts what went wrong into kinds, which decide whether a retry is worth it.
//! - `client.rs` builds a client with its time-outs and DNS resolver.
//! - `certificates.rs` decides which servers to trust.
//! - `proxy.rs` decides which proxy a request goes through.
//!
//! Start at `Transfer::download` in `transfer.rs`.

mod certificates;
mod client;
mod failure;
mod proxy;
mod request;
mod transfer;

pub use client::{async_runtime, backoff, build_client, describe_http_error, read_roots};
pub use failure::FetchFailure;
#[cfg(feature = "fuzzing")]
pub use proxy::no_proxy_covers;
pub use request::{Body, HttpSession};
pub use transfer::Transfer;
