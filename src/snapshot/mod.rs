//! The node as a plain value.

pub mod config_file;
pub mod runtime;
pub mod trial;
