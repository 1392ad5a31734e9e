//! The bytes of netlink messages: parses the kernel's replies, and builds the parts of requests.
//!
//! A message's body is a fixed header followed by attributes. Each `parse_` function takes one
//! body, and returns `None` if it is malformed or describes something that we do not need.

use std::net::IpAddr;
use std::time::Duration;

use ipnet::IpNet;
use nix::libc;

use crate::sys::{GatewayRoute, Hop, Link, Neighbour, Vxlan};

/// The length in bytes of a message's own header. The constants below give that of the fixed header
/// in a body about a link, an address, a route or a neighbour.
pub const HEADER: usize = 16;
pub const LINK_HEADER: usize = 16;
pub const ADDRESS_HEADER: usize = 8;
pub const ROUTE_HEADER: usize = 12;
pub const NEIGHBOUR_HEADER: usize = 12;

const IFLA_VXLAN_ID: u16 = 1;
const IFLA_VXLAN_LINK: u16 = 3;
const IFLA_VXLAN_PORT: u16 = 15;
const IFLA_BRPORT_MODE: u16 = 4;
const IFLA_BRPORT_ISOLATED: u16 = 33;
/// Where `rx_otherhost_dropped` is in a link's counters, from Linux 5.19 on.
const OTHER_HOST_OFFSET: usize = 24 * 8;

/// The kernel's running totals for one link.
#[derive(Clone, Copy, Default)]
pub struct LinkCounters {
    /// The packets that have come in, whatever a firewall then did with them.
    pub received: u64,
    /// Those of them that were dropped because they were for another hardware address. A kernel
    /// before 5.19 does not count them, which gives 0.
    pub for_other_host: u64,
}

/// A unicast route. `link` is the index of the link that it leaves by.
pub struct Route {
    pub destination: IpNet,
    pub table: u8,
    pub metric: u32,
    pub link: u32,
    pub gateway: Option<IpAddr>,
}

/// Parses a link. Its addresses and routes come in other messages, and are left empty.
pub fn parse_link(body: &[u8]) -> Option<Link> {
    let attrs = body.get(LINK_HEADER..)?;
    let info = find_attribute(attrs, libc::IFLA_LINKINFO).unwrap_or_default();
    let kind = find_attribute(info, libc::IFLA_INFO_KIND)
        .map(parse_string)
        .unwrap_or_default();
    let vxlan = if kind == "vxlan" {
        find_attribute(info, libc::IFLA_INFO_DATA)
    } else {
        None
    };
    let properties = find_attribute(attrs, libc::IFLA_PROP_LIST).unwrap_or_default();
    let as_port = find_attribute(info, libc::IFLA_INFO_SLAVE_DATA).unwrap_or_default();
    let other_end = find_attribute(attrs, libc::IFLA_LINK).and_then(|index| u32_at(index, 0));
    Some(Link {
        index: u32_at(body, 4)?,
        is_up: u32_at(body, 8)? & libc::IFF_UP as u32 != 0,
        name: parse_string(find_attribute(attrs, libc::IFLA_IFNAME)?),
        other_names: attributes(properties)
            .map(|(_, name)| parse_string(name))
            .collect(),
        mtu: u32_at(find_attribute(attrs, libc::IFLA_MTU)?, 0)?,
        carrier: vxlan.and_then(|data| u32_at(find_attribute(data, IFLA_VXLAN_LINK)?, 0)),
        vxlan: vxlan.and_then(parse_vxlan),
        master: find_attribute(attrs, libc::IFLA_MASTER).and_then(|index| u32_at(index, 0)),
        is_isolated: find_attribute(as_port, IFLA_BRPORT_ISOLATED) == Some(&[1]),
        has_hairpin: find_attribute(as_port, IFLA_BRPORT_MODE) == Some(&[1]),
        is_promiscuous: find_attribute(attrs, libc::IFLA_PROMISCUITY)
            .and_then(|users| u32_at(users, 0))
            .is_some_and(|users| users > 0),
        other_end: if kind == "veth" { other_end } else { None },
        addresses: Vec::new(),
        routes: Vec::new(),
        kind,
    })
}

/// Parses the counters of a link.
pub fn parse_link_counters(body: &[u8]) -> Option<LinkCounters> {
    let counters = find_attribute(body.get(LINK_HEADER..)?, libc::IFLA_STATS64)?;
    let at = |offset| Some(u64::from_ne_bytes(*counters.get(offset..)?.first_chunk()?));
    Some(LinkCounters {
        received: at(0)?,
        for_other_host: at(OTHER_HOST_OFFSET).unwrap_or(0),
    })
}

