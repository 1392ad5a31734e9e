//! The files that a config names: a kubeconfig, or the config that Multus hands pods on to.

use std::path::Path;
use std::rc::Rc;

use serde_json::Value;

use super::context::{ActiveNetwork, Diagnosis};
use super::finding::FindingCode;
use super::remedy::{disable, install, sh};
use crate::cni::{Multus, MultusTarget, field};
use crate::node::{ConfigFile, places_on_node};
use crate::sys::{base_name, is_config_name};

pub fn check(exam: &mut Diagnosis<'_>, network: &ActiveNetwork, files: &[Rc<ConfigFile>]) {
    for entry in &network.config.plugins {
        let nested =
            field(entry, "kubernetes").and_then(|kubernetes| field(kubernetes, "kubeconfig"));
        let kubeconfig = field(entry, "kubeconfig")
            .or(nested)
            .and_then(Value::as_str)
            .map(Path::new);
        if let Some(path) = kubeconfig.filter(|path| path.is_absolute() && is_gone(exam, path)) {
            find_missing(exam, network, path, files);
        }
    }

    if let Some(MultusTarget::Path(path)) =
        Multus::of(&network.config).map(|multus| multus.target())
        && is_config_name(&base_name(path))
        && is_gone(exam, path)
    {
        find_missing(exam, network, path, files);
    }
}

fn is_gone(exam: &Diagnosis<'_>, path: &Path) -> bool {
    let places = places_on_node(path, &exam.runtime.conf_dir);
    let is_in_sight = exam.is_full()
        || places
            .iter()
            .any(|place| place.starts_with(&exam.runtime.conf_dir));
    is_in_sight
        && places
            .iter()
            .all(|place| !exam.exists(place) && exam.node.reads.stats.get(place).is_ok())
}

fn find_missing(
    exam: &mut Diagnosis<'_>,
    network: &ActiveNetwork,
    named: &Path,
    files: &[Rc<ConfigFile>],
) {
    let evidence = format!(
        "{} names {}, which is not there, so every ADD fails",
        network.path.display(),
        named.display()
    );
    let has_successor = files
        .iter()
        .any(|file| file.path > network.path && file.valid().is_some());
    let is_ours_gone = exam.installed.is_some_and(|installed| {
        installed
            .configs()
            .any(|(path, _)| path.file_name() == named.file_name())
    });
    let remedy = if is_ours_gone {
        install().into()
    } else if has_successor && !exam.is_recorded(&network.path) {
        disable(&network.path)
            .comment("or restart the DaemonSet that wrote it, if that is still meant to run")
    } else {
        sh!("kubectl get daemonsets -A").comment(format!(
            "and restart the one that writes {}",
            named.display()
        ))
    };
    exam.find(FindingCode::MissingReference, evidence, remedy);
}
