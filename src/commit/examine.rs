//! Answers a plan's questions: makes plugins callable before they are installed, asks them for
//! their versions, and has the configs tried. None of this needs the lock.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use nix::sys::memfd::{MFdFlags, memfd_create};

use super::content;
use super::run::{Run, Wants};
use crate::error::{Context, Kind, Result};
use crate::model::digest::Digest;
use crate::model::generation::{Generation, PLUGIN_MODE};
use crate::model::names::{base_name, parent};
use crate::model::verdict::{Verdict, VerdictKind};
use crate::observe::look;
use crate::observe::probe::{self, Answer, Executable};
use crate::observe::surroundings::Surroundings;
use crate::plan::questions::{Answers, Trial};
use crate::snapshot::config_file::{Build, Program};
use crate::sys::durable::{self, NewFile};
use crate::sys::{file, parallel};
use crate::trial::{self, Candidate};

/// A plugin that can be called for as long as this lives.
struct Callable {
    executable: Executable,
    /// Its bytes on the disk.
    file: PathBuf,
    /// Its bytes again, where the temporary folder of a dry run is on a noexec mount.
    _in_memory: Option<File>,
}

/// What has changed or gone meanwhile gets no answer, and the next plan asks anew.
pub fn examine(run: Run<'_>, wants: &Wants, answers: &mut Answers) -> Result<()> {
    let questions = &wants.questions;
    answers.versions.extend(ask(run, &questions.versions)?);
    if let Some(subnet_paths) = &questions.surroundings {
        answers.surroundings = Some(Surroundings::read(&run.node.root, subnet_paths)?);
    }

    for question in &questions.trials {
        // The plan refuses such a plugin, or else asks again with no other question.
        let cannot_run = |program| {
            matches!(
                answers.versions.get(program),
                Some(Answer::Failed(_) | Answer::Defective(_))
            )
        };
        if !questions.versions.is_empty() && question.programs.values().any(cannot_run) {
            continue;
        }
        match try_config(run, &wants.generation, question, answers) {
            Err(error) if error.kind == Kind::StateDamaged => {}
            tried => tried?,
        }
    }
    Ok(())
}

fn ask(run: Run<'_>, programs: &BTreeSet<Program>) -> Result<BTreeMap<Program, Answer>> {
    let mut callables = Vec::new();
    for program in programs {
        match callable(run, program) {
            Err(error) if error.kind == Kind::StateDamaged => {}
            callable => callables.push((program, callable?)),
        }
    }

    let replies = parallel::map(&callables, |(_, callable)| {
        probe::versions(&callable.executable)
    });
    let mut answers = BTreeMap::new();
    for ((program, _), reply) in callables.iter().zip(replies) {
        if is_unchanged(run, program)? {
            answers.insert((*program).clone(), reply?);
        }
    }
    Ok(answers)
}

fn try_config(
    run: Run<'_>,
    target: &Generation,
    question: &Trial,
    answers: &mut Answers,
) -> Result<()> {
    let (Some(config), Some(surroundings)) =
        (target.files[&question.path].config(), &answers.surroundings)
    else {
        return Ok(());
    };
    let mut plugins = BTreeMap::new();
    let (mut all, mut ours) = (question.sha256.to_string(), question.sha256.to_string());
    for (name, program) in &question.programs {
        let file = callable(run, program)?.file;
        let digest = match program.build {
            Build::Coming(digest) => Some(digest),
            Build::InPlace(_) => run
                .node
                .entries
                .read(&file)?
                .and_then(|found| found.digest()),
        };
        let part = format!(" {name} {}", digest.map(String::from).unwrap_or_default());
        all += &part;
        if target.files.contains_key(&program.path) && !target.shares(&program.path) {
            ours += &part;
        }
        plugins.insert(name.clone(), file);
    }
    let (all, ours) = (Digest::of(all.as_bytes()), Digest::of(ours.as_bytes()));

    let verdict = trial::run(&Candidate {
        root: &run.node.root,
        surroundings,
        config: &config.network,
        is_conflist: config.is_conflist,
        keep_chained: &target.rules.keep_chained,
        plugins: &plugins,
        flanneld_writes: question.flanneld_writes.as_deref(),
    });
    for program in question.programs.values() {
        if !is_unchanged(run, program)? {
            return Ok(());
        }
    }

    // A process that cannot try honours the verdict of one that could. A failure stands even once
    // another installer has replaced a plugin of its own.
    let mut verdict = verdict?;
    if verdict.kind != VerdictKind::NotTried {
        answers
            .to_keep
            .extend([(all, verdict.clone()), (ours, verdict.clone())]);
    } else {
        let kept: BTreeMap<Digest, Verdict> = run.node.state.verdicts()?.into_iter().collect();
        let failure = kept
            .get(&ours)
            .filter(|kept| kept.kind == VerdictKind::Failed);
        verdict = kept.get(&all).or(failure).cloned().unwrap_or(verdict);
    }
    answers.verdicts.insert(question.clone(), verdict);
    Ok(())
}

fn is_unchanged(run: Run<'_>, program: &Program) -> Result<bool> {
    Ok(matches!(program.build, Build::Coming(_))
        || look::in_place(run.node, &program.path)? == Some(program.build))
}

fn callable(run: Run<'_>, program: &Program) -> Result<Callable> {
    let Build::Coming(digest) = program.build else {
        let executable = Executable::on_node(&run.node.root, &program.path);
        return Ok(Callable {
            file: executable.file.clone(),
            executable,
            _in_memory: None,
        });
    };
    let file = copy_on_node(run, &program.path, digest)?;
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
