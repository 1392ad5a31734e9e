//! The files that a config names: a kubeconfig, or the config that Multus hands pods on to.

use std::path::{Path, PathBuf};

use serde_json::Value;

use super::exam::{Exam, InUse};
use super::finding::Code;
use super::shell::{disable, quoted};
use crate::cni::config::field;
use crate::cni::multus::{Lead, Multus};
use crate::model::names::{base_name, is_config_name};
use crate::observe::configs::Reader;
use crate::snapshot::config_file::ConfigFile;

/// Returns the config that Multus really uses, if `network` is Multus's.
pub fn check(exam: &mut Exam<'_>, network: &InUse, files: &[ConfigFile]) -> Option<InUse> {
    if network.is_going {
        return None;
    }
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

    let mut others = files.iter().filter(|file| {
        file.valid()
            .is_some_and(|config| Multus::of(config).is_none())
    });
    let file = match Multus::of(&network.config)?.lead() {
        Lead::Copy(config) => {
            return Some(InUse {
                path: network.path.clone(),
                config,
                is_going: false,
            });
        }
        Lead::Name(name) => others
            .find(|file| file.valid().is_some_and(|config| config.name() == name))?
            .clone(),
        Lead::Path(path) if is_config_name(&base_name(path)) => {
            let Some(found) = on_node(exam, path)
                .into_iter()
                .find(|path| exam.exists(path))
            else {
                if is_gone(exam, path) {
                    find_missing(exam, network, path, files);
                }
                return None;
            };
            Reader::new(exam.node).foreign(&found).file
        }
        Lead::Path(_) | Lead::Unknown => others.next()?.clone(),
    };
    Some(InUse {
        config: file.valid()?.clone(),
        path: file.path,
        is_going: false,
    })
}

/// Where on the node a path may be that a container has mounted below `/host` or the like.
fn on_node(exam: &Exam<'_>, path: &Path) -> Vec<PathBuf> {
    let mut places = vec![path.to_path_buf()];
    places.extend(
        ["/host", "/hostroot"]
            .iter()
            .filter_map(|mount| Some(Path::new("/").join(path.strip_prefix(mount).ok()?))),
    );
    if path.starts_with("/host") && is_config_name(&base_name(path)) {
        places.push(exam.runtime.conf_dir.join(base_name(path)));
    }
    places
}

fn is_gone(exam: &Exam<'_>, path: &Path) -> bool {
    let places = on_node(exam, path);
    let is_in_sight = exam.is_full()
        || places
            .iter()
            .any(|place| place.starts_with(&exam.runtime.conf_dir));
    is_in_sight
        && places
            .iter()
            .all(|place| matches!(exam.root.follow(place).try_exists(), Ok(false)))
}

fn find_missing(exam: &mut Exam<'_>, network: &InUse, named: &Path, files: &[ConfigFile]) {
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
        "cni-installer install".into()
    } else if has_successor && !exam.is_recorded(&network.path) {
        format!(
            "{}  # or restart the DaemonSet that wrote it, if that is still meant to run",
            disable(&network.path)
        )
    } else {
        format!(
            "kubectl get daemonsets -A  # and restart the one that writes {}",
            quoted(named)
        )
    };
    exam.find(Code::MissingReference, evidence, remedy);
}
