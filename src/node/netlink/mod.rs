//! The few netlink requests that we need, in the calling thread's network namespace.
//!
//! - This file has `Netlink`, the socket, with one method for each request. Start there. Most
//!   requests only read. Those that add links and routes are for a trial's sandbox.
//! - `messages.rs` builds and parses the bytes.
//! - `nftables.rs` has the requests about the firewall.
//!
//! Only the attributes that we use are parsed. A library that decodes them all fails a whole dump
//! on one attribute that a newer kernel has changed, and would be a tenth of the binary.

mod messages;
mod nftables;

use std::io;
use std::net::IpAddr;
use std::os::fd::{AsRawFd, OwnedFd};

use ipnet::IpNet;
use nix::errno::Errno;
use nix::libc;
use nix::sys::socket::{
    AddressFamily, MsgFlags, SockFlag, SockProtocol, SockType, recv, send, socket,
};

use crate::sys::{Hop, NetworkState, RouteTables, clock};
use messages::{
    ADDRESS_HEADER, HEADER, LINK_HEADER, LinkCounters, NEIGHBOUR_HEADER, ROUTE_HEADER, attribute,
    link_header, name_attribute, parse_address, parse_address_birth, parse_dead_end,
    parse_gateway_route, parse_hop, parse_link, parse_link_counters, parse_neighbour, parse_route,
    parse_tentative_address, u16_at, u32_at,
};

const VETH_INFO_PEER: u16 = 1;
/// How often an interrupted dump is tried.
const MAX_DUMPS: usize = 20;
const CREATE: i32 = libc::NLM_F_CREATE | libc::NLM_F_EXCL;

/// A netlink socket. It stays in the network namespace in which it was opened.
pub struct Netlink(OwnedFd);

impl Netlink {
    /// Opens a socket for requests about links, addresses and routes.
    pub fn open() -> io::Result<Self> {
        Self::open_for(SockProtocol::NetlinkRoute)
    }

    fn open_for(protocol: SockProtocol) -> io::Result<Self> {
        Ok(Self(socket(
            AddressFamily::Netlink,
            SockType::Raw,
            SockFlag::SOCK_CLOEXEC,
            protocol,
        )?))
    }

    /// Reads every link with its addresses and routes, and the main table's default routes. Those
    /// are sorted with IPv4 first and then by metric, and the first one gives the uplink.
    pub fn network(&self) -> io::Result<NetworkState> {
        let mut links = self.dump(libc::RTM_GETLINK, &[0; LINK_HEADER], parse_link)?;
        for (index, address) in self.dump(libc::RTM_GETADDR, &[0; ADDRESS_HEADER], parse_address)? {
            if let Some(link) = links.iter_mut().find(|link| link.index == index) {
                link.addresses.push(address);
            }
        }

        let mut defaults = Vec::new();
        for route in self.dump(libc::RTM_GETROUTE, &[0; ROUTE_HEADER], parse_route)? {
            if route.destination.prefix_len() == 0 && route.table == libc::RT_TABLE_MAIN {
                let hop = Hop {
                    link: route.link,
                    gateway: route.gateway,
                };
                defaults.push((route.destination.addr().is_ipv6(), route.metric, hop));
            }
            if let Some(link) = links.iter_mut().find(|link| link.index == route.link) {
                link.routes.push(route.destination);
            }
        }
        defaults.sort();
        let hops = defaults.into_iter().map(|(_family, _metric, hop)| hop);
        let default_gateways: Vec<Hop> = hops.collect();
        Ok(NetworkState {
            links,
            uplink: default_gateways.first().map(|hop| hop.link),
            default_gateways,
        })
    }

    /// Returns true if the link with this index has an IPv6 address that cannot be used yet.
    pub fn has_tentative_address(&self, link: u32) -> io::Result<bool> {
        let header = &[0; ADDRESS_HEADER];
        let links = self.dump(libc::RTM_GETADDR, header, parse_tentative_address)?;
        Ok(links.contains(&link))
    }

