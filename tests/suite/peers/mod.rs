//! Tests of the probes to other nodes, and of the gate that holds a rollout when they fail.

mod gate;
mod probes;
