//! A config is published only after it has given a trial pod a network, and only if its bridge does
//! not clash with the node's links.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::builder::PlanBuilder;
use super::regression;
use crate::cni::{self, DEFAULT_SUBNET_FILE, NetworkConfig};
use crate::install::drift::FileState;
use crate::node::{self, Analysis, Chain, ConfigContent, ConfigFile};
use crate::settings::TrialMode;
use crate::state::{DeclaredConfig, Generation, VerdictKind};
use crate::sys::{Error, ErrorKind, Result, WarningKind, base_name};
use crate::trial::{self, DeclaredTrial, Trial, TrialCandidate};

/// Returns whether the plan alters a config or its plugins. `awaited` is what `--conflist-after`
/// names, also once that no longer holds anything up.
pub fn check(
    draft: &mut PlanBuilder<'_>,
    after: &Analysis,
    awaited: Option<&Path>,
) -> Result<bool> {
    let target = draft.target.clone();
    let mut alters_any = false;
    for (path, config) in target.configs() {
        if !is_altered(draft, after, path, config)? {
            continue;
        }
        alters_any = true;

        if target.publishes() {
            check_clash(draft, path, &config.network)?;
        }
        let chain = chain_of(after, path, &config.network)?;
        let live = regression::live_config(draft, after, config)?;
        let foreseen_losses = regression::new_flaws(draft, after, &chain, live.as_ref())?;
        let losses = if draft.input.trial == TrialMode::Off {
            foreseen_losses
        } else {
            let trial = Trial {
                baseline: baseline(draft, config, live.as_ref(), awaited)?,
                foreseen_losses,
                ..trial_of(draft, after, path, config, &chain, awaited)?
            };
            check_trial(draft, path, config, &chain, &trial)?
        };
        regression::check(draft, path, config, live.as_ref(), &losses)?;
    }
    Ok(alters_any)
}

