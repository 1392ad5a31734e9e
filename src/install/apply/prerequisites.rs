//! The slow work that a plan asks for: fetching plugins, running them, and trying configs. It is
//! done without the lock, between two attempts.

use std::collections::BTreeSet;

use super::run::Run;
use crate::node::{ProgramResults, ask_programs};
use crate::state::Generation;
use crate::sys::Digest;
use crate::trial::Trials;

/// The slow work that must be done before the next attempt can get further.
#[derive(Clone, Default)]
pub struct Prerequisites {
    /// The target of the attempt, which says where each plugin comes from.
    pub generation: Generation,
    /// The digests of the plugins to refill, because no good copy of them is left.
    pub missing_blobs: BTreeSet<Digest>,
    /// The answers so far, together with the open questions.
    pub questions: PluginAnswers,
}

/// What we have learnt by running programs, chiefly plugins, together with the questions that are
/// still open. The planner opens a question by looking up an answer that is not here yet.
#[derive(Clone, Default)]
pub struct PluginAnswers {
    /// The CNI versions of the plugins, and the releases of programs such as containerd.
    pub programs: ProgramResults,
    /// The verdicts of trying configs on a throwaway pod.
    pub trials: Trials,
}

impl PluginAnswers {
    /// Returns true if a program still has to be asked, or a trial has to be run.
    pub fn has_questions(&self) -> bool {
        self.programs.has_questions() || self.trials.verdicts.is_asked()
    }

    /// Drops the open questions, and keeps the answers.
    pub fn forget_questions(&self) {
        self.programs.forget_questions();
        self.trials.verdicts.take_asked();
    }

    /// Drops the open questions, except for those that may decide which runtime is in use and which
    /// config it loads.
    pub fn narrow_to_runtime(&self) {
        self.programs.narrow_to_runtime();
        self.trials.verdicts.take_asked();
    }

    /// Runs the programs that have open questions and then, if every plugin ran, the trials.
    pub fn answer_questions(&mut self, run: Run<'_>) {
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