    /// Returns the counters of the link with this index. They are 0 if the link has gone.
    pub fn link_counters(&self, link: u32) -> io::Result<LinkCounters> {
        let mut query = link_header(0);
        query[4..8].copy_from_slice(&link.to_ne_bytes());
        let mut counters = None;
        let outcome = self.request(libc::RTM_GETLINK, libc::NLM_F_ACK, &query, |body| {
            counters = parse_link_counters(body)
        });
        match outcome {
            Err(cause) if cause.raw_os_error() != Some(libc::ENODEV) => Err(cause),
            _ => Ok(counters.unwrap_or_default()),
        }
    }

    /// Reads the main table's routes into `networks`, and the neighbour and FDB entries of the
    /// VXLAN links whose indexes are `vxlans`.
    pub fn peer_tables(&self, networks: &[IpNet], vxlans: &[u32]) -> io::Result<RouteTables> {
        let is_within = |range: &IpNet| networks.iter().any(|network| network.contains(range));
        let all = self.dump(libc::RTM_GETROUTE, &[0; ROUTE_HEADER], |body| {
            let route = parse_gateway_route(body).filter(|route| is_within(&route.destination));
            let dead_end = parse_dead_end(body).filter(is_within);
            (route.is_some() || dead_end.is_some()).then_some((route, dead_end))
        })?;

        let entries = |family: i32| {
            let mut header = [0; NEIGHBOUR_HEADER];
            header[0] = family as u8;
            self.dump(libc::RTM_GETNEIGH, &header, |body| {
                parse_neighbour(body).filter(|entry| vxlans.contains(&entry.link))
            })
        };
        let mut births = self.dump(libc::RTM_GETADDR, &[0; ADDRESS_HEADER], parse_address_birth)?;
        births.retain(|(link, _)| vxlans.contains(link));
        Ok(RouteTables {
            address_births: births,
            booted: Some(clock::boot_time()?),
            routes: all.iter().filter_map(|(route, _)| *route).collect(),
            blackholes: all.iter().filter_map(|(_, dead_end)| *dead_end).collect(),
            neighbours: entries(libc::AF_UNSPEC)?,
            fdb: entries(libc::AF_BRIDGE)?,
        })
    }

    /// Returns the route that the kernel picks for `address`, with every rule and table considered,
    /// or `None` if there is none.
    pub fn route_to(&self, address: IpAddr) -> io::Result<Option<Hop>> {
        self.ask_route(address, None)
    }

    /// Returns the route that the kernel picks for a packet from `source` to `address` that has
    /// come in by `link`, or `None` if the kernel would not forward it.
    pub fn route_of_forwarded(
        &self,
        source: IpAddr,
        link: u32,
        address: IpAddr,
    ) -> io::Result<Option<Hop>> {
        self.ask_route(address, Some((source, link)))
    }

    /// Asks the kernel for its route to `address`. `from` is the source address and the incoming
    /// link of a forwarded packet, or `None` for a packet of the node's own.
    fn ask_route(&self, address: IpAddr, from: Option<(IpAddr, u32)>) -> io::Result<Option<Hop>> {
        let bytes = |address| match address {
            IpAddr::V4(address) => address.octets().to_vec(),
            IpAddr::V6(address) => address.octets().to_vec(),
        };
        let (family, bits) = match address {
            IpAddr::V4(_) => (libc::AF_INET, 32),
            IpAddr::V6(_) => (libc::AF_INET6, 128),
        };

        let mut query = vec![0; ROUTE_HEADER];
        (query[0], query[1]) = (family as u8, bits);
        query.extend(attribute(libc::RTA_DST, &bytes(address)));
        if let Some((source, link)) = from {
            query[2] = bits;
            query.extend(attribute(libc::RTA_SRC, &bytes(source)));
            query.extend(attribute(libc::RTA_IIF, &link.to_ne_bytes()));
        }

        let mut hop = None;
        let outcome = self.request(libc::RTM_GETROUTE, libc::NLM_F_ACK, &query, |body| {
            hop = parse_hop(body)
        });
        match outcome.as_ref().map_err(|cause| cause.raw_os_error()) {
            // No route, or one of the types unreachable, prohibit and blackhole.
            Err(Some(libc::ENETUNREACH | libc::EHOSTUNREACH | libc::EACCES | libc::EINVAL)) => {
                Ok(None)
            }
            // `rp_filter` refuses the source, or the link has gone.
            Err(Some(libc::EXDEV | libc::ENODEV)) => Ok(None),
            _ => outcome.map(|()| hop),
        }
    }

