//! The few rtnetlink requests that we need, in the calling thread's network namespace.
//!
//! This reads only the attributes that it knows. A library that decodes them all fails a whole dump
//! on one attribute that a newer kernel has changed, and would be a tenth of the binary.

use std::io;
use std::net::IpAddr;
use std::os::fd::{AsRawFd, OwnedFd};

use ipnet::IpNet;
use nix::errno::Errno;
use nix::libc;
use nix::sys::socket::{
    AddressFamily, MsgFlags, SockFlag, SockProtocol, SockType, recv, send, socket,
};

use crate::model::network::{Hop, Link, Network};

/// The lengths of the headers of a message, and of its link, address or route.
const HEADER: usize = 16;
const LINK_HEADER: usize = 16;
const ADDRESS_HEADER: usize = 8;
const ROUTE_HEADER: usize = 12;

const VETH_INFO_PEER: u16 = 1;
const IFLA_VXLAN_LINK: u16 = 3;
const CREATE: i32 = libc::NLM_F_CREATE | libc::NLM_F_EXCL;

pub struct Netlink(OwnedFd);

struct Route {
    destination: IpNet,
    table: u8,
    metric: u32,
    link: u32,
}

impl Netlink {
    pub fn open() -> io::Result<Self> {
        Ok(Self(socket(
            AddressFamily::Netlink,
            SockType::Raw,
            SockFlag::SOCK_CLOEXEC,
            SockProtocol::NetlinkRoute,
        )?))
    }

    pub fn network(&self) -> io::Result<Network> {
        let mut network = Network::default();
        self.dump(libc::RTM_GETLINK, LINK_HEADER, |body| {
            network.links.extend(parse_link(body))
        })?;
        self.dump(libc::RTM_GETADDR, ADDRESS_HEADER, |body| {
            if let Some((index, address)) = parse_address(body)
                && let Some(link) = network.links.iter_mut().find(|link| link.index == index)
            {
                link.addresses.push(address);
            }
        })?;

        let mut defaults = Vec::new();
        self.dump(libc::RTM_GETROUTE, ROUTE_HEADER, |body| {
            let Some(route) = parse_route(body) else {
                return;
            };
            if route.destination.prefix_len() == 0 && route.table == libc::RT_TABLE_MAIN {
                defaults.push((route.destination.addr().is_ipv6(), route.metric, route.link));
            }
            if let Some(link) = network
                .links
                .iter_mut()
                .find(|link| link.index == route.link)
            {
                link.routes.push(route.destination);
            }
        })?;
        network.uplink = defaults
            .into_iter()
            .min()
            .map(|(_family, _metric, index)| index);
        Ok(network)
    }

    /// The route that the kernel picks for `address`, with every rule and table considered.
    pub fn route_to(&self, address: IpAddr) -> io::Result<Option<Hop>> {
        let (family, bytes) = match address {
            IpAddr::V4(address) => (libc::AF_INET, address.octets().to_vec()),
            IpAddr::V6(address) => (libc::AF_INET6, address.octets().to_vec()),
        };
        let mut header = [0; ROUTE_HEADER];
        (header[0], header[1]) = (family as u8, 8 * bytes.len() as u8);
        let question = [&header[..], &attribute(libc::RTA_DST, &bytes)].concat();

        let mut hop = None;
        let asked = self.request(libc::RTM_GETROUTE, libc::NLM_F_ACK, &question, |body| {
            hop = parse_hop(body)
        });
        match asked.as_ref().map_err(|cause| cause.raw_os_error()) {
            // No route, or one of the types unreachable, prohibit and blackhole.
            Err(Some(libc::ENETUNREACH | libc::EHOSTUNREACH | libc::EACCES | libc::EINVAL)) => {
                Ok(None)
            }
            _ => asked.map(|()| hop),
        }
    }

