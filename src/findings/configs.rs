//! Which configs the runtime loads, and what is wrong with those files.

use super::exam::{Exam, InUse};
use super::finding::{Code, Severity};
use super::report::{Choice, ConfigView};
use super::shell::{FLANNELD_LOGS, disable, quoted, rewrite};
use super::{order, pods, references};
use crate::analysis::selection;
use crate::cni::config::{Fault, NetworkConfig};
use crate::model::generation::Generation;
use crate::observe::configs;
use crate::observe::runtime::{CONTAINERD, CRI_O, Runtime};
use crate::snapshot::config_file::{ConfigFile, Reading};

/// Returns the configs that new pods get, or are meant to get.
pub fn check(exam: &mut Exam<'_>) -> Vec<InUse> {
    let conf_dir = exam.runtime.conf_dir.clone();
    let Some(files) = exam.readable("the configs", configs::load_order(exam.node, &conf_dir))
    else {
        return Vec::new();
    };
    exam.report.configs = files.iter().map(view).collect();
    if let Some(file) = files
        .iter()
        .find(|file| matches!(file.reading, Reading::Unreadable(_)))
    {
        exam.skipped(format!(
            "the configs and their plugins: {} may not be read; run as root",
            file.path.display()
        ));
        return Vec::new();
    }
    exam.examined("the configs");

    let mut in_use: Vec<&ConfigFile> = if exam.picks_by_name {
        by_name(exam, &files)
    } else {
        by_order(exam, &files)
    };
    let meant = order::check(exam, &files);
    in_use.extend(
        meant
            .file
            .filter(|ours| in_use.iter().all(|file| file.path != ours.path)),
    );

    let is_further = |file: &&ConfigFile| {
        exam.is_recorded(&file.path) && in_use.iter().all(|other| other.path != file.path)
    };
    let further: Vec<&ConfigFile> = files.iter().filter(is_further).collect();

    let mut networks = Vec::new();
    for file in in_use.into_iter().chain(further) {
        let Some(config) = file.valid() else { continue };
        let config = if file.is_list() {
            with_subdirectory(exam, config)
        } else {
            config.clone()
        };
        let network = InUse {
            path: file.path.clone(),
            config,
            is_going: meant.going.contains(&file.path),
        };
        check_version(exam, &network);
        let followed = references::check(exam, &network, &files);
        networks.push(network);
        networks.extend(
            followed.filter(|followed| {
                meant.file.and_then(ConfigFile::valid) != Some(&followed.config)
            }),
        );
    }
    pods::check_networks(exam, &meant.networks);
    networks
}

fn by_name<'f>(exam: &mut Exam<'_>, files: &'f [ConfigFile]) -> Vec<&'f ConfigFile> {
    const MAX_CHECKED: usize = 32;
    for file in files {
        if let Reading::Invalid(reason) = &file.reading {
            let evidence = format!(
                "{} {reason}, so its network cannot be used",
                file.path.display()
            );
            exam.find(Code::BrokenConfig, evidence, repair_or_disable(exam, file));
        }
    }
    files.iter().take(MAX_CHECKED).collect()
}

fn by_order<'f>(exam: &mut Exam<'_>, files: &'f [ConfigFile]) -> Vec<&'f ConfigFile> {
    let mut loaded_here = Vec::new();
    let mut blocker = None;
    for name in [CONTAINERD, CRI_O] {
        let other = Runtime {
            name,
            max_configs: 1,
            default_network: None,
            ..exam.runtime.clone()
        };
        let runtime = if name == exam.runtime.name {
            &exam.runtime
        } else {
            &other
        };
        let loaded = selection::load(
            exam.node,
            runtime,
            files,
            exam.is_full() && name == exam.runtime.name,
        );
        let config = loaded.files.first().map(|file| file.name());
        exam.report.runtimes.push(Choice {
            name,
            config,
            reason: loaded.reason,
        });
        if name == exam.runtime.name {
            loaded_here = loaded.files;
            blocker = loaded.blocker;
        }
    }

    for file in files {
        let is_loaded = loaded_here
            .iter()
            .chain(&blocker)
            .any(|loaded| loaded.path == file.path);
        check_validity(exam, file, is_loaded);
    }
    if loaded_here.is_empty() && blocker.is_none() {
        find_no_config(exam, files);
    }
    // With the broken file out of the way, the first valid one is what pods will get.
    if loaded_here.iter().all(|file| file.valid().is_none()) {
        loaded_here.extend(files.iter().find(|file| file.valid().is_some()));
    }
    loaded_here
}