/// Whether the plan alters this config or a plugin of its chain. Putting drift right is no such
/// thing.
fn is_altered(
    draft: &PlanBuilder<'_>,
    after: &Analysis,
    path: &Path,
    config: &DeclaredConfig,
) -> Result<bool> {
    let Some(current) = draft.input.current() else {
        return Ok(true);
    };
    let is_new = |path: &Path| {
        let digest = |generation: &Generation| generation.files.get(path).map(|file| file.sha256);
        let is_kept = draft
            .drift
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
    if is_published_now || is_new(path) {
        return Ok(true);
    }
    // A run that brings nothing new has no need to read the drop-ins.
    if !draft.target.files.keys().any(|file| is_new(file)) {
        return Ok(false);
    }
    let needs = chain_of(after, path, &config.network)?.needs();
    Ok(needs
        .iter()
        .any(|need| is_new(&draft.target.bin_dir.join(&need.name))))
}

fn check_clash(draft: &mut PlanBuilder<'_>, path: &Path, network: &NetworkConfig) -> Result<()> {
    let Some(clash) = draft.input.snapshot.clash(network)? else {
        return Ok(());
    };
    if draft.before.has_clash_already(&clash)? {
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
        Error::new(ErrorKind::NetworkInUse, message)
            .remedy(clash.remedy())
            .bypass("pass --force"),
    )
}

/// The config with the drop-ins that the runtime will append.
fn chain_of(
    after: &Analysis,
    path: &Path,
    config: &Arc<NetworkConfig>,
) -> Result<Arc<NetworkConfig>> {
    let file = ConfigFile::new(path, ConfigContent::Valid(config.clone()));
    let chain = node::runtime_chain(&after.snapshot, after.runtime()?, &file)?;
    Ok(chain.map_or(config.clone(), |chain| chain.config))
}

/// The trial of the live config, as the node is now.
fn baseline(
    draft: &PlanBuilder<'_>,
    config: &DeclaredConfig,
    live: Option<&Chain>,
    awaited: Option<&Path>,
) -> Result<Option<Box<Trial>>> {
    let Some(live) = live else {
        return Ok(None);
    };
    let mut programs = BTreeMap::new();
    for need in live.config.needs() {
        programs.extend(
            draft
                .before
                .plugin_for_ours(&need.name)?
                .map(|it| (need.name, it)),
        );
    }
    let trial = trial::describe_trial(TrialCandidate {
        snapshot: &draft.before.snapshot,
        runtime: draft.before.runtime()?,
        config: &live.config,
        is_conflist: config.is_conflist,
        keep_chained: &draft.target.rules.keep_chained,
        programs,
        flanneld_writes: flanneld_writes(draft, config, awaited)?.as_deref(),
    })?;
    Ok(Some(Box::new(trial)))
}

fn trial_of(
    draft: &PlanBuilder<'_>,
    after: &Analysis,
    path: &Path,
    config: &DeclaredConfig,
    chain: &NetworkConfig,
    awaited: Option<&Path>,
) -> Result<Trial> {
    let target = &draft.target;
    let (mut programs, mut guarded) = (BTreeMap::new(), BTreeSet::new());
    for need in chain.needs() {
        let Some(program) = after.plugin_for_ours(&need.name)? else {
            continue;
        };
        if target.files.contains_key(&program.path) && !target.shares(&program.path) {
            guarded.insert(need.name.clone());
        }
        programs.insert(need.name, program);
    }

    let trial = trial::describe_trial(TrialCandidate {
        snapshot: &after.snapshot,
        runtime: after.runtime()?,
        config: chain,
        is_conflist: config.is_conflist,
        keep_chained: &target.rules.keep_chained,
        programs,
        flanneld_writes: flanneld_writes(draft, config, awaited)?.as_deref(),
    })?;
    let declared = Some(DeclaredTrial {
        config: target.files[path].sha256,
        is_conflist: config.is_conflist,
        guarded,
    });
    Ok(Trial { declared, ..trial })
}

/// Returns what pods would lose.
fn check_trial(
    draft: &mut PlanBuilder<'_>,
    path: &Path,
    config: &DeclaredConfig,
    chain: &NetworkConfig,
    trial: &Trial,
) -> Result<Vec<String>> {
    let Some(verdict) = draft.input.trials.verdicts.answer(trial) else {
        return Ok(Vec::new());
    };
    let verdict = verdict?.clone();

    let (name, reason) = (base_name(path), verdict.reason());
    let not_tried = format!("{name} was not tried on a pod: {reason}");
    match verdict.kind {
        VerdictKind::Passed => {}
        VerdictKind::Failed => {
            let message = format!("{name} gave a trial pod no network");
            let mut error = Error::new(ErrorKind::TrialFailed, message).quoting(&reason);
            for line in foreign_parts(draft, config, chain, trial) {
                error = error.detail(line);
            }
            draft.object(
                error
                    .remedy(format!("correct {}", config.origin))
                    .bypass("pass --force to publish it all the same"),
            )?;
        }
        VerdictKind::NotTried if draft.input.trial == TrialMode::Require => {
            draft.object(
                Error::new(ErrorKind::NotTried, not_tried)
                    .remedy("run where it can be tried, or use --trial auto"),
            )?;
        }
        VerdictKind::NotTried => draft.warn(WarningKind::NotTried, not_tried),
    }
    let losses = verdict.losses.clone();
    draft.verdict = Some(match draft.verdict.take() {
        Some(earlier) => earlier.and(verdict),
        None => verdict,
    });
    Ok(losses)
}

/// What went into a trial that the settings do not show, since the fault may be there.
fn foreign_parts(
    draft: &PlanBuilder<'_>,
    config: &DeclaredConfig,
    chain: &NetworkConfig,
    trial: &Trial,
) -> Vec<String> {
    let mut lines = Vec::new();
    let own_entries = config.network.plugins.len();
    if chain.plugins.len() > own_entries {
        lines.push(format!(
            "the runtime appends the drop-ins in {} after entry {own_entries}",
            draft.target.conf_dir.join(chain.name()).display()
        ));
    }
    for (name, program) in &trial.programs {
        if program.path != draft.target.bin_dir.join(name) {
            let path = program.path.display();
            lines.push(format!("the runtime finds {name} at {path}"));
        }
    }
    lines
}

/// After a reboot there is no subnet file yet, and a mistyped name for it must still be caught.
fn flanneld_writes(
    draft: &PlanBuilder<'_>,
    config: &DeclaredConfig,
    awaited: Option<&Path>,
) -> Result<Option<PathBuf>> {
    let Some(named) = cni::subnet_file_path(&config.network) else {
        return Ok(None);
    };
    if let Some(file) =
        awaited.filter(|file| *file == named || *file == Path::new(DEFAULT_SUBNET_FILE))
    {
        return Ok(Some(file.into()));
    }
    let networks = draft.before.networks_in_use()?;
    let in_use: BTreeSet<PathBuf> = networks
        .iter()
        .filter_map(|it| cni::subnet_file_path(it))
        .collect();
    if in_use.contains(&named) || !config.is_conflist {
        Ok(Some(named))
    } else {
        Ok(in_use.into_iter().next())
    }
}
