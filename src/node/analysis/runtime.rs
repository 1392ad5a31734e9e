//! Decides which runtime runs the node's pods, and whether that runtime sees our directories.

use std::path::Path;

use super::pods;
use crate::cni::Version;
use crate::node::snapshot::{Runtime, RuntimeKind, Snapshot, SocketState};
use crate::state::Generation;
use crate::sys::{Result, text};

/// A runtime makes its conf dir and its socket within this many seconds of each other as it starts.
const START_SECONDS: u64 = 5;
const NOMAD_CONF_DIR: &str = "/opt/cni/config";
const SIGNS_OF_NOMAD: &[&str] = &[
    "/etc/nomad.d",
    "/etc/nomad",
    "/opt/nomad",
    "/var/lib/nomad",
    NOMAD_CONF_DIR,
    "/usr/bin/nomad",
    "/usr/local/bin/nomad",
];

/// The generation that we install, if any, and the directories that we install into, or would.
#[derive(Clone, Copy)]
pub struct OurFiles<'a> {
    pub generation: Option<&'a Generation>,
    pub bin_dir: &'a Path,
    pub conf_dir: &'a Path,
}

/// The runtime that runs the pods, as far as that is known.
#[derive(Clone, Debug, PartialEq)]
pub struct DetectedRuntime {
    /// The runtime as its socket or its settings describe it. If it is unknown, it is assumed to
    /// use our directories, and to be of the kind that made the pods, or else containerd.
    pub runtime: Runtime,
    /// True if a runtime other than Nomad is known by its socket or its settings.
    pub is_found: bool,
    /// A sentence that names the possible runtimes, if there are several and none is known to be
    /// it.
    pub doubt: Option<String>,
}

impl OurFiles<'_> {
    /// Returns our conf dir, if this runtime is meant to read it. It is not meant to if we install
    /// no configs. Nor is it if we install only further networks, which are for Multus, unless the
    /// runtime itself picks networks by name.
    pub fn conf_dir_for(&self, runtime: &Runtime) -> Option<&Path> {
        let is_meant = |ours: &Generation| {
            ours.conflist().is_some() || (runtime.picks_by_name && ours.has_configs())
        };
        self.generation
            .is_none_or(is_meant)
            .then_some(self.conf_dir)
    }
}

/// Works out which runtime runs the pods.
///
/// 1. `candidate_runtimes` narrows the installed runtimes down by the evidence.
///
/// 2. If none is left, or several with different directories, the runtime is unknown. One is then
///    assumed that uses our directories.
///
/// 3. On a node of Nomad or podman, a runtime that picks networks by name replaces the result,
///    unless that is embedded in a distribution.
pub fn detect(snapshot: &Snapshot, ours: OurFiles<'_>) -> Result<DetectedRuntime> {
    let candidates = candidate_runtimes(snapshot)?;
    let doubt = describe_doubt(&candidates);
    let found = if doubt.is_none() {
        candidates.first()
    } else {
        None
    };
    let is_found = found.is_some();
    let mut runtime = match found {
        Some(runtime) => (*runtime).clone(),
        None => {
            let kind = runtime_that_made_pods(snapshot).unwrap_or(RuntimeKind::Containerd);
            Runtime::assumed(kind, ours.bin_dir, ours.conf_dir)
        }
    };
    if let Some(bin_dirs) = runtime.bin_dirs_from_2_4.take()
        && runtime_release(snapshot, &runtime).is_some_and(|release| release.numbers >= [2, 4, 0])
    {
        runtime.bin_dirs = bin_dirs;
    }
    if !runtime.is_embedded && is_nomad_or_podman(snapshot, ours) {
        runtime = nomad_or_podman_runtime(snapshot, ours)?;
    }

    // Where a directory of the runtime is ours under another name, use our name for it, so that
    // callers can compare paths as they are.
    if snapshot.is_same_dir(&runtime.conf_dir, ours.conf_dir) {
        runtime.conf_dir = ours.conf_dir.into();
    }
    for dir in &mut runtime.bin_dirs {
        if snapshot.is_same_dir(dir, ours.bin_dir) {
            *dir = ours.bin_dir.into();
        }
    }
    Ok(DetectedRuntime {
        runtime,
        is_found,
        doubt,
    })
}

