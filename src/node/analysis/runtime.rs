//! Which runtime runs the node's pods.

use std::cmp::Reverse;
use std::path::Path;

use super::{chain, pods};
use crate::node::snapshot::{InstalledRuntime, Runtime, RuntimeKind, Snapshot, SocketState};
use crate::state::Generation;
use crate::sys::{Result, text};

/// A runtime makes its conf dir and its socket as it starts, within so many seconds.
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

/// Where we install, or would.
#[derive(Clone, Copy)]
pub struct OurFiles<'a> {
    pub generation: Option<&'a Generation>,
    pub bin_dir: &'a Path,
    pub conf_dir: &'a Path,
}

/// The runtime that most likely runs the pods.
#[derive(Clone, Debug, PartialEq)]
pub struct DetectedRuntime {
    /// As found, or else with our directories: the one that made the pods, or containerd.
    pub runtime: Runtime,
    pub is_found: bool,
    /// What else it may be, where the evidence does not settle it.
    pub doubt: Option<String>,
}

impl OurFiles<'_> {
    /// Our conf dir, if this runtime is meant to read it. Further networks alone are for Multus,
    /// unless the runtime itself picks by name.
    pub fn conf_dir_for(&self, runtime: &Runtime) -> Option<&Path> {
        let is_meant = |ours: &Generation| {
            ours.conflist().is_some() || (runtime.picks_by_name && ours.has_configs())
        };
        self.generation
            .is_none_or(is_meant)
            .then_some(self.conf_dir)
    }
}

pub fn choose(snapshot: &Snapshot, ours: OurFiles<'_>) -> Result<DetectedRuntime> {
    let mut candidates = candidates(snapshot)?;
    if candidates.len() > 1 {
        // Our directories break a tie.
        let uses_ours = |runtime: &Runtime| {
            directory_mismatch(snapshot, runtime, ours.bin_dir, ours.conf_dir_for(runtime))
                .is_none()
        };
        candidates.sort_by_cached_key(|runtime| {
            let has_made_pods = maker_of_pods(snapshot) == Some(runtime.kind);
            Reverse((
                has_made_pods,
                signs_of_life(snapshot, runtime),
                uses_ours(runtime),
            ))
        });
    }

    let assumed = || {
        let kind = maker_of_pods(snapshot).unwrap_or(RuntimeKind::Containerd);
        Runtime::assumed(kind, ours.bin_dir, ours.conf_dir)
    };
    let mut runtime = candidates.first().cloned().unwrap_or_else(assumed);
    if !runtime.is_embedded && is_nomad_or_podman(snapshot, ours) {
        runtime = picking_by_name(snapshot, ours)?;
    }

    // With one name for each directory, paths can be compared as they are.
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
        doubt: doubt(&candidates),
    })
}

/// The runtime that has made the pods, where their cache files show one and no other. In a
/// container, that is often all the evidence there is.
fn maker_of_pods(snapshot: &Snapshot) -> Option<RuntimeKind> {
    let running = pods::running_pods(snapshot).ok()?;
    let mut makers = running
        .iter()
        .filter(|it| it.pod.is_some())
        .map(|it| it.maker);
    let first = makers.next()??;
    makers.all(|maker| maker == Some(first)).then_some(first)
}

