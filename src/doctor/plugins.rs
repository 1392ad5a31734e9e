//! Whether each plugin of a chain can run.

use std::path::{Path, PathBuf};

use super::context::{ActiveNetwork, Diagnosis};
use super::finding::FindingCode;
use super::platform;
use super::remedy::{Remedy, disable, install, sh};
use super::report::PluginView;
use crate::cni::{FLANNEL, LOOPBACK, Project, REFERENCE_PLUGINS, RequiredPlugin, Version};
use crate::node::{self, Program, ProgramDefect, VersionReply};
use crate::sys::{Digest, text};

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

/// What Nomad runs for a job in bridge mode, by a config that is in no file.
const NOMAD_BRIDGE: [&str; 5] = [LOOPBACK, "bridge", "host-local", "firewall", "portmap"];

pub fn check(exam: &mut Diagnosis<'_>, network: &ActiveNetwork) {
    for dir in &exam.runtime.bin_dirs {
        if exam
            .readable("the plugins", exam.node.reads.names.get(dir))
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
                let comment = format!(
                    "no longer needed once {} is disabled",
                    network.path.display()
                );
                finding.remedy = sh!("true").comment(comment);
            }
        }
    }
}

/// A Nomad client needs no plugin unless it has run a job in bridge mode, or was given a
/// `cni_path` and no network of its own.
pub fn check_nomad_bridge(exam: &mut Diagnosis<'_>) {
    let found = exam.node.reads.runtimes.get(&());
    let has_cni_path = found.is_ok_and(|it| it.nomad.bin_dirs.is_some());
    let is_used = exam.has_pods_on("nomad") || (has_cni_path && exam.report.configs.is_empty());
    if !is_used || !exam.runtime.picks_by_name || exam.has_found(FindingCode::RuntimeDirectories) {
        return;
    }
    if !exam.is_full() && !exam.node.is_whole_node() {
        return;
    }
    exam.examined("the plugins");

    let (missing, present): (Vec<&str>, Vec<&str>) = NOMAD_BRIDGE
        .into_iter()
        .filter(|name| exam.report.chain.iter().all(|seen| seen.name != *name))
        .partition(|name| matches!(exam.analysis.plugin(name), Ok(None)));
    if let Some(first) = missing.first() {
        let evidence = format!(
            "Nomad looks for plugins in {} and finds no {}, so it has no bridge network",
            text::list(exam.runtime.bin_dirs.iter().map(|dir| dir.display())),
            text::list(&missing)
        );
        let remedy = reinstall(exam, first).and_comment(match exam.installed {
            Some(_) => "no --only or --skip may leave these out; then restart Nomad",
            None => "then restart Nomad",
        });
        exam.find(FindingCode::PluginMissing, evidence, remedy);
    }
    for name in present {
        let need = RequiredPlugin {
            name: name.into(),
            reason: "run by Nomad in bridge mode".into(),
            versions: Vec::new(),
        };
        let view = check_plugin(exam, &need);
        exam.report.chain.push(view);
    }
}

fn check_plugin(exam: &mut Diagnosis<'_>, need: &RequiredPlugin) -> PluginView {
    let RequiredPlugin { name, reason, .. } = need;
    let mut view = PluginView {
        name: name.clone(),
        reason: reason.clone(),
        path: None,
        version: None,
        cni_versions: None,
    };
    let Some(program) = exam.readable(name, exam.analysis.plugin(name)) else {
        return view;
    };
    let Some(program) = program else {
        let dirs = text::list(exam.runtime.bin_dirs.iter().map(|dir| dir.display()));
        exam.find(
            FindingCode::PluginMissing,
            format!("{name} ({reason}) is not in {dirs}"),
            reinstall(exam, name),
        );
        return view;
    };

    let path = &program.path;
    view.path = Some(path.display().to_string());

    let mut version = None;
    let is_hiding = check_hidden(exam, name);
    if exam.is_full() {
        if can_start(exam, name, &program) {
            view.cni_versions = ask(exam, need, &program);
        }
        if view.cni_versions.is_some() {
            version = exam
                .node
                .programs
                .releases
                .get(&program)
                .ok()
                .cloned()
                .flatten();
        }
    } else if !exam.is_recorded(path) {
        // The watcher knows the state of our own, and has asked a copy that hides one of them.
        if can_start(exam, name, &program) && is_hiding {
            ask(exam, need, &program);
        }
    }

    if let Some(version) = version.or_else(|| recorded_version(exam, path)) {
        check_advisories(exam, name, &version);
        view.version = Some(version.to_string());
    }
    view
}

/// Returns the CNI versions that it supports, if it answers.
fn ask(exam: &mut Diagnosis<'_>, need: &RequiredPlugin, program: &Program) -> Option<Vec<String>> {
    let (name, path) = (&need.name, &program.path);
    let answer = exam
        .readable(name, exam.node.programs.versions.get(program))?
        .clone();
    let lacked = answer.lacks(&need.versions).cloned();
    let fault = match answer {
        VersionReply::Supports(supported) => {
            if let Some(version) = lacked {
                let (path, list) = (path.display(), text::list(&supported));
                let evidence = format!(
                    "{path} does not support CNI {version}, which the config asks for; it supports {list}"
                );
                exam.find(
                    FindingCode::PluginCniVersion,
                    evidence,
                    unless_hiding(exam, name, upgrade(exam, name))
                        .and_comment("or lower \"cniVersion\""),
                );
            }
            return Some(supported);
        }
        // In a container, even with `/` as the root, the node's libraries are out of sight.
        VersionReply::NoInterpreter if !exam.node.is_host || !exam.exists("/bin/sh") => {
            exam.skipped(format!(
                "the CNI versions of {name}: its interpreter is not available here"
            ));
            return None;
        }
        VersionReply::NoInterpreter => "cannot start, because its interpreter is missing".into(),
        VersionReply::Defective(defect) => defect.to_string(),
        VersionReply::Failed(reason) => reason,
    };
    exam.find(
        FindingCode::PluginFails,
        format!("{} {fault}", path.display()),
        reinstall(exam, name),
    );
    None
}

