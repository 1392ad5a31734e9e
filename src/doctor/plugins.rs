//! Lists the plugins of a chain, and has the findings and remedies for those that are at fault.

use std::path::{Path, PathBuf};

use super::context::{ActiveNetwork, Diagnosis};
use super::finding::FindingCode;
use super::remedy::{Remedy, disable_file, install, sh};
use super::report::PluginView;
use super::{chain_problems, platform};
use crate::cni::{
    Advisory, FLANNEL, LOOPBACK, Multus, Project, RequiredPlugin, Version, advisories_for,
    is_vendor_plugin,
};
use crate::node::{
    self, ChainCheck, ChainProblem, PluginFault, Program, ProgramDefect, VersionReply,
};
use crate::sys::{Digest, base_name, parent, text};

/// The plugins that Nomad runs for a job in bridge mode. Their config is in no file.
const NOMAD_BRIDGE: [&str; 5] = [LOOPBACK, "bridge", "host-local", "firewall", "portmap"];

/// Lists in the report each plugin that `network` needs, and warns of those that are hidden or have
/// an advisory. Those that cannot run are among the problems of the chain.
pub fn list_chain_plugins(diagnosis: &mut Diagnosis<'_>, network: &ActiveNetwork) {
    for dir in &diagnosis.runtime.bin_dirs {
        if diagnosis
            .ok_or_not_checked("the plugins", diagnosis.snapshot.reads.names.get(dir))
            .is_none()
        {
            return;
        }
    }
    diagnosis.mark_checked("the plugins");

    for required in diagnosis.analysis.plugins_called_for(&network.config) {
        let mut listed = diagnosis.report.chain.iter();
        if listed.all(|seen| seen.name != required.name) {
            list_plugin(diagnosis, &required);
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
        list_plugin(diagnosis, &required);
        let find = |check: &ChainCheck<'_>| check.plugin_problems(&[required]);
        for problem in chain_problems::run_check(diagnosis, true, find) {
            if let ChainProblem::PluginFault(path, fault) = problem {
                report_fault(diagnosis, &path, &fault);
            }
        }
    }
}

/// Adds a plugin to the report's list, and reports if it is hidden or affected by an advisory.
fn list_plugin(diagnosis: &mut Diagnosis<'_>, required: &RequiredPlugin) {
    let RequiredPlugin { name, reason, .. } = required;
    let mut view = PluginView {
        name: name.clone(),
        reason: reason.clone(),
        path: None,
        version: None,
        cni_versions: None,
    };
    if let Ok(Some(program)) = diagnosis.analysis.plugin(name) {
        view.path = Some(program.path.display().to_string());
        check_hidden(diagnosis, name);

        let (mut version, results) = (None, &diagnosis.snapshot.programs);
        if diagnosis.is_thorough()
            && diagnosis.snapshot.is_executable(&program) == Ok(true)
            && let Ok(VersionReply::Supports(supported)) = results.versions.get(&program)
        {
            view.cni_versions = Some(supported.clone());
            version = results.releases.get(&program).ok().cloned().flatten();
        }
        if let Some(version) = version.or_else(|| recorded_version(diagnosis, &program.path)) {
            check_advisories(diagnosis, name, &version);
            view.version = Some(version.to_string());
        }
    }
    diagnosis.report.chain.push(view);
}

/// Reports a plugin that is in none of the runtime's bin dirs, unless another chain has done so.
pub fn report_missing(diagnosis: &mut Diagnosis<'_>, need: &RequiredPlugin) {
    let mut listed = diagnosis.report.chain.iter();
    let first_use = listed.find(|seen| seen.name == need.name);
    let reason = first_use.map_or(&need.reason, |seen| &seen.reason);
    let dirs = text::list(diagnosis.runtime.bin_dirs.iter().map(|dir| dir.display()));
    diagnosis.add_finding(
        FindingCode::PluginMissing,
        format!("{} ({reason}) is not in {dirs}", need.name),
        reinstall_remedy(diagnosis, &need.name),
    );
}

/// Reports that the plugin at `path` cannot do its work.
pub fn report_fault(diagnosis: &mut Diagnosis<'_>, path: &Path, fault: &PluginFault) {
    let name = &base_name(path);
    let code = match fault {
        PluginFault::Defective(ProgramDefect::Empty) => FindingCode::PluginEmpty,
        PluginFault::Defective(ProgramDefect::Truncated) => FindingCode::PluginTruncated,
        PluginFault::Defective(ProgramDefect::WrongArch(_)) => FindingCode::PluginWrongArchitecture,
        PluginFault::Defective(ProgramDefect::NotAProgram) | PluginFault::NotExecutable => {
            FindingCode::PluginNotExecutable
        }
        PluginFault::OnNoexecMount => FindingCode::PluginNoexec,
        PluginFault::Fails(_) => FindingCode::PluginFails,
        PluginFault::LacksVersion { .. } => FindingCode::PluginCniVersion,
    };
    let remedy = match fault {
        PluginFault::Defective(_) | PluginFault::Fails(_) => reinstall_remedy(diagnosis, name),
        PluginFault::NotExecutable => sh!("chmod 755 {path}", path).into(),
        PluginFault::OnNoexecMount => sh!(
            r#"mount -o remount,exec "$(findmnt -no TARGET -T {path})""#,
            path
        )
        .into(),
        PluginFault::LacksVersion { .. } => {
            remedy_unless_hidden(diagnosis, name, upgrade_remedy(diagnosis, name))
                .and_comment("or lower \"cniVersion\"")
        }
    };
    diagnosis.add_finding(code, format!("{} {fault}", path.display()), remedy);
}

/// Returns true if `program` is another installer's copy that the runtime finds ahead of ours.
pub fn hides_ours(diagnosis: &Diagnosis<'_>, program: &Program) -> bool {
    hiding_copy_path(diagnosis, &base_name(&program.path)).is_some()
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

/// Reports a different copy of the plugin that hides ours.
fn check_hidden(diagnosis: &mut Diagnosis<'_>, name: &str) {
    let Some(used) = hiding_copy_path(diagnosis, name) else {
        return;
    };
    let evidence = format!(
        "{} is hidden by a different copy, {}",
        diagnosis.analysis.bin_dir.join(name).display(),
        used.display()
    );
    diagnosis.add_finding(FindingCode::PluginHidden, evidence, disable_file(&used));
}

/// Returns `remedy`, unless another copy hides our plugin. No install fixes that, so the result
/// then points to the `plugin-hidden` finding, which has the right command.
fn remedy_unless_hidden(diagnosis: &Diagnosis<'_>, name: &str, remedy: Remedy) -> Remedy {
    match hiding_copy_path(diagnosis, name) {
        Some(used) => sh!("ls -l {used}", used)
            .comment("it runs in place of the copy that cni-installer wrote, so rename it"),
        None => remedy,
    }
}

/// Reports each security advisory that affects this release of the plugin.
fn check_advisories(diagnosis: &mut Diagnosis<'_>, name: &str, version: &Version) {
    for Advisory { id, summary, .. } in advisories_for(name, version) {
        diagnosis.add_finding(
            FindingCode::PluginAdvisory,
            format!("{name} {version} is affected by {id}, {summary}"),
            upgrade_remedy(diagnosis, name),
        );
    }
}

/// Reports thick Multus if its daemon does not listen, since its plugin then fails every pod.
pub fn check_multus_daemon(diagnosis: &mut Diagnosis<'_>, network: &ActiveNetwork) {
    let multus = Multus::of(&network.config);
    let Some(socket) = multus.and_then(|multus| multus.daemon_socket()) else {
        return;
    };
    // A container or a mounted image need not have the node's `/run`.
    if !diagnosis.snapshot.sees_whole_node() && !diagnosis.exists(parent(&socket)) {
        return diagnosis.mark_not_checked("Multus's daemon, since its socket is out of sight");
    }
    let listens = diagnosis.snapshot.reads.listeners.get(&socket);
    if diagnosis.ok_or_not_checked("Multus's daemon", listens) == Some(&false) {
        let evidence = format!(
            "Multus's daemon does not listen on {}, so multus-shim fails every new pod",
            socket.display()
        );
        let remedy = sh!("kubectl get pods -A -o wide -l app=multus")
            .comment("and read the log of this node's; if it is only being replaced, wait for it");
        diagnosis.add_finding(FindingCode::PluginFails, evidence, remedy);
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
    if is_vendor_plugin(name) {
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
    } else if let Some(installed) = diagnosis.installed {
        let upgrade = sh!("cni-installer install --plugins-version {version}", version);
        if installed.accepts_other_copy(&installed.bin_dir.join(name)) {
            upgrade.comment(format!(
                "if {name} is another installer's copy, --if-missing keeps it: upgrade that installer"
            ))
        } else {
            upgrade.into()
        }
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

/// Returns the file's digest, or `None` if it is missing or unreadable. The check of the chain
/// tells the operator about an unreadable plugin.
fn file_digest(diagnosis: &Diagnosis<'_>, path: &Path) -> Option<Digest> {
    diagnosis.snapshot.digest(path).ok()?
}
