//! What a config gets wrong about this node, although it gives each pod an address. These are
//! among the problems that `problems.rs` lists.

use std::fmt;
use std::net::IpAddr;

use ipnet::IpNet;

use super::leases;
use crate::cni::{Interface, NetworkConfig, SubnetFile, interfaces};
use crate::node::snapshot::Snapshot;
use crate::sys::{Link, NetworkState, Result};

/// What VXLAN over IPv4 adds to a packet. Over IPv6 it adds 70 bytes, but flanneld allows for 50
/// there too, and the kernel then tells each sender.
pub const VXLAN_OVERHEAD: u32 = 50;

/// A way in which a config does not fit the node's network. Its text describes the harm.
#[derive(Clone, Debug, PartialEq)]
pub enum NetworkConflict {
    /// The pods' MTU is larger than the path between nodes can carry.
    MtuTooLarge {
        mtu: u32,
        /// The largest MTU that would fit.
        max_mtu: u32,
        /// The link or path that sets this limit, in words for the message.
        bottleneck: String,
    },
    /// The pods' range takes addresses that the node itself needs.
    RangeOverlap { range: IpNet, taken: TakenAddress },
    /// `host-device` would move the link of this name, by which the node reaches its gateway.
    UplinkTaken(String),
}

/// What a pod range takes from the node.
#[derive(Clone, Debug, PartialEq, strum::Display)]
pub enum TakenAddress {
    #[strum(to_string = "{network} on {link}")]
    Network { network: IpNet, link: String },
    #[strum(to_string = "the node's gateway {0}")]
    Gateway(IpAddr),
    #[strum(to_string = "the node's DNS server {0}")]
    Resolver(IpAddr),
}

/// Returns the conflicts between `config` and the node's network: too large an MTU for flannel, and
/// pod ranges that take addresses which the node needs.
pub fn network_conflicts(
    snapshot: &Snapshot,
    config: &NetworkConfig,
) -> Result<Vec<NetworkConflict>> {
    let subnet_file = snapshot.subnet_file(config)?;
    let empty = NetworkState::default();
    let network = snapshot.network()?.unwrap_or(&empty);
    let interfaces = interfaces(config, subnet_file.as_ref());

    let mut conflicts = Vec::new();
    if config.flannel().is_some()
        && let Some(mtu) = config.pod_mtu(subnet_file.as_ref())
    {
        conflicts.extend(mtu_too_large(snapshot, network, subnet_file.as_ref(), mtu)?);
    }
    for interface in interfaces.iter().filter(|interface| interface.is_gateway()) {
        let subnet_file = subnet_file.as_ref();
        conflicts.extend(range_overlap(
            snapshot,
            config,
            interface,
            subnet_file,
            network,
        )?);
    }
    for interface in interfaces
        .iter()
        .filter(|interface| interface.plugin == "host-device")
    {
        let device = interface.text("device").and_then(|name| network.link(name));
        if let Some(uplink) = device.filter(|link| network.uplink == Some(link.index)) {
            conflicts.push(NetworkConflict::UplinkTaken(uplink.name.clone()));
        }
    }
    Ok(conflicts)
}

/// Returns the conflict if pods' packets of `mtu` bytes are too large to reach other nodes.
fn mtu_too_large(
    snapshot: &Snapshot,
    network: &NetworkState,
    subnet_file: Option<&SubnetFile>,
    mtu: u32,
) -> Result<Option<NetworkConflict>> {
    let Some((max_mtu, bottleneck)) = path_mtu_between_nodes(network, subnet_file) else {
        return Ok(None);
    };
    let fits = mtu <= max_mtu || fits_without_tunnels(snapshot, network, subnet_file, mtu)?;
    Ok((!fits).then_some(NetworkConflict::MtuTooLarge {
        mtu,
        max_mtu,
        bottleneck,
    }))
}

