//! Answers a snapshot's questions for programs: asks plugins about themselves, and has configs
//! tried. None of this needs the lock.

use std::collections::BTreeMap;

use super::callable::callable;
use super::run::{Options, Run};
use super::verdicts;
use crate::error::{Kind, Result};
use crate::model::program::Program;
use crate::observe::node::Node;
use crate::observe::observer::{Observer, is_unchanged};
use crate::observe::{firewall, namespaces, peers, probe, runtime, traffic};
use crate::snapshot::Snapshot;
use crate::snapshot::answers::Answers;
use crate::snapshot::change::Books;
use crate::snapshot::trial::Trial;
use crate::sys::parallel;

/// An answer may lead to another question, as from the runtime to its plugins to a trial.
const MAX_ROUNDS: usize = 8;

/// Judges the node without writing to it, with every question answered that can be.
pub fn inspect<T>(node: &Node, judge: impl Fn(&Snapshot) -> T) -> T {
    let pause = node.state.pause_writers();
    let mut observer = Observer::new(node, node.books(), Answers::default());
    let result = observer.study(&judge);
    drop(pause);
    answer_all(node, observer, result, judge)
}

/// Like `inspect`, for a judgement that needs nothing of the state dir, and so waits for no writer.
pub fn consult<T>(node: &Node, judge: impl Fn(&Snapshot) -> T) -> T {
    let mut observer = Observer::new(node, Books::default(), Answers::default());
    let result = observer.study(&judge);
    answer_all(node, observer, result, judge)
}

fn answer_all<T>(
    node: &Node,
    mut observer: Observer<'_>,
    mut result: T,
    judge: impl Fn(&Snapshot) -> T,
) -> T {
    let workspace = node.state.workspace(&node.root, true);
    let options = Options {
        dry_run: true,
        ..Options::default()
    };
    for _ in 0..MAX_ROUNDS {
        if !observer.answers().has_questions() {
            break;
        }
        examine(
            Run {
                node,
                workspace: &workspace,
                options: &options,
            },
            observer.answers(),
        );
        result = observer.study(&judge);
    }
    result
}

/// A plugin that has changed or gone meanwhile gets no answer, and the next plan asks anew.
pub fn examine(run: Run<'_>, answers: &mut Answers) {
    let root = &run.node.root;
    answers
        .containerd_release
        .fill(|()| Ok(runtime::containerd_release(root)));
    answers
        .firewalls
        .fill(|family| firewall::read(root, *family));
    answers
        .nat_chains
        .fill(|(family, chain)| firewall::has_nat_chain(root, *family, chain));
    answers.sightings.fill(|asked| peers::examine(asked));
    answers
        .namespaces
        .fill(|noted| namespaces::read(root, noted));
    answers.pod_replies.fill(|aims| traffic::probe(root, aims));
    answers.discards.fill(|asked| peers::discards(asked));
    answers
        .releases
        .fill(|program| Ok(probe::release(&callable(run, program)?.executable)));

    let programs: Vec<Program> = answers.versions.take_asked().into_iter().collect();
    let callables: Vec<_> = programs
        .iter()
        .map(|program| callable(run, program))
        .collect();
    let replies = parallel::map(&callables, |callable| {
        probe::versions(&callable.as_ref().map_err(Clone::clone)?.executable)
    });
    let mut has_failure = false;
    for (program, reply) in programs.iter().zip(replies) {
        if still_holds(run, [program], &reply) {
            has_failure |= reply.as_ref().map_or(true, |answer| answer.is_failure());
            answers.versions.insert(program.clone(), reply);
        }
    }

    // The plan most likely refuses such a plugin. If not, it asks for its trials again.
    for trial in answers.verdicts.take_asked() {
        if !has_failure {
            try_config(run, trial, answers);
        }
    }
}

/// Whether `result` is about the builds that were asked for, and we had a good copy of each.
fn still_holds<'p, T>(
    run: Run<'_>,
    programs: impl IntoIterator<Item = &'p Program>,
    result: &Result<T>,
) -> bool {
    let lacks_copy = result
        .as_ref()
        .is_err_and(|error| error.kind == Kind::StateDamaged);
    !lacks_copy
        && programs
            .into_iter()
            .all(|it| is_unchanged(run.node, it) != Ok(false))
}

fn try_config(run: Run<'_>, question: Trial, answers: &mut Answers) {
    let mut to_keep = BTreeMap::new();
    let verdict = verdicts::reach(run, &question, &mut to_keep);
    let both = std::iter::once(&question).chain(question.baseline.as_deref());
    if still_holds(run, both.flat_map(|it| it.programs.values()), &verdict) {
        answers.to_keep.extend(to_keep);
        answers.verdicts.insert(question, verdict);
    }
}
