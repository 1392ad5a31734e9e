//! What the steps share about one network.

use ipnet::IpNet;

use super::outcome::{Goal, Outcome};
use crate::analysis::attached::Segment;
use crate::findings::firewall::{Flow, Way};
use crate::findings::peers::Round;
use crate::model::network::{Family, Network};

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

    /// The link that leads out of the cluster.
    pub fn uplink(&self, family: Family) -> Option<u32> {
        let hop = self.live.default_gateway(family);
        hop.map(|it| it.link).or(self.live.uplink)
    }
}
