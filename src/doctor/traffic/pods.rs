//! Finds the running pods of a network among the node's network namespaces, says what is wrong with
//! each, and chooses the pods to probe from.

use std::collections::BTreeSet;
use std::io;
use std::net::IpAddr;
use std::path::{Path, PathBuf};

use ipnet::IpNet;
use serde_json::Value;

use crate::cni::{AddressRange, Interface, NetworkConfig, SubnetFile, field, interfaces};
use crate::doctor::probes::Probes;
use crate::node::{self, Attachment, Netlink, Snapshot};
use crate::sys::{Error, ErrorKind, Family, Link, Namespace, NetworkState, Result, Root};

/// The most pods to probe from. A network policy may silence one pod, so a few are tried.
const MAX_PROBED: usize = 3;

/// What a config gives each of its pods, on a node that is the pods' gateway.
pub struct PodSubnet {
    /// `None` if the pods are on no bridge, as with `ptp`.
    pub bridge: Option<String>,
    pub ranges: Vec<AddressRange>,
    /// The whole cluster's pod ranges, if they are known.
    pub cluster_ranges: Vec<IpNet>,
    /// `None` if nothing sets an MTU.
    pub mtu: Option<u32>,
    /// The address families in which pods get a default route.
    pub default_routes: Vec<Family>,
    /// Whether `portIsolation` is on, so that the pods are not meant to reach each other.
    pub isolates_pods: bool,
    /// Whether `hairpinMode` is on.
    pub has_hairpin: bool,
}

/// A running pod, as its network namespace shows it.
pub struct RunningPod<'a> {
    /// `namespace/name`, or the pod's address if its name is unknown.
    pub name: String,
    /// The path of the pod's network namespace.
    pub namespace: &'a Path,
    /// The addresses that the pod was given. It may have lost them since.
    pub addresses: Vec<IpNet>,
    /// The pod's end of its veth.
    pub link: &'a Link,
    /// The node's end of the veth.
    pub port: &'a Link,
    /// The link by which the pod's packets enter the node: the bridge, or else `port`.
    pub node_link: &'a Link,
    /// What the runtime's cache says of the pod, if it is there.
    pub attachment: Option<&'a Attachment>,
    /// The links, addresses and routes inside the pod.
    network: &'a NetworkState,
}

/// A fault of a pod's own veth, address or route, which cuts it off whatever the node does.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum PodDefect {
    LinkDown,
    AddressLost(IpNet),
    PortDown,
    /// The node's end of the veth is on no bridge.
    PortDetached,
    /// The pod has no default route in the family of this address.
    NoDefaultRoute(IpNet),
}

impl PodSubnet {
    /// Reads what `config` gives its pods. Returns `None` if the node is not their gateway, or if
    /// `sbr` or `vrf` moves their routes out of the main table.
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
            has_hairpin: interface.is_on("hairpinMode"),
            isolates_pods: interface.is_on("portIsolation"),
        })
    }

    pub fn range_of(&self, address: IpAddr) -> Option<&AddressRange> {
        self.ranges
            .iter()
            .find(|range| range.subnet.contains(&address))
    }

    /// Returns the gateway of a pod with this address. For an address from a former range, that is
    /// host-local's default: the subnet's first host.
    pub fn gateway_of(&self, address: IpNet) -> IpAddr {
        let first = address.hosts().find(|host| *host != address.network());
        let named = self.range_of(address.addr()).map(|range| range.gateway);
        named.or(first).unwrap_or(address.network())
    }
}

/// Returns true if `interface` gives its pods a default route in `family`.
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

