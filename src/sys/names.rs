//! The rules for file names in the bin and conf dirs, and small helpers for paths.

use std::path::Path;

/// Starts the name of everything temporary, so that the debris of a dead run can be told apart.
pub const TEMP_PREFIX: &str = ".cni-installer-";

/// Returns the usual bin dir and conf dir, in that order.
pub fn default_directories() -> (&'static Path, &'static Path) {
    (Path::new("/opt/cni/bin"), Path::new("/etc/cni/net.d"))
}

/// Returns true if `name` is acceptable for a file directly in the bin or conf dir: one path
/// component, with no control character, that does not look like one of our temporary names.
pub fn is_file_name(name: &str) -> bool {
    let is_odd = name.contains(|character: char| character == '/' || character.is_control())
        || name.starts_with(TEMP_PREFIX);
    let is_reserved = matches!(name, "" | "." | "..");
    !is_odd && !is_reserved && name.len() <= 255
}

/// Returns the last component of `path` as text, for matching and messages. It is empty if there is
/// none.
pub fn base_name(path: &Path) -> String {
    path.file_name()
        .unwrap_or_default()
        .to_string_lossy()
        .into_owned()
}

/// Returns the directory that holds `path`, or `path` itself if it has no parent.
pub fn parent(path: &Path) -> &Path {
    path.parent().unwrap_or(path)
}

/// Returns true if a runtime loads a file of this name from the conf dir.
pub fn is_config_name(name: &str) -> bool {
    [".conf", ".conflist", ".json"]
        .iter()
        .any(|extension| name.ends_with(extension))
}

/// Returns true if a runtime reads a file of this name as a list of plugins.
pub fn is_list_name(name: &str) -> bool {
    name.ends_with(".conflist")
}
