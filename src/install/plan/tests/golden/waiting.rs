//! Plans with `--conflist-after`, which installs the plugins at once and makes the config wait.

use expect_test::expect;

use super::{check, node_with, usual};
use crate::install::plan::goal::Goal;
use crate::tests::Memory;
use crate::tests::samples::{Install, OURS, bridged, conf, install};

const READY: &str = "/run/ready";

fn with_bridge() -> Install {
    install("new", &["bridge", "host-local", "loopback"])
        .conflist(OURS, &bridged("net", "10.1.0.0/24"))
}

#[test]
fn nothing_is_published_or_retired_until_the_file_has_content() {
    let mut node = Memory::new();
    node.write("05-old.conf", &conf("old", "bridge"));
    node.write(READY, "");
    let plan = expect![[r#"
        change
        create   bridge             saved=first    then=guarded
        create   loopback           saved=first    then=guarded
        warning (config-waiting): 10-ours.conflist is not written until /run/ready is there
            and not empty
    "#]];
    check(&mut node, usual("new").conflist_after(READY), &plan);

    node.write(READY, "yes");
    let plan = expect![[r#"
        change
        create   10-ours.conflist   saved=first    then=guarded
        retire   05-old.conf        saved=first    then=vacated
    "#]];
    check(&mut node, Goal::Keep(None), &plan);
}

#[test]
fn a_repair_never_makes_the_first_publication() {
    let mut node = node_with(usual("new").conflist_after(READY));
    node.write(READY, "yes");
    let plan = expect![[r#"
        repair
        warning (config-waiting): 10-ours.conflist is not written until /run/ready is there
            and not empty
    "#]];
    check(&mut node, Goal::Repair, &plan);
}

#[test]
fn only_the_first_publication_waits() {
    let mut node = node_with(usual("new"));
    node.delete(OURS);
    let plan = expect![[r#"
        repair
        create   10-ours.conflist   saved=-        then=guarded
    "#]];
    check(&mut node, usual("new").conflist_after(READY), &plan);
}

#[test]
fn a_config_that_waited_waits_on_while_it_clashes_with_a_link() {
    let mut node = node_with(with_bridge().conflist_after(READY));
    node.write(READY, "yes");
    node.add_link("cni0", "bridge", "10.9.0.1/24");
    let plan = expect![[r#"
        repair
        warning (config-waiting): 10-ours.conflist is not written while the bridge cni0 has
            the address 10.9.0.1/24, and pods need it to have 10.1.0.1/24; correct the config,
            or drain the node and run `ip link delete cni0`
    "#]];
    check(&mut node, Goal::Keep(None), &plan);

    node.network.links.clear();
    let plan = expect![[r#"
        change
        create   10-ours.conflist   saved=first    then=guarded
    "#]];
    check(&mut node, Goal::Keep(None), &plan);
}

#[test]
fn a_config_that_does_not_wait_is_refused_for_a_clash() {
    let mut node = Memory::new();
    node.add_link("cni0", "bridge", "10.9.0.1/24");
    let plan = expect![[r#"
        refused (network-in-use): 10-ours.conflist clashes with the node's network: the
            bridge cni0 has the address 10.9.0.1/24, and pods need it to have 10.1.0.1/24
          correct the config, or drain the node and run `ip link delete cni0`, or pass
            --force
    "#]];
    check(&mut node, with_bridge(), &plan);
}
