//! Keeps a displaced file beside its path, for as long as the state dir cannot take it.
//!
//! That is so while the state dir is full or read-only, and while another program still has the
//! file open for writing. The file gets a second name by a hard link, which needs no space and also
//! receives whatever is written later. No runtime loads a file of that name.

use std::ffi::{OsStr, OsString};
use std::fs;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use crate::sys::{Context, Digest, Result, parent};

/// Starts the name of each such file. A tag, a dot and the file's own name follow, and then
/// `ENDING`.
const PREFIX: &str = ".cni-saved.";
const ENDING: &str = ".saved";

/// Gives the file at `source` a second name beside `real`, which is where it stood or still stands.
/// Returns that name's path.
///
/// Pass the `digest` of a file that nobody is writing, so that equal versions share one name.
pub fn keep_beside(source: &Path, real: &Path, digest: Option<Digest>) -> Result<PathBuf> {
    let tag = match digest {
        Some(digest) => digest.short(),
        None => source
            .symlink_metadata()
            .doing("inspect", source)?
            .ino()
            .to_string(),
    };
    let mut name = OsString::from(format!("{PREFIX}{tag}."));
    name.push(real.file_name().unwrap_or_default());
    name.push(ENDING);

    let kept = parent(real).join(name);
    match fs::hard_link(source, &kept) {
        Err(cause) if cause.kind() != io::ErrorKind::AlreadyExists => {
            Err(cause).doing("create", &kept)
        }
        _ => Ok(kept),
    }
}

/// Returns the name that a file had before `keep_beside` gave it `name`, or `None` if it is no such
/// file.
pub fn name_before_keeping(name: &OsStr) -> Option<&OsStr> {
    let tagged = name.as_bytes().strip_prefix(PREFIX.as_bytes())?;
    let tagged = tagged.strip_suffix(ENDING.as_bytes())?;
    let dot = tagged.iter().position(|byte| *byte == b'.')?;
    Some(OsStr::from_bytes(&tagged[dot + 1..]))
}
