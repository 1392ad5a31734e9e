//! How large the settings may be, so that a run stays quick and within its pod's memory.
//! docs/settings.md states each limit.

use super::given::Parsed;

/// Parsing TOML takes up to 70 times the room of its text.
pub const MAX_FILE_KIB: usize = 128;
pub const MAX_NETWORKS: usize = 100;
pub const MAX_SOURCES: usize = 100;
pub const MAX_LOCAL_PLUGINS: usize = 1000;
/// A compiled glob takes up to a thousand times the room of its text.
const MAX_GLOB_BYTES: usize = 4096;

pub fn check_count(count: usize, limit: usize, what: &str) -> Parsed<()> {
    if count > limit {
        return Err(format!("it has {count} {what}, past the limit of {limit}"));
    }
    Ok(())
}

pub fn check_globs<'a>(patterns: impl IntoIterator<Item = &'a String>) -> Parsed<()> {
    let bytes = patterns.into_iter().map(String::len).sum();
    check_count(bytes, MAX_GLOB_BYTES, "bytes of globs")
}
