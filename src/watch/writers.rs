//! The files that some program is part-way through writing, as far as events tell.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

/// How long a file that is open for writing is left to its writer.
const GRACE: Duration = Duration::from_secs(1);

/// By real path, since when.
#[derive(Default)]
pub struct Writers(BTreeMap<PathBuf, Instant>);

impl Writers {
    /// Takes in whether each of these files is open for writing.
    pub fn hear(&mut self, writing: &BTreeMap<PathBuf, bool>) {
        for (path, is_open) in writing {
            // A new symlink is announced like a new file, but is never closed.
            if *is_open && !path.is_symlink() {
                self.0.entry(path.clone()).or_insert_with(Instant::now);
            } else {
                self.0.remove(path);
            }
        }
        self.0.retain(|_, since| since.elapsed() < GRACE);
    }

    pub fn includes(&self, real: &Path) -> bool {
        self.0.contains_key(real)
    }

    /// The names of those that are in a real directory.
    pub fn names_in<'a>(&'a self, dir: &'a Path) -> impl Iterator<Item = &'a Path> {
        self.0
            .keys()
            .filter_map(move |path| path.strip_prefix(dir).ok())
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        self.0.values().min().map(|since| *since + GRACE)
    }
}
