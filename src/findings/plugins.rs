//! Whether each plugin of a chain can run.

use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use super::exam::{Exam, InUse};
use super::finding::Code;
use super::report::PluginView;
use super::shell::{disable, quoted};
use crate::cni::config::Need;
use crate::cni::{FLANNEL, LOOPBACK, REFERENCE_PLUGINS};
use crate::error::Context;
use crate::model::digest::Digest;
use crate::model::origin::Project;
use crate::model::version::Version;
use crate::observe::binary::{self, Defect};
use crate::observe::probe::{self, Answer, Executable};
use crate::sys::durable;
use crate::text;

/// The plugin, the first and last affected release, and the advisory.
const ADVISORIES: &[(&str, [u32; 3], [u32; 3], &str)] = &[
    (
        "portmap",
        [1, 6, 0],
        [1, 8, 0],
        "CVE-2025-67499, in its nftables back end",
    ),
    (
        "bridge",
        [0, 6, 0],
        [0, 8, 5],
        "CVE-2020-10749, by which a pod can redirect the node's IPv6 traffic",
    ),
];

pub fn check(exam: &mut Exam<'_>, network: &InUse) {
    for dir in exam.runtime.bin_dirs.clone() {
        let real = exam.root.follow(&dir);
        if exam
            .readable(
                "the plugins",
                crate::error::if_present(std::fs::read_dir(&real)).doing("list", &real),
            )
            .is_none()
        {
            return;
        }
    }
    exam.examined("the plugins");

    for need in network.config.needs() {
        let is_implied = need.name == LOOPBACK && need.versions.is_empty();
        if (is_implied && !exam.runtime.calls_loopback)
            || exam.report.chain.iter().any(|seen| seen.name == need.name)
        {
            continue;
        }
        let known_before = exam.report.findings.len();
        let view = check_plugin(exam, &need);
        exam.report.chain.push(view);
        if network.is_going
            && !REFERENCE_PLUGINS.contains(&need.name.as_str())
            && need.name != FLANNEL
        {
            for finding in &mut exam.report.findings[known_before..] {
                finding.remedy = format!(
                    "true  # no longer needed once {} is disabled",
                    network.path.display()
                );
            }
        }
    }
}

fn check_plugin(exam: &mut Exam<'_>, need: &Need) -> PluginView {
    let Need { name, reason, .. } = need;
    let path = exam.plugin_path(name);
    let shown = path.as_ref().map(|path| path.display().to_string());
    let mut view = PluginView {
        name: name.clone(),
        reason: reason.clone(),
        path: shown,
        version: None,
        cni_versions: None,
    };
    let Some(path) = path else {
        let dirs = text::list(exam.runtime.bin_dirs.iter().map(|dir| dir.display()));
        exam.find(
            Code::PluginMissing,
            format!("{name} ({reason}) is not in {dirs}"),
            reinstall(exam, name),
        );
        return view;
    };

    let mut version = None;
    if exam.is_full() {
        check_hidden(exam, &path, name);
        if can_start(exam, name, &path) {
            view.cni_versions = ask(exam, need, &path);
        }
        if view.cni_versions.is_some() {
            version = probe::release(&Executable::on_node(exam.root, &path));
        }
    } else if !exam.is_recorded(&path) {
        // The watcher knows the state of our own.
        can_start(exam, name, &path);
    }

    if let Some(version) = version.or_else(|| recorded_version(exam, &path)) {
        check_advisories(exam, name, &version);
        view.version = Some(version.to_string());
    }
    view
}

/// Returns the CNI versions that it supports, if it answers.
fn ask(exam: &mut Exam<'_>, need: &Need, path: &Path) -> Option<Vec<String>> {
    let name = &need.name;
    let answer = exam.readable(name, probe::versions(&Executable::on_node(exam.root, path)))?;
    let lacked = answer.lacks(&need.versions).cloned();
    let fault = match answer {
        Answer::Supports(supported) => {
            if let Some(version) = lacked {
                let (path, list) = (path.display(), text::list(&supported));
                let evidence = format!(
                    "{path} does not support CNI {version}, which the config asks for; it supports {list}"
                );
                exam.find(
                    Code::PluginCniVersion,
                    evidence,
                    format!("{}  # or lower \"cniVersion\"", upgrade(exam, name)),
                );
            }
            return Some(supported);
        }
        // In a container, even with `/` as the root, the node's libraries are out of sight.
        Answer::NoInterpreter if !exam.root.is_host() || !exam.exists("/bin/sh") => {
            exam.skipped(format!(
                "the CNI versions of {name}: its interpreter is not available here"
            ));
            return None;
        }
        Answer::NoInterpreter => "cannot start, because its interpreter is missing".into(),
        Answer::Defective(defect) => defect.to_string(),
        Answer::Failed(reason) => reason,
    };
    exam.find(
        Code::PluginFails,
        format!("{} {fault}", path.display()),
        reinstall(exam, name),
    );
    None
}

