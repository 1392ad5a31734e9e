//! Tests of how we read a node's container runtime, and predict what it makes of a config.

mod libcni;
mod multus;
mod runtime_settings;
