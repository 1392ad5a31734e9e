//! Finds each container runtime that the node has. It reads the runtime's settings files, and then
//! asks its socket, whose answer wins.
//!
//! Which runtime runs the pods is not decided here, but in `analysis/runtime.rs`.
//!
//! - `containerd.rs`, `crio.rs`, `cri_dockerd.rs` and `nomad.rs` each read one runtime. k3s, RKE2,
//!   k0s and MicroK8s embed containerd, and are in its file.
//! - `containerd_faults.rs` lists the settings that containerd refuses.
//! - `kubelet.rs` finds the socket that the kubelet uses.
//! - `settings.rs` reads TOML files and systemd units for all of them.
//!
//! Start with `read`, below.

mod containerd;
mod containerd_faults;
mod cri_dockerd;
mod crio;
mod kubelet;
mod nomad;
mod settings;

pub use cri_dockerd::cache_dir;

use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use crate::cni::Version;
use crate::node::cri::RuntimeSockets;
use crate::node::snapshot::{Runtime, RuntimeKind, Runtimes, SocketState};
use crate::sys::Root;
use crate::sys::process::{self, ProcessEnd};
use settings::SettingsReader;

/// Finds every runtime on the node. A settings file that is unreadable or invalid is listed in the
/// result, and does not fail the reading.
pub fn read(root: &Root, sockets: &RuntimeSockets) -> Runtimes {
    let mut files = SettingsReader::new(root);
    let nomad = nomad::read(&mut files);
    let kubelet_socket = kubelet::runtime_socket(root);

    let (mut installations, cri_switches) = containerd::read(&mut files);
    installations.extend(crio::read(&mut files));
    ask_sockets(root, sockets, &mut installations, kubelet_socket.as_deref());
    // Docker's own containerd has its CRI plugin switched off, and runs no pods.
    installations.retain(|runtime| {
        let is_plain = runtime.kind == RuntimeKind::Containerd && !runtime.is_embedded;
        !is_plain || cri_switches.is_empty() || runtime.reply().is_some()
    });
    installations.splice(..0, cri_dockerd::read(&mut files));

    let SettingsReader {
        mut unreadable,
        mut invalid,
        ..
    } = files;
    unreadable.sort();
    unreadable.dedup();
    invalid.sort();
    invalid.dedup();
    Runtimes {
        installations,
        kubelet_socket,
        nomad,
        unreadable,
        invalid,
        cri_switches,
    }
}

/// Asks the socket of each runtime, and lets its answer replace what the settings say. A runtime is
/// added if it answers on the kubelet's socket or a distribution's, and no settings led there.
fn ask_sockets(
    root: &Root,
    sockets: &RuntimeSockets,
    runtimes: &mut Vec<Runtime>,
    kubelet_socket: Option<&Path>,
) {
    let distributions = containerd::EMBEDDED_SOCKETS.map(Path::new);
    let further = kubelet_socket.filter(|socket| !cri_dockerd::may_start_docker(socket));
    let further = Vec::from_iter(distributions.into_iter().chain(further));
    let known = runtimes.iter().map(|runtime| runtime.socket.as_path());
    let all = known.chain(further.iter().copied());
    let mut states = sockets.ask(all.map(|socket| root.follow(socket)).collect());

    for runtime in runtimes.iter_mut() {
        if let Some(state) = states.remove(&root.follow(&runtime.socket)) {
            apply_answer(root, runtime, state);
        }
    }
    for socket in further {
        let Some(SocketState::Answers(reply)) = states.remove(&root.follow(socket)) else {
            continue;
        };
        // A flag may have moved the socket of a runtime whose settings we have read.
        let is_embedded = distributions.contains(&socket);
        let is_same = |runtime: &Runtime| {
            runtime.kind == reply.kind
                && runtime.is_embedded == is_embedded
                && runtime.reply().is_none()
        };
        let mut runtime = match runtimes.iter().position(is_same) {
            Some(index) => runtimes.remove(index),
            None => Runtime::with_defaults(reply.kind, socket, socket),
        };
        runtime.socket = socket.into();
        runtime.is_embedded = is_embedded;
        apply_answer(root, &mut runtime, SocketState::Answers(reply));
        runtimes.push(runtime);
    }
}

/// Notes the state of the runtime's socket, and copies over the settings that an answer names.
fn apply_answer(root: &Root, runtime: &mut Runtime, state: SocketState) {
    if let SocketState::Answers(reply) = &state
        && let Some(cni) = &reply.cni
    {
        // A runtime that runs outside `--root` names the directories with that prefix.
        runtime.bin_dirs = cni.bin_dirs.iter().map(|dir| root.node_path(dir)).collect();
        runtime.bin_dirs_from_2_4 = None;
        runtime.conf_dir = root.node_path(&cni.conf_dir);
        runtime.conf_template.clone_from(&cni.conf_template);
        runtime.calls_loopback = !cni.has_internal_loopback;
        runtime.set_max_conf_num(cni.max_conf_num);
    }
    runtime.socket_state = state;
}

/// Returns the real path of the program of a plain containerd or CRI-O, if the node has one.
pub fn runtime_program(root: &Root, kind: RuntimeKind) -> Option<PathBuf> {
    let name = kind.watching_service()?;
    let programs = ["/usr/local/bin", "/usr/bin", "/opt/bin"]
        .map(|dir| root.follow(&Path::new(dir).join(name)));
    programs.into_iter().find(|program| program.is_file())
}

/// Runs the runtime's program with `--version`, and returns the release that it names. Returns
/// `None` if the program cannot be found or run from here.
pub fn ask_runtime_release(root: &Root, kind: RuntimeKind) -> Option<Version> {
    let mut command = Command::new(runtime_program(root, kind)?);
    let limit = Duration::from_secs(5);
    match process::run(command.arg("--version").env_clear(), b"", limit) {
        Ok(ProcessEnd::Exited { stdout, .. }) => {
            RuntimeKind::parse_release(&String::from_utf8_lossy(&stdout))
        }
        _ => None,
    }
}
