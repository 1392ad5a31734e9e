//! Finds out whether a config's bridge can work beside the links that the node already has.

use std::fmt;

use ipnet::IpNet;

use super::config::NetworkConfig;
use super::interface::{AddressRange, Interface, interfaces};
use super::subnet_file::SubnetFile;
use crate::sys::{Link, NetworkState};

/// Why a config's bridge cannot work on this node. `name` is the bridge that the config names, and
/// `is_vital` says whether more than pods depend on the link that is in the way.
#[derive(Clone, Debug, PartialEq)]
pub enum BridgeClash {
    /// A link of another kind has the bridge's name.
    NotABridge { name: String, kind: String },
    /// The bridge has `address`, and the bridge plugin refuses to add `wanted` beside it.
    OtherAddress {
        name: String,
        address: IpNet,
        wanted: IpNet,
        is_vital: bool,
    },
    /// The bridge `other` has addresses in `subnet`. Pods would start, but the node would route
    /// their traffic to that bridge.
    ServedByOther {
        name: String,
        other: String,
        subnet: IpNet,
        is_vital: bool,
    },
}

/// Returns the first clash between a bridge of `config` and the links in `network`. `subnet_file`
/// gives the address ranges of a flannel entry.
pub fn find_bridge_clash(
    config: &NetworkConfig,
    subnet_file: Option<&SubnetFile>,
    network: &NetworkState,
) -> Option<BridgeClash> {
    interfaces(config, subnet_file)
        .iter()
        .find_map(|interface| clash_of_entry(interface, network))
}

/// Returns the clash of one entry's bridge, if it has one. The name is checked first. Addresses are
/// checked only if the bridge is to hold the pods' gateway address.
fn clash_of_entry(interface: &Interface<'_>, network: &NetworkState) -> Option<BridgeClash> {
    let name = interface.bridge()?.to_owned();
    let link = network.link(&name);
    if let Some(link) = link.filter(|link| !link.is_bridge()) {
        return Some(BridgeClash::NotABridge {
            name,
            kind: link.kind.clone(),
        });
    }
    interface.gateway_bridge()?;

    // With `forceAddress`, the plugin replaces an address that is in its way.
    let keeps_addresses = !interface.is_on("forceAddress");
    let is_other_live_bridge =
        |other: &&Link| other.is_bridge() && other.is_up && Some(*other) != link;
    for set in interface.range_sets() {
        if keeps_addresses
            && let Some(link) = link
            && let Some(address) = obstructing_address(link, &set)
        {
            let is_vital = network.is_vital(link);
            return Some(BridgeClash::OtherAddress {
                name,
                address,
                wanted: set[0].gateway_address(),
                is_vital,
            });
        }
        for other in network.links.iter().filter(is_other_live_bridge) {
            // Of two bridges with one subnet, the kernel uses the route of the older.
            let loses_to_ours = |address: &IpNet| {
                link.is_some_and(|own| {
                    own.is_up && own.index < other.index && own.addresses.contains(address)
                })
            };
            if let Some(range) = set.iter().find(|range| {
                let mut addresses = other.addresses.iter();
                addresses.any(|address| diverts_traffic(address, range) && !loses_to_ours(address))
            }) {
                let is_vital = network.is_vital(other);
                return Some(BridgeClash::ServedByOther {
                    name,
                    other: other.name.clone(),
                    subnet: range.subnet,
                    is_vital,
                });
            }
        }
    }
    None
}

/// Returns true if the route that comes with another bridge's `address` takes traffic that is meant
/// for `range`. A wider subnet does no harm, since the narrower route wins.
fn diverts_traffic(address: &IpNet, range: &AddressRange) -> bool {
    let has_pods = address.network() <= range.last && range.first <= address.broadcast();
    range.subnet.contains(&address.trunc()) && (has_pods || address.contains(&range.gateway))
}

/// Returns the address on `bridge` that would make the bridge plugin refuse to add the gateway
/// address of `set`.
///
/// The plugin goes through the addresses of that family in order until it meets its own. On the way
/// it allows no IPv4 address, and no IPv6 address that overlaps its own.
fn obstructing_address(bridge: &Link, set: &[AddressRange]) -> Option<IpNet> {
    let wanted = set[0].gateway_address();
    let is_foreign = |address: &IpNet| set.iter().all(|range| range.gateway_address() != *address);
    let of_family = bridge
        .addresses
        .iter()
        .copied()
        .filter(|address| address.addr().is_ipv4() == wanted.addr().is_ipv4());
    let overlaps =
        |address: &IpNet| address.contains(&wanted.addr()) || wanted.contains(&address.addr());
    of_family
        .take_while(is_foreign)
        .find(|address| address.addr().is_ipv4() || overlaps(address))
}

impl BridgeClash {
    /// Returns what the operator should do. Deleting a link is advised only if nothing but pods
    /// depends on it.
    pub fn remedy(&self) -> String {
        let obstacle = self.obstacle();
        match self {
            Self::NotABridge { .. } => "give the config's bridge another name".into(),
            _ if !self.is_obstacle_vital() => {
                format!("correct the config, or drain the node and run `ip link delete {obstacle}`")
            }
            Self::OtherAddress { .. } => {
                format!("{obstacle} carries more than pods, so give the config another bridge")
            }
            Self::ServedByOther { .. } => {
                format!("{obstacle} carries more than pods, so give the config another subnet")
            }
        }
    }

    /// Returns the name of the link that is in the way.
    pub fn obstacle(&self) -> &str {
        match self {
            Self::NotABridge { name, .. } | Self::OtherAddress { name, .. } => name,
            Self::ServedByOther { other, .. } => other,
        }
    }

    /// Returns true if more than pods may depend on the link that is in the way, so that only the
    /// config can give way.
    pub fn is_obstacle_vital(&self) -> bool {
        match self {
            Self::NotABridge { .. } => true,
            Self::OtherAddress { is_vital, .. } | Self::ServedByOther { is_vital, .. } => *is_vital,
        }
    }
}

impl fmt::Display for BridgeClash {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::NotABridge { name, kind } if kind.is_empty() => {
                write!(f, "{name} is a link of the node, and no bridge")
            }
            Self::NotABridge { name, kind } => {
                write!(f, "{name} is a {kind} link of the node, and no bridge")
            }
            Self::OtherAddress {
                name,
                address,
                wanted,
                ..
            } => {
                write!(
                    f,
                    "the bridge {name} has the address {address}, and pods need it to have {wanted}"
                )
            }
            Self::ServedByOther {
                name,
                other,
                subnet,
                ..
            } => {
                write!(
                    f,
                    "the bridge {other} already serves {subnet}, so nothing would reach pods on {name}"
                )
            }
        }
    }
}
