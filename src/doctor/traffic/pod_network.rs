//! `PodNetwork`, which the steps of the traffic check share, and which describes a pod's traffic to
//! the firewall check.

use ipnet::IpNet;

use super::measure::{Destination, TrafficResult};
use super::pods::PodSubnet;
use crate::doctor::firewall::{FlowDirection, TrafficFlow};
use crate::doctor::peers::NodeProbes;
use crate::node::VXLAN_OVERHEAD;
use crate::peers::Peer;
use crate::sys::{Family, Link, NetworkState};

/// The bytes that VXLAN adds over IPv6, whose header is 20 bytes longer than that of IPv4.
const VXLAN_OVERHEAD_V6: u32 = VXLAN_OVERHEAD + 20;

/// One network whose pods are measured, and the node around it.
pub struct PodNetwork<'a> {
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
