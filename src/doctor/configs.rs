//! Checks the configs that the runtime loads, and finds the networks for the later checks.

use std::collections::BTreeSet;
use std::path::Path;
use std::rc::Rc;

use super::context::{ActiveNetwork, Diagnosis};
use super::finding::{Finding, FindingCode, Severity};
use super::remedy::{Remedy, ShellCommand, disable_file, install, rewrite_file, sh};
use super::report::{ConfigView, RuntimeView};
use super::{intended_network, platform, pod_cache};
use crate::cni::ConfigError;
use crate::node::{
    self, Attachment, Chain, ChainProblem, ConfigContent, ConfigFile, LibcniRange, LibcniSupport,
    LoadedConfigs, Runtime, RuntimeKind, WaitReason,
};
use crate::state::Generation;
use crate::sys::text;

const OPENSHIFT_CONF_DIR: &str = "/etc/kubernetes/cni/net.d";

/// Reports configs that are missing, broken or in the wrong order. Returns the chains that new pods
/// get or are meant to get, including one that Multus hands pods on to.
pub fn check_configs(diagnosis: &mut Diagnosis<'_>) -> Vec<ActiveNetwork> {
    let Some(selection) =
        diagnosis.ok_or_not_checked("the configs", diagnosis.analysis.loaded_configs())
    else {
        return Vec::new();
    };
    let files = &selection.files;
    diagnosis.report.configs = files.iter().map(|file| config_view(file)).collect();
    if let Some(file) = files
        .iter()
        .find(|file| matches!(file.content, ConfigContent::Unreadable(_)))
    {
        diagnosis.mark_not_checked(format!(
            "the configs and their plugins: {} may not be read; run as root",
            file.path.display()
        ));
        return Vec::new();
    }
    diagnosis.mark_checked("the configs");
    diagnosis.report.has_checked_configs = true;
    if diagnosis.runtime.picks_by_name {
        check_configs_picked_by_name(diagnosis, files);
    } else {
        check_selection(diagnosis, selection);
    }

    let intended = intended_network::check_config_order(diagnosis, files);
    let mut in_use = selection.in_effect();
    let apart = configs_outside_runtime_dir(diagnosis);
    let further: Vec<_> = files
        .iter()
        .chain(&apart)
        .filter(|file| diagnosis.is_declared(&file.path))
        .collect();
    for file in intended.file.into_iter().chain(further) {
        if in_use.iter().all(|other| other.path != file.path) {
            in_use.push(file);
        }
    }

    let mut networks = Vec::new();
    for file in &in_use {
        let Some(chain) = resolve_chain(diagnosis, file) else {
            continue;
        };
        let is_displaced = intended.displaced.contains(&file.path);
        let in_effect = selection.in_effect();
        let network = ActiveNetwork {
            is_live: in_effect.iter().any(|live| live.path == file.path),
            ..ActiveNetwork::new(&chain, is_displaced)
        };
        if !is_displaced {
            check_has_cni_version(diagnosis, &network);
            note_unknown_libcni(diagnosis, &network);
        }
        networks.push(network);

        let behind =
            node::chain_behind_multus(diagnosis.snapshot, diagnosis.runtime, &chain, files);
        let is_known = |behind: &Chain| {
            in_use
                .iter()
                .any(|file| file.valid() == Some(&behind.config))
        };
        let needs_own_checks = |behind: &Chain| !is_displaced && !is_known(behind);
        if let Some(Some(behind)) = diagnosis.ok_or_not_checked("what Multus leads to", behind)
            && needs_own_checks(&behind)
        {
            networks.push(ActiveNetwork::new(&behind, false));
        }
    }
    pod_cache::check_pods_on_other_networks(diagnosis, &intended.networks);
    networks
}

