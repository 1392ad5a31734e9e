//! SELinux labels. A new file takes its label from its directory, which need not be the one that
//! the policy has for its path, and only `restorecon` knows that one.

use std::path::Path;

const ATTRIBUTE: &str = "security.selinux";

/// Returns the label of `path`, without following a symlink there. Returns `None` if there is no
/// label or the call is refused, as on a node without SELinux.
pub fn label(path: &Path) -> Option<String> {
    let label = xattr::get(path, ATTRIBUTE).ok()??;
    Some(
        String::from_utf8_lossy(&label)
            .trim_end_matches('\0')
            .into(),
    )
}

/// Sets the label of `path`. Returns false if that fails, as when the policy forbids it.
pub fn set(path: &Path, label: &str) -> bool {
    xattr::set(path, ATTRIBUTE, format!("{label}\0").as_bytes()).is_ok()
}

/// Returns true if two labels grant the same access. Their first part is ignored, since it only
/// says which SELinux user made the file.
pub fn is_alike(one: &str, other: &str) -> bool {
    one.split(':').skip(1).eq(other.split(':').skip(1))
}
