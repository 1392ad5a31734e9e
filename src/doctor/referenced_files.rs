//! Reports a missing file that a config names, such as a kubeconfig or the config that Multus hands
//! pods on to.

use std::path::Path;

use super::context::{ActiveNetwork, Diagnosis};
use super::finding::FindingCode;
use super::remedy::{disable_file, install, sh};
use crate::node::ChainProblem;

/// Reports that the network's config names the missing file `named`. The remedy is `install` if the
/// file is a config of ours. Otherwise it disables a foreign config that has a valid successor, or
/// asks for a restart of the file's writer.
pub fn report_missing_file(
    diagnosis: &mut Diagnosis<'_>,
    network: &ActiveNetwork,
    problem: &ChainProblem,
    named: &Path,
) {
    let evidence = format!(
        "{} names {}, which is not there, so every ADD fails",
        network.path.display(),
        named.display()
    );
    let has_successor = diagnosis.analysis.loaded_configs().is_ok_and(|loaded| {
        let mut files = loaded.files.iter();
        files.any(|file| file.path > network.path && file.valid().is_some())
    });
    let is_ours_gone = diagnosis.installed.is_some_and(|installed| {
        installed
            .configs()
            .any(|(path, _)| path.file_name() == named.file_name())
    });
    let remedy = if is_ours_gone {
        install().into()
    } else if matches!(problem, ChainProblem::ResolvConfMissing(_)) {
        sh!("cat {path}", path = network.path)
            .comment("correct \"resolvConf\" where this file comes from")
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
