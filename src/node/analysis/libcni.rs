//! Which generation of libcni a runtime has, and what follows for a config.
//!
//! The evidence, strongest first: what containerd says that it is, the version of its settings,
//! and the cache files of the pods that run. It is looked at only for a config that the
//! generations run differently, so most runs start no program for it.

use super::pods;
use crate::cni::NetworkConfig;
use crate::node::snapshot::{Libcni, LibcniRange, Runtime, RuntimeKind, Snapshot};

/// The first CNI version whose results libcni 1.1 cannot read.
pub const NEEDS_LIBCNI_1_2: [u32; 3] = [1, 1, 0];

/// Whether the runtime's libcni can read the results of a config's plugins.
#[derive(Debug, PartialEq)]
pub enum LibcniSupport {
    Yes,
    Unknown,
    /// With the evidence, as a sentence.
    No(String),
}

pub fn libcni_range(snapshot: &Snapshot, runtime: &Runtime) -> LibcniRange {
    weigh(snapshot, runtime).0
}

/// `None` if that cannot be told.
pub fn merges_drop_ins(snapshot: &Snapshot, runtime: &Runtime) -> Option<bool> {
    libcni_range(snapshot, runtime).is_at_least(Libcni::V1_3)
}

/// The config with the one CNI version that this runtime calls it with. In doubt that is
/// `cniVersion`, so that nothing is refused for a version which the runtime may never ask for.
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
    if follows_list.unwrap_or(plain.called_with().is_empty()) {
        config.following_version_list()
    } else {
        plain
    }
}

pub fn libcni_support(
    snapshot: &Snapshot,
    runtime: &Runtime,
    config: &NetworkConfig,
) -> LibcniSupport {
    // A libcni that reads the list of versions is new enough for all of them.
    if !config.ignoring_version_list().is_at_least(NEEDS_LIBCNI_1_2) {
        return LibcniSupport::Yes;
    }
    let (range, evidence) = weigh(snapshot, runtime);
    match range.is_at_least(Libcni::V1_2) {
        Some(true) => LibcniSupport::Yes,
        Some(false) => LibcniSupport::No(evidence),
        None => LibcniSupport::Unknown,
    }
}

/// The range, and the evidence for its upper end if it has one.
fn weigh(snapshot: &Snapshot, runtime: &Runtime) -> (LibcniRange, String) {
    let by_settings = runtime.libcni;
    if runtime.kind == RuntimeKind::Containerd && runtime.is_installed_plainly() {
        let Some(answer) = snapshot.programs.containerd_release.answer(&()) else {
            return (by_settings, String::new());
        };
        // A program that could not start with these settings is not the one that runs.
        if let Ok(Some(release)) = answer
            && let generation = Libcni::of_containerd(release.numbers)
            && generation >= by_settings.oldest
        {
            let evidence = format!("containerd is {release}");
            return (LibcniRange::exactly(generation), evidence);
        }
    }
    if by_settings.oldest > Libcni::V1_1 {
        return (by_settings, String::new());
    }

    // podman has a libcni of its own, and shares the cache with a kubelet's runtime.
    let mut cached = pods::running_pods(snapshot).unwrap_or_default();
    cached.retain(|it| it.pod.is_none() == runtime.picks_by_name);
    if cached.iter().any(|it| it.namespace.is_some()) {
        (LibcniRange::since(Libcni::V1_2), String::new())
    } else if cached.iter().any(|it| it.is_of_old_libcni) {
        let evidence = "every pod in its cache was set up by a libcni before 1.2 \
            (if the runtime has been upgraded since, start one pod on this node)";
        (LibcniRange::exactly(Libcni::V1_1), evidence.into())
    } else {
        (by_settings, String::new())
    }
}
