//! Finds the runtime's socket in the kubelet's settings.

use std::path::{Path, PathBuf};

use super::settings::SettingsReader;
use crate::sys::Root;

/// The files that tell a kubelet its runtime's socket, and the key in each. The first match wins.
const ENDPOINT_SETTINGS: [(&str, &str); 3] = [
    ("kubeadm-flags.env", "--container-runtime-endpoint="),
    ("instance-config.yaml", "containerRuntimeEndpoint:"),
    ("config.yaml", "containerRuntimeEndpoint:"),
];

/// Returns the socket that the kubelet's settings name, with symlinks followed. A file that cannot
/// be read names none, since our systemd unit hides the kubelet's directory on purpose.
pub fn runtime_socket(root: &Root) -> Option<PathBuf> {
    let mut files = SettingsReader::new(root);
    ENDPOINT_SETTINGS.iter().find_map(|(file, key)| {
        let text = files.text(&Path::new("/var/lib/kubelet").join(file))?;
        let mut lines = text.lines().filter(|line| !line.trim().starts_with('#'));
        let (_, rest) = lines.find_map(|line| line.split_once(key))?;
        let value = rest.split_whitespace().next()?.trim_matches(['"', '\'']);
        let path = Path::new(value.trim_start_matches("unix://"));
        // `/var/run` is a link to `/run`, which a mounted image or a container may lack.
        let path = match path.strip_prefix("/var/run") {
            Ok(rest) if !files.exists("/var/run") => &Path::new("/run").join(rest),
            _ => path,
        };
        path.is_absolute()
            .then(|| root.node_path(&root.follow(path)))
    })
}
