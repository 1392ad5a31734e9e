//! Whether a config's bridge can live beside the links that the node has now.

use std::fmt;

use ipnet::IpNet;

use super::config::NetworkConfig;
use super::interface::{Interface, Range, interfaces};
use super::subnet::SubnetFile;
use crate::model::network::{Link, Network};

#[derive(Clone, Debug, PartialEq)]
pub enum Clash {
    NotABridge {
        name: String,
        kind: String,
    },
    /// The bridge plugin refuses to add its own address beside this one.
    OtherAddress {
        name: String,
        address: IpNet,
        wanted: IpNet,
    },
    /// Pods would start, and the node would route their addresses to the other bridge.
    ServedByOther {
        name: String,
        other: String,
        subnet: IpNet,
    },
}

pub fn find(config: &NetworkConfig, subnet_file: Option<&SubnetFile>, network: &Network) -> Option<Clash> {
    interfaces(config, subnet_file).iter().find_map(|interface| of_bridge(interface, network))
}

fn of_bridge(interface: &Interface<'_>, network: &Network) -> Option<Clash> {
    let name = interface.bridge()?.to_owned();
    let link = network.link(&name);
    if let Some(link) = link.filter(|link| !link.is_bridge()) {
        return Some(Clash::NotABridge { name, kind: link.kind.clone() });
    }
    // With a VLAN, the gateway's address goes on a link of its own.
    if !interface.is_gateway() || interface.setting("vlan").is_some_and(|vlan| *vlan != 0) {
        return None;
    }

    for set in interface.range_sets() {
        if let Some(address) = link.and_then(|link| obstructing_address(link, &set))
            && !interface.is_on("forceAddress")
        {
            return Some(Clash::OtherAddress { name, address, wanted: set[0].gateway_address() });
        }
        let others = network.links.iter().filter(|other| other.is_bridge() && other.is_up && Some(*other) != link);
        for other in others {
            // A wider subnet elsewhere does no harm, since the narrower route wins.
            let serves = |range: &&Range| other.addresses.iter().any(|address| range.subnet.contains(&address.trunc()));
            if let Some(range) = set.iter().find(serves) {
                return Some(Clash::ServedByOther { name, other: other.name.clone(), subnet: range.subnet });
            }
        }
    }
    None
}

/// The plugin allows one IPv4 address, and any number of IPv6 addresses that do not overlap.
fn obstructing_address(bridge: &Link, set: &[Range]) -> Option<IpNet> {
    if set.iter().any(|range| bridge.addresses.contains(&range.gateway_address())) {
        return None;
    }
    let wanted = set[0].gateway_address();
    bridge.addresses.iter().copied().find(|address| match (address, wanted) {
        (IpNet::V4(_), IpNet::V4(_)) => true,
        _ => address.contains(&wanted.addr()) || wanted.contains(&address.addr()),
    })
}

impl Clash {
    /// The link that is in the way.
    pub fn obstacle(&self) -> &str {
        match self {
            Self::NotABridge { name, .. } | Self::OtherAddress { name, .. } => name,
            Self::ServedByOther { other, .. } => other,
        }
    }
}

impl fmt::Display for Clash {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::NotABridge { name, kind } if kind.is_empty() => {
                write!(f, "{name} is a link of the node, and no bridge")
            }
            Self::NotABridge { name, kind } => write!(f, "{name} is a {kind} link of the node, and no bridge"),
            Self::OtherAddress { name, address, wanted } => {
                write!(f, "the bridge {name} has the address {address}, and pods need it to have {wanted}")
            }
            Self::ServedByOther { name, other, subnet } => {
                write!(f, "the bridge {other} already serves {subnet}, so nothing would reach pods on {name}")
            }
        }
    }
}
