//! A config is published only after it has given a trial pod a network, and only if its bridge does
//! not clash with the node's links.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use super::draft::{Draft, Situation};
use super::questions::Trial;
use crate::analysis::survey::FileState;
use crate::cni::clash::Clash;
use crate::cni::config::NetworkConfig;
use crate::cni::multus::Multus;
use crate::cni::subnet::{self, DEFAULT_SUBNET_FILE};
use crate::error::{Error, Kind, Result};
use crate::model::generation::{Config, Generation};
use crate::model::names::base_name;
use crate::model::verdict::{TrialMode, VerdictKind};
use crate::model::warning::WarningKind;

/// Returns whether the plan alters a config or its plugins. `after` is what `--conflist-after`
/// names, also once that no longer holds anything up.
pub fn check(draft: &mut Draft<'_>, after: Option<&Path>) -> Result<bool> {
    let target = draft.target.clone();
    let altered: Vec<_> = target
        .configs()
        .filter(|(path, config)| is_altered(draft, path, config))
        .collect();
    if altered.is_empty() {
        return Ok(false);
    }
    if draft.given.answers.surroundings.is_none() {
        let known = target
            .configs()
            .map(|(_, config)| &*config.network)
            .chain(live_networks(&draft.given, &target));
        draft.questions.surroundings = Some(known.filter_map(subnet::path_of).collect());
    }

    for (path, config) in altered {
        if target.publishes() {
            check_clash(draft, path, &config.network)?;
        }
        if draft.given.trial != TrialMode::Off {
            check_trial(draft, path, config, after)?;
        }
    }
    Ok(true)
}

/// Whether the plan alters this config or a plugin that it needs. Putting drift right is no such
/// thing.
fn is_altered(draft: &Draft<'_>, path: &Path, config: &Config) -> bool {
    let Some(current) = draft.given.current() else {
        return true;
    };
    let is_new = |path: &Path| {
        let digest = |generation: &Generation| generation.files.get(path).map(|file| file.sha256);
        let is_kept = draft
            .survey
            .files
            .get(path)
            .is_some_and(|file| file.state == FileState::Kept);
        let takes_over =
            current.shares(path) && !draft.target.shares(path) && draft.step_at(path).is_some();
        takes_over
            || (!is_kept && digest(&draft.target).is_some_and(|new| Some(new) != digest(current)))
    };
    // A config that was forced through its trial while it waited is not stopped when its time
    // comes.
    let was_forced = current
        .trial
        .as_ref()
        .is_some_and(|verdict| verdict.kind == VerdictKind::Failed);
    let is_published_now = draft.is_first_publication() && !was_forced;
    is_published_now
        || is_new(path)
        || config
            .network
            .needs()
            .iter()
            .any(|need| is_new(&draft.target.bin_dir.join(&need.name)))
}

/// The recorded configs, and the one that the runtime uses now, whoever wrote it.
fn live_networks<'a>(given: &Situation<'a>, target: &Generation) -> Vec<&'a NetworkConfig> {
    let in_conf_dir = given
        .seen
        .configs
        .values()
        .filter(|file| file.path.parent() == Some(&target.conf_dir));
    let first = in_conf_dir
        .filter_map(|file| file.valid())
        .find(|config| Multus::of(config).is_none());
    let recorded = given
        .current()
        .filter(|current| current.publishes())
        .into_iter()
        .flat_map(Generation::configs);
    recorded
        .map(|(_, config)| &*config.network)
        .chain(first)
        .collect()
}

/// A clash of one of the target's configs that the node does not have already.
pub fn new_clash(given: &Situation<'_>, target: &Generation) -> Option<Clash> {
    let surroundings = given.answers.surroundings.as_ref()?;
    let mut clashes = target
        .configs()
        .filter_map(|(_, config)| surroundings.clash(&config.network));
    clashes.find(|clash| !is_live(given, target, clash))
}

