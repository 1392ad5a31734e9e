//! A folder of one run's own, for what it downloads and unpacks outside the node's lock.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};

use super::lock::Lock;
use super::spares::Spares;
use crate::error::{Context, Result};
use crate::model::digest::Digest;
use crate::model::names::parent;
use crate::sys::durable::{self, NewFile};
use crate::sys::file;
use crate::sys::root::names_in;

const PREFIX: &str = ".work-";

/// Made on first use, so that a run with nothing to do writes nothing.
pub struct Workspace {
    parent: PathBuf,
    parent_mode: u32,
    makes_spares: bool,
    inner: Mutex<Inner>,
}

#[derive(Default)]
struct Inner {
    folder: Option<(PathBuf, Lock)>,
    blobs: BTreeSet<Digest>,
    spares: Option<Spares>,
}

/// A file on its way to becoming a blob.
pub struct Draft {
    pub file: NewFile,
    path: PathBuf,
}

impl Workspace {
    /// In `parent`, which is made with `parent_mode` if it is missing.
    pub fn new(parent: PathBuf, parent_mode: u32) -> Self {
        Self { parent, parent_mode, makes_spares: false, inner: Mutex::default() }
    }

    /// For a run that may write to the bin dir.
    pub fn with_spares(mut self) -> Self {
        self.makes_spares = true;
        self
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
    pub fn keep(&self, draft: Draft, digest: Digest) -> Result<()> {
        drop(draft.file.into_unsynced());
        let path = draft.path.with_file_name(digest.to_string());
        fs::rename(&draft.path, &path).doing("rename", &draft.path)?;
        self.inner().blobs.insert(digest);
        Ok(())
    }

    /// Copies a local file in.
    pub fn import(&self, source: &Path) -> Result<Digest> {
        let file = file::open_regular(source).doing("read", source)?;
        let mut draft = self.draft()?;
        let digest = draft.file.copy_hashed(file, source)?;
        self.keep(draft, digest).map(|()| digest)
    }

    /// A blob that this run made, and so need not hash again.
    pub fn blob(&self, digest: Digest) -> Option<PathBuf> {
        let inner = self.inner();
        let (dir, _) = inner.folder.as_ref().filter(|_| inner.blobs.contains(&digest))?;
        Some(dir.join(digest.to_string())).filter(|path| path.exists())
    }

    /// Makes a spare of a blob that is bound for `target`, unless that may be right already.
    pub fn add_spare(&self, digest: Digest, target: &Path) {
        let size = |path: &Path| path.metadata().ok().map(|file| file.len());
        let Some(blob) = self.blob(digest).filter(|blob| self.makes_spares && size(blob) != size(target)) else {
            return;
        };
        let mut inner = self.inner();
        let spares = inner.spares.take().map_or_else(|| Spares::create(parent(target)), Ok);
        inner.spares = spares.and_then(|spares| spares.add(&blob, digest).map(|()| spares)).ok();
    }

    pub fn take_spare(&self, digest: Digest, path: &Path) -> bool {
        self.inner().spares.as_ref().is_some_and(|spares| spares.take(digest, path))
    }

    /// The directories of the node that were made for the spares.
    pub fn made_directories(&self) -> Vec<PathBuf> {
        self.inner().spares.as_ref().map(|spares| spares.made.clone()).unwrap_or_default()
    }

    /// Removes the temporary names in `dir`, but for this run's own spares. The caller holds the lock.
    pub fn sweep_around(&self, dir: &Path) {
        durable::sweep(dir, self.inner().spares.as_ref().map(|spares| spares.folder.as_path()));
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
