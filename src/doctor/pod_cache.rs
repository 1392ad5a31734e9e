//! Checks the runtime's cache of running pods, for empty files and for pods on the wrong network.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use super::context::{ActiveNetwork, Diagnosis};
use super::finding::FindingCode;
use super::remedy::{ShellCommand, sh};
use crate::cni::{FLANNEL, Multus, Version};
use crate::node::{self, Attachment, Libcni, RESULTS_DIR};
use crate::sys::text;

/// Where the flannel plugin keeps a state file for each pod.
const FLANNEL_DIR: &str = "/var/lib/cni/flannel";

/// Reports empty state files of libcni and of the flannel plugin, as a crash leaves them.
///
/// They block a pod's teardown only under older releases. If the release is unknown, they get a
/// note instead of a finding.
pub fn check_empty_state_files(diagnosis: &mut Diagnosis<'_>, networks: &[ActiveNetwork]) {
    for dir in [RESULTS_DIR, FLANNEL_DIR] {
        let empty = diagnosis.snapshot.reads.empty_files.get(Path::new(dir));
        let empty = diagnosis.ok_or_not_checked("the runtime's state files", empty);
        let Some(empty) = empty.filter(|empty| !empty.is_empty()) else {
            continue;
        };

        let (reader_fails, reader) = if dir == RESULTS_DIR {
            (
                libcni_fails_on_empty_files(diagnosis, networks),
                "libcni before 1.2",
            )
        } else {
            let flannel = diagnosis
                .report
                .chain
                .iter()
                .find(|plugin| plugin.name == FLANNEL);
            let version =
                flannel.and_then(|plugin| plugin.version.as_ref()?.parse::<Version>().ok());
            (
                version.map(|version| version.numbers < [1, 1, 2]),
                "the flannel plugin before v1.1.2",
            )
        };
        let names = text::first_few(empty.iter().map(|name| name.to_string_lossy()));
        let evidence =
            format!("zero-byte files in {dir} block pod teardown under {reader}: {names}");
        let remedy = sh!("find {dir} -maxdepth 1 -type f -size 0 -delete", dir);
        match reader_fails {
            Some(true) => diagnosis.add_finding(FindingCode::EmptyStateFile, evidence, remedy),
            Some(false) => {}
            None => diagnosis.add_note(
                FindingCode::EmptyStateFile,
                format!("{evidence}; if pods stay Terminating, run `{remedy}`"),
            ),
        }
    }
}

/// Returns whether the runtime's libcni fails on an empty cache file, or `None` if its release is
/// unknown. Releases before 1.2 do, but read the cache only for configs of CNI 0.4.0 and later.
fn libcni_fails_on_empty_files(
    diagnosis: &Diagnosis<'_>,
    networks: &[ActiveNetwork],
) -> Option<bool> {
    if !networks
        .iter()
        .any(|network| network.config.has_cni_version_at_least([0, 4, 0]))
    {
        return Some(false);
    }
    let is_recent =
        node::libcni_range(diagnosis.snapshot, diagnosis.runtime).is_at_least(Libcni::V1_2)?;
    Some(!is_recent)
}

/// Reports the running pods that are on none of the `intended` networks. The last of those is the
/// network that the evidence names.
pub fn check_pods_on_other_networks(diagnosis: &mut Diagnosis<'_>, intended: &[String]) {
    let Some(ours) = intended.last() else { return };
    diagnosis.mark_checked("the pods' networks");
    // Multus hands its pods on to another network. It takes its config away while it is being
    // replaced, and its pods are no worse for that.
    let is_under_multus = |attachment: &Attachment| {
        let config = attachment.config.as_deref();
        attachment.network == "multus-cni-network" || config.and_then(Multus::of).is_some()
    };
    let mut joined = BTreeMap::<&(String, String), BTreeSet<&String>>::new();
    for attachment in diagnosis
        .attachments
        .iter()
        .filter(|attachment| attachment.interface != "lo" && attachment.network != "cni-loopback")
    {
        if let Some(pod) = &attachment.pod {
            let network = if is_under_multus(attachment) {
                ours
            } else {
                &attachment.network
            };
            joined.entry(pod).or_default().insert(network);
        }
    }
    joined.retain(|_, networks| intended.iter().all(|name| !networks.contains(name)));
    if joined.is_empty() {
        return;
    }

    let strays = text::first_few(joined.iter().map(|((namespace, name), networks)| {
        format!("{namespace}/{name} ({})", text::list(networks))
    }));
    let deletions = joined
        .keys()
        .map(|(namespace, name)| sh!("kubectl -n {namespace} delete pod {name}", namespace, name));
    let remedy = ShellCommand::join(deletions, "; ");
    let evidence =
        format!("these pods joined another network than {ours:?}, and need recreating: {strays}");
    diagnosis.add_finding(FindingCode::PodsOnOtherNetwork, evidence, remedy);
}
