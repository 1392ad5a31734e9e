//! Leaves to the firewall's rules each flow that no packet has tried.
//!
//! A call from another node's pod is always one: only that node could send it. The answers to our
//! own probes come in as related packets, which most firewalls pass.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::IpNet;

use super::losses;
use super::outcome::{Delivery, Destination, TrafficResult};
use super::pod_network::PodNetwork;
use crate::doctor::context::Diagnosis;
use crate::doctor::firewall::{self, FlowDirection};
use crate::sys::Family;

/// They stand for any host outside the cluster. Nothing is sent to them.
const OUTSIDE_V4: Ipv4Addr = Ipv4Addr::new(203, 0, 113, 1);
const OUTSIDE_V6: Ipv6Addr = Ipv6Addr::new(0x2001, 0xdb8, 0xffff, 0, 0, 0, 0, 1);

pub fn check(exam: &mut Diagnosis<'_>, scene: &PodNetwork<'_>, measured: &[TrafficResult]) {
    for range in &scene.segment.ranges {
        let family = Family::of(range.gateway);
        let of_family = || measured.iter().filter(|it| it.family() == family);
        let is_tried = |goal: Destination| of_family().any(|it| it.goal == goal);

        let mut ways = Vec::new();
        if !is_tried(Destination::Gateway) {
            let address = range.gateway;
            ways.push(FlowDirection::ToNode { address });
        }
        if !is_tried(Destination::Out) && scene.live.has_default_route(family) {
            ways.push(FlowDirection::Out {
                address: outside(family),
                link: scene.name_of(scene.uplink(family)),
            });
        }

        let listing = scene.round.listing.iter();
        let mut peers = listing.flat_map(|it| &it.peers);
        if scene.round.is_own(range.gateway)
            && let Some(peer) = peers.find(|it| it.family() == family)
        {
            let (address, link) = (peer.pod_address(), scene.name_of(Some(peer.hop.link)));
            // Where the node's own probe is lost too, a pod's says nothing about FORWARD.
            let is_telling =
                |it: &TrafficResult| it.fate == Delivery::Passed || losses::is_news(scene, it);
            if !of_family().any(|it| it.goal.is_peer() && is_telling(it)) {
                let link = link.clone();
                ways.push(FlowDirection::ToPeer { address, link });
            }
            ways.push(FlowDirection::FromPeer { address, link });
        }

        let real = of_family().find(|it| range.subnet.contains(&it.from));
        let made_up = IpNet::new(range.last, range.subnet.prefix_len()).unwrap_or(range.subnet);
        let (pod, link) = match real {
            Some(outcome) => (outcome.from, outcome.node_link.as_str()),
            None => (made_up, scene.segment.bridge.as_deref().unwrap_or("veth0")),
        };
        for way in ways {
            firewall::predict(exam, &scene.flow(pod, link, way));
        }
    }
}

fn outside(family: Family) -> IpAddr {
    match family {
        Family::Ipv4 => OUTSIDE_V4.into(),
        Family::Ipv6 => OUTSIDE_V6.into(),
    }
}