    /// Adds a veth pair whose ends are called `name` and `peer`. Both ends are down.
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
        self.request_change(libc::RTM_NEWLINK, CREATE, &[end(name), info].concat())
    }

    /// Brings the link called `name` up.
    pub fn bring_up(&self, name: &str) -> io::Result<()> {
        self.request_change(
            libc::RTM_SETLINK,
            0,
            &[link_header(libc::IFF_UP as u32), name_attribute(name)].concat(),
        )
    }

    /// Adds an IPv4 default route, with no gateway, through the link with this index.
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
        self.request_change(
            libc::RTM_NEWROUTE,
            CREATE,
            &[&header[..], &attribute(libc::RTA_OIF, &link.to_ne_bytes())].concat(),
        )
    }

    /// Sends a request that changes something, and waits for the kernel to acknowledge it.
    fn request_change(&self, kind: u16, flags: i32, body: &[u8]) -> io::Result<()> {
        self.request(kind, flags | libc::NLM_F_ACK, body, |_| {})
    }

    /// Asks for all the objects of one kind, and returns those that `parse` accepts. A dump that a
    /// change has interrupted may lack entries, so it is asked for again.
    fn dump<T>(
        &self,
        kind: u16,
        header: &[u8],
        parse: impl Fn(&[u8]) -> Option<T>,
    ) -> io::Result<Vec<T>> {
        for _ in 0..MAX_DUMPS {
            let mut items = Vec::new();
            match self.request(kind, libc::NLM_F_DUMP, header, |body| {
                items.extend(parse(body))
            }) {
                Err(cause) if cause.kind() == io::ErrorKind::Interrupted => {}
                outcome => return outcome.map(|()| items),
            }
        }
        Err(Errno::EAGAIN.into())
    }

    /// Sends one request, and calls `on_reply` with the body of each reply until the kernel signals
    /// the end or an error. Fails with `Interrupted` if a change has interrupted a dump.
    fn request(
        &self,
        kind: u16,
        flags: i32,
        body: &[u8],
        mut on_reply: impl FnMut(&[u8]),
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
        let mut is_interrupted = false;
        loop {
            let count = recv(self.0.as_raw_fd(), &mut buffer, MsgFlags::empty())?;
            let mut rest = &buffer[..count];
            while !rest.is_empty() {
                let length = u32_at(rest, 0).ok_or(Errno::EBADMSG)? as usize;
                let body = rest.get(HEADER..length).ok_or(Errno::EBADMSG)?;
                let reply_flags = u16_at(rest, 6).map_or(0, i32::from);
                is_interrupted |= reply_flags & libc::NLM_F_DUMP_INTR != 0;
                if matches!(
                    u16_at(rest, 4).map(i32::from),
                    Some(libc::NLMSG_DONE | libc::NLMSG_ERROR)
                ) {
                    let code = u32_at(body, 0).unwrap_or(0) as i32;
                    return if code < 0 {
                        Err(io::Error::from_raw_os_error(-code))
                    } else if is_interrupted {
                        Err(io::ErrorKind::Interrupted.into())
                    } else {
                        Ok(())
                    };
                }
                on_reply(body);
                rest = rest.get(length.next_multiple_of(4)..).unwrap_or_default();
            }
        }
    }
}
