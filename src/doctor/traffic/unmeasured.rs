//! Judges by the firewall's rules alone each flow that no probe has tried.
//!
//! Traffic that another node's pod starts is always such a flow, since only that node could send
//! it. The answers to our own probes come in as related packets, which most firewalls pass.

use super::losses;
use super::measure::{Delivery, Destination, TrafficResult};
use super::pod_network::PodNetwork;
use crate::doctor::context::Diagnosis;
use crate::doctor::firewall::{self, FlowDirection, TrafficFlow, outside_address};
use crate::sys::Family;

/// Reports the firewall rules that are sure to stop a flow which `measured` does not cover: to the
/// node, to the outside, and to or from other nodes' pods. Without a measured pod, it makes one up.
pub fn predict_unmeasured_flows(
    diagnosis: &mut Diagnosis<'_>,
    pod_network: &PodNetwork<'_>,
    measured: &[TrafficResult],
) {
    for range in &pod_network.subnet.ranges {
        let family = Family::of(range.gateway);
        let of_family = || measured.iter().filter(|result| result.family() == family);
        let is_tried =
            |destination: Destination| of_family().any(|result| result.destination == destination);

        let mut directions = Vec::new();
        if !is_tried(Destination::Gateway) {
            let address = range.gateway;
            directions.push(FlowDirection::ToNode { address });
        }
        if !is_tried(Destination::Outside) && pod_network.live.has_default_route(family) {
            directions.push(FlowDirection::ToOutside {
                address: outside_address(family),
                link: pod_network.link_name(pod_network.uplink(family)),
            });
        }

        let peer_list = pod_network.node_probes.peer_list.iter();
        let mut peers = peer_list.flat_map(|list| &list.peers);
        if pod_network.node_probes.is_in_own_pod_range(range.gateway)
            && let Some(peer) = peers.find(|peer| peer.family() == family)
        {
            let (address, link) = (
                peer.pod_address(),
                pod_network.link_name(Some(peer.hop.link)),
            );
            // Where the node's own probe is lost too, a pod's says nothing about FORWARD.
            let is_telling = |result: &TrafficResult| {
                result.delivery == Delivery::Passed
                    || losses::is_unreported_loss(pod_network, result)
            };
            if !of_family().any(|result| result.destination.is_peer() && is_telling(result)) {
                let link = link.clone();
                directions.push(FlowDirection::ToPeer { address, link });
            }
            directions.push(FlowDirection::FromPeer { address, link });
        }

        let real = of_family().find(|result| range.subnet.contains(&result.from));
        let flow = real.map_or(pod_network.any_flow_in(range), |result| {
            pod_network.flow_of(result)
        });
        for direction in directions {
            firewall::predict_loss(
                diagnosis,
                &TrafficFlow {
                    direction,
                    ..flow.clone()
                },
            );
        }
    }
}