/// Parses the VNI and the UDP port from the `IFLA_INFO_DATA` of a VXLAN link.
fn parse_vxlan(data: &[u8]) -> Option<Vxlan> {
    Some(Vxlan {
        vni: u32_at(find_attribute(data, IFLA_VXLAN_ID)?, 0)?,
        port: u16::from_be(u16_at(find_attribute(data, IFLA_VXLAN_PORT)?, 0)?),
    })
}

/// Parses an address, and returns it with the index of its link.
pub fn parse_address(body: &[u8]) -> Option<(u32, IpNet)> {
    let attrs = body.get(ADDRESS_HEADER..)?;
    let bytes =
        find_attribute(attrs, libc::IFA_LOCAL).or(find_attribute(attrs, libc::IFA_ADDRESS))?;
    Some((
        u32_at(body, 4)?,
        IpNet::new(ip_address(bytes)?, body[1]).ok()?,
    ))
}

/// Parses an address, and returns the index of its link and how long after the boot it was added.
pub fn parse_address_birth(body: &[u8]) -> Option<(u32, Duration)> {
    let times = find_attribute(body.get(ADDRESS_HEADER..)?, libc::IFA_CACHEINFO)?;
    let hundredths = u32_at(times, 8)?;
    let since_boot = Duration::from_millis(u64::from(hundredths) * 10);
    Some((u32_at(body, 4)?, since_boot))
}

/// Parses an IPv6 address that cannot be used yet, since the kernel is still asking whether another
/// host has it. Returns the index of its link.
pub fn parse_tentative_address(body: &[u8]) -> Option<u32> {
    let flags = u32::from(*body.get(2)?);
    let is_waiting = flags & libc::IFA_F_TENTATIVE != 0 && flags & libc::IFA_F_DADFAILED == 0;
    u32_at(body, 4).filter(|_link| is_waiting)
}

/// Parses a default route, or a route that needs no gateway. The others are left out, because a
/// node may have a million of them.
pub fn parse_route(body: &[u8]) -> Option<Route> {
    let attrs = body.get(ROUTE_HEADER..)?;
    let (family, prefix_length, table, kind) = (body[0], body[1], body[4], body[7]);
    let has_gateway = find_attribute(attrs, libc::RTA_GATEWAY)
        .or(find_attribute(attrs, libc::RTA_MULTIPATH))
        .is_some();
    let is_default_or_direct = prefix_length == 0 || !has_gateway;
    if kind != libc::RTN_UNICAST || !is_default_or_direct {
        return None;
    }

    let anywhere: &[u8] = match i32::from(family) {
        libc::AF_INET => &[0; 4],
        libc::AF_INET6 => &[0; 16],
        _ => return None,
    };
    let first_of_several = || u32_at(find_attribute(attrs, libc::RTA_MULTIPATH)?, 4);
    Some(Route {
        destination: IpNet::new(
            ip_address(find_attribute(attrs, libc::RTA_DST).unwrap_or(anywhere))?,
            prefix_length,
        )
        .ok()?,
        table,
        gateway: find_attribute(attrs, libc::RTA_GATEWAY).and_then(ip_address),
        metric: find_attribute(attrs, libc::RTA_PRIORITY)
            .and_then(|metric| u32_at(metric, 0))
            .unwrap_or(0),
        link: find_attribute(attrs, libc::RTA_OIF)
            .and_then(|index| u32_at(index, 0))
            .or_else(first_of_several)?,
    })
}

/// Parses the destination of a route in the main table that drops its packets.
pub fn parse_dead_end(body: &[u8]) -> Option<IpNet> {
    let attrs = body.get(ROUTE_HEADER..)?;
    let (prefix_length, table, kind) = (body[1], body[4], body[7]);
    let drops = matches!(
        kind,
        libc::RTN_BLACKHOLE | libc::RTN_UNREACHABLE | libc::RTN_PROHIBIT
    );
    if !drops || table != libc::RT_TABLE_MAIN {
        return None;
    }
    IpNet::new(
        ip_address(find_attribute(attrs, libc::RTA_DST)?)?,
        prefix_length,
    )
    .ok()
}

