//! Reads the settings of each container runtime that the node has, and looks at its socket.
//!
//! Settings are read as the runtime itself reads them, release by release. Which runtime runs the
//! pods is not decided here, but in `analysis/runtime.rs`.
//!
//! - `containerd.rs`, `crio.rs`, `cri_dockerd.rs` and `nomad.rs` each read one runtime. k3s, RKE2,
//!   k0s and MicroK8s embed containerd, and are in its file.
//! - `settings.rs` reads TOML files and systemd units for all of them.
//!
//! Start with `read`, below.

mod containerd;
mod cri_dockerd;
mod crio;
mod nomad;
mod settings;

pub use containerd::ask_containerd_release;
pub use cri_dockerd::cache_dir;

use std::os::fd::AsRawFd;
use std::path::Path;

use nix::errno::Errno;
use nix::sys::socket::{AddressFamily, SockFlag, SockType, UnixAddr, connect, socket};

use crate::node::snapshot::{InstalledRuntime, RuntimeKind, Runtimes, SocketState};
use crate::sys::Root;
use settings::SettingsReader;

/// Finds every runtime on the node, with its settings and the state of its socket. A settings file
/// that is unreadable or invalid is listed in the result, and does not fail the reading.
pub fn read(root: &Root) -> Runtimes {
    let mut files = SettingsReader::new(root);
    let nomad = nomad::read(&mut files);

    // The earlier runtime wins a tie. cri-dockerd comes first, because Docker has a containerd
    // beside it that runs no pods.
    let mut all_readings = Vec::new();
    all_readings.extend(cri_dockerd::read(&mut files).map(|runtime| vec![([0; 3], runtime)]));
    for name in containerd::RANCHER_DISTRIBUTIONS {
        let file = containerd::rancher_settings_file(&mut files, name);
        all_readings.push(containerd::readings(
            &mut files,
            &file,
            containerd::RANCHER_SOCKET,
        ));
    }
    for (file, socket) in containerd::INSTALLATIONS {
        all_readings.push(containerd::readings(&mut files, Path::new(file), socket));
    }
    all_readings.extend(crio::read(&mut files).map(|runtime| vec![([0; 3], runtime)]));
    all_readings.retain(|readings| !readings.is_empty());

    let has_several = all_readings.len() > 1;
    let mut installations = Vec::new();
    for readings in all_readings {
        let (_, runtime) = &readings[0];
        let path = root.follow(Path::new(runtime.socket));
        // systemd holds cri-dockerd's socket, and a connection would have it start Docker.
        let is_socket_activated = runtime.kind == RuntimeKind::CriDockerd;
        let counts_as_listening = || is_socket_activated || is_listening(&path);
        let socket = if !path.exists() {
            SocketState::Absent
        } else if has_several && counts_as_listening() {
            SocketState::Listening
        } else {
            SocketState::Present
        };
        installations.push(InstalledRuntime { socket, readings });
    }

    let cri_switches = containerd::cri_switches(&mut files);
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
        nomad,
        unreadable,
        invalid,
        cri_switches,
    }
}

/// Returns true if something listens on the Unix socket at `path`. The test sends nothing, and does
/// not wait for a runtime that hangs.
fn is_listening(path: &Path) -> bool {
    let flags = SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK;
    let connected = socket(AddressFamily::Unix, SockType::Stream, flags, None)
        .and_then(|client| connect(client.as_raw_fd(), &UnixAddr::new(path)?));
    matches!(connected, Ok(()) | Err(Errno::EAGAIN))
}
