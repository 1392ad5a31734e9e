//! `rollback` and `uninstall`, which only choose another generation.

use std::process::ExitCode;
use std::sync::Arc;

use super::call::Invocation;
use super::outcome::report;
use crate::commit::{self, RunOutcome};
use crate::error::Result;
use crate::model::warning::WarningKind;
use crate::observe::node::Node;
use crate::plan::goal::Goal;
use crate::state::presence::WatcherPresence;
use crate::sync::Installer;

pub fn run(call: &Invocation<'_>, goal: &Goal) -> Result<ExitCode> {
    let layout = call.layout()?;
    let flow = Installer::new(Arc::new(Node::new(&layout)), call.is_dry_run());

    let mut outcome = RunOutcome::default();
    let result = flow
        .reach(goal, &call.options(), None, &mut outcome)
        .and_then(|()| outcome.check());
    match &result {
        Ok(()) => commit::forget_refused_settings(&flow.node, &call.options()),
        Err(cause) => commit::note_refusal(&flow.node, &call.options(), cause),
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
