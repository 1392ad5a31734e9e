//! Tests of the probes to other nodes, and of the gate that holds a rollout when they fail.

mod firewalls;
mod gate;
mod pod;
mod probes;
mod reports;
mod rollouts;
