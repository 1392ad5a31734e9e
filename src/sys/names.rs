//! Names and paths.

use std::path::Path;

/// Starts the name of everything temporary, so that the debris of a dead run can be told apart.
pub const TEMP_PREFIX: &str = ".cni-installer-";

/// The usual bin and conf dirs.
pub fn default_directories() -> (&'static Path, &'static Path) {
    (Path::new("/opt/cni/bin"), Path::new("/etc/cni/net.d"))
}

/// Whether `name` can stand directly in the bin or conf dir.
pub fn is_file_name(name: &str) -> bool {
    let is_odd =
        name.contains(|c: char| c == '/' || c.is_control()) || name.starts_with(TEMP_PREFIX);
    !is_odd && !matches!(name, "" | "." | "..") && name.len() <= 255
}

/// The last component, for matching and messages.
pub fn base_name(path: &Path) -> String {
    path.file_name()
        .unwrap_or_default()
        .to_string_lossy()
        .into_owned()
}

pub fn parent(path: &Path) -> &Path {
    path.parent().unwrap_or(path)
}

/// Whether a runtime loads a file of this name.
pub fn is_config_name(name: &str) -> bool {
    [".conf", ".conflist", ".json"]
        .iter()
        .any(|extension| name.ends_with(extension))
}

/// Whether it reads that file as a list of plugins.
pub fn is_list_name(name: &str) -> bool {
    name.ends_with(".conflist")
}
