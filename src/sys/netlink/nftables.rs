//! Which tables nftables has. That takes no tool, so it shows what a missing tool would hide.

use std::io;

use nix::libc;
use nix::sys::socket::{AddressFamily, SockFlag, SockProtocol, SockType, socket};

use super::Netlink;
use super::wire::{find, string};

const GET_TABLE: u16 = ((libc::NFNL_SUBSYS_NFTABLES << 8) | libc::NFT_MSG_GETTABLE) as u16;
const NFTA_TABLE_NAME: u16 = 1;
const HEADER: usize = 4;

/// The family and the name of each table that sees routed packets. It needs `NET_ADMIN`.
pub fn tables() -> io::Result<Vec<(&'static str, String)>> {
    let netlink = Netlink(socket(
        AddressFamily::Netlink,
        SockType::Raw,
        SockFlag::SOCK_CLOEXEC,
        SockProtocol::NetlinkNetFilter,
    )?);
    netlink.dump(GET_TABLE, &[0; HEADER], |body| {
        let family = match i32::from(*body.first()?) {
            libc::NFPROTO_INET => "inet",
            libc::NFPROTO_IPV4 => "ip",
            libc::NFPROTO_IPV6 => "ip6",
            _ => return None,
        };
        Some((family, string(find(body.get(HEADER..)?, NFTA_TABLE_NAME)?)))
    })
}
