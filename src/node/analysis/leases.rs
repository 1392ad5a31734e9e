//! The leases that host-local has handed out on a network, and how many addresses are left.

use std::net::IpAddr;

use crate::cni::{AddressRange, NetworkConfig};
use crate::node::snapshot::Snapshot;
use crate::sys::{Result, text};

/// Returns true if two networks keep their leases in one directory, so that neither hands out an
/// address that the other has.
pub fn share_leases(snapshot: &Snapshot, first: &NetworkConfig, second: &NetworkConfig) -> bool {
    snapshot.is_same_dir(&first.lease_dir(), &second.lease_dir())
}

/// Returns the addresses that host-local has handed out on this network.
pub fn leases(snapshot: &Snapshot, config: &NetworkConfig) -> Result<Vec<IpAddr>> {
    let names = snapshot.reads.names.get(&config.lease_dir())?;
    Ok(names
        .iter()
        .filter_map(|name| name.to_str()?.parse().ok())
        .collect())
}

/// How much is taken of one set of ranges, from which each pod gets one address.
pub struct RangeUsage {
    /// The set's subnets, as a list for messages.
    pub subnets: String,
    /// How many addresses the set has for pods.
    pub size: u128,
    /// The addresses that have a lease, in order.
    pub taken: Vec<IpAddr>,
}

impl RangeUsage {
    pub fn of(snapshot: &Snapshot, config: &NetworkConfig, set: &[AddressRange]) -> Result<Self> {
        let mut taken = leases(snapshot, config)?;
        taken.retain(|address| set.iter().any(|range| range.hands_out(*address)));
        taken.sort();
        let sizes = set.iter().map(AddressRange::size);
        Ok(Self {
            subnets: text::list(set.iter().map(|range| range.subnet)),
            size: sizes.fold(0, u128::saturating_add),
            taken,
        })
    }

    /// Returns how many addresses are free.
    pub fn left(&self) -> u128 {
        self.size.saturating_sub(self.taken.len() as u128)
    }

    pub fn is_exhausted(&self) -> bool {
        !self.taken.is_empty() && self.left() == 0
    }
}
