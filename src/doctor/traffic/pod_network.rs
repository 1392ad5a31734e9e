//! `PodNetwork`, which the steps of the traffic check share, and which describes a pod's traffic to
//! the firewall check.

use std::net::IpAddr;
use std::path::Path;

use ipnet::IpNet;

use super::measure::{Destination, TrafficResult};
use super::pods::PodSubnet;
use crate::cni::AddressRange;
use crate::doctor::firewall::{FlowDirection, TrafficFlow};
use crate::doctor::peers::NodeProbes;
use crate::node::VXLAN_OVERHEAD;
use crate::peers::Peer;
use crate::sys::{Family, Link, NetworkState};

/// The bytes that VXLAN adds over IPv6, whose header is 20 bytes longer than that of IPv4.
const VXLAN_OVERHEAD_V6: u32 = VXLAN_OVERHEAD + 20;

/// One network whose pods are measured, and the node around it.
pub struct PodNetwork<'a> {
    /// The file that has the network's config.
    pub config_path: &'a Path,
    pub subnet: PodSubnet,
    /// The node's links, addresses and routes.
    pub live: &'a NetworkState,
    pub node_probes: &'a NodeProbes<'a>,
}

impl PodNetwork<'_> {
    /// Describes, for the firewall check, the traffic of the pod that has the address `pod` and is
    /// behind the node's link `pod_link`.
    pub fn flow(&self, pod: IpNet, pod_link: &str, direction: FlowDirection) -> TrafficFlow {
        let subnet = pod.trunc();
        let mut clusters = self.subnet.cluster_ranges.iter().copied();
        TrafficFlow {
            pod: pod.addr(),
            subnet,
            cluster: clusters
                .find(|range| range.contains(&subnet))
                .unwrap_or(subnet),
            pod_link: pod_link.into(),
            direction,
        }
    }

    /// Describes the traffic to its gateway of a pod that `range` might get next.
    pub fn any_flow_in(&self, range: &AddressRange) -> TrafficFlow {
        let pod = IpNet::new(range.last, range.subnet.prefix_len()).unwrap_or(range.subnet);
        let link = self.subnet.bridge.as_deref().unwrap_or("veth0");
        self.flow(
            pod,
            link,
            FlowDirection::ToNode {
                address: range.gateway,
            },
        )
    }

    /// Returns the name of the link by which the node reaches `address`, as far as its routes to
    /// peers and to its own networks tell.
    pub fn link_towards(&self, address: IpAddr) -> String {
        let mut peers = self
            .node_probes
            .peer_list
            .iter()
            .flat_map(|list| &list.peers);
        let to_peer = peers.find(|peer| peer.range.contains(&address));
        let is_on_link = |link: &&Link| link.addresses.iter().any(|own| own.contains(&address));
        let direct = self
            .live
            .links
            .iter()
            .find(is_on_link)
            .map(|link| link.index);
        let link = to_peer.map(|peer| peer.hop.link).or(direct);
        self.link_name(link.or(self.uplink(Family::of(address))))
    }

    /// Returns the address of this family by which other hosts know the node, and its link. That
    /// is the uplink if it has one, and else any link that is not for pods.
    pub fn main_address(&self, family: Family) -> Option<(&Link, IpAddr)> {
        let is_public = |address: &IpAddr| {
            let is_link_local =
                matches!(address, IpAddr::V6(address) if address.is_unicast_link_local());
            let is_for_pods = self.subnet.range_of(*address).is_some();
            Family::of(*address) == family
                && !(address.is_loopback() || is_link_local || is_for_pods)
        };
        let uplink = self.live.link_at(self.uplink(family));
        let links = uplink.into_iter().chain(&self.live.links);
        links.filter(|link| link.is_up).find_map(|link| {
            let mut addresses = link.addresses.iter().map(IpNet::addr);
            Some((link, addresses.find(is_public)?))
        })
    }

    /// Describes, for the firewall check, the traffic of the probe that gave `result`.
    pub fn flow_of(&self, result: &TrafficResult) -> TrafficFlow {
        let address = result.to;
        let direction = match &result.destination {
            Destination::Gateway => FlowDirection::ToNode { address },
            Destination::Neighbour => FlowDirection::OnBridge { address },
            Destination::Peer(peer) => FlowDirection::ToPeer {
                address,
                link: self.link_name(Some(peer.hop.link)),
            },
            Destination::Outside => FlowDirection::ToOutside {
                address,
                link: self.link_name(self.uplink(result.family())),
            },
        };
        self.flow(result.from, &result.node_link, direction)
    }

    /// Returns the name of the node's link with this index, or an empty string if there is none.
    pub fn link_name(&self, link: Option<u32>) -> String {
        let link = self.live.link_at(link);
        link.map_or(String::new(), |link| link.name.clone())
    }

    /// Returns the link by which a peer's packets come in, and the size of the largest pod packet
    /// that fits it. For a VXLAN that is the link which carries the tunnel.
    pub fn inbound_link(&self, peer: &Peer) -> Option<(&Link, u32)> {
        let link = self.live.link_at(Some(peer.hop.link))?;
        if link.vxlan.is_none() {
            return Some((link, link.mtu));
        }
        let carrier = self.live.link_at(link.carrier.or(self.live.uplink))?;
        let overhead = match peer.family() {
            Family::Ipv4 => VXLAN_OVERHEAD,
            Family::Ipv6 => VXLAN_OVERHEAD_V6,
        };
        Some((carrier, carrier.mtu.saturating_sub(overhead)))
    }

    /// Returns the index of the link that leads out of the cluster.
    pub fn uplink(&self, family: Family) -> Option<u32> {
        let hop = self.live.default_gateway(family);
        hop.map(|hop| hop.link).or(self.live.uplink)
    }
}
