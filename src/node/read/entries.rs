//! Reads directory entries, and hashes a file again only when its stamp has changed.

use std::collections::HashMap;
use std::fs::{self, Metadata};
use std::io;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use crate::state::{Entry, EntryKind};
use crate::sys::{Context, Digest, Result, Stamp, file, if_present};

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
