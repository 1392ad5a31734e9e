//! The temporary directories of one run.
//!
//! The `Workspace` holds what the run downloads and unpacks without the node's lock. A `StagingDir`
//! is a hidden folder in the bin or conf dir, where files wait on the right filesystem for their
//! rename. The run locks each of these directories, which tells every other run, whatever its state
//! dir, that the directory is in use.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use super::lock::{Lock, LockMode};
use crate::sys::durable::{self, NewFile};
use crate::sys::{
    Context, Digest, Result, Root, TEMP_PREFIX, base_name, file, if_present, names_in, parent,
};

const PREFIX: &str = ".work-";
/// Starts the name of a symlink in the workspace that points to a node directory in which this run
/// has a staging dir.
const STAGES_IN: &str = "stages-in-";

/// A run's private directory for downloaded and unpacked files, which is removed on drop. It is
/// created on first use, so that a run with nothing to do writes nothing.
pub struct Workspace {
    parent: PathBuf,
    parent_mode: u32,
    /// The node's root, if the run may write to the node.
    root: Option<Root>,
    dirs: Mutex<WorkspaceDirs>,
}

/// What a workspace has created so far.
#[derive(Default)]
struct WorkspaceDirs {
    /// The workspace's own directory and the lock on it, once it exists.
    folder: Option<(PathBuf, Lock)>,
    /// The digests of the blobs, which are the finished files in `folder`.
    blobs: BTreeSet<Digest>,
    /// The staging dirs, by the real directory that each is in.
    staging_dirs: BTreeMap<PathBuf, Arc<StagingDir>>,
}

/// A file that is being written in the workspace, and whose digest is not known yet.
pub struct NewBlob {
    pub file: NewFile,
    path: PathBuf,
}

impl Workspace {
    /// Returns a workspace that will be created in `parent`. If `parent` is missing then, it is
    /// created with `parent_mode`.
    pub fn new(parent: PathBuf, parent_mode: u32) -> Self {
        Self {
            parent,
            parent_mode,
            root: None,
            dirs: Mutex::default(),
        }
    }

    /// Allows the workspace to put its staging dirs in the directories of the node at `root`.
    pub fn on_node(mut self, root: &Root) -> Self {
        self.root = Some(root.clone());
        self
    }

    /// Returns the workspace's directory, and creates and locks it on the first call.
    pub fn dir(&self) -> Result<PathBuf> {
        let mut dirs = self.dirs();
        loop {
            if let Some((dir, _)) = &dirs.folder {
                return Ok(dir.clone());
            }
            durable::create_dir(&self.parent, self.parent_mode)?;
            let (dir, created) =
                durable::create_unique_dir(&self.parent, &format!("{PREFIX}cni-installer-"));
            created.doing("create the directory", &dir)?;
            // Another run's sweep may take the folder before we have locked it.
            dirs.folder = Lock::try_take(&dir, LockMode::Exclusive)?.map(|lock| (dir, lock));
        }
    }

    /// Creates an empty file in the workspace. Once written, it can be kept as a blob.
    pub fn new_blob(&self) -> Result<NewBlob> {
        let file = NewFile::create_unique(&self.dir()?, "draft-", "")?;
        Ok(NewBlob {
            path: file.path().into(),
            file,
        })
    }

    /// Creates a file with no name, which even a killed run does not leave behind.
    pub fn scratch(&self) -> Result<NewFile> {
        let new_blob = self.new_blob()?;
        fs::remove_file(&new_blob.path).doing("remove", &new_blob.path)?;
        Ok(new_blob.file.short_lived())
    }

    /// Turns a finished file into a blob, by renaming it to the digest that was computed while it
    /// was written.
    pub fn finish_blob(&self, new_blob: NewBlob, digest: Digest) -> Result<()> {
        drop(new_blob.file.into_unsynced());
        let path = new_blob.path.with_file_name(digest.to_string());
        fs::rename(&new_blob.path, &path).doing("rename", &new_blob.path)?;
        self.dirs().blobs.insert(digest);
        Ok(())
    }

    /// Copies the local file `source` into the workspace as a blob, and returns its digest.
    pub fn import(&self, source: &Path) -> Result<Digest> {
        let file = file::open_regular(source).doing("read", source)?;
        let mut new_blob = self.new_blob()?;
        let digest = new_blob.file.copy_hashed(file, source)?;
        self.finish_blob(new_blob, digest)?;
        Ok(digest)
    }

    /// Returns the path of the blob with this digest, if the workspace has it. This run made the
    /// blob, so the caller need not hash it again.
    pub fn blob(&self, digest: Digest) -> Option<PathBuf> {
        let dirs = self.dirs();
        let (dir, _) = dirs.folder.as_ref()?;
        let path = dir.join(digest.to_string());
        // The file is gone once it has been moved into the store.
        if dirs.blobs.contains(&digest) && path.exists() {
            Some(path)
        } else {
            None
        }
    }

    /// Returns this run's staging dir in the node's directory `node_dir`, and creates it if need
    /// be. If the run may not write to the node, the staging dir is in the workspace instead.
    pub fn staging_dir(&self, node_dir: &Path) -> Result<Arc<StagingDir>> {
        let dir = match &self.root {
            Some(root) => root.follow(node_dir),
            None => self.dir()?,
        };
        let mut dirs = self.dirs();
        if let Some(staging_dir) = dirs
            .staging_dirs
            .get(&dir)
            .filter(|staging_dir| staging_dir.is_there())
        {
            return Ok(staging_dir.clone());
        }

        // This link lets a sweep find the staging dir if the run is killed. Without it, the staging
        // dir is found only if a record names its directory.
        if let Some((folder, _)) = &dirs.folder {
            let _ = symlink(
                node_dir,
                folder.join(format!("{STAGES_IN}{}", dirs.staging_dirs.len())),
            );
        }
        let staging_dir = Arc::new(StagingDir::create(&dir)?);
        dirs.staging_dirs.insert(dir, staging_dir.clone());
        Ok(staging_dir)
    }

