//! Tests of archives that people have repacked, of flannel's archives with several builds, and of
//! archives that must be refused.

use tar::{Builder, EntryType};

use crate::support::*;

fn with_member(name: &str, kind: EntryType, size: u64, link: &str) -> Vec<u8> {
    gzip(&tarball(OLD, |builder| {
        builder
            .append(&header(name, kind, size, link), &[][..])
            .unwrap()
    }))
}

#[test]
fn what_the_real_tar_packs_installs_the_same() {
    let node = Node::new();
    let long = "d".repeat(120);
    for name in plugin_names(OLD) {
        chmod(
            node.input(&format!("pack/{long}/bin/{name}"), plugin(name, OLD)),
            0o644,
        );
    }
    node.input(&format!("pack/{long}/bin/._bridge"), b"\0\x05\x16\x07");
    sh(&format!(
        "cd {}/{long}/bin; ln -s bridge soft; ln portmap hard",
        node.outside("pack")
    ));
    for packing in [
        "tar --format=gnu -cz .",
        "tar --format=pax -c *",
        "tar -c * | split -b 3000 --filter=gzip; head -c 999 /dev/zero",
    ] {
        sh(&format!(
            "cd {}; ({packing}) > ../packed",
            node.outside("pack")
        ));
        let fresh = Node::new();
        fresh
            .run(&format!(
                "install {}",
                fresh.with_archive(&std::fs::read(node.outside("packed")).unwrap())
            ))
            .ok();
        assert!(
            fresh.has(OLD) && !fresh.bin("soft").is_symlink(),
            "{packing}"
        );
        assert_eq!(
            [read(fresh.bin("soft")), read(fresh.bin("hard"))],
            [plugin("bridge", OLD), plugin("portmap", OLD)]
        );
        assert_eq!(names(fresh.bin("")).len(), 7);
    }
}

#[test]
fn bad_archives_are_refused_under_a_memory_cap() {
    let whole = archive(OLD);
    let mut empty = Builder::new(Vec::new());
    add_file(&mut empty, "README", "no plugins here");
    // 2 GiB of zeros behind the end marker, in about 2 MB.
    let bomb = [whole.clone(), gzip(&vec![0; 8 << 20]).repeat(257)].concat();
    let cases = [
        (with_member("../evil", EntryType::Regular, 0, ""), "escapes"),
        (
            with_member("/etc/evil", EntryType::Regular, 0, ""),
            "escapes",
        ),
        (
            with_member("./out", EntryType::Symlink, 0, "../../bin/sh"),
            "escapes",
        ),
        (
            with_member("./out", EntryType::Link, 0, "/bin/sh"),
            "escapes",
        ),
        (with_member("./null", EntryType::Char, 0, ""), "device"),
        (
            with_member("bridge", EntryType::Regular, 0, ""),
            "two members named bridge",
        ),
        (
            gzip(&tarball(OLD, |builder| {
                add_file(builder, "arm/bridge", "#!")
            })),
            "two members named bridge",
        ),
        (gzip(&empty.into_inner().unwrap()), "no plugin"),
        (whole[..whole.len() - 20].to_vec(), "truncated"),
        (b"<!DOCTYPE html><title>Sign in</title>".to_vec(), "HTML"),
        (b"PK\x03\x04".to_vec(), "damaged zip"),
        (gzip(&[b'x'; 4000]), "not a tar archive"),
        (
            with_member("huge", EntryType::Regular, 3 << 30, ""),
            "2 GiB",
        ),
        (bomb, "2 GiB"),
        (
            with_member("././@LongLink", EntryType::GNULongName, 1 << 30, ""),
            "64 KiB",
        ),
        (
            with_member("pax", EntryType::XHeader, 65 << 10, ""),
            "64 KiB",
        ),
        (
            gzip(&tarball(OLD, |builder| {
                for n in 0..1000 {
                    add_file(builder, &n.to_string(), "");
                }
            })),
            "1,000 members",
        ),
    ];
    let node = Node::installed(NEW);
    let before = node.files();
    for (bytes, cause) in cases {
        let args = format!("install --output json {}", node.with_archive(&bytes));
        Ran::of(&mut node.command_after("ulimit -d 32768", &args))
            .fails("invalid-archive")
            .says(cause);
        assert_eq!((node.files(), node.debris()), (before.clone(), Vec::new()));
    }
}

#[test]
fn a_plugin_larger_than_the_memory_cap_streams_through() {
    let node = Node::new();
    let big = [b"#!".as_slice(), &vec![0; 64 << 20]].concat();
    let args = format!(
        "install {}",
        node.with_archive(&tarball(OLD, |builder| add_file(builder, "big", &big)))
    );
    Ran::of(&mut node.command_after("ulimit -d 32768", &args)).ok();
    assert!(std::fs::read(node.bin("big")).unwrap() == big);
}

#[test]
fn a_changed_local_archive_is_noticed_by_its_checksum_file() {
    let node = Node::new();
    let install = format!(
        "install --no-conflist --require-pin --plugins-archive {}",
        node.mirror.join("own.tgz").display()
    );
    for version in [OLD, NEW] {
        node.publish("own.tgz", &archive(version));
        node.run(&install).changed(true);
        assert!(node.has(version));
    }
    node.go_offline();
    node.run(&install).changed(false);
}

#[test]
fn only_may_name_a_link_to_a_program_that_it_leaves_out() {
    let node = Node::new();
    let link = |tar: &mut tar::Builder<Vec<u8>>| {
        tar.append(
            &header("alias", tar::EntryType::Symlink, 0, "bridge"),
            &[][..],
        )
        .unwrap()
    };
    node.run(&format!(
        "install --no-conflist --only alias {}",
        node.with_archive(&tarball(OLD, link))
    ))
    .ok();
    assert_eq!(
        (names(node.bin("")), read(node.bin("alias"))),
        (vec!["alias".into()], plugin("bridge", OLD))
    );
}

/// Publishes an archive of builds for other machines, and ours under these names.
fn publish(node: &Node, our_names: &[&str]) {
    let mut builder = tar::Builder::new(Vec::new());
    add_file(&mut builder, "flannel-arm", plugin("flannel-arm", FLANNEL));
    add_file(&mut builder, "flannel-riscv64", foreign_elf());
    add_file(&mut builder, "flannel.exe", b"MZ\x90\0");
    for name in our_names {
        add_file(&mut builder, name, plugin("flannel", FLANNEL));
    }
    node.publish(
        &flannel_path(FLANNEL, ARCH),
        &gzip(&builder.into_inner().unwrap()),
    );
}

#[test]
fn of_every_architecture_only_ours_is_installed() {
    let node = Node::new();
    publish(&node, &[&format!("flannel-{ARCH}")]);

    node.install(OLD, "").ok();

    assert_eq!(read(node.bin("flannel")), plugin("flannel", FLANNEL));
    assert_eq!(
        names(node.bin("")),
        [
            "bridge",
            "flannel",
            "host-local",
            "loopback",
            "portmap",
            "vlan"
        ]
    );
    assert!(!node.blob("flannel-arm", FLANNEL).exists());
}

#[test]
fn several_builds_without_ours_are_refused() {
    let node = Node::new();
    publish(&node, &[]);

    node.refuses(
        &format!("install {}", release(OLD)),
        "invalid-archive",
        &format!("none is named flannel-{ARCH}"),
    )
    .says("flannel-arm, flannel-riscv64");
}
