//! Where the node's directories are.

use std::path::{Path, PathBuf};

use crate::sys::{Error, ErrorKind, Result, Root, default_directories};

/// All that `status`, `doctor`, `rollback` and `uninstall` need of the settings.
#[derive(Clone, Debug, PartialEq)]
pub struct Layout {
    pub root: Root,
    pub bin_dir: Option<PathBuf>,
    pub conf_dir: Option<PathBuf>,
    pub state_dir: PathBuf,
}

impl Layout {
    /// The bin and conf dirs: as declared, else as recorded, else the usual ones. Another name for
    /// a recorded directory is no change.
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

    /// A runtime would load `record.json` as a config, and we would collect plugins as our own
    /// debris.
    pub fn check_apart(&self, recorded: Option<(&Path, &Path)>) -> Result<()> {
        let (bin_dir, conf_dir) = self.directories(recorded);
        let state_dir = self.root.follow(&self.state_dir);
        for (name, dir) in [("bin dir", bin_dir), ("conf dir", conf_dir)] {
            let real = self.root.follow(&dir);
            if real == state_dir
                || ["store", "originals"]
                    .iter()
                    .any(|part| real.starts_with(state_dir.join(part)))
            {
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