/// Returns the networks beyond `known` that running containers are on, as podman's and Nomad's may
/// be. Those that cannot be checked are listed as such.
pub fn other_networks_with_pods(
    diagnosis: &mut Diagnosis<'_>,
    known: &[ActiveNetwork],
) -> Vec<ActiveNetwork> {
    let is_other = |attachment: &&&Attachment| {
        (diagnosis.runtime.picks_by_name || attachment.pod.is_none())
            && attachment.interface != "lo"
            && known
                .iter()
                .all(|network| network.config.name() != attachment.network)
    };
    let others = diagnosis.attachments.iter().filter(is_other);
    let names = BTreeSet::from_iter(others.map(|attachment| attachment.network.clone()));
    let Ok(loaded) = diagnosis.analysis.loaded_configs() else {
        return Vec::new();
    };

    // Beside a kubelet, the other containers' faults say nothing about its pods.
    let is_in_scope = diagnosis.is_thorough() && !diagnosis.exists("/var/lib/kubelet");
    let mut networks = Vec::new();
    for name in names {
        let has_name =
            |file: &&Rc<ConfigFile>| file.valid().is_some_and(|config| config.name() == name);
        let file = loaded
            .files
            .iter()
            .find(has_name)
            .filter(|_file| is_in_scope);
        match file.and_then(|file| resolve_chain(diagnosis, file)) {
            Some(chain) => networks.push(ActiveNetwork::new(&chain, false)),
            None => diagnosis
                .mark_not_checked(format!("the network {name:?}, which has containers too")),
        }
    }
    networks
}

/// Returns the configs in our conf dir, if that holds only additional networks, as for Multus, and
/// is not the runtime's conf dir.
fn configs_outside_runtime_dir(diagnosis: &mut Diagnosis<'_>) -> Vec<Rc<ConfigFile>> {
    let ours = diagnosis.analysis.our_files();
    let is_apart = ours.conf_dir != diagnosis.runtime.conf_dir
        && ours.conf_dir_for(diagnosis.runtime).is_none();
    if !is_apart || !diagnosis.installed.is_some_and(Generation::has_configs) {
        return Vec::new();
    }
    let files = diagnosis.snapshot.load_order(ours.conf_dir);
    diagnosis
        .ok_or_not_checked("the additional networks that cni-installer manages", files)
        .unwrap_or_default()
}

/// Returns the chain that the runtime runs for `file`, with its drop-ins. A broken drop-in that the
/// runtime may not read gets a warning. Returns `None` if `file` is not a valid config.
fn resolve_chain(diagnosis: &mut Diagnosis<'_>, file: &ConfigFile) -> Option<Chain> {
    let inlined = Chain::without_drop_ins(&file.path, file.valid()?.clone());
    let whole = node::runtime_chain(diagnosis.snapshot, diagnosis.runtime, file);
    let whole = diagnosis.ok_or_not_checked("the network's subdirectory", whole);
    let chain = whole.flatten().unwrap_or(inlined);
    if chain.is_in_doubt {
        for (file, reason) in chain.broken_drop_ins.iter().cloned() {
            let remedy = disable_file(&file).into();
            let evidence = ChainProblem::BrokenDropIn { file, reason }.to_string();
            diagnosis.push_finding(Finding {
                severity: Severity::Warning,
                ..Finding::new(FindingCode::BrokenSubdirectory, evidence, remedy)
            });
        }
        diagnosis.mark_not_checked(format!(
            "the drop-ins of {}, since nothing tells whether the runtime has libcni 1.3, which runs them",
            file.name()
        ));
    }
    Some(chain)
}

/// Notes a live config whose CNI version may be too new, if nothing tells the runtime's libcni.
fn note_unknown_libcni(diagnosis: &mut Diagnosis<'_>, network: &ActiveNetwork) {
    let support = || node::libcni_support(diagnosis.snapshot, diagnosis.runtime, &network.config);
    if network.is_live && support() == LibcniSupport::Unknown {
        let need = needs_new_libcni(network, &network.config.effective_cni_version());
        let text = format!("{need}, and nothing here tells which the runtime has");
        diagnosis.add_note(FindingCode::RuntimeCniVersion, text);
    }
}

