//! What is wrong with the configs that the runtime loads.

use std::rc::Rc;

use super::context::{ActiveNetwork, Diagnosis};
use super::finding::{Finding, FindingCode, Severity};
use super::remedy::{ShellCommand, await_flanneld, disable, install, rewrite, sh};
use super::report::{ConfigView, RuntimeView};
use super::{intended_network, platform, pod_cache, referenced_files};
use crate::cni::ConfigError;
use crate::node::{
    self, Attachment, Chain, ConfigContent, ConfigFile, LibcniRange, LibcniSupport, LoadedConfigs,
    Runtime, RuntimeKind, WaitReason,
};
use crate::state::Generation;

/// Returns the chains that new pods get, or are meant to get.
pub fn check(exam: &mut Diagnosis<'_>) -> Vec<ActiveNetwork> {
    let Some(selection) = exam.readable("the configs", exam.analysis.loaded_configs()) else {
        return Vec::new();
    };
    let files = &selection.files;
    exam.report.configs = files.iter().map(|file| view(file)).collect();
    if let Some(file) = files
        .iter()
        .find(|file| matches!(file.reading, ConfigContent::Unreadable(_)))
    {
        exam.skipped(format!(
            "the configs and their plugins: {} may not be read; run as root",
            file.path.display()
        ));
        return Vec::new();
    }
    exam.examined("the configs");
    exam.report.has_checked_configs = true;
    if exam.runtime.picks_by_name {
        check_each_by_name(exam, files);
    } else {
        check_selection(exam, selection);
    }

    let meant = intended_network::check(exam, files);
    let mut in_use = selection.in_effect();
    let apart = networks_kept_apart(exam);
    let further: Vec<_> = files
        .iter()
        .chain(&apart)
        .filter(|file| exam.is_recorded(&file.path))
        .collect();
    for file in meant.file.into_iter().chain(further) {
        if in_use.iter().all(|other| other.path != file.path) {
            in_use.push(file);
        }
    }

    let mut networks = Vec::new();
    for file in &in_use {
        let Some(chain) = chain_of(exam, file) else {
            continue;
        };
        let network = ActiveNetwork::new(&chain, meant.going.contains(&file.path));
        let is_going = network.is_going;
        if !is_going {
            check_version(exam, &network);
            if selection
                .in_effect()
                .iter()
                .any(|live| live.path == file.path)
            {
                check_libcni(exam, file);
            }
            referenced_files::check(exam, &network, files);
        }
        networks.push(network);

        let behind = node::chain_behind_multus(exam.node, exam.runtime, &chain, files);
        let is_known = |behind: &Chain| {
            in_use
                .iter()
                .any(|file| file.valid() == Some(&behind.config))
        };
        if let Some(Some(behind)) = exam.readable("what Multus leads to", behind)
            && !is_going
            && !is_known(&behind)
        {
            networks.push(ActiveNetwork::new(&behind, false));
        }
    }
    pod_cache::check_networks(exam, &meant.networks);
    networks
}

/// The configs of our conf dir, if that holds only further networks and is not the runtime's.
fn networks_kept_apart(exam: &mut Diagnosis<'_>) -> Vec<Rc<ConfigFile>> {
    let ours = exam.analysis.our_files();
    let is_apart =
        ours.conf_dir != exam.runtime.conf_dir && ours.conf_dir_for(exam.runtime).is_none();
    if !is_apart || !exam.installed.is_some_and(Generation::has_configs) {
        return Vec::new();
    }
    let files = exam.node.load_order(ours.conf_dir);
    exam.readable("our further networks", files)
        .unwrap_or_default()
}

fn chain_of(exam: &mut Diagnosis<'_>, file: &ConfigFile) -> Option<Chain> {
    let inlined = Chain::inlined(&file.path, file.valid()?.clone());
    let whole = node::runtime_chain(exam.node, exam.runtime, file);
    let whole = exam.readable("the network's subdirectory", whole);
    let chain = whole.flatten().unwrap_or(inlined);
    for (path, reason) in &chain.broken {
        let evidence = format!(
            "{} {reason}, which fails the config in libcni 1.3 and later",
            path.display()
        );
        let mut finding = Finding::new(
            FindingCode::BrokenSubdirectory,
            evidence,
            disable(path).into(),
        );
        if chain.is_in_doubt {
            finding.severity = Severity::Warning;
        }
        exam.add(finding);
    }
    if chain.is_in_doubt {
        exam.skipped(format!(
            "the drop-ins of {}, since nothing tells whether the runtime has libcni 1.3, which runs them",
            file.name()
        ));
    }
    Some(chain)
}