    /// Removes the staging dirs from the node, and keeps the blobs.
    pub fn remove_staging_dirs(&self) {
        self.dirs().staging_dirs.clear();
    }

    /// Copies a new plugin into the bin dir's staging dir while its archive is still being
    /// unpacked, so that the disk works alongside the decompression. Staging later takes that copy
    /// if it exists.
    ///
    /// Does nothing if the file at `node_path` has the blob's size, and so may be this plugin
    /// already.
    pub fn copy_ahead(&self, digest: Digest, node_path: &Path) -> Result<()> {
        let (Some(root), Some(blob)) = (&self.root, self.blob(digest)) else {
            return Ok(());
        };
        let size = |path: &Path| path.metadata().ok().map(|file| file.len());
        let may_be_installed = size(&blob) == size(&root.entry_path(node_path));
        if may_be_installed {
            return Ok(());
        }

        let staging_dir = self.staging_dir(parent(node_path))?;
        let temp = staging_dir.name_inside();
        let mut file = NewFile::create(&temp)?;
        file.copy(&file::open_regular(&blob).doing("read", &blob)?)?;
        drop(file.into_unsynced());
        fs::rename(&temp, staging_dir.copy_of(digest)).doing("rename", &temp)
    }

    /// Removes the staging dirs and the workspace's own directory.
    pub fn discard(&self) {
        self.remove_staging_dirs();
        if let Some((dir, _lock)) = self.dirs().folder.take() {
            durable::discard(&dir);
        }
    }

    /// Removes the workspaces in `parent` that no living run holds, and returns the node
    /// directories in which their runs staged files. What cannot be listed is left for the next
    /// sweep.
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
            if let Ok(Some(_lock)) = Lock::try_take(&dir, LockMode::Exclusive) {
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

    fn dirs(&self) -> MutexGuard<'_, WorkspaceDirs> {
        self.dirs.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Drop for Workspace {
    fn drop(&mut self) {
        self.discard();
    }
}

/// A run's hidden folder in the bin or conf dir, which is removed on drop.
pub struct StagingDir {
    folder: PathBuf,
    /// The directories that we created to hold the folder, innermost first. They are removed with
    /// it if they are empty.
    pub created_dirs: Vec<PathBuf>,
    /// The number in the next temporary name.
    next_name: AtomicUsize,
    /// The lock on the folder, or `None` on a filesystem without locks.
    _lock: Option<Lock>,
}

impl StagingDir {
    /// Creates and locks a hidden folder in `dir`, and creates `dir` too if it is missing.
    pub fn create(dir: &Path) -> Result<Self> {
        let mut made = Vec::new();
        // Try again if another run removes the empty `dir`, or sweeps the folder before we have
        // locked it.
        loop {
            made.extend(durable::create_dir(dir, 0o755)?);
            let (folder, created) = durable::create_unique_dir(dir, TEMP_PREFIX);
            // "Not found" is a real error while `dir` exists: a mount of a deleted directory is
            // still there, but takes no new entry.
            let created = if dir.is_dir() {
                created.map(Some)
            } else {
                if_present(created)
            };
            let created = created
                .doing("write to", dir)
                .inspect_err(|_| durable::remove_if_empty(&made))?;
            if created.is_none() {
                continue;
            }

            let lock = match Lock::try_take(&folder, LockMode::Exclusive) {
                Ok(None) => continue,
                Ok(lock) => lock,
                // This filesystem has no locks. The node's lock still keeps off runs with our state
                // dir.
                Err(_) => None,
            };
            return Ok(Self {
                folder,
                created_dirs: made,
                next_name: AtomicUsize::new(0),
                _lock: lock,
            });
        }
    }

    /// Returns true if the folder still exists.
    pub fn is_there(&self) -> bool {
        self.folder.is_dir()
    }

    /// Returns a new temporary path inside the folder. A plugin must wait there, because Nomad runs
    /// every executable that is directly in the bin dir.
    pub fn name_inside(&self) -> PathBuf {
        self.folder
            .join(self.next_name.fetch_add(1, Ordering::Relaxed).to_string())
    }

    /// Returns a new temporary path beside the folder. A config must wait there, because containerd
    /// reloads only on a rename within the conf dir.
    pub fn name_beside(&self) -> PathBuf {
        self.folder.with_added_extension(format!(
            "{}.tmp",
            self.next_name.fetch_add(1, Ordering::Relaxed)
        ))
    }

    /// Returns where the folder has a complete copy of the plugin with this digest, if one was made
    /// ahead of staging.
    pub fn copy_of(&self, digest: Digest) -> PathBuf {
        self.folder.join(digest.to_string())
    }
}

impl Drop for StagingDir {
    fn drop(&mut self) {
        durable::discard(&self.folder);
        durable::remove_if_empty(&self.created_dirs);
    }
}

/// Removes the staging dirs in `dir` that belong to no living run, and the temporary files beside
/// them.
pub fn sweep_staging_dirs(dir: &Path) {
    for temp in durable::temporary_paths(dir) {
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
        match Lock::try_take(&folder, LockMode::Exclusive) {
            Ok(None) => {}
            Err(error) if error.is_resource_error() => {}
            // We got the lock, so its run is dead, or this filesystem has no locks.
            _lock => durable::discard(&temp),
        }
    }
}
