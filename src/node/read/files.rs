//! Reads plain facts about a path on the node: its metadata, its bytes and its digest.

use std::collections::HashMap;
use std::ffi::OsString;
use std::fs::{self, Metadata};
use std::io;
use std::os::unix::fs::{FileTypeExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, UNIX_EPOCH};

use nix::sys::statfs::{OVERLAYFS_SUPER_MAGIC, statfs};
use nix::sys::statvfs::{FsFlags, statvfs};

use crate::node::access::{Node, leads_nowhere};
use crate::node::program::{Build, Program};
use crate::node::snapshot::{Disk, Stat};
use crate::state::{Entry, EntryKind};
use crate::sys::{Context, Digest, Result, Root, Stamp, durable, file, if_present};

/// Reads the metadata of what `path` leads to, or returns `None` if it leads nowhere.
pub fn stat(root: &Root, path: &Path) -> Result<Option<Stat>> {
    let real = root.follow(path);
    match real.metadata() {
        Ok(metadata) => Ok(Some(Stat {
            is_file: metadata.is_file(),
            is_empty: metadata.len() == 0,
            mode: metadata.permissions().mode(),
            owner: metadata.uid(),
            modified: Duration::new(metadata.mtime().max(0) as u64, metadata.mtime_nsec() as u32),
            stamp: Digest::of(format!("{:?}", Stamp::of(&metadata)).as_bytes()),
        })),
        Err(cause) if leads_nowhere(&cause) => Ok(None),
        Err(cause) => Err(cause).doing("inspect", &real),
    }
}

/// Returns when a directory or a socket was made, in Unix seconds. Returns `None` for any other
/// file, and where the filesystem does not tell.
pub fn creation_time(root: &Root, path: &Path) -> Option<u64> {
    let real = root.follow(path);
    let metadata = real.metadata().ok()?;
    // On an overlay, the first write to a directory gives it a new time of birth.
    let is_on_overlay = statfs(&real).ok()?.filesystem_type() == OVERLAYFS_SUPER_MAGIC;
    let time = if metadata.file_type().is_socket() {
        metadata.modified()
    } else if metadata.is_dir() && !is_on_overlay {
        metadata.created()
    } else {
        return None;
    };
    Some(time.ok()?.duration_since(UNIX_EPOCH).ok()?.as_secs())
}

/// Reads the bytes at `real`. Returns `None` unless that is a regular file which is small enough to
/// read.
pub fn content(real: &Path) -> Result<Option<Rc<[u8]>>> {
    match file::read(real) {
        Ok(bytes) => Ok(Some(bytes.into())),
        Err(cause) if leads_nowhere(&cause) || file::is_unsuitable(&cause) => Ok(None),
        Err(cause) if cause.kind() == io::ErrorKind::IsADirectory => Ok(None),
        Err(cause) => Err(cause).doing("read", real),
    }
}

/// Reads the backup of `path` that has `digest`. Returns `None` if no copy is intact and small
/// enough to read.
pub fn saved_content(node: &Node, path: &Path, digest: Digest) -> Result<Option<Rc<[u8]>>> {
    for copy in node.state.originals().copies(path, digest) {
        if let Some(bytes) = content(&copy)?.filter(|bytes| Digest::of(bytes) == digest) {
            return Ok(Some(bytes));
        }
    }
    Ok(None)
}

/// Returns the real path of a plugin's bytes. A build that is not installed yet is among the
/// backups, or else in the store.
pub fn program_file(node: &Node, program: &Program) -> PathBuf {
    let Build::Planned(digest) = program.build else {
        return node.root.follow(&program.file);
    };
    let copies = node.state.originals().copies(&program.file, digest);
    let saved = copies.into_iter().find(|copy| copy.is_file());
    saved.unwrap_or(node.state.store().path(digest))
}

/// Lists the names of the empty regular files in `dir`.
pub fn empty_files(root: &Root, dir: &Path) -> Result<Vec<OsString>> {
    let real = root.follow(dir);
    let mut names = root.list_dir(dir)?;
    names.retain(|name| {
        real.join(name)
            .metadata()
            .is_ok_and(|metadata| metadata.is_file() && metadata.len() == 0)
    });
    Ok(names)
}

