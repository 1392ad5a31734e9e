//! What stands at a path: enough to tell whether it changed, and to put it back.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::sys::{Digest, any_path};

#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub struct Entry {
    pub form: EntryKind,
    pub mode: u32,
    pub uid: u32,
    /// `None` takes whichever group the directory gives.
    pub gid: Option<u32>,
}

#[derive(Clone, Debug, Deserialize, PartialEq, Serialize, strum::Display)]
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
    #[serde(skip)]
    #[strum(to_string = "file that is too large to be saved")]
    Oversized,
    /// A file that the disk or its mode keeps us from reading, again and again.
    #[serde(skip)]
    #[strum(to_string = "file that cannot be read")]
    Unreadable,
}

impl Entry {
    pub fn file(sha256: Digest, mode: u32, uid: u32) -> Self {
        Self {
            form: EntryKind::File(sha256),
            mode,
            uid,
            gid: None,
        }
    }

    pub fn digest(&self) -> Option<Digest> {
        match self.form {
            EntryKind::File(digest) => Some(digest),
            _ => None,
        }
    }

    pub fn can_be_saved(&self) -> bool {
        !matches!(self.form, EntryKind::Oversized | EntryKind::Unreadable)
    }

    /// Whether what was found is what was wanted.
    pub fn satisfies(found: Option<&Self>, wanted: Option<&Self>) -> bool {
        match (found, wanted) {
            (Some(found), Some(wanted)) => {
                *found
                    == Self {
                        gid: wanted.gid.or(found.gid),
                        ..wanted.clone()
                    }
            }
            (found, wanted) => found == wanted,
        }
    }
}
