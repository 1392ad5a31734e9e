//! Upstream releases: where they are, how they are verified, and what their archives hold.

pub mod archive;
mod body;
pub mod catalog;
pub mod client;
mod decompress;
pub mod download;
mod http;
mod members;
mod outlet;
mod progress;
mod tar;
mod transfer;
mod trust;
pub mod unpacked;
mod zip;
