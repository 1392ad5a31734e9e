//! The memory limit that this process runs under, which counts page cache too.

use std::fs;
use std::path::Path;

/// Returns the lowest memory limit of our cgroup and its ancestors, in bytes. It is `u64::MAX` if
/// cgroup v2 sets no limit, and `None` if no limit can be read.
pub fn memory_limit() -> Option<u64> {
    lowest_limit(
        Path::new("/sys/fs/cgroup"),
        &fs::read_to_string("/proc/self/cgroup").ok()?,
    )
}

/// Finds the lowest limit in the cgroup filesystem at `mount`. `memberships` is the text of
/// `/proc/self/cgroup`. The memory controller of cgroup v1 is used if it is listed, else v2.
fn lowest_limit(mount: &Path, memberships: &str) -> Option<u64> {
    let group = |controller: &str| {
        memberships
            .lines()
            .find_map(|line| line.split_once(':')?.1.strip_prefix(controller))
    };
    let (top, group, file) = match group("memory:/") {
        Some(group) => (mount.join("memory"), group, "memory.limit_in_bytes"),
        None => (mount.into(), group(":/")?, "memory.max"),
    };
    // In a container, the top of the mount is the container's own group, and the listed path may
    // not exist below it.
    let limits = Path::new(group)
        .ancestors()
        .filter_map(|group| fs::read_to_string(top.join(group).join(file)).ok());
    limits
        .map(|limit| limit.trim().parse().unwrap_or(u64::MAX))
        .min()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_lowest_visible_limit_counts_in_both_versions() {
        let mount = tempfile::tempdir().unwrap();
        for (file, limit) in [
            ("pod/memory.max", "50\n"),
            ("pod/us/memory.max", "max\n"),
            ("memory/memory.limit_in_bytes", "20\n"),
        ] {
            fs::create_dir_all(mount.path().join(file).parent().unwrap()).unwrap();
            fs::write(mount.path().join(file), limit).unwrap();
        }
        assert_eq!(lowest_limit(mount.path(), "0::/pod/us\n"), Some(50));
        assert_eq!(
            lowest_limit(mount.path(), "4:memory:/kubepods/us\n0::/\n"),
            Some(20)
        );
        assert_eq!(lowest_limit(mount.path(), "0::/elsewhere\n"), None);
    }
}
