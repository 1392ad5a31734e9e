//! Checks that the container runtime looks where the files are, and has loaded them.

use std::path::Path;

use super::context::Diagnosis;
use super::finding::{FindingCode, Severity};
use super::remedy::{Remedy, sh};
use super::report::PluginView;
use crate::cni::LOOPBACK;
use crate::node::{
    self, ConfigFile, Readiness, RuntimeKind, directory_mismatch, lost_conf_dir_watch,
};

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
                .is_ok_and(|files| !files.iter().all(|file| is_sample(file)))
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

/// Returns true for a config that comes with a runtime's package. Its network is local to the node,
/// so it must not be offered to a kubelet that waits for its real one.
fn is_sample(file: &ConfigFile) -> bool {
    let names = ["crio", "podman", "containerd-net", "bridge"];
    file.valid()
        .is_some_and(|config| names.contains(&config.name()) || config.types().eq([LOOPBACK]))
}

/// Reports a runtime that has lost its watch on the conf dir, and so does not notice new configs.
pub fn check_conf_dir_watch(diagnosis: &mut Diagnosis<'_>) {
    let runtime = diagnosis.runtime;
    // Without a conf dir, `no-config` comes first.
    if !diagnosis.exists(&runtime.conf_dir) {
        return;
    }
    if let Some(evidence) = lost_conf_dir_watch(diagnosis.snapshot, runtime) {
        let remedy = restart_remedy(diagnosis);
        diagnosis.add_finding(FindingCode::RuntimeNotWatching, evidence, remedy);
    }
}

fn restart_remedy(diagnosis: &Diagnosis<'_>) -> Remedy {
    match diagnosis.runtime.kind.watching_service() {
        Some(service) if !diagnosis.runtime.is_embedded => {
            sh!("systemctl restart {service}", service).into()
        }
        _ => sh!("systemctl list-units --type service")
            .comment("and restart the one that runs containerd"),
    }
}

/// Returns the command that shows the runtime's log.
pub fn show_log(diagnosis: &Diagnosis<'_>, task: &str) -> Remedy {
    match diagnosis.runtime.kind.watching_service() {
        Some(service) if !diagnosis.runtime.is_embedded => {
            sh!("journalctl -b -u {service} | tail -n 50", service).comment(task)
        }
        _ => sh!("systemctl list-units --type service").comment(format!(
            "read the log of the one that runs containerd, {task}"
        )),
    }
}

/// Reports a runtime that says it is not ready, or has loaded other configs than are on disk. If
/// an earlier finding already explains that, the runtime's words are added to it instead.
pub fn check_readiness(diagnosis: &mut Diagnosis<'_>) {
    use FindingCode::*;

    let readiness = diagnosis.analysis.readiness();
    let name = diagnosis.runtime.kind;
    let (evidence, remedy) = match diagnosis.ok_or_not_checked("the runtime's word", readiness) {
        None | Some(Readiness::Unknown) => return,
        Some(Readiness::Ready) => return diagnosis.mark_checked("the runtime's own word"),
        Some(Readiness::OutOfDate) => (
            format!(
                "{name} has not loaded the configs as they are now in {}, so new pods get an earlier one",
                diagnosis.runtime.conf_dir.display()
            ),
            restart_remedy(diagnosis),
        ),
        Some(Readiness::NotReady(words)) => {
            let mut evidence = format!("{name} says that its network is not ready");
            // The words may quote a config, and the watcher's findings reach the Kubernetes Node.
            if diagnosis.is_thorough() {
                evidence += &format!(": {words}");
            }
            let task = "and correct what it names; if that is right already, restart the runtime";
            let mut remedy = show_log(diagnosis, task);
            let record = diagnosis.snapshot.stored.record.as_ref();
            if record.is_some_and(|record| record.previous.is_some()) {
                remedy = remedy
                    .and_comment("if the last install caused it, run `cni-installer rollback`");
            }
            (evidence, remedy)
        }
    };
    diagnosis.mark_checked("the runtime's own word");
    let causes = [
        NoConfig,
        ListUnderConfName,
        BrokenConfig,
        BrokenSubdirectory,
        RuntimeNotWatching,
    ];
    let mut findings = diagnosis.report.findings.iter_mut();
    match findings.find(|found| found.severity == Severity::Error && causes.contains(&found.code)) {
        Some(cause) => cause.evidence += &format!("; {evidence}"),
        None => diagnosis.add_finding(RuntimeNotReady, evidence, remedy),
    }
}

/// Names a link that leads nowhere on the way to one of the runtime's directories, and a bin dir
/// that belongs to another user than root.
pub fn check_directory_entries(diagnosis: &mut Diagnosis<'_>) {
    let (snapshot, runtime) = (diagnosis.snapshot, diagnosis.runtime);
    let bin_dirs = runtime.bin_dirs.iter();
    let dirs = bin_dirs.map(|dir| (dir, FindingCode::PluginMissing));
    for (dir, symptom) in dirs.chain([(&runtime.conf_dir, FindingCode::NoConfig)]) {
        let Some((evidence, link)) = node::dangling_link(snapshot, dir) else {
            continue;
        };
        if diagnosis.has_finding(symptom) {
            let remedy = sh!("ls -l {link}", link)
                .comment("and mount or restore what it leads to, or else remove the link");
            diagnosis.add_finding(FindingCode::RuntimeDirectories, evidence, remedy);
        } else {
            diagnosis.add_note(FindingCode::RuntimeDirectories, evidence);
        }
    }
    for dir in &runtime.bin_dirs {
        if let Some(owner) = node::unusual_owner(snapshot, dir) {
            let text = format!(
                "{} belongs to the user {owner}, who can replace the plugins that root runs; installers such as Cilium's cannot write there until `{}`",
                dir.display(),
                sh!("chown root: {dir}", dir)
            );
            diagnosis.add_note(FindingCode::RuntimeDirectories, text);
        }
    }
}
