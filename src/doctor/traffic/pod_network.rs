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
    pub segment: PodSubnet,
    pub live: &'a NetworkState,
    pub round: &'a NodeProbes<'a>,
}

impl PodNetwork<'_> {
    pub fn flow(&self, pod: IpNet, pod_link: &str, way: FlowDirection) -> TrafficFlow {
        let subnet = pod.trunc();
        let mut clusters = self.segment.clusters.iter().copied();
        TrafficFlow {
            pod: pod.addr(),
            subnet,
            cluster: clusters.find(|it| it.contains(&subnet)).unwrap_or(subnet),
            pod_link: pod_link.into(),
            way,
        }
    }

    /// That of a probe.
    pub fn flow_of(&self, outcome: &TrafficResult) -> TrafficFlow {
        let address = outcome.to;
        let way = match &outcome.goal {
            Destination::Gateway => FlowDirection::ToNode { address },
            Destination::Neighbour => FlowDirection::OnBridge { address },
            Destination::Peer(peer) => FlowDirection::ToPeer {
                address,
                link: self.name_of(Some(peer.hop.link)),
            },
            Destination::Out => FlowDirection::Out {
                address,
                link: self.name_of(self.uplink(outcome.family())),
            },
        };
        self.flow(outcome.from, &outcome.node_link, way)
    }

    /// Empty if there is no such link.
    pub fn name_of(&self, link: Option<u32>) -> String {
        let link = self.live.link_at(link);
        link.map_or(String::new(), |it| it.name.clone())
    }

    /// The link by which a peer's packets come in, and the largest of a pod's that fits it.
    pub fn way_in(&self, peer: &Peer) -> Option<(&Link, u32)> {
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
        hop.map(|it| it.link).or(self.live.uplink)
    }
}
