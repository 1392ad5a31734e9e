//! The slow work that a plan asks for: fetching plugins, running them, and trying configs. It is
//! done without the lock, between two attempts.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicBool, Ordering};

use super::run::Run;
use crate::node::{ProgramResults, ask_programs};
use crate::state::Generation;
use crate::sys::{Digest, parallel};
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

    /// Runs the programs that have open questions, and beside them the trials.
    ///
    /// The trials are given up if a plugin does not run, since the next plan most likely refuses
    /// that plugin. If it does not, it asks for its trials again.
    pub fn answer_questions(&mut self, run: Run<'_>) {
        let files = run.plugin_files();
        // Both sides need the same copies, which are made once. Each side meets any error again.
        for program in self.programs.versions.asked() {
            let _ = files.callable(&program);
        }
        let has_failure = AtomicBool::new(false);
        let is_cancelled = || {
            let mut cancel = run.options.cancel.iter();
            has_failure.load(Ordering::Relaxed)
                || cancel.any(|receiver| receiver.has_changed().is_err())
        };
        let mut trials = self.trials.clone();
        parallel::both(
            || has_failure.store(!ask_programs(files, &mut self.programs), Ordering::Relaxed),
            || trials.run(files, &is_cancelled),
        );
        if has_failure.into_inner() {
            self.trials.verdicts.take_asked();
        } else {
            self.trials = trials;
        }
    }
}
