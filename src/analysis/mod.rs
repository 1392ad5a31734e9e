//! What the node's runtime makes of a snapshot. Every command asks here, so they cannot disagree.
//!
//! Nothing here reads or writes, and each question is decided in one file:
//!
//! | question | file |
//! | --- | --- |
//! | Which runtime runs the pods? | `runtime.rs` |
//! | Which libcni does it have, and what can that run? | `libcni.rs` |
//! | Which configs does it load? | `selection.rs` |
//! | Which chain does it run for one, with which copy of each plugin? | `chain.rs` |
//! | Where are a network's leases, and which pods are on it? | `pods.rs` |
//! | Which namespaces are those pods', and which of them are probed? | `attached.rs` |
//! | Which other nodes are there, and which of them are probed? | `peers.rs` |
//! | What does a config meet on the node? | `surroundings.rs` |
//! | Can a sandbox be fair to it? | `fairness.rs`, `host_port.rs` |
//! | What would go wrong for pods that have an address? | `flaws.rs` |
//! | Are our files as declared? | `survey.rs` |
//! | Where does each other config stand beside ours? | `standing.rs` |
//! | Why is a config of ours not published yet? | `wait.rs` |
//!
//! A change is judged by analysing `Snapshot::after`. Start with `whole.rs`, which joins the parts.

pub mod attached;
pub mod callers;
pub mod chain;
pub mod fairness;
pub mod flaws;
pub mod host_port;
pub mod libcni;
pub mod peers;
pub mod pods;
pub mod runtime;
pub mod selection;
pub mod standing;
pub mod surroundings;
pub mod survey;
pub mod wait;
mod whole;

pub use whole::Analysis;
