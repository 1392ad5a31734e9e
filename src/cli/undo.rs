//! `rollback` and `uninstall`, which only choose another generation.

use std::process::ExitCode;
use std::sync::Arc;

use super::call::Call;
use super::outcome::report;
use crate::commit::{self, Outcome};
use crate::error::Result;
use crate::model::warning::WarningKind;
use crate::observe::node::Node;
use crate::plan::goal::Goal;
use crate::sync::Flow;

const SETTINGS_WILL_RETURN: &str = "a running watcher follows this, but the next `install`, watcher start or change of its settings \
applies the settings again; change or disable those too";

pub fn run(call: &Call<'_>, goal: &Goal) -> Result<ExitCode> {
    let layout = call.layout()?;
    let flow = Flow::new(Arc::new(Node::new(&layout)), call.is_dry_run());

    let mut outcome = Outcome::default();
    let result = flow
        .reach(goal, &call.options(), None, &mut outcome)
        .and_then(|()| outcome.check());
    if let Err(cause) = &result {
        commit::note_refusal(&flow.node, &call.options(), cause);
    }
    if outcome.changed() {
        outcome.warn(WarningKind::SettingsWillReturn, SETTINGS_WILL_RETURN);
    }
    report(call, &layout, &flow.node, &outcome, result)
}
