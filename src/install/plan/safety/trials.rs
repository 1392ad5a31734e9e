//! Describes the trials that a change calls for.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use super::Comparison;
use super::networks::NetworkChange;
use crate::cni::{self, DEFAULT_SUBNET_FILE, Masks, NetworkConfig};
use crate::node::{Analysis, PodGroup};
use crate::settings::TrialMode;
use crate::sys::{Digest, Result};
use crate::trial::{self, StoredAs, Trial, TrialCandidate, TrialFiles, TrialQuestion};

/// A config with the plugins that it finds on one side of the change.
#[derive(Clone, Copy)]
pub struct TrialSide<'a> {
    pub analysis: &'a Analysis,
    pub bin_dirs: &'a [PathBuf],
    pub config: &'a NetworkConfig,
}

/// What the sides of one trial have in common.
struct PodSettings<'a> {
    is_conflist: bool,
    asks_for_host_port: bool,
    flanneld_writes: Option<&'a Path>,
}

impl Comparison<'_> {
    pub fn runs_trials(&self) -> bool {
        self.runs_plugins && self.plan.input.trial != TrialMode::Off
    }
}

/// Describes the trial of a new pod with the `new` files, to be compared with the `present` ones.
pub fn of_new_pod(
    comparison: &Comparison<'_>,
    network: &NetworkChange<'_>,
    new: TrialSide<'_>,
    present: Option<TrialSide<'_>>,
    foreseen_losses: Vec<String>,
) -> Result<Trial> {
    let is_conflist = network
        .declared
        .map_or(network.is_for_every_pod, |config| config.is_conflist);
    let subnet_file = expected_subnet_file(comparison, new.config, is_conflist)?;
    let pod = PodSettings {
        is_conflist,
        asks_for_host_port: true,
        flanneld_writes: subnet_file.as_deref(),
    };
    let present = present.map(|present| describe(comparison, present, &pod));
    let config = match network.declared {
        Some(config) => Digest::of(config.text.as_bytes()),
        None => digest_of(new.config),
    };
    let role = if is_conflist { "" } else { " network" };
    let question = TrialQuestion::NewPod {
        present: present.transpose()?,
        foreseen_losses,
        is_first_network: network.before.is_none(),
    };
    let files = describe(comparison, new, &pod)?;
    Ok(with_stored_verdict(
        comparison,
        files,
        question,
        format!("{config}{role}"),
    ))
}

/// Describes the hand-over of a pod like `pods`, which was `made_with` some files, to the `new`
/// ones. The `present` files would delete it now.
pub fn of_handover(
    comparison: &Comparison<'_>,
    pods: &PodGroup,
    made_with: TrialSide<'_>,
    present: TrialSide<'_>,
    new: TrialSide<'_>,
) -> Result<Trial> {
    let subnet_file = cni::subnet_file_path(made_with.config);
    let pod = PodSettings {
        is_conflist: false,
        asks_for_host_port: pods.has_host_port,
        flanneld_writes: subnet_file.as_deref(),
    };
    let question = TrialQuestion::Handover {
        added_with: Box::new(describe(comparison, made_with, &pod)?),
        present: describe(comparison, present, &pod)?,
    };
    let [from, now, to] = [made_with, present, new].map(|side| digest_of(side.config));
    let subject = format!("{from} {now} {to} {}", pods.has_host_port);
    let files = describe(comparison, new, &pod)?;
    Ok(with_stored_verdict(comparison, files, question, subject))
}

fn digest_of(config: &NetworkConfig) -> Digest {
    Digest::of(config.render().as_bytes())
}

fn describe(
    comparison: &Comparison<'_>,
    side: TrialSide<'_>,
    pod: &PodSettings<'_>,
) -> Result<TrialFiles> {
    trial::describe_trial(&TrialCandidate {
        snapshot: &side.analysis.snapshot,
        runtime: side.analysis.runtime()?,
        bin_dirs: side.bin_dirs,
        config: side.config,
        is_conflist: pod.is_conflist,
        asks_for_host_port: pod.asks_for_host_port,
        keep_chained: &comparison.plan.target.rules.keep_chained,
        flanneld_writes: pod.flanneld_writes,
    })
}

/// Returns the trial of `files`, with a verdict that the state dir keeps under `subject`.
fn with_stored_verdict(
    comparison: &Comparison<'_>,
    files: TrialFiles,
    question: TrialQuestion,
    subject: String,
) -> Trial {
    let target = &comparison.plan.target;
    let mut guarded = BTreeSet::new();
    for (name, program) in &files.programs {
        if target.files.contains_key(&program.path) && !target.accepts_other_copy(&program.path) {
            guarded.insert(name.clone());
        }
    }
    let mut masks = Masks::default();
    for generation in comparison.plan.input.current().into_iter().chain([target]) {
        generation.add_masks(&mut masks);
    }
    Trial {
        files,
        question,
        stored_as: Some(StoredAs { subject, guarded }),
        masks,
    }
}

/// Returns the path at which flanneld is expected to write its subnet file, or `None` if that is
/// unknown or the config reads no such file. After a reboot the file is not there yet, and the
/// trial must still catch a mistyped name for it.
///
/// 1. The awaited file counts if it is the one that the config names, or flannel's default.
/// 2. Otherwise the config's own path counts, if a network in use names it too or the config is a
///    further network.
/// 3. Otherwise the path that a network in use names counts.
fn expected_subnet_file(
    comparison: &Comparison<'_>,
    config: &NetworkConfig,
    is_conflist: bool,
) -> Result<Option<PathBuf>> {
    let Some(named) = cni::subnet_file_path(config) else {
        return Ok(None);
    };
    let is_subnet_file = |file: &&Path| *file == named || *file == Path::new(DEFAULT_SUBNET_FILE);
    if let Some(file) = comparison.awaited.filter(is_subnet_file) {
        return Ok(Some(file.into()));
    }
    let networks = comparison.before.networks_in_use()?;
    let in_use: BTreeSet<PathBuf> = networks
        .iter()
        .filter_map(|network| cni::subnet_file_path(network))
        .collect();
    if in_use.contains(&named) || !is_conflist {
        Ok(Some(named))
    } else {
        Ok(in_use.into_iter().next())
    }
}
