//! What the steps share about one network.

use ipnet::IpNet;

use super::outcome::{Destination, TrafficResult};
use super::pods::PodSubnet;
use crate::doctor::firewall::{FlowDirection, TrafficFlow};
use crate::doctor::peers::NodeProbes;
use crate::node::VXLAN_OVERHEAD;
use crate::peers::Peer;
use crate::sys::{Family, Link, NetworkState};

/// The header of IPv6 is 20 bytes longer.
const VXLAN_OVERHEAD_V6: u32 = VXLAN_OVERHEAD + 20;

pub struct PodNetwork<'a> {
    pub subnet: PodSubnet,
    pub live: &'a NetworkState,
    pub node_probes: &'a NodeProbes<'a>,
}

impl PodNetwork<'_> {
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

    /// That of a probe.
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

    /// Empty if there is no such link.
    pub fn link_name(&self, link: Option<u32>) -> String {
        let link = self.live.link_at(link);
        link.map_or(String::new(), |link| link.name.clone())
    }

    /// The link by which a peer's packets come in, and the largest of a pod's that fits it.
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

    /// The link that leads out of the cluster.
    pub fn uplink(&self, family: Family) -> Option<u32> {
        let hop = self.live.default_gateway(family);
        hop.map(|hop| hop.link).or(self.live.uplink)
    }
}
