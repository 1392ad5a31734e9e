//! Counts the packets that this node's kernel discards, which tells why answers do not arrive, and
//! names `rp_filter` as a cause.

use std::fs;

use super::probe_types::Discards;
use crate::node::Netlink;
use crate::peers::{self, Peer};
use crate::sys::{Error, ErrorKind, Pace, Result};

/// Probes silent peers again, to see whether this node's kernel throws their answers away.
pub fn count_discards(silent: &[Peer]) -> Result<Discards> {
    let link = silent.first().map_or(0, |peer| peer.hop.link);
    let before = read_discard_counters(link)?;
    peers::probe_peers(silent, Pace::Thorough)?;
    let after = read_discard_counters(link)?;
    Ok(Discards {
        by_reverse_path: after.by_reverse_path.saturating_sub(before.by_reverse_path),
        for_other_host: after.for_other_host.saturating_sub(before.for_other_host),
    })
}

/// Reads the kernel's running totals of discarded packets. `link` is the index of the peers' link.
fn read_discard_counters(link: u32) -> Result<Discards> {
    let for_other_host = Netlink::open()
        .and_then(|netlink| netlink.other_host_drops(link))
        .map_err(|cause| Error::new(ErrorKind::Io, format!("no probe can be sent: {cause}")))?;
    Ok(Discards {
        by_reverse_path: reverse_path_drops().unwrap_or(0),
        for_other_host,
    })
}

/// Returns how many packets `rp_filter` has dropped in this thread's network namespace. The
/// kernel's file has a line of names, and then a line of their counts.
pub fn reverse_path_drops() -> Option<u64> {
    let text = fs::read_to_string("/proc/thread-self/net/netstat").ok()?;
    let mut lines = text.lines().map(str::split_whitespace);
    let mut counters = lines.next()?.zip(lines.next()?);
    let (_, count) = counters.find(|(name, _)| *name == "IPReversePathFilter")?;
    count.parse().ok()
}
