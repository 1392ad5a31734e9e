//! The commands that change the generation. `install` brings the node to the settings, once.
//! `rollback` and `uninstall` only choose another generation.

use std::process::ExitCode;
use std::sync::Arc;

use super::invocation::Invocation;
use super::run_report::report_run;
use crate::cni::Layout;
use crate::doctor;
use crate::install::{self, DownloadContext, Goal, Installer, RunOptions, RunOutcome};
use crate::node::Node;
use crate::peers;
use crate::settings::{PeerCheck, Settings};
use crate::state::{Generation, Verdict, WatcherPresence};
use crate::sys::{Error, ErrorKind, Result, WarningKind, text};

/// How often a run merges its settings with a record that other runs keep changing.
const MAX_MERGES: usize = 50;

/// Runs `install`: applies the settings, records whether they were refused, and prints a report.
///
/// With `keep-last-good`, a failure falls back on the recorded generation. After a real run that
/// succeeded, a probation may be opened.
pub fn run(invocation: &Invocation<'_>) -> Result<ExitCode> {
    let layout = invocation.layers.layout()?;
    let installer = Installer::new(Arc::new(Node::new(&layout)), invocation.is_dry_run());
    let options = invocation.run_options();

    let mut outcome = RunOutcome::default();
    let mut result = apply_settings(invocation, &installer, &options, &mut outcome);
    match &result {
        Ok(()) => install::forget_refused_settings(&installer.node, &options),
        // The settings are already in force and were not refused: only a file could not be
        // repaired.
        Err(cause) if outcome.is_repair && !outcome.failures.is_empty() => {
            install::note_refusal(&installer.node, &options, cause);
            install::forget_refused_settings(&installer.node, &options);
        }
        Err(cause) => install::note_refused_settings(&installer.node, &options, cause),
    }
    if let Err(cause) = &result
        && invocation.layers.declared.keep_last_good == Some(true)
    {
        result = keep_last_good(&installer, &options, cause, &mut outcome);
    }
    if result.is_ok() && !invocation.is_dry_run() {
        pass_on_to_gate(invocation, &installer.node, &layout, &outcome);
    }
    report_run(invocation, &layout, &installer.node, &outcome, result)
}

/// Opens a probation if `peer-check` is `gate`. Any other value lets the node pass. A run that does
/// not name the setting leaves a running watcher's probation alone, so that it ends no hold.
fn pass_on_to_gate(
    invocation: &Invocation<'_>,
    node: &Node,
    layout: &Layout,
    outcome: &RunOutcome,
) {
    match invocation.layers.declared.peer_check {
        Some(PeerCheck::Gate) => {
            let errors = || doctor::errors_for_gate(node, outcome.record.clone(), layout);
            peers::open_probation(node, outcome.record.clone(), errors);
        }
        None if node.state.watcher_lock().presence() != WatcherPresence::Absent => {}
        _ => peers::skip_gate(node),
    }
}

/// Deals with any interrupted change, resolves the settings, and brings the node to the result.
/// `outcome` collects what was done, even if the run fails.
fn apply_settings(
    invocation: &Invocation<'_>,
    installer: &Installer,
    options: &RunOptions,
    outcome: &mut RunOutcome,
) -> Result<()> {
    // Bad settings must fail before recovery changes anything.
    Settings::read(&invocation.layers)?;
    let hooks = &invocation.download_hooks();
    let mut record = installer.recover(options, outcome)?;
    let mut merges = 0;
    loop {
        let merged = install::merge(&invocation.layers, record.as_ref())?;
        let resolved = installer.resolve(&merged, hooks, record.as_ref())?;
        let downloads = DownloadContext {
            settings: &merged.settings,
            hooks,
        };
        let reached = installer.reach_goal(&resolved.goal, options, Some(downloads), outcome);

        merges += 1;
        let is_overtaken = reached
            .as_ref()
            .is_err_and(|error| error.kind == ErrorKind::Locked)
            && resolved.goal.is_outdated(outcome.record.as_ref());
        if is_overtaken && merges < MAX_MERGES {
            record = outcome.record.clone();
            installer.start_over();
            continue;
        }
        reached.and_then(|()| outcome.ensure_no_failures())?;
        outcome.warnings.splice(..0, resolved.warnings);
        outcome.runtime = outcome.runtime.take().or(resolved.runtime);
        return Ok(());
    }
}

