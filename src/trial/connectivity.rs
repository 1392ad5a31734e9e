//! Examines the network that the trial pod got: its addresses, its routes, and whether its gateway
//! answers.

use std::collections::BTreeSet;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::os::fd::AsRawFd;
use std::time::Duration;

use ipnet::IpNet;
use nix::sys::socket::{
    AddressFamily, SockFlag, SockType, SockaddrStorage, bind, setsockopt, socket, sockopt,
};
use serde_json::Value;

use super::protocol::{PodFeature, TrialError, TrialPass, TrialSpec};
use super::sandbox::Sandbox;
use crate::node::Netlink;
use crate::sys::{Family, NetworkState};

/// The name of the pod's interface.
pub const INTERFACE: &str = "eth0";
/// How often the gateway is tried. The attempts make 5 s, enough for IPv6 to rule out a duplicate
/// address where a config insists on that. They are counted and not timed, so that a pause of the
/// process does not use them up.
const ATTEMPTS: usize = 50;
const ATTEMPT_TIMEOUT: Duration = Duration::from_millis(100);
const FULL_SIZE_ATTEMPTS: usize = 3;

/// Returns what the pod's network offers after ADD. `result` is what the last plugin printed, and
/// `first_plugin` is named in the message if the pod has no address.
///
/// 1. The trial fails if the pod needs an address and has none.
/// 2. Each address family is checked for a default route.
/// 3. What depends on something outside the sandbox is noted as `may_have`.
/// 4. Each gateway that the chain created is sent a small and a full-size datagram. The trial fails
///    if there are such gateways and none answers.
pub fn examine_pod(
    spec: &TrialSpec,
    sandbox: &Sandbox,
    result: &Value,
    first_plugin: &str,
) -> Result<TrialPass, TrialError> {
    let cannot_read = |cause: io::Error| {
        TrialError::Machine(format!("cannot look at the pod's network: {cause}"))
    };
    let read = || Netlink::open()?.network();
    let (node_side, pod_side) = (
        read().map_err(cannot_read)?,
        sandbox.in_pod(read).map_err(cannot_read)?,
    );

    let link = pod_side.link(INTERFACE).cloned().unwrap_or_default();
    let is_routable =
        |address: &IpAddr| !matches!(address, IpAddr::V6(v6) if v6.is_unicast_link_local());
    let addresses: Vec<IpAddr> = link
        .addresses
        .iter()
        .map(|address| address.addr())
        .filter(is_routable)
        .collect();
    if addresses.is_empty() && spec.needs_address {
        return Err(TrialError::failed(format!(
            "ADD succeeded, but entry 1 ({first_plugin}) gave the pod no address on {INTERFACE}; check its \"ipam\""
        )));
    }

    let mut pass = TrialPass {
        addresses: addresses.clone(),
        subnets: link.addresses.iter().map(IpNet::trunc).collect(),
        routes: routes(spec, result),
        ..TrialPass::default()
    };
    for family in addresses.iter().map(|address| Family::of(*address)) {
        pass.has.insert((family, PodFeature::Address));
        if has_default_route(spec, sandbox, &node_side, family).map_err(cannot_read)? {
            pass.has.insert((family, PodFeature::DefaultRoute));
        }
        if spec.has_outside_gateway {
            pass.may_have.extend([
                (family, PodFeature::Gateway),
                (family, PodFeature::FullSize),
            ]);
        }
    }
    // A router on the node's link may give the pod IPv6, and flanneld's real file may too.
    if spec.has_outside_gateway || spec.is_subnet_made_up {
        let all = [
            PodFeature::Address,
            PodFeature::DefaultRoute,
            PodFeature::Gateway,
            PodFeature::FullSize,
        ];
        pass.may_have
            .extend(all.map(|feature| (Family::Ipv6, feature)));
    }

    let pairs = gateways(result, &addresses, &node_side);
    let mut has_answer = false;
    for &(address, gateway) in &pairs {
        let family = Family::of(address);
        let answers = |size, attempts| {
            (0..attempts).any(|_attempt| gateway_echoes(sandbox, address, gateway, size))
        };
        if pass.has.contains(&(family, PodFeature::Gateway)) || !answers(1, ATTEMPTS) {
            continue;
        }
        has_answer = true;
        pass.has.insert((family, PodFeature::Gateway));
        if answers(family.udp_payload_size(link.mtu), FULL_SIZE_ATTEMPTS) {
            pass.has.insert((family, PodFeature::FullSize));
        }
    }
    match pairs.first() {
        Some((_, gateway)) if !has_answer => {
            return Err(TrialError::failed(format!(
                "ADD succeeded, but the pod cannot reach its gateway {gateway}"
            )));
        }
        None if spec.needs_address => pass
            .unexamined
            .push("the gateway, which the chain does not create".into()),
        _ => {}
    }
    Ok(pass)
}

