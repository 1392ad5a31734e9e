//! Prints what an `install`, `rollback` or `uninstall` did or, in a dry run, would do.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::process::ExitCode;

use serde_json::json;

use super::invocation::Invocation;
use super::output::{self, Colour};
use crate::cni::Layout;
use crate::install::{self, ConfigDiff, ReleaseChange, RunOutcome};
use crate::node::{Node, RuntimeSource, inspect_without_state};
use crate::settings::OutputFormat;
use crate::state::{Action, Generation, Originals, RECORD, Role, Step};
use crate::sys::{Error, Result, text};

/// Everything that is printed about a run that succeeded.
struct RunReport<'a> {
    layout: &'a Layout,
    outcome: &'a RunOutcome,
    /// The generation that the run has led to, or would lead to.
    after: &'a Generation,
    is_dry_run: bool,
    /// Whether every file gets a line, even one that a release's line already counts.
    is_verbose: bool,
    releases: Vec<ReleaseChange>,
    /// How each config would change. It is filled only in a dry run.
    diffs: Vec<ConfigDiff>,
    /// What running pods still need, in words.
    still_needed: Vec<String>,
}

/// Prints the report of a run whose `result` is a success. For a run that failed, it logs the steps
/// that were done, unless it was a dry run, and returns the error.
pub fn report_run(
    invocation: &Invocation<'_>,
    layout: &Layout,
    node: &Node,
    outcome: &RunOutcome,
    result: Result<()>,
) -> Result<ExitCode> {
    let is_dry_run = invocation.is_dry_run();
    if let Err(error) = result {
        return Err(if is_dry_run {
            error
        } else {
            log_failure(outcome, error)
        });
    }
    for warning in &outcome.warnings {
        warning.log();
    }

    let after = outcome.current().unwrap_or(&outcome.before);
    let report = RunReport {
        releases: install::release_changes(&outcome.before, after),
        diffs: if is_dry_run {
            install::config_diffs(node, outcome)
        } else {
            Vec::new()
        },
        still_needed: inspect_without_state(node, |snapshot| {
            install::still_needed(snapshot, outcome)
        }),
        layout,
        outcome,
        after,
        is_dry_run,
        is_verbose: invocation.is_verbose(),
    };
    match invocation.output {
        OutputFormat::Json => report.print_json(),
        OutputFormat::Text if invocation.is_quiet() => {}
        OutputFormat::Text => report.print_text(),
    }
    Ok(ExitCode::SUCCESS)
}

/// Logs the steps of a run that failed, and adds to `error` what the run had done by then.
fn log_failure(outcome: &RunOutcome, error: Error) -> Error {
    for step in &outcome.steps {
        step.log();
    }
    outcome.add_progress_to(error)
}

