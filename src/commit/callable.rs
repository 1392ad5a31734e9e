//! Makes a plugin callable before it is installed.

use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use nix::sys::memfd::{MFdFlags, memfd_create};

use super::content;
use super::run::Run;
use crate::error::{Context, Result};
use crate::model::digest::Digest;
use crate::model::generation::PLUGIN_MODE;
use crate::model::names::{base_name, parent};
use crate::model::program::{Build, Program};
use crate::observe::probe::Executable;
use crate::sys::durable::{self, NewFile};
use crate::sys::file;

/// A plugin that can be called for as long as this lives.
pub struct Callable {
    pub executable: Executable,
    /// Its bytes on the disk.
    pub file: PathBuf,
    /// Its bytes again, where the temporary folder of a dry run is on a noexec mount.
    _in_memory: Option<File>,
}

pub fn callable(run: Run<'_>, program: &Program) -> Result<Callable> {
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