/// It has our directories, unless Nomad's settings name others.
fn picking_by_name(snapshot: &Snapshot, ours: OurFiles<'_>) -> Result<Runtime> {
    let mut runtime = Runtime::assumed(RuntimeKind::Other, ours.bin_dir, ours.conf_dir);
    if ours.generation.is_none()
        && snapshot.exists(NOMAD_CONF_DIR)
        && !snapshot.exists(ours.conf_dir)
    {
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

/// Says so if the runtime watches a conf dir that has been removed since it started. It never sees
/// one that is made in its place. containerd exits instead from 2.1 on, and so gets a new socket.
pub fn lost_conf_dir_watch(snapshot: &Snapshot, runtime: &Runtime) -> Option<String> {
    if runtime.kind.watching_service().is_none() || runtime.socket.is_empty() {
        return None;
    }
    let birth = |path: &Path| *snapshot.reads.births.get(path).ok()?;
    let started = birth(Path::new(runtime.socket))?;
    let is_gone = matches!(snapshot.reads.stats.get(&runtime.conf_dir), Ok(None));
    let is_younger = birth(&runtime.conf_dir).is_some_and(|made| made > started + START_SECONDS);

    let (dir, name) = (runtime.conf_dir.display(), runtime.kind);
    (is_gone || is_younger).then(|| {
        format!(
            "{name} has run since before the present {dir} was made, so it sees no change in there"
        )
    })
}

/// Those whose socket shows the most life. One that is embedded wins over a plain one beside it.
fn candidates(snapshot: &Snapshot) -> Result<Vec<Runtime>> {
    let installations = &snapshot.reads.runtimes.get(&())?.installations;
    let best = installations.iter().map(|it| it.socket).max();
    let mut candidates: Vec<Runtime> = installations
        .iter()
        .filter(|it| Some(it.socket) == best)
        .flat_map(|it| possible_readings(snapshot, it))
        .collect();
    if best != Some(SocketState::Absent) && candidates.iter().any(|runtime| runtime.is_embedded) {
        candidates.retain(|runtime| runtime.is_embedded);
    }
    Ok(candidates)
}

/// containerd is asked for its release only if that matters.
fn possible_readings(snapshot: &Snapshot, installation: &InstalledRuntime) -> Vec<Runtime> {
    let readings = &installation.readings;
    let mut runtimes: Vec<Runtime> = readings
        .iter()
        .map(|(_, runtime)| runtime.clone())
        .collect();
    runtimes.dedup();
    if runtimes.len() > 1
        && !runtimes[0].is_embedded
        && let Some(Ok(Some(release))) = snapshot.programs.containerd_release.answer(&())
        && let Some((_, runtime)) = readings
            .iter()
            .rfind(|(since, _)| *since <= release.numbers)
    {
        return vec![runtime.clone()];
    }
    runtimes
}

/// Whether its first config has its plugins, whether pods are attached to that, and whether there
/// is any. What cannot be read is no sign.
fn signs_of_life(snapshot: &Snapshot, runtime: &Runtime) -> (bool, bool, bool) {
    let files = snapshot.load_order(&runtime.conf_dir).unwrap_or_default();
    let Some(config) = files.iter().find_map(|file| file.valid()) else {
        return (false, false, false);
    };
    let is_installed = |name: &str| {
        matches!(
            chain::plugin(snapshot, &runtime.bin_dirs, name),
            Ok(Some(_))
        )
    };
    let has_plugins = config.needs().iter().all(|need| is_installed(&need.name));
    (
        has_plugins,
        pods::any_pod_runs_on(snapshot, config.name()),
        true,
    )
}

fn is_nomad_or_podman(snapshot: &Snapshot, ours: OurFiles<'_>) -> bool {
    if snapshot.exists("/var/lib/kubelet") || snapshot.exists("/etc/kubernetes") {
        return false;
    }
    let has_nomad = SIGNS_OF_NOMAD.iter().any(|path| snapshot.exists(path))
        || ours.conf_dir == Path::new(NOMAD_CONF_DIR)
        || pods::any_pod_runs_on(snapshot, "nomad");
    let has_only_networks = ours
        .generation
        .is_some_and(|it| it.has_configs() && it.conflist().is_none());
    let has_kubernetes_pods =
        || pods::running_pods(snapshot).is_ok_and(|all| all.iter().any(|it| it.pod.is_some()));
    (has_nomad || has_only_networks) && !has_kubernetes_pods()
}

fn doubt(candidates: &[Runtime]) -> Option<String> {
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

/// Says how a runtime misses what is in our directories, if it does.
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
