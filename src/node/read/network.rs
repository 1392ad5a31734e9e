//! Reads the node's live links, addresses and routes, which needs no privilege.

use std::path::Path;

use ipnet::IpNet;
use nix::sys::statfs::{PROC_SUPER_MAGIC, statfs};

use crate::node::netlink::Netlink;
use crate::sys::{Error, ErrorKind, NetworkState, Result, Root, RouteTables};

/// Reads the node's network. The inner error says why this process cannot see that network, which
/// is no failure. The outer error means that the machine is in trouble.
pub fn read(root: &Root) -> Result<std::result::Result<NetworkState, String>> {
    if !is_node_network(root) {
        let reason =
            "--root names a directory with no mounted /proc, so this network is not the node's";
        return Ok(Err(reason.into()));
    }
    match Netlink::open().and_then(|netlink| netlink.network()) {
        Ok(network) => Ok(Ok(network)),
        Err(cause) => match Error::from_resource_failure("list the node's links", &cause) {
            Some(error) if cause.raw_os_error() != Some(nix::libc::ENOSYS) => Err(error),
            // As under a unit or a profile that allows no netlink sockets.
            _ => Ok(Err(format!(
                "the node's links cannot be listed here: {cause}"
            ))),
        },
    }
}

/// Returns true if this process's network counts as that of the node at `root`: either there is no
/// `--root`, or it has a mounted `/proc`.
pub fn is_node_network(root: &Root) -> bool {
    root.is_host()
        || statfs(&root.follow(Path::new("/proc")))
            .is_ok_and(|filesystem| filesystem.filesystem_type() == PROC_SUPER_MAGIC)
}

/// Reads the routes into `networks`, and the entries of the VXLAN links with these indexes.
pub fn peer_tables(networks: &[IpNet], vxlans: &[u32]) -> Result<RouteTables> {
    Netlink::open()
        .and_then(|netlink| netlink.peer_tables(networks, vxlans))
        .map_err(|cause| {
            Error::new(
                ErrorKind::Io,
                format!("the routes cannot be listed: {cause}"),
            )
        })
}
