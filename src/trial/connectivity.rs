//! Looks at what the trial pod got: addresses, routes, and a gateway that answers.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::os::fd::AsRawFd;
use std::time::Duration;

use nix::sys::socket::{
    AddressFamily, SockFlag, SockType, SockaddrStorage, bind, setsockopt, socket, sockopt,
};
use serde_json::Value;

use super::protocol::{PodFeature, TrialError, TrialPass, TrialSpec};
use super::sandbox::Sandbox;
use crate::node::Netlink;
use crate::sys::{Family, NetworkState};

pub const INTERFACE: &str = "eth0";
/// These make 5 s, enough for IPv6 to rule out a duplicate address where a config insists on that.
/// They are counted, and not timed, so that a pause of the process does not use them up.
const ATTEMPTS: usize = 50;
const ATTEMPT: Duration = Duration::from_millis(100);
const FULL_SIZE_ATTEMPTS: usize = 3;

/// `result` is the last plugin's, and `first` the name of the first.
pub fn examine(
    job: &TrialSpec,
    sandbox: &Sandbox,
    result: &Value,
    first: &str,
) -> Result<TrialPass, TrialError> {
    let blind = |cause: io::Error| {
        TrialError::Machine(format!("cannot look at the pod's network: {cause}"))
    };
    let read = || Netlink::open()?.network();
    let (node_side, pod_side) = (read().map_err(blind)?, sandbox.in_pod(read).map_err(blind)?);

    let link = pod_side.link(INTERFACE).cloned().unwrap_or_default();
    let is_routable =
        |address: &IpAddr| !matches!(address, IpAddr::V6(it) if it.is_unicast_link_local());
    let addresses: Vec<IpAddr> = link
        .addresses
        .iter()
        .map(|it| it.addr())
        .filter(is_routable)
        .collect();
    if addresses.is_empty() && job.needs_address {
        return Err(TrialError::failed(format!(
            "ADD succeeded, but entry 1 ({first}) gave the pod no address on {INTERFACE}; check its \"ipam\""
        )));
    }

    let mut pass = TrialPass::default();
    for family in addresses.iter().map(|address| Family::of(*address)) {
        pass.has.insert((family, PodFeature::Address));
        if has_default_route(job, sandbox, &node_side, family).map_err(blind)? {
            pass.has.insert((family, PodFeature::DefaultRoute));
        }
        if job.has_outside_gateway {
            pass.may_have.extend([
                (family, PodFeature::Gateway),
                (family, PodFeature::FullSize),
            ]);
        }
    }
    // A router on the node's link may give the pod IPv6, and flanneld's real file may too.
    if job.has_outside_gateway || job.is_subnet_made_up {
        let all = [
            PodFeature::Address,
            PodFeature::DefaultRoute,
            PodFeature::Gateway,
            PodFeature::FullSize,
        ];
        pass.may_have.extend(all.map(|asset| (Family::Ipv6, asset)));
    }

    let pairs = gateways(result, &addresses, &node_side);
    let mut has_answer = false;
    for &(address, gateway) in &pairs {
        let family = Family::of(address);
        let answers =
            |size, attempts| (0..attempts).any(|_attempt| echoes(sandbox, address, gateway, size));
        if pass.has.contains(&(family, PodFeature::Gateway)) || !answers(1, ATTEMPTS) {
            continue;
        }
        has_answer = true;
        pass.has.insert((family, PodFeature::Gateway));
        if answers(family.payload_of(link.mtu), FULL_SIZE_ATTEMPTS) {
            pass.has.insert((family, PodFeature::FullSize));
        }
    }
    match pairs.first() {
        Some((_, gateway)) if !has_answer => {
            return Err(TrialError::failed(format!(
                "ADD succeeded, but the pod cannot reach its gateway {gateway}"
            )));
        }
        None if job.needs_address => pass
            .unexamined
            .push("the gateway, which the chain does not create".into()),
        _ => {}
    }
    Ok(pass)
}

/// Whether the kernel has a route for both ends of the address space, by a gateway that exists.
/// Asking it sends nothing.
fn has_default_route(
    job: &TrialSpec,
    sandbox: &Sandbox,
    node_side: &NetworkState,
    family: Family,
) -> io::Result<bool> {
    let ends: [IpAddr; 2] = match family {
        Family::Ipv4 => [1, 223].map(|first| Ipv4Addr::new(first, 0, 0, 1).into()),
        Family::Ipv6 => {
            [0x2000, 0x3000].map(|first| Ipv6Addr::new(first, 0, 0, 0, 0, 0, 0, 1).into())
        }
    };
    let netlink = sandbox.in_pod(Netlink::open)?;
    for address in ends {
        let Some(hop) = netlink.route_to(address)? else {
            return Ok(false);
        };
        if !job.has_outside_gateway && !hop.gateway.is_some_and(|it| node_side.has_address(it)) {
            return Ok(false);
        }
    }
    Ok(true)
}

/// Whether a datagram gets from the pod to its gateway, and back. Each step can fail for as long
/// as an address or a neighbour is not settled.
fn echoes(sandbox: &Sandbox, address: IpAddr, gateway: IpAddr, size: usize) -> bool {
    let exchange = || -> io::Result<()> {
        let in_pod = sandbox.in_pod(|| bind_in_pod(address))?;
        let on_node = UdpSocket::bind((gateway, 0))?;
        for socket in [&in_pod, &on_node] {
            socket.set_read_timeout(Some(ATTEMPT))?;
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
        std::thread::sleep(ATTEMPT);
    }
    outcome.is_ok()
}

fn bind_in_pod(address: IpAddr) -> io::Result<UdpSocket> {
    let family = if address.is_ipv4() {
        AddressFamily::Inet
    } else {
        AddressFamily::Inet6
    };
    let in_pod = socket(family, SockType::Datagram, SockFlag::SOCK_CLOEXEC, None)?;
    // In a VRF the address can be bound only after the device. Only an older kernel refuses this.
    let _ = setsockopt(&in_pod, sockopt::BindToDevice, &INTERFACE.into());
    bind(
        in_pod.as_raw_fd(),
        &SockaddrStorage::from(SocketAddr::new(address, 0)),
    )?;
    Ok(in_pod.into())
}

/// Each of the pod's addresses whose gateway the chain has put on the node's side, with that
/// gateway.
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
