//! The source's own shape: no file depends on itself through others, no layer on one above it, and
//! the layers that judge the node never touch it.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use crate::support::*;

/// From the top down, as in docs/architecture.md. Names in one row may use each other.
const LAYERS: &[&[&str]] = &[
    &["cli"],
    &["watch"],
    &["check"],
    &["sync", "preview"],
    &["rounds"],
    &["desired"],
    &["commit"],
    &["trial"],
    &["observe"],
    &["plan"],
    &["findings"],
    &["status"],
    &["analysis"],
    &["snapshot"],
    &["source"],
    &["settings", "state"],
    &["model", "cni", "sys", "error", "public", "text"],
];

/// The layers that are functions of a snapshot, and all that they may use besides each other.
const PURE: &[&str] = &["plan", "findings", "status", "analysis", "snapshot"];
const PLAIN_VALUES: &[&str] = &["model", "cni", "error", "public", "text"];

/// Ways to the machine that go through none of our own modules.
const IO: &[&str] = &[
    "fs::",
    "std::fs",
    "process::",
    "std::process",
    "env::",
    "std::env",
    "io::",
    "std::io",
    "std::os",
    "std::thread",
    "nix::",
    "xattr::",
    "TcpStream",
    "UdpSocket",
    "Instant",
    "SystemTime",
    "print!",
    "println!",
    ".exists()",
    ".try_exists()",
    ".is_file()",
    ".is_dir()",
    ".is_symlink()",
    ".metadata()",
    ".symlink_metadata()",
    ".canonicalize()",
    ".read_dir()",
    ".read_link()",
    "Path::exists",
    "Path::is_",
    "Path::metadata",
    "Path::read_",
];

type Module = Vec<String>;

/// The text of each module, tests aside.
fn sources() -> BTreeMap<Module, String> {
    let src = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let mut texts = BTreeMap::<Module, String>::new();
    for (path, _) in walk(&src).into_iter().filter(|(_, meta)| meta.is_file()) {
        let name = path
            .strip_prefix(&src)
            .unwrap()
            .with_extension("")
            .display()
            .to_string();
        if name != "main" && !name.contains("tests") {
            let module = name
                .trim_end_matches("/mod")
                .split('/')
                .map(String::from)
                .collect();
            let text = read(&path);
            let lines = text
                .split("#[cfg(test)]\nmod tests {")
                .next()
                .unwrap()
                .lines();
            let code: Vec<_> = lines
                .filter(|line| !line.trim().starts_with("//"))
                .collect();
            texts.insert(module, code.join("\n"));
        }
    }
    texts
}

/// The modules that each module names.
fn imports() -> BTreeMap<Module, BTreeSet<Module>> {
    let texts = sources();
    let mut imports = BTreeMap::new();
    for (module, text) in &texts {
        let mut named: BTreeSet<Module> = paths_in(module, text)
            .into_iter()
            .filter_map(|path| file_of(path, &texts))
            .collect();
        named.extend(
            texts
                .keys()
                .filter(|child| child[..child.len() - 1] == module[..])
                .cloned(),
        );
        named.remove(module);
        imports.insert(module.clone(), named);
    }
    imports
}

/// Each path that starts with `crate` or `super`, with one level of braces opened.
fn paths_in(module: &Module, text: &str) -> Vec<Module> {
    let mut paths = Vec::new();
    for (start, base) in [
        ("crate::", &module[..0]),
        ("super::", &module[..module.len() - 1]),
    ] {
        for rest in text.split(start).skip(1) {
            let end = rest
                .find(|c: char| !c.is_alphanumeric() && !"_:".contains(c))
                .unwrap();
            let (stem, after) = rest.split_at(end);
            let group = after
                .strip_prefix('{')
                .map_or("", |group| group.split('}').next().unwrap());
            for item in group.split(',') {
                let path = format!("{stem}{}", item.trim());
                paths.push(
                    base.iter()
                        .cloned()
                        .chain(path.split("::").map(String::from))
                        .collect(),
                );
            }
        }
    }
    paths
}

fn file_of(mut path: Module, files: &BTreeMap<Module, String>) -> Option<Module> {
    while !files.contains_key(&path) {
        path.pop()?;
    }
    Some(path)
}

#[test]
fn no_files_import_each_other_in_a_circle() {
    let mut left = imports();
    assert!(left.len() > 50);
    // It holds the names of plugins, and uses none of the files that it declares.
    left.insert(vec!["cni".into()], BTreeSet::new());
    while let Some(leaf) = left
        .iter()
        .find(|(_, named)| named.iter().all(|other| !left.contains_key(other)))
    {
        left.remove(&leaf.0.clone());
    }
    while let Some(root) = left
        .keys()
        .find(|module| left.values().all(|named| !named.contains(*module)))
    {
        left.remove(&root.clone());
    }
    assert_eq!(
        left.keys()
            .map(|module| module.join("::"))
            .collect::<Vec<_>>(),
        [""; 0]
    );
}

#[test]
fn dependencies_point_down() {
    let row = |module: &Module| {
        LAYERS
            .iter()
            .position(|row| row.contains(&module[0].as_str()))
            .expect(&module[0])
    };
    let upward = imports_where(|module, other| row(module) > row(other));
    assert_eq!(upward, [""; 0]);
}

#[test]
fn the_layers_that_judge_do_no_io() {
    let is_in = |layers: &[&str], module: &Module| layers.contains(&module[0].as_str());
    let mut uses = imports_where(|module, other| {
        is_in(PURE, module) && !is_in(PURE, other) && !is_in(PLAIN_VALUES, other)
    });

    for (module, text) in sources().iter().filter(|(module, _)| is_in(PURE, module)) {
        for line in text
            .lines()
            .filter(|line| IO.iter().any(|word| line.contains(word)))
        {
            uses.push(format!("{} has `{}`", module.join("::"), line.trim()));
        }
    }
    assert_eq!(uses, [""; 0]);
}

fn imports_where(is_wrong: impl Fn(&Module, &Module) -> bool) -> Vec<String> {
    let mut found = Vec::new();
    for (module, named) in imports() {
        for other in named.iter().filter(|other| is_wrong(&module, other)) {
            found.push(format!("{} uses {}", module.join("::"), other.join("::")));
        }
    }
    found
}
