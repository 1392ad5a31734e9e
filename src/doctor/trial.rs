//! A trial of the live config, which catches what no other check knows to look for.

use std::collections::BTreeMap;

use super::context::{ActiveNetwork, Diagnosis};
use super::finding::FindingCode;
use super::remedy::{Remedy, disable, install, sh};
use crate::cni::Multus;
use crate::state::{DeclaredConfig, Generation, VerdictKind};
use crate::sys::{base_name, parent};
use crate::trial::{self, TrialCandidate};

pub fn check(exam: &mut Diagnosis<'_>, networks: &[ActiveNetwork]) {
    // An answer that is yet to come may bring a finding that makes the trial pointless.
    if exam.node.programs.versions.is_asked() || exam.node.programs.containerd_release.is_asked() {
        return exam.skipped("a trial pod, since its plugins keep changing");
    }
    if exam
        .report
        .findings
        .iter()
        .any(|finding| finding.code.fails_the_trial())
    {
        return exam.skipped("a trial pod, which would only fail for a finding above");
    }
    for network in networks
        .iter()
        .filter(|network| !network.is_going && Multus::of(&network.config).is_none())
    {
        try_one(exam, network);
    }
}

fn try_one(exam: &mut Diagnosis<'_>, network: &ActiveNetwork) {
    let mut programs = BTreeMap::new();
    for need in network.config.needs() {
        if let Ok(Some(program)) = exam.analysis.plugin(&need.name) {
            programs.insert(need.name, program);
        }
    }
    let rules = exam
        .installed
        .map(|installed| installed.rules.clone())
        .unwrap_or_default();
    let trial = trial::describe_trial(TrialCandidate {
        snapshot: exam.node,
        runtime: exam.runtime,
        config: &network.config,
        is_conflist: !exam.runtime.picks_by_name
            && recorded(exam, network).is_none_or(|config| config.is_conflist),
        keep_chained: &rules.keep_chained,
        programs,
        flanneld_writes: None,
    });
    let verdict = trial.and_then(|trial| exam.probes.trials.verdicts.get(&trial));
    let Some(verdict) = exam.readable("a trial pod", verdict) else {
        return;
    };

    let name = base_name(&network.path);
    match verdict.kind {
        VerdictKind::NotTried => {
            return exam.skipped(format!("a trial pod on {name}: {}", verdict.reason()));
        }
        VerdictKind::Passed if !verdict.remarks.is_empty() => {
            exam.skipped(format!("in the trial: {}", verdict.remarks.join(", ")))
        }
        VerdictKind::Passed => {}
        VerdictKind::Failed => {
            let evidence = format!(
                "{} gives a trial pod no network: {}",
                network.path.display(),
                verdict.reason()
            );
            exam.find(FindingCode::TrialFailed, evidence, remedy(exam, network));
        }
    }
    exam.examined("a trial pod");
}

fn recorded<'a>(exam: &Diagnosis<'a>, network: &ActiveNetwork) -> Option<&'a DeclaredConfig> {
    exam.installed?.files.get(&network.path)?.config()
}

fn remedy(exam: &Diagnosis<'_>, network: &ActiveNetwork) -> Remedy {
    let drop_ins = exam.drop_ins_of(network);
    let Some(first) = drop_ins.first() else {
        return remedy_for_file(exam, network);
    };
    let number = (network.config.plugins.len() + 1).saturating_sub(drop_ins.len());
    remedy_for_file(exam, network).and_comment(&format!(
        "but from entry {number} on, correct the drop-ins in {} instead",
        parent(first).display()
    ))
}

fn remedy_for_file(exam: &Diagnosis<'_>, network: &ActiveNetwork) -> Remedy {
    let previous = exam
        .node
        .stored
        .record
        .as_ref()
        .and_then(|it| it.previous.as_ref());
    let can_roll_back = previous.is_some_and(Generation::publishes);
    let has_twin = exam
        .report
        .configs
        .iter()
        .filter(|config| config.network.as_deref() == Some(network.config.name()))
        .count()
        > 1;
    match recorded(exam, network) {
        Some(config) if !network.config.plugins.starts_with(&config.network.plugins) => {
            install().into()
        }
        Some(_) if can_roll_back => {
            sh!("cni-installer rollback").comment("and correct the settings, or they will return")
        }
        Some(config) => sh!("cni-installer status")
            .comment(format!("correct {}, and install it again", config.origin)),
        None if has_twin => {
            disable(&network.path).comment("the next config is for the same network")
        }
        None => sh!("cat {path}", path = network.path).comment("correct it where it comes from"),
    }
}
