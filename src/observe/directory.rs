//! The conf dir, as a runtime loads it.

use std::path::{Path, PathBuf};

use serde_json::Value;

use crate::cni::config::{NetworkConfig, check_plugin};
use crate::cni::syntax;
use crate::error::Result;
use crate::model::names::base_name;
use crate::sys::file;
use crate::sys::root::Root;

/// A file that a runtime would try to load.
#[derive(Clone, Debug)]
pub struct ConfigFile {
    /// On the node.
    pub path: PathBuf,
    pub name: String,
    /// The error completes the sentence "it ...".
    pub config: std::result::Result<NetworkConfig, String>,
    /// We may not read it, so the error says nothing about what the runtime sees.
    pub is_forbidden: bool,
}

impl ConfigFile {
    pub fn read(root: &Root, path: &Path) -> Self {
        let name = base_name(path);
        let bytes = file::read(&root.follow(path));
        let is_forbidden = bytes.as_ref().is_err_and(|error| error.kind() == std::io::ErrorKind::PermissionDenied);
        let config = match bytes {
            Ok(bytes) => NetworkConfig::load_foreign(&bytes, is_list_name(&name), ""),
            Err(error) if error.kind() == std::io::ErrorKind::NotFound && root.entry(path).is_symlink() => {
                Err("is a dangling symlink".into())
            }
            Err(error) => Err(format!("cannot be read: {error}")),
        };
        Self { path: path.into(), name, config, is_forbidden }
    }

    pub fn is_list(&self) -> bool {
        is_list_name(&self.name)
    }
}

pub fn is_config_name(name: &str) -> bool {
    [".conf", ".conflist", ".json"].iter().any(|extension| name.ends_with(extension))
}

fn is_list_name(name: &str) -> bool {
    name.ends_with(".conflist")
}

/// The configs in load order: by bytes, dotfiles included, directories skipped.
pub fn load_order(root: &Root, conf_dir: &Path) -> Result<Vec<ConfigFile>> {
    let is_loadable = |path: &PathBuf| {
        is_config_name(&base_name(path)) && root.entry(path).symlink_metadata().is_ok_and(|entry| !entry.is_dir())
    };
    let paths = root.names(conf_dir)?.into_iter().map(|name| conf_dir.join(name));
    Ok(paths.filter(is_loadable).map(|path| ConfigFile::read(root, &path)).collect())
}

/// Where a runtime finds a plugin in `bin_dir`: a regular file, with symlinks followed.
pub fn find_plugin(root: &Root, bin_dir: &Path, name: &str) -> Option<PathBuf> {
    Some(root.follow(&bin_dir.join(name))).filter(|real| real.is_file())
}

/// What libcni 1.3 appends to the chain from `<conf dir>/<network name>/`: each file, and its
/// plugin or why that fails the whole config.
pub fn appended(
    root: &Root,
    conf_dir: &Path,
    config: &NetworkConfig,
) -> Result<Vec<(PathBuf, std::result::Result<Value, String>)>> {
    let dir = conf_dir.join(config.name());
    if !config.loads_subdirectory() {
        return Ok(Vec::new());
    }
    if root.follow(&dir).is_file() {
        return Ok(vec![(dir, Err("is a file named like the network".into()))]);
    }
    let read = |path: PathBuf| {
        let bytes = file::read(&root.follow(&path)).map_err(|error| format!("cannot be read: {error}"));
        (
            path,
            bytes
                .and_then(|bytes| syntax::parse_within(&bytes, syntax::FOREIGN_ROOM))
                .and_then(|plugin| check_plugin(&plugin).map(|()| plugin)),
        )
    };
    let paths = root.names(&dir)?.into_iter().map(|name| dir.join(name));
    Ok(paths.filter(|path| base_name(path).ends_with(".conf") && !root.follow(path).is_dir()).map(read).collect())
}
