//! Reads files, within a limit and without ever waiting for a FIFO to be opened. `Stamp` tells
//! whether a file has changed since it was read.

use std::fs::{File, Metadata};
use std::io::{self, Read};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::Path;
use std::time::{Duration, SystemTime};

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::libc;

use super::digest::{CHUNK, Digest, Hasher};
use super::text::MAX_FILE_BYTES;

/// Opens a regular file. Anything else is an error, so a FIFO cannot hang the run.
pub fn open_regular(path: &Path) -> io::Result<File> {
    let file = open_without_waiting(path)?;
    if file.metadata()?.is_file() {
        Ok(file)
    } else {
        Err(io::Error::other("not a regular file"))
    }
}

/// Opens `path` for reading in non-blocking mode, so that a FIFO with no writer opens at once.
fn open_without_waiting(path: &Path) -> io::Result<File> {
    File::options()
        .read(true)
        .custom_flags((OFlag::O_NONBLOCK | OFlag::O_NOCTTY).bits())
        .open(path)
}

/// Reads a regular file of the node. A file of more than 1 MiB is an error.
pub fn read(path: &Path) -> io::Result<Vec<u8>> {
    read_limited(open_regular(path)?)
}

/// Reads a file of at most 1 MiB that the operator named. It may be a pipe, so reading waits for
/// data, although opening does not.
pub fn read_input(path: &Path) -> io::Result<Vec<u8>> {
    let file = open_without_waiting(path)?;
    fcntl(&file, FcntlArg::F_SETFL(OFlag::empty()))?;
    read_limited(file)
}

/// Returns true if `read` itself refused the file, as too large or not a regular file. Only those
/// errors have no error number from the operating system.
pub fn is_unsuitable(cause: &io::Error) -> bool {
    cause.raw_os_error().is_none()
}

fn read_limited(file: File) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    if file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes)? as u64 > MAX_FILE_BYTES {
        return Err(io::Error::new(
            io::ErrorKind::FileTooLarge,
            "larger than the limit of 1 MiB",
        ));
    }
    Ok(bytes)
}

/// Computes the SHA-256 of a regular file of any size.
pub fn digest(path: &Path) -> io::Result<Digest> {
    let mut reader = open_regular(path)?;
    let mut hasher = Hasher::default();
    let mut buffer = vec![0; CHUNK];
    loop {
        match reader.read(&mut buffer)? {
            0 => return Ok(hasher.digest()),
            count => hasher.update(&buffer[..count]),
        }
    }
}

/// Returns true if a failure to read lies with that very file: its mode, or its blocks on the disk.
pub fn is_unreadable(cause: &io::Error) -> bool {
    let errno = cause.raw_os_error().map(Errno::from_raw);
    matches!(
        errno,
        Some(Errno::EACCES | Errno::EIO | Errno::EBADMSG | Errno::EUCLEAN)
    )
}

/// Returns true if the kernel says that some process has the regular file `real` open for writing.
/// A symlink is not followed.
pub fn is_being_written(real: &Path) -> bool {
    let is_file = real.symlink_metadata().is_ok_and(|found| found.is_file());
    is_file && open_regular(real).is_ok_and(|file| has_writer(file) == Some(true))
}

/// Returns whether some process has the file open for writing, or `None` if the kernel will not
/// say.
///
/// The test is to ask for a read lease, which the kernel grants only on a file that has no writer.
/// Closing the file ends the lease.
pub fn has_writer(file: File) -> Option<bool> {
    const F_SETSIG: libc::c_int = 10;
    // SAFETY: the descriptor is open and no memory is passed. nix has no wrapper for leases.
    // A writer that comes during the lease signals us: with SIGURG, which is ignored, not with
    // SIGIO.
    let leased = unsafe {
        libc::fcntl(file.as_raw_fd(), F_SETSIG, libc::SIGURG) == 0
            && libc::fcntl(file.as_raw_fd(), libc::F_SETLEASE, libc::F_RDLCK) == 0
    };
    if leased {
        return Some(false);
    }
    let is_refused = Errno::last() == Errno::EAGAIN;
    // NFS gives the same error for reasons of its own, so there it proves nothing.
    let is_local = nix::sys::statfs::fstatfs(&file)
        .is_ok_and(|disk| disk.filesystem_type() != nix::sys::statfs::NFS_SUPER_MAGIC);
    (is_refused && is_local).then_some(true)
}

/// The metadata that changes whenever a file does. Comparing two stamps shows a change without
/// reading the file.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Stamp {
    /// The device and the inode number.
    inode: (u64, u64),
    size: u64,
    /// The mtime, in seconds and nanoseconds.
    modified: (i64, i64),
    /// The ctime, in seconds and nanoseconds.
    changed: (i64, i64),
}

impl Stamp {
    pub fn of(metadata: &Metadata) -> Self {
        Self {
            inode: (metadata.dev(), metadata.ino()),
            size: metadata.len(),
            modified: (metadata.mtime(), metadata.mtime_nsec()),
            changed: (metadata.ctime(), metadata.ctime_nsec()),
        }
    }

    /// Returns true if both stamps are of the same file with the same content. The ctime is
    /// ignored, since a rename sets it.
    pub fn is_same_file(&self, other: &Self) -> bool {
        *self
            == Self {
                changed: self.changed,
                ..*other
            }
    }

    /// Returns how far the file's ctime is from the present, in either direction.
    pub fn age(&self) -> Duration {
        let changed = Duration::new(self.changed.0.max(0) as u64, self.changed.1 as u32);
        SystemTime::UNIX_EPOCH
            .elapsed()
            .unwrap_or_default()
            .abs_diff(changed)
    }
}