impl RunReport<'_> {
    /// Returns the record's path if the run changed the record and no other file.
    fn record_path_if_only_change(&self) -> Option<PathBuf> {
        (self.outcome.steps.is_empty() && self.outcome.changed())
            .then(|| self.layout.state_dir.join(RECORD))
    }

    /// Returns the folder that keeps the backup of the file which `step` displaces, or `None` if
    /// the step saves nothing.
    fn backup_dir(&self, step: &Step) -> Option<PathBuf> {
        let backup = step
            .before
            .as_ref()
            .filter(|before| before.can_be_saved())
            .and(step.backup)?;
        Some(self.layout.state_dir.join(Originals::place(backup)))
    }

    fn print_json(&self) {
        let RunOutcome {
            steps,
            warnings,
            verdict,
            ..
        } = self.outcome;
        let mut actions: Vec<(Action, PathBuf)> = steps
            .iter()
            .map(|step| (step.action, step.path.clone()))
            .collect();
        actions.extend(
            self.record_path_if_only_change()
                .map(|path| (Action::Record, path)),
        );

        let mut report = output::changes_as_json(&actions, warnings);
        for (index, step) in steps.iter().enumerate() {
            report["actions"][index]["cause"] = json!(step.cause);
            report["actions"][index]["saved_in"] = json!(
                self.backup_dir(step)
                    .as_deref()
                    .map(|dir| dir.to_string_lossy())
            );
        }
        report["dry_run"] = self.is_dry_run.into();
        report["generation"] = self
            .outcome
            .current()
            .map(|generation| generation.number)
            .into();
        output::add_verdict(&mut report, verdict.as_ref());
        report["releases"] = json!(self.releases);
        report["settings_changed"] =
            json!(install::setting_changes(&self.outcome.before, self.after));
        report["still_needed"] = json!(self.still_needed);
        report["runtime"] = json!(self.outcome.runtime);
        if let Some(remains) = &self.outcome.remains {
            report["remains"] = json!(remains);
        }
        if self.is_dry_run {
            report["diffs"] = json!(self.diffs);
        }
        output::json(&report);
    }

    /// Prints a line for each release that changes, a line for each step that no release accounts
    /// for, and then the settings that change, the trial's verdict and the result.
    fn print_text(&self) {
        if self.is_dry_run
            && self.is_verbose
            && let Some(record) = &self.outcome.record
        {
            output::settings_table(&install::setting_rows(record));
        }
        let mut steps_to_list: Vec<&Step> = self.outcome.steps.iter().collect();
        for release in &self.releases {
            let covers = |step: &mut &Step| {
                release.covers(&step.path, &self.outcome.before, self.after)
                    && !self.after.removes(&step.path)
            };
            output::line(format!(
                "{release}: {}",
                self.summarise_steps(&steps_to_list.extract_if(.., covers).collect::<Vec<_>>())
            ));
        }
        if self.is_verbose {
            steps_to_list = self.outcome.steps.iter().collect();
        }
        for step in steps_to_list {
            output::line(self.describe_step(step));
            if let Some(diff) = self
                .diffs
                .iter()
                .find(|diff| diff.path == step.path.to_string_lossy())
            {
                print_diff(diff);
            }
        }
        if let Some(path) = self.record_path_if_only_change() {
            output::line(format!("{} {}", Action::Record, path.display()));
        }
        let setting_changes = install::setting_changes(&self.outcome.before, self.after);
        if !setting_changes.is_empty() {
            output::line(format!("settings: {}", text::list(setting_changes)));
        }
        if let Some(verdict) = &self.outcome.verdict {
            output::line(format!("trial: {verdict}"));
        }

        if let Some(runtime) = &self.outcome.runtime
            && (self.is_verbose || runtime.source != RuntimeSource::Unknown)
        {
            output::line(format!("runtime: {runtime}"));
        }

        let verb = match (self.outcome.changed(), self.is_dry_run) {
            (false, _) => "nothing to do",
            (true, true) => "dry run, nothing was changed; the result would be",
            (true, false) => "done",
        };
        output::line(format!(
            "{verb}: {}",
            output::describe_generation(self.outcome.current())
        ));
        for need in &self.still_needed {
            output::line(format!("pods still need {need}"));
        }
        if let Some(remains) = &self.outcome.remains {
            output::line(remains);
        }
    }

    /// Summarises the steps of one release: how many there are of each action, and how many of them
    /// save another installer's file.
    fn summarise_steps(&self, steps: &[&Step]) -> String {
        let mut counts = BTreeMap::<String, usize>::new();
        for step in steps {
            *counts.entry(step.action.to_string()).or_default() += 1;
        }
        if counts.is_empty() {
            return "no file changes".into();
        }

        let actions = text::list(
            counts
                .iter()
                .map(|(action, count)| format!("{action} {count}")),
        );
        let mut tally = format!("{actions} in {}", self.after.bin_dir.display());
        let saved = steps
            .iter()
            .filter(|step| self.backup_dir(step).is_some())
            .count();
        if saved > 0 {
            tally += &format!(", after a backup of {saved} that others wrote");
        }
        tally
    }

    /// Returns the line for one step: its action and path, its cause unless that is routine, and
    /// where the displaced file is saved.
    fn describe_step(&self, step: &Step) -> String {
        let mut line = format!("{} {}", step.action, step.path.display());
        let is_uninstalled =
            self.after.is_empty() && (step.role == Role::Plugin || step.action == Action::Remove);
        let is_routine = step.is_declared() || is_uninstalled;
        if !is_routine {
            line += &format!(" ({})", step.cause);
        }
        if let Some(dir) = self.backup_dir(step) {
            line += &format!(", saving it in {}", dir.display());
        }
        line
    }
}

/// Prints how a config would change, with old values in red and new values in green.
fn print_diff(diff: &ConfigDiff) {
    if let Some(other) = &diff.compared_with {
        output::line(format!("    compared with {other}"));
    }
    for remark in &diff.remarks {
        output::line(format!("    {remark}"));
    }
    if diff.is_compared && diff.changes.is_empty() {
        output::line("    no change in meaning");
    }
    for change in &diff.changes {
        if let Some(before) = &change.before {
            output::coloured(Colour::Red, &format!("  - {}: {before}", change.field));
        }
        if let Some(after) = &change.after {
            output::coloured(Colour::Green, &format!("  + {}: {after}", change.field));
        }
    }
}
