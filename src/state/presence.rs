//! Whether a watcher is running. Each holds a shared lock on one file, which ends with its process.

use std::fs::File;
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;

use nix::fcntl::{FcntlArg, fcntl};
use nix::libc;

use crate::sys::file;

pub struct WatcherLock(pub(super) PathBuf);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum WatcherPresence {
    Absent,
    Running,
    /// It is the first process of the container that the caller is in.
    InThisContainer,
}

impl WatcherLock {
    /// It lasts until the process closes any descriptor of the file, so a watcher never asks.
    pub fn announce(&self) -> Option<File> {
        let mut options = File::options();
        options
            .read(true)
            .write(true)
            .create(true)
            .mode(0o600)
            .custom_flags(libc::O_NOFOLLOW);
        let file = options.open(&self.0).ok()?;
        fcntl(&file, FcntlArg::F_SETLK(&whole_file(libc::F_RDLCK))).ok()?;
        Some(file)
    }

    pub fn watcher(&self) -> WatcherPresence {
        let mut lock = whole_file(libc::F_WRLCK);
        let is_asked = file::open_regular(&self.0)
            .is_ok_and(|it| fcntl(&it, FcntlArg::F_GETLK(&mut lock)).is_ok());
        if !is_asked || i32::from(lock.l_type) == libc::F_UNLCK {
            WatcherPresence::Absent
        } else if lock.l_pid == 1 {
            WatcherPresence::InThisContainer
        } else {
            WatcherPresence::Running
        }
    }
}

fn whole_file(kind: i32) -> libc::flock {
    libc::flock {
        l_type: kind as i16,
        l_whence: libc::SEEK_SET as i16,
        l_start: 0,
        l_len: 0,
        l_pid: 0,
    }
}
