//! What a config gets wrong about this node, although it gives each pod an address. `doctor`
//! reports these, and a change that brings a new one is a regression.

use std::fmt;

use ipnet::IpNet;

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
    /// The pods' addresses are also those of a network that the node is on.
    RangeOverlap {
        range: IpNet,
        link: String,
        network: IpNet,
    },
}

/// Returns the conflicts between `config` and the node's network: too large an MTU for flannel, and
/// pod ranges that overlap a network of the node.
pub fn network_conflicts(
    snapshot: &Snapshot,
    config: &NetworkConfig,
) -> Result<Vec<NetworkConflict>> {
    let subnet_file = snapshot.subnet_file(config)?;
    let empty = NetworkState::default();
    let network = snapshot.network()?.unwrap_or(&empty);
    let interfaces = interfaces(config, subnet_file.as_ref());

    let mut conflicts = Vec::new();
    // The last entry that sets an MTU, such as `tuning`, has the last word.
    if config.flannel().is_some()
        && let Some(mtu) = interfaces.iter().rev().find_map(Interface::mtu)
    {
        conflicts.extend(mtu_too_large(snapshot, network, subnet_file.as_ref(), mtu)?);
    }
    for interface in interfaces.iter().filter(|interface| interface.is_gateway()) {
        conflicts.extend(range_overlap(interface, subnet_file.as_ref(), network));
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

/// Returns true if flanneld allows `mtu`, and there are routes to other nodes of which none uses a
/// tunnel. A move to host-gw leaves the old tunnel with its address, so only the routes show that
/// it is idle.
fn fits_without_tunnels(
    snapshot: &Snapshot,
    network: &NetworkState,
    file: Option<&SubnetFile>,
    mtu: u32,
) -> Result<bool> {
    let Some(file) = file.filter(|file| mtu <= file.mtu) else {
        return Ok(false);
    };
    let question = (file.networks.clone(), Vec::new());
    let routes = &snapshot.reads.peer_tables.get(&question)?.routes;
    let mut links = routes
        .iter()
        .filter_map(|route| network.link_at(Some(route.link)));
    Ok(!routes.is_empty() && !links.any(Link::is_flannel_tunnel))
}

/// Returns a conflict if one of the node's own LAN addresses lies in a pod range of `interface`.
///
/// A LAN that is wider than the range loses only the hosts that it may have inside the range. So
/// that counts only if the node itself is such a host.
fn range_overlap(
    interface: &Interface<'_>,
    file: Option<&SubnetFile>,
    network: &NetworkState,
) -> Option<NetworkConflict> {
    let ranges = interface.range_sets().concat();
    let clusters = match file {
        Some(file) if interface.is_flannel => &file.networks[..],
        _ => &[],
    };
    let pod_ranges: Vec<IpNet> = ranges
        .iter()
        .map(|range| range.subnet)
        .chain(clusters.iter().copied())
        .collect();

    let is_lan = |link: &Link, address: &IpNet| {
        let is_for_pods = link.is_flannel_tunnel()
            || link.is_bridge()
            || ranges.iter().any(|range| range.gateway == address.addr());
        let is_network = address.prefix_len() < address.max_prefix_len();
        if network.uplink == Some(link.index) {
            interface.bridge() != Some(&link.name)
        } else {
            link.is_up && is_network && !is_for_pods
        }
    };
    network.links.iter().find_map(|link| {
        let mut lans = link
            .addresses
            .iter()
            .filter(|address| is_lan(link, address));
        lans.find_map(|address| {
            Some(NetworkConflict::RangeOverlap {
                range: *pod_ranges
                    .iter()
                    .find(|range| range.contains(&address.addr()))?,
                link: link.name.clone(),
                network: address.trunc(),
            })
        })
    })
}

impl NetworkConflict {
    /// Returns true if a node that has the conflict `earlier` is no worse off with this one: the
    /// MTU is no larger, or the overlap is with the same network.
    pub fn is_no_worse_than(&self, earlier: &Self) -> bool {
        match (self, earlier) {
            (Self::MtuTooLarge { mtu, .. }, Self::MtuTooLarge { mtu: before, .. }) => mtu <= before,
            (
                Self::RangeOverlap { network, .. },
                Self::RangeOverlap {
                    network: before, ..
                },
            ) => network == before,
            _ => false,
        }
    }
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
            Self::RangeOverlap {
                range,
                link,
                network,
            } => write!(
                f,
                "the pod range {range} collides with {network} on {link}, so pods lose the hosts there"
            ),
        }
    }
}
