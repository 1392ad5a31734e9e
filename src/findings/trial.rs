//! A trial of the live config, which catches what no other check knows to look for.

use std::collections::BTreeMap;

use super::exam::{Exam, InUse};
use super::finding::Code;
use super::shell::{disable, quoted};
use crate::cni::multus::Multus;
use crate::cni::subnet;
use crate::model::generation::Config;
use crate::model::names::base_name;
use crate::model::verdict::VerdictKind;
use crate::observe::surroundings::Surroundings;
use crate::trial::{self, Candidate};

pub fn check(exam: &mut Exam<'_>, networks: &[InUse], can_roll_back: bool) {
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
        try_one(exam, network, can_roll_back);
    }
}

fn try_one(exam: &mut Exam<'_>, network: &InUse, can_roll_back: bool) {
    let subnet_paths = subnet::path_of(&network.config).into_iter().collect();
    let Some(surroundings) =
        exam.readable("a trial pod", Surroundings::read(exam.root, &subnet_paths))
    else {
        return;
    };
    let mut plugins = BTreeMap::new();
    for need in network.config.needs() {
        plugins.extend(
            exam.plugin_path(&need.name)
                .map(|path| (need.name, exam.root.follow(&path))),
        );
    }
    let tried = trial::run(&Candidate {
        root: exam.root,
        surroundings: &surroundings,
        config: &network.config,
        is_conflist: !exam.picks_by_name
            && recorded(exam, network).is_none_or(|config| config.is_conflist),
        keep_chained: &exam
            .installed
            .map(|installed| installed.rules.keep_chained.clone())
            .unwrap_or_default(),
        plugins: &plugins,
        flanneld_writes: None,
    });
    let Some(verdict) = exam.readable("a trial pod", tried) else {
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
            exam.find(
                Code::TrialFailed,
                evidence,
                remedy(exam, network, can_roll_back),
            );
        }
    }
    exam.examined("a trial pod");
}

fn recorded<'a>(exam: &Exam<'a>, network: &InUse) -> Option<&'a Config> {
    exam.installed?.files.get(&network.path)?.config()
}

fn remedy(exam: &Exam<'_>, network: &InUse, can_roll_back: bool) -> String {
    let has_twin = exam
        .report
        .configs
        .iter()
        .filter(|config| config.network.as_deref() == Some(network.config.name()))
        .count()
        > 1;
    match recorded(exam, network) {
        Some(config) if !network.config.plugins.starts_with(&config.network.plugins) => {
            "cni-installer install".into()
        }
        Some(_) if can_roll_back => {
            "cni-installer rollback  # and correct the settings, or they will return".into()
        }
        Some(config) => format!(
            "cni-installer status  # correct {}, and install it again",
            config.origin
        ),
        None if has_twin => format!(
            "{}  # the next config is for the same network",
            disable(&network.path)
        ),
        None => format!(
            "cat {}  # correct it where it comes from",
            quoted(&network.path)
        ),
    }
}
