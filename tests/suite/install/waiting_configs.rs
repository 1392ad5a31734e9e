//! Tests that a config which waits for the values of its variables is kept by later runs that do
//! not name it.

use std::fs;

use crate::support::*;

const STORAGE: &str = "20-storage.conflist";

fn template(network: &str) -> String {
    conflist(network, "1.0.0", &["bridge"]).replace("}]", r#","master":"${LINK}.${VLAN}"}]"#)
}

fn waiting_network(node: &Node) -> String {
    let file = node.input(STORAGE, template("storage"));
    format!("--network {file} --vars-file /run/vars --var VLAN=7")
}

fn values_come(node: &Node) {
    put(node.root.join("run/vars"), "LINK=eth1");
}

#[test]
fn a_waiting_network_is_kept_by_a_run_that_names_only_the_conflist() {
    for node in [Node::new(), Node::installed(OLD)] {
        node.install(OLD, &waiting_network(&node))
            .warns("config-waiting");
        fs::remove_file(node.outside(STORAGE)).unwrap();

        let conflist = node.with_config(conflist("cbr0", "1.0.0", &["bridge"]));
        node.run(&format!("install {conflist}"))
            .warns("config-waiting")
            .says(STORAGE);
        node.install(NEW, "").warns("config-waiting");
        node.run("install").changed(false);
        node.run("status").ok().says(STORAGE);

        values_come(&node);
        node.run("status").exits(3).says("due to be written");
        node.run("install").changed(true);
        assert!(read(node.conf(STORAGE)).contains("eth1.7"));
        assert_eq!(node.chain(), ["bridge"]);
        node.run("status").ok();
    }
}

#[test]
fn a_waiting_conflist_is_kept_by_a_run_that_names_only_a_network() {
    let node = Node::new();
    let conflist_flags = node.with_config(template("pods")) + " --vars-file /run/vars --var VLAN=7";
    node.install(OLD, &conflist_flags).warns("config-waiting");
    let storage = node.input(STORAGE, conflist("storage", "1.0.0", &["bridge"]));
    node.run(&format!("install --network {storage}"))
        .warns("config-waiting");
    assert!(
        !node.conf(STORAGE).exists(),
        "it would be every pod's network"
    );

    values_come(&node);
    node.run("install").changed(true);
    assert_eq!(names(node.conf("")), [OURS, STORAGE]);
}

#[test]
fn a_network_that_is_not_published_yet_waits_on_with_a_conflist_that_needs_values() {
    let node = Node::new();
    let storage = node.input(STORAGE, conflist("storage", "1.0.0", &["bridge"]));
    node.install(
        OLD,
        &format!("--network {storage} --conflist-after /run/vars"),
    )
    .warns("config-waiting");
    let conflist_flags = node.with_config(template("pods")) + " --vars-file /run/vars --var VLAN=7";
    node.run(&format!("install {conflist_flags}"))
        .warns("config-waiting");

    values_come(&node);
    node.run("install").changed(true);
    assert_eq!(names(node.conf("")), [OURS, STORAGE]);
}

#[test]
fn values_that_do_not_fit_a_waiting_network_hold_up_no_upgrade() {
    let node = Node::installed(OLD);
    node.install(OLD, &waiting_network(&node))
        .warns("config-waiting");
    put(node.root.join("run/vars"), "OTHER=1");
    node.install(NEW, "")
        .warns("config-waiting")
        .says("${LINK}");
    assert!(node.has(NEW) && !node.conf(STORAGE).exists());

    values_come(&node);
    node.run("install").changed(true);
    assert!(node.conf(STORAGE).exists());
}

#[test]
fn a_run_that_names_other_networks_drops_the_waiting_one() {
    let node = Node::installed(OLD);
    node.install(OLD, &waiting_network(&node))
        .warns("config-waiting");
    let backup = node.input(
        "30-backup.conflist",
        conflist("backup", "1.0.0", &["bridge"]),
    );
    node.run(&format!("install --network= --network {backup}"))
        .changed(true);
    values_come(&node);
    node.run("install").changed(false);
    assert_eq!(names(node.conf("")), [OURS, "30-backup.conflist"]);
}

#[test]
fn a_stale_config_at_the_path_of_a_dropped_waiting_network_is_retired_at_once() {
    let node = Node::new();
    let storage = node.input(STORAGE, conflist("storage", "1.0.0", &["bridge"]));
    let flags = format!("--network {storage} --conflist-after /run/vars");
    node.install(OLD, &flags).warns("config-waiting");
    put(node.conf(STORAGE), conflist("other", "1.0.0", &["bridge"]));

    values_come(&node);
    node.run("install --network= --exclusive").changed(true);
    assert_eq!(names(node.conf("")), [OURS]);
    node.run("install").changed(false);
}

#[test]
fn a_watcher_publishes_a_network_that_an_earlier_run_left_waiting() {
    let node = Node::installed(OLD);
    node.install(OLD, &waiting_network(&node))
        .warns("config-waiting");
    let watcher = node.watch(&release(OLD));
    values_come(&node);
    eventually("it is published", || node.conf(STORAGE).exists());
    watcher.stop();
}

const VALUES: &str = "--vars-file /run/vars --var VLAN=7";

/// A node with a conflist and a storage network, neither of which needed values.
fn with_published_storage() -> Node {
    let node = Node::new();
    let pods = node.with_config(conflist("pods", "1.0.0", &["bridge"]));
    let storage = node.input(STORAGE, conflist("storage", "1.0.0", &["bridge"]));
    node.install(OLD, &format!("{pods} --network {storage}"))
        .ok();
    node
}

#[test]
fn a_change_to_a_published_config_waits_for_its_values() {
    for (flag, name, network) in [
        ("--conflist", OURS, "pods"),
        ("--network", STORAGE, "storage"),
    ] {
        let node = with_published_storage();
        let before = read(node.conf(name));
        let file = node.input(name, template(network));
        node.install(NEW, "").ok();
        node.run(&format!("install {flag} {file} {VALUES}"))
            .warns("config-waiting");
        node.install(NEW, "").warns("config-waiting");
        node.run("install").changed(false);
        node.run("status").ok().says("a change waits");
        assert_eq!(read(node.conf(name)), before);

        values_come(&node);
        node.run("status").exits(3).says("due to be written");
        node.run("install").changed(true);
        assert!(read(node.conf(name)).contains("eth1.7"));
        node.run("status").ok();

        node.run("rollback").ok();
        node.run("install").changed(false);
        assert_eq!(read(node.conf(name)), before);
    }
}

#[test]
fn a_waiting_change_to_a_network_holds_back_a_later_conflist() {
    let node = with_published_storage();
    node.run(&format!("install {}", waiting_network(&node)))
        .warns("config-waiting");
    let pods = node.with_config(conflist("pods", "1.0.0", &["bridge", "portmap"]));
    node.run(&format!("install {pods}")).warns("config-waiting");
    assert_eq!(node.chain(), ["bridge"]);
    assert!(!read(node.conf(STORAGE)).contains("master"));

    values_come(&node);
    node.run("install").changed(true);
    assert!(read(node.conf(STORAGE)).contains("eth1.7"));
    assert_eq!(node.chain(), ["bridge", "portmap"]);
}

#[test]
fn all_that_a_run_changes_waits_together() {
    let node = with_published_storage();
    let pods = node.with_config(conflist("pods", "1.0.0", &["bridge", "portmap"]));
    let renamed = node.input("21-storage.conflist", template("storage"));
    node.run(&format!(
        "install {pods} --network= --network {renamed} {VALUES}"
    ))
    .warns("config-waiting");
    node.run("install").changed(false);
    assert_eq!(node.chain(), ["bridge"]);
    assert_eq!(names(node.conf("")), [OURS, STORAGE]);
    node.run("status").ok().says("and removes it");

    values_come(&node);
    node.run("status").exits(3).says("it is due to be removed");
    node.run("install").changed(true);
    assert_eq!(node.chain(), ["bridge", "portmap"]);
    assert_eq!(names(node.conf("")), [OURS, "21-storage.conflist"]);
}

#[test]
fn after_a_reboot_only_an_edited_template_waits() {
    let node = Node::installed(OLD);
    let install = format!("install {}", waiting_network(&node));
    values_come(&node);
    node.run(&install).changed(true);
    fs::remove_file(node.root.join("run/vars")).unwrap();
    node.run(&install).changed(false);

    node.input(STORAGE, template("storage").replace("}.$", "}-$"));
    node.run(&install).changed(true);
    values_come(&node);
    node.run("install").changed(true);
    assert!(read(node.conf(STORAGE)).contains("eth1-7"));
}

#[test]
fn a_rollback_of_the_first_network_stands() {
    let node = Node::new();
    node.install(OLD, "--no-conflist").ok();
    node.install(OLD, &format!("--no-conflist {}", waiting_network(&node)))
        .warns("config-waiting");
    values_come(&node);
    node.run("install").changed(true);

    node.run("rollback").ok();
    node.run("status").ok();
    node.run("install").changed(false);
    assert!(!node.conf(STORAGE).exists());
}

#[test]
fn the_first_conflist_is_still_due_after_a_rollback() {
    let node = Node::new();
    let flags = waiting_network(&node);
    node.install(OLD, &flags).warns("config-waiting");
    values_come(&node);
    node.install(NEW, "").changed(true);

    node.run("rollback").ok();
    node.install(OLD, &flags).changed(true);
    assert_eq!(names(node.conf("")), [OURS, STORAGE]);
}

#[test]
fn a_mode_for_a_first_conflist_that_waits_is_not_called_useless() {
    let node = Node::new();
    let conflist = node.with_config(template("pods"));
    let ran = node.install(OLD, &format!("{conflist} {VALUES} --conflist-mode 0644"));
    assert_eq!(ran.ok().each("warnings", "kind"), ["config-waiting"]);
}
