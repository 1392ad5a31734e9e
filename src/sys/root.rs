//! Turns node paths into real paths. A node path is how the node names a file, and a real path is
//! where this process finds it: under `--root`, with symlinks kept inside that directory.

use std::collections::BinaryHeap;
use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};

use super::error::{Context, Result, if_present};

/// The kernel's own limit on symlinks in one path.
const MAX_LINKS: usize = 40;

/// The directory that stands for the node's `/`.
#[derive(Clone, Debug, PartialEq)]
pub struct Root(PathBuf);

impl Root {
    /// Makes `path` the root. It is made canonical if it exists, and otherwise absolute.
    pub fn new(path: &Path) -> Self {
        Self(
            fs::canonicalize(path)
                .or_else(|_| std::path::absolute(path))
                .unwrap_or_else(|_| path.into()),
        )
    }

    /// Returns the root of a run without `--root`, where the node's `/` is our own.
    pub fn host() -> Self {
        Self("/".into())
    }

    pub fn is_host(&self) -> bool {
        *self == Self::host()
    }

    /// Returns the real path of `node_path`, following every symlink as the node would: an absolute
    /// target starts again at the root, and `..` stops there. The path need not exist.
    pub fn follow(&self, node_path: &Path) -> PathBuf {
        self.walk(node_path, |_| {})
    }

    /// Resolves a path as `follow` does, and calls `visit` with the real path of each directory
    /// entry on the way.
    pub fn walk(&self, node_path: &Path, mut visit: impl FnMut(&Path)) -> PathBuf {
        let parts = |path: &Path| path.iter().rev().map(OsString::from).collect::<Vec<_>>();
        let mut rest = parts(node_path);
        let mut real = self.0.clone();
        let mut links = 0;
        while let Some(part) = rest.pop() {
            if part == "/" {
                real.clone_from(&self.0);
            } else if part == ".." {
                if real != self.0 {
                    real.pop();
                }
            } else if part != "." {
                real.push(part);
                visit(&real);
                if let Some(target) = self.link_target(&real) {
                    links += 1;
                    if links > MAX_LINKS {
                        // The links form a loop. Return a name that cannot exist, because the link
                        // itself might lead outside the root.
                        return self.0.join("too many levels of symbolic links\0");
                    }
                    real.pop();
                    rest.extend(parts(&target));
                }
            }
        }
        real
    }

    /// Returns the target of the symlink at a real path, as the node would read it, or `None` if no
    /// symlink can be read there.
    pub fn link_target(&self, real: &Path) -> Option<PathBuf> {
        let target = fs::read_link(real).ok()?;
        // A link made from outside the root already carries the prefix.
        if target.starts_with(&self.0) {
            Some(self.node_path(&target))
        } else {
            Some(target)
        }
    }

    /// Returns the real path of the directory entry itself. Symlinks among its parents are
    /// followed, but a symlink in the last component is not.
    pub fn entry_path(&self, node_path: &Path) -> PathBuf {
        match (node_path.parent(), node_path.file_name()) {
            (Some(parent), Some(name)) => self.follow(parent).join(name),
            _ => self.follow(node_path),
        }
    }

    /// Turns a real path back into a node path.
    pub fn node_path(&self, real: &Path) -> PathBuf {
        Path::new("/").join(real.strip_prefix(&self.0).unwrap_or(real))
    }

    /// Lists the names in a directory of the node, sorted. A missing directory counts as empty.
    pub fn list_dir(&self, node_dir: &Path) -> Result<Vec<OsString>> {
        names_in(&self.follow(node_dir))
    }
}

/// Lists the names in a directory, in byte order. A missing directory counts as empty.
pub fn names_in(dir: &Path) -> Result<Vec<OsString>> {
    names_where(dir, usize::MAX, |_| true)
}

/// Lists the first `max` names, in byte order, of those in `dir` that `keep` accepts. Only that
/// many are held in memory, however large the directory is. A missing directory counts as empty.
pub fn names_where(dir: &Path, max: usize, keep: impl Fn(&str) -> bool) -> Result<Vec<OsString>> {
    let Some(entries) = if_present(fs::read_dir(dir)).doing("list", dir)? else {
        return Ok(Vec::new());
    };
    let mut names = BinaryHeap::new();
    for entry in entries {
        let name = entry.doing("list", dir)?.file_name();
        if keep(&name.to_string_lossy()) {
            names.push(name);
        }
        if names.len() > max {
            names.pop();
        }
    }
    Ok(names.into_sorted_vec())
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn links_cannot_leave_the_root() {
        let dir = tempfile::tempdir().unwrap();
        let root = Root::new(dir.path());
        symlink("/usr/lib", root.0.join("absolute")).unwrap();
        symlink("../../../etc", root.0.join("climbing")).unwrap();
        symlink("/loop", root.0.join("loop")).unwrap();
        assert_eq!(
            root.follow(Path::new("/absolute/cni")),
            root.0.join("usr/lib/cni")
        );
        assert_eq!(root.follow(Path::new("/climbing")), root.0.join("etc"));
        assert_eq!(
            root.entry_path(Path::new("/absolute")),
            root.0.join("absolute")
        );
        assert!(fs::create_dir_all(root.follow(Path::new("/loop/bin"))).is_err());
    }
}