/// Returns the pods that run on the network of `config`, sorted by name, and all the namespaces
/// that were read. Returns `None`, and enters no namespace, if neither the runtime's cache nor the
/// leases show a pod.
pub fn list_running_pods<'a>(
    snapshot: &'a Snapshot,
    probes: &'a Probes,
    config: &NetworkConfig,
) -> Result<Option<(Vec<RunningPod<'a>>, &'a PodNamespaces)>> {
    let mut cached = node::running_pods(snapshot)?;
    cached.retain(|attachment| attachment.network == config.name());
    // The cache was read before the namespaces, so a pod in it has been set up in full. A pod with
    // only a lease may still be starting, so leases count only if no address is cached.
    let mut leases = Vec::new();
    if cached
        .iter()
        .all(|attachment| attachment.addresses.is_empty())
    {
        leases = node::leases(snapshot, config)?;
    }
    if cached.is_empty() && leases.is_empty() {
        return Ok(None);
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
            let port = namespaces.port_of(link)?;
            let (attachment, addresses) = identify_pod(path, link, &cached, &leases);
            let first = addresses.first()?.addr();
            let name = match attachment.and_then(|attachment| attachment.pod.as_ref()) {
                Some((namespace, name)) => format!("{namespace}/{name}"),
                None => first.to_string(),
            };
            Some(RunningPod {
                name,
                attachment,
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
    Ok((!found.is_empty()).then_some((found, namespaces)))
}

/// Returns the attachment and the addresses of the pod that has `link` in the namespace at `path`.
/// It matches the cached attachments by path, then by address, and then tries the leases. There is
/// no address if the link is not of this network.
fn identify_pod<'a>(
    path: &Path,
    link: &Link,
    cached: &[&'a Attachment],
    leases: &[IpAddr],
) -> (Option<&'a Attachment>, Vec<IpNet>) {
    // A path under /proc does not count, since its process ID may have been reused.
    let by_path = |attachment: &&&Attachment| {
        names_namespace(attachment, path)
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
    (attachment.copied(), addresses)
}

fn names_namespace(attachment: &Attachment, path: &Path) -> bool {
    let in_result = attachment.sandbox.as_deref().map(Path::file_name);
    attachment.namespace.as_deref() == Some(path) || in_result == Some(path.file_name())
}

impl RunningPod<'_> {
    /// Returns true if the runtime's cache names the pod's namespace. Otherwise only an address has
    /// told who the pod is.
    pub fn is_known_by_namespace(&self) -> bool {
        self.attachment
            .is_some_and(|attachment| names_namespace(attachment, self.namespace))
    }

    pub fn address_in(&self, family: Family) -> Option<IpNet> {
        let mut addresses = self.addresses.iter().copied();
        addresses.find(|address| Family::of(address.addr()) == family)
    }

    /// Compares the pod's veth, addresses and routes with what it was given, and returns the
    /// faults.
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
        let is_detached = subnet.bridge.is_some()
            && self.port.master.is_none()
            && !self.addresses.iter().any(is_routed);
        if is_detached {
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

    /// Returns the smaller MTU of the veth's two ends, since each drops what is too large for it.
    pub fn mtu(&self) -> u32 {
        self.link.mtu.min(self.port.mtu)
    }

    /// Returns true if the pod has an address from a range that the node no longer has.
    pub fn has_outdated_address(&self, subnet: &PodSubnet) -> bool {
        let is_outside = |address: &IpNet| subnet.range_of(address.addr()).is_none();
        !subnet.ranges.is_empty() && self.addresses.iter().any(is_outside)
    }

    /// Returns true if the pod hands its traffic on: to a virtual machine by a tap, as KubeVirt and
    /// Kata do, or to a VPN's tunnel. Its own addresses and routes then say nothing about the node.
    fn is_tunnelled(&self) -> bool {
        let mut kinds = self.network.links.iter().map(|link| link.kind.as_str());
        kinds.any(|kind| matches!(kind, "tun" | "wireguard"))
    }

    fn can_be_probed(&self, subnet: &PodSubnet) -> bool {
        !self.is_tunnelled() && self.defects(subnet).is_empty()
    }
}

/// Chooses up to `MAX_PROBED` pods to probe from, and returns them sorted by name.
///
/// One unusual pod comes first, if there is one with an outdated address or another MTU. Pods of
/// different Kubernetes namespaces come next, since a network policy applies to one namespace. A
/// pod with a defect is left out, because it is known to be cut off, and so is a tunnelled pod.
pub fn choose_pods_to_probe<'p, 'a>(
    pods: &[&'p RunningPod<'a>],
    subnet: &PodSubnet,
) -> Vec<&'p RunningPod<'a>> {
    let is_odd = |pod: &&RunningPod| {
        pod.has_outdated_address(subnet) || subnet.mtu.is_some_and(|mtu| mtu != pod.link.mtu)
    };
    let intact = pods.iter().copied().filter(|pod| pod.can_be_probed(subnet));
    let (odd, plain): (Vec<&RunningPod>, Vec<&RunningPod>) = intact.partition(is_odd);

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

/// The directories of network namespaces: first those of containerd, CRI-O, podman and k3s, and
/// then Docker's, which Nomad uses too.
const NAMESPACE_DIRS: [&str; 4] = [
    "/run/netns",
    "/var/run/netns",
    "/run/docker/netns",
    "/var/run/docker/netns",
];

/// The network namespaces that may be pods'.
#[derive(Clone, Debug, Default)]
pub struct PodNamespaces {
    /// The path of each namespace on the node, and the links, addresses and routes in it.
    pub all: Vec<(PathBuf, NetworkState)>,
    /// The node's own network. It is read last, so it has the port of each pod that still runs.
    pub node: NetworkState,
}

impl PodNamespaces {
    /// Returns the node's end of a pod's `link`, if that is a veth which leads to the node.
    pub fn port_of(&self, link: &Link) -> Option<&Link> {
        let port = self.node.link_at(link.other_end);
        port.filter(|port| port.other_end == Some(link.index))
    }
}

/// Reads the links, addresses and routes of each network namespace that may be a pod's.
///
/// `cached` are the paths that libcni has noted. An older libcni notes none, so the usual
/// directories are searched too.
pub fn read_namespaces(root: &Root, cached: &[PathBuf]) -> Result<PodNamespaces> {
    let mut paths = cached.to_vec();
    for dir in NAMESPACE_DIRS.map(Path::new) {
        paths.extend(root.list_dir(dir)?.iter().map(|name| dir.join(name)));
    }

    read_distinct_namespaces(root, paths).map_err(|cause| {
        let message = if cause.kind() == io::ErrorKind::PermissionDenied {
            "entering a pod's network takes root, with SYS_ADMIN".into()
        } else {
            format!("the pods' networks cannot be read: {cause}")
        };
        Error::new(ErrorKind::Io, message)
    })
}

/// Opens the namespace at `path` on the node, or returns `None` if there is none. A link under
/// /proc points to no real path, so it is left for the kernel to follow.
pub fn open_namespace(root: &Root, path: &Path) -> io::Result<Option<Namespace>> {
    if path.starts_with("/proc") {
        Namespace::open(&root.entry_path(path))
    } else {
        Namespace::open(&root.follow(path))
    }
}

/// Enters and reads each namespace once, however many `paths` lead to it, and then the node's own.
fn read_distinct_namespaces(root: &Root, paths: Vec<PathBuf>) -> io::Result<PodNamespaces> {
    // Skip the node's own namespace, which a pod on the host's network shares.
    let own = Namespace::open(Path::new("/proc/thread-self/ns/net"))?;
    let mut seen = BTreeSet::from_iter(own.map(|namespace| namespace.inode));

    let mut all = Vec::new();
    for path in paths {
        let Some(namespace) =
            open_namespace(root, &path)?.filter(|namespace| seen.insert(namespace.inode))
        else {
            continue;
        };
        match namespace.run(|| Netlink::open()?.network()) {
            Ok(network) => all.push((path, network)),
            // The path is a namespace, but not a network namespace.
            Err(cause) if cause.kind() == io::ErrorKind::InvalidInput => {}
            Err(cause) => return Err(cause),
        }
    }
    let node = Netlink::open()?.network()?;
    Ok(PodNamespaces { all, node })
}
