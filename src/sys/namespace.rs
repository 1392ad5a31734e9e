//! Runs work inside another network namespace. Only a new thread enters the namespace, so the rest
//! of the process stays where it is.

use std::fs::{File, OpenOptions};
use std::io;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::Path;
use std::thread;

use nix::libc;
use nix::sched::{CloneFlags, setns};
use nix::sys::statfs::{NSFS_MAGIC, statfs};

use super::parallel;

/// An open network namespace, such as a pod's.
pub struct Namespace {
    file: File,
    /// Identifies the namespace: every path that leads to it has the same inode.
    pub inode: u64,
}

impl Namespace {
    /// Opens the namespace at `path`. Returns `None` if no namespace is there, as when its pod has
    /// ended. A lack of permission is an error.
    pub fn open(path: &Path) -> io::Result<Option<Self>> {
        let opened = statfs(path).map_err(io::Error::from).and_then(|found| {
            if found.filesystem_type() != NSFS_MAGIC {
                return Err(io::ErrorKind::NotFound.into());
            }
            let mut options = OpenOptions::new();
            options.read(true).custom_flags(libc::O_NONBLOCK).open(path)
        });
        match opened {
            Ok(file) => Ok(Some(Self {
                inode: file.metadata()?.ino(),
                file,
            })),
            Err(cause) if cause.kind() == io::ErrorKind::PermissionDenied => Err(cause),
            Err(_) => Ok(None),
        }
    }

    /// Runs `work` on a new thread inside the namespace, and waits for the result. That needs
    /// CAP_SYS_ADMIN. Threads that `work` starts are in the namespace too.
    pub fn run<T: Send>(&self, work: impl FnOnce() -> io::Result<T> + Send) -> io::Result<T> {
        thread::scope(|scope| {
            let inside = thread::Builder::new().spawn_scoped(scope, || {
                setns(&self.file, CloneFlags::CLONE_NEWNET)?;
                work()
            })?;
            parallel::join(inside)
        })
    }
}