/// Parses the outgoing link and the gateway of a route.
pub fn parse_hop(body: &[u8]) -> Option<Hop> {
    let attrs = body.get(ROUTE_HEADER..)?;
    Some(Hop {
        link: u32_at(find_attribute(attrs, libc::RTA_OIF)?, 0)?,
        gateway: find_attribute(attrs, libc::RTA_GATEWAY).and_then(ip_address),
    })
}

/// Parses a route that has a gateway and is in the main table, where flanneld puts its own.
pub fn parse_gateway_route(body: &[u8]) -> Option<GatewayRoute> {
    let attrs = body.get(ROUTE_HEADER..)?;
    let (prefix_length, table) = (body[1], body[4]);
    if table != libc::RT_TABLE_MAIN {
        return None;
    }
    let hop = parse_hop(body)?;
    Some(GatewayRoute {
        destination: IpNet::new(
            ip_address(find_attribute(attrs, libc::RTA_DST)?)?,
            prefix_length,
        )
        .ok()?,
        gateway: hop.gateway?,
        link: hop.link,
    })
}

/// Parses an entry of the neighbour table or of an FDB, which have the same format. Only an entry
/// such as flanneld adds is returned: a permanent one, for a single hardware address.
pub fn parse_neighbour(body: &[u8]) -> Option<Neighbour> {
    let attrs = body.get(NEIGHBOUR_HEADER..)?;
    let is_permanent = u16_at(body, 8)? & libc::NUD_PERMANENT != 0;
    let mac: [u8; 6] = find_attribute(attrs, libc::NDA_LLADDR)?.try_into().ok()?;
    if !is_permanent || mac == [0; 6] {
        return None;
    }
    Some(Neighbour {
        link: u32_at(body, 4)?,
        address: ip_address(find_attribute(attrs, libc::NDA_DST)?)?,
        mac,
    })
}

/// Reads 4 bytes as an IPv4 address, or 16 as an IPv6 address.
pub fn ip_address(bytes: &[u8]) -> Option<IpAddr> {
    <[u8; 4]>::try_from(bytes)
        .map(IpAddr::from)
        .or(<[u8; 16]>::try_from(bytes).map(IpAddr::from))
        .ok()
}

/// Iterates over the type and the value of each attribute, up to the first malformed one.
pub fn attributes(mut rest: &[u8]) -> impl Iterator<Item = (u16, &[u8])> {
    std::iter::from_fn(move || {
        let length = usize::from(u16_at(rest, 0)?);
        let attribute = (
            u16_at(rest, 2)? & libc::NLA_TYPE_MASK as u16,
            rest.get(4..length)?,
        );
        rest = rest.get(length.next_multiple_of(4)..).unwrap_or_default();
        Some(attribute)
    })
}

/// Returns the value of the first attribute of the type `wanted`.
pub fn find_attribute(attrs: &[u8], wanted: u16) -> Option<&[u8]> {
    attributes(attrs)
        .find(|(kind, _)| *kind == wanted)
        .map(|(_, value)| value)
}

/// Encodes one attribute, padded to a multiple of four bytes.
pub fn attribute(kind: u16, value: &[u8]) -> Vec<u8> {
    let mut bytes = [
        &(4 + value.len() as u16).to_ne_bytes()[..],
        &kind.to_ne_bytes(),
        value,
    ]
    .concat();
    bytes.resize(bytes.len().next_multiple_of(4), 0);
    bytes
}

/// Encodes the attribute that gives a link's name.
pub fn name_attribute(name: &str) -> Vec<u8> {
    attribute(libc::IFLA_IFNAME, format!("{name}\0").as_bytes())
}

/// Encodes the header of a request about a link, which sets `flags` and changes no others.
pub fn link_header(flags: u32) -> Vec<u8> {
    [&[0; 8][..], &flags.to_ne_bytes(), &flags.to_ne_bytes()].concat()
}

/// Decodes a string attribute, without its trailing NUL bytes.
pub fn parse_string(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).trim_end_matches('\0').into()
}

pub fn u16_at(bytes: &[u8], offset: usize) -> Option<u16> {
    Some(u16::from_ne_bytes(*bytes.get(offset..)?.first_chunk()?))
}

pub fn u32_at(bytes: &[u8], offset: usize) -> Option<u32> {
    Some(u32::from_ne_bytes(*bytes.get(offset..)?.first_chunk()?))
}