fn is_live(given: &Situation<'_>, target: &Generation, clash: &Clash) -> bool {
    let clash_of = |config| given.answers.surroundings.as_ref()?.clash(config);
    live_networks(given, target)
        .into_iter()
        .any(|live| clash_of(live).as_ref() == Some(clash))
}

fn check_clash(draft: &mut Draft<'_>, path: &Path, network: &NetworkConfig) -> Result<()> {
    let Some(clash) = draft
        .given
        .answers
        .surroundings
        .as_ref()
        .and_then(|it| it.clash(network))
    else {
        return Ok(());
    };
    if is_live(&draft.given, &draft.target, &clash) {
        let message =
            format!("{clash}; that is so for the config in use too, and `doctor` has the remedy");
        draft.warn(WarningKind::NetworkInUse, message);
        return Ok(());
    }
    let message = format!(
        "{} clashes with the node's network: {clash}",
        base_name(path)
    );
    draft.object(
        Error::new(Kind::NetworkInUse, message)
            .remedy(remedy_for(&clash))
            .bypass("pass --force"),
    )
}

pub fn remedy_for(clash: &Clash) -> String {
    let obstacle = clash.obstacle();
    match clash {
        Clash::NotABridge { .. } => "give the config's bridge another name".into(),
        _ if !clash.is_obstacle_vital() => {
            format!("correct the config, or drain the node and run `ip link delete {obstacle}`")
        }
        Clash::OtherAddress { .. } => {
            format!("{obstacle} carries more than pods, so give the config another bridge")
        }
        Clash::ServedByOther { .. } => {
            format!("{obstacle} carries more than pods, so give the config another subnet")
        }
    }
}

fn check_trial(
    draft: &mut Draft<'_>,
    path: &Path,
    config: &Config,
    after: Option<&Path>,
) -> Result<()> {
    let mut programs = BTreeMap::new();
    for need in config.network.needs() {
        programs.extend(
            draft
                .future(&need.name)?
                .map(|program| (need.name, program)),
        );
    }
    let flanneld_writes = flanneld_writes(draft, config, after);
    let trial = Trial {
        path: path.into(),
        sha256: draft.target.files[path].sha256,
        programs,
        flanneld_writes,
    };
    let Some(verdict) = draft.given.answers.verdicts.get(&trial).cloned() else {
        draft.questions.trials.insert(trial);
        return Ok(());
    };

    let (name, reason) = (base_name(path), verdict.reason());
    let not_tried = format!("{name} was not tried on a pod: {reason}");
    match verdict.kind {
        VerdictKind::Passed => {}
        VerdictKind::Failed => draft.object(
            Error::new(
                Kind::TrialFailed,
                format!("{name} gave a trial pod no network: {reason}"),
            )
            .remedy(format!("correct {}", config.origin))
            .bypass("pass --force to publish it all the same"),
        )?,
        VerdictKind::NotTried if draft.given.trial == TrialMode::Require => {
            draft.object(
                Error::new(Kind::NotTried, not_tried)
                    .remedy("run where it can be tried, or use --trial auto"),
            )?;
        }
        VerdictKind::NotTried => draft.warn(WarningKind::NotTried, not_tried),
    }
    draft.verdict = Some(
        draft
            .verdict
            .take()
            .map_or(verdict.clone(), |earlier| earlier.and(verdict)),
    );
    Ok(())
}

/// After a reboot there is no subnet file yet, and a mistyped name for it must still be caught.
fn flanneld_writes(draft: &Draft<'_>, config: &Config, after: Option<&Path>) -> Option<PathBuf> {
    let named = subnet::path_of(&config.network)?;
    if let Some(after) =
        after.filter(|after| *after == named || *after == Path::new(DEFAULT_SUBNET_FILE))
    {
        return Some(after.into());
    }
    let in_use: BTreeSet<PathBuf> = live_networks(&draft.given, &draft.target)
        .into_iter()
        .filter_map(subnet::path_of)
        .collect();
    if in_use.contains(&named) || !config.is_conflist {
        Some(named)
    } else {
        in_use.into_iter().next()
    }
}
