//! A kubelet beside a containerd that serves none, as Docker's package leaves it.

use std::path::Path;

use super::context::Diagnosis;
use super::finding::FindingCode;
use super::remedy::{ShellCommand, rewrite_file, sh};
use crate::node::{CriSwitch, RuntimeKind};

const KUBELET_DIR: &str = "/var/lib/kubelet";
/// The files that tell a kubelet its runtime's socket, and the key in each. The first match wins.
const ENDPOINT_SETTINGS: [(&str, &str); 3] = [
    ("kubeadm-flags.env", "--container-runtime-endpoint="),
    ("instance-config.yaml", "containerRuntimeEndpoint:"),
    ("config.yaml", "containerRuntimeEndpoint:"),
];
/// The paths by which a kubelet reaches Docker, which leaves no settings that we read.
const DOCKER_SHIMS: [&str; 2] = ["/run/dockershim.sock", "/run/k3s/cri-dockerd"];
/// An awk program that takes the CRI plugins out of `disabled_plugins`, which may span lines.
const ENABLE_CRI: &str = r#"/^[^#]*disabled_plugins/ {on = 1} on {gsub(/["\047](cri|io.containerd.(grpc.v1.cri|cri.v1.(runtime|images)))["\047] *,?/, "")} /^[^#]*]/ {on = 0} 1"#;

/// Reports a containerd whose CRI plugin is disabled although the kubelet needs it, as Docker's
/// package leaves it. `switches` are the entries of `disabled_plugins` that may have that effect.
pub fn check_cri_enabled(diagnosis: &mut Diagnosis<'_>, switches: &[CriSwitch]) {
    if switches.is_empty() || !kubelet_needs_containerd(diagnosis) {
        return;
    }
    let mut in_effect: Vec<&CriSwitch> = switches
        .iter()
        .filter(|switch| !switch.needs_containerd_2 || may_be_containerd_2(diagnosis))
        .collect();
    in_effect.dedup_by_key(|switch| &switch.file);
    let Some(first) = in_effect.first() else {
        return;
    };

    let evidence = format!(
        "{} has {:?} among its disabled_plugins, so containerd does not serve the kubelet, and no pod starts",
        first.file.display(),
        first.plugin
    );
    let edits = in_effect
        .iter()
        .map(|switch| rewrite_file(&switch.file, sh!("awk {program}", program = ENABLE_CRI)));
    let restart = sh!("systemctl restart containerd");
    let remedy = ShellCommand::join(edits.chain([restart]), " && ");
    diagnosis.add_finding(FindingCode::RuntimeSettings, evidence, remedy);
}

/// Returns true if the node has a kubelet that uses the system's containerd. A kubelet that names
/// no socket is taken to do so, unless another runtime or a Docker shim is found.
fn kubelet_needs_containerd(diagnosis: &Diagnosis<'_>) -> bool {
    if !diagnosis.exists(KUBELET_DIR) {
        return false;
    }
    match kubelet_endpoint(diagnosis) {
        Some(endpoint) => endpoint.ends_with("/run/containerd/containerd.sock"),
        None => {
            !diagnosis.is_runtime_found
                && diagnosis.runtime.kind == RuntimeKind::Containerd
                && !DOCKER_SHIMS.iter().any(|path| diagnosis.exists(path))
        }
    }
}

/// Returns the runtime's socket as the kubelet's settings name it, if they do.
fn kubelet_endpoint(diagnosis: &Diagnosis<'_>) -> Option<String> {
    ENDPOINT_SETTINGS.iter().find_map(|(file, key)| {
        let text = diagnosis
            .snapshot
            .text(&Path::new(KUBELET_DIR).join(file))
            .ok()??;
        let mut lines = text.lines().filter(|line| !line.starts_with('#'));
        let (_, rest) = lines.find_map(|line| line.split_once(key))?;
        let value = rest.split_whitespace().next()?.trim_matches(['"', '\'']);
        (!value.is_empty()).then(|| value.into())
    })
}

/// Returns true unless containerd is known to be older than 2.0.
fn may_be_containerd_2(diagnosis: &Diagnosis<'_>) -> bool {
    let release = diagnosis.snapshot.programs.containerd_release.answer(&());
    !matches!(release, Some(Ok(Some(release))) if release.numbers[0] < 2)
}
