//! The whole ask-then-read loop, for commands that only look at the node.
//!
//! `Observer` reads the files that a judgement asks for. This file adds the outer loop, which runs
//! the programs that the judgement asks about. No program runs while the lock is held.

use super::access::Node;
use super::plugin_files::PluginFiles;
use super::program::Program;
use super::read::{self, Executable, Observer};
use super::snapshot::{ProgramResults, Snapshot, StoredState};
use crate::state::Lock;
use crate::sys::{Result, parallel};

/// How often programs are run for one judgement. An answer may lead to another question, as from
/// the runtime to its plugins to a trial.
const MAX_ROUNDS: usize = 8;

/// Slow questions that a feature keeps outside the snapshot and answers itself, such as the probes
/// of `doctor`.
pub trait Questions {
    /// Drops the open questions. The judgement that follows asks again for what it still needs.
    fn forget(&self);
    /// Returns true if the last judgement asked for something that has no answer yet.
    fn are_open(&self) -> bool;
    /// Finds the answers to the open questions. This is called without the lock.
    fn answer(&mut self, files: PluginFiles<'_>);
}

/// No extra questions, for a judgement that needs nothing but the snapshot.
impl Questions for () {
    fn forget(&self) {}

    fn are_open(&self) -> bool {
        false
    }

    fn answer(&mut self, _: PluginFiles<'_>) {}
}

/// Calls `judge` on a snapshot of the node, finds out what it asked for, and repeats until it has
/// no open question. Returns the last result of `judge`, which should have no side effects.
///
/// If another process is changing the node, this first waits a few seconds for it to finish.
pub fn inspect<T>(node: &Node, judge: impl Fn(&Snapshot) -> T) -> T {
    inspect_with(node, (), |snapshot, ()| judge(snapshot))
}

/// Works like `inspect`, and also answers a feature's own `questions` between the rounds.
pub fn inspect_with<Q: Questions, T>(
    node: &Node,
    questions: Q,
    judge: impl Fn(&Snapshot, &Q) -> T,
) -> T {
    let pause = node.state.pause_writers();
    judge_until_answered(node, node.stored_state(), pause, questions, judge)
}

/// Works like `inspect`, but does not read the record or wait for a running change. The snapshot's
/// stored state is empty.
pub fn inspect_without_state<T>(node: &Node, judge: impl Fn(&Snapshot) -> T) -> T {
    judge_until_answered(node, StoredState::default(), None, (), |snapshot, ()| {
        judge(snapshot)
    })
}

/// Repeats `judge` until no question about files, programs or `questions` is open, or `MAX_ROUNDS`
/// have passed.
///
/// `pause` is the shared lock that keeps writers out. It is released once the files have been read
/// for the first time, before any program runs.
fn judge_until_answered<Q: Questions, T>(
    node: &Node,
    stored: StoredState,
    pause: Option<Lock>,
    mut questions: Q,
    judge: impl Fn(&Snapshot, &Q) -> T,
) -> T {
    let judge_with_files = |observer: &mut Observer<'_>, questions: &Q| {
        observer.run_until_read(|snapshot| {
            questions.forget();
            judge(snapshot, questions)
        })
    };
    let mut observer = Observer::new(node, stored, ProgramResults::default());
    let mut result = judge_with_files(&mut observer, &questions);
    drop(pause);

    let workspace = &node.state.workspace(&node.root, true);
    let files = PluginFiles { node, workspace };
    for _ in 0..MAX_ROUNDS {
        if !observer.program_results().has_questions() && !questions.are_open() {
            break;
        }
        ask_programs(files, observer.program_results());
        questions.answer(files);
        result = judge_with_files(&mut observer, &questions);
    }
    result
}

/// Runs each program that `results` has an open question for, and stores the answers there. Returns
/// false if a plugin that was asked for its CNI versions failed, or could not be started.
///
/// A plugin that has changed or gone since the snapshot saw it gets no answer about its versions,
/// and the next judgement asks again.
pub fn ask_programs(files: PluginFiles<'_>, results: &mut ProgramResults) -> bool {
    results
        .runtime_releases
        .fill(|kind| Ok(read::ask_runtime_release(&files.node.root, *kind)));

    let programs = Vec::from_iter(results.releases.take_asked());
    let releases = run_each(files, &programs, |plugin| Ok(read::ask_release(plugin)));
    for (program, release) in programs.into_iter().zip(releases) {
        results.releases.insert(program, release);
    }

    let programs = Vec::from_iter(results.versions.take_asked());
    let replies = run_each(files, &programs, read::ask_versions);
    let mut all_ran = true;
    for (program, reply) in programs.iter().zip(replies) {
        if files.is_result_current([program], &reply) {
            all_ran &= reply.as_ref().is_ok_and(|answer| !answer.is_failure());
            results.versions.insert(program.clone(), reply);
        }
    }
    all_ran
}

/// Makes each of `programs` callable, and then lets `ask` run them side by side.
fn run_each<T: Send>(
    files: PluginFiles<'_>,
    programs: &[Program],
    ask: impl Fn(&Executable) -> Result<T> + Sync,
) -> Vec<Result<T>> {
    let callables = Vec::from_iter(programs.iter().map(|program| files.callable(program)));
    parallel::map(&callables, |callable| {
        ask(&callable.as_ref().map_err(Clone::clone)?.executable)
    })
}