/// Reports that the runtime's libcni is too old for the network's CNI `version`.
pub fn report_old_libcni(
    diagnosis: &mut Diagnosis<'_>,
    network: &ActiveNetwork,
    version: &str,
    evidence: &str,
) {
    let remedy = sh!("cat {path}", path = network.path).comment(
        "set \"cniVersion\" to \"1.0.0\" where this file comes from, or upgrade the runtime",
    );
    let evidence = format!("{}, and {evidence}", needs_new_libcni(network, version));
    diagnosis.add_finding(FindingCode::RuntimeCniVersion, evidence, remedy);
}

fn needs_new_libcni(network: &ActiveNetwork, version: &str) -> String {
    format!(
        "{} asks for CNI {version}, which fails every pod before libcni 1.2",
        network.path.display()
    )
}

/// Reports every invalid config, for a runtime that picks networks by name and so may need any.
fn check_configs_picked_by_name(diagnosis: &mut Diagnosis<'_>, files: &[Rc<ConfigFile>]) {
    for file in files {
        if let ConfigContent::Invalid(reason) = &file.content {
            let evidence = format!(
                "{} {reason}, so its network cannot be used",
                file.path.display()
            );
            diagnosis.add_finding(
                FindingCode::BrokenConfig,
                evidence,
                repair_or_disable(diagnosis, file),
            );
        }
    }
}

/// Lists in the report which config each kind of runtime would choose. Then reports the invalid
/// configs that matter to this node's runtime, or that it has no config at all.
fn check_selection(diagnosis: &mut Diagnosis<'_>, selection: &LoadedConfigs) {
    let mut kinds = vec![RuntimeKind::Containerd, RuntimeKind::CriO];
    if !kinds.contains(&diagnosis.runtime.kind) {
        kinds.push(diagnosis.runtime.kind);
    }
    let has_made_pods =
        |attachment: &&Attachment| attachment.made_by == Some(diagnosis.runtime.kind);
    let is_known = diagnosis.is_runtime_found || diagnosis.attachments.iter().any(has_made_pods);
    for kind in kinds {
        let selected = if kind == diagnosis.runtime.kind {
            selection.clone()
        } else {
            // No plugin is run for the sake of a runtime that is not there.
            let other = Runtime {
                kind,
                max_configs: 1,
                default_network: None,
                libcni: LibcniRange::ANY,
                ..diagnosis.runtime.clone()
            };
            node::select_configs(&diagnosis.snapshot.without_program_results(), &other)
                .unwrap_or_default()
        };
        let (config, reason) = match diagnosis.analysis.active_config() {
            Ok(Ok(file)) if kind == diagnosis.runtime.kind => (Some(file), selected.reason),
            Ok(Err(reason)) if kind == diagnosis.runtime.kind => (None, reason),
            _ => (selected.loaded.first().cloned(), selected.reason),
        };
        diagnosis.report.runtimes.push(RuntimeView {
            name: kind.to_string(),
            config: config.map(|file| file.name()),
            reason,
            is_live: is_known && kind == diagnosis.runtime.kind,
        });
    }

    for file in &selection.files {
        let mut tried = selection.loaded.iter().chain(&selection.blocker);
        check_validity(diagnosis, file, tried.any(|tried| tried.path == file.path));
    }
    if let Some(evidence) = diagnosis.analysis.other_default_network() {
        let remedy = set_default_network(diagnosis);
        diagnosis.add_finding(FindingCode::ShadowedConfig, evidence, remedy);
    } else if selection.loaded.is_empty() && selection.blocker.is_none() {
        report_no_config(diagnosis, selection);
    }
}

