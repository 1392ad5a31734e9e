//! A run's hidden folder in the bin or conf dir. Files wait there, on the right filesystem, for
//! their rename. A lock on the folder tells every other run, whatever its state dir, that it is in
//! use.

use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering};

use super::lock::Lock;
use crate::sys::{Context, Digest, Result, TEMP_PREFIX, base_name, durable, if_present};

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
