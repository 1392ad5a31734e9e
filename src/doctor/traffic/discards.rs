//! Counts the packets that this node's kernel discards, which tells why answers do not arrive, and
//! names `rp_filter` as a cause.

use std::fs;

use crate::doctor::context::Diagnosis;
use crate::doctor::remedy::{Remedy, ShellCommand, set_sysctl};
use crate::node::Netlink;
use crate::peers::{self, Peer};
use crate::sys::text::first_few;
use crate::sys::{Error, ErrorKind, Link, NetworkState, Pace, Result};

/// The fewest discarded packets that can explain a lost probe. A lost probe is sent several times,
/// so a smaller count comes from somebody else's packets.
pub const MIN_DISCARDS: u64 = 2;

/// How many packets the node's kernel discarded while silent peers were probed again.
#[derive(Clone, Copy, Debug, Default)]
pub struct Discards {
    /// The packets that `rp_filter` dropped.
    pub by_reverse_path: u64,
    /// The packets that came in by the peers' link, addressed to another hardware address than the
    /// link's own.
    pub for_other_host: u64,
}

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
    let counters = Netlink::open()
        .and_then(|netlink| netlink.link_counters(link))
        .map_err(|cause| Error::new(ErrorKind::Io, format!("no probe can be sent: {cause}")))?;
    Ok(Discards {
        by_reverse_path: reverse_path_drops().unwrap_or(0),
        for_other_host: counters.for_other_host,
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

/// Returns `rp_filter` as the cause of a loss, with its remedy. It counts only if the kernel
/// dropped enough packets for it during the probes, as `discards` tells, and a link is in strict
/// mode.
pub fn rp_filter_cause(
    diagnosis: &Diagnosis<'_>,
    live: &NetworkState,
    discards: u64,
) -> Option<(String, Remedy)> {
    if discards < MIN_DISCARDS {
        return None;
    }
    let strict = strict_links(diagnosis, live);
    if strict.is_empty() {
        return None;
    }

    let cause = format!(
        "rp_filter drops what comes in by another link than the route back, and is strict on {}",
        first_few(strict.iter().map(|link| &link.name))
    );
    let loosen = |link: &&Link| set_sysctl(&rp_filter_sysctl(&link.name), 2);
    let remedy = ShellCommand::join(strict.iter().map(loosen), " && ");
    Some((cause, remedy.comment("and keep that in /etc/sysctl.d")))
}

/// Returns the links on which `rp_filter` is strict. The higher of a link's own setting and the
/// setting for `all` counts. Links with no IPv4 address, such as pods' ports, route nothing.
fn strict_links<'a>(diagnosis: &Diagnosis<'_>, live: &'a NetworkState) -> Vec<&'a Link> {
    let value = |link: &str| diagnosis.snapshot.sysctl(&rp_filter_sysctl(link));
    let has_ipv4 = |link: &&Link| {
        link.addresses
            .iter()
            .any(|address| address.addr().is_ipv4())
    };
    let is_strict = |link: &&Link| {
        link.name != "lo" && value(&link.name).max(value("all")).as_deref() == Some("1")
    };
    live.links
        .iter()
        .filter(has_ipv4)
        .filter(is_strict)
        .collect()
}

/// Returns the path of a link's `rp_filter` setting, relative to /proc/sys.
fn rp_filter_sysctl(link: &str) -> String {
    format!("net/ipv4/conf/{link}/rp_filter")
}
