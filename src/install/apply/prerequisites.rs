//! The slow work that a plan asks for: running plugins, and trying configs. It is done without the
//! lock, between two attempts.

use std::collections::BTreeSet;

use super::run::Run;
use crate::node::{ProgramResults, ask_programs};
use crate::state::Generation;
use crate::sys::Digest;
use crate::trial::Trials;

/// Slow work that a goal turns out to need. It is done without the lock, and then the run tries
/// again.
#[derive(Clone, Default)]
pub struct Prerequisites {
    pub generation: Generation,
    /// Plugins of that generation of which no good copy is left.
    pub blobs: BTreeSet<Digest>,
    /// What is known so far, with the questions that are open.
    pub questions: ProgramsAndTrials,
}

/// What the plugins and the trials have told so far, with the questions that are still open.
#[derive(Clone, Default)]
pub struct ProgramsAndTrials {
    pub programs: ProgramResults,
    pub trials: Trials,
}

impl ProgramsAndTrials {
    pub fn has_questions(&self) -> bool {
        self.programs.has_questions() || self.trials.verdicts.is_asked()
    }

    pub fn forget_questions(&self) {
        self.programs.forget_questions();
        self.trials.verdicts.take_asked();
    }

    /// Leaves open only what the choice of a runtime and of its config may depend on.
    pub fn narrow_to_runtime(&self) {
        self.programs.narrow_to_runtime();
        self.trials.verdicts.take_asked();
    }

    /// Answers the open questions.
    pub fn fill(&mut self, run: Run<'_>) {
        if ask_programs(run.plugin_files(), &mut self.programs) {
            let cancel = run.options.cancel.as_ref();
            let is_cancelled = || cancel.is_some_and(|receiver| receiver.has_changed().is_err());
            self.trials.run(run.plugin_files(), &is_cancelled);
        } else {
            // The next plan most likely refuses the plugin that failed. If it does not, it asks
            // for its trials again.
            self.trials.verdicts.take_asked();
        }
    }
}
