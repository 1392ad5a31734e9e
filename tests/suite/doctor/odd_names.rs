//! A file's name stays text in the remedies that `doctor` prints, whatever it holds.

use std::fs;
use std::os::unix::fs::symlink;
use std::process::Command;

use crate::doctor::findings::stock;
use crate::support::*;

/// If a shell took one of these for code, it would leave a file in its working directory.
const ODD_NAMES: &[&str] = &[
    "05-a\n>escaped\n#.conflist",
    "05-a\r>escaped\r#.conflist",
    "05-a\\\n>escaped\n#.conflist",
    "05-a'\n>escaped\n'.conflist",
    "05-a;>escaped;#.conflist",
    "05-$(>escaped).conflist",
    "05-`>escaped`.conflist",
    "05-'>escaped'.conflist",
    "05-\">escaped\".conflist",
    "05-%s\\076escaped\n.conflist",
    "05-* ?.conflist",
    "05-\u{1b}[2J\u{2028}>escaped é.conflist",
];

#[test]
fn a_stale_config_with_an_odd_name_is_disabled_and_nothing_else_is_run() {
    in_parallel(ODD_NAMES, |name| {
        for content in [conflist("old", "0.3.1", &["gone"]), "{ not JSON }".into()] {
            check_remedies(name, &content);
        }
    });
}

fn check_remedies(name: &str, content: &str) {
    let node = stock();
    put(node.conf(name), content);
    let ran = node.run("doctor").exits(3);
    let remedies = ran.each("findings", "remedy");
    let text = Ran::of(&mut node.command("doctor")).stdout;
    assert!(!text.contains(['\r', '\u{1b}']), "{text:?}");

    let workdir = node.outside("workdir");
    fs::create_dir(&workdir).unwrap();
    for remedy in remedies {
        assert!(text.contains(remedy), "no {remedy:?} in {text}");
        run_on(&node, remedy, &workdir);
        assert_eq!(names(&workdir), [""; 0], "{remedy}");
    }

    let left = names(node.conf(""));
    assert_eq!(left.len(), 2, "{left:?}");
    assert!(
        left[0].starts_with(&format!("{name}.disabled.")),
        "{left:?}"
    );
    assert_eq!(read(node.conf(&left[0])), content);
    node.run("doctor").ok();
}

/// Runs a remedy on this node's conf dir, with only the programs that moving a file takes.
fn run_on(node: &Node, remedy: &str, workdir: &str) {
    let tools = tempfile::tempdir().unwrap();
    for tool in ["mv", "mktemp"] {
        let program = sh(&format!("command -v {tool}"));
        symlink(program.trim(), tools.path().join(tool)).unwrap();
    }
    let remedy = remedy.replace("/etc/cni", &format!("{}/etc/cni", node.root.display()));

    let mut shell = Command::new("/bin/sh");
    shell
        .args(["-ec", &remedy])
        .env_clear()
        .env("PATH", tools.path());
    Ran::of(shell.current_dir(workdir)).ok();
}
