//! Where a node's paths are from this process: under `--root`, with symlinks kept inside it.

use std::collections::BinaryHeap;
use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};

use super::error::{Context, Result, if_present};

/// The kernel's own limit on symlinks in one path.
const MAX_LINKS: usize = 40;

#[derive(Clone, Debug, PartialEq)]
pub struct Root(PathBuf);

impl Root {
    pub fn new(path: &Path) -> Self {
        Self(
            fs::canonicalize(path)
                .or_else(|_| std::path::absolute(path))
                .unwrap_or_else(|_| path.into()),
        )
    }

    pub fn host() -> Self {
        Self("/".into())
    }

    pub fn is_host(&self) -> bool {
        *self == Self::host()
    }

    /// Follows every symlink as the node would: an absolute target starts again at the root.
    pub fn follow(&self, node_path: &Path) -> PathBuf {
        self.walk(node_path, |_| {})
    }

    /// Like `follow`, and shows `visit` each directory entry on the way.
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
                        // A loop. This name cannot exist, where the link itself might lead outside
                        // the root.
                        return self.0.join("too many levels of symbolic links\0");
                    }
                    real.pop();
                    rest.extend(parts(&target));
                }
            }
        }
        real
    }

    /// What the link at a real path says, as the node would read it.
    pub fn link_target(&self, real: &Path) -> Option<PathBuf> {
        let target = fs::read_link(real).ok()?;
        // A link made from outside the root already carries the prefix.
        if target.starts_with(&self.0) {
            Some(self.on_node(&target))
        } else {
            Some(target)
        }
    }

    /// The directory entry itself: symlinks are followed up to, but not in, the last component.
    pub fn entry(&self, node_path: &Path) -> PathBuf {
        match (node_path.parent(), node_path.file_name()) {
            (Some(parent), Some(name)) => self.follow(parent).join(name),
            _ => self.follow(node_path),
        }
    }

    /// The node's own name for a real path.
    pub fn on_node(&self, real: &Path) -> PathBuf {
        Path::new("/").join(real.strip_prefix(&self.0).unwrap_or(real))
    }

    /// The sorted names in a directory. One that is absent has none.
    pub fn names(&self, node_dir: &Path) -> Result<Vec<OsString>> {
        names_in(&self.follow(node_dir))
    }
}

/// The names in a directory, in byte order. One that is absent has none.
pub fn names_in(dir: &Path) -> Result<Vec<OsString>> {
    names_where(dir, usize::MAX, |_| true)
}

/// The first `max` of the names that `keep` accepts. A huge directory takes no more memory than
/// those.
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
        assert_eq!(root.entry(Path::new("/absolute")), root.0.join("absolute"));
        assert!(fs::create_dir_all(root.follow(Path::new("/loop/bin"))).is_err());
    }
}
