//! Checks that each plugin of a chain is there, can run, and supports the config's CNI version.

use std::path::{Path, PathBuf};

use super::context::{ActiveNetwork, Diagnosis};
use super::finding::FindingCode;
use super::platform;
use super::remedy::{Remedy, disable_file, install, sh};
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

/// The plugins that Nomad runs for a job in bridge mode. Their config is in no file.
const NOMAD_BRIDGE: [&str; 5] = [LOOPBACK, "bridge", "host-local", "firewall", "portmap"];

/// Checks each plugin that `network` needs and that has not been checked yet, and lists it in the
/// report. Another vendor's plugin needs no remedy if its config is about to be disabled.
pub fn check_chain_plugins(diagnosis: &mut Diagnosis<'_>, network: &ActiveNetwork) {
    for dir in &diagnosis.runtime.bin_dirs {
        if diagnosis
            .ok_or_not_checked("the plugins", diagnosis.snapshot.reads.names.get(dir))
            .is_none()
        {
            return;
        }
    }
    diagnosis.mark_checked("the plugins");

    for required in network.config.required_plugins() {
        let is_implied = required.name == LOOPBACK && required.versions.is_empty();
        let is_never_called = is_implied && !diagnosis.runtime.calls_loopback;
        let is_checked = diagnosis
            .report
            .chain
            .iter()
            .any(|seen| seen.name == required.name);
        if is_never_called || is_checked {
            continue;
        }
        let known_before = diagnosis.report.findings.len();
        let view = check_plugin(diagnosis, &required);
        diagnosis.report.chain.push(view);
        let is_vendor_plugin =
            !REFERENCE_PLUGINS.contains(&required.name.as_str()) && required.name != FLANNEL;
        if network.is_displaced && is_vendor_plugin {
            for finding in &mut diagnosis.report.findings[known_before..] {
                let comment = format!(
                    "no longer needed once {} is disabled",
                    network.path.display()
                );
                finding.remedy = sh!("true").comment(comment);
            }
        }
    }
}

/// Checks the plugins of Nomad's built-in bridge network. A Nomad client needs them only if it has
/// run a job in bridge mode, or was given a `cni_path` and no network of its own.
pub fn check_nomad_bridge(diagnosis: &mut Diagnosis<'_>) {
    let found = diagnosis.snapshot.reads.runtimes.get(&());
    let has_cni_path = found.is_ok_and(|runtimes| runtimes.nomad.bin_dirs.is_some());
    let is_used =
        diagnosis.has_pods_on("nomad") || (has_cni_path && diagnosis.report.configs.is_empty());
    let needs_bridge = is_used && diagnosis.runtime.picks_by_name;
    if !needs_bridge || diagnosis.has_finding(FindingCode::RuntimeDirectories) {
        return;
    }
    if !diagnosis.is_thorough() && !diagnosis.snapshot.sees_whole_node() {
        return;
    }
    diagnosis.mark_checked("the plugins");

    let (missing, present): (Vec<&str>, Vec<&str>) = NOMAD_BRIDGE
        .into_iter()
        .filter(|name| diagnosis.report.chain.iter().all(|seen| seen.name != *name))
        .partition(|name| matches!(diagnosis.analysis.plugin(name), Ok(None)));
    if let Some(first) = missing.first() {
        let evidence = format!(
            "Nomad looks for plugins in {} and finds no {}, so it has no bridge network",
            text::list(diagnosis.runtime.bin_dirs.iter().map(|dir| dir.display())),
            text::list(&missing)
        );
        let remedy = reinstall_remedy(diagnosis, first).and_comment(match diagnosis.installed {
            Some(_) => "no --only or --skip may leave these out; then restart Nomad",
            None => "then restart Nomad",
        });
        diagnosis.add_finding(FindingCode::PluginMissing, evidence, remedy);
    }
    for name in present {
        let required = RequiredPlugin {
            name: name.into(),
            reason: "run by Nomad in bridge mode".into(),
            versions: Vec::new(),
        };
        let view = check_plugin(diagnosis, &required);
        diagnosis.report.chain.push(view);
    }
}