/// Reads the state of the filesystem that holds `path`, or would hold it if it were created.
pub fn disk(root: &Root, path: &Path) -> Result<Disk> {
    let real = root.follow(path);
    let existing = durable::nearest_existing(&real);
    let disk = statvfs(existing).doing("inspect", existing)?;
    Ok(Disk {
        existing_path: root.node_path(existing),
        is_read_only: disk.flags().contains(FsFlags::ST_RDONLY),
        is_noexec: disk.flags().contains(FsFlags::ST_NOEXEC),
        // Some filesystems have no size to tell.
        is_out_of_space: disk.blocks() > 0 && disk.blocks_free() == 0,
        is_out_of_inodes: disk.files() > 0 && disk.files_free() == 0,
    })
}

/// The size in bytes above which a file is not hashed. No archive holds a larger plugin.
pub const LARGEST_FILE: u64 = 2 << 30;
/// File times tick coarsely, so a write this soon after another can leave the stamp as it was.
const TICK: Duration = Duration::from_millis(20);

/// Reads directory entries, and hashes a file again only when its `Stamp` has changed.
#[derive(Default)]
pub struct EntryCache(Mutex<HashMap<PathBuf, (Stamp, Digest)>>);

impl EntryCache {
    /// Reads the entry at `real`, with a regular file's digest, or returns `None` if nothing is
    /// there. A symlink is not followed.
    pub fn read(&self, real: &Path) -> Result<Option<Entry>> {
        self.read_if_small(real, |size| size <= LARGEST_FILE)
    }

    /// Works like `read`, but a file whose size `is_small` rejects is not hashed, and comes back as
    /// oversized.
    pub fn read_if_small(
        &self,
        real: &Path,
        is_small: impl Fn(u64) -> bool,
    ) -> Result<Option<Entry>> {
        let read = || {
            let metadata = fs::symlink_metadata(real)?;
            let form = match metadata.file_type() {
                kind if kind.is_file() && !is_small(metadata.len()) => EntryKind::Oversized,
                kind if kind.is_file() => self.hash_file(real, Stamp::of(&metadata))?,
                kind if kind.is_symlink() => EntryKind::Symlink(fs::read_link(real)?),
                kind if kind.is_fifo() => EntryKind::Fifo,
                kind if kind.is_dir() => EntryKind::Directory,
                _ => EntryKind::Special,
            };
            Ok(entry_of(&metadata, form))
        };
        if_present(read()).doing("read", real)
    }

    /// Returns a regular file's digest, from the cache or by hashing it, or `Unreadable` if reading
    /// fails twice. A file that has only just been written is not cached.
    fn hash_file(&self, real: &Path, stamp: Stamp) -> io::Result<EntryKind> {
        if let Some(digest) = self.cached_digest(real, stamp) {
            return Ok(EntryKind::File(digest));
        }
        let is_settled = stamp.age() > TICK;

        // One failure may be chance, and must not get a good file replaced.
        let digest = match file::digest(real) {
            Err(cause) if file::is_unreadable(&cause) => file::digest(real),
            digest => digest,
        };
        let digest = match digest {
            Err(cause) if file::is_unreadable(&cause) => return Ok(EntryKind::Unreadable),
            digest => digest?,
        };

        if is_settled {
            self.lock().insert(real.into(), (stamp, digest));
        }
        Ok(EntryKind::File(digest))
    }

    /// Returns the cached digest of `real`, if the file still has the stamp that it had then.
    fn cached_digest(&self, real: &Path, stamp: Stamp) -> Option<Digest> {
        self.lock()
            .get(real)
            .filter(|(known, _)| *known == stamp)
            .map(|(_, digest)| *digest)
    }

    /// Returns true if something is at `real` for which no current digest is cached.
    pub fn must_hash(&self, real: &Path) -> bool {
        fs::symlink_metadata(real)
            .is_ok_and(|metadata| self.cached_digest(real, Stamp::of(&metadata)).is_none())
    }

    /// Drops the cached digest of `real`, so that the next read hashes the file.
    pub fn forget(&self, real: &Path) {
        self.lock().remove(real);
    }

    /// Drops every cached digest.
    pub fn forget_all(&self) {
        self.lock().clear();
    }

    /// Locks the cache, even if a thread has panicked while it held the lock.
    fn lock(&self) -> MutexGuard<'_, HashMap<PathBuf, (Stamp, Digest)>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Makes an entry of the kind `form`, with the mode and the owner in `metadata`.
pub fn entry_of(metadata: &Metadata, form: EntryKind) -> Entry {
    Entry {
        form,
        mode: metadata.mode() & 0o7777,
        uid: metadata.uid(),
        gid: Some(metadata.gid()),
    }
}
