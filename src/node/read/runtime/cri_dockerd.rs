//! Reads cri-dockerd's settings, which are the flags of its systemd service.

use std::path::{Path, PathBuf};

use super::settings::{CommandLine, SettingsReader};
use crate::node::snapshot::{Runtime, RuntimeKind, SocketState};
use crate::sys::Root;

const UNIT: &str = "cri-docker.service";
const SOCKET: &str = "/run/cri-dockerd.sock";
const DEFAULT_CACHE_DIR: &str = "/var/lib/cni/cache";

/// Reads cri-dockerd's CNI directories from its service's flags. If only its socket is found, the
/// defaults apply. Returns `None` if there is no socket either.
pub fn read(files: &mut SettingsReader<'_>) -> Option<Runtime> {
    let socket_state = if files.exists(SOCKET) {
        SocketState::NoUsableAnswer("is not asked, as that may start Docker".into())
    } else {
        SocketState::Absent
    };
    let with_defaults = |file| Runtime {
        socket_state,
        ..Runtime::with_defaults(RuntimeKind::CriDockerd, file, Path::new(SOCKET))
    };
    let Some(command) = CommandLine::of_service(files, UNIT) else {
        return files.exists(SOCKET).then(|| with_defaults(Path::new(UNIT)));
    };

    let mut runtime = with_defaults(&command.file);
    let listed = command.flag("--cni-bin-dir").unwrap_or_default().split(',');
    let bin_dirs: Vec<PathBuf> = listed
        .filter(|dir| !dir.is_empty())
        .map(PathBuf::from)
        .collect();
    if !bin_dirs.is_empty() {
        runtime.bin_dirs = bin_dirs;
    }
    if let Some(dir) = command.flag("--cni-conf-dir") {
        runtime.conf_dir = dir.into();
    }
    Some(runtime)
}

/// Returns true if `socket` leads to Docker. systemd holds cri-dockerd's socket, and a connection
/// would have it start both.
pub fn may_start_docker(socket: &Path) -> bool {
    ["cri-dockerd.sock", "dockershim.sock"]
        .iter()
        .any(|name| socket.ends_with(name))
}

/// Returns the directory in which cri-dockerd has libcni keep its cache.
pub fn cache_dir(root: &Root) -> PathBuf {
    let command = CommandLine::of_service(&mut SettingsReader::new(root), UNIT);
    let by_flag = command
        .as_ref()
        .and_then(|command| command.flag("--cni-cache-dir"));
    by_flag.unwrap_or(DEFAULT_CACHE_DIR).into()
}