    /// Adds a pair of links, both down.
    pub fn add_veth(&self, name: &str, peer: &str, mtu: u32) -> io::Result<()> {
        let end = |name| {
            [
                link_header(0),
                name_attribute(name),
                attribute(libc::IFLA_MTU, &mtu.to_ne_bytes()),
            ]
            .concat()
        };
        let data = attribute(libc::IFLA_INFO_DATA, &attribute(VETH_INFO_PEER, &end(peer)));
        let info = attribute(
            libc::IFLA_LINKINFO,
            &[attribute(libc::IFLA_INFO_KIND, b"veth"), data].concat(),
        );
        self.change(libc::RTM_NEWLINK, CREATE, &[end(name), info].concat())
    }

    pub fn set_up(&self, name: &str) -> io::Result<()> {
        self.change(
            libc::RTM_SETLINK,
            0,
            &[link_header(libc::IFF_UP as u32), name_attribute(name)].concat(),
        )
    }

    pub fn add_default_route(&self, link: u32) -> io::Result<()> {
        let (family, table) = (libc::AF_INET as u8, libc::RT_TABLE_MAIN);
        let header = [
            family,
            0,
            0,
            0,
            table,
            libc::RTPROT_BOOT,
            libc::RT_SCOPE_LINK,
            libc::RTN_UNICAST,
            0,
            0,
            0,
            0,
        ];
        self.change(
            libc::RTM_NEWROUTE,
            CREATE,
            &[&header[..], &attribute(libc::RTA_OIF, &link.to_ne_bytes())].concat(),
        )
    }

    fn change(&self, kind: u16, flags: i32, body: &[u8]) -> io::Result<()> {
        self.request(kind, flags | libc::NLM_F_ACK, body, |_| {})
    }

    fn dump(&self, kind: u16, header: usize, each: impl FnMut(&[u8])) -> io::Result<()> {
        self.request(kind, libc::NLM_F_DUMP, &vec![0; header], each)
    }

    /// Sends one request, and passes the body of each reply on until the last.
    fn request(
        &self,
        kind: u16,
        flags: i32,
        body: &[u8],
        mut each: impl FnMut(&[u8]),
    ) -> io::Result<()> {
        let (length, flags) = (
            (HEADER + body.len()) as u32,
            (flags | libc::NLM_F_REQUEST) as u16,
        );
        let message = [
            &length.to_ne_bytes()[..],
            &kind.to_ne_bytes(),
            &flags.to_ne_bytes(),
            &[0; 8],
            body,
        ]
        .concat();
        send(self.0.as_raw_fd(), &message, MsgFlags::empty())?;

        let mut buffer = vec![0; 32 * 1024];
        loop {
            let count = recv(self.0.as_raw_fd(), &mut buffer, MsgFlags::empty())?;
            let mut rest = &buffer[..count];
            while !rest.is_empty() {
                let length = u32_at(rest, 0).ok_or(Errno::EBADMSG)? as usize;
                let body = rest.get(HEADER..length).ok_or(Errno::EBADMSG)?;
                if matches!(
                    u16_at(rest, 4).map(i32::from),
                    Some(libc::NLMSG_DONE | libc::NLMSG_ERROR)
                ) {
                    let code = u32_at(body, 0).unwrap_or(0) as i32;
                    return if code < 0 {
                        Err(io::Error::from_raw_os_error(-code))
                    } else {
                        Ok(())
                    };
                }
                each(body);
                rest = rest.get(length.next_multiple_of(4)..).unwrap_or_default();
            }
        }
    }
}

fn parse_link(body: &[u8]) -> Option<Link> {
    let all = body.get(LINK_HEADER..)?;
    let info = find(all, libc::IFLA_LINKINFO).unwrap_or_default();
    let kind = find(info, libc::IFLA_INFO_KIND)
        .map(string)
        .unwrap_or_default();
    let vxlan = if kind == "vxlan" {
        find(info, libc::IFLA_INFO_DATA)
    } else {
        None
    };
    let properties = find(all, libc::IFLA_PROP_LIST).unwrap_or_default();
    Some(Link {
        index: u32_at(body, 4)?,
        is_up: u32_at(body, 8)? & libc::IFF_UP as u32 != 0,
        name: string(find(all, libc::IFLA_IFNAME)?),
        other_names: attributes(properties)
            .map(|(_, name)| string(name))
            .collect(),
        mtu: u32_at(find(all, libc::IFLA_MTU)?, 0)?,
        carrier: vxlan.and_then(|data| u32_at(find(data, IFLA_VXLAN_LINK)?, 0)),
        master: find(all, libc::IFLA_MASTER).and_then(|index| u32_at(index, 0)),
        addresses: Vec::new(),
        routes: Vec::new(),
        kind,
    })
}

