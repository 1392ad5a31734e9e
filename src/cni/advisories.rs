//! The published vulnerabilities of the reference plugins that this release knows of.

use std::ops::RangeInclusive;

use super::release_tag::Version;

/// One vulnerability of one plugin.
pub struct Advisory {
    pub id: &'static str,
    /// What it is about, in words that may follow the ID and a comma.
    pub summary: &'static str,
    plugin: &'static str,
    releases: RangeInclusive<[u32; 3]>,
}

const ADVISORIES: &[Advisory] = &[
    Advisory {
        id: "CVE-2025-67499",
        summary: "in its nftables back end",
        plugin: "portmap",
        releases: [1, 6, 0]..=[1, 8, 0],
    },
    Advisory {
        id: "CVE-2020-10749",
        summary: "by which a pod can redirect the node's IPv6 traffic",
        plugin: "bridge",
        releases: [0, 6, 0]..=[0, 8, 5],
    },
];

/// Returns the advisories that affect this release of the plugin.
pub fn advisories_for(plugin: &str, release: &Version) -> Vec<&'static Advisory> {
    let affects = |advisory: &&Advisory| {
        advisory.plugin == plugin && advisory.releases.contains(&release.numbers)
    };
    ADVISORIES.iter().filter(affects).collect()
}
