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

#[derive(Clone, Debug, PartialEq)]
pub enum NetworkConflict {
    MtuTooLarge {
        mtu: u32,
        fitting: u32,
        /// What carries no more than that.
        narrows: String,
    },
    /// The pods' addresses are also those of a network that the node is on.
    RangeOverlap {
        range: IpNet,
        link: String,
        network: IpNet,
    },
}

pub fn network_conflicts(
    snapshot: &Snapshot,
    config: &NetworkConfig,
) -> Result<Vec<NetworkConflict>> {
    let subnet_file = snapshot.subnet_file(config)?;
    let unseen = NetworkState::default();
    let network = snapshot.network()?.unwrap_or(&unseen);
    let interfaces = interfaces(config, subnet_file.as_ref());

    let mut flaws = Vec::new();
    // A later entry, such as `tuning`, has the last word.
    if config.flannel().is_some()
        && let Some(mtu) = interfaces.iter().rev().find_map(Interface::mtu)
        && let Some((fitting, narrows)) = widest_between_nodes(network, subnet_file.as_ref())
        && mtu > fitting
        && !fits_past_the_tunnels(snapshot, network, subnet_file.as_ref(), mtu)?
    {
        flaws.push(NetworkConflict::MtuTooLarge {
            mtu,
            fitting,
            narrows,
        });
    }
    for interface in interfaces.iter().filter(|it| it.is_gateway()) {
        flaws.extend(overlap(interface, subnet_file.as_ref(), network));
    }
    Ok(flaws)
}

/// The tunnels that carry this node's subnet. One that a former back end has left has another
/// address or none, so it counts only if there is no better one.
pub fn tunnels_in_use<'a>(network: &'a NetworkState, file: &SubnetFile) -> Vec<&'a Link> {
    let all: Vec<&Link> = network
        .links
        .iter()
        .filter(|it| it.is_flannel_tunnel())
        .collect();
    let has_own_address = |link: &&Link| {
        let is_own = |address: &IpNet| file.subnets.iter().any(|it| it.contains(&address.addr()));
        link.is_up && link.addresses.iter().any(is_own)
    };
    let own: Vec<&Link> = all.iter().copied().filter(has_own_address).collect();
    if own.len() < file.subnets.len() {
        all
    } else {
        own
    }
}

/// The largest packet that reaches another node, as far as this node can tell, and what limits it.
fn widest_between_nodes(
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
            .max_by_key(|it| it.mtu)?;
        return Some((
            widest.mtu,
            format!("the node's widest link, {},", widest.name),
        ));
    };

    let through = |tunnel: &Link| match network.link_at(tunnel.carrier.or(network.uplink)) {
        Some(carrier) if tunnel.kind == "vxlan" => {
            let fitting = carrier.mtu.saturating_sub(VXLAN_OVERHEAD);
            (fitting, format!("{} over {}", tunnel.name, carrier.name))
        }
        _ => (tunnel.mtu, tunnel.name.clone()),
    };
    let by_flanneld = (file.mtu > 0).then(|| (file.mtu, "flanneld's path between nodes".into()));
    tunnels_in_use(network, file)
        .into_iter()
        .map(through)
        .max()
        .or(by_flanneld)
}

/// A move to host-gw leaves the old tunnel with its address. Only the routes show that it is idle.
fn fits_past_the_tunnels(
    snapshot: &Snapshot,
    network: &NetworkState,
    file: Option<&SubnetFile>,
    mtu: u32,
) -> Result<bool> {
    let Some(file) = file.filter(|it| mtu <= it.mtu) else {
        return Ok(false);
    };
    let question = (file.networks.clone(), Vec::new());
    let routes = &snapshot.reads.peer_tables.get(&question)?.routes;
    let mut links = routes
        .iter()
        .filter_map(|it| network.link_at(Some(it.link)));
    Ok(!routes.is_empty() && !links.any(Link::is_flannel_tunnel))
}

/// A network that is wider than the range loses only the hosts that it may have there, so that
/// counts only if the node itself is one.
fn overlap(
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
        .map(|it| it.subnet)
        .chain(clusters.iter().copied())
        .collect();

    let is_lan = |link: &Link, address: &IpNet| {
        let is_for_pods = link.is_flannel_tunnel()
            || link.is_bridge()
            || ranges.iter().any(|it| it.gateway == address.addr());
        let is_network = address.prefix_len() < address.max_prefix_len();
        if network.uplink == Some(link.index) {
            interface.bridge() != Some(&link.name)
        } else {
            link.is_up && is_network && !is_for_pods
        }
    };
    network.links.iter().find_map(|link| {
        let mut lans = link.addresses.iter().filter(|it| is_lan(link, it));
        lans.find_map(|address| {
            Some(NetworkConflict::RangeOverlap {
                range: *pod_ranges.iter().find(|it| it.contains(&address.addr()))?,
                link: link.name.clone(),
                network: address.trunc(),
            })
        })
    })
}

impl NetworkConflict {
    /// Whether a node that has `earlier` is no worse off with this.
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
                fitting,
                narrows,
            } => write!(
                f,
                "pods have an MTU of {mtu}, and {narrows} carries only {fitting}, so large packets vanish"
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
