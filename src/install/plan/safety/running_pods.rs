//! The second question: could the running pods still be deleted cleanly?

use std::collections::BTreeSet;
use std::sync::Arc;

use super::harm::{Harm, HarmKind};
use super::trials::{self, TrialSide};
use super::{Assessment, Comparison, refusals};
use crate::cni::{AttachedPod, Multus, NetworkConfig, RequiredPlugin};
use crate::node::{self, Analysis, PodGroup, Teardown};
use crate::state::{Action, PodRemains, VerdictKind};
use crate::sys::{Result, base_name};

/// The configs with which the runtime deletes a group of pods, now and after the change.
struct Deletion {
    before: Arc<NetworkConfig>,
    after: Arc<NetworkConfig>,
}

/// Adds to `assessment` what the change would do to each group of running pods.
pub fn assess(comparison: &Comparison<'_>, assessment: &mut Assessment) -> Result<()> {
    for pods in &comparison.pods {
        let cannot_be_deleted = |how: &str| {
            let error = refusals::cannot_be_deleted(pods, how);
            Harm::new(HarmKind::TeardownFails, pods.config.name(), error)
        };
        let Some(deletion) = deletion_of(comparison, pods)? else {
            assessment
                .harms
                .push(cannot_be_deleted("without that network's config"));
            continue;
        };
        if let Some(name) = taken_from_multus(comparison, &deletion.after) {
            let how = format!("without {name}, which Multus opens for each pod");
            assessment.harms.push(cannot_be_deleted(&how));
            continue;
        }

        let bin_dirs = &comparison.before.runtime()?.bin_dirs;
        let needs = comparison.after.plugins_needed_by(pods, &deletion.after);
        let has_step =
            |need: &RequiredPlugin| comparison.step_for_plugin(&need.name, bin_dirs).is_some();
        if deletion.before == deletion.after && !needs.iter().any(has_step) {
            continue;
        }
        let known_harms = assessment.harms.len();
        assess_plugins(comparison, pods, &deletion, assessment)?;
        if pods.is_running && !pods.is_loopback() && assessment.harms.len() == known_harms {
            assess_remains(comparison, pods, &deletion, assessment)?;
        }
    }
    Ok(())
}

/// Returns the configs that DEL gets for `pods`, or `None` if it would get none after the change.
///
/// 1. Some runtimes use the config that they saved at ADD, and so does any runtime for a config
///    that is in no file.
/// 2. containerd uses whichever config it has loaded by then, even that of another network.
/// 3. Any other looks the network up by its name.
fn deletion_of(comparison: &Comparison<'_>, pods: &PodGroup) -> Result<Option<Deletion>> {
    let Comparison { before, after, .. } = comparison;
    let name = pods.config.name();
    let unchanged = |config: &Arc<NetworkConfig>| {
        Some(Deletion {
            before: config.clone(),
            after: config.clone(),
        })
    };
    let Some(old) = before.config_named(name)? else {
        return Ok(unchanged(&pods.config));
    };
    if pods.teardown == Teardown::SavedConfig {
        return Ok(unchanged(&pods.config));
    }
    if !comparison.changes_configs() {
        return Ok(unchanged(&old));
    }

    let loaded = before.loaded_chains()?;
    let place = loaded.iter().position(|chain| chain.config.name() == name);
    let are_kubernetes_pods = !pods.names.is_empty() && !before.runtime()?.picks_by_name;
    if are_kubernetes_pods && let Some(place) = place {
        let successor = after.loaded_chains()?.into_iter().nth(place);
        return Ok(successor.map(|successor| Deletion {
            before: loaded[place].config.clone(),
            after: successor.config,
        }));
    }

    // A retired config is no longer meant to be used, by the runtime either.
    let is_retired = comparison.plan.steps().iter().any(|step| {
        let file = before.snapshot.config(&step.path);
        step.action == Action::Retire && file.valid().is_some_and(|config| config.name() == name)
    });
    Ok(match after.config_named(name)? {
        None if is_retired => unchanged(&pods.config),
        new => new.map(|after| Deletion { before: old, after }),
    })
}

/// Returns the name of a config that the plan removes, if `config` is that of a Multus which opens
/// it in order to tear a pod down.
fn taken_from_multus(comparison: &Comparison<'_>, config: &NetworkConfig) -> Option<String> {
    let multus = Multus::of(config)?;
    let steps = comparison.judged_steps.iter();
    let removed = steps.filter(|step| step.action == Action::Remove);
    let mut names = removed.map(|step| base_name(&step.path));
    names.find(|name| multus.refers_to_file(name))
}

