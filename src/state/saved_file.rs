//! One saved file on the disk: a JSON description and, for a regular file, its bytes beside that.
//!
//! Both names start with the same stem, which stands for the file's path on the node. The name of
//! the bytes ends in their digest, so no version takes the place of another.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::claim::{Backup, BackupKind};
use super::entry::{Entry, EntryKind};
use super::{json, older};
use crate::sys::durable::{self, NewFile};
use crate::sys::{
    Context, Digest, Result, TEMP_PREFIX, any_path, base_name, clock, file, if_present, parent,
};

const DIR_MODE: u32 = 0o700;

/// One version of a file that we replaced or removed.
#[derive(Clone)]
pub struct SavedFile {
    /// Where it stood on the node.
    pub path: PathBuf,
    pub entry: Entry,
    pub kind: BackupKind,
    /// When it was saved, in Unix seconds.
    pub time: u64,
    /// Why it was saved. It completes the sentence "it ...".
    pub reason: String,
    /// The real path of a regular file's bytes.
    pub bytes: Option<PathBuf>,
    /// Higher for a file that was saved later, even if the clock was set back in between.
    pub(super) order: u64,
    /// The real path of the JSON file that describes it. Deleting that forgets the version.
    pub(super) description: PathBuf,
}

/// A description as JSON. We write every field, and `older.rs` fills in those that a file lacks.
#[derive(Deserialize, Serialize)]
struct Description {
    #[serde(with = "any_path")]
    path: PathBuf,
    entry: Entry,
    /// True if the file is no first original, although it lies in `first/`. We always write false.
    newcomer: bool,
    time: Option<u64>,
    reason: Option<String>,
    order: Option<u64>,
}

impl SavedFile {
    /// Describes a version of `path` that is kept beside it, at `real`, since this Unix `time`.
    pub fn kept_beside(path: PathBuf, entry: Entry, real: PathBuf, time: u64) -> Self {
        Self {
            path,
            kind: BackupKind::Later,
            time,
            reason: "was replaced while the state dir had no room for its backup".into(),
            bytes: entry.digest().map(|_| real.clone()),
            entry,
            order: u64::MAX,
            description: real,
        }
    }

    /// Reads the file `description`, if it is there.
    pub(super) fn read(description: &Path) -> Result<Option<Self>> {
        let Some(stored) = json::read::<Description>(description)? else {
            return Ok(None);
        };
        let folder = parent(description);
        let is_first = base_name(folder) == BackupKind::First.to_string() && !stored.newcomer;
        let (time, order) = older::saving_time_and_order(stored.time, stored.order, description)?;
        let digest = stored.entry.digest();
        Ok(Some(Self {
            bytes: digest.map(|digest| bytes_path(folder, &stored.path, digest)),
            path: stored.path,
            entry: stored.entry,
            kind: if is_first {
                BackupKind::First
            } else {
                BackupKind::Later
            },
            time,
            reason: older::saving_reason(stored.reason),
            order,
            description: description.into(),
        }))
    }

    /// Returns true if its bytes are there and have their digest, or if it has none.
    pub(super) fn is_intact(&self) -> Result<bool> {
        match (&self.bytes, self.entry.digest()) {
            (Some(bytes), Some(digest)) => has_digest(bytes, digest),
            _ => Ok(true),
        }
    }

    /// Replaces its damaged bytes with those at `real`. Returns false if those are another version.
    pub(super) fn mend(&self, real: &Path) -> Result<bool> {
        let (Some(bytes), Some(digest)) = (&self.bytes, self.entry.digest()) else {
            return Ok(false);
        };
        let source = file::open_regular(real).doing("read", real)?;
        let temp = parent(bytes).join(format!("{TEMP_PREFIX}{}", stem(&self.path)));
        let copied = copy_bytes(&self.path, &temp, source, real);
        durable::discard(&temp);
        Ok(copied? == digest)
    }

