//! A config can give a pod an address and still take something from it. That is found by comparing
//! it with the live config, whoever wrote that: in the analysis here, and on a pod in the trial.

use std::path::Path;

use super::builder::PlanBuilder;
use crate::cni::NetworkConfig;
use crate::node::{self, Analysis, Chain};
use crate::state::DeclaredConfig;
use crate::sys::{Error, ErrorKind, Result, WarningKind, base_name};

/// What the pods that will get `config` would get now.
pub fn live_config(
    builder: &PlanBuilder<'_>,
    after: &Analysis,
    config: &DeclaredConfig,
) -> Result<Option<Chain>> {
    let (before, runtime) = (&builder.before, builder.before.runtime()?);
    let is_for_every_pod = config.is_conflist
        && !runtime.picks_by_name
        && runtime.conf_dir == builder.target.conf_dir
        && after.shadowing_config().is_none();
    if is_for_every_pod {
        return Ok(before.live_chains()?.into_iter().next());
    }

    let files = before.snapshot.load_order(&builder.target.conf_dir)?;
    let has_its_name = |other: &NetworkConfig| other.name() == config.network.name();
    match files
        .iter()
        .find(|file| file.valid().is_some_and(|other| has_its_name(other)))
    {
        Some(file) => node::runtime_chain(&before.snapshot, before.runtime()?, file),
        None => Ok(None),
    }
}

/// The flaws that the node will have with `chain`, and does not have now.
pub fn new_conflicts(
    builder: &PlanBuilder<'_>,
    after: &Analysis,
    chain: &NetworkConfig,
    live: Option<&Chain>,
) -> Result<Vec<String>> {
    let mut coming = node::network_conflicts(&after.snapshot, chain)?;
    if let Some(live) = live {
        let present = node::network_conflicts(&builder.before.snapshot, &live.config)?;
        coming.retain(|conflict| {
            !present
                .iter()
                .any(|existing| conflict.is_no_worse_than(existing))
        });
    }
    Ok(coming.iter().map(ToString::to_string).collect())
}

pub fn check(
    builder: &mut PlanBuilder<'_>,
    path: &Path,
    config: &DeclaredConfig,
    live: Option<&Chain>,
    losses: &[String],
) -> Result<()> {
    if losses.is_empty() {
        return Ok(());
    }
    let message = format!("with the new {}, {}", base_name(path), losses.join("; "));
    if builder.input.refuses_regressions
        && let Some(live) = live
        && is_relied_on(builder, live)?
        && !was_accepted(builder, config)
    {
        let remedy = format!(
            "correct {}; if it is meant, turn refuse-regressions off for this change",
            config.origin
        );
        return builder.refuse_unless_forced(
            Error::new(ErrorKind::Regression, message)
                .remedy(remedy)
                .bypass("pass --force"),
        );
    }
    builder.warn(WarningKind::Regression, message);
    Ok(())
}

/// A runtime's sample config is dual-stack, but nobody loses anything with it until it has pods.
fn is_relied_on(builder: &PlanBuilder<'_>, live: &Chain) -> Result<bool> {
    let published = builder.input.published();
    let is_ours = published.is_some_and(|current| {
        current
            .configs()
            .any(|(path, config)| *path == live.path || config.network == live.config)
    });
    Ok(is_ours || node::count_pods_on(&builder.before.snapshot, &live.config)? > 0)
}

/// Whether this is a return to the previous generation's config, as by `rollout undo`, or the
/// publication of one that was let through with its losses while it waited.
fn was_accepted(builder: &PlanBuilder<'_>, config: &DeclaredConfig) -> bool {
    let Some(record) = builder.input.record() else {
        return false;
    };
    let current = &record.current;
    let is_let_through = !current.has_published_configs()
        && current
            .trial
            .as_ref()
            .is_some_and(|verdict| !verdict.losses.is_empty());
    let accepted = record
        .previous
        .iter()
        .chain(is_let_through.then_some(current));
    accepted
        .flat_map(|generation| generation.configs())
        .any(|(_, earlier)| earlier.network == config.network)
}
