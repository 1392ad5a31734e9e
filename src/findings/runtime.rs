//! Whether the runtime can start, and looks where the files are.

use std::path::Path;

use super::exam::Exam;
use super::finding::Code;
use super::report::PluginView;
use super::shell::{disable, quoted};
use crate::observe::configs;
use crate::observe::runtime::Found;

const NOMAD_CONF_DIR: &str = "/opt/cni/config";

pub fn check_settings(exam: &mut Exam<'_>, found: &Found, our_conf_dir: &Path) {
    for reason in &found.unreadable {
        exam.skipped(format!("the runtime's settings: {reason}"));
    }
    if let Some(doubt) = &found.doubt {
        exam.note(Code::RuntimeDirectories, doubt.clone());
    }
    for (file, reason) in &found.invalid {
        exam.skipped(format!("the runtime's settings in {}", file.display()));
        let is_in_use = file.starts_with(if exam.runtime.name == "containerd" {
            "/etc/containerd"
        } else {
            "/etc/crio"
        });
        if is_in_use && !exam.runtime.is_embedded {
            let evidence = format!("{} {reason}, so the runtime will not start", file.display());
            let remedy = format!(
                "cat {}  # correct it, or set it aside with: {}",
                quoted(file),
                disable(file)
            );
            exam.find(Code::RuntimeSettings, evidence, remedy);
        }
    }

    exam.picks_by_name = is_nomad_or_podman(exam, our_conf_dir);
    if exam.picks_by_name {
        exam.runtime.bin_dirs = vec![exam.our_bin_dir.into()];
        let is_nomads_default =
            exam.installed.is_none() && exam.exists(NOMAD_CONF_DIR) && !exam.exists(our_conf_dir);
        exam.runtime.conf_dir = if is_nomads_default {
            NOMAD_CONF_DIR.into()
        } else {
            our_conf_dir.into()
        };
        let text = "no kubelet shows here, so networks are taken to be picked by name, as Nomad and podman do";
        exam.note(Code::NoConfig, text.into());
    } else if exam.is_runtime_found {
        exam.examined("the runtime's settings");
    } else if found.unreadable.is_empty() && found.invalid.is_empty() {
        exam.skipped(
            "the runtime's directories, since no settings file of containerd or CRI-O was found",
        );
    }
}

fn is_nomad_or_podman(exam: &Exam<'_>, our_conf_dir: &Path) -> bool {
    let has_kubelet = ["/var/lib/kubelet", "/etc/kubernetes"]
        .iter()
        .any(|path| exam.exists(path))
        || exam.runtime.is_embedded
        || exam
            .attachments
            .iter()
            .any(|attachment| attachment.pod.is_some());
    let has_nomad = [
        "/etc/nomad.d",
        "/etc/nomad",
        "/opt/nomad",
        "/var/lib/nomad",
        NOMAD_CONF_DIR,
    ]
    .iter()
    .any(|path| exam.exists(path))
        || ["/usr/bin/nomad", "/usr/local/bin/nomad"]
            .iter()
            .any(|path| exam.exists(path))
        || our_conf_dir == Path::new(NOMAD_CONF_DIR)
        || exam.has_pods_on("nomad");
    let has_only_networks = exam
        .installed
        .is_some_and(|installed| installed.has_configs() && installed.conflist().is_none());
    !has_kubelet && (has_nomad || has_only_networks)
}

/// Other directories than the usual are a fault only if ours were chosen, or hold what is missed.
pub fn check_directories(exam: &mut Exam<'_>, our_conf_dir: Option<&Path>, is_intended: bool) {
    if !exam.is_runtime_found || exam.picks_by_name {
        return;
    }
    let Some(mismatch) = exam
        .runtime
        .mismatch(exam.root, exam.our_bin_dir, our_conf_dir)
    else {
        return;
    };
    let is_only_in_ours = |plugin: &PluginView| {
        plugin.path.is_none() && exam.exists(exam.our_bin_dir.join(&plugin.name))
    };
    let has_configs =
        |dir: &&Path| configs::load_order(exam.node, dir).is_ok_and(|files| !files.is_empty());
    let missed_configs = if exam.report.configs.is_empty() {
        our_conf_dir.filter(has_configs)
    } else {
        None
    };
    if !is_intended && missed_configs.is_none() && !exam.report.chain.iter().any(is_only_in_ours) {
        return;
    }

    let (bin_dir, conf_dir) = (
        quoted(&exam.runtime.bin_dirs[0]),
        quoted(&exam.runtime.conf_dir),
    );
    let copy = |from: &Path, to: &str| format!("mkdir -p {to} && cp -an {}/. {to}/", quoted(from));
    // On a node that we did not install, `install` would bring flannel's config with it.
    let command = match missed_configs {
        _ if exam.installed.is_some() => {
            format!("cni-installer install --bin-dir {bin_dir} --conf-dir {conf_dir}")
        }
        Some(ours)
            if exam
                .runtime
                .mismatch(exam.root, exam.our_bin_dir, None)
                .is_some() =>
        {
            format!(
                "{} && {}",
                copy(exam.our_bin_dir, &bin_dir),
                copy(ours, &conf_dir)
            )
        }
        Some(ours) => copy(ours, &conf_dir),
        None => copy(exam.our_bin_dir, &bin_dir),
    };
    exam.find(
        Code::RuntimeDirectories,
        mismatch,
        format!("{command}  # or change the runtime's settings"),
    );
}
