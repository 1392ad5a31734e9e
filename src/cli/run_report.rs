//! Reports an `install`, `rollback` or `uninstall`, done or only planned.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::process::ExitCode;

use serde_json::json;

use super::invocation::Invocation;
use super::output::{self, Colour};
use crate::cni::Layout;
use crate::install::{self, ConfigDiff, ReleaseChange, RunOutcome};
use crate::node::{Node, consult};
use crate::settings::OutputFormat;
use crate::state::{Action, Generation, Originals, RECORD, Role, Step};
use crate::sys::{Error, Result, text};

struct RunReport<'a> {
    layout: &'a Layout,
    outcome: &'a RunOutcome,
    after: &'a Generation,
    is_dry_run: bool,
    /// Every file gets a line, also those that come with a release.
    is_verbose: bool,
    releases: Vec<ReleaseChange>,
    diffs: Vec<ConfigDiff>,
    still_needed: Vec<String>,
}

/// A run that failed still says what it did.
pub fn report(
    call: &Invocation<'_>,
    layout: &Layout,
    node: &Node,
    outcome: &RunOutcome,
    result: Result<()>,
) -> Result<ExitCode> {
    let is_dry_run = call.is_dry_run();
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
        still_needed: consult(node, |snapshot| install::still_needed(snapshot, outcome)),
        layout,
        outcome,
        after,
        is_dry_run,
        is_verbose: call.is_verbose(),
    };
    match call.output {
        OutputFormat::Json => report.print_json(),
        OutputFormat::Text if call.is_quiet() => {}
        OutputFormat::Text => report.print_text(),
    }
    Ok(ExitCode::SUCCESS)
}

fn log_failure(outcome: &RunOutcome, error: Error) -> Error {
    for step in &outcome.steps {
        step.log();
    }
    outcome.explain(error)
}

impl RunReport<'_> {
    /// The record's path, if nothing else changed.
    fn lone_record(&self) -> Option<PathBuf> {
        (self.outcome.steps.is_empty() && self.outcome.changed())
            .then(|| self.layout.state_dir.join(RECORD))
    }

    /// The folder that keeps what a step displaces.
    fn saved_in(&self, step: &Step) -> Option<PathBuf> {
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
        actions.extend(self.lone_record().map(|path| (Action::Record, path)));

        let mut report = output::changes(&actions, warnings);
        for (index, step) in steps.iter().enumerate() {
            report["actions"][index]["cause"] = json!(step.cause);
            report["actions"][index]["saved_in"] = json!(
                self.saved_in(step)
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
        report["still_needed"] = json!(self.still_needed);
        if self.is_dry_run {
            report["diffs"] = json!(self.diffs);
        }
        output::json(&report);
    }

    fn print_text(&self) {
        let mut rest: Vec<&Step> = self.outcome.steps.iter().collect();
        for release in &self.releases {
            let covers = |step: &mut &Step| {
                release.covers(&step.path, &self.outcome.before, self.after)
                    && !self.after.removes(&step.path)
            };
            output::line(format!(
                "{release}: {}",
                self.tally(&rest.extract_if(.., covers).collect::<Vec<_>>())
            ));
        }
        if self.is_verbose {
            rest = self.outcome.steps.iter().collect();
        }
        for step in rest {
            output::line(self.describe(step));
            if let Some(diff) = self
                .diffs
                .iter()
                .find(|diff| diff.path == step.path.to_string_lossy())
            {
                print_diff(diff);
            }
        }
        if let Some(path) = self.lone_record() {
            output::line(format!("{} {}", Action::Record, path.display()));
        }
        if let Some(verdict) = &self.outcome.verdict {
            output::line(format!("trial: {verdict}"));
        }

        let verb = match (self.outcome.changed(), self.is_dry_run) {
            (false, _) => "nothing to do",
            (true, true) => "dry run, nothing was changed; the result would be",
            (true, false) => "done",
        };
        output::line(format!(
            "{verb}: {}",
            output::summary(self.outcome.current())
        ));
        for need in &self.still_needed {
            output::line(format!("pods still need {need}"));
        }
    }

    /// The steps of one release, in a few words.
    fn tally(&self, steps: &[&Step]) -> String {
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
            .filter(|step| self.saved_in(step).is_some())
            .count();
        if saved > 0 {
            tally += &format!(", saving {saved} of another's among the originals");
        }
        tally
    }

    fn describe(&self, step: &Step) -> String {
        let mut line = format!("{} {}", step.action, step.path.display());
        let is_routine = step.is_declared() || (step.role == Role::Plugin && self.after.is_empty());
        if !is_routine {
            line += &format!(" ({})", step.cause);
        }
        if let Some(dir) = self.saved_in(step) {
            line += &format!(", saving it in {}", dir.display());
        }
        line
    }
}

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