/// Returns the remedy that sets CRI-O's `cni_default_network` to our conflist's network.
fn set_default_network(diagnosis: &Diagnosis<'_>) -> Remedy {
    let ours = diagnosis.installed.and_then(Generation::conflist);
    let name = ours.map_or("", |(_, config)| config.network.name());
    let program = format!(r#"/^[^#]*cni_default_network/ {{sub(/=.*/, "= \"{name}\"")}} 1"#);
    let file = &diagnosis.runtime.default_network_file;
    let edit = rewrite_file(file, sh!("awk {program}", program));
    sh!("{edit} && systemctl restart crio", edit).into()
}

/// Reports that the runtime loads no config. The remedy depends on who should have written one, and
/// on what our own config waits for.
fn report_no_config(diagnosis: &mut Diagnosis<'_>, selection: &LoadedConfigs) {
    let conf_dir = diagnosis.runtime.conf_dir.display();
    if !diagnosis.is_thorough() && !diagnosis.exists(&diagnosis.runtime.conf_dir) {
        return diagnosis.mark_not_checked(format!("the configs, since {conf_dir} is not there"));
    }
    let mut evidence = if selection.files.is_empty() {
        format!("{conf_dir} holds no .conf, .conflist or .json file, so the node is NotReady")
    } else {
        format!(
            "{} loads no config: {}",
            diagnosis.runtime.kind, selection.reason
        )
    };

    let wait = diagnosis
        .ok_or_not_checked(
            "what our config waits for",
            diagnosis.analysis.wait_reason(),
        )
        .flatten();
    match &wait {
        Some(WaitReason::After(file) | WaitReason::Values(file)) => {
            evidence += &format!("; ours waits for {}", file.display())
        }
        Some(WaitReason::Clash(clash)) => {
            evidence += &format!("; ours is not written while {clash}")
        }
        None => {}
    }
    let has_kubelet = diagnosis.is_runtime_found || diagnosis.exists("/var/lib/kubelet");
    let runtime = diagnosis.runtime;
    let has_unwanted_config = runtime.default_network.as_ref().is_some_and(|wanted| {
        let names = Vec::from_iter(
            selection
                .files
                .iter()
                .filter_map(|file| Some(file.valid()?.name())),
        );
        !names.is_empty() && !names.contains(&wanted.as_str())
    });
    let has_conflist = diagnosis
        .installed
        .is_some_and(|ours| ours.conflist().is_some());
    let remedy = match (wait, diagnosis.installed) {
        (None, _) if has_unwanted_config && !has_conflist => sh!(
            "grep -n cni_default_network {file}",
            file = runtime.default_network_file
        )
        .comment("start what writes that network; or correct the name, and restart CRI-O"),
        (None, _) if !has_conflist && runtime.conf_template.is_some() => {
            let template = runtime.conf_template.iter().map(|path| path.display());
            evidence += &format!(
                "; containerd writes one from its conf_template {} once the kubelet passes it the node's pod range",
                text::list(template)
            );
            sh!("kubectl get nodes -o custom-columns=NAME:.metadata.name,RANGE:.spec.podCIDR")
                .comment("if this node has no range, turn on --allocate-node-cidrs in the controller manager")
        }
        (Some(WaitReason::After(_)), _) => diagnosis.flanneld().await_file_remedy(),
        (Some(WaitReason::Values(file)), _) => {
            sh!("ls -l {file}", file).comment("start what writes it, then run `install`")
        }
        (Some(WaitReason::Clash(clash)), _) => {
            sh!("ip -d address show {link}", link = clash.obstacle()).comment(clash.remedy())
        }
        (None, Some(ours)) if ours.has_configs() || ours.pending_templates.is_some() => {
            diagnosis.repair_remedy()
        }
        (None, Some(_)) if has_kubelet => sh!("kubectl get daemonsets -A")
            .comment("start the one that writes your network's config"),
        (None, Some(_)) => {
            let text = format!("{conf_dir} holds no config, which only a kubelet's runtime needs");
            return diagnosis.add_note(FindingCode::NoConfig, text);
        }
        (None, None) if diagnosis.runtime.is_embedded => platform::refer_to_platform(
            diagnosis,
            "brings its own network: restart it, or that network's DaemonSet",
        ),
        (None, None) if runtime.conf_dir == Path::new(OPENSHIFT_CONF_DIR) => {
            evidence += "; the runtime waits for Multus's config, which OpenShift writes once its own network is ready";
            sh!("kubectl get pods -A -o wide | grep -e multus -e ovn")
                .comment("only a person can find out why those on this node are not ready; put no other config there")
        }
        (None, None) => install().comment("for flannel; else start your network's own DaemonSet"),
    };
    diagnosis.add_finding(FindingCode::NoConfig, evidence, remedy);
}

/// Reports an invalid config that does harm. `is_loaded` says that the runtime loads this file or
/// stops at it. Of the other files, only a list under a `.conf` name is reported, as a warning.
fn check_validity(diagnosis: &mut Diagnosis<'_>, file: &ConfigFile, is_loaded: bool) {
    let ConfigContent::Invalid(reason) = &file.content else {
        return;
    };
    let evidence = format!("{} {reason}", file.path.display());

    if *reason == ConfigError::ListUnderConfName {
        // Once renamed, the file might come ahead of a config that works. It is then disabled
        // instead.
        let renamed = file.path.with_extension("conflist");
        let has_rival = diagnosis
            .report
            .configs
            .iter()
            .any(|other| other.error.is_none());
        let remedy = if has_rival || diagnosis.exists(&renamed) {
            disable_file(&file.path)
        } else {
            sh!("mv {path} {renamed}", path = file.path, renamed)
        };
        let mut finding = Finding::new(FindingCode::ListUnderConfName, evidence, remedy.into());
        if !is_loaded {
            finding.severity = Severity::Warning;
        }
        diagnosis.push_finding(finding);
    } else if is_loaded && matches!(reason, ConfigError::BadName(_)) {
        diagnosis.add_finding(
            FindingCode::BrokenConfig,
            format!("{evidence}; it is loaded, and fails every pod"),
            repair_or_disable(diagnosis, file),
        );
    } else if is_loaded && diagnosis.runtime.kind != RuntimeKind::Containerd {
        diagnosis.add_finding(
            FindingCode::BrokenConfig,
            format!("{evidence}; it is loaded all the same, and pods fail with it"),
            repair_or_disable(diagnosis, file),
        );
    } else if is_loaded {
        diagnosis.add_finding(
            FindingCode::BrokenConfig,
            format!("{evidence}; so containerd loads no network"),
            repair_or_disable(diagnosis, file),
        );
    }
}

/// Returns the command for a broken config: `install` if it is ours, and otherwise disabling it.
fn repair_or_disable(diagnosis: &Diagnosis<'_>, file: &ConfigFile) -> ShellCommand {
    if diagnosis.is_declared(&file.path) {
        install()
    } else {
        disable_file(&file.path)
    }
}

/// Reports a config without a `cniVersion`, for which DEL fails and leases leak.
fn check_has_cni_version(diagnosis: &mut Diagnosis<'_>, network: &ActiveNetwork) {
    if !network.config.effective_cni_version().is_empty() {
        return;
    }
    let evidence = format!(
        "{} has no \"cniVersion\", so DEL fails under libcni 1.0, and leases leak",
        network.path.display()
    );
    let remedy = if diagnosis.is_declared(&network.path) {
        sh!("cni-installer status").comment(
            "add \"cniVersion\" to the file that it names as the config's origin, and install that",
        )
    } else {
        let program = r#"!done && sub(/[{]/, "{\"cniVersion\": \"0.3.1\",") {done = 1} 1"#;
        rewrite_file(&network.path, sh!("awk {program}", program)).into()
    };
    diagnosis.add_finding(FindingCode::NoCniVersion, evidence, remedy);
}

fn config_view(file: &ConfigFile) -> ConfigView {
    let config = file.valid();
    ConfigView {
        name: file.name(),
        network: config.map(|config| config.name().into()),
        types: config
            .iter()
            .flat_map(|config| config.types())
            .map(str::to_owned)
            .collect(),
        error: file.why_not_valid(),
    }
}
