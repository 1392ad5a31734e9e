//! Runs the live configs on a throwaway pod, which catches what no other check knows to look for.

use super::context::{ActiveNetwork, Diagnosis};
use super::finding::FindingCode;
use super::remedy::{Remedy, disable_file, install, sh};
use crate::cni::{Multus, NetworkConfig, interfaces};
use crate::state::{DeclaredConfig, Generation, VerdictKind};
use crate::sys::{base_name, parent};
use crate::trial::{self, Trial, TrialCandidate};

/// Runs a trial of each network that stays in use, except Multus's own. No trial runs if an earlier
/// finding would fail it anyway.
pub fn check_with_trial_pods(diagnosis: &mut Diagnosis<'_>, networks: &[ActiveNetwork]) {
    // A plugin or the runtime has yet to be asked for its version, and the answer may bring a
    // finding that makes the trial pointless.
    if diagnosis.snapshot.programs.versions.is_asked()
        || diagnosis.snapshot.programs.runtime_releases.is_asked()
    {
        return diagnosis.mark_not_checked("a trial pod, since its plugins keep changing");
    }
    if diagnosis
        .report
        .findings
        .iter()
        .any(|finding| finding.code.would_fail_trial())
    {
        return diagnosis
            .mark_not_checked("a trial pod, which would only fail for a finding above");
    }
    for network in networks
        .iter()
        .filter(|network| !network.is_displaced && Multus::of(&network.config).is_none())
    {
        try_network(diagnosis, network);
    }
}

/// Asks for a trial of one network, and reports a failure, or what the trial could not cover.
fn try_network(diagnosis: &mut Diagnosis<'_>, network: &ActiveNetwork) {
    let rules = diagnosis
        .installed
        .map(|installed| installed.rules.clone())
        .unwrap_or_default();
    let files = trial::describe_trial(&TrialCandidate {
        snapshot: diagnosis.snapshot,
        runtime: diagnosis.runtime,
        config: &network.config,
        is_conflist: !diagnosis.runtime.picks_by_name
            && declared_config(diagnosis, network).is_none_or(|config| config.is_conflist),
        keep_chained: &rules.keep_chained,
        bin_dirs: &diagnosis.runtime.bin_dirs,
        asks_for_host_port: true,
        flanneld_writes: None,
    });
    let verdict = files.map(Trial::of_new_pod).and_then(|mut trial| {
        if let Some(installed) = diagnosis.installed {
            installed.add_masks(&mut trial.masks);
        }
        diagnosis.probes.trials.verdicts.get(&trial)
    });
    let Some(verdict) = diagnosis.ok_or_not_checked("a trial pod", verdict) else {
        return;
    };

    let name = base_name(&network.path);
    match verdict.kind {
        VerdictKind::NotTried => {
            return diagnosis
                .mark_not_checked(format!("a trial pod on {name}: {}", verdict.reason()));
        }
        VerdictKind::Passed if !verdict.remarks.is_empty() => {
            diagnosis.mark_not_checked(format!("in the trial: {}", verdict.remarks.join(", ")))
        }
        VerdictKind::Passed => {}
        VerdictKind::Failed => {
            let evidence = format!(
                "{} gives a trial pod no network: {}",
                network.path.display(),
                verdict.reason()
            );
            diagnosis.add_finding(
                FindingCode::TrialFailed,
                evidence,
                failed_trial_remedy(diagnosis, network),
            );
        }
    }
    diagnosis.mark_checked("a trial pod");
}

/// Returns the config that our record declares at the network's path, if there is one.
fn declared_config<'a>(
    diagnosis: &Diagnosis<'a>,
    network: &ActiveNetwork,
) -> Option<&'a DeclaredConfig> {
    diagnosis.installed?.files.get(&network.path)?.config()
}

/// Returns the remedy for a failed trial, and says which entries of the chain come from drop-ins.
fn failed_trial_remedy(diagnosis: &Diagnosis<'_>, network: &ActiveNetwork) -> Remedy {
    let drop_ins = diagnosis.drop_ins_of(network);
    let Some(first) = drop_ins.first() else {
        return remedy_for_file(diagnosis, network);
    };
    let number = (network.config.plugins.len() + 1).saturating_sub(drop_ins.len());
    remedy_for_file(diagnosis, network).and_comment(&format!(
        "but from entry {number} on, correct the drop-ins in {} instead",
        parent(first).display()
    ))
}

/// Returns the name of a link that `config` needs on the node, and that is not there.
fn missing_link(diagnosis: &Diagnosis<'_>, config: &NetworkConfig) -> Option<String> {
    let live = diagnosis.snapshot.network().ok()?.ok()?;
    let entries = interfaces(config, None);
    let on_node = entries
        .iter()
        .filter(|entry| !entry.is_on("linkInContainer"));
    let mut masters = on_node.filter_map(|entry| entry.text("master"));
    masters
        .find(|name| !name.is_empty() && live.link(name).is_none())
        .map(String::from)
}

/// Returns the remedy for a config file that fails its trial. A config of ours is repaired if it
/// was altered, and otherwise rolled back or corrected at its origin. A foreign config is disabled
/// if another one has the same network, and otherwise left for the operator to correct.
fn remedy_for_file(diagnosis: &Diagnosis<'_>, network: &ActiveNetwork) -> Remedy {
    let previous = diagnosis
        .snapshot
        .stored
        .record
        .as_ref()
        .and_then(|record| record.previous.as_ref());
    let earlier = previous.and_then(|previous| previous.files.get(&network.path)?.config());
    let fails_too =
        earlier.is_some_and(|config| missing_link(diagnosis, &config.network).is_some());
    let can_roll_back = previous.is_some_and(Generation::has_published_configs) && !fails_too;
    if let Some(link) = missing_link(diagnosis, &network.config) {
        return sh!("ip -br link").comment(format!(
            "only a person can bring back the link {link}, which the config names and the node lacks, or name another there"
        ));
    }
    let has_twin = diagnosis
        .report
        .configs
        .iter()
        .filter(|config| config.network.as_deref() == Some(network.config.name()))
        .count()
        > 1;
    match declared_config(diagnosis, network) {
        Some(config) if !network.config.plugins.starts_with(&config.network.plugins) => {
            install().into()
        }
        Some(_) if can_roll_back => {
            sh!("cni-installer rollback").comment("and correct the settings, or they will return")
        }
        Some(config) => sh!("cni-installer status")
            .comment(format!("correct {}, and install it again", config.origin)),
        None if has_twin => {
            disable_file(&network.path).comment("the next config is for the same network")
        }
        None => sh!("cat {path}", path = network.path).comment("correct it where it comes from"),
    }
}
