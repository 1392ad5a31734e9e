//! Decides which runtime runs the node's pods, and whether that runtime sees our directories.

use std::cmp::Reverse;
use std::path::Path;

use super::{chain, pods};
use crate::node::snapshot::{InstalledRuntime, Runtime, RuntimeKind, Snapshot, SocketState};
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

/// The runtime that most likely runs the pods.
#[derive(Clone, Debug, PartialEq)]
pub struct DetectedRuntime {
    /// The runtime as its settings describe it. If none were found, it is assumed to use our
    /// directories, and to be of the kind that made the pods, or else containerd.
    pub runtime: Runtime,
    /// True if the settings or the socket of a runtime other than Nomad were found.
    pub is_found: bool,
    /// A sentence that names another possible runtime, where the evidence does not settle it.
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

/// Works out which runtime most likely runs the pods.
///
/// 1. The candidates are the installed runtimes whose sockets show best that they run.
///
/// 2. Among several, the one that made the running pods wins, then the one whose conf dir shows the
///    most use, and then the one that uses our directories.
///
/// 3. With no candidate, a runtime is assumed that uses our directories.
///
/// 4. On a node of Nomad or podman, a runtime that picks networks by name replaces the result,
///    unless that is embedded in a distribution.
pub fn detect(snapshot: &Snapshot, ours: OurFiles<'_>) -> Result<DetectedRuntime> {
    let mut candidates = candidate_runtimes(snapshot)?;
    if candidates.len() > 1 {
        // Our directories break a tie.
        let uses_ours = |runtime: &Runtime| {
            directory_mismatch(snapshot, runtime, ours.bin_dir, ours.conf_dir_for(runtime))
                .is_none()
        };
        candidates.sort_by_cached_key(|runtime| {
            let has_made_pods = runtime_that_made_pods(snapshot) == Some(runtime.kind);
            Reverse((
                has_made_pods,
                signs_of_use(snapshot, runtime),
                uses_ours(runtime),
            ))
        });
    }

    let assumed = || {
        let kind = runtime_that_made_pods(snapshot).unwrap_or(RuntimeKind::Containerd);
        Runtime::assumed(kind, ours.bin_dir, ours.conf_dir)
    };
    let mut runtime = candidates.first().cloned().unwrap_or_else(assumed);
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
        is_found: !candidates.is_empty(),
        doubt: describe_doubt(&candidates),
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
    if runtime.kind.watching_service().is_none() || runtime.socket.is_empty() {
        return None;
    }
    let created_at = |path: &Path| *snapshot.reads.creation_times.get(path).ok()?;
    let started = created_at(Path::new(runtime.socket))?;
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

/// Returns the runtimes whose sockets show best that they run. If those sockets exist, an embedded
/// runtime wins over a plain one beside it.
fn candidate_runtimes(snapshot: &Snapshot) -> Result<Vec<Runtime>> {
    let installations = &snapshot.reads.runtimes.get(&())?.installations;
    let best = installations.iter().map(|installed| installed.socket).max();
    let mut candidates: Vec<Runtime> = installations
        .iter()
        .filter(|installed| Some(installed.socket) == best)
        .flat_map(|installed| possible_readings(snapshot, installed))
        .collect();
    if best != Some(SocketState::Absent) && candidates.iter().any(|runtime| runtime.is_embedded) {
        candidates.retain(|runtime| runtime.is_embedded);
    }
    Ok(candidates)
}

/// Returns the distinct ways in which an installed runtime may read its settings. If there are
/// several for a plain containerd, it is asked for its release, which leaves one.
fn possible_readings(snapshot: &Snapshot, installation: &InstalledRuntime) -> Vec<Runtime> {
    let readings = &installation.readings;
    let mut runtimes: Vec<Runtime> = readings
        .iter()
        .map(|(_, runtime)| runtime.clone())
        .collect();
    runtimes.dedup();
    let needs_release = runtimes.len() > 1 && !runtimes[0].is_embedded;
    if needs_release
        && let Some(Ok(Some(release))) = snapshot.programs.containerd_release.get_if_known(&())
        && let Some((_, runtime)) = readings
            .iter()
            .rfind(|(since, _)| *since <= release.numbers)
    {
        return vec![runtime.clone()];
    }
    runtimes
}

/// How much a runtime's first valid config shows of use. The strongest sign comes first, since
/// candidates are sorted by this.
#[derive(Default, Eq, Ord, PartialEq, PartialOrd)]
struct SignsOfUse {
    has_plugins: bool,
    has_pods: bool,
    has_config: bool,
}

/// Looks at the first valid config in the runtime's conf dir for signs that the runtime is in use.
/// What cannot be read is no sign.
fn signs_of_use(snapshot: &Snapshot, runtime: &Runtime) -> SignsOfUse {
    let files = snapshot.load_order(&runtime.conf_dir).unwrap_or_default();
    let Some(config) = files.iter().find_map(|file| file.valid()) else {
        return SignsOfUse::default();
    };
    let is_installed = |name: &str| {
        matches!(
            chain::find_plugin(snapshot, &runtime.bin_dirs, name),
            Ok(Some(_))
        )
    };
    let has_plugins = config
        .required_plugins()
        .iter()
        .all(|need| is_installed(&need.name));
    SignsOfUse {
        has_plugins,
        has_pods: pods::any_pod_runs_on(snapshot, config.name()),
        has_config: true,
    }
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

/// Returns a sentence that names the first candidate and another whose directories differ from it,
/// or `None` if all the candidates use the same directories.
fn describe_doubt(candidates: &[Runtime]) -> Option<String> {
    let (chosen, others) = candidates.split_first()?;
    let other = others
        .iter()
        .find(|other| other.bin_dirs != chosen.bin_dirs || other.conf_dir != chosen.conf_dir)?;
    let describe = |runtime: &Runtime| {
        let dirs = text::list(
            runtime
                .bin_dirs
                .iter()
                .chain([&runtime.conf_dir])
                .map(|dir| dir.display()),
        );
        format!("{} with {dirs}", runtime.kind)
    };
    let question = if other.socket == chosen.socket {
        "which release of containerd reads these settings"
    } else {
        "which runtime runs the pods"
    };
    Some(format!(
        "it is unclear {question}: this assumes {}, but it may be {}",
        describe(chosen),
        describe(other)
    ))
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
    let (file, name) = (runtime.file.display(), runtime.kind);
    (!misses.is_empty())
        .then(|| format!("by {file}, {name} looks for {}", misses.join(", and for ")))
}
