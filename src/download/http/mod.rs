//! Transfers files over HTTP.

mod certificates;
mod client;
mod failure;
mod proxy;
mod request;
mod transfer;

pub use client::{async_runtime, backoff, build_client, describe_http_error, read_roots};
pub use failure::HttpFailure;
#[cfg(feature = "fuzzing")]
pub use proxy::no_proxy_covers;
pub use request::{Body, Http};
pub use transfer::Transfer;
