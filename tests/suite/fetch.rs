//! `fetch`.

use crate::support::*;

#[test]
fn a_fetched_mirror_serves_an_air_gapped_node_directly_and_over_http() {
    let node = Node::new();
    node.publish(&plugins_path(OLD, "arm"), b"plugins for arm");
    node.publish(&flannel_path(FLANNEL, "arm"), b"flannel for arm");
    let (upstream, copy) = (Server::files(&node.mirror), node.outside("copy"));
    let fetch = format!(
        "fetch --to {copy} --arch {},armv7l {} --mirror {}",
        std::env::consts::ARCH,
        release(OLD),
        upstream.url
    );
    let ran = node.run(&fetch).changed(true).warns("unpinned");
    assert_eq!(
        ran.each("archives", "sha256"),
        [sha256(archive(OLD)), sha256("plugins for arm"), sha256(flannel_archive()), sha256("flannel for arm")]
    );
    sh(&format!("find {copy} -name '*.sha256' -execdir sha256sum -c {{}} +"));
    node.run(&fetch).changed(false);
    Ran::of(&mut node.command(&fetch)).ok().says(&format!("plugins-sha256 = [\"{}\", ", sha256(archive(OLD))));
    assert_eq!(names(&copy), ["containernetworking", "flannel-io"]);
    assert!(node.stamps().is_empty());

    for mirror in [format!("{copy} --require-pin"), Server::files(copy.as_ref()).url] {
        let gapped = Node::new();
        gapped.install(OLD, &format!("--mirror {mirror}")).ok();
        assert!(gapped.has(OLD) && gapped.bin("flannel").exists());
    }
}

#[test]
fn fetch_writes_nothing_that_fails_its_digest_and_asks_nothing_for_what_it_has() {
    let node = Node::new();
    let (upstream, copy) = (Server::files(&node.mirror), node.outside("copy"));
    let fetch = |digest: String| {
        node.run(&format!(
            "fetch --to {copy} --skip flannel --plugins-version {OLD} --plugins-sha256 {digest} --mirror {}",
            upstream.url
        ))
    };
    fetch(sha256("other")).fails("digest-mismatch");
    assert!(names(&copy).is_empty());
    fetch(sha256(archive(OLD))).changed(true);
    fetch(sha256(archive(OLD))).changed(false);
    assert_eq!(upstream.requests().len(), 2);
}

#[test]
#[ignore = "needs root"]
fn an_image_carries_its_releases_unpacked_and_only_the_image_is_believed() {
    let (node, bundled) = (Node::new(), "/usr/share/cni-installer/mirror");
    let _image = mounts::Mount::new("-t tmpfs tmpfs", "/usr/share".as_ref());
    let program = plugin("extra", NEW);
    let table = source("extra", &format!("{:?}", node.input("extra", &program)), program.as_bytes(), "");
    let settings = format!("--config {} {}", node.input("settings.toml", table), release(OLD));
    for to in [bundled, &node.outside("elsewhere")] {
        node.run(&format!("fetch --unpacked --to {to} {settings}")).changed(true);
    }
    node.go_offline();
    std::fs::remove_file(node.outside("extra")).unwrap();

    let install = |flags: &str| format!("install {settings} --require-pin {flags}");
    node.refuses(&install(&format!("--plugins-sha256 {}", sha256("other"))), "download", "no such file");
    let folder = format!("{bundled}/{}.unpacked", plugins_path(OLD, ARCH));
    let bridge = format!("{folder}/{}", sha256(plugin("bridge", OLD)));
    put(&bridge, "#!rotten");
    node.refuses(&install(""), "digest-mismatch", "is damaged");

    put(&bridge, plugin("bridge", OLD));
    node.run(&install(&format!("--plugins-sha256 {}", sha256(archive(OLD))))).changed(true);
    assert!(node.has(OLD) && node.bin("flannel").exists() && read(node.bin("extra")) == program);
    for copy in [node.bin("bridge"), node.blob("bridge", OLD)] {
        std::fs::remove_file(copy).unwrap();
    }
    node.run("install").changed(true);

    std::fs::remove_dir_all(bundled).unwrap();
    Node::new().install(OLD, &format!("--mirror {}", node.outside("elsewhere"))).fails("download");
}
