//! Tests of how our conflist is published among the other configs in the conf dir.

use std::fs;
use std::os::unix::ffi::OsStrExt;

use serde_json::json;

use crate::support::*;

#[test]
fn stale_configs_are_retired_after_ours_is_published() {
    let node = Node::new();
    put(node.bin("calico"), plugin("calico", NEW));
    let stale = [
        (".hidden.json", "{".into()),
        ("05-gone.conf", single("gone", "weave-net")),
        ("06-bridge.conf", single("podman", "bridge")),
        ("10-flannel.conf", single("old", "flannel")),
        ("99-copy.conflist", conflist("cbr0", "0.3.1", &["flannel"])),
    ];
    let staying = [
        ("20-late.conf", single("late", "bridge")),
        ("cbr0.d/00-x.conf", "{".into()),
        ("notes.txt", "hi".into()),
    ];
    for (name, text) in stale.iter().chain(&staying) {
        put(node.conf(name), text);
    }
    fs::write(
        node.conf("")
            .join(std::ffi::OsStr::from_bytes(b"00-\xff.conf")),
        "odd name",
    )
    .unwrap();

    let ran = node
        .install(OLD, "")
        .warns("configs-behind")
        .says("20-late.conf");
    assert_eq!(
        names(node.conf("")),
        [OURS, "20-late.conf", "cbr0.d", "notes.txt"]
    );
    assert!(
        stale
            .iter()
            .all(|(name, text)| node.has_saved(text) && ran.place_of(name) > ran.place_of(OURS))
    );
    assert!(node.has_saved("odd name"));
}

#[test]
fn another_network_ahead_of_ours_is_shadowing_until_exclusive() {
    let node = Node::new();
    put(
        node.conf("05-cilium.conflist"),
        conflist("cilium", "0.3.1", &["cilium-cni"]),
    );
    put(node.conf("90-keep.conf"), single("keep", "bridge"));
    put(node.conf("99-other.conf"), single("other", "bridge"));
    node.install(OLD, "").warns("shadowed");
    assert_eq!(
        node.run("status").exits(3).json["active_config"],
        "05-cilium.conflist"
    );
    node.install(OLD, "--exclusive --keep-config 90-*")
        .changed(true);
    assert_eq!(names(node.conf("")), [OURS, "90-keep.conf"]);
    node.run("status").ok();
}

#[test]
fn multus_and_a_mesh_copy_are_healthy_in_front_even_under_exclusive() {
    let node = Node::new();
    put(node.bin("multus-shim"), plugin("multus-shim", NEW));
    put(node.conf("00-multus.conf"), single("multus", "multus-shim"));
    put(
        node.conf("02-istio-cni.conflist"),
        conflist("cbr0", "0.3.1", &["flannel", "istio-cni"]),
    );
    let ran = node
        .install(
            OLD,
            &format!(
                "--exclusive --trial off {}",
                node.with_config(conflist("cbr0", "0.3.1", &["flannel"]))
            ),
        )
        .ok();
    assert!(ran.each("warnings", "kind").is_empty());
    node.run("status").ok();
    fs::remove_file(node.conf("00-multus.conf")).unwrap();
    node.run("status").ok();
    node.install(
        OLD,
        &format!(
            "--exclusive {}",
            node.with_config(conflist("cbr0", "0.3.1", &["flannel", "portmap"]))
        ),
    )
    .warns("shadowed");
    assert!(node.conf("02-istio-cni.conflist").exists());
}

#[test]
fn our_config_under_an_earlier_name_is_retired_and_its_chained_entries_move() {
    let node = Node::new();
    node.install(OLD, &node.with_config(conflist("n", "1.0.0", &["bridge"])))
        .ok();
    node.edit_chain(|chain| chain.push(json!({"type": "linkerd-cni"})));
    node.install(OLD, "--conflist-name 20-n.conflist")
        .warns("chained-plugin-missing");
    assert_eq!(names(node.conf("")), ["20-n.conflist"]);
    assert!(read(node.conf("20-n.conflist")).contains("linkerd-cni"));
}

#[test]
fn a_valid_config_under_our_name_is_adopted() {
    let node = Node::new();
    put(
        node.conf(OURS),
        conflist("mine", "1.0.0", &["bridge", "istio-cni"]),
    );
    node.install(OLD, "").ok();
    assert_eq!(node.chain(), ["bridge", "istio-cni"]);
    node.edit_chain(|chain| drop(chain.pop()));
    node.run("install").changed(false);
}

#[test]
fn a_mesh_entry_that_we_declared_goes_when_we_drop_it() {
    let node = Node::new();
    put(node.bin("istio-cni"), plugin("istio-cni", NEW));
    node.install(
        OLD,
        &node.with_config(conflist("n", "1.0.0", &["bridge", "istio-cni"])),
    )
    .ok();
    node.install(OLD, &node.with_config(conflist("n", "1.0.0", &["bridge"])))
        .ok();
    assert_eq!(node.chain(), ["bridge"]);
}

