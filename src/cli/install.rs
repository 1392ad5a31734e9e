//! `install`: brings the node to the settings, once.

use std::process::ExitCode;
use std::sync::Arc;

use super::invocation::Invocation;
use super::run_report::report;
use crate::install::{self, DownloadContext, Goal, Installer, RunOptions, RunOutcome};
use crate::node::Node;
use crate::peers;
use crate::settings::{PeerCheck, Settings};
use crate::state::{Generation, Verdict, WatcherPresence};
use crate::sys::{Error, Result, WarningKind};

pub fn run(call: &Invocation<'_>) -> Result<ExitCode> {
    let layout = call.layout()?;
    let flow = Installer::new(Arc::new(Node::new(&layout)), call.is_dry_run());
    let options = call.options();

    let mut outcome = RunOutcome::default();
    let mut result = apply_settings(call, &flow, &options, &mut outcome);
    match &result {
        Ok(()) => install::forget_refused_settings(&flow.node, &options),
        // The settings are those in force, and only a file could not be put right.
        Err(cause) if outcome.is_repair && !outcome.failures.is_empty() => {
            install::note_refusal(&flow.node, &options, cause);
            install::forget_refused_settings(&flow.node, &options);
        }
        Err(cause) => install::note_refused_settings(&flow.node, &options, cause),
    }
    if let Err(cause) = &result
        && call.layers.declared.keep_last_good == Some(true)
    {
        result = keep_last_good(&flow, &options, cause, &mut outcome);
    }
    if result.is_ok() && !call.is_dry_run() {
        if call.layers.declared.peer_check == Some(PeerCheck::Gate) {
            peers::open_probation(&flow.node, outcome.record.clone());
        } else {
            peers::close_probation(&flow.node);
        }
    }
    report(call, &layout, &flow.node, &outcome, result)
}

fn apply_settings(
    call: &Invocation<'_>,
    flow: &Installer,
    options: &RunOptions,
    outcome: &mut RunOutcome,
) -> Result<()> {
    let settings = Settings {
        reuses: call.is_on("reuse-settings"),
        ..Settings::read(&call.layers)?
    };
    let supply = DownloadContext {
        settings: &settings,
        hooks: &call.hooks(),
    };
    let record = flow.recover(options, outcome)?;
    let desired = flow.resolve(supply, record.as_ref())?;

    let reached = flow
        .reach(&desired.goal, options, Some(supply), outcome)
        .and_then(|()| outcome.check());
    if reached.is_ok() {
        outcome.warnings.splice(..0, desired.warnings);
    }
    reached
}

/// Succeeds if the recorded network can run, since a failing init container keeps flanneld down.
fn keep_last_good(
    flow: &Installer,
    options: &RunOptions,
    cause: &Error,
    outcome: &mut RunOutcome,
) -> Result<()> {
    let record = flow.node.state.expected_record();
    if !matches!(&record, Ok(Some(record)) if record.installed().is_some()) {
        return Err(cause.clone());
    }

    // A first publication that is due may be refused too. The plugins are then still repaired.
    let also = |error: Error| error.detail(format!("before that: {}", cause.line()));
    if flow
        .reach(&Goal::Keep(None), options, None, outcome)
        .is_err()
    {
        flow.reach(&Goal::Repair, options, None, outcome)
            .map_err(also)?;
    }
    if !outcome
        .current()
        .is_some_and(|current| spares_the_network(current, outcome))
    {
        outcome.check().map_err(also)?;
    }
    outcome.verdict = Verdict::of_refusal(cause).or(outcome.verdict.take());
    let message = format!(
        "the settings were not applied, and the last good state is kept: {}",
        cause.line()
    );
    outcome.warn(WarningKind::KeptLastGood, message);
    Ok(())
}

/// Whether every file that could not be repaired is a plugin that no config needs.
fn spares_the_network(current: &Generation, outcome: &RunOutcome) -> bool {
    let needs = current
        .configs()
        .flat_map(|(_, config)| config.network.needs());
    let needed: Vec<_> = needs.map(|need| current.bin_dir.join(need.name)).collect();
    let is_spare =
        |path: &std::path::PathBuf| path.starts_with(&current.bin_dir) && !needed.contains(path);
    current.has_configs() && outcome.failures.keys().all(is_spare)
}

pub fn undo(call: &Invocation<'_>, goal: &Goal) -> Result<ExitCode> {
    let layout = call.layout()?;
    let flow = Installer::new(Arc::new(Node::new(&layout)), call.is_dry_run());

    let mut outcome = RunOutcome::default();
    let result = flow
        .reach(goal, &call.options(), None, &mut outcome)
        .and_then(|()| outcome.check());
    match &result {
        Ok(()) => install::forget_refused_settings(&flow.node, &call.options()),
        Err(cause) => install::note_refusal(&flow.node, &call.options(), cause),
    }
    if outcome.changed() {
        let watcher = flow.node.state.presence().watcher();
        outcome.warn(
            WarningKind::SettingsWillReturn,
            settings_will_return(watcher),
        );
    }
    report(call, &layout, &flow.node, &outcome, result)
}

fn settings_will_return(watcher: WatcherPresence) -> &'static str {
    match watcher {
        WatcherPresence::Running | WatcherPresence::InThisContainer => {
            "the running watcher follows this, but its next start, a change of its settings or the next `install` \
             applies the settings again; change or disable those too"
        }
        WatcherPresence::Absent => {
            "the settings are applied again by the next `install`, and whenever `watch` starts or sees them change; \
             change or disable those too"
        }
    }
}
