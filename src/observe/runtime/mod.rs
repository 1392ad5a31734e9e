//! The container runtime that runs this node's pods, and the configs that it loads. `install`,
//! `status` and `doctor` all ask here, so that they cannot disagree.

mod containerd;

use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};

use crate::analysis::selection;
use crate::snapshot::runtime::Files;
pub use crate::snapshot::runtime::{CONTAINERD, CRI_O, Runtime};
pub use containerd::release as containerd_release;
use nix::errno::Errno;
use nix::sys::socket::{AddressFamily, SockFlag, SockType, UnixAddr, connect, socket};

use super::node::Node;
use super::{configs, pods};
use crate::text;

/// The runtime that most likely runs the pods, and what could not be told.
#[derive(Default)]
pub struct Found {
    pub runtime: Option<Runtime>,
    /// What else it may be, where the evidence does not settle it.
    pub doubt: Option<String>,
    pub unreadable: Vec<String>,
    /// Settings files with which the runtime will not start, and what is wrong in each.
    pub invalid: Vec<(PathBuf, String)>,
}

/// Our directories break a tie. With `may_ask`, containerd is run to tell its release if that
/// matters.
pub fn find(node: &Node, bin_dir: &Path, conf_dir: Option<&Path>, may_ask: bool) -> Found {
    let mut files = Files {
        root: &node.root,
        unreadable: Vec::new(),
        invalid: Vec::new(),
    };
    let mut candidates = Vec::new();
    for (file, socket) in containerd::INSTALLATIONS {
        candidates.extend(containerd::readings(
            &mut files,
            Path::new(file),
            socket,
            may_ask,
        ));
    }
    candidates.extend(crio(&mut files));

    // A runtime that has been removed leaves its settings, but its socket goes with the next boot.
    let has_socket = |runtime: &Runtime| node.root.follow(Path::new(runtime.socket)).exists();
    if candidates.iter().any(has_socket) {
        candidates.retain(has_socket);
        // Until then, the socket of one that was killed is there too.
        let listens =
            |runtime: &Runtime| is_listening(&node.root.follow(Path::new(runtime.socket)));
        let has_rivals = candidates
            .iter()
            .any(|runtime| runtime.socket != candidates[0].socket);
        if has_rivals && candidates.iter().any(listens) {
            candidates.retain(listens);
        }
        if candidates.iter().any(|runtime| runtime.is_embedded) {
            candidates.retain(|runtime| runtime.is_embedded);
        }
    }
    if candidates.len() > 1 {
        let uses_ours =
            |runtime: &Runtime| runtime.mismatch(&node.root, bin_dir, conf_dir).is_none();
        candidates.sort_by_cached_key(|runtime| {
            std::cmp::Reverse((signs_of_life(node, runtime), uses_ours(runtime)))
        });
    }

    let Files {
        mut unreadable,
        mut invalid,
        ..
    } = files;
    unreadable.sort();
    unreadable.dedup();
    invalid.sort();
    invalid.dedup();
    Found {
        doubt: doubt(&candidates),
        runtime: candidates.into_iter().next(),
        unreadable,
        invalid,
    }
}

/// It sends nothing, and does not wait for a runtime that hangs.
fn is_listening(path: &Path) -> bool {
    let flags = SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK;
    let connected = socket(AddressFamily::Unix, SockType::Stream, flags, None)
        .and_then(|client| connect(client.as_raw_fd(), &UnixAddr::new(path)?));
    matches!(connected, Ok(()) | Err(Errno::EAGAIN))
}

/// Whether its first config has its plugins, whether pods are attached to that, and whether there
/// is any. What cannot be read is no sign.
fn signs_of_life(node: &Node, runtime: &Runtime) -> (bool, bool, bool) {
    let files = configs::load_order(node, &runtime.conf_dir).unwrap_or_default();
    let Some(config) = files.iter().find_map(|file| file.valid()) else {
        return (false, false, false);
    };
    let has_plugins = config
        .needs()
        .iter()
        .all(|need| selection::plugin_path(node, &runtime.bin_dirs, &need.name).is_some());
    let has_pods = pods::live_attachments(&node.root)
        .is_ok_and(|all| all.iter().any(|pod| pod.network == config.name()));
    (has_plugins, has_pods, true)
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
        format!("{} with {dirs}", runtime.name)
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

fn crio(files: &mut Files<'_>) -> Option<Runtime> {
    const SOCKET: &str = "/run/crio/crio.sock";
    let main = Path::new("/etc/crio/crio.conf");
    let mut runtime = files
        .root
        .follow(Path::new(SOCKET))
        .exists()
        .then(|| Runtime::with_defaults(CRI_O, main, SOCKET));
    for file in [main.into()]
        .into_iter()
        .chain(files.expand(Path::new("/etc/crio/crio.conf.d/*")))
    {
        let Some(table) = files.table(&file) else {
            continue;
        };
        let runtime = runtime.get_or_insert_with(|| Runtime::with_defaults(CRI_O, &file, SOCKET));
        let Some(network) = table.get("crio").and_then(|crio| crio.get("network")) else {
            continue;
        };
        runtime.take_directories(
            &file,
            network,
            &["plugin_dirs", "plugin_dir"],
            "network_dir",
        );
        if let Some(name) = network
            .get("cni_default_network")
            .and_then(toml::Value::as_str)
        {
            runtime.default_network = Some(name.to_owned()).filter(|name| !name.is_empty());
        }
    }
    runtime
}
