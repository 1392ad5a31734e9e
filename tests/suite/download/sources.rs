//! Tests of `[source.NAME]`, which installs plugins from other archives than upstream's.

use std::fs;

use crate::support::*;

/// Packs with Info-ZIP, as `zip -r` does on Linux and macOS.
fn zip(node: &Node, flags: &str, files: &[(&str, &str)]) -> Vec<u8> {
    for (name, content) in files {
        node.input(&format!("tree/{name}"), content);
    }
    let (tree, archive) = (node.outside("tree"), node.outside("made.zip"));
    sh(&format!(
        "rm -f {archive}; cd {tree}; zip -qr {flags} {archive} .; cd /; rm -r {tree}"
    ));
    fs::read(archive).unwrap()
}

fn settings(node: &Node, sources: &str) -> String {
    format!(
        "--config {}",
        node.input(
            "settings.toml",
            format!("plugins-version = \"{OLD}\"\nno-conflist = true\n{sources}")
        )
    )
}

fn tar_of(names: &[&str]) -> Vec<u8> {
    archive_of(names, "v5.0.0")
}

#[test]
fn a_source_is_downloaded_once_guarded_and_rolled_back_with_the_rest() {
    let node = Node::new();
    node.install(OLD, "--no-conflist").ok();
    let before = node.files();
    let (archive, bare) = (
        tar_of(&["whereabouts", "ip-control-loop"]),
        plugin("anything", "v5.0.0"),
    );
    node.input(&format!("www/v5/where-{ARCH}.tgz"), &archive);
    node.input("bare", &bare);
    let server = Server::files(node.outside("www").as_ref());
    let urls = format!(
        r#"["{0}/absent", "{0}/{{version}}/where-{{arch}}.tgz"]"#,
        server.url
    );
    let sources = source(
        "where",
        &urls,
        &archive,
        "version = 'v5'\nonly = ['whereabouts']",
    ) + &source("lone", "'bare'", bare.as_bytes(), "");
    let install = format!("install {}", settings(&node, &sources));

    assert_eq!(
        node.run(&install).ok().each("actions", "path"),
        ["/opt/cni/bin/lone", "/opt/cni/bin/whereabouts"]
    );
    fs::remove_file(node.bin("whereabouts")).unwrap();
    node.run("status").exits(3).says("where v5");
    node.run(&install).changed(true);
    node.run(&install).changed(false);
    assert_eq!(server.requests().len(), 2);

    // With the store's copy gone too, it comes from where it first did.
    fs::remove_file(node.bin("whereabouts")).unwrap();
    fs::remove_file(node.blob("whereabouts", "v5.0.0")).unwrap();
    node.run("install").changed(true);
    node.run("rollback").ok();
    assert_eq!(node.files(), before);
}

#[test]
fn a_run_by_hand_keeps_the_sources_and_a_settings_file_declares_them_in_full() {
    let node = Node::new();
    let archive = tar_of(&["extra"]);
    node.input("extra.tgz", &archive);
    node.run(&format!(
        "install {}",
        settings(&node, &source("extra", "'extra.tgz'", &archive, ""))
    ))
    .ok();
    node.install(NEW, "--prune").ok();
    assert!(node.bin("extra").exists());
    node.run(&format!("install --prune {}", settings(&node, "")))
        .ok();
    assert!(!node.bin("extra").exists());
}

#[test]
fn mistakes_in_a_source_are_named_and_change_nothing() {
    let node = Node::installed(OLD);
    let archive = tar_of(&["extra", "bridge"]);
    node.input("extra.tgz", &archive);
    for (table, kind, text) in [
        (
            source("extra", "'extra.tgz'", &archive, ""),
            "settings",
            "two sources supply the plugin bridge",
        ),
        (
            source("extra", "'extra.tgz'", b"other", ""),
            "digest-mismatch",
            "extra",
        ),
        (
            source("extra", "'extra.tgz'", &archive, "only = ['extr']"),
            "missing-plugin",
            "extr,",
        ),
        (
            source("extra", "'{version}.tgz'", &archive, ""),
            "settings",
            "needs a version",
        ),
        (
            source("extra", "'{os}.tgz'", &archive, ""),
            "settings",
            "only {version} and {arch}",
        ),
        (
            source("extra", "'extra.tgz'", &archive, "prune = true"),
            "settings",
            "`prune` is unknown",
        ),
        (
            source("flannel", "'extra.tgz'", &archive, ""),
            "settings",
            "taken",
        ),
        (
            "[source.extra]\nurl = 'https://user:secret@example.test/x'".into(),
            "settings",
            "sha256 is missing",
        ),
    ] {
        let ran = node.refuses(&format!("install {}", settings(&node, &table)), kind, text);
        assert!(!ran.stderr.contains("secret"));
    }

    let local = node.input("bridge", plugin("bridge", "v6.0.0"));
    let install = format!(
        "install {} --plugin bridge={local}",
        settings(&node, &source("extra", "'extra.tgz'", &archive, ""))
    );
    node.run(&install).ok();
    assert_eq!(read(node.bin("bridge")), plugin("bridge", "v6.0.0"));
}

