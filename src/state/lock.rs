//! File locks, which the kernel releases when their holder dies.
//!
//! `Lock` is an `flock` lock, used for the node's lock and for a run's temporary directories.
//! `WatcherLock` is an `fcntl` lock, by which other commands learn that a watcher is running.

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
const LOG_WAIT_AFTER: Duration = Duration::from_millis(200);

/// An `flock` lock on a file or directory, which is held until this value is dropped.
pub struct Lock(#[expect(dead_code, reason = "closing it releases the lock")] File);

#[derive(Clone, Copy)]
pub enum LockMode {
    /// For readers, of which several may hold the lock at once.
    Shared,
    Exclusive,
}

impl Lock {
    /// Locks the file or directory at `path` without waiting. Returns `None` if it is locked
    /// already, or is gone.
    pub fn try_take(path: &Path, mode: LockMode) -> Result<Option<Self>> {
        // Open it read-only, so that a node which needs no change needs no writable state dir.
        match Self::open_and_lock(path, File::options().read(true), mode) {
            // NFS locks only what is open for writing. A directory cannot be, so we lock a file
            // inside it.
            Err(cause) if cause.raw_os_error() == Some(Errno::EBADF as i32) => {
                let file = if path.is_dir() {
                    path.join("lock")
                } else {
                    path.into()
                };
                Self::open_and_lock(
                    &file,
                    File::options()
                        .read(true)
                        .write(true)
                        .create(true)
                        .mode(0o600),
                    mode,
                )
            }
            taken => taken,
        }
        .doing("lock", path)
    }

    /// Opens `path` with `options`, and locks it without waiting. Returns `None` if it is locked
    /// already, or has been deleted or replaced.
    fn open_and_lock(
        path: &Path,
        options: &OpenOptions,
        mode: LockMode,
    ) -> io::Result<Option<Self>> {
        let Some(file) = if_present(options.open(path))? else {
            return Ok(None);
        };
        let locked = match mode {
            LockMode::Shared => file.try_lock_shared(),
            LockMode::Exclusive => file.try_lock(),
        };
        match locked {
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

    /// Calls `attempt` until it returns a lock, and fails once `timeout` has passed. `path` only
    /// names the lock in messages.
    pub fn wait(
        path: &Path,
        timeout: Duration,
        attempt: impl Fn() -> Result<Option<Self>>,
    ) -> Result<Self> {
        let start = Instant::now();
        let mut has_logged = false;
        loop {
            if let Some(lock) = attempt()? {
                return Ok(lock);
            }
            if start.elapsed() >= timeout {
                return Err(timed_out(path, timeout));
            }
            if !has_logged && start.elapsed() >= LOG_WAIT_AFTER {
                tracing::info!(lock = %path.display(), "waiting for another run to release the lock");
                has_logged = true;
            }
            std::thread::sleep(Duration::from_millis(fastrand::u64(2..20)));
        }
    }
}

/// Returns the error which says that another run has held the lock at `path` for `timeout`.
pub fn timed_out(path: &Path, timeout: Duration) -> Error {
    let message = format!(
        "another run has held the lock {} for {}",
        path.display(),
        humantime::format_duration(timeout)
    );
    Error::new(ErrorKind::Locked, message)
        .remedy("find it with `lslocks`, let it end, and run again")
}

/// The path of the empty file `watcher`, on which each running watcher holds a shared lock.
pub struct WatcherLock(pub(super) PathBuf);

/// Whether a watcher is running with this state dir.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum WatcherPresence {
    Absent,
    Running,
    /// The watcher is the first process of the container that the caller is in.
    InThisContainer,
}

impl WatcherLock {
    /// Takes the shared lock that shows this process to be a watcher, and returns the file that
    /// holds it. Returns `None` if the file cannot be opened or locked.
    ///
    /// The lock ends when the process closes any descriptor of the file. So a watcher must never
    /// ask whether a watcher is running, which opens and closes the file.
    pub fn announce(&self) -> Option<File> {
        let mut options = File::options();
        options
            .read(true)
            .write(true)
            .create(true)
            .mode(0o600)
            .custom_flags(libc::O_NOFOLLOW);
        let file = options.open(&self.0).ok()?;
        fcntl(&file, FcntlArg::F_SETLK(&whole_file_lock(libc::F_RDLCK))).ok()?;
        Some(file)
    }

    /// Asks the kernel whether another process holds the lock. Any error counts as `Absent`.
    pub fn presence(&self) -> WatcherPresence {
        let mut lock = whole_file_lock(libc::F_WRLCK);
        let has_answer = file::open_regular(&self.0)
            .is_ok_and(|file| fcntl(&file, FcntlArg::F_GETLK(&mut lock)).is_ok());
        if !has_answer || i32::from(lock.l_type) == libc::F_UNLCK {
            WatcherPresence::Absent
        } else if lock.l_pid == 1 {
            WatcherPresence::InThisContainer
        } else {
            WatcherPresence::Running
        }
    }
}

/// Describes an `fcntl` lock on a whole file, where `kind` is `F_RDLCK` or `F_WRLCK`.
fn whole_file_lock(kind: i32) -> libc::flock {
    libc::flock {
        l_type: kind as i16,
        l_whence: libc::SEEK_SET as i16,
        l_start: 0,
        l_len: 0,
        l_pid: 0,
    }
}