    /// Moves it into the folder `later`, where it takes no other version's place.
    pub(super) fn move_to(&self, later: &Path) -> Result<()> {
        durable::create_dir(later, DIR_MODE)?;
        if let Some(bytes) = &self.bytes {
            if_present(fs::rename(bytes, later.join(base_name(bytes)))).doing("move", bytes)?;
        }
        let description = later_description(later, &self.path, &self.entry.form);
        fs::rename(&self.description, description).doing("move", &self.description)?;
        durable::sync(later)?;
        durable::sync(parent(&self.description))
    }
}

/// Saves `entry`, which `backup` has found, in `folder`. Its bytes can be read at `real`.
///
/// A file that has gone meanwhile is not displaced, so nothing is saved. One that has changed is
/// saved as it is now.
pub(super) fn write(
    folder: &Path,
    backup: &Backup,
    entry: &Entry,
    real: &Path,
    order: u64,
) -> Result<()> {
    durable::create_dir(folder, DIR_MODE)?;
    let (path, mut entry) = (&backup.path, entry.clone());
    if entry.digest().is_some() {
        let Some(source) = if_present(file::open_regular(real)).doing("read", real)? else {
            return Ok(());
        };
        let size = source.metadata().doing("inspect", real)?.blocks() * 512;
        durable::check_room(folder, size)?;

        let temp = folder.join(format!("{TEMP_PREFIX}{}", stem(path)));
        let copied = copy_bytes(path, &temp, source, real);
        durable::discard(&temp);
        entry.form = EntryKind::File(copied?);
    }

    let description = match backup.kind {
        BackupKind::First => sole_description(folder, path),
        BackupKind::Later => later_description(folder, path, &entry.form),
    };
    let stored = Description {
        path: path.clone(),
        entry,
        newcomer: false,
        time: Some(clock::unix_time()),
        reason: Some(backup.reason.clone()),
        order: Some(order),
    };
    json::write(&description, &stored)
}

/// Copies `source` by way of `temp` to its final name beside that, and returns its digest.
fn copy_bytes(path: &Path, temp: &Path, source: fs::File, real: &Path) -> Result<Digest> {
    let mut file = NewFile::create(temp)?;
    let digest = file.copy_hashed(source, real)?;
    file.finish()?;
    fs::rename(temp, bytes_path(parent(temp), path, digest)).doing("save", temp)?;
    durable::sync(parent(temp))?;
    Ok(digest)
}

/// Returns true if `bytes` is a file with this digest.
pub(super) fn has_digest(bytes: &Path, digest: Digest) -> Result<bool> {
    Ok(!bytes.is_dir() && if_present(file::digest(bytes)).doing("read", bytes)? == Some(digest))
}

/// Returns where `folder` keeps these bytes of `path`.
pub(super) fn bytes_path(folder: &Path, path: &Path, digest: Digest) -> PathBuf {
    folder.join(format!("{}.{}", stem(path), digest.short()))
}

/// Returns the description of `path` in a folder that has one version of each path.
pub(super) fn sole_description(folder: &Path, path: &Path) -> PathBuf {
    folder.join(format!("{}.json", stem(path)))
}

/// Returns the description of one version of `path` in a folder that may have many.
pub(super) fn later_description(folder: &Path, path: &Path, version: &EntryKind) -> PathBuf {
    let tag = match version {
        EntryKind::File(digest) => *digest,
        EntryKind::Symlink(target) => Digest::of(target.as_os_str().as_encoded_bytes()),
        other => Digest::of(other.to_string().as_bytes()),
    };
    folder.join(format!("{}.{}.json", stem(path), tag.short()))
}

/// Returns a name that is unique to `path`, and that a person can recognise.
pub(super) fn stem(path: &Path) -> String {
    let plain = |character: char| {
        if character.is_ascii_alphanumeric() || character == '-' {
            character
        } else {
            '_'
        }
    };
    let name: String = base_name(path).chars().take(64).map(plain).collect();
    let path_digest = Digest::of(path.as_os_str().as_encoded_bytes());
    format!("{name}.{}", path_digest.short())
}
