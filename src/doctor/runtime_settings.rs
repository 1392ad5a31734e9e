//! Checks that the container runtime can start with its settings, and serves the kubelet.

use std::path::Path;
use std::process::Command;
use std::time::Duration;

use super::context::Diagnosis;
use super::finding::{Finding, FindingCode, Severity};
use super::remedy::{Remedy, ShellCommand, rewrite_file, sh};
use super::runtime::show_log;
use crate::node::{self, CriSwitch, DetectedRuntime, RuntimeKind, SocketState};
use crate::sys::process::{self, ProcessEnd};
use crate::sys::{Root, file, text};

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
            // Setting the file aside would lose its other settings, such as the cgroup driver.
            let remedy = sh!("cat {file}", file).comment("and correct it");
            report_fault(diagnosis, file, reason, remedy);
        }
    }
    // A watcher in a container may not see the files that the settings import.
    if diagnosis.is_thorough() || diagnosis.snapshot.sees_whole_node() {
        check_cri_enabled(
            diagnosis,
            &found.cri_switches,
            found.kubelet_socket.as_deref(),
        );
        check_known_faults(diagnosis);
    }
    if !diagnosis.has_finding(FindingCode::RuntimeSettings) && found.unreadable.is_empty() {
        check_with_containerd_itself(diagnosis);
    }

    let has_settings_problem = !found.unreadable.is_empty()
        || diagnosis.has_finding(FindingCode::RuntimeSettings)
        || !found.invalid.is_empty();
    if diagnosis.runtime.picks_by_name {
        let text = "no kubelet was found, so this is taken for a node of Nomad or podman, which pick networks by name";
        diagnosis.add_note(FindingCode::NoConfig, text.into());
    } else if diagnosis.is_runtime_found {
        diagnosis.mark_checked("the runtime's settings");
    } else if detected.doubt.is_some() {
        diagnosis.mark_not_checked("the runtime's directories, since the runtime is unknown");
    } else if !has_settings_problem {
        diagnosis.mark_not_checked(
            "the runtime's directories, since no settings file of a runtime was found",
        );
    }
}

/// Reports that the runtime refuses the settings in `file`. If it still runs on earlier ones, pods
/// work until it restarts, so that is a warning.
fn report_fault(diagnosis: &mut Diagnosis<'_>, file: &Path, reason: &str, remedy: Remedy) {
    let (severity, result) = match diagnosis.runtime.socket_state {
        SocketState::Answers(_) => (Severity::Warning, "will not work after its next restart"),
        SocketState::WithoutCri => (Severity::Error, "does not serve the kubelet"),
        _ => (Severity::Error, "will not start"),
    };
    let evidence = format!("{} {reason}, so the runtime {result}", file.display());
    diagnosis.push_finding(Finding {
        severity,
        ..Finding::new(FindingCode::RuntimeSettings, evidence, remedy)
    });
}

/// Reports the settings that the runtime's release is known to refuse.
fn check_known_faults(diagnosis: &mut Diagnosis<'_>) {
    let (snapshot, runtime) = (diagnosis.snapshot, diagnosis.runtime);
    for fault in &runtime.faults {
        let applies = fault.releases.as_ref().is_none_or(|releases| {
            match node::runtime_release(snapshot, runtime) {
                Some(release) => releases.contains(&release.numbers),
                None => runtime.socket_state == SocketState::WithoutCri,
            }
        });
        if applies {
            let remedy = sh!("cat {file}", file = fault.file).comment("and correct it");
            report_fault(diagnosis, &fault.file, &fault.reason, remedy);
        }
    }
}

