//! Works out which network the node's pods are meant to join, and reports the configs that sort
//! ahead of it.

use std::path::{Path, PathBuf};
use std::rc::Rc;

use super::context::Diagnosis;
use super::finding::FindingCode;
use super::remedy::{Remedy, disable_file, sh};
use crate::cni::{self, FLANNEL, Multus, NetworkConfig};
use crate::node::{self, Classifier, ConfigClass, ConfigFile, ShadowKind};
use crate::state::Rules;
use crate::sys::base_name;

/// What the evidence says about the network that pods should join.
#[derive(Default)]
pub struct IntendedNetwork<'f> {
    /// The config that is meant to win, if that can be told.
    pub file: Option<&'f Rc<ConfigFile>>,
    /// The names of the networks that pods may rightly be on. If there are none, no pod is reported
    /// as being on the wrong network.
    pub networks: Vec<String>,
    /// The configs that a remedy takes out of use.
    pub displaced: Vec<PathBuf>,
}

/// Finds the config that is meant to win among `files`, and reports those that shadow it.
///
/// That config is our published conflist, or flannel's on a node without one. No config is meant to
/// win if the runtime does not choose it by the order of the files.
pub fn check_config_order<'f>(
    diagnosis: &mut Diagnosis<'_>,
    files: &'f [Rc<ConfigFile>],
) -> IntendedNetwork<'f> {
    if diagnosis.runtime.picks_by_name {
        return IntendedNetwork::default();
    }
    let recorded = diagnosis
        .installed
        .and_then(|installed| installed.published_conflist());
    let mut intended = IntendedNetwork {
        networks: recorded
            .iter()
            .map(|(_, config)| config.network.name().into())
            .collect(),
        ..IntendedNetwork::default()
    };
    intended.file = match recorded {
        Some((path, _)) => files
            .iter()
            .find(|file| file.name() == base_name(path) && file.valid().is_some()),
        None if diagnosis.runtime.default_network.is_some() => None,
        None => flannel_config_in_use(diagnosis, files),
    };
    if recorded.is_some_and(|(_, ours)| !node::is_chosen_by_order(diagnosis.runtime, &ours.network))
    {
        return IntendedNetwork::default();
    }

    match intended.file.and_then(|file| Some((file, file.valid()?))) {
        Some((file, config)) => {
            check_competing_configs(diagnosis, files, file, config, &mut intended)
        }
        // Our config is missing or broken. Pods on Multus's network are on ours too, once our
        // config is back.
        None if recorded.is_some() => {
            let fronts = files
                .iter()
                .filter_map(|file| file.valid())
                .filter(|config| Multus::of(config).is_some());
            intended
                .networks
                .splice(..0, fronts.map(|config| config.name().into()));
        }
        None => {}
    }
    intended
}

/// Returns flannel's config if it is the one meant to win on a node without a conflist of ours.
///
/// That takes a sign of life: a flannel config comes first, pods run on it, or flanneld has written
/// its subnet file and no other vendor's network is in use. An idle config only gets a note.
fn flannel_config_in_use<'f>(
    diagnosis: &mut Diagnosis<'_>,
    files: &'f [Rc<ConfigFile>],
) -> Option<&'f Rc<ConfigFile>> {
    let is_flannel_conflist = |file: &&Rc<ConfigFile>| {
        file.is_list()
            && file
                .valid()
                .is_some_and(|config| config.flannel().is_some())
    };
    let file = files
        .iter()
        .filter(is_flannel_conflist)
        .min_by_key(|file| !file.name().contains(FLANNEL))?;
    let (config, first) = (file.valid()?, files.iter().find_map(|file| file.valid())?);

    let has_subnet_file = cni::subnet_file_path(config).is_some_and(|path| diagnosis.exists(path));
    let shows_signs_of_life = first.flannel().is_some()
        || diagnosis.has_pods_on(config.name())
        || (has_subnet_file && !is_vendor_network_in_use(diagnosis, first));
    if shows_signs_of_life {
        return Some(file);
    }
    let text = format!(
        "{} is not in use, and flannel shows no sign of life; pods join {:?}",
        file.path.display(),
        first.name()
    );
    diagnosis.add_note(FindingCode::FallbackConfig, text);
    None
}

/// Returns true if `config` is another vendor's network, whose plugin is installed and which has
/// running pods. A runtime's sample config does not count.
fn is_vendor_network_in_use(diagnosis: &Diagnosis<'_>, config: &NetworkConfig) -> bool {
    let first = config.types().next().unwrap_or_default();
    cni::is_vendor_plugin(first)
        && Multus::of(config).is_none()
        && matches!(diagnosis.analysis.plugin(first), Ok(Some(_)))
        && diagnosis.has_pods_on(config.name())
}