fn check_libcni(exam: &mut Diagnosis<'_>, file: &ConfigFile) {
    let Some(config) = file.valid() else { return };
    let (path, version) = (&file.path, config.ignoring_version_list().called_with());
    let need = format!(
        "{} asks for CNI {version}, which fails every pod before libcni 1.2",
        path.display()
    );
    match node::libcni_support(exam.node, exam.runtime, config) {
        LibcniSupport::Yes => {}
        LibcniSupport::Unknown => {
            let text = format!("{need}, and nothing here tells which the runtime has");
            exam.note(FindingCode::RuntimeCniVersion, text);
        }
        LibcniSupport::No(evidence) => {
            let remedy = sh!("cat {path}", path)
                .comment("set \"cniVersion\" to \"1.0.0\" where this file comes from, or upgrade the runtime");
            exam.find(
                FindingCode::RuntimeCniVersion,
                format!("{need}, and {evidence}"),
                remedy,
            );
        }
    }
}

fn check_each_by_name(exam: &mut Diagnosis<'_>, files: &[Rc<ConfigFile>]) {
    for file in files {
        if let ConfigContent::Invalid(reason) = &file.reading {
            let evidence = format!(
                "{} {reason}, so its network cannot be used",
                file.path.display()
            );
            exam.find(
                FindingCode::BrokenConfig,
                evidence,
                repair_or_disable(exam, file),
            );
        }
    }
}

fn check_selection(exam: &mut Diagnosis<'_>, selection: &LoadedConfigs) {
    let mut kinds = vec![RuntimeKind::Containerd, RuntimeKind::CriO];
    if !kinds.contains(&exam.runtime.kind) {
        kinds.push(exam.runtime.kind);
    }
    let has_made_pods = |it: &&Attachment| it.maker == Some(exam.runtime.kind);
    let is_known = exam.is_runtime_found || exam.attachments.iter().any(has_made_pods);
    for kind in kinds {
        let selected = if kind == exam.runtime.kind {
            selection.clone()
        } else {
            // No plugin is run for the sake of a runtime that is not there.
            let other = Runtime {
                kind,
                max_configs: 1,
                default_network: None,
                libcni: LibcniRange::ANY,
                ..exam.runtime.clone()
            };
            node::select_configs(&exam.node.without_program_results(), &other).unwrap_or_default()
        };
        let config = selected.loaded.first().map(|file| file.name());
        exam.report.runtimes.push(RuntimeView {
            name: kind.to_string(),
            config,
            reason: selected.reason,
            is_live: is_known && kind == exam.runtime.kind,
        });
    }

    for file in &selection.files {
        let mut tried = selection.loaded.iter().chain(&selection.blocker);
        check_validity(exam, file, tried.any(|tried| tried.path == file.path));
    }
    if selection.loaded.is_empty() && selection.blocker.is_none() {
        find_no_config(exam, selection);
    }
}