/// Returns the kind of runtime that set up the running Kubernetes pods, if all their cache files
/// show the same one. In a container, that is often all the evidence there is.
fn runtime_that_made_pods(snapshot: &Snapshot) -> Option<RuntimeKind> {
    let running = pods::running_pods(snapshot).ok()?;
    let mut makers = running
        .iter()
        .filter(|attachment| attachment.pod.is_some())
        .map(|attachment| attachment.made_by);
    let first = makers.next()??;
    makers.all(|maker| maker == Some(first)).then_some(first)
}

/// Returns the runtime of a node that runs Nomad or podman. It uses our directories, unless Nomad's
/// settings name others. If we have no generation and our conf dir does not exist, Nomad's default
/// conf dir is used where it exists.
fn nomad_or_podman_runtime(snapshot: &Snapshot, ours: OurFiles<'_>) -> Result<Runtime> {
    let mut runtime = Runtime::assumed(RuntimeKind::Other, ours.bin_dir, ours.conf_dir);
    let only_nomads_dir_exists =
        || snapshot.exists(NOMAD_CONF_DIR) && !snapshot.exists(ours.conf_dir);
    if ours.generation.is_none() && only_nomads_dir_exists() {
        runtime.conf_dir = NOMAD_CONF_DIR.into();
    }

    let nomad = snapshot.reads.runtimes.get(&())?.nomad.clone();
    let Some(file) = nomad.file else {
        return Ok(runtime);
    };
    Ok(Runtime {
        kind: RuntimeKind::Nomad,
        file,
        bin_dirs: nomad.bin_dirs.unwrap_or(runtime.bin_dirs),
        conf_dir: nomad.conf_dir.unwrap_or(runtime.conf_dir),
        ..runtime
    })
}

/// Returns a message if the runtime watches a conf dir that has been removed since the runtime
/// started. Such a runtime never sees a directory that is made in its place.
///
/// The age of the socket tells when the runtime started. From 2.1 on, containerd exits when the
/// directory goes, and so gets a new socket.
pub fn lost_conf_dir_watch(snapshot: &Snapshot, runtime: &Runtime) -> Option<String> {
    let has_stopped = matches!(runtime.socket_state, SocketState::Closed(_));
    let watches = runtime.kind.watching_service().is_some();
    if !watches || has_stopped || runtime.socket.as_os_str().is_empty() {
        return None;
    }
    let created_at = |path: &Path| *snapshot.reads.creation_times.get(path).ok()?;
    let started = created_at(&runtime.socket)?;
    let is_gone = matches!(snapshot.reads.stats.get(&runtime.conf_dir), Ok(None));
    let is_younger =
        created_at(&runtime.conf_dir).is_some_and(|made| made > started + START_SECONDS);

    let (dir, name) = (runtime.conf_dir.display(), runtime.kind);
    (is_gone || is_younger).then(|| {
        format!(
            "{name} has run since before the present {dir} was made, so it sees no change in there"
        )
    })
}

/// Returns the installed runtimes that may run the pods. Each piece of evidence, strongest first,
/// drops those that it does not speak for, unless it speaks for none.
fn candidate_runtimes(snapshot: &Snapshot) -> Result<Vec<&Runtime>> {
    use SocketState::*;

    let found = snapshot.reads.runtimes.get(&())?;
    let evidence: [&dyn Fn(&Runtime) -> bool; 7] = [
        // The kubelet's settings name it. An embedded runtime has a kubelet of its own, so the
        // settings of an earlier one say nothing against it while it runs.
        &|runtime| {
            found.kubelet_socket.as_ref() == Some(&snapshot.real_dir(&runtime.socket))
                || (runtime.is_embedded && matches!(runtime.socket_state, Answers(_)))
        },
        // It runs.
        &|runtime| matches!(runtime.socket_state, Answers(_) | NoUsableAnswer(_)),
        // It has run since the last boot. A runtime that was removed leaves only its settings.
        &|runtime| !matches!(runtime.socket_state, Absent | WithoutCri),
        &|runtime| runtime.is_embedded && runtime.socket_state != Absent,
        &|runtime| runtime_that_made_pods(snapshot) == Some(runtime.kind),
        // Docker has a containerd beside it that runs no pods.
        &|runtime| runtime.kind == RuntimeKind::CriDockerd,
        &|runtime| runtime.reply().is_some(),
    ];
    let mut candidates = Vec::from_iter(&found.installations);
    for speaks_for in evidence {
        if candidates.len() > 1 && candidates.iter().any(|runtime| speaks_for(runtime)) {
            candidates.retain(|runtime| speaks_for(runtime));
        }
    }
    Ok(candidates)
}

