//! Judges the node without writing to it, and runs the programs that a judgement asks about. None
//! of this holds the lock while a program runs.

use super::access::Node;
use super::plugin_files::PluginFiles;
use super::program::Program;
use super::read::{self, Observer};
use super::snapshot::{ProgramResults, Snapshot, StoredState};
use crate::state::Lock;
use crate::sys::parallel;

/// An answer may lead to another question, as from the runtime to its plugins to a trial.
const MAX_ROUNDS: usize = 8;

/// Slow questions that a feature asks beside the snapshot, and answers for itself.
pub trait Questions {
    /// Drops the open questions. The judgement that follows asks again for what it still needs.
    fn forget(&self);
    fn are_open(&self) -> bool;
    fn answer(&mut self, files: PluginFiles<'_>);
}

/// For a judgement that needs nothing but the snapshot.
impl Questions for () {
    fn forget(&self) {}

    fn are_open(&self) -> bool {
        false
    }

    fn answer(&mut self, _: PluginFiles<'_>) {}
}

/// Repeats `judge` until every question of it that can be answered has been, and returns its last
/// result. It waits a little for a running change to end.
pub fn inspect<T>(node: &Node, judge: impl Fn(&Snapshot) -> T) -> T {
    inspect_with(node, (), |snapshot, ()| judge(snapshot))
}

/// Like `inspect`, for a feature that has questions of its own.
pub fn inspect_with<Q: Questions, T>(
    node: &Node,
    questions: Q,
    judge: impl Fn(&Snapshot, &Q) -> T,
) -> T {
    let pause = node.state.pause_writers();
    judge_fully(node, node.stored_state(), pause, questions, judge)
}

/// Like `inspect`, for a judgement that needs nothing of the state dir, and so waits for no writer.
pub fn consult<T>(node: &Node, judge: impl Fn(&Snapshot) -> T) -> T {
    judge_fully(node, StoredState::default(), None, (), |snapshot, ()| {
        judge(snapshot)
    })
}

/// `pause` keeps writers out until the files have been read once.
fn judge_fully<Q: Questions, T>(
    node: &Node,
    books: StoredState,
    pause: Option<Lock>,
    mut questions: Q,
    judge: impl Fn(&Snapshot, &Q) -> T,
) -> T {
    let study = |observer: &mut Observer<'_>, questions: &Q| {
        observer.run_until_read(|snapshot| {
            questions.forget();
            judge(snapshot, questions)
        })
    };
    let mut observer = Observer::new(node, books, ProgramResults::default());
    let mut result = study(&mut observer, &questions);
    drop(pause);

    let workspace = &node.state.workspace(&node.root, true);
    let files = PluginFiles { node, workspace };
    for _ in 0..MAX_ROUNDS {
        if !observer.program_results().has_questions() && !questions.are_open() {
            break;
        }
        ask_programs(files, observer.program_results());
        questions.answer(files);
        result = study(&mut observer, &questions);
    }
    result
}

/// Runs each program that `results` has an open question for. Returns true if every plugin ran.
///
/// A plugin that has changed or gone meanwhile gets no answer, and the next judgement asks anew.
pub fn ask_programs(files: PluginFiles<'_>, results: &mut ProgramResults) -> bool {
    results
        .containerd_release
        .fill(|()| Ok(read::release(&files.node.root)));
    results
        .releases
        .fill(|program| Ok(read::ask_release(&files.callable(program)?.executable)));

    let programs: Vec<Program> = results.versions.take_asked().into_iter().collect();
    let callables: Vec<_> = programs
        .iter()
        .map(|program| files.callable(program))
        .collect();
    let replies = parallel::map(&callables, |callable| {
        read::ask_versions(&callable.as_ref().map_err(Clone::clone)?.executable)
    });
    let mut all_ran = true;
    for (program, reply) in programs.iter().zip(replies) {
        if files.still_holds([program], &reply) {
            all_ran &= reply.as_ref().is_ok_and(|answer| !answer.is_failure());
            results.versions.insert(program.clone(), reply);
        }
    }
    all_ran
}
