//! Pieces of remedies. Each runs in any POSIX shell, and overwrites no file.

use std::path::Path;

pub const RESTART_FLANNELD: &str = r#"kubectl -n kube-flannel delete pod -l app=flannel --field-selector spec.nodeName="$(hostname)""#;
pub const FLANNELD_LOGS: &str =
    "kubectl -n kube-flannel logs -l app=flannel -c kube-flannel --prefix";

/// One shell word, whatever a file is called.
pub fn quoted(word: impl AsRef<Path>) -> String {
    let bytes = word.as_ref().as_os_str().as_encoded_bytes();
    let text = word.as_ref().to_string_lossy();
    let is_plain = |byte: &u8| byte.is_ascii_alphanumeric() || b"/._-+".contains(byte);
    if !bytes.is_empty() && bytes.iter().all(is_plain) {
        return text.into();
    }
    if bytes.iter().all(|byte| (b' '..=b'~').contains(byte)) {
        return format!("'{}'", text.replace('\'', r"'\''"));
    }
    let escape = |byte: &u8| {
        if is_plain(byte) {
            char::from(*byte).into()
        } else {
            format!("\\{byte:03o}")
        }
    };
    format!(
        "\"$(printf '{}')\"",
        bytes.iter().map(escape).collect::<String>()
    )
}

/// A command that makes a new file beside `path`, which no runtime loads, and prints its name.
fn new_name(path: &Path, label: &str) -> String {
    format!("\"$(mktemp {}.{label}.XXXXXX)\"", quoted(path))
}

/// Makes a runtime pass over a file.
pub fn disable(path: &Path) -> String {
    format!("mv {} {}", quoted(path), new_name(path, "disabled"))
}

/// Passes a file through `filter`, and keeps a copy of it as it was.
pub fn rewrite(path: &Path, filter: &str) -> String {
    let (old, file) = (new_name(path, "old"), quoted(path));
    format!("old={old} && cp -p {file} \"$old\" && {filter} \"$old\" >{file}")
}

pub fn set_sysctl(name: &str, value: u8) -> String {
    format!(
        "echo {value} >{}",
        quoted(Path::new("/proc/sys").join(name))
    )
}
