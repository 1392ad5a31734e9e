//! `install`: brings the node to the settings, once.

use std::process::ExitCode;

use super::{Call, output};
use crate::desired::{Desired, Resolver};
use crate::error::{Error, Result};
use crate::model::warning::{Warning, WarningKind};
use crate::reconcile::{Goal, Node, Outcome, Run, survey};
use crate::settings::{Layout, Settings};

pub fn run(call: &Call<'_>) -> Result<ExitCode> {
    let layout = Layout::read(&call.layers)?;
    let node = Node::new(&layout);
    layout.check_apart(None)?;
    let workspace = node.state.workspace(call.is_dry_run());
    let run = call.run_on(&node, &workspace);
    let outcome = match apply_settings(call, &run) {
        Ok(outcome) if outcome.failures.is_empty() => outcome,
        failed if call.layers.declared.keep_last_good == Some(true) => keep_last_good(&run, failed)?,
        failed => failed.and_then(whole)?,
    };
    output::outcome(call, &layout.state_dir, &outcome);
    Ok(ExitCode::SUCCESS)
}

fn apply_settings(call: &Call<'_>, run: &Run<'_>) -> Result<Outcome> {
    let settings = Settings::read(&call.layers)?;
    let record = run.node.state.expected_record()?;
    let resolver =
        Resolver { settings: &settings, record: record.as_ref(), workspace: run.workspace, hooks: &call.hooks() };
    let Desired { goal, warnings } = resolver.resolve()?;
    let mut outcome = Outcome { warnings, ..Outcome::default() }.then(run.reconcile(&goal)?);
    if let Some((generation, lacking)) = outcome.lacking.take() {
        match resolver.replenish(&generation, &lacking) {
            Ok(()) => outcome = outcome.then(run.reconcile(&goal)?),
            Err(error) => {
                outcome.failures.iter_mut().take(1).for_each(|(_, first)| *first = error.clone().detail(&first.message))
            }
        }
    }
    Ok(outcome)
}

/// Succeeds if the recorded network can run, since a failing init container keeps flanneld down.
fn keep_last_good(run: &Run<'_>, failed: Result<Outcome>) -> Result<Outcome> {
    let (cause, earlier): (Option<Error>, Outcome) = match failed {
        Ok(outcome) => (outcome.failure(), outcome),
        Err(error) => (Some(error), Outcome::default()),
    };
    let Some(cause) = cause else { return Ok(earlier) };
    if !run.node.state.expected_record().is_ok_and(|record| record.is_some_and(|record| record.installed().is_some())) {
        return Err(cause);
    }
    let also = |error: Error| error.detail(format!("before that: {}", cause.line()));
    let mut outcome = earlier.then(run.reconcile(&Goal::Keep(None)).map_err(also)?);
    if !outcome.failures.is_empty() && !spares_the_network(&outcome) {
        return whole(outcome).map_err(also);
    }
    outcome.warnings.push(Warning::new(
        WarningKind::KeptLastGood,
        format!("the settings were not applied, and the last good state is kept: {}", cause.line()),
    ));
    Ok(outcome)
}

/// Whether every file that could not be mended is a plugin that the config does not need.
fn spares_the_network(outcome: &Outcome) -> bool {
    let Some(current) = outcome.record.as_ref().map(|record| &record.current) else { return false };
    let Some(Ok(config)) = current.config.as_ref().map(survey::parse) else { return false };
    let needed: Vec<_> = config.needs().iter().map(|need| current.bin_dir.join(&need.name)).collect();
    outcome.failures.iter().all(|(path, _)| path.starts_with(&current.bin_dir) && !needed.contains(path))
}

/// Fails if any file could not be mended.
pub fn whole(outcome: Outcome) -> Result<Outcome> {
    let Some(error) = outcome.failure() else { return Ok(outcome) };
    outcome.steps.iter().for_each(crate::state::intent::Step::log);
    Err(error)
}
