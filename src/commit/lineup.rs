//! Makes plugins callable before they are installed, and asks them for their versions. None of this
//! needs the lock.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use nix::sys::memfd::{MFdFlags, memfd_create};

use super::content;
use super::run::Run;
use crate::error::{Context, Kind, Result};
use crate::model::digest::Digest;
use crate::model::generation::PLUGIN_MODE;
use crate::model::names::{base_name, parent};
use crate::observe::look;
use crate::observe::observation::{Build, Program};
use crate::observe::probe::{self, Executable};
use crate::plan::Answers;
use crate::sys::durable::{self, NewFile};
use crate::sys::{file, parallel};

/// A plugin that can be called for as long as this lives.
pub struct Callable {
    pub executable: Executable,
    /// Its bytes, where the temporary folder of a dry run is on a noexec mount.
    _in_memory: Option<File>,
}

/// A plugin that has changed or gone meanwhile gets no answer, and the next plan asks anew.
pub fn ask(run: Run<'_>, questions: &BTreeSet<Program>) -> Result<Answers> {
    let mut callables = Vec::new();
    for program in questions {
        match callable(run, program) {
            Err(error) if error.kind == Kind::StateDamaged => {}
            callable => callables.push((program, callable?)),
        }
    }

    let replies = parallel::map(&callables, |(_, callable)| probe::versions(&callable.executable));
    let mut answers = Answers::new();
    for ((program, _), reply) in callables.iter().zip(replies) {
        if is_unchanged(run, program)? {
            answers.insert((*program).clone(), reply?);
        }
    }
    Ok(answers)
}

fn is_unchanged(run: Run<'_>, program: &Program) -> Result<bool> {
    Ok(matches!(program.build, Build::Coming(_)) || look::in_place(run.node, &program.path)? == Some(program.build))
}

pub fn callable(run: Run<'_>, program: &Program) -> Result<Callable> {
    let Build::Coming(digest) = program.build else {
        return Ok(Callable { executable: Executable::on_node(&run.node.root, &program.path), _in_memory: None });
    };
    let mut copy = copy_on_node(run, &program.path, digest)?;

    let mut in_memory = None;
    if durable::is_noexec(&copy) {
        let mut memory = File::from(memfd_create("plugin", MFdFlags::MFD_CLOEXEC).doing("run", &copy)?);
        std::io::copy(&mut file::open_regular(&copy).doing("read", &copy)?, &mut memory).doing("run", &copy)?;
        copy = format!("/proc/{}/fd/{}", std::process::id(), memory.as_raw_fd()).into();
        in_memory = Some(memory);
    }

    // It is called by its own name, from which some programs pick their role.
    let folder = run.workspace.hidden(parent(&program.path))?.name_inside();
    let link = folder.join(base_name(&program.path));
    fs::create_dir(&folder).and_then(|()| symlink(&copy, &link)).doing("create", &link)?;
    Ok(Callable { executable: Executable::at(&link), _in_memory: in_memory })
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
