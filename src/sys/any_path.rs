//! Stores any path in JSON, through `#[serde(with = "any_path")]`. Another program's path need not
//! be UTF-8, so a path is a string where it can be, and otherwise an array of its bytes.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::Value;

/// A path that is stored in this way, for use inside collections, where the attribute cannot go.
#[derive(Clone, Debug, Deserialize, Eq, Ord, PartialEq, PartialOrd, Serialize)]
pub struct AnyPath(#[serde(with = "self")] pub PathBuf);

/// Writes `path` as a string if it is UTF-8, and otherwise as bytes.
pub fn serialize<S: Serializer>(path: &Path, serializer: S) -> Result<S::Ok, S::Error> {
    match path.to_str() {
        Some(text) => text.serialize(serializer),
        None => path.as_os_str().as_encoded_bytes().serialize(serializer),
    }
}

/// Reads a path from a string or from an array of bytes.
pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<PathBuf, D::Error> {
    match Value::deserialize(deserializer)? {
        Value::String(text) => Ok(text.into()),
        bytes => serde_json::from_value(bytes)
            .map(|bytes| OsString::from_vec(bytes).into())
            .map_err(serde::de::Error::custom),
    }
}