/// Returns flannel's tunnels that carry this node's subnets: those that are up and have an address
/// in one. A tunnel that a former back end has left has another address or none. If there are fewer
/// such tunnels than subnets, all of flannel's tunnels are returned.
pub fn tunnels_in_use<'a>(network: &'a NetworkState, file: &SubnetFile) -> Vec<&'a Link> {
    let all: Vec<&Link> = network
        .links
        .iter()
        .filter(|link| link.is_flannel_tunnel())
        .collect();
    let has_own_address = |link: &&Link| {
        let is_own = |address: &IpNet| {
            file.subnets
                .iter()
                .any(|subnet| subnet.contains(&address.addr()))
        };
        link.is_up && link.addresses.iter().any(is_own)
    };
    let own: Vec<&Link> = all.iter().copied().filter(has_own_address).collect();
    if own.len() < file.subnets.len() {
        all
    } else {
        own
    }
}

/// Returns the size of the largest packet that reaches another node, as far as this node can tell,
/// and words for what limits it. `file` is flannel's subnet file, if flanneld has written it.
fn path_mtu_between_nodes(
    network: &NetworkState,
    file: Option<&SubnetFile>,
) -> Option<(u32, String)> {
    let Some(file) = file else {
        // Until flanneld has chosen a link, it may be any.
        let has_address = |link: &&Link| link.name != "lo" && !link.addresses.is_empty();
        let widest = network
            .links
            .iter()
            .filter(has_address)
            .max_by_key(|link| link.mtu)?;
        return Some((
            widest.mtu,
            format!("the node's widest link, {},", widest.name),
        ));
    };

    let limit_through = |tunnel: &Link| match network.link_at(tunnel.carrier.or(network.uplink)) {
        Some(carrier) if tunnel.kind == "vxlan" => {
            let max_mtu = carrier.mtu.saturating_sub(VXLAN_OVERHEAD);
            (max_mtu, format!("{} over {}", tunnel.name, carrier.name))
        }
        _ => (tunnel.mtu, tunnel.name.clone()),
    };
    let by_flanneld = (file.mtu > 0).then(|| (file.mtu, "flanneld's path between nodes".into()));
    tunnels_in_use(network, file)
        .into_iter()
        .map(limit_through)
        .max()
        .or(by_flanneld)
}

/// Returns true if flanneld allows `mtu`, and has moved to a back end without a tunnel. Such a move
/// leaves the old tunnel with its address, so one of these must show it:
///
/// - flanneld gives pods the whole MTU of the link below a tunnel that fits that link. The tunnel
///   still leads to the nodes that have yet to move, and the kernel tells senders its size.
/// - There are routes to other nodes, and none of them uses a tunnel.
fn fits_without_tunnels(
    snapshot: &Snapshot,
    network: &NetworkState,
    file: Option<&SubnetFile>,
    mtu: u32,
) -> Result<bool> {
    let Some(file) = file.filter(|file| mtu <= file.mtu) else {
        return Ok(false);
    };
    let is_left_behind = |tunnel: &&Link| {
        let below = network.link_at(tunnel.carrier.or(network.uplink));
        tunnel.vxlan.is_some()
            && below
                .is_some_and(|link| link.mtu == file.mtu && tunnel.mtu + VXLAN_OVERHEAD <= link.mtu)
    };
    if tunnels_in_use(network, file).iter().any(is_left_behind) {
        return Ok(true);
    }
    let question = (file.networks.clone(), Vec::new());
    let routes = &snapshot.reads.peer_tables.get(&question)?.routes;
    let mut links = routes
        .iter()
        .filter_map(|route| network.link_at(Some(route.link)));
    Ok(!routes.is_empty() && !links.any(Link::is_flannel_tunnel))
}