#[test]
fn fetch_mirrors_the_sources_and_a_node_finds_them_there() {
    let node = Node::new();
    let archive = tar_of(&["extra"]);
    node.input("extra-v5.tgz", &archive);
    let config = settings(
        &node,
        &source("extra", "'extra-{version}.tgz'", &archive, "version = 'v5'"),
    );
    let mirror = node.outside("made");
    assert_eq!(
        node.run(&format!("fetch {config} --skip flannel --to {mirror}"))
            .ok()
            .each("archives", "project"),
        ["plugins", "extra"]
    );
    fs::remove_file(node.outside("extra-v5.tgz")).unwrap();
    node.go_offline();
    node.run(&format!("install {config} --mirror {mirror}"))
        .ok();
    assert!(node.bin("extra").exists());
}

#[test]
#[ignore = "needs zip"]
fn zips_are_read_as_ordinary_tools_write_them() {
    let node = Node::new();
    let program = plugin("consul-cni", "v5.0.0");
    let files = [
        ("bin/consul-cni", &*program),
        ("LICENSE.txt", "text"),
        ("__MACOSX/bin/._consul-cni", "#!junk"),
        (".DS_Store", ""),
    ];
    let mut windows = zip(&node, "-k", &[("bin/consul", &program)]);
    for place in 0..windows.len() - 4 {
        if windows[place..].starts_with(b"BIN/") {
            windows[place + 3] = b'\\';
        }
    }
    // Deflated, stored, with Zip64 fields, with data descriptors, and with backslashes and no
    // modes.
    let mut archives: Vec<_> = ["", "-0", "-fz", "-fd"]
        .iter()
        .map(|flags| (zip(&node, flags, &files), "consul-cni"))
        .collect();
    archives.push((windows, "CONSUL"));
    for (archive, name) in archives {
        node.input("it", &archive);
        node.run(&format!(
            "install --prune {}",
            settings(&node, &source("consul", "'it'", &archive, ""))
        ))
        .ok();
        assert_eq!(
            (read(node.bin(name)), names(node.bin("")).len()),
            (program.clone(), 6)
        );
    }
}

#[test]
#[ignore = "needs zip"]
fn a_zip_has_the_refusals_of_a_tar() {
    let node = Node::new();
    let program = plugin("p", OLD).repeat(20);
    let renamed = |from: &[u8], to: &[u8]| {
        let mut bytes = zip(&node, "", &[("aa/p", &program), ("bb/q", &program)]);
        for place in 0..bytes.len() - from.len() {
            if bytes[place..].starts_with(from) {
                bytes[place..place + to.len()].copy_from_slice(to);
            }
        }
        bytes
    };
    let many: Vec<String> = (0..1001).map(|number| number.to_string()).collect();
    for (archive, text) in [
        (renamed(b"aa/p", b"../p"), "escapes"),
        (renamed(b"aa/p", b"/a/p"), "escapes"),
        (renamed(b"aa/p", b"bb/q"), "two members"),
        (zip(&node, "-P secret", &[("p", &program)]), "encrypted"),
        (zip(&node, "-Z bzip2", &[("p", &program)]), "only deflate"),
        (
            zip(
                &node,
                "",
                &many
                    .iter()
                    .map(|name| (name.as_str(), ""))
                    .collect::<Vec<_>>(),
            ),
            "1,000 members",
        ),
        (zip(&node, "", &[("README", "text")]), "holds no plugin"),
    ] {
        node.refuses(
            &format!("install {}", node.with_archive(&archive)),
            "invalid-archive",
            text,
        );
    }

    // Two names in a Windows code page are two names.
    let mut bytes = zip(
        &node,
        "",
        &[("p", &program), ("x-1.txt", ""), ("x-2.txt", "")],
    );
    for place in 0..bytes.len() - 7 {
        if bytes[place..].starts_with(b"x-") && bytes[place + 3..].starts_with(b".txt") {
            bytes[place + 2] |= 0x80;
        }
    }
    node.run(&format!(
        "install --no-conflist {}",
        node.with_archive(&bytes)
    ))
    .ok();
}

