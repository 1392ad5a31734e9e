//! A folder of one run's own, for what it downloads and unpacks outside the node's lock.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use super::lock::Lock;
use crate::sys::durable::{self, NewFile};
use crate::sys::{
    Context, Digest, Result, Root, TEMP_PREFIX, base_name, file, if_present, names_in, parent,
};

const PREFIX: &str = ".work-";
/// Starts the name of a link to a node directory in which this run has a hidden folder.
const STAGES_IN: &str = "stages-in-";

/// Made on first use, so that a run with nothing to do writes nothing.
pub struct Workspace {
    parent: PathBuf,
    parent_mode: u32,
    /// Set for a run that may write to the node.
    root: Option<Root>,
    inner: Mutex<WorkspaceDirs>,
}

#[derive(Default)]
struct WorkspaceDirs {
    folder: Option<(PathBuf, Lock)>,
    blobs: BTreeSet<Digest>,
    /// By the real directory that each is in.
    hidden: BTreeMap<PathBuf, Arc<StagingDir>>,
}

/// A file on its way to becoming a blob.
pub struct NewBlob {
    pub file: NewFile,
    path: PathBuf,
}

impl Workspace {
    /// In `parent`, which is made with `parent_mode` if it is missing.
    pub fn new(parent: PathBuf, parent_mode: u32) -> Self {
        Self {
            parent,
            parent_mode,
            root: None,
            inner: Mutex::default(),
        }
    }

    pub fn on_node(mut self, root: &Root) -> Self {
        self.root = Some(root.clone());
        self
    }

    pub fn dir(&self) -> Result<PathBuf> {
        let mut inner = self.inner();
        loop {
            if let Some((dir, _)) = &inner.folder {
                return Ok(dir.clone());
            }
            durable::create_dir(&self.parent, self.parent_mode)?;
            let (dir, created) =
                durable::create_unique_dir(&self.parent, &format!("{PREFIX}cni-installer-"));
            created.doing("create the directory", &dir)?;
            // Another run's sweep may take the folder before we have locked it.
            inner.folder = Lock::try_take(&dir, false)?.map(|lock| (dir, lock));
        }
    }

    pub fn draft(&self) -> Result<NewBlob> {
        let file = NewFile::create_unique(&self.dir()?, "draft-", "")?;
        Ok(NewBlob {
            path: file.path().into(),
            file,
        })
    }

    /// A file with no name, which even a killed run does not leave behind.
    pub fn scratch(&self) -> Result<NewFile> {
        let draft = self.draft()?;
        fs::remove_file(&draft.path).doing("remove", &draft.path)?;
        Ok(draft.file.short_lived())
    }

    /// Files a draft under the digest that was computed while it was written.
    pub fn keep(&self, draft: NewBlob, digest: Digest) -> Result<()> {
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
        self.keep(draft, digest)?;
        Ok(digest)
    }

    /// A blob that this run made, and so need not hash again.
    pub fn blob(&self, digest: Digest) -> Option<PathBuf> {
        let inner = self.inner();
        let (dir, _) = inner.folder.as_ref()?;
        let path = dir.join(digest.to_string());
        // It is gone once the store has adopted it.
        if inner.blobs.contains(&digest) && path.exists() {
            Some(path)
        } else {
            None
        }
    }

    /// This run's hidden folder in a directory of the node or, in a dry run, in the workspace.
    pub fn hidden(&self, node_dir: &Path) -> Result<Arc<StagingDir>> {
        let dir = match &self.root {
            Some(root) => root.follow(node_dir),
            None => self.dir()?,
        };
        let mut inner = self.inner();
        if let Some(hidden) = inner.hidden.get(&dir).filter(|hidden| hidden.is_there()) {
            return Ok(hidden.clone());
        }

        // Without this link, the folder of a killed run is found only if a record names its
        // directory.
        if let Some((folder, _)) = &inner.folder {
            let _ = symlink(
                node_dir,
                folder.join(format!("{STAGES_IN}{}", inner.hidden.len())),
            );
        }
        let hidden = Arc::new(StagingDir::create(&dir)?);
        inner.hidden.insert(dir, hidden.clone());
        Ok(hidden)
    }

    /// Takes the hidden folders off the node, and keeps the blobs.
    pub fn leave_node(&self) {
        self.inner().hidden.clear();
    }

    /// Copies a new plugin into the bin dir's hidden folder while the archive is still being
    /// unpacked, so that the disk works alongside the inflating. Staging takes that copy, or makes
    /// its own.
    pub fn copy_ahead(&self, digest: Digest, node_path: &Path) -> Result<()> {
        let (Some(root), Some(blob)) = (&self.root, self.blob(digest)) else {
            return Ok(());
        };
        let size = |path: &Path| path.metadata().ok().map(|file| file.len());
        let may_be_right = size(&blob) == size(&root.entry(node_path));
        if may_be_right {
            return Ok(());
        }

        let hidden = self.hidden(parent(node_path))?;
        let draft = hidden.name_inside();
        let mut file = NewFile::create(&draft)?;
        file.copy(&file::open_regular(&blob).doing("read", &blob)?)?;
        drop(file.into_unsynced());
        fs::rename(&draft, hidden.copy_of(digest)).doing("rename", &draft)
    }

