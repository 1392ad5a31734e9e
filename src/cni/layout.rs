//! Where the node's directories are.

use std::path::{Path, PathBuf};

use crate::sys::{Error, ErrorKind, Result, Root, default_directories};

/// The node's root and directories, as the settings give them. `status`, `doctor`, `rollback` and
/// `uninstall` need no other settings. The three directories are node paths.
#[derive(Clone, Debug, PartialEq)]
pub struct Layout {
    pub root: Root,
    /// `None` if the settings do not name it.
    pub bin_dir: Option<PathBuf>,
    /// `None` if the settings do not name it.
    pub conf_dir: Option<PathBuf>,
    pub state_dir: PathBuf,
}

impl Layout {
    /// Returns the bin dir and the conf dir to use: each as declared, else as `recorded`, else the
    /// usual one. If a declared path leads to the recorded directory, the recorded name is kept, so
    /// that another name for it is no change.
    pub fn directories(&self, recorded: Option<(&Path, &Path)>) -> (PathBuf, PathBuf) {
        let choose = |declared: &Option<PathBuf>, fallback: &Path| match declared {
            Some(dir)
                if recorded.is_none() || self.root.follow(dir) != self.root.follow(fallback) =>
            {
                dir.clone()
            }
            _ => fallback.into(),
        };
        let (bin_dir, conf_dir) = recorded.unwrap_or(default_directories());
        (
            choose(&self.bin_dir, bin_dir),
            choose(&self.conf_dir, conf_dir),
        )
    }

    /// Fails if the bin or conf dir is the state dir, or lies in its `store` or `originals`. A
    /// runtime would then load `record.json` as a config, or we would delete plugins as our own
    /// debris.
    pub fn check_no_overlap(&self, recorded: Option<(&Path, &Path)>) -> Result<()> {
        let (bin_dir, conf_dir) = self.directories(recorded);
        let state_dir = self.root.follow(&self.state_dir);
        for (name, dir) in [("bin dir", bin_dir), ("conf dir", conf_dir)] {
            let real = self.root.follow(&dir);
            let is_among_stored_files = ["store", "originals"]
                .iter()
                .any(|part| real.starts_with(state_dir.join(part)));
            if real == state_dir || is_among_stored_files {
                let message = format!(
                    "the state dir {} overlaps the {name} {}",
                    self.state_dir.display(),
                    dir.display()
                );
                return Err(Error::new(ErrorKind::Settings, message)
                    .remedy("give --state-dir a directory of its own"));
            }
        }
        Ok(())
    }
}
