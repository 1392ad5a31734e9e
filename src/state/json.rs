//! Reads and writes the JSON files of the state dir, and tells a damaged file from a newer one.

use std::io::Read;
use std::path::Path;

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::sys::{Context, Error, ErrorKind, Result, durable, file, if_present};

/// The format number that we write, which is also the highest that we read.
pub const FORMAT: u64 = 1;
/// The most that is read of a file. It is far above any real record, and bounds the memory that a
/// damaged file can cost.
const MAX_BYTES: u64 = 32 << 20;

/// Reads and parses a JSON file, or returns `None` if it is missing. Fails with `NewerFormat` if
/// its format number is above ours, and with `StateDamaged` if it is no regular file or does not
/// parse.
pub fn read<T: DeserializeOwned>(path: &Path) -> Result<Option<T>> {
    #[derive(serde::Deserialize)]
    struct Header {
        format: u64,
    }

    let Some(metadata) = if_present(path.metadata()).doing("read", path)? else {
        return Ok(None);
    };
    if !metadata.is_file() {
        return Err(damaged(path, "not a regular file"));
    }
    let Some(file) = if_present(file::open_regular(path)).doing("read", path)? else {
        return Ok(None);
    };
    let mut bytes = Vec::new();
    file.take(MAX_BYTES)
        .read_to_end(&mut bytes)
        .doing("read", path)?;

    if let Ok(Header { format }) = serde_json::from_slice(&bytes)
        && format > FORMAT
    {
        return Err(Error::new(
            ErrorKind::NewerFormat,
            format!(
                "{} has format {format}, and this release reads up to {FORMAT}",
                path.display()
            ),
        )
        .remedy("use the newer cni-installer that wrote it"));
    }
    serde_json::from_slice(&bytes)
        .map(Some)
        .map_err(|error| damaged(path, &error.to_string()))
}

/// Turns a `StateDamaged` error into `None`, for a caller that can go on without the file. Any
/// other error is passed on.
pub fn unless_damaged<T>(read: Result<Option<T>>) -> Result<Option<T>> {
    match read {
        Err(error) if error.kind == ErrorKind::StateDamaged => Ok(None),
        other => other,
    }
}

/// Returns the `StateDamaged` error for the file at `path`.
pub fn damaged(path: &Path, reason: &str) -> Error {
    Error::new(
        ErrorKind::StateDamaged,
        format!("{} is damaged: {reason}", path.display()),
    )
    .remedy("restore it from a backup, or move it away")
}

/// Durably replaces the file at `path` with `value` as indented JSON.
pub fn write(path: &Path, value: &impl Serialize) -> Result<()> {
    let mut bytes = serde_json::to_vec_pretty(value).doing("encode", path)?;
    bytes.push(b'\n');
    durable::replace_with(path, |file| file.write(&bytes))
}
