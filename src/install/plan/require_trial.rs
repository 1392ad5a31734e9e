//! Lets a config be published only after it has given a trial pod a network, and only if its bridge
//! does not clash with the node's links.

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

/// Checks each config that the plan alters for a clash, a failed trial and a regression. Returns
/// true if the plan alters any config or its plugins.
///
/// `after` is the node with the plan applied. `awaited` is the file that `--conflist-after` names,
/// even if it has come since.
pub fn check_altered_configs(
    builder: &mut PlanBuilder<'_>,
    after: &Analysis,
    awaited: Option<&Path>,
) -> Result<bool> {
    let target = builder.target.clone();
    let mut alters_any = false;
    for (path, config) in target.configs() {
        if !is_altered(builder, after, path, config)? {
            continue;
        }
        alters_any = true;

        if target.has_published_configs() {
            check_clash(builder, path, &config.network)?;
        }
        let chain = chain_with_drop_ins(after, path, &config.network)?;
        let live = regression::live_config(builder, after, config)?;
        let foreseen_losses = regression::new_conflicts(builder, after, &chain, live.as_ref())?;
        let losses = if builder.input.trial == TrialMode::Off {
            foreseen_losses
        } else {
            let trial = Trial {
                baseline: baseline_trial(builder, config, live.as_ref(), awaited)?,
                foreseen_losses,
                ..planned_trial(builder, after, path, config, &chain, awaited)?
            };
            check_verdict(builder, path, config, &chain, &trial)?
        };
        regression::check(builder, path, config, live.as_ref(), &losses)?;
    }
    Ok(alters_any)
}

/// Returns true if the plan publishes this config for the first time, or changes it or a plugin of
/// its chain. Repairing drift does not count.
fn is_altered(
    builder: &PlanBuilder<'_>,
    after: &Analysis,
    path: &Path,
    config: &DeclaredConfig,
) -> Result<bool> {
    let Some(current) = builder.input.current() else {
        return Ok(true);
    };
    // A file is new if its declared digest changes, unless another installer's copy stays in its
    // place. It is also new if our plugin takes over from a shared one.
    let is_new = |path: &Path| {
        let digest = |generation: &Generation| generation.files.get(path).map(|file| file.sha256);
        let is_kept = builder
            .drift
            .files
            .get(path)
            .is_some_and(|file| file.state == FileState::Kept);
        let takes_over = current.accepts_other_copy(path)
            && !builder.target.accepts_other_copy(path)
            && builder.step_at(path).is_some();
        takes_over
            || (!is_kept && digest(&builder.target).is_some_and(|new| Some(new) != digest(current)))
    };
    // A config that was forced through its trial while it waited is not stopped when its time
    // comes.
    let was_forced = current
        .trial
        .as_ref()
        .is_some_and(|verdict| verdict.kind == VerdictKind::Failed);
    let is_published_now = builder.is_first_publication() && !was_forced;
    if is_published_now || is_new(path) {
        return Ok(true);
    }
    // A run that brings nothing new has no need to read the drop-ins.
    if !builder.target.files.keys().any(|file| is_new(file)) {
        return Ok(false);
    }
    let needs = chain_with_drop_ins(after, path, &config.network)?.required_plugins();
    Ok(needs
        .iter()
        .any(|need| is_new(&builder.target.bin_dir.join(&need.name))))
}

/// Refuses a config whose bridge clashes with the node's network, unless forced. If the config in
/// use has the same clash, it only warns.
fn check_clash(builder: &mut PlanBuilder<'_>, path: &Path, network: &NetworkConfig) -> Result<()> {
    let Some(clash) = builder.input.snapshot.bridge_clash(network)? else {
        return Ok(());
    };
    if builder.before.has_clash_already(&clash)? {
        let message =
            format!("{clash}; that is so for the config in use too, and `doctor` has the remedy");
        builder.warn(WarningKind::NetworkInUse, message);
        return Ok(());
    }
    let message = format!(
        "{} clashes with the node's network: {clash}",
        base_name(path)
    );
    builder.refuse_unless_forced(
        Error::new(ErrorKind::NetworkInUse, message)
            .remedy(clash.remedy())
            .bypass("pass --force"),
    )
}

/// Returns the config as the runtime will run it, with any drop-ins appended.
fn chain_with_drop_ins(
    after: &Analysis,
    path: &Path,
    config: &Arc<NetworkConfig>,
) -> Result<Arc<NetworkConfig>> {
    let file = ConfigFile::new(path, ConfigContent::Valid(config.clone()));
    let chain = node::runtime_chain(&after.snapshot, after.runtime()?, &file)?;
    Ok(chain.map_or(config.clone(), |chain| chain.config))
}

