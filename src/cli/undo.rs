//! `rollback` and `uninstall`, which only choose another generation.

use std::process::ExitCode;
use std::sync::Arc;

use super::invocation::Invocation;
use super::outcome::report;
use crate::install::{self, Goal, Installer, RunOutcome};
use crate::node::Node;
use crate::state::WatcherPresence;
use crate::sys::{Result, WarningKind};

pub fn run(call: &Invocation<'_>, goal: &Goal) -> Result<ExitCode> {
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
