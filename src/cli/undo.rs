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
use crate::state::presence::Watcher;
use crate::sync::Flow;

pub fn run(call: &Call<'_>, goal: &Goal) -> Result<ExitCode> {
    let layout = call.layout()?;
    let flow = Flow::new(Arc::new(Node::new(&layout)), call.is_dry_run());

    let mut outcome = Outcome::default();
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

fn settings_will_return(watcher: Watcher) -> &'static str {
    match watcher {
        Watcher::Running | Watcher::InThisContainer => {
            "the running watcher follows this, but its next start, a change of its settings or the next `install` \
             applies the settings again; change or disable those too"
        }
        Watcher::Absent => {
            "the settings are applied again by the next `install`, and whenever `watch` starts or sees them change; \
             change or disable those too"
        }
    }
}
