//! Finds verified bytes for a plugin, and makes it callable before it is installed.

use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use nix::sys::memfd::{MFdFlags, memfd_create};

use super::access::Node;
use super::program::{Build, Program};
use super::read::{self, Executable};
use crate::state::{self, PLUGIN_MODE, Workspace};
use crate::sys::durable::{self, NewFile};
use crate::sys::{Context, Digest, ErrorKind, Result, base_name, file, parent};

/// A plugin that can be called for as long as this lives.
pub struct Callable {
    pub executable: Executable,
    /// Its bytes on the disk.
    pub file: PathBuf,
    /// Its bytes again, where the temporary folder of a dry run is on a noexec mount.
    _in_memory: Option<File>,
}

/// The places where a run finds the bytes of a plugin: its workspace, the state dir and the node.
#[derive(Clone, Copy)]
pub struct PluginFiles<'a> {
    pub node: &'a Node,
    pub workspace: &'a Workspace,
}

impl PluginFiles<'_> {
    /// Fills `file` with the bytes of `digest`, which belong at the node's `path`.
    pub fn fill(self, file: &mut NewFile, path: &Path, digest: Digest) -> Result<()> {
        if let Some(blob) = self.workspace.blob(digest) {
            return file.copy(&file::open_regular(&blob).doing("read", &blob)?);
        }
        for copy in self.copies(path, digest) {
            let Some(source) = open(&copy)? else { continue };
            if file.copy_hashed(source, &copy)? == digest {
                return Ok(());
            }
            file.restart()?;
        }
        Err(state::no_good_copy(path, digest))
    }

    /// A file that holds the bytes of `digest`, if any does.
    pub fn locate(self, path: &Path, digest: Digest) -> Result<Option<PathBuf>> {
        if let Some(blob) = self.workspace.blob(digest) {
            return Ok(Some(blob));
        }
        for copy in self.copies(path, digest) {
            if open(&copy)?.is_some()
                && self
                    .node
                    .entries
                    .read(&copy)?
                    .and_then(|found| found.digest())
                    == Some(digest)
            {
                return Ok(Some(copy));
            }
        }
        Ok(None)
    }

    /// Where the bytes may be: the store, the originals, or the installed file itself.
    fn copies(self, path: &Path, digest: Digest) -> Vec<PathBuf> {
        let mut copies = vec![self.node.state.store().path(digest)];
        copies.extend(self.node.state.originals().copies(path, digest));
        copies.push(self.node.root.entry(path));
        copies
    }

    /// Makes a plugin callable, even if it is not installed yet.
    pub fn callable(self, program: &Program) -> Result<Callable> {
        let Build::Coming(digest) = program.build else {
            let executable = Executable::on_node(&self.node.root, program);
            return Ok(Callable {
                file: executable.file.clone(),
                executable,
                _in_memory: None,
            });
        };
        let file = self.copy_on_node(&program.file, digest)?;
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
        let folder = self.workspace.hidden(parent(&program.path))?.name_inside();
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
    fn copy_on_node(self, path: &Path, digest: Digest) -> Result<PathBuf> {
        let hidden = self.workspace.hidden(parent(path))?;
        let copy = hidden.copy_of(digest);
        if !copy.is_file() {
            let draft = hidden.name_inside();
            let mut file = NewFile::create(&draft)?;
            self.fill(&mut file, path, digest)?;
            drop(file.into_unsynced());
            fs::rename(&draft, &copy).doing("rename", &draft)?;
        }
        NewFile::resume(&copy)?.set_mode(PLUGIN_MODE)?;
        Ok(copy)
    }

    /// Returns true if `result` is worth keeping: we had a good copy of each program, and none of
    /// them has been replaced since the snapshot saw it.
    pub fn still_holds<'p, T>(
        self,
        programs: impl IntoIterator<Item = &'p Program>,
        result: &Result<T>,
    ) -> bool {
        let lacks_copy = result
            .as_ref()
            .is_err_and(|error| error.kind == ErrorKind::StateDamaged);
        !lacks_copy
            && !programs
                .into_iter()
                .any(|program| self.has_changed(program))
    }

    /// A file that cannot be inspected counts as unchanged, so that its error gets reported.
    fn has_changed(self, program: &Program) -> bool {
        let Build::InPlace(stamp) = program.build else {
            return false;
        };
        read::stat(&self.node.root, &program.file)
            .is_ok_and(|found| found.is_none_or(|stat| stat.stamp != stamp))
    }
}

/// `None` if there is no regular file. Only the machine's errors count, since another copy may
/// serve.
fn open(copy: &Path) -> Result<Option<File>> {
    match file::open_regular(copy).doing("read", copy) {
        Err(error) if error.is_of_machine() => Err(error),
        opened => Ok(opened.ok()),
    }
}
