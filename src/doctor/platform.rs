//! Remedies on k3s, MicroK8s and their kind, whose plugins are the platform's own. None of them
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
const MICROK8S_ORIGINALS: &str = "/snap/microk8s/current/opt/cni/bin";

/// Whether the plugins are a platform's, and not ours.
pub fn owns_plugins(diagnosis: &Diagnosis<'_>) -> bool {
    diagnosis.runtime.is_embedded && diagnosis.installed.is_none()
}

/// Brings back one plugin that is missing or damaged, if there is a way.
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
        .filter(|program| diagnosis.snapshot.real(&path) != *program);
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

/// What only the platform can cure. `task` says what to do with it.
pub fn refer_to_platform(diagnosis: &Diagnosis<'_>, task: &str) -> Remedy {
    sh!("ls -l {file}", file = diagnosis.runtime.file)
        .comment(format!("the platform that wrote this file {task}"))
}

/// The program that the other plugins are links to, if it can play this one too.
fn k3s_multicall_binary(diagnosis: &Diagnosis<'_>, name: &str) -> Option<PathBuf> {
    if !K3S_PLUGINS.contains(&name) {
        return None;
    }
    let bin_dir = &diagnosis.runtime.bin_dirs[0];
    K3S_PLUGINS
        .iter()
        .map(|sibling| diagnosis.snapshot.real(&bin_dir.join(sibling)))
        .find(|target| base_name(target) == "cni" && diagnosis.exists(target))
}
