//! Describes what is at a path, in enough detail to tell whether it changed and to put it back.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::sys::{Digest, any_path};

/// The type, content, mode and owner of one directory entry.
#[derive(Clone, Debug, Deserialize, Eq, Ord, PartialEq, PartialOrd, Serialize)]
pub struct Entry {
    pub form: EntryKind,
    pub mode: u32,
    pub uid: u32,
    /// The group. `None` accepts whichever group the directory gives to a new file.
    pub gid: Option<u32>,
}

/// The type of an entry, with the digest of a regular file or the target of a symlink.
#[derive(Clone, Debug, Deserialize, Eq, Ord, PartialEq, PartialOrd, Serialize, strum::Display)]
#[serde(rename_all = "lowercase")]
pub enum EntryKind {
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
    /// A regular file that is too large to be saved as an original.
    #[serde(skip)]
    #[strum(to_string = "file that is too large to be saved")]
    Oversized,
    /// A file that we persistently fail to read, because of the disk or the file's mode.
    #[serde(skip)]
    #[strum(to_string = "file that cannot be read")]
    Unreadable,
}

impl Entry {
    /// Describes a regular file that may belong to any group.
    pub fn file(sha256: Digest, mode: u32, uid: u32) -> Self {
        Self {
            form: EntryKind::File(sha256),
            mode,
            uid,
            gid: None,
        }
    }

    /// Returns the digest of the content, if this is a regular file that could be read.
    pub fn digest(&self) -> Option<Digest> {
        match self.form {
            EntryKind::File(digest) => Some(digest),
            _ => None,
        }
    }

    /// Returns true unless the file is too large or unreadable, so that we can keep no copy of it.
    pub fn can_be_saved(&self) -> bool {
        !matches!(self.form, EntryKind::Oversized | EntryKind::Unreadable)
    }

    /// Returns true if the entry `found` at a path is the `wanted` one, where `None` stands for an
    /// empty path. The group is compared only if both name one. A dry run does not know the group
    /// of a file that is yet to be written.
    pub fn satisfies(found: Option<&Self>, wanted: Option<&Self>) -> bool {
        match (found, wanted) {
            (Some(found), Some(wanted)) => {
                *found
                    == Self {
                        gid: found.gid.map(|group| wanted.gid.unwrap_or(group)),
                        ..wanted.clone()
                    }
            }
            (found, wanted) => found == wanted,
        }
    }
}