#[test]
#[ignore = "needs zip and .ci/install"]
fn memory_stays_flat_with_a_zip_ten_times_the_size() {
    let node = Node::new();
    let peak = |copies: usize| {
        let (archive, plugins) = (node.outside(&format!("{copies}.zip")), lab("conda/lib/cni"));
        let tree = node.outside(&format!("tree{copies}"));
        sh(&format!(
            "mkdir {tree}; cd {tree}; for n in $(seq {copies}); do {{ echo \"#!/bin/sh $n\"; cat {plugins}/*; }} >p$n; done; zip -q0 {archive} *; rm *"
        ));
        sh(&format!(
            "openssl dgst -sha256 -r {archive} | cut -c1-64 >{archive}.sha256"
        ));
        let args = [
            "-f",
            "%M",
            BINARY,
            "install",
            "--no-conflist",
            "--prune",
            "--plugins-archive",
            &archive,
        ];
        Ran::of(&mut node.wrapped("/usr/bin/time", &args))
            .ok()
            .stderr
            .lines()
            .last()
            .unwrap()
            .parse::<u64>()
            .unwrap()
    };
    let (usual, tenfold) = (peak(1), peak(10));
    println!("peak memory: {usual} KiB, and {tenfold} KiB");
    assert!(tenfold < usual + 2048);
}

#[test]
fn a_new_version_with_the_old_digest_fails_as_it_would_on_a_new_node() {
    let node = Node::new();
    let old = tar_of(&["extra"]);
    node.input("extra-v5.tgz", &old);
    node.input("extra-v6.tgz", archive_of(&["extra"], "v6.0.0"));
    let install = |version| {
        let table = source(
            "extra",
            "'extra-{version}.tgz'",
            &old,
            &format!("version = '{version}'"),
        );
        format!("install {}", settings(&node, &table))
    };
    node.run(&install("v5")).ok();
    node.refuses(&install("v6"), "digest-mismatch", "extra-v6.tgz");
}

/// `pack` makes an archive of these files.
fn only_unpacks_what_it_names(pack: impl Fn(&Node, &[(&str, &str)]) -> Vec<u8>) {
    let node = Node::new();
    let large = plugin("large", "v5.0.0") + &"#".repeat(4 << 20);
    let archive = pack(
        &node,
        &[("large", &large), ("small", &plugin("small", "v5.0.0"))],
    );
    node.input("extra", &archive);
    let install = |only: &str| {
        let table = source("extra", "'extra'", &archive, &format!("only = '{only}'"));
        format!("install {} --output json", settings(&node, &table))
    };

    // Writing the large one anywhere would end the run.
    Ran::of(&mut node.command_after("ulimit -f 1024", &install("small"))).ok();
    assert!(node.bin("small").exists() && !node.bin("large").exists());

    node.run(&install("s*, large")).ok();
    assert_eq!(read(node.bin("large")), large);
}

#[test]
fn what_only_leaves_out_of_a_tar_is_never_written() {
    only_unpacks_what_it_names(|_, files| {
        let mut builder = tar::Builder::new(Vec::new());
        for (name, content) in files {
            add_file(&mut builder, name, content);
        }
        gzip(&builder.into_inner().unwrap())
    });
}

#[test]
#[ignore = "needs zip"]
fn what_only_leaves_out_of_a_zip_is_never_written() {
    only_unpacks_what_it_names(|node, files| zip(node, "", files));
}

#[test]
fn only_may_name_a_link_to_a_program_that_it_leaves_out() {
    let node = Node::new();
    let program = plugin("multicall", "v5.0.0");
    let mut builder = tar::Builder::new(Vec::new());
    add_file(&mut builder, "multicall", &program);
    let link = header("alias", tar::EntryType::Symlink, 0, "multicall");
    builder.append(&link, std::io::empty()).unwrap();
    let archive = builder.into_inner().unwrap();
    node.input("extra.tar", &archive);
    let config = settings(
        &node,
        &source("extra", "'extra.tar'", &archive, "only = ['alias']"),
    );

    node.run(&format!("check {config}")).ok();
    node.run(&format!("install {config}")).ok();
    assert_eq!(read(node.bin("alias")), program);
    assert!(!node.bin("multicall").exists());
}
