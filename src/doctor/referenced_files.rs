//! Checks the files that a config names: a kubeconfig, or the config that Multus hands pods on to.

use std::path::Path;
use std::rc::Rc;

use serde_json::Value;

use super::context::{ActiveNetwork, Diagnosis};
use super::finding::FindingCode;
use super::remedy::{disable_file, install, sh};
use crate::cni::{Multus, MultusTarget, field};
use crate::node::{ConfigFile, places_on_node};
use crate::sys::{base_name, is_config_name};

/// Reports each file that the network's config names and that does not exist. `files` are all the
/// configs in the conf dir.
pub fn check_referenced_files(
    diagnosis: &mut Diagnosis<'_>,
    network: &ActiveNetwork,
    files: &[Rc<ConfigFile>],
) {
    for entry in &network.config.plugins {
        let nested =
            field(entry, "kubernetes").and_then(|kubernetes| field(kubernetes, "kubeconfig"));
        let kubeconfig = field(entry, "kubeconfig")
            .or(nested)
            .and_then(Value::as_str)
            .map(Path::new);
        if let Some(path) =
            kubeconfig.filter(|path| path.is_absolute() && is_surely_missing(diagnosis, path))
        {
            report_missing_file(diagnosis, network, path, files);
        }
    }

    let is_missing_config =
        |path: &Path| is_config_name(&base_name(path)) && is_surely_missing(diagnosis, path);
    if let Some(MultusTarget::Path(path)) =
        Multus::of(&network.config).map(|multus| multus.target())
        && is_missing_config(path)
    {
        report_missing_file(diagnosis, network, path, files);
    }
}

/// Returns true if `path` is absent from every place on the node that it may stand for. A place
/// that cannot be read gives false. The watcher can be sure only of paths in the conf dir.
fn is_surely_missing(diagnosis: &Diagnosis<'_>, path: &Path) -> bool {
    let places = places_on_node(path, &diagnosis.runtime.conf_dir);
    let is_in_sight = diagnosis.is_thorough()
        || places
            .iter()
            .any(|place| place.starts_with(&diagnosis.runtime.conf_dir));
    is_in_sight
        && places.iter().all(|place| {
            !diagnosis.exists(place) && diagnosis.snapshot.reads.stats.get(place).is_ok()
        })
}

/// Reports that the network's config names the missing file `named`. The remedy is `install` if the
/// file is a config of ours. Otherwise it disables a foreign config that has a valid successor, or
/// asks for a restart of the file's writer.
fn report_missing_file(
    diagnosis: &mut Diagnosis<'_>,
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
    let is_ours_gone = diagnosis.installed.is_some_and(|installed| {
        installed
            .configs()
            .any(|(path, _)| path.file_name() == named.file_name())
    });
    let remedy = if is_ours_gone {
        install().into()
    } else if has_successor && !diagnosis.is_declared(&network.path) {
        disable_file(&network.path)
            .comment("or restart the DaemonSet that wrote it, if that is still meant to run")
    } else {
        sh!("kubectl get daemonsets -A").comment(format!(
            "and restart the one that writes {}",
            named.display()
        ))
    };
    diagnosis.add_finding(FindingCode::MissingReference, evidence, remedy);
}