fn can_start(exam: &mut Exam<'_>, name: &str, path: &Path) -> bool {
    let real = exam.root.follow(path);
    let Some(defect) = exam.readable(name, binary::defect(&real).doing("read", &real)) else {
        return false;
    };
    let (code, evidence, remedy) = if let Some(defect) = defect {
        let code = match defect {
            Defect::Empty => Code::PluginEmpty,
            Defect::Truncated => Code::PluginTruncated,
            Defect::NotAProgram => Code::PluginNotExecutable,
            Defect::Foreign(_) => Code::PluginWrongArchitecture,
        };
        (code, defect.to_string(), reinstall(exam, name))
    } else if real
        .metadata()
        .is_ok_and(|file| file.permissions().mode() & 0o111 == 0)
    {
        (
            Code::PluginNotExecutable,
            "has no execute permission".into(),
            format!("chmod 755 {}", quoted(path)),
        )
    } else if durable::is_noexec(&real) {
        let remedy = format!(
            "mount -o remount,exec \"$(findmnt -no TARGET -T {})\"",
            quoted(path)
        );
        (Code::PluginNoexec, "is on a noexec mount".into(), remedy)
    } else {
        return true;
    };
    exam.find(code, format!("{} {evidence}", path.display()), remedy);
    false
}

/// A distribution's copies behind ours do no harm.
fn check_hidden(exam: &mut Exam<'_>, used: &Path, name: &str) {
    let ours: PathBuf = exam.our_bin_dir.join(name);
    if ours == used
        || !exam
            .runtime
            .bin_dirs
            .iter()
            .any(|dir| dir == exam.our_bin_dir)
    {
        return;
    }
    if digest(exam, &ours).is_some_and(|ours| Some(ours) != digest(exam, used)) {
        let evidence = format!(
            "{} is hidden by a different copy, {}",
            ours.display(),
            used.display()
        );
        exam.find(Code::PluginHidden, evidence, disable(used));
    }
}

fn check_advisories(exam: &mut Exam<'_>, name: &str, version: &Version) {
    for (plugin, first, last, advisory) in ADVISORIES {
        if *plugin == name && (*first..=*last).contains(&version.numbers) {
            exam.find(
                Code::PluginAdvisory,
                format!("{name} {version} is affected by {advisory}"),
                upgrade(exam, name),
            );
        }
    }
}

/// Many builds print "version unknown", but the record knows ours by digest.
fn recorded_version(exam: &Exam<'_>, path: &Path) -> Option<Version> {
    let installed = exam.installed?;
    let file = installed.files.get(path)?;
    let is_ours = if exam.is_full() {
        digest(exam, path) == Some(file.sha256)
    } else {
        !installed.shares(path)
    };
    let source = installed.sources.get(&file.plugin()?.origin)?;
    if is_ours {
        source.version.as_ref()?.parse().ok()
    } else {
        None
    }
}

fn reinstall(exam: &Exam<'_>, name: &str) -> String {
    let is_ours = exam
        .installed
        .is_some_and(|installed| installed.plugin_named(name).is_some());
    if is_ours {
        "cni-installer install".into()
    } else {
        upgrade(exam, name)
    }
}

fn upgrade(exam: &Exam<'_>, name: &str) -> String {
    let (bin_dir, version) = (
        quoted(&exam.runtime.bin_dirs[0]),
        Project::Plugins.default_version(),
    );
    if name != FLANNEL && !REFERENCE_PLUGINS.contains(&name) {
        format!(
            "kubectl get daemonsets -A  # and restart the one that installs {} in {bin_dir}",
            quoted(name)
        )
    } else if exam.installed.is_some() {
        format!("cni-installer install --plugins-version {version} --reuse-settings")
    } else if name == FLANNEL {
        "kubectl -n kube-flannel rollout restart daemonset/kube-flannel-ds  # its init container installs the plugin"
            .into()
    } else {
        format!(
            "cni-installer install --plugins-version {version} --no-conflist --bin-dir {bin_dir}"
        )
    }
}

/// `None` also for a file that cannot be read, of which `can_start` tells.
fn digest(exam: &Exam<'_>, path: &Path) -> Option<Digest> {
    exam.node
        .entries
        .read(&exam.root.follow(path))
        .ok()??
        .digest()
}
