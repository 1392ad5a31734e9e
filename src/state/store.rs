//! The store: a copy of every plugin of the current and previous generation, named by digest.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use crate::sys::{
    Context, Digest, Error, ErrorKind, Result, durable, file, if_present, names_in, parallel,
};

/// Every blob gets this modification time, so a later write to it shows without hashing.
const SEALED: Duration = Duration::from_secs(1_000_000_000);

pub struct Store {
    dir: PathBuf,
}

impl Store {
    pub(super) fn new(dir: PathBuf) -> Self {
        Self { dir }
    }

    pub fn path(&self, digest: Digest) -> PathBuf {
        self.dir.join(digest.to_string())
    }

    /// Whether the blob is there and whole. Unless `rehash`, one with its seal is not read.
    pub fn holds(&self, digest: Digest, rehash: bool) -> Result<bool> {
        let path = self.path(digest);
        let Some(blob) = if_present(fs::metadata(&path)).doing("inspect", &path)? else {
            return Ok(false);
        };
        if !blob.is_file() {
            return Ok(false);
        }
        if !rehash
            && blob
                .modified()
                .is_ok_and(|time| time == SystemTime::UNIX_EPOCH + SEALED)
        {
            return Ok(true);
        }
        match file::digest(&path) {
            Ok(found) => Ok(found == digest),
            // A blob that the disk cannot give back is refilled like any other damaged one.
            Err(cause) if file::is_unreadable(&cause) => Ok(false),
            Err(cause) => Err(cause).doing("read", &path),
        }
    }

    /// Moves files that this run made into the store, durably.
    pub fn adopt(&self, blobs: &[(Digest, PathBuf)]) -> Result<()> {
        if blobs.is_empty() {
            return Ok(());
        }
        durable::create_dir(&self.dir, 0o700)?;
        // All are sealed before any is synced, so that one journal commit serves them all.
        for (_, path) in blobs {
            File::open(path)
                .and_then(|file| file.set_modified(SystemTime::UNIX_EPOCH + SEALED))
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

    /// Removes every blob that is not `wanted`. What resists goes at the next run.
    pub fn collect(&self, wanted: &BTreeSet<Digest>) {
        for name in names_in(&self.dir).unwrap_or_default() {
            if name
                .to_str()
                .and_then(|name| name.parse().ok())
                .is_some_and(|digest| !wanted.contains(&digest))
            {
                durable::discard(&self.dir.join(name));
            }
        }
    }
}

/// No good copy of a file is left.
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
