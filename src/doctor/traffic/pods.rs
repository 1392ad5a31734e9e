//! Which network namespaces are running pods of a network, what is odd about each, and which of
//! them are probed.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::path::{Path, PathBuf};

use ipnet::IpNet;
use serde_json::Value;

use crate::cni::{AddressRange, Interface, NetworkConfig, SubnetFile, field, interfaces};
use crate::doctor::probes::Probes;
use crate::node::{self, Attachment, Snapshot};
use crate::sys::{Family, Link, NetworkState, Result};

/// A network policy may silence one pod, so a few are tried.
const MAX_PROBED: usize = 3;

/// What a config gives each pod, where the node is the pods' gateway.
pub struct PodSubnet {
    pub bridge: Option<String>,
    pub ranges: Vec<AddressRange>,
    /// The whole cluster's pod ranges, if they are known.
    pub cluster_ranges: Vec<IpNet>,
    pub mtu: Option<u32>,
    pub default_routes: Vec<Family>,
    /// Its pods are not meant to reach each other.
    pub isolates_pods: bool,
}

pub struct RunningPod<'a> {
    /// `namespace/name`, or else its address.
    pub name: String,
    pub namespace: &'a Path,
    /// Those that it was given.
    pub addresses: Vec<IpNet>,
    /// The two ends of its veth, and the node's link that its packets come in by.
    pub link: &'a Link,
    pub port: &'a Link,
    pub node_link: &'a Link,
    network: &'a NetworkState,
}

/// What cuts a pod off, whatever the rest of the node does.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum PodDefect {
    LinkDown,
    AddressLost(IpNet),
    PortDown,
    PortDetached,
    NoDefaultRoute(IpNet),
}

impl PodSubnet {
    /// `None` unless the node routes for the pods, by their main table.
    pub fn from_config(config: &NetworkConfig, subnet_file: Option<&SubnetFile>) -> Option<Self> {
        let all = interfaces(config, subnet_file);
        let interface = all.iter().find(|interface| interface.is_gateway())?;
        let has_default = |family: &Family| promises_default_route(interface, *family);
        let moves_routes = config.types().any(|plugin| matches!(plugin, "sbr" | "vrf"));
        let default_routes = [Family::Ipv4, Family::Ipv6].into_iter();

        (!moves_routes).then(|| Self {
            bridge: interface.bridge().map(String::from),
            ranges: interface.range_sets().concat(),
            cluster_ranges: subnet_file.map_or(Vec::new(), |file| file.networks.clone()),
            mtu: all.iter().rev().find_map(Interface::mtu),
            default_routes: default_routes.filter(has_default).collect(),
            isolates_pods: interface.is_on("portIsolation"),
        })
    }

    pub fn range_of(&self, address: IpAddr) -> Option<&AddressRange> {
        self.ranges
            .iter()
            .find(|range| range.subnet.contains(&address))
    }

    /// For an address from an earlier range, it is host-local's default.
    pub fn gateway_of(&self, address: IpNet) -> IpAddr {
        let first = address.hosts().find(|host| *host != address.network());
        let named = self.range_of(address.addr()).map(|range| range.gateway);
        named.or(first).unwrap_or(address.network())
    }
}

fn promises_default_route(interface: &Interface<'_>, family: Family) -> bool {
    let is_default = |route: &Value| {
        let destination =
            field(route, "dst").and_then(|value| value.as_str()?.parse::<IpNet>().ok());
        destination.is_some_and(|destination| family.is_default(destination))
    };
    let routes = field(interface.ipam, "routes").and_then(Value::as_array);
    interface.is_on("isDefaultGateway")
        || routes.is_some_and(|routes| routes.iter().any(is_default))
}

/// The pods that run on a network. With no trace of one, no namespace is entered.
pub fn list_running_pods<'a>(
    snapshot: &'a Snapshot,
    probes: &'a Probes,
    config: &NetworkConfig,
) -> Result<Vec<RunningPod<'a>>> {
    let mut cached = node::running_pods(snapshot)?;
    cached.retain(|attachment| attachment.network == config.name());
    // The cache was read first, so a pod in it has been set up in full. One with only a lease may
    // still be starting, so leases count only where nothing is cached.
    let mut leases = Vec::new();
    if cached
        .iter()
        .all(|attachment| attachment.addresses.is_empty())
    {
        leases = node::leases(snapshot, config)?;
    }
    if cached.is_empty() && leases.is_empty() {
        return Ok(Vec::new());
    }

    let noted = cached
        .iter()
        .filter_map(|attachment| attachment.namespace.clone());
    let noted: Vec<PathBuf> = noted.collect();
    let namespaces = probes.namespaces.get(&noted)?;

    let mut found = Vec::new();
    for (path, network) in &namespaces.all {
        let mut links = network.links.iter();
        found.extend(links.find_map(|link| {
            let port = namespaces.node.link_at(link.other_end);
            let port = port.filter(|port| port.other_end == Some(link.index))?;
            let (name, addresses) = identify_pod(path, link, &cached, &leases)?;
            Some(RunningPod {
                name,
                namespace: path,
                addresses,
                link,
                port,
                node_link: namespaces.node.link_at(port.master).unwrap_or(port),
                network,
            })
        }));
    }
    found.sort_by(|left, right| left.name.cmp(&right.name));
    Ok(found)
}

