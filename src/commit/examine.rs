//! Answers a snapshot's questions for programs: makes plugins callable before they are installed,
//! asks them about themselves, and has configs tried. None of this needs the lock.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use nix::sys::memfd::{MFdFlags, memfd_create};

use super::content;
use super::run::{Options, Run};
use crate::error::{Context, Kind, Result};
use crate::model::digest::Digest;
use crate::model::generation::PLUGIN_MODE;
use crate::model::names::{base_name, parent};
use crate::model::program::{Build, Program};
use crate::model::verdict::{Verdict, VerdictKind};
use crate::observe::node::Node;
use crate::observe::observer::{Observer, is_unchanged};
use crate::observe::probe::{self, Executable};
use crate::observe::{firewall, runtime};
use crate::snapshot::Snapshot;
use crate::snapshot::answers::Answers;
use crate::snapshot::change::Books;
use crate::snapshot::trial::{Declared, Trial};
use crate::sys::durable::{self, NewFile};
use crate::sys::{file, parallel};
use crate::trial;

/// An answer may lead to another question, as from the runtime to its plugins to a trial.
const MAX_ROUNDS: usize = 8;

/// A plugin that can be called for as long as this lives.
struct Callable {
    executable: Executable,
    /// Its bytes on the disk.
    file: PathBuf,
    /// Its bytes again, where the temporary folder of a dry run is on a noexec mount.
    _in_memory: Option<File>,
}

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
        .fill(|family| Ok(firewall::filter_tables(*family)));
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
    let verdict = reach_verdict(run, &question, &mut to_keep);
    if still_holds(run, question.programs.values(), &verdict) {
        answers.to_keep.extend(to_keep);
        answers.verdicts.insert(question, verdict);
    }
}

fn reach_verdict(
    run: Run<'_>,
    question: &Trial,
    to_keep: &mut BTreeMap<Digest, Verdict>,
) -> Result<Verdict> {
    let mut files = BTreeMap::new();
    for (name, program) in &question.programs {
        files.insert(name.clone(), callable(run, program)?.file);
    }
    let verdict = match &question.job {
        Ok(job) => trial::run(job, &files)?,
        Err(unfair) => Verdict::not_tried(unfair.clone()),
    };
    let Some(declared) = &question.declared else {
        return Ok(verdict);
    };

    let keys = Keys::of(run, question, declared, &files)?;
    if verdict.kind != VerdictKind::NotTried {
        to_keep.extend([
            (keys.exact, verdict.clone()),
            (keys.ours_only, verdict.clone()),
        ]);
        return Ok(verdict);
    }
    // A process that cannot try honours the verdict of one that could.
    let kept: BTreeMap<Digest, Verdict> = run.node.state.verdicts()?.into_iter().collect();
    let failure = kept
        .get(&keys.ours_only)
        .filter(|kept| kept.kind == VerdictKind::Failed);
    Ok(kept
        .get(&keys.exact)
        .or(failure)
        .cloned()
        .unwrap_or(verdict))
}

/// The two digests under which the state dir keeps a verdict.
struct Keys {
    /// Of the config and all of its plugins.
    exact: Digest,
    /// Of the config and the plugins that only we write. So a failure stands even once another
    /// installer has replaced a plugin of its own.
    ours_only: Digest,
}

impl Keys {
    fn of(
        run: Run<'_>,
        question: &Trial,
        declared: &Declared,
        files: &BTreeMap<String, PathBuf>,
    ) -> Result<Self> {
        let (mut exact, mut ours_only) = (declared.config.to_string(), declared.config.to_string());
        for (name, program) in &question.programs {
            let digest = match program.build {
                Build::Coming(digest) => Some(digest),
                Build::InPlace(_) => run
                    .node
                    .entries
                    .read(&files[name])?
                    .and_then(|it| it.digest()),
            };
            let name_and_digest =
                format!(" {name} {}", digest.map(String::from).unwrap_or_default());
            exact += &name_and_digest;
            if declared.guarded.contains(name) {
                ours_only += &name_and_digest;
            }
        }
        Ok(Self {
            exact: Digest::of(exact.as_bytes()),
            ours_only: Digest::of(ours_only.as_bytes()),
        })
    }
}

fn callable(run: Run<'_>, program: &Program) -> Result<Callable> {
    let Build::Coming(digest) = program.build else {
        let executable = Executable::on_node(&run.node.root, program);
        return Ok(Callable {
            file: executable.file.clone(),
            executable,
            _in_memory: None,
        });
    };
    let file = copy_on_node(run, &program.file, digest)?;
    let mut copy = file.clone();

    let mut in_memory = None;
    if durable::is_noexec(&copy) {
        let mut memory =
            File::from(memfd_create("plugin", MFdFlags::MFD_CLOEXEC).doing("run", &copy)?);
        std::io::copy(
            &mut file::open_regular(&copy).doing("read", &copy)?,
            &mut memory,
        )
        .doing("run", &copy)?;
        copy = format!("/proc/{}/fd/{}", std::process::id(), memory.as_raw_fd()).into();
        in_memory = Some(memory);
    }

    // It is called by its own name, from which some programs pick their role.
    let folder = run.workspace.hidden(parent(&program.path))?.name_inside();
    let link = folder.join(base_name(&program.path));
    fs::create_dir(&folder)
        .and_then(|()| symlink(&copy, &link))
        .doing("create", &link)?;
    Ok(Callable {
        executable: Executable::at(&link),
        file,
        _in_memory: in_memory,
    })
}

/// An executable copy in the hidden folder, which staging will take over.
fn copy_on_node(run: Run<'_>, path: &Path, digest: Digest) -> Result<PathBuf> {
    let hidden = run.workspace.hidden(parent(path))?;
    let copy = hidden.copy_of(digest);
    if !copy.is_file() {
        let draft = hidden.name_inside();
        let mut file = NewFile::create(&draft)?;
        content::fill(run, &mut file, path, digest)?;
        drop(file.into_unsynced());
        fs::rename(&draft, &copy).doing("rename", &draft)?;
    }
    NewFile::resume(&copy)?.set_mode(PLUGIN_MODE)?;
    Ok(copy)
}
