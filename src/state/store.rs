//! The store, which has a copy of every plugin of the current and the previous generation.
//!
//! Each copy is called a blob, and is named by its digest. Repairs and rollbacks copy from here, so
//! they need no download.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use crate::sys::{
    Context, Digest, Error, ErrorKind, Result, durable, file, if_present, names_in, parallel,
};

/// The modification time that every blob gets, called its seal. A later write to the blob breaks
/// the seal, and so shows without hashing.
const SEAL_MTIME: Duration = Duration::from_secs(1_000_000_000);

/// The directory `store/` of the state dir.
pub struct Store {
    dir: PathBuf,
}

impl Store {
    pub(super) fn new(dir: PathBuf) -> Self {
        Self { dir }
    }

    /// Returns where the blob with this digest is, or would be.
    pub fn path(&self, digest: Digest) -> PathBuf {
        self.dir.join(digest.to_string())
    }

    /// Returns true if the blob with this digest is there and intact. A blob that still has its
    /// seal is trusted without being read, unless `rehash` is set.
    pub fn has_intact(&self, digest: Digest, rehash: bool) -> Result<bool> {
        let path = self.path(digest);
        let Some(blob) = if_present(fs::metadata(&path)).doing("inspect", &path)? else {
            return Ok(false);
        };
        if !blob.is_file() {
            return Ok(false);
        }
        let is_sealed = blob
            .modified()
            .is_ok_and(|time| time == SystemTime::UNIX_EPOCH + SEAL_MTIME);
        if !rehash && is_sealed {
            return Ok(true);
        }
        match file::digest(&path) {
            Ok(found) => Ok(found == digest),
            // A blob that the disk cannot read is replaced like any other damaged blob.
            Err(cause) if file::is_unreadable(&cause) => Ok(false),
            Err(cause) => Err(cause).doing("read", &path),
        }
    }

    /// Seals files that this run made, and moves them durably into the store under their digests.
    pub fn adopt(&self, blobs: &[(Digest, PathBuf)]) -> Result<()> {
        if blobs.is_empty() {
            return Ok(());
        }
        durable::create_dir(&self.dir, 0o700)?;
        // All are sealed before any is synced, so that one journal commit serves them all.
        for (_, path) in blobs {
            File::open(path)
                .and_then(|file| file.set_modified(SystemTime::UNIX_EPOCH + SEAL_MTIME))
                .doing("seal", path)?;
        }
        parallel::map_io(blobs, |(_, path)| durable::sync(path))
            .into_iter()
            .collect::<Result<()>>()?;
        for (digest, path) in blobs {
            let blob = self.path(*digest);
            if blob.is_dir() {
                durable::discard(&blob);
            }
            fs::rename(path, &blob).doing("store", &blob)?;
        }
        durable::sync(&self.dir)
    }

    /// Removes every blob that is not `wanted`. A blob that cannot be removed is left for the next
    /// run.
    pub fn remove_all_but(&self, wanted: &BTreeSet<Digest>) {
        for name in names_in(&self.dir).unwrap_or_default() {
            let digest = name.to_str().and_then(|name| name.parse().ok());
            if digest.is_some_and(|digest| !wanted.contains(&digest)) {
                durable::discard(&self.dir.join(name));
            }
        }
    }
}

/// Returns the error which says that the state dir has no intact copy of the file for `path`.
pub fn no_good_copy(path: &Path, digest: Digest) -> Error {
    Error::new(
        ErrorKind::StateDamaged,
        format!(
            "the state dir has no intact copy of {} (sha256 {})",
            path.display(),
            digest.short()
        ),
    )
    .remedy("run `cni-installer install` with that version and a source for it")
}