fn find_no_config(exam: &mut Diagnosis<'_>, selection: &LoadedConfigs) {
    let conf_dir = exam.runtime.conf_dir.display();
    if !exam.is_full() && !exam.exists(&exam.runtime.conf_dir) {
        return exam.skipped(format!("the configs, since {conf_dir} is not there"));
    }
    let mut evidence = if selection.files.is_empty() {
        format!("{conf_dir} holds no .conf, .conflist or .json file, so the node is NotReady")
    } else {
        format!(
            "{} loads no config: {}",
            exam.runtime.kind, selection.reason
        )
    };

    let wait = exam
        .readable("what our config waits for", exam.analysis.wait())
        .flatten();
    match &wait {
        Some(WaitReason::After(file) | WaitReason::Values(file)) => {
            evidence += &format!("; ours waits for {}", file.display())
        }
        Some(WaitReason::Clash(clash)) => {
            evidence += &format!("; ours is not published while {clash}")
        }
        None => {}
    }
    let has_kubelet = exam.is_runtime_found || exam.exists("/var/lib/kubelet");
    let remedy = match (wait, exam.installed) {
        (Some(WaitReason::After(_)), _) => await_flanneld(),
        (Some(WaitReason::Values(file)), _) => {
            sh!("ls -l {file}", file).comment("start what writes it, then run `install`")
        }
        (Some(WaitReason::Clash(clash)), _) => {
            sh!("ip -d address show {link}", link = clash.obstacle()).comment(clash.remedy())
        }
        (None, Some(ours)) if ours.has_configs() || ours.unfilled.is_some() => exam.repair(),
        (None, Some(_)) if has_kubelet => sh!("kubectl get daemonsets -A")
            .comment("start the one that writes your network's config"),
        (None, Some(_)) => {
            let text = format!("{conf_dir} holds no config, which only a kubelet's runtime needs");
            return exam.note(FindingCode::NoConfig, text);
        }
        (None, None) if exam.runtime.is_embedded => platform::ask_the_platform(
            exam,
            "brings its own network: restart it, or that network's DaemonSet",
        ),
        (None, None) => install().comment("for flannel; else start your network's own DaemonSet"),
    };
    exam.find(FindingCode::NoConfig, evidence, remedy);
}

fn check_validity(exam: &mut Diagnosis<'_>, file: &ConfigFile, is_loaded: bool) {
    let ConfigContent::Invalid(reason) = &file.reading else {
        return;
    };
    let evidence = format!("{} {reason}", file.path.display());

    if *reason == ConfigError::ListUnderConfName {
        // Under its right name it must not come ahead of a config that works.
        let renamed = file.path.with_extension("conflist");
        let has_rival = exam
            .report
            .configs
            .iter()
            .any(|other| other.error.is_none());
        let remedy = if has_rival || exam.exists(&renamed) {
            disable(&file.path)
        } else {
            sh!("mv {path} {renamed}", path = file.path, renamed)
        };
        let mut finding = Finding::new(FindingCode::ListUnderConfName, evidence, remedy.into());
        if !is_loaded {
            finding.severity = Severity::Warning;
        }
        exam.add(finding);
    } else if is_loaded && matches!(reason, ConfigError::BadName(_)) {
        exam.find(
            FindingCode::BrokenConfig,
            format!("{evidence}; it is loaded, and fails every pod"),
            repair_or_disable(exam, file),
        );
    } else if is_loaded && exam.runtime.kind == RuntimeKind::Containerd {
        exam.find(
            FindingCode::BrokenConfig,
            format!("{evidence}; so containerd loads no network"),
            repair_or_disable(exam, file),
        );
    }
}

fn repair_or_disable(exam: &Diagnosis<'_>, file: &ConfigFile) -> ShellCommand {
    if exam.is_recorded(&file.path) {
        install()
    } else {
        disable(&file.path)
    }
}

fn check_version(exam: &mut Diagnosis<'_>, network: &ActiveNetwork) {
    if !network.config.called_with().is_empty() {
        return;
    }
    let evidence = format!(
        "{} has no \"cniVersion\", so DEL fails under libcni 1.0, and leases leak",
        network.path.display()
    );
    let remedy = if exam.is_recorded(&network.path) {
        sh!("cni-installer status").comment(
            "add \"cniVersion\" to the file that it names as the config's origin, and install that",
        )
    } else {
        let program = r#"!done && sub(/[{]/, "{\"cniVersion\": \"0.3.1\",") {done = 1} 1"#;
        rewrite(&network.path, sh!("awk {program}", program)).into()
    };
    exam.find(FindingCode::NoCniVersion, evidence, remedy);
}

fn view(file: &ConfigFile) -> ConfigView {
    let config = file.valid();
    ConfigView {
        name: file.name(),
        network: config.map(|config| config.name().into()),
        types: config
            .iter()
            .flat_map(|config| config.types())
            .map(str::to_owned)
            .collect(),
        error: file.fault(),
    }
}