/// Reports a containerd that runs without its CRI plugin, or whose program cannot load its
/// settings. This finds the faults that we have no rule for.
fn check_with_containerd_itself(diagnosis: &mut Diagnosis<'_>) {
    let (snapshot, runtime) = (diagnosis.snapshot, diagnosis.runtime);
    if runtime.kind != RuntimeKind::Containerd || runtime.reply().is_some() {
        return;
    }
    if diagnosis.is_thorough()
        && runtime.is_installed_plainly()
        && let Ok(Some(words)) = diagnosis.probes.containerd_complaint.get(&())
    {
        let reason = format!("is refused by containerd ({words})");
        let file = Path::new(CONTAINERD_SETTINGS);
        let remedy = sh!("containerd config dump").comment("and correct what it names");
        return report_fault(diagnosis, file, &reason, remedy);
    }
    // Releases before 1.6 offer only an older version of CRI.
    let is_too_old = || {
        node::runtime_release(snapshot, runtime).is_some_and(|release| release.numbers < [1, 6, 0])
    };
    if runtime.socket_state == SocketState::WithoutCri && !is_too_old() {
        let evidence = format!(
            "containerd runs, but offers no CRI on {}, so no pod starts; its CRI plugin has failed to load",
            runtime.socket.display()
        );
        let task = "and correct what it says under \"failed to load plugin\"";
        let remedy = show_log(diagnosis, task);
        diagnosis.add_finding(FindingCode::RuntimeSettings, evidence, remedy);
    }
}

const CONTAINERD_SETTINGS: &str = "/etc/containerd/config.toml";

/// Has the node's containerd load its settings without starting, and returns its complaint if it
/// has one. Under `--root` it would look for imports outside the root, so it is not asked then.
pub fn ask_containerd_to_load_settings(root: &Root) -> Option<String> {
    let settings = root.follow(Path::new(CONTAINERD_SETTINGS));
    let content = file::read(&settings).ok()?;
    if !root.is_host() && String::from_utf8_lossy(&content).contains("imports") {
        return None;
    }
    let mut command = Command::new(node::runtime_program(root, RuntimeKind::Containerd)?);
    command.arg("--config").arg(settings);
    command.args(["config", "dump"]).env_clear();
    let Ok(ProcessEnd::Exited { status, stderr, .. }) =
        process::run(&mut command, b"", Duration::from_secs(5))
    else {
        return None;
    };
    // A program that does not get as far as its own error, as for lack of a library, says nothing
    // about the settings.
    let stderr = String::from_utf8_lossy(&stderr);
    let mut lines = stderr.lines();
    let complaint = lines.find_map(|line| line.strip_prefix("containerd: "))?;
    (!status.success()).then(|| text::excerpt(complaint))
}

const KUBELET_DIR: &str = "/var/lib/kubelet";
/// The paths by which a kubelet reaches Docker, which leaves no settings that we read.
const DOCKER_SHIMS: [&str; 2] = ["/run/dockershim.sock", "/run/k3s/cri-dockerd"];
/// An awk program that takes the CRI plugins out of `disabled_plugins`, which may span lines.
const ENABLE_CRI: &str = r#"/^[^#]*disabled_plugins/ {on = 1} on {gsub(/["\047](cri|io.containerd.(grpc.v1.cri|cri.v1.(runtime|images)))["\047] *,?/, "")} /^[^#]*]/ {on = 0} 1"#;

/// Reports a containerd whose CRI plugin is disabled although the kubelet needs it, as Docker's
/// package leaves it. `switches` are the entries of `disabled_plugins` that may have that effect.
fn check_cri_enabled(
    diagnosis: &mut Diagnosis<'_>,
    switches: &[CriSwitch],
    kubelet_socket: Option<&Path>,
) {
    let is_served = diagnosis.runtime.reply().is_some();
    if switches.is_empty() || is_served || !kubelet_needs_containerd(diagnosis, kubelet_socket) {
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
fn kubelet_needs_containerd(diagnosis: &Diagnosis<'_>, kubelet_socket: Option<&Path>) -> bool {
    match kubelet_socket {
        Some(socket) => socket == Path::new("/run/containerd/containerd.sock"),
        None => {
            diagnosis.exists(KUBELET_DIR)
                && !diagnosis.is_runtime_found
                && diagnosis.runtime.kind == RuntimeKind::Containerd
                && !DOCKER_SHIMS.iter().any(|path| diagnosis.exists(path))
        }
    }
}

/// Returns true unless containerd is known to be older than 2.0.
fn may_be_containerd_2(diagnosis: &Diagnosis<'_>) -> bool {
    let releases = &diagnosis.snapshot.programs.runtime_releases;
    let release = releases.get_if_known(&RuntimeKind::Containerd);
    !matches!(release, Some(Ok(Some(release))) if release.numbers[0] < 2)
}