    pub fn discard(&self) {
        self.leave_node();
        if let Some((dir, _lock)) = self.inner().folder.take() {
            durable::discard(&dir);
        }
    }

    /// Removes the folders in `parent` that no living run holds, and returns the node directories
    /// in which those runs staged. What cannot be listed is left for the next sweep.
    pub fn sweep(parent: &Path) -> Vec<PathBuf> {
        let starting_with = |dir: &Path, prefix: &str| {
            let mut names = names_in(dir).unwrap_or_default();
            names.retain(|name| name.as_encoded_bytes().starts_with(prefix.as_bytes()));
            names
                .into_iter()
                .map(|name| dir.join(name))
                .collect::<Vec<_>>()
        };

        let mut staged_in = Vec::new();
        for dir in starting_with(parent, PREFIX) {
            if let Ok(Some(_lock)) = Lock::try_take(&dir, false) {
                staged_in.extend(
                    starting_with(&dir, STAGES_IN)
                        .iter()
                        .flat_map(fs::read_link),
                );
                durable::discard(&dir);
            }
        }
        staged_in
    }

    fn inner(&self) -> MutexGuard<'_, WorkspaceDirs> {
        self.inner.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Drop for Workspace {
    fn drop(&mut self) {
        self.discard();
    }
}

pub struct StagingDir {
    folder: PathBuf,
    /// The directories that we made for it, innermost first. They go again if they stay empty.
    pub made: Vec<PathBuf>,
    names_given: AtomicUsize,
    _lock: Option<Lock>,
}

impl StagingDir {
    pub fn create(dir: &Path) -> Result<Self> {
        let mut made = Vec::new();
        // Another run may remove the empty directory, or sweep the folder before we have locked it.
        loop {
            made.extend(durable::create_dir(dir, 0o755)?);
            let (folder, created) = durable::create_unique_dir(dir, TEMP_PREFIX);
            // A mount of a deleted directory is there, and takes no new entry.
            let created = if dir.is_dir() {
                created.map(Some)
            } else {
                if_present(created)
            };
            if created
                .doing("write to", dir)
                .inspect_err(|_| durable::remove_if_empty(&made))?
                .is_none()
            {
                continue;
            }

            let lock = match Lock::try_take(&folder, false) {
                Ok(None) => continue,
                Ok(lock) => lock,
                // This filesystem has no locks. The node's lock still keeps off runs with our state
                // dir.
                Err(_) => None,
            };
            return Ok(Self {
                folder,
                made,
                names_given: AtomicUsize::new(0),
                _lock: lock,
            });
        }
    }

    pub fn is_there(&self) -> bool {
        self.folder.is_dir()
    }

    /// A new name in the folder. Nomad runs every executable that is directly in the bin dir.
    pub fn name_inside(&self) -> PathBuf {
        self.folder
            .join(self.names_given.fetch_add(1, Ordering::Relaxed).to_string())
    }

    /// A new name beside the folder. containerd reloads only on a rename within the conf dir.
    pub fn name_beside(&self) -> PathBuf {
        self.folder.with_added_extension(format!(
            "{}.tmp",
            self.names_given.fetch_add(1, Ordering::Relaxed)
        ))
    }

    /// Where a whole copy of a plugin lies, if one was made ahead of its staging.
    pub fn copy_of(&self, digest: Digest) -> PathBuf {
        self.folder.join(digest.to_string())
    }
}

impl Drop for StagingDir {
    fn drop(&mut self) {
        durable::discard(&self.folder);
        durable::remove_if_empty(&self.made);
    }
}

/// Removes the temporary names in `dir` that belong to no living run.
pub fn sweep_staging_dirs(dir: &Path) {
    for temp in durable::temporary_names(dir) {
        let name = base_name(&temp);
        let tag = name[TEMP_PREFIX.len()..]
            .split('.')
            .next()
            .unwrap_or_default();
        let folder = dir.join(format!("{TEMP_PREFIX}{tag}"));
        if !folder.symlink_metadata().is_ok_and(|found| found.is_dir()) {
            durable::discard(&temp);
            continue;
        }
        match Lock::try_take(&folder, false) {
            Ok(None) => {}
            Err(error) if error.is_of_machine() => {}
            // It is ours now, or this filesystem has no locks.
            _lock => durable::discard(&temp),
        }
    }
}
