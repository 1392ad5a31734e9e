//! What the steps share about one network.

use ipnet::IpNet;

use super::outcome::{Goal, Outcome};
use crate::analysis::attached::Segment;
use crate::analysis::flaws::VXLAN_OVERHEAD;
use crate::findings::firewall::{Flow, Way};
use crate::findings::peers::Round;
use crate::model::network::{Family, Link, Network};
use crate::model::peer::Peer;

/// The header of IPv6 is 20 bytes longer.
const VXLAN_OVERHEAD_V6: u32 = VXLAN_OVERHEAD + 20;

pub struct Scene<'a> {
    pub segment: Segment,
    pub live: &'a Network,
    pub round: &'a Round<'a>,
}

impl Scene<'_> {
    pub fn flow(&self, pod: IpNet, pod_link: &str, way: Way) -> Flow {
        let subnet = pod.trunc();
        let mut clusters = self.segment.clusters.iter().copied();
        Flow {
            pod: pod.addr(),
            subnet,
            cluster: clusters.find(|it| it.contains(&subnet)).unwrap_or(subnet),
            pod_link: pod_link.into(),
            way,
        }
    }

    /// That of a probe.
    pub fn flow_of(&self, outcome: &Outcome) -> Flow {
        let address = outcome.to;
        let way = match &outcome.goal {
            Goal::Gateway => Way::ToNode { address },
            Goal::Neighbour => Way::OnBridge { address },
            Goal::Peer(peer) => Way::ToPeer {
                address,
                link: self.name_of(Some(peer.hop.link)),
            },
            Goal::Out => Way::Out {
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