fn find_no_config(exam: &mut Exam<'_>, files: &[ConfigFile]) {
    let conf_dir = exam.runtime.conf_dir.display().to_string();
    if !exam.is_full() && !exam.exists(&conf_dir) {
        return exam.skipped(format!("the configs, since {conf_dir} is not there"));
    }
    let mut evidence = match exam
        .report
        .runtimes
        .iter()
        .find(|choice| choice.name == exam.runtime.name)
    {
        Some(choice) if !files.is_empty() => {
            format!("{} loads no config: {}", choice.name, choice.reason)
        }
        _ => format!("{conf_dir} holds no .conf, .conflist or .json file, so the node is NotReady"),
    };

    let has_kubelet = exam.is_runtime_found || exam.exists("/var/lib/kubelet");
    let remedy = match exam.installed {
        Some(Generation {
            unfilled: Some(unfilled),
            ..
        }) => {
            evidence += &format!("; ours waits for {}", unfilled.vars_file.display());
            format!(
                "ls -l {}  # start what writes it, then run `install` with the node's settings",
                quoted(&unfilled.vars_file)
            )
        }
        Some(installed) if !installed.has_configs() && !has_kubelet => {
            return exam.note(
                Code::NoConfig,
                format!("{conf_dir} holds no config, which only a kubelet's runtime needs"),
            );
        }
        Some(installed) if !installed.has_configs() => {
            "kubectl get daemonsets -A  # start the one that writes your network's config".into()
        }
        Some(installed) => match installed
            .waits_for
            .as_ref()
            .filter(|file| !exam.node.has_content(file))
        {
            Some(file) => {
                evidence += &format!("; ours waits for {}", file.display());
                format!("{FLANNELD_LOGS}  # flanneld writes the file once it runs")
            }
            None => "cni-installer install".into(),
        },
        None => {
            "cni-installer install  # for flannel; else start your network's own DaemonSet".into()
        }
    };
    exam.find(Code::NoConfig, evidence, remedy);
}

fn check_validity(exam: &mut Exam<'_>, file: &ConfigFile, is_loaded: bool) {
    let Reading::Invalid(reason) = &file.reading else {
        return;
    };
    let evidence = format!("{} {reason}", file.path.display());

    if *reason == Fault::ListUnderConfName {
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
            format!("mv {} {}", quoted(&file.path), quoted(renamed))
        };
        exam.find(Code::ListUnderConfName, evidence, remedy);
        if let (Some(finding), false) = (exam.report.findings.last_mut(), is_loaded) {
            finding.severity = Severity::Warning;
        }
    } else if is_loaded && matches!(reason, Fault::BadName(_)) {
        exam.find(
            Code::BrokenConfig,
            format!("{evidence}; it is loaded, and fails every pod"),
            repair_or_disable(exam, file),
        );
    } else if is_loaded && exam.runtime.name == CONTAINERD {
        exam.find(
            Code::BrokenConfig,
            format!("{evidence}; so containerd loads no network"),
            repair_or_disable(exam, file),
        );
    }
}

fn repair_or_disable(exam: &Exam<'_>, file: &ConfigFile) -> String {
    if exam.is_recorded(&file.path) {
        "cni-installer install".into()
    } else {
        disable(&file.path)
    }
}

fn check_version(exam: &mut Exam<'_>, network: &InUse) {
    if network.is_going || !network.config.called_with().is_empty() {
        return;
    }
    let evidence = format!(
        "{} has no \"cniVersion\", so DEL fails under libcni 1.0, and leases leak",
        network.path.display()
    );
    let remedy = if exam.is_recorded(&network.path) {
        "cni-installer status  # add \"cniVersion\" to the file that it names as the config's origin, and install that"
            .into()
    } else {
        rewrite(
            &network.path,
            r#"awk '!done && sub(/[{]/, "{\"cniVersion\": \"0.3.1\",") {done = 1} 1'"#,
        )
    };
    exam.find(Code::NoCniVersion, evidence, remedy);
}

/// The chain with what libcni 1.3 appends from `<conf dir>/<network name>/`.
fn with_subdirectory(exam: &mut Exam<'_>, config: &NetworkConfig) -> NetworkConfig {
    let mut whole = config.clone();
    let appended = configs::appended(exam.node, &exam.runtime.conf_dir, config);
    for (path, plugin) in exam
        .readable("the network's subdirectory", appended)
        .unwrap_or_default()
    {
        match plugin {
            // A list with no plugins of its own has been read with these already.
            Ok(plugin) if config.plugins.contains(&plugin) => {}
            Ok(plugin) => whole.plugins.push(plugin),
            Err(reason) => {
                let evidence = format!(
                    "{} {reason}, which fails the config in libcni 1.3 and later",
                    path.display()
                );
                exam.find(Code::BrokenSubdirectory, evidence, disable(&path));
            }
        }
    }
    whole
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
