//! Plans whose steps must come in an order that lets the config in use run at every moment.

use expect_test::expect;

use super::{check, node_with, usual, with_conflist};
use crate::install::plan::goal::Goal;
use crate::tests::Memory;
use crate::tests::samples::{OURS, conf, conflist, install};

#[test]
fn new_plugins_come_first_then_the_config_then_retiring_and_pruning() {
    let mut node = node_with(install("old", &["loopback", "portmap", "tap"]));
    node.write("05-old.conf", &conf("old", "bridge"));
    let goal = install("new", &["bridge", "loopback", "portmap"])
        .conflist(OURS, &conflist("net", "1.0.0", &["bridge"]))
        .prune();
    let plan = expect![[r#"
        change
        create   bridge             saved=first    then=guarded
        replace  loopback           saved=-        then=guarded
        replace  portmap            saved=-        then=guarded
        create   10-ours.conflist   saved=first    then=guarded
        retire   05-old.conf        saved=first    then=vacated
        remove   tap                saved=-        then=foreign
    "#]];
    check(&mut node, goal, &plan);
}

#[test]
fn in_an_upgrade_the_plugins_go_before_the_config_that_needs_them() {
    let mut node = node_with(with_conflist("old", OURS, "1.0.0"));
    let plan = expect![[r#"
        change
        replace  bridge             saved=-        then=guarded
        replace  loopback           saved=-        then=guarded
        replace  10-ours.conflist   saved=-        then=guarded
        warning (runtime-unknown): the template asks for CNI 1.1.0, which fails every pod
            before libcni 1.2, as on containerd 1.x, and nothing here tells which the runtime
            has; if in doubt, set "cniVersion" to "1.0.0"
    "#]];
    check(&mut node, with_conflist("new", OURS, "1.1.0"), &plan);
}

#[test]
fn in_a_downgrade_the_config_goes_first() {
    let mut node = node_with(with_conflist("new", OURS, "1.1.0"));
    let plan = expect![[r#"
        change
        replace  10-ours.conflist   saved=-        then=guarded
        replace  bridge             saved=-        then=guarded
        replace  loopback           saved=-        then=guarded
    "#]];
    check(&mut node, with_conflist("old", OURS, "1.0.0"), &plan);
}

#[test]
fn a_further_network_is_never_the_first_config() {
    let mut node = Memory::new();
    let further = conflist("store", "1.0.0", &["bridge"]);
    let plan = expect![[r#"
        change
        create   bridge             saved=first    then=guarded
        create   loopback           saved=first    then=guarded
        create   10-ours.conflist   saved=first    then=guarded
        create   50-store.conflist  saved=first    then=guarded
    "#]];
    check(
        &mut node,
        usual("new").network("50-store.conflist", &further),
        &plan,
    );

    let plan = expect![[r#"
        change
        remove   50-store.conflist  saved=-        then=foreign
        remove   10-ours.conflist   saved=-        then=foreign
        remove   bridge             saved=-        then=foreign
        remove   loopback           saved=-        then=foreign
    "#]];
    check(&mut node, Goal::Uninstall, &plan);
}
