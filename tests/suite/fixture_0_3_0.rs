//! The state dir in tests/fixtures/release-0.3.0: how release 0.3.0 wrote it, and that every later
//! release can use the parts that were new in it.

use crate::support::*;

const TEMPLATE: &str =
    r#"{"name": "${NAME}", "cniVersion": "1.0.0", "plugins": [{"type": "bridge"}]}"#;
const VARS_FILE: &str = "run/flannel/subnet.env";

fn with_template(node: &Node) -> String {
    format!("{} --vars-file /{VARS_FILE}", node.with_config(TEMPLATE))
}

/// Another installer's plugin, which `remove` takes off the node.
fn add_original(node: &Node) {
    put(node.bin("dhcp"), plugin("dhcp", "v0.0.1"));
}

#[test]
fn it_keeps_removed_plugins_away_and_brings_them_back() {
    let node = Node::of_fixture("release-0.3.0");
    node.run("history").ok().says("dhcp, vlan kept away");

    put(node.bin("vlan"), "another installer's");
    node.run("install").changed(true);
    node.run("status").ok();
    assert!(!node.bin("vlan").exists() && !node.bin("dhcp").exists());
    assert_eq!(read(node.conf(OURS)), TEMPLATE.replace("${NAME}", "cbr0"));

    node.run("rollback").changed(true);
    assert_eq!(read(node.bin("vlan")), plugin("vlan", OLD));
    assert_eq!(read(node.bin("dhcp")), plugin("dhcp", "v0.0.1"));

    node.run("rollback").changed(true);
    node.run("uninstall --restore").changed(true);
    assert_eq!(read(node.bin("dhcp")), plugin("dhcp", "v0.0.1"));
}

#[test]
fn its_template_is_known_again_before_the_vars_file_is_back() {
    let node = Node::of_fixture("release-0.3.0");
    node.run("install").changed(true);
    node.run(&format!("install {}", with_template(&node)))
        .changed(false);
}

#[test]
#[ignore = "writes the fixture to $FIXTURE, which only release 0.3.0 may do"]
fn write_fixture() {
    assert_eq!(env!("CARGO_PKG_VERSION"), "0.3.0");
    let node = Node::new();
    add_original(&node);
    put(node.root.join(VARS_FILE), "NAME=cbr0\n");
    let config = with_template(&node);
    node.install(OLD, &config).ok();
    node.install(OLD, &format!("{config} --remove dhcp,vlan"))
        .changed(true);

    let fixture = std::env::var("FIXTURE").unwrap();
    sh(&format!("cp -r {} {fixture}", node.state("").display()));
}