/// Returns the destinations of the routes in the plugins' `result`, other than default routes and
/// those that come from a made-up subnet file.
fn routes(spec: &TrialSpec, result: &Value) -> BTreeSet<IpNet> {
    let is_made_up = |destination: &IpNet| {
        let mut texts = spec.files.values();
        spec.is_subnet_made_up && texts.any(|text| text.contains(&destination.to_string()))
    };
    // Up to CNI 0.2.0 a result has one field for each family.
    let lists = [result, &result["ip4"], &result["ip6"]].map(|part| part["routes"].as_array());
    let routes = lists.into_iter().flatten().flatten();
    let destinations = routes.filter_map(|route| route["dst"].as_str()?.parse::<IpNet>().ok());
    destinations
        .filter(|destination| destination.prefix_len() > 0 && !is_made_up(destination))
        .collect()
}

/// Returns true if the pod has a route to both ends of the address space of `family`, through a
/// gateway that exists on the node's side or may be an outside router. It only asks the kernel, and
/// sends nothing.
fn has_default_route(
    spec: &TrialSpec,
    sandbox: &Sandbox,
    node_side: &NetworkState,
    family: Family,
) -> io::Result<bool> {
    let ends: [IpAddr; 2] = match family {
        Family::Ipv4 => [1, 223].map(|octet| Ipv4Addr::new(octet, 0, 0, 1).into()),
        Family::Ipv6 => {
            [0x2000, 0x3000].map(|segment| Ipv6Addr::new(segment, 0, 0, 0, 0, 0, 0, 1).into())
        }
    };
    let netlink = sandbox.in_pod(Netlink::open)?;
    for address in ends {
        let Some(hop) = netlink.route_to(address)? else {
            return Ok(false);
        };
        if !spec.has_outside_gateway
            && !hop
                .gateway
                .is_some_and(|gateway| node_side.has_address(gateway))
        {
            return Ok(false);
        }
    }
    Ok(true)
}

/// Returns true if a datagram of `size` bytes gets from the pod's `address` to `gateway` and back.
///
/// Each step can fail for as long as an address or a neighbour is not settled. So a failure always
/// takes `ATTEMPT_TIMEOUT`, and the caller can try again at once.
fn gateway_echoes(sandbox: &Sandbox, address: IpAddr, gateway: IpAddr, size: usize) -> bool {
    let exchange = || -> io::Result<()> {
        let in_pod = sandbox.in_pod(|| bind_in_pod(address))?;
        let on_node = UdpSocket::bind((gateway, 0))?;
        for socket in [&in_pod, &on_node] {
            socket.set_read_timeout(Some(ATTEMPT_TIMEOUT))?;
        }
        let mut data = vec![0; size];
        in_pod.send_to(&data, on_node.local_addr()?)?;
        let (_, sender) = on_node.recv_from(&mut data)?;
        on_node.send_to(&data, sender)?;
        in_pod.recv(&mut data).map(drop)
    };
    let outcome = exchange();
    if outcome
        .as_ref()
        .is_err_and(|cause| cause.kind() != io::ErrorKind::WouldBlock)
    {
        std::thread::sleep(ATTEMPT_TIMEOUT);
    }
    outcome.is_ok()
}

/// Returns a UDP socket that is bound to the pod's interface and `address`. The caller must be in
/// the pod's network namespace.
fn bind_in_pod(address: IpAddr) -> io::Result<UdpSocket> {
    let family = if address.is_ipv4() {
        AddressFamily::Inet
    } else {
        AddressFamily::Inet6
    };
    let in_pod = socket(family, SockType::Datagram, SockFlag::SOCK_CLOEXEC, None)?;
    // In a VRF the address can be bound only after the device. Only an older kernel refuses to bind
    // the device, so a failure is ignored.
    let _ = setsockopt(&in_pod, sockopt::BindToDevice, &INTERFACE.into());
    bind(
        in_pod.as_raw_fd(),
        &SockaddrStorage::from(SocketAddr::new(address, 0)),
    )?;
    Ok(in_pod.into())
}

/// Returns the pairs of pod address and gateway in the plugin's `result`. A pair counts only if the
/// pod really has the address, and the chain has put the gateway on the node's side.
fn gateways(
    result: &Value,
    addresses: &[IpAddr],
    node_side: &NetworkState,
) -> Vec<(IpAddr, IpAddr)> {
    // Up to CNI 0.2.0 a result has one field for each family.
    let listed = result["ips"]
        .as_array()
        .into_iter()
        .flatten()
        .map(|ip| (&ip["address"], &ip["gateway"]));
    let by_family =
        ["ip4", "ip6"].map(|family| (&result[family]["ip"], &result[family]["gateway"]));
    let parse = |text: &Value| text.as_str()?.split('/').next()?.parse::<IpAddr>().ok();

    let pairs = listed
        .chain(by_family)
        .filter_map(|(address, gateway)| parse(address).zip(parse(gateway)));
    pairs
        .filter(|(address, gateway)| addresses.contains(address) && node_side.has_address(*gateway))
        .collect()
}
