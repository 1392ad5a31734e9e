//! Checks that the pods' bridge can be set up, and that it leads to the running pods.

use std::net::IpAddr;

use ipnet::IpNet;

use super::context::{ActiveNetwork, Diagnosis};
use super::finding::FindingCode;
use super::remedy::{Remedy, sh};
use crate::cni::{AddressRange, BridgeClash, SubnetFile, interfaces};
use crate::node;
use crate::sys::{Link, NetworkState};

/// Reports a bridge that is down, or has lost its gateway address or its route. A bridge that
/// clashes with another link or address has a finding already.
pub fn check_bridge(
    diagnosis: &mut Diagnosis<'_>,
    network: &ActiveNetwork,
    subnet_file: Option<&SubnetFile>,
    live: &NetworkState,
) {
    diagnosis.mark_checked("the live links and addresses");
    if let Ok(Some(_)) = diagnosis.snapshot.bridge_clash(&network.config) {
        return;
    }

    for interface in interfaces(&network.config, subnet_file) {
        let Some(bridge) = interface.bridge().and_then(|name| live.link(name)) else {
            continue;
        };
        // For each new pod the plugin brings the bridge up and gives it its address, so those
        // matter only to running pods. The plugin never puts a route back.
        let has_pods = live.ports(bridge).any(|port| port.kind == "veth");
        if has_pods && !bridge.is_up {
            let evidence = format!(
                "the bridge {} is down, so its pods have no network",
                bridge.name
            );
            diagnosis.add_finding(
                FindingCode::BridgeDown,
                evidence,
                sh!("ip link set {link} up", link = bridge.name),
            );
        }
        if interface.gateway_bridge().is_none() {
            continue;
        }
        for range in interface.range_sets().concat() {
            if bridge.addresses.contains(&range.gateway_address()) {
                check_route_to_pods(diagnosis, bridge, &range);
            } else if has_pods {
                check_lost_gateway(diagnosis, network, bridge, &range);
            }
        }
    }
}

/// Reports a link or an address that clashes with the network's bridge.
pub fn report_clash(diagnosis: &mut Diagnosis<'_>, network: &ActiveNetwork, clash: &BridgeClash) {
    if let Ok(Ok(live)) = diagnosis.snapshot.network() {
        let evidence = format!("{clash}, by {}", network.path.display());
        diagnosis.add_finding(
            FindingCode::BridgeClash,
            evidence,
            clash_remedy(clash, live),
        );
    }
}

/// Returns the command that clears a bridge clash. If the link in the way is vital, or is another
/// link with ports, the command only shows it, and the operator decides.
fn clash_remedy(clash: &BridgeClash, live: &NetworkState) -> Remedy {
    let obstacle = clash.obstacle();
    let has_ports = live
        .link(clash.obstacle())
        .is_some_and(|link| live.ports(link).next().is_some());
    match clash {
        _ if clash.is_obstacle_vital() => {
            sh!("ip -d address show {obstacle}", obstacle).comment(clash.remedy())
        }
        BridgeClash::OtherAddress {
            address, wanted, ..
        } => {
            let remove = match address.addr() {
                IpAddr::V4(_) => sh!("ip -4 address flush dev {obstacle}", obstacle),
                IpAddr::V6(_) => sh!("ip address del {address} dev {obstacle}", address, obstacle),
            };
            sh!(
                "{remove} && ip address replace {wanted} dev {obstacle}",
                remove,
                wanted,
                obstacle
            )
            .comment(format!(
                "then recreate the pods that have addresses in {}",
                address.trunc()
            ))
        }
        _ if has_ports => sh!("ip link show master {obstacle}", obstacle)
            .comment("these use it: name it in the config, or drain the node and delete it"),
        _ => sh!("ip address flush dev {obstacle}", obstacle).into(),
    }
}

/// Reports a bridge that is up but has no route to the pods in `range`.
fn check_route_to_pods(diagnosis: &mut Diagnosis<'_>, bridge: &Link, range: &AddressRange) {
    let subnet = range.subnet;
    let leads_there = |route: &IpNet| {
        subnet.contains(route) || (route.contains(&subnet) && route.prefix_len() > 0)
    };
    if bridge.is_up && !bridge.routes.iter().any(leads_there) {
        let evidence = format!(
            "the node has no route to {subnet} by {}, so nothing reaches its pods",
            bridge.name
        );
        diagnosis.add_finding(
            FindingCode::BridgeDown,
            evidence,
            sh!(
                "ip route replace {subnet} dev {link}",
                subnet,
                link = bridge.name
            ),
        );
    }
}

/// Reports a bridge that lacks the gateway address of `range`, if that range has leases. A range
/// that no pod has used yet has no gateway either, which is no fault.
fn check_lost_gateway(
    diagnosis: &mut Diagnosis<'_>,
    network: &ActiveNetwork,
    bridge: &Link,
    range: &AddressRange,
) {
    let leases = node::leases(diagnosis.snapshot, &network.config).unwrap_or_default();
    // Under forceAddress the next pod replaces another IPv4 address.
    let has_another = range.gateway.is_ipv4()
        && bridge
            .addresses
            .iter()
            .any(|address| address.addr().is_ipv4());
    if !has_another
        && leases
            .iter()
            .any(|lease| (range.first..=range.last).contains(lease))
    {
        let gateway = range.gateway_address();
        let evidence = format!(
            "the bridge {} lacks the address {gateway}, so its pods have no gateway",
            bridge.name
        );
        diagnosis.add_finding(
            FindingCode::BridgeDown,
            evidence,
            sh!(
                "ip address replace {gateway} dev {link}",
                gateway,
                link = bridge.name
            ),
        );
    }
}
