//! `rp_filter` as a cause. It counts only if the kernel dropped packets for it during the probes.

use super::probe_types::MIN_DISCARDS;
use crate::doctor::context::Diagnosis;
use crate::doctor::remedy::{Remedy, ShellCommand, set_sysctl};
use crate::sys::text::first_few;
use crate::sys::{Link, NetworkState};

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

fn rp_filter_sysctl(link: &str) -> String {
    format!("net/ipv4/conf/{link}/rp_filter")
}
