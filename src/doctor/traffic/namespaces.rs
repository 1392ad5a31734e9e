//! The links, addresses and routes of each network namespace that may be a pod's.

use std::collections::BTreeSet;
use std::io;
use std::path::{Path, PathBuf};

use super::probe_types::PodNamespaces;
use crate::node::Netlink;
use crate::sys::{Error, ErrorKind, Namespace, Result, Root};

/// The directories of network namespaces: first those of containerd, CRI-O, podman and k3s, and
/// then Docker's, which Nomad uses too.
const NAMESPACE_DIRS: [&str; 4] = [
    "/run/netns",
    "/var/run/netns",
    "/run/docker/netns",
    "/var/run/docker/netns",
];

/// Reads the links, addresses and routes of each network namespace that may be a pod's.
///
/// `cached` are the paths that libcni has noted. An older libcni notes none, so the usual
/// directories are searched too.
pub fn read_namespaces(root: &Root, cached: &[PathBuf]) -> Result<PodNamespaces> {
    let mut paths = cached.to_vec();
    for dir in NAMESPACE_DIRS.map(Path::new) {
        paths.extend(root.names(dir)?.iter().map(|name| dir.join(name)));
    }

    read_distinct_namespaces(root, paths).map_err(|cause| {
        let message = if cause.kind() == io::ErrorKind::PermissionDenied {
            "entering a pod's network takes root, with SYS_ADMIN".into()
        } else {
            format!("the pods' networks cannot be read: {cause}")
        };
        Error::new(ErrorKind::Io, message)
    })
}

/// Opens the namespace at `path` on the node, or returns `None` if there is none. A link under
/// /proc points to no real path, so it is left for the kernel to follow.
pub fn open_namespace(root: &Root, path: &Path) -> io::Result<Option<Namespace>> {
    if path.starts_with("/proc") {
        Namespace::open(&root.entry(path))
    } else {
        Namespace::open(&root.follow(path))
    }
}

/// Enters and reads each namespace once, however many `paths` lead to it, and then the node's own.
fn read_distinct_namespaces(root: &Root, paths: Vec<PathBuf>) -> io::Result<PodNamespaces> {
    // Skip the node's own namespace, which a pod on the host's network shares.
    let own = Namespace::open(Path::new("/proc/thread-self/ns/net"))?;
    let mut seen = BTreeSet::from_iter(own.map(|namespace| namespace.inode));

    let mut all = Vec::new();
    for path in paths {
        let Some(namespace) =
            open_namespace(root, &path)?.filter(|namespace| seen.insert(namespace.inode))
        else {
            continue;
        };
        match namespace.run(|| Netlink::open()?.network()) {
            Ok(network) => all.push((path, network)),
            // The path is a namespace, but not a network namespace.
            Err(cause) if cause.kind() == io::ErrorKind::InvalidInput => {}
            Err(cause) => return Err(cause),
        }
    }
    let node = Netlink::open()?.network()?;
    Ok(PodNamespaces { all, node })
}
