//! What stands at a path: enough to tell whether it changed, and to put it back.

use std::collections::HashMap;
use std::fs::{self, Metadata};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

use crate::error::{Context, Result, if_present};
use crate::model::digest::Digest;
use crate::sys::file;

/// No archive holds a larger plugin.
const LARGEST_FILE: u64 = 2 << 30;

#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub struct Entry {
    pub form: Form,
    pub mode: u32,
    pub uid: u32,
    /// `None` takes whichever group the directory gives.
    pub gid: Option<u32>,
}

#[derive(Clone, Debug, Deserialize, PartialEq, Serialize, strum::Display)]
#[serde(rename_all = "lowercase")]
pub enum Form {
    #[strum(to_string = "file")]
    File(Digest),
    #[strum(to_string = "symlink")]
    Symlink(#[serde(with = "any_path")] PathBuf),
    #[strum(to_string = "FIFO")]
    Fifo,
    #[strum(to_string = "directory")]
    Directory,
    #[strum(to_string = "socket or device")]
    Special,
    /// A file that is too large to be hashed or saved.
    #[serde(rename = "special", skip_deserializing)]
    #[strum(to_string = "file")]
    Oversized,
}

impl Entry {
    pub fn file(sha256: Digest, mode: u32, uid: u32) -> Self {
        Self { form: Form::File(sha256), mode, uid, gid: None }
    }

    pub fn digest(&self) -> Option<Digest> {
        match self.form {
            Form::File(digest) => Some(digest),
            _ => None,
        }
    }

    /// Whether what was found is what was wanted.
    pub fn satisfies(found: Option<&Self>, wanted: Option<&Self>) -> bool {
        match (found, wanted) {
            (Some(found), Some(wanted)) => *found == Self { gid: wanted.gid.or(found.gid), ..wanted.clone() },
            (found, wanted) => found == wanted,
        }
    }
}

/// The metadata that changes whenever a file does.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Stamp {
    inode: (u64, u64),
    size: u64,
    modified: (i64, i64),
    changed: (i64, i64),
}

impl Stamp {
    pub fn of(metadata: &Metadata) -> Self {
        Self {
            inode: (metadata.dev(), metadata.ino()),
            size: metadata.len(),
            modified: (metadata.mtime(), metadata.mtime_nsec()),
            changed: (metadata.ctime(), metadata.ctime_nsec()),
        }
    }

    /// Of the directory entry itself.
    pub fn at(path: &Path) -> Option<Self> {
        fs::symlink_metadata(path).ok().map(|metadata| Self::of(&metadata))
    }

    /// Whether this is the same content, allowing for a rename, which sets the change time.
    pub fn is_same_file(&self, other: &Self) -> bool {
        *self == Self { changed: self.changed, ..*other }
    }

    /// File times tick coarsely, so a write just after another can leave the stamp as it was.
    fn is_settled(&self) -> bool {
        let changed = Duration::new(self.changed.0.max(0) as u64, self.changed.1 as u32);
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        now.abs_diff(changed) > Duration::from_millis(20)
    }
}

/// Reads entries, and hashes a file again only when its stamp has changed.
#[derive(Default)]
pub struct Observer(Mutex<HashMap<PathBuf, (Stamp, Digest)>>);

impl Observer {
    pub fn entry(&self, path: &Path) -> Result<Option<Entry>> {
        if_present(self.read(path)).doing("read", path)
    }

    fn read(&self, path: &Path) -> std::io::Result<Entry> {
        let metadata = fs::symlink_metadata(path)?;
        let form = match metadata.file_type() {
            kind if kind.is_file() && metadata.len() > LARGEST_FILE => Form::Oversized,
            kind if kind.is_file() => Form::File(self.digest(path, Stamp::of(&metadata))?),
            kind if kind.is_symlink() => Form::Symlink(fs::read_link(path)?),
            kind if kind.is_fifo() => Form::Fifo,
            kind if kind.is_dir() => Form::Directory,
            _ => Form::Special,
        };
        Ok(Entry { form, mode: metadata.mode() & 0o7777, uid: metadata.uid(), gid: Some(metadata.gid()) })
    }

    fn digest(&self, path: &Path, stamp: Stamp) -> std::io::Result<Digest> {
        if let Some(digest) = self.recall(path, stamp) {
            return Ok(digest);
        }
        let is_settled = stamp.is_settled();
        let digest = file::digest(path)?;
        if is_settled {
            self.known().insert(path.into(), (stamp, digest));
        }
        Ok(digest)
    }

    fn recall(&self, path: &Path, stamp: Stamp) -> Option<Digest> {
        self.known().get(path).filter(|(known, _)| *known == stamp).map(|(_, digest)| *digest)
    }

    /// Whether reading `path` would mean hashing it.
    pub fn must_hash(&self, path: &Path) -> bool {
        Stamp::at(path).is_some_and(|stamp| self.recall(path, stamp).is_none())
    }

    pub fn forget(&self, path: &Path) {
        self.known().remove(path);
    }

    pub fn forget_all(&self) {
        self.known().clear();
    }

    fn known(&self) -> MutexGuard<'_, HashMap<PathBuf, (Stamp, Digest)>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub struct AnyPath(#[serde(with = "any_path")] pub PathBuf);

/// Another program's path need not be UTF-8: it is a JSON string if it can be, else its bytes.
pub mod any_path {
    use std::ffi::OsString;
    use std::os::unix::ffi::OsStringExt;
    use std::path::{Path, PathBuf};

    use serde::{Deserialize, Deserializer, Serialize, Serializer};
    use serde_json::Value;

    pub fn serialize<S: Serializer>(path: &Path, serializer: S) -> Result<S::Ok, S::Error> {
        match path.to_str() {
            Some(text) => text.serialize(serializer),
            None => path.as_os_str().as_encoded_bytes().serialize(serializer),
        }
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<PathBuf, D::Error> {
        match Value::deserialize(deserializer)? {
            Value::String(text) => Ok(text.into()),
            bytes => serde_json::from_value(bytes)
                .map(|bytes| OsString::from_vec(bytes).into())
                .map_err(serde::de::Error::custom),
        }
    }
}
