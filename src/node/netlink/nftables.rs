//! Asks the kernel for the tables of nftables, and for the entries of a map. This needs `NET_ADMIN`
//! but no `nft` program, so it shows the rules that a missing program would hide.

use std::io;
use std::net::SocketAddr;

use nix::libc;
use nix::sys::socket::SockProtocol;

use super::Netlink;
use super::messages::{attribute, attributes, find_attribute, ip_address, parse_string};
use crate::sys::Family;

/// The length in bytes of the fixed header in each body.
const HEADER: usize = 4;
const TABLE_NAME: u16 = 1;
const CHAIN_NAME: u16 = 3;
const CHAIN_HOOK: u16 = 4;
const CHAIN_USE: u16 = 6;
const SET_NAME: u16 = 2;
const SET_ELEMENTS: u16 = 3;
const ELEMENT_KEY: u16 = 1;
const ELEMENT_DATA: u16 = 2;
const ELEMENT_USER_DATA: u16 = 6;
const DATA_VALUE: u16 = 1;
const DATA_VERDICT: u16 = 2;
const VERDICT_CHAIN: u16 = 2;

/// A table of nftables, as the kernel lists it.
pub struct NftTable {
    /// `ip`, `ip6` or `inet`.
    pub family: &'static str,
    pub name: String,
    pub base_chains: Vec<String>,
    /// The other chains, except for those that are empty and that no rule leads to.
    pub used_chains: Vec<String>,
}

/// An entry of a verdict map whose key is an address, a protocol and a port.
pub struct NftMapEntry {
    pub address: SocketAddr,
    pub protocol: u8,
    /// The chain that the entry leads to. It is empty for another verdict.
    pub chain: String,
    pub comment: String,
}

impl Netlink {
    /// Lists the tables that see routed packets, with the names of their chains.
    pub fn nft_tables() -> io::Result<Vec<NftTable>> {
        let netlink = Self::open_for(SockProtocol::NetlinkNetFilter)?;
        let any_family = &[0; HEADER];
        let mut tables = netlink.dump(request(libc::NFT_MSG_GETTABLE), any_family, parse_table)?;
        let chains = netlink.dump(request(libc::NFT_MSG_GETCHAIN), any_family, parse_chain)?;
        for owner in chains {
            let is_owner =
                |table: &&mut NftTable| table.family == owner.family && table.name == owner.name;
            if let Some(table) = tables.iter_mut().find(is_owner) {
                table.base_chains.extend(owner.base_chains);
                table.used_chains.extend(owner.used_chains);
            }
        }
        Ok(tables)
    }

    /// Returns the entries of the verdict map `map`, in the table `table` of `family`.
    pub fn nft_map(family: Family, table: &str, map: &str) -> io::Result<Vec<NftMapEntry>> {
        let family = match family {
            Family::Ipv4 => libc::NFPROTO_IPV4,
            Family::Ipv6 => libc::NFPROTO_IPV6,
        };
        let query = [
            vec![family as u8, 0, 0, 0],
            attribute(TABLE_NAME, format!("{table}\0").as_bytes()),
            attribute(SET_NAME, format!("{map}\0").as_bytes()),
        ];
        let parse_entries = |body: &[u8]| {
            let elements = attributes(find_attribute(body.get(HEADER..)?, SET_ELEMENTS)?);
            let entries = elements.filter_map(|(_, element)| parse_map_entry(element));
            Some(Vec::from_iter(entries))
        };
        let netlink = Self::open_for(SockProtocol::NetlinkNetFilter)?;
        let kind = request(libc::NFT_MSG_GETSETELEM);
        let batches = netlink.dump(kind, &query.concat(), parse_entries)?;
        Ok(batches.into_iter().flatten().collect())
    }
}

fn request(kind: i32) -> u16 {
    ((libc::NFNL_SUBSYS_NFTABLES << 8) | kind) as u16
}

/// Parses a table of a family that sees routed packets.
fn parse_table(body: &[u8]) -> Option<NftTable> {
    let family = match i32::from(*body.first()?) {
        libc::NFPROTO_INET => "inet",
        libc::NFPROTO_IPV4 => "ip",
        libc::NFPROTO_IPV6 => "ip6",
        _ => return None,
    };
    Some(NftTable {
        family,
        name: parse_string(find_attribute(body.get(HEADER..)?, TABLE_NAME)?),
        base_chains: Vec::new(),
        used_chains: Vec::new(),
    })
}

/// Parses a chain, and returns its table with only that chain in it. A chain's message names the
/// table in the same way as the table's own message does.
fn parse_chain(body: &[u8]) -> Option<NftTable> {
    let (mut table, attrs) = (parse_table(body)?, body.get(HEADER..)?);
    let name = parse_string(find_attribute(attrs, CHAIN_NAME)?);
    if find_attribute(attrs, CHAIN_HOOK).is_some() {
        table.base_chains = vec![name];
    } else if find_attribute(attrs, CHAIN_USE)? != [0; 4] {
        table.used_chains = vec![name];
    }
    Some(table)
}

fn parse_map_entry(element: &[u8]) -> Option<NftMapEntry> {
    // The protocol and the port are each padded to four bytes.
    let key = find_attribute(find_attribute(element, ELEMENT_KEY)?, DATA_VALUE)?;
    let (address, &[protocol, _, _, _, high, low, _, _]) = key.split_last_chunk()?;
    let verdict = find_attribute(find_attribute(element, ELEMENT_DATA)?, DATA_VERDICT)?;
    // A comment follows one byte for its type, and one for its length.
    let comment = find_attribute(element, ELEMENT_USER_DATA).and_then(|data| data.get(2..));
    Some(NftMapEntry {
        address: SocketAddr::new(ip_address(address)?, u16::from_be_bytes([high, low])),
        protocol,
        chain: parse_string(find_attribute(verdict, VERDICT_CHAIN).unwrap_or_default()),
        comment: parse_string(comment.unwrap_or_default()),
    })
}
