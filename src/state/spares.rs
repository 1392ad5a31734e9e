//! Copies of new plugins, made on the bin dir's filesystem while the archive is still being unpacked,
//! so that the disk works alongside the inflating. Staging takes one by rename if it is there.
//!
//! They only save time. Any failure here, or another run's sweep, leaves the copying to staging.

use std::fs;
use std::path::{Path, PathBuf};

use crate::error::{Context, Result};
use crate::model::digest::Digest;
use crate::model::names::TEMP_PREFIX;
use crate::sys::durable::{self, NewFile};
use crate::sys::file;

pub struct Spares {
    pub folder: PathBuf,
    /// Directories that we made for the folder, removed again if they stay empty.
    pub made: Vec<PathBuf>,
}

impl Spares {
    pub fn create(bin_dir: &Path) -> Result<Self> {
        let folder = bin_dir.join(format!("{TEMP_PREFIX}spares-{:08x}", fastrand::u32(..)));
        Ok(Self { made: durable::create_dir(&folder, 0o700)?, folder })
    }

    /// Starts the write-back, but does not wait for it.
    pub fn add(&self, blob: &Path, digest: Digest) -> Result<()> {
        // It gets its name only once it is whole.
        let draft = self.folder.join("draft");
        let mut file = NewFile::create(&draft)?;
        file.copy(&file::open_regular(blob).doing("read", blob)?)?;
        drop(file.into_unsynced());
        fs::rename(&draft, self.folder.join(digest.to_string())).doing("rename", &draft)
    }

    /// Moves the copy of `digest` to `path`, and returns whether there was one.
    pub fn take(&self, digest: Digest, path: &Path) -> bool {
        fs::rename(self.folder.join(digest.to_string()), path).is_ok()
    }
}

impl Drop for Spares {
    fn drop(&mut self) {
        durable::discard(&self.folder);
        durable::remove_if_empty(&self.made);
    }
}
