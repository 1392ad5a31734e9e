//! Checks the sysctls that pods' traffic depends on: forwarding, IPv6 and br_netfilter.

use std::net::IpAddr;

use ipnet::IpNet;

use super::context::Diagnosis;
use super::finding::FindingCode;
use super::remedy::{Remedy, ShellCommand, set_sysctl, sh};
use crate::cni::{Interface, NetworkConfig};
use crate::sys::NetworkState;

const PERSIST_ADVICE: &str = "and keep that in /etc/sysctl.d";
const IPV6_FORWARDING: &str = "net/ipv6/conf/all/forwarding";

/// Reports each sysctl that stops the traffic of `interface`, if the node is its pods' gateway.
/// `live` is `None` if the node's links could not be read.
pub fn check_sysctls(
    diagnosis: &mut Diagnosis<'_>,
    config: &NetworkConfig,
    interface: &Interface<'_>,
    live: Option<&NetworkState>,
) {
    if !interface.is_gateway() {
        return;
    }
    if diagnosis.snapshot.sysctl("net/ipv4/ip_forward").is_none() {
        return diagnosis.mark_not_checked(
            "forwarding and br_netfilter, since the node's /proc/sys is not in sight",
        );
    }
    diagnosis.mark_checked("forwarding and br_netfilter");

    let ranges = interface.range_sets().concat();
    let has_ipv6 = ranges.iter().any(|range| range.gateway.is_ipv6());
    let has_ipv4 = !has_ipv6 || ranges.iter().any(|range| range.gateway.is_ipv4());

    // The plugin turns forwarding on for each pod that it adds. So forwarding that is off is a
    // fault only once the range has served a pod.
    let links = live.iter().flat_map(|live| &live.links);
    let addresses: Vec<IpAddr> = links
        .flat_map(|link| &link.addresses)
        .map(|address| address.addr())
        .collect();
    for range in &ranges {
        let name = if range.gateway.is_ipv4() {
            "net/ipv4/ip_forward"
        } else {
            IPV6_FORWARDING
        };
        let has_served = addresses.contains(&range.gateway)
            || (range.gateway.is_ipv4() && diagnosis.has_pods_on(config.name()));
        if !has_served {
            continue;
        }
        let is_forwarding = check_forwarding(diagnosis, name);
        if is_forwarding && range.gateway.is_ipv4() {
            for link in forwarding_links(interface, live) {
                check_forwarding(diagnosis, &format!("net/ipv4/conf/{link}/forwarding"));
            }
        }
    }

    let serves_a_kubelet = config.flannel().is_some() || diagnosis.exists("/var/lib/kubelet");
    let needs_bridge_netfilter =
        interface.bridge().is_some() && serves_a_kubelet && !diagnosis.runtime.picks_by_name;
    if needs_bridge_netfilter {
        check_bridge_netfilter(diagnosis, if has_ipv4 { "iptables" } else { "ip6tables" });
    }
}

/// Reports the forwarding sysctl `name` if it is 0. Returns false in that case, and true otherwise.
fn check_forwarding(diagnosis: &mut Diagnosis<'_>, name: &str) -> bool {
    let is_off = diagnosis
        .snapshot
        .sysctl(name)
        .is_some_and(|value| value == "0");
    if is_off {
        let evidence = format!(
            "{} is 0, so the node does not forward the pods' traffic",
            name.replace('/', ".")
        );
        let remedy = match name {
            IPV6_FORWARDING => ipv6_forwarding_remedy(diagnosis),
            _ => set_sysctl(name, 1).comment(PERSIST_ADVICE),
        };
        diagnosis.add_finding(FindingCode::ForwardingOff, evidence, remedy);
    }
    !is_off
}