/// Returns a conflict if a pod range of `interface` holds one of the node's own LAN addresses, its
/// gateway or its DNS server.
///
/// It is also a conflict if the range takes a sixteenth of a LAN or more. A smaller part of a wide
/// LAN, such as of 10.0.0.0/8, is most likely set aside for pods.
fn range_overlap(
    snapshot: &Snapshot,
    config: &NetworkConfig,
    interface: &Interface<'_>,
    file: Option<&SubnetFile>,
    network: &NetworkState,
) -> Result<Option<NetworkConflict>> {
    let ranges = interface.range_sets().concat();
    let clusters = match file {
        Some(file) if interface.is_flannel => &file.networks[..],
        _ => &[],
    };
    let pod_ranges: Vec<IpNet> = ranges
        .iter()
        .map(|range| range.subnet)
        .chain(clusters.iter().copied())
        .chain(interface.static_subnets())
        .collect();

    let is_lan = |link: &Link, address: &IpNet| {
        let is_for_pods = link.is_flannel_tunnel()
            || link.is_bridge()
            || ranges.iter().any(|range| range.gateway == address.addr());
        let is_network = address.prefix_len() < address.max_prefix_len();
        if network.uplink == Some(link.index) && !link.is_flannel_tunnel() {
            interface.bridge() != Some(&link.name)
        } else {
            link.is_up && is_network && !is_for_pods
        }
    };
    let mut needed = Vec::new();
    for link in &network.links {
        for address in link.addresses.iter().filter(|own| is_lan(link, own)) {
            let (network, link) = (address.trunc(), link.name.clone());
            needed.push((address.addr(), TakenAddress::Network { network, link }));
        }
    }

    // If the pods' bridge is the node's uplink, pods are meant to share its network.
    let is_on_pods_bridge = |index| {
        let link = network.link_at(index);
        link.is_some_and(|link| interface.bridge() == Some(&link.name))
    };
    for hop in &network.default_gateways {
        if let Some(gateway) = hop.gateway
            && !is_on_pods_bridge(Some(hop.link))
        {
            needed.push((gateway, TakenAddress::Gateway(gateway)));
        }
    }
    // The node's DNS server may also be one of these pods, or run on the node itself.
    let leases = leases::leases(snapshot, config)?;
    for resolver in snapshot.resolvers() {
        let is_among_pods = leases.contains(&resolver)
            || network.has_address(resolver)
            || is_on_pods_bridge(network.uplink);
        if !is_among_pods {
            needed.push((resolver, TakenAddress::Resolver(resolver)));
        }
    }

    let large_part = needed.iter().find_map(|(_, taken)| {
        let TakenAddress::Network { network: lan, .. } = taken else {
            return None;
        };
        let is_large_part =
            |range: &&IpNet| lan.contains(*range) && range.prefix_len() <= lan.prefix_len() + 4;
        let (range, taken) = (*pod_ranges.iter().find(is_large_part)?, taken.clone());
        Some(NetworkConflict::RangeOverlap { range, taken })
    });
    let host = needed.into_iter().find_map(|(address, taken)| {
        let range = *pod_ranges.iter().find(|range| range.contains(&address))?;
        Some(NetworkConflict::RangeOverlap { range, taken })
    });
    Ok(host.or(large_part))
}

impl fmt::Display for NetworkConflict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::MtuTooLarge {
                mtu,
                max_mtu,
                bottleneck,
            } => write!(
                f,
                "pods have an MTU of {mtu}, and {bottleneck} carries only {max_mtu}, so large packets vanish"
            ),
            Self::UplinkTaken(link) => write!(
                f,
                "host-device moves the node's uplink {link} into the first pod, so the node is cut off"
            ),
            Self::RangeOverlap { range, taken } => {
                let consequence = match taken {
                    TakenAddress::Network { .. } => "pods lose the hosts there",
                    TakenAddress::Gateway(_) => "the node and its pods are cut off",
                    TakenAddress::Resolver(_) => "the node can resolve no names",
                };
                write!(
                    f,
                    "the pod range {range} collides with {taken}, so {consequence}"
                )
            }
        }
    }
}
