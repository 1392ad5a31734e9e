//! Plans for files that we no longer declare. Each is left, removed, or replaced by its backup.

use expect_test::expect;

use super::{check, node_with, usual, with_conflist};
use crate::install::plan::goal::Goal;
use crate::tests::Memory;
use crate::tests::samples::{Install, OURS, conf, conflist, install, plugin};

const FURTHER: &str = "50-store.conflist";

/// The usual, and a further network with a plugin of its own.
fn with_further_network() -> Install {
    install("new", &["bridge", "loopback", "tap"])
        .conflist(OURS, &conflist("net", "1.0.0", &["bridge"]))
        .network(FURTHER, &conflist("store", "1.0.0", &["tap"]))
}

#[test]
fn a_dropped_plugin_stays_unguarded_until_it_is_pruned() {
    let mut node = node_with(install("new", &["bridge", "tap"]));
    let plan = expect![[r#"
        change
        -        tap                saved=-        then=unguarded
    "#]];
    check(&mut node, install("new", &["bridge"]), &plan);

    let plan = expect![[r#"
        change
        remove   tap                saved=later    then=foreign
    "#]];
    check(&mut node, install("new", &["bridge"]).prune(), &plan);
}

#[test]
fn pruning_spares_a_plugin_that_another_config_needs() {
    let mut node = node_with(install("new", &["bridge", "tap"]));
    node.write("90-theirs.conflist", &conflist("theirs", "1.0.0", &["tap"]));
    let plan = expect![[r#"
        change
        -        tap                saved=-        then=unguarded
        warning (plugin-left): left in place, because a remaining config needs them: tap
    "#]];
    check(&mut node, install("new", &["bridge"]).prune(), &plan);
}

#[test]
fn a_dropped_conflist_stays_for_others_to_manage_even_under_prune() {
    let mut node = node_with(usual("new"));
    let plan = expect![[r#"
        change
        -        10-ours.conflist   saved=-        then=unguarded
    "#]];
    check(
        &mut node,
        install("new", &["bridge", "loopback"]).prune(),
        &plan,
    );
}

#[test]
fn a_dropped_further_network_goes_and_its_plugin_stays() {
    let mut node = node_with(with_further_network());
    let plan = expect![[r#"
        change
        remove   50-store.conflist  saved=-        then=foreign
        -        tap                saved=-        then=unguarded
    "#]];
    check(&mut node, usual("new"), &plan);
}

#[test]
fn under_prune_a_dropped_further_network_goes_before_its_plugin() {
    let mut node = node_with(with_further_network());
    let plan = expect![[r#"
        change
        remove   50-store.conflist  saved=-        then=foreign
        remove   tap                saved=-        then=foreign
    "#]];
    check(&mut node, usual("new").prune(), &plan);
}

#[test]
fn a_dropped_further_network_gives_its_place_back() {
    let mut node = Memory::new();
    node.write(FURTHER, &conflist("theirs", "1.0.0", &["bridge"]));
    node.run(with_further_network()).unwrap();
    let plan = expect![[r#"
        change
        restore  50-store.conflist  saved=-        then=foreign
        -        tap                saved=-        then=unguarded
    "#]];
    check(&mut node, usual("new"), &plan);
}

#[test]
fn a_renamed_conflist_is_retired_under_its_old_name() {
    let mut node = node_with(usual("new"));
    let plan = expect![[r#"
        change
        create   20-ours.conflist   saved=first    then=guarded
        retire   10-ours.conflist   saved=-        then=foreign
    "#]];
    check(
        &mut node,
        with_conflist("new", "20-ours.conflist", "1.0.0"),
        &plan,
    );
}

#[test]
fn drift_under_the_old_name_is_saved_when_it_is_retired() {
    let mut node = node_with(usual("new"));
    node.write(OURS, &conflist("edited", "1.0.0", &["bridge"]));
    let plan = expect![[r#"
        change
        create   20-ours.conflist   saved=first    then=guarded
        retire   10-ours.conflist   saved=later    then=foreign
    "#]];
    check(
        &mut node,
        with_conflist("new", "20-ours.conflist", "1.0.0"),
        &plan,
    );
}

#[test]
fn uninstall_gives_plugins_back_but_revives_no_config() {
    let mut node = Memory::new();
    node.write("bridge", &plugin("bridge", "theirs"));
    node.write(OURS, &conflist("theirs", "1.0.0", &["bridge"]));
    node.run(usual("new")).unwrap();
    let plan = expect![[r#"
        change
        remove   10-ours.conflist   saved=-        then=vacated
        restore  bridge             saved=-        then=foreign
        remove   loopback           saved=-        then=foreign
    "#]];
    check(&mut node, Goal::Uninstall, &plan);
}

#[test]
fn uninstall_saves_an_edited_config_and_lets_a_replaced_plugin_be() {
    let mut node = node_with(usual("new"));
    node.write("bridge", &plugin("bridge", "theirs"));
    node.write(OURS, &conflist("edited", "1.0.0", &["bridge"]));
    let plan = expect![[r#"
        change
        remove   10-ours.conflist   saved=later    then=foreign
        remove   loopback           saved=-        then=foreign
    "#]];
    check(&mut node, Goal::Uninstall, &plan);
}

#[test]
fn restore_gives_back_the_node_as_it_was_whatever_came_since() {
    let mut node = Memory::new();
    node.write("05-old.conf", &conf("old", "bridge"));
    node.write("loopback", &plugin("loopback", "new"));
    let pristine = node.disk.clone();
    node.run(usual("new")).unwrap();
    node.write("bridge", &plugin("bridge", "theirs"));
    let plan = expect![[r#"
        change
        remove   10-ours.conflist   saved=-        then=foreign
        restore  05-old.conf        saved=-        then=foreign
        remove   bridge             saved=later    then=foreign
        -        loopback           saved=-        then=foreign
    "#]];
    check(&mut node, Goal::Restore, &plan);
    assert_eq!(node.disk, pristine);
}

#[test]
fn a_rollback_of_the_first_publication_revives_what_made_way_for_it() {
    let mut node = node_with(install("new", &["bridge", "loopback"]));
    node.write("05-old.conf", &conf("old", "bridge"));
    node.run(usual("new")).unwrap();
    let plan = expect![[r#"
        change
        restore  05-old.conf        saved=-        then=foreign
        remove   10-ours.conflist   saved=-        then=foreign
    "#]];
    check(&mut node, Goal::Rollback, &plan);
}
