//! A folder of one run's own, for what it downloads and unpacks outside the node's lock.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};

use super::lock::Lock;
use crate::digest::Digest;
use crate::durable::{self, NewFile};
use crate::error::{Context, Result};
use crate::root::names_in;

const PREFIX: &str = ".work-";

/// Made on first use, so that a run with nothing to do writes nothing.
pub struct Workspace {
    parent: PathBuf,
    parent_mode: u32,
    inner: Mutex<Inner>,
}

#[derive(Default)]
struct Inner {
    folder: Option<(PathBuf, Lock)>,
    blobs: BTreeSet<Digest>,
}

/// A file on its way to becoming a blob.
pub struct Draft {
    pub file: NewFile,
    path: PathBuf,
}

impl Workspace {
    /// In `parent`, which is made with `parent_mode` if it is missing.
    pub fn new(parent: PathBuf, parent_mode: u32) -> Self {
        Self { parent, parent_mode, inner: Mutex::default() }
    }

    pub fn dir(&self) -> Result<PathBuf> {
        let mut inner = self.inner();
        loop {
            if let Some((dir, _)) = &inner.folder {
                return Ok(dir.clone());
            }
            durable::create_dir(&self.parent, self.parent_mode)?;
            let dir = self.parent.join(format!("{PREFIX}cni-installer-{:016x}", fastrand::u64(..)));
            fs::DirBuilder::new().mode(0o700).create(&dir).doing("create the directory", &dir)?;
            // Another run's sweep may take the folder before we have locked it.
            inner.folder = Lock::try_take(&dir, false)?.map(|lock| (dir, lock));
        }
    }

    pub fn draft(&self) -> Result<Draft> {
        let path = self.dir()?.join(format!("draft-{:016x}", fastrand::u64(..)));
        Ok(Draft { file: NewFile::create(&path)?, path })
    }

    /// A file with no name, which even a killed run does not leave behind.
    pub fn scratch(&self) -> Result<NewFile> {
        let draft = self.draft()?;
        fs::remove_file(&draft.path).doing("remove", &draft.path)?;
        Ok(draft.file.short_lived())
    }

    /// Files a draft under the digest that was computed while it was written.
    pub fn keep(&self, draft: Draft, digest: Digest) -> Result<PathBuf> {
        drop(draft.file.into_unsynced());
        let path = draft.path.with_file_name(digest.to_string());
        fs::rename(&draft.path, &path).doing("rename", &draft.path)?;
        self.inner().blobs.insert(digest);
        Ok(path)
    }

    /// Copies a local file in.
    pub fn import(&self, source: &Path) -> Result<Digest> {
        let file = crate::text::open_regular(source).doing("read", source)?;
        let mut draft = self.draft()?;
        let digest = draft.file.copy_hashed(file, source)?;
        self.keep(draft, digest).map(|_| digest)
    }

    /// A blob that this run made, and so need not hash again.
    pub fn blob(&self, digest: Digest) -> Option<PathBuf> {
        let inner = self.inner();
        let (dir, _) = inner.folder.as_ref().filter(|_| inner.blobs.contains(&digest))?;
        Some(dir.join(digest.to_string())).filter(|path| path.exists())
    }

    pub fn discard(&self) {
        if let Some((dir, _lock)) = std::mem::take(&mut *self.inner()).folder {
            durable::discard(&dir);
        }
    }

    /// Removes the folders in `parent` that no living run holds.
    pub fn sweep(parent: &Path) {
        for name in names_in(parent).unwrap_or_default() {
            let dir = parent.join(&name);
            if name.as_encoded_bytes().starts_with(PREFIX.as_bytes())
                && let Ok(Some(_lock)) = Lock::try_take(&dir, false)
            {
                durable::discard(&dir);
            }
        }
    }

    fn inner(&self) -> MutexGuard<'_, Inner> {
        self.inner.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Drop for Workspace {
    fn drop(&mut self) {
        self.discard();
    }
}
