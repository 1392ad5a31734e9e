//! TOUR

mod gate;
mod list;
mod peer;
mod probation;
mod probe;
mod round;

pub use gate::Gate;
pub use list::{NoPeerList, PeerList, list_peers, subnet_path};
#[cfg(test)]
pub use peer::Reachability;
pub use peer::{MissingEntry, Peer, PeerResult, PeerState};
pub use probe::{probe_and_ping_peers, probe_peers};
pub use round::{
    GateStatus, PROBATION, PeerRound, close_probation, open_probation, run_round, subnet_file_stamp,
};
