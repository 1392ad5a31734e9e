//! The peer check, which finds out whether this node reaches the pods of other nodes, and the gate,
//! which stops a rollout at the first node that no longer does.
//!
//! # Words
//!
//! - A **peer** is another node's pod range, in one address family. A dual-stack node is two peers.
//! - A peer's **path** is the link by which packets to it leave this node.
//! - A **round** probes some peers once, and gives a `PeerResult` for each.
//! - A **probation** is the time for which the gate keeps a new pod unready. Its **baseline** is
//!   the peers that answered before the pod's flanneld started.
//!
//! # How peers are checked
//!
//! 1. `list.rs` lists the peers from the routes, neighbour entries and FDB entries that flanneld
//!    has given the kernel. The check knows no network but flannel's.
//! 2. `probe.rs` sends each chosen peer a full-size packet, addressed to its pod range. Its TTL is
//!    1, so the peer's own kernel answers "time exceeded", and no pod is needed. A silent peer also
//!    gets a small packet, and TCP in case a firewall drops ICMP. The node's own address is tried
//!    too, to tell a broken path from a node that is switched off.
//! 3. `peer.rs` defines a peer, and sums its answers up as a `PeerState`.
//!
//! The watcher runs rounds regularly, and `doctor` probes when it is run. Both turn the results
//! into findings with `crate::doctor::peer_findings`.
//!
//! # How the gate works
//!
//! With `peer-check = gate`, `install` ends by running a round and writing its baseline to
//! `probation.json` in the state dir. The watcher reports the pod as unready while that probation
//! is open, so the DaemonSet's rollout waits. Once flanneld has started, the watcher probes the
//! baseline again, and closes the probation when the node is no worse off than before.
//!
//! `probation/` has the rules, as a pure state machine. `gate.rs` connects it to the file and to
//! the rounds. `revisions.rs` remembers which of the DaemonSet's revisions have passed.
//!
//! # Rules
//!
//! - The gate fails open. If the peers cannot be checked, or the probation cannot be read or
//!   written, that is logged and the node passes.
//! - An undo is never held, and a pod that has passed is never made unready.
//! - Any answer proves a path. Silence counts only if an answer could have got in.
//! - The number of probes does not grow with the cluster.
//!
//! Start at `PeerSurvey` in `probe.rs`, then read `probation/mod.rs`.

mod gate;
mod list;
mod peer;
mod probation;
mod probe;
mod revisions;

pub use gate::{Gate, GateStatus, OpenProbation, PROBATION, open_probation, skip_gate};
pub use list::{NoPeerList, PeerList, flanneld_subnet_file, list_peers};
#[cfg(test)]
pub use peer::Reachability;
pub use peer::{MissingEntry, Peer, PeerResult, PeerState};
pub use probe::{PeerSurvey, probe_and_ping_peers, probe_peers, subnet_file_stamp};

/// The UDP port that flanneld gives a new VXLAN link if net-conf.json names none.
pub const DEFAULT_VXLAN_PORT: u16 = 8472;
