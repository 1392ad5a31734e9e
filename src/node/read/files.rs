//! Plain facts about a path on the node.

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

pub fn stat(root: &Root, path: &Path) -> Result<Option<Stat>> {
    let real = root.follow(path);
    match real.metadata() {
        Ok(found) => Ok(Some(Stat {
            is_file: found.is_file(),
            is_empty: found.len() == 0,
            mode: found.permissions().mode(),
            stamp: Digest::of(format!("{:?}", Stamp::of(&found)).as_bytes()),
        })),
        Err(cause) if leads_nowhere(&cause) => Ok(None),
        Err(cause) => Err(cause).doing("inspect", &real),
    }
}

/// When a directory or a socket was made, in Unix seconds.
pub fn birth(root: &Root, path: &Path) -> Option<u64> {
    let real = root.follow(path);
    let found = real.metadata().ok()?;
    // On an overlay, the first write to a directory gives it a new time of birth.
    let is_on_overlay = statfs(&real).ok()?.filesystem_type() == OVERLAYFS_SUPER_MAGIC;
    let time = if found.file_type().is_socket() {
        found.modified()
    } else if found.is_dir() && !is_on_overlay {
        found.created()
    } else {
        return None;
    };
    Some(time.ok()?.duration_since(UNIX_EPOCH).ok()?.as_secs())
}

/// `None` unless `real` is a regular file of a sensible size.
pub fn content(real: &Path) -> Result<Option<Rc<[u8]>>> {
    match file::read(real) {
        Ok(bytes) => Ok(Some(bytes.into())),
        Err(cause) if leads_nowhere(&cause) || cause.raw_os_error().is_none() => Ok(None),
        Err(cause) if cause.kind() == io::ErrorKind::IsADirectory => Ok(None),
        Err(cause) => Err(cause).doing("read", real),
    }
}

pub fn saved_content(node: &Node, path: &Path, digest: Digest) -> Result<Option<Rc<[u8]>>> {
    for copy in node.state.originals().copies(path, digest) {
        if let Some(bytes) = content(&copy)?.filter(|bytes| Digest::of(bytes) == digest) {
            return Ok(Some(bytes));
        }
    }
    Ok(None)
}

/// Where this process finds a plugin's bytes. A coming build is an original, or is in the store.
pub fn bytes_of(node: &Node, program: &Program) -> PathBuf {
    let Build::Coming(digest) = program.build else {
        return node.root.follow(&program.file);
    };
    let copies = node.state.originals().copies(&program.file, digest);
    let saved = copies.into_iter().find(|copy| copy.is_file());
    saved.unwrap_or(node.state.store().path(digest))
}

pub fn empty_files(root: &Root, dir: &Path) -> Result<Vec<OsString>> {
    let real = root.follow(dir);
    let mut names = root.names(dir)?;
    names.retain(|name| {
        real.join(name)
            .metadata()
            .is_ok_and(|it| it.is_file() && it.len() == 0)
    });
    Ok(names)
}

pub fn disk(root: &Root, path: &Path) -> Result<Disk> {
    let real = root.follow(path);
    let existing = durable::nearest_existing(&real);
    let disk = statvfs(existing).doing("inspect", existing)?;
    Ok(Disk {
        place: root.on_node(existing),
        is_read_only: disk.flags().contains(FsFlags::ST_RDONLY),
        is_noexec: disk.flags().contains(FsFlags::ST_NOEXEC),
        // Some filesystems have no size to tell.
        is_out_of_space: disk.blocks() > 0 && disk.blocks_free() == 0,
        is_out_of_inodes: disk.files() > 0 && disk.files_free() == 0,
    })
}

/// No archive holds a larger plugin.
pub const LARGEST_FILE: u64 = 2 << 30;
/// File times tick coarsely, so a write this soon after another can leave the stamp as it was.
const TICK: Duration = Duration::from_millis(20);

#[derive(Default)]
pub struct EntryCache(Mutex<HashMap<PathBuf, (Stamp, Digest)>>);

impl EntryCache {
    pub fn read(&self, real: &Path) -> Result<Option<Entry>> {
        self.read_if_small(real, |size| size <= LARGEST_FILE)
    }

    /// A file whose size `is_small` rejects is not hashed, and comes back as oversized.
    pub fn read_if_small(
        &self,
        real: &Path,
        is_small: impl Fn(u64) -> bool,
    ) -> Result<Option<Entry>> {
        let read = || {
            let metadata = fs::symlink_metadata(real)?;
            let form = match metadata.file_type() {
                kind if kind.is_file() && !is_small(metadata.len()) => EntryKind::Oversized,
                kind if kind.is_file() => self.content(real, Stamp::of(&metadata))?,
                kind if kind.is_symlink() => EntryKind::Symlink(fs::read_link(real)?),
                kind if kind.is_fifo() => EntryKind::Fifo,
                kind if kind.is_dir() => EntryKind::Directory,
                _ => EntryKind::Special,
            };
            Ok(entry_of(&metadata, form))
        };
        if_present(read()).doing("read", real)
    }

    fn content(&self, real: &Path, stamp: Stamp) -> io::Result<EntryKind> {
        if let Some(digest) = self.recall(real, stamp) {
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
            self.known().insert(real.into(), (stamp, digest));
        }
        Ok(EntryKind::File(digest))
    }

    fn recall(&self, real: &Path, stamp: Stamp) -> Option<Digest> {
        self.known()
            .get(real)
            .filter(|(known, _)| *known == stamp)
            .map(|(_, digest)| *digest)
    }

    /// Whether reading `real` would mean hashing it.
    pub fn must_hash(&self, real: &Path) -> bool {
        fs::symlink_metadata(real)
            .is_ok_and(|metadata| self.recall(real, Stamp::of(&metadata)).is_none())
    }

    pub fn forget(&self, real: &Path) {
        self.known().remove(real);
    }

    pub fn forget_all(&self) {
        self.known().clear();
    }

    fn known(&self) -> MutexGuard<'_, HashMap<PathBuf, (Stamp, Digest)>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

pub fn entry_of(metadata: &Metadata, form: EntryKind) -> Entry {
    Entry {
        form,
        mode: metadata.mode() & 0o7777,
        uid: metadata.uid(),
        gid: Some(metadata.gid()),
    }
}