/// Falls back on the recorded generation after the settings have failed with `cause`: repairs that
/// generation, and turns `cause` into a warning.
///
/// It succeeds if the recorded network can run, because a failing init container would keep
/// flanneld down. If nothing is installed, it returns `cause`.
fn keep_last_good(
    installer: &Installer,
    options: &RunOptions,
    cause: &Error,
    outcome: &mut RunOutcome,
) -> Result<()> {
    let record = installer.node.state.expected_record();
    if !matches!(&record, Ok(Some(record)) if record.installed().is_some()) {
        return Err(cause.clone());
    }

    // A first publication that is due may be refused too. The plugins are then still repaired.
    let with_cause = |error: Error| error.detail(format!("before that: {}", cause.one_line()));
    if installer
        .reach_goal(&Goal::Keep(None), options, None, outcome)
        .is_err()
    {
        installer
            .reach_goal(&Goal::Repair, options, None, outcome)
            .map_err(with_cause)?;
    }
    if !outcome
        .current()
        .is_some_and(|current| can_network_run(current, outcome))
    {
        outcome.ensure_no_failures().map_err(with_cause)?;
    }
    outcome.verdict = Verdict::from_error(cause).or(outcome.verdict.take());
    let message = format!(
        "the settings were not applied, and the last good state is kept: {}",
        cause.one_line()
    );
    outcome.warn(WarningKind::KeptLastGood, message);
    Ok(())
}

/// Returns true if the generation has configs, and every file that could not be repaired is a
/// plugin that none of them needs.
fn can_network_run(current: &Generation, outcome: &RunOutcome) -> bool {
    let needs = current
        .configs()
        .flat_map(|(_, config)| config.network.required_plugins());
    let needed: Vec<_> = needs.map(|need| current.bin_dir.join(need.name)).collect();
    let is_spare =
        |path: &std::path::PathBuf| path.starts_with(&current.bin_dir) && !needed.contains(path);
    current.has_configs() && outcome.failures.keys().all(is_spare)
}

/// Runs `rollback` or `uninstall`, as `goal` says, and prints a report. If anything changed, it
/// warns that the settings will be applied again.
pub fn undo(invocation: &Invocation<'_>, goal: &Goal) -> Result<ExitCode> {
    let layout = invocation.layout()?;
    let installer = Installer::new(Arc::new(Node::new(&layout)), invocation.is_dry_run());

    let mut outcome = RunOutcome::default();
    let result = installer
        .reach_goal(goal, &invocation.run_options(), None, &mut outcome)
        .and_then(|()| outcome.ensure_no_failures());
    match &result {
        Ok(()) => install::forget_refused_settings(&installer.node, &invocation.run_options()),
        Err(cause) => install::note_refusal(&installer.node, &invocation.run_options(), cause),
    }
    if outcome.changed() {
        let watcher = installer.node.state.watcher_lock().presence();
        outcome.warn(
            WarningKind::SettingsWillReturn,
            settings_will_return_warning(watcher, goal, &outcome),
        );
    }
    if result.is_ok() && !matches!(goal, Goal::Rollback) && !invocation.is_dry_run() {
        outcome.remains = describe_remains(&installer.node);
    }
    report_run(invocation, &layout, &installer.node, &outcome, result)
}

/// Says what the state dir holds after `uninstall`, and how to delete it. Returns `None` if there
/// is no state dir.
fn describe_remains(node: &Node) -> Option<String> {
    if !node.state.has_been_used() {
        return None;
    }
    let saved = match install::list_saved_files(node).map(|(saved, _)| saved.len()) {
        Ok(0) => String::new(),
        Ok(1) => ", and 1 saved file that `cni-installer originals` lists".into(),
        Ok(count) => format!(", and {count} saved files that `cni-installer originals` lists"),
        Err(_) => ", and perhaps saved files".into(),
    };
    let dir = node.state.dir();
    Some(format!(
        "{} still holds the history and what `rollback` needs{saved}; to delete it all, run `rm -r {}`",
        dir.display(),
        text::shell_quote(dir)
    ))
}

/// Returns the warning that an undo lasts only until the settings are next applied.
fn settings_will_return_warning(
    watcher: WatcherPresence,
    goal: &Goal,
    outcome: &RunOutcome,
) -> String {
    let went_back = outcome
        .current()
        .is_some_and(|current| current.number < outcome.before.number);
    let advice = "if a settings file or a script still asks for what was undone, correct it, or its next run brings that back";
    let until = if matches!(goal, Goal::Rollback) && went_back {
        "its settings change or it is reloaded"
    } else {
        "its settings change, or it is reloaded or restarted"
    };
    match watcher {
        WatcherPresence::Running | WatcherPresence::InThisContainer => {
            format!("{advice}; the running watcher follows this undo until {until}")
        }
        WatcherPresence::Absent => advice.into(),
    }
}
