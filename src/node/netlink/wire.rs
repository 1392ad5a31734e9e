//! The bytes of a netlink message.

use std::net::IpAddr;

use nix::libc;

/// The lengths of the headers of a message, and of its link, address, route, neighbour or table.
pub const HEADER: usize = 16;
pub const LINK_HEADER: usize = 16;
pub const ADDRESS_HEADER: usize = 8;
pub const ROUTE_HEADER: usize = 12;
pub const NEIGHBOUR_HEADER: usize = 12;
pub const TABLE_HEADER: usize = 4;

pub fn ip_address(bytes: &[u8]) -> Option<IpAddr> {
    <[u8; 4]>::try_from(bytes)
        .map(IpAddr::from)
        .or(<[u8; 16]>::try_from(bytes).map(IpAddr::from))
        .ok()
}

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

pub fn find(all: &[u8], wanted: u16) -> Option<&[u8]> {
    attributes(all)
        .find(|(kind, _)| *kind == wanted)
        .map(|(_, value)| value)
}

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

pub fn name_attribute(name: &str) -> Vec<u8> {
    attribute(libc::IFLA_IFNAME, format!("{name}\0").as_bytes())
}

/// Sets `flags`, and changes no others.
pub fn link_header(flags: u32) -> Vec<u8> {
    [&[0; 8][..], &flags.to_ne_bytes(), &flags.to_ne_bytes()].concat()
}

pub fn string(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).trim_end_matches('\0').into()
}

pub fn u16_at(bytes: &[u8], offset: usize) -> Option<u16> {
    Some(u16::from_ne_bytes(*bytes.get(offset..)?.first_chunk()?))
}

pub fn u32_at(bytes: &[u8], offset: usize) -> Option<u32> {
    Some(u32::from_ne_bytes(*bytes.get(offset..)?.first_chunk()?))
}
