//! SELinux labels. A new file takes its label from its directory, which need not be the one that
//! the policy has for its path, and only `restorecon` knows that one.

use std::path::Path;

const ATTRIBUTE: &str = "security.selinux";

/// The label of the directory entry itself. Without SELinux there is none, or the call is refused.
pub fn of(path: &Path) -> Option<String> {
    let label = xattr::get(path, ATTRIBUTE).ok()??;
    Some(
        String::from_utf8_lossy(&label)
            .trim_end_matches('\0')
            .into(),
    )
}

/// Returns whether the policy allowed it.
pub fn set(path: &Path, label: &str) -> bool {
    xattr::set(path, ATTRIBUTE, format!("{label}\0").as_bytes()).is_ok()
}

/// Whether two labels grant the same. Their first part only says which SELinux user made the file.
pub fn is_alike(one: &str, other: &str) -> bool {
    one.split(':').skip(1).eq(other.split(':').skip(1))
}
