//! Checks the shape of `src` that docs/architecture.md describes: which folder may use which, and
//! which parts do no I/O. Comments and test code do not count.

use std::path::Path;

use crate::support::*;

/// Each top folder, and the others that it may use. So only `cli` and `watch` name `doctor`, and
/// only those three name `peers`.
#[rustfmt::skip]
const MAY_USE: &[(&str, &str)] = &[
    ("cli",      "sys cni settings state download node trial install peers doctor watch"),
    ("watch",    "sys cni settings state download node trial install peers doctor"),
    ("doctor",   "sys cni settings state download node trial install peers"),
    ("install",  "sys cni settings state download node trial"),
    ("peers",    "sys cni state node"),
    ("trial",    "sys cni state node"),
    ("node",     "sys cni state"),
    ("download", "sys cni settings state"),
    ("state",    "sys cni"),
    ("settings", "sys cni"),
    ("cni",      "sys"),
    ("sys",      ""),
];

/// The modules that only compute from a snapshot.
const PURE: &str = "install/plan install/drift install/status node/snapshot node/analysis";

/// Text that gives I/O away: first through libraries, then through paths, then through our code.
const SIGNS_OF_IO: &str = "\
    fs:: std::fs process:: std::process env:: std::env io:: std::io std::os std::thread nix:: \
    xattr:: TcpStream UdpSocket Instant SystemTime print! println! \
    .exists() .try_exists() .is_file() .is_dir() .is_symlink() .metadata() .symlink_metadata() \
    .canonicalize() .read_dir() .read_link() Path::exists Path::is_ Path::metadata Path::read_ \
    durable:: clock:: selinux:: packets:: sys::file download:: trial::run \
    StateDir Observer Netlink Installer Namespace:: Root:: Node:: &Node, &Node) inspect(&";

#[test]
fn each_folder_uses_only_the_folders_that_it_may() {
    let mut violations = Vec::new();
    for (module, code) in sources() {
        let folder = module.split('/').next().unwrap();
        let allowed = allowed_for(folder).unwrap_or_else(|| panic!("add {folder} to MAY_USE"));
        let way_to_the_root = "super::".repeat(module.split('/').count());
        let code = code.replace(&way_to_the_root, "crate::");
        for used in code.split("crate::").skip(1).flat_map(first_segments) {
            let is_other_folder = used != folder && allowed_for(used).is_some();
            if is_other_folder && !allowed.split(' ').any(|name| name == used) {
                violations.push(format!("{module} uses {used}"));
            }
        }
    }
    assert_eq!(violations, [""; 0]);
}

#[test]
fn the_pure_parts_do_no_io() {
    let (sources, mut violations) = (sources(), Vec::new());
    for part in PURE.split(' ') {
        let is_inside = |(module, _): &&(String, String)| Path::new(module).starts_with(part);
        assert_ne!(sources.iter().find(is_inside), None, "{part} is gone");
        for (module, code) in sources.iter().filter(is_inside) {
            let signs = SIGNS_OF_IO.split(' ').filter(|sign| code.contains(sign));
            violations.extend(signs.map(|sign| format!("{module} has `{sign}`")));
        }
    }
    assert_eq!(violations, [""; 0]);
}

fn allowed_for(folder: &str) -> Option<&'static str> {
    let row = MAY_USE.iter().find(|(name, _)| *name == folder);
    row.map(|(_, allowed)| *allowed)
}

/// Returns each module in a folder of `src`, such as `install/plan`, with its code.
fn sources() -> Vec<(String, String)> {
    let src = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let mut sources = Vec::new();
    for (path, _) in walk(&src) {
        let file = path.strip_prefix(&src).unwrap().to_str().unwrap();
        let is_product_code = file.contains('/') && !file.contains("tests");
        if let Some(module) = file.strip_suffix(".rs").filter(|_| is_product_code) {
            let text = read(&path);
            let before_tests = text.split("#[cfg(test)]\nmod tests {").next().unwrap();
            let is_code = |line: &&str| !line.trim().starts_with("//");
            let code = Vec::from_iter(before_tests.lines().filter(is_code)).join("\n");
            sources.push((module.trim_end_matches("/mod").into(), code));
        }
    }
    sources
}

/// Returns `a` for text that starts with `a::b`, and `a` and `c` for `{a::{b, d}, c}`.
fn first_segments(path: &str) -> Vec<&str> {
    let mut starts = vec![0];
    let mut depth = 0;
    for (index, letter) in path.char_indices() {
        depth += i32::from(letter == '{') - i32::from(letter == '}');
        match (depth, letter) {
            (..=0, _) => break,
            (1, '{' | ',') => starts.push(index + 1),
            _ => {}
        }
    }
    let ends_name = |letter: char| !letter.is_alphanumeric() && letter != '_';
    let name_at = |start: usize| path[start..].trim_start().split(ends_name).next();
    starts.into_iter().filter_map(name_at).collect()
}
