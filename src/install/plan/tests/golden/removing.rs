//! Plans for the plugins that the setting `remove` names.

use expect_test::expect;

use super::{check, node_with, usual};
use crate::install::plan::goal::Goal;
use crate::node::RuntimeKind;
use crate::tests::Memory;
use crate::tests::samples::{Install, conflist, install, plugin};

fn with_tap() -> Install {
    install("new", &["bridge", "tap"])
}

#[test]
fn our_plugin_goes_unsaved_and_a_rollback_installs_it_again() {
    let mut node = node_with(with_tap());
    let plan = expect![[r#"
        change
        remove   tap                saved=-        then=foreign
    "#]];
    check(&mut node, with_tap().remove("tap"), &plan);

    let plan = expect![[r#"
        change
        create   tap                saved=first    then=guarded
    "#]];
    check(&mut node, Goal::Rollback, &plan);
}

#[test]
fn what_our_plugin_displaced_stays_saved_until_a_restore() {
    let mut node = Memory::new();
    node.write("tap", &plugin("tap", "theirs"));
    node.run(with_tap()).unwrap();
    let plan = expect![[r#"
        change
        remove   tap                saved=-        then=vacated
    "#]];
    check(&mut node, with_tap().remove("tap"), &plan);

    let plan = expect![[r#"
        change
        remove   bridge             saved=-        then=foreign
    "#]];
    check(&mut node, Goal::Uninstall, &plan);

    let plan = expect![[r#"
        change
        restore  tap                saved=-        then=foreign
    "#]];
    check(&mut node, Goal::Restore, &plan);
}

#[test]
fn anothers_plugin_comes_back_by_a_rollback_but_not_by_dropping_the_setting() {
    let mut node = node_with(with_tap());
    node.write("dhcp", &plugin("dhcp", "theirs"));
    let plan = expect![[r#"
        change
        remove   dhcp               saved=first    then=vacated
    "#]];
    check(&mut node, with_tap().remove("dh*"), &plan);

    let plan = expect![[r#"
        change
        restore  dhcp               saved=-        then=foreign
    "#]];
    check(&mut node, Goal::Rollback, &plan);

    node.run(Goal::Rollback).unwrap();
    let plan = expect![[r#"
        change
    "#]];
    check(&mut node, with_tap(), &plan);
}

#[test]
fn a_plugin_that_comes_later_is_drift() {
    let mut node = Memory::new();
    node.write("tap", &plugin("tap", "theirs"));
    node.run(with_tap().remove("{tap,dhcp}")).unwrap();
    node.write("tap", &plugin("tap", "again"));
    node.write("dhcp", &plugin("dhcp", "theirs"));
    let plan = expect![[r#"
        repair
        remove   dhcp               saved=later    then=foreign
        remove   tap                saved=later    then=vacated
    "#]];
    check(&mut node, Goal::Repair, &plan);
}

#[test]
fn a_shared_plugin_goes_back_to_its_installer_in_a_rollback() {
    let mut node = node_with(with_tap().if_missing("tap"));
    node.write("tap", &plugin("tap", "theirs"));
    let plan = expect![[r#"
        change
        remove   tap                saved=later    then=foreign
    "#]];
    check(&mut node, with_tap().remove("tap"), &plan);

    let plan = expect![[r#"
        change
        restore  tap                saved=first    then=unguarded
    "#]];
    check(&mut node, Goal::Rollback, &plan);
}

#[test]
fn a_plugin_that_our_config_needs_is_refused_even_by_force() {
    let mut node = node_with(usual("new"));
    node.force = true;
    let plan = expect![[r#"
        refused (missing-plugin): --remove names loopback, which the template needs (most
            runtimes run it for every pod)
          take loopback out of --remove, or use a config that does without it
    "#]];
    check(&mut node, usual("new").remove("loopback"), &plan);
}

#[test]
fn a_config_that_crio_would_pass_over_without_the_plugin_still_needs_it() {
    let mut node = node_with(with_tap());
    node.use_runtime(RuntimeKind::CriO);
    node.write("10-theirs.conflist", &conflist("theirs", "1.0.0", &["tap"]));
    node.write(
        "20-other.conflist",
        &conflist("other", "1.0.0", &["bridge"]),
    );
    let plan = expect![[r#"
        refused (missing-plugin): --remove names tap, which
            /etc/cni/net.d/10-theirs.conflist needs (named in the config)
          take tap out of --remove, or first change or delete that config, or pass --force
    "#]];
    check(&mut node, with_tap().remove("tap"), &plan);
}

#[test]
fn a_config_that_is_not_live_needs_its_plugin_only_while_it_has_pods() {
    let mut node = node_with(usual("new"));
    node.write("tap", &plugin("tap", "theirs"));
    node.write("90-theirs.conflist", &conflist("theirs", "1.0.0", &["tap"]));
    let plan = expect![[r#"
        change
        remove   tap                saved=first    then=vacated
        warning (configs-behind): waiting behind 10-ours.conflist, to take over if it is
            ever missing: 90-theirs.conflist
    "#]];
    check(&mut node.clone(), usual("new").remove("tap"), &plan);

    node.start_pod("theirs", "10.0.0.2");
    let plan = expect![[r#"
        refused (network-in-use): --remove names tap, without which 1 pod(s) on the network
            "theirs" (default/pod-0) could not be torn down (named in the config)
          delete those pods or drain the node first, or pass --force
    "#]];
    check(&mut node, usual("new").remove("tap"), &plan);
}

#[test]
fn a_repair_spares_a_plugin_that_a_config_has_come_to_need() {
    let mut node = node_with(with_tap().remove("{tap,dhcp}"));
    node.write("tap", &plugin("tap", "theirs"));
    node.write("dhcp", &plugin("dhcp", "theirs"));
    node.write("10-theirs.conflist", &conflist("theirs", "1.0.0", &["tap"]));
    let plan = expect![[r#"
        repair
        remove   dhcp               saved=later    then=foreign
        cannot repair tap: --remove names tap, which /etc/cni/net.d/10-theirs.conflist
            needs (named in the config)
    "#]];
    check(&mut node, Goal::Repair, &plan);
}
