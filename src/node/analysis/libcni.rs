//! Which version of libcni a runtime has, and what follows for a config.
//!
//! The evidence, strongest first, is the release that the runtime names, the version of its
//! settings, and the cache files of the running pods. It is looked at only for a config that the
//! versions of libcni run differently, so most runs start no program for it.

use super::pods;
use super::runtime::runtime_release;
use crate::cni::NetworkConfig;
use crate::node::snapshot::{Libcni, LibcniRange, Runtime, RuntimeKind, Snapshot};

/// The first CNI version whose results libcni 1.1 cannot read.
pub const NEEDS_LIBCNI_1_2: [u32; 3] = [1, 1, 0];

/// Whether the runtime's libcni can read the results of a config's plugins.
#[derive(Debug, PartialEq)]
pub enum LibcniSupport {
    Yes,
    Unknown,
    /// It cannot. The text is the evidence, as a sentence.
    No(String),
}

/// Returns the versions that the runtime's libcni may have, by all the evidence.
pub fn libcni_range(snapshot: &Snapshot, runtime: &Runtime) -> LibcniRange {
    range_with_evidence(snapshot, runtime).0
}

/// Returns whether the runtime appends drop-ins to a list, or `None` if that cannot be told.
pub fn merges_drop_ins(snapshot: &Snapshot, runtime: &Runtime) -> Option<bool> {
    libcni_range(snapshot, runtime).is_at_least(Libcni::V1_3)
}

/// Returns the config with the one CNI version that this runtime calls it with.
///
/// libcni follows `cniVersions` from 1.2 on. If the runtime's libcni is not known, `cniVersion` is
/// used where the config has one, so that nothing is refused for a version which the runtime may
/// never ask for.
pub fn with_version_in_use(
    snapshot: &Snapshot,
    runtime: &Runtime,
    config: &NetworkConfig,
) -> NetworkConfig {
    if !config.has_version_list() {
        return config.clone();
    }
    let plain = config.ignoring_version_list();
    let follows_list = libcni_range(snapshot, runtime).is_at_least(Libcni::V1_2);
    if follows_list.unwrap_or(plain.effective_cni_version().is_empty()) {
        config.following_version_list()
    } else {
        plain
    }
}

/// Returns whether the runtime's libcni can read results of the config's CNI version.
pub fn libcni_support(
    snapshot: &Snapshot,
    runtime: &Runtime,
    config: &NetworkConfig,
) -> LibcniSupport {
    // A libcni that reads the list of versions is new enough for all of them.
    if !config
        .ignoring_version_list()
        .has_cni_version_at_least(NEEDS_LIBCNI_1_2)
    {
        return LibcniSupport::Yes;
    }
    let (range, evidence) = range_with_evidence(snapshot, runtime);
    match range.is_at_least(Libcni::V1_2) {
        Some(true) => LibcniSupport::Yes,
        Some(false) => LibcniSupport::No(evidence),
        None => LibcniSupport::Unknown,
    }
}

/// Narrows down the version of the runtime's libcni. Returns the range, and a sentence that gives
/// the evidence for its upper end. The sentence is empty if nothing limits that end.
fn range_with_evidence(snapshot: &Snapshot, runtime: &Runtime) -> (LibcniRange, String) {
    let by_settings = runtime.libcni;
    // 1. The release settles it. Until the runtime's program has been asked, the settings stand.
    if let Some(release) = runtime_release(snapshot, runtime) {
        let libcni = Libcni::of_release(runtime.kind, release.numbers);
        let evidence = format!("{} is {release}", runtime.kind);
        return (LibcniRange::exactly(libcni), evidence);
    }
    if snapshot.programs.runtime_releases.is_asked() {
        return (by_settings, String::new());
    }
    // 2. Settings that only a newer release starts with rule out libcni 1.1.
    if by_settings.oldest > Libcni::V1_1 {
        return (by_settings, String::new());
    }

    // 3. The format of the cache files shows which libcni wrote them. podman has a libcni of its
    //    own and shares the cache with a kubelet's runtime, so only this runtime's entries count.
    let mut cached = pods::running_pods(snapshot).unwrap_or_default();
    cached.retain(|pod| pod.pod.is_none() == runtime.picks_by_name);
    let has_recent_pod = cached.iter().any(|pod| pod.namespace.is_some());
    if !has_recent_pod && cached.iter().any(|pod| pod.is_of_old_libcni) {
        let evidence = "every pod in its cache was set up by a libcni before 1.2 \
            (if the runtime has been upgraded since, start one pod on this node)";
        (LibcniRange::exactly(Libcni::V1_1), evidence.into())
    } else if runtime.kind == RuntimeKind::CriO && runtime.is_installed_plainly() {
        // CRI-O is upgraded together with Kubernetes, and all its current releases have libcni 1.3.
        (LibcniRange::exactly(Libcni::V1_3), String::new())
    } else if has_recent_pod {
        (LibcniRange::since(Libcni::V1_2), String::new())
    } else {
        (by_settings, String::new())
    }
}
