//! `flock` locks, which the kernel drops when their holder dies.

use std::fs::{self, File, OpenOptions, TryLockError};
use std::io;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, fcntl};
use nix::libc;

use crate::sys::{Context, Error, ErrorKind, Result, file, if_present};

/// A wait this long is worth a log line. A repair holds the lock for less.
const NOTICEABLE: Duration = Duration::from_millis(200);

pub struct Lock(#[expect(dead_code, reason = "closing it releases the lock")] File);

impl Lock {
    /// Locks what `path` names, unless it is locked already or gone.
    pub fn try_take(path: &Path, shared: bool) -> Result<Option<Self>> {
        // Read-only, so that a node which is already right needs no writable state dir.
        match Self::try_take_as(path, File::options().read(true), shared) {
            // NFS locks only what is open for writing, which for a directory has to be a file in
            // it.
            Err(cause) if cause.raw_os_error() == Some(Errno::EBADF as i32) => {
                let file = if path.is_dir() {
                    path.join("lock")
                } else {
                    path.into()
                };
                Self::try_take_as(
                    &file,
                    File::options()
                        .read(true)
                        .write(true)
                        .create(true)
                        .mode(0o600),
                    shared,
                )
            }
            taken => taken,
        }
        .doing("lock", path)
    }

    fn try_take_as(path: &Path, options: &OpenOptions, shared: bool) -> io::Result<Option<Self>> {
        let Some(file) = if_present(options.open(path))? else {
            return Ok(None);
        };
        match if shared {
            file.try_lock_shared()
        } else {
            file.try_lock()
        } {
            Ok(()) => {}
            Err(TryLockError::WouldBlock) => return Ok(None),
            Err(TryLockError::Error(cause)) => return Err(cause),
        }

        // A lock on a file that has since been deleted or replaced excludes nobody.
        let held = file.metadata()?;
        let named = if_present(fs::metadata(path))?;
        let is_current =
            named.is_some_and(|named| (named.dev(), named.ino()) == (held.dev(), held.ino()));
        Ok(is_current.then_some(Self(file)))
    }

    /// Calls `attempt` until it gives the lock at `path`, or `timeout` runs out.
    pub fn wait(
        path: &Path,
        timeout: Duration,
        attempt: impl Fn() -> Result<Option<Self>>,
    ) -> Result<Self> {
        let start = Instant::now();
        let mut announced = false;
        loop {
            if let Some(lock) = attempt()? {
                return Ok(lock);
            }
            if start.elapsed() >= timeout {
                return Err(timed_out(path, timeout));
            }
            if !announced && start.elapsed() >= NOTICEABLE {
                tracing::info!(lock = %path.display(), "waiting for another run to release the lock");
                announced = true;
            }
            std::thread::sleep(Duration::from_millis(fastrand::u64(2..20)));
        }
    }
}

pub fn timed_out(path: &Path, timeout: Duration) -> Error {
    let message = format!(
        "another run has held the lock {} for {}",
        path.display(),
        humantime::format_duration(timeout)
    );
    Error::new(ErrorKind::Locked, message)
        .remedy("find it with `lslocks`, let it end, and run again")
}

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