/// Reports one plugin that is missing, hidden, unable to run or affected by an advisory. Returns
/// the plugin's entry for the report.
fn check_plugin(diagnosis: &mut Diagnosis<'_>, required: &RequiredPlugin) -> PluginView {
    let RequiredPlugin { name, reason, .. } = required;
    let mut view = PluginView {
        name: name.clone(),
        reason: reason.clone(),
        path: None,
        version: None,
        cni_versions: None,
    };
    let Some(program) = diagnosis.ok_or_not_checked(name, diagnosis.analysis.plugin(name)) else {
        return view;
    };
    let Some(program) = program else {
        let dirs = text::list(diagnosis.runtime.bin_dirs.iter().map(|dir| dir.display()));
        diagnosis.add_finding(
            FindingCode::PluginMissing,
            format!("{name} ({reason}) is not in {dirs}"),
            reinstall_remedy(diagnosis, name),
        );
        return view;
    };

    let path = &program.path;
    view.path = Some(path.display().to_string());

    let mut version = None;
    let is_hiding = check_hidden(diagnosis, name);
    if diagnosis.is_thorough() {
        if check_can_start(diagnosis, name, &program) {
            view.cni_versions = check_cni_versions(diagnosis, required, &program);
        }
        if view.cni_versions.is_some() {
            version = diagnosis
                .snapshot
                .programs
                .releases
                .get(&program)
                .ok()
                .cloned()
                .flatten();
        }
    } else if !diagnosis.is_declared(path) {
        // The watcher already knows the state of our own plugins, so it checks only foreign ones.
        // It has a `VERSION` reply only from a copy that hides one of ours.
        if check_can_start(diagnosis, name, &program) && is_hiding {
            check_cni_versions(diagnosis, required, &program);
        }
    }

    if let Some(version) = version.or_else(|| recorded_version(diagnosis, path)) {
        check_advisories(diagnosis, name, &version);
        view.version = Some(version.to_string());
    }
    view
}

/// Reports a plugin that fails the `VERSION` command, or lacks a CNI version that the config asks
/// for. Returns the versions that the plugin supports, if it answers.
fn check_cni_versions(
    diagnosis: &mut Diagnosis<'_>,
    required: &RequiredPlugin,
    program: &Program,
) -> Option<Vec<String>> {
    let (name, path) = (&required.name, &program.path);
    let answer = diagnosis
        .ok_or_not_checked(name, diagnosis.snapshot.programs.versions.get(program))?
        .clone();
    let lacked = answer.first_unsupported(&required.versions).cloned();
    let fault = match answer {
        VersionReply::Supports(supported) => {
            if let Some(version) = lacked {
                let (path, list) = (path.display(), text::list(&supported));
                let evidence = format!(
                    "{path} does not support CNI {version}, which the config asks for; it supports {list}"
                );
                diagnosis.add_finding(
                    FindingCode::PluginCniVersion,
                    evidence,
                    remedy_unless_hidden(diagnosis, name, upgrade_remedy(diagnosis, name))
                        .and_comment("or lower \"cniVersion\""),
                );
            }
            return Some(supported);
        }
        // In a container, even with `/` as the root, the node's libraries are out of sight.
        VersionReply::NoInterpreter
            if !diagnosis.snapshot.is_host || !diagnosis.exists("/bin/sh") =>
        {
            diagnosis.mark_not_checked(format!(
                "the CNI versions of {name}: its interpreter is not available here"
            ));
            return None;
        }
        VersionReply::NoInterpreter => "cannot start, because its interpreter is missing".into(),
        VersionReply::Defective(defect) => defect.to_string(),
        VersionReply::Failed(reason) => reason,
    };
    diagnosis.add_finding(
        FindingCode::PluginFails,
        format!("{} {fault}", path.display()),
        reinstall_remedy(diagnosis, name),
    );
    None
}

