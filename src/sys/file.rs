//! Reads files, within a limit and without ever waiting for a FIFO.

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
use super::text::LIMIT;

/// Opens a regular file. Anything else is an error, so a FIFO cannot hang the run.
pub fn open_regular(path: &Path) -> io::Result<File> {
    let file = open_without_waiting(path)?;
    if file.metadata()?.is_file() {
        Ok(file)
    } else {
        Err(io::Error::other("not a regular file"))
    }
}

fn open_without_waiting(path: &Path) -> io::Result<File> {
    File::options()
        .read(true)
        .custom_flags((OFlag::O_NONBLOCK | OFlag::O_NOCTTY).bits())
        .open(path)
}

/// Reads a regular file of the node.
pub fn read(path: &Path) -> io::Result<Vec<u8>> {
    read_limited(open_regular(path)?)
}

/// Reads a file that the operator named, which may be a pipe.
pub fn read_input(path: &Path) -> io::Result<Vec<u8>> {
    let file = open_without_waiting(path)?;
    fcntl(&file, FcntlArg::F_SETFL(OFlag::empty()))?;
    read_limited(file)
}

fn read_limited(file: File) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    if file.take(LIMIT + 1).read_to_end(&mut bytes)? as u64 > LIMIT {
        return Err(io::Error::new(
            io::ErrorKind::FileTooLarge,
            "larger than the limit of 1 MiB",
        ));
    }
    Ok(bytes)
}

/// Of a regular file.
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

/// Whether a failure to read is about that very file: its mode, or its blocks on the disk.
pub fn is_unreadable(cause: &io::Error) -> bool {
    let errno = cause.raw_os_error().map(Errno::from_raw);
    matches!(
        errno,
        Some(Errno::EACCES | Errno::EIO | Errno::EBADMSG | Errno::EUCLEAN)
    )
}

/// Whether some process has the file open for writing, or `None` where the kernel will not say.
///
/// The kernel grants a read lease only on a file that has no writer. Closing the file ends the
/// lease.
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
    // NFS refuses so for reasons of its own.
    let is_local = nix::sys::statfs::fstatfs(&file)
        .is_ok_and(|disk| disk.filesystem_type() != nix::sys::statfs::NFS_SUPER_MAGIC);
    (is_refused && is_local).then_some(true)
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Stamp {
    inode: (u64, u64),
    size: u64,
    modified: (i64, i64),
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

    /// Whether this is the same content, allowing for a rename, which sets the change time.
    pub fn is_same_file(&self, other: &Self) -> bool {
        *self
            == Self {
                changed: self.changed,
                ..*other
            }
    }

    /// How long ago the file last changed.
    pub fn age(&self) -> Duration {
        let changed = Duration::new(self.changed.0.max(0) as u64, self.changed.1 as u32);
        SystemTime::UNIX_EPOCH
            .elapsed()
            .unwrap_or_default()
            .abs_diff(changed)
    }
}
