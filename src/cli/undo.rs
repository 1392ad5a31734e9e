//! `rollback` and `uninstall`, which only choose another generation.

use std::process::ExitCode;

use super::{Call, install, output};
use crate::error::Result;
use crate::model::warning::{Warning, WarningKind};
use crate::reconcile::{Goal, Node};

const SETTINGS_WILL_RETURN: &str = "a running watcher follows this, but the next `install`, watcher start or change of its settings \
applies the settings again; change or disable those too";

pub fn run(call: &Call<'_>, goal: &Goal) -> Result<ExitCode> {
    let layout = call.layout()?;
    let node = Node::new(&layout);
    let workspace = node.state.workspace(call.is_dry_run());
    // Only the originals serve without a record. Otherwise a damaged one is left for `install` to deal with.
    if !matches!(goal, Goal::Uninstall { restore: true })
        && !node.state.expected_record().is_ok_and(|record| record.is_some())
    {
        node.state
            .record()
            .map_err(|error| error.remedy("run `install` with the node's settings first, which rebuilds it"))?;
    }
    let mut outcome = install::whole(call.run_on(&node, &workspace).reconcile(goal)?)?;
    if outcome.changed() {
        outcome.warnings.push(Warning::new(WarningKind::SettingsWillReturn, SETTINGS_WILL_RETURN));
    }
    output::outcome(call, &layout.state_dir, &outcome);
    Ok(ExitCode::SUCCESS)
}