fn parse_address(body: &[u8]) -> Option<(u32, IpNet)> {
    let all = body.get(ADDRESS_HEADER..)?;
    let bytes = find(all, libc::IFA_LOCAL).or(find(all, libc::IFA_ADDRESS))?;
    Some((
        u32_at(body, 4)?,
        IpNet::new(ip_address(bytes)?, body[1]).ok()?,
    ))
}

/// A default route, or one that needs no gateway. Of the others, a node may have a million.
fn parse_route(body: &[u8]) -> Option<Route> {
    let all = body.get(ROUTE_HEADER..)?;
    let (family, prefix_length, table, kind) = (body[0], body[1], body[4], body[7]);
    let has_gateway = find(all, libc::RTA_GATEWAY)
        .or(find(all, libc::RTA_MULTIPATH))
        .is_some();
    if kind != libc::RTN_UNICAST || (prefix_length != 0 && has_gateway) {
        return None;
    }

    let anywhere: &[u8] = match i32::from(family) {
        libc::AF_INET => &[0; 4],
        libc::AF_INET6 => &[0; 16],
        _ => return None,
    };
    let first_of_several = || u32_at(find(all, libc::RTA_MULTIPATH)?, 4);
    Some(Route {
        destination: IpNet::new(
            ip_address(find(all, libc::RTA_DST).unwrap_or(anywhere))?,
            prefix_length,
        )
        .ok()?,
        table,
        metric: find(all, libc::RTA_PRIORITY)
            .and_then(|metric| u32_at(metric, 0))
            .unwrap_or(0),
        link: find(all, libc::RTA_OIF)
            .and_then(|index| u32_at(index, 0))
            .or_else(first_of_several)?,
    })
}

fn parse_hop(body: &[u8]) -> Option<Hop> {
    let all = body.get(ROUTE_HEADER..)?;
    Some(Hop {
        link: u32_at(find(all, libc::RTA_OIF)?, 0)?,
        gateway: find(all, libc::RTA_GATEWAY).and_then(ip_address),
    })
}

fn ip_address(bytes: &[u8]) -> Option<IpAddr> {
    <[u8; 4]>::try_from(bytes)
        .map(IpAddr::from)
        .or(<[u8; 16]>::try_from(bytes).map(IpAddr::from))
        .ok()
}

fn attributes(mut rest: &[u8]) -> impl Iterator<Item = (u16, &[u8])> {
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

fn find(all: &[u8], wanted: u16) -> Option<&[u8]> {
    attributes(all)
        .find(|(kind, _)| *kind == wanted)
        .map(|(_, value)| value)
}

fn attribute(kind: u16, value: &[u8]) -> Vec<u8> {
    let mut bytes = [
        &(4 + value.len() as u16).to_ne_bytes()[..],
        &kind.to_ne_bytes(),
        value,
    ]
    .concat();
    bytes.resize(bytes.len().next_multiple_of(4), 0);
    bytes
}

fn name_attribute(name: &str) -> Vec<u8> {
    attribute(libc::IFLA_IFNAME, format!("{name}\0").as_bytes())
}

/// Sets `flags`, and changes no others.
fn link_header(flags: u32) -> Vec<u8> {
    [&[0; 8][..], &flags.to_ne_bytes(), &flags.to_ne_bytes()].concat()
}

fn string(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).trim_end_matches('\0').into()
}

fn u16_at(bytes: &[u8], offset: usize) -> Option<u16> {
    Some(u16::from_ne_bytes(*bytes.get(offset..)?.first_chunk()?))
}

fn u32_at(bytes: &[u8], offset: usize) -> Option<u32> {
    Some(u32::from_ne_bytes(*bytes.get(offset..)?.first_chunk()?))
}