/// Reports each foreign config that sorts ahead of `ours` and so takes its new pods. A node-local
/// config that sorts behind `ours` gets a note, since it takes over whenever `ours` is missing.
///
/// It also adds to `intended` the networks that stay in front of `ours`, and the configs that a
/// remedy takes out of use.
fn check_competing_configs(
    diagnosis: &mut Diagnosis<'_>,
    files: &[Rc<ConfigFile>],
    ours: &ConfigFile,
    config: &NetworkConfig,
    intended: &mut IntendedNetwork<'_>,
) {
    let classes = classify_competitors(diagnosis, files, ours, config);
    if intended.networks.is_empty() {
        intended.networks.push(config.name().into());
    }

    let mut is_behind_a_front = false;
    for (file, class) in files.iter().zip(classes) {
        let Some(other) = file.valid() else { continue };
        if diagnosis.is_declared(&file.path) || !diagnosis.analysis.stops_at(file, config) {
            continue;
        }
        let (path, name) = (file.path.display(), other.name());
        if file.path > ours.path && other.types().any(|name| matches!(name, "bridge" | "ptp")) {
            let text = format!(
                "{path} waits behind {}; whenever that is missing, pods join the node-local network {name:?}",
                ours.name()
            );
            diagnosis.add_note(FindingCode::FallbackConfig, text);
        }
        if file.path >= ours.path || is_behind_a_front {
            continue;
        }

        let evidence = format!(
            "{path} sorts ahead of {}, so new pods join its network {name:?}",
            ours.name()
        );
        match class {
            ConfigClass::Front => is_behind_a_front = true,
            ConfigClass::Shadowing(ShadowKind::MultusLeftOver) => {
                let evidence = format!("{evidence}; {}", ShadowKind::MultusLeftOver);
                diagnosis.add_finding(
                    FindingCode::ShadowedConfig,
                    evidence,
                    disable_file(&file.path),
                );
                intended.displaced.push(file.path.clone());
                continue;
            }
            ConfigClass::Shadowing(
                reason @ (ShadowKind::OutdatedMultus
                | ShadowKind::MultusUnderOldName
                | ShadowKind::OutdatedMesh),
            ) => {
                is_behind_a_front = true;
                diagnosis.add_finding(
                    FindingCode::ShadowedConfig,
                    format!("{evidence}; {reason}"),
                    restart_installer_remedy(reason, &file.path),
                );
            }
            _ if node::may_serve_other_containers(diagnosis.snapshot, name) => {
                let later = file
                    .path
                    .with_file_name(format!("{}-{}", ours.name(), file.name()));
                let remedy = sh!("mv -n {path} {later}", path = file.path, later)
                    .comment("containers outside Kubernetes use it, and find it under any name");
                diagnosis.add_finding(FindingCode::ShadowedConfig, evidence, remedy);
                intended.displaced.push(file.path.clone());
                continue;
            }
            _ if is_vendor_network_in_use(diagnosis, other) => {
                let remedy = sh!("cni-installer status").comment(format!(
                    "if {name:?} is not meant, remove it by its own manual, then recreate its pods"
                ));
                diagnosis.add_finding(FindingCode::ShadowedConfig, evidence, remedy);
            }
            _ => {
                diagnosis.add_finding(
                    FindingCode::ShadowedConfig,
                    evidence,
                    disable_file(&file.path),
                );
                intended.displaced.push(file.path.clone());
                continue;
            }
        }
        intended.networks.insert(0, name.into());
    }
}

/// Says for each of `files` how it relates to the `intended` config, such as by shadowing it. If we
/// did not install that config, the files are classified as if we had.
fn classify_competitors(
    diagnosis: &Diagnosis<'_>,
    files: &[Rc<ConfigFile>],
    intended: &ConfigFile,
    config: &NetworkConfig,
) -> Vec<ConfigClass> {
    if diagnosis.is_declared(&intended.path) {
        return diagnosis
            .analysis
            .classified_configs()
            .iter()
            .map(|(_, class)| *class)
            .collect();
    }
    let rules = Rules::default();
    let classifier = Classifier {
        snapshot: diagnosis.snapshot,
        name: &intended.name(),
        config: &cni::split_mesh_entries(config, None, &rules.keep_chained).0,
        rules: &rules,
        is_installed: &|name| diagnosis.analysis.is_installed(name),
        was_ours: &|_| false,
    };
    classifier.classify(files)
}

/// Returns the remedy for an outdated config of Multus or of a service mesh at `path`: restart the
/// DaemonSet that writes it.
fn restart_installer_remedy(shadow: ShadowKind, path: &Path) -> Remedy {
    let restart = sh!("kubectl -n kube-system rollout restart daemonset/kube-multus-ds");
    match shadow {
        ShadowKind::OutdatedMultus => restart.into(),
        // With --cleanup-config-on-exit, Multus has removed the file itself by then.
        ShadowKind::MultusUnderOldName => sh!(
            "{restart} && kubectl -n kube-system rollout status daemonset/kube-multus-ds && if [ -e {path} ]; then {set_aside}; fi",
            restart,
            path,
            set_aside = disable_file(path)
        )
        .into(),
        _ => sh!("kubectl get daemonsets -A").comment("and restart the mesh's CNI installer"),
    }
}