/// The name and the addresses of the pod that has this link, unless it is another network's.
fn identify_pod(
    path: &Path,
    link: &Link,
    cached: &[&Attachment],
    leases: &[IpAddr],
) -> Option<(String, Vec<IpNet>)> {
    // A path under /proc may be another process's by now.
    let by_path = |attachment: &&&Attachment| {
        let in_result = attachment.sandbox.as_deref().map(Path::file_name);
        (attachment.namespace.as_deref() == Some(path) || in_result == Some(path.file_name()))
            && attachment.interface == link.name
            && !path.starts_with("/proc")
    };
    let by_address = |attachment: &&&Attachment| {
        attachment
            .addresses
            .iter()
            .any(|address| link.addresses.contains(address))
    };
    let attachment = cached.iter().find(by_path);
    let attachment = attachment.or_else(|| cached.iter().find(by_address));

    let mut addresses = attachment.map_or(Vec::new(), |attachment| attachment.addresses.clone());
    if addresses.is_empty() {
        let leased = link.addresses.iter();
        addresses.extend(leased.filter(|address| leases.contains(&address.addr())));
    }
    let first = addresses.first()?.addr();
    let name = match attachment.and_then(|attachment| attachment.pod.as_ref()) {
        Some((namespace, name)) => format!("{namespace}/{name}"),
        None => first.to_string(),
    };
    Some((name, addresses))
}

impl RunningPod<'_> {
    pub fn defects(&self, subnet: &PodSubnet) -> Vec<PodDefect> {
        let mut defects = Vec::new();
        if !self.link.is_up {
            defects.push(PodDefect::LinkDown);
        }
        if !self.port.is_up {
            defects.push(PodDefect::PortDown);
        }
        // A port with a route is that of a pod from a former `ptp` config.
        let is_routed = |address: &IpNet| self.port.routes.contains(&address.addr().into());
        if subnet.bridge.is_some()
            && self.port.master.is_none()
            && !self.addresses.iter().any(is_routed)
        {
            defects.push(PodDefect::PortDetached);
        }

        if self.is_tunnelled() {
            return defects;
        }
        for &address in &self.addresses {
            if !self.network.has_address(address.addr()) {
                defects.push(PodDefect::AddressLost(address));
            }
            let family = Family::of(address.addr());
            if subnet.default_routes.contains(&family) && !self.network.has_default_route(family) {
                defects.push(PodDefect::NoDefaultRoute(address));
            }
        }
        defects
    }

    /// That of the narrower end, since each drops what is too large for it.
    pub fn mtu(&self) -> u32 {
        self.link.mtu.min(self.port.mtu)
    }

    /// Its address is from a range that the node no longer has.
    pub fn has_outdated_address(&self, subnet: &PodSubnet) -> bool {
        let is_outside = |address: &IpNet| subnet.range_of(address.addr()).is_none();
        !subnet.ranges.is_empty() && self.addresses.iter().any(is_outside)
    }

    /// KubeVirt and Kata hand a pod's traffic on to a machine by a tap, and a VPN to a tunnel. The
    /// namespace's own addresses and routes then say nothing about the node.
    fn is_tunnelled(&self) -> bool {
        let mut kinds = self.network.links.iter().map(|link| link.kind.as_str());
        kinds.any(|kind| matches!(kind, "tun" | "wireguard"))
    }

    fn can_be_probed(&self, subnet: &PodSubnet) -> bool {
        !self.is_tunnelled() && self.defects(subnet).is_empty()
    }
}

/// One odd pod, if there is any, and then pods of different Kubernetes namespaces, since a network
/// policy holds for one. A pod with a defect needs no probe to be known as cut off.
pub fn choose_pods_to_probe<'p, 'a>(
    pods: &[&'p RunningPod<'a>],
    subnet: &PodSubnet,
) -> Vec<&'p RunningPod<'a>> {
    let is_odd = |pod: &&RunningPod| {
        pod.has_outdated_address(subnet) || subnet.mtu.is_some_and(|mtu| mtu != pod.link.mtu)
    };
    let whole = pods.iter().copied().filter(|pod| pod.can_be_probed(subnet));
    let (odd, plain): (Vec<&RunningPod>, Vec<&RunningPod>) = whole.partition(is_odd);

    let mut seen = BTreeSet::new();
    let (firsts, others): (Vec<&RunningPod>, Vec<&RunningPod>) = plain
        .into_iter()
        .partition(|pod| seen.insert(pod.name.split('/').next()));

    let mut odd = odd.into_iter();
    let one_odd = odd.next();
    let in_order = one_odd.into_iter().chain(firsts).chain(others).chain(odd);
    let mut chosen: Vec<&RunningPod> = in_order.take(MAX_PROBED).collect();
    chosen.sort_by_key(|pod| &pod.name);
    chosen
}