/// Describes a trial of the `live` config with the plugins that the node has now, or returns `None`
/// if no config is live. The new config's trial is compared with it, to find what pods would lose.
fn baseline_trial(
    builder: &PlanBuilder<'_>,
    config: &DeclaredConfig,
    live: Option<&Chain>,
    awaited: Option<&Path>,
) -> Result<Option<Box<Trial>>> {
    let Some(live) = live else {
        return Ok(None);
    };
    let mut programs = BTreeMap::new();
    for need in live.config.required_plugins() {
        programs.extend(
            builder
                .before
                .plugin_for_our_configs(&need.name)?
                .map(|program| (need.name, program)),
        );
    }
    let trial = trial::describe_trial(TrialCandidate {
        snapshot: &builder.before.snapshot,
        runtime: builder.before.runtime()?,
        config: &live.config,
        is_conflist: config.is_conflist,
        keep_chained: &builder.target.rules.keep_chained,
        programs,
        flanneld_writes: expected_subnet_file(builder, config, awaited)?.as_deref(),
    })?;
    Ok(Some(Box::new(trial)))
}

/// Describes the trial of `chain`, which is `config` with its drop-ins, using the plugins that the
/// node will have after the plan.
fn planned_trial(
    builder: &PlanBuilder<'_>,
    after: &Analysis,
    path: &Path,
    config: &DeclaredConfig,
    chain: &NetworkConfig,
    awaited: Option<&Path>,
) -> Result<Trial> {
    let target = &builder.target;
    let (mut programs, mut guarded) = (BTreeMap::new(), BTreeSet::new());
    for need in chain.required_plugins() {
        let Some(program) = after.plugin_for_our_configs(&need.name)? else {
            continue;
        };
        if target.files.contains_key(&program.path) && !target.accepts_other_copy(&program.path) {
            guarded.insert(need.name.clone());
        }
        programs.insert(need.name, program);
    }

    let mut trial = trial::describe_trial(TrialCandidate {
        snapshot: &after.snapshot,
        runtime: after.runtime()?,
        config: chain,
        is_conflist: config.is_conflist,
        keep_chained: &target.rules.keep_chained,
        programs,
        flanneld_writes: expected_subnet_file(builder, config, awaited)?.as_deref(),
    })?;
    target.add_masks(&mut trial.masks);
    let declared = Some(DeclaredTrial {
        config: target.files[path].sha256,
        is_conflist: config.is_conflist,
        guarded,
    });
    Ok(Trial { declared, ..trial })
}

/// Looks up the verdict of `trial`, and returns what pods would lose with the new config. If there
/// is no verdict yet, the lookup asks for the trial, and nothing is refused for now.
///
/// A failed trial is refused unless forced. A trial that could not be run gives a warning, or is
/// refused in the same way under `--trial require`.
fn check_verdict(
    builder: &mut PlanBuilder<'_>,
    path: &Path,
    config: &DeclaredConfig,
    chain: &NetworkConfig,
    trial: &Trial,
) -> Result<Vec<String>> {
    let Some(verdict) = builder.input.trials.verdicts.get_if_known(trial) else {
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
            for line in describe_foreign_parts(builder, config, chain, trial) {
                error = error.detail(line);
            }
            builder.refuse_unless_forced(
                error
                    .remedy(format!("correct {}", config.origin))
                    .bypass("pass --force to publish it all the same"),
            )?;
        }
        VerdictKind::NotTried if builder.input.trial == TrialMode::Require => {
            builder.refuse_unless_forced(
                Error::new(ErrorKind::NotTried, not_tried)
                    .remedy("run where it can be tried, or use --trial auto"),
            )?;
        }
        VerdictKind::NotTried => builder.warn(WarningKind::NotTried, not_tried),
    }
    let losses = verdict.losses.clone();
    builder.verdict = Some(match builder.verdict.take() {
        Some(earlier) => earlier.combine(verdict),
        None => verdict,
    });
    Ok(losses)
}

/// Lists what went into a trial that the settings do not show: drop-ins, and plugins from another
/// bin dir. The cause of a failed trial may lie there.
fn describe_foreign_parts(
    builder: &PlanBuilder<'_>,
    config: &DeclaredConfig,
    chain: &NetworkConfig,
    trial: &Trial,
) -> Vec<String> {
    let mut lines = Vec::new();
    let own_entries = config.network.plugins.len();
    if chain.plugins.len() > own_entries {
        lines.push(format!(
            "the runtime appends the drop-ins in {} after entry {own_entries}",
            builder.target.conf_dir.join(chain.name()).display()
        ));
    }
    for (name, program) in &trial.programs {
        if program.path != builder.target.bin_dir.join(name) {
            let path = program.path.display();
            lines.push(format!("the runtime finds {name} at {path}"));
        }
    }
    lines
}

/// Returns the path at which flanneld is expected to write its subnet file, or `None` if that is
/// unknown or the config reads no such file. After a reboot the file is not there yet, and the
/// trial must still catch a mistyped name for it.
///
/// 1. The `awaited` file counts if it is the one that the config names, or flannel's default.
/// 2. Otherwise the config's own path counts, if a network in use names it too or the config is a
///    further network.
/// 3. Otherwise the path that a network in use names counts.
fn expected_subnet_file(
    builder: &PlanBuilder<'_>,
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
    let networks = builder.before.networks_in_use()?;
    let in_use: BTreeSet<PathBuf> = networks
        .iter()
        .filter_map(|network| cni::subnet_file_path(network))
        .collect();
    if in_use.contains(&named) || !config.is_conflist {
        Ok(Some(named))
    } else {
        Ok(in_use.into_iter().next())
    }
}