/// Adds a harm if a plugin that can tear down `pods` now could not after the change.
fn assess_plugins(
    comparison: &Comparison<'_>,
    pods: &PodGroup,
    deletion: &Deletion,
    assessment: &mut Assessment,
) -> Result<()> {
    let problems_on = |side: &Analysis, config: &NetworkConfig| {
        let check = comparison.chain_check(side, &side.runtime()?.bin_dirs);
        check
            .plugin_problems(&side.plugins_needed_by(pods, config))
            .if_all_read()
    };
    let old = problems_on(&comparison.before, &deletion.before)?;
    let new = problems_on(&comparison.after, &deletion.after)?;
    assessment.is_pending |= old.is_pending || new.is_pending;

    let mut reported = BTreeSet::new();
    for problem in &new.found {
        let is_old = old.found.iter().any(|old| problem.is_no_worse_than(old));
        if !is_old && reported.insert(problem.key()) {
            let (error, lost_plugin) = refusals::for_running_pods(comparison, pods, problem)?;
            assessment.harms.push(Harm {
                lost_plugin,
                ..Harm::new(HarmKind::TeardownFails, pods.config.name(), error)
            });
        }
    }
    Ok(())
}

/// Adds a harm if DEL would fail for `pods`, or leave something of them that it removes now. The
/// configs alone show most of that, and a hand-over shows the rest.
fn assess_remains(
    comparison: &Comparison<'_>,
    pods: &PodGroup,
    deletion: &Deletion,
    assessment: &mut Assessment,
) -> Result<()> {
    let Comparison { before, after, .. } = comparison;
    let harm_of = |what: String, holds_address: bool| {
        let kind = if holds_address {
            HarmKind::LeaseStays
        } else {
            HarmKind::RuleStays
        };
        Harm::new(
            kind,
            pods.config.name(),
            refusals::leaves_behind(comparison, pods, &what),
        )
    };

    let snapshot = &before.snapshot;
    let subnet_file = snapshot.subnet_file(&pods.config)?;
    let pod = AttachedPod {
        config: &pods.config,
        subnet_file: subnet_file.as_ref(),
        has_host_port: pods.has_host_port,
        real_dir: &|dir| snapshot.real_dir(dir),
    };
    let traces = &pod.traces_after_del(&deletion.after) - &pod.traces_after_del(&deletion.before);
    let leaves_traces = !traces.is_empty();
    if leaves_traces {
        let holds_address = traces.iter().any(|trace| trace.holds_address());
        let harm = harm_of(list_with_and(traces), holds_address);
        let is_refused = !harm.is_excused(comparison.plan, assessment);
        assessment.harms.push(harm);
        // A stale rule that only draws a warning must not hide a DEL that fails.
        if is_refused {
            return Ok(());
        }
    }

    if !comparison.runs_trials() {
        return Ok(());
    }
    let runtime = before.runtime()?;
    let made_with = node::with_version_in_use(snapshot, runtime, &pods.config);
    let side = |analysis, bin_dirs, config| TrialSide {
        analysis,
        bin_dirs,
        config,
    };
    let trial = trials::of_handover(
        comparison,
        pods,
        side(before, &runtime.bin_dirs, &made_with),
        side(before, &runtime.bin_dirs, &deletion.before),
        side(after, &after.runtime()?.bin_dirs, &deletion.after),
    )?;
    let Some(verdict) = comparison.plan.input.trials.verdicts.get_if_known(&trial) else {
        assessment.is_pending = true;
        return Ok(());
    };
    let verdict = verdict?;
    if verdict.kind == VerdictKind::Failed {
        let error =
            refusals::cannot_be_deleted(pods, "with the new files").quoting(&verdict.reason());
        let harm = Harm::new(HarmKind::TeardownFails, pods.config.name(), error);
        assessment.harms.push(harm);
    } else if !verdict.remains.is_empty() {
        let holds_address = verdict.remains.contains(&PodRemains::Leases);
        if holds_address || !leaves_traces {
            let harm = harm_of(list_with_and(&verdict.remains), holds_address);
            assessment.harms.push(harm);
        }
    }
    Ok(())
}

/// Joins `items` with "and".
fn list_with_and<T: ToString>(items: impl IntoIterator<Item = T>) -> String {
    let words = Vec::from_iter(items.into_iter().map(|item| item.to_string()));
    words.join(" and ")
}