fn can_start(exam: &mut Diagnosis<'_>, name: &str, program: &Program) -> bool {
    let (node, path) = (exam.node, &program.path);
    let Some(header) = exam.readable(name, node.reads.headers.get(program)) else {
        return false;
    };
    let (code, evidence, remedy) = if let Err(defect) = header {
        let code = match defect {
            ProgramDefect::Empty => FindingCode::PluginEmpty,
            ProgramDefect::Truncated => FindingCode::PluginTruncated,
            ProgramDefect::NotAProgram => FindingCode::PluginNotExecutable,
            ProgramDefect::Foreign(_) => FindingCode::PluginWrongArchitecture,
        };
        (code, defect.to_string(), reinstall(exam, name))
    } else if node.is_executable(program) == Ok(false) {
        (
            FindingCode::PluginNotExecutable,
            "has no execute permission".into(),
            sh!("chmod 755 {path}", path).into(),
        )
    } else if node.reads.disks.get(path).is_ok_and(|disk| disk.is_noexec) {
        let remedy = sh!(
            r#"mount -o remount,exec "$(findmnt -no TARGET -T {path})""#,
            path
        )
        .into();
        (
            FindingCode::PluginNoexec,
            "is on a noexec mount".into(),
            remedy,
        )
    } else {
        return true;
    };
    exam.find(code, format!("{} {evidence}", path.display()), remedy);
    false
}

/// The different copy that the runtime finds ahead of ours. Those behind ours do no harm.
fn hiding(exam: &Diagnosis<'_>, name: &str) -> Option<PathBuf> {
    let theirs = node::hiding_copy(exam.node, exam.runtime, &exam.analysis.bin_dir, name);
    Some(theirs.ok()??.path)
}

/// Returns whether ours is hidden.
fn check_hidden(exam: &mut Diagnosis<'_>, name: &str) -> bool {
    let Some(used) = hiding(exam, name) else {
        return false;
    };
    let evidence = format!(
        "{} is hidden by a different copy, {}",
        exam.analysis.bin_dir.join(name).display(),
        used.display()
    );
    exam.find(FindingCode::PluginHidden, evidence, disable(&used));
    true
}

/// No install cures a copy that hides ours. Its own finding has the command that does.
fn unless_hiding(exam: &Diagnosis<'_>, name: &str, remedy: Remedy) -> Remedy {
    match hiding(exam, name) {
        Some(used) => {
            sh!("ls -l {used}", used).comment("it hides ours; set it aside, as for plugin-hidden")
        }
        None => remedy,
    }
}

fn check_advisories(exam: &mut Diagnosis<'_>, name: &str, version: &Version) {
    for (plugin, first, last, advisory) in ADVISORIES {
        if *plugin == name && (*first..=*last).contains(&version.numbers) {
            exam.find(
                FindingCode::PluginAdvisory,
                format!("{name} {version} is affected by {advisory}"),
                upgrade(exam, name),
            );
        }
    }
}

/// Many builds print "version unknown", but the record knows ours by digest.
fn recorded_version(exam: &Diagnosis<'_>, path: &Path) -> Option<Version> {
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

fn reinstall(exam: &Diagnosis<'_>, name: &str) -> Remedy {
    let is_ours = exam
        .installed
        .is_some_and(|installed| installed.plugin_named(name).is_some());
    let is_kept_away = exam
        .installed
        .is_some_and(|installed| installed.removes(&installed.bin_dir.join(name)));
    let remedy = if is_ours {
        install().into()
    } else if is_kept_away {
        sh!("cni-installer status").comment(format!(
            "--remove keeps {name} away; take it out of there and install it again, or do without it"
        ))
    } else if platform::owns_plugins(exam)
        && let Some(remedy) = platform::restore(exam, name)
    {
        remedy
    } else {
        upgrade(exam, name)
    };
    unless_hiding(exam, name, remedy)
}

fn upgrade(exam: &Diagnosis<'_>, name: &str) -> Remedy {
    let (bin_dir, version) = (
        &exam.runtime.bin_dirs[0],
        Project::Plugins.default_version().to_string(),
    );
    if name != FLANNEL && !REFERENCE_PLUGINS.contains(&name) {
        let comment = format!(
            "and restart the one that installs {name} in {}",
            bin_dir.display()
        );
        sh!("kubectl get daemonsets -A").comment(comment)
    } else if platform::owns_plugins(exam) {
        platform::ask_the_platform(exam, &format!("brings {name}: upgrade or reinstall it"))
    } else if exam.installed.is_some() {
        sh!(
            "cni-installer install --plugins-version {version} --reuse-settings",
            version
        )
        .into()
    } else if name == FLANNEL {
        sh!("kubectl -n kube-flannel rollout restart daemonset/kube-flannel-ds")
            .comment("its init container installs the plugin")
    } else {
        sh!(
            "cni-installer install --plugins-version {version} --no-conflist --bin-dir {bin_dir}",
            version,
            bin_dir
        )
        .into()
    }
}

/// `None` also for a file that cannot be read, of which `can_start` tells.
fn digest(exam: &Diagnosis<'_>, path: &Path) -> Option<Digest> {
    exam.node.digest(path).ok()?
}