/// Returns true if the plugin's file can be executed. Otherwise reports why not: its content, its
/// mode or a noexec mount. An unreadable file gives false, and is listed as not checked.
fn check_can_start(diagnosis: &mut Diagnosis<'_>, name: &str, program: &Program) -> bool {
    let (snapshot, path) = (diagnosis.snapshot, &program.path);
    let Some(header) = diagnosis.ok_or_not_checked(name, snapshot.reads.headers.get(program))
    else {
        return false;
    };
    let (code, evidence, remedy) = if let Err(defect) = header {
        let code = match defect {
            ProgramDefect::Empty => FindingCode::PluginEmpty,
            ProgramDefect::Truncated => FindingCode::PluginTruncated,
            ProgramDefect::NotAProgram => FindingCode::PluginNotExecutable,
            ProgramDefect::WrongArch(_) => FindingCode::PluginWrongArchitecture,
        };
        (code, defect.to_string(), reinstall_remedy(diagnosis, name))
    } else if snapshot.is_executable(program) == Ok(false) {
        (
            FindingCode::PluginNotExecutable,
            "has no execute permission".into(),
            sh!("chmod 755 {path}", path).into(),
        )
    } else if snapshot
        .reads
        .disks
        .get(path)
        .is_ok_and(|disk| disk.is_noexec)
    {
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
    diagnosis.add_finding(code, format!("{} {evidence}", path.display()), remedy);
    false
}

/// Returns the path of a different copy of the plugin that the runtime finds ahead of ours. Copies
/// behind ours do no harm.
fn hiding_copy_path(diagnosis: &Diagnosis<'_>, name: &str) -> Option<PathBuf> {
    let theirs = node::hiding_copy(
        diagnosis.snapshot,
        diagnosis.runtime,
        &diagnosis.analysis.bin_dir,
        name,
    );
    Some(theirs.ok()??.path)
}

/// Reports a different copy of the plugin that hides ours, and returns true if there is one.
fn check_hidden(diagnosis: &mut Diagnosis<'_>, name: &str) -> bool {
    let Some(used) = hiding_copy_path(diagnosis, name) else {
        return false;
    };
    let evidence = format!(
        "{} is hidden by a different copy, {}",
        diagnosis.analysis.bin_dir.join(name).display(),
        used.display()
    );
    diagnosis.add_finding(FindingCode::PluginHidden, evidence, disable_file(&used));
    true
}

/// Returns `remedy`, unless another copy hides our plugin. No install fixes that, so the result
/// then points to the `plugin-hidden` finding, which has the right command.
fn remedy_unless_hidden(diagnosis: &Diagnosis<'_>, name: &str, remedy: Remedy) -> Remedy {
    match hiding_copy_path(diagnosis, name) {
        Some(used) => {
            sh!("ls -l {used}", used).comment("it hides ours; set it aside, as for plugin-hidden")
        }
        None => remedy,
    }
}

/// Reports each security advisory that affects this release of the plugin.
fn check_advisories(diagnosis: &mut Diagnosis<'_>, name: &str, version: &Version) {
    for (plugin, first, last, advisory) in ADVISORIES {
        if *plugin == name && (*first..=*last).contains(&version.numbers) {
            diagnosis.add_finding(
                FindingCode::PluginAdvisory,
                format!("{name} {version} is affected by {advisory}"),
                upgrade_remedy(diagnosis, name),
            );
        }
    }
}

/// Returns the release that our record gives for the plugin at `path`, if the file there is ours.
/// Many builds print "version unknown", so the plugin itself cannot always tell.
///
/// `doctor` compares digests. The watcher takes the file to be ours unless `--if-missing` lets
/// another installer's copy stay.
fn recorded_version(diagnosis: &Diagnosis<'_>, path: &Path) -> Option<Version> {
    let installed = diagnosis.installed?;
    let file = installed.files.get(path)?;
    let is_ours = if diagnosis.is_thorough() {
        file_digest(diagnosis, path) == Some(file.sha256)
    } else {
        !installed.accepts_other_copy(path)
    };
    let source = installed.sources.get(&file.plugin()?.origin)?;
    if is_ours {
        source.version.as_ref()?.parse().ok()
    } else {
        None
    }
}

/// Returns the remedy for a missing or damaged plugin, which depends on who provides it: we, a
/// platform such as k3s, or another installer.
fn reinstall_remedy(diagnosis: &Diagnosis<'_>, name: &str) -> Remedy {
    let is_ours = diagnosis
        .installed
        .is_some_and(|installed| installed.plugin_named(name).is_some());
    let is_kept_away = diagnosis
        .installed
        .is_some_and(|installed| installed.removes(&installed.bin_dir.join(name)));
    let remedy = if is_ours {
        install().into()
    } else if is_kept_away {
        sh!("cni-installer status").comment(format!(
            "--remove keeps {name} away; take it out of there and install it again, or do without it"
        ))
    } else if platform::owns_plugins(diagnosis)
        && let Some(remedy) = platform::restore_plugin_remedy(diagnosis, name)
    {
        remedy
    } else {
        upgrade_remedy(diagnosis, name)
    };
    remedy_unless_hidden(diagnosis, name, remedy)
}

/// Returns the remedy that gets a current release of the plugin from whoever provides it.
fn upgrade_remedy(diagnosis: &Diagnosis<'_>, name: &str) -> Remedy {
    let (bin_dir, version) = (
        &diagnosis.runtime.bin_dirs[0],
        Project::Plugins.default_version().to_string(),
    );
    if name != FLANNEL && !REFERENCE_PLUGINS.contains(&name) {
        let comment = format!(
            "and restart the one that installs {name} in {}",
            bin_dir.display()
        );
        sh!("kubectl get daemonsets -A").comment(comment)
    } else if platform::owns_plugins(diagnosis) {
        platform::refer_to_platform(
            diagnosis,
            &format!("brings {name}: upgrade or reinstall it"),
        )
    } else if diagnosis.installed.is_some() {
        sh!("cni-installer install --plugins-version {version}", version).into()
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

/// Returns the file's digest, or `None` if it is missing or unreadable. `check_can_start` tells the
/// operator about an unreadable plugin.
fn file_digest(diagnosis: &Diagnosis<'_>, path: &Path) -> Option<Digest> {
    diagnosis.snapshot.digest(path).ok()?
}