#[test]
fn a_conflist_as_editors_save_it_is_published_as_plain_utf8() {
    let clean = "{\n  \"name\": \"n\", \"cniVersion\": \"1.0.0\",\n  \"plugins\": [{\"type\": \"bridge\"}]\n}\n";
    let node = Node::new();
    let utf16: Vec<u8> = format!("\u{feff}{}", clean.replace('\n', "\r\n"))
        .encode_utf16()
        .flat_map(u16::to_le_bytes)
        .collect();
    node.install(OLD, &node.with_config(utf16)).ok();
    assert_eq!(read(node.conf(OURS)), clean);
    node.install(OLD, &node.with_config(clean.replace([' ', '\n'], "")))
        .changed(false);
    node.install(
        OLD,
        &node.with_config(r#"{"name":"n","cniVersion":"1.0.0","type":"bridge"}"#),
    )
    .changed(false);
    node.install(OLD, "--conflist-mode 644").changed(true);
    node.refuses(
        &format!(
            "install {}",
            node.with_config(clean.to_owned() + &" ".repeat(1 << 20))
        ),
        "invalid-config",
        "1 MiB",
    );
}

#[test]
fn a_conflist_past_a_limit_is_refused_under_a_memory_cap() {
    let node = Node::installed(OLD);
    let before = node.files();
    for (text, limit) in [
        (" ".repeat(64 << 20), "1 MiB"),
        ("[".repeat(1 << 19), "10,000 JSON values"),
        ("[".repeat(1 << 10), "64 levels"),
    ] {
        let args = format!("install --output json {}", node.with_config(text));
        Ran::of(&mut node.command_after("ulimit -d 32768", &args))
            .fails("invalid-config")
            .says(limit);
        assert_eq!(node.files(), before);
    }
}

#[test]
fn only_the_first_publication_waits_for_conflist_after() {
    let node = Node::new();
    let (after, subnet) = (
        "--conflist-after /run/flannel/subnet.env",
        node.root.join("run/flannel/subnet.env"),
    );
    put(node.conf("10-flannel.conf"), single("old", "flannel"));
    put(&subnet, "");
    node.install(OLD, after).warns("config-waiting");
    assert!(node.has(OLD));
    assert_eq!(names(node.conf("")), ["10-flannel.conf"]);
    node.run("status").ok().says("waiting");
    put(&subnet, "FLANNEL_MTU=1450");
    node.run("status").exits(3).says("due to be written");
    node.install(OLD, after).changed(true);
    fs::remove_file(subnet).unwrap();
    fs::remove_file(node.conf(OURS)).unwrap();
    node.install(NEW, after).changed(true);
    assert_eq!(names(node.conf("")), [OURS]);
}

#[test]
fn renaming_a_network_under_live_leases_takes_force() {
    let node = Node::new();
    put(node.conf("10-flannel.conf"), single("old", "flannel"));
    put(
        node.root.join("var/lib/cni/networks/old/10.244.0.2"),
        "container",
    );
    let stock = node.with_config(conflist("cbr0", "0.3.1", &["flannel"]));
    let install = format!("install {} {stock}", release(OLD));
    node.refuses(&install, "network-in-use", "drain");
    node.run(&format!("{install} --force")).warns("forced");
    put(node.root.join("var/lib/cni/networks/cbr0/lock"), "");
    let rename = format!(
        "install {}",
        node.with_config(conflist("new", "0.3.1", &["flannel"]))
    );
    node.run(&format!("{rename} --dry-run")).ok();
    put(
        node.root.join("var/lib/cni/networks/cbr0/fd00::2"),
        "container",
    );
    node.refuses(&rename, "network-in-use", "cbr0");
}

#[test]
fn a_broken_file_ahead_does_not_hide_a_rename() {
    let node = Node::new();
    put(node.conf("10-flannel.conf"), "");
    put(node.conf(OURS), conflist("live", "0.3.1", &["flannel"]));
    put(
        node.root.join("var/lib/cni/networks/live/10.244.0.2"),
        "container",
    );
    node.refuses(
        &format!(
            "install {} {}",
            release(OLD),
            node.with_config(conflist("new", "0.3.1", &["flannel"]))
        ),
        "network-in-use",
        "live",
    );
}

#[test]
fn a_source_inside_the_conf_dir_is_not_retired() {
    let node = Node::new();
    put(
        node.conf("mine[1].conflist"),
        conflist("cbr0", "0.3.1", &["flannel"]),
    );
    let source = format!("--conflist {}", node.conf("mine[1].conflist").display());
    node.install(OLD, &source).ok();
    node.install(OLD, &source).changed(false);
}
