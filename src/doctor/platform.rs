//! Remedies for platforms such as k3s and MicroK8s, which bring their own plugins. No remedy here
//! replaces a plugin that works.

use std::path::{Path, PathBuf};

use super::context::Diagnosis;
use super::remedy::{Remedy, ShellCommand, disable_file, sh};
use crate::cni::{Project, REFERENCE_PLUGINS};
use crate::sys::base_name;

/// k3s links each of these names to its one program, `cni`.
const K3S_PLUGINS: [&str; 7] = [
    "bandwidth",
    "bridge",
    "firewall",
    "flannel",
    "host-local",
    "loopback",
    "portmap",
];
/// Where the MicroK8s snap keeps its own copies of the plugins.
const MICROK8S_ORIGINALS: &str = "/snap/microk8s/current/opt/cni/bin";

/// Returns true if the plugins belong to a platform that embeds the runtime, and not to us.
pub fn owns_plugins(diagnosis: &Diagnosis<'_>) -> bool {
    diagnosis.runtime.is_embedded && diagnosis.installed.is_none()
}

/// Returns the remedy that brings back one missing or damaged plugin: from k3s's binary, from the
/// MicroK8s snap, or from the reference release. Returns `None` if none of them has it.
pub fn restore_plugin_remedy(diagnosis: &Diagnosis<'_>, name: &str) -> Option<Remedy> {
    let damaged = diagnosis
        .analysis
        .plugin(name)
        .ok()
        .flatten()
        .map(|program| program.path);
    let bin_dir = &diagnosis.runtime.bin_dirs[0];
    let (path, original) = (bin_dir.join(name), Path::new(MICROK8S_ORIGINALS).join(name));

    let program = k3s_multicall_binary(diagnosis, name)
        .filter(|program| diagnosis.snapshot.real_path(&path) != *program);
    let command = if let Some(program) = program {
        sh!("ln -sfn {program} {path}", program, path)
    } else if diagnosis.runtime.file.starts_with("/var/snap/microk8s")
        && diagnosis.exists(&original)
    {
        sh!("cp -p {original} {path}", original, path)
    } else if REFERENCE_PLUGINS.contains(&name) {
        sh!(
            "cni-installer install --plugins-version {version} --no-conflist --if-missing '*' --bin-dir {bin_dir}",
            version = Project::Plugins.default_version().to_string(),
            bin_dir
        )
    } else {
        return None;
    };
    let steps = damaged
        .iter()
        .map(|path| disable_file(path))
        .chain([command]);
    Some(ShellCommand::join(steps, " && ").comment("the platform's other plugins stay as they are"))
}

/// Returns the remedy for a fault that only the platform can fix. `task` completes the sentence
/// "the platform that wrote this file ...".
pub fn refer_to_platform(diagnosis: &Diagnosis<'_>, task: &str) -> Remedy {
    sh!("ls -l {file}", file = diagnosis.runtime.file)
        .comment(format!("the platform that wrote this file {task}"))
}

/// Returns k3s's binary `cni`, to which its other plugins are links, if that implements `name` too.
fn k3s_multicall_binary(diagnosis: &Diagnosis<'_>, name: &str) -> Option<PathBuf> {
    if !K3S_PLUGINS.contains(&name) {
        return None;
    }
    let bin_dir = &diagnosis.runtime.bin_dirs[0];
    K3S_PLUGINS
        .iter()
        .map(|sibling| diagnosis.snapshot.real_path(&bin_dir.join(sibling)))
        .find(|target| base_name(target) == "cni" && diagnosis.exists(target))
}
