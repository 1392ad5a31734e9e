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

/// A plugin that can be called for as long as this value lives.
pub struct Callable {
    pub executable: Executable,
    /// The file on disk that holds the plugin's bytes.
    pub file: PathBuf,
    /// Keeps a copy in memory open, if `file` is on a noexec mount, as the temporary folder of a
    /// dry run may be.
    _in_memory: Option<File>,
}

/// The places where a run finds the bytes of a plugin: its workspace, the state dir and the node.
#[derive(Clone, Copy)]
pub struct PluginFiles<'a> {
    pub node: &'a Node,
    pub workspace: &'a Workspace,
}

impl PluginFiles<'_> {
    /// Writes the bytes that have `digest` into `file`, from the workspace or else from the first
    /// copy that matches. `path` is where the bytes belong on the node. Fails if no copy is intact.
    pub fn copy_into(self, file: &mut NewFile, path: &Path, digest: Digest) -> Result<()> {
        if let Some(blob) = self.workspace.blob(digest) {
            return file.copy(&file::open_regular(&blob).doing("read", &blob)?);
        }
        for copy in self.possible_copies(path, digest) {
            let Some(source) = open_copy(&copy)? else {
                continue;
            };
            if file.copy_hashed(source, &copy)? == digest {
                return Ok(());
            }
            file.restart()?;
        }
        Err(state::no_good_copy(path, digest))
    }

    /// Returns a file that holds the bytes with `digest`, or `None` if no copy is intact. `path` is
    /// where the bytes belong on the node.
    pub fn locate(self, path: &Path, digest: Digest) -> Result<Option<PathBuf>> {
        if let Some(blob) = self.workspace.blob(digest) {
            return Ok(Some(blob));
        }
        for copy in self.possible_copies(path, digest) {
            if open_copy(&copy)?.is_some()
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

    /// Lists the files that may hold the bytes: in the store, among the backups, and at `path`
    /// itself.
    fn possible_copies(self, path: &Path, digest: Digest) -> Vec<PathBuf> {
        let mut possible_copies = vec![self.node.state.store().path(digest)];
        possible_copies.extend(self.node.state.originals().copies(path, digest));
        possible_copies.push(self.node.root.entry_path(path));
        possible_copies
    }

    /// Makes a plugin callable. An installed plugin is called in place. One that is yet to be
    /// installed is copied to the workspace, and called through a link that has its name.
    pub fn callable(self, program: &Program) -> Result<Callable> {
        let Build::Planned(digest) = program.build else {
            let executable = Executable::on_node(&self.node.root, program);
            return Ok(Callable {
                file: executable.file.clone(),
                executable,
                _in_memory: None,
            });
        };
        let file = self.executable_copy(&program.file, digest)?;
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

        // The plugin is called by its own name, because some programs pick their role from it.
        let folder = self
            .workspace
            .staging_dir(parent(&program.path))?
            .name_inside();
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

    /// Makes an executable copy of a plugin in the workspace's hidden folder for the directory of
    /// `path`, and returns the copy's path. Staging later takes that copy over.
    fn executable_copy(self, path: &Path, digest: Digest) -> Result<PathBuf> {
        let hidden = self.workspace.staging_dir(parent(path))?;
        let copy = hidden.copy_of(digest);
        if !copy.is_file() {
            let partial = hidden.name_inside();
            let mut file = NewFile::create(&partial)?;
            self.copy_into(&mut file, path, digest)?;
            drop(file.into_unsynced());
            fs::rename(&partial, &copy).doing("rename", &partial)?;
        }
        NewFile::resume(&copy)?.set_mode(PLUGIN_MODE)?;
        Ok(copy)
    }

    /// Returns true if `result` is worth keeping: we had a good copy of each program, and none of
    /// them has been replaced since the snapshot saw it.
    pub fn is_result_current<'p, T>(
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

    /// Returns true if an installed program has been changed or removed since the snapshot saw it.
    /// A file that cannot be inspected counts as unchanged, so that its error gets reported.
    fn has_changed(self, program: &Program) -> bool {
        let Build::Installed(stamp) = program.build else {
            return false;
        };
        read::stat(&self.node.root, &program.file)
            .is_ok_and(|found| found.is_none_or(|stat| stat.stamp != stamp))
    }
}

/// Opens one copy of a plugin, or returns `None` if it cannot be opened, since another copy may
/// serve. Only an error that is the machine's fault, and not this file's, is passed on.
fn open_copy(copy: &Path) -> Result<Option<File>> {
    match file::open_regular(copy).doing("read", copy) {
        Err(error) if error.is_resource_error() => Err(error),
        opened => Ok(opened.ok()),
    }
}
