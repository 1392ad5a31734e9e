//! Tests of how we read a node's container runtime, and predict what it makes of a config.

mod containerd;
mod libcni;
mod multus;
mod runtime_settings;
mod runtime_socket;
