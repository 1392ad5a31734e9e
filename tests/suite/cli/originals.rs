//! `originals`.

use std::fs;

use crate::support::*;

fn given_back(node: &Node, args: &str) -> String {
    let output = node.command(&format!("originals {args}")).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

#[test]
fn each_displaced_file_is_listed_with_its_reason_and_given_back_exactly() {
    let node = used_node();
    assert!(
        node.run("originals")
            .ok()
            .each("originals", "path")
            .is_empty()
    );
    node.install(OLD, "").ok();
    put(node.bin("bridge"), "drift");
    node.run("install").ok();

    let before = node.stamps();
    let listed = node.run("originals").ok();
    let rows: Vec<_> = listed
        .each("originals", "path")
        .into_iter()
        .zip(listed.each("originals", "reason"))
        .collect();
    assert!(
        rows[0].0 == "/etc/cni/net.d/10-flannel.conf" && rows[0].1.starts_with("was retired ("),
        "{rows:?}"
    );
    assert_eq!(
        rows[1],
        ("/opt/cni/bin/bridge", "was replaced by the declared file")
    );
    assert_eq!(
        rows[2],
        (
            "/opt/cni/bin/bridge",
            "was drift, and was repaired (modified)"
        )
    );
    assert!(
        listed
            .each("originals", "time")
            .iter()
            .all(|time| humantime::parse_rfc3339(time).is_ok())
    );

    assert_eq!(
        given_back(&node, "/etc/cni/net.d/10-flannel.conf"),
        single("old", "bridge")
    );
    assert_eq!(
        node.run("originals 10-flannel.conf").ok().json["content"],
        single("old", "bridge")
    );
    assert_eq!(given_back(&node, "bridge"), plugin("bridge", "v0.0.1"));
    node.run("originals bridge").says(&sha256("drift")[..12]);
    assert_eq!(
        given_back(
            &node,
            &format!("bridge --sha256 {}", &sha256("drift")[..12])
        ),
        "drift"
    );
    assert_eq!(node.stamps(), before);
}

#[test]
fn what_cannot_be_given_back_is_an_error_that_says_why() {
    let node = used_node();
    node.install(OLD, "").ok();
    node.run("originals /opt/cni/bin/vlan")
        .fails("no-original")
        .says("lists them");
    node.run("originals host-local")
        .fails("no-original")
        .says("symlink to multicall");

    let saved = names(node.state("originals/first"));
    let copy = saved
        .iter()
        .find(|name| name.starts_with("bridge") && !name.ends_with(".json"))
        .unwrap();
    put(node.state("originals/first").join(copy), "rotten");
    assert!(
        !node
            .run("originals bridge")
            .fails("state-damaged")
            .stdout
            .contains("rotten")
    );

    fs::remove_file(node.state("record.json")).unwrap();
    assert_eq!(
        given_back(&node, "10-flannel.conf"),
        single("old", "bridge")
    );
}

#[test]
fn a_file_is_put_back_for_good_as_the_manual_says() {
    let node = used_node();
    node.install(OLD, "").ok();
    node.run("install --reuse-settings --keep-config 10-flannel.conf --skip bridge")
        .ok();
    put(
        node.conf("10-flannel.conf"),
        given_back(&node, "10-flannel.conf"),
    );
    put(node.bin("bridge"), given_back(&node, "bridge"));
    node.run("install").changed(false);
}
