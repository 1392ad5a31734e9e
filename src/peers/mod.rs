//! TOUR

mod gate;
mod list;
mod peer;
mod probation;
mod probe;

pub use gate::{Gate, GateStatus, PROBATION, close_probation, open_probation};
pub use list::{NoPeerList, PeerList, list_peers, subnet_path};
#[cfg(test)]
pub use peer::Reachability;
pub use peer::{MissingEntry, Peer, PeerResult, PeerState};
pub use probe::{PeerRound, probe_and_ping_peers, probe_peers, run_round, subnet_file_stamp};