/// Returns the commands that turn IPv6 forwarding on without losing the node's default route.
///
/// A node that starts to forward drops each default route that a router has advertised, and ignores
/// further advertisements, except on links whose `accept_ra` is 2. So a 1 is raised to 2 first. A 0
/// stays: the kernel has learnt no route there, and must not start to.
fn ipv6_forwarding_remedy(diagnosis: &Diagnosis<'_>) -> Remedy {
    let forward = set_sysctl(IPV6_FORWARDING, 1);
    let Ok(Ok(live)) = diagnosis.snapshot.network() else {
        return forward.comment(format!(
            "but first set accept_ra to 2 on each link whose default route a router advertises; {PERSIST_ADVICE}"
        ));
    };

    let is_default = |route: &IpNet| route.addr().is_ipv6() && route.prefix_len() == 0;
    let listeners = live
        .links
        .iter()
        .filter(|link| link.routes.iter().any(is_default))
        .map(|link| format!("net/ipv6/conf/{}/accept_ra", link.name))
        .filter(|name| {
            diagnosis
                .snapshot
                .sysctl(name)
                .is_some_and(|value| value == "1")
        });
    let steps = listeners.map(|name| set_sysctl(&name, 2)).chain([forward]);
    ShellCommand::join(steps, " && ").comment(format!("{PERSIST_ADVICE}, in this order"))
}

/// Returns the names of the links by which pods' IPv4 packets and their answers enter the node: the
/// bridge, the uplink and flannel's tunnels. IPv4 forwards a packet only if that link allows it.
fn forwarding_links<'a>(interface: &Interface<'_>, live: Option<&'a NetworkState>) -> Vec<&'a str> {
    let Some(live) = live else {
        return Vec::new();
    };
    let bridge = interface.bridge().and_then(|name| live.link(name));
    let tunnels = live
        .links
        .iter()
        .filter(|link| link.is_flannel_tunnel() && !link.name.contains("v6"));
    bridge
        .into_iter()
        .chain(live.link_at(live.uplink))
        .chain(tunnels)
        .map(|link| link.name.as_str())
        .collect()
}

/// Returns the remedy for a node that has IPv6 switched off, where pods join `bridge` if any.
pub fn enable_ipv6_remedy(diagnosis: &Diagnosis<'_>, bridge: Option<&str>) -> Remedy {
    let live = diagnosis.snapshot.network().ok().and_then(Result::ok);
    if diagnosis
        .snapshot
        .sysctl("net/ipv6/conf/all/disable_ipv6")
        .is_some()
    {
        let mut command = set_sysctl("net/ipv6/conf/all/disable_ipv6", 0);
        // A failed ADD leaves an empty bridge with no hardware address, on which the next one fails
        // too.
        if let Some(bridge) =
            bridge.filter(|name| live.is_some_and(|live| live.link(name).is_some()))
        {
            let has_ports = sh!("ip link show master {bridge} | grep -q .", bridge);
            command = sh!(
                "{command} && {{ {has_ports} || ip link delete {bridge}; }}",
                command,
                has_ports,
                bridge
            );
        }
        command.comment(PERSIST_ADVICE)
    } else {
        sh!("cat /proc/cmdline")
            .comment("boot without ipv6.disable=1, or take IPv6 out of the config")
    }
}

/// Reports that bridged packets bypass `tables`, which is "iptables" or "ip6tables". Services then
/// fail between the pods of this node.
fn check_bridge_netfilter(diagnosis: &mut Diagnosis<'_>, tables: &str) {
    let name = format!("net/bridge/bridge-nf-call-{tables}");
    let consequence = "so Services time out between pods of this node";
    match diagnosis.snapshot.sysctl(&name).as_deref() {
        None => {
            let evidence = format!(
                "br_netfilter is not loaded, {consequence}, and a recent flanneld does not start"
            );
            diagnosis.add_finding(
                FindingCode::BridgeNetfilterOff,
                evidence,
                sh!("modprobe br_netfilter").comment("and name it in /etc/modules-load.d"),
            );
        }
        Some("0") => {
            let evidence = format!("{} is 0, {consequence}", name.replace('/', "."));
            diagnosis.add_finding(
                FindingCode::BridgeNetfilterOff,
                evidence,
                set_sysctl(&name, 1).comment(PERSIST_ADVICE),
            );
        }
        Some(_) => {}
    }
}