/// Returns the runtime's release as its socket tells it, or else its program. Returns `None` if
/// neither does, or the program has yet to be run.
pub fn runtime_release(snapshot: &Snapshot, runtime: &Runtime) -> Option<Version> {
    if let Some(reply) = runtime.reply() {
        return RuntimeKind::parse_release(&reply.version);
    }
    if !runtime.is_installed_plainly() || runtime.kind.watching_service().is_none() {
        return None;
    }
    let releases = &snapshot.programs.runtime_releases;
    releases.get_if_known(&runtime.kind)?.ok()?.clone()
}

/// Returns true if the node shows no sign of Kubernetes, and either shows a sign of Nomad or gets
/// only further networks from us, with no conflist.
fn is_nomad_or_podman(snapshot: &Snapshot, ours: OurFiles<'_>) -> bool {
    if snapshot.exists("/var/lib/kubelet") || snapshot.exists("/etc/kubernetes") {
        return false;
    }
    let has_nomad = SIGNS_OF_NOMAD.iter().any(|path| snapshot.exists(path))
        || ours.conf_dir == Path::new(NOMAD_CONF_DIR)
        || pods::any_pod_runs_on(snapshot, "nomad");
    let has_only_networks = ours
        .generation
        .is_some_and(|generation| generation.has_configs() && generation.conflist().is_none());
    let has_kubernetes_pods = || {
        pods::running_pods(snapshot)
            .is_ok_and(|running| running.iter().any(|attachment| attachment.pod.is_some()))
    };
    (has_nomad || has_only_networks) && !has_kubernetes_pods()
}

/// Returns a sentence that names the candidates, unless they all use the same directories.
fn describe_doubt(candidates: &[&Runtime]) -> Option<String> {
    let differ = |pair: &[&Runtime]| {
        pair[0].bin_dirs != pair[1].bin_dirs || pair[0].conf_dir != pair[1].conf_dir
    };
    candidates.windows(2).any(differ).then(|| {
        let files = text::list(candidates.iter().map(|runtime| runtime.file.display()));
        format!(
            "it is unknown which runtime runs the pods, and their settings name different directories: {files}"
        )
    })
}

/// Returns a message if the runtime does not look for plugins in `bin_dir`, or for configs in
/// `conf_dir`. With no `conf_dir`, only the plugins are checked.
pub fn directory_mismatch(
    snapshot: &Snapshot,
    runtime: &Runtime,
    bin_dir: &Path,
    conf_dir: Option<&Path>,
) -> Option<String> {
    let mut misses = Vec::new();
    if !runtime
        .bin_dirs
        .iter()
        .any(|dir| snapshot.is_same_dir(dir, bin_dir))
    {
        let theirs = text::list(runtime.bin_dirs.iter().map(|dir| dir.display()));
        misses.push(format!("plugins in {theirs}, not in {}", bin_dir.display()));
    }
    if let Some(ours) = conf_dir.filter(|dir| !snapshot.is_same_dir(dir, &runtime.conf_dir)) {
        let theirs = runtime.conf_dir.display();
        misses.push(format!("configs in {theirs}, not in {}", ours.display()));
    }
    let source = match runtime.reply().and_then(|reply| reply.cni.as_ref()) {
        Some(_) => "its own word".into(),
        None => runtime.file.display().to_string(),
    };
    let name = runtime.kind;
    (!misses.is_empty()).then(|| {
        format!(
            "by {source}, {name} looks for {}",
            misses.join(", and for ")
        )
    })
}
