//! Checks that the container runtime can start, serves the kubelet, and looks where the files are.

use std::path::Path;

use super::context::Diagnosis;
use super::finding::FindingCode;
use super::remedy::{ShellCommand, disable_file, rewrite_file, sh};
use super::report::PluginView;
use crate::node::{
    CriSwitch, DetectedRuntime, RuntimeKind, directory_mismatch, lost_conf_dir_watch,
};

/// Reports settings files that keep the runtime from starting or from serving the kubelet.
pub fn check_settings(diagnosis: &mut Diagnosis<'_>, detected: &DetectedRuntime) {
    let Some(found) = diagnosis.ok_or_not_checked(
        "the runtime's settings",
        diagnosis.snapshot.reads.runtimes.get(&()),
    ) else {
        return;
    };
    for reason in &found.unreadable {
        diagnosis.mark_not_checked(format!("the runtime's settings: {reason}"));
    }
    if let Some(doubt) = &detected.doubt {
        diagnosis.add_note(FindingCode::RuntimeDirectories, doubt.clone());
    }
    let settings_dir = diagnosis.runtime.kind.settings_dir();
    for (file, reason) in &found.invalid {
        diagnosis.mark_not_checked(format!("the runtime's settings in {}", file.display()));
        if settings_dir.is_some_and(|dir| file.starts_with(dir)) && !diagnosis.runtime.is_embedded {
            let evidence = format!("{} {reason}, so the runtime will not start", file.display());
            let advice = format!("correct it, or set it aside with: {}", disable_file(file));
            diagnosis.add_finding(
                FindingCode::RuntimeSettings,
                evidence,
                sh!("cat {file}", file).comment(advice),
            );
        }
    }
    // A watcher in a container may not see the files that the settings import.
    if diagnosis.is_thorough() || diagnosis.snapshot.sees_whole_node() {
        check_cri_enabled(diagnosis, &found.cri_switches);
        for (file, reason) in &diagnosis.runtime.faults {
            let evidence = format!("{} {reason}, so the runtime will not start", file.display());
            diagnosis.add_finding(
                FindingCode::RuntimeSettings,
                evidence,
                sh!("cat {file}", file).comment("and correct it"),
            );
        }
    }

    let has_settings_problem = !found.unreadable.is_empty()
        || diagnosis.has_finding(FindingCode::RuntimeSettings)
        || !found.invalid.is_empty();
    if diagnosis.runtime.picks_by_name {
        let text = "no kubelet shows here, so networks are taken to be picked by name, as Nomad and podman do";
        diagnosis.add_note(FindingCode::NoConfig, text.into());
    } else if diagnosis.is_runtime_found {
        diagnosis.mark_checked("the runtime's settings");
    } else if !has_settings_problem {
        diagnosis.mark_not_checked(
            "the runtime's directories, since no settings file of a runtime was found",
        );
    }
}

/// Reports a runtime that looks for plugins or configs in other directories than ours.
///
/// That is a fault only if our directories were chosen, by the operator or by an install, or if
/// they hold a plugin or the configs that the runtime lacks.
pub fn check_directories(diagnosis: &mut Diagnosis<'_>, are_dirs_given: bool) {
    let (snapshot, runtime, ours) = (
        diagnosis.snapshot,
        diagnosis.runtime,
        diagnosis.analysis.our_files(),
    );
    if runtime.kind == RuntimeKind::Other {
        return;
    }
    let Some(evidence) =
        directory_mismatch(snapshot, runtime, ours.bin_dir, ours.conf_dir_for(runtime))
    else {
        return;
    };
    let is_only_in_ours = |plugin: &PluginView| {
        plugin.path.is_none() && snapshot.exists(ours.bin_dir.join(&plugin.name))
    };
    let misses_plugins = diagnosis.report.chain.iter().any(is_only_in_ours);
    let missed_configs = ours.conf_dir_for(runtime).filter(|dir| {
        diagnosis.report.configs.is_empty()
            && snapshot
                .load_order(dir)
                .is_ok_and(|files| !files.is_empty())
    });
    let are_ours_chosen = are_dirs_given || diagnosis.installed.is_some();
    let misses_our_files = missed_configs.is_some() || misses_plugins;
    if !are_ours_chosen && !misses_our_files {
        return;
    }

    // Keep the bin dir if the runtime searches it, and the conf dir if it is not meant for the
    // runtime.
    let bin_dir = runtime
        .bin_dirs
        .iter()
        .find(|dir| *dir == ours.bin_dir)
        .unwrap_or(&runtime.bin_dirs[0]);
    let conf_dir = match ours.conf_dir_for(runtime) {
        Some(_) => &runtime.conf_dir,
        None => ours.conf_dir,
    };
    let copy = |from: &Path, to: &Path| sh!("mkdir -p {to} && cp -an {from}/. {to}/", from, to);
    let plugins = copy(ours.bin_dir, bin_dir);
    // On a node that we did not install, `install` would bring flannel's config with it.
    let command = match missed_configs.map(|ours| copy(ours, conf_dir)) {
        _ if diagnosis.installed.is_some() => {
            sh!(
                "cni-installer install --bin-dir {bin_dir} --conf-dir {conf_dir}",
                bin_dir,
                conf_dir
            )
        }
        Some(configs) if directory_mismatch(snapshot, runtime, ours.bin_dir, None).is_some() => {
            sh!("{plugins} && {configs}", plugins, configs)
        }
        Some(configs) => configs,
        None => plugins,
    };
    diagnosis.add_finding(
        FindingCode::RuntimeDirectories,
        evidence,
        command.comment("or change the runtime's settings"),
    );
}

/// Reports a runtime that has lost its watch on the conf dir, and so does not notice new configs.
pub fn check_conf_dir_watch(diagnosis: &mut Diagnosis<'_>) {
    let runtime = diagnosis.runtime;
    // Without a conf dir, `no-config` comes first.
    if !diagnosis.exists(&runtime.conf_dir) {
        return;
    }
    let (Some(evidence), Some(service)) = (
        lost_conf_dir_watch(diagnosis.snapshot, runtime),
        runtime.kind.watching_service(),
    ) else {
        return;
    };
    let remedy = if runtime.is_embedded {
        sh!("systemctl list-units --type service")
            .comment("and restart the one that runs containerd")
    } else {
        sh!("systemctl restart {service}", service).into()
    };
    diagnosis.add_finding(FindingCode::RuntimeNotWatching, evidence, remedy);
}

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
fn check_cri_enabled(diagnosis: &mut Diagnosis<'_>, switches: &[CriSwitch]) {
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
    let release = diagnosis
        .snapshot
        .programs
        .containerd_release
        .get_if_known(&());
    !matches!(release, Some(Ok(Some(release))) if release.numbers[0] < 2)
}
