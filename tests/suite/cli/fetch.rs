//! Tests of `fetch`, which downloads archives for a mirror or an image.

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
        [
            sha256(archive(OLD)),
            sha256("plugins for arm"),
            sha256(flannel_archive()),
            sha256("flannel for arm")
        ]
    );
    sh(&format!(
        "find {copy} -name '*.sha256' -execdir sha256sum -c {{}} +"
    ));
    node.run(&fetch).changed(false);
    Ran::of(&mut node.command(&fetch))
        .ok()
        .says(&format!("plugins-sha256 = [\"{}\", ", sha256(archive(OLD))));
    assert_eq!(names(&copy), ["containernetworking", "flannel-io"]);
    assert!(node.stamps().is_empty());

    for mirror in [
        format!("{copy} --require-pin"),
        Server::files(copy.as_ref()).url,
    ] {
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

const BUNDLED: &str = "/usr/share/cni-installer/mirror";

/// Mounts an image's mirror that holds `OLD`, and returns the folder of its plugins.
fn bundle(node: &Node, flags: &str) -> (mounts::Mount, String) {
    let image = mounts::Mount::new("-t tmpfs tmpfs", "/usr/share".as_ref());
    node.run(&format!(
        "fetch --unpacked --to {BUNDLED} {} {flags}",
        release(OLD)
    ))
    .changed(true);
    (
        image,
        format!("{BUNDLED}/{}.unpacked", plugins_path(OLD, ARCH)),
    )
}

#[test]
#[ignore = "needs root"]
fn an_image_installs_and_refills_from_its_unpacked_releases() {
    let node = Node::new();
    let program = plugin("extra", NEW);
    let table = source(
        "extra",
        &format!("{:?}", node.input("extra", &program)),
        program.as_bytes(),
        "",
    );
    let settings = format!("--config {}", node.input("settings.toml", table));
    let _image = bundle(&node, &settings);
    node.go_offline();
    std::fs::remove_file(node.outside("extra")).unwrap();

    let install = |pin: String| {
        format!(
            "install {settings} {} --require-pin --plugins-sha256 {pin}",
            release(OLD)
        )
    };
    node.refuses(
        &install(sha256("other")),
        "digest-mismatch",
        &format!("unpacked from sha256 {}", sha256(archive(OLD))),
    );
    node.run(&install(sha256(archive(OLD)))).changed(true);
    assert!(node.has(OLD) && node.bin("flannel").exists() && read(node.bin("extra")) == program);
    for copy in [node.bin("bridge"), node.blob("bridge", OLD)] {
        std::fs::remove_file(copy).unwrap();
    }
    node.run("install").changed(true);
}

#[test]
#[ignore = "needs root"]
fn a_damaged_image_is_named_and_a_mirror_makes_up_for_it() {
    let contents = |name: &str| serde_json::json!({"sha256": sha256(archive(OLD)), "members": {name: sha256(plugin("bridge", OLD))}});
    let bridge = sha256(plugin("bridge", OLD));
    for damage in [
        format!("echo rot >>{bridge}"),
        format!("rm {bridge}"),
        "truncate -s 9 contents.json".into(),
        format!("echo '{}' >contents.json", contents("../../escaped")),
        format!(
            "echo '{}' >contents.json",
            serde_json::json!({"sha256": sha256(archive(OLD)), "members": {}})
        ),
    ] {
        let (node, gapped) = (Node::new(), Node::new());
        let (_image, folder) = bundle(&node, "");
        sh(&format!("cd {folder} && {damage}"));
        gapped.go_offline();
        gapped.refuses(
            &format!("install {}", release(OLD)),
            "digest-mismatch",
            "is damaged",
        );
        node.install(OLD, "").changed(true);
        assert!(node.has(OLD));
    }
}

#[test]
#[ignore = "needs root"]
fn unpacked_releases_are_believed_nowhere_but_in_the_image() {
    let node = Node::new();
    let (_image, _) = bundle(&node, "");
    let elsewhere = node.outside("elsewhere");
    sh(&format!("mv {BUNDLED} {elsewhere} && mkdir {BUNDLED}"));
    for mirror in [
        elsewhere.clone(),
        format!("{BUNDLED}/../../../..{elsewhere}"),
    ] {
        node.refuses(
            &format!("install {} --mirror {mirror}", release(OLD)),
            "download",
            "only unpacked",
        );
    }
}

#[test]
fn unpacking_a_replaced_archive_leaves_none_of_its_old_programs() {
    let node = Node::new();
    let fetch = format!(
        "fetch --unpacked --to {} --skip flannel {}",
        node.outside("copy"),
        release(OLD)
    );
    let folder = format!(
        "{}/{}.unpacked",
        node.outside("copy"),
        plugins_path(OLD, ARCH)
    );
    node.run(&fetch).changed(true);
    node.publish(&plugins_path(OLD, ARCH), &archive(NEW));
    node.run(&fetch).changed(true);
    assert!(names(&folder).contains(&sha256(plugin("bridge", NEW))));
    assert!(!names(&folder).contains(&sha256(plugin("bridge", OLD))));
}

/// What flannel's config needs: all of `OLD` but `vlan`.
const FIVE: &str = "--only bridge,host-local,loopback,portmap,flannel";

#[test]
fn only_leaves_programs_out_of_an_unpacked_mirror_and_archives_whole() {
    let node = Node::new();
    let copy = node.outside("copy");
    let fetch = |flags: &str| node.run(&format!("fetch --to {copy} {} {flags}", release(OLD)));
    let archive_path = format!("{copy}/{}", plugins_path(OLD, ARCH));
    let holds =
        |name: &str| names(format!("{archive_path}.unpacked")).contains(&sha256(plugin(name, OLD)));

    fetch("--unpacked").changed(true);
    assert!(holds("vlan"));
    fetch(&format!("--unpacked {FIVE}")).changed(true);
    assert!(holds("bridge") && !holds("vlan"));
    fetch("--unpacked --only brigde")
        .fails("missing-plugin")
        .says("names brigde");

    fetch(FIVE).changed(true);
    assert_eq!(std::fs::read(archive_path).unwrap(), archive(OLD));
}

#[test]
#[ignore = "needs root"]
fn asking_an_image_for_more_than_it_holds_is_refused_and_downloads_nothing() {
    for (bundled, lacking) in [
        (FIVE, "vlan"),
        ("--only bridge,host-local,loopback,portmap,vlan", "flannel"),
    ] {
        let node = Node::new();
        let _image = bundle(&node, bundled);
        let upstream = Server::files(&node.mirror);
        let install = format!("install {} --mirror {}", release(OLD), upstream.url);
        let message = format!("this image was built without {lacking}");

        node.refuses(&install, "missing-plugin", &message)
            .says("use the default image");
        // A plugin from elsewhere makes up for it.
        let own = node.input("own", plugin(lacking, NEW));
        node.run(&format!("{install} --plugin {lacking}={own}"))
            .changed(true);
        assert_eq!(upstream.requests().len(), 0);
    }
}

#[test]
#[ignore = "needs root"]
fn a_node_from_the_minimal_image_is_refilled_from_it_and_cannot_grow() {
    let node = Node::new();
    let _image = bundle(&node, FIVE);
    node.go_offline();
    node.install(OLD, FIVE).changed(true);
    let five = ["bridge", "flannel", "host-local", "loopback", "portmap"];
    assert_eq!(names(node.bin("")), five);

    for copy in [node.bin("bridge"), node.blob("bridge", OLD)] {
        std::fs::remove_file(copy).unwrap();
    }
    node.run("install").changed(true);
    assert_eq!(read(node.bin("bridge")), plugin("bridge", OLD));

    let everything = format!("install --only= {}", release(OLD));
    node.refuses(&everything, "missing-plugin", "built without vlan");
}

#[test]
#[ignore = "needs root"]
fn a_node_moves_between_the_minimal_image_and_the_default_one() {
    let (builder, node) = (Node::new(), Node::new());
    node.go_offline();
    let start_minimal = || {
        let _image = bundle(&builder, FIVE);
        node.install(OLD, FIVE).ok();
        node.run("status").ok();
    };
    let start_default = || {
        let _image = bundle(&builder, "");
        node.install(OLD, "--reuse-settings=false").ok();
        node.run("status").ok();
        assert!(node.has(OLD));
    };

    start_minimal();
    assert!(!node.bin("vlan").exists());
    start_default();
    start_minimal();
    // As with any plugin that is no longer declared, it takes `prune` to remove it.
    assert!(node.bin("vlan").exists());
    start_default();
}
